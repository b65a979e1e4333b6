import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tracer import ShapeDtypeStruct, grad, jit, lax, pure_callback, vmap

X = np.array([0.3, -1.2, 2.0])


@eager_and_compiled
def test_trees_and_keywords_go_in_and_out(run):
    def host(pair, *, label):
        assert type(pair[0]) is np.ndarray
        pair[0][:] = np.sort(pair[0])
        return {"sorted": pair[0], "length": len(label), "half": 0.5}

    def function(x):
        types = {"sorted": x, "length": ShapeDtypeStruct((), "int32"), "half": np.float32(0)}
        return pure_callback(host, types, (x, None), label="abc"), x

    expected = {"sorted": np.sort(X), "length": np.int32(3), "half": np.float32(0.5)}
    assert_same(run(function)(X), (expected, X))


def test_a_result_does_not_alias_what_the_callback_keeps():
    kept = np.zeros(3)
    result = pure_callback(lambda: kept, kept)
    kept[:] = 1
    assert result.tolist() == [0, 0, 0]


@eager_and_compiled
@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        (None, [((), ())] * 6),
        ("expand_dims", [((2, 1), (1, 3))]),
        ("broadcast_all", [((2, 3), (2, 3))]),
    ],
)
def test_vmap_methods(run, method, shapes):
    seen = []

    def host(a, b):
        seen.append((a.shape, b.shape))
        return a * b

    def product(a, b):
        return pure_callback(host, a, a, b, vmap_method=method)

    assert_same(run(vmap(vmap(product, (None, 0)), (0, None)))(X[:2], X), np.outer(X[:2], X))
    assert seen == shapes


@eager_and_compiled
@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ([X], TypeError, "a result with the structure"),
        ({"y": X[:2]}, tracer.ShapeError, r"`result\['y'\]` as f64\[3\], got f64\[2\]"),
        ({"y": X.astype("float32")}, tracer.DTypeError, r"got f32\[3\]"),
        ({"y": "text"}, TypeError, "gave no array"),
    ],
)
def test_a_wrong_result_is_reported(run, result, error, message):
    with pytest.raises(error, match=message):
        run(lambda x: pure_callback(lambda _: result, {"y": x}, x))(X)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="`vmap_method` must be one of"):
        pure_callback(np.sin, X, X, vmap_method="vectorized")
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        pure_callback(np.sin, np.float32, X)


@eager_and_compiled
def test_a_derivative_needs_a_custom_rule(run):
    def exp(x):
        return pure_callback(np.exp, x, x)

    with pytest.raises(TypeError, match="custom_jvp"):
        run(grad(exp))(1.0)
    with_rule = tracer.custom_jvp(exp)
    with_rule.defjvps(lambda t, result, x: result * t)
    assert_close(run(vmap(grad(grad(with_rule))))(X), np.exp(X), 1e-15)


def test_an_exception_in_a_loop_reaches_the_caller_and_loses_no_donated_argument():
    def host(i):
        if i == 2:
            raise KeyError("the third step")
        return 1.0

    def function(x):
        return lax.fori_loop(0, 5, lambda i, x: x + pure_callback(host, 0.0, i), x + 1)

    x = tnp.zeros(1000)
    with pytest.raises(KeyError, match="third step"):
        jit(function, donate_argnums=0)(x)
    assert_same(x, np.zeros(1000))


def test_a_callback_may_call_the_jitted_function_that_called_it():
    @jit
    def factorial(n):
        return n * pure_callback(lambda n: factorial(n - 1) if n > 1 else 1, n, n)

    assert factorial(5) == 120


def test_a_callback_is_not_traced_when_python_branches_on_its_result():
    def function(x):
        return x * x if pure_callback(lambda a: tnp.sum(a) > 0, np.True_, x) else x

    assert grad(function)(3.0) == 6
