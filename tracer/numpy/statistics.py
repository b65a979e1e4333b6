"""Weighted averages, covariances, and the reductions that leave out NaN."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.eager.fast_path import at_once, reduced_at_once
from tracer.numpy import reductions
from tracer.numpy.arguments import Axes, checked_axes, refuse_out
from tracer.numpy.comparison import isnan, logical_and, logical_not, where
from tracer.numpy.creation import full_like
from tracer.numpy.elementwise import clip, maximum, sqrt, subtract
from tracer.numpy.joining import concatenate
from tracer.numpy.matrices import diagonal
from tracer.numpy.promotion import (
    ArrayLike,
    as_float,
    cast,
    operand,
    promote_exactly,
    promote_for,
    promoted_type,
)
from tracer.numpy.shapes import squeeze, transpose, with_axes
from tracer.primitives.products import align
from tracer.primitives.reductions import extremes
from tracer.primitives.type_rules import FLOATS, NUMBERS

__all__ = [
    "average", "corrcoef", "cov", "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin",
    "nanprod", "nanstd", "nansum", "nanvar", "ptp",
]  # fmt: skip

_FEWEST_TO_MIRROR = 256


@at_once(np.ptp, kinds=NUMBERS)
def ptp(a: ArrayLike, axis: Axes = None, out: None = None, keepdims: bool = False) -> Array:
    """The maximum less the minimum over `axis`."""
    refuse_out("ptp", out)
    return subtract(
        reductions.max(a, axis, None, keepdims), reductions.min(a, axis, None, keepdims)
    )


def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean over `axis`, and if `returned`, the sum of the weights too."""
    if weights is None:
        mean = reductions.mean(a, axis, keepdims=keepdims)
        count = operand(a, borrow=True).size / max(mean.size, 1)
        return (mean, full_like(mean, count)) if returned else mean
    x, shares = promote_for(a, weights, floating=True)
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
    """NumPy's own has other results for too few observations, and computes in float64."""
    if not (0 < m.ndim <= 2 and m.size and m.shape[-1] > 1):
        raise ValueError("There are no degrees of freedom.")
    centred = m - reductions.numpy_sum(m, -1, True) / m.shape[-1]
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
    """The covariances of the variables in `m` and `y`, which are rows if `rowvar`, else columns.

    `fweights` counts each observation, and `aweights` says how far to trust it.
    """
    given = [table for table in (m, y) if table is not None]
    tables = promote_exactly(*given, floating=True)
    if any(table.ndim > 2 for table in tables):
        raise ShapeError(f"cov needs vectors or matrices, got {[table.type for table in tables]}.")
    x = concatenate([with_axes(table if rowvar else transpose(table), 2) for table in tables])
    if dtype is not None:
        x = as_float(cast(x, dtypes.canonical(dtype)))
    narrow = promoted_type(*given, floating=True) if dtype is None else (x.dtype, x.weak)
    lost = (0 if bias else 1) if ddof is None else ddof
    if fweights is None and aweights is None:
        centred = x - reductions.mean(x, 1, keepdims=True)
        return cast(squeeze(_products_of_rows(centred, max(x.shape[1] - lost, 0))), *narrow)

    counts, trust = (_observation_weights(x, given) for given in (fweights, aweights))
    weights = counts * trust
    mean, total = average(x, 1, weights, returned=True, keepdims=True)
    freedom = total - lost * reductions.sum(weights * trust) / total
    centred = x - mean
    return cast(squeeze(centred @ transpose(centred * weights) / maximum(freedom, 0)), *narrow)


