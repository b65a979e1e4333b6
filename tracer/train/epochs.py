"""The steps of a run, in stretches after each of which the model is checked and the bar moves."""

import copy
import importlib
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tracer import distributed, tree
from tracer import numpy as tnp
from tracer.distributed.collectives import Share
from tracer.distributed.world import from_each
from tracer.jit.placement import device_get
from tracer.train import steps
from tracer.train.data import Examples, named_leaves, noting
from tracer.train.results import DivergenceError, Result
from tracer.train.steps import Function, Task, compiled
from tracer.transforms.inspection import eval_shape

# Short enough for a lively bar, and long enough that looking costs nothing. It changes no result.
STRETCH_SECONDS = 0.1
# The time of a few steps says little about that of many.
MOST_GROWTH = 16


@dataclass
class Stepper:
    data: Examples
    task: Task
    rates: list[float]
    batch_size: int
    shuffle: bool
    stretch: int = 1

    def __post_init__(self) -> None:
        self.batches = -(-len(self.data) // self.batch_size)
        self.last_size = len(self.data) - (self.batches - 1) * self.batch_size
        self.full_step, self.last_step = self._step(self.batch_size), self._step(self.last_size)

    def _step(self, size: int) -> Function:
        share = Share.of(size) if distributed.size() > 1 else None
        return compiled(steps.train_step, self.task, size, share, donate=True)

    def require_trainable(self, result: Result) -> None:
        """That both steps can be traced, before a file is overwritten or an epoch is spent."""
        carry = tree.leaves((result.model, result.optimizer_state, result.totals))
        source = self.data.x, self.data.y, np.arange(len(self.data)), result.key, self.rates
        eval_shape(self.full_step, carry, source, 0, 0)
        with noting(
            f"This is in training on the last batch, which has {self.last_size} of the "
            f"{len(self.data):,} examples. Choose another `batch_size` than {self.batch_size}."
        ):
            eval_shape(self.last_step, carry, source, 0, 0)

    def order(self, result: Result) -> Any:
        """The rows of the present epoch. They follow from the key, so no checkpoint holds them."""
        rows = np.arange(len(self.data))
        if self.shuffle:
            np.random.default_rng([*result.key.tolist(), result.epochs]).shuffle(rows)
        return tnp.asarray(rows)

    def rest_of_epoch(self, result: Result) -> Iterator[Result]:
        """The run after each stretch. It stays valid whatever becomes of the next one."""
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
                raise self._divergence(result, fault)
            else:
                is_replaying = True

    def _advanced(self, result: Result, source: tuple[Any, ...], count: int) -> Result:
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

    def _divergence(self, result: Result, fault: str) -> DivergenceError:
        batch = result.steps % self.batches
        rows = np.asarray(self.order(result))[batch * self.batch_size :][: self.batch_size]
        place = f"batch {batch + 1:,} of {self.batches:,} in epoch {result.epochs + 1}"
        step, advice = result.steps + 1, advice_on(self.data, rows)
        return divergence(f"{fault} at step {step:,}, which is {place}.\n{advice}", step, result)


def _fault(before: Result, after: Result) -> str | None:
    """What is no longer finite. Later steps would not mend it, so one look serves a stretch."""
    flags = steps.stayed_finite(tree.leaves(before.model), tree.leaves(after.model))
    if not np.isfinite(loss := np.asarray(after.totals)[0]):
        return f"The loss became {loss}"
    if not (flags := np.asarray(flags)).all():
        name, _ = named_leaves("model", after.model)[flags.argmin()]
        return f"`{name}` became NaN or infinite"
    return None


def advice_on(data: Examples, rows: Any) -> str:
    """What to do about a loss that is not finite on these rows."""
    for name, array in data.named_arrays():
        values = device_get(array)[rows]
        is_finite = np.isfinite(values).all(tuple(range(1, values.ndim)))
        if not is_finite.all():
            row = data.first_row + rows[is_finite.argmin()]
            return f"`{name}[{row}]` is not finite: mend or drop that example."
    return "Try a lower rate, or clip the gradients."


def divergence(message: str, step: int, result: Result) -> DivergenceError:
    error = DivergenceError(f"{message}\nThis error's `model` is the last that was finite.")
    error.step, error.result = step, result
    return error


class Bar:
    """One bar for all the steps of a run, with the last epoch's scores beside it."""

    def __init__(self, result: Result, epochs: int, batches: int, is_shown: bool | None) -> None:
        self.epochs, self.bar = epochs, None
        if is_shown is None:
            is_shown = sys.stderr is not None and sys.stderr.isatty()
        if is_shown:
            self.bar = importlib.import_module("tqdm").tqdm(
                desc=self._title(result),
                total=max(epochs * batches, result.steps),
                initial=result.steps,
                bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}",
                dynamic_ncols=True,
                miniters=1,
            )

    def _title(self, result: Result) -> str:
        return f"{result.epochs}/{self.epochs} epochs"

    def show(self, result: Result) -> None:
        if self.bar is None:
            return
        self.bar.set_description_str(self._title(result), refresh=False)
        if result.epochs:
            self.bar.set_postfix_str(_scores(result), refresh=False)
        self.bar.update(result.steps - self.bar.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self.bar is not None:
            self.bar.close()


def _scores(result: Result) -> str:
    """Those of validation if there are any, since a line has no room for both."""
    scores = dict(zip(result.history, result.history.rows[-1], strict=True))
    prefix = "validation_" if "validation_loss" in scores else ""
    shown = [name for name in scores if name.startswith(prefix) and name != "rate"]
    text = ", ".join(f"{name.removeprefix(prefix)} {scores[name]:#.4g}" for name in shown)
    return prefix.replace("_", " ") + text
