"""Sine, cosine, tangent and their inverses. Range reduction writes |x| as n pi/2 + r, |r| < 0.8."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tracer.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from tracer.core.graph import NumpyArray

from ..builder import Kernel
from ..kernel_ir import Value
from .arithmetic import implements
from .coefficients import ASIN, ATAN, COS, SIN, TAN
from .floats import (
    LAYOUTS,
    at_least,
    at_most,
    bits,
    copysign,
    flip_sign,
    odd_series,
    parts,
    polynomial,
    two_product,
    two_sum,
    with_slow_path,
)

_PI_BITS = 1400
_DIGITS = 7
"""These give full precision after the 61 zeros that the hardest float64 begins with."""
_DIGIT_BITS = 28
"""Two products of such digits and a carry fit in 64 bits."""
_LEADING_ZEROS = 64
"""These precede the bits of 1 / (2 pi), for arguments whose last bit is worth less than 1."""


@functools.cache
def _half_pi() -> Fraction:
    """Compute pi / 2 by Machin's formula, in fixed point."""

    def arccot(x: int) -> int:
        term, total, divisor = (1 << _PI_BITS) // x, 0, 1
        while term:
            total += term // divisor if divisor % 4 == 1 else -(term // divisor)
            term, divisor = term // (x * x), divisor + 2
        return total

    return Fraction(8 * arccot(5) - 2 * arccot(239), 1 << _PI_BITS)


@functools.cache
def half_pi_parts(*widths: int) -> list[float]:
    return parts(_half_pi(), *widths)


@functools.cache
def _turn_windows() -> NumpyArray:
    """Return the bits of 1 / (2 pi), as words of 64 that start every 32."""
    ends = range(64 - _LEADING_ZEROS, 1300, 32)
    return np.array([int(2**end / (4 * _half_pi())) % 2**64 for end in ends], UINT64)


def _limit(k: Kernel, x: Value) -> float:
    """Return how far `_reduce` holds, even for the arguments closest to multiples of pi/2."""
    if x.dtype == FLOAT32:
        return 2.0**17
    return 2.0**40 if k.module.has_fma else 2.0**20


def _reduce(k: Kernel, x: Value) -> tuple[Value, Value]:
    """Return an integer whose low bits hold n, and r, by Cody and Waite's method."""
    layout = LAYOUTS[x.dtype]
    rounded = k.fma(x, 2 / math.pi, layout.rounder)
    n, r = rounded - layout.rounder, x
    widths = [layout.digits] * 3
    if not k.module.has_fma:  # Short parts make exact products.
        widths = [33, 53] if x.dtype == FLOAT32 else [33, 33, 33, 53]
        n, r = k.convert(n, FLOAT64), k.convert(r, FLOAT64)
    for part in half_pi_parts(*widths):
        r = k.fma(n, -part, r)
    return bits(k, rounded), k.convert(r, x.dtype)


def _turn_digits(k: Kernel, x: Value) -> Value:
    """Return memory with the leading digits of x / (2 pi) mod 1, by Payne and Hanek's method.

    The bits of 1 / (2 pi) that make whole turns are skipped, so a short window of them is enough.
    """
    layout, mask = LAYOUTS[FLOAT64], (1 << _DIGIT_BITS) - 1
    field = bits(k, x) >> layout.fraction_bits
    whole = bits(k, x) - ((field - 1) << layout.fraction_bits)
    start = field + (_LEADING_ZEROS - layout.bias - layout.fraction_bits)
    table, digits = k.table("turn_windows", _turn_windows()), k.allocate(8 * _DIGITS)
    carry = k.variable(k.constant(0, UINT64))
    with k.loop(_DIGITS) as step:
        place = k.convert(_DIGITS - 1 - step, UINT64)
        position = start + place * _DIGIT_BITS
        word = k.load(k.offset(table, position >> 5, 8), UINT64)
        factor = (word << (position & 31)) >> (64 - _DIGIT_BITS)
        column = (whole & mask) * factor + carry.get()
        k.store(k.offset(digits, place, 8), column & mask)
        carry.set((whole >> _DIGIT_BITS) * factor + (column >> _DIGIT_BITS))
    return digits


def _reduce_huge(k: Kernel, x: Value) -> tuple[Value, Value]:
    digits = _turn_digits(k, k.convert(x, FLOAT64))
    first, quarter_bits = k.load(digits, INT64), _DIGIT_BITS - 2
    n = (first + (1 << (quarter_bits - 1))) >> quarter_bits
    k.store(digits, first - (n << quarter_bits))
    high, low, unit = [k.variable(k.constant(v, FLOAT64)) for v in (0, 0, 2.0**-quarter_bits)]
    with k.loop(_DIGITS) as place:
        digit = k.convert(k.load(k.offset(digits, place, 8), INT64), FLOAT64)
        total, error = two_sum(high.get(), digit * unit.get())
        high.set(total)
        low.set(low.get() + error)
        unit.set(unit.get() * 2.0**-_DIGIT_BITS)
    half_pi, half_pi_low = half_pi_parts(53, 53)
    r, error = two_product(k, high.get(), half_pi)
    r = k.convert(r + k.fma(low.get(), half_pi, k.fma(high.get(), half_pi_low, error)), x.dtype)
    return k.convert(n, LAYOUTS[x.dtype].unsigned), k.select(x < math.inf, r, math.nan)


