"""The special functions: gamma and its kin, Bessel functions, and the tails of the normal curve.

The gamma functions take a rational function up to 8, and Stirling's series beyond. Arguments from
-1/4 to 1/2 move up by 1. Those below are reflected, on a slow path and in float64.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.primitives.special import (
    GAUSSIAN_REACH,
    ROOT_HALF,
    STIRLING_FROM,
    cotangent_slopes,
    stirling_terms,
    value_at_poles,
)

from ..builder import Kernel
from ..kernel_ir import Value
from .arithmetic import implements
from .coefficients import (
    DIGAMMA,
    ERFCX,
    ERFINV_CENTRE,
    ERFINV_FAR,
    ERFINV_TAIL,
    GAMMALN,
    I0,
    I1,
    Ratios,
)
from .exponential import exp_of_sum, exp_over
from .floats import (
    LAYOUTS,
    LN2,
    Pair,
    at_most,
    choose,
    copysign,
    correction,
    fraction,
    over,
    parts,
    polynomial,
    rational,
    rounded_sum,
    times,
    two_product,
    two_sum,
    with_slow_path,
)
from .logarithm import log, log_as_sum
from .power import integer_pow

Function = Callable[[Kernel, Value], Value]

_DIGAMMA_ROOT = Fraction("1.461632144968362341262659542325721328468")
_PI = Fraction("3.141592653589793238462643383279502884197")
_STIRLING_CONSTANT = Fraction("0.418938533204672741780329736405617639861")
"""This is (log(2 pi) - 1) / 2."""
_OVERFLOWED = 256
"""Here gamma is out of range, and so is its reflection."""


def _with_reflection(k: Kernel, x: Value, name: str, direct: Function, reflect: Function) -> Value:
    def widely(kernel: Kernel, negative: Value) -> Value:
        return kernel.convert(reflect(kernel, kernel.convert(negative, FLOAT64)), x.dtype)

    return with_slow_path(k, direct(k, x), x < -0.25, name, widely, x, together=8)


def _offset(k: Kernel, x: Value) -> Value:
    """Return the exact signed distance from the nearest integer."""
    return x - k.operate("round", x)


def _pi(k: Kernel, like: Value) -> Pair:
    high, low = (k.constant(part, FLOAT64, like.lanes) for part in parts(_PI, 53, 53))
    return high, low


def _sin_pi(k: Kernel, offset: Value) -> Pair:
    """Return sin(pi offset) from Taylor's series, for an offset of at most 1/2."""
    angle = times(k, _pi(k, offset), offset)
    square = times(k, angle, angle)
    series = polynomial(k, square[0], [(-1) ** n / math.factorial(2 * n + 3) for n in range(11)])
    rest, rest_low = times(k, times(k, square, angle), -series)
    high, low = two_sum(angle[0], rest)
    return high, low + angle[1] + rest_low


def _gammaln_or_reciprocal(k: Kernel, x: Value, is_large: Value, large: Value) -> Value:
    """Return gammaln(x), or gammaln(x + 1) below 1/2, or 1 / `large`, all by one division."""
    is_low = x < 0.5
    moved = k.select(is_low, x + 1, x)
    denominator = k.fma(moved, 0.5, rational(k, moved, GAMMALN)) + 1
    numerator = (x - 1) * k.select(is_low, x, x - 2)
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


def _reflector(k: Kernel, x: Value, offset: Value) -> Pair:
    """Return gamma(x) gamma(-x), which is -pi / (x sin(pi offset))."""
    return over(k, _pi(k, x), times(k, _sin_pi(k, offset), -x))


def _reflected_gammaln(k: Kernel, x: Value) -> Value:
    result = log(k, abs(rounded_sum(k, _reflector(k, x, _offset(k, x))))) - _gammaln(k, -x)
    result = k.select(_offset(k, x).equals(0), math.inf, result)
    return k.select(x > -math.inf, result, x)


