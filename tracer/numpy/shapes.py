"""Views: the same values under another shape or order of axes."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import (
    Axes,
    ShapeLike,
    checked_axes,
    checked_axis,
    checked_shape,
    integers,
    require_axes,
)
from tracer.numpy.indexing import getitem
from tracer.numpy.promotion import ArrayLike, operand
from tracer.primitives.type_rules import ANY

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims",
    "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis", "ndim", "permute_dims", "ravel",
    "reshape", "rollaxis", "rot90", "shape", "size", "squeeze", "swapaxes", "tile", "transpose",
]  # fmt: skip


def shape(a: ArrayLike) -> Shape:
    """The size of each axis."""
    return operand(a, borrow=True).shape


def ndim(a: ArrayLike) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: ArrayLike, axis: Axes = None) -> int:
    """The number of elements, in all or along `axis`."""
    sizes = shape(a)
    return math.prod(sizes[i] for i in checked_axes("size", axis, len(sizes)))


def _numpy_reshape(a: Any, shape: Any, order: str = "C") -> Any:
    # NumPy would take any negative size for -1.
    if order != "C" or (min(shape) if type(shape) is tuple else shape) < -1:
        raise ValueError
    return a.reshape(shape)


@at_once(_numpy_reshape, kinds=ANY)
def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """`a` with a new shape, in which one size may be -1 for "whatever fits".

    Arrays are immutable, so `copy` makes no difference.
    """
    x, wanted = operand(a), integers(shape)
    if order == "F":
        return transpose(reshape(transpose(x), wanted[::-1]))
    if order != "C":
        raise TypeError(f"reshape takes order='C' or 'F', got {order!r}.")
    sizes, known = wanted, -math.prod(wanted)
    if wanted.count(-1) == 1 and known > 0:
        sizes = tuple([x.size // known if n == -1 else n for n in wanted])
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise ShapeError(
            f"reshape needs a shape that holds the {x.size} elements of {x.type}, got {wanted}.\n"
            "One size may be -1, to be worked out from the others."
        )
    return prim.reshape(x, sizes)


@at_once(lambda a: a.reshape(-1), kinds=ANY)
def ravel(a: ArrayLike, order: str = "C") -> Array:
    """The elements of `a` along one axis."""
    return reshape(a, -1, order)


def squeeze(a: ArrayLike, axis: Axes = None) -> Array:
    """`a` without the given axes of size 1, or without all such axes."""
    x = operand(a)
    axes = checked_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze removes only axes of size 1, got axis {axis} of {x.type}.")
    return prim.reshape(x, tuple(n for i, n in enumerate(x.shape) if n != 1 or i not in axes))


@at_once(np.expand_dims, kinds=ANY)
def expand_dims(a: ArrayLike, axis: ShapeLike) -> Array:
    """`a` with axes of size 1 at the given positions of the result."""
    x, new = operand(a), integers(axis)
    sizes = list(x.shape)
    for position in sorted(checked_axes("expand_dims", new, x.ndim + len(new))):
        sizes.insert(position, 1)
    return prim.reshape(x, tuple(sizes))


def with_axes(a: ArrayLike, least: int) -> Array:
    """`a` with leading axes of size 1 until it has `least` axes."""
    x = operand(a)
    return prim.reshape(x, (1,) * (least - x.ndim) + x.shape)


def atleast_1d(*arys: ArrayLike) -> Any:
    """Each argument with at least one axis: an array for one argument, else a tuple."""
    results = tuple(with_axes(a, 1) for a in arys)
    return results[0] if len(results) == 1 else results


def atleast_2d(*arys: ArrayLike) -> Any:
    """Each argument with at least two axes: an array for one argument, else a tuple."""
    results = tuple(with_axes(a, 2) for a in arys)
    return results[0] if len(results) == 1 else results


@at_once(lambda a: np.atleast_3d(a), kinds=ANY)
def atleast_3d(*arys: ArrayLike) -> Any:
    """Each argument with at least three axes: `atleast_2d`, and then a last one."""
    arrays = [with_axes(a, 2) for a in arys]
    results = tuple(x if x.ndim > 2 else prim.reshape(x, (*x.shape, 1)) for x in arrays)
    return results[0] if len(results) == 1 else results


@at_once(lambda a, axes=None: a.transpose(axes), kinds=ANY)
def transpose(a: ArrayLike, axes: Axes = None) -> Array:
    """`a` with its axes in the given order, by default reversed."""
    x = operand(a)
    order = checked_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose needs an order of all the axes of {x.type}, got {axes}.")
    return prim.transpose(x, order[::-1] if axes is None else order)


permute_dims = transpose


@at_once(lambda x: x.mT, kinds=ANY)
def matrix_transpose(x: ArrayLike, /) -> Array:
    """`x` with its last two axes swapped."""
    matrices = operand(x)
    require_axes("matrix_transpose", matrices, 2)
    return swapaxes(matrices, -1, -2)


@at_once(np.ndarray.swapaxes, kinds=ANY)
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """`a` with two axes swapped."""
    x = operand(a)
    first, second = (checked_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return prim.transpose(x, tuple(order))


@at_once(np.moveaxis, kinds=ANY)
def moveaxis(a: ArrayLike, source: ShapeLike, destination: ShapeLike) -> Array:
    """`a` with axes moved to new positions, the others keeping their order."""
    x = operand(a)
    sources, targets = (checked_axes("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(sources) != len(targets):
        raise ValueError(
            f"moveaxis needs a destination for each source, got {source} and {destination}."
        )
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return prim.transpose(x, tuple(order))


@at_once(lambda a, axis: np.rollaxis(a, axis), kinds=ANY)
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """`a` with `axis` moved to lie before the axis that is now at `start`."""
    x = operand(a)
    axis = checked_axis("rollaxis", axis, x.ndim)
    start = start if start == x.ndim else checked_axis("rollaxis", start, x.ndim)
    return prim.move_axis(x, axis, start - (axis < start))


@at_once(np.flip, kinds=ANY)
def flip(m: ArrayLike, axis: Axes = None) -> Array:
    """`m` reversed along the given axes, by default all."""
    x = operand(m)
    axes = checked_axes("flip", axis, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


@at_once(lambda m: m[::-1], kinds=ANY)
def flipud(m: ArrayLike) -> Array:
    """`m` reversed along its first axis."""
    return flip(m, 0)


@at_once(lambda m: m[:, ::-1], kinds=ANY)
def fliplr(m: ArrayLike) -> Array:
    """`m` reversed along its second axis."""
    return flip(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: ShapeLike = (0, 1)) -> Array:
    """`m` turned by `k` right angles, from the first of `axes` towards the second."""
    x, turns = operand(m), integers(k)[0] % 4
    plane = checked_axes("rot90", axes, x.ndim)
    if len(plane) != 2:
        raise ValueError(f"rot90 needs two axes, got {axes}.")
    flipped = flip(x, ((), plane[1], plane, plane[0])[turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


@at_once(np.broadcast_to, kinds=ANY)
def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Array:
    """`array` repeated along new leading axes and along its axes of size 1."""
    return prim.broadcast_to(operand(array), checked_shape("broadcast_to", shape))


def _numpy_broadcast(*arrays: Any) -> tuple[Any, ...]:
    common = np.broadcast(*arrays).shape
    return tuple([x if x.shape == common else np.broadcast_to(x, common) for x in arrays])


@at_once(_numpy_broadcast, kinds=ANY)
def broadcast_arrays(*args: ArrayLike) -> tuple[Array, ...]:
    """The arguments, broadcast to one shape."""
    arrays = [operand(a) for a in args]
    try:
        common = np.broadcast_shapes(*[x.shape for x in arrays])
    except ValueError:
        raise ShapeError(
            "Broadcasting needs sizes that are equal or 1, counting from the last axis, got "
            f"{[x.type for x in arrays]}."
        ) from None
    return tuple(prim.broadcast_to(x, common) for x in arrays)


@at_once(np.tile, kinds=ANY)
def tile(A: ArrayLike, reps: ShapeLike) -> Array:
    """Copies of `A` laid side by side, `reps` of them along each axis."""
    counts = checked_shape("tile", reps)
    x = with_axes(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    interleaved = tuple(n for pair in pairs for n in pair)
    copies = prim.broadcast(x, interleaved, tuple(range(1, 2 * x.ndim, 2)))
    return prim.reshape(copies, tuple(map(math.prod, pairs)))
