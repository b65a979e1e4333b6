"""Running a model over a set of examples, a batch at a time."""

from collections import ChainMap
from typing import Any

import numpy as np

from tracer import distributed, tree
from tracer.core.errors import ShapeError
from tracer.distributed.world import from_each
from tracer.jit.placement import device_get
from tracer.train import checks, steps
from tracer.train.data import Examples, examples
from tracer.train.tasks import Function, Task, compiled

# It divides the sizes of most data sets, so that one compiled batch serves them all.
BATCH_SIZE = 500


def evaluate(
    model: Any,
    loss: Function,
    x: Any,
    y: Any = None,
    *,
    metrics: checks.Metrics = (),
    batch_size: int = BATCH_SIZE,
    check_labels: bool = True,
) -> dict[str, float]:
    """The means over all examples of the loss and each metric, by name, in inference mode.

    At most `batch_size` examples run at once. The other arguments are as for `fit`.
    """
    checks.require_count("batch_size", batch_size)
    scorers, data = checks.named_scorers(loss, metrics), examples(x, y)
    require_evaluable(model, scorers, data, batch_size, check_labels)
    return dict(zip(scorers, mean_scores(model, scorers, data, batch_size), strict=True))


def require_evaluable(
    model: Any, scorers: dict[str, Function], data: Examples, batch_size: int, check_labels: bool
) -> None:
    _, size = next(data.windows(batch_size))
    checks.require_scorable(model, scorers, data, size, check_labels)


def mean_scores(
    model: Any,
    scorers: dict[str, Function],
    data: Examples,
    batch_size: int,
    *,
    with_all_ranks: bool = False,
) -> list[float]:
    leaves, structure = tree.flatten(model)
    score = compiled(steps.score, Task(structure, tuple(scorers.values())))
    windows = list(data.windows(batch_size))
    own = windows[distributed.rank() :: distributed.size()] if with_all_ranks else windows
    # A GPU is waited for only once all the batches are queued.
    scores = device_get({window: score(leaves, *data.window(*window)) for window in own})
    if with_all_ranks:
        scores = ChainMap(*from_each("`fit`'s validation", scores))
    sizes = [size for _, size in windows]
    with np.errstate(invalid="ignore", over="ignore"):
        means: list[float] = np.average([scores[x] for x in windows], 0, sizes).tolist()
    return means


def predict(model: Any, x: Any, *, batch_size: int = BATCH_SIZE) -> Any:
    """`model(x)` as NumPy arrays, computed for at most `batch_size` examples at once."""
    checks.require_count("batch_size", batch_size)
    data = examples(x, None)
    windows = list(data.windows(batch_size))
    _, size = windows[0]
    outputs = tree.leaves(checks.output_shapes(model, data, size))
    if any(output.shape[:1] != (size,) for output in outputs):
        raise ShapeError(
            "`predict` joins batches along their first axis, so each of the model's outputs needs "
            f"one row for each example, got {[output.shape for output in outputs]} for {size}.\n"
            "`x[None]` makes a batch of one example, and `np.stack` joins a list of rows. "
            "For other outputs, call `model(x)`."
        )
    leaves, structure = tree.flatten(model)
    forward = compiled(steps.forward, Task(structure))
    batches = [device_get(forward(leaves, data.window(*window)[0])) for window in windows]
    return tree.map(lambda *parts: np.concatenate(parts), *batches)
