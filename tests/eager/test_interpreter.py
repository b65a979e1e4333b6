import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer.core.tracing import replay
from tracer.eager.interpreter import run


def with_a_view(x, row):
    y = x + row
    view = y.T
    return tnp.exp(y), view


def with_a_result_in_use(x, row):
    y = tnp.sin(x)
    return y, tnp.cos(y) * y, tracer.lax.stop_gradient(z := -x), z * z


FUNCTIONS = [
    with_a_view,
    with_a_result_in_use,
    lambda x, row: (x * 1.0 + 1.0, -(1.0 * x), tnp.ones_like(x) * 2.0 / 0.0, x * -0.0),
    lambda x, row: (tnp.broadcast_to(row, x.shape) * 2.0, x[:, :1] + x, tnp.tanh(x @ x.T) > 0),
    lambda x, row: (tnp.sort(x * 2.0) + 1.0, x.sum() * 3.0, tracer.jit(tnp.sin)(x + 1.0) + x),
    lambda x, row: (tnp.maximum(x + row, 0.0), tnp.minimum(row, x * x), x - tnp.exp(x)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("size", [3, 64])
def test_a_schedule_gives_the_bits_of_a_replay_and_spoils_nothing(function, size):
    values = np.random.default_rng(0).normal(size=(size, size))
    inputs = [tnp.asarray(values), tnp.asarray(values[0])]
    graph = tracer.make_ir(function)(*inputs)
    for found in run(graph, inputs), run(graph, inputs):
        for ours, expected in zip(found, replay(graph, inputs), strict=True):
            assert ours.type == expected.type
            assert type(ours.value) is np.ndarray
            assert ours.value.tobytes() == expected.value.tobytes()
    np.testing.assert_array_equal(inputs[0], values)
