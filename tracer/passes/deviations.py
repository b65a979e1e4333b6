"""Summing deviations from a mean apart from the other terms of a sum.

The gradient of a normalisation sums `a + c * (x - mean(x))`, where `c` is itself a sum over the
same axes. As `sum(a) + c * sum(x - mean(x))` it needs no pass over the data once `c` is known.
Other sums are not taken apart, since their terms may cancel. These cancel among themselves, and
rounding each product with `c` costs as much accuracy as summing them apart does.
"""

import math
from collections.abc import Iterator
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer, same
from tracer.passes.reassociation import Factor, without_views
from tracer.passes.simplifier import made_by
from tracer.primitives.literals import literal
from tracer.primitives.products import align
from tracer.primitives.views import Axes, other_axes

# Smaller arrays stay in cache, where another pass costs no more than another sum.
_SMALLEST = 2**16
_DEPTH = 4


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive is not prim.reduce_sum:
        return None
    (x,), axes = operands, params["axes"]
    # A sum along rows runs tile by tile, and so in cache.
    if 0 not in axes or x.size < _SMALLEST or x.dtype.kind != "f":
        return None
    terms = list(_terms(x, prim.add, _DEPTH))
    if len(terms) < 2:
        return None
    totals = [_scaled_deviations(term, axes, _DEPTH) for _, term in terms]
    if sum(total is None for total in totals) != 1:
        return None
    result = prim.full([x.shape[axis] for axis in other_axes(axes, x.ndim)], -0.0, x.dtype)
    for (combine, term), total in zip(terms, totals, strict=True):
        result = combine(result, prim.reduce_sum(term, axes) if total is None else total)
    return result


def _terms(
    x: Array, sign: prim.Elementwise, depth: int
) -> Iterator[tuple[prim.Elementwise, Array]]:
    """Each with `add` or `sub`, by which it enters `x`."""
    node, operands = producer(x) or (None, [])
    name = node.primitive.name if node and depth else None
    if name not in ("add", "neg"):
        yield sign, x
        return
    opposite = prim.sub if sign is prim.add else prim.add
    for operand in operands:
        yield from _terms(operand, opposite if name == "neg" else sign, depth - 1)


def _scaled_deviations(x: Array, axes: Axes, depth: int, is_scaled: bool = False) -> Array | None:
    """The sum of `x`, if that is deviations times what is constant along the `axes`."""
    labels = tuple(range(x.ndim))
    kept = other_axes(axes, x.ndim)

    def as_total(factor: Factor) -> Array | None:
        if not set(axes).isdisjoint(factor.labels):
            return None
        return align(*factor, kept, [x.shape[axis] for axis in kept])

    if is_scaled and _are_deviations(x, axes):
        return prim.reduce_sum(x, axes)
    node, operands = producer(x) or (None, [])
    name = node.primitive.name if node and depth else None
    if name == "add":
        a, b = (_scaled_deviations(term, axes, depth - 1, is_scaled) for term in operands)
        return None if a is None or b is None else prim.add(a, b)
    if name == "mul":
        for scale, other in (operands, operands[::-1]):
            if (factor := as_total(without_views(scale, labels))) is not None:
                total = _scaled_deviations(other, axes, depth - 1, True)
                return None if total is None else prim.mul(factor, total)
    if name == "select" and literal(operands[2]) == 0:
        mask = as_total(without_views(operands[0], labels))
        if mask is not None:
            total = _scaled_deviations(operands[1], axes, depth - 1, is_scaled)
            return None if total is None else prim.select(mask, total, 0)
    return None


def _are_deviations(x: Array, axes: Axes) -> bool:
    if not (made := made_by(x, "sub")):
        return False
    values, centre = made[1]
    mean, labels = without_views(centre, tuple(range(x.ndim)))
    count = math.prod(x.shape[axis] for axis in axes)
    node, operands = producer(mean) or (None, [])
    scale = {"div": count, "mul": 1 / count}.get(node.primitive.name if node else "")
    if scale is None or literal(operands[1]) != scale:
        return False
    total = made_by(without_views(operands[0], labels).array, "reduce_sum")
    return bool(total and total[0].params["axes"] == axes and same(total[1][0], values))