@implements("gammaln", cost=60, float64_cost=92)
def gammaln(k: Kernel, x: Value) -> Value:
    return _with_reflection(k, x, "gammaln", _gammaln, _reflected_gammaln)


def _gamma_parts(k: Kernel, x: Value) -> tuple[Pair, Value, Value]:
    """Write gamma(x) as factor exp(high + low). A small x comes down to near 1 by exact steps."""
    x = at_most(k, x, _OVERFLOWED)
    is_large, lowered = x > STIRLING_FROM, x
    factor = k.select(x < 0.5, 1 / x, 1), k.constant(0, x.dtype, x.lanes)
    for _ in range(2, STIRLING_FROM + 1):
        steps = (lowered >= 2) & ~is_large
        lowered = k.select(steps, lowered - 1, lowered)
        factor = times(k, factor, k.select(steps, lowered, 1))
    quotient = _gammaln_or_reciprocal(k, lowered, is_large, x)

    digits = LAYOUTS[x.dtype].digits
    constant, constant_low = parts(_STIRLING_CONSTANT, digits, digits)
    logarithm, logarithm_low = log_as_sum(k, x)
    product, low = two_product(k, x - 0.5, logarithm - 1)
    low = k.fma(x - 0.5, logarithm_low, low + constant_low) + _stirling_error(k, quotient)
    high, error = two_sum(product, k.cast(constant, x.dtype, x.lanes))
    high, low = two_sum(high, low + error)
    high, low = choose(k, is_large, (high, low), (quotient, 0))
    return factor, high, low


def _gamma(k: Kernel, x: Value) -> Value:
    factor, high, low = _gamma_parts(k, x)
    return rounded_sum(k, times(k, factor, exp_of_sum(k, high, low)))


def _reflected_gamma(k: Kernel, x: Value) -> Value:
    """Reflect, with the exponential scaled up, since it underflows before the result does."""
    factor, high, low = _gamma_parts(k, -x)
    offset = _offset(k, x)
    offset = k.select(_offset(k, k.operate("round", x) * 0.5).equals(0), offset, -offset)
    raised = times(k, over(k, _reflector(k, x, offset), factor), exp_of_sum(k, -high, -low, 128))
    return k.select(offset.equals(0), math.nan, rounded_sum(k, raised) * 2.0**-128)


@implements("gamma", cost=120, float64_cost=160)
def gamma(k: Kernel, x: Value) -> Value:
    return _with_reflection(k, x, "gamma", _gamma, _reflected_gamma)


def _digamma(k: Kernel, x: Value) -> Value:
    digits = LAYOUTS[x.dtype].digits
    root, root_low = parts(_DIGAMMA_ROOT, digits, digits)
    is_low, reciprocal = x < 0.5, 1 / x
    moved = k.select(is_low, x + 1, x)
    denominator = k.fma(moved, 0.25, rational(k, moved, DIGAMMA) + 0.5)
    small = (moved - root - root_low) / denominator - k.select(is_low, reciprocal, 0)
    series = polynomial(k, reciprocal * reciprocal, stirling_terms(x.dtype, 1))
    large = k.fma(k.fma(series, reciprocal, 0.5), -reciprocal, log(k, x))
    return k.select(x > STIRLING_FROM, large, small)


def _hurwitz(k: Kernel, x: Value, order: int) -> Value:
    """Return order! zeta(order + 1, x), from some terms and Stirling's series for the rest.

    For a higher order the series is worse, but the first terms outweigh it by as much more.
    """
    steps, count = (5, 5) if x.dtype == FLOAT32 else (9, 12)
    factorial = float(math.factorial(order))
    reciprocal = 1 / (x + steps)
    series = polynomial(k, reciprocal * reciprocal, stirling_terms(x.dtype, order + 1, count))
    series = k.fma(k.fma(series, reciprocal, factorial / 2), reciprocal, factorial / order)
    # The power would magnify the rounding of x + steps, so that is undone.
    lost = k.select(x < math.inf, (x - (x + steps) + steps) * reciprocal, 0)
    rest = series * integer_pow(k, x + steps, -order)
    terms = [integer_pow(k, x + n, -order - 1) for n in reversed(range(steps))]
    total = k.fma(rest, lost * -order, sum(terms[1:-1], terms[0]) * factorial)
    return k.fma(terms[-1], factorial, total + rest)


