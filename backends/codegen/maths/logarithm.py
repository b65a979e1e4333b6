"""The logarithm and its kin. All write x as 2^e (1 + f), and log(x) as e log(2) + log1p(f)."""

import math
from fractions import Fraction

from tracer.core.dtypes import FLOAT32

from ..builder import Kernel
from ..kernel_ir import Value
from .arithmetic import implements, maximum
from .coefficients import LOG1P_NEAR_ZERO, LOG1P_TO_ONE, LOG_TAIL, Coefficients
from .exponential import LN2_PARTS, exp_of_negative
from .floats import (
    LAYOUTS,
    LN2,
    Pair,
    at_most,
    bits,
    copysign,
    decompose,
    known,
    log_at_the_ends,
    nearest_exponent,
    parts,
    polynomial,
    residual,
    two_product,
    two_sum,
    with_slow_path,
)

# The first has exact multiples. Both are positive, so that an infinite exponent stays so.
_LOG10_OF_2 = (
    1233 / 4096,
    float(Fraction("0.301029995663981195213738894724") - Fraction(1233, 4096)),
)


def _log1p_series(k: Kernel, f: Value, coefficients: Coefficients) -> Value:
    if f.dtype == FLOAT32:
        return k.fma(polynomial(k, f, coefficients[f.dtype]) * f, f, f)
    # A division halves the terms. As 2 s = f - s f, its rounding touches only the correction.
    s = f / (f + 2)
    square = s * s
    return k.fma(s, k.fma(polynomial(k, square, coefficients[f.dtype]), square, -f), f)


@implements("log", cost=20, float64_cost=26)
def log(k: Kernel, x: Value) -> Value:
    e, m = decompose(k, x)
    return k.fma(e, LN2, _log1p_series(k, m - 1, LOG1P_NEAR_ZERO))


@implements("log10", cost=22, float64_cost=28)
def log10(k: Kernel, x: Value) -> Value:
    """Only the last sum's rounding shows, so a power of 10 gives a whole number."""
    e, m = decompose(k, x)
    high, low = _LOG10_OF_2
    rest = _log1p_series(k, m - 1, LOG1P_NEAR_ZERO) * math.log10(math.e)
    return k.fma(e, high, k.fma(e, low, rest))


def log_as_sum(k: Kernel, x: Value, *, roughly: bool = False) -> Pair:
    """Return log(x) and a correction, for x >= 0.

    They hold the dozen further bits that exp would magnify in pow, or `roughly` half of those.
    """
    e, m = decompose(k, x)
    f = m - 1
    reciprocal = 1 / (f + 2)
    s = f * reciprocal
    s_excess = residual(k, s, f, k.fma(s, -2, f)) * reciprocal
    ln2_high, ln2_low = LN2_PARTS[x.dtype]
    total, low = two_sum(e * ln2_high, s + s)
    square = s * s
    if roughly:
        rest = square * s * polynomial(k, square, (2 / 3, *LOG_TAIL[x.dtype]))
        low = k.fma(s_excess, k.fma(square, -2, -2), low)
    else:
        term, rest = _log_tail(k, s)
        total, error = two_sum(total, term)
        low = k.fma(s_excess, polynomial(k, square, (-2, -2, -2)), low + error)  # its derivative
    total, low = two_sum(total, k.fma(e, ln2_low, low) + rest)
    return k.select(abs(e) < math.inf, total, e), low


def _log_tail(k: Kernel, s: Value) -> Pair:
    """Return the rounded second term of 2 s + 2 s^3 / 3 + ..., and all that follows it."""
    square, square_low = two_product(k, s, s)
    cube, cube_low = two_product(k, square, s)
    digits = LAYOUTS[s.dtype].digits
    two_thirds, two_thirds_low = parts(Fraction(2, 3), digits, digits)
    term, low = two_product(k, cube, two_thirds)
    low = k.fma(k.fma(square_low, s, cube_low), two_thirds, low)
    return term, k.fma(cube, polynomial(k, square, (two_thirds_low, *LOG_TAIL[s.dtype])), low)


