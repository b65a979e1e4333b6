"""Indexing routines: taking, choosing and putting elements, and making arrays of indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, UINT64
from tracer.core.errors import DTypeError, ShapeError
from tracer.numpy.arguments import (
    ShapeLike,
    checked_shape,
    flat_or_along,
    integers,
    named,
    refuse,
    refuse_out,
    require_axes,
    require_choice,
)
from tracer.numpy.creation import arange, array, meshgrid, zeros_like
from tracer.numpy.cumulative import cumsum
from tracer.numpy.logic import where
from tracer.numpy.manipulation import broadcast_arrays, ravel, stack, with_axes
from tracer.numpy.promotion import SEQUENCES, ArrayLike, as_bool, cast, converted, operand, promote
from tracer.numpy.subscripts import get, integer_array, mask_positions, safe_start
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "choose", "diag_indices", "diag_indices_from", "fill_diagonal", "ix_", "piecewise", "place",
    "put", "put_along_axis", "ravel_multi_index", "select", "take", "take_along_axis",
    "tril_indices", "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip


# Up to this many choices, comparing the index with each is quicker than gathering.
_FEW_CHOICES = 8
_RANGE_MODES = ("raise", "wrap", "clip")


@at_once(lambda a, indices, axis=None: a.take(indices, axis), 2, ANY, apart=(1, "i"))
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: ArrayLike = None,
) -> Array:
    """Return the elements at `indices` along `axis`, or of the flattened array.

    An index out of range raises, unless `mode` is "wrap", "fill", or "clip", which also takes
    every negative index to the first element.
    """
    refuse_out("take", out)
    x, axis = flat_or_along("take", a, axis)
    index, mode = wrapped(integer_array(indices, "take"), x.shape[axis], axis, mode)
    return get(x, (slice(None),) * axis + (index,), mode, fill_value)


def wrapped(index: Array, size: int, axis: int, mode: str | None) -> tuple[Array, str | None]:
    """Return the index and the mode of `x.at` that do what NumPy's "wrap" and "clip" do."""
    if mode == "wrap":
        wide = prim.convert(index, UINT64 if index.dtype == UINT64 else INT64)
        return prim.remainder(wide, size) if size else index, "clip"
    if mode == "clip":
        index = safe_start(index, size, axis, mode, wraps=False).position
    return index, mode


@at_once(lambda a, indices, axis=-1: np.take_along_axis(a, indices, axis), 2, ANY, apart=(1, "i"))
def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: str | None = None,
    fill_value: ArrayLike = None,
) -> Array:
    """Take from each line of `arr` along `axis` the elements at that line of `indices`."""
    return get(*key_along("take_along_axis", arr, indices, axis), mode, fill_value)


def key_along(
    name: str, arr: ArrayLike, indices: ArrayLike, axis: int | None
) -> tuple[Array, tuple[Array, ...]]:
    """Return `arr`, flat without an `axis`, and the key that pairs its lines with the indices'."""
    x, axis = flat_or_along(name, arr, axis)
    index = integer_array(indices, name)
    if index.ndim != x.ndim:
        raise ShapeError(
            f"{name} needs as many axes in the indices as in the array, got {index.type} "
            f"for {x.type}.\nAdd one, as in `indices[:, None]`, or pass `keepdims=True` to argmax."
        )
    key = [
        prim.reshape(prim.iota(size, INT64), (size,) + (1,) * (x.ndim - other - 1))
        for other, size in enumerate(x.shape)
    ]
    key[axis] = index
    return x, tuple(key)


def in_range(name: str, value: ArrayLike, size: int, mode: str) -> Array:
    """Return an index in `range(size)`, for the functions that count none from the end."""
    if mode not in _RANGE_MODES:
        raise ValueError(f'{name} takes the mode "raise", "wrap" or "clip", got {mode!r}.')
    index = cast(integer_array(value, name), INT64)
    if mode == "raise" or not size:
        message = f"{name} needs an index from 0 to {size - 1}, got {{}}."
        refuse((index < 0) | (index >= size), index, message)
    return index % size if mode == "wrap" else prim.minimum(prim.maximum(index, 0), size - 1)


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    """Take each element from the choice whose condition is the first to hold, or from `default`."""
    if not 0 < len(condlist) == len(choicelist):
        raise ValueError(
            "select needs one choice for each condition, and at least one, got "
            f"{len(choicelist)} for {len(condlist)}."
        )
    *choices, result = promote(*choicelist, default)
    for condition, choice in reversed(list(zip(map(operand, condlist), choices, strict=True))):
        if condition.dtype.kind != "b":
            raise DTypeError(f"select needs bools as conditions, got {condition.type}.")
        result = where(condition, choice, result)
    return result


