"""`custom_linear_solve` and `custom_root`. Their rows check derivatives and batching."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, check_derivatives, eager_and_compiled
from tracer import grad, lax

A, B = np.array([[4.0, 1.0], [-2.0, 3.0]]), np.array([1.0, 2.0])


def on_host(matrix):
    """A solver that has no derivative of its own."""
    return lambda _, b: (tracer.pure_callback(np.linalg.solve, b, matrix, b), b.sum())


@eager_and_compiled
def test_a_solver_is_never_differentiated(run):
    def solution(a, b):
        return lax.custom_linear_solve(lambda x: a @ x, b, on_host(a), on_host(a.T), has_aux=True)

    assert_close(run(solution)(A, B), (np.linalg.solve(A, B), B.sum()), 1e-15)
    check_derivatives(run(lambda a, b: solution(a, b)[0]), (A, B), 2)
    assert_close(run(grad(lambda b: solution(A, b)[1]))(B), np.zeros(2), 0)


def test_reverse_mode_needs_the_transposed_system():
    def total(b, **options):
        return lax.custom_linear_solve(lambda x: 2 * x, b, lambda _, y: y / 2, **options).sum()

    assert tracer.jvp(total, (B,), (B,))[1] == 1.5
    assert grad(lambda b: total(b, symmetric=True))(B).tolist() == [0.5, 0.5]
    with pytest.raises(TypeError, match="Pass `transpose_solve`"):
        grad(total)(B)


@eager_and_compiled
def test_a_root_found_by_bisection_has_derivatives_of_any_order(run):
    def bisect(f, guess):
        def halve(_, ends):
            middle = (ends[0] + ends[1]) / 2
            return tuple(
                tnp.where(f(middle) > 0, *pair)
                for pair in zip((ends[0], middle), (middle, ends[1]), strict=True)
            )

        return lax.fori_loop(0, 60, halve, (0 * guess, guess))[0], 60

    def root(a):
        # This way of solving closes over the parameter, and so must be differentiated by it.
        x, count = lax.custom_root(
            lambda x: x * x - a, 9.0, bisect, lambda g, y: a * y / g(a), True
        )
        return x + 0 * count

    found = run(lambda a: [root(a), grad(root)(a), grad(grad(root))(a)])(4.0)
    assert_close(found, [2.0, 1 / 4, -1 / 32], 1e-14)


@eager_and_compiled
def test_a_solution_must_be_like_the_right_hand_side(run):
    with pytest.raises(tracer.ShapeError, match=r"solution of `b` must be f64\[2\]"):
        run(lambda b: lax.custom_linear_solve(tnp.positive, b, lambda _, y: y[:1]))(B)
    with pytest.raises(tracer.DTypeError, match="needs floats in `initial_guess`"):
        run(lambda x: lax.custom_root(tnp.sin, x, min, min))(1)
