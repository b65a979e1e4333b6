"""Running a graph: as native code, or outside `jit` with NumPy until it is worth compiling.

An un-jitted transform cannot know how often its graph will come again. So `run` replays the graph
on NumPy, and compiles it once the replays have lost about as much time as compiling takes. The
times are estimated from the graph, so that a program gives the same bits whenever it is run.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tracer.core.array import Array, Committed, Concrete
from tracer.core.context import context, is_debugging
from tracer.core.devices import Device, backend, common_device, default_device
from tracer.core.graph import Graph, Node, NumpyArray, Type
from tracer.core.primitive import Kind
from tracer.core.tracing import apply_node, concrete_value, replay

# Seconds, from the un-jitted lines of `benchmarks.entries`. A first compile loads the back end too.
COMPILE_SECONDS = 0.15
COMPILE_SECONDS_PER_NODE = 5e-4
REPLAY_SECONDS_PER_NODE = 3e-6
REPLAY_SECONDS_PER_BYTE = 1e-10


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Replay a graph into the open trace, or else evaluate it in the way that has paid best."""
    is_on_host = not context.trace and default_device().platform == "cpu" and not graph.backends
    if not is_on_host or any([type(x) is not Concrete for x in inputs]):
        return replay(graph, inputs)
    replays = next(graph.derive("replays", itertools.count))
    if replays and _has_earned_compiling(graph, replays) and not is_debugging():
        outputs = with_new_outputs(graph, inputs, lambda body: run_on(None, body, inputs))
        return [x.new_handle(False) for x in outputs]
    return list(map(Concrete, replay(graph, list(map(concrete_value, inputs)), _evaluate_node)))


def _has_earned_compiling(graph: Graph, replays: int) -> bool:
    """Return whether native code would have saved its cost over this many runs."""

    def saving() -> float:
        # Only NumPy stores each temporary, but only native code copies an output that is a view.
        outputs, nbytes = set(graph.outputs), 0
        for var, node in graph.producers.items():
            is_free = node.primitive.kind in (Kind.VIEW, Kind.GENERATOR)
            nbytes += var.type.nbytes * (1 - is_free - (var in outputs))
        return REPLAY_SECONDS_PER_NODE * len(graph.nodes) + REPLAY_SECONDS_PER_BYTE * nbytes

    cost = COMPILE_SECONDS + COMPILE_SECONDS_PER_NODE * graph.operations
    return replays * graph.derive("saving", saving) >= cost


def _evaluate_node(node: Node, values: list[NumpyArray]) -> list[NumpyArray]:
    """Evaluate a node on bare NumPy arrays, whose types were checked when it was recorded."""
    primitive = node.primitive
    if primitive.evaluates_arrays:
        return list(map(concrete_value, apply_node(node, list(map(Concrete, values)))))
    return list(map(np.asarray, primitive.as_results(primitive.evaluate(*values, **node.params))))


def with_new_outputs(
    graph: Graph, inputs: Sequence[Array], call: Callable[[Graph], Sequence[Array]]
) -> list[Array]:
    """Return a graph's outputs, but `call` it without those that are inputs or repeat another.

    Native code would copy them.
    """

    def without_repeats() -> Graph:
        outputs = [var for var in dict.fromkeys(graph.outputs) if var in graph.producers]
        return Graph(graph.inputs, graph.nodes, outputs)

    body = graph.derive("without repeats", without_repeats)
    values = dict(zip(graph.inputs, inputs, strict=True))
    if body.nodes:
        values.update(zip(body.outputs, call(body), strict=True))
    return [values[var] for var in graph.outputs]


def device_for(
    subject: str,
    graph: Graph,
    operands: Sequence[Array],
    describe: Callable[[int], str],
    requested: str | None = None,
) -> Device | None:
    """Return where a graph is to run, or None for the CPU if nothing has asked for a device."""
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
    """Return the graph's outputs, for our or NumPy's arrays that are on `device` or unplaced."""
    if device is not None and is_gpu(device):
        results: list[Array] = backend("gpu").run(device, graph, values, donated)
        return results
    kind = Concrete if device is None else Committed
    return list(map(kind, run_compiled(graph, values, donated)))


def executable(graph: Graph, donated: tuple[int, ...] = ()) -> Any:
    """Return the graph compiled for the CPU, which may overwrite the `donated` inputs."""
    return graph.derive(("executable", donated), lambda: backend().compile_graph(graph, donated))


def run_compiled(
    graph: Graph, values: Sequence[NumpyArray | Concrete], donated: tuple[int, ...] = ()
) -> list[NumpyArray]:
    """Run a graph on the CPU. Its outputs alias nothing, and a donated `Concrete` is spent."""
    return graph.derive(("runner", donated), lambda: _runner(graph, donated))(*values)


def _runner(graph: Graph, donated: tuple[int, ...]) -> Callable[..., list[NumpyArray]]:
    stub = backend().flat_stub(executable(graph, donated), donated)
    runner: Callable[..., list[NumpyArray]]
    runner = backend().dispatcher([stub], functools.partial(_refuse, graph.input_types))
    return runner


def _refuse(expected: list[Type], *values: Any) -> NoReturn:
    given = [Type(value.shape, value.dtype) for value in values]
    raise TypeError(f"A compiled graph needs plain arrays of types {expected}, got {given}.")
