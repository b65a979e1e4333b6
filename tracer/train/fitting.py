"""`fit`: the checks of its arguments, and the loop over epochs."""

import contextlib
import enum
import itertools
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np

from tracer import distributed, nn, optim, random, tree
from tracer.distributed.world import from_each
from tracer.jit.placement import device_put
from tracer.nn.layer import require_unshared
from tracer.optim.rates import fixed_rates, with_fixed_rates
from tracer.random.keys import checked_key
from tracer.train import ranks
from tracer.train.data import device_of, named_leaves, require_count, require_function, split
from tracer.train.epochs import Trainer, progress_bar
from tracer.train.evaluation import BATCH_SIZE, Metrics, named_scorers, require_scorable
from tracer.train.history import File, History
from tracer.train.results import Files, Result, checked_paths
from tracer.train.steps import Function, Task, shapes_of
from tracer.transforms.arguments import name_of

# Inference keeps no activations, so this many times a batch of training fits in its memory.
VALIDATION_BATCHES = 4
RATE_FACTORS = 1.2, 0.5


class Signal(enum.Enum):
    STOP = enum.auto()


STOP = Signal.STOP
"""`after_epoch` returns this to end the run."""


def fit(
    model: Any,
    loss: Function,
    optimizer: optim.GradientTransformation,
    x: Any,
    y: Any = None,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    validation: float | tuple[Any, Any] | None = None,
    metrics: Metrics = (),
    key: Any = None,
    shuffle: bool = True,
    patience: int | None = None,
    adapt_rate: bool | tuple[float, float] = False,
    save_best: File | None = None,
    log: File | None = None,
    checkpoint: File | None = None,
    resume: bool = False,
    after_epoch: Callable[[Result], Any] | None = None,
    progress: bool | None = None,
    check_labels: bool = True,
) -> Result:
    """Train `model` on mini-batches, to lower `loss(model(x), y)`. No argument is changed.

    `x` and `y` are arrays, or pytrees of them, with a row for each example. With no `y`, `x` is
    the target. `loss` and each of `metrics` give a mean over a batch. `key` decides the shuffling
    and the dropout, and defaults to `random.key(0)`.

    `validation` is the fraction of the examples to hold out, from their end, or a pair `(x, y)`.
    Its loss, or else the training loss, is watched:

    - `patience` ends the run after that many epochs with no new least loss.
    - `adapt_rate` multiplies the rate by 1.2 after a fall and by 0.5 otherwise, or by a given pair.
    - `save_best` is a file for the best model so far.

    `log` is a CSV file for the history, and `checkpoint` a file for the whole run. With `resume`,
    a run goes on from its checkpoint if there is one, until `epochs` are done in all.
    `after_epoch(result)` may return `STOP`. `progress` shows a bar: by default, on a terminal.
    `check_labels=False` lets through labels that name no class.

    A loss or model that turns NaN or infinite raises `DivergenceError`. Any exception that ends
    the training, Ctrl-C's too, carries the run so far as `result`.

    Under `mpiexec`, every rank makes the same call with all of the data. They split each batch, and
    end with the same model. Only rank 0 reads and writes files, and shows the bar.
    """
    with ranks.raising_together("`fit`'s checks of its arguments"):
        require_count("epochs", epochs, least=0)
        require_count("batch_size", batch_size)
        if patience is not None:
            require_count("patience", patience)
        if after_epoch is not None:
            require_function("after_epoch", after_epoch, "after_epoch(result)")
        _require_optimizer(optimizer)
        if resume and (checkpoint is None or resume is not True):
            raise ValueError("To resume a run, pass `checkpoint=path` and `resume=True`.")
        if distributed.rank():
            save_best, log, checkpoint, progress = None, None, None, False
        paths = checked_paths(save_best=save_best, log=log, checkpoint=checkpoint)

        scorers = named_scorers(loss, metrics)
        data, held_out = split(x, y, validation)
        batch_size = min(int(batch_size), len(data))
        require_scorable(model, scorers, data, batch_size, check_labels)
        _require_weights(model)
        device = device_of(model, data, held_out)
        held_size = max(batch_size, min(BATCH_SIZE, VALIDATION_BATCHES * batch_size))
        if held_out is not None:
            held_size = held_out.window_size(held_size)
            require_scorable(model, scorers, held_out, held_size, check_labels)

        names = [*scorers, *(f"validation_{name}" for name in scorers if held_out is not None)]
        result = _start(model, optimizer, key, names, len(scorers), device)
        factors = _rate_factors(adapt_rate, "rate" in result.history)
    layout = {
        "number of examples": len(data),
        "`batch_size`": batch_size,
        "`shuffle`": bool(shuffle),
        "list of columns": list(result.history),
        "loss": name_of(loss),
    }
    settings = {
        "number of validation examples": len(held_out or ()),
        "`epochs`": epochs,
        "`patience`": patience,
        "`adapt_rate`": factors,
    }
    ranks.require_one_problem(layout | settings, model, data, held_out)
    ranks.require_one_optimizer(optimizer, result)
    files = Files(layout, data, held_out, **paths)
    with ranks.raising_together("`fit`'s reading of the checkpoint"):
        if resume:
            result = files.resumed(result, check_data=epochs > 0)
    result = ranks.as_on_first(result)

    update = with_fixed_rates(optimizer.update, itertools.repeat(None))
    leaves, structure = tree.flatten((result.model, result.optimizer_state))
    task = Task(structure, shapes_of(leaves, (data.x, data.y)), tuple(scorers.values()), update)
    data, held_out = data.on(device), held_out and held_out.on(device)
    rates = fixed_rates(optimizer.update)
    trainer = Trainer(data, held_out, task, rates, factors, batch_size, held_size, shuffle)
    with ranks.raising_together("`fit`'s tracing of its steps"):
        trainer.require_trainable(result)
    return _run(result, trainer, files, epochs, patience, after_epoch, progress)