def _products_of_rows(x: Array, divisor: int) -> Array:
    """`x @ x.T / divisor`. It is symmetric, so a quarter of a large one is only copied."""
    if min(x.shape) < _FEWEST_TO_MIRROR:
        return x @ transpose(x) / divisor
    a, b = x[: len(x) // 2], x[len(x) // 2 :]
    first, mixed, last = (y @ transpose(z) / divisor for y, z in ((a, a), (a, b), (b, b)))
    return concatenate([concatenate([first, mixed], 1), concatenate([transpose(mixed), last], 1)])


def _observation_weights(x: Array, given: ArrayLike) -> Array:
    if given is None:
        return prim.full(x.shape[1:], 1, x.dtype).with_weak(x.weak)
    weights = cast(operand(given), x.dtype, x.weak)
    if weights.shape != x.shape[1:]:
        raise ShapeError(
            f"cov needs a weight for each of {x.shape[1]} observations, got {weights.type}."
        )
    prim.check(weights < 0, prim.iota(weights.size, dtypes.INT64), _negative_weight)
    return weights


def _negative_weight(index: int) -> ValueError:
    return ValueError(f"cov needs weights of zero or more, got a negative one at index {index}.")


def _numpy_corrcoef(x: Any) -> Any:
    covariances = np.atleast_2d(_numpy_cov(x))
    deviations = np.sqrt(covariances.diagonal())
    ratios = covariances / deviations[:, None] / deviations
    return (ratios + (ratios.clip(-1, 1) - ratios)).squeeze()


@at_once(_numpy_corrcoef)
def corrcoef(x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlations of the variables in `x` and `y`, which are arranged as for `cov`."""
    given = [table for table in (x, y) if table is not None]
    first, *second = promote_exactly(*given, floating=True)
    covariances = with_axes(cov(first, second[0] if second else None, rowvar, dtype=dtype), 2)
    deviations = sqrt(diagonal(covariances))
    ratios = covariances / deviations[:, None] / deviations
    # Clipping mends only rounding, so it has no part in the derivative.
    result = squeeze(ratios + prim.stop_gradient(clip(ratios, -1, 1) - ratios))
    return cast(result, *promoted_type(*given, floating=True)) if dtype is None else result


def _replaced(a: ArrayLike, value: ArrayLike) -> Array:
    """`a` with `value` for each NaN."""
    x = operand(a, borrow=True)
    return where(isnan(x), value, x) if x.dtype.kind == "f" else x


def _present(a: ArrayLike, chosen: ArrayLike) -> Array:
    is_number = logical_not(isnan(a))
    return is_number if chosen is None else logical_and(is_number, chosen)


@reduced_at_once(reductions.if_accurate(np.nansum), FLOATS)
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
    return reductions.sum(_replaced(a, 0), axis, dtype, out, keepdims, initial, where)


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
    return reductions.prod(_replaced(a, 1), axis, dtype, out, keepdims, initial, where)


@reduced_at_once(reductions.if_accurate(np.nanmean), FLOATS)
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
    return reductions.mean(a, axis, dtype, out, keepdims, where=_present(a, where))


@reduced_at_once(reductions.if_accurate(np.nanvar), FLOATS)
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
    variance = reductions.var(_replaced(a, 0), axis, dtype, out, ddof, keepdims, **options)
    count = reductions.sum(options["where"], axis, keepdims=keepdims)
    return prim.select(count > (correction or ddof), variance, np.nan)


@reduced_at_once(reductions.if_accurate(np.nanstd), FLOATS)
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
    offsets, axes, freedom = reductions.deviations(
        _replaced(a, 0), axis, dtype, ddof, _present(a, where), mean, correction
    )
    divisor = prim.select(freedom > 0, cast(freedom, offsets.dtype), np.nan)
    return reductions.root_mean_square(offsets, axes, divisor, keepdims)


def _without_nan(name: str, a: ArrayLike) -> Array:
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
        found = getattr(reductions, name)(
            _without_nan(name, a), axis, out, keepdims, initial, where
        )
        if initial is not None or found.dtype.kind != "f":
            return found
        return prim.select(reductions.all(isnan(a), axis, None, keepdims), np.nan, found)

    function.__name__ = function.__qualname__ = f"nan{name}"
    function.__doc__ = f"`{name}`, leaving out NaN. It is NaN where nothing else is left."
    return reduced_at_once(ufunc.reduce, FLOATS)(function)


nanmax = _nan_extreme("max", np.fmax)
nanmin = _nan_extreme("min", np.fmin)


def _nan_first_extreme(name: str) -> Any:
    def function(
        a: ArrayLike, axis: int | None = None, out: None = None, *, keepdims: bool = False
    ) -> Array:
        index: Array = getattr(reductions, name)(_without_nan(name, a), axis, out, keepdims)
        prim.check(reductions.all(isnan(a), axis, None, keepdims), index, _only_nan, name)
        return index

    function.__name__ = function.__qualname__ = f"nan{name}"
    function.__doc__ = f"`{name}`, leaving out NaN. It raises where nothing else is left."
    return reduced_at_once(getattr(np, f"nan{name}"), FLOATS)(function)


def _only_nan(index: int, name: str) -> ValueError:
    return ValueError(f"nan{name} needs an element that is not NaN, got a slice of NaN alone.")


nanargmax = _nan_first_extreme("argmax")
nanargmin = _nan_first_extreme("argmin")
