"""Range analysis: bound the values of integers, to settle comparisons and drop index checks.

i % 10 < 10    becomes    True, so `x[i % 10]` needs no check and no wrapping
"""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, product, starmap

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.primitive import Kind, Primitive
from tracer.passes.simplifier import simplifier
from tracer.primitives.matching import Rules, Term
from tracer.primitives.reductions import extremes

# Operands are followed this far from a comparison, which bounds the work done for each.
_DEPTH = 24
# Each of these is greatest and least at corners of its operands' ranges.
_MONOTONIC: dict[Primitive | None, Callable[..., float]] = {
    prim.add: operator.add,
    prim.sub: operator.sub,
    prim.mul: operator.mul,
    prim.neg: operator.neg,
    prim.minimum: min,
    prim.maximum: max,
}
_COPYING = (prim.gather_p, prim.convert, prim.bitcast, prim.reduce_max, prim.reduce_min)
_UNKNOWN = (-math.inf, math.inf)

rules = Rules()


def _settled(compare: Callable[[float, float], bool], a: Term, b: Term) -> Array | None:
    if a.dtype.kind not in "iu":
        return None
    (a_least, a_greatest), (b_least, b_greatest) = _range(a, _DEPTH), _range(b, _DEPTH)
    always, ever = compare(a_greatest, b_least), compare(a_least, b_greatest)
    return prim.full(a.shape, always, BOOL) if always == ever else None


rules.on(prim.less)(partial(_settled, operator.lt))
rules.on(prim.less_equal)(partial(_settled, operator.le))


@rules.on(prim.check_p)
def _needless_check(bad: Term, value: Term, **_: object) -> list[Array] | None:
    """Drop a check that cannot raise, since `bad` is false or has been checked already."""
    checked = simplifier().checked
    repeats = bad.variable in checked
    checked.add(bad.variable)
    return [] if repeats or bad.size == 0 or bad.number is False else None


def _range(x: Term, depth: int) -> tuple[float, float]:
    """Return the least and greatest values of `x`, which are its dtype's if it may wrap."""
    if x.dtype.kind == "f":
        return _UNKNOWN
    ranges = simplifier().ranges
    if x.variable not in ranges:
        has_values = depth and all(y.size for y in (x, *x.operands))
        values = list(_corners(x, partial(_range, depth=depth - 1)) if has_values else _UNKNOWN)
        least, greatest = map(int, extremes(x.dtype))
        may_wrap = min(values) < least or max(values) > greatest
        ranges[x.variable] = (least, greatest) if may_wrap else (min(values), max(values))
    return ranges[x.variable]


def _corners(x: Term, range_of: Callable[[Term], tuple[float, float]]) -> Iterable[float]:
    """Return some values between which all those of `x` lie, if it does not wrap."""
    match x:
        case Term(prim.constant, _, {"value": value}):
            return int(value.min()), int(value.max())
        case Term(prim.iota_p):
            return 0, x.size - 1
        case Term(primitive, [source, *_]) if x.kind is Kind.VIEW or primitive in _COPYING:
            return range_of(source)
        case Term(primitive, operands) if primitive in _MONOTONIC:
            return starmap(_MONOTONIC[primitive], product(*map(range_of, operands)))
        case Term(prim.select, [_, *choices]) | Term(prim.concatenate_p, choices):
            return chain(*map(range_of, choices))
        case Term(prim.remainder, [_, divisor]) if range_of(divisor)[0] > 0:
            return 0, range_of(divisor)[1] - 1
        case Term(prim.floor_divide, [dividend, divisor]) if range_of(divisor)[0] > 0:
            return starmap(operator.floordiv, product(range_of(dividend), range_of(divisor)))
    return _UNKNOWN
