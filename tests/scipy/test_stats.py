"""`tracer.scipy.stats` for large parameters, at the edges of supports, and on bad input."""

import itertools

import numpy as np
import pytest
import scipy.stats

import tracer
from tests.checks import assert_close, eager_and_compiled
from tracer import ShapeError, grad
from tracer.scipy import stats

pytestmark = pytest.mark.filterwarnings("error")

# From mpmath at 400 digits. A float32 holds each argument exactly.
LARGE = [
    (stats.poisson.logpmf, (1099511627776, 1099513724928.0), -16.781879601275783),
    (stats.poisson.logpmf, (1000000, 1500000.0), -94542.71858573114),
    (stats.binom.logpmf, (274878955520, 1099511627776, 0.25), -16.61155960529014),
    (stats.binom.logpmf, (3, 1099511627776, 3.637978807091713e-12), -1.6328763858674737),
    (stats.binom.logpmf, (0, 7, 8.470329472543003e-22), -5.929230630780102e-21),
    (stats.nbinom.logpmf, (3221225472, 1073741824.0, 0.25), -12.55859956658193),
    (stats.gamma.logpdf, (8388608.0, 8389120.0), -8.905725285048966),
    (stats.gamma.logpdf, (0.5, 8.470329472543003e-22), -48.32715545863623),
    (stats.chi2.logpdf, (1000000.0, 1001000.0), -8.422684527108757),
    (stats.invgamma.logpdf, (9.5367431640625e-07, 1048576.0), 19.875476804120826),
    (stats.beta.logpdf, (0.25, 1048576.0, 3145728.0), 7.542668583644963),
    (stats.t.logpdf, (1.5, 1125899906842624.0), -2.0439385332046727),
    (stats.t.logpdf, (1.2676506002282294e30, 3.0), -276.0625364962654),
    (stats.cauchy.logpdf, (-1.2676506002282294e30,), -139.77416599783845),
    (stats.dirichlet.logpdf, ([0.25, 0.75], [1000000.0, 3000000.0]), 7.518952052845467),
    (stats.multinomial.logpmf, ([1000000, 3000000], 4000000, [0.25, 0.75]), -7.682852866238697),
]
UNIVARIATE = sorted(stats.univariate.__all__)


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_terms_do_not_cancel(run, dtype):
    def values(arguments):
        return [row[0](*args) for row, args in zip(LARGE, arguments, strict=True)]

    found = np.array(run(values)([[np.array(x, dtype) for x in args] for _, args, _ in LARGE]))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, [row[2] for row in LARGE], rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", UNIVARIATE)
def test_edges_and_invalid_parameters_match_scipy(name):
    theirs = getattr(scipy.stats, name)
    method = "logpmf" if hasattr(theirs, "pmf") else "logpdf"
    points, shapes = [-1, 0, 0.5, 1, 2, 20, np.nan], [-1, 0, 0.5, 1, 2, 20, np.nan]
    placing = [[0, 1]] if method == "logpmf" else [[0, 1], [-1, 0, 1, 2]]
    args = np.array(list(itertools.product(points, *[shapes] * theirs.numargs, *placing))).T
    with np.errstate(all="ignore"):
        expected = getattr(theirs, method)(*args)
    ours = getattr(getattr(stats, name), method)
    np.testing.assert_allclose(ours(*args), expected, rtol=1e-13, atol=1e-14)
    valid = {"truncnorm": [0, 1], "wrapcauchy": [0.5]}.get(name, [1] * theirs.numargs)
    assert np.all(ours([-np.inf, np.inf], *valid) == -np.inf)


@pytest.mark.parametrize("jacobian", [tracer.jacfwd, tracer.jacrev])
def test_gradients_at_the_edges(jacobian):
    assert jacobian(stats.poisson.logpmf, 1)(0, 0.0) == -1
    assert jacobian(stats.binom.logpmf, 2)(0, 5, 0.0) == -5
    assert jacobian(stats.binom.logpmf, 2)(5, 5, 1.0) == 5
    assert jacobian(stats.bernoulli.logpmf, 1)(True, 1.0) == 1
    assert jacobian(stats.beta.logpdf)(0.0, 1, 3) == -2
    assert jacobian(stats.gamma.logpdf, (0, 1))(-1.0, 2.0) == (0, 0)
    assert jacobian(stats.lognorm.pdf, (0, 1))(0.0, 2.0) == (0, 0)


def test_partial_derivatives_on_the_simplex_are_the_formulas():
    p, counts = np.array([0.25, 0.5, 0.25]), np.array([3.0, 40.0, 0.0])
    assert_close(grad(stats.dirichlet.logpdf)(p, counts + 1), counts / p, 1e-15)
    assert_close(grad(stats.multinomial.logpmf, 2)(counts, 43, p), counts / p, 1e-15)


