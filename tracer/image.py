"""Resampling images, or arrays of any rank. An element's centre lies half a step from its edge."""

import enum
import functools
from collections.abc import Callable, Sequence

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.context import PrecisionLike
from tracer.core.dtypes import FLOAT64, real_of
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import checked_axes, checked_shape, require_choice
from tracer.numpy.promotion import ArrayLike, as_inexact, cast, operand, owned

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4


_METHODS = {method.name.lower(): method for method in ResizeMethod}
_METHODS |= dict.fromkeys(["bilinear", "trilinear", "triangle"], ResizeMethod.LINEAR)
_METHODS |= dict.fromkeys(["bicubic", "tricubic"], ResizeMethod.CUBIC)


def _lanczos(radius: int, x: Array) -> Array:
    return tnp.where(x < radius, tnp.sinc(x) * tnp.sinc(x / radius), 0)


def _cubic(x: Array) -> Array:
    """This is from Keys's "Cubic convolution interpolation for digital image processing"."""
    outer = tnp.where(x < 2, (1 - x) * (2 - x) ** 2 / 2, 0)
    return tnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda x: tnp.maximum(1 - x, 0),
    ResizeMethod.LANCZOS3: functools.partial(_lanczos, 3),
    ResizeMethod.LANCZOS5: functools.partial(_lanczos, 5),
    ResizeMethod.CUBIC: _cubic,
}


def _checked(
    name: str, x: Array, shape: Sequence[int], method: str | ResizeMethod
) -> tuple[tuple[int, ...], ResizeMethod]:
    sizes = checked_shape(name, shape)
    if len(sizes) != x.ndim or (not x.size and all(sizes)):
        raise ShapeError(f"{name} needs elements, and a size for each axis, got {x.type}, {sizes}.")
    if not isinstance(method, ResizeMethod):
        require_choice(name, "method", method, _METHODS)
    return sizes, method if isinstance(method, ResizeMethod) else _METHODS[method]


def scale_and_translate(
    image: ArrayLike,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: ArrayLike,
    translation: ArrayLike,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: PrecisionLike = "highest",
) -> Array:
    """Move what lies at `x` to `x * scale + translation`, along each of `spatial_dims`.

    What comes from outside the image is 0. With `antialias`, shrinking widens the kernel.
    """
    x = as_inexact(image)
    sizes, chosen = _checked("scale_and_translate", x, shape, method)
    if chosen not in _KERNELS:
        raise ValueError('scale_and_translate needs a kernel, got "nearest".\nUse "linear".')
    axes = checked_axes("scale_and_translate", tuple(spatial_dims), x.ndim)
    factors, shifts = (tnp.asarray(given, FLOAT64) for given in (scale, translation))
    if not factors.shape == shifts.shape == (len(axes),):
        raise ShapeError(f"Expected a scale and a translation for each of the axes {axes}.")
    for axis, factor, shift in zip(axes, factors, shifts, strict=True):
        size, places = x.shape[axis], (tnp.arange(sizes[axis])[:, None] + 0.5 - shift) / factor
        distances = abs(places - 0.5 - tnp.arange(size))
        weights = _KERNELS[chosen](
            distances * tnp.minimum(abs(factor), 1) if antialias else distances
        )
        totals = tnp.sum(weights, 1, keepdims=True)
        weights = weights / tnp.where(totals == 0, 1, totals)
        weights = cast(
            tnp.where((places >= 0) & (places <= size), weights, 0), real_of(x.dtype), x.weak
        )
        x = tnp.moveaxis(tnp.tensordot(weights, x, (1, axis), precision=precision), 0, axis)
    return x if axes else owned(x)


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: PrecisionLike = "highest",
) -> Array:
    """Resample to `shape`. "nearest" keeps the dtype, and the other methods give floats."""
    x = operand(image)
    sizes, chosen = _checked("resize", x, shape, method)
    axes = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    if not all(sizes):
        return tnp.zeros_like(as_inexact(x) if chosen in _KERNELS else x, shape=sizes)
    if chosen in _KERNELS:
        factors, shifts = [sizes[axis] / x.shape[axis] for axis in axes], [0] * len(axes)
        return scale_and_translate(x, sizes, axes, factors, shifts, chosen, antialias, precision)
    for axis in axes:
        centres = (2 * tnp.arange(sizes[axis]) + 1) * x.shape[axis] // (2 * sizes[axis])
        x = tnp.take(x, centres, axis, mode="clip")
    return x
