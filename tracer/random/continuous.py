"""Samplers that invert a distribution function at a uniform number."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.checkpoint import opaque
from tracer.core.array import Array
from tracer.core.dtypes import DType
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike
from tracer.random.arguments import checked_dtype, checked_key, floats, sample_shape, words_of
from tracer.random.threefry import Words, random_bits

__all__ = ["exponential", "gumbel", "normal", "truncated_normal", "uniform"]

_ROOT_TWO = math.sqrt(2)


def unit_from_bits(bits: Array) -> Array:
    """Floats in [0, 1) of the same width: the leading bits are the fraction of a float past 1."""
    dtype = np.dtype(f"f{bits.dtype.itemsize}")
    one = np.ones((), dtype).view(bits.dtype).item()
    fraction = bits >> (8 * dtype.itemsize - np.finfo(dtype).nmant)
    return prim.bitcast(fraction | one, dtype) - 1


def draw_unit(key: Words, shape: Shape, dtype: DType) -> Array:
    return unit_from_bits(random_bits(key, shape, np.dtype(f"u{dtype.itemsize}")))


def normal_from_unit(unit: Array) -> Array:
    # The offset makes the values symmetric about 0 but for one step, and keeps them off -1.
    return _ROOT_TWO * prim.erfinv(2 * unit + float(np.finfo(unit.dtype).epsneg - 1))


def exponential_from_unit(unit: Array) -> Array:
    return -tnp.log1p(-unit)


def gumbel_from_unit(unit: Array) -> Array:
    return -tnp.log(-tnp.log(tnp.maximum(unit, float(np.finfo(unit.dtype).smallest_normal))))


def truncated_normal_from_unit(unit: Array, lower: Array, upper: Array) -> Array:
    """Interpolates the centre and each tail apart, so that all of them keep their digits."""
    info = np.finfo(unit.dtype)
    # Keeping off 0 keeps the sample finite, and its gradient too, where there is no lower bound.
    unit = tnp.maximum(unit, float(info.epsneg))

    def between(function: Callable[[Array], Array]) -> Array:
        return (1 - unit) * function(lower) + unit * function(upper)

    centred = between(lambda x: prim.erf(x / _ROOT_TWO))
    tail = tnp.where(centred < 0, between(prim.ndtr), between(lambda x: prim.ndtr(-x)))
    far = prim.ndtri(tnp.maximum(tail, float(info.smallest_normal)))
    far = tnp.where(centred < 0, far, -far)
    sample = tnp.where(abs(centred) < 0.5, _ROOT_TWO * prim.erfinv(centred), far)
    sample = tnp.clip(sample, _just_above(lower), -_just_above(-upper))
    return tnp.where(lower <= upper, sample, math.nan)


def _just_above(x: Array) -> Array:
    """A float one or two steps above `x`."""
    info = np.finfo(x.dtype)
    size = prim.stop_gradient(tnp.abs(x))
    return x + tnp.clip(size * float(info.eps), float(info.smallest_normal), float(info.max))


def uniform(
    key: ArrayLike,
    shape: ShapeLike = (),
    dtype: Any = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Array:
    """Uniform floats in [minval, maxval). Rounding can reach `maxval` if `minval` is not 0."""
    dtype = checked_dtype("uniform", dtype)
    low, high = floats(minval, dtype), floats(maxval, dtype)
    shape = sample_shape("uniform", shape, minval=low.shape, maxval=high.shape)
    return _uniform(checked_key("uniform", key), low, high, shape=shape)


@compiled
def _uniform(key: Array, low: Array, high: Array, *, shape: Shape) -> Array:
    unit = draw_unit(words_of(key), shape, low.dtype)
    # Halves, since the width itself can overflow. Other widths stay whole, as they can be denormal.
    scale = tnp.where(tnp.isinf(high - low), tnp.full((), 2, low.dtype), 1)
    start = low / scale
    return (unit * tnp.maximum(high / scale - start, 0) + start) * scale


def _standard(
    name: str, invert: Callable[[Array], Array], key: ArrayLike, shape: ShapeLike, dtype: Any
) -> Array:
    shape, dtype = sample_shape(name, shape), checked_dtype(name, dtype)
    return _inverted(checked_key(name, key), invert=invert, shape=shape, dtype=dtype)


@compiled
def _inverted(key: Array, *, invert: Callable[[Array], Array], shape: Shape, dtype: DType) -> Array:
    return invert(draw_unit(words_of(key), shape, dtype))


def normal(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Normal floats with mean 0 and variance 1."""
    return _standard("normal", normal_from_unit, key, shape, dtype)


def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Exponential floats with mean 1."""
    return _standard("exponential", exponential_from_unit, key, shape, dtype)


def gumbel(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Floats with the distribution function `exp(-exp(-x))`."""
    return _standard("gumbel", gumbel_from_unit, key, shape, dtype)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Standard normal floats, given that they lie strictly between `lower` and `upper`.

    Bounds may be infinite; those in the wrong order give NaN. An interval so far out that its
    probability underflows (past 37 in float64, or 12 in float32) gives its nearer end.
    """
    dtype = checked_dtype("truncated_normal", dtype)
    low, high = floats(lower, dtype), floats(upper, dtype)
    shape = sample_shape("truncated_normal", shape, lower=low.shape, upper=high.shape)
    return _truncated_normal(checked_key("truncated_normal", key), low, high, shape=shape)


@compiled
def _truncated_normal(key: Array, lower: Array, upper: Array, *, shape: Shape) -> Array:
    # Constant bounds would be folded with SciPy's erf, which rounds differently from ours.
    lower, upper = opaque([lower, upper])
    return truncated_normal_from_unit(draw_unit(words_of(key), shape, lower.dtype), lower, upper)
