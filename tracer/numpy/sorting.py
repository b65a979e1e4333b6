"""Sorting and searching: sorts, partitions, `top_k` and binary search."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms import sort as sorting
from tracer.algorithms.sort import integer_keys, sorted_indices, sorted_values, take_along
from tracer.control_flow import builders
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT32, INT64, canonical, complex_of, is_inexact
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray
from tracer.numpy import reductions
from tracer.numpy.arguments import (
    checked_axis,
    flat_or_along,
    integers,
    named,
    require,
    require_axes,
    require_choice,
    vector,
)
from tracer.numpy.indexing import take
from tracer.numpy.promotion import SEQUENCES, ArrayLike, as_inexact, cast, operand, promoted_type
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.reductions import extremes
from tracer.primitives.type_rules import ANY, describe
from tracer.primitives.views import positions

__all__ = [
    "argpartition",
    "argsort",
    "digitize",
    "lexsort",
    "partition",
    "searchsorted",
    "sort",
    "sort_complex",
]


_SORT_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")
MOST_COMPARED = 32
"""Among so few values it is quicker to compare with each than to bisect."""
_MOST_PICKED_IN_TURN = 8


def _lines(name: str, a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """Return `a` with `axis` last, and where that axis belongs."""
    x, axis = flat_or_along(name, a, axis)
    return prim.move_axis(x, axis, x.ndim - 1), axis


def _restored(x: Array, axis: int) -> Array:
    return prim.move_axis(x, x.ndim - 1, axis)


def _check_options(name: str, kind: Any, kinds: Sequence[Any], order: Any) -> None:
    require_choice(name, "kind", kind, kinds)
    if order is not None:
        raise ValueError(f"{name} cannot take `order`, since arrays have no fields.")


def _along_any_axis(function: Callable[[NumpyArray], NumpyArray]) -> Callable[..., NumpyArray]:
    def along(a: NumpyArray, axis: int = -1, *, stable: bool | None = True) -> NumpyArray:
        if axis == -1 and a.ndim:
            return function(a)
        return function(a.swapaxes(axis, -1)).swapaxes(axis, -1)

    return along


def _opposite(x: Array) -> Array:
    """Return values in the opposite order, except that NaN stays last. Doing it twice undoes it."""
    return prim.neg(x) if is_inexact(x.dtype) else prim.bitwise_not(x)


def _sort(name: str, doc: str, *, indices: bool) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: int | None = -1,
        kind: str | None = None,
        order: None = None,
        *,
        stable: bool | None = True,
        descending: bool = False,
    ) -> Array:
        _check_options(name, kind, _SORT_KINDS, order)
        x = operand(a, borrow=True)
        x, axis = _lines(name, prim.reshape(x, (1,)) if indices and not x.ndim else x, axis)
        result = sorting.sort(_opposite(x) if descending else x, indices=indices)
        return _restored(_opposite(result) if descending and not indices else result, axis)

    doc += " `a` along `axis`, or flattened. The sort is always stable, with NaN last."
    theirs = _along_any_axis(sorted_indices if indices else sorted_values)
    return at_once(theirs, kinds="biuf")(named(name, doc, function))


sort = _sort("sort", "Sort", indices=False)
argsort = _sort("argsort", "Return the indices that sort", indices=True)


def _by_next_key(order: Array, key: Array) -> Array:
    return take_along(order, sorting.sort(take_along(key, order), indices=True))


def _all_lines(name: str, arrays: Sequence[ArrayLike], axis: int) -> tuple[list[Array], int]:
    xs = [operand(a, borrow=True) for a in arrays]
    if len({x.shape for x in xs}) != 1:
        got = describe([x.type for x in xs]) or "none"
        raise ShapeError(f"{name} needs one or more arrays of one shape, got {got}.")
    return [_lines(name, x, axis)[0] for x in xs], checked_axis(name, axis, xs[0].ndim)


def _order_by(keys: Sequence[Array]) -> Array:
    known = [values for values in map(eager_value, keys) if values is not None]
    if len(known) == len(keys) > 1:
        return Concrete(np.lexsort(known))
    return functools.reduce(_by_next_key, keys[1:], sorting.sort(keys[0], indices=True))


@at_once(np.lexsort, kinds=ANY, joins=True, when=lambda keys, axis=-1: keys[0].ndim)
def lexsort(keys: ArrayLike, axis: int = -1) -> Array:
    """Return the indices that sort by the last of `keys`, and break ties by those before it."""
    if isinstance(keys, SEQUENCES):
        lines, axis = _all_lines("lexsort", keys, axis)
        return _restored(_order_by(lines), axis)
    stack = operand(keys, borrow=True)
    require_axes("lexsort", stack, 2)
    axis = checked_axis("lexsort", axis, stack.ndim - 1)

    def key_by_key(rows: Array) -> list[Array]:
        start = positions(rows.shape[1:], rows.ndim - 2)
        found = builders.scan(
            lambda *pair: (_by_next_key(*pair), None), start, rows, len(rows), False
        )
        return [found[0]]

    (order,) = builders.as_one_program(key_by_key, [_lines("lexsort", stack, axis + 1)[0]])
    return _restored(order, axis)


@at_once(_along_any_axis(sorted_values), kinds=ANY)
def lax_sort(operand: Any, dimension: int = -1, is_stable: bool = True, num_keys: int = 1) -> Any:
    """Sort an array, or a tuple of arrays together by the first `num_keys` of them."""
    if not isinstance(operand, tuple | list):
        return lax_sort((operand,), dimension, is_stable, num_keys)[0]
    lines, axis = _all_lines("sort", operand, dimension)
    if not 1 <= num_keys <= len(lines):
        raise ValueError(f"sort needs `num_keys` from 1 to {len(lines)}, got {num_keys}.")
    if len(lines) == 1:
        return (_restored(sorting.sort(lines[0]), axis),)
    order = _order_by(lines[:num_keys][::-1])
    return tuple([_restored(take_along(x, order), axis) for x in lines])


def _partition(name: str, doc: str, theirs: Any, *, indices: bool) -> Callable[..., Array]:
    def function(
        a: ArrayLike, kth: Any, axis: int | None = -1, kind: str = "introselect", order: None = None
    ) -> Array:
        _check_options(name, kind, ("introselect",), order)
        x, axis = _lines(name, a, axis)
        places, length = integers(kth), x.shape[-1]
        if x.size and not all(-length <= place < length for place in places):
            raise ValueError(f"{name} needs `kth` from {-length} to {length - 1}, got {kth}.")
        wanted = Concrete(np.array(places, INT64) % max(length, 1))
        return _restored(sorting.sort(x, wanted, indices=indices), axis)

    doc += " each `kth` element where `sort` does, with none greater before it or less after it."
    return at_once(lambda a, kth: theirs(a, kth), kinds=ANY)(named(name, doc, function))


partition = _partition("partition", "Put", np.partition, indices=False)
argpartition = _partition(
    "argpartition", "Return indices that put", np.ndarray.argpartition, indices=True
)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """Return the `k` greatest elements along `axis`, the greatest first, and their indices.

    NaN is greater than any number, and of equal elements the earlier comes first.
    """
    x, axis = _lines("top_k", operand, axis)
    k = operator.index(k)
    if not 0 <= k <= x.shape[-1]:
        raise ValueError(f"top_k needs a `k` from 0 to {x.shape[-1]}, got {k}.")
    if k and x.size:
        indices = _least(prim.bitwise_not(integer_keys(x)), k)
    else:
        indices = prim.full((*x.shape[:-1], k), 0, INT64)
    return _restored(take_along(x, indices), axis), _restored(indices, axis)


def _least(keys: Array, k: int) -> Array:
    """Return the first `k` indices of a stable sort of integers."""
    *lines, length = keys.shape
    last, greatest = len(lines), extremes(keys.dtype)[1]
    size = 2 ** ((length // k).bit_length() // 2)
    if size >= (16 if k <= _MOST_PICKED_IN_TURN else 4):
        # They lie in the `k` groups whose least keys come first, which one pass finds.
        count = math.ceil(length / size)
        filler = prim.full((*lines, count * size - length), greatest, keys.dtype)
        padded = prim.concatenate([keys, filler], last)
        least = prim.reduce_min(prim.reshape(padded, (*lines, count, size)), (last + 1,))
        starts = prim.reshape(prim.mul(sorting.sort(_least(least, k)), size), (*lines, k, 1))
        places = prim.reshape(prim.add(starts, prim.iota(size, INT64)), (*lines, k * size))
        return take_along(places, _least(take_along(padded, places), k))
    if k > _MOST_PICKED_IN_TURN:
        return prim.slice_axis(sorting.sort(keys, indices=True), last, 0, k)

    def least_of(x: Array) -> Array:
        return prim.reshape(prim.reduce_min(x, (last,)), (*lines, 1))

    place, found = prim.convert(positions(keys.shape, last), INT32), []
    left = prim.full(keys.shape, True, bool)
    for _ in range(k):
        key = least_of(prim.select(left, keys, greatest))
        is_tied = prim.equal(keys, key)
        found.append(least_of(prim.select(left & is_tied, place, length)))
        left = (keys > key) | (is_tied & (place > found[-1]))
    return prim.convert(prim.concatenate(found, last), INT64)


def comparable(x: Array, other: Array) -> Array:
    """Return `x` in the dtype in which NumPy compares it with `other`, which loses the least."""
    return prim.convert(x, canonical(np.promote_types(x.dtype, other.dtype)))


@at_once(lambda a, v, side="left": a.searchsorted(np.asarray(v), side), 2, ANY)
def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike = None,
    *,
    method: str = "scan",
) -> Array:
    """Find where each of `v` would go in the sorted vector `a`, on this `side` of its equals.

    The sizes choose the algorithm, whatever `method` says.
    """
    require_choice("searchsorted", "side", side, ("left", "right"))
    table, values = vector("searchsorted", a, " as `a`"), operand(v, borrow=True)
    if sorter is not None:
        table = take(table, vector("searchsorted", sorter, " as `sorter`"))
        if table.shape != np.shape(a):
            raise ShapeError(f"searchsorted needs a `sorter` as long as `a`, got {len(table)}.")
    known, wanted = eager_value(table), eager_value(values)
    if known is not None and wanted is not None:
        return Concrete(np.asarray(known.searchsorted(wanted, side)))  # type: ignore[call-overload]
    arrays = [prim.stop_gradient(table), prim.stop_gradient(comparable(values, table))]
    return builders.as_one_program(lambda *xs: [_search(*xs, side=side)], arrays)[0]


def _search(table: Array, values: Array, *, side: str) -> Array:
    """Count the items before each value: by binary search, unless the table is short."""

    def is_before(item: Array, value: Array) -> Array:
        item = comparable(item, value)
        if side == "right":
            return (item <= value) | (value != value)
        return ~(value <= item) & (item == item)

    length = len(table)
    if length <= MOST_COMPARED:
        column = prim.reshape(table, (length, *[1] * values.ndim))
        before = prim.convert(is_before(column, values), INT32)
        return prim.convert(prim.reduce_sum(before, (0,)), INT64)

    def advance(count: Array, stride: Array) -> tuple[Array, None]:
        further = prim.minimum(count + stride, length)
        item = prim.reshape(prim.gather(table, [further - 1], (0,), (1,)), values.shape)
        return prim.select(is_before(item, values), further, count), None

    strides = Concrete(2 ** np.arange(length.bit_length())[::-1])
    start = prim.full(values.shape, 0, INT64)
    found: Array = builders.scan(advance, start, strides, len(strides), False)[0]
    return found


@at_once(np.digitize, 2, "biuf")
def digitize(
    x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None
) -> Array:
    """Find each element's bin. With `right`, a bin holds its greater edge, and not its lesser."""
    edges, side = vector("digitize", bins, " as `bins`"), "left" if right else "right"
    promoted_type(x, edges, floating=True)  # This refuses complex numbers.
    falls = reductions.any(edges[1:] < edges[:-1])
    require(~(falls & (edges[1:] > edges[:-1])), "digitize needs `bins` that are in order.")
    found = searchsorted(prim.select(falls, edges[::-1], edges), x, side)
    return prim.select(falls, len(edges) - found, found)


def sort_complex(a: ArrayLike) -> Array:
    """Sort the last axis by real and then by imaginary parts, and return complex numbers."""
    x = as_inexact(sort(a))
    return cast(x, complex_of(x.dtype), x.weak)