def piecewise(
    x: ArrayLike, condlist: ArrayLike, funclist: Sequence[Any], *args: Any, **kwargs: Any
) -> Array:
    """Apply each function or constant where its condition is the last to hold, and one more where
    none does. Unlike in NumPy, each function is given the whole of `x`."""
    values = operand(x)
    if not isinstance(condlist, SEQUENCES) or np.ndim(condlist[0]) < min(values.ndim, 1):
        condlist = with_axes(condlist, min(values.ndim, 1) + 1)
    if len(funclist) - len(condlist) not in (0, 1):
        raise ValueError(
            f"piecewise needs {len(condlist)} functions, or one more, got {len(funclist)}."
        )
    with np.errstate(all="ignore"):
        pieces = [
            converted(piece(values, *args, **kwargs) if callable(piece) else piece, values.dtype)
            for piece in funclist
        ]
    result = pieces.pop() if len(pieces) > len(condlist) else zeros_like(values)
    for condition, piece in zip(condlist, pieces, strict=True):
        result = prim.select(as_bool(condition), piece, result)
    return prim.broadcast_to(result, values.shape).with_weak(values.weak)


def choose(a: ArrayLike, choices: ArrayLike, out: None = None, mode: str = "raise") -> Array:
    """Take each element from the choice that `a` names."""
    refuse_out("choose", out)
    index, count = operand(a), len(choices)
    index = cast(index, dtypes.INT64) if index.dtype.kind == "b" else index
    index = in_range("choose", index, count, mode)
    if count <= _FEW_CHOICES:
        return select([index == number for number in range(count)], list(choices), False)
    table = stack(broadcast_arrays(*choices)) if isinstance(choices, SEQUENCES) else array(choices)
    missing = (1,) * (index.ndim + 1 - table.ndim)
    table = prim.reshape(table, (count, *missing, *table.shape[1:]))
    return take_along_axis(table, with_axes(index, table.ndim), 0, "clip")[0]


def _updated(name: str, a: ArrayLike, inplace: bool) -> Array:
    if inplace:
        raise TypeError(
            f"{name} cannot write in place, since arrays are immutable.\n"
            f"Write `a = tracer.numpy.{name}(a, ..., inplace=False)`."
        )
    return operand(a)


def _cycled(values: ArrayLike, size: int) -> Array:
    """Return `values` flattened, and repeated or cut to `size`."""
    flat = ravel(values)
    return flat[:size] if flat.size >= size else take(flat, arange(size), mode="wrap")


def _on_a_copy(write: Callable[..., None]) -> Callable[..., Any]:
    """Turn one of NumPy's assignments into a function that writes to a copy."""

    def function(a: Any, *args: Any, inplace: bool = True, **options: Any) -> Any:
        if inplace or not all(getattr(x, "size", 1) for x in (a, *args)):
            raise ValueError("NumPy lets pass what has no elements.")
        result = a.copy()
        write(result, *args, **options)
        return result

    return function


def _numpy_put(a: Any, ind: Any, v: Any, mode: str | None = None) -> None:
    # NumPy wraps an index by subtracting, for however long that takes.
    a.put(ind, v, {None: "raise", "raise": "raise", "clip": "clip"}[mode])


@at_once(_on_a_copy(_numpy_put), 3, ANY, apart=(1, "i"))
def put(
    a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True
) -> Array:
    """Return `a` with the values `v`, repeated as needed, at the flat indices `ind`."""
    x, index = _updated("put", a, inplace), ravel(integer_array(ind, "put"))
    index, mode = wrapped(index, x.size, 0, mode)
    return prim.reshape(ravel(x).at[index].set(_cycled(v, index.size), mode=mode), x.shape)


@at_once(_on_a_copy(np.place), 3, ANY, apart=(1, "b"))
def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """Return `arr` with the values `vals`, repeated as needed, in turn where `mask` holds."""
    x, chosen = _updated("place", arr, inplace), as_bool(mask)
    if chosen.size != x.size:
        raise ShapeError(f"place needs a mask of the size of {x.type}, got {chosen.type}.")
    values = take(converted(vals, x.dtype), cumsum(chosen) - 1, mode="wrap")
    return prim.select(prim.reshape(chosen, x.shape), prim.reshape(values, x.shape), x)


