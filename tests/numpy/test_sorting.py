"""Sorting, running totals and what is built on them, at the lengths where algorithms change."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.cases import special_values
from tests.checks import assert_close, assert_same, on_each_backend
from tracer import grad, jit, lax
from tracer.backends.cpu.libraries import sorting as native
from tracer.backends.cuda.ir import Launch
from tracer.backends.cuda.pipeline import compile_graph
from tracer.backends.cuda.target import Target
from tracer.backends.loop_ir.steps import HostCall, all_steps
from tracer.core import dtypes
from tracer.core.errors import ConcretizationError, DTypeError, ShapeError

RNG = np.random.default_rng(0)
X = np.array([3.0, 0, 2, 2])
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull
closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased""".split()  # noqa: SIM905


def awkward(shape, dtype):
    """Many ties, every special value, and floats that differ only in their last bits."""
    pool = special_values(np.dtype(dtype))
    if pool.dtype.kind == "f":
        pool = np.concatenate([pool, -pool, 1 + np.finfo(dtype).eps * np.arange(9, dtype=dtype)])
    return np.random.default_rng(0).choice(pool, shape)


def assert_sorted(x, values, indices):
    order = np.argsort(x, stable=True)
    expected = np.take_along_axis(x, order, -1)
    assert_same([values, indices], [expected, order])
    assert_same(np.signbit(values) & (expected == 0), np.signbit(expected) & (expected == 0))


def both_sorts(x):
    return tnp.sort(x), tnp.argsort(x)


@pytest.mark.parametrize("dtype", dtypes.REAL, ids=str)
def test_long_sorts_are_stable(dtype):
    x = awkward((3, 1500), dtype)
    assert_sorted(x, *both_sorts(x))
    assert_sorted(x, *jit(lambda x: both_sorts(x))(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.int64, bool])
def test_long_sorts_are_stable_on_a_gpu(dtype):
    x = awkward((2, 300), dtype)
    assert_sorted(x, *jit(both_sorts, backend="gpu")(x))


def test_sorting_needs_only_numpys_comparison(monkeypatch):
    compare = native._functions_of(dtypes.FLOAT64)[1]
    monkeypatch.setattr(native, "_functions_of", lambda dtype: (None, compare))
    monkeypatch.setattr(native, "_routine", native._routine.__wrapped__)
    x = awkward(101, np.float64)
    assert_sorted(x, *jit(lambda x: (tnp.sort(x), np.argsort(awkward(101, float), stable=True)))(x))


def test_descending_is_stable_with_nan_last():
    x = np.array([1, np.nan, -0.0, 3, 0.0, 1])
    assert_same(tnp.argsort(x, descending=True), np.array([3, 0, 5, 2, 4, 1]))
    assert_same(tnp.sort(x, descending=True), x[[3, 0, 5, 2, 4, 1]])
    assert tnp.sort(np.array([0, -128, 127], np.int8), descending=True).tolist() == [127, 0, -128]


@pytest.mark.parametrize(("length", "k"), [(1100, 1), (5000, 3), (1001, 20), (40, 40), (5, 0)])
def test_top_k_puts_nan_and_earlier_ties_first(length, k):
    x = np.stack([awkward(length, np.float32), RNG.integers(300, size=length), [-np.inf] * length])
    order = np.lexsort((-x, ~np.isnan(x)))[:, :k]
    assert_same(jit(lambda x: lax.top_k(x, k))(x), (np.take_along_axis(x, order, 1), order))


def test_selection_in_long_lines():
    def select(x, q):
        return tnp.partition(x, -7), x[tnp.argpartition(x, 9)], np.median(x), np.quantile(x, q)

    x, q = RNG.normal(size=20_000), np.array([0.1, 0.95])
    high, low, middle, ends = map(np.asarray, jit(select)(x, q))
    for parted, place in (high, len(x) - 7), (low, 9):
        assert parted[:place].max() < parted[place] < parted[place + 1 :].min()
        assert_same(np.sort(parted), np.sort(x))
    assert_close([middle, ends], [np.median(x), np.quantile(x, q)], 1e-15)
    assert_close(tracer.vmap(tnp.quantile, (None, 0))(x, q), ends, 1e-15)


@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method):
    levels = np.linspace(0, 1, 17)
    for x in RNG.normal(size=8), RNG.integers(9, size=5), np.array([1, np.nan, 2, 5]):
        for name in "quantile", "nanquantile":
            ours, theirs = (getattr(xp, name)(x, levels, method=method) for xp in (tnp, np))
            assert_close(ours, theirs, 1e-14)


@on_each_backend
def test_a_sum_of_terms_that_are_not_negative_never_falls(backend):
    x = (10 ** RNG.uniform(-9, 0, 3000) * (RNG.random(3000) < 0.5)).astype(np.float32)
    sums = np.asarray(jit(tnp.cumsum, backend=backend)(x))
    assert (np.diff(sums) >= 0).all()
    assert not np.diff(sums)[x[1:] == 0].any()
    np.testing.assert_allclose(sums, np.cumsum(x, dtype=float), 1e-6)


def test_a_float32_sum_does_not_stall():
    assert jit(lambda x: tnp.cumsum(tnp.broadcast_to(x, 2**25))[-1])(np.float32(1)) == 2**25
    assert tnp.cumsum(np.array([2**24] + [1] * 1000, np.float32))[-1] == 2**24 + 1000


