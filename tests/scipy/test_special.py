"""`tracer.scipy.special` in its tails, at its corners, and on bad input."""

import itertools

import numpy as np
import pytest
import scipy.special

import tracer
from tests.checks import assert_close, assert_same, eager, eager_and_compiled
from tracer import grad, jit, vmap
from tracer.scipy import special

pytestmark = pytest.mark.filterwarnings("error")

# From mpmath at 400 digits: values, and then first and second derivatives.
VALUES = [
    (special.log_ndtr, (-1000.0,), -500007.82669481216),
    (special.log_ndtr, (30.1,), -2.4226672179857586e-199),
    (special.erfc, (26.1,), 3.081217493314593e-298),
    (special.ndtri, (1e-300,), -37.0470962993612),
    (special.gammaln, (1.0000000009313226,), -5.375739784311044e-10),
    (special.gammaln, (1.9999999990686774,), -3.9374859519130207e-10),
    (special.gammaln, (-3.00001,), 9.72115343470924),
    (special.logit, (0.5000000000009095,), 3.637978807091713e-12),
    (special.i0, (712.0,), 2.4684110577627523e307),
    (special.i1, (-1e-05,), -5.0000000000625004e-06),
    (special.digamma, (1.4616321449683622,), -9.241265521729427e-17),
    (special.digamma, (-0.9999999,), -9999999.58247896),
    (special.betaln, (100000.0, 1.5), -17.390174185078088),
    (special.betaln, (0.25, 1e300), -171.40585944985534),
    (special.betaln, (3000000000.0, 4000000000000.0), -24587436783.1488),
    (special.betaln, (-2.5, 10000000.0), 40.23899497339808),
    (special.beta, (-2.5, 4.25), -8.521687051449389),
    (special.rel_entr, (1.0000000009313226, 1.0), 9.313225750491594e-10),
    (special.rel_entr, (1e-300, 1e300), -1.3815510557964275e-297),
]
SLOPES = [
    (special.erfc, 26.1, -1.6095743479277808e-296, 8.401978096183016e-295),
    (special.erfcx, 100000000.0, -5.641895835477562e-17, 1.1283791670955122e-24),
    (special.log_ndtr, -1000000000.0, 1000000000.0, -1.0),
    (special.log_ndtr, 30.1, 7.300259384280611e-198, -2.197378074668464e-196),
    (special.ndtri, 1e-100, 4.690375414837741e98, -4.6800792702224667e198),
    (special.erfinv, 0.9999990463256836, 145647.2448881287, 147028347554.35385),
    (special.gammaln, -20.25, 6.174235633614484, 19.69102535100871),
    (special.i0, 1e-05, 5.0000000000625004e-06, 0.50000000001875),
    (special.i0e, -1000000.0, 1.9947121500246404e-10, 2.992068973055139e-16),
    (special.i1e, 1000000.0, -1.9947091579556673e-10, 2.9920614928808364e-16),
    (special.i1e, 1e-05, 0.49999000009374944, -0.999981250174999),
]


@eager_and_compiled
def test_values_in_the_tails(run):
    def values(arguments):
        return [row[0](*args) for row, args in zip(VALUES, arguments, strict=True)]

    found = run(values)([args for _, args, _ in VALUES])
    np.testing.assert_allclose(found, [expected for *_, expected in VALUES], rtol=2e-15)


@eager_and_compiled
def test_derivatives_in_the_tails(run):
    def slopes(points):
        return [(grad(f)(x), grad(grad(f))(x)) for (f, *_), x in zip(SLOPES, points, strict=True)]

    found = run(slopes)([row[1] for row in SLOPES])
    np.testing.assert_allclose(found, [row[2:] for row in SLOPES], rtol=4e-15)


def test_derivatives_at_the_ends_are_limits():
    for function in (special.erf, special.erfc, special.ndtr):
        ends = np.array([-np.inf, np.inf])
        assert not np.any([vmap(slope)(ends) for slope in (grad(function), grad(grad(function)))])
    assert_same(vmap(grad(special.ndtri))(np.array([0.0, 1.0])), np.full(2, np.inf))
    assert_same(vmap(grad(special.log_ndtr))(np.array([-np.inf, np.inf])), np.array([np.inf, 0]))


@pytest.mark.parametrize("jacobian", [tracer.jacfwd, tracer.jacrev])
def test_zero_times_the_logarithm_of_zero_is_flat(jacobian):
    for function, y in (special.xlogy, 0.0), (special.xlog1py, -1.0), (special.rel_entr, 0.0):
        assert [function(0.0, y), *jacobian(function, (0, 1))(0.0, y)] == [0, 0, 0]
    assert jacobian(jacobian(special.xlogy, 1), 0)(0.0, 4.0) == 0.25
    entropy = jacobian(lambda x: special.entr(special.softmax(x)).sum())
    assert_same(entropy(np.array([0.0, -1000.0])), np.zeros(2))


@eager_and_compiled
def test_relative_entropy_outside_its_domain(run):
    x, y = np.meshgrid(*[np.array([-1, -0.0, 0, 1e-320, 2, 1e300, np.inf, np.nan])] * 2)
    found = run(lambda x, y: special.rel_entr(x, y[:]))(x, y)
    np.testing.assert_allclose(found, scipy.special.rel_entr(x, y), rtol=1e-15)


