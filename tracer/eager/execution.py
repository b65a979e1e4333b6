"""Running a graph as native code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tracer.core.array import Array, Committed, Concrete
from tracer.core.devices import Device, backend, common_device, default_device
from tracer.core.graph import Graph, NumpyArray, Type


def device_for(
    subject: str,
    graph: Graph,
    operands: Sequence[Array],
    describe: Callable[[int], str],
    requested: str | None = None,
) -> Device | None:
    """Where a graph is to run, or None if that is the CPU only because nothing says otherwise."""
    backends = graph.backends
    if requested is not None:
        backends = backends | {requested}
    placements = [getattr(x, "placement", None) for x in operands]
    device = common_device(subject, placements, describe, backends)
    return device or (None if default_device().platform == "cpu" else default_device())


def is_gpu(device: Device | None) -> bool:
    return device is not None and device.platform == "gpu"


def run_on(
    device: Device | None, graph: Graph, values: Sequence[Any], donated: tuple[int, ...] = ()
) -> list[Array]:
    """The graph's outputs, for arrays of ours or NumPy's that are on `device` or unplaced."""
    if is_gpu(device):
        results: list[Array] = backend("gpu").run(device, graph, values, donated)
        return results
    return list(map(Concrete if device is None else Committed, run(graph, values, donated)))


def executable(graph: Graph, donated: tuple[int, ...] = ()) -> Any:
    """The graph compiled for the CPU, which may overwrite the inputs at the `donated` positions."""
    return graph.derive(("executable", donated), lambda: backend().compile_graph(graph, donated))


def run(
    graph: Graph, values: Sequence[NumpyArray | Concrete], donated: tuple[int, ...] = ()
) -> list[NumpyArray]:
    """Its outputs on the CPU, which alias nothing. A `Concrete` that is donated is invalidated."""
    return graph.derive(("runner", donated), lambda: _runner(graph, donated))(*values)


def _runner(graph: Graph, donated: tuple[int, ...]) -> Callable[..., list[NumpyArray]]:
    plan = backend().flat_plan(executable(graph, donated), donated)
    runner: Callable[..., list[NumpyArray]]
    runner = backend().dispatcher([plan], functools.partial(_refuse, graph.input_types))
    return runner


def _refuse(expected: list[Type], *values: Any) -> NoReturn:
    given = [Type(value.shape, value.dtype) for value in values]
    raise TypeError(f"A compiled graph needs plain arrays of types {expected}, got {given}.")
