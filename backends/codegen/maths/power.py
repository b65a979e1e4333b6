"""Powers of floats and integers."""

import math

from ..builder import Kernel
from ..kernel_ir import Value
from .arithmetic import implements
from .exponential import exp_of_sum
from .floats import (
    LAYOUTS,
    Pair,
    at_least,
    at_most,
    copysign,
    inverse_root,
    known,
    polynomial,
    residual,
    rounded_sum,
    times,
    two_product,
)
from .logarithm import log_as_sum

_MOST_PLAIN_FACTORS = 5
"""Each factor of a product can add an ulp of error, so more are multiplied in twice the digits."""
_MOST_FACTORS = 16
"""Higher powers take the logarithm."""
_MOST_HALVES = 7
_SMALL_EXPONENT = 4
"""Up to this, a power magnifies the error of its logarithm very little."""


def _multiply_out(k: Kernel, x: Value, exponent: int) -> Value:
    """Raise x to a power by repeated squaring, in double words but for the last products."""
    if exponent == 0:
        return k.constant(1, x.dtype, x.lanes)
    if exponent <= _MOST_PLAIN_FACTORS or x.dtype.kind != "f":
        return _multiply_plainly(x, exponent)
    half = exponent // 2
    pair = _multiply_closely(k, x, half - 1 if half % 2 else half // 2)
    if half % 2:
        root = _rounded_product(k, pair, x)
    else:  # (high + low)^2 is nearly (high + 2 low) high.
        root = _rounded_product(k, (pair[0], pair[1] + pair[1]), pair[0])
    # An overflow leaves NaN in a low part. The ceiling is NaN only where x is.
    square, ceiling = root * root, x * x + math.inf
    square = k.select(square < ceiling, square, ceiling)
    return square * x if exponent % 2 else square


def _rounded_product(k: Kernel, pair: Pair, factor: Value) -> Value:
    if k.module.has_fma:
        return k.fma(pair[0], factor, pair[1] * factor)
    high, low = times(k, pair, factor)
    return high + low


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


@implements("integer_pow", cost=2)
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
    """Return s^exponent / (s x)^exponent, where s is a power of two that moves x towards 1.

    The divisor is then a normal number whenever the result is neither zero nor infinite.
    """
    if exponent == 1:
        return 1 / x
    shift = math.ceil(LAYOUTS[x.dtype].digits / exponent)
    moved, scale = x * _towards_one(k, abs(x), shift), _towards_one(k, abs(x), shift * exponent)
    if exponent >= _MOST_PLAIN_FACTORS and exponent % 2:  # With the division, it rounds too often.
        return scale / rounded_sum(k, _multiply_closely(k, moved, exponent))
    return scale / _multiply_out(k, moved, exponent)


def _towards_one(k: Kernel, size: Value, bits: float) -> Value:
    return k.select(size > 1, k.constant(2.0**-bits, size.dtype, size.lanes), 2.0**bits)


@implements("pow", cost=80, float64_cost=90)
def power(k: Kernel, x: Value, y: Value) -> Value:
    """Return x^y, by products or roots for a constant `y` that allows them, or as exp(y log x)."""
    exponent = known(y)
    if x.dtype.kind != "f":
        return _power_of_integers(k, x, y) if exponent is None else integer_pow(k, x, exponent)
    if exponent in (-1, 0, 1, 2, 3):
        return integer_pow(k, x, int(exponent))
    if exponent == 0.5:  # as NumPy does for a scalar exponent
        return k.operate("sqrt", x)
    if exponent is not None and math.isfinite(exponent) and exponent % 1:
        return k.select(_is_below_zero(x), math.nan, _fractional_power(k, abs(x), exponent))

    size = _positive_power(k, abs(x), y)
    whole = k.operate("trunc", y).equals(y)
    odd = whole & k.operate("trunc", y * 0.5).differs(y * 0.5)
    result = k.select(odd, copysign(k, size, x), size)
    result = k.select(_is_below_zero(x) & ~whole, math.nan, result)
    return k.select(x.equals(1) | y.equals(0), 1, result)


def _is_below_zero(x: Value) -> Value:
    """Return where x is negative and finite, so that no fractional power of it is real."""
    return (x < 0) & (x > -math.inf)


def _fractional_power(k: Kernel, x: Value, exponent: float) -> Value:
    halves = 2 * exponent
    if halves % 1 or abs(halves) > _MOST_HALVES:
        return _positive_power(k, x, k.constant(exponent, x.dtype, x.lanes))
    if halves == -1:
        y, excess = _estimate_and_excess(k, x, 1)
        return k.select(excess.equals(excess), k.fma(y, excess, y), y)
    # Only the last product may overflow or round to a denormal, so x moves towards 1.
    moved = x * _towards_one(k, x, 8)
    of_root = _power_of_root if halves > 0 else _power_of_inverse_root
    return rounded_sum(k, of_root(k, moved, int(abs(halves)))) * _towards_one(k, x, -8 * exponent)


def _power_of_root(k: Kernel, x: Value, exponent: int) -> Pair:
    """Return sqrt(x)^exponent, for an odd exponent from 3 on."""
    root = k.operate("sqrt", x)
    high, low = two_product(k, x, root)
    power = high, k.fma(residual(k, root, root, x), root * -0.5, low)
    for _ in range(exponent // 2 - 1):
        power = times(k, power, x)
    return power


def _power_of_inverse_root(k: Kernel, x: Value, exponent: int) -> Pair:
    y, excess = _estimate_and_excess(k, x, exponent)
    high, low = _multiply_closely(k, y, exponent)
    return high, k.fma(high, excess, low)


def _estimate_and_excess(k: Kernel, x: Value, exponent: int) -> tuple[Value, Value]:
    """Return a y near 1 / sqrt(x), and the c for which the true power is y^exponent (1 + c).

    That is the binomial series of (1 + e)^(-exponent / 2), where x y^2 = 1 + e.
    """
    y, right_bits = inverse_root(k, x)
    root, root_low = two_product(k, x, y)
    e = k.fma(root_low, y, residual(k, root, y, k.constant(1, x.dtype, x.lanes)))
    binomials = [-exponent / 2]
    for n in range(1, (LAYOUTS[x.dtype].digits + 2) // (right_bits - 1)):
        binomials.append(binomials[-1] * (-exponent / 2 - n) / (n + 1))
    return y, polynomial(k, e, binomials) * e


def _positive_power(k: Kernel, x: Value, y: Value) -> Value:
    # Past this only 1 has a power that is finite and not zero, and 0 * inf must not arise for it.
    limit = 2.0 ** (LAYOUTS[x.dtype].digits + 12)
    is_small = known(y) is not None and abs(known(y)) <= _SMALL_EXPONENT
    y = y if is_small else at_most(k, at_least(k, y, -limit), limit)
    high, low = log_as_sum(k, x, roughly=is_small)
    product, error = two_product(k, high, y)
    return exp_of_sum(k, product, k.fma(low, y, error))


def _is_unit(x: Value) -> Value:
    return abs(x).equals(1) if x.dtype.kind == "i" else x.equals(1)


def _power_of_integers(k: Kernel, x: Value, y: Value) -> Value:
    """Wrap as NumPy does. A negative power, which NumPy refuses, is rounded towards zero."""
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
