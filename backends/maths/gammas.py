"""The gamma function and its kin: a rational function up to 8, and Stirling's series beyond.

Arguments within 1/2 of 0 move up by 1. Those further below are reflected, rarely and in float64.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.primitives.gammas import cotangent_slopes, value_at_poles
from tracer.primitives.series import STIRLING_FROM, stirling_terms

from ..builder import Kernel
from ..kernel import Value
from .exponential import exp_of_sum
from .floats import (
    LAYOUTS,
    at_most,
    choose,
    fraction,
    parts,
    polynomial,
    two_product,
    two_sum,
)
from .logarithm import log, log_as_sum
from .power import integer_pow
from .rare import mend
from .special_coefficients import DIGAMMA, GAMMALN
from .trigonometric import sin

Function = Callable[[Kernel, Value], Value]

_DIGAMMA_ROOT = Fraction("1.461632144968362341262659542325721328468")
_STIRLING_CONSTANT = Fraction("0.418938533204672741780329736405617639861")
"""(log(2 pi) - 1) / 2."""
_OVERFLOWED = 256
"""Here gamma is out of range, and so is its reflection."""


def _with_reflection(k: Kernel, x: Value, name: str, direct: Function, reflect: Function) -> Value:
    def widely(kernel: Kernel, negative: Value) -> Value:
        return kernel.convert(reflect(kernel, kernel.convert(negative, FLOAT64)), x.dtype)

    return mend(k, direct(k, x), x < -0.5, name, widely, x, together=8)


def _offset(k: Kernel, x: Value) -> Value:
    """From the nearest integer, exactly."""
    return x - k.operate("round", x)


def _sin_pi(k: Kernel, offset: Value) -> Value:
    return sin(k, offset * math.pi)


def _gammaln_or_reciprocal(k: Kernel, x: Value, is_large: Value, large: Value) -> Value:
    """gammaln(x), or gammaln(x + 1) for x < 1/2. The same division gives 1 / `large` instead."""
    is_low = x < 0.5
    numerator, denominator = fraction(k, k.select(is_low, x + 1, x), GAMMALN)
    numerator *= (x - 1) * k.select(is_low, x, x - 2)
    numerator, denominator = choose(k, is_large, (1, large), (numerator, denominator))
    return numerator / denominator


def _stirling_error(k: Kernel, reciprocal: Value) -> Value:
    return polynomial(k, reciprocal * reciprocal, stirling_terms(reciprocal.dtype)) * reciprocal


def _gammaln(k: Kernel, x: Value) -> Value:
    is_large = x > STIRLING_FROM
    quotient, logarithm = _gammaln_or_reciprocal(k, x, is_large, x), log(k, abs(x))
    large = k.fma(x - 0.5, logarithm - 1, _stirling_error(k, quotient) + float(_STIRLING_CONSTANT))
    # Adding 0 makes the zero at 1 positive.
    return k.select(is_large, large, quotient + k.select(x < 0.5, -logarithm, 0))


def _reflected_gammaln(k: Kernel, x: Value) -> Value:
    result = -log(k, abs(_sin_pi(k, _offset(k, x)) * x) / math.pi) - _gammaln(k, -x)
    result = k.select(_offset(k, x).equals(0), math.inf, result)
    return k.select(x > -math.inf, result, x)


def gammaln(k: Kernel, x: Value) -> Value:
    return _with_reflection(k, x, "gammaln", _gammaln, _reflected_gammaln)


def _gamma_parts(k: Kernel, x: Value) -> tuple[Value, Value, Value]:
    """A factor, and an exponent in two parts. A small `x` comes down by exact steps to near 1."""
    x = at_most(k, x, _OVERFLOWED)
    is_large, lowered, factor = x > STIRLING_FROM, x, k.select(x < 0.5, 1 / x, 1)
    for _ in range(2, STIRLING_FROM + 1):
        steps = lowered >= 2
        lowered = k.select(steps, lowered - 1, lowered)
        factor *= k.select(steps, lowered, 1)
    quotient = _gammaln_or_reciprocal(k, lowered, is_large, x)

    digits = LAYOUTS[x.dtype].digits
    constant, constant_low = parts(_STIRLING_CONSTANT, digits, digits)
    logarithm, logarithm_low = log_as_sum(k, x)
    product, low = two_product(k, x - 0.5, logarithm - 1)
    low = k.fma(x - 0.5, logarithm_low, low + constant_low) + _stirling_error(k, quotient)
    high, error = two_sum(product, k.cast(constant, x.dtype, x.lanes))
    high, low = two_sum(high, low + error)
    factor, high, low = choose(k, is_large, (1, high, low), (factor, quotient, 0))
    return factor, high, low


def _gamma(k: Kernel, x: Value) -> Value:
    factor, high, low = _gamma_parts(k, x)
    return factor * exp_of_sum(k, high, low)


def _reflected_gamma(k: Kernel, x: Value) -> Value:
    """In two halves, since gamma(-x) overflows before the result vanishes."""
    factor, high, low = _gamma_parts(k, -x)
    root = exp_of_sum(k, high * -0.5, low * -0.5)
    sine = _sin_pi(k, _offset(k, x))
    sine = k.select(_offset(k, k.operate("round", x) * 0.5).equals(0), sine, -sine)
    result = -math.pi / (x * sine * factor) * root * root
    return k.select(sine.equals(0), math.nan, result)


def gamma(k: Kernel, x: Value) -> Value:
    return _with_reflection(k, x, "gamma", _gamma, _reflected_gamma)


def _digamma(k: Kernel, x: Value) -> Value:
    digits = LAYOUTS[x.dtype].digits
    root, root_low = parts(_DIGAMMA_ROOT, digits, digits)
    is_low, reciprocal = x < 0.5, 1 / x
    moved = k.select(is_low, x + 1, x)
    numerator, denominator = fraction(k, moved, DIGAMMA)
    small = k.fma(
        moved - root - root_low, numerator / denominator, k.select(is_low, -reciprocal, 0)
    )
    series = polynomial(k, reciprocal * reciprocal, stirling_terms(x.dtype, 1))
    large = k.fma(k.fma(series, reciprocal, 0.5), -reciprocal, log(k, x))
    return k.select(x > STIRLING_FROM, large, small)


def _hurwitz(k: Kernel, x: Value, order: int) -> Value:
    """order! times the sum of (x + n)^-(order + 1): some terms, and Stirling's series for the rest.

    For a higher order the series is worse, but the first terms outweigh it by as much more.
    """
    steps, count = (5, 5) if x.dtype == FLOAT32 else (9, 12)
    factorial = float(math.factorial(order))
    reciprocal = 1 / (x + steps)
    series = polynomial(k, reciprocal * reciprocal, stirling_terms(x.dtype, order + 1, count))
    series = k.fma(k.fma(series, reciprocal, factorial / 2), reciprocal, factorial / order)
    total = series * integer_pow(k, x + steps, -order)
    for n in reversed(range(steps)):
        total = k.fma(integer_pow(k, x + n, -order - 1), factorial, total)
    return total


def _polygamma(k: Kernel, x: Value, order: int) -> Value:
    if order == 0:
        return _digamma(k, x)
    # The factorials of high orders leave float32 no range.
    size = k.convert(_hurwitz(k, k.convert(x, FLOAT64) if order > 3 else x, order), x.dtype)
    return size if order % 2 else -size


def _reflected_polygamma(k: Kernel, x: Value, order: int) -> Value:
    offset = _offset(k, x)
    cotangent = _sin_pi(k, 0.5 - abs(offset)) / _sin_pi(k, offset)
    mirrored = _polygamma(k, 1 - x, order)
    periodic = polynomial(k, cotangent, cotangent_slopes(order))
    result = (-mirrored if order % 2 else mirrored) - periodic
    return k.select(offset.equals(0), value_at_poles(order), result)


def polygamma(k: Kernel, x: Value, order: int) -> Value:
    direct, reflect = partial(_polygamma, order=order), partial(_reflected_polygamma, order=order)
    return _with_reflection(k, x, f"polygamma{order}", direct, reflect)