def _polygamma(k: Kernel, x: Value, order: int) -> Value:
    if order == 0:
        return _digamma(k, x)
    # The factorials of high orders leave float32 no range.
    size = k.convert(_hurwitz(k, k.convert(x, FLOAT64) if order > 3 else x, order), x.dtype)
    return size if order % 2 else -size


def _reflected_polygamma(k: Kernel, x: Value, order: int) -> Value:
    offset = _offset(k, x)
    cotangent, low = over(k, _sin_pi(k, 0.5 - abs(offset)), _sin_pi(k, offset))
    mirrored = _polygamma(k, 1 - x, order)
    if order == 0:  # Near its root, the rounding of 1 - x would show.
        mirrored += (1 - (1 - x) - x) / (0.5 - x)
    terms = cotangent_slopes(order)
    periodic = polynomial(k, cotangent, terms)
    lost = low * polynomial(k, cotangent, [n * term for n, term in enumerate(terms)][1:])
    result = rounded_sum(k, (-periodic, -lost)) + (-mirrored if order % 2 else mirrored)
    return k.select(offset.equals(0), value_at_poles(order), result)


@implements("polygamma", cost=60, float64_cost=110)
def polygamma(k: Kernel, x: Value, order: int) -> Value:
    direct, reflect = partial(_polygamma, order=order), partial(_reflected_polygamma, order=order)
    return _with_reflection(k, x, f"polygamma{order}", direct, reflect)


# The modified Bessel functions of orders 0 and 1, times exp(-|x|).


def _root(k: Kernel, size: Value, start: float, ratios: Ratios) -> Value:
    """Return sqrt(start + 2 pi size + R(size)), by way of a sixteenth, which stays finite."""
    total = k.fma(size, math.pi / 8, correction(k, size, ratios) * 0.0625) + start / 16
    return k.operate("sqrt", total) * 4


@implements("i0e", cost=44, float64_cost=80)
def i0e(k: Kernel, x: Value) -> Value:
    return 1 / _root(k, abs(x), 1, I0)


@implements("i1e", cost=46, float64_cost=84)
def i1e(k: Kernel, x: Value) -> Value:
    size, root = at_most(k, abs(x), 2.0**56), _root(k, abs(x), 4, I1)
    return copysign(k, size / k.fma(size, root, root), x)


# The complementary error function, the normal distribution function, and their inverses.

_ROOT_TWO = Fraction("1.414213562373095048801688724209698078570")
_QUARTER_SLOPES = {1: (0.5, -0.056886537273620996), ROOT_HALF: (0.25, 0.06332853432887506)}
"""These are sqrt(pi) / 4 times each scale: a power of two, for exact products, and the rest."""
_CENTRE = 6.25
"""`ERFINV_TAIL` takes over here, which one uniform argument in a thousand reaches."""
_FAR = 6.05
"""`ERFINV_FAR` takes over here, which no float64 argument of `erfinv` reaches."""


@implements("gaussian", cost=24, float64_cost=30)
def gaussian(k: Kernel, x: Value, scale: float) -> Value:
    size = at_most(k, abs(x), GAUSSIAN_REACH)
    return exp_of_sum(k, *two_product(k, size * scale, size))


def _quarter_over_erfcx(k: Kernel, size: Value, scale: float = 1) -> Value:
    """Return 1 / (4 erfcx(size scale)), which is finite for any size."""
    rest = correction(k, size if scale == 1 else size * scale, ERFCX) * 0.25
    high, low = _QUARTER_SLOPES[scale]
    finite = at_most(k, size, float(np.finfo(size.dtype).max))
    return k.fma(size, high, k.fma(finite, low, rest)) + 0.25


