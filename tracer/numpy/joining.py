"""Joining arrays, and cutting them apart."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import turns
from tracer.eager.fast_path import at_once, joined_at_once
from tracer.numpy.arguments import (
    ShapeLike,
    checked_axis,
    integers,
    refuse_out,
    require_axes,
)
from tracer.numpy.indexing import getitem, slice_along
from tracer.numpy.promotion import ArrayLike, cast, operand, promote
from tracer.numpy.shapes import atleast_3d, expand_dims, ravel, transpose, with_axes
from tracer.primitives.type_rules import ANY

__all__ = [
    "append", "array_split", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit",
    "hstack", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


def common_arrays(name: str, arrays: Iterable[ArrayLike], dtype: Any) -> list[Array]:
    """The arrays in `dtype`, or in the one where they meet. Two or more may be borrowed."""
    given = list(arrays)
    if not given:
        raise ValueError(f"{name} needs at least one array, got none.")
    if dtype is not None:
        return [cast(operand(a), dtypes.canonical(dtype)) for a in given]
    return promote(*given, borrow=len(given) > 1)


@joined_at_once(np.concatenate)
def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Arrays joined along an existing axis, or flattened and joined if `axis` is None."""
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


@joined_at_once(np.stack)
def stack(
    arrays: Iterable[ArrayLike], axis: int = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Arrays of one shape joined along a new axis."""
    refuse_out("stack", out)
    pieces = common_arrays("stack", arrays, dtype)
    if len({x.shape for x in pieces}) > 1:
        raise ShapeError(
            f"stack needs arrays of one shape, got {[x.type for x in pieces]}.\n"
            "Use `concatenate` to join them along an axis that they have."
        )
    axis = checked_axis("stack", axis, pieces[0].ndim + 1)
    return prim.concatenate([expand_dims(x, axis) for x in pieces], axis)


@joined_at_once(np.hstack)
def hstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Vectors joined end to end, or larger arrays joined along their second axis."""
    pieces = [with_axes(x, 1) for x in common_arrays("hstack", tup, dtype)]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1)


@joined_at_once(np.vstack)
def vstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Arrays joined along their first axis, with vectors as rows."""
    return concatenate([with_axes(x, 2) for x in common_arrays("vstack", tup, dtype)])


@joined_at_once(np.dstack)
def dstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Arrays joined along their third axis, once each is `atleast_3d`."""
    return concatenate([atleast_3d(x) for x in common_arrays("dstack", tup, dtype)], 2)


@joined_at_once(np.column_stack)
def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Arrays joined along their second axis, with vectors as columns."""
    pieces = common_arrays("column_stack", tup, None)
    return concatenate([transpose(with_axes(x, 2)) if x.ndim < 2 else x for x in pieces], 1)


@at_once(np.append, 2, ANY)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` followed by `values`, both flattened unless `axis` is given."""
    return concatenate([arr, values], axis)


def _split(name: str, x: Array, where: ShapeLike, axis: int) -> list[Array]:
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
    """`ary` cut into a number of equal sections, or at the listed positions."""
    return _split("split", operand(ary), indices_or_sections, axis)


def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`split`, where the first sections are one longer if the number does not divide evenly."""
    return _split("array_split", operand(ary), indices_or_sections, axis)


def hsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the second axis, or the only one."""
    x = operand(ary)
    return _split("hsplit", x, indices_or_sections, int(x.ndim > 1))


def vsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the first of two or more axes."""
    x = operand(ary)
    require_axes("vsplit", x, 2)
    return _split("vsplit", x, indices_or_sections, 0)


def dsplit(ary: ArrayLike, indices_or_sections: ShapeLike) -> list[Array]:
    """`split` along the third axis."""
    return _split("dsplit", operand(ary), indices_or_sections, 2)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The arrays that `stack` would join along `axis` to make `x`."""
    whole = operand(x)
    axis = checked_axis("unstack", axis, whole.ndim)
    places = turns("unstack", whole.shape[axis])
    return tuple(getitem(whole, (slice(None),) * axis + (i,)) for i in places)
