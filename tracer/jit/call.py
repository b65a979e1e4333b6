"""`call`: the primitive behind `jit`, which runs its graph compiled.

Each transform of a call is a call of a derived graph. Those are kept on the graph, so
`grad(jit(f))` and `vmap(jit(f))` compile once, however often they are traced.
"""

from collections.abc import Sequence
from itertools import compress

from tracer.autodiff.jvp import jvp_graph, spread
from tracer.autodiff.partial_eval import partition, separate, unknown_outputs
from tracer.autodiff.transpose import Cotangents, pull_back
from tracer.core.array import Array
from tracer.core.graph import Flags, Graph, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, describing
from tracer.eager.execution import device_for, run_on
from tracer.transforms.vmap import batch_graph
from tracer.transforms.wrappers import held_pruned, held_types

Backend = str | None
"""The device that `jit` was asked for."""


def call(*operands: Array, graph: Graph, name: str, backend: Backend = None) -> list[Array]:
    """The outputs of `graph`, which are not weak."""
    params = {"graph": graph, "name": name}
    return apply(_call, operands, params if backend is None else params | {"backend": backend})


def _evaluate(*operands: Array, graph: Graph, name: str, backend: Backend = None) -> list[Array]:
    device = device_for(f"`{name}`", graph, operands, describing(operands), backend)
    return run_on(device, graph, operands)


def _call_for_new_values(
    operands: Sequence[Array], graph: Graph, name: str, backend: Backend
) -> list[Array]:
    """`call`, but an output that is an input or repeats another is not copied through it."""

    def without_repeats() -> Graph:
        outputs = [var for var in dict.fromkeys(graph.outputs) if var in graph.producers]
        return Graph(graph.inputs, graph.nodes, outputs)

    body = graph.derive("without repeats", without_repeats)
    values = dict(zip(graph.inputs, operands, strict=True))
    if body.nodes:
        outputs = call(*operands, graph=body, name=name, backend=backend)
        values.update(zip(body.outputs, outputs, strict=True))
    return [values[var] for var in graph.outputs]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    graph: Graph,
    name: str,
    backend: Backend = None,
) -> tuple[list[Array], list[Array | None]]:
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))
    operands = [*primals, *(t for t in tangents if t is not None)]
    outputs = _call_for_new_values(operands, joint, f"jvp({name})", backend)
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


def _split(
    operands: Sequence[Array], given: Flags, graph: Graph, name: str, backend: Backend = None
) -> tuple[list[Array], Flags]:
    body, unknown = separate(graph, given)
    late = unknown_outputs(graph, given)
    first, second = graph.derive(("split", given), lambda: partition(body, unknown, late))
    known = [x for x, is_unknown in zip(operands, given, strict=True) if not is_unknown]
    early, count = _call_for_new_values(known, first, name, backend), late.count(False)
    rest = _call_for_new_values([*early[count:], *compress(operands, given)], second, name, backend)
    sources = iter(early), iter(rest)
    return [next(sources[flag]) for flag in late], late


def _transpose(
    cotangents: Cotangents,
    operands: Sequence[Array | Type],
    graph: Graph,
    name: str,
    backend: Backend = None,
) -> Cotangents:
    def run_transposed(transposed: Graph, inputs: list[Array]) -> list[Array]:
        return _call_for_new_values(inputs, transposed, f"transpose({name})", backend)

    return pull_back(graph, operands, cotangents, run_transposed)


def _batch(
    operands: Sequence[Array],
    batched: Sequence[bool],
    graph: Graph,
    name: str,
    backend: Backend = None,
) -> tuple[list[Array], Flags]:
    size = operands[batched.index(True)].shape[0]
    body, out_batched = batch_graph(graph, size, tuple(batched))
    return call(*operands, graph=body, name=f"vmap({name})", backend=backend), out_batched


_call = Primitive(
    "call",
    held_types,
    _evaluate,
    kind=Kind.CALL,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    prune=held_pruned,
    evaluates_arrays=True,
    multiple_results=True,
)
