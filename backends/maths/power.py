"""Powers of floats and integers."""

import math

from tracer.core.dtypes import FLOAT32, FLOAT64

from ..builder import Kernel
from ..kernel import Value
from .exponential import exp_of_sum
from .floats import (
    LAYOUTS,
    Pair,
    at_least,
    at_most,
    copysign,
    known,
    rounded_sum,
    times,
    two_product,
)
from .logarithm import log_as_sum

_MOST_PLAIN_FACTORS = 4
"""Each factor of a product can add an ulp of error, so more are multiplied in twice the digits."""
_MOST_FACTORS = 16
"""Higher powers take the logarithm."""


def _multiply_out(k: Kernel, x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else k.constant(1, x.dtype, x.lanes)
    if exponent > _MOST_PLAIN_FACTORS and x.dtype == FLOAT64:
        return rounded_sum(k, _multiply_closely(k, x, exponent))
    if exponent > _MOST_PLAIN_FACTORS and x.dtype == FLOAT32:
        return k.convert(_multiply_plainly(k.convert(x, FLOAT64), exponent), FLOAT32)
    return _multiply_plainly(x, exponent)


def _multiply_plainly(x: Value, exponent: int) -> Value:
    if exponent == 1:
        return x
    root = _multiply_plainly(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _multiply_closely(k: Kernel, x: Value, exponent: int) -> Pair:
    if exponent < 4:
        power = two_product(k, x, x)
    else:
        root = _multiply_closely(k, x, exponent // 2)
        power = times(k, root, root)
    return times(k, power, x) if exponent % 2 else power


def integer_pow(k: Kernel, x: Value, exponent: int) -> Value:
    if x.dtype.kind == "f" and abs(exponent) > _MOST_FACTORS:
        size = _positive_power(k, abs(x), k.constant(exponent, x.dtype, x.lanes))
        return copysign(k, size, x) if exponent % 2 else size
    if exponent >= 0:
        return _multiply_out(k, x, exponent)
    if x.dtype.kind == "f":
        return _reciprocal_power(k, x, -exponent)
    return k.select(_is_unit(x), _multiply_out(k, x, -exponent), 0)


def _reciprocal_power(k: Kernel, x: Value, exponent: int) -> Value:
    """(s ** exponent) / (s x) ** exponent, where s is a power of two that moves x towards 1.

    The divisor is then a normal number whenever the result is neither zero nor infinite.
    """
    if exponent == 1:
        return 1 / x
    shift = math.ceil(LAYOUTS[x.dtype].digits / exponent)
    large = abs(x) > 1

    def scale(bits: int) -> Value:
        return k.select(large, k.constant(2.0**-bits, x.dtype, x.lanes), 2.0**bits)

    return scale(shift * exponent) / _multiply_out(k, x * scale(shift), exponent)


def power(k: Kernel, x: Value, y: Value) -> Value:
    exponent = known(y)
    if x.dtype.kind != "f":
        return _power_of_integers(k, x, y) if exponent is None else integer_pow(k, x, exponent)
    if exponent in (-1, 0, 1, 2, 3):
        return integer_pow(k, x, int(exponent))
    if exponent == 0.5:  # as NumPy does for a scalar exponent
        return k.operate("sqrt", x)

    size = _positive_power(k, abs(x), y)
    whole = k.operate("trunc", y).equals(y)
    odd = whole & k.operate("trunc", y * 0.5).differs(y * 0.5)
    result = k.select(odd, copysign(k, size, x), size)
    result = k.select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
    return k.select(x.equals(1) | y.equals(0), 1, result)


def _positive_power(k: Kernel, x: Value, y: Value) -> Value:
    # Past this only 1 has a power that is finite and not zero, and 0 * inf must not arise for it.
    limit = 2.0 ** (LAYOUTS[x.dtype].digits + 12)
    y = at_most(k, at_least(k, y, -limit), limit)
    high, low = log_as_sum(k, x)
    product, error = two_product(k, high, y)
    return exp_of_sum(k, product, k.fma(low, y, error))


def _is_unit(x: Value) -> Value:
    return abs(x).equals(1) if x.dtype.kind == "i" else x.equals(1)


def _power_of_integers(k: Kernel, x: Value, y: Value) -> Value:
    """Wraps as NumPy does. A negative power, which NumPy refuses, is rounded towards zero."""
    negative = y < 0
    result = k.variable(k.convert(~negative | _is_unit(x), x.dtype))
    square, remaining = k.variable(x), k.variable(k.select(negative, y & 1, y))
    with k.forever():
        exponent, factor = remaining.get(), square.get()
        k.leave_if(~k.any(exponent.differs(0)))
        result.set(result.get() * k.select((exponent & 1).equals(0), 1, factor))
        square.set(factor * factor)
        remaining.set(exponent >> 1)
    return result.get()
