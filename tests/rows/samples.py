"""Rows for statistics, differences, convolution, interpolation and polynomials."""

import numpy as np
import scipy.stats

from tests.operations import POSITIVE, REFERENCE, SUMS, row

MATRIX = (((3, 5),),)
FLOATS = {"kinds": "f", **SUMS}


def like(x, results):
    """NumPy computes some functions in float64, whatever it is given."""
    return [result.astype(x.dtype) for result in results]


def with_gaps(xp, x):
    """`x` with NaN in places, but never in the first row or column."""
    rows, columns = np.indices(x.shape)
    return xp.where(rows * columns % 2 == 1, np.nan, x)


def nan_totals(xp, x):
    x = with_gaps(xp, x)
    spreads = xp.nanvar(x, 0), xp.nanstd(x, ddof=1)
    return xp.nansum(x, 0), xp.nanprod(x, 0), xp.nanmean(x, 1, keepdims=True), *spreads


def nan_extremes(xp, x):
    x = with_gaps(xp, x)
    return xp.nanmax(x, 0), xp.nanmin(x, 1), xp.nanargmax(x, 1), xp.nanargmin(x), xp.ptp(x[0])


def averages(xp, x):
    return xp.average(x, 1, x[0], True), xp.average(x, weights=x), xp.average(x, 0, returned=True)


def covariances(xp, x):
    counts = np.arange(x.shape[1]) % 2 + 1
    weighted = xp.cov(x, fweights=counts, aweights=x[0].real)
    return like(x, [xp.cov(x[0], x[1], bias=True), weighted, xp.corrcoef(x, rowvar=False)])


def differences(xp, x):
    return xp.diff(x, prepend=x[0, 0], append=x), xp.ediff1d(x, x[0], 1), xp.unwrap(x, period=2)


def calculus(xp, x):
    places = np.arange(x.shape[1], dtype=x.real.dtype) + xp.tanh(x[0].real) / 4
    slopes = xp.gradient(x, 0.5), xp.gradient(x, places, axis=1, edge_order=2)
    return slopes, xp.trapezoid(x, places), xp.trapezoid(x, dx=2, axis=0)


def convolutions(xp, a, v):
    return xp.convolve(a, v), xp.correlate(a, v), xp.correlate(v, a, "same")


def interpolations(xp, x, y):
    knots = np.linspace(-2, 2, len(y), dtype=y.real.dtype) + xp.tanh(y.real) / (2 * len(y))
    return like(x, [xp.interp(x.real, knots, y, left=y[-1]), xp.interp(x.real, knots, y, period=7)])


def polynomials(xp, p, q):
    # NumPy would drop leading zeros from a product.
    product = np.convolve(p, q) if xp is REFERENCE else xp.polymul(p, q)
    calculus = like(p, [xp.polyder(p, 2), xp.polyint(p, 2, q[0])])
    return xp.polyval(p, q), xp.polyadd(p, q), xp.polysub(p, q), product, calculus


def fit(xp, x, y):
    points = np.linspace(-2, 2, len(x), dtype=x.dtype) + xp.tanh(x) / (2 * len(x))
    return like(x, xp.polyfit(points, y, 2, w=2 + xp.tanh(x.real), cov=True))


def zeros_of_polynomials(xp, x):
    quotient, rest = xp.polydiv(x, x[:2] + 4)
    roots = xp.roots(x + 4, **({} if xp is REFERENCE else {"strip_zeros": False}))
    # LAPACK chooses the order of the roots, and `poly` takes any.
    return (
        xp.poly(x),
        quotient,
        rest[-1],
        xp.poly(roots) + 0j,
        xp.sort_complex(x) + np.zeros(1, "c16"),
    )


def bits_and_grids(xp, x):
    counts, edges = xp.histogramdd(x.real, (2, 3))
    packed = xp.packbits(x > 0, 0, "little")
    return (
        [packed, xp.unpackbits(packed, 0, -3), xp.packbits(x > 1), *like(x, [counts, *edges])],
        xp.setxor1d(x[:, 0], x[:, 0][::-1][1:], **({} if xp is REFERENCE else {"size": 1})),
        [xp.mgrid[1:3, 0:1:3j], *xp.ogrid[:2, 1:7:2], xp.frombuffer(b"ab", np.uint8)],
    )


def ranks(xp, x):
    stats, tied = scipy.stats if xp is REFERENCE else xp.stats, xp.floor(x)
    orders = [
        stats.rankdata(tied, way, axis=0) for way in ("average", "min", "max", "dense", "ordinal")
    ]
    return like(x, [*orders, *stats.mode(tied, 1), stats.sem(x)])


PLAIN = FLOATS | {"special": False, "least": None}
row("roots", zeros_of_polynomials, (((4,),),), domain=(-1, 1), **PLAIN | {"ulps": 256})
row("packbits", bits_and_grids, (((11, 2),),), **PLAIN)
row("stats-ranks", ranks, MATRIX, **PLAIN)
row("nansum", nan_totals, MATRIX, least=2, **FLOATS)
row("nanmax", nan_extremes, MATRIX, least=1, **FLOATS)
row("average", averages, MATRIX, domain=POSITIVE, least=1, **FLOATS)
row("cov", covariances, MATRIX, domain=POSITIVE, special=False, least=3, **FLOATS)
row("ediff1d", differences, MATRIX, least=1, **FLOATS)
row("gradient", calculus, MATRIX, special=False, least=3, **FLOATS)
row("convolve", convolutions, (((19,), (4,)),), least=1, **FLOATS)
row("interp", interpolations, (((7,), (4,)),), special=False, least=1, **FLOATS)
row("polyval", polynomials, (((4,), (3,)),), domain=(-1, 1), least=1, **FLOATS)
row("polyfit", fit, (((6,), (6,)),), special=False, least=5, **FLOATS)
