"""Counting how many elements fall in each bin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.sort import take_along
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import FLOAT64, INT64
from tracer.core.errors import DTypeError, ShapeError
from tracer.eager.fast_path import at_once
from tracer.numpy import reductions
from tracer.numpy.arguments import checked_shape
from tracer.numpy.comparison import isfinite
from tracer.numpy.creation import linspace
from tracer.numpy.promotion import SEQUENCES, ArrayLike, cast, converted, operand
from tracer.numpy.sets import known_length
from tracer.numpy.shapes import ravel
from tracer.numpy.sorting import MOST_COMPARED, comparable, require, searchsorted
from tracer.primitives.type_rules import describe, eager_value

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges"]


def _tally(bins: Array, length: int, weights: Array | None) -> Array:
    """The count or weight in each of `length` bins, without those that come in bin `length`."""
    if weights is None:
        weights = prim.full(bins.shape, 1, INT64)
    # A float32 total would stop growing.
    wide = cast(weights, FLOAT64 if weights.dtype.kind == "f" else INT64)
    totals = prim.full((length + 1,), 0, wide.dtype)
    totals = prim.scatter(totals, prim.reshape(wide, (wide.size, 1)), None, [bins], (0,), "add")
    return cast(totals[:length], weights.dtype)


def _weights(name: str, weights: ArrayLike, x: Array) -> Array | None:
    if weights is None:
        return None
    found = operand(weights, borrow=True)
    if found.shape != x.shape:
        raise ShapeError(f"{name} needs a weight for each element of {x.type}, got {found.type}.")
    return ravel(found)


def _float(x: Array) -> Array:
    return x if x.dtype.kind == "f" else cast(x, FLOAT64)


@at_once(np.bincount, kinds="biu")
def bincount(
    x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """How often each integer from 0 to the greatest occurs, or the sum of its `weights`.

    `jit` and `vmap` need the result's `length`, and then larger integers are left out.
    """
    values = operand(x, borrow=True)
    if values.dtype.kind == "f" and values.size:
        raise DTypeError(f"bincount needs integers, got {values.type}.\nUse `histogram`.")
    if values.ndim != 1:
        raise ShapeError(f"bincount needs a vector, got {values.type}.\nFlatten it with `ravel`.")
    bins, shares = cast(values, INT64), _weights("bincount", weights, values)
    require(bins >= 0, "bincount needs integers that are not negative.")
    (least,) = checked_shape("bincount", minlength)
    if length is None:
        length = max(
            known_length("bincount", reductions.max(bins, initial=-1), "length") + 1, least
        )
    (length,) = checked_shape("bincount", length)
    bins = prim.minimum(prim.maximum(bins, 0), length)
    return _tally(bins, length, None if shares is None else _float(shares))


def _edges(name: str, x: Array, bins: Any, limits: Any) -> Array:
    if isinstance(bins, str):
        if (values := eager_value(x)) is None:
            raise NotImplementedError(
                f"{name} takes the rule bins={bins!r} only for a host array outside any transform."
                "\nPass the number of bins, or their edges."
            )
        return Concrete(np.histogram_bin_edges(values, bins, limits))
    edges = operand(bins)
    if edges.ndim == 1 and edges.size:
        require(~(edges[1:] < edges[:-1]), f"{name} needs edges that increase.")
        return edges
    if edges.ndim or checked_shape(name, bins) == (0,):
        raise ValueError(f"{name} needs 1 or more bins, or a vector of edges, got {bins!r:.60}.")
    x = _float(x)
    if limits is None and x.size:
        low, high = reductions.min(x), reductions.max(x)
    else:
        low, high = (converted(limit, FLOAT64) for limit in ((0, 1) if limits is None else limits))
    require(isfinite(low) & isfinite(high) & (low <= high), f"{name} needs a finite, rising range.")
    margin = cast(prim.equal(low, high), low.dtype) / 2
    return linspace(low - margin, high + margin, int(bins) + 1, dtype=x.dtype)


@at_once(np.histogram_bin_edges)
def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike = None
) -> Array:
    """The edges that `histogram` uses."""
    x = operand(a, borrow=True)
    _weights("histogram_bin_edges", weights, x)
    return _edges("histogram_bin_edges", x, bins, range)


def _bin_of(x: Array, edges: Array, are_even: bool) -> Array:
    """Anything outside the edges gets some bin too."""
    last = len(edges) - 2
    if last <= MOST_COMPARED or not are_even:
        return searchsorted(edges[1:-1], x, "right")
    # Rounding can put the estimate in a neighbouring bin.
    estimate = prim.stop_gradient((x - edges[0]) / (edges[-1] - edges[0]) * (last + 1))
    near = cast(prim.select(estimate >= 1, prim.minimum(estimate, last - 1), 1), INT64)
    return near - (x < take_along(edges, near)) + (x >= take_along(edges, near + 1))


def _histogram(
    samples: Sequence[Array],
    edges: Sequence[Array],
    options: Sequence[Any],
    weights: Array | None,
    density: bool | None,
) -> Array:
    """`options` has the argument `bins` from which each of `edges` came."""
    shape = [len(limits) - 1 for limits in edges]
    bins: Any = 0
    is_inside: Any = True
    for x, limits, option in zip(samples, edges, options, strict=True):
        x, limits = comparable(x, limits), comparable(limits, x)
        bins = bins * (len(limits) - 1) + _bin_of(x, limits, isinstance(option, int))
        is_inside &= (limits[0] <= x) & (x <= limits[-1])
    size = math.prod(shape)
    counts = prim.reshape(_tally(prim.select(is_inside, bins, size), size, weights), shape)
    if not density:
        return counts
    shares = cast(counts, FLOAT64) / reductions.sum(counts)
    for axis, limits in enumerate(edges):
        shares /= prim.broadcast(cast(limits[1:] - limits[:-1], FLOAT64), shape, (axis,))
    return cast(shares, np.result_type(*[_float(x).dtype for x in samples]))


@at_once(np.histogram)
def histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array]:
    """The count in each bin, and the bins' edges. Only the last bin holds its upper edge."""
    x = operand(a, borrow=True)
    edges = _edges("histogram", x, bins, range)
    return _histogram(
        [ravel(x)], [edges], [bins], _weights("histogram", weights, x), density
    ), edges


def _numpy_histogram2d(x: Any, y: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
    counts, *edges = np.histogram2d(x, y, *args, **options)
    return counts.astype(x.dtype, copy=False), *edges


@at_once(_numpy_histogram2d, 2)
def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Array, Array, Array]:
    """The counts of points in a grid, as floats, and its edges along `x` and along `y`."""
    samples = [operand(a, borrow=True) for a in (x, y)]
    if samples[0].ndim != 1 or samples[0].shape != samples[1].shape:
        got = describe([a.type for a in samples])
        raise ShapeError(f"histogram2d needs two vectors of one length, got {got}.")
    is_pair = (isinstance(bins, SEQUENCES) or np.ndim(bins)) and len(bins) == 2
    options, ranges = bins if is_pair else [bins] * 2, [None] * 2 if range is None else range
    edges = [_edges("histogram2d", *each) for each in zip(samples, options, ranges, strict=True)]
    shares = _weights("histogram2d", weights, samples[0])
    counts = _histogram(samples, edges, options, shares, density)
    return cast(counts, np.result_type(*[_float(a).dtype for a in samples])), edges[0], edges[1]
