"""Compiled code agrees with NumPy on sizes that straddle vectors, register tiles and chunks."""

import functools

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, normal
from tests.checks import ON_GPU
from tracer import nn
from tracer.backends.codegen.host import current_target


@pytest.fixture(params=["host", "x86-64-v3", "x86-64-v2", ON_GPU], autouse=True)
def target(request, monkeypatch):
    if request.param == "gpu":
        monkeypatch.setattr(tracer, "jit", functools.partial(tracer.jit, backend="gpu"))
    elif request.param != "host":
        monkeypatch.setenv("TRACER_CPU", request.param)
    try:
        current_target()
    except ValueError as error:
        pytest.skip(str(error))


PRODUCTS = [
    (1, 1, 1),
    (2, 3, 2),
    (7, 1, 33),
    (1, 300, 67),
    (67, 300, 1),
    (20, 784, 500),
    (300, 784, 50),
    (5003, 97, 10),
    (10, 5003, 97),
    (3, 70001, 2),
    (257, 515, 389),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCTS)
def test_products_in_every_orientation(rows, depth, columns, dtype):
    def products(a, b, a_t, b_t, bias):
        return a @ b + bias, a_t.T @ b, tnp.tanh(a @ b_t.T / depth), (a_t.T @ b_t.T).T

    a, b = normal(rows, depth, dtype=dtype), normal(depth, columns, dtype=dtype)
    bias = normal(columns, dtype=dtype)
    assert_compiled_matches_eager(products, a, b, a.T.copy(), b.T.copy(), bias)


def test_integer_and_batched_products():
    a = np.arange(6 * 5 * 37, dtype=np.int32).reshape(6, 5, 37) % 11 - 5
    assert_compiled_matches_eager(lambda a: (a @ a.mT, a.mT @ a), a)
    assert_compiled_matches_eager(lambda a, b: a @ b, normal(900, 3, 3), normal(900, 3, 3))


@pytest.mark.parametrize(
    "shape", [(5, 3), (17, 33), (3, 40009), (40009, 3), (517, 263), (31, 7, 129), (2, 4099, 5)]
)
def test_reductions_along_every_axis(shape):
    def reductions(x):
        axes = [None, *range(x.ndim), (0, x.ndim - 1)]
        return [(x.sum(axis), (x * x).max(axis), (x > 2).any(axis)) for axis in axes]

    assert_compiled_matches_eager(reductions, normal(*shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize("shape", [(3, 2), (9, 35), (1031, 3), (301, 517)])
def test_views(shape, dtype):
    def views(x):
        return (
            x.T,
            x[::-1, ::-1] + x,
            x[1::2, ::2],
            x[::3].T * 2,
            tnp.stack([x[:, 0], -x[:, 1], x[:, -1]], 1),
            (x.T + 1).reshape(-1)[1:] - x.reshape(-1)[:-1],
            tnp.pad(x, ((1, 2), (3, 0)))[::-1] + 1,
            tnp.pad(x[:1] * x[-1:], 2).sum(0),
            tnp.concatenate([x, x * x, x[:, :1]], axis=1).T,
        )

    assert_compiled_matches_eager(views, (3 * normal(*shape)).astype(dtype))


@pytest.mark.parametrize(("rows", "width"), [(3, 5), (61, 3), (1009, 10), (523, 130), (2, 50021)])
def test_row_chains_with_their_gradients(rows, width):
    def loss(x, gain):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred / tnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain
        return (nn.log_softmax(scaled) * x).sum() / rows

    step = tracer.value_and_grad(loss, argnums=(0, 1))
    assert_compiled_matches_eager(step, normal(rows, width), normal(width))


@pytest.mark.parametrize("shape", [(2**25,), (2**24, 2), (2, 2**24)])
def test_long_sums_stay_accurate(shape):
    axis = int(np.argmax(shape))
    total = tracer.jit(lambda x: x.sum(axis))(np.full(shape, 0.1, np.float32))
    np.testing.assert_allclose(total, shape[axis] * float(np.float32(0.1)), rtol=5e-6)
