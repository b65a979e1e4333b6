"""What the maths shares: float layouts, polynomials, double-word arithmetic and slow paths."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType

from ..builder import Kernel
from ..kernel_ir import POINTER, Module, Operand, Value, wrap
from .coefficients import Ratios

Pair = tuple[Value, Value]
"""A double-word number has twice the precision: a rounded value, and what that lacks."""

LN2 = math.log(2)
_LONGEST_CHAIN = 10
"""A processor cannot look far enough ahead to hide the latency of more dependent steps."""


class FloatLayout(NamedTuple):
    dtype: DType
    unsigned: DType
    fraction_bits: int
    bias: int

    @property
    def digits(self) -> int:
        return self.fraction_bits + 1

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which the sum's low bits then hold."""
        return 1.5 * 2.0**self.fraction_bits

    def bits_of(self, number: float) -> int:
        return int(np.array(number, self.dtype).view(self.unsigned))


LAYOUTS = {
    FLOAT32: FloatLayout(FLOAT32, UINT32, 23, 127),
    FLOAT64: FloatLayout(FLOAT64, UINT64, 52, 1023),
}


def known(x: Value) -> Any:
    """Return the number in every lane of a constant, or None."""
    if x.op != "constant" or isinstance(x.attribute, tuple):
        return None
    with np.errstate(over="ignore"):
        return (
            wrap(x.attribute, x.dtype) if x.dtype.kind in "iu" else x.dtype.type(x.attribute).item()
        )


def bits(k: Kernel, x: Value) -> Value:
    return k.bitcast(x, LAYOUTS[x.dtype].unsigned)


def at_most(k: Kernel, x: Value, limit: float | Value) -> Value:
    """Return min(x, limit), in one instruction on x86. A NaN in `x` stays."""
    return k.select(x > limit, limit, x)


def at_least(k: Kernel, x: Value, limit: float | Value) -> Value:
    return k.select(x < limit, limit, x)


def copysign(k: Kernel, magnitude: Value | float, sign: Value) -> Value:
    return k.operate("copysign", magnitude, sign)


def polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule, which takes fewest instructions. The lowest power is first."""
    if len(coefficients) > _LONGEST_CHAIN:
        # Even and odd powers run side by side, but for the lowest, whose rounding matters most.
        coefficients, even, odd = coefficients[:4], coefficients[4::2], coefficients[5::2]
        total = k.fma(polynomial(k, x * x, odd), x, polynomial(k, x * x, even))
    else:
        *coefficients, last = coefficients
        total = k.constant(last, x.dtype, x.lanes)
    for coefficient in reversed(coefficients):
        total = k.fma(total, x, coefficient)
    return total


def fraction(k: Kernel, x: Value, ratios: Ratios) -> Sequence[Value]:
    """Return a numerator and a denominator, so that a choice of several takes one division."""
    return [polynomial(k, x, coefficients) for coefficients in ratios[x.dtype]]


def rational(k: Kernel, x: Value, ratios: Ratios) -> Value:
    numerator, denominator = fraction(k, x, ratios)
    return numerator / denominator


def correction(k: Kernel, x: Value, ratios: Ratios) -> Value:
    """Evaluate a bounded rational function, with `x` clamped so that nothing overflows."""
    return rational(k, at_most(k, x, 2.0 ** (LAYOUTS[x.dtype].digits // 2 + 2)), ratios)


def choose(
    k: Kernel, condition: Value, first: Sequence[Operand], second: Sequence[Operand]
) -> Sequence[Value]:
    return [k.select(condition, a, b) for a, b in zip(first, second, strict=True)]


def flip_sign(k: Kernel, x: Value, flips: Value) -> Value:
    """Negate `x` where the top bit of the integer `flips` is set."""
    return k.bitcast(bits(k, x) ^ (flips & LAYOUTS[x.dtype].bits_of(-0.0)), x.dtype)


def odd_series(k: Kernel, x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """Return x + x^3 P(x^2)."""
    return k.fma(polynomial(k, square, coefficients) * square, x, x)


def parts(number: Fraction, *widths: int) -> list[float]:
    """Return floats with these numbers of significant bits, whose sum is closest to `number`."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(round(number / unit) * unit))
        number -= Fraction(found[-1])
    return found


