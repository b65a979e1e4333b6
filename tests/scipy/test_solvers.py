"""The Krylov solvers and `minimize`."""

import numpy as np
import pytest
import scipy.optimize

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close
from tracer import ShapeError, grad, jit, vmap
from tracer.scipy.optimize import minimize
from tracer.scipy.sparse.linalg import bicgstab, cg, gmres

each_solver = pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
_RNG = np.random.default_rng(0)
ROOT, B = _RNG.normal(size=(24, 24)), _RNG.normal(size=24)


def matrix_for(solver, root=ROOT):
    return root @ root.T + np.eye(24) if solver is cg else root + 8 * np.eye(24)


@each_solver
def test_the_residual_is_as_small_as_asked_at_any_scale(solver):
    a = matrix_for(solver)
    solve = jit(
        lambda b, x0, most: solver(a, b, x0, tol=1e-11, maxiter=most, M=lambda r: r / np.diag(a))
    )
    for scale in 1, 1e-200, 1e200:
        x, info = solve(scale * B, scale * B[::-1], 500)
        assert info == 0
        assert np.linalg.norm(a @ (x / scale) - B) < 2e-11 * np.linalg.norm(B)
    assert solve(B, 0 * B, 1)[1] == 1
    assert_close(solve(0 * B, B, 500), (0 * B, np.int32(0)), 0)
    x, info = solve(np.where(B > 1, np.nan, B), 0 * B, 500)
    assert np.isnan(x).all()
    assert info > 0


@each_solver
def test_derivatives_are_exact_even_from_a_start_that_needs_no_step(solver):
    exact = np.linalg.solve(matrix_for(solver), B)

    def derivatives(solve):
        def loss(root, b):
            return tnp.sin(solve(matrix_for(solver, root), b)).sum()

        return jit(lambda *args: tracer.jvp(grad(loss, (0, 1)), args, args))(ROOT, B)

    weights = np.diag(1 + B**2) + (solver is not cg) * np.eye(24, k=1) / 4
    found = derivatives(lambda a, b: solver(a, b, exact, tol=1e-12, M=weights)[0])
    assert_close(found, derivatives(tnp.linalg.solve), 1e-9)


@each_solver
def test_an_operator_on_pytrees_is_batched_in_float32(solver):
    def solve(shift, b):
        def product(x):
            return {
                "u": shift * x["u"] - tnp.roll(x["u"], 1, 0) - tnp.roll(x["u"], -1, 0),
                "v": 2 * x["v"],
            }

        x, _ = solver(product, b, tol=0, maxiter=60)
        return product(x)

    b = {"u": ROOT[:9, :2].astype(np.float32), "v": np.float32(3)}
    found = jit(vmap(solve, (0, None)))(np.float32([2.5, 9]), b)
    assert_close(found, tracer.tree.map(lambda x: np.stack([x, x]), b), 1e-5)


def test_gmres_ends_when_its_space_stops_growing_and_survives_a_singular_matrix():
    shift = np.roll(np.eye(5), 1, 0)
    assert_close(gmres(shift, np.eye(5)[0], maxiter=1), (np.eye(5)[4], np.int32(0)), 1e-15)
    x, info = gmres(0 * shift, np.eye(5)[0], maxiter=1)
    assert (np.isfinite(x).all(), info) == (True, 1)


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ShapeError, match="square matrix"):
        cg(ROOT[:2], B)
    with pytest.raises(ShapeError, match="`A\\(b\\)` with the shapes"):
        cg(lambda x: x[1:], B)
    with pytest.raises(ShapeError, match="`x0` with the shapes"):
        gmres(ROOT, B, B[1:])


def rosenbrock(x, steepness):
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_bfgs_needs_no_more_evaluations_than_scipys_by_half():
    starts = np.array([[-1.2, 1, 0.5], [0, 0, 0], [30, -20, 10], [1, 1, 1]])
    found = vmap(lambda x: minimize(rosenbrock, x, (100,), method="BFGS", tol=1e-9))(starts)
    assert_close(found.x, np.ones((4, 3)), 1e-8)
    assert (found.success.all(), found.status.tolist(), found.nit[3]) == (True, [0] * 4, 0)
    options = {"jac": scipy.optimize.rosen_der, "tol": 1e-9}
    theirs = sum(scipy.optimize.minimize(scipy.optimize.rosen, x, **options).nfev for x in starts)
    assert found.nfev.sum() < 1.5 * theirs


def test_bfgs_steps_back_from_nan_and_says_why_it_failed():
    def solve(x, most):
        return minimize(
            lambda x: (50 * x - tnp.log(x)).sum(), x, method="BFGS", options={"maxiter": most}
        )

    solve = jit(solve)
    assert_close(solve(np.array([0.5, 3]), 99).x, np.full(2, 0.02), 1e-7)
    assert [int(solve(np.array([x, 3]), 2).status) for x in (0.5, np.nan)] == [1, 3]
    with pytest.raises(ValueError, match=r"'gtol'.*got 'xtol'"):
        minimize(tnp.sum, B, method="BFGS", options={"xtol": 1})
