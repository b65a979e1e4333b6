"""The special functions: error functions, gamma functions, Bessel functions and `xlogy`."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.polynomial import polynomial as polynomials

from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64, DType
from tracer.core.graph import NumpyArray
from tracer.core.process import imported
from tracer.primitives.elementary import (
    abs,
    bitwise_and,
    equal,
    exp,
    less,
    less_equal,
    log,
    log1p,
    minimum,
    smooth,
    smooth_inverse,
    sqrt,
)
from tracer.primitives.elementwise import Elementwise, add, div, mul, neg, select, sub
from tracer.primitives.literals import literal
from tracer.primitives.type_rules import FLOATS

STIRLING_FROM = 8
"""From here on, `stirling_terms` reach the precision of their dtype."""


@functools.cache
def _scipy_function(name: str) -> Any:
    # SciPy takes longer to import than all of tracer.
    return getattr(imported("scipy.special"), name)


def from_scipy(name: str) -> Callable[..., Any]:
    """Return a function of `scipy.special`, which is loaded by the first call."""
    return lambda *operands: _scipy_function(name)(*operands)


def odd_from_scipy(name: str) -> Callable[..., Any]:
    """Return a function of SciPy's with the sign of its argument, which SciPy drops from -0."""
    return lambda x: np.copysign(_scipy_function(name)(x), x)


def mended(
    result: NumpyArray, wrong: NumpyArray, compute: Callable[[NumpyArray], Any], x: NumpyArray
) -> NumpyArray:
    """Return SciPy's `result`, with `compute` of `x` as float64 where it is `wrong`."""
    if np.count_nonzero(wrong):
        result = np.asarray(result)
        with np.errstate(all="ignore"):
            result[wrong] = compute(np.asarray(x)[wrong].astype(FLOAT64, copy=False))
    return result


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Apply Horner's rule to two or more coefficients. The lowest power comes first."""
    total = mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        total = mul(add(total, coefficient), x)
    return add(total, coefficients[0])


@functools.cache
def bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, j) * bernoulli(j) for j in range(n))
    return -Fraction(earlier) / (n + 1) if n else Fraction(1)


@functools.cache
def stirling_terms(dtype: DType, order: int = 0, count: int | None = None) -> list[float]:
    """Return the P for which P(1 / x^2) / x^(order + 1) is the size of this derivative of
    Stirling's error, which is gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2."""
    count = count or (3 if dtype == FLOAT32 else 9)
    return [
        float(bernoulli(n) * math.factorial(n + order - 2) / math.factorial(n))
        for n in range(2, 2 * count + 1, 2)
    ]


# The error function, the normal distribution function, and their inverses.


ROOT_HALF = math.sqrt(0.5)
GAUSSIAN_REACH = 40
"""Past this, every Gaussian here has vanished or overflowed."""
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)

_ERFCX_SLOPE = (
    (
        -0.5641895835477563, -23.82149268778313, -378.86239365476484, -2889.21193309912,
        -11132.906079207634, -20941.037589324405, -16937.521809140864, -4242.916583302199,
        -45.84785690523055,
    ),
    (
        1.0, 43.72249644877879, 733.3498532698471, 6070.18523512249, 26602.573421199555,
        61625.388788742544, 71148.61356485667, 35527.20363594087, 5386.224537678596,
    ),
)  # fmt: skip
"""The numerator and denominator of R, where erfcx'(x) = R(1 / x^2) / x^2 for x >= 2. They were
fitted by Lawson's reweighted least squares on Chebyshev nodes, against mpmath."""

_erfc, _erfcx, _ndtr, _log_ndtr = map(from_scipy, ("erfc", "erfcx", "ndtr", "log_ndtr"))


def _gaussian_values(x: NumpyArray, scale: float) -> Any:
    """Return exp(scale x^2) by way of the leading digits of `x`, whose square is exact."""
    size = np.minimum(np.abs(x), GAUSSIAN_REACH, dtype=FLOAT64)
    high = size.astype(FLOAT32).astype(FLOAT64)
    with np.errstate(over="ignore"):
        product = np.exp(scale * high * high) * np.exp(scale * (size - high) * (size + high))
        return product.astype(x.dtype)


# SciPy rounds x^2, which costs x^2 ulps, so the tails are computed again.
def _erfc_values(x: NumpyArray) -> Any:
    return mended(_erfc(x), x > 0.5, lambda x: _erfcx(x) * _gaussian_values(x, -1), x)


def _erfcx_values(x: NumpyArray) -> Any:
    return mended(_erfcx(x), x < -1, lambda x: _erfc(x) * _gaussian_values(x, 1), x)


def _upper_tail(x: NumpyArray) -> Any:
    return _erfcx(x * ROOT_HALF) / 2 * _gaussian_values(x, -0.5)


