"""Inputs whose scale or dtype makes a plain formula lose the answer."""

import numpy as np
import pytest
import scipy.linalg

import tracer
import tracer.numpy as tnp
from tests.checks import arrays, assert_same, eager, eager_and_compiled, on_each_backend
from tracer.scipy import stats
from tracer.scipy.linalg import expm

TIMES = 1_700_000_000 + 10 * np.arange(7)
VALUES = np.float32([0, 1, 2.5, 3, 4, 5.5, 6])
ROUNDED = TIMES.astype(np.float32)


def assert_relatively_close(actual, expected, tolerance):
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_allclose(got.astype(float), wanted, rtol=tolerance)


WITH_TIMES = {
    "interp": lambda xp, t, y: xp.interp(t[:3] + 5, t, y),
    "interp at floats": lambda xp, t, y: xp.interp(t[:3] + 2.5, t, y, period=1000),
    "interp of times": lambda xp, t, y: xp.interp(y[:3] + 0.25, y, t) - t[0],
    "corrcoef": lambda xp, t, y: xp.corrcoef(t, y),
    "cov": lambda xp, t, y: (xp.cov(t, y), xp.cov(y, t, aweights=y + 1)),
    "polyfit": lambda xp, t, y: xp.polyfit(t, y, 1),
    "polyval": lambda xp, t, y: xp.polyval(xp.stack([y[1], -t[0].astype("f4")]), t),
    "average": lambda xp, t, y: xp.average(t, weights=y) - t[0],
    "quantile": lambda xp, t, y: xp.quantile(t, y[1:3] / 4) - t[0],
    "slopes": lambda xp, t, y: (xp.gradient(y, t), xp.trapezoid(y, t)),
    "diff": lambda xp, t, y: xp.diff(t, prepend=y[:1]),
    "unwrap": lambda xp, t, y: xp.unwrap(t, period=y[6]) - t[0],
    "bins": lambda xp, t, y: (
        xp.histogram(t, 3, weights=y)[0],
        xp.searchsorted(t, ROUNDED),
        xp.digitize(t, ROUNDED[:1], right=True),
    ),
    "comparisons": lambda xp, t, y: (
        t > ROUNDED,
        xp.equal(ROUNDED, t),
        xp.isclose(t, ROUNDED, rtol=0),
        xp.isin(t, ROUNDED),
    ),
}


@eager_and_compiled
@pytest.mark.parametrize("call", WITH_TIMES.values(), ids=WITH_TIMES)
def test_wide_integers_are_not_rounded_to_float32(call, run):
    found = run(lambda t, y: call(tnp, t, y))(TIMES, VALUES)
    assert_relatively_close(found, call(np, TIMES, VALUES), 1e-6)


def test_sets_keep_wide_integers_apart():
    assert_same(tnp.union1d(TIMES, VALUES), np.union1d(TIMES, VALUES))


def test_a_fit_to_times_predicts_its_values():
    found = tracer.jit(lambda t, y: np.polyval(np.polyfit(t, y, 1), t))(TIMES, VALUES)
    assert_relatively_close(found, np.polyval(np.polyfit(TIMES, VALUES, 1), TIMES), 1e-5)


@pytest.mark.parametrize("name", ["interp", "corrcoef", "polyfit"])
def test_wide_integers_under_grad_and_vmap(name):
    gradient = tracer.vmap(tracer.grad(lambda y: WITH_TIMES[name](tnp, TIMES, y).ravel()[1]))
    stack = np.stack([VALUES, VALUES**2])
    assert_relatively_close(gradient(stack), gradient(stack.astype(float)), 1e-4)


@pytest.mark.parametrize("name", ["interp", "corrcoef", "cov", "polyval"])
def test_wide_integers_do_not_widen_these_results(name):
    results = arrays(eager(lambda t, y: WITH_TIMES[name](tnp, t, y))(TIMES, VALUES))
    assert {x.dtype for x in results} == {np.dtype("f4")}


def test_lists_of_floats_do_not_widen_interp():
    assert_same(tnp.interp(VALUES, [0.0, 8.0], [0.0, 4.0]), VALUES / 2)


@eager_and_compiled
def test_float32_least_squares_keeps_the_intercept(run):
    x = np.random.default_rng(0).normal(50000, 15000, 5000)
    a, b = np.float32([np.ones(5000), x]).T, np.float32(3 + 1e-4 * x)

    def fits(a, b, xp=tnp):
        solution, _, rank, _ = xp.linalg.lstsq(a, b)
        return solution, rank, xp.linalg.pinv(a) @ b, xp.linalg.matrix_rank(a)

    found = run(fits)(a, b)
    assert_relatively_close(found, fits(a, b, np), 1e-4)
    assert found[0].dtype == found[2].dtype == np.float32


def test_the_powers_of_polyfit_do_not_overflow_float32():
    x = VALUES * 1e10
    assert_relatively_close(tnp.polyfit(x, VALUES**3, 2), np.polyfit(x, VALUES**3, 2), 1e-6)


