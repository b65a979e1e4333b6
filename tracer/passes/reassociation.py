"""Reassociation: take sums of products apart into factors, and contract those in a cheap order.

    (a[:, :, None] * b).sum(1)       becomes    a @ b
    ((u[:, None] * v) ** 2).sum()    becomes    (u**2).sum() * (v**2).sum()

Regrouping factors can leave the range of a float where the code as written does not: `(a * b) @ b`
may be finite though `b @ b` is not. So floats are regrouped only where that saves much work, and
then in float64. That holds any product of a few float32 factors. Factors that are float64 already
are checked as the program runs, and are multiplied as written if any is very large or very small.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64
from tracer.core.tracing import same
from tracer.passes.simplifier import branched, is_shared, simplifier
from tracer.passes.view_canonicalisation import axes_after_reshape
from tracer.primitives.matching import Factor, Rules, Term, term, without_views
from tracer.primitives.products import Labels, align
from tracer.primitives.views import Axes, other_axes

# Nested sums and products are opened this far, which gives at most 16 factors to order.
_DEPTH = 4
# A product between 2**-960 and 2**960 leaves room in a float64 for any sum of such products.
_EXPONENT_ROOM = 960

Product = Factor | list["Product"]
"""A product holds factors, grouped as they were written."""

rules = Rules()


@rules.on(prim.reduce_sum)
def _deviations_apart(x: Term, axes: Axes) -> Array | None:
    """Sum `a + c * (x - mean(x))`, as a normalisation's gradient does, in two parts.

    `c` is itself a sum over the same axes, and `sum(a) + c * sum(x - mean(x))` needs no pass over
    the data once it is known. Other sums stay whole, since their terms may cancel. These cancel
    among themselves, and rounding each product with `c` costs as much as summing them apart does.
    """
    # A sum along rows runs tile by tile, and so in cache.
    if 0 not in axes or x.dtype.kind != "f" or x.size < simplifier().costs.smallest_split_sum:
        return None
    if len(terms := _signed_terms(x, False, _DEPTH)) < 2:
        return None
    totals = [_scaled_deviations(y, axes, _DEPTH, False) for y, _ in terms]
    if sum(total is None for total in totals) != 1:
        return None
    result = prim.full([x.shape[axis] for axis in other_axes(axes, x.ndim)], -0.0, x.dtype)
    for (y, negated), total in zip(terms, totals, strict=True):
        total = prim.reduce_sum(y, axes) if total is None else total
        result = prim.sub(result, total) if negated else prim.add(result, total)
    return result


def _signed_terms(x: Term, negated: bool, depth: int) -> list[tuple[Term, bool]]:
    match x:
        case Term(prim.add, [a, b]) if depth:
            return _signed_terms(a, negated, depth - 1) + _signed_terms(b, negated, depth - 1)
        case Term(prim.neg, [a]) if depth:
            return _signed_terms(a, not negated, depth - 1)
    return [(x, negated)]


def _scaled_deviations(x: Term, axes: Axes, depth: int, is_scaled: bool) -> Array | None:
    """Return the sum of `x`, if that is deviations times what is constant along the `axes`."""
    kept = other_axes(axes, x.ndim)

    def outside(y: Array) -> Array | None:
        array, labels = without_views(y)
        shape = [x.shape[axis] for axis in kept]
        return align(array, labels, kept, shape) if set(axes).isdisjoint(labels) else None

    match x:
        case Term(prim.sub, [values, mean]) if is_scaled and _is_mean(mean, values, axes):
            return prim.reduce_sum(x, axes)
        case Term(prim.add, terms) if depth:
            a, b = (_scaled_deviations(y, axes, depth - 1, is_scaled) for y in terms)
            return None if a is None or b is None else prim.add(a, b)
        case Term(prim.mul, factors) if depth:
            for scale, y in (factors, factors[::-1]):
                if (factor := outside(scale)) is not None:
                    total = _scaled_deviations(y, axes, depth - 1, True)
                    return None if total is None else prim.mul(factor, total)
        case Term(prim.select, [where, y, Term(number=0)]) if depth:
            if (mask := outside(where)) is not None:
                total = _scaled_deviations(y, axes, depth - 1, is_scaled)
                return None if total is None else prim.select(mask, total, 0)
    return None


def _is_mean(mean: Term, x: Term, axes: Axes) -> bool:
    count = math.prod(x.shape[axis] for axis in axes)
    match term(without_views(mean).array):
        case Term(prim.div | prim.mul as how, [total, scale]):
            match term(without_views(total).array):
                case Term(prim.reduce_sum, [y], {"axes": summed}) if summed == axes and same(x, y):
                    return bool(scale.number == (count if how is prim.div else 1 / count))
    return False


def _once(rule: Callable[..., Array | None], *operands: Term, **params: Any) -> Array | None:
    """Apply `rule`, but not to the sums and products that such a rule records."""
    if (trace := simplifier()).contracting:
        return None
    trace.contracting = True
    result = rule(*operands, **params)
    trace.contracting = False
    return result


def _sum(x: Array, axes: Axes) -> Array | None:
    """Regroup a sum of products, or else make it a `dot` if it is a product of matrices."""
    if (total := _sum_before_flattening(x, axes)) is not None:
        return total
    labels = tuple(range(x.ndim))
    out, sizes = other_axes(axes, x.ndim), dict(enumerate(x.shape))
    total = _regrouped(_product_of(x, labels, open_any=True), out, sizes, tf32=False)
    if total is not None:
        return total
    factors = factors_of(x, open_any=True)
    whole = [factor for factor in factors if factor.array.size == x.size]
    smaller = [factor for factor in factors if factor.array.size < x.size]
    # Beside a whole factor, one that is constant along the sum makes no product of matrices.
    if whole and all(set(axes).isdisjoint(factor.labels) for factor in smaller):
        return None
    return as_written(factors, out, sizes, tf32=False)


def _sum_before_flattening(x: Array, axes: Axes) -> Array | None:
    """Drop a reshape that only merges summed axes, from a sum of elements or of their squares."""
    match term(x):
        case Term(prim.reshape_p, [source]):
            exponent = 1
        case Term(prim.integer_pow_p, [Term(prim.reshape_p, [source])], {"exponent": 2}):
            exponent = 2
        case Term(prim.mul, [Term(prim.reshape_p, [source]) as a, b]) if same(a, b):
            exponent = 2
        case _:
            return None
    kept = other_axes(axes, x.ndim)
    places = axes_after_reshape([axis for axis in kept if x.shape[axis] > 1], x.shape, source.shape)
    if places is None or source.ndim <= x.ndim:
        return None
    summand, summed = prim.integer_pow(source, exponent), other_axes(places, source.ndim)
    total = _sum(summand, summed)
    total = prim.reduce_sum(summand, summed) if total is None else total
    return prim.reshape(total, [x.shape[axis] for axis in kept])


def _dot(a: Array, b: Array, labels: Labels, tf32: bool) -> Array:
    """Regroup a product, free of views, and move a negation to where it has fewest elements."""
    a_labels, b_labels, out_labels = labels
    if same(a, b) and a_labels == b_labels and list(out_labels) == sorted(out_labels):
        summed = tuple(axis for axis, label in enumerate(a_labels) if label not in out_labels)
        if (total := _sum_before_flattening(prim.mul(a, a), summed)) is not None:
            return total
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    factors = [without_views(a, a_labels), without_views(b, b_labels)]

    small, large = sorted(range(2), key=lambda index: factors[index].array.size)
    negate_result = False
    match term(factors[large].array):
        case Term(prim.neg, [opposite]) if (size := factors[small].array.size) < opposite.size:
            factors[large] = without_views(opposite, factors[large].labels)
            negate_result = math.prod(sizes[label] for label in out_labels) < size
            if not negate_result:
                factors[small] = Factor(prim.neg(factors[small].array), factors[small].labels)
    result = _regrouped([_product_of(*factor) for factor in factors], out_labels, sizes, tf32)
    result = as_written(factors, out_labels, sizes, tf32) if result is None else result
    return prim.neg(result) if negate_result else result


rules.on(prim.reduce_sum)(functools.partial(_once, _sum))
rules.on(prim.dot_p)(functools.partial(_once, _dot))


def factors_of(x: Array, open_any: bool = False) -> list[Factor]:
    """Return the two operands of `x` if it is a product worth opening, and else `x` alone."""
    return _leaves(_product_of(x, tuple(range(x.ndim)), open_any, depth=1))


def _product_of(x: Array, labels: Axes, open_any: bool = False, depth: int = _DEPTH) -> Product:
    """Return arrays, free of broadcasts, transposes and axes of size 1, whose product is `x`.

    A product is opened if it is larger than all of its factors. With `open_any`, so is any other
    that nothing else uses, if it has a smaller factor.
    """
    x, labels = without_views(x, labels)
    match term(x):
        case Term(prim.mul, operands) if depth:
            parts = [_product_of(y, labels, open_any, depth - 1) for y in operands]
        case Term(prim.integer_pow_p, [base], {"exponent": 2}) if depth:
            parts, open_any = [_product_of(base, labels, False, depth - 1)] * 2, False
        case _:
            return Factor(x, labels)
    smaller = [part.array.size < x.size for part in _leaves(parts)]
    if all(smaller) or (open_any and any(smaller) and not is_shared(x)):
        return parts
    return Factor(x, labels)


def _leaves(product: Product) -> list[Factor]:
    if isinstance(product, Factor):
        return [product]
    return [factor for part in product for factor in _leaves(part)]


def as_written(factors: list[Factor], out: Axes, sizes: dict[int, int], tf32: bool) -> Array:
    """Multiply one or two `factors`, and sum over every label of `sizes` not in `out`."""
    if len(factors) == 2:
        a, b = factors
        summed = set(a.labels).intersection(b.labels).difference(out)
        factors = [_multiply(a, b, sizes.keys() - summed, out, sizes, tf32)]
        sizes = {label: size for label, size in sizes.items() if label not in summed}
    return _contracted(factors, out, sizes, tf32)


def _regrouped(product: Product, out: Axes, sizes: dict[int, int], tf32: bool) -> Array | None:
    """Sum `product` in the cheapest order, or return None if that would save little."""
    factors, trace = _leaves(product), simplifier()
    dtype, groups = factors[0].array.dtype, [set(factor.labels) for factor in factors]
    terms, costs = math.prod(sizes[label] for label in set().union(*groups)), trace.costs
    is_plain = len(groups) <= 2 and (groups[0] ^ groups[-1]).issubset(out)
    if is_plain or terms < costs.smallest_regrouping_gain * max(x.size for x, _ in factors):
        return None
    if dtype.kind != "f":
        return _contracted(factors, out, sizes, tf32)

    def in_float64() -> Array:
        wide = [Factor(prim.convert(x, FLOAT64), labels) for x, labels in factors]
        return prim.convert(_contracted(wide, out, sizes, tf32=False), dtype)

    def multiplied(part: Product) -> Array:
        if isinstance(part, Factor):
            return align(*part, list(sizes), list(sizes.values()))
        return prim.mul(*map(multiplied, part))

    def term_by_term() -> Array:
        # The condition holds here. Selecting by it keeps the terms from being regrouped again.
        summand = Factor(prim.select(is_extreme, multiplied(product), 0), tuple(sizes))
        return _contracted([summand], out, sizes, tf32=False)

    least = 0.5 ** (_EXPONENT_ROOM // len(factors))
    if least <= float(np.finfo(dtype).smallest_subnormal):
        return in_float64()
    if terms < costs.smallest_checked_sum:
        return None
    is_extreme = functools.reduce(prim.bitwise_or, [_is_extreme(x, least) for x, _ in factors])
    # The branches are simplified in turn. The cheap one may hold the same sum, and must not branch.
    trace.costs = replace(costs, smallest_checked_sum=terms + 1)
    result = branched(is_extreme, term_by_term, in_float64)
    trace.costs = costs
    return result


def _is_extreme(x: Array, least: float) -> Array:
    """Return whether the size of any element but 0 is below `least`, or above its reciprocal."""
    size = prim.abs(prim.convert(x, FLOAT64))
    is_tiny = prim.bitwise_and(prim.less(0, size), prim.less(size, least))
    return prim.reduce_max(prim.bitwise_or(is_tiny, prim.less(1 / least, size)), range(x.ndim))


def _contracted(factors: list[Factor], out: Axes, sizes: dict[int, int], tf32: bool) -> Array:
    """Multiply `factors` and sum over every label not in `out`, taking the cheapest pair first."""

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
    """Multiply two factors, as a `dot` if they share a label that is not `needed` afterwards."""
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
