"""What the elementary functions share: the layout of floats, and small building blocks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT32, UINT64, DType

from ..builder import Kernel
from ..kernel_ir import POINTER, Module, Operand, Value

Pair = tuple[Value, Value]
"""A number to twice the precision: a rounded value, and what it lacks."""
_Ratios = Mapping[DType, Sequence[Sequence[float]]]

LN2 = math.log(2)
_LONGEST_CHAIN = 10
"""A processor cannot look far enough ahead to hide the latency of more dependent steps."""


@dataclass(frozen=True)
class Layout:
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


LAYOUTS = {FLOAT32: Layout(FLOAT32, UINT32, 23, 127), FLOAT64: Layout(FLOAT64, UINT64, 52, 1023)}


def known(x: Value) -> Any:
    """The number in every lane of a constant, or None."""
    if x.op != "constant" or isinstance(x.attribute, tuple):
        return None
    if x.dtype.kind in "iu":
        return np.array(int(x.attribute) % 2**64, UINT64).astype(x.dtype).item()
    with np.errstate(over="ignore"):
        return x.dtype.type(x.attribute).item()


def bits(k: Kernel, x: Value) -> Value:
    return k.bitcast(x, LAYOUTS[x.dtype].unsigned)


def at_most(k: Kernel, x: Value, limit: float | Value) -> Value:
    """One instruction on x86. A NaN in `x` stays."""
    return k.select(x > limit, limit, x)


def at_least(k: Kernel, x: Value, limit: float | Value) -> Value:
    return k.select(x < limit, limit, x)


def copysign(k: Kernel, magnitude: Value | float, sign: Value) -> Value:
    return k.operate("copysign", magnitude, sign)


def polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, which takes the fewest instructions. The lowest power comes first."""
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


def fraction(k: Kernel, x: Value, ratios: _Ratios) -> Sequence[Value]:
    """A numerator and a denominator, so that a choice of several takes one division."""
    return [polynomial(k, x, coefficients) for coefficients in ratios[x.dtype]]


def rational(k: Kernel, x: Value, ratios: _Ratios) -> Value:
    numerator, denominator = fraction(k, x, ratios)
    return numerator / denominator


def correction(k: Kernel, x: Value, ratios: _Ratios) -> Value:
    """A bounded rational function to add to a multiple of `x`. It stops before it overflows."""
    return rational(k, at_most(k, x, 2.0 ** (LAYOUTS[x.dtype].digits // 2 + 2)), ratios)


def choose(
    k: Kernel, condition: Value, first: Sequence[Operand], second: Sequence[Operand]
) -> Sequence[Value]:
    return [k.select(condition, a, b) for a, b in zip(first, second, strict=True)]


def flip_sign(k: Kernel, x: Value, flips: Value) -> Value:
    """Negate `x` where the top bit of the integer `flips` is set."""
    return k.bitcast(bits(k, x) ^ (flips & LAYOUTS[x.dtype].bits_of(-0.0)), x.dtype)


def odd_series(k: Kernel, x: Value, square: Value, coefficients: Sequence[float]) -> Value:
    """x + x^3 P(x^2)."""
    return k.fma(polynomial(k, square, coefficients) * square, x, x)


def parts(number: Fraction, *widths: int) -> list[float]:
    """Floats with these numbers of significant bits, whose sum comes closest to `number`."""
    found = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(round(number / unit) * unit))
        number -= Fraction(found[-1])
    return found


def halves(k: Kernel, x: Value) -> tuple[Value, Value]:
    """The leading half of the digits of `x`, and the rest."""
    high = k.bitcast(bits(k, x) & -(1 << (LAYOUTS[x.dtype].digits + 1) // 2), x.dtype)
    return high, x - high


def residual(k: Kernel, a: Value, b: Value, near: Value) -> Value:
    """`a * b - near` to full precision, where `near` is close to the product."""
    if k.module.has_fma:
        return k.fma(a, b, -near)
    (a_high, a_low), (b_high, b_low) = halves(k, a), halves(k, b)
    return a_high * b_high - near + a_high * b_low + a_low * b_high + a_low * b_low


def two_product(k: Kernel, a: Value, b: Value | float) -> tuple[Value, Value]:
    """The rounded product, and what rounding lost."""
    return a * b, residual(k, a, k.cast(b, a.dtype, a.lanes), a * b)


def two_sum(larger: Value | float, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum, and what rounding lost. `larger` may also be zero."""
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
    """The low part of a zero, an infinity or a NaN means nothing."""
    high, low = pair
    return k.select(abs(low) < abs(high), high + low, high)


# Keeps the code for unusual arguments out of the loops that seldom need it.


def mend(
    k: Kernel,
    result: Value,
    wrong: Value,
    name: str,
    compute: Callable[..., Value],
    *operands: Value,
    together: int = 1,
) -> Value:
    """`result`, with `compute(kernel, *operands)` in the lanes that are `wrong`.

    `compute` is given at most `together` lanes, of which some may not be wrong. It is built once in
    a module for each name and type.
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