@implements("erfcx", cost=54, float64_cost=78)
def erfcx(k: Kernel, x: Value) -> Value:
    mirrored = 0.25 / _quarter_over_erfcx(k, abs(x))
    return k.select(x < 0, k.fma(gaussian(k, x, 1), 2, -mirrored), mirrored)


def _tail(k: Kernel, x: Value, scale: float, shares: int) -> Value:
    """Return erfc(|x| scale) / shares, where the square of `scale` is 1 or 1/2."""
    layout, factor = LAYOUTS[x.dtype], round(2 * scale * scale) / 2
    size = at_most(k, abs(x), math.sqrt((layout.bias + layout.digits) * LN2 / factor))
    rest = rational(k, size * scale, ERFCX)
    high, low = _QUARTER_SLOPES[scale]
    divisor = k.fma(k.fma(size, 4 * high, k.fma(size, 4 * low, rest)), shares, shares)
    return exp_over(k, *two_product(k, size * -factor, size), divisor)


@implements("erfc", cost=36, float64_cost=56)
def erfc(k: Kernel, x: Value) -> Value:
    tail = _tail(k, x, 1, 1)
    return k.select(x < 0, 2 - tail, tail)


def _normal_tail(k: Kernel, x: Value) -> Value:
    return _tail(k, x, ROOT_HALF, 2)


@implements("ndtr", cost=38, float64_cost=58)
def ndtr(k: Kernel, x: Value) -> Value:
    tail = _normal_tail(k, x)
    return k.select(x > 0, 1 - tail, tail)


@implements("log_ndtr", cost=68, float64_cost=96)
def log_ndtr(k: Kernel, x: Value) -> Value:
    """One logarithm serves both sides. Above 0 it is that of 1 - tail, whose rounding is undone."""
    tail = _normal_tail(k, x)
    mass = 1 - tail
    logarithm = log(k, k.select(x > 0, mass, _quarter_over_erfcx(k, abs(x), ROOT_HALF) * 8))
    return -k.select(x > 0, (tail - (1 - mass)) / mass - logarithm, x * 0.5 * x + logarithm)


def _erfinv_over_argument(k: Kernel, gap: Value) -> Value:
    """Return erfinv(u) / u, where `gap` is 1 - u^2."""
    w = -log(k, gap)
    centre = k.fma(w, 0.25, rational(k, w, ERFINV_CENTRE)) + 0.875
    return with_slow_path(k, centre, w > _CENTRE, "erfinv", _tail_ratio, w, together=8)


def _tail_ratio(k: Kernel, w: Value) -> Value:
    root = k.operate("sqrt", w)
    terms = fraction(k, root - 2, ERFINV_TAIL)
    if w.dtype in ERFINV_FAR:
        terms = choose(k, root > _FAR, fraction(k, root - _FAR, ERFINV_FAR), terms)
    return k.select(w < math.inf, root - terms[0] / terms[1], w)


@implements("erfinv", cost=38, float64_cost=60)
def erfinv(k: Kernel, u: Value) -> Value:
    return u * _erfinv_over_argument(k, (1 - u) * (1 + u))


@implements("erfcinv", cost=38, float64_cost=60)
def erfcinv(k: Kernel, x: Value) -> Value:
    return (1 - x) * _erfinv_over_argument(k, x * (2 - x))


@implements("ndtri", cost=42, float64_cost=64)
def ndtri(k: Kernel, p: Value) -> Value:
    digits = LAYOUTS[p.dtype].digits
    root, root_low = parts(_ROOT_TWO, digits, digits)
    z = 0 - erfcinv(k, p + p)
    return k.select(abs(z) < math.inf, k.fma(z, root, z * root_low), z)
