"""The modified Bessel functions of orders 0 and 1, times exp(-|x|)."""

import math

from tracer.core.array import Array
from tracer.primitives.elementary import exp, smooth, sqrt
from tracer.primitives.elementwise import Elementwise, add, div, mul, neg, select, sub
from tracer.primitives.logic import less
from tracer.primitives.piecewise import abs
from tracer.primitives.series import from_scipy, odd_from_scipy, polynomial

_FAR = 25
"""From here on, the terms of Hankel's expansion fall below the precision of float64."""
_I1_OVER_X = [1 / (2 * 4**n * math.factorial(n) * math.factorial(n + 1)) for n in range(10)]
"""Its series in x^2, for |x| <= 1."""


def _far_slope(size: Array, order: int) -> Array:
    """Hankel's expansion, differentiated term by term. The plain formulas cancel out here."""
    term, terms = 1 / math.sqrt(2 * math.pi), []
    for n in range(22):
        terms.append(-(n + 0.5) * term)
        term *= ((2 * n + 1) ** 2 - 4 * order**2) / (8 * (n + 1))
    return div(div(polynomial(div(1, size), terms), size), sqrt(size))


def _signed(value: Array, x: Array) -> Array:
    """At the corner at 0 this takes the right side, as the derivative of `abs` does."""
    return select(less(x, 0), neg(value), value)


def _i0e_slope(x: Array, y: Array) -> Array:
    size = abs(x)
    return _signed(select(less(_FAR, size), _far_slope(size, 0), sub(i1e(size), y)), x)


def _i1e_slope(x: Array, y: Array) -> Array:
    size = abs(x)
    near = mul(polynomial(mul(x, x), _I1_OVER_X), exp(neg(size)))
    plain = sub(i0e(x), add(_signed(y, x), select(less(size, 1), near, div(y, x))))
    return select(less(_FAR, size), _far_slope(size, 1), plain)


i0e: Elementwise = smooth("i0e", from_scipy("i0e"), _i0e_slope)
i1e: Elementwise = smooth("i1e", odd_from_scipy("i1e"), _i1e_slope)
