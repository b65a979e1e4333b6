"""Keeping the infinite slope of a root at zero out of `m / (sqrt(v) + eps)`.

Where `m` is 0, the derivative of `m / d` is that of `m`, over `d`, for any `d` that is continuous
and not 0. The quotient rule gives `0 * inf` instead if `d` holds the root of 0, as it does in a
step of Adam, RMSprop or Adagrad for a gradient of 0. The same goes for `m * (rate / d)`.
"""

from collections.abc import Sequence

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Node
from tracer.core.tracing import apply_node, producer
from tracer.primitives.literals import VIEWS

# The root is sought through this many operations, which bounds the work done for each node.
_DEPTH = 8


def without_idle_roots(
    node: Node, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Array | None]:
    """The tangents of a `mul` or `div`, masked where they hold a root of 0 and move nothing."""
    masked, divides = list(tangents), node.primitive is prim.div
    for position in (1,) if divides else (0, 1):
        x, tangent = primals[position], tangents[position]
        steps = ("add", "sqrt") if divides else ("reciprocal", "add", "sqrt")
        if tangent is not None and (at_zero := _root_is_zero(x, steps, _DEPTH)) is not None:
            (result,) = apply_node(node, list(primals))
            is_idle = prim.bitwise_and(prim.equal(result, 0), prim.not_equal(x, 0))
            masked[position] = prim.select(prim.bitwise_and(is_idle, at_zero), 0, tangent)
    return masked


def _root_is_zero(x: Array, steps: Sequence[str], depth: int) -> Array | None:
    """Where the root is 0, if `steps` lead from `x` to one, with views and scalings between."""
    if depth == 0 or (made := producer(x)) is None:
        return None
    node, operands = made
    name, sources = node.primitive.name, operands
    if name in VIEWS:
        found = _root_is_zero(operands[0], steps, depth - 1)
        return None if found is None else apply_node(node, [found])[0]
    if name == steps[0] == "sqrt":
        return prim.equal(x, 0)
    if steps[0] == "reciprocal":
        if name != "div" and node.params.get("exponent") != -1:
            return None
        sources, steps = operands[-1:], steps[1:]
    elif name == steps[0]:
        steps = steps[1:]
    elif name not in ("mul", "div", "convert"):
        return None
    elif name == "div":
        sources = operands[:1]
    roots = (_root_is_zero(y, steps, depth - 1) for y in sources)
    return next((found for found in roots if found is not None), None)
