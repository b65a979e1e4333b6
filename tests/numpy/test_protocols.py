import math
from collections import deque

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.special
import scipy.stats

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tracer.core.errors import ShapeError

X = np.array([[3.0, 1.0], [2.0, 5.0]])


@eager_and_compiled
def test_plain_numpy_calls(run):
    def program(x):
        return [
            np.sqrt(x) + np.abs(X - x.T),
            np.sum(x, 0, None, None, True) * np.mean(x, axis=1),
            np.where(x > 2, x, 0),
            np.concatenate([X, x], axis=1),
            np.dot(X, x) / np.linalg.norm(x),
            np.zeros_like(x) + np.ndim(x),
            np.add.reduce(x),
            np.maximum.reduce(x, axis=None, keepdims=True),
            np.logical_and.reduce(x > 1, 1),
            np.subtract.outer(x[0], X),
            scipy.special.log1p(x),
        ]

    results = run(program)(X)
    assert isinstance(results[0], tracer.Array)
    assert_close(results, program(X), 1e-15)


def test_numpy_calls_are_differentiated():
    assert_close(tracer.grad(lambda x: np.sum(np.sin(x)))(X), np.cos(X), 1e-15)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (np.real_if_close, "numpy.real_if_close"),
        (scipy.special.zetac, "zetac"),
        (np.subtract.accumulate, "subtract.accumulate"),
    ],
)
def test_a_function_that_we_lack_runs_only_on_concrete_arrays(function, name):
    assert_same(function(tnp.asarray(X)), function(X))
    with pytest.raises(NotImplementedError, match=f"{name} cannot take a traced value"):
        tracer.make_ir(function)(X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: np.add(x, 1, dtype="f4"), "dtype"),
        (lambda x: np.divide(1, x, out=np.zeros((2, 2)), where=x > 1), "np.where.mask, divide"),
        (lambda x: np.pad(x, 1, print), "a mode among"),
        (lambda x: np.sum(x, out=np.zeros(())), "`out`"),
        (lambda x: np.multiply(x, np.float16(1)), "float16"),
    ],
)
def test_an_argument_that_we_lack_is_never_ignored(function, message):
    assert_same(function(tnp.asarray(X)), function(X))
    with pytest.raises((TypeError, NotImplementedError), match=message):
        tracer.make_ir(function)(X)


@pytest.mark.parametrize("transform", [tracer.jit, tracer.jacrev])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: np.array([x[0, 0], x[0, 1]]), "np.array"),
        (lambda x: np.asarray(x, dtype=object), "np.asarray"),
        (lambda x: np.vectorize(abs)(x), "np.vectorize"),
        (lambda x: math.sin(x[0, 0]), "math.sin"),
        (lambda x: scipy.linalg.schur(x), "scipy.linalg.schur"),
        (lambda x: scipy.stats.norm.logpdf(x), "scipy.stats.norm.logpdf"),
        (eval("lambda x: scipy.special.softmax(x)"), "softmax"),  # with no source text
    ],
)
def test_a_function_that_is_not_handed_over_is_named(transform, function, name):
    with pytest.raises(tracer.ConcretizationError, match=f"{name}.*` asked for it"):
        transform(function)(X)


def test_scipy_takes_our_arrays():
    for function in (
        scipy.linalg.expm,
        scipy.special.softmax,
        scipy.stats.zscore,
        scipy.integrate.simpson,
    ):
        assert_same(function(tnp.asarray(X)), function(X))


def test_arrays_in_other_containers_reach_numpy():
    assert_same(np.dstack(deque([tnp.asarray(X)])), X[..., None])


def test_our_shape_errors_are_kept():
    with pytest.raises(ShapeError, match="matmul needs"):
        np.ones((2, 3)) @ tnp.asarray(X)


def test_a_numpy_array_is_updated_in_place_only_by_a_concrete_one():
    def accumulate(x):
        total = same = np.ones((2, 2))
        total += x
        assert total is same
        return total

    assert_same(accumulate(tnp.asarray(X)), X + 1)
    with pytest.raises(TypeError, match=r"`a = a \+ x`"):
        tracer.make_ir(accumulate)(X)


def test_numpy_cannot_write_into_our_arrays():
    x = tnp.asarray(X)
    for write in (lambda: np.add(X, X, out=x), lambda: np.copyto(x, 0), lambda: np.add.at(x, 0, 1)):
        with pytest.raises((ValueError, TypeError), match=r"read-only|immutable"):
            write()
    assert_same(x, X)


def test_outside_transforms_numpys_functions_give_numpy_arrays():
    for function in (np.atleast_1d, np.zeros_like, np.transpose):
        assert type(function(tnp.asarray(X))) is np.ndarray


def test_scipy_can_optimise_a_compiled_function():
    def residuals(x):
        return x**2 - 4

    cost = tracer.jit(tracer.value_and_grad(lambda x: (residuals(x) ** 2).sum()))
    start, jacobian = tnp.ones(2), tracer.jacfwd(residuals)
    for found in (
        scipy.optimize.minimize(cost, start, jac=True, method="SLSQP"),
        scipy.optimize.least_squares(tracer.jit(residuals), start, jacobian),
    ):
        np.testing.assert_allclose(abs(found.x), 2, rtol=1e-3)


@pytest.mark.parametrize("name", ["lu_factor", "inv", "cholesky", "qr", "eigh"])
def test_scipy_cannot_overwrite_an_array(name):
    x = tnp.asarray([[4.0, 1], [1, 3]]).T
    getattr(scipy.linalg, name)(x, overwrite_a=True)
    assert x.tolist() == [[4, 1], [1, 3]]
