"""The error function, the normal distribution function, and their inverses."""

import math
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.core.graph import NumpyArray
from tracer.primitives.checks import FLOATS
from tracer.primitives.elementary import smooth
from tracer.primitives.elementwise import Elementwise, add, div, mul, select, sub
from tracer.primitives.logic import bitwise_and, less
from tracer.primitives.piecewise import abs, minimum
from tracer.primitives.series import from_scipy, mended, odd_from_scipy, polynomial

ROOT_HALF = math.sqrt(0.5)
GAUSSIAN_REACH = 40
"""Past this, every Gaussian here has vanished or overflowed."""
_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)

_ERFCX_SLOPE = (
    (
        -0.5641895835477563, -23.82149268778313, -378.86239365476484, -2889.21193309912,
        -11132.906079207634, -20941.037589324405, -16937.521809140864, -4242.916583302199,
        -45.84785690523055,
    ),
    (
        1.0, 43.72249644877879, 733.3498532698471, 6070.18523512249, 26602.573421199555,
        61625.388788742544, 71148.61356485667, 35527.20363594087, 5386.224537678596,
    ),
)  # fmt: skip
"""The numerator and denominator of R, where erfcx'(x) = R(1 / x^2) / x^2 for x >= 2. They were
fitted by Lawson's reweighted least squares on Chebyshev nodes, against mpmath."""

_erfc, _erfcx, _ndtr, _log_ndtr = map(from_scipy, ("erfc", "erfcx", "ndtr", "log_ndtr"))


def _gaussian_values(x: NumpyArray, scale: float) -> Any:
    """The leading digits of `x` have an exact square."""
    size = np.minimum(np.abs(x), GAUSSIAN_REACH, dtype=FLOAT64)
    high = size.astype(FLOAT32).astype(FLOAT64)
    with np.errstate(over="ignore"):
        product = np.exp(scale * high * high) * np.exp(scale * (size - high) * (size + high))
        return product.astype(x.dtype)


# SciPy rounds x^2, which costs x^2 ulps, so the tails are computed again.
def _erfc_values(x: NumpyArray) -> Any:
    return mended(_erfc(x), x > 0.5, lambda x: _erfcx(x) * _gaussian_values(x, -1), x)


def _erfcx_values(x: NumpyArray) -> Any:
    return mended(_erfcx(x), x < -1, lambda x: _erfc(x) * _gaussian_values(x, 1), x)


def _upper_tail(x: NumpyArray) -> Any:
    return _erfcx(x * ROOT_HALF) / 2 * _gaussian_values(x, -0.5)


def _ndtr_values(x: NumpyArray) -> Any:
    return mended(_ndtr(x), x < -1, lambda x: _upper_tail(-x), x)


def _log_ndtr_values(x: NumpyArray) -> Any:
    return mended(_log_ndtr(x), x > 1, lambda x: np.log1p(-_upper_tail(x)), x)


def _erfcinv_values(x: NumpyArray) -> Any:
    """SciPy halves `x`, which rounds a denormal. Adding 0 mends a -0."""

    def from_logarithm(x: NumpyArray) -> Any:
        return from_scipy("ndtri_exp")(np.log(x) - math.log(2)) * -ROOT_HALF

    return mended(from_scipy("erfcinv")(x) + 0, x < np.float64(1e-300), from_logarithm, x)


def _gaussian_tangent(tangent: Array, x: Array, y: Array, scale: float) -> Array:
    # The bound keeps infinity from meeting a result of 0.
    bounded = select(less(GAUSSIAN_REACH, abs(x)), GAUSSIAN_REACH, x) if scale < 0 else x
    return mul(tangent, mul(mul(2 * scale, bounded), y))


gaussian = Elementwise("gaussian", _gaussian_values, FLOATS, _gaussian_tangent)
"""exp(scale x^2), with the square unrounded. `scale` is 1, -1 or -1/2."""


def _erfcx_slope(x: Array, y: Array) -> Array:
    """The plain formula cancels for large `x`."""
    square = div(div(1, x), x)
    numerator, denominator = (polynomial(square, part) for part in _ERFCX_SLOPE)
    far = mul(square, div(numerator, denominator))
    return select(less(2, x), far, sub(mul(add(x, x), y), _ERF_SLOPE))


def _log_ndtr_slope(x: Array, y: Array) -> Array:
    """The density over the distribution function, which vanish together in the lower tail."""
    below = div(2 * _NORMAL_PEAK, erfcx(mul(x, -ROOT_HALF)))
    return select(less(x, 0), below, div(mul(_NORMAL_PEAK, gaussian(x, scale=-0.5)), ndtr(x)))


def _exp_of_square(z: Array, tail: Array) -> Array:
    """exp(z^2), where `tail` is erfc(|z|). Far out, the exponential would magnify z's rounding."""
    is_far = bitwise_and(less(0, tail), less(tail, 0.25))
    return select(is_far, div(erfcx(abs(z)), tail), gaussian(z, scale=1))


def _ndtri_slope(p: Array, y: Array) -> Array:
    return div(_exp_of_square(mul(y, ROOT_HALF), mul(2, minimum(p, sub(1, p)))), _NORMAL_PEAK)


erf = smooth("erf", from_scipy("erf"), lambda x, y: mul(_ERF_SLOPE, gaussian(x, scale=-1)))
erfc = smooth("erfc", _erfc_values, lambda x, y: mul(-_ERF_SLOPE, gaussian(x, scale=-1)))
erfcx = smooth("erfcx", _erfcx_values, _erfcx_slope)
ndtr = smooth("ndtr", _ndtr_values, lambda x, y: mul(_NORMAL_PEAK, gaussian(x, scale=-0.5)))
log_ndtr = smooth("log_ndtr", _log_ndtr_values, _log_ndtr_slope)
ndtri = smooth("ndtri", from_scipy("ndtri"), _ndtri_slope)
erfinv = smooth(
    "erfinv",
    odd_from_scipy("erfinv"),
    lambda x, y: div(_exp_of_square(y, sub(1, abs(x))), _ERF_SLOPE),
)
erfcinv = smooth(
    "erfcinv",
    _erfcinv_values,
    lambda x, y: div(_exp_of_square(y, minimum(x, sub(2, x))), -_ERF_SLOPE),
)
