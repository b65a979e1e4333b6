"""Taking floats apart, and the functions that need care to be exact or smooth."""

import math

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import DTypeError
from tracer.numpy.comparison import isfinite, isinf, isnan
from tracer.numpy.eager import at_once
from tracer.numpy.elementwise import maximum, minimum
from tracer.numpy.promotion import ArrayLike, as_float, cast, converted, operand, promote

__all__ = [
    "cbrt", "float_power", "fmax", "fmin", "frexp", "heaviside", "ldexp", "logaddexp2", "modf",
    "nextafter", "sinc", "spacing",
]  # fmt: skip

# What these functions compute for the elements that they then leave out is no cause to warn.
_quietly = np.errstate(all="ignore")


def _bits(x: Array) -> Array:
    return prim.bitcast(prim.stop_gradient(x), np.dtype(f"i{x.dtype.itemsize}"))


def _is_regular(x: Array) -> Array:
    return isfinite(x) & (x != 0)


@at_once(np.nextafter, 2)
@_quietly
def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The float next to `x1` in the direction of `x2`."""
    x, y = promote(x1, x2, floating=True)
    bits, target = _bits(x), prim.stop_gradient(y)
    moved = prim.bitcast(prim.select((x < y) == (x > 0), bits + 1, bits - 1), x.dtype)
    least = prim.copysign(float(np.finfo(x.dtype).smallest_subnormal), target)
    moved = prim.select(x == y, target, prim.select(x == 0, least, moved))
    moved = prim.select(isnan(x) | isnan(y), math.nan, moved)
    # Adding the exact difference gives the result the derivative of `x`.
    result = prim.select(isfinite(x) & (moved != 0), x + prim.stop_gradient(moved - x), moved)
    return result.with_weak(x.weak)


@at_once(np.spacing)
@_quietly
def spacing(x: ArrayLike, /) -> Array:
    """The step from `x` to the next float away from zero."""
    values = prim.stop_gradient(as_float(x))
    values = prim.select(values == 0, 0.0, values)
    beyond = prim.bitcast(_bits(values) + 1, values.dtype)
    return prim.select(isfinite(values), beyond - values, math.nan).with_weak(values.weak)


def _scaled(x: Array, exponent: Array) -> Array:
    """`x * 2**exponent` with one rounding, for exponents of the width of `x`."""
    limits = np.finfo(x.dtype)
    least, greatest = limits.minexp, limits.maxexp - 1

    def power_of_two(n: Array) -> Array:
        return prim.bitcast((n + greatest) << limits.nmant, x.dtype).with_weak(True)

    # A step down leaves at least a significand's width to go, so that only the last one rounds.
    for _ in range(2):
        step = prim.select(exponent > greatest, greatest, prim.full((), 0, exponent.dtype))
        step = prim.select(exponent < least, least + limits.nmant + 1, step)
        x, exponent = x * power_of_two(step), exponent - step
    return x * power_of_two(minimum(maximum(exponent, least), greatest))


@_quietly
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 * 2**x2`, for integers `x2`."""
    x, exponent = as_float(x1), operand(x2, borrow=True)
    if exponent.dtype.kind == "f":
        raise DTypeError(f"ldexp needs integer exponents, got {exponent.type}.\nUse `exp2`.")
    if exponent.dtype.itemsize >= 4:
        # Any exponent past this bound has the same effect, and none within it wraps.
        exponent = minimum(exponent, 2**12)
        exponent = maximum(exponent, -(2**12)) if exponent.dtype.kind == "i" else exponent
    return _scaled(x, cast(exponent, np.dtype(f"i{x.dtype.itemsize}")))


@at_once(np.frexp)
@_quietly
def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """The `m` and `e` for which `x == m * 2**e` and `0.5 <= abs(m) < 1`."""
    values = as_float(x)
    limits, sizes = np.finfo(values.dtype), prim.abs(values)
    is_tiny = sizes < float(limits.tiny)
    field = _bits(prim.select(is_tiny, sizes * 2.0**limits.nmant, sizes)) >> limits.nmant
    exponent = prim.select(is_tiny, field - limits.nmant, field) + limits.minexp
    exponent = prim.select(_is_regular(values), exponent, 0)
    return _scaled(values, -exponent), cast(exponent, dtypes.INT32)


@at_once(np.modf)
@_quietly
def modf(x: ArrayLike, /) -> tuple[Array, Array]:
    """The fraction and the whole part, both with the sign of `x`."""
    values = as_float(x)
    sizes = prim.abs(values)
    fraction = prim.select(isinf(values), 0.0, sizes - prim.floor(sizes))
    return prim.copysign(fraction, values), prim.trunc(values)


@at_once(np.fmax, 2, "biuf")
def fmax(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The greater of two values, which is NaN only if both are."""
    return maximum(*_without_nan(x1, x2))


@at_once(np.fmin, 2, "biuf")
def fmin(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """The lesser of two values, which is NaN only if both are."""
    return minimum(*_without_nan(x1, x2))


def _without_nan(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    x, y = promote(x1, x2)
    return prim.select(isnan(x), y, x), prim.select(isnan(y), x, y)


@at_once(np.heaviside, 2)
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """0 where `x1` is negative, `x2` where it is zero, and 1 where it is positive."""
    x, y = promote(x1, x2, floating=True)
    return prim.select(x == 0, y, prim.select(x < 0, 0.0, prim.sign(x)))


@at_once(np.float_power, 2)
def float_power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`x1 ** x2` in float64, whatever the operands' dtypes."""
    return prim.pow(converted(x1, dtypes.FLOAT64), converted(x2, dtypes.FLOAT64))


@at_once(np.cbrt)
@_quietly
def cbrt(x: ArrayLike, /) -> Array:
    """The cube root."""
    values = as_float(x)
    sizes = prim.abs(values)
    estimate = prim.exp(prim.log(sizes) * (1 / 3))
    # One step of Newton's method takes away the error that `exp` makes of the logarithm's.
    root = estimate + (sizes / (estimate * estimate) - estimate) * (1 / 3)
    # At 0 and at infinity the square root has the same value and the same slope.
    return prim.copysign(prim.select(_is_regular(values), root, prim.sqrt(sizes)), values)


@at_once(np.logaddexp2, 2)
@_quietly
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """`log2(2**x1 + 2**x2)`, without overflow."""
    x, y = promote(x1, x2, floating=True)
    peak = prim.stop_gradient(prim.maximum(x, y))
    peak = prim.select(isfinite(peak), peak, 0.0)
    return peak + prim.logaddexp((x - peak) * math.log(2), (y - peak) * math.log(2)) / math.log(2)


@at_once(np.sinc)
@_quietly
def sinc(x: ArrayLike, /) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at 0."""
    angle = as_float(x) * math.pi
    square = angle * angle
    # Near 0 the quotient's derivatives cancel. Up to here the series is exact to rounding.
    reach = float(1e5 * np.finfo(angle.dtype).eps) ** (1 / 8)
    series = square * (square * (square * (-1 / 5040) + 1 / 120) - 1 / 6) + 1
    return prim.select(prim.abs(angle) < reach, series, prim.sin(angle) / angle)
