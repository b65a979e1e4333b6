"""Reading elements: `x[key]`, `take` and `take_along_axis`."""

import math
from typing import Any, NoReturn

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, UINT64
from tracer.core.errors import ShapeError, index_error
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import checked_axis, refuse_out
from tracer.numpy.bounds import checked_mode, safe_start
from tracer.numpy.keys import Key, integer_array, parse
from tracer.numpy.promotion import ArrayLike, cast, converted, operand
from tracer.numpy.selection import select_elements
from tracer.primitives.indexing import over_windows
from tracer.primitives.reductions import extremes
from tracer.primitives.type_rules import ANY, eager_value

__all__ = ["take", "take_along_axis"]

_BASIC = frozenset({int, slice, type(None), type(...)})


def getitem(x: Array, key: Any) -> Array:
    """`x[key]`, as in NumPy."""
    if (values := eager_value(x)) is not None:
        try:
            plain = tuple(map(_plain, key)) if type(key) is tuple else _plain(key)
            return Concrete(np.asarray(values[plain]), x.weak)
        except (IndexError, OverflowError):
            pass  # The long way has the better message.
    return get(x, key)


def _plain(item: Any) -> Any:
    """An item of a key for NumPy's own indexing, which would take a huge uint64 for a negative."""
    if type(item) is Concrete:
        item = item.value
    if type(item) in _BASIC or (type(item) is np.ndarray and item.dtype != UINT64):
        return item
    raise IndexError


def get(x: Array, key: Any, mode: str | None = None, fill_value: ArrayLike = None) -> Array:
    """`x[key]`, with a choice of what an index out of range does."""
    mode, parsed = checked_mode(mode), parse(x, key)
    if fill_value is not None and mode != "drop":
        raise ValueError('`fill_value` is used only with `mode="fill"`.\nPass that as well.')
    fixed = (range, type(None), int) if mode == "raise" else (range, type(None))
    if all(isinstance(item.index, fixed) for item in parsed.items):
        return _view(x, parsed)

    chosen = select_elements(x, parsed, mode)
    if x.size == 0 or 0 in chosen.windows:
        windows = prim.full(chosen.windows, 0, x.dtype)
    elif chosen.axes:
        windows = prim.gather(x, chosen.starts, chosen.axes, chosen.sizes)
    else:
        windows = prim.reshape(x, chosen.windows)
    if chosen.valid is not None:
        valid = over_windows(chosen.valid, chosen.windows)
        windows = prim.select(valid, windows, _filler(x, fill_value))
    return chosen.from_windows(windows).with_weak(x.weak)


def _view(x: Array, key: Key) -> Array:
    """A key of fixed integers, slices and None, as at most one slice and one reshape."""
    ranges: list[range] = []
    shape: list[int] = []
    for index, axis in key.items:
        if isinstance(index, int):
            size = x.shape[axis]
            if not -size <= index < size:
                raise index_error(index, size, axis)
            ranges.append(range(index % size, index % size + 1))
        elif index is None:
            shape.append(1)
        else:
            ranges.append(index)
            shape.append(len(index))
    starts, steps = [chosen.start for chosen in ranges], [chosen.step for chosen in ranges]
    return prim.reshape(prim.slice(x, starts, list(map(len, ranges)), steps), shape)


def _filler(x: Array, fill_value: ArrayLike) -> Array:
    """By default NaN, or the value of the dtype that is farthest from zero."""
    if fill_value is None:
        least, greatest = extremes(x.dtype)
        fill_value = {"f": math.nan, "i": least}.get(x.dtype.kind, greatest)
    filler = converted(fill_value, x.dtype)
    if filler.ndim:
        raise ShapeError(f"`fill_value` must be a scalar, got {filler.type}.")
    return filler


def slice_along(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    """`x[start:stop]` along a non-negative `axis`."""
    return getitem(x, (slice(None),) * axis + (slice(start, stop),))


def setitem(x: Array, key: Any, value: Any) -> NoReturn:
    raise TypeError(
        f"Arrays are immutable, so an item of {x.type} cannot be assigned.\n"
        "Write `x = x.at[i].set(value)` for `x[i] = value`, and `x = x.at[i].add(value)` for `+=`."
    )


@at_once(lambda a, indices, axis=None: a.take(indices, axis), 2, ANY, apart=(1, "i"))
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    *,
    fill_value: ArrayLike = None,
) -> Array:
    """The elements at `indices` along `axis`, or of the flattened array.

    An index out of range raises, unless `mode` is "wrap", "fill", or "clip", which also takes
    every negative index to the first element.
    """
    refuse_out("take", out)
    x, axis = _along("take", a, axis)
    index, mode = wrapped(integer_array(indices, "take"), x.shape[axis], axis, mode)
    return get(x, (slice(None),) * axis + (index,), mode, fill_value)


def wrapped(index: Array, size: int, axis: int, mode: str | None) -> tuple[Array, str | None]:
    """The index and the mode of `x.at` that do what NumPy's "wrap" and "clip" do."""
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
    """For each line of `arr` along `axis`, its elements at the matching line of `indices`."""
    return get(*key_along("take_along_axis", arr, indices, axis), mode, fill_value)


def key_along(
    name: str, arr: ArrayLike, indices: ArrayLike, axis: int | None
) -> tuple[Array, tuple[Array, ...]]:
    """`arr`, flat without an `axis`, and the key that pairs its lines with those of `indices`."""
    x, axis = _along(name, arr, axis)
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


def _range_error(index: int, name: str, size: int) -> ValueError:
    return ValueError(f"{name} needs an index from 0 to {size - 1}, got {index}.")


def in_range(name: str, value: ArrayLike, size: int, mode: str) -> Array:
    """An index in `range(size)`, for the functions that count none from the end."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f'{name} takes the mode "raise", "wrap" or "clip", got {mode!r}.')
    index = cast(integer_array(value, name), INT64)
    if mode == "raise" or not size:
        prim.check((index < 0) | (index >= size), index, _range_error, name, size)
    return index % size if mode == "wrap" else prim.minimum(prim.maximum(index, 0), size - 1)


def _along(name: str, a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    x = operand(a, borrow=True)
    if axis is None:
        return prim.reshape(x, (x.size,)), 0
    return x, checked_axis(name, axis, x.ndim)
