"""Slices of a fixed size at a traced start. `tracer.lax` offers them."""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.numpy.arguments import checked_axis, integers
from tracer.numpy.promotion import ArrayLike, converted
from tracer.numpy.promotion import operand as as_array
from tracer.numpy.subscripts import checked_mode, integer_array, safe_start

__all__ = [
    "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim", "dynamic_update_index_in_dim",
    "dynamic_update_slice", "dynamic_update_slice_in_dim",
]  # fmt: skip

Mode = str | None


def dynamic_slice(
    operand: ArrayLike, start_indices: Any, slice_sizes: Sequence[int], *, mode: Mode = None
) -> Array:
    """Return the block of `slice_sizes` that begins at `start_indices`, which may be traced.

    A negative start counts from the end. A block that does not fit there raises an `IndexError`,
    or with `mode="clip"` is moved until it does.
    """
    x, sizes = as_array(operand), integers(slice_sizes)
    starts = _starts("dynamic_slice", x, start_indices, sizes, mode)
    if not starts or 0 in sizes:
        return prim.slice(x, (0,) * x.ndim, sizes, (1,) * x.ndim)
    return prim.gather(x, list(starts.values()), list(starts), [sizes[axis] for axis in starts])


def dynamic_update_slice(
    operand: ArrayLike, update: ArrayLike, start_indices: Any, *, mode: Mode = None
) -> Array:
    """Return `operand` with `update` as its block at `start_indices`, as in `dynamic_slice`."""
    x, given = as_array(operand), as_array(update)
    if given.dtype != x.dtype and not (given.weak and x.dtype.kind in (given.dtype.kind, "f", "c")):
        raise DTypeError(
            f"dynamic_update_slice needs arrays of one dtype, got {x.type} and {given.type}.\n"
            "Convert one of them with `.astype`."
        )
    block = converted(given, x.dtype)
    starts = _starts("dynamic_update_slice", x, start_indices, block.shape, mode)
    if block.shape == x.shape:
        return block.with_weak(x.weak)
    return prim.scatter(x, block, None, list(starts.values()), list(starts)) if block.size else x


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, mode: Mode = None
) -> Array:
    """Apply `dynamic_slice` along one axis."""
    x = as_array(operand)
    axis = checked_axis("dynamic_slice_in_dim", axis, x.ndim)
    sizes = (*x.shape[:axis], slice_size, *x.shape[axis + 1 :])
    return dynamic_slice(x, _one_start(x, start_index, axis), sizes, mode=mode)


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, mode: Mode = None
) -> Array:
    """Apply `dynamic_update_slice` along one axis."""
    x = as_array(operand)
    axis = checked_axis("dynamic_update_slice_in_dim", axis, x.ndim)
    return dynamic_update_slice(x, update, _one_start(x, start_index, axis), mode=mode)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, mode: Mode = None
) -> Array:
    """Return the slice of size 1 at `index` along `axis`."""
    block = dynamic_slice_in_dim(operand, index, 1, axis, mode=mode)
    axis %= block.ndim
    return block if keepdims else prim.reshape(block, block.shape[:axis] + block.shape[axis + 1 :])


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, mode: Mode = None
) -> Array:
    """Return `operand` with `update`, which may lack `axis`, as its slice at `index`."""
    x, block = as_array(operand), as_array(update)
    axis = checked_axis("dynamic_update_index_in_dim", axis, x.ndim)
    if block.ndim < x.ndim:
        block = prim.reshape(block, (*block.shape[:axis], 1, *block.shape[axis:]))
    return dynamic_update_slice_in_dim(x, block, index, axis, mode=mode)


def _one_start(x: Array, start: ArrayLike, axis: int) -> list[Any]:
    return [start if other == axis else 0 for other in range(x.ndim)]


def _starts(name: str, x: Array, indices: Any, sizes: Shape, mode: Mode) -> dict[int, Array]:
    """Return the checked start on each axis that the block does not fill."""
    mode = checked_mode(mode)
    if mode == "drop":
        raise ValueError(f'{name} takes only `mode="clip"`.\nTo fill or drop, use `x.at[indices]`.')
    if len(sizes) != x.ndim or not all(0 <= n <= m for n, m in zip(sizes, x.shape, strict=True)):
        raise ShapeError(f"{name} needs a block that fits in {x.type}, got the shape {sizes}.")
    several = isinstance(indices, Sequence) or getattr(indices, "ndim", 0) > 0
    arrays = [integer_array(index, name) for index in indices] if several else None
    if arrays is None or len(arrays) != x.ndim or any(index.ndim for index in arrays):
        raise ShapeError(
            f"{name} needs a sequence with one scalar start for each axis of {x.type}, got "
            f"{indices!r:.60}.\nFor many blocks at once, use `vmap`."
        )
    starts = {
        axis: safe_start(index, size, axis, mode, window=window).position
        for axis, (index, size, window) in enumerate(zip(arrays, x.shape, sizes, strict=True))
    }
    return {axis: start for axis, start in starts.items() if sizes[axis] < x.shape[axis]}
