"""The exponential and its kin. All write x as n log(2) + r, and exp(x) as 2^n exp(r)."""

from tracer.core.dtypes import FLOAT32, FLOAT64

from ..builder import Kernel
from ..kernel import Value
from .coefficients import EXP, EXPM1
from .floats import LAYOUTS, LN2, at_least, at_most, bits, copysign, polynomial

# The first part of log(2) is short enough that its product with any n is exact, fused or not.
LN2_PARTS = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


def _reduce(k: Kernel, x: Value, offset: int) -> tuple[Value, Value]:
    """An integer whose low bits hold n + offset, and r."""
    rounder = LAYOUTS[x.dtype].rounder + offset
    rounded = k.fma(x, 1 / LN2, rounder)
    n = rounded - rounder
    high, low = LN2_PARTS[x.dtype]
    return bits(k, rounded), k.fma(n, -low, k.fma(n, -high, x))


def _with_exponent(k: Kernel, biased: Value, like: Value) -> Value:
    """The power of two whose exponent field is the low bits of `biased`."""
    return k.bitcast(biased << LAYOUTS[like.dtype].fraction_bits, like.dtype)


def exp(k: Kernel, x: Value) -> Value:
    bias = LAYOUTS[x.dtype].bias
    limit = 2 * bias * LN2
    biased, r = _reduce(k, at_most(k, at_least(k, x, -limit), limit), 2 * bias)
    # 2^n comes as two factors, so that the last product alone overflows or rounds to a denormal.
    half = biased >> 1
    series = polynomial(k, r, (1, *EXP[x.dtype]))
    return series * _with_exponent(k, half, x) * _with_exponent(k, biased - half, x)


def exp_of_negative(k: Kernel, x: Value, *, nan_gives_zero: bool = False) -> Value:
    """exp(x) for x <= 0, where one factor spans the range if the series is scaled to suit."""
    layout = LAYOUTS[x.dtype]
    headroom = layout.fraction_bits + 4
    limit = -(layout.bias + headroom) * LN2
    x = k.select(x > limit, x, limit) if nan_gives_zero else at_least(k, x, limit)
    biased, r = _reduce(k, x, layout.bias + headroom)
    series = polynomial(k, r, [c * 2.0**-headroom for c in (1, *EXP[x.dtype])])
    return series * _with_exponent(k, biased, x)


def sigmoid(k: Kernel, x: Value) -> Value:
    small = exp_of_negative(k, -abs(x))
    return k.select(x < 0, small, 1) / (small + 1)


def tanh(k: Kernel, x: Value) -> Value:
    """h / (h + 1), where h = expm1(2 |x|) / 2. The twos are folded into the constants."""
    layout = LAYOUTS[x.dtype]
    size = at_most(k, abs(x), (layout.fraction_bits + 5) * LN2 / 2)
    rounder = layout.rounder + layout.bias
    rounded = k.fma(size, 2 / LN2, rounder)
    # One part of log(2) is enough, since tanh flattens faster than n grows.
    r = k.fma(rounded - rounder, -LN2 / 2, size)
    series = polynomial(k, r, [c * 2.0 ** (i + 1) for i, c in enumerate(EXPM1[x.dtype])])
    scale = _with_exponent(k, bits(k, rounded), x)
    half = k.fma(scale, k.fma(series * r, r, r), k.fma(scale, 0.5, -0.5))
    return copysign(k, half / (half + 1), x)
