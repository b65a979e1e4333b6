"""Choosing each element from one of several arrays, and NumPy's assignments as functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import refuse_out, require_axes
from tracer.numpy.comparison import where
from tracer.numpy.creation import arange, array, zeros_like
from tracer.numpy.cumulative import cumsum
from tracer.numpy.indexing import in_range, key_along, take, take_along_axis, wrapped
from tracer.numpy.joining import stack
from tracer.numpy.keys import integer_array
from tracer.numpy.promotion import SEQUENCES, ArrayLike, as_bool, cast, converted, operand, promote
from tracer.numpy.shapes import broadcast_arrays, ravel, with_axes
from tracer.primitives.type_rules import ANY

__all__ = ["choose", "fill_diagonal", "piecewise", "place", "put", "put_along_axis", "select"]

# Up to this many choices, comparing the index with each is quicker than gathering.
_FEW_CHOICES = 8


def select(
    condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0
) -> Array:
    """For each element, the choice whose condition is the first to hold, or else `default`."""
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
    """Each function or constant where its condition is the last to hold, and a further one where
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
    """For each element, that of the choice which `a` names."""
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
    """`values` flattened, and repeated or cut to `size`."""
    flat = ravel(values)
    return flat[:size] if flat.size >= size else take(flat, arange(size), mode="wrap")


def _on_a_copy(write: Callable[..., None]) -> Callable[..., Any]:
    """NumPy's assignment as a function."""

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
    """`a` with the values `v`, repeated as needed, at the flat indices `ind`."""
    x, index = _updated("put", a, inplace), ravel(integer_array(ind, "put"))
    index, mode = wrapped(index, x.size, 0, mode)
    return prim.reshape(ravel(x).at[index].set(_cycled(v, index.size), mode=mode), x.shape)


@at_once(_on_a_copy(np.place), 3, ANY, apart=(1, "b"))
def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """`arr` with the values `vals`, repeated as needed, in turn where `mask` holds."""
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
    """`arr` with `values` in the places that `take_along_axis` reads."""
    whole = _updated("put_along_axis", arr, inplace)
    x, key = key_along("put_along_axis", whole, indices, axis)
    return prim.reshape(x.at[key].set(values, mode=mode), whole.shape)


@at_once(_on_a_copy(np.fill_diagonal), 2, ANY)
def fill_diagonal(
    a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True
) -> Array:
    """`a` with `val`, repeated as needed, on its main diagonal."""
    x = _updated("fill_diagonal", a, inplace)
    require_axes("fill_diagonal", x, 2)
    if x.ndim > 2 and len(set(x.shape)) > 1:
        raise ShapeError(f"fill_diagonal needs a matrix or axes of one size, got {x.type}.")
    step = sum(x.shape[-1] ** power for power in range(x.ndim))
    places = range(0, x.size if wrap else min(x.size, step * x.shape[-1]), step)
    flat = ravel(x).at[: places.stop : step].set(_cycled(val, len(places)))
    return prim.reshape(flat, x.shape)
