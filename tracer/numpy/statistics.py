"""Statistics: weighted averages, covariances, quantiles and histograms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.sort import sort, take_along
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import FLOAT64, INT64
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.numpy import reductions
from tracer.numpy.arguments import (
    Axes,
    checked_axes,
    checked_shape,
    named,
    refuse,
    refuse_out,
    require,
    require_choice,
    vector,
)
from tracer.numpy.creation import diagonal, full_like, linspace
from tracer.numpy.elementwise import clip, maximum, sqrt
from tracer.numpy.logic import isfinite
from tracer.numpy.manipulation import concatenate, ravel, squeeze, transpose, with_axes
from tracer.numpy.promotion import (
    SEQUENCES,
    ArrayLike,
    as_inexact,
    cast,
    converted,
    operand,
    promote_exactly,
    promote_for,
    promoted_type,
)
from tracer.numpy.sets import known_length
from tracer.numpy.sorting import MOST_COMPARED, comparable, searchsorted
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.products import align
from tracer.primitives.solving import adjoint
from tracer.primitives.type_rules import describe
from tracer.primitives.views import other_axes

__all__ = [
    "average",
    "bincount",
    "corrcoef",
    "cov",
    "histogram",
    "histogram2d",
    "histogram_bin_edges",
    "histogramdd",
    "median",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "percentile",
    "quantile",
]  # fmt: skip


_FEWEST_TO_MIRROR = 256
_ABOUT_NAN = ("\n\nIt is NaN if any element is.", "\n\nElements that are NaN are left out.")


def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """Return the weighted mean over `axis`, and if `returned`, the sum of the weights too."""
    if weights is None:
        mean = reductions.mean(a, axis, keepdims=keepdims)
        count = operand(a, borrow=True).size / max(mean.size, 1)
        return (mean, full_like(mean, count)) if returned else mean
    x, shares = promote_for(a, weights, inexact=True)
    axes = checked_axes("average", axis, x.ndim)
    if shares.shape != x.shape:
        if shares.shape != tuple(x.shape[along] for along in axes):
            raise ShapeError(
                f"average needs weights with the shape of {x.type}, or of its axes {axes}, "
                f"got {shares.type}."
            )
        sizes = [size if along in axes else 1 for along, size in enumerate(x.shape)]
        shares = align(shares, axes, range(x.ndim), sizes)
    total = reductions.sum(shares, axes, keepdims=keepdims)
    mean = reductions.sum(x * shares, axes, keepdims=keepdims) / total
    return (mean, prim.broadcast_to(total, mean.shape)) if returned else mean


def _numpy_cov(m: Any) -> Any:
    """Compute `cov` with NumPy, whose own widens to float64 and allows too few observations."""
    if not (0 < m.ndim <= 2 and m.size and m.shape[-1] > 1):
        raise ValueError("There are no degrees of freedom.")
    centred = m - reductions.numpy_sum(m, -1, keepdims=True) / m.shape[-1]
    return (centred @ centred.T / (m.shape[-1] - 1)).squeeze()


@at_once(_numpy_cov)
def cov(
    m: ArrayLike,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    *,
    dtype: Any = None,
) -> Array:
    """Estimate the covariances of the variables in `m` and `y`: rows if `rowvar`, else columns.

    `fweights` counts each observation, and `aweights` says how far to trust it.
    """
    given = [table for table in (m, y) if table is not None]
    tables = promote_exactly(*given, inexact=True)
    if any(table.ndim > 2 for table in tables):
        raise ShapeError(f"cov needs vectors or matrices, got {[table.type for table in tables]}.")
    x = concatenate([with_axes(table if rowvar else transpose(table), 2) for table in tables])
    if dtype is not None:
        x = as_inexact(cast(x, dtypes.canonical(dtype)))
    narrow = promoted_type(*given, inexact=True) if dtype is None else (x.dtype, x.weak)
    lost = (0 if bias else 1) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = x - reductions.mean(x, 1, keepdims=True)
        return cast(squeeze(_products_of_rows(centred, max(x.shape[1] - lost, 0))), *narrow)

    counts, trust = (_observation_weights(x, given) for given in (fweights, aweights))
    weights = counts * trust
    mean, total = average(x, 1, weights, returned=True, keepdims=True)
    freedom = total - lost * reductions.sum(weights * trust) / total
    centred = x - mean
    return cast(
        squeeze(centred @ adjoint(centred * weights) / maximum(prim.real(freedom), 0)), *narrow
    )


def _products_of_rows(x: Array, divisor: int) -> Array:
    """Return `x @ x.conj().T / divisor`. Of a large one, a quarter is only mirrored."""
    if min(x.shape) < _FEWEST_TO_MIRROR:
        return x @ adjoint(x) / divisor
    a, b = x[: len(x) // 2], x[len(x) // 2 :]
    first, mixed, last = (y @ adjoint(z) / divisor for y, z in ((a, a), (a, b), (b, b)))
    return concatenate([concatenate([first, mixed], 1), concatenate([adjoint(mixed), last], 1)])


def _observation_weights(x: Array, given: ArrayLike) -> Array:
    if given is None:
        return prim.full(x.shape[1:], 1, x.dtype).with_weak(x.weak)
    weights = cast(operand(given), dtypes.real_of(x.dtype), x.weak)
    if weights.shape != x.shape[1:]:
        raise ShapeError(
            f"cov needs a weight for each of {x.shape[1]} observations, got {weights.type}."
        )
    message = "cov needs weights of zero or more, got a negative one at index {}."
    refuse(weights < 0, prim.iota(weights.size, INT64), message)
    return weights


def _numpy_corrcoef(x: Any) -> Any:
    covariances = np.atleast_2d(_numpy_cov(x))
    deviations = np.sqrt(covariances.diagonal())
    ratios = covariances / deviations[:, None] / deviations
    return (ratios + (ratios.clip(-1, 1) - ratios)).squeeze()


@at_once(_numpy_corrcoef)
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Return Pearson's correlations of the variables in `x` and `y`, arranged as for `cov`."""
    given = [table for table in (x, y) if table is not None]
    first, *second = promote_exactly(*given, inexact=True)
    covariances = with_axes(cov(first, second[0] if second else None, rowvar, dtype=dtype), 2)
    deviations = sqrt(prim.real(diagonal(covariances)))
    ratios = covariances / deviations[:, None] / deviations
    # Clipping mends only rounding, so it has no part in the derivative.
    clipped = prim.by_parts(lambda part: clip(part, -1, 1), ratios)
    result = squeeze(ratios + prim.stop_gradient(clipped - ratios))
    return cast(result, *promoted_type(*given, inexact=True)) if dtype is None else result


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
    """Return a row of samples for each result, with a NaN if none, and the results' shape."""
    axes = checked_axes(name, axis, x.ndim)
    kept = other_axes(axes, x.ndim)
    shape = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i in kept]
    count, length = math.prod(shape), math.prod([x.shape[i] for i in axes])
    if not length:
        return prim.full((count, 1), math.nan, as_inexact(x).dtype), tuple(shape)
    return prim.reshape(prim.transpose(x, (*kept, *axes)), (count, length)), tuple(shape)


