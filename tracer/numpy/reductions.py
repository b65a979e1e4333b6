"""Reductions over axes: sums, extremes and moments, with NaN or without."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import is_inexact, real_of
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, named, refuse, refuse_out
from tracer.numpy.creation import array
from tracer.numpy.elementwise import (
    add,
    divide,
    maximum,
    minimum,
    multiply,
    square,
    subtract,
)
from tracer.numpy.logic import isnan, logical_and, logical_not
from tracer.numpy.promotion import (
    ArrayLike,
    as_bool,
    as_inexact,
    cast,
    converted,
    operand,
    owned,
)
from tracer.numpy.spectra import sum_over_spectrum
from tracer.primitives import norms
from tracer.primitives.fast_path import at_once
from tracer.primitives.reductions import SHORT_SUM, extremes
from tracer.primitives.type_rules import ANY, FLOATS, NUMBERS

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min",
    "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


Reducer = Callable[[Array, tuple[int, ...]], Array]
Reduction = Callable[..., Array]

_SEARCHED_BLOCK = 1024


def _numpy_reduction(reduce: Callable[..., Any], *, adds: bool = False) -> Callable[..., Any]:
    """Return NumPy's `reduce` for the fast path, which raises where its result is not ours."""

    def function(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if axis is not None and not a.ndim:
            raise ValueError("Only NumPy lets a scalar have an axis.")
        if adds and a.size > SHORT_SUM and dtypes.real_of(a.dtype) is dtypes.FLOAT32:
            # NumPy adds the terms in pairs only along memory.
            is_pairwise = axis in (None, -1, a.ndim - 1) and a.flags.c_contiguous
            if not is_pairwise and (type(axis) is not int or a.shape[axis] > SHORT_SUM):
                raise ValueError("A running total would lose digits.")
        return reduce(a, axis, keepdims=keepdims)

    return function


numpy_sum = _numpy_reduction(np.add.reduce, adds=True)


def _axes(name: str, x: Array, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return (checked_axis(name, axis, x.ndim),)
    return tuple(sorted(checked_axes(name, axis, x.ndim)))


def _mask(x: Array, where: ArrayLike) -> Array:
    return prim.broadcast_to(as_bool(where), x.shape)


def _reduce(
    reducer: Reducer,
    x: Array,
    axes: tuple[int, ...],
    keepdims: bool,
    where: ArrayLike = None,
    identity: ArrayLike = None,
) -> Array:
    if where is not None:
        x = prim.select(_mask(x, where), x, array(identity, x.dtype).with_weak(x.weak))
    return with_kept_axes(reducer(x, axes) if axes else owned(x), x, axes, keepdims)


def with_kept_axes(result: Array, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    """Return a reduction of `x` over `axes`, with a size of 1 for each of those if `keepdims`."""
    if keepdims:
        return prim.reshape(result, tuple([1 if i in axes else n for i, n in enumerate(x.shape)]))
    return result


def accumulator(a: ArrayLike, dtype: Any) -> Array:
    """Convert `a` to the dtype of its sum: small integers and bools widen, so as not to wrap."""
    x = operand(a, borrow=True)
    if dtype is not None:
        return cast(x, dtypes.canonical(dtype))
    if is_inexact(x.dtype):
        return x
    return cast(x, dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64, x.weak)


def without_nan(a: ArrayLike, value: ArrayLike) -> Array:
    """Return a borrowed operand with `value` for each NaN."""
    x = operand(a, borrow=True)
    return prim.select(isnan(x), value, x) if is_inexact(x.dtype) else x


def _present(a: ArrayLike, chosen: ArrayLike) -> Array:
    is_number = logical_not(isnan(a))
    return is_number if chosen is None else logical_and(is_number, chosen)


def _sum(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Array:
    if where is None and x.ndim - 1 in axes and (totals := sum_over_spectrum(x)) is not None:
        return with_kept_axes(prim.reduce_sum(totals, axes[:-1]), x, axes, keepdims)
    reducer = prim.reduce_max if x.dtype.kind == "b" else prim.reduce_sum
    return _reduce(reducer, x, axes, keepdims, where, 0)


def _prod(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Array:
    reducer = prim.reduce_min if x.dtype.kind == "b" else prim.reduce_prod
    return _reduce(reducer, x, axes, keepdims, where, 1)


def _total(name: str, theirs: Any, *, adds: bool, skips_nan: bool = False) -> Reduction:
    """Make a sum or a product."""
    reduce, combine, noun = (_sum, add, "sum") if adds else (_prod, multiply, "product")

    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Array:
        refuse_out(name, out)
        x = accumulator(without_nan(a, 0 if adds else 1) if skips_nan else a, dtype)
        total = reduce(x, _axes(name, x, axis), keepdims, where)
        return total if initial is None else combine(total, array(initial, x.dtype))

    doc = f"Return the {noun} over `axis`, by default over all axes."
    return _published(name, doc, function, _numpy_reduction(theirs, adds=adds), skips_nan)


def _published(
    name: str, doc: str, function: Reduction, theirs: Any, skips_nan: bool, kinds: str = ANY
) -> Reduction:
    """Name a generated reduction, and put the fast path before it."""
    doc += "\n\nElements that are NaN are left out." * skips_nan
    return at_once(theirs, kinds=FLOATS if skips_nan else kinds)(named(name, doc, function))


sum = _total("sum", np.add.reduce, adds=True)
prod = _total("prod", np.multiply.reduce, adds=False)
nansum = _total("nansum", np.nansum, adds=True, skips_nan=True)
nanprod = _total("nanprod", np.nanprod, adds=False, skips_nan=True)


def _require_elements(name: str, x: Array, axes: tuple[int, ...], advice: str = "") -> None:
    if 0 in x.shape and builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{name} needs at least one element, got axes {axes} of {x.type}.{advice}")


def _loser(x: Array, greatest: bool) -> Any:
    """Return the value that loses every comparison in a search for the `greatest` or the least."""
    return extremes(x.dtype)[0 if greatest else 1]


def _extreme(name: str, theirs: np.ufunc, *, greatest: bool, skips_nan: bool = False) -> Reduction:
    """Make a maximum or a minimum."""
    reducer, combine = (prim.reduce_max, maximum) if greatest else (prim.reduce_min, minimum)

    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Array:
        refuse_out(name, out)
        given = operand(a, borrow=True)
        x = without_nan(given, _loser(given, greatest)) if skips_nan else given
        axes = _axes(name, x, axis)
        if initial is not None:
            start = array(initial, x.dtype).with_weak(x.weak)
            return combine(_reduce(reducer, x, axes, keepdims, where, _loser(x, greatest)), start)
        if where is not None:
            raise ValueError(f"{name} needs `initial` beside `where`, in case nothing is chosen.")
        _require_elements(name, x, axes, "\nPass `initial`, the result for no elements.")
        found = _reduce(reducer, x, axes, keepdims)
        if skips_nan and is_inexact(x.dtype):
            return prim.select(all(isnan(given), axis, None, keepdims), np.nan, found)
        return found

    how_many = "every" if skips_nan else "any"
    doc = f"Return the {combine.__name__} over `axis`, which is NaN if {how_many} element is."
    return _published(name, doc, function, _numpy_reduction(theirs.reduce), skips_nan)


max = amax = _extreme("max", np.maximum, greatest=True)
min = amin = _extreme("min", np.minimum, greatest=False)
nanmax = _extreme("nanmax", np.fmax, greatest=True, skips_nan=True)
nanmin = _extreme("nanmin", np.fmin, greatest=False, skips_nan=True)


def _quantifier(name: str, theirs: np.ufunc, reducer: Reducer, noun: str) -> Reduction:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: ArrayLike = None,
    ) -> Array:
        refuse_out(name, out)
        x = as_bool(a)
        return _reduce(reducer, x, _axes(name, x, axis), keepdims, where, theirs.identity)

    doc = f"Return whether {noun} element along `axis` differs from zero."
    return _published(name, doc, function, _numpy_reduction(theirs.reduce), False)


any = _quantifier("any", np.logical_or, prim.reduce_max, "some")
all = _quantifier("all", np.logical_and, prim.reduce_min, "every")


@at_once(_numpy_reduction(np.count_nonzero), kinds=ANY)
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Count the elements along `axis` that are not zero."""
    return sum(as_bool(a), axis, keepdims=keepdims)


def _first_extreme(
    name: str, reducer: Reducer, a: ArrayLike, axis: int | None, keepdims: bool
) -> Array:
    """Return the index of the first element that equals the extreme, or is NaN."""
    x = operand(a, borrow=True)
    if axis is None:
        index = _first_extreme(name, reducer, prim.reshape(x, (x.size,)), 0, False)
        return prim.reshape(index, (1,) * x.ndim) if keepdims else index
    axis = checked_axis(name, axis, x.ndim)
    _require_elements(name, x, (axis,))
    if x.ndim == 1 and len(x) >= 64 * _SEARCHED_BLOCK:
        # One pass finds each block's extreme, and then only the best block is searched.
        count, last = len(x) // _SEARCHED_BLOCK, len(x) - _SEARCHED_BLOCK
        blocks = prim.reshape(x[: count * _SEARCHED_BLOCK], (count, _SEARCHED_BLOCK))
        peaks = prim.concatenate([reducer(y, (1,)) for y in (blocks, x[None, last:])], 0)
        start = _first_extreme(name, reducer, peaks, 0, False) * _SEARCHED_BLOCK
        start = prim.minimum(start, last)
        block = prim.gather(x, [start], (0,), (_SEARCHED_BLOCK,))
        return start + _first_extreme(name, reducer, block, 0, keepdims)
    found = prim.equal(x, _reduce(reducer, x, (axis,), keepdims=True))
    if is_inexact(x.dtype):
        found = prim.bitwise_or(found, isnan(x))
    size = x.shape[axis]
    # A vector holds twice as many of the narrower integers.
    places = prim.iota(size, dtypes.INT32 if size < 2**31 else dtypes.INT64)
    candidates = prim.select(found, prim.broadcast(places, x.shape, (axis,)), size - 1)
    return cast(_reduce(prim.reduce_min, candidates, (axis,), keepdims), dtypes.INT64)


@at_once(_numpy_reduction(np.ndarray.argmax), kinds=ANY)
def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool = False
) -> Array:
    """Find the index of the first maximum, or first NaN, along `axis` or in the flattened `a`."""
    refuse_out("argmax", out)
    return _first_extreme("argmax", prim.reduce_max, a, axis, keepdims)


@at_once(_numpy_reduction(np.ndarray.argmin), kinds=ANY)
def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool = False
) -> Array:
    """Find the index of the first minimum, or first NaN, along `axis` or in the flattened `a`."""
    refuse_out("argmin", out)
    return _first_extreme("argmin", prim.reduce_min, a, axis, keepdims)


def _count(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Any:
    if where is None:
        return math.prod([x.shape[axis] for axis in axes])
    return sum(_mask(x, where), axes, keepdims=keepdims)


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Array:
    total = sum(x, axes, x.dtype, keepdims=keepdims, where=where).with_weak(x.weak)
    return cast(divide(total, _count(x, axes, keepdims, where)), x.dtype, x.weak)


def _average(name: str, theirs: Any, *, skips_nan: bool = False) -> Reduction:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        *,
        where: ArrayLike = None,
    ) -> Array:
        refuse_out(name, out)
        where = _present(a, where) if skips_nan else where
        x = as_inexact(a) if dtype is None else accumulator(a, dtype)
        return _mean(x, _axes(name, x, axis), keepdims, where)

    doc = "Return the average over `axis`, by default over all axes."
    return _published(name, doc, function, _numpy_reduction(theirs, adds=True), skips_nan, FLOATS)


mean = _average("mean", np.ndarray.mean)
nanmean = _average("nanmean", np.nanmean, skips_nan=True)


def _spread(name: str, theirs: Any, *, root: bool, skips_nan: bool = False) -> Reduction:
    """Make a variance, or its `root`."""

    def function(
        a: ArrayLike,
        axis: Axes = None,
        dtype: Any = None,
        out: None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: ArrayLike = None,
        mean: ArrayLike = None,
        correction: float | None = None,
    ) -> Array:
        refuse_out(name, out)
        if correction is not None and ddof:
            raise ValueError(f"{name} takes `ddof` or `correction`, which are the same, got both.")
        if skips_nan:
            a, where = without_nan(a, 0), _present(a, where)
        x = as_inexact(a) if dtype is None else accumulator(a, dtype)
        if not is_inexact(x.dtype):
            raise TypeError(f"var and std compute in a float dtype, got dtype={x.dtype}.")
        axes = _axes(name, x, axis)
        centre = _mean(x, axes, True, where) if mean is None else operand(mean)
        offsets = subtract(x, prim.broadcast_to(cast(centre, x.dtype, x.weak), x.shape))
        offsets = offsets if where is None else prim.select(_mask(x, where), offsets, 0)
        freedom = _count(x, axes, False, where) - (correction or ddof)
        freedom = maximum(freedom, 0) if isinstance(freedom, Array) else builtins.max(freedom, 0)
        if skips_nan and root:
            freedom = prim.select(freedom > 0, converted(freedom, real_of(x.dtype)), np.nan)
        if root:
            shape = [size for along, size in enumerate(x.shape) if along not in axes]
            divisor = prim.broadcast_to(converted(freedom, real_of(x.dtype)), shape)
            spread = norms.norm(prim.parts_of(offsets), axes, divisor, rescales=False)
        else:
            squares = functools.reduce(add, map(square, prim.parts_of(offsets)))
            spread = divide(sum(squares, axes), freedom)
            spread = prim.select(freedom > 0, spread, np.nan) if skips_nan else spread
        return with_kept_axes(spread, x, axes, keepdims)

    doc = (
        f"Return the {'standard deviation' if root else 'variance'} over `axis`.\n\n"
        "The squared distances from the mean are divided by their number less `ddof`, or\n"
        "`correction`, its other name. A `mean` that is known already has `keepdims` form."
    )
    return _published(name, doc, function, _numpy_reduction(theirs, adds=True), skips_nan, FLOATS)


var = _spread("var", np.ndarray.var, root=False)
std = _spread("std", np.ndarray.std, root=True)
nanvar = _spread("nanvar", np.nanvar, root=False, skips_nan=True)
nanstd = _spread("nanstd", np.nanstd, root=True, skips_nan=True)


@at_once(np.ptp, kinds=NUMBERS)
def ptp(a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False) -> Array:
    """Return the maximum less the minimum over `axis`."""
    refuse_out("ptp", out)
    return subtract(max(a, axis, None, keepdims), min(a, axis, None, keepdims))


def _nan_first_extreme(search: Reduction, theirs: Any, *, greatest: bool) -> Reduction:
    name = f"nan{search.__name__}"

    def function(
        a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
    ) -> Array:
        x = operand(a, borrow=True)
        index = search(without_nan(x, _loser(x, greatest)), axis, out, keepdims)
        message = f"{name} needs an element that is not NaN, got a slice of NaN alone."
        refuse(all(isnan(x), axis, None, keepdims), index, message)
        return index

    doc = f"Return the index that `{search.__name__}` would, or raise if every element is NaN."
    return _published(name, doc, function, _numpy_reduction(theirs), True)


nanargmax = _nan_first_extreme(argmax, np.nanargmax, greatest=True)
nanargmin = _nan_first_extreme(argmin, np.nanargmin, greatest=False)
