"""Turning a key into the windows of one gather or scatter."""

import functools
import math
from typing import NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.errors import index_error
from tracer.core.graph import Shape
from tracer.numpy.bounds import Start, safe_start
from tracer.numpy.keys import Key, is_mask, mask_positions
from tracer.numpy.promotion import operand
from tracer.primitives.views import inverse


class Selection(NamedTuple):
    """The elements that a key names, as windows.

    The index shape is that of the key's arrays, followed by an axis for each strided slice. Other
    slices are windows, and an axis that is taken whole has no start.
    """

    axes: list[int]
    starts: list[Array]
    sizes: list[int]
    valid: Array | None
    """Which windows are in range, if some are to be dropped."""
    distinct: bool
    windows: Shape
    """The shape of the windows, as gather and scatter have it."""
    order: list[int]
    """The permutation of their axes that puts the elements in the order of `x[key]`."""
    shape: Shape
    """The shape of `x[key]`."""

    def from_windows(self, windows: Array) -> Array:
        return prim.reshape(prim.transpose(windows, self.order), self.shape)

    def to_windows(self, values: Array) -> Array:
        ordered = prim.reshape(values, [self.windows[axis] for axis in self.order])
        return prim.transpose(ordered, inverse(self.order))


def select_elements(x: Array, key: Key, mode: str, *, for_update: bool = False) -> Selection:
    arrays, index_shape = _index_arrays(x, key, mode)
    found = {axis: safe_start(index, x.shape[axis], axis, mode) for axis, index in arrays.items()}
    distinct = for_update and _are_distinct(list(found.values()), index_shape)
    strided = [item for item in key.items if isinstance(item.index, range) and _skips(item.index)]
    grid = index_shape + tuple(len(item.index) for item in strided)

    def on_grid(values: Array) -> Array:
        return prim.broadcast(values, grid, range(len(index_shape) - values.ndim, len(index_shape)))

    starts = {axis: on_grid(start.position) for axis, start in found.items()}
    window = [1] * x.ndim
    shape: list[int] = []
    order: list[int] = []
    place = None if key.adjacent else (0, 0)
    next_stride = len(index_shape)
    for index, axis in key.items:
        if index is None:
            shape.append(1)
        elif not isinstance(index, range):
            place = place or (len(shape), len(order))
        elif _skips(index):
            steps = prim.add(prim.mul(prim.iota(len(index), INT64), index.step), index.start)
            starts[axis] = prim.broadcast(steps, grid, (next_stride,))
            shape.append(len(index))
            order.append(next_stride)
            next_stride += 1
        else:
            window[axis] = len(index)
            if len(index) < x.shape[axis]:
                starts[axis] = prim.full(grid, index.start if index else 0, INT64)
            shape.append(len(index))
            order.append(len(grid) + axis)

    # The arrays' axes stand where the arrays do in the key, or first if those are apart.
    in_shape, in_order = place or (0, 0)
    shape[in_shape:in_shape] = index_shape
    order[in_order:in_order] = range(len(index_shape))
    moves = order != sorted(order)
    order += [axis for axis in range(len(grid) + x.ndim) if axis not in order]  # all of size 1
    tests = [on_grid(start.valid) for start in found.values() if start.valid is not None]
    axes = sorted(starts)
    return Selection(
        axes,
        [starts[axis] for axis in axes],
        [window[axis] for axis in axes],
        functools.reduce(prim.bitwise_and, tests) if tests else None,
        distinct,
        (*grid, *window),
        order if moves else sorted(order),
        tuple(shape),
    )


def _skips(index: range) -> bool:
    return len(index) > 1 and index.step != 1


def _index_arrays(x: Array, key: Key, mode: str) -> tuple[dict[int, Array], Shape]:
    """The integer array for each axis that has one, and the shape to which they broadcast."""
    arrays: dict[int, Array] = {}
    shapes = []
    for index, axis in key.items:
        if is_mask(index):
            positions = mask_positions(index)
            arrays.update(enumerate(positions[: index.ndim], axis))
            shapes.append(positions[0].shape)
        elif isinstance(index, Array):
            arrays[axis] = index
            shapes.append(index.shape)
        elif isinstance(index, int):
            size = x.shape[axis]
            if mode == "raise" and not -size <= index < size:
                raise index_error(index, size, axis)
            arrays[axis] = operand(min(max(index, -size - 1), size))
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes[0]
    except ValueError:
        raise IndexError(
            f"The arrays of an index must broadcast together, got the shapes {shapes}.\n"
            "For every combination of them, add axes, as in `x[i[:, None], j]`."
        ) from None
    if 0 in shape:  # An array that broadcasts to nothing names no element, in range or not.
        arrays |= {axis: prim.full(shape, 0, INT64) for axis in arrays if arrays[axis].ndim}
    return arrays, shape


def _are_distinct(starts: list[Start], shape: Shape) -> bool:
    """Whether the constant ones among `starts` are enough to tell all the windows apart."""
    count = math.prod(shape)
    known = [np.broadcast_to(s.known, shape).ravel() for s in starts if s.known is not None]
    if count <= 1 or not known:
        return count <= 1
    ordered = np.stack(known)[:, np.lexsort(known)]
    return bool((ordered[:, 1:] != ordered[:, :-1]).any(axis=0).all())
