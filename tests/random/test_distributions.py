"""Samples against their distributions, and the functions behind them against SciPy's."""

import itertools

import numpy as np
import pytest
import scipy.special
from scipy import stats

import tracer
from tracer import numpy as tnp
from tracer import random
from tracer.random import continuous

KEY = np.uint32([0, 1])
MANY = (50_000,)
SIGNIFICANCE = 1e-3


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    return request.param


def assert_frequencies(samples, probabilities):
    """`samples` are positions in `probabilities`."""
    counts = np.bincount(np.ravel(samples).astype(int), minlength=len(probabilities))
    expected = np.asarray(probabilities) / np.sum(probabilities) * counts.sum()
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("name", "parameters", "reference"),
    [
        ("uniform", {"minval": -2, "maxval": 3}, stats.uniform(-2, 5)),
        ("uniform", {"minval": -3e38, "maxval": 3e38}, stats.uniform(-3e38, 6e38)),
        ("normal", {}, stats.norm()),
        ("exponential", {}, stats.expon()),
        ("gumbel", {}, stats.gumbel_r()),
        *[
            ("truncated_normal", {"lower": lower, "upper": upper}, stats.truncnorm(lower, upper))
            for lower, upper in [(-2, 1), (-np.inf, np.inf), (9, np.inf), (-11, -10), (0, 1e-9)]
        ],
        *[("gamma", {"a": a}, stats.gamma(a)) for a in (0.2, 1, 2.5, 1000)],
        ("loggamma", {"a": 1e-3}, stats.loggamma(1e-3)),
        *[("beta", {"a": a, "b": b}, stats.beta(a, b)) for a, b in [(0.5, 0.5), (2, 30)]],
    ],
)
@pytest.mark.slow
def test_continuous(name, parameters, reference, dtype):
    samples = np.asarray(getattr(random, name)(KEY, shape=MANY, dtype=dtype, **parameters))
    assert samples.dtype == dtype
    assert stats.kstest(samples.astype(float), reference.cdf).pvalue > SIGNIFICANCE


def test_samples_of_split_keys_are_independent():
    samples = np.asarray(tracer.vmap(lambda k: random.normal(k, MANY))(random.split(KEY, 6)))
    np.testing.assert_allclose(np.corrcoef(samples), np.eye(6), atol=0.02)


def test_the_extreme_bits_give_finite_samples(dtype):
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    unit = continuous.unit_from_bits(tnp.array([0, np.iinfo(unsigned).max], unsigned))
    assert unit.tolist() == [0, 1 - np.finfo(dtype).eps]
    for name in ("normal", "exponential", "gumbel"):
        assert np.isfinite(tracer.jit(getattr(continuous, f"{name}_from_unit"))(unit)).all()
    truncated = tracer.jit(continuous.truncated_normal_from_unit)
    for lower, upper in dtype([(-np.inf, np.inf), (-2, 2), (0, np.inf), (8, 9), (-np.inf, -50)]):
        samples = np.asarray(truncated(unit, lower, upper))
        assert ((lower < samples) & (samples < upper) & (abs(samples) < 51)).all()


