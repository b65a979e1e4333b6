"""Reductions over axes: sums, extremes and moments, with NaN or without, and `logsumexp`."""

import builtins
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, refuse_out
from tracer.numpy.creation import array
from tracer.numpy.logic import isnan, logical_and, logical_not, where
from tracer.numpy.manipulation import expand_dims
from tracer.numpy.mathematical import (
    add,
    divide,
    exp,
    log,
    maximum,
    minimum,
    multiply,
    square,
    subtract,
)
from tracer.numpy.promotion import ArrayLike, as_bool, as_float, cast, converted, operand, owned
from tracer.numpy.spectra import sum_over_spectrum
from tracer.primitives import norms
from tracer.primitives.fast_path import at_once, reduced_at_once
from tracer.primitives.reductions import SHORT_SUM, extremes, finite_peak, peak_of
from tracer.primitives.type_rules import ANY, FLOATS, NUMBERS

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min",
    "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip


Reducer = Callable[[Array, tuple[int, ...]], Array]

_SEARCHED_BLOCK = 1024


def if_accurate(reduce: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's `reduce`, which adds the terms of a float32 sum in pairs only along memory."""

    def function(a: Any, axis: Axes, keepdims: bool) -> Any:
        if a.size > SHORT_SUM and a.dtype is dtypes.FLOAT32:
            is_last = axis is None or axis in (-1, a.ndim - 1)
            if not (is_last and a.flags.c_contiguous) and (
                type(axis) is not int or a.shape[axis] > SHORT_SUM
            ):
                raise ValueError("A running total would lose digits.")
        return reduce(a, axis, keepdims=keepdims)

    return function


numpy_sum = if_accurate(np.add.reduce)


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
    """`a` in the dtype of its sum: small integers and bools widen, so that counts do not wrap."""
    x = operand(a, borrow=True)
    if dtype is not None:
        return cast(x, dtypes.canonical(dtype))
    if x.dtype.kind == "f":
        return x
    return cast(x, dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64, x.weak)


@reduced_at_once(if_accurate(np.add.reduce), ANY)
def sum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The sum over `axis`, by default over all axes."""
    refuse_out("sum", out)
    x = accumulator(a, dtype)
    reducer = prim.reduce_max if x.dtype.kind == "b" else prim.reduce_sum
    axes = _axes("sum", x, axis)
    if where is None and x.ndim - 1 in axes and (totals := sum_over_spectrum(x)) is not None:
        total = with_kept_axes(prim.reduce_sum(totals, axes[:-1]), x, axes, keepdims)
    else:
        total = _reduce(reducer, x, axes, keepdims, where, 0)
    return total if initial is None else add(total, array(initial, x.dtype))


@reduced_at_once(np.multiply.reduce, ANY)
def prod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """The product over `axis`, by default over all axes."""
    refuse_out("prod", out)
    x = accumulator(a, dtype)
    reducer = prim.reduce_min if x.dtype.kind == "b" else prim.reduce_prod
    total = _reduce(reducer, x, _axes("prod", x, axis), keepdims, where, 1)
    return total if initial is None else multiply(total, array(initial, x.dtype))


def _require_elements(name: str, x: Array, axes: tuple[int, ...], advice: str = "") -> None:
    if 0 in x.shape and builtins.any(x.shape[axis] == 0 for axis in axes):
        raise ShapeError(f"{name} needs at least one element, got axes {axes} of {x.type}.{advice}")


def _extreme(
    name: str, reducer: Reducer, combine: Callable[[Array, Array], Array]
) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Array:
        refuse_out(name, out)
        x = operand(a, borrow=True)
        axes = _axes(name, x, axis)
        if initial is not None:
            start = array(initial, x.dtype).with_weak(x.weak)
            least, greatest = extremes(x.dtype)
            identity = least if name == "max" else greatest
            return combine(_reduce(reducer, x, axes, keepdims, where, identity), start)
        if where is not None:
            raise ValueError(f"{name} needs `initial` beside `where`, in case nothing is chosen.")
        _require_elements(name, x, axes, "\nPass `initial`, the result for no elements.")
        return _reduce(reducer, x, axes, keepdims)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {name}imum over `axis`, which is NaN if any element is."
    return reduced_at_once(getattr(np, f"{name}imum").reduce, ANY)(function)


max = amax = _extreme("max", prim.reduce_max, maximum)
min = amin = _extreme("min", prim.reduce_min, minimum)


@reduced_at_once(np.logical_or.reduce, ANY)
def any(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Array:
    """Whether some element along `axis` is not zero."""
    refuse_out("any", out)
    x = as_bool(a)
    return _reduce(prim.reduce_max, x, _axes("any", x, axis), keepdims, where, False)


@reduced_at_once(np.logical_and.reduce, ANY)
def all(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Array:
    """Whether no element along `axis` is zero."""
    refuse_out("all", out)
    x = as_bool(a)
    return _reduce(prim.reduce_min, x, _axes("all", x, axis), keepdims, where, True)


@reduced_at_once(np.count_nonzero, ANY)
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The number of elements along `axis` that are not zero."""
    return sum(as_bool(a), axis, keepdims=keepdims)


def _first_extreme(
    name: str, reducer: Reducer, a: ArrayLike, axis: int | None, keepdims: bool
) -> Array:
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
    if x.dtype.kind == "f":
        found = prim.bitwise_or(found, isnan(x))
    size = x.shape[axis]
    # A vector holds twice as many of the narrower integers.
    places = prim.iota(size, dtypes.INT32 if size < 2**31 else dtypes.INT64)
    candidates = prim.select(found, prim.broadcast(places, x.shape, (axis,)), size - 1)
    return cast(_reduce(prim.reduce_min, candidates, (axis,), keepdims), dtypes.INT64)


@reduced_at_once(np.ndarray.argmax, ANY)
def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool = False
) -> Array:
    """The index of the first maximum, or of the first NaN, along `axis` or in the flattened `a`."""
    refuse_out("argmax", out)
    return _first_extreme("argmax", prim.reduce_max, a, axis, keepdims)


