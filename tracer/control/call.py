"""`call`: the primitive behind `jit`, which runs its graph compiled.

Each transform of a call is a call of a derived graph. Those are kept on the graph, so
`grad(jit(f))` and `vmap(jit(f))` compile once, however often they are traced.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from tracer.control.compiled import run
from tracer.core.array import Array
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Graph, Type, live_nodes
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply
from tracer.transforms.batch import batch_graph
from tracer.transforms.forward import Flags, linearise, spread
from tracer.transforms.reverse import Cotangents, transpose_graph


def call(*operands: Array, graph: Graph, name: str) -> list[Array]:
    """The outputs of `graph`, which are not weak."""
    return apply(_call, operands, {"graph": graph, "name": name})


def _call_for_new_values(operands: Sequence[Array], graph: Graph, name: str) -> list[Array]:
    """`call`, but an output that is an input or repeats another is not copied through it."""

    def without_repeats() -> Graph:
        outputs = [var for var in dict.fromkeys(graph.outputs) if var in graph.producers]
        return Graph(graph.inputs, graph.nodes, outputs)

    body = graph.derive("without repeats", without_repeats)
    values = dict(zip(graph.inputs, operands, strict=True))
    if body.nodes:
        values.update(zip(body.outputs, call(*operands, graph=body, name=name), strict=True))
    return [values[var] for var in graph.outputs]


def _infer(*operands: Type, graph: Graph, name: str) -> list[Type]:
    if list(operands) != graph.input_types:
        raise InvalidIRError(f"{name} takes {graph.input_types}, got {list(operands)}.")
    return graph.output_types


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], graph: Graph, name: str
) -> tuple[list[Array], list[Array | None]]:
    """Two calls, one of them linear, so that linearising need not look inside either."""
    forward, linear, varying = linearise(graph, tuple(t is not None for t in tangents))
    outputs = _call_for_new_values(primals, forward, name)
    results, residuals = outputs[: len(varying)], outputs[len(varying) :]
    operands = [*residuals, *(t for t in tangents if t is not None)]
    return results, spread(_call_for_new_values(operands, linear, f"jvp({name})"), varying)


def _transpose(
    cotangents: Cotangents, operands: Sequence[Array | Type], graph: Graph, name: str
) -> Cotangents:
    linear = tuple(isinstance(x, Type) for x in operands)
    transposed, leaves, structure = transpose_graph(graph, linear, cotangents, keep_masks=True)
    known = [x for x in operands if isinstance(x, Array)]
    outputs = _call_for_new_values([*known, *leaves], transposed, f"transpose({name})")
    results: Cotangents = structure.unflatten(outputs)
    return results


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], graph: Graph, name: str
) -> tuple[list[Array], Flags]:
    size = operands[batched.index(True)].shape[0]
    body, out_batched = batch_graph(graph, size, tuple(batched))
    return call(*operands, graph=body, name=f"vmap({name})"), out_batched


def _prune(used: Flags, graph: Graph, name: str) -> tuple[dict[str, Any], Flags]:
    def build() -> tuple[Graph, Flags]:
        outputs = list(compress(graph.outputs, used))
        nodes = live_nodes(graph.nodes, outputs)
        read = {var for node in nodes for var in node.inputs}.union(outputs)
        used_inputs = tuple(var in read for var in graph.inputs)
        return Graph(list(compress(graph.inputs, used_inputs)), nodes, outputs), used_inputs

    body, used_inputs = graph.derive(("prune", used), build)
    return {"graph": body, "name": name}, used_inputs


_call = Primitive(
    "call",
    _infer,
    lambda *values, graph, name: run(graph, values),
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    prune=_prune,
    multiple_results=True,
)
