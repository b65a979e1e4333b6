"""What the ranks of a job settle among them, so that they carry out one run together.

In one process, each of these does nothing.
"""

import signal
import threading
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tracer import distributed
from tracer.control.placement import device_get
from tracer.distributed.world import from_each
from tracer.train.data import Examples
from tracer.train.history import History
from tracer.train.results import Result

_ROWS_COMPARED = 16
# Unlike machines may round differently in preparing the same data.
_DATA_TOLERANCE = 1e-3


def require_one_problem(settings: dict[str, Any], *sets: Examples | None) -> None:
    """That every rank was given these settings and, to judge by a few rows, this data."""
    if distributed.size() == 1:
        return
    samples: dict[str, list[float]] = {}
    for name, array in (pair for data in sets if data for pair in data.named_arrays()):
        samples[name] = samples.get(name, []) + _sample(array)
    (first, first_samples), *others = from_each("the start of `fit`", (settings, samples))
    for rank, (theirs, their_samples) in enumerate(others, 1):
        for name, value in first.items():
            if theirs[name] != value:
                raise ValueError(
                    f"Every rank must call `fit` alike, but the {name} is {value} on rank 0 and "
                    f"{theirs[name]} on rank {rank}.\nGive each the same arguments and all of the "
                    "data: `fit` splits the batches itself."
                )
        for name, values in first_samples.items():
            if not _are_close(values, their_samples.get(name, [])):
                raise ValueError(
                    f"Every rank must give `fit` the same examples, but `{name}` on rank {rank} "
                    "differs from rank 0's.\nSeed whatever draws or shuffles them, and give each "
                    "rank all of them: `fit` splits the batches itself."
                )


def _sample(array: Any) -> list[float]:
    rows = np.linspace(0, len(array) - 1, _ROWS_COMPARED).astype(int).tolist()
    return [float(np.abs(device_get(array[row]), dtype=float).sum()) for row in rows]


def _are_close(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=_DATA_TOLERANCE, atol=0, equal_nan=True)


def as_on_first(result: Result) -> Result:
    """Rank 0's run, which may come from a file that the others cannot see."""
    if distributed.size() == 1:
        return result
    arrays = ("model", "optimizer_state", "best_model", "totals")
    shared = distributed.broadcast({name: getattr(result, name) for name in arrays})
    own = result.history.rows, result.key, result.best_epoch, result.steps
    rows, key, best_epoch, steps = from_each("the start of `fit`", own)[0]
    history = History(result.history.names, rows)
    return replace(result, **shared, history=history, key=key, best_epoch=best_epoch, steps=steps)


class Interruption:
    """Holds a Ctrl-C back until `check`, where all ranks stop after the same step.

    A rank that stopped at once would end the job before rank 0 had saved the run.
    """

    def __init__(self) -> None:
        self.is_pending = self.is_agreed = False
        self._is_holding = (
            distributed.size() > 1
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )

    def __enter__(self) -> Self:
        if self._is_holding:
            signal.signal(signal.SIGINT, self._hold)
        return self

    def _hold(self, *_: Any) -> None:
        if self.is_pending:
            raise KeyboardInterrupt
        self.is_pending = True

    def check(self) -> None:
        self.is_agreed = any(from_each("`fit`'s look for a Ctrl-C", self.is_pending))
        if self.is_agreed:
            raise KeyboardInterrupt

    def __exit__(self, kind: type | None, *_: Any) -> None:
        if self._is_holding:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.is_pending and kind is None:
            raise KeyboardInterrupt
