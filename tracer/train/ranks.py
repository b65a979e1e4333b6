"""What the ranks of a job settle among them, so that they carry out one run together.

In one process, each of these does nothing.
"""

import pickle
import re
import signal
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self, cast

import numpy as np

from tracer import distributed, tree
from tracer.core.graph import Graph
from tracer.distributed.world import from_each
from tracer.jit.placement import device_get
from tracer.saving import dict_orders, reordered, static_settings
from tracer.train.data import Examples
from tracer.train.history import History
from tracer.train.results import Result
from tracer.transforms.inspection import make_ir

_ROWS_COMPARED = 16
# Unlike machines may round differently in preparing the same data.
_DATA_TOLERANCE = 1e-3


@contextmanager
def raising_together(purpose: str) -> Iterator[None]:
    """Raise on every rank if the block raises on any, so that none is left waiting for it."""
    if distributed.size() == 1:
        yield
        return
    try:
        yield
    except Exception as error:
        from_each(purpose, _sendable(error))
        raise
    for rank, theirs in enumerate(from_each(purpose, cast(Exception | None, None))):
        if theirs is not None:
            theirs.add_note(f"This happened on rank {rank}.")
            raise theirs


def _sendable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:  # Pickling runs the code of the error's class, which may raise anything.
        return RuntimeError(f"{type(error).__name__}: {error}")


def require_one_problem(settings: dict[str, Any], model: Any, *sets: Examples | None) -> None:
    """Raise unless every rank has these settings, such a model and, by a few rows, this data."""
    if distributed.size() == 1:
        return
    structure = tree.structure(model)
    static = {**static_settings(structure), **dict_orders(structure)}
    settings = settings | {f"model's `{path}`": value for path, value in static.items()}
    samples: dict[str, list[float]] = {}
    for name, array in (pair for data in sets if data for pair in data.named_arrays()):
        samples[name] = samples.get(name, []) + _sample(array)
    (first, first_samples), *others = from_each("the start of `fit`", (settings, samples))
    for rank, (theirs, their_samples) in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name, value) != value:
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


def require_one_optimizer(optimizer: Any, result: Result) -> None:
    """Raise unless every rank's `update` traces to one graph, since each applies its own."""
    if distributed.size() == 1:
        return
    with raising_together("`fit`'s tracing of the optimiser"):
        graph = make_ir(optimizer.update)(result.model, result.optimizer_state, result.model)
    first, *others = from_each("`fit`'s look at the optimiser", _checksum(graph))
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise ValueError(
                f"Every rank must give `fit` the same optimiser, but rank {rank}'s takes other "
                "steps than rank 0's, so their weights would drift apart.\nGive each the same "
                "model, and the same rate, schedule and other hyper-parameters."
            )


def _checksum(graph: Graph) -> int:
    """Hash a graph's text, without its addresses, and the large constants that it leaves out."""
    total = zlib.crc32(re.sub(" at 0x[0-9a-f]+", "", repr(graph)).encode())
    pending = list(graph.nodes)
    while pending:
        node = pending.pop()
        pending += [inner for subgraph in node.subgraphs for inner in subgraph.nodes]
        for value in node.params.values():
            if isinstance(value, np.ndarray):
                total = zlib.crc32(value.tobytes(), total)
    return total


def _sample(array: Any) -> list[float]:
    rows = np.linspace(0, len(array) - 1, _ROWS_COMPARED).astype(int).tolist()
    return [float(np.abs(device_get(array[row]), dtype=float).sum()) for row in rows]


def _are_close(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=_DATA_TOLERANCE, atol=0, equal_nan=True)


def as_on_first(result: Result) -> Result:
    """Return rank 0's run, which may come from a file that the others cannot see."""
    if distributed.size() == 1:
        return result
    arrays = ("model", "optimizer_state", "best_model", "totals")
    shared = distributed.broadcast({name: getattr(result, name) for name in arrays})
    leaves, structure = tree.flatten(shared)
    own = result.history.rows, result.key, result.best_epoch, result.steps, dict_orders(structure)
    rows, key, best_epoch, steps, orders = from_each("the start of `fit`", own)[0]
    shared = reordered(structure, orders).unflatten(leaves)
    history = History(result.history.names, rows)
    return replace(result, **shared, history=history, key=key, best_epoch=best_epoch, steps=steps)


class Interruption:
    """This context holds a Ctrl-C back until `check`, where all ranks stop after the same step.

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
