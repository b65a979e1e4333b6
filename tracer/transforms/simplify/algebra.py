"""Sums of products: take them apart into factors, and contract those in a cheap order.

This is how multiply-then-sum becomes a `dot`, and how a sum over an outer product avoids it.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer, same
from tracer.primitives.products import Labels, align
from tracer.primitives.views import Axes, inverse, other_axes
from tracer.transforms.simplify.matching import (
    argument_of,
    axes_after_reshape,
    is_shared,
    simplifier,
    squeezed,
    unbroadcast,
)

# Nested products are opened this far, which gives at most 16 factors to order.
_DEPTH = 4


class Factor(NamedTuple):
    array: Array
    labels: Axes


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive.name not in ("dot", "reduce_sum") or (trace := simplifier()).contracting:
        return None
    trace.contracting = True
    try:
        if primitive.name == "dot":
            return _dot(operands[0], operands[1], params["labels"], params["tf32"])
        return _sum(operands[0], params["axes"])
    finally:
        trace.contracting = False


def _sum(x: Array, axes: Axes) -> Array | None:
    if (total := _sum_before_flattening(x, axes)) is not None:
        return total
    labels = tuple(range(x.ndim))
    factors = factors_of(x, labels, open_any=True)
    whole = [factor for factor in factors if factor.array.size == x.size]
    smaller = [factor for factor in factors if factor.array.size < x.size]
    # Beside a whole factor, one that is constant along the sum saves too little to reorder for.
    if whole and all(set(axes).isdisjoint(factor.labels) for factor in smaller):
        return None
    if x.dtype == FLOAT32 and not whole and _are_summed_apart(factors, axes):
        # One factor's own sum, above all of squares, may overflow where no term of the whole does.
        factors = [Factor(prim.convert(array, FLOAT64), labels) for array, labels in factors]
    total = contracted(factors, other_axes(axes, x.ndim), dict(enumerate(x.shape)), tf32=False)
    return prim.convert(total, x.dtype)


def _are_summed_apart(factors: list[Factor], axes: Axes) -> bool:
    """Whether there are several different factors, and none shares a summed axis with another."""
    summed = {frozenset(factor.labels).intersection(axes) for factor in factors}
    return len(summed) > 1 and all(a.isdisjoint(b) for a, b in combinations(summed, 2))


def _sum_before_flattening(x: Array, axes: Axes) -> Array | None:
    """A sum of elements, or of squares, needs no reshape that only merges the summed axes."""
    node, operands = producer(x) or (None, [])
    is_square = node is not None and (
        node.params.get("exponent") == 2 or (node.primitive is prim.mul and same(*operands))
    )
    source = argument_of(operands[0] if is_square else x, "reshape")
    if source is None or source.ndim <= x.ndim:
        return None
    kept = other_axes(axes, x.ndim)
    places = axes_after_reshape([axis for axis in kept if x.shape[axis] > 1], x.shape, source.shape)
    if places is None:
        return None
    summand = prim.integer_pow(source, 2) if is_square else source
    summed = other_axes(places, source.ndim)
    total = _sum(summand, summed)
    total = prim.reduce_sum(summand, summed) if total is None else total
    return prim.reshape(total, [x.shape[axis] for axis in kept])


def _dot(a: Array, b: Array, labels: Labels, tf32: bool) -> Array:
    a_labels, b_labels, out_labels = labels
    if same(a, b) and a_labels == b_labels and list(out_labels) == sorted(out_labels):
        summed = tuple(axis for axis, label in enumerate(a_labels) if label not in out_labels)
        if (total := _sum_before_flattening(prim.mul(a, a), summed)) is not None:
            return total
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    factors = factors_of(a, a_labels) + factors_of(b, b_labels)

    order = sorted(range(len(factors)), key=lambda index: factors[index].array.size)
    small, large = factors[order[0]], factors[order[-1]]
    opposite = argument_of(large.array, "neg")
    if opposite is None or small.array.size == large.array.size:
        return contracted(factors, out_labels, sizes, tf32)
    negate_result = math.prod(sizes[label] for label in out_labels) < small.array.size
    if not negate_result:
        factors[order[0]] = Factor(prim.neg(small.array), small.labels)
    factors[order[-1] : order[-1] + 1] = factors_of(opposite, large.labels)
    result = contracted(factors, out_labels, sizes, tf32)
    return prim.neg(result) if negate_result else result


def factors_of(x: Array, labels: Axes, open_any: bool = False, depth: int = _DEPTH) -> list[Factor]:
    """Arrays, free of broadcasts, transposes and axes of size 1, whose product is `x`.

    A product is opened if it is larger than all of its factors. With `open_any`, so is any other
    that nothing else uses, if it has a smaller factor.
    """
    x, labels = without_views(x, labels)
    made = producer(x)
    if made is None or depth == 0:
        return [Factor(x, labels)]
    node, operands = made
    if node.primitive.name == "mul":
        parts = [part for y in operands for part in factors_of(y, labels, open_any, depth - 1)]
    elif node.primitive.name == "integer_pow" and node.params["exponent"] == 2:
        parts, open_any = factors_of(operands[0], labels, False, depth - 1) * 2, False
    else:
        return [Factor(x, labels)]
    smaller = [part.array.size < x.size for part in parts]
    if all(smaller) or (open_any and any(smaller) and not is_shared(x)):
        return parts
    return [Factor(x, labels)]


def without_views(x: Array, labels: Axes) -> Factor:
    while True:
        made = producer(x)
        axes: Sequence[int]
        if made and made[0].primitive.name == "transpose":
            source, axes = made[1][0], inverse(made[0].params["permutation"])
        else:
            source, axes = unbroadcast(x)
            if same(source, x):
                source, axes = squeezed(x)
        if same(source, x):
            return Factor(x, labels)
        x, labels = source, tuple(labels[axis] for axis in axes)


def contracted(factors: list[Factor], out: Axes, sizes: dict[int, int], tf32: bool) -> Array:
    """The product of `factors`, summed over every label of `sizes` that is not in `out`."""

    def size(labels: Iterable[int]) -> int:
        return math.prod(sizes[label] for label in labels)

    def needed_without(*indices: int) -> set[int]:
        others = [factor for index, factor in enumerate(factors) if index not in indices]
        return set(out).union(*(factor.labels for factor in others))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(factors[index].labels) for index in pair)
        return a != b, size((a | b) & needed_without(*pair))

    repeats = size(sizes.keys() - needed_without())
    while True:
        factors = [_sum_to(factor, needed_without(index)) for index, factor in enumerate(factors)]
        if len(factors) == 1:
            break
        first, second = min(combinations(range(len(factors)), 2), key=cost)
        needed = needed_without(first, second)
        factors[first] = _multiply(factors[first], factors[second], needed, out, sizes, tf32)
        del factors[second]

    ((result, labels),) = factors
    if repeats != 1:
        count = np.array(repeats).astype(result.dtype)  # An integer wraps, as its sum would.
        result = prim.mul(result, prim.full((), count, result.dtype))
    return align(result, labels, out, [sizes[label] for label in out])


def _sum_to(factor: Factor, needed: set[int]) -> Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in needed]
    kept = tuple(label for label in factor.labels if label in needed)
    return Factor(prim.reduce_sum(factor.array, axes), kept)


def _multiply(
    a: Factor, b: Factor, needed: set[int], out: Axes, sizes: dict[int, int], tf32: bool
) -> Factor:
    larger, smaller = (a, b) if a.array.size >= b.array.size else (b, a)
    present = tuple(dict.fromkeys(larger.labels + smaller.labels))
    labels = tuple(label for label in present if label in needed)
    if set(labels) <= set(out):
        labels = tuple(label for label in out if label in labels)
    if len(labels) < len(present):
        free = [label for label in labels if label not in a.labels or label not in b.labels]
        if free and free[0] in b.labels:
            a, b = b, a  # As in a matrix product, the first operand gives the result its rows.
        return Factor(prim.dot(a.array, b.array, (a.labels, b.labels, labels), tf32), labels)
    shape = [sizes[label] for label in labels]
    return Factor(prim.mul(align(*a, labels, shape), align(*b, labels, shape)), labels)
