"""One epoch: its steps, in stretches that are checked for divergence; its scores; the bar."""

import copy
import importlib
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracer import distributed, optim, tree
from tracer import numpy as tnp
from tracer.distributed.collectives import Share
from tracer.distributed.world import from_each
from tracer.jit.placement import device_get
from tracer.train import steps
from tracer.train.data import Examples, named_leaves, noting
from tracer.train.evaluation import mean_scores
from tracer.train.history import History
from tracer.train.results import DivergenceError, Result
from tracer.train.steps import Function, Task, jit_for
from tracer.transforms.inspection import eval_shape

# Short enough for a lively bar, and long enough that looking costs nothing. It changes no result.
STRETCH_SECONDS = 0.1
# The time of a few steps says little about that of many.
MOST_GROWTH = 16


@dataclass
class Trainer:
    """A trainer takes the steps of a run, and scores each epoch."""

    data: Examples
    held_out: Examples | None
    task: Task
    rates: list[float]
    rate_factors: tuple[float, float] | None
    batch_size: int
    validation_size: int
    shuffle: bool
    stretch: int = 1

    def __post_init__(self) -> None:
        self.batches = -(-len(self.data) // self.batch_size)
        self.last_size = len(self.data) - (self.batches - 1) * self.batch_size
        self.full_step, self.last_step = self._step(self.batch_size), self._step(self.last_size)

    def _step(self, size: int) -> Function:
        share = Share.of(size) if distributed.size() > 1 else None
        return jit_for(steps.train_step, self.task, size, share, donate=True)

    def require_trainable(self, result: Result) -> None:
        """Raise unless both steps trace, before a file is overwritten or an epoch is spent."""
        carry = tree.leaves((result.model, result.optimizer_state, result.totals))
        source = self.data.x, self.data.y, np.arange(len(self.data)), result.key, self.rates
        eval_shape(self.full_step, carry, source, 0, 0)
        with noting(
            f"This is in training on the last batch, which has {self.last_size} of the "
            f"{len(self.data):,} examples. Choose another `batch_size` than {self.batch_size}."
        ):
            eval_shape(self.last_step, carry, source, 0, 0)

    def order(self, result: Result) -> Any:
        """Return this epoch's rows. They follow from the key, so no checkpoint holds them."""
        rows = np.arange(len(self.data))
        if self.shuffle:
            np.random.default_rng([*result.key.tolist(), result.epochs]).shuffle(rows)
        return tnp.asarray(rows)

    def rest_of_epoch(self, result: Result) -> Iterator[Result]:
        """Yield the run after each stretch. One that diverges is replayed a step at a time."""
        source = self.data.x, self.data.y, self.order(result), result.key, self.rates
        end, is_replaying = (result.epochs + 1) * self.batches, False
        while result.steps < end:
            count = 1 if is_replaying else min(self.stretch, end - result.steps)
            started = time.perf_counter()
            after = self._advanced(result, source, count)
            fault = _fault(result, after)
            pace = STRETCH_SECONDS * count / (time.perf_counter() - started)
            # The ranks must look after the same step, and so rank 0 sets the pace.
            pace, fault = from_each("`fit`'s look at the model", (pace, fault))[0]
            self.stretch = max(1, min(int(pace), MOST_GROWTH * self.stretch))
            if fault is None:
                yield (result := after)
            elif count == 1:
                raise self._step_error(result, fault)
            else:
                is_replaying = True

    def _advanced(self, result: Result, source: tuple[Any, ...], count: int) -> Result:
        """Return the run after `count` more steps, and leave `result` valid."""
        leaves, structure = tree.flatten((result.model, result.optimizer_state))
        # Memory that a second handle shares is not given away, so `result` survives donation.
        carry = [copy.copy(leaf) for leaf in (*leaves, result.totals)]
        for number in range(result.steps, result.steps + count):
            batch = number % self.batches
            step = self.last_step if batch == self.batches - 1 else self.full_step
            carry = step(carry, source, batch * self.batch_size, number)
        *leaves, totals = carry
        model, state = structure.unflatten(leaves)
        return replace(
            result, model=model, optimizer_state=state, totals=totals, steps=result.steps + count
        )

    def end_epoch(self, result: Result) -> Result:
        """Return the run with this epoch in its history, and its best model and rate revised."""
        row = (np.asarray(result.totals) / len(self.data)).tolist()
        watched = 0
        if self.held_out is not None:
            watched = len(row)
            row += self._validate(result, self.held_out)
        if "rate" in result.history:
            row.append(float(optim.get_rate(result.optimizer_state)))

        loss, rows, state = row[watched], result.history.rows, result.optimizer_state
        if not rows or loss < rows[result.best_epoch - 1][watched]:
            result = replace(result, best_model=result.model, best_epoch=len(rows) + 1)
        if rows and self.rate_factors:
            up, down = self.rate_factors
            state = optim.scale_rate(state, up if loss < rows[-1][watched] else down)
        history = History(result.history.names, (*rows, row))
        totals = tnp.zeros_like(result.totals)
        return replace(result, optimizer_state=state, history=history, totals=totals)

    def _validate(self, result: Result, data: Examples) -> list[float]:
        scorers, size = self.task.scorers, self.validation_size
        scores = mean_scores(result.model, scorers, data, size, all_ranks=True)
        if np.isfinite(scores[0]):
            return scores
        fault = f"The validation loss became {scores[0]} after step {result.steps:,}"
        message = f"{fault}, which ends epoch {result.epochs + 1}"
        raise _divergence(message, result.steps, result, data, np.arange(len(data)))

    def _step_error(self, result: Result, fault: str) -> DivergenceError:
        step, batch = result.steps + 1, result.steps % self.batches
        rows = np.asarray(self.order(result))[batch * self.batch_size :][: self.batch_size]
        place = f"batch {batch + 1:,} of {self.batches:,} in epoch {result.epochs + 1}"
        message = f"{fault} at step {step:,}, which is {place}"
        return _divergence(message, step, result, self.data, rows)


def _fault(before: Result, after: Result) -> str | None:
    """Name what is no longer finite. No later step mends it, so one look serves a stretch."""
    flags = steps.stayed_finite(tree.leaves(before.model), tree.leaves(after.model))
    if not np.isfinite(loss := np.asarray(after.totals)[0]):
        return f"The loss became {loss}"
    if not (flags := np.asarray(flags)).all():
        name, _ = named_leaves("model", after.model)[flags.argmin()]
        return f"`{name}` became NaN or infinite"
    return None


def _divergence(fault: str, step: int, last: Result, data: Examples, rows: Any) -> DivergenceError:
    """Return the error for a fault on these rows, with advice that names any bad example."""
    advice = "Try a lower rate, or clip the gradients."
    for name, array in data.named_arrays():
        values = device_get(array)[rows]
        is_finite = np.isfinite(values).all(tuple(range(1, values.ndim)))
        if not is_finite.all():
            row = data.first_row + rows[is_finite.argmin()]
            advice = f"`{name}[{row}]` is not finite: mend or drop that example."
            break
    note = "This error's `model` is the last that was finite."
    error = DivergenceError(f"{fault}.\n{advice}\n{note}")
    error.step, error.result = step, last
    return error


@contextmanager
def progress_bar(start: Result, epochs: int, batches: int, shown: bool | None) -> Iterator[Any]:
    """Yield a function that shows a result on one bar for the whole run."""
    if shown is None:
        shown = sys.stderr is not None and sys.stderr.isatty()
    if not shown:
        yield lambda result: None
        return

    def show(result: Result) -> None:
        bar.set_description_str(f"{result.epochs}/{epochs} epochs", refresh=False)
        if result.epochs:
            bar.set_postfix_str(_scores(result), refresh=False)
        bar.update(result.steps - bar.n)

    with importlib.import_module("tqdm").tqdm(
        desc=f"{start.epochs}/{epochs} epochs",
        total=max(epochs * batches, start.steps),
        initial=start.steps,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
        dynamic_ncols=True,
        miniters=1,
    ) as bar:
        yield show


def _scores(result: Result) -> str:
    """Format the last epoch's scores: only the validation's if it has any, to fit one line."""
    scores = dict(zip(result.history, result.history.rows[-1], strict=True))
    prefix = "validation_" if "validation_loss" in scores else ""
    shown = [name for name in scores if name.startswith(prefix) and name != "rate"]
    text = ", ".join(f"{name.removeprefix(prefix)} {scores[name]:#.4g}" for name in shown)
    return prefix.replace("_", " ") + text