def halves(k: Kernel, x: Value) -> tuple[Value, Value]:
    """Return the leading half of the digits of `x`, and the rest."""
    high = k.bitcast(bits(k, x) & -(1 << (LAYOUTS[x.dtype].digits + 1) // 2), x.dtype)
    return high, x - high


def residual(k: Kernel, a: Value, b: Value, near: Value) -> Value:
    """Return `a * b - near` to full precision, where `near` is close to the product."""
    if k.module.has_fma:
        return k.fma(a, b, -near)
    (a_high, a_low), (b_high, b_low) = halves(k, a), halves(k, b)
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low


def two_product(k: Kernel, a: Value, b: Value | float) -> tuple[Value, Value]:
    """Return the rounded product, and what rounding lost."""
    return a * b, residual(k, a, k.cast(b, a.dtype, a.lanes), a * b)


def two_sum(larger: Value | float, smaller: Value) -> tuple[Value, Value]:
    """Return the rounded sum, and what rounding lost. `larger` may also be zero."""
    total = smaller + larger
    return total, (larger - total) + smaller


def times(k: Kernel, a: Pair, b: Pair | Value) -> Pair:
    factor = b if isinstance(b, Value) else b[0]
    high, low = two_product(k, a[0], factor)
    low = k.fma(a[1], factor, low)
    return high, low if isinstance(b, Value) else k.fma(a[0], b[1], low)


def over(k: Kernel, a: Pair, b: Pair) -> Pair:
    high = a[0] / b[0]
    return high, (a[1] - residual(k, high, b[0], a[0]) - high * b[1]) / b[0]


def rounded_sum(k: Kernel, pair: Pair) -> Value:
    """Round a pair to one float. The low part of a zero, an infinity or a NaN is ignored."""
    high, low = pair
    return k.select(abs(low) < abs(high), high + low, high)


def with_slow_path(
    k: Kernel,
    result: Value,
    wrong: Value,
    name: str,
    compute: Callable[..., Value],
    *operands: Value,
    together: int = 1,
) -> Value:
    """Return `result`, with `compute(kernel, *operands)` in the lanes that are `wrong`.

    `compute` is outlined, once for each name and type, so that loops which seldom need it stay
    short. It is given at most `together` lanes, of which some may not be wrong.
    """
    dtype, lanes = result.dtype, result.lanes
    width = math.gcd(together, lanes)
    name = f"rare_{name}_{dtype.name}x{width}"
    if name not in k.module.functions:
        _define(k.module, name, compute, dtype, width, len(operands))
    mended = k.variable(result)
    with k.when(k.any(wrong), rarely=True):
        places = []
        for value in (wrong, result, *operands):
            places.append(k.allocate(lanes * value.dtype.itemsize))
            k.store(places[-1], value)
        k.call(name, lanes // width, *places)
        mended.set(k.load(places[1], dtype, lanes))
    return mended.get()


def _define(
    module: Module, name: str, compute: Callable[..., Value], dtype: DType, width: int, arity: int
) -> None:
    k = Kernel(module, name, [INT64] + [POINTER] * (2 + arity))
    count, flags, results, *operands = k.parameters
    with k.loop(count) as part:
        wrong = k.load(k.offset(flags, part, width), BOOL, width)
        with k.when(k.any(wrong)):
            result, *places = [
                k.offset(x, part, width * dtype.itemsize) for x in (results, *operands)
            ]
            value = compute(k, *[k.load(place, dtype, width) for place in places])
            k.store(result, k.select(wrong, value, k.load(result, dtype, width)))


# Moving between floats and their exponents. Some processors have instructions for this, the kernel
# IR's `SCALING` operations. The portable forms give the same bits, but for the estimate of a root.


def _native(k: Kernel, op: str, *operands: Value) -> Value:
    """Apply the instruction to each register that the operands fill in whole or in part."""
    lanes, itemsize = operands[0].lanes, operands[0].dtype.itemsize
    whole = max(1 << (lanes - 1).bit_length(), 16 // itemsize)
    if lanes < whole:
        order = [lane % lanes for lane in range(whole)]
        padded = [k.splat(x, whole) if lanes == 1 else k.shuffle(x, x, order) for x in operands]
        result = _native(k, op, *padded)
        return k.shuffle(result, result, range(lanes))
    if lanes * itemsize <= 64:
        return k.operate(op, *operands)
    low, high = [
        _native(k, op, *[k.shuffle(x, x, half) for x in operands])
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    ]
    return k.shuffle(low, high, range(lanes))


def inverse_root(k: Kernel, x: Value) -> tuple[Value, int]:
    """Return an estimate of 1 / sqrt(x), and how many of its bits are right."""
    if k.module.has_scaling:
        return _native(k, "inverse_root", x), 14
    return 1 / k.operate("sqrt", x), LAYOUTS[x.dtype].digits - 1


def power_of_two(k: Kernel, biased: Value, like: Value) -> Value:
    """Return the float whose exponent field is the low bits of `biased`."""
    return k.bitcast(biased << LAYOUTS[like.dtype].fraction_bits, like.dtype)


def scale(k: Kernel, x: Value, n: Value, biased: Value) -> Value:
    """Return x 2^n for an x near 1. The low bits of `biased` hold n plus twice the bias."""
    if k.module.has_scaling:
        return _native(k, "scale", x, n)
    # Of two products, only the last can overflow or round to a denormal.
    half = biased >> 1
    return x * power_of_two(k, half, x) * power_of_two(k, biased - half, x)


def nearest_exponent(k: Kernel, x: Value) -> tuple[Value, Value]:
    """Return -e as a float, and e as an exponent field, for a normal x > 0 that is near 2^e."""
    layout = LAYOUTS[x.dtype]
    one, base = layout.bits_of(1), 2.0**layout.fraction_bits
    shifted = bits(k, x) + (one - layout.bits_of(math.sqrt(0.5)))
    # Conversion by way of the bits, since only AVX-512 converts vectors of int64.
    biased = k.bitcast((shifted >> layout.fraction_bits) | layout.bits_of(base), x.dtype)
    return (base + layout.bias) - biased, (shifted & -int(base)) - one


def log_at_the_ends(k: Kernel, x: Value, result: Value) -> Value:
    """Return `result`, or log(x) where x is not positive and finite."""
    outside = k.select(x.equals(0), k.cast(-math.inf, x.dtype), math.nan)
    return k.select(x > 0, k.select(x < math.inf, result, x), outside)


def decompose(k: Kernel, x: Value) -> tuple[Value, Value]:
    """Return the e and m of x = 2^e m, where sqrt(1/2) <= m < sqrt(2).

    Where x is not positive and finite, e + m is log(x).
    """
    if k.module.has_scaling:
        e, m = _native(k, "exponent", x), _native(k, "significand", x)
        high = m >= math.sqrt(2)
        return k.select(high, e + 1, e), k.select(high, m * 0.5, m)
    layout = LAYOUTS[x.dtype]
    denormal = x < 2.0 ** (1 - layout.bias)
    normal = k.select(denormal, x * 2.0**layout.fraction_bits, x)
    negated, field = nearest_exponent(k, normal)
    e = k.select(denormal, k.cast(-layout.fraction_bits, x.dtype), 0) - negated
    return log_at_the_ends(k, x, e), k.bitcast(bits(k, normal) - field, x.dtype)
