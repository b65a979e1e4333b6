"""What the table of operations leaves out: extreme inputs, corners and the cost of derivatives."""

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same, eager_and_compiled, primitives_of
from tracer import lax, nn
from tracer.core.errors import DTypeError, ShapeError

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error")


@eager_and_compiled
def test_relu(run):
    x = np.array([-1, 0, 2, NAN])
    assert_same(run(nn.relu)(x), np.array([0, 0, 2, NAN]))
    assert_same(run(tracer.grad(lambda x: nn.relu(x).sum()))(x[:3]), np.array([0.0, 0, 1]))


@eager_and_compiled
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_extreme_inputs(run, dtype):
    x = np.array([-INF, -1000, 1000, INF], dtype)
    assert_same(run(nn.sigmoid)(x), np.array([0, 0, 1, 1], dtype))
    assert_same(run(nn.softplus)(x), np.array([0, 0, 1000, INF], dtype))
    assert_same(run(nn.softmax)(x[:3]), np.array([0, 0, 1], dtype))
    assert_same(run(nn.log_softmax)(x[:3]), np.array([-INF, -2000, 0], dtype))

    rows = np.array(
        [[-INF, -INF], [INF, 1000], [INF, INF], [-INF, INF], [NAN, 0], [1000, 0]], dtype
    )
    totals = run(lambda x: nn.logsumexp(x, 1))(rows)
    assert_same(totals, np.array([-INF, INF, INF, INF, NAN, 1000], dtype))


@eager_and_compiled
def test_gradients_at_extremes(run):
    assert float(run(tracer.grad(nn.sigmoid))(40.0)) == pytest.approx(4.248354255e-18, abs=1e-26)
    assert run(tracer.grad(nn.softplus))(0.0) == 0.5
    assert_same(run(tracer.grad(nn.logsumexp))(np.array([1e3, 1e3, -INF])), np.array([0.5, 0.5, 0]))
    for log_softmax in (nn.log_softmax, lambda z: np.log(nn.softmax(z))):
        loss = tracer.value_and_grad(lambda z, f=log_softmax: -f(z)[1])
        assert_same(run(loss)(np.array([1000.0, 0])), (1000.0, np.array([1.0, -1])))


def test_softmax_derivative_is_cheap():
    x, g = np.random.default_rng(0).standard_normal((2, 4, 10))

    def pull_back(x, g):
        return tracer.vjp(nn.softmax, x)[1](g)[0]

    y = np.asarray(nn.softmax(x))
    assert_close(pull_back(x, g), y * (g - (g * y).sum(-1, keepdims=True)), 1e-15)
    names = primitives_of(pull_back, x, g)
    assert [names.count(name) for name in ("exp", "reduce_max", "reduce_sum")] == [1, 1, 2]
    assert "select" not in names


@eager_and_compiled
def test_one_hot(run):
    hot = run(lambda labels: nn.one_hot(labels, 3))(np.array([2, -1, 3]))
    assert_same(hot, np.array([[0.0, 0, 1], [0, 0, 0], [0, 0, 0]]))
    assert (hot * np.ones(3, np.float32)).dtype == np.float32
    wide = run(lambda label: nn.one_hot(label, 300, dtype=bool))(np.uint8(20))
    assert_same(wide, np.arange(300) == 20)


def test_stop_gradient_takes_a_tree():
    assert tracer.grad(lambda x: x * lax.stop_gradient({"a": [x]})["a"][0])(3.0) == 3


