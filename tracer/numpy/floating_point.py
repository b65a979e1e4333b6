"""Floating-point routines, functions that need care to be exact or smooth, and complex parts."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.custom import custom_jvp
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import DType
from tracer.core.errors import DTypeError
from tracer.numpy.creation import zeros_like
from tracer.numpy.elementwise import maximum, minimum
from tracer.numpy.logic import isfinite, isinf, isnan
from tracer.numpy.promotion import (
    ArrayLike,
    as_float,
    as_inexact,
    cast,
    converted,
    operand,
    promote,
)
from tracer.primitives.elementary import lead
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "angle", "cbrt", "conj", "conjugate", "float_power", "fmax", "fmin", "frexp", "heaviside", "i0",
    "imag", "iscomplex", "iscomplexobj", "isreal", "isrealobj", "isscalar", "ldexp", "logaddexp2",
    "modf", "nextafter", "real", "sinc", "spacing",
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
    """Return the float next to `x1` in the direction of `x2`."""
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
    """Return the step from `x` to the next float away from zero."""
    values = prim.stop_gradient(as_float(x))
    values = prim.select(values == 0, 0.0, values)
    beyond = prim.bitcast(_bits(values) + 1, values.dtype)
    return prim.select(isfinite(values), beyond - values, math.nan).with_weak(values.weak)


def _power_of_two(n: Array, dtype: DType) -> Array:
    """Return `2**n` where that is a normal float, for integers of the width of `dtype`."""
    limits = np.finfo(dtype)
    return prim.bitcast((n + (limits.maxexp - 1)) << limits.nmant, dtype).with_weak(True)


def _scaled(x: Array, exponent: Array) -> Array:
    """Return `x * 2**exponent`, with one rounding."""
    limits = np.finfo(x.dtype)
    least, greatest = limits.minexp, limits.maxexp - 1
    # A step down leaves at least a significand's width to go, so that only the last one rounds.
    for _ in range(2):
        step = prim.select(exponent > greatest, greatest, prim.full((), 0, exponent.dtype))
        step = prim.select(exponent < least, least + limits.nmant + 1, step)
        x, exponent = x * _power_of_two(step, x.dtype), exponent - step
    return x * _power_of_two(minimum(maximum(exponent, least), greatest), x.dtype)


@at_once(np.ldexp, 2, apart=(1, "i"))
@_quietly
def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 * 2**x2`, for integers `x2`."""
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
    """Return the `m` and `e` for which `x == m * 2**e` and `0.5 <= abs(m) < 1`."""
    values = as_float(x)
    limits, is_regular = np.finfo(values.dtype), _is_regular(values)
    is_tiny = is_regular & (prim.abs(values) < float(limits.tiny))
    normal = prim.select(is_tiny, values * 2.0**limits.nmant, values)
    exponent = prim.select(is_regular, (_bits(prim.abs(normal)) >> limits.nmant) + limits.minexp, 0)
    # `2**-exponent` itself may be too small to be normal.
    mantissa = normal * _power_of_two(2 - exponent, values.dtype) * 0.25
    return mantissa, cast(prim.select(is_tiny, exponent - limits.nmant, exponent), dtypes.INT32)


@at_once(np.modf)
@_quietly
def modf(x: ArrayLike, /) -> tuple[Array, Array]:
    """Return the fraction and the whole part, both with the sign of `x`."""
    values = as_float(x)
    sizes = prim.abs(values)
    fraction = prim.select(isinf(values), 0.0, sizes - prim.floor(sizes))
    return prim.copysign(fraction, values), prim.trunc(values)


