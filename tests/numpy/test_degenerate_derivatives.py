"""Derivatives at a norm of zero, at repeated values and at low rank are true, or else NaN."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, check_derivatives, eager_and_compiled
from tracer import grad, hessian, jacfwd, jacrev
from tracer.numpy import linalg
from tracer.numpy.linalg import eigh, eigvalsh, norm, svd, svdvals

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MODES = [(jacfwd, jacrev), (jacrev, jacrev), (jacfwd, jacfwd), (jacrev, jacfwd)]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def with_values(values, rows=None):
    """A matrix with these singular values, which is symmetric unless it has more `rows`."""
    n = len(values)
    left, right = (np.linalg.qr(normal(size, n))[0] for size in (rows or n, n))
    return left * values @ right.T


def second_derivatives(function, x):
    return [outer(inner(function))(x) for outer, inner in MODES]


SQUARES = {
    "norm ** 2": (lambda w: norm(w) ** 2, lambda w: w @ w),
    "norm * norm": (lambda w: norm(w) * norm(w), lambda w: w @ w),
    "half": (lambda w: 0.5 * norm(w) * norm(w), lambda w: w @ w / 2),
    "kernel": (lambda w: tnp.exp(-((norm(w) / 2) ** 2)), lambda w: tnp.exp(-w @ w / 4)),
    "called": (lambda w: tracer.jit(tnp.square)(tracer.jit(norm)(w)), lambda w: w @ w),
    "rows": (lambda w: (norm(w[:, None], axis=1, keepdims=True) ** 2).sum(), lambda w: w @ w),
    "frobenius": (lambda w: linalg.matrix_norm(w[None]) ** 2, lambda w: w @ w),
    "hypot": (lambda w: tnp.hypot(w[0], w[1]) ** 2, lambda w: w[:2] @ w[:2]),
    "std": (lambda w: w.std(ddof=1) ** 2, lambda w: w.var(ddof=1)),
    "nanstd": (lambda w: tnp.nanstd(w) ** 2, tnp.var),
}


@pytest.mark.parametrize(("function", "smooth"), SQUARES.values(), ids=SQUARES)
def test_the_square_of_a_norm_has_its_hessian_at_zero(function, smooth):
    for w in np.zeros(3), normal(3):
        assert_close(hessian(function)(w), hessian(smooth)(w), 1e-14)


def test_the_square_of_a_norm_has_its_hessian_compiled_and_batched():
    found = tracer.jit(tracer.vmap(hessian(lambda w: np.linalg.norm(w) ** 2)))(np.zeros((2, 3)))
    assert_same(found, np.stack([2 * np.eye(3)] * 2))


def test_the_square_of_a_scaled_norm_stays_in_range():
    found = tracer.jit(lambda w: (norm(w) / 1e20) ** 2)(np.float32([3e20, 4e20]))
    assert_close(found, np.float32(25), 1e-6)


@pytest.mark.parametrize("length", [norm, tnp.std, lambda w: tnp.hypot(*w)])
def test_other_second_derivatives_of_a_norm_are_nan_at_zero(length):
    def function(w):
        return tnp.cos(length(w))

    assert_same(grad(lambda w: tnp.sqrt(length(w)))(np.zeros(2)), np.zeros(2))
    for found in second_derivatives(function, np.zeros(2)):
        assert np.isnan(np.diag(found)).all()


def test_a_distance_that_stays_zero_spoils_no_hessian():
    def energy(x):
        return tnp.exp(-norm(x[:, None] - x, axis=-1)).sum()

    def without_diagonal(x):
        return 2 * sum(tnp.exp(-norm(x[i] - x[i - 1])) for i in range(3))

    x = normal(3, 2)
    found = [*second_derivatives(energy, x), tracer.jit(hessian(energy))(x)]
    assert_close(found, [hessian(without_diagonal)(x)] * 5, 1e-14)


def symmetric(a):
    return tnp.tril(a) + tnp.tril(a, -1).T


def of_gram(a):
    return ((a.T @ a) ** 2).sum()


SUMS = {
    "identity": (
        lambda a: (eigvalsh(a) ** 2).sum(),
        lambda a: (symmetric(a) ** 2).sum(),
        np.eye(3),
    ),
    "logarithm": (
        lambda a: tnp.log(eigh(a)[0] + a[0, 0]).mean(),
        lambda a: linalg.slogdet(symmetric(a) + a[0, 0] * np.eye(3))[1] / 3,
        with_values([2, 2, 1]),
    ),
    "nearly": (
        lambda a: (1 / eigvalsh(a)).sum(),
        lambda a: linalg.inv(symmetric(a)).trace(),
        with_values([2, 2 + 1e-12, 1]),
    ),
    "zero": (lambda a: (svdvals(a) ** 2).sum(), lambda a: (a * a).sum(), np.zeros((2, 3))),
    "tall": (lambda a: (svdvals(a) ** 4).sum(), of_gram, with_values([2, 2, 0], 4)),
    "wide": (lambda a: (svd(a).S ** 4).sum(), of_gram, with_values([3, 0, 0], 4).T),
}


@pytest.mark.parametrize(("function", "smooth", "a"), SUMS.values(), ids=SUMS)
def test_a_sum_over_repeated_values_has_two_derivatives(function, smooth, a):
    assert_close([grad(function)(a), jacfwd(function)(a)], [grad(smooth)(a)] * 2, 1e-13)
    assert_close(second_derivatives(function, a), [hessian(smooth)(a)] * 4, 1e-11)


def test_a_sum_over_repeated_values_has_its_hessian_compiled_and_batched():
    function, smooth, _ = SUMS["identity"]
    stack = np.stack([np.eye(3), normal(3, 3)]).astype(np.float32)
    found = tracer.jit(tracer.vmap(hessian(function)))(stack)
    assert_close(found, tracer.vmap(hessian(smooth))(stack), 1e-5)


def test_the_third_derivative_of_a_sum_is_true_or_nan():
    def function(a):
        return (eigvalsh(a) ** 3).sum()

    check_derivatives(function, (with_values([3, 2, 1]),), 3)
    assert np.isnan(jacfwd(hessian(function))(np.eye(2))).any()


def test_the_nuclear_norm_has_its_hessian_at_the_identity():
    step = normal(3, 3)
    found = tracer.jvp(grad(lambda a: norm(a, "nuc")), (np.eye(3),), (step,))[1]
    assert_close(found, (step - step.T) / 2, 1e-14)


def exponential(a):
    values, vectors = eigh(a)
    return (vectors * tnp.exp(values) @ vectors.T)[0, 1]


def rebuilt(a):
    u, values, vh = svd(a, full_matrices=False)
    return (u * values @ vh)[0, 1]


UNDEFINED = {
    "exponential": (exponential, np.eye(3)),
    "rounded exponential": (exponential, with_values([2, 2, 1])),
    "rebuilt": (rebuilt, with_values([2, 2, 1])),
    "rebuilt at low rank": (rebuilt, with_values([2, 1, 0], 4)),
    "greatest": (lambda a: eigvalsh(a)[-1], with_values([2, 2, 1])),
    "spectral norm": (lambda a: norm(a, 2), np.eye(3)),
    "nuclear norm": (lambda a: norm(a, "nuc"), with_values([2, 1, 0])),
    "least": (lambda a: svdvals(a)[-1], with_values([2, 1, 0])),
}


@pytest.mark.parametrize(("function", "a"), UNDEFINED.values(), ids=UNDEFINED)
def test_a_derivative_that_cannot_be_had_is_nan(function, a):
    assert np.isnan(grad(function)(a)).any()
    assert np.isnan(tracer.jvp(function, (a,), (normal(*a.shape),))[1])


@eager_and_compiled
def test_any_symmetric_function_of_values_has_its_gradient(run):
    a, function = with_values([2, 2, 1]), lambda a: eigvalsh(a).prod()
    assert_close(run(grad(function))(a), grad(lambda a: linalg.det(symmetric(a)))(a), 1e-14)
    assert np.isnan(hessian(function)(a)).any()


@pytest.mark.parametrize("order", [2, "nuc"])
def test_a_matrix_norm_has_a_zero_gradient_at_zero(order):
    assert_same(grad(lambda a: norm(a, order))(np.zeros((2, 2))), np.zeros((2, 2)))


@pytest.mark.parametrize(
    ("function", "a"),
    [
        (lambda a: eigh(a)[1][:, -1] ** 2 * eigh(a)[0][-1], with_values([3, 1, 1])),
        (lambda a: svd(a, full_matrices=False).U[:, 0] ** 2, with_values([3, 0, 0], 4)),
        (lambda a: svd(a, full_matrices=False).Vh[-1] ** 2, with_values([3, 2, 0], 4)),
        (lambda a: norm(a, 2), with_values([3, 1, 1])),
    ],
)
def test_ties_among_the_other_values_do_no_harm(function, a):
    check_derivatives(function, (a,), 1)


@pytest.mark.parametrize("rows", [3, 5])
def test_pinv_has_its_derivatives_when_it_drops_a_value(rows):
    a = with_values([3, 2, 0.5], rows)
    check_derivatives(lambda a: linalg.pinv(a.T, 0.3), (a,), 2)
    check_derivatives(lambda a: linalg.lstsq(a, normal(rows), 0.3)[0], (a,), 1)


def test_pinv_has_its_derivatives_at_a_constant_low_rank():
    check_derivatives(lambda x: linalg.pinv(tnp.outer(x, x[:3]), 1e-3), (normal(4),), 2)


def test_the_second_derivative_of_det_at_any_rank():
    def cofactors(a):
        minors = [np.delete(np.delete(a, i, 0), j, 1) for i, j in np.ndindex(4, 4)]
        return np.linalg.det(minors).reshape(4, 4) * (-1.0) ** np.add(*np.indices(a.shape))

    low = [normal(4, rank) @ normal(rank, 4) for rank in range(4)]
    stack, step = np.stack([*low, np.diag([1.0, 2, 0, 0]), np.eye(4, k=2)]), normal(4, 4)
    expected = [(cofactors(a + 1e-6 * step) - cofactors(a - 1e-6 * step)) / 2e-6 for a in stack]
    gradient = grad(lambda a: linalg.det(a).sum())
    found = tracer.jvp(gradient, (stack,), (np.broadcast_to(step, stack.shape),))[1]
    assert_close(found, np.array(expected), 1e-8)
    assert np.isnan(jacfwd(hessian(linalg.det))(low[1])).any()