def _ndtr_values(x: NumpyArray) -> Any:
    return mended(_ndtr(x), x < -1, lambda x: _upper_tail(-x), x)


def _log_ndtr_values(x: NumpyArray) -> Any:
    return mended(_log_ndtr(x), x > 1, lambda x: np.log1p(-_upper_tail(x)), x)


def _erfcinv_values(x: NumpyArray) -> Any:
    """SciPy halves `x`, which rounds a denormal. Adding 0 mends a -0."""

    def from_logarithm(x: NumpyArray) -> Any:
        return from_scipy("ndtri_exp")(np.log(x) - math.log(2)) * -ROOT_HALF

    return mended(from_scipy("erfcinv")(x) + 0, x < np.float64(1e-300), from_logarithm, x)


def _gaussian_tangent(tangent: Array, x: Array, y: Array, scale: float) -> Array:
    # The bound keeps infinity from meeting a result of 0.
    bounded = select(less(GAUSSIAN_REACH, abs(x)), GAUSSIAN_REACH, x) if scale < 0 else x
    return mul(tangent, mul(mul(2 * scale, bounded), y))


gaussian = Elementwise("gaussian", _gaussian_values, FLOATS, _gaussian_tangent)
"""This is exp(scale x^2), with the square unrounded. `scale` is 1, -1 or -1/2."""


def _erfcx_slope(x: Array, y: Array) -> Array:
    """The plain formula cancels for large `x`."""
    square = div(div(1, x), x)
    numerator, denominator = (polynomial(square, part) for part in _ERFCX_SLOPE)
    far = mul(square, div(numerator, denominator))
    return select(less(2, x), far, sub(mul(add(x, x), y), _ERF_SLOPE))


def _log_ndtr_slope(x: Array, y: Array) -> Array:
    """Divide the density by the distribution function, though both vanish in the lower tail."""
    below = div(2 * _NORMAL_PEAK, erfcx(mul(x, -ROOT_HALF)))
    return select(less(x, 0), below, div(mul(_NORMAL_PEAK, gaussian(x, scale=-0.5)), ndtr(x)))


def _exp_of_square(z: Array, tail: Array) -> Array:
    """Return exp(z^2), given erfc(|z|). Far out, the exponential would magnify z's rounding."""
    is_far = bitwise_and(less(0, tail), less(tail, 0.25))
    return select(is_far, div(erfcx(abs(z)), tail), gaussian(z, scale=1))


def _ndtri_slope(p: Array, y: Array) -> Array:
    return div(_exp_of_square(mul(y, ROOT_HALF), mul(2, minimum(p, sub(1, p)))), _NORMAL_PEAK)


erf = smooth("erf", from_scipy("erf"), lambda x, y: mul(_ERF_SLOPE, gaussian(x, scale=-1)))
erfc = smooth("erfc", _erfc_values, lambda x, y: mul(-_ERF_SLOPE, gaussian(x, scale=-1)))
erfcx = smooth("erfcx", _erfcx_values, _erfcx_slope)
ndtr = smooth("ndtr", _ndtr_values, lambda x, y: mul(_NORMAL_PEAK, gaussian(x, scale=-0.5)))
log_ndtr = smooth("log_ndtr", _log_ndtr_values, _log_ndtr_slope)
ndtri = smooth("ndtri", from_scipy("ndtri"), _ndtri_slope)
erfinv = smooth(
    "erfinv",
    odd_from_scipy("erfinv"),
    lambda x, y: div(_exp_of_square(y, sub(1, abs(x))), _ERF_SLOPE),
)
erfcinv = smooth(
    "erfcinv",
    _erfcinv_values,
    lambda x, y: div(_exp_of_square(y, minimum(x, sub(2, x))), -_ERF_SLOPE),
)


# The gamma function, its logarithm, and that logarithm's derivatives.


_gammaln, _digamma, _zeta = map(from_scipy, ("gammaln", "digamma", "zeta"))


@functools.cache
def cotangent_slopes(order: int) -> list[float]:
    """Return the P for which P(cot(pi x)) is this derivative of pi cot(pi x)."""
    if order == 0:
        return [0, math.pi]
    slope = polynomials.polyder(cotangent_slopes(order - 1))
    return list(map(float, polynomials.polymul(slope, [-math.pi, 0, -math.pi])))


def value_at_poles(order: int) -> float:
    """Return SciPy's choice for `polygamma` at negative integers, which is the limit from above."""
    return math.nan if order == 0 else math.inf if order % 2 else -math.inf


@functools.cache
def _series_at_two() -> Any:
    """Return Taylor's series of gammaln(2 + t) / t, highest power first."""
    powers = np.arange(24, 1, -1)
    return np.append(_zeta(powers, 2) * (-1.0) ** powers / powers, 1 - np.euler_gamma)


