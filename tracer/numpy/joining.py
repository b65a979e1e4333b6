"""Joining arrays, cutting them apart and padding them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import (
    Axes,
    ShapeLike,
    checked_axis,
    integers,
    refuse_out,
    require_axes,
)
from tracer.numpy.comparison import not_equal
from tracer.numpy.creation import full
from tracer.numpy.elementwise import subtract
from tracer.numpy.indexing import getitem, slice_along
from tracer.numpy.promotion import ArrayLike, cast, operand, promote
from tracer.numpy.shapes import expand_dims, ravel, transpose, with_axes

__all__ = [
    "append", "array_split", "column_stack", "concat", "concatenate", "diff", "hstack", "pad",
    "roll", "split", "stack", "unstack", "vstack",
]  # fmt: skip


def common_arrays(name: str, arrays: Iterable[ArrayLike], dtype: Any) -> list[Array]:
    """The arrays in `dtype`, or in the one where they meet. Two or more may be borrowed."""
    given = list(arrays)
    if not given:
        raise ValueError(f"{name} needs at least one array, got none.")
    if dtype is not None:
        return [cast(operand(a), dtypes.canonical(dtype)) for a in given]
    return promote(*given, borrow=len(given) > 1)


def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, out: None = None, *, dtype: Any = None
) -> Array:
    """Arrays joined along an existing axis, or flattened and joined if `axis` is None."""
    refuse_out("concatenate", out)
    pieces = common_arrays("concatenate", arrays, dtype)
    if axis is None:
        pieces, axis = [ravel(x) for x in pieces], 0
    if any(x.ndim == 0 for x in pieces):
        raise ShapeError("concatenate needs arrays with an axis, got a scalar.\nUse `stack`.")
    axis = checked_axis("concatenate", axis, pieces[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in pieces}) > 1:
        raise ShapeError(
            f"concatenate needs shapes that differ only along axis {axis}, "
            f"got {[x.type for x in pieces]}."
        )
    return prim.concatenate(pieces, axis)


concat = concatenate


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


def hstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Vectors joined end to end, or larger arrays joined along their second axis."""
    pieces = [with_axes(x, 1) for x in common_arrays("hstack", tup, dtype)]
    return concatenate(pieces, 0 if pieces[0].ndim == 1 else 1)


def vstack(tup: Iterable[ArrayLike], *, dtype: Any = None) -> Array:
    """Arrays joined along their first axis, with vectors as rows."""
    return concatenate([with_axes(x, 2) for x in common_arrays("vstack", tup, dtype)])


def column_stack(tup: Iterable[ArrayLike]) -> Array:
    """Arrays joined along their second axis, with vectors as columns."""
    pieces = common_arrays("column_stack", tup, None)
    return concatenate([transpose(with_axes(x, 2)) if x.ndim < 2 else x for x in pieces], 1)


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
        if extra and name == "split":
            raise ShapeError(
                f"split needs equal sections, got {count} for axis {axis} of {x.type}.\n"
                "Use `array_split`, or list the positions of the cuts."
            )
        cuts = tuple(i * each + min(i, extra) for i in range(1, count))
    return [slice_along(x, axis, *ends) for ends in itertools.pairwise((0, *cuts, length))]


def split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`ary` cut into a number of equal sections, or at the listed positions."""
    return _split("split", operand(ary), indices_or_sections, axis)


def array_split(ary: ArrayLike, indices_or_sections: ShapeLike, axis: int = 0) -> list[Array]:
    """`split`, where the first sections are one longer if the number does not divide evenly."""
    return _split("array_split", operand(ary), indices_or_sections, axis)


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The arrays that `stack` would join along `axis` to make `x`."""
    whole = operand(x)
    axis = checked_axis("unstack", axis, whole.ndim)
    return tuple(getitem(whole, (slice(None),) * axis + (i,)) for i in range(whole.shape[axis]))


def pad(
    array: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    """`array` with a border. Widths and values are one for all, a pair, or a pair for each axis."""
    if mode != "constant":
        raise NotImplementedError(
            f"pad supports mode='constant', got {mode!r}.\nUse `concatenate` with slices."
        )
    x, widths = operand(array), np.asarray(pad_width)
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad needs whole widths of zero or more, got {pad_width}.")
    try:
        pairs = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"pad needs one width, a pair, or a pair for each axis of {x.type}, got {pad_width}."
        ) from None
    if _is_plain_zero(constant_values):
        return prim.pad(x, tuple(low for low, _ in pairs), tuple(high for _, high in pairs))

    values = full((x.ndim, 2), constant_values, x.dtype).with_weak(True)
    for axis, pair in enumerate(pairs):
        before, after = (
            full((*x.shape[:axis], width, *x.shape[axis + 1 :]), getitem(values, (axis, side)))
            for side, width in enumerate(pair)
        )
        x = prim.concatenate([before, x, after], axis)
    return x


def _is_plain_zero(value: ArrayLike) -> bool:
    return isinstance(value, int | float) and value == 0 and not np.signbit(value)


def roll(a: ArrayLike, shift: ShapeLike, axis: Axes = None) -> Array:
    """`a` shifted along `axis`, with what leaves at one end coming back at the other."""
    x = operand(a)
    if axis is None:
        return prim.reshape(roll(ravel(x), shift, 0), x.shape)
    for amount, given in np.broadcast(integers(shift), integers(axis)):
        along = checked_axis("roll", given, x.ndim)
        if cut := -int(amount) % max(x.shape[along], 1):
            halves = [slice_along(x, along, cut, None), slice_along(x, along, None, cut)]
            x = prim.concatenate(halves, along)
    return x


def diff(a: ArrayLike, n: int = 1, axis: int = -1) -> Array:
    """The differences of neighbours along `axis`, taken `n` times."""
    x = operand(a)
    require_axes("diff", x, 1)
    if n < 0:
        raise ValueError(f"diff needs an order of zero or more, got {n}.")
    axis = checked_axis("diff", axis, x.ndim)
    difference = not_equal if x.dtype.kind == "b" else subtract
    for _ in range(n):
        x = difference(slice_along(x, axis, 1, None), slice_along(x, axis, None, -1))
    return x