def _count(rows: Array, skips_nan: bool) -> Array:
    """Return how many of each row count, or else 1, as a column."""
    if skips_nan:
        return prim.maximum(reductions.sum(rows == rows, 1, keepdims=True), 1)
    return prim.full((1, 1), rows.shape[1], INT64)


def _ranked(rows: Array, ranks: list[Array], skips_nan: bool) -> list[Array]:
    """Take the elements of the sorted rows at each matrix of `ranks`. One row may serve all."""
    ordered = sort(rows, prim.concatenate(ranks, 1))
    found = [take_along(ordered, prim.broadcast_to(x, (len(rows), x.shape[1]))) for x in ranks]
    if skips_nan or rows.dtype.kind != "f":
        return found
    return [prim.select(reductions.any(rows != rows, 1, keepdims=True), math.nan, x) for x in found]


def _median(name: str, theirs: Any, skips_nan: bool) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Axes = None,
        out: None = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Array:
        refuse_out(name, out)
        rows, shape = _samples(name, operand(a, borrow=True), axis, keepdims)
        count = _count(rows, skips_nan)
        low, high = map(as_inexact, _ranked(rows, [(count - 1) >> 1, count >> 1], skips_nan))
        return prim.reshape(prim.select(prim.equal(count & 1, 1), low, _middle(low, high)), shape)

    doc = "Return the middle element over `axis`, or the mean of the middle two."
    return at_once(theirs)(named(name, doc + _ABOUT_NAN[skips_nan], function))


median = _median("median", lambda a, axis=None: np.median(a, axis), skips_nan=False)
nanmedian = _median("nanmedian", lambda a: np.nanmedian(a), skips_nan=True)


