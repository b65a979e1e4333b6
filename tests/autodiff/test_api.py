import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracer
import tracer.numpy as tnp
from tracer import grad, jit, jvp, lax, nn, value_and_grad, vjp, vmap
from tracer.numpy import log, maximum, sqrt, where

NAN, INF = np.nan, np.inf
FIRST_ROW = np.array([[True], [False]])

# function, argument, gradient
GRADIENTS = [
    (lambda x: where(x > 0, sqrt(x), 0).sum(), [-1, 4], [0, 0.25]),
    (lambda x: where(x <= 0, x, sqrt(x)).sum(), [-1, 4], [1, 0.25]),
    (lambda x: where(x > 0, where(x < 9, sqrt(x), log(x)), 0).sum(), [-1, 4, 10], [0, 0.25, 0.1]),
    (lambda x: (lambda y: where(x > 5, y, 2 * y))(sqrt(x))[1:].sum(), [-1, 4, 16], [0, 0.5, 0.125]),
    (lambda x: sqrt(x)[1], [-1, 4], [0, 0.25]),
    (lambda x: sqrt(x)[::-2].sum(), [4, -1, 4], [0.25, 0, 0.25]),
    (lambda x: sqrt(x)[0] + sqrt(x)[2], [4, -1, 4], [0.25, 0, 0.25]),
    (lambda x: tnp.concatenate([x, sqrt(x)])[::3].sum(), [-1, 4], [1, 0.25]),
    (lambda x: maximum(sqrt((x * x).sum()), 0.5), [0, 0], [0, 0]),
    (lambda x: sqrt(x).max(), [0, 4], [0, 0.25]),
    (lambda x: where(FIRST_ROW, sqrt(x) * np.ones(3), 0).sum(), [[4], [-1]], [[0.75], [0]]),
    (lambda x: where(FIRST_ROW, sqrt(x) @ np.ones((1, 3)), 0).sum(), [[4], [-1]], [[0.75], [0]]),
    (lambda x: where(x > 0, x / 0.0, 0).sum(), [-1], [0]),
    (lambda x: where(x > 0, x * INF, 0).sum(), [-1], [0]),
    (lambda x: where(x > 0, sqrt(x).astype(np.float32), 0).sum(), [-1, 4], [0, 0.25]),
    (lambda x: sqrt(x).sum(), [-1, 0], [NAN, INF]),
    (lambda x: where(x < 0, sqrt(x), 0).sum(), [-1, 4], [NAN, 0]),
    (lambda x: (np.array([2, 3, 4, 5]) * x ** tnp.arange(4)).sum(), 0, 3),
    (lambda x: x**0 + x**1 + x**2 + x**0.0, 0, 1),
    (lambda y: 0.0**y, 2, 0),
    (lambda x: tnp.logaddexp(0, x), 0, 0.5),
    (grad(lambda x: tnp.logaddexp(0, x)), 0, 0.25),
    (grad(lambda x: tnp.logaddexp(x, 2 * x)), 0, 0.25),
    (lambda x: tnp.logaddexp(x[0], x[1]), [-INF, -INF], [0.5, 0.5]),
    (lambda x: tnp.logaddexp(x[0], x[1]), [INF, 0], [1, 0]),
    (lambda x: tnp.arctan2(x[0], x[1]), [1e-200, 1e-200], [5e199, -5e199]),
    (lambda x: tnp.arctan2(x[0], x[1]), [1e200, 1e200], [5e-201, -5e-201]),
    (tnp.arcsinh, -1e200, 1e-200),
    (nn.sigmoid, 40, 4.248354255e-18),
    (grad(lambda x: where(x > 0, sqrt(x), x**2)), -1, 2),
    (lambda x: x.prod(), [3, 0, 2], [0, 6, 0]),
    (lambda x: grad(tnp.prod)(x)[0], [3, 0, 0], [0, 0, 0]),
    (lambda x: grad(tnp.prod)(x)[1], [0, 0, 5], [5, 0, 0]),
    (lambda x: x.max(), [2, 1, 2], [0.5, 0, 0.5]),
    (lambda x: maximum(x[0], x[1]), [2, 2], [0.5, 0.5]),
    (lambda x: x * lax.stop_gradient(x), 3, 3),
    (lambda x: x[:0].sum() + x[:0].prod(), [1, 2], [0, 0]),
    (lambda x: 1.0, [1, 2], [0, 0]),
]


@pytest.mark.parametrize(
    "transform",
    [grad, lambda f: lambda x: vmap(grad(f))(x[None])[0], lambda f: grad(jit(f))],
    ids=["grad", "vmap of grad", "grad of jit"],
)
@pytest.mark.parametrize(("function", "x", "expected"), GRADIENTS, ids=range(len(GRADIENTS)))
def test_gradient_at_an_awkward_point(function, x, expected, transform):
    assert_allclose(transform(function)(np.array(x, float)), expected, rtol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: where(x > 0, jit(sqrt)(x), 0).sum(),
        lambda x: jit(lambda y: y[1])(sqrt(x)),
    ],
)
def test_masks_enter_and_leave_calls(function):
    assert_array_equal(grad(function)(np.array([-1.0, 4.0])), [0, 0.25])