@at_once(_on_a_copy(np.put_along_axis), 3, ANY, apart=(1, "i"))
def put_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    inplace: bool = True,
    *,
    mode: str | None = None,
) -> Array:
    """Return `arr` with `values` in the places that `take_along_axis` reads."""
    whole = _updated("put_along_axis", arr, inplace)
    x, key = key_along("put_along_axis", whole, indices, axis)
    return prim.reshape(x.at[key].set(values, mode=mode), whole.shape)


@at_once(_on_a_copy(np.fill_diagonal), 2, ANY)
def fill_diagonal(
    a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True
) -> Array:
    """Return `a` with `val`, repeated as needed, on its main diagonal."""
    x = _updated("fill_diagonal", a, inplace)
    require_axes("fill_diagonal", x, 2)
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ShapeError(f"fill_diagonal needs a matrix or axes of one size, got {x.type}.")
    step = sum(x.shape[-1] ** power for power in range(x.ndim))
    places = range(0, x.size if wrap else min(x.size, step * x.shape[-1]), step)
    flat = ravel(x).at[: places.stop : step].set(_cycled(val, len(places)))
    return prim.reshape(flat, x.shape)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Return vectors of indices or masks, shaped to index every combination of them."""
    vectors = [operand(vector) for vector in args]
    if any(x.ndim != 1 for x in vectors):
        raise ShapeError(f"ix_ needs vectors, got {[x.type for x in vectors]}.")
    vectors = [mask_positions(x)[0] if x.dtype.kind == "b" else x for x in vectors]
    vectors = [x if x.size else cast(x, dtypes.INT64) for x in vectors]
    return tuple(meshgrid(*vectors, sparse=True, indexing="ij"))


def _strides(name: str, shape: Sequence[int], order: str) -> list[int]:
    require_choice(name, "order", order, ("C", "F"))
    return [math.prod(shape[i + 1 :] if order == "C" else shape[:i]) for i in range(len(shape))]


def _is_checked_by_numpy(index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> bool:
    """Return whether NumPy checks what we do. It has more modes, and lets empty arrays pass."""
    is_empty = min(dims) < 1 or not all(x.size for x in index)
    return mode in _RANGE_MODES and order in ("C", "F") and not is_empty


@at_once(np.ravel_multi_index, kinds="i", joins=True, when=_is_checked_by_numpy)
def ravel_multi_index(
    multi_index: ArrayLike, dims: ShapeLike, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Array:
    """Return the flat indices of the elements with these indices along each axis."""
    name, multi_index = "ravel_multi_index", list(multi_index)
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
    """Return the indices along each axis of the elements with these flat indices."""
    name = "unravel_index"
    sizes = checked_shape(name, shape)
    flat = in_range(name, indices, math.prod(sizes), "raise")
    strides = _strides(name, sizes, order)
    return tuple(flat // stride % size for size, stride in zip(sizes, strides, strict=True))


def _triangle_indices(theirs: Any, side: str) -> list[Callable[..., tuple[Array, ...]]]:
    """Make the functions that list a triangle's elements, for a shape and for an array."""
    name = theirs.__name__

    def of_shape(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
        rows, columns = checked_shape(name, (n, n if m is None else m))
        found = theirs(rows, *integers(k), columns)
        return tuple(Concrete(index.astype(INT64, copy=False)) for index in found)

    def of_array(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
        x = operand(arr, borrow=True)
        if x.ndim != 2:
            raise ShapeError(f"{name}_from needs a matrix, got {x.type}.")
        return of_shape(x.shape[0], k, x.shape[1])

    doc = f"Return the rows and columns of the elements on and {side} diagonal `k` of "
    return [
        named(name, doc + "an `n` by `m` matrix.", of_shape),
        named(f"{name}_from", doc + "`arr`.", of_array),
    ]


tril_indices, tril_indices_from = _triangle_indices(np.tril_indices, "below")
triu_indices, triu_indices_from = _triangle_indices(np.triu_indices, "above")


@at_once(lambda n: (np.arange(*checked_shape("diag_indices", (n,))),) * 2, 0)
def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """Return the indices of the main diagonal of an array with `ndim` axes of size `n`."""
    size, count = checked_shape("diag_indices", (n, ndim))
    return (prim.iota(size, INT64),) * count


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """Return `diag_indices` for the shape of `arr`."""
    x = operand(arr, borrow=True)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise ShapeError(f"diag_indices_from needs two or more axes of one size, got {x.type}.")
    return diag_indices(len(x), x.ndim)