DETERMINANTS = [
    (1e8 + np.array([[1.0, 2, 3], [4, 6, 5], [9, 7, 8]]), -600_000_039.0),
    (np.float32(1e4 + np.eye(3)), 30001.0),
    (np.float32(1e4 + np.eye(2)), 20001.0),
    (np.float32(np.diag([1e-30, 1e30, 1e30])), 1e30),
    (1e100 * np.eye(3)[::-1], -1e300),
    (np.arange(1.0, 10).reshape(3, 3), 0.0),
    (np.float64([[0, 1, 2], [0, 3, 4], [0, 5, 7]]), 0.0),
]


@eager_and_compiled
@pytest.mark.parametrize(("a", "expected"), DETERMINANTS)
def test_a_small_determinant_does_not_cancel(a, expected, run):
    assert_relatively_close(run(tnp.linalg.det)(a), expected, 1e-7)


def test_det_of_order_three_is_exact_for_small_integers():
    a = np.random.default_rng(0).integers(-9, 10, (200, 3, 3)).astype(float)
    for det in tnp.linalg.det, tracer.jit(tracer.vmap(tnp.linalg.det)):
        assert_same(det(a), np.linalg.det(a).round())


def exponentials(dtype):
    """Badly scaled matrices, and their exponentials in closed form."""
    cos, sin, e = np.cos(1), np.sin(1), np.e
    for scale in 1e4, 1e12, float(np.finfo(dtype).max) ** 0.9:
        yield [[0, 1 / scale], [-scale, 0]], [[cos, sin / scale], [-sin * scale, cos]]
        yield [[1, scale], [0, -1]], [[e, scale * np.sinh(1)], [0, 1 / e]]
    yield [[-1e9, 0], [1e9, -1]], [[0, 0], [1 / e / (1 - 1e-9), 1 / e]]
    yield [[-30, 0], [0, 1e-3]], [[np.exp(-30), 0], [0, np.exp(1e-3)]]


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm_of_badly_scaled_matrices(dtype, run):
    a, expected = map(np.array, zip(*exponentials(dtype), strict=True))
    assert_relatively_close(run(expm)(a.astype(dtype)), expected, 100 * np.finfo(dtype).eps)


def test_expm_and_its_derivative_commute_with_a_scaling():
    a, step = np.random.default_rng(0).standard_normal((2, 5, 5))
    scales = 10.0 ** np.array([0, 6, -6, 3, -9])
    ratios = scales[:, None] / scales
    found = tracer.jvp(expm, (np.float32(a * ratios),), (np.float32(step * ratios),))
    assert_relatively_close(found, [x * ratios for x in scipy.linalg.expm_frechet(a, step)], 1e-4)


SCALES = [(np.float32, 1e20), (np.float32, 1e-30), (np.float64, 1e200), (np.float64, 1e-200)]


@eager_and_compiled
@pytest.mark.parametrize(("dtype", "scale"), SCALES)
def test_norms_neither_overflow_nor_underflow(dtype, scale, run):
    def norms(x, xp=tnp):
        linalg = xp.linalg
        orders = [linalg.norm(x[0], order) for order in (None, 2, 3, -2)]
        return *orders, linalg.norm(x), linalg.vector_norm(x, axis=1), linalg.matrix_norm(x)

    x = np.array([[3.0, 4], [0, 0]])
    expected = [scale * length for length in norms(x, np)]
    assert_relatively_close(run(norms)((scale * x).astype(dtype)), expected, 1e-6)


@on_each_backend
@pytest.mark.parametrize(("dtype", "scale"), [*SCALES[:3], (np.float32, 2.0**-140)])
def test_the_gradient_of_a_norm_at_any_scale(dtype, scale, backend):
    x = np.array([[3 * scale, 4 * scale], [3, 4], [0, 0]], dtype)
    gradient = tracer.vmap(tracer.grad(tnp.linalg.norm))
    expected = np.array([[0.6, 0.8], [0.6, 0.8], [0, 0]])
    found = gradient(x), tracer.jit(gradient, backend=backend)(x)
    assert_relatively_close(found, [expected] * 2, 1e-6)


@eager_and_compiled
def test_a_float32_point_is_on_the_simplex_beside_float64(run):
    third = np.full(3, 1 / 3, "f4")
    assert_relatively_close(run(stats.dirichlet.logpdf)(third, np.ones(3)), np.log(2), 1e-6)
    assert_relatively_close(
        run(stats.multinomial.logpmf)(np.ones(3), 3, third), np.log(2 / 9), 1e-6
    )
    assert run(stats.dirichlet.logpdf)(third + np.float32(0.01), np.ones(3)) == -np.inf


def test_large_counts_add_up_beside_float32_chances():
    counts = np.array([2**24 + 1, 2**24 + 1, 2**24 + 1])
    assert np.isfinite(stats.multinomial.logpmf(counts, counts.sum(), np.full(3, 1 / 3, "f4")))
    assert stats.multinomial.logpmf(counts, counts.sum() - 3, np.full(3, 1 / 3, "f4")) == -np.inf


@pytest.mark.parametrize("prefix", ["", "nan"])
@pytest.mark.parametrize("name", ["quantile", "percentile", "median"])
def test_overwrite_input_changes_no_array(name, prefix):
    values, q = np.arange(9.0)[::-1], () if name == "median" else (0.5,)
    function = getattr(tnp, prefix + name)
    for x in tnp.array(values), values.copy():
        assert function(x, *q, overwrite_input=True) == getattr(np, name)(values, *q)
        function(x, *q, None, None, True)
        assert_same(x, values)