def test_gradients_of_running_totals():
    assert grad(lambda x: tnp.cumprod(x).sum())(X[:3]).tolist() == [1, 9, 0]
    assert grad(lambda x: lax.cummax(x).sum())(X[::-1]).tolist() == [3, 0, 0, 1]
    x = np.array([4, -1, np.nan])
    for total in tnp.cumsum, tnp.cumprod, lax.cumlogsumexp:
        first = grad(lambda x, total=total: total(tnp.sqrt(x))[0])
        assert first(x).tolist() == jit(first)(x).tolist() == [0.25, 0, 0]
    assert grad(lambda x: lax.cumlogsumexp(x)[-1])(np.array([-np.inf, 0])).tolist() == [0, 1]


def test_associative_scan_keeps_the_order_of_its_operands():
    def compose(earlier, later):
        return {"m": later["m"] @ earlier["m"], "n": earlier["n"] + later["n"]}

    m = RNG.integers(3, size=(7, 2, 2))
    totals = lax.associative_scan(compose, {"m": m, "n": np.ones(7, int)})
    assert_same(totals["m"][5], np.linalg.multi_dot(m[5::-1]))
    assert totals["n"].tolist() == [1, 2, 3, 4, 5, 6, 7]


@on_each_backend
def test_searching_among_special_values(backend):
    def search(a, v):
        return np.searchsorted(a, v), a.searchsorted(v, "right"), np.isin(v, a[::2])

    a, v = np.sort(awkward(90, np.float32)), special_values(dtypes.FLOAT64)
    assert_same(jit(search, backend=backend)(a, v), search(a, v))


def test_values_on_the_edges_of_many_bins():
    x = np.concatenate([np.linspace(-1, 2, 301), [np.nan, np.inf, -5]]).astype(np.float32)
    assert_same(jit(lambda x: np.histogram(x, 100, (-1, 2)))(x), np.histogram(x, 100, (-1, 2)))
    x = X.astype(int)
    for options in {"bins": "fd"}, {"bins": [0, 1, 5], "density": True}, {"range": (2, 2)}:
        assert_close(tnp.histogram(x, **options), np.histogram(x, **options), 1e-15)


@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_lengths_that_depend_on_values(place):
    def everything(xp, x):
        return [
            xp.nonzero(x),
            xp.unique(x, True, True, True),
            xp.unique(x[:, :2], True, True, True, axis=0),
            xp.compress([0, 1], x, 1),
            xp.intersect1d(x, x[1], return_indices=True),
            xp.setdiff1d(x[1], x[0], assume_unique=True),
            xp.bincount(x[1, :2].astype(int), minlength=2),
        ]

    x = np.array([[2, 0, np.nan], [1, 2, np.nan], [2, 0, 0]])
    results = everything(tnp, tracer.device_put(x, place))
    assert {y.device.platform for y in tracer.tree.leaves(results)} == {place}
    assert_same(results, everything(np, x))


def test_a_size_cuts_or_fills():
    def sized(x):
        return tnp.unique_all(x, size=5), tnp.nonzero(x.reshape(2, 2), size=4, fill_value=(7, 8))

    found, places = tracer.tree.map(lambda x: x.tolist(), jit(sized)(X))
    assert found == ([0, 2, 3, 0, 0], [1, 2, 0, 1, 1], [2, 0, 1, 1], [1, 2, 1, 0, 0])
    assert places == ([0, 1, 1, 7], [0, 0, 1, 8])
    assert tnp.unique_counts(X, size=2).counts.tolist() == [1, 2]
    assert tnp.bincount([0, 5, 1, 1], length=3).tolist() == [1, 2, 0]
    assert len(tnp.unique_values([np.nan, np.nan])) == 2
    assert grad(lambda x: tnp.extract(x > 1, x).sum())(X).tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("function", [np.sort, np.argsort, np.cumsum, np.cumprod, np.median])
def test_a_gpu_needs_few_kernels_and_no_host(function):
    graph = tracer.make_ir(function)(np.broadcast_to(np.float32(0), 10**6))
    flat = list(all_steps(compile_graph(graph, (), Target(90, 132)).steps))
    assert not any(isinstance(command, HostCall) for command in flat)
    assert sum(isinstance(command, Launch) for command in flat) <= 12


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (tnp.nonzero, ConcretizationError, "size="),
        (tnp.unique, ConcretizationError, "size="),
        (lambda x: tnp.bincount(x.astype(int)), ConcretizationError, "length="),
        (lambda x: tnp.bincount(-x.astype(int), length=3), ValueError, "not negative"),
        (tnp.bincount, DTypeError, "integers"),
        (lambda x: tnp.quantile(x, x[0]), ValueError, "from 0 to 1"),
        (lambda x: tnp.percentile(x, 5, method="best"), ValueError, "hazen"),
        (lambda x: tnp.digitize(1, x), ValueError, "in order"),
        (lambda x: tnp.histogram(x, x), ValueError, "increase"),
        (lambda x: tnp.histogram(x / 0), ValueError, "finite"),
        (lambda x: tnp.histogram(x, "auto"), NotImplementedError, "number of bins"),
        (lambda x: tnp.compress(x > 0, x[:2], size=1), IndexError, "item 3 of 2"),
        (lambda x: tnp.sort(x, kind="bubble"), ValueError, "mergesort"),
        (lambda x: tnp.partition(x, 4), ValueError, "from -4 to 3"),
        (lambda x: lax.top_k(x, 5), ValueError, "from 0 to 4"),
        (lambda x: tnp.searchsorted(x, x, "middle"), ValueError, "left"),
        (lambda x: tnp.lexsort([x, x[1:]]), ShapeError, "one shape"),
        (lambda x: tnp.cumulative_sum(x[None]), ShapeError, "axis"),
        (lambda x: lax.associative_scan(tnp.less, x), TypeError, "returns what it takes"),
    ],
)
def test_errors(function, error, words):
    with pytest.raises(error, match=words):
        jit(function)(X)
