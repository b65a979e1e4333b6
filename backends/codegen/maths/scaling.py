"""Moving between floats and their exponents.

Some processors have instructions for this, which are the kernel IR's `SCALING` operations. The
portable spellings here give the same bits, but for the estimate of a root.
"""

import math

from ..builder import Kernel
from ..kernel_ir import Value
from .floats import LAYOUTS, bits


def _native(k: Kernel, op: str, *operands: Value) -> Value:
    """The instruction, for each register that the operands fill in whole or in part."""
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
    """An estimate of 1 / sqrt(x), and how many of its bits are right."""
    if k.module.has_scaling:
        return _native(k, "inverse_root", x), 14
    return 1 / k.operate("sqrt", x), LAYOUTS[x.dtype].digits - 1


def power_of_two(k: Kernel, biased: Value, like: Value) -> Value:
    """The float whose exponent field is the low bits of `biased`."""
    return k.bitcast(biased << LAYOUTS[like.dtype].fraction_bits, like.dtype)


def scale(k: Kernel, x: Value, n: Value, biased: Value) -> Value:
    """x 2^n for an x near 1. The low bits of `biased` hold n plus twice the bias."""
    if k.module.has_scaling:
        return _native(k, "scale", x, n)
    # Of two products, only the last can overflow or round to a denormal.
    half = biased >> 1
    return x * power_of_two(k, half, x) * power_of_two(k, biased - half, x)


def nearest_exponent(k: Kernel, x: Value) -> tuple[Value, Value]:
    """For a normal x > 0: -e as a float, and e in the place of an exponent field."""
    layout = LAYOUTS[x.dtype]
    one, base = layout.bits_of(1), 2.0**layout.fraction_bits
    shifted = bits(k, x) + (one - layout.bits_of(math.sqrt(0.5)))
    # Conversion by way of the bits, since only AVX-512 converts vectors of int64.
    biased = k.bitcast((shifted >> layout.fraction_bits) | layout.bits_of(base), x.dtype)
    return (base + layout.bias) - biased, (shifted & -int(base)) - one


def log_at_the_ends(k: Kernel, x: Value, result: Value) -> Value:
    """`result`, or log(x) where x is not positive and finite."""
    outside = k.select(x.equals(0), k.cast(-math.inf, x.dtype), math.nan)
    return k.select(x > 0, k.select(x < math.inf, result, x), outside)


def decompose(k: Kernel, x: Value) -> tuple[Value, Value]:
    """The e and m of x = 2^e m, where sqrt(1/2) <= m < sqrt(2).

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
