import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled

either_mode = pytest.mark.parametrize("jacobian", [tracer.jacfwd, tracer.jacrev])
MATRIX = np.arange(6.0).reshape(2, 3)
X = np.array([0.5, -1.0, 2.0])


@either_mode
@eager_and_compiled
def test_a_block_has_the_shape_of_the_result_and_then_of_the_argument(jacobian, run):
    def function(params, x):
        return {"y": params["w"] @ x + params["b"], "norm": (x * x).sum()}

    found = run(jacobian(function, argnums=(0, 1)))({"w": MATRIX, "b": 1.0}, X)
    expected = {
        "y": ({"w": np.eye(2)[:, :, None] * X, "b": np.ones(2)}, MATRIX),
        "norm": ({"w": np.zeros((2, 3)), "b": np.zeros(())}, 2 * X),
    }
    assert tracer.tree.structure(found) == tracer.tree.structure(expected)
    assert_same(found, expected)


@either_mode
def test_aux_keywords_float32_and_python_branches(jacobian):
    def function(count, x, *, scale):
        return (scale * x * x if x[0] > 0 else x), count + 1

    found, aux = jacobian(function, 1, has_aux=True)(2, X.astype(np.float32), scale=3)
    assert_same(found, np.diag(6 * X).astype(np.float32))
    assert aux == 3


@either_mode
def test_an_empty_argument_has_an_empty_jacobian(jacobian):
    assert jacobian(lambda x: x.sum() + tnp.ones(2))(np.zeros(0)).shape == (2, 0)


@eager_and_compiled
def test_hessian(run):
    def function(x, y):
        return (x**3).sum() * y, 7

    found, aux = run(tracer.hessian(function, (0, 1), has_aux=True))(X, 2.0)
    assert_close(found, ((np.diag(12 * X), 3 * X**2), (3 * X**2, 0.0)), 1e-15)
    assert aux == 7


def test_integers_are_refused_by_name():
    with pytest.raises(tracer.DTypeError, match=r"`jacfwd` needs float arguments.*`x`"):
        tracer.jacfwd(lambda x: x)(1)
    with pytest.raises(tracer.DTypeError, match=r"`jacrev` needs float results.*`result\[1\]`"):
        tracer.jacrev(lambda x: (x, x > 0))(1.0)


def test_linearize_serves_many_tangents():
    value, derivative, aux = tracer.linearize(
        lambda x, y: ([tnp.sin(x) * y, 1.0], x), X, 2.0, has_aux=True
    )
    assert_close((value, aux), ([np.sin(X) * 2, 1.0], X), 1e-15)
    assert_close(derivative(np.ones(3), 0.0), [np.cos(X) * 2, 0.0], 1e-15)
    assert_close(tracer.jit(derivative)(np.zeros(3), 1.0), [np.sin(X), 0.0], 1e-15)
    with pytest.raises(tracer.ShapeError, match=r"tangent of `x` must be f64\[3\]"):
        derivative(np.ones(2), 0.0)
