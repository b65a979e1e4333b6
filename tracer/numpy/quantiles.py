"""Medians, quantiles and percentiles."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.sort import sort, take_along
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64
from tracer.core.graph import Shape
from tracer.eager.fast_path import at_once
from tracer.numpy import reductions
from tracer.numpy.arguments import Axes, checked_axes, refuse_out
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand, promote_for
from tracer.numpy.sorting import require
from tracer.primitives.views import other_axes

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

Place = Callable[[Array, Array], Array]
"""From the number of elements and the quantile, to a place among the sorted ones."""


def _plotting(alpha: float, beta: float) -> Place:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _middle(low: Array, high: Array) -> Array:
    return (low + high) / 2


# Those of Hyndman and Fan, "Sample quantiles in statistical packages", and NumPy's older four.
_PICKING: dict[str, Place] = {
    "lower": lambda n, q: prim.floor((n - 1) * q),
    "higher": lambda n, q: prim.ceil((n - 1) * q),
    "nearest": lambda n, q: prim.round((n - 1) * q),
    "inverted_cdf": lambda n, q: prim.ceil(n * q - 1),
    "closest_observation": lambda n, q: prim.round(n * q) - 1,
}
_METHODS = _PICKING | {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: _middle(prim.floor((n - 1) * q), prim.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: _middle(prim.ceil(n * q - 1), prim.floor(n * q)),
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(1 / 2, 1 / 2),
    "weibull": _plotting(0, 0),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
}


def _samples(name: str, x: Array, axis: Axes, keepdims: bool) -> tuple[Array, Shape]:
    """A row for each result, which holds a NaN if nothing else; and the shape of the results."""
    axes = checked_axes(name, axis, x.ndim)
    kept = other_axes(axes, x.ndim)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i in kept]
    count, length = math.prod(shape), math.prod([x.shape[i] for i in axes])
    if not length:
        return prim.full((count, 1), math.nan, as_float(x).dtype), tuple(shape)
    return prim.reshape(prim.transpose(x, (*kept, *axes)), (count, length)), tuple(shape)


def _count(rows: Array, skips_nan: bool) -> Array:
    """How many of each row count, or else 1, as a column."""
    if skips_nan:
        return prim.maximum(reductions.sum(rows == rows, 1, keepdims=True), 1)
    return prim.full((1, 1), rows.shape[1], INT64)


def _ranked(rows: Array, ranks: list[Array], skips_nan: bool) -> list[Array]:
    """The elements of the sorted rows at each matrix of `ranks`, whose one row may serve all."""
    ordered = sort(rows, prim.concatenate(ranks, 1))
    found = [take_along(ordered, prim.broadcast_to(x, (len(rows), x.shape[1]))) for x in ranks]
    if skips_nan or rows.dtype.kind != "f":
        return found
    return [prim.select(reductions.any(rows != rows, 1, keepdims=True), math.nan, x) for x in found]


def _median(name: str, a: ArrayLike, axis: Axes, keepdims: bool, skips_nan: bool) -> Array:
    rows, shape = _samples(name, operand(a, borrow=True), axis, keepdims)
    count = _count(rows, skips_nan)
    low, high = map(as_float, _ranked(rows, [(count - 1) >> 1, count >> 1], skips_nan))
    return prim.reshape(prim.select(prim.equal(count & 1, 1), low, _middle(low, high)), shape)


@at_once(lambda a, axis=None: np.median(a, axis))
def median(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element over `axis`, or the mean of the middle two. It is NaN if any is."""
    refuse_out("median", out)
    return _median("median", a, axis, keepdims, skips_nan=False)


@at_once(lambda a: np.nanmedian(a))
def nanmedian(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The median of the elements that are not NaN."""
    refuse_out("nanmedian", out)
    return _median("nanmedian", a, axis, keepdims, skips_nan=True)


def _quantiles(rows: Array, fractions: Array, method: str, skips_nan: bool) -> Array:
    """A column for each of the float64 `fractions`."""
    count = cast(_count(rows, skips_nan), FLOAT64)
    place = _METHODS[method](count, fractions)
    place = prim.select(place >= 0, prim.minimum(place, count - 1), 0)
    below = cast(place, INT64)
    if method in _PICKING:
        return _ranked(rows, [below], skips_nan)[0]
    above = prim.minimum(below + 1, cast(count, INT64) - 1)
    low, high = _ranked(rows, [below, above], skips_nan)
    gap, share = high - low, cast(place - below, rows.dtype, weak=True)
    # From the nearer end, so that both ends are exact.
    return prim.select(share < 0.5, low + gap * share, high - gap * (1 - share))


def _quantile_function(name: str, whole: int, skips_nan: bool) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Array:
        refuse_out(name, out)
        if method not in _METHODS:
            raise ValueError(f"{name} takes a `method` among {list(_METHODS)}, got {method!r}.")
        x, levels = operand(a, borrow=True), operand(q, borrow=True)
        if method not in _PICKING:
            x = promote_for(x, levels, floating=True)[0]
        fractions = prim.reshape(cast(levels, FLOAT64), (levels.size,)) / whole
        require((fractions >= 0) & (fractions <= 1), f"{name} needs `q` from 0 to {whole}.")
        rows, shape = _samples(name, x, axis, keepdims)
        columns = _quantiles(rows, fractions, method, skips_nan)
        return prim.reshape(prim.transpose(columns, (1, 0)), levels.shape + shape)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"The value with `q` parts in {whole} of the elements below it. The axes of `q` come first."
        + "\n\nElements that are NaN are left out." * skips_nan
    )
    theirs = getattr(np, name)

    def on_a_copy(
        a: Any, q: Any, axis: Axes = None, *, overwrite_input: bool = False, **options: Any
    ) -> Any:
        if skips_nan and (axis is not None or options):
            raise ValueError("Along an axis, NumPy leaves out NaN by a loop in Python.")
        return theirs(a, q, axis, **options)

    return at_once(on_a_copy)(function)


quantile = _quantile_function("quantile", 1, skips_nan=False)
percentile = _quantile_function("percentile", 100, skips_nan=False)
nanquantile = _quantile_function("nanquantile", 1, skips_nan=True)
nanpercentile = _quantile_function("nanpercentile", 100, skips_nan=True)