@at_once(np.fmax, 2, "biuf")
def fmax(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the greater of two values, which is NaN only if both are."""
    return maximum(*_without_nan(x1, x2))


@at_once(np.fmin, 2, "biuf")
def fmin(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the lesser of two values, which is NaN only if both are."""
    return minimum(*_without_nan(x1, x2))


def _without_nan(x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    x, y = promote(x1, x2)
    return prim.select(isnan(x), y, x), prim.select(isnan(y), x, y)


@at_once(np.heaviside, 2)
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return 0 where `x1` is negative, `x2` where it is zero, and 1 where it is positive."""
    x, y = promote(x1, x2, floating=True)
    return prim.select(x == 0, y, prim.select(x < 0, 0.0, prim.sign(x)))


def float_power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `x1 ** x2` in double precision, whatever the operands' dtypes."""
    dtype = dtypes.COMPLEX128 if iscomplexobj([x1, x2]) else dtypes.FLOAT64
    return prim.pow(converted(x1, dtype), converted(x2, dtype))


@custom_jvp
@_quietly
def _cube_root(x: Array) -> Array:
    limits = np.finfo(x.dtype)
    is_tiny, lift = prim.abs(x) < float(limits.tiny), limits.nmant // 3 + 1
    size = prim.select(is_tiny, prim.abs(x) * 8.0**lift, prim.abs(x))
    # A float's bits are nearly its logarithm, so this is within 4% of `size ** (-1 / 3)`.
    origin = (limits.maxexp - 1.05) * 2**limits.nmant * 4 / 3
    guess = cast(origin - cast(_bits(size), x.dtype) * (1 / 3), _bits(size).dtype)
    inverse = prim.bitcast(guess, x.dtype)
    for _ in range(2 if x.dtype == dtypes.FLOAT32 else 3):  # Newton's method, with no division
        inverse = inverse * (4 / 3 - size * inverse * (inverse * inverse) * (1 / 3))
    root = size * (inverse * inverse)
    root = root + (size / (root * root) - root) * (1 / 3)
    root = prim.copysign(prim.select(is_tiny, root * 0.5**lift, root), x)
    return prim.select(_is_regular(x), root, x).with_weak(x.weak)


_cube_root.defjvps(lambda tangent, root, x: tangent / (3 * root * root))


@at_once(np.cbrt)
def cbrt(x: ArrayLike, /) -> Array:
    """Return the cube root."""
    root: Array = _cube_root(as_float(x))
    return root


@custom_jvp
@_quietly
def _logaddexp2(x: Array, y: Array) -> Array:
    greater, lesser = prim.maximum(x, y), prim.minimum(x, y)
    gap = lead(lesser, greater)
    # Where the greater is near zero, the gap's rounding would show.
    lost = prim.select(isfinite(lesser - greater), lesser - gap - greater, 0.0)
    ratio = prim.pow(2.0, gap)
    return greater + prim.log1p(ratio + ratio * lost * math.log(2)) / math.log(2)


_logaddexp2.defjvps(
    lambda tangent, _, x, y: tangent * prim.sigmoid(lead(x, y) * math.log(2)),
    lambda tangent, _, x, y: tangent * prim.sigmoid(lead(y, x) * math.log(2)),
)


@at_once(np.logaddexp2, 2)
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return `log2(2**x1 + 2**x2)`, without overflow."""
    result: Array = _logaddexp2(*promote(x1, x2, floating=True))
    return result


@at_once(np.sinc)
@_quietly
def sinc(x: ArrayLike, /) -> Array:
    """Return `sin(pi * x) / (pi * x)`, and 1 at 0."""
    values = as_inexact(x)
    angle = values * math.pi
    square = angle * angle
    # Near 0 the quotient's derivatives cancel. Up to here the series is exact to rounding.
    reach = float(1e5 * np.finfo(angle.dtype).eps) ** (1 / 8)
    series = square * (square * (square * (-1 / 5040) + 1 / 120) - 1 / 6) + 1
    # Whole turns come off before the product with pi is rounded, so the zeros are exact.
    whole = prim.round(prim.real(values))
    sine = prim.sin((values - whole) * math.pi)
    sine = prim.select(whole == 2 * prim.round(whole / 2), sine, -sine)
    return prim.select(abs(angle) < reach, series, sine / angle + 0)


# The exponential of this is close to a float of either width.
_HEADROOM = 8


@np.errstate(all="ignore")
def _unscaled(scaled: Array, x: Array) -> Array:
    """Return `scaled * exp(|x|)`, in two steps where the exponential alone would overflow."""
    size = prim.abs(x)
    is_huge = size > math.floor(math.log(np.finfo(x.dtype).max))
    product = scaled * prim.exp(prim.select(is_huge, size - _HEADROOM, size))
    return prim.select(is_huge, product * math.exp(_HEADROOM), product)


@custom_jvp
def _i0(x: Array) -> Array:
    return _unscaled(prim.i0e(x), x)


# The product rule would cancel near 0.
_i0.defjvps(lambda tangent, result, x: tangent * i1(x))


def i0(x: ArrayLike) -> Array:
    """Return the modified Bessel function of the first kind and order 0."""
    result: Array = _i0(as_float(x))
    return result


def i1(x: Array) -> Array:
    """Return the function of order 1, which `scipy.special` has and NumPy lacks."""
    return _unscaled(prim.i1e(x), x)


def real(val: ArrayLike) -> Array:
    """Return the real part."""
    return prim.real(operand(val))


def imag(val: ArrayLike) -> Array:
    """Return the imaginary part."""
    x = operand(val, borrow=True)
    return prim.imag(x) if x.dtype.kind == "c" else zeros_like(val)


def conj(x: ArrayLike, /) -> Array:
    """Return the complex conjugate."""
    return prim.conj(operand(x))


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """Return the angle from the positive real axis, which is at most half a turn either way."""
    x = as_inexact(z)
    radians = prim.atan2(
        prim.imag(x), prim.real(x) if x.dtype.kind == "c" else prim.stop_gradient(x)
    )
    return prim.mul(radians, 180 / math.pi) if deg else radians


@at_once(np.isreal, kinds=ANY)
def isreal(x: ArrayLike) -> Array:
    """Return True where the imaginary part is zero."""
    return prim.equal(imag(x), 0)


@at_once(np.iscomplex, kinds=ANY)
def iscomplex(x: ArrayLike) -> Array:
    """Return True where the imaginary part is not zero."""
    return prim.not_equal(imag(x), 0)


def iscomplexobj(x: Any) -> bool:
    """Return whether `x` has a complex dtype."""
    if isinstance(x, list | tuple):
        return any(map(iscomplexobj, x))
    return x.dtype.kind == "c" if isinstance(x, Array) else bool(np.iscomplexobj(x))


def isrealobj(x: Any) -> bool:
    """Return whether `x` has no complex dtype."""
    return not iscomplexobj(x)


def isscalar(element: Any) -> bool:
    """Return whether `element` is a number, or an `Array` with no axes, which stands for one."""
    return element.ndim == 0 if isinstance(element, Array) else np.isscalar(element)


conjugate = conj
