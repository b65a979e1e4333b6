"""Mask propagation through code that is not transposed: a user's VJP, or a Jacobian's column.

    c = where(m, g, 0); d = c * r       d = where(m, g * r, 0), even where r is infinite

Every operation runs as it is written. Those that take a zero cotangent to zero, for any finite
residual, pass its mask on; the others get the plain array.
"""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, is_inexact
from tracer.core.graph import Graph, Node
from tracer.core.primitive import Kind
from tracer.core.tracing import Trace, apply, apply_node, replay
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.literals import literal
from tracer.transforms.rewriting import inline_calls


def replay_with_masks(graph: Graph, inputs: Sequence[Array | Cotangent]) -> list[Cotangent]:
    """Return the outputs of `graph` with their masks, having inlined its calls."""
    if any(map(_is_masked, inputs)):
        graph = inline_calls(graph)
    return list(map(_as_cotangent, replay(graph, list(map(_plain_if_whole, inputs)), _step)))


def replay_on_masked(graph: Graph, inputs: Sequence[Array | Cotangent]) -> list[Array]:
    """Return the plain outputs of `graph`. Its calls stay calls, and so still run compiled."""
    return list(map(_plain, replay(graph, inputs, _step)))


def _is_masked(x: Array | Cotangent) -> bool:
    return isinstance(x, Cotangent) and x.mask is not None


def _plain(x: Array | Cotangent) -> Array:
    return x.applied() if isinstance(x, Cotangent) else x


def _plain_if_whole(x: Array | Cotangent) -> Array | Cotangent:
    return x if _is_masked(x) else _plain(x)


def _as_cotangent(x: Array | Cotangent) -> Cotangent:
    return x if isinstance(x, Cotangent) else Cotangent(x)


def _step(node: Node, operands: list[Any]) -> Sequence[Array | Cotangent]:
    if any(map(_is_masked, operands)):
        if node.primitive.kind is Kind.CALL and not node.primitive.body:
            return _masked_call(node, operands)
        if result := _masked_result(node, operands):
            return [_plain_if_whole(result)]
    return apply_node(node, list(map(_plain, operands)))


def _masked_call(node: Node, operands: list[Any]) -> Sequence[Array | Cotangent]:
    """Call a version of a jitted function that takes and gives masks."""
    graph = node.params["graph"]
    leaves, structure = tree.flatten(operands)

    def build() -> tuple[Graph, tree.TreeDef]:
        with Trace("masks") as trace:
            inputs = structure.unflatten([trace.new_input(leaf.type) for leaf in leaves])
            outputs, out_structure = tree.flatten(replay(graph, inputs, _step))
            return trace.finish(outputs), out_structure

    body, out_structure = graph.derive(("masks", structure), build)
    outputs = apply(node.primitive, leaves, node.params | {"graph": body})
    return list(out_structure.unflatten(outputs))


def _mask_of(x: Array | Cotangent) -> Array:
    if isinstance(x, Cotangent):
        return x.full_mask()
    return prim.full(x.shape, literal(x) != 0, BOOL)


def _masked_result(node: Node, operands: list[Any]) -> Cotangent | None:
    """Return the node's result with its mask, or None if it may not take zero to zero."""
    primitive, masked = node.primitive, list(map(_is_masked, operands))
    position = masked.index(True)
    x: Cotangent = operands[position]
    others = [_plain(y) for index, y in enumerate(operands) if index != position]

    def operation(y: Array) -> Array:
        return apply_node(node, [*others[:position], y, *others[position:]])[0]

    if primitive.kind is Kind.VIEW:
        return x.moved(operation)
    match primitive:
        case prim.gather_p:
            return x.moved(operation)
        case prim.pad_p:
            return x.placed(operation)
        case prim.concatenate_p:
            return Cotangent(operation(x.applied()), *apply_node(node, [*map(_mask_of, operands)]))
        case prim.reduce_sum:
            return x.sum(node.params["axes"])
        case prim.dot_p:
            a, b, out = node.params["labels"]
            return x.dot(others[0], (b, a, out) if position else (a, b, out), node.params["tf32"])
    if primitive in (prim.add, prim.sub) and all(masked):
        y = operands[1]
        return x.plus(y if primitive is prim.add else y.scaled(prim.neg, keeps_zeros=True))
    if primitive is prim.select and not masked[0]:
        choices = zip(operands[1:], (operands[0], prim.bitwise_not(operands[0])), strict=True)
        parts = [_as_cotangent(y).where(c) for y, c in choices if _is_masked(y) or literal(y) != 0]
        return parts[0].plus(parts[1]) if parts[1:] else parts[0]
    return x.scaled(operation, keeps_zeros=False) if _keeps_zero(node, position, others) else None


def _keeps_zero(node: Node, position: int, others: list[Array]) -> bool:
    """Return whether the node scales or casts that operand, or clips it to a range around zero."""
    primitive = node.primitive
    is_extremum = primitive in (prim.maximum, prim.minimum) and node.output.type.dtype.kind != "c"
    if is_extremum and (bound := literal(others[0])) is not None:
        return bool(bound <= 0 if primitive is prim.maximum else bound >= 0)
    if primitive in (prim.neg, prim.convert, prim.real_p, prim.imag_p):
        return is_inexact(node.output.type.dtype)
    return primitive is prim.mul or (primitive is prim.div and position == 0)