def test_off_the_simplex():
    assert stats.dirichlet.logpdf([0.5, 0.6], [2, 2]) == -np.inf
    assert np.isnan(stats.dirichlet.logpdf([0.5, 0.5], [2, 0]))
    assert stats.multinomial.pmf([1, 2], 4, [0.5, 0.5]) == 0
    assert np.isnan(stats.multinomial.logpmf([1, 2], 3, [0.5, 0.6]))


def test_the_forms_of_a_multivariate_normal():
    x, cov = np.array([[0.5, 1.0], [2.0, -1.0]]), np.array([[2.0, 0.5], [0.5, 1.0]])
    ours, theirs = stats.multivariate_normal.logpdf, scipy.stats.multivariate_normal.logpdf
    for args in (x, None, cov), (x[0], x[1], 3), (x[0],), (0.5, 1, 2), (x[0], [1], [[2]]):
        assert_close(ours(*args), theirs(*args), 1e-15)
    each = np.array([theirs(x[0], None, cov), theirs(x[1], None, 2 * cov)])
    assert_close(ours(x, cov=np.stack([cov, 2 * cov])), each, 1e-15)
    assert np.isnan(tracer.jit(ours)(x, x[0], -cov)).all()


def test_parameters_go_by_scipys_names():
    assert stats.gamma.logpdf(3, scale=2, a=4) == stats.gamma.logpdf(3, 4, 0, 2)
    assert stats.t.logpdf(1.5, df=np.inf) == stats.norm.logpdf(1.5)
    with pytest.raises(TypeError, match="scale"):
        stats.poisson.logpmf(1, mu=2, scale=3)
    with pytest.raises(TypeError, match="cannot be frozen"):
        stats.norm(0, 1)


def test_components_must_match():
    for method in stats.dirichlet.logpdf, stats.multivariate_normal.logpdf:
        with pytest.raises(ShapeError, match="needs"):
            method(np.ones(4), np.ones(3))
    with pytest.raises(ShapeError, match="last axes of one size"):
        stats.multinomial.logpmf([1, 2], 3, [1.0])


@eager_and_compiled
@pytest.mark.parametrize("name", ["pdf", "cdf", "sf", "logcdf", "logsf"])
def test_an_open_end_of_an_interval_adds_nothing_to_derivatives(run, name):
    def derivatives(parameters, ends):
        def total(parameters):
            return getattr(stats.norm, name)(ends, *parameters).sum()

        return [transform(total)(parameters) for transform in (grad, tracer.jacfwd, tracer.hessian)]

    parameters, ends = np.array([0.5, 2.0]), np.array([1, -np.inf if "sf" in name else np.inf])
    assert_close(run(derivatives)(parameters, ends), derivatives(parameters, ends[:1]), 1e-14)


WITH_TAILS = [name for name in UNIVARIATE if hasattr(getattr(stats, name), "cdf")]
SHAPES = {
    "bernoulli": [0.3], "beta": [0.5, 7], "binom": [9, 0.3], "geom": [0.3], "nbinom": [2.5, 0.3],
    "truncnorm": [-1, 4],
}  # fmt: skip


@pytest.mark.parametrize("name", WITH_TAILS)
@pytest.mark.slow
def test_tails_and_quantiles_match_scipy(name):
    ours, theirs = getattr(stats, name), getattr(scipy.stats, name)
    shapes = SHAPES.get(name, [2.5] * theirs.numargs)
    x = np.array([-np.inf, -5, -0.5, 0, 1e-9, 0.3, 1, 2.5, 5, 60, np.inf, np.nan])
    q = np.array([-1, 0, 1e-12, 0.2, 0.5, 0.9, 1, 2, np.nan])
    points = dict.fromkeys(["cdf", "sf", "logcdf", "logsf"], x)
    points |= dict.fromkeys(["ppf", "isf"], q) if hasattr(ours, "ppf") else {}
    found = tracer.jit(lambda xs: {k: getattr(ours, k)(y, *shapes) for k, y in xs.items()})(points)
    for method, point in points.items():
        with np.errstate(all="ignore"):
            expected = getattr(theirs, method)(point, *shapes)
        floor = 1e-15 if method not in ("cdf", "sf") else 0
        np.testing.assert_allclose(found[method], expected, 1e-12, floor, err_msg=method)


@pytest.mark.parametrize("name", [x for x in WITH_TAILS if hasattr(getattr(stats, x), "pdf")])
def test_the_slope_of_a_distribution_function_is_the_density(name):
    ours, x = getattr(stats, name), np.array([-3, -0.5, 0.3, 0.9, 1.5, 8])
    shapes = SHAPES.get(name, [2.5] * getattr(scipy.stats, name).numargs)
    x = np.append(x, 0) if name in ("t", "gennorm", "laplace", "cauchy") else x
    slopes = tracer.jit(grad(lambda x: ours.cdf(x, *shapes).sum()))(x)
    assert_close(slopes, ours.pdf(x, *shapes), 1e-13)
