"""Differences of neighbours, and the derivatives and integrals of samples."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import turns
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, require_axes
from tracer.numpy.comparison import not_equal, where
from tracer.numpy.cumulative import cumsum
from tracer.numpy.elementwise import absolute, subtract
from tracer.numpy.indexing import slice_along
from tracer.numpy.joining import concatenate
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand, promote_exactly, promote_for
from tracer.numpy.reductions import numpy_sum, sum
from tracer.numpy.shapes import moveaxis, ravel
from tracer.primitives.indexing import window_shape
from tracer.primitives.type_rules import ANY, NUMBERS

__all__ = ["diff", "ediff1d", "gradient", "trapezoid", "unwrap"]


@at_once(lambda a, n=1, axis=-1: np.diff(a, n, axis), kinds=ANY)
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Array:
    """The differences of neighbours along `axis`, taken `n` times once the ends are joined on."""
    x = operand(a)
    require_axes("diff", x, 1)
    if n < 0:
        raise ValueError(f"diff needs an order of zero or more, got {n}.")
    axis = checked_axis("diff", axis, x.ndim)
    if n:
        end = window_shape(x.shape, (axis,), (1,))
        x, *ends = promote_for(x, *[part for part in (prepend, append) if part is not None])
        parts = [x, *ends] if prepend is None else [ends[0], x, *ends[1:]]
        x = concatenate([y if y.ndim else prim.broadcast_to(y, end) for y in parts], axis)
    difference = not_equal if x.dtype.kind == "b" else subtract
    for _ in turns("diff", min(n, x.shape[axis])):
        x = difference(slice_along(x, axis, 1, None), slice_along(x, axis, None, -1))
    return x


@at_once(lambda ary: np.ediff1d(ary), kinds=NUMBERS)
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    """The differences of the flattened `ary`, between `to_begin` and `to_end`."""
    x = ravel(ary)
    parts = [ravel(y) for y in (to_begin, subtract(x[1:], x[:-1]), to_end) if y is not None]
    if x.dtype.kind != "f" and any(y.dtype.kind == "f" and y.size for y in parts):
        raise DTypeError(f"ediff1d needs ends that {x.type} can hold, got floats.")
    return concatenate(parts, dtype=x.dtype).with_weak(x.weak)


@at_once(np.gradient)
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """Central differences along each axis: an array for one axis, else a tuple.

    The spacing is one number for all axes, or for each a number or a vector of coordinates.
    """
    y = as_float(f)
    axes = checked_axes("gradient", axis, y.ndim)
    spacings = [operand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(
            f"gradient needs a spacing for each of {len(axes)} axes, got {len(varargs)}."
        )
    if edge_order not in (1, 2):
        raise ValueError(f"gradient takes edge_order=1 or 2, got {edge_order}.")
    slopes = tuple(
        moveaxis(_slopes(moveaxis(y, along, -1), spacing, edge_order), -1, along)
        for along, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(y: Array, spacing: Array, edge_order: int) -> Array:
    size = y.shape[-1]
    if size <= edge_order or spacing.shape not in ((), (size,)):
        raise ShapeError(
            f"gradient needs more than {edge_order} samples along an axis, and one spacing or a "
            f"coordinate for each, got {size} samples and {spacing.type}."
        )
    steps = diff(promote_exactly(spacing, floating=True)[0]) if spacing.ndim else spacing
    steps = cast(steps, y.dtype, y.weak)
    gaps = prim.broadcast_to(steps, (size - 1,))

    def chord(start: int, stop: int) -> Array:
        return diff(y[..., start : stop + 1]) / gaps[start:stop]

    def edge(outer: int, inner: int) -> Array:
        slope = chord(outer, outer + 1)
        if edge_order == 1:
            return slope
        share = gaps[outer] / (gaps[outer] + gaps[inner])
        return slope + share * (slope - chord(inner, inner + 1))

    if spacing.ndim:
        before, after = gaps[:-1], gaps[1:]
        middle = (after * chord(0, size - 2) + before * chord(1, size - 1)) / (before + after)
    else:
        middle = (y[..., 2:] - y[..., :-2]) / (2 * steps)
    return concatenate([edge(0, 1), middle, edge(size - 2, size - 3)], -1)


@at_once(lambda y: numpy_sum((y[..., 1:] + y[..., :-1]) * 0.5, -1, False))
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """The integral along `axis` of lines between samples, which lie at `x`, or `dx` apart."""
    heights, widths = as_float(y), dx
    along = checked_axis("trapezoid", axis, heights.ndim)
    if x is not None:
        places = operand(x)
        if places.ndim == 1:
            widths = prim.reshape(
                diff(places), (max(places.size - 1, 0),) + (1,) * (heights.ndim - along - 1)
            )
        else:
            widths = diff(places, axis=axis)
    sides = slice_along(heights, along, 1, None) + slice_along(heights, along, None, -1)
    return sum(sides * widths * 0.5, axis)


@at_once(np.unwrap)
def unwrap(
    p: ArrayLike, discont: ArrayLike = None, axis: int = -1, *, period: ArrayLike = 2 * math.pi
) -> Array:
    """`p` with whole periods added, so that no step is longer than `discont` or half a period."""
    x, period = promote_for(p, period)
    axis = checked_axis("unwrap", axis, x.ndim)
    steps = diff(x, axis=axis)
    half = period / 2 if x.dtype.kind == "f" else period // 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period keeps its sign.
    wrapped = where((2 * wrapped == -period) & (steps > 0), half, wrapped)
    is_small = absolute(steps) < (period / 2 if discont is None else discont)
    corrections = cumsum(where(is_small, 0, wrapped - steps), axis, x.dtype)
    rest = slice_along(x, axis, 1, None) + corrections.with_weak(x.weak)
    return concatenate([slice_along(x, axis, None, 1), rest], axis)
