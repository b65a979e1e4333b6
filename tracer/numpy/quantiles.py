"""Medians, quantiles and percentiles."""

import math
from collections.abc import Callable

import numpy as np

from tracer import primitives as prim
from tracer.control.sorting import sort, take_along
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64
from tracer.core.graph import Shape
from tracer.numpy.arguments import Axes, checked_axes, refuse_out
from tracer.numpy.eager import at_once
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand, promote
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


def _count(rows: Array) -> Array:
    """How many of each row are not NaN, as a column."""
    return (rows == rows).sum(1, keepdims=True)


def _spoiled(result: Array, rows: Array) -> Array:
    """NaN for each row that has one."""
    if rows.dtype.kind != "f":
        return result
    return prim.select((rows != rows).any(1, keepdims=True), math.nan, result)


@at_once(lambda a, axis=None: np.median(a, axis) if 0 < a.size < 256 else NotImplemented)
def median(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element over `axis`, or the mean of the middle two. It is NaN if any is."""
    refuse_out("median", out)
    rows, shape = _samples("median", as_float(a), axis, keepdims)
    half, is_odd = divmod(rows.shape[1], 2)
    parted = sort(rows, kth=half)
    result = parted[:, half : half + 1]
    if not is_odd:
        result = _middle(parted[:, :half].max(1, keepdims=True), result)
    return prim.reshape(_spoiled(result, rows), shape)


def nanmedian(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The median of the elements that are not NaN."""
    refuse_out("nanmedian", out)
    rows, shape = _samples("nanmedian", as_float(a), axis, keepdims)
    ordered, count = sort(rows), _count(rows)
    low, high = (take_along(ordered, n >> 1) for n in (prim.maximum(count - 1, 0), count))
    return prim.reshape(prim.select(count & 1 == 1, low, _middle(low, high)), shape)


def _quantiles(rows: Array, fractions: Array, method: str, skips_nan: bool) -> Array:
    """A column for each of the float64 `fractions`."""
    count = _count(rows) if skips_nan else prim.full((1, 1), rows.shape[1], INT64)
    count = cast(prim.maximum(count, 1), FLOAT64)
    place = prim.minimum(prim.maximum(_METHODS[method](count, fractions), 0), count - 1)
    place = prim.select(place == place, place, 0)
    ordered, below = sort(rows), prim.floor(place)

    def at(whole: Array) -> Array:
        shape = (len(rows), len(fractions))
        return take_along(ordered, prim.broadcast_to(cast(whole, INT64), shape))

    result = low = at(below)
    if method not in _PICKING:
        high, share = at(prim.minimum(below + 1, count - 1)), cast(place - below, rows.dtype, True)
        # From the nearer end, so that both ends are exact.
        gap = high - low
        result = prim.select(share < 0.5, low + gap * share, high - gap * (1 - share))
    return result if skips_nan else _spoiled(result, ordered[:, -1:])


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
            x = promote(x, levels, floating=True)[0]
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
    return function


quantile = _quantile_function("quantile", 1, skips_nan=False)
percentile = _quantile_function("percentile", 100, skips_nan=False)
nanquantile = _quantile_function("nanquantile", 1, skips_nan=True)
nanpercentile = _quantile_function("nanpercentile", 100, skips_nan=True)
