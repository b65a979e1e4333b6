"""Linear algebra beyond its rows: bad matrices, degenerate derivatives, odd options and errors."""

import numpy as np
import pytest
import scipy.linalg

import tracer
import tracer.numpy as tnp
from tests.checks import arrays, assert_close, assert_same, eager, on_each_backend
from tracer.numpy import linalg
from tracer.passes.pipeline import simplify
from tracer.scipy import linalg as scipy_linalg


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def definite(*shape):
    a = normal(*shape, shape[-1])
    return a @ a.mT + np.eye(shape[-1])


def operations(function, *args):
    return [node.primitive.name for node in simplify(tracer.make_ir(function)(*args)).nodes]


def everything(a):
    return {
        "solve": linalg.solve(a, a[0]),
        "cholesky": linalg.cholesky(a),
        "slogdet": linalg.slogdet(a),
        "qr": linalg.qr(a),
        "eigh": linalg.eigh(a),
        "svd": linalg.svd(a),
        "expm": scipy_linalg.expm(a / 9),
    }


@on_each_backend
@pytest.mark.parametrize("n", [4, 9])
def test_a_bad_matrix_gives_nan_in_its_own_results_and_prints_nothing(n, backend, capfd):
    good, singular, indefinite, with_nan, with_inf = a = np.stack([definite(n)] * 5)
    singular[-1], singular[:, -1] = 0, 0
    indefinite[1, 1], with_nan[2, 1], with_inf[2, 1] = -1, np.nan, np.inf
    with np.errstate(invalid="ignore"):
        results = eager(everything)(a)
    assert_close(tracer.jit(everything, backend=backend)(a), results, 1e-12)

    failures = {"solve": [1, 3, 4], "cholesky": [1, 2, 3, 4]}
    for name, result in results.items():
        failed = np.isin(range(5), failures.get(name, [3, 4]))
        for x in arrays(result):
            assert np.isnan(x[failed]).all() and not np.isnan(x[~failed]).any(), name
    assert_close(results["cholesky"][0], np.linalg.cholesky(good), 1e-14)
    assert [x[1] for x in results["slogdet"]] == [0, -np.inf]
    assert capfd.readouterr() == ("", "")


def test_what_follows_from_a_singular_matrix():
    a = np.array([[1.0, 2], [2, 4]])
    assert np.isnan(linalg.inv(a)).all()
    assert np.isnan(scipy_linalg.solve_triangular(np.triu(a, 1), a[0])).all()
    assert (linalg.det(a), linalg.matrix_rank(a), linalg.cond(a, 1)) == (0, 1, np.inf)
    assert_close(linalg.pinv(a), a / 25, 1e-15)
    assert np.isnan(linalg.cond(a * np.nan))


def cofactors(a):
    minors = [[np.delete(np.delete(a, i, 0), j, 1) for j in range(len(a))] for i in range(len(a))]
    return np.linalg.det(np.array(minors)) * (-1.0) ** np.add(*np.indices(a.shape))


def of_rank(count, n, rank):
    return normal(count, n, rank) @ normal(count, rank, n) / n


@pytest.mark.parametrize("n", [2, 3, 5, 10])
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(n):
    repeated = normal(n, n)
    repeated[0] = repeated[1]
    exact = [repeated, np.eye(n, k=1), np.diag(np.arange(n) / n), np.zeros((n, n))]
    a = np.concatenate([exact, *[of_rank(20, n, rank) for rank in (n, n - 1, n - 2)]])
    gradients = tracer.grad(lambda a: linalg.det(a).sum())(a)
    for found, matrix in zip(gradients, a, strict=True):
        assert_close(found, cofactors(matrix), 1e-11)


def test_the_second_derivative_of_det_at_a_singular_matrix():
    a, step = of_rank(1, 4, 3)[0], normal(4, 4)
    expected = (cofactors(a + 1e-6 * step) - cofactors(a - 1e-6 * step)) / 2e-6
    assert_close(tracer.jvp(tracer.grad(linalg.det), (a,), (step,))[1], expected, 1e-7)


def test_det_does_not_overflow_on_the_way():
    assert linalg.det(np.diag([1e200, 1e200, 1e-200, 1e-200, 3])) == pytest.approx(3)


def test_pinv_has_its_derivative_where_singular_values_repeat():
    assert_close(*[tracer.jacrev(f)(np.eye(3)) for f in (linalg.pinv, linalg.inv)], 1e-14)


def test_a_masked_matrix_may_be_singular():
    a = np.stack([2 * np.eye(2), np.zeros((2, 2))])

    def loss(scale, b):
        return tnp.where(np.array([[True], [False]]), linalg.solve(scale * a, b), 0).sum()

    assert_close(tracer.grad(loss, (0, 1))(1.0, np.ones(2)), (-1.0, np.full(2, 0.5)), 1e-15)


def test_a_masked_matrix_may_be_indefinite():
    def loss(scale):
        factors = linalg.cholesky(scale * np.stack([np.eye(2), -np.eye(2)]))
        return tnp.where(np.array([True, False]), linalg.trace(factors), 0).sum()

    assert tracer.grad(loss)(4.0) == 0.5


@pytest.mark.gpu
def test_eager_results_stay_on_the_gpu():
    a = definite(4)
    results = everything(tracer.device_put(a, tracer.devices("gpu")[0]))
    assert {x.device.platform for x in tracer.tree.leaves(results)} == {"gpu"}
    assert_close(results, everything(a), 1e-13)


