"""Following masks through a backward function that a user wrote, or along a Jacobian's column.

Every operation runs as it is written. Those that take a zero cotangent to zero, for any finite
residual, pass its mask on; the others get the plain array.
"""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.graph import Graph, Node
from tracer.core.tracing import Trace, apply, apply_node, replay
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.literals import VIEWS, literal
from tracer.transforms.rewriting import inline_calls


def replay_with_masks(graph: Graph, inputs: Sequence[Array | Cotangent]) -> list[Cotangent]:
    if any(map(_is_masked, inputs)):
        graph = inline_calls(graph)
    return list(map(_as_cotangent, replay(graph, list(map(_plain_if_whole, inputs)), _step)))


def replay_on_masked(graph: Graph, inputs: Sequence[Array | Cotangent]) -> list[Array]:
    """The plain outputs of `graph`. Its calls stay calls, so that they still run compiled."""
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
        if node.primitive.name == "call":
            return _masked_call(node, operands)
        if result := _masked_result(node, operands):
            return [_plain_if_whole(result)]
    return apply_node(node, list(map(_plain, operands)))


def _masked_call(node: Node, operands: list[Any]) -> Sequence[Array | Cotangent]:
    graph = node.params["graph"]
    leaves, structure = tree.flatten(operands)

    def build() -> tuple[Graph, tree.TreeDef]:
        with Trace("masks") as trace:
            inputs = structure.unflatten([trace.new_input(leaf.type) for leaf in leaves])
            outputs, out_structure = tree.flatten(replay(graph, inputs, _step))
            return trace.finish(outputs), out_structure

    body, out_structure = graph.derive(("masks", structure), build)
    return list(
        out_structure.unflatten(apply(node.primitive, leaves, node.params | {"graph": body}))
    )


def _mask_of(x: Array | Cotangent) -> Array:
    if isinstance(x, Cotangent):
        return x.full_mask()
    return prim.full(x.shape, literal(x) != 0, BOOL)


def _masked_result(node: Node, operands: list[Any]) -> Cotangent | None:
    name, masked = node.primitive.name, list(map(_is_masked, operands))
    position = masked.index(True)
    x: Cotangent = operands[position]
    others = [_plain(y) for index, y in enumerate(operands) if index != position]

    def operation(y: Array) -> Array:
        return apply_node(node, [*others[:position], y, *others[position:]])[0]

    if name in VIEWS or name == "gather":
        return x.moved(operation)
    if name == "pad":
        return x.placed(operation)
    if name == "concatenate":
        return Cotangent(operation(x.applied()), apply_node(node, list(map(_mask_of, operands)))[0])
    if name == "reduce_sum":
        return x.sum(node.params["axes"])
    if name == "dot":
        a, b, out = node.params["labels"]
        return x.dot(others[0], (b, a, out) if position else (a, b, out), node.params["tf32"])
    if name in ("add", "sub") and all(masked):
        return x.plus(
            operands[1].scaled(prim.neg, keeps_zeros=True) if name == "sub" else operands[1]
        )
    if name == "select" and not masked[0]:
        choices = zip(operands[1:], (operands[0], prim.bitwise_not(operands[0])), strict=True)
        parts = [_as_cotangent(y).where(c) for y, c in choices if _is_masked(y) or literal(y) != 0]
        return parts[0].plus(parts[1]) if parts[1:] else parts[0]
    if name == "mul" or (name == "div" and position == 0) or _keeps_zero(node, others):
        return x.scaled(operation, keeps_zeros=False)
    return None


def _keeps_zero(node: Node, others: list[Array]) -> bool:
    """Whether this changes a sign or a precision, or clips to a range that holds zero."""
    name = node.primitive.name
    if name in ("maximum", "minimum") and (bound := literal(others[0])) is not None:
        return bool(bound <= 0 if name == "maximum" else bound >= 0)
    return name in ("neg", "convert") and node.output.type.dtype.kind == "f"