def test_parameters_at_and_past_their_limits():
    shapes = np.array([0, np.inf, -0.5, -7, np.nan])
    np.testing.assert_array_equal(random.gamma(KEY, shapes), [0, np.inf, np.nan, np.nan, np.nan])
    assert set(random.beta(KEY, 1e-9, 1e-9, (50,)).tolist()) == {0, 1}
    rates = np.array([0, -1, np.nan, 1e4, np.inf])
    assert random.poisson(KEY, rates, dtype=np.int8).tolist() == [0, -1, -1, 127, 127]
    assert np.isnan(random.truncated_normal(KEY, 1, -1))
    assert random.truncated_normal(KEY, 1, 1) == pytest.approx(1)
    assert random.randint(KEY, (2,), 5, np.array([5, -9])).tolist() == [5, 5]
    assert random.bernoulli(KEY, np.array([0, 1]), (999, 2)).sum(0).tolist() == [0, 999]


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        (np.int8, -128, 128),
        (np.uint8, 3, 195),
        (np.int32, -(2**31), 2**30),
        (np.uint32, 0, 2**32),
        (np.int64, -5, 7),
        (np.int64, 0, 3 * 2**31),
        (np.int64, -(2**63), 2**62),
        (np.int64, -(2**63), 2**63),
        (np.uint64, 2**62, 2**64),
        (np.uint64, 0, 2**64),
    ],
)
def test_randint_is_unbiased(dtype, low, high):
    samples = random.randint(KEY, MANY, low, high, dtype)
    assert samples.dtype == dtype
    offsets, span = np.array(samples.tolist(), object) - low, high - low
    assert 0 <= offsets.min() <= offsets.max() < span
    bins = 12 if span % 3 == 0 else 16
    assert_frequencies(offsets * bins // span, np.ones(bins))
    assert_frequencies(offsets % bins, np.ones(bins))


def test_randint_keeps_to_what_the_dtype_holds():
    assert set(random.randint(KEY, MANY, -7, 1000, np.uint8).tolist()) == set(range(256))


@pytest.mark.parametrize("rate", [0.3, 9.9, 10, 47.5, 1e7, 1e15])
def test_poisson(rate):
    reference = stats.poisson(rate) if rate < 1e9 else stats.norm(rate, rate**0.5)
    edges = np.unique(reference.ppf(np.linspace(0.002, 0.998, 30)))
    samples = np.asarray(random.poisson(KEY, rate, MANY))
    assert_frequencies(np.searchsorted(edges, samples), np.diff([0, *reference.cdf(edges), 1]))


def test_weighted_picks():
    weights = np.array([0, 3, 1, 0, 6, 2, 0])
    assert_frequencies(random.bernoulli(KEY, 0.2, MANY), [0.8, 0.2])
    assert_frequencies(random.choice(KEY, 7, MANY, p=weights), weights)
    assert_frequencies(random.choice(KEY, np.arange(7), MANY), np.ones(7))
    with np.errstate(divide="ignore"):
        logits = np.log(np.stack([weights, weights[::-1]], axis=1))
    samples = random.categorical(KEY, logits, axis=0, shape=(*MANY, 2))
    assert_frequencies(samples[:, 0], weights)
    assert_frequencies(samples[:, 1], weights[::-1])


def test_weighted_picks_without_replacement():
    p = np.array([0.5, 0.1, 0, 0.4])
    pairs = tracer.vmap(lambda k: random.choice(k, 4, (2,), False, p))(random.split(KEY, 5000))
    expected = np.outer(p / (1 - p), p) * (1 - np.eye(4))
    assert_frequencies(pairs @ np.array([4, 1]), expected.ravel())


def test_every_permutation_is_as_likely():
    rows = random.permutation(KEY, np.tile(np.arange(4), (5000, 1)), axis=1, independent=True)
    orders = list(itertools.permutations(range(4)))
    assert_frequencies([orders.index(tuple(row)) for row in rows.tolist()], np.ones(24))


def test_whole_rows_are_picked():
    x = np.arange(24).reshape(2, 4, 3)
    order = np.asarray(random.permutation(KEY, 4))
    np.testing.assert_array_equal(random.permutation(KEY, x, axis=1), x[:, order])
    picked = random.choice(KEY, x, (1, 2), replace=False, axis=1)
    np.testing.assert_array_equal(picked, x[:, order[None, :2]])


@pytest.mark.parametrize("a", [0.05, 0.9, 1, 7, 300, 9e4, 2e5])
def test_gamma_moves_with_its_quantile(a):
    shapes, step = np.full(2000, float(a)), 1e-4 * a
    x = np.asarray(random.gamma(KEY, shapes))
    level = stats.gamma.cdf(x, a)
    expected = (
        np.log(stats.gamma.ppf(level, a + step) / stats.gamma.ppf(level, a - step)) / step / 2
    )
    gradient = tracer.grad(lambda a: random.gamma(KEY, a).sum())(shapes)
    np.testing.assert_allclose(gradient, x * expected, rtol=1e-7)


@pytest.mark.slow
def test_gradients_of_expectations(dtype):
    def mean(sampler, *parameters):
        return sampler(KEY, *parameters, MANY, dtype).mean()

    by_a, by_b = tracer.grad(mean, (1, 2))(random.beta, dtype(2), dtype(3))
    assert by_a.dtype == dtype
    assert [float(by_a), float(by_b)] == pytest.approx([3 / 25, -2 / 25], rel=0.01)
    by_a = tracer.grad(mean, 1)(random.loggamma, dtype(1e-3))
    assert float(by_a) == pytest.approx(scipy.special.polygamma(1, 1e-3), rel=0.02)


def test_the_second_derivative_of_gamma():
    def total(a):
        return random.loggamma(KEY, a, (2000,)).mean()

    expected = scipy.special.polygamma(2, 3)
    assert float(tracer.grad(tracer.grad(total))(3.0)) == pytest.approx(expected, rel=0.03)


DERIVED = [
    ("cauchy", {}, stats.cauchy()),
    ("laplace", {}, stats.laplace()),
    ("logistic", {}, stats.logistic()),
    ("maxwell", {}, stats.maxwell()),
    ("lognormal", {"sigma": 0.5}, stats.lognorm(0.5)),
    ("pareto", {"b": 3}, stats.pareto(3)),
    ("rayleigh", {"scale": 2}, stats.rayleigh(0, 2)),
    ("weibull_min", {"scale": 2, "concentration": 3}, stats.weibull_min(3, 0, 2)),
    ("triangular", {"left": 1, "mode": 2, "right": 5}, stats.triang(0.25, 1, 4)),
    ("wald", {"mean": 1e4}, stats.invgauss(1e4)),
    ("chisquare", {"df": 3}, stats.chi2(3)),
    ("f", {"dfnum": 3, "dfden": 8}, stats.f(3, 8)),
    ("t", {"df": 2.5}, stats.t(2.5)),
    ("generalized_normal", {"p": 1.5}, stats.gennorm(1.5)),
]


@pytest.mark.parametrize(("name", "parameters", "reference"), DERIVED, ids=[x[0] for x in DERIVED])
@pytest.mark.slow
def test_derived(name, parameters, reference):
    test_continuous(name, parameters, reference, np.float32)


def test_vectors_and_matrices():
    def follows(samples, reference):
        return stats.kstest(np.asarray(samples), reference.cdf).pvalue > SIGNIFICANCE

    assert follows(random.dirichlet(KEY, np.array([0.5, 2, 3]), MANY)[:, 0], stats.beta(0.5, 5))
    assert follows(abs(random.ball(KEY, 3, 1, MANY)).sum(1) ** 3, stats.uniform())
    signed = random.double_sided_maxwell(KEY, 1.0, 2.0, MANY) - 1
    assert follows(abs(signed), stats.maxwell(0, 2))
    assert_frequencies(signed > 0, [1, 1])
    frames = random.orthogonal(KEY, 2, (5000,), m=3)
    np.testing.assert_allclose(frames @ frames.mT, np.tile(np.eye(2), (5000, 1, 1)), atol=1e-14)
    assert follows(frames[:, 0, 0], stats.uniform(-1, 2))


@pytest.mark.parametrize("method", ["cholesky", "eigh", "svd"])
def test_multivariate_normal(method):
    root = np.array([[1.0, 0, 0], [2, 1, 0], [0.3, -1, method == "cholesky"]])
    samples = random.multivariate_normal(KEY, np.arange(3), root @ root.T, MANY, method=method)
    np.testing.assert_allclose(samples.mean(0), np.arange(3), atol=0.03)
    np.testing.assert_allclose(np.cov(samples.T), root @ root.T, atol=0.08)


def test_counts_of_trials():
    n, p = np.array([[7, 30, 90, 10**12], [0.5, 0.9, 0.3, 3e-12]])
    for samples, *parameters in zip(random.binomial(KEY, n, p, (*MANY, 4)).T, n, p, strict=True):
        low, high = stats.binom.interval(0.999, *parameters)
        masses = np.diff(stats.binom.cdf(np.arange(low, high), *parameters), prepend=0, append=1)
        assert_frequencies(np.clip(samples, low, high) - low, masses)
    ends = random.binomial(KEY, np.array([5, 5, 0, -1, 5]), np.array([0, 1, 0.5, 0.5, 2]))
    np.testing.assert_array_equal(ends, [0, 5, 0, np.nan, np.nan])
    waits = random.geometric(KEY, 0.5, MANY)
    assert_frequencies(np.minimum(waits, 4), [0, 4, 2, 1, 1])
    assert random.geometric(KEY, np.array([1, 0, 2]), dtype=np.int8).tolist() == [1, 127, 0]
    shares = random.multinomial(KEY, 20, np.array([0.2, 0.5, 0.3, 0]), shape=(5000, 4))
    assert (shares.sum(1) == 20).all()
    np.testing.assert_allclose(
        np.cov(shares.T), stats.multinomial.cov(20, [0.2, 0.5, 0.3, 0]), atol=0.2
    )
