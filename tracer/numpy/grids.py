"""Grids of indices, geometric sequences and window functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.errors import ShapeError
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import ShapeLike, checked_shape
from tracer.numpy.comparison import where
from tracer.numpy.creation import arange, array, linspace, meshgrid
from tracer.numpy.elementwise import log10, power
from tracer.numpy.indexing import in_range
from tracer.numpy.keys import mask_positions
from tracer.numpy.promotion import ArrayLike, cast, operand, promote
from tracer.numpy.shapes import broadcast_arrays, moveaxis
from tracer.primitives.views import positions

__all__ = [
    "bartlett", "blackman", "fromfunction", "geomspace", "hamming", "hanning", "indices", "ix_",
    "kaiser", "logspace", "ravel_multi_index", "unravel_index",
]  # fmt: skip


def _finished(values: Array, dtype: Any, axis: int, bound: Array) -> Array:
    if dtype is None:
        dtype = float if bound.weak else bound.dtype
    return moveaxis(cast(values, dtypes.canonical(dtype)), 0, axis)


@at_once(lambda start, stop, num=50: np.logspace(start, stop, num), 0)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`base` to `num` evenly spaced powers from `start` to `stop`."""
    first, last, bases = broadcast_arrays(*promote(start, stop, base, floating=True))
    exponents = linspace(first, last, num, endpoint, dtype=first.dtype)
    return _finished(power(bases, exponents), dtype, axis, first)


def _zero_bound_error(_: int) -> ValueError:
    return ValueError("geomspace needs bounds other than 0.")


@at_once(lambda start, stop, num=50: np.geomspace(start, stop, num), 0)
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """`num` values from `start` to `stop`, each the same multiple of the one before."""
    first, last = broadcast_arrays(*promote(start, stop, floating=True))
    has_zero = (first == 0) | (last == 0)
    prim.check(has_zero, has_zero, _zero_bound_error)
    sign = prim.sign(first)
    # Powers of 10 come out exact in that base.
    values = logspace(log10(first * sign), log10(last * sign), num, endpoint, dtype=first.dtype)
    index = positions(values.shape, 0)
    values = where((index == num - 1) & endpoint, last, values * sign)
    return _finished(where(index == 0, first, values), dtype, axis, first)


@at_once(lambda dimensions: np.indices(dimensions), 0)
def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    """For each axis of a shape, every element's index along it."""
    shape = checked_shape("indices", dimensions)
    grids = meshgrid(*[arange(size, dtype=dtype) for size in shape], sparse=sparse, indexing="ij")
    return grids if sparse else array(grids, dtype)


def fromfunction(
    function: Callable[..., Any], shape: Sequence[int], *, dtype: Any = float, **kwargs: Any
) -> Any:
    """What `function` gives for the arrays of `indices(shape)`."""
    return function(*indices(shape, dtype), **kwargs)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Vectors of indices or masks, shaped to index every combination of them."""
    vectors = [operand(vector) for vector in args]
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError(f"ix_ needs vectors, got {[x.type for x in vectors]}.")
    vectors = [mask_positions(x)[0] if x.dtype.kind == "b" else x for x in vectors]
    vectors = [x if x.size else cast(x, dtypes.INT64) for x in vectors]
    return meshgrid(*vectors, sparse=True, indexing="ij")


def _strides(name: str, shape: Sequence[int], order: str) -> list[int]:
    if order not in ("C", "F"):
        raise ValueError(f"{name} takes order='C' or 'F', got {order!r}.")
    return [math.prod(shape[i + 1 :] if order == "C" else shape[:i]) for i in range(len(shape))]


def ravel_multi_index(
    multi_index: ArrayLike, dims: ShapeLike, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Array:
    """The flat indices of the elements with these indices along each axis."""
    return _flat_index(*multi_index, dims=dims, mode=mode, order=order)


def _numpy_flat_index(*multi_index: Any, dims: Any, mode: Any, order: Any) -> Any:
    flat = np.ravel_multi_index(multi_index, dims, mode, order)
    if mode not in ("raise", "wrap", "clip") or min(dims) < 1 or not flat.size:
        raise ValueError("NumPy has more modes, and checks less.")
    return flat


@at_once(_numpy_flat_index, kinds="i")
def _flat_index(
    *multi_index: ArrayLike, dims: ShapeLike, mode: str | Sequence[str], order: str
) -> Array:
    name = "ravel_multi_index"
    shape = checked_shape(name, dims)
    modes = [mode] * len(shape) if isinstance(mode, str) else mode
    if not len(multi_index) == len(shape) == len(modes):
        raise ValueError(f"{name} needs an index and a mode for each axis of {shape}.")
    flat = prim.full((), 0, dtypes.INT64)
    strides = _strides(name, shape, order)
    for index, size, own_mode, stride in zip(multi_index, shape, modes, strides, strict=True):
        flat += in_range(name, index, size, own_mode) * stride
    return flat


@at_once(np.unravel_index, kinds="i")
def unravel_index(indices: ArrayLike, shape: ShapeLike, order: str = "C") -> tuple[Array, ...]:
    """The indices along each axis of the elements with these flat indices."""
    name = "unravel_index"
    sizes = checked_shape(name, shape)
    flat = in_range(name, indices, math.prod(sizes), "raise")
    strides = _strides(name, sizes, order)
    return tuple(flat // stride % size for size, stride in zip(sizes, strides, strict=True))


def _window(theirs: Callable[..., Any]) -> Callable[..., Array]:
    """A window depends on no array, so it is a constant."""

    def function(M: int, *args: float, **kwargs: float) -> Array:
        values = theirs(*checked_shape(theirs.__name__, M), *args, **kwargs)
        return Concrete(values.astype(dtypes.DEFAULT_FLOAT, copy=False))

    function.__name__ = function.__qualname__ = theirs.__name__
    function.__doc__ = f"The window of `M` points that `numpy.{theirs.__name__}` gives."
    return function


bartlett = _window(np.bartlett)
blackman = _window(np.blackman)
hamming = _window(np.hamming)
hanning = _window(np.hanning)
kaiser = _window(np.kaiser)
