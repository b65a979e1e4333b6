"""Making arrays, and moving their elements without computing, by XLA's conventions."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.lax.convolution import spaced
from tracer.numpy.arguments import checked_axes, checked_axis, checked_shape, integers
from tracer.numpy.promotion import ArrayLike, promote
from tracer.numpy.promotion import operand as as_array
from tracer.numpy.subscripts import index_along

__all__ = [
    "broadcast", "broadcast_in_dim", "broadcast_like", "broadcast_to_rank", "broadcasted_iota",
    "collapse", "concatenate", "expand_dims", "index_in_dim", "iota", "pad", "reshape", "rev",
    "slice", "slice_in_dim", "split", "squeeze", "transpose",
]  # fmt: skip

Integers = Sequence[int]


def iota(dtype: Any, size: int) -> Array:
    """Return the numbers from 0 up to `size`."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcasted_iota(dtype: Any, shape: Integers, dimension: int) -> Array:
    """Return an array of `shape` that holds each element's index along `dimension`."""
    sizes = checked_shape("iota", shape)
    axis = checked_axis("broadcasted_iota", dimension, len(sizes))
    return prim.broadcast(prim.iota(sizes[axis], dtype), sizes, (axis,))


def broadcast(operand: ArrayLike, sizes: Integers) -> Array:
    """Repeat the array along new first axes of these sizes."""
    x = as_array(operand)
    return prim.broadcast_to(x, checked_shape("broadcast", sizes) + x.shape)


def broadcast_in_dim(operand: ArrayLike, shape: Integers, broadcast_dimensions: Integers) -> Array:
    """Repeat the array to fill `shape`, in which its axis `i` is `broadcast_dimensions[i]`."""
    x, sizes = as_array(operand), checked_shape("broadcast_in_dim", shape)
    axes = checked_axes("broadcast_in_dim", broadcast_dimensions, len(sizes))
    if len(axes) != x.ndim:
        raise ShapeError(f"broadcast_in_dim needs a place for each axis of {x.type}, got {axes}.")
    return prim.broadcast(prim.transpose(x, np.argsort(axes).tolist()), sizes, sorted(axes))


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """Broadcast one array to the shape of another."""
    return tnp.broadcast_to(arr, tnp.shape(like_arr))


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """Add first axes of size 1 until there are `rank`."""
    return broadcast(x, (1,) * (rank - tnp.ndim(x)))


def reshape(operand: ArrayLike, new_sizes: Integers, dimensions: Integers | None = None) -> Array:
    """Give the array a new shape, after putting its axes in the order of any `dimensions`."""
    return tnp.reshape(operand if dimensions is None else transpose(operand, dimensions), new_sizes)


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """Merge a range of axes into one."""
    x = as_array(operand)
    start, stop, _ = builtins.slice(start_dimension, stop_dimension).indices(x.ndim)
    if stop < start:
        raise ShapeError(f"collapse needs a range of the axes of {x.type}, got {start} to {stop}.")
    return prim.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def expand_dims(array: ArrayLike, dimensions: Integers) -> Array:
    """Add axes of size 1 at these positions of the result."""
    return tnp.expand_dims(array, integers(dimensions))


def squeeze(array: ArrayLike, dimensions: Integers) -> Array:
    """Remove these axes of size 1."""
    return tnp.squeeze(array, integers(dimensions))


def transpose(operand: ArrayLike, permutation: Integers) -> Array:
    """Make axis `permutation[i]` the axis `i`."""
    return tnp.transpose(operand, integers(permutation))


def rev(operand: ArrayLike, dimensions: Integers) -> Array:
    """Reverse the array along these axes."""
    return tnp.flip(operand, integers(dimensions))


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Join arrays along an axis."""
    return tnp.concatenate(operands, dimension)


def split(operand: ArrayLike, sizes: Integers, axis: int = 0) -> list[Array]:
    """Cut the array along `axis` into pieces of these sizes."""
    x, lengths = as_array(operand), checked_shape("split", sizes)
    axis = checked_axis("split", axis, x.ndim)
    if sum(lengths) != x.shape[axis]:
        raise ShapeError(f"split needs sizes that fill axis {axis} of {x.type}, got {lengths}.")
    starts = itertools.accumulate(lengths, initial=0)
    return [prim.slice_axis(x, axis, *span) for span in zip(starts, lengths, strict=False)]


def slice(
    operand: ArrayLike,
    start_indices: Integers,
    limit_indices: Integers,
    strides: Integers | None = None,
) -> Array:
    """Return `operand[start:limit:stride]` on every axis, with bounds that lie within it."""
    x, starts, limits = as_array(operand), integers(start_indices), integers(limit_indices)
    steps = (1,) * x.ndim if strides is None else integers(strides)
    if not len(starts) == len(limits) == len(steps) == x.ndim or not all(
        0 <= start <= limit <= size and step > 0
        for start, limit, step, size in zip(starts, limits, steps, x.shape, strict=True)
    ):
        raise ShapeError(
            f"slice needs 0 <= start <= limit <= size and a positive stride on each axis of "
            f"{x.type}, got {starts}, {limits} and {steps}.\nUse `x[...]`, which clips its bounds."
        )
    return prim.slice(x, starts, [len(span) for span in map(range, starts, limits, steps)], steps)


def slice_in_dim(
    operand: ArrayLike,
    start_index: int | None,
    limit_index: int | None,
    stride: int = 1,
    axis: int = 0,
) -> Array:
    """Apply `slice` along one axis. A bound may be None, or count from the end."""
    x = as_array(operand)
    axis = checked_axis("slice_in_dim", axis, x.ndim)
    starts, limits, steps = [0] * x.ndim, list(x.shape), [1] * x.ndim
    for bounds, bound in (starts, start_index), (limits, limit_index):
        if bound is not None:
            bounds[axis] = bound + x.shape[axis] if bound < 0 else bound
    steps[axis] = stride
    return slice(x, starts, limits, steps)


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """Return the slice of size 1 at a fixed `index` along `axis`."""
    x = as_array(operand)
    axis = checked_axis("index_in_dim", axis, x.ndim)
    row = index_along(x, axis, *integers(index))
    return tnp.expand_dims(row, axis) if keepdims else row


def pad(operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Integers]) -> Array:
    """Add `(before, after, between)` values along each axis. A negative amount at an end cuts."""
    x, fill = promote(operand, padding_value, borrow=False)
    amounts = [integers(triple) for triple in padding_config]
    if fill.ndim or [len(x) for x in amounts] != [3] * x.ndim or any(x[2] < 0 for x in amounts):
        raise ShapeError(
            f"pad needs a scalar, and `(before, after, between)` for each axis of {x.type} with no "
            f"negative `between`, got {fill.type} and {amounts}."
        )
    x = spaced(x, [between + 1 for _, _, between in amounts], fill)
    sizes = [size + low + high for size, (low, high, _) in zip(x.shape, amounts, strict=True)]
    sizes = list(checked_shape("pad", sizes))
    widths = [(max(low, 0), max(high, 0)) for low, high, _ in amounts]
    padded = tnp.pad(x, widths, constant_values=fill) if x.ndim else x
    return prim.slice(padded, [max(-low, 0) for low, _, _ in amounts], sizes, [1] * x.ndim)