def test_betaln_has_derivatives_for_equal_and_for_huge_arguments():
    own, shared = scipy.special.polygamma(1, [20, 40])
    found = tracer.hessian(lambda x: special.betaln(*x))(np.full(2, 20.0))
    assert_close(found, own * np.eye(2) - shared, 1e-15)
    assert float(grad(special.betaln)(1e20, 1.0)) == pytest.approx(-1e-20, rel=1e-15, abs=0)
    assert special.betaln(np.inf, 2) == -np.inf


def test_a_term_without_weight_adds_nothing():
    a, b = np.array([1.0, 1000.0, np.inf, 3.0]), np.array([2.0, 0.0, 0.0, 0.0])
    value, slopes = tracer.value_and_grad(lambda b: special.logsumexp(a, b=b))(b)
    assert_close([value, slopes[3]], [1 + np.log(2), np.exp(2) / 2], 1e-15)
    assert np.isnan(special.logsumexp(a[:1], b=-1))
    assert special.logsumexp([1.0, 1.0], b=[1, -1], return_sign=True) == (-np.inf, 0)


@pytest.mark.parametrize("name", ["gammaln", "psi", "erfc", "log_ndtr", "expit", "xlogy", "betaln"])
def test_scipys_own_ufuncs_take_traced_values(name):
    theirs, ours = getattr(scipy.special, name), getattr(special, name)
    args = [2.5] * theirs.nin
    assert grad(lambda *args: theirs(*args))(*args) == grad(ours)(*args)


def test_a_ufunc_that_we_lack_is_named():
    with pytest.raises(NotImplementedError, match="dawsn"):
        jit(lambda x: scipy.special.dawsn(x))(1.0)


def test_integers_give_weak_floats():
    counts = np.arange(1, 4)
    assert (special.gammaln(counts) * np.ones(3, np.float32)).dtype == np.float32
    assert eager(special.xlogy)(counts, np.ones(3, np.float32)).dtype == np.float32


@pytest.mark.parametrize("order", [-1, 101, [1, 2]])
def test_polygamma_needs_one_small_order(order):
    with pytest.raises(ValueError, match="one order from 0 to 100"):
        special.polygamma(order, 1.0)


def test_incomplete_gamma_over_its_range():
    a = np.array([0.01, 0.5, 1, 3, 17.5, 400, 99_999, 1e5, 1e7])[:, None]
    x = np.maximum(a + np.sqrt(a) * np.array([-3.5, -1, 0, 0.5, 2, 3.5]), a / 99)
    for name in "gammainc", "gammaincc":
        found = jit(getattr(special, name))(a, x)
        np.testing.assert_allclose(found, getattr(scipy.special, name)(a, x), 1e-11)
    ends = np.array(list(itertools.product([-1, 0, 2, np.inf, np.nan], repeat=2))).T
    assert_close(jit(special.gammainc)(*ends), scipy.special.gammainc(*ends), 1e-15)


def test_incomplete_beta_over_its_range():
    a, b = np.array(list(itertools.product([0.01, 0.5, 1, 4, 70, 3000], repeat=2))).T[..., None]
    x = scipy.special.betaincinv(a, b, np.array([1e-30, 0.01, 0.4, 0.6, 0.99]))
    x = np.clip(x, 1e-300, 1)
    np.testing.assert_allclose(jit(special.betainc)(a, b, x), scipy.special.betainc(a, b, x), 1e-11)


def test_the_derivative_by_a_whole_shape_needs_terms_that_the_value_does_not():
    # By parts, the slope of Q(a, x) at a = 1 is exp(-x) (log(x) + Euler's constant) + E1(x).
    x = np.array([0.5, 6, 30])
    expected = np.exp(-x) * (np.log(x) + np.euler_gamma) + scipy.special.exp1(x)
    np.testing.assert_allclose(vmap(grad(special.gammaincc), (None, 0))(1.0, x), expected, 1e-13)


@eager_and_compiled
def test_formulas_at_their_corners(run):
    assert run(special.comb)(np.array([50, 5, 5, 5]), np.array([7, 0, 6, -1])).tolist() == [
        99884400,
        1,
        0,
        0,
    ]
    assert run(grad(special.boxcox, 1))(np.e, 0.0) == pytest.approx(0.5)
    x, q = np.array([1, 1.001, 2, 9, 60, 300, 1e9]), np.array([[0.01], [1], [70], [1e9]])
    np.testing.assert_allclose(run(special.zeta)(x, q), scipy.special.zeta(x, q), 1e-14)
    ends = np.array(list(itertools.product([-1, 0, 2, np.nan], repeat=2))).T
    assert_same(run(special.kl_div)(*ends), scipy.special.kl_div(*ends))
    signs = np.array([-2.5, -2, -0.5, -0.0, 0, 3, np.inf, -np.inf, np.nan])
    assert_same(run(special.gammasgn)(signs), scipy.special.gammasgn(signs))


@eager_and_compiled
def test_incomplete_beta_at_a_shape_of_zero_is_its_limit(run):
    a, b = np.float32([[0, 1, 0, np.inf, 0], [1, 0, np.inf, 0, 0]])[..., None]
    at_start, at_end = [0, 1, 1], [0, 0, 1]
    expected = [at_start, at_end, at_start, at_end, [np.nan] * 3]
    np.testing.assert_array_equal(run(special.betainc)(a, b, np.float32([0, 0.5, 1])), expected)
