"""Array manipulation: changing shapes and the order of axes, joining and splitting."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape, turns
from tracer.numpy.arguments import (
    Axes,
    ShapeLike,
    checked_axes,
    checked_axis,
    checked_shape,
    integers,
    refuse_out,
    require_axes,
)
from tracer.numpy.promotion import ArrayLike, cast, operand, promote
from tracer.numpy.subscripts import getitem, index_along, slice_along
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "append", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays",
    "broadcast_to", "column_stack", "concat", "concatenate", "dsplit", "dstack", "expand_dims",
    "flip", "fliplr", "flipud", "hsplit", "hstack", "matrix_transpose", "moveaxis", "ndim",
    "permute_dims", "ravel", "reshape", "rollaxis", "rot90", "shape", "size", "split", "squeeze",
    "stack", "swapaxes", "tile", "transpose", "unstack", "vsplit", "vstack",
]  # fmt: skip


def shape(a: ArrayLike) -> Shape:
    """Return the size of each axis."""
    return operand(a, borrow=True).shape


def ndim(a: ArrayLike) -> int:
    """Return the number of axes."""
    return len(shape(a))


def size(a: ArrayLike, axis: Axes = None) -> int:
    """Return the number of elements, in all or along `axis`."""
    sizes = shape(a)
    return math.prod(sizes[i] for i in checked_axes("size", axis, len(sizes)))


def _numpy_reshape(a: Any, shape: Any, order: str = "C") -> Any:
    # NumPy would take any negative size for -1.
    if order != "C" or (min(shape) if type(shape) is tuple else shape) < -1:
        raise ValueError
    return a.reshape(shape)


@at_once(_numpy_reshape, kinds=ANY)
def reshape(a: ArrayLike, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """Return `a` with a new shape, in which one size may be -1 for "whatever fits".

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
    """Return the elements of `a` along one axis."""
    return reshape(a, -1, order)


def squeeze(a: ArrayLike, axis: Axes = None) -> Array:
    """Return `a` without the given axes of size 1, or without all such axes."""
    x = operand(a)
    axes = checked_axes("squeeze", axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"squeeze removes only axes of size 1, got axis {axis} of {x.type}.")
    return prim.reshape(x, tuple(n for i, n in enumerate(x.shape) if n != 1 or i not in axes))


@at_once(np.expand_dims, kinds=ANY)
def expand_dims(a: ArrayLike, axis: ShapeLike) -> Array:
    """Return `a` with axes of size 1 at the given positions of the result."""
    x, new = operand(a), integers(axis)
    sizes = list(x.shape)
    for position in sorted(checked_axes("expand_dims", new, x.ndim + len(new))):
        sizes.insert(position, 1)
    return prim.reshape(x, tuple(sizes))


def with_axes(a: ArrayLike, least: int) -> Array:
    """Return `a` with leading axes of size 1 until it has `least` axes."""
    x = operand(a)
    return prim.reshape(x, (1,) * (least - x.ndim) + x.shape)