def _start(
    model: Any, optimizer: Any, key: Any, names: list[str], scores: int, device: Any
) -> Result:
    key = np.array(random.key(0) if key is None else checked_key("fit", key))
    model = device_put(model, device)
    state, totals = device_put((optimizer.init(model), np.zeros(scores)), device)
    with contextlib.suppress(ValueError):  # An optimiser may have no rate, or several.
        optim.get_rate(state)
        names = [*names, "rate"]
    return Result(model, state, model, History(names), key, totals)


def _run(
    result: Result,
    trainer: Trainer,
    files: Files,
    epochs: int,
    patience: int | None,
    after_epoch: Callable[[Result], Any] | None,
    progress: bool | None,
) -> Result:
    """Run the epochs. `result` is only ever replaced whole, so Ctrl-C always finds it sound."""
    first, interruption = result, ranks.Interruption()
    with ranks.raising_together("`fit`'s writing of its files"):
        files.begin(result)
    try:
        with interruption, progress_bar(result, epochs, trainer.batches, progress) as show:
            while result.epochs < epochs and result.epochs - result.best_epoch < (patience or inf):
                for later in trainer.rest_of_epoch(result):
                    show(result := later)
                    interruption.check()
                result = trainer.end_epoch(result)
                with ranks.raising_together("`fit`'s writing of its files"):
                    files.add_epoch(result)
                show(result)
                is_told_to_stop = after_epoch is not None and after_epoch(result) is STOP
                if any(from_each("the end of an epoch of `fit`", is_told_to_stop)):
                    break
            interruption.check()  # Past this, every rank can read what rank 0 has written.
    except BaseException as error:
        # Ctrl-C goes on as itself, so that a loop of fits ends, in Python or in a shell.
        vars(error).setdefault("result", result)
        if isinstance(error, KeyboardInterrupt) and result is not first:
            note = "" if distributed.rank() else files.rescue(result)
            if interruption.is_agreed:
                note = from_each("`fit`'s saving of the run", note)[0]
            error.add_note(note)
        raise
    return result


def _require_optimizer(optimizer: Any) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"`optimizer` must have `init` and `update`, got {optimizer!r:.60}.\n"
            "Pass one such as `optim.adam(0.001)`."
        )


def _require_weights(model: Any) -> None:
    """Raise unless the model has arrays to train, and no layer of it is in two places."""
    if not tree.leaves(model):
        raise ValueError("The model must have an array to train, and has none.")
    if not isinstance(model, nn.Layer):  # A layer was checked when it was built.
        parts = named_leaves("model", model, lambda node: isinstance(node, nn.Layer))
        require_unshared("The model", {path: x for path, x in parts if isinstance(x, nn.Layer)})


def _rate_factors(adapt_rate: Any, has_rate: bool) -> tuple[float, float] | None:
    """Return the factors for the rate after the loss has fallen, and after it has not."""
    match adapt_rate:
        case False | None:
            return None
        case _ if not has_rate:
            raise ValueError("`adapt_rate` needs an optimiser whose state has one learning rate.")
        case True:
            return RATE_FACTORS
        case (int() | float() as up, int() | float() as down) if 0 < down <= up < inf:
            return up, down
    raise ValueError(
        f"`adapt_rate` must be a bool, or two positive factors such as {RATE_FACTORS} with the "
        f"larger first, got {adapt_rate!r:.60}."
    )
