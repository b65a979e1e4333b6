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
