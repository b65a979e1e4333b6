"""The special functions that samplers need, composed from elementwise primitives."""

import math
from collections.abc import Sequence

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.random.coefficients import ERFC, ERFINV_CENTRE, ERFINV_FAR, ERFINV_TAIL, Ratios

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B_2, B_4 and so on, for Stirling's series."""
_SHIFT = 10
"""From here on, those terms reach the precision of float64."""


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[-1] * x
    for coefficient in reversed(coefficients[1:-1]):
        total = (total + coefficient) * x
    return total + coefficients[0]


def _fraction(ratios: Ratios, x: Array) -> list[Array]:
    """The numerator and the denominator, so that a choice of several takes one division."""
    return [_polynomial(coefficients, x) for coefficients in ratios[x.dtype]]


def _choose(condition: Array, first: list[Array], second: list[Array]) -> list[Array]:
    return [tnp.where(condition, a, b) for a, b in zip(first, second, strict=True)]


def erfinv(u: Array, gap: Array | None = None) -> Array:
    """The inverse of erf, for -1 < u < 1.

    `gap` is 1 - u^2, from a caller who knows it better than the rounded `u` tells.
    """
    w = -tnp.log((1 - u) * (1 + u) if gap is None else gap)
    root = tnp.sqrt(w)
    tail = _fraction(ERFINV_TAIL, root - 2)
    if gap is not None and u.dtype in ERFINV_FAR:
        tail = _choose(root < 6.05, tail, _fraction(ERFINV_FAR, root - 6.05))
    numerator, denominator = _choose(w < 4, _fraction(ERFINV_CENTRE, w), tail)
    return u * (numerator / denominator)


def erfc(x: Array) -> Array:
    """1 - erf(x). Rounding x^2 costs a relative error of x^2 ulps, as rounding x itself does."""
    negative = x < 0
    size = tnp.minimum(tnp.where(negative, -x, x), 28)  # The result is 0 from there on.
    numerator, denominator = _fraction(ERFC, size)
    tail = tnp.exp(-size * size) * (numerator / denominator)
    return tnp.where(negative, 2 - tail, tail)


def _stirling_series(x: Array) -> Array:
    terms = [number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI, 1)]
    inverse = 1 / x
    return _polynomial(terms, inverse * inverse) * inverse


def lgamma(x: Array) -> Array:
    """log(Gamma(x)) for finite x > 0. The error is absolute near its zeros at 1 and 2."""
    small = x < _SHIFT
    rising = math.prod([x + n for n in range(1, _SHIFT)], start=x)
    y = tnp.where(small, x + _SHIFT, x)
    leading = (y - 0.5) * tnp.log(y) - y + math.log(2 * math.pi) / 2
    return leading + _stirling_series(y) - tnp.log(tnp.where(small, rising, 1))


def digamma(x: Array) -> Array:
    """The derivative of `lgamma`, for x > 0."""
    y = x + _SHIFT
    terms = [0.0, *(number / (2 * n) for n, number in enumerate(_BERNOULLI, 1))]
    series = tnp.log(y) - 0.5 / y - _polynomial(terms, 1 / (y * y))
    return series - sum([1 / (x + n) for n in range(1, _SHIFT)], start=1 / x)


def log_poisson(count: Array, rate: Array) -> Array:
    """log(rate^count exp(-rate) / count!), whose terms must not cancel when both are large."""
    direct = count * tnp.log(rate) - rate - lgamma(count + 1)
    excess = rate - count
    deviance = count * tnp.log1p(excess / count) - excess
    by_stirling = deviance - tnp.log(2 * math.pi * count) / 2 - _stirling_series(count)
    return tnp.where(count < _SHIFT, direct, by_stirling)
