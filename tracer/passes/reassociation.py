"""Sums of products: take them apart into factors, and contract those in a cheap order.

This is how multiply-then-sum becomes a `dot`, and how a sum over an outer product avoids it.

Regrouping factors can leave the range of a float where the code as written does not: `(a * b) @ b`
may be finite though `b @ b` is not. So floats are regrouped only where that saves much work, and
then in float64. That holds any product of a few float32 factors. Factors that are float64 already
are checked as the program runs, and are multiplied as written if any is very large or very small.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer, same
from tracer.passes.simplifier import (
    argument_of,
    axes_after_reshape,
    branched,
    is_shared,
    simplifier,
    squeezed,
    unbroadcast,
)
from tracer.primitives.products import Labels, align
from tracer.primitives.views import Axes, inverse, other_axes

# Nested products are opened this far, which gives at most 16 factors to order.
_DEPTH = 4
# Regrouping pays if there are this many terms for each element of the largest factor.
_LEAST_SAVING = 4
# Checking the factors and branching pays for a sum of this many terms.
_FEWEST_CHECKED = 4096
# A product between 2**-960 and 2**960 leaves room in a float64 for any sum of such products.
_EXPONENT_ROOM = 960


class Factor(NamedTuple):
    array: Array
    labels: Axes


Product = Factor | list["Product"]
"""Factors, grouped as they were written."""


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
    out, sizes = other_axes(axes, x.ndim), dict(enumerate(x.shape))
    total = _regrouped(_product_of(x, labels, open_any=True), out, sizes, tf32=False)
    if total is not None:
        return total
    factors = factors_of(x, labels, open_any=True)
    whole = [factor for factor in factors if factor.array.size == x.size]
    smaller = [factor for factor in factors if factor.array.size < x.size]
    # Beside a whole factor, one that is constant along the sum makes no product of matrices.
    if whole and all(set(axes).isdisjoint(factor.labels) for factor in smaller):
        return None
    return as_written(factors, out, sizes, tf32=False)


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
    factors = [without_views(a, a_labels), without_views(b, b_labels)]

    small, large = sorted(range(2), key=lambda index: factors[index].array.size)
    opposite, negate_result = argument_of(factors[large].array, "neg"), False
    if opposite is not None and factors[small].array.size < opposite.size:
        factors[large] = without_views(opposite, factors[large].labels)
        negate_result = math.prod(sizes[label] for label in out_labels) < factors[small].array.size
        if not negate_result:
            factors[small] = Factor(prim.neg(factors[small].array), factors[small].labels)
    result = _regrouped([_product_of(*factor) for factor in factors], out_labels, sizes, tf32)
    result = as_written(factors, out_labels, sizes, tf32) if result is None else result
    return prim.neg(result) if negate_result else result


def factors_of(x: Array, labels: Axes, open_any: bool = False) -> list[Factor]:
    """The two operands of `x` if it is a product that is worth opening, and else `x` alone."""
    return _leaves(_product_of(x, labels, open_any, depth=1))


def _product_of(x: Array, labels: Axes, open_any: bool = False, depth: int = _DEPTH) -> Product:
    """Arrays, free of broadcasts, transposes and axes of size 1, whose product is `x`.

    A product is opened if it is larger than all of its factors. With `open_any`, so is any other
    that nothing else uses, if it has a smaller factor.
    """
    x, labels = without_views(x, labels)
    made = producer(x)
    if made is None or depth == 0:
        return Factor(x, labels)
    node, operands = made
    if node.primitive.name == "mul":
        parts = [_product_of(y, labels, open_any, depth - 1) for y in operands]
    elif node.primitive.name == "integer_pow" and node.params["exponent"] == 2:
        parts, open_any = [_product_of(operands[0], labels, False, depth - 1)] * 2, False
    else:
        return Factor(x, labels)
    smaller = [part.array.size < x.size for part in _leaves(parts)]
    if all(smaller) or (open_any and any(smaller) and not is_shared(x)):
        return parts
    return Factor(x, labels)


def _leaves(product: Product) -> list[Factor]:
    if isinstance(product, Factor):
        return [product]
    return [factor for part in product for factor in _leaves(part)]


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


def as_written(factors: list[Factor], out: Axes, sizes: dict[int, int], tf32: bool) -> Array:
    """The product of one or two `factors`, summed over every label of `sizes` not in `out`."""
    if len(factors) == 2:
        a, b = factors
        summed = set(a.labels).intersection(b.labels).difference(out)
        factors = [_multiply(a, b, sizes.keys() - summed, out, sizes, tf32)]
        sizes = {label: size for label, size in sizes.items() if label not in summed}
    return _contracted(factors, out, sizes, tf32)


def _regrouped(product: Product, out: Axes, sizes: dict[int, int], tf32: bool) -> Array | None:
    """The sum of `product` in the cheapest order, or None if that would save little."""
    factors = _leaves(product)
    dtype, groups = factors[0].array.dtype, [set(factor.labels) for factor in factors]
    terms = math.prod(sizes[label] for label in set().union(*groups))
    is_plain = len(groups) <= 2 and (groups[0] ^ groups[-1]).issubset(out)
    if is_plain or terms < _LEAST_SAVING * max(factor.array.size for factor in factors):
        return None
    if dtype.kind != "f":
        return _contracted(factors, out, sizes, tf32)

    def in_float64(*arrays: Array) -> Array:
        pairs = zip(arrays, factors, strict=False)
        wide = [Factor(prim.convert(x, FLOAT64), factor.labels) for x, factor in pairs]
        return prim.convert(_contracted(wide, out, sizes, tf32=False), dtype)

    def term_by_term(*arrays: Array) -> Array:
        remaining, labels, shape = iter(arrays), list(sizes), list(sizes.values())

        def multiplied(part: Product) -> Array:
            if isinstance(part, Factor):
                return align(next(remaining), part.labels, labels, shape)
            return prim.mul(*map(multiplied, part))

        # The condition holds here. Selecting by it keeps the terms from being regrouped again.
        summand = Factor(prim.select(arrays[-1], multiplied(product), 0), tuple(labels))
        return _contracted([summand], out, sizes, tf32=False)

    arrays, least = [factor.array for factor in factors], 0.5 ** (_EXPONENT_ROOM // len(factors))
    if least <= float(np.finfo(dtype).smallest_subnormal):
        return in_float64(*arrays)
    if terms < _FEWEST_CHECKED:
        return None
    is_extreme = functools.reduce(prim.bitwise_or, [_is_extreme(x, least) for x in arrays])
    return branched(is_extreme, term_by_term, in_float64, [*arrays, is_extreme])


def _is_extreme(x: Array, least: float) -> Array:
    """Whether the size of any element but 0 is below `least`, or above its reciprocal."""
    size = prim.abs(prim.convert(x, FLOAT64))
    is_tiny = prim.bitwise_and(prim.less(0, size), prim.less(size, least))
    return prim.reduce_max(prim.bitwise_or(is_tiny, prim.less(1 / least, size)), range(x.ndim))


def _contracted(factors: list[Factor], out: Axes, sizes: dict[int, int], tf32: bool) -> Array:
    """The product of `factors`, summed over every label not in `out`, in the cheapest order."""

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