def test_select_neither_broadcasts_nor_promotes():
    assert_same(lax.select(False, np.ones(2), np.zeros(2)), np.zeros(2))
    with pytest.raises(ShapeError, match="one shape"):
        lax.select(np.ones(2, bool), np.ones(2), np.ones(1))
    with pytest.raises(DTypeError, match="one dtype"):
        lax.select(True, np.ones(2), np.ones(2, np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_activations_reach_their_limits_with_finite_gradients(dtype):
    large = np.finfo(dtype).max / 2
    x = np.array([-INF, -large, large, INF], dtype)
    ramps = nn.silu, nn.hard_silu, nn.mish, nn.gelu, lambda x: nn.gelu(x, approximate=False)
    cases = [(ramp, [0, 0, large, INF], [0, 0, 1, 1]) for ramp in ramps] + [
        (nn.elu, [-1, -1, large, INF], [0, 0, 1, 1]),
        (nn.celu, [-1, -1, large, INF], [0, 0, 1, 1]),
        (nn.log_sigmoid, [-INF, -large, 0, 0], [1, 1, 0, 0]),
        (nn.soft_sign, [-1, -1, 1, 1], [0, 0, 0, 0]),
        (nn.hard_tanh, [-1, -1, 1, 1], [0, 0, 0, 0]),
        (nn.hard_sigmoid, [0, 0, 1, 1], [0, 0, 0, 0]),
        (nn.relu6, [0, 0, 6, 6], [0, 0, 0, 0]),
    ]
    for function, values, slopes in cases:
        assert_same(function(x), np.array(values, dtype))
        assert_close(tracer.vmap(tracer.grad(function))(x), np.array(slopes, dtype), 1e-30)
        with np.errstate(invalid="ignore"):
            assert np.isnan(function(NAN))


def test_glu_needs_an_even_size():
    with pytest.raises(ShapeError, match="even size along axis -1"):
        nn.glu(np.ones(3))


@eager_and_compiled
def test_a_mask_leaves_elements_out_of_values_and_gradients(run):
    x, mask = np.array([[1.0, NAN, 3.0], [INF, 1.0, 2.0]]), np.array([[1, 0, 1], [0, 0, 0]], bool)
    shares = nn.softmax(x[0, ::2])

    def results(x):
        slopes = tracer.grad(lambda x: nn.softmax(x, where=mask)[:, 0].sum())(x)
        totals = nn.logsumexp(x, 1, where=mask), nn.logmeanexp(x[0], where=mask[0])
        return nn.softmax(x, -1, mask), nn.log_softmax(x, where=mask), slopes, *totals

    weights, slopes, total = np.zeros((2, 3)), np.zeros((2, 3)), np.logaddexp(1, 3)
    weights[mask], slopes[mask] = shares, shares.prod() * np.array([1, -1])
    expected = weights, np.where(mask, x - total, -INF), slopes, np.array([total, -INF])
    assert_close(run(results)(x), (*expected, total - np.log(2)), 1e-15)


@eager_and_compiled
def test_small_values_keep_their_digits(run):
    x = np.array([1e-20, 50])
    np.testing.assert_allclose(run(nn.log1mexp)(x), [np.log(1e-20), -np.exp(-50)], 1e-15)
    np.testing.assert_allclose(
        run(nn.squareplus)(np.array([-1e200, 1e200])), [1e-200, 1e200], 1e-15
    )
    assert_close(run(nn.standardize)(1e9 + np.array([0, 2.0])), np.array([-1, 1.0]), 1e-5)


@eager_and_compiled
def test_attention_with_shared_heads_windows_and_lengths(run):
    q, k, v = (np.random.default_rng(n).normal(size=(2, 5, h, 3)) for n, h in enumerate([4, 2, 2]))
    lengths, bias = np.array([5, 3]), np.arange(5.0)
    options = {"is_causal": True, "local_window_size": (1, 9), "query_seq_lengths": lengths}
    found = run(lambda *xs: nn.dot_product_attention(*xs, scale=2.0, **options))(q, k, v, bias)
    expected = np.zeros_like(q)
    for batch, row, head in np.ndindex(q.shape[:3]):
        seen = batch, slice(max(row - 1, 0), row + 1), head // 2
        weights = np.exp(2 * k[seen] @ q[batch, row, head] + bias[seen[1]])
        expected[batch, row, head] = (row < lengths[batch]) * weights @ v[seen] / weights.sum()
    assert_close(found, expected, 1e-14)