@reduced_at_once(np.ndarray.argmin, ANY)
def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool = False
) -> Array:
    """The index of the first minimum, or of the first NaN, along `axis` or in the flattened `a`."""
    refuse_out("argmin", out)
    return _first_extreme("argmin", prim.reduce_min, a, axis, keepdims)


def _count(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Any:
    if where is None:
        return math.prod([x.shape[axis] for axis in axes])
    return sum(_mask(x, where), axes, keepdims=keepdims)


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool, where: ArrayLike) -> Array:
    total = sum(x, axes, x.dtype, keepdims=keepdims, where=where).with_weak(x.weak)
    return cast(divide(total, _count(x, axes, keepdims, where)), x.dtype, x.weak)


@reduced_at_once(if_accurate(np.ndarray.mean), FLOATS)
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Array:
    """The average over `axis`, by default over all axes."""
    refuse_out("mean", out)
    x = as_float(a) if dtype is None else accumulator(a, dtype)
    return _mean(x, _axes("mean", x, axis), keepdims, where)


@reduced_at_once(if_accurate(np.ndarray.var), FLOATS)
def var(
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
    """The sum of squared distances from the mean, divided by their number less `ddof`.

    `correction` is another name for `ddof`. A `mean` that is known already has `keepdims` form.
    """
    refuse_out("var", out)
    offsets, axes, freedom = deviations(a, axis, dtype, ddof, where, mean, correction)
    variance = divide(sum(square(offsets), axes), freedom)
    return with_kept_axes(variance, offsets, axes, keepdims)


def deviations(
    a: ArrayLike,
    axis: Axes,
    dtype: Any,
    ddof: float,
    where: ArrayLike,
    mean: ArrayLike,
    correction: float | None,
) -> tuple[Array, tuple[int, ...], Any]:
    """Return the offsets from the mean, which are 0 outside `where`, the axes that a variance
    sums them over, and its degrees of freedom."""
    if correction is not None and ddof:
        raise ValueError("var and std take `ddof` or `correction`, which are the same, got both.")
    x = as_float(a) if dtype is None else accumulator(a, dtype)
    if x.dtype.kind != "f":
        raise TypeError(f"var and std compute in a float dtype, got dtype={x.dtype}.")
    axes = _axes("var", x, axis)
    centre = _mean(x, axes, True, where) if mean is None else cast(operand(mean), x.dtype, x.weak)
    offsets = subtract(x, prim.broadcast_to(centre, x.shape))
    offsets = offsets if where is None else prim.select(_mask(x, where), offsets, 0)
    freedom = _count(x, axes, False, where) - (correction or ddof)
    freedom = maximum(freedom, 0) if isinstance(freedom, Array) else builtins.max(freedom, 0)
    return offsets, axes, freedom


def root_mean_square(offsets: Array, axes: tuple[int, ...], freedom: Any, keepdims: bool) -> Array:
    """Return the standard deviation for what `deviations` gives."""
    shape = [size for axis, size in enumerate(offsets.shape) if axis not in axes]
    divisor = prim.broadcast_to(converted(freedom, offsets.dtype), shape)
    spread = norms.norm([offsets], axes, divisor, rescales=False)
    return with_kept_axes(spread, offsets, axes, keepdims)


@reduced_at_once(if_accurate(np.ndarray.std), FLOATS)
def std(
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
    """The square root of `var`."""
    refuse_out("std", out)
    return root_mean_square(*deviations(a, axis, dtype, ddof, where, mean, correction), keepdims)


@at_once(np.ptp, kinds=NUMBERS)
def ptp(a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False) -> Array:
    """The maximum less the minimum over `axis`."""
    refuse_out("ptp", out)
    return subtract(max(a, axis, None, keepdims), min(a, axis, None, keepdims))


def _replaced(a: ArrayLike, value: ArrayLike) -> Array:
    """`a` with `value` for each NaN."""
    x = operand(a, borrow=True)
    return where(isnan(x), value, x) if x.dtype.kind == "f" else x


def _present(a: ArrayLike, chosen: ArrayLike) -> Array:
    is_number = logical_not(isnan(a))
    return is_number if chosen is None else logical_and(is_number, chosen)


@reduced_at_once(if_accurate(np.nansum), FLOATS)
def nansum(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`sum`, leaving out NaN."""
    return sum(_replaced(a, 0), axis, dtype, out, keepdims, initial, where)


@reduced_at_once(np.nanprod, FLOATS)
def nanprod(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike = None,
    where: ArrayLike = None,
) -> Array:
    """`prod`, leaving out NaN."""
    return prod(_replaced(a, 1), axis, dtype, out, keepdims, initial, where)


@reduced_at_once(if_accurate(np.nanmean), FLOATS)
def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = None,
) -> Array:
    """`mean`, leaving out NaN."""
    return mean(a, axis, dtype, out, keepdims, where=_present(a, where))


@reduced_at_once(if_accurate(np.nanvar), FLOATS)
def nanvar(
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
    """`var`, leaving out NaN. It is NaN where no more than `ddof` elements are left."""
    options = {"where": _present(a, where), "mean": mean, "correction": correction}
    variance = var(_replaced(a, 0), axis, dtype, out, ddof, keepdims, **options)
    count = sum(options["where"], axis, keepdims=keepdims)
    return prim.select(count > (correction or ddof), variance, np.nan)


@reduced_at_once(if_accurate(np.nanstd), FLOATS)
def nanstd(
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
    """The square root of `nanvar`."""
    refuse_out("nanstd", out)
    offsets, axes, freedom = deviations(
        _replaced(a, 0), axis, dtype, ddof, _present(a, where), mean, correction
    )
    divisor = prim.select(freedom > 0, cast(freedom, offsets.dtype), np.nan)
    return root_mean_square(offsets, axes, divisor, keepdims)


def _nan_loses(name: str, a: ArrayLike) -> Array:
    """`a` with the value that loses every comparison for each NaN."""
    x = operand(a, borrow=True)
    least, greatest = extremes(x.dtype)
    return _replaced(x, least if name.endswith("max") else greatest)


def _nan_extreme(name: str, ufunc: np.ufunc) -> Any:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike = None,
        where: ArrayLike = None,
    ) -> Array:
        found = globals()[name](_nan_loses(name, a), axis, out, keepdims, initial, where)
        if initial is not None or found.dtype.kind != "f":
            return found
        return prim.select(all(isnan(a), axis, None, keepdims), np.nan, found)

    function.__name__ = function.__qualname__ = f"nan{name}"
    function.__doc__ = f"`{name}`, leaving out NaN. It is NaN where nothing else is left."
    return reduced_at_once(ufunc.reduce, FLOATS)(function)


nanmax = _nan_extreme("max", np.fmax)
nanmin = _nan_extreme("min", np.fmin)


def _nan_first_extreme(name: str) -> Any:
    def function(
        a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
    ) -> Array:
        index: Array = globals()[name](_nan_loses(name, a), axis, out, keepdims)
        prim.check(all(isnan(a), axis, None, keepdims), index, _only_nan, name)
        return index

    function.__name__ = function.__qualname__ = f"nan{name}"
    function.__doc__ = f"`{name}`, leaving out NaN. It raises where nothing else is left."
    return reduced_at_once(getattr(np, f"nan{name}"), FLOATS)(function)


def _only_nan(index: int, name: str) -> ValueError:
    return ValueError(f"nan{name} needs an element that is not NaN, got a slice of NaN alone.")


nanargmax = _nan_first_extreme("argmax")
nanargmin = _nan_first_extreme("argmin")


def _peak(x: Array, axis: Axes) -> Array:
    """`finite_peak`, with the reduced axes kept."""
    axes = sorted(checked_axes("softmax", axis, x.ndim))
    return expand_dims(finite_peak(x, axes), axes)


def logsumexp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(a)))` over `axis`."""
    x = as_float(a)
    axes = sorted(checked_axes("logsumexp", axis, x.ndim))
    peak = expand_dims(peak_of(x, axes), axes)
    # Infinite elements that tie for the peak share the gradient, as they do in `logaddexp`.
    with np.errstate(divide="ignore", over="ignore"):
        total = log(sum(exp(prim.lead(x, peak)), axis, keepdims=keepdims))
    return total + prim.reshape(peak, total.shape)


def _numpy_shifted(x: Any, axis: Axes) -> Any:
    if not x.ndim:
        raise ValueError("Only NumPy lets a scalar have an axis.")
    largest = np.finfo(x.dtype).max
    return x - np.minimum(np.maximum.reduce(x, axis, keepdims=True, initial=-largest), largest)


def _numpy_log_softmax(x: Any, axis: Axes = -1) -> Any:
    shifted = _numpy_shifted(x, axis)
    return shifted - np.log(numpy_sum(np.exp(shifted), axis, True))


def _numpy_softmax(x: Any, axis: Axes = -1) -> Any:
    weights = np.exp(_numpy_shifted(x, axis))
    return weights / numpy_sum(weights, axis, True)


@at_once(_numpy_log_softmax)
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`x - logsumexp(x)` along `axis`."""
    values = as_float(x)
    shifted = values - _peak(values, axis)
    return shifted - log(sum(exp(shifted), axis, keepdims=True))


@at_once(_numpy_softmax)
def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`."""
    values = as_float(x)
    weights = exp(values - _peak(values, axis))
    # Spelt as a quotient, so that the stabilising rewrites recognise `log(softmax(x))`.
    return weights / sum(weights, axis, keepdims=True)
