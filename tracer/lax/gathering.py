"""XLA's gather and scatter, which place the windows of an array by dimension numbers.

The last axis of `indices` holds the start of a window, and its other axes count the windows. A
negative start is out of range, and does not count from the end.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.numpy.arguments import checked_axes, integers, named
from tracer.numpy.promotion import ArrayLike
from tracer.numpy.promotion import operand as as_array
from tracer.numpy.subscripts import (
    Selection,
    as_updates,
    checked_mode,
    integer_array,
    safe_start,
)
from tracer.primitives.views import inverse, other_axes, positions

__all__ = [
    "GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers", "gather",
    "index_take", "scatter", "scatter_add", "scatter_max", "scatter_min", "scatter_mul",
    "scatter_sub",
]  # fmt: skip

Integers = Sequence[int]


class GatherScatterMode(enum.StrEnum):
    """This says what a window out of range does. One that is promised to be in range is checked."""

    CLIP = "clip"
    FILL_OR_DROP = "drop"
    PROMISE_IN_BOUNDS = "promise_in_bounds"


class GatherDimensionNumbers(NamedTuple):
    """These relate the axes of an array, of the indices of its windows, and of those windows."""

    offset_dims: Integers
    """The result has a window's axes here, and those of the indices elsewhere."""
    collapsed_slice_dims: Integers
    """On these axes of the array a window has the size 1, and the result leaves them out."""
    start_index_map: Integers
    """Each entry of a start is for one of these axes of the array."""
    operand_batching_dims: Integers = ()
    """These axes of the array are collapsed too, and run along with the next ones."""
    start_indices_batching_dims: Integers = ()


class ScatterDimensionNumbers(NamedTuple):
    """These are `GatherDimensionNumbers` by other names, with the updates for the result."""

    update_window_dims: Integers
    inserted_window_dims: Integers
    scatter_dims_to_operand_dims: Integers
    operand_batching_dims: Integers = ()
    scatter_indices_batching_dims: Integers = ()


def _selection(
    name: str, x: Array, indices: Array, numbers: Sequence[Integers], sizes: Shape, mode: str | None
) -> Selection:
    """Check the dimension numbers, and return the windows of these sizes that they name."""
    offsets, collapsed, indexed, batch, index_batch = map(
        integers, GatherDimensionNumbers(*numbers)
    )
    grid, rule = indices.shape[:-1], checked_mode(mode)
    dropped = checked_axes(name, collapsed + batch, x.ndim)
    indexed = checked_axes(name, indexed + batch, x.ndim)[: len(indexed)]
    index_batch, kept = checked_axes(name, index_batch, len(grid)), other_axes(dropped, x.ndim)
    if (
        indices.shape[-1:] != (len(indexed),)
        or (len(sizes), len(offsets)) != (x.ndim, len(kept))
        or not all(0 <= size <= limit for size, limit in zip(sizes, x.shape, strict=True))
        or any(sizes[axis] != min(x.shape[axis], 1) for axis in dropped)
        or [x.shape[axis] for axis in batch] != [grid[axis] for axis in index_batch]
    ):
        raise ShapeError(
            f"{name} needs windows that fit in {x.type}, with the size 1 on each axis that they "
            f"leave out, and a start along the last axis of {indices.type}. Got windows of the "
            f"shape {sizes} and {numbers}."
        )
    offsets = checked_axes(name, offsets, len(grid) + len(kept))

    found = {
        axis: safe_start(
            indices[..., n], x.shape[axis], axis, rule, window=sizes[axis], wraps=False
        )
        for n, axis in enumerate(indexed)
    }
    # A window that is not whole needs a start, and one start gives the others their shape.
    starts = {
        axis: prim.full(grid, 0, INT64) for axis in range(x.ndim) if sizes[axis] < x.shape[axis]
    }
    starts |= {axis: start.position for axis, start in found.items()}
    starts |= {
        axis % x.ndim: positions(grid, n) for axis, n in zip(batch, index_batch, strict=True)
    }
    starts = starts or {0: prim.full(grid, 0, INT64)}
    tests = [start.valid for start in found.values() if start.valid is not None]

    places = inverse((*other_axes(offsets, len(grid) + len(kept)), *offsets))
    sources = [*range(len(grid)), *(len(grid) + axis for axis in kept)]
    order, windows, axes = [sources[place] for place in places], grid + sizes, sorted(starts)
    return Selection(
        axes,
        [starts[axis] for axis in axes],
        [sizes[axis] for axis in axes],
        functools.reduce(prim.bitwise_and, tests) if tests else None,
        False,
        windows,
        order + [len(grid) + axis for axis in dropped],
        tuple(windows[axis] for axis in order),
    )


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Integers,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Array:
    """Return the windows of `slice_sizes` that begin at `start_indices`.

    One that does not fit raises an `IndexError`, unless `mode` is "clip" or "fill".
    """
    x, indices = as_array(operand), integer_array(start_indices, "gather")
    chosen = _selection("gather", x, indices, dimension_numbers, integers(slice_sizes), mode)
    return chosen.read(x, fill_value)


def _scattering(name: str, method: str, doc: str) -> Callable[..., Array]:
    """Make the function that does to windows what this method of `x.at[...]` does."""

    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | None = None,
    ) -> Array:
        x, indices = as_array(operand), integer_array(scatter_indices, name)
        values = as_updates(method, x, updates)
        offsets, inserted, _, batch, _ = map(integers, ScatterDimensionNumbers(*dimension_numbers))
        sizes = [values.shape[axis] for axis in checked_axes(name, offsets, values.ndim)]
        for axis in sorted(checked_axes(name, inserted + batch, x.ndim)):
            sizes.insert(axis, min(x.shape[axis], 1))
        chosen = _selection(name, x, indices, dimension_numbers, tuple(sizes), mode)
        if values.shape != chosen.shape:
            raise ShapeError(
                f"{name} needs updates of the shape {chosen.shape}, got {values.type}."
            )
        # Distinct starts do not keep wide windows, or clipped ones, from overlapping.
        are_apart = unique_indices and set(chosen.sizes) == {1} and checked_mode(mode) != "clip"
        return chosen.write(x, values, method, are_apart)

    doc += (
        '\n\nA window that does not fit raises an `IndexError`, unless `mode` is "clip" or "drop".'
    )
    return named(name, doc, function)


scatter = _scattering("scatter", "set", "Replace windows by `updates`, of which the last wins.")
scatter_add = _scattering("scatter_add", "add", "Add `updates` to windows.")
scatter_sub = _scattering("scatter_sub", "subtract", "Subtract `updates` from windows.")
scatter_mul = _scattering("scatter_mul", "multiply", "Multiply windows by `updates`.")
scatter_min = _scattering("scatter_min", "min", "Lower windows to `updates`.")
scatter_max = _scattering("scatter_max", "max", "Raise windows to `updates`.")


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Integers) -> Any:
    """Index each of `axes` by a vector, modulo its size. The axis of those vectors comes first."""
    x = as_array(src)
    moved = tnp.moveaxis(x, integers(axes), range(len(axes)))
    pairs = zip(idxs, moved.shape[: len(axes)], strict=True)
    return moved[tuple(integer_array(index, "index_take") % size for index, size in pairs)]