def _quantiles(rows: Array, fractions: Array, method: str, skips_nan: bool) -> Array:
    """Return a column for each of the float64 `fractions`."""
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
        require_choice(name, "method", method, _METHODS)
        x, levels = operand(a, borrow=True), operand(q, borrow=True)
        if method not in _PICKING:
            x = promote_for(x, levels, floating=True)[0]
        fractions = prim.reshape(cast(levels, FLOAT64), (levels.size,)) / whole
        require((fractions >= 0) & (fractions <= 1), f"{name} needs `q` from 0 to {whole}.")
        rows, shape = _samples(name, x, axis, keepdims)
        columns = _quantiles(rows, fractions, method, skips_nan)
        return prim.reshape(prim.transpose(columns, (1, 0)), levels.shape + shape)

    doc = f"Return the value with `q` parts in {whole} of the elements below it, `q`'s axes first."
    theirs = getattr(np, name)

    def on_a_copy(
        a: Any, q: Any, axis: Axes = None, *, overwrite_input: bool = False, **options: Any
    ) -> Any:
        if skips_nan and (axis is not None or options):
            raise ValueError("Along an axis, NumPy leaves out NaN by a loop in Python.")
        return theirs(a, q, axis, **options)

    return at_once(on_a_copy)(named(name, doc + _ABOUT_NAN[skips_nan], function))


quantile = _quantile_function("quantile", 1, skips_nan=False)
percentile = _quantile_function("percentile", 100, skips_nan=False)
nanquantile = _quantile_function("nanquantile", 1, skips_nan=True)
nanpercentile = _quantile_function("nanpercentile", 100, skips_nan=True)


def _tally(bins: Array, length: int, weights: Array | None) -> Array:
    """Total the count or weight in each of `length` bins, leaving out those in bin `length`."""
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
    """Return how often each integer from 0 to the greatest occurs, or the sum of its `weights`.

    `jit` and `vmap` need the result's `length`, and then larger integers are left out.
    """
    values = operand(x, borrow=True)
    if values.dtype.kind == "f" and values.size:
        raise DTypeError(f"bincount needs integers, got {values.type}.\nUse `histogram`.")
    vector("bincount", values, advice="\nFlatten it with `ravel`.")
    bins, shares = cast(values, INT64), _weights("bincount", weights, values)
    require(bins >= 0, "bincount needs integers that are not negative.")
    (least,) = checked_shape("bincount", minlength)
    if length is None:
        greatest = known_length("bincount", reductions.max(bins, initial=-1), "length")
        length = max(greatest + 1, least)
    (length,) = checked_shape("bincount", length)
    bins = prim.minimum(prim.maximum(bins, 0), length)
    return _tally(bins, length, None if shares is None else _float(shares))


def _edges(name: str, x: Array, bins: Any, limits: Any) -> Array:
    """Return the edges for `bins`, which is a rule's name, the edges themselves or a count."""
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
    """Return the edges that `histogram` uses."""
    x = operand(a, borrow=True)
    _weights("histogram_bin_edges", weights, x)
    return _edges("histogram_bin_edges", x, bins, range)


def _bin_of(x: Array, edges: Array, are_even: bool) -> Array:
    """Find the bin of each element. One that is outside the edges gets some bin too."""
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
    """Count samples in a grid. `options` has the argument `bins` that gave each of `edges`."""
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
    """Return the count in each bin, and the bins' edges. Only the last bin holds its upper edge."""
    x = operand(a, borrow=True)
    edges, shares = _edges("histogram", x, bins, range), _weights("histogram", weights, x)
    return _histogram([ravel(x)], [edges], [bins], shares, density), edges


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
    """Return the counts of points in a grid, as floats, and its edges along `x` and along `y`."""
    samples = [operand(a, borrow=True) for a in (x, y)]
    if samples[0].ndim != 1 or samples[0].shape != samples[1].shape:
        got = describe([a.type for a in samples])
        raise ShapeError(f"histogram2d needs two vectors of one length, got {got}.")
    is_pair = (isinstance(bins, SEQUENCES) or np.ndim(bins)) and len(bins) == 2
    counts, edges = _grid(
        "histogram2d", samples, bins if is_pair else [bins] * 2, range, density, weights
    )
    return counts, edges[0], edges[1]


def histogramdd(
    sample: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike = None,
    density: bool | None = None,
) -> tuple[Array, list[Array]]:
    """Return the counts in a grid of the points that are the rows of `sample`, and its edges."""
    x = operand(sample, borrow=True)
    options = bins if isinstance(bins, SEQUENCES) or np.ndim(bins) else [bins] * x.shape[-1]
    if x.ndim != 2 or len(options) != x.shape[1]:
        raise ShapeError(f"histogramdd needs a matrix, and bins for each column, got {x.type}.")
    return _grid("histogramdd", list(transpose(x)), options, range, density, weights)


def _grid(
    name: str, samples: list[Array], bins: Any, ranges: Any, density: Any, weights: ArrayLike
) -> tuple[Array, list[Array]]:
    ranges = [None] * len(samples) if ranges is None else ranges
    edges = [_edges(name, *each) for each in zip(samples, bins, ranges, strict=True)]
    counts = _histogram(samples, edges, bins, _weights(name, weights, samples[0]), density)
    return cast(counts, np.result_type(*[_float(a).dtype for a in samples])), edges
