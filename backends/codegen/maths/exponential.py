"""The exponential and its kin. All write x as n log(2) + r, and exp(x) as 2^n exp(r)."""

from tracer.core.dtypes import FLOAT32, FLOAT64

from ..builder import Kernel
from ..kernel_ir import Value
from .arithmetic import implements
from .coefficients import ERF, EXP, EXPM1
from .floats import (
    LAYOUTS,
    LN2,
    at_least,
    at_most,
    bits,
    copysign,
    polynomial,
    power_of_two,
    scale,
    two_sum,
)

# The first part of log(2) is short enough that its product with any n is exact, fused or not.
LN2_PARTS = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


def _nearest_multiple(k: Kernel, x: Value, offset: int) -> tuple[Value, Value]:
    """Return n as a float, and an integer whose low bits hold n + offset."""
    rounder = LAYOUTS[x.dtype].rounder + offset
    rounded = k.fma(x, 1 / LN2, rounder)
    return rounded - rounder, bits(k, rounded)


def _reduce(k: Kernel, x: Value, n: Value) -> Value:
    high, low = LN2_PARTS[x.dtype]
    return k.fma(n, -low, k.fma(n, -high, x))


def _clamp(k: Kernel, x: Value) -> Value:
    """Keep n within what `scale` takes, far past where exp overflows or vanishes."""
    limit = 2 * LAYOUTS[x.dtype].bias * LN2
    return at_most(k, at_least(k, x, -limit), limit)


@implements("exp", cost=14, float64_cost=20)
def exp(k: Kernel, x: Value, doublings: int = 0) -> Value:
    """Return exp(x) 2^doublings."""
    x = _clamp(k, x)
    n, biased = _nearest_multiple(k, x, 2 * LAYOUTS[x.dtype].bias)
    series = polynomial(k, _reduce(k, x, n), [c * 2.0**doublings for c in (1, *EXP[x.dtype])])
    return scale(k, series, n, biased)


def exp_of_sum(k: Kernel, x: Value, correction: Value, doublings: int = 0) -> Value:
    """Return exp(x + correction) 2^doublings, exactly wherever the dtype holds the result."""
    clamped = _clamp(k, x)
    n, biased = _nearest_multiple(k, clamped, 2 * LAYOUTS[x.dtype].bias)
    high, low = LN2_PARTS[x.dtype]
    correction = k.select(clamped.equals(x), correction, 0)
    r, r_low = two_sum(k.fma(n, -high, clamped), k.fma(n, -low, correction))
    head, tail = two_sum(1, r)
    tail = k.fma(polynomial(k, r, EXPM1[x.dtype]) * r, r, k.fma(r_low, head, tail))
    return scale(k, (head + tail) * 2.0**doublings if doublings else head + tail, n, biased)


def exp_over(k: Kernel, x: Value, correction: Value, divisor: Value) -> Value:
    """Return exp(x + correction) / divisor, for an x that `scale` takes and a divisor near 1."""
    n, biased = _nearest_multiple(k, x, 2 * LAYOUTS[x.dtype].bias)
    high, low = LN2_PARTS[x.dtype]
    r = k.fma(n, -high, x) + k.fma(n, -low, correction)
    return scale(k, polynomial(k, r, (1, *EXP[x.dtype])) / divisor, n, biased)


def exp_of_negative(k: Kernel, x: Value, correction: Value | None = None) -> Value:
    """Return exp(x) for x <= 0, where one factor spans the range if the series is prescaled."""
    layout = LAYOUTS[x.dtype]
    headroom = layout.fraction_bits + 4
    limit = -(layout.bias + headroom) * LN2
    x = at_least(k, x, limit)
    n, biased = _nearest_multiple(k, x, layout.bias + headroom)
    r = _reduce(k, x, n)
    if correction is not None:
        r += correction
    series = polynomial(k, r, [c * 2.0**-headroom for c in (1, *EXP[x.dtype])])
    return series * power_of_two(k, biased, x)


@implements("sigmoid", cost=18, float64_cost=24)
def sigmoid(k: Kernel, x: Value) -> Value:
    small = exp_of_negative(k, -abs(x))
    return k.select(x < 0, small, 1) / (small + 1)


@implements("tanh", cost=18, float64_cost=24)
def tanh(k: Kernel, x: Value) -> Value:
    """Return h / (h + 1), where h = expm1(2 |x|) / 2. The twos are folded into the constants."""
    layout = LAYOUTS[x.dtype]
    size = at_most(k, abs(x), (layout.fraction_bits + 5) * LN2 / 2)
    rounder = layout.rounder + layout.bias
    rounded = k.fma(size, 2 / LN2, rounder)
    # One part of log(2) is enough, since tanh flattens faster than n grows.
    r = k.fma(rounded - rounder, -LN2 / 2, size)
    series = polynomial(k, r, [c * 2.0 ** (i + 1) for i, c in enumerate(EXPM1[x.dtype])])
    power = power_of_two(k, bits(k, rounded), x)
    half = k.fma(power, k.fma(series * r, r, r), k.fma(power, 0.5, -0.5))
    return copysign(k, half / (half + 1), x)


def _scaled_expm1(k: Kernel, x: Value, doublings: int) -> Value:
    """Return expm1(x) 2^doublings, where 2^(n + doublings) is normal."""
    n, biased = _nearest_multiple(k, x, LAYOUTS[x.dtype].bias + doublings)
    r, power = _reduce(k, x, n), power_of_two(k, biased, x)
    series = k.fma(polynomial(k, r, EXPM1[x.dtype]) * r, r, r)
    return k.fma(power, series, power - 2.0**doublings)


def _quarter_expm1(k: Kernel, x: Value) -> Value:
    """Return expm1(x) / 4, which stays finite until both expm1 and sinh have overflowed."""
    return _scaled_expm1(k, at_most(k, x, (LAYOUTS[x.dtype].bias + 2.25) * LN2), -2)


def _unless_tiny(k: Kernel, x: Value, result: Value) -> Value:
    """Return a tiny `x` as its own result, since scaling would lose its last bits or its sign."""
    return k.select(abs(x) < 2.0 ** -LAYOUTS[x.dtype].digits, x, result)


@implements("expm1", cost=18, float64_cost=24)
def expm1(k: Kernel, x: Value) -> Value:
    saturated = -(LAYOUTS[x.dtype].digits + 4) * LN2
    return _unless_tiny(k, x, _quarter_expm1(k, at_least(k, x, saturated)) * 4)


@implements("sinh", cost=22, float64_cost=28)
def sinh(k: Kernel, x: Value) -> Value:
    quarter = _quarter_expm1(k, abs(x))
    size = k.fma(quarter, 2, quarter / k.fma(quarter, 2, 0.5))
    return _unless_tiny(k, x, copysign(k, size, x))


@implements("cosh", cost=18, float64_cost=24)
def cosh(k: Kernel, x: Value) -> Value:
    half = exp(k, abs(x), -1)
    return half + 0.25 / half


@implements("erf", cost=24, float64_cost=42)
def erf(k: Kernel, x: Value) -> Value:
    """-log(1 - erf(x)) is so smooth that one polynomial spans the range."""
    size = at_most(k, abs(x), 4 if x.dtype == FLOAT32 else 6)
    exponent = k.fma(polynomial(k, size, [-c for c in ERF[x.dtype]]), size, -size)
    return copysign(k, _scaled_expm1(k, exponent, 0), x)