def _gammaln_near_zeros(x: NumpyArray) -> Any:
    """Sum the series about 2, for `x` near 1 or 2. Adding 0 mends a -0."""
    offset, series = x - np.rint(x), _series_at_two()
    raised = np.vander(offset, len(series)) @ series * offset
    return raised - np.log1p(offset) * (x < 1.5) + 0


def _gammaln_values(x: NumpyArray) -> Any:
    """SciPy overflows for denormals, and near 1 and 2 its error is small in absolute terms only."""
    result = _gammaln(x)
    if x.dtype != FLOAT64:
        return result
    result = mended(result, np.abs(x) < 1e-300, lambda x: -np.log(np.abs(x)), x)
    return mended(result, np.abs(np.abs(x - 1.5) - 0.5) < 0.4, _gammaln_near_zeros, x)


def _reflected(x: NumpyArray, order: int) -> Any:
    offset = x - np.rint(x)
    cotangent = np.sin(np.pi * (0.5 - np.abs(offset))) / np.sin(np.pi * offset)
    periodic = polynomials.polyval(cotangent, cotangent_slopes(order))
    result = (-1) ** order * _polygamma_values(1 - x, order) - periodic
    if order == 0:  # Near digamma's root, the rounding of 1 - x would show.
        result += (1 - (1 - x) - x) / (0.5 - x)
    return np.where(offset == 0, value_at_poles(order), result)


def _polygamma_values(x: NumpyArray, order: int) -> Any:
    """Below 0 SciPy loses digits near the poles, and its zeta takes a step for each unit."""
    reflects = x < -0.25
    direct = np.where(reflects, 1, x)
    if order == 0:
        result = _digamma(direct)
    else:
        factor = (-1.0) ** (order + 1) * math.factorial(order)
        with np.errstate(over="ignore"):
            result = (factor * _zeta(order + 1, direct.astype(FLOAT64))).astype(x.dtype)
    return mended(result, reflects, functools.partial(_reflected, order=order), x)


polygamma: Elementwise = Elementwise(
    "polygamma",
    _polygamma_values,
    FLOATS,
    lambda t, x, y, order: mul(t, polygamma(x, order=order + 1)),
)
gammaln = smooth("gammaln", _gammaln_values, lambda x, y: polygamma(x, order=0))
gamma = smooth("gamma", from_scipy("gamma"), lambda x, y: mul(y, polygamma(x, order=0)))


# The modified Bessel functions of orders 0 and 1, times exp(-|x|).


_FAR = 25
"""From here on, the terms of Hankel's expansion fall below the precision of float64."""
_I1_OVER_X = [1 / (2 * 4**n * math.factorial(n) * math.factorial(n + 1)) for n in range(10)]
"""This is the series of I1(x) / x in x^2, for |x| <= 1."""


def _far_slope(size: Array, order: int) -> Array:
    """Differentiate Hankel's expansion term by term, since the plain formulas cancel out here."""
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


# Logarithms of ratios, and products with logarithms in which 0 log(0) is 0.


def _times_logarithm(
    name: str, logarithm: Elementwise, argument: Callable[[Array], Array]
) -> Elementwise:
    """Define x logarithm(y), where logarithm(y) = log(argument(y)). It is flat at 0 log(0)."""

    def unless_void(x: Array, y: Array, value: Array, instead: float) -> Array:
        if literal(x):
            return value
        return select(bitwise_and(equal(x, 0), less_equal(argument(y), 0)), instead, value)

    return Elementwise(
        name,
        from_scipy(name),
        FLOATS,
        lambda t, x, y, result: mul(t, unless_void(x, y, logarithm(y), 0)),
        lambda t, x, y, result: mul(t, div(x, unless_void(x, y, argument(y), 1))),
    )


def _log_ratio_values(x: NumpyArray, y: NumpyArray) -> Any:
    with np.errstate(all="ignore"):
        excess = np.abs(x - y) / np.minimum(x, y)
        return np.where(
            excess < np.inf, np.copysign(np.log1p(excess), x - y), np.log(x) - np.log(y)
        )


xlogy = _times_logarithm("xlogy", log, lambda y: y)
xlog1py = _times_logarithm("xlog1py", log1p, lambda y: add(1, y))
logit = smooth_inverse("logit", from_scipy("logit"), lambda p, y: mul(p, sub(1, p)))
log_ratio = Elementwise(
    "log_ratio",
    _log_ratio_values,
    FLOATS,
    lambda t, x, y, result: div(t, x),
    lambda t, x, y, result: neg(div(t, y)),
)
"""This is log(x / y) for x, y >= 0, with the quotient neither rounded nor out of range."""
