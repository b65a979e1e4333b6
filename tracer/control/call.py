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
from tracer.core.graph import Graph, Type, needed_inputs, restricted
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply
from tracer.transforms.batch import batch_graph
from tracer.transforms.forward import jvp_graph, spread
from tracer.transforms.partial import Flags, partition, separate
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
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))
    operands = [*primals, *(t for t in tangents if t is not None)]
    outputs = _call_for_new_values(operands, joint, f"jvp({name})")
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


def _split(
    operands: Sequence[Array], given: Flags, graph: Graph, name: str
) -> tuple[list[Array], Flags]:
    body, unknown = separate(graph, given)
    late = tuple(var in unknown for var in body.outputs)
    first, second = graph.derive(("split", given), lambda: partition(body, unknown, late))
    known = [x for x, is_unknown in zip(operands, given, strict=True) if not is_unknown]
    early, count = _call_for_new_values(known, first, name), late.count(False)
    rest = _call_for_new_values([*early[count:], *compress(operands, given)], second, name)
    sources = iter(early), iter(rest)
    return [next(sources[flag]) for flag in late], late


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
    read = needed_inputs(graph, used)
    return {"graph": restricted(graph, read, used), "name": name}, read


_call = Primitive(
    "call",
    _infer,
    lambda *values, graph, name: run(graph, values),
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    prune=_prune,
    multiple_results=True,
)