def _one_or_all(results: list[Array]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def atleast_1d(*arys: ArrayLike) -> Any:
    """Return each argument with at least one axis: an array for one argument, else a tuple."""
    return _one_or_all([with_axes(a, 1) for a in arys])


def atleast_2d(*arys: ArrayLike) -> Any:
    """Return each argument with at least two axes: an array for one argument, else a tuple."""
    return _one_or_all([with_axes(a, 2) for a in arys])


@at_once(lambda a: np.atleast_3d(a), kinds=ANY)
def atleast_3d(*arys: ArrayLike) -> Any:
    """Return each argument with at least three axes: those of `atleast_2d`, and then a last one."""
    arrays = [with_axes(a, 2) for a in arys]
    return _one_or_all([x if x.ndim > 2 else prim.reshape(x, (*x.shape, 1)) for x in arrays])


@at_once(lambda a, axes=None: a.transpose(axes), kinds=ANY)
def transpose(a: ArrayLike, axes: Axes = None) -> Array:
    """Return `a` with its axes in the given order, by default reversed."""
    x = operand(a)
    order = checked_axes("transpose", axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"transpose needs an order of all the axes of {x.type}, got {axes}.")
    return prim.transpose(x, order[::-1] if axes is None else order)


permute_dims = transpose


@at_once(lambda x: x.mT, kinds=ANY)
def matrix_transpose(x: ArrayLike, /) -> Array:
    """Return `x` with its last two axes swapped."""
    matrices = operand(x)
    require_axes("matrix_transpose", matrices, 2)
    return swapaxes(matrices, -1, -2)


@at_once(np.ndarray.swapaxes, kinds=ANY)
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """Return `a` with two axes swapped."""
    x = operand(a)
    first, second = (checked_axis("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    order = list(range(x.ndim))
    order[first], order[second] = second, first
    return prim.transpose(x, tuple(order))


@at_once(np.moveaxis, kinds=ANY)
def moveaxis(a: ArrayLike, source: ShapeLike, destination: ShapeLike) -> Array:
    """Return `a` with axes moved to new positions, the others keeping their order."""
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
    """Return `a` with `axis` moved to lie before the axis that is now at `start`."""
    x = operand(a)
    axis = checked_axis("rollaxis", axis, x.ndim)
    start = start if start == x.ndim else checked_axis("rollaxis", start, x.ndim)
    return prim.move_axis(x, axis, start - (axis < start))


@at_once(np.flip, kinds=ANY)
def flip(m: ArrayLike, axis: Axes = None) -> Array:
    """Return `m` reversed along the given axes, by default all."""
    x = operand(m)
    axes = checked_axes("flip", axis, x.ndim)
    return getitem(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


@at_once(lambda m: m[::-1], kinds=ANY)
def flipud(m: ArrayLike) -> Array:
    """Return `m` reversed along its first axis."""
    return flip(m, 0)


@at_once(lambda m: m[:, ::-1], kinds=ANY)
def fliplr(m: ArrayLike) -> Array:
    """Return `m` reversed along its second axis."""
    return flip(m, 1)


def rot90(m: ArrayLike, k: int = 1, axes: ShapeLike = (0, 1)) -> Array:
    """Return `m` turned by `k` right angles, from the first of `axes` towards the second."""
    x, turns = operand(m), integers(k)[0] % 4
    plane = checked_axes("rot90", axes, x.ndim)
    if len(plane) != 2:
        raise ValueError(f"rot90 needs two axes, got {axes}.")
    flipped = flip(x, ((), plane[1], plane, plane[0])[turns])
    return swapaxes(flipped, *plane) if turns % 2 else flipped


@at_once(np.broadcast_to, kinds=ANY)
def broadcast_to(array: ArrayLike, shape: ShapeLike) -> Array:
    """Return `array` repeated along new leading axes and along its axes of size 1."""
    return prim.broadcast_to(operand(array), checked_shape("broadcast_to", shape))


def _numpy_broadcast(*arrays: Any) -> list[Any]:
    common = np.broadcast(*arrays).shape
    return [x if x.shape == common else np.broadcast_to(x, common) for x in arrays]


@at_once(_numpy_broadcast, kinds=ANY)
def broadcast_arrays(*args: ArrayLike) -> list[Array]:
    """Return the arguments, broadcast to one shape."""
    arrays = [operand(a) for a in args]
    try:
        common = np.broadcast_shapes(*[x.shape for x in arrays])
    except ValueError:
        raise ShapeError(
            "Broadcasting needs sizes that are equal or 1, counting from the last axis, got "
            f"{[x.type for x in arrays]}."
        ) from None
    return [prim.broadcast_to(x, common) for x in arrays]


@at_once(np.tile, kinds=ANY)
def tile(A: ArrayLike, reps: ShapeLike) -> Array:
    """Return copies of `A` laid side by side, `reps` of them along each axis."""
    counts = checked_shape("tile", reps)
    x = with_axes(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    interleaved = tuple(n for pair in pairs for n in pair)
    copies = prim.broadcast(x, interleaved, tuple(range(1, 2 * x.ndim, 2)))
    return prim.reshape(copies, tuple(map(math.prod, pairs)))


def common_arrays(name: str, arrays: Iterable[ArrayLike], dtype: Any) -> list[Array]:
    """Return the arrays in `dtype`, or in the one where they meet. Two or more may be borrowed."""
    given = list(arrays)
    if not given:
        raise ValueError(f"{name} needs at least one array, got none.")
    if dtype is not None:
        return [cast(operand(a), dtypes.canonical(dtype)) for a in given]
    return promote(*given, borrow=len(given) > 1)


@at_once(np.concatenate, kinds=ANY, joins=True)
def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Join arrays along an existing axis, or flatten and join them if `axis` is None."""
    refuse_out("concatenate", out)
    pieces = common_arrays("concatenate", arrays, dtype)
    if axis is None:
        pieces, axis = [ravel(x) for x in pieces], 0
    if any(x.ndim == 0 for x in pieces):
        raise ShapeError(
            "concatenate needs a list of arrays with an axis, got a scalar among them.\n"
            "Use `stack` for scalars, and write `concatenate([a, b])` for `concatenate(a, b)`."
        )
    axis = checked_axis("concatenate", axis, pieces[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}) > 1:
        raise ShapeError(
            f"concatenate needs shapes that differ only along axis {axis}, "
            f"got {[x.type for x in pieces]}."
        )
    return prim.concatenate(pieces, axis)


concat = concatenate


@at_once(np.stack, kinds=ANY, joins=True)
def stack(
    arrays: Iterable[ArrayLike], axis: int = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Join arrays of one shape along a new axis."""
    refuse_out("stack", out)
    pieces = common_arrays("stack", arrays, dtype)
    if len({x.shape for x in pieces}) > 1:
        raise ShapeError(
            f"stack needs arrays of one shape, got {[x.type for x in pieces]}.\n"
            "Use `concatenate` to join them along an axis that they have."
        )
    axis = checked_axis("stack", axis, pieces[0].ndim + 1)
    return prim.concatenate([expand_dims(x, axis) for x in pieces], axis)


@at_once(np.hstack, kinds=ANY, joins=True)
def hstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Join vectors end to end, or larger arrays along their second axis."""
    pieces = [with_axes(x, 1) for x in common_arrays("hstack", tup, dtype)]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1)


@at_once(np.vstack, kinds=ANY, joins=True)
def vstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Join arrays along their first axis, with vectors as rows."""
    return concatenate([with_axes(x, 2) for x in common_arrays("vstack", tup, dtype)])


@at_once(np.dstack, kinds=ANY, joins=True)
def dstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Join arrays along their third axis, once each is `atleast_3d`."""
    return concatenate([atleast_3d(x) for x in common_arrays("dstack", tup, dtype)], 2)


@at_once(np.column_stack, kinds=ANY, joins=True)
def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Join arrays along their second axis, with vectors as columns."""
    pieces = common_arrays("column_stack", tup, None)
    return concatenate([transpose(with_axes(x, 2)) if x.ndim < 2 else x for x in pieces], 1)


@at_once(np.append, 2, ANY)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """Return `arr` followed by `values`, both flattened unless `axis` is given."""
    return concatenate([arr, values], axis)


def _split(name: str, x: Array, where: ShapeLike, axis: int) -> list[Array]:
    """Cut `x` at the positions `where`, or into that many sections."""
    axis = checked_axis(name, axis, x.ndim)
    length, cuts = x.shape[axis], integers(where)
    if not isinstance(where, Sequence) and np.ndim(where) == 0:
        (count,) = cuts
        if count <= 0:
            raise ValueError(f"{name} needs at least one section, got {count}.")
        each, extra = divmod(length, count)
        if extra and name != "array_split":
            raise ShapeError(
                f"{name} needs equal sections, got {count} for axis {axis} of {x.type}.\n"
                "Use `array_split`, or list the positions of the cuts."
            )
        cuts = tuple(i * each + min(i, extra) for i in turns(name, count)[1:])
    return [slice_along(x, axis, *ends) for ends in itertools.pairwise((0, *cuts, length))]


def split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Return `ary` cut into a number of equal sections, or at the listed positions."""
    return _split("split", operand(ary), indices_or_sections, axis)


def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """Do as `split` does, but make the first sections one longer if they cannot be equal."""
    return _split("array_split", operand(ary), indices_or_sections, axis)


def hsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """Split an array along its second axis, or its only one."""
    x = operand(ary)
    return _split("hsplit", x, indices_or_sections, int(x.ndim > 1))


def vsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """Split an array along the first of two or more axes."""
    x = operand(ary)
    require_axes("vsplit", x, 2)
    return _split("vsplit", x, indices_or_sections, 0)


def dsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """Split an array along its third axis."""
    return _split("dsplit", operand(ary), indices_or_sections, 2)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """Return the arrays that `stack` would join along `axis` to make `x`."""
    whole = operand(x)
    axis = checked_axis("unstack", axis, whole.ndim)
    places = turns("unstack", whole.shape[axis])
    return tuple(index_along(whole, axis, i) for i in places)