def test_derivatives_of_solve_reuse_its_factorisation():
    def loss(a, b):
        return (linalg.solve(a, b) ** 2).sum() + linalg.slogdet(a).logabsdet

    assert operations(tracer.hessian(loss), definite(4), np.ones(4)).count("lu") == 1


def test_right_hand_sides_that_share_a_matrix_make_one_system():
    a, b = definite(2, 1, 3), normal(4, 1, 5, 3, 2)
    assert_close(linalg.solve(a, b), np.linalg.solve(a, b), 1e-13)
    graph = tracer.make_ir(tracer.vmap(linalg.solve, (None, 0)))(a[0, 0], np.ones((7, 3)))
    (solve,) = [node for node in graph.nodes if node.primitive.name == "solve"]
    assert solve.outputs[0].type.shape == (3, 7)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 2)])
def test_empty_matrices(shape):
    a = np.zeros(shape)
    assert_same(linalg.svd(a), tuple(np.linalg.svd(a)))
    assert_same(linalg.qr(a, "complete"), tuple(np.linalg.qr(a, "complete")))
    assert_same(linalg.pinv(a), np.linalg.pinv(a))


A = normal(3, 3)
OPTIONS = [
    lambda f: f.cholesky(A + 6 * np.eye(3), upper=True),
    lambda f: f.eigh(A, UPLO="U").eigenvalues,
    lambda f: f.svd(A, compute_uv=False, hermitian=True),
    lambda f: f.pinv(A, hermitian=True),
    lambda f: f.pinv(np.stack([A, A]), rtol=np.array([0.9, 0])),
    lambda f: f.matrix_rank(np.diag([3, 2, 1]), 1.5),
    lambda f: f.matrix_rank(np.diag([3, 2, 1]), rtol=0.9),
    lambda f: f.matrix_rank(np.array([0, 2])),
    lambda f: f.lstsq(A[:2], A[0, :2], rcond=-1),
    lambda f: f.cond(A[:2], -2),
    lambda f: f.norm(A, 1),
    lambda f: f.inv(np.array([[1, 2], [3, 4]])),
    lambda f: f.matrix_power(A, 1),
    lambda f: f.multi_dot([A[0], A, A[1]]),
]


@pytest.mark.parametrize("call", OPTIONS)
def test_options_are_numpys(call):
    assert_close(call(linalg), call(np.linalg), 1e-13)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("kind", ["gen", "sym", "pos"])
def test_scipys_solve_reads_what_it_is_told_to(kind, lower):
    a, options = A + 6 * np.eye(3), {"assume_a": kind, "lower": lower, "transposed": True}
    assert_close(scipy_linalg.solve(a, A, **options), scipy.linalg.solve(a, A, **options), 1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_expm_scales_each_matrix_as_it_needs(dtype):
    angles = np.array([0, 1e-3, 1, 300], dtype)
    cos, sin = np.cos(angles), np.sin(angles)
    found = tracer.jit(scipy_linalg.expm)(
        angles[:, None, None] * np.array([[0, 1], [-1, 0]], dtype)
    )
    assert_close(found, np.array([[cos, -sin], [sin, cos]]).T, 300 * np.finfo(dtype).eps)


def test_multi_dot_chooses_the_cheapest_order():
    graph = tracer.make_ir(np.linalg.multi_dot)([np.ones((9, 1)), np.ones((1, 9)), np.ones((9, 2))])
    assert [node.output.type.shape for node in graph.nodes] == [(1, 2), (9, 2)]


def test_pivots_out_of_range_are_no_swaps():
    solve, b = scipy_linalg.lu_solve, A[0]
    assert_same(solve((A, np.array([-5, 10**6, 2])), b), solve((A, np.arange(3)), b))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.inv(A[:2]), tracer.ShapeError, "inv needs square matrices"),
        (lambda: linalg.svd(A[0]), tracer.ShapeError, "svd needs matrices"),
        (lambda: linalg.solve(A, A[:2]), tracer.ShapeError, r"`b` of shape \(3,\)"),
        (lambda: linalg.solve(A, 1.0), tracer.ShapeError, r"`b` of shape \(3,\)"),
        (lambda: linalg.solve([A] * 2, [A] * 3), tracer.ShapeError, "to go with f64"),
        (lambda: linalg.lstsq([A], A), tracer.ShapeError, "one matrix"),
        (lambda: linalg.qr(A, "raw"), ValueError, "as `mode`, got 'raw'"),
        (lambda: linalg.eigh(A, "both"), ValueError, "as `UPLO`"),
        (lambda: linalg.pinv(A, 0.1, rtol=0.1), ValueError, "got both"),
        (lambda: linalg.norm(A[0], "fro"), ValueError, "a number as `ord`"),
        (lambda: linalg.norm([A], 2), tracer.ShapeError, "one axis or two"),
        (lambda: linalg.cross(A[:, :2], A[:, :2]), tracer.ShapeError, "size 3"),
        (lambda: linalg.outer(A, A), tracer.ShapeError, "two vectors"),
        (lambda: linalg.matrix_power(A, 0.5), TypeError, "integer"),
        (lambda: linalg.multi_dot([A]), ValueError, "at least two"),
        (lambda: scipy_linalg.solve(A, A, assume_a="banded"), ValueError, "as `assume_a`"),
        (lambda: scipy_linalg.solve_triangular(A, A, 3), ValueError, "as `trans`"),
        (lambda: scipy_linalg.lu_solve((A, A[0]), A), tracer.DTypeError, "an integer for each"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