def _periodic(k: Kernel, x: Value, of_reduced: Callable[[Kernel, Value, Value], Value]) -> Value:
    def of_huge(kernel: Kernel, huge: Value) -> Value:
        return of_reduced(kernel, *_reduce_huge(kernel, huge))

    size = abs(x)
    result = of_reduced(k, *_reduce(k, size))
    return with_slow_path(
        k, result, size > _limit(k, x), of_reduced.__name__.strip("_"), of_huge, size
    )


def _sine(k: Kernel, n: Value, r: Value) -> Value:
    square = r * r
    sine = odd_series(k, r, square, SIN[r.dtype])
    cosine = polynomial(k, square, (1, *COS[r.dtype]))
    return flip_sign(k, k.select((n & 1).equals(0), sine, cosine), n << (8 * r.dtype.itemsize - 2))


def _cosine(k: Kernel, n: Value, r: Value) -> Value:
    return _sine(k, n + 1, r)


def _tangent(k: Kernel, n: Value, r: Value) -> Value:
    tangent = odd_series(k, r, r * r, TAN[r.dtype])
    return k.select((n & 1).equals(0), tangent, -1 / tangent)


@implements("sin", cost=20, float64_cost=26)
def sin(k: Kernel, x: Value) -> Value:
    return flip_sign(k, _periodic(k, x, _sine), bits(k, x))


@implements("cos", cost=20, float64_cost=26)
def cos(k: Kernel, x: Value) -> Value:
    return _periodic(k, x, _cosine)


@implements("tan", cost=22, float64_cost=30)
def tan(k: Kernel, x: Value) -> Value:
    return flip_sign(k, _periodic(k, x, _tangent), bits(k, x))


# The inverses of sine, cosine and tangent.


def _fold(k: Kernel, x: Value) -> tuple[Value, Value, Value]:
    """Return whether |x| > 1/2, and a sine of at most 1/2 with its square.

    The sine is |x|, or else that of half the angle acos(|x|).
    """
    size = abs(x)
    steep = size > 0.5
    square = k.select(steep, k.fma(size, -0.5, 0.5), x * x)
    return steep, k.select(steep, k.operate("sqrt", square), size), square


@implements("asin", cost=16, float64_cost=24)
def asin(k: Kernel, x: Value) -> Value:
    steep, sine, square = _fold(k, x)
    digits = LAYOUTS[x.dtype].digits
    half_pi, half_pi_low = half_pi_parts(digits, digits)
    excess = polynomial(k, square, ASIN[x.dtype]) * square
    # Half of pi/2 cancels, so the large terms meet before anything is rounded.
    complement = k.fma(sine, -2, half_pi) + k.fma(sine * -2, excess, half_pi_low)
    return copysign(k, k.select(steep, complement, k.fma(excess, sine, sine)), x)


@implements("acos", cost=16, float64_cost=24)
def acos(k: Kernel, x: Value) -> Value:
    steep, sine, square = _fold(k, x)
    angle = odd_series(k, sine, square, ASIN[x.dtype])
    doubled = k.select(x < 0, k.fma(angle, -2, math.pi), angle + angle)
    return k.select(steep, doubled, math.pi / 2 - copysign(k, angle, x))


def _first_quadrant(k: Kernel, ratio: Value, steep: Value) -> Value:
    """Return atan(ratio), or atan(1 / ratio) where `steep`. The ratio is from 0 to 1."""
    angle = odd_series(k, ratio, ratio * ratio, ATAN[ratio.dtype])
    return k.select(steep, math.pi / 2 - angle, angle)


@implements("atan", cost=16, float64_cost=30)
def atan(k: Kernel, x: Value) -> Value:
    size = abs(x)
    return copysign(k, _first_quadrant(k, at_most(k, size, 1) / at_least(k, size, 1), size > 1), x)


@implements("atan2", cost=22, float64_cost=36)
def atan2(k: Kernel, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = k.select(steep, run, rise) / k.select(steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = k.select(rise.equals(run), k.convert(rise > 0, x.dtype), ratio)
    angle = _first_quadrant(k, ratio, steep)
    leftward = k.bitcast(bits(k, x), np.dtype(f"i{x.dtype.itemsize}")) < 0  # as -0.0 is
    return copysign(k, k.select(leftward, math.pi - angle, angle), y)
