"""Statistics of samples."""

import math
from typing import NamedTuple

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.numpy.arguments import require_choice
from tracer.numpy.cumulative import cummax, cummin
from tracer.numpy.promotion import ArrayLike, as_float, operand

__all__ = ["mode", "rankdata", "sem"]


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _as_rows(a: ArrayLike, axis: int | None) -> Array:
    return tnp.ravel(a) if axis is None else tnp.moveaxis(tnp.atleast_1d(a), axis, -1)


def _runs(rows: Array) -> tuple[Array, Array, Array]:
    """Mark where each run of equal elements starts, and give each element its run's two ends."""
    size, last = rows.shape[-1], rows.ndim - 1
    places, before = tnp.arange(size), tnp.roll(rows, 1, -1)
    is_first = (places == 0) | ((rows != before) & ~(tnp.isnan(rows) & tnp.isnan(before)))
    stops = tnp.where(tnp.roll(is_first, -1, -1), places + 1, size)
    return is_first, cummax(tnp.where(is_first, places, 0), last), cummin(stops, last, reverse=True)


def rankdata(a: ArrayLike, method: str = "average", *, axis: int | None = None) -> Array:
    """Return ranks from 1, as floats. `method` settles ties, and a NaN makes its whole line NaN."""
    require_choice("rankdata", "method", method, ("average", "min", "max", "dense", "ordinal"))
    rows = _as_rows(a, axis)
    order = tnp.argsort(rows, stable=True)
    is_first, starts, stops = _runs(tnp.take_along_axis(rows, order, -1))
    ranks = {
        "average": lambda: (starts + 1 + stops) / 2,
        "min": lambda: starts + 1,
        "max": lambda: stops,
        "dense": lambda: tnp.cumsum(is_first, -1),
        "ordinal": lambda: tnp.cumsum(tnp.ones_like(is_first), -1),
    }[method]()
    ranks = tnp.put_along_axis(as_float(ranks), order, ranks, -1, inplace=False)
    ranks = tnp.where(tnp.any(tnp.isnan(rows), -1, keepdims=True), math.nan, ranks)
    return ranks if axis is None else tnp.moveaxis(ranks, -1, axis)


def mode(a: ArrayLike, axis: int | None = 0, *, keepdims: bool = False) -> ModeResult:
    """Return the least of the commonest values, and how often it comes."""
    rows = tnp.sort(_as_rows(a, axis))
    _, starts, stops = _runs(rows)
    best = tnp.argmax(stops - starts, -1, keepdims=True)
    shape = tnp.sum(tnp.atleast_1d(a), axis, keepdims=keepdims).shape
    return ModeResult(
        *[tnp.reshape(tnp.take_along_axis(x, best, -1), shape) for x in (rows, stops - starts)]
    )


def sem(
    a: ArrayLike,
    axis: int | None = 0,
    ddof: int = 1,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Array:
    """Return the standard error of the mean."""
    require_choice("sem", "nan_policy", nan_policy, ("propagate", "omit"))
    x = operand(a, borrow=True)
    is_counted = ~tnp.isnan(x) | (nan_policy == "propagate")
    spread = (tnp.nanstd if nan_policy == "omit" else tnp.std)(
        x, axis, ddof=ddof, keepdims=keepdims
    )
    return spread / tnp.sqrt(tnp.sum(is_counted, axis, keepdims=keepdims))
