"""`BCOO`, against the dense arrays that it stands for."""

import numpy as np
import pytest
import scipy.sparse

import tracer
from tests.checks import assert_close, assert_same, check_derivatives, eager_and_compiled
from tracer import jit, vmap
from tracer.experimental.sparse import BCOO
from tracer.scipy.sparse.linalg import cg

DENSE = np.array([[0, 2.0, 0, 0], [0, 0, 0, 0], [-1, 0, 0, 3]])
X = np.arange(24.0).reshape(2, 4, 3)


def expressions(m, dense):
    v = X[0, :, 0]
    products = m @ v, m @ X[0], m @ X, v[:3] @ m, X[0] @ m, X @ m, m.T @ X[0, 0]
    sums = m.sum(), m.sum(0), m.sum(-1), m + DENSE, 1 - m
    return *products, *sums, *map(dense, [m.T, -m, 2 * m, m * v, m / (v + 1), m - 3 * m])


@eager_and_compiled
@pytest.mark.parametrize("nse", [None, 5])
def test_operations_agree_with_the_dense_ones_with_or_without_padding(run, nse):
    found = run(lambda m: expressions(m, BCOO.todense))(BCOO.fromdense(DENSE, nse=nse))
    assert_close(found, expressions(DENSE, np.asarray), 1e-15)


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_array])
def test_from_scipy(form):
    m = BCOO.from_scipy_sparse(form(DENSE))
    assert (repr(m), m.nse) == ("BCOO(float64[3, 4], nse=3)", 3)
    assert_same(m.astype(np.float32).todense(), DENSE.astype(np.float32))


def test_repeats_add_up_and_padding_meets_no_infinity():
    m = BCOO(([1.0, 2.0, 5.0, 7.0], [[0, 0], [0, 0], [1, 2], [2, 1]]), shape=(2, 2))
    assert (m @ np.array([1, np.inf])).tolist() == [3, 0]
    vector = BCOO.fromdense(DENSE[2])
    assert (vector @ X[0, :, 0], X[0, :, 0] @ vector) == (27, 27)


def test_derivatives_and_batches():
    indices = BCOO.fromdense(DENSE, nse=4).indices
    check_derivatives(
        lambda data, x: BCOO((data, indices), shape=(3, 4)) @ x, (X[0, :, 1], X[1]), 2
    )
    stack = vmap(lambda x: BCOO.fromdense(x, nse=3))(np.stack([DENSE, DENSE[::-1]]))
    assert_same(vmap(lambda m: m @ X[0])(stack), np.stack([DENSE, DENSE[::-1]]) @ X[0])


def test_a_solver_takes_one():
    square = DENSE.T @ DENSE + np.eye(4)
    x, _ = jit(lambda m, b: cg(m, b, tol=1e-13))(BCOO.fromdense(square), X[0, :, 0])
    assert_close(x, np.linalg.solve(square, X[0, :, 0]), 1e-12)


def test_misuse_is_explained():
    m = BCOO.fromdense(DENSE)
    with pytest.raises(tracer.ConcretizationError, match="Pass `nse`"):
        jit(BCOO.fromdense)(DENSE)
    with pytest.raises(tracer.ShapeError, match="inner axes"):
        m @ np.ones(3)
    with pytest.raises(tracer.ShapeError, match="a row of coordinates"):
        BCOO((m.data, m.indices.T), shape=(3, 4))
    with pytest.raises(AttributeError, match="immutable"):
        m.data = -m.data
    with pytest.raises(TypeError, match="must be dense"):
        m @ m.T


def test_a_product_reads_coordinates_out_of_range_as_the_dense_matrix_does():
    places = [[0, 1], [-1, -2], [-4, 0], [1, -4], [2, 0], [0, 3], [-3, 0]]
    a, x = BCOO((2.0 ** np.arange(7), places), shape=(2, 3)), np.array([1.0, 10.0, 100.0])
    assert (a @ x).tolist() == (a.todense() @ x).tolist() == [10, 0]