def test_a_gradient_has_its_arguments_dtype():
    assert grad(lambda x: (x * np.ones(2)).sum())(np.ones(2, np.float32)).dtype == np.float32


def test_argnums_aux_and_trees():
    def function(params, label, scale, *, shift):
        return scale * params["w"] * params["b"][0] + shift, {label: 2 * scale}

    both = value_and_grad(function, argnums=(0, -1), has_aux=True)
    (value, aux), gradients = both({"w": 2.0, "b": [3.0]}, "twice", 5.0, shift=1.0)
    assert (value, aux) == (31, {"twice": 10})
    assert gradients == ({"w": 15, "b": [10]}, 6)


def test_jvp_and_vjp_with_integer_results_and_aux():
    def function(x):
        return (x * x, x.astype(int)), x + 1

    assert jvp(function, (3.0,), (2.0,), has_aux=True) == ((9, 3), (12, 0), 4)
    value, pullback, aux = vjp(function, 3.0, has_aux=True)
    assert (value, aux) == ((9, 3), 4)
    assert [pullback((seed, 0)) for seed in (1.0, 2.0)] == [(6,), (12,)]


def test_nested_derivatives_keep_their_variables_apart():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: jvp(lambda y: x * y * y, (x,), (1.0,))[1])(3.0) == 12
    assert grad(grad(grad(grad(lambda x: x**5))))(2.0) == 240


def test_a_pullback_does_not_see_later_changes_to_numpy_arrays():
    x, scale = np.array([1.0, 2.0]), np.array([3.0, 3.0])
    _, pullback = vjp(lambda x: x * x * scale, x)
    x[:] = scale[:] = 0
    assert_array_equal(pullback(np.ones(2))[0], [6, 12])


def test_a_deep_graph_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = -x[::-1]
        return x[0]

    assert_array_equal(vmap(grad(chain))(np.ones((1, 2))), [[1, 0]])


ONES = np.ones(3)
BAD_CALLS = {
    r"one float scalar, got f64\[3\]": lambda: grad(tnp.sin)(ONES),
    r"one float scalar, got i64\[\]": lambda: grad(lambda x: x.astype(int))(1.0),
    "has_aux=True": lambda: grad(lambda x: (x, x))(1.0),
    "returns a pair": lambda: grad(tnp.sin, has_aux=True)(1.0),
    r"float arguments, got i64\[\] for `p\['n'\]`": lambda: grad(lambda p: 1.0)({"n": 3}),
    r"argument `p\[1\]`.*got str": lambda: grad(lambda p: 1.0)([1.0, "adam"]),
    r"cannot return `result\[1\]`": lambda: vjp(lambda x: (x, "done"), 1.0),
    "1 positional argument": lambda: grad(tnp.sin, argnums=1)(1.0),
    "each argument once": lambda: grad(tnp.sin, argnums=(0, 0))(1.0),
    "needs a function": lambda: grad(1.0),
    "tuple of primals": lambda: jvp(tnp.sin, ONES, ONES),
    "must have the structure": lambda: jvp(tnp.sin, (1.0,), (1.0, 1.0)),
    r"tangent of `x` must be f64\[3\], got f64\[\]": lambda: jvp(lambda x: x, (ONES,), (1.0,)),
    r"must be f64\[3\], got f32\[3\]": lambda: vjp(tnp.sin, ONES)[1](ONES.astype(np.float32)),
    "would drop the gradient": lambda: grad(lambda x: x * float(x))(1.0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_explained_and_the_next_call_works(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()
    assert tracer.block_until_ready(grad(lambda x: x * x)(3.0)) == 6


def test_integer_primals_have_zero_tangents_and_cotangents():
    def function(state, flag):
        return where(flag, state["x"] ** 2 * np.asarray(state["n"]), 0), state["n"] + 1

    primals = {"n": np.int32(3), "x": 2.0}, True
    _, (slope, count) = jvp(function, primals, ({"n": 0, "x": 1.0}, False))
    assert (slope, count) == (12, 0)
    state, flag = vjp(function, *primals)[1]((1.0, 0))
    assert (state["x"], state["n"], state["n"].dtype, flag) == (12, 0, np.int32, False)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda y: y[:1].sum() + y[1:].sum(), [NAN, 0.25, 0.125]),
        (lambda y: where(False, y[:1], 0).sum() + y[1:].sum(), [0, 0.25, 0.125]),
        (lambda y: y[:2][1] + y[2:][0], [0, 0.25, 0.125]),
        (lambda y: y[1] + y[2] + y[1], [0, 0.5, 0.125]),
        (lambda y: y[1:].sum() + y[2:].sum(), [0, 0.25, 0.25]),
    ],
)
def test_the_cotangents_of_slices_meet_with_their_masks(function, expected):
    assert_array_equal(grad(lambda x: function(sqrt(x)))(np.array([-1.0, 4, 16])), expected)
