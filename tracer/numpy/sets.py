"""Set routines, and `nonzero`. Their lengths depend on values, so `jit` and `vmap` need `size`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.nonzero import true_places
from tracer.algorithms.prefix_sum import cumulate, previous
from tracer.algorithms.sort import sort, take_along
from tracer.control_flow.api import cond
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, UINT64, is_inexact
from tracer.core.errors import ConcretizationError
from tracer.core.tracing import current_trace
from tracer.numpy.arguments import (
    checked_shape,
    flat_or_along,
    named,
    refuse_out,
    require_axes,
    require_choice,
    vector,
)
from tracer.numpy.indexing import take
from tracer.numpy.manipulation import ravel
from tracer.numpy.promotion import ArrayLike, as_bool, converted, operand, promote_exactly
from tracer.numpy.sorting import MOST_COMPARED, comparable, lexsort, searchsorted
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.indexing import over_windows
from tracer.primitives.type_rules import ANY

__all__ = [
    "argwhere",
    "compress",
    "extract",
    "flatnonzero",
    "intersect1d",
    "isin",
    "nonzero",
    "setdiff1d",
    "setxor1d",
    "union1d",
    "unique",
    "unique_all",
    "unique_counts",
    "unique_inverse",
    "unique_values",
]  # fmt: skip


# With fewer elements, a second algorithm is not worth compiling.
_FEWEST = 2**14
_FLAGS_FOR_AN_ELEMENT = 4


class Span(NamedTuple):
    """A run of `length` integers, whose subsets are a flag for each, and so need no sort.

    The flags end with a false one, for all other integers.
    """

    low: Array
    length: int

    def places(self, x: Array) -> Array:
        return prim.convert(prim.minimum(_above(x, self.low), self.length), INT64)

    def flags(self, x: Array) -> Array:
        """Return which of the integers are in a vector."""
        places, clear = self.places(x), prim.full((self.length + 1,), False, bool)
        return prim.scatter(clear, (places < self.length)[:, None], None, [places], (0,))

    def values(self, places: Array) -> Array:
        return prim.convert(places, self.low.dtype) + self.low


def _above(x: Array, low: Array) -> Array:
    """Return `x - low` unsigned, so that it is huge for what lies below."""
    return prim.convert(x, UINT64) - prim.convert(low, UINT64)


def by_flags_or(
    x: Array, work: int, by_flags: Callable[[Span], Any], otherwise: Callable[[], Any]
) -> Any:
    """Call `by_flags` with a span that covers the vector `x`, if a short enough one does.

    `work` counts the elements that would `otherwise` be sorted or searched for.
    """
    if x.dtype.kind not in "iu" or not len(x) or work < _FEWEST or current_trace() is None:
        return otherwise()
    length = _FLAGS_FOR_AN_ELEMENT * work
    low = prim.reduce_min(x, (0,))
    if 256**x.dtype.itemsize <= length:
        return by_flags(Span(low, 256**x.dtype.itemsize))
    fits = _above(prim.reduce_max(x, (0,)), low) < length
    return cond(fits, lambda: by_flags(Span(low, length)), otherwise)


def known_length(name: str, count: Array, option: str = "size") -> int:
    """Return `count` as a Python integer, since the length of a result depends on it."""
    try:
        return int(count)
    except ConcretizationError as error:
        raise ConcretizationError(
            f"The length of what {name} gives depends on values that are not known while tracing."
            f"\nFix it by passing `{option}=` to `tracer.numpy.{name}`."
        ) from error


class _Chosen(NamedTuple):
    """The first places where a vector of bools is true."""

    places: Array
    """They are followed by zeros if there are too few."""
    is_real: Array | None
    """Which are not such zeros. None stands for all."""

    def filled(self, x: Array, fill_value: ArrayLike) -> Array:
        """Put `fill_value` in the rows of `x`, one for each place, that are not real."""
        if self.is_real is None or fill_value is None:
            return x
        filler = prim.broadcast_to(converted(fill_value, x.dtype), x.shape)
        return prim.select(over_windows(self.is_real, x.shape), x, filler)

    def of(self, x: Array, fill_value: ArrayLike) -> Array:
        """Return the chosen rows of `x`. By default the first of them also fills the rest."""
        if self.is_real is None and eager_value(x) is not None:
            return x[self.places]
        if not len(x):
            return self.filled(prim.full((len(self.places), *x.shape[1:]), 0, x.dtype), fill_value)
        places = self.filled(self.places, self.places[:1]) if fill_value is None else self.places
        return self.filled(take(x, places, 0, mode="clip"), fill_value)


def _choose(name: str, mask: Array, size: int | None) -> _Chosen:
    if size is None and (known := eager_value(mask)) is not None:
        return _Chosen(Concrete(known.nonzero()[0]), None)
    ones = prim.convert(mask, INT64)
    wanted = known_length(name, prim.reduce_sum(ones, (0,))) if size is None else size
    (length,) = checked_shape(name, wanted)
    places, count = true_places(mask, length)
    return _Chosen(places, None if size is None else prim.iota(length, INT64) < count)


def _distinct(
    name: str,
    x: Array,
    size: int | None,
    fill_value: ArrayLike,
    flags: Callable[[Span], Array],
    otherwise: Callable[[], Array],
) -> Array:
    """Find distinct values of `x` by their `flags` where that is quicker, or else `otherwise`."""

    def by_flags(span: Span) -> Array:
        chosen = _choose(name, flags(span), size)
        filler = span.values(chosen.places[:1]) if fill_value is None else fill_value
        return chosen.filled(span.values(chosen.places), filler)

    return by_flags_or(x, len(x), by_flags, otherwise) if size else otherwise()


def _coordinates(name: str, x: Array, size: int | None, fill_value: Any) -> tuple[Array, ...]:
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * x.ndim
    if len(fills) != x.ndim:
        raise ValueError(f"{name} needs one `fill_value`, or one for each axis of {x.type}.")
    chosen = _choose(name, ravel(x), size)
    rest, found = chosen.places, []
    for length in x.shape[:0:-1]:
        found.append(rest % max(length, 1))
        rest //= max(length, 1)
    return tuple(map(chosen.filled, [rest, *reversed(found)], fills))


@at_once(np.ndarray.nonzero, kinds=ANY)
def nonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = None
) -> tuple[Array, ...]:
    """Return, for each axis, the indices of the elements that are not zero.

    With `size` there are that many: the rest are dropped, or `fill_value` (0) is added.
    """
    x = as_bool(a)
    require_axes("nonzero", x, 1)
    return _coordinates("nonzero", x, size, fill_value)


@at_once(lambda a: a.ravel().nonzero()[0], kinds=ANY)
def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = None) -> Array:
    """Return `nonzero` of the flattened array."""
    return _coordinates("flatnonzero", ravel(as_bool(a)), size, fill_value)[0]


@at_once(np.argwhere, kinds=ANY)
def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = None) -> Array:
    """Return a row of indices for each element that is not zero."""
    x = as_bool(a)
    found = _coordinates("argwhere", x if x.ndim else ravel(x), size, fill_value)
    return prim.concatenate([index[:, None] for index in found], 1)[:, : x.ndim]


def _compress(name: str, mask: Array, x: Array, size: int | None, fill_value: ArrayLike) -> Array:
    mask = vector(name, mask, " as its condition")
    if len(mask) > len(x):
        beyond = prim.iota(len(mask), INT64)
        prim.check(mask & (beyond >= len(x)), beyond, _beyond_error, name, len(x))
    return _choose(name, mask[: len(x)], size).of(x, fill_value)


def _beyond_error(index: int, name: str, length: int) -> IndexError:
    return IndexError(f"{name} cannot choose item {index} of {length}.\nShorten the condition.")


@at_once(lambda mask, a: a.compress(mask), 2, ANY, apart=(0, "b"))
def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    out: None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
) -> Array:
    """Keep the slices along `axis`, or the flattened elements, where `condition` holds."""
    refuse_out("compress", out)
    x, axis = flat_or_along("compress", a, axis)
    rows = _compress("compress", as_bool(condition), prim.move_axis(x, axis, 0), size, fill_value)
    return prim.move_axis(rows, 0, axis)


@at_once(np.extract, 2, ANY, apart=(0, "b"))
def extract(
    condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0
) -> Array:
    """Return `compress` of the flattened arrays."""
    return _compress("extract", ravel(as_bool(condition)), ravel(arr), size, fill_value)


def _is_new(rows: Array, equal_nan: bool = True) -> Array:
    """Return which of the sorted rows differ from the one before."""
    if not len(rows):
        return prim.full((0,), True, bool)
    differs = prim.not_equal(rows[1:], rows[:-1])
    if equal_nan and is_inexact(rows.dtype):
        differs &= rows[:-1] == rows[:-1]
    differs = prim.reduce_max(differs, range(1, rows.ndim))
    return prim.concatenate([prim.full((1,), True, bool), differs], 0)


def _unique_values(
    name: str, x: Array, size: int | None, fill_value: ArrayLike, equal_nan: bool = True
) -> Array:
    def by_sorting() -> Array:
        ordered = sort(x)
        return _choose(name, _is_new(ordered, equal_nan), size).of(ordered, fill_value)

    return _distinct(name, x, size, fill_value, lambda span: span.flags(x), by_sorting)


def _order_of_rows(rows: Array) -> Array:
    width = math.prod(rows.shape[1:])
    if not rows.size:
        return prim.iota(len(rows), INT64)
    columns = prim.transpose(prim.reshape(rows, (len(rows), width)), (1, 0))
    return lexsort(columns[::-1]) if width > 1 else sort(columns[0], indices=True)


@at_once(lambda *args, sorted=True, **options: np.unique(*args, **options), kinds=ANY)
def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
    size: int | None = None,
    fill_value: ArrayLike = None,
) -> Any:
    """Return the distinct elements, or slices along `axis`, which are always sorted.

    After them come, if asked for, where each first occurs, which of them each element is, and how
    many there are of each. `size` drops the last ones, or adds `fill_value` or else the least.
    """
    x = operand(ar, borrow=True)
    rows, along = flat_or_along("unique", x, axis)
    rows = prim.move_axis(rows, along, 0)
    if rows.ndim == 1 and not (return_index or return_inverse or return_counts):
        return _unique_values("unique", rows, size, fill_value, equal_nan)
    if return_index or return_inverse or rows.ndim > 1:
        order = _order_of_rows(rows)
        rows = take(rows, order, 0, mode="clip")
    else:
        rows = sort(rows)
    is_new = _is_new(rows, equal_nan and rows.ndim == 1)
    chosen = _choose("unique", is_new, size)
    results = [prim.move_axis(chosen.of(rows, fill_value), 0, along)]
    if return_index:
        results.append(chosen.of(order, None))
    if return_inverse:
        groups = cumulate(prim.convert(is_new, INT64), combine="add", axis=0) - 1
        blank = prim.zeros(order.type)
        inverse = prim.scatter(blank, groups[:, None], None, [order], (0,), None, True)
        results.append(prim.reshape(inverse, x.shape) if axis is None else inverse)
    if return_counts:
        bounds = chosen if size is None else _choose("unique", is_new, size + 1)
        starts = bounds.filled(bounds.places, len(rows))
        counts = previous(starts, len(rows), 0, reverse=True) - starts if len(starts) else starts
        results.append(counts[:size])
    return tuple(results) if results[1:] else results[0]


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _standard(name: str, result: Callable[..., Any] | None, *wanted: bool) -> Callable[..., Any]:
    def function(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike = None) -> Any:
        options = {} if size is None else {"size": size, "fill_value": fill_value}
        found = unique(x, *wanted, equal_nan=False, **options)
        return result(*found) if result else found

    return named(name, "Do as `unique` does, but count each NaN as distinct.", function)


unique_all = _standard("unique_all", UniqueAllResult, True, True, True)
unique_counts = _standard("unique_counts", UniqueCountsResult, False, False, True)
unique_inverse = _standard("unique_inverse", UniqueInverseResult, False, True)
unique_values = _standard("unique_values", None)


def _equal(a: Array, b: Array) -> Array:
    return prim.equal(comparable(a, b), comparable(b, a))


def _are_integers(a: Array, b: Array) -> bool:
    """Return whether one integer dtype holds both, so that their differences mean something."""
    return np.promote_types(a.dtype, b.dtype).kind in "iu"


def _find(x: Array, ordered: Array) -> tuple[Array, Array]:
    """Return whether each element is in a sorted vector, and where it first is if so."""
    if not len(ordered):
        return prim.full(x.shape, False, bool), prim.full(x.shape, 0, INT64)
    places = prim.minimum(searchsorted(ordered, x), len(ordered) - 1)
    return _equal(take(ordered, places, mode="clip"), x), places


@at_once(np.isin, 2, ANY)
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: str | None = None,
    method: str = "auto",
) -> Array:
    """Return whether each element equals one of `test_elements`. The hints change nothing."""
    require_choice("isin", "kind", kind, (None, "sort", "table"))
    x, tests = operand(element, borrow=True), ravel(test_elements)
    if len(tests) <= MOST_COMPARED:
        column = prim.reshape(tests, (len(tests), *[1] * x.ndim))
        found = prim.reduce_max(_equal(column, x), (0,))
    else:
        found = by_flags_or(
            tests,
            x.size + len(tests) if _are_integers(x, tests) else 0,
            lambda span: take(span.flags(tests), span.places(x), mode="clip"),
            lambda: _find(x, sort(tests))[0],
        )
    return ~found if invert else found


def _flat_pair(ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [ravel(x) for x in promote_exactly(ar1, ar2)]


@at_once(np.union1d, 2, ANY)
def union1d(
    ar1: ArrayLike, ar2: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = None
) -> Array:
    """Return the sorted values that are in either array."""
    return _unique_values("union1d", prim.concatenate(_flat_pair(ar1, ar2), 0), size, fill_value)


@at_once(np.intersect1d, 2, ANY)
def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike = None,
) -> Any:
    """Find the sorted values that are in both arrays, and if asked where each first is in each."""
    x, y = _flat_pair(ar1, ar2)

    def by_sorting() -> Any:
        ordered = sort(x)
        is_shared, places = _find(ordered, sort(y))
        chosen = _choose("intersect1d", is_shared & _is_new(ordered), size)
        values = chosen.of(ordered, fill_value)
        if not return_indices:
            return values
        in_y = take_along(sort(y, indices=True), places) if len(y) else places
        return values, chosen.of(sort(x, indices=True), len(x)), chosen.of(in_y, len(y))

    def flags(span: Span) -> Array:
        return span.flags(x) & span.flags(y)

    if return_indices:
        return by_sorting()
    return _distinct("intersect1d", x, size, fill_value, flags, by_sorting)


@at_once(np.setdiff1d, 2, ANY)
def setdiff1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike = None,
) -> Array:
    """Find the values of `ar1` that `ar2` lacks: sorted, or as they come if `assume_unique`."""
    x, y = ravel(ar1), ravel(ar2)

    def by_sorting() -> Array:
        ordered = x if assume_unique else sort(x)
        is_kept = isin(ordered, y, invert=True)
        is_kept = is_kept if assume_unique else is_kept & _is_new(ordered)
        return _choose("setdiff1d", is_kept, size).of(ordered, fill_value)

    def flags(span: Span) -> Array:
        return span.flags(x) & ~span.flags(y)

    if assume_unique or not _are_integers(x, y):
        return by_sorting()
    return _distinct("setdiff1d", x, size, fill_value, flags, by_sorting)


def setxor1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike = None,
) -> Array:
    """Return the sorted values that are in just one of the arrays."""
    x, y = _flat_pair(ar1, ar2)
    both = sort(prim.concatenate([x, y], 0))
    is_kept = ~(isin(both, x) & isin(both, y)) & _is_new(both)
    return _choose("setxor1d", is_kept, size).of(both, fill_value)
