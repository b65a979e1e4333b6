"""`x.at[key]`: reading with options, and making an array that differs from `x` at `key`."""

import functools
from typing import Any, NoReturn

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.numpy import indexing
from tracer.numpy.bounds import checked_mode
from tracer.numpy.keys import Key, is_mask, parse
from tracer.numpy.promotion import ArrayLike, converted, operand
from tracer.numpy.selection import select_elements
from tracer.primitives.indexing import COMBINERS

_COMBINE = {
    "set": None,
    "add": "add",
    "subtract": "add",
    "multiply": "mul",
    "min": "minimum",
    "max": "maximum",
}
_ON_BOOLEANS = {"add": "maximum", "mul": "minimum"}


class At:
    """What `x.at` gives: index it to name some elements of `x`."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> "Elements":
        return Elements(self._array, key)

    def __call__(self, *args: Any) -> NoReturn:
        raise TypeError(
            "`x.at` takes an index in brackets, and then a method.\n"
            "Write `x = x.at[i].set(value)`, or `.add(value)`."
        )

    __setitem__ = __call__

    # Without this, Python would iterate by indexing, and never stop.
    __iter__ = None


class Elements:
    """The elements `x[key]`. Each update gives a new array, of the shape and dtype of `x`.

    Every occurrence of a repeated index takes part, and in `set` the last one wins. An index out of
    range raises an `IndexError`, unless `mode` is "clip", to use the nearest element, or "fill" or
    "drop", which both read `fill_value` and write nothing. `unique_indices` promises that no index
    repeats, which makes gradients cheaper; `indices_are_sorted` is a promise that gains nothing.
    """

    __slots__ = ("_array", "_key")

    def __init__(self, array: Array, key: Any) -> None:
        self._array = array
        self._key = key

    def get(
        self,
        *,
        mode: str | None = None,
        fill_value: ArrayLike = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        return indexing.get(self._array, self._key, mode, fill_value)

    def _update(
        self,
        name: str,
        values: ArrayLike,
        *,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        x, mode = self._array, checked_mode(mode)
        key, updates = parse(x, self._key), _as_updates(name, x, values)
        combine = _COMBINE[name]
        if combine is not None and x.dtype.kind == "b":
            combine = _ON_BOOLEANS.get(combine, combine)
        if (mask := _unknown_mask(x, key, updates)) is not None:
            return prim.select(mask, _combined(x, updates, combine), x).with_weak(x.weak)

        chosen = select_elements(x, key, mode, for_update=True)
        updates = chosen.to_windows(_fitted(name, updates, chosen.shape))
        if x.size == 0 or updates.size == 0:
            return x
        if not chosen.axes:
            return _combined(x, prim.reshape(updates, x.shape), combine).with_weak(x.weak)
        distinct = chosen.distinct or unique_indices
        return prim.scatter(x, updates, chosen.valid, chosen.starts, chosen.axes, combine, distinct)

    set = functools.partialmethod(_update, "set")
    add = functools.partialmethod(_update, "add")
    subtract = functools.partialmethod(_update, "subtract")
    multiply = functools.partialmethod(_update, "multiply")
    min = functools.partialmethod(_update, "min")
    max = functools.partialmethod(_update, "max")


def _as_updates(name: str, x: Array, values: ArrayLike) -> Array:
    given = operand(values)
    kinds = "biuf" if name == "set" else {"b": "b", "f": "biuf"}.get(x.dtype.kind, "biu")
    if given.dtype.kind not in kinds:
        raise DTypeError(
            f"`.at[].{name}` keeps the dtype of {x.type}, which cannot hold {given.type}.\n"
            "Convert one of them with `.astype`."
        )
    updates = converted(values if isinstance(values, int | list | tuple) else given, x.dtype)
    return prim.neg(updates) if name == "subtract" else updates


def _combined(x: Array, updates: Array, combine: str | None) -> Array:
    return updates if combine is None else COMBINERS[combine](x, updates)


def _fitted(name: str, updates: Array, shape: Shape) -> Array:
    """Broadcast as an assignment does, which allows spare leading axes of size 1."""
    spare = max(updates.ndim - len(shape), 0)
    target = (1,) * spare + shape
    sizes = zip(reversed(updates.shape), reversed(target), strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(
            f"`.at[].{name}` needs values that broadcast to the shape {shape} of the chosen "
            f"elements, got {updates.type}."
        )
    return prim.broadcast_to(prim.reshape(updates, updates.shape[spare:]), shape)


def _unknown_mask(x: Array, key: Key, updates: Array) -> Array | None:
    """The key as a mask of all of `x`, if it is one that the host lacks and need not count."""
    partial = [
        (index, axis)
        for index, axis in key.items
        if not (isinstance(index, range) and index == range(x.shape[axis]))
    ]
    if len(partial) != 1:
        return None
    ((mask, axis),) = partial
    if not is_mask(mask) or isinstance(mask, Concrete):
        return None
    after = x.shape[axis + mask.ndim :]
    if updates.ndim > len(after) or np.broadcast_shapes(updates.shape, after) != after:
        return None
    return prim.broadcast(mask, x.shape, range(axis, axis + mask.ndim))