@implements("log1p", cost=22, float64_cost=28)
def log1p(k: Kernel, x: Value) -> Value:
    negated, field = nearest_exponent(k, x + 1)
    # f = x / 2^e - (1 - 1 / 2^e) loses nothing to the sum x + 1. Unlike 1 / 2^e, 4 / 2^e is normal.
    quadruple = k.bitcast(LAYOUTS[x.dtype].bits_of(4) - field, x.dtype)
    f = k.bitcast(bits(k, x) - field, x.dtype) - k.fma(quadruple, -0.25, 1)
    return log_at_the_ends(k, x + 1, k.fma(negated, -LN2, _log1p_series(k, f, LOG1P_NEAR_ZERO)))


@implements("logaddexp", cost=26, float64_cost=40)
def logaddexp(k: Kernel, a: Value, b: Value) -> Value:
    if known(b) == 0:
        a, b = b, a
    greater = maximum(k, a, b)
    if known(a) == 0:
        ratio = exp_of_negative(k, -abs(b))
    else:
        # Where the greater is near zero, the gap's rounding would show. The gap between equal
        # infinities is NaN and adds nothing, while a true NaN shows in the maximum.
        gap, error = two_sum(at_most(k, a, b), -greater)
        limit = -2 * LAYOUTS[a.dtype].bias * LN2
        near = gap > limit
        ratio = exp_of_negative(k, k.select(near, gap, limit), k.select(near, error, 0))
    return greater + _log1p_series(k, ratio, LOG1P_TO_ONE)


def _log1p_or_log_of_double(k: Kernel, argument: Value, x: Value) -> Value:
    """Return log1p(argument), or log(2 x) where the two agree and x^2 might overflow."""
    large = x > 2.0 ** LAYOUTS[x.dtype].digits
    result = log1p(k, k.select(large, x, argument))
    return k.select(large, result + LN2, result)


@implements("asinh", cost=36, float64_cost=50)
def asinh(k: Kernel, x: Value) -> Value:
    size, square = abs(x), x * x
    argument = size + square / (k.operate("sqrt", square + 1) + 1)
    return copysign(k, _log1p_or_log_of_double(k, argument, size), x)


@implements("acosh", cost=34, float64_cost=44)
def acosh(k: Kernel, x: Value) -> Value:
    excess = k.select(x < 1, math.nan, x - 1)
    root = k.operate("sqrt", k.fma(excess, excess, excess + excess))
    return _log1p_or_log_of_double(k, excess + root, x)


@implements("atanh", cost=30, float64_cost=38)
def atanh(k: Kernel, x: Value) -> Value:
    size = abs(x)
    return log1p(k, (size + size) / (1 - size)) * copysign(k, 0.5, x)


def _zero_or_product(k: Kernel, x: Value, y: Value, logarithm: Value) -> Value:
    return k.select(x.equals(0) & y.equals(y), 0, x * logarithm)


@implements("xlogy", cost=23, float64_cost=29)
def xlogy(k: Kernel, x: Value, y: Value) -> Value:
    return _zero_or_product(k, x, y, log(k, y))


@implements("xlog1py", cost=25, float64_cost=31)
def xlog1py(k: Kernel, x: Value, y: Value) -> Value:
    return _zero_or_product(k, x, y, log1p(k, y))


def _log_ratio(k: Kernel, x: Value, y: Value, difference: Value) -> Value:
    """Return log(x / y), as log1p of the greater's excess over the lesser if that is finite."""
    lesser = at_most(k, x, y)
    excess = abs(difference / lesser)
    result = k.select(lesser < 0, math.nan, copysign(k, log1p(k, excess), difference))
    overflows = excess.equals(math.inf) & (lesser > 0)
    return with_slow_path(
        k, result, overflows, "log_ratio", lambda k, x, y: log(k, x) - log(k, y), x, y
    )


@implements("log_ratio", cost=34, float64_cost=44)
def log_ratio(k: Kernel, x: Value, y: Value) -> Value:
    return _log_ratio(k, x, y, x - y)


@implements("logit", cost=34, float64_cost=44)
def logit(k: Kernel, p: Value) -> Value:
    return _log_ratio(k, p, 1 - p, k.fma(p, 2, -1))
