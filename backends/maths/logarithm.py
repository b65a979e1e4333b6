"""The logarithm and its kin. All write x as 2^e (1 + f), and log(x) as e log(2) + log1p(f)."""

import math

from tracer.core.dtypes import FLOAT32

from ..builder import Kernel
from ..kernel import Value
from .coefficients import LOG1P_NEAR_ZERO, LOG1P_TO_ONE, Coefficients
from .exponential import exp_of_negative
from .floats import LAYOUTS, LN2, bits, polynomial
from .simple import maximum


def _log1p_series(k: Kernel, f: Value, coefficients: Coefficients) -> Value:
    if f.dtype == FLOAT32:
        return k.fma(polynomial(k, f, coefficients[f.dtype]) * f, f, f)
    # A division halves the terms. As 2 s = f - s f, its rounding touches only the correction.
    s = f / (f + 2)
    square = s * s
    return k.fma(s, k.fma(polynomial(k, square, coefficients[f.dtype]), square, -f), f)


def _exponent(k: Kernel, x: Value) -> tuple[Value, Value]:
    """For a normal x > 0: -e as a float, and e in the place of an exponent field."""
    layout = LAYOUTS[x.dtype]
    one, base = layout.bits_of(1), 2.0**layout.fraction_bits
    shifted = bits(k, x) + (one - layout.bits_of(math.sqrt(0.5)))
    # Conversion by way of the bits, since only AVX-512 converts vectors of int64.
    biased = k.bitcast((shifted >> layout.fraction_bits) | layout.bits_of(base), x.dtype)
    return (base + layout.bias) - biased, (shifted & -int(base)) - one


def _at_the_ends(k: Kernel, x: Value, result: Value) -> Value:
    """`result`, or log(x) where x is not positive and finite."""
    outside = k.select(x.equals(0), k.cast(-math.inf, x.dtype), math.nan)
    return k.select(x > 0, k.select(x < math.inf, result, x), outside)


def log(k: Kernel, x: Value) -> Value:
    layout = LAYOUTS[x.dtype]
    denormal = x < 2.0 ** (1 - layout.bias)
    normal = k.select(denormal, x * 2.0**layout.fraction_bits, x)
    negated, field = _exponent(k, normal)
    negated = k.select(denormal, negated + layout.fraction_bits, negated)
    f = k.bitcast(bits(k, normal) - field, x.dtype) - 1
    return _at_the_ends(k, x, k.fma(negated, -LN2, _log1p_series(k, f, LOG1P_NEAR_ZERO)))


def log1p(k: Kernel, x: Value) -> Value:
    negated, field = _exponent(k, x + 1)
    # f = x / 2^e - (1 - 1 / 2^e) loses nothing to the sum x + 1. Unlike 1 / 2^e, 4 / 2^e is normal.
    quadruple = k.bitcast(LAYOUTS[x.dtype].bits_of(4) - field, x.dtype)
    f = k.bitcast(bits(k, x) - field, x.dtype) - k.fma(quadruple, -0.25, 1)
    return _at_the_ends(k, x + 1, k.fma(negated, -LN2, _log1p_series(k, f, LOG1P_NEAR_ZERO)))


def logaddexp(k: Kernel, a: Value, b: Value) -> Value:
    # The gap between equal infinities is NaN, and adds nothing. A true NaN shows in the maximum.
    smaller = exp_of_negative(k, -abs(a - b), nan_gives_zero=True)
    return maximum(k, a, b) + _log1p_series(k, smaller, LOG1P_TO_ONE)
