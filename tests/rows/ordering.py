"""Rows for running totals, sorting, searching, quantiles, sets and histograms."""

import functools

import numpy as np

from tests.operations import REFERENCE, SUMS, each, row

# The first is long enough for the CPU's sort, and for blocks on a GPU.
LINES = (((2, 35),), ((3,),), ((0, 2),))
SHORT = (((3, 5),), ((0,),))
VECTOR_PAIRS = (((35,), (6,)), ((0,), (2,)))
NEAR_ONE = (0.7, 1.3)


def accumulation(ufunc):
    def accumulate(x, axis=0, reverse=False):
        turn = functools.partial(np.flip, axis=axis) if reverse else np.asarray
        return turn(ufunc.accumulate(turn(x), axis, x.dtype))

    return accumulate


def sort_together(arrays, dimension, num_keys):
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return tuple(np.take_along_axis(x, order, dimension) for x in arrays)


def top_k(x, k, axis):
    order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    order = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


vars(REFERENCE.lax).update(
    cumsum=accumulation(np.add),
    cumprod=accumulation(np.multiply),
    cummax=accumulation(np.maximum),
    cummin=accumulation(np.minimum),
    cumlogsumexp=accumulation(np.logaddexp),
    associative_scan=lambda fn, x, reverse, axis: accumulation(fn)(x, axis, reverse),
    sort=sort_together,
    top_k=top_k,
)


def sums(xp, x, axis=-1):
    return xp.cumsum(x, axis), xp.lax.cumsum(x, axis, reverse=True)


def other_totals(xp, x):
    return (
        xp.nancumsum(x),
        xp.nancumprod(x, 0),
        xp.cumulative_sum(x, axis=-1, include_initial=True),
        xp.cumulative_prod(x, axis=0, include_initial=True),
        xp.lax.cumprod(x, 0, reverse=True),
    )


def extrema(xp, x):
    return xp.lax.cummax(x, -1), xp.lax.cummin(x, 0, reverse=True)


def associative(xp, x):
    return xp.lax.associative_scan(xp.maximum, x, True, -1)


row("cumsum", sums, LINES, **SUMS)
each("cumprod", LINES, keywords={"axis": -1}, domain=NEAR_ONE, axis="one", **SUMS)
row("cumulative-others", other_totals, SHORT, kinds="uf", domain=NEAR_ONE, **SUMS)
row("lax.cummax", extrema, LINES, signed_zeros=False)
each("lax.cumlogsumexp", LINES, -1, kinds="f", **SUMS)
row("lax.associative_scan", associative, SHORT, kinds="f", signed_zeros=False)


def sorts(xp, x, axis=-1):
    return xp.sort(x, axis, stable=True), xp.argsort(x, axis, stable=True)


def by_keys(xp, x, y):
    return (
        xp.lexsort((y, x > 0)),
        xp.lexsort(xp.stack([x, y])),
        xp.lax.sort((x > 0, y, x), 0, num_keys=2),
    )


def partitions(xp, x):
    return xp.partition(x, 1)[..., 1], xp.take_along_axis(x, xp.argpartition(x, -1, 0), 0)[-1]


def searches(xp, a, v):
    ordered = xp.sort(a)
    return (
        xp.searchsorted(ordered, xp.concatenate([v, a[:3]])),
        xp.searchsorted(v, a, "right", xp.argsort(v)),
    )


def bins_of(xp, x):
    return xp.digitize(x, np.arange(3.0)), xp.digitize(x, np.array([2, 0, -1]), right=True)


row("sort", sorts, LINES)
row("lexsort", by_keys, (((2, 5), (2, 5)),), kinds="if")
row("partition", partitions, SHORT[:1], kinds="if", least=2, signed_zeros=False)
row("lax.top_k", lambda xp, x: xp.lax.top_k(x, 2, axis=-1), LINES[:2], least=2)
row("searchsorted", searches, VECTOR_PAIRS, differentiable=False)
row("digitize", bins_of, SHORT, kinds="if", differentiable=False)


def quantiles(xp, x):
    levels = np.array([0, 0.3, 1], x.dtype)
    return (
        xp.quantile(x, levels, -1),
        xp.percentile(x, 55.0, method="hazen", keepdims=True),
        xp.nanquantile(x, levels, 0, method="nearest"),
        xp.nanpercentile(x, 70.0, -1),
    )


each("median nanmedian", (((3, 6),), ((5,),)), kinds="if", axis="several", least=1, **SUMS)
row("quantile", quantiles, SHORT[:1], kinds="f", least=1, special=False, **SUMS)


def sized(xp, name, *args, **options):
    """Ours with a `size` of 4 and filled with 1, or NumPy's cut or filled to match."""
    if xp is not REFERENCE:
        return getattr(xp, name)(*args, **options, size=4, fill_value=1)
    result = getattr(np, name)(*args, **options)

    def fitted(x):
        return np.concatenate([x, np.ones((4, *x.shape[1:]), x.dtype)])[:4]

    return tuple(map(fitted, result)) if isinstance(result, tuple) else fitted(result)


def places(xp, x):
    names = "nonzero", "flatnonzero", "argwhere", "where"
    chosen = sized(xp, "compress", x.ravel()[: len(x)] > 0, x, 0), sized(xp, "extract", x > 1, x)
    return *[sized(xp, name, x > 1) for name in names], *chosen


def distinct(xp, x):
    """The inverse has the shape of `x`, and the rest are cut to the one element that must be."""
    size = {} if xp is REFERENCE else {"size": 1}
    everything = xp.unique_all(x, **size)
    return (
        sized(xp, "unique", x),
        [part[:1] for part in (everything.values, everything.indices, everything.counts)],
        xp.unique_inverse(x, **size).inverse_indices,
        xp.unique_counts(x, **size).counts[:1],
        xp.unique_values(x.ravel()[:1], **size),
    )


def sets(xp, a, b):
    b = xp.concatenate([b, a[:2]])
    found = [sized(xp, name, a, b) for name in ("union1d", "intersect1d", "setdiff1d")]
    return *found, xp.isin(b, a), xp.isin(a, b, invert=True)


def counts(xp, x):
    bins = (x > 0) * 2 + (x > 1)
    length = {"minlength": 4} if xp is REFERENCE else {"length": 4}
    return xp.bincount(bins, **length), xp.bincount(bins, x, **length).astype(x.dtype)


def histograms(xp, x, y):
    grid, *_ = xp.histogram2d(x, y, (2, np.array([-1, 0, 2.5])), weights=y)
    return (
        xp.histogram(x, 3),
        xp.histogram(x, 4, (-2, 2), weights=y)[0],
        xp.histogram_bin_edges(y, 2),
        grid.astype(x.dtype),
    )


row("nonzero", places, SHORT, kinds="f")
row("unique", distinct, SHORT[:1], kinds="bif", least=1, signed_zeros=False)
row("sets", sets, VECTOR_PAIRS, kinds="if", differentiable=False, signed_zeros=False)
row("bincount", counts, (((9,),), ((0,),)), kinds="f", **SUMS)
row("histogram", histograms, (((9,), (9,)),), kinds="f", special=False, **SUMS)
