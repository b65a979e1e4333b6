"""Complex numbers: branch cuts and special values, ranges, gradients, and their use in solvers."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

import tracer
import tracer.numpy as tnp
from tests.checks import (
    arrays,
    assert_close,
    assert_same,
    check_derivatives,
    eager,
    eager_and_compiled,
    on_each_backend,
)
from tracer import lax
from tracer.experimental.ode import odeint
from tracer.experimental.sparse import BCOO
from tracer.scipy.sparse.linalg import bicgstab, cg, gmres

ELEMENTARY = "sqrt exp log log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh"
ELEMENTARY = [*ELEMENTARY.split(), "arctanh", "expm1"]
each_width = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


def drawn(*shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def grid(sizes, dtype):
    """Every pair of these sizes, with each pair of signs."""
    parts = [sign * float(size) for size in sizes for sign in (1, -1)]
    return np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)], dtype)


def compiled_and_exact(z, backend):
    """Each elementary function's name and values, and NumPy's in a greater precision."""
    found = tracer.jit(lambda z: [getattr(tnp, name)(z) for name in ELEMENTARY], backend=backend)(z)
    with np.errstate(all="ignore"):
        for name, values in zip(ELEMENTARY, found, strict=True):
            yield (
                name,
                np.asarray(values),
                getattr(np, name)(z.astype(np.clongdouble)).astype(z.dtype),
            )


@on_each_backend
@each_width
def test_elementary_functions_have_numpys_cuts_and_signed_zeros(dtype, backend):
    limits = np.finfo(dtype)
    z = grid([0, 1e-30, 1e-3, 0.5, 1, 1.5, 3, 20, 80, 1e5, 1e30, limits.max / 2], dtype)
    for name, found, exact in compiled_and_exact(z, backend):
        is_fair = np.isfinite(exact)
        if name in ("log1p", "expm1"):  # NumPy's own lose the digits of a small operand.
            is_fair &= abs(z) > 1e-4
        found, exact = found[is_fair], exact[is_fair]
        np.testing.assert_allclose(found, exact, 16 * limits.eps, limits.tiny, err_msg=name)
        for part in (np.real, np.imag) * (name not in ("log1p", "expm1")):
            assert np.array_equal(np.signbit(part(found)), np.signbit(part(exact))), name


def test_infinities_and_nans_are_those_of_c99():
    z = grid([0, 1, 2, np.inf, np.nan], np.complex128)
    for name, found, exact in compiled_and_exact(z, "cpu"):
        # The standard leaves the sign open beside a NaN.
        size = np.where(np.isnan(exact) | np.isnan(z) | np.isinf(z.imag), np.abs, np.positive)
        for part in (np.real, np.imag) * (name not in ("log1p", "expm1")):
            sized = [[f(x) for f, x in zip(size, part(y), strict=True)] for y in (found, exact)]
            np.testing.assert_allclose(*sized, 1e-15, err_msg=name)


@eager_and_compiled
@each_width
def test_division_and_size_neither_overflow_nor_underflow(run, dtype):
    limits = np.finfo(dtype)
    z = np.array([limits.max / 16, limits.tiny], dtype) * dtype(3 + 4j)
    quotient, size = run(lambda z: (z / z.conj(), abs(z)))(z)
    np.testing.assert_allclose(quotient, (3 + 4j) / (3 - 4j), 4 * limits.eps)
    np.testing.assert_allclose(size, 5 * np.array([limits.max / 16, limits.tiny]), 4 * limits.eps)


def test_small_operands_keep_their_digits():
    z = np.array(1e-20 + 2e-20j)
    assert_close(
        [1e20 * y for y in tracer.jit(lambda z: (tnp.log1p(z), tnp.expm1(z)))(z)],
        [1e20 * z] * 2,
        1e-15,
    )


@eager_and_compiled
def test_promotion_keeps_the_precision_of_the_parts(run):
    single, whole = np.ones(2, np.float32), np.ones(2, np.int32)
    found = run(lambda x, n: (x * 1j, x + 1j * n, (x * 1j) * np.ones(2), n * np.complex64(1)))(
        single, whole
    )
    assert [x.dtype.name for x in found] == ["complex64", "complex64", "complex128", "complex64"]


def test_a_python_complex_is_a_weak_argument():
    scaled = tracer.jit(lambda c, x: c * x)
    for number in 1j, 2 + 3j, -1j:
        assert_same(scaled(number, np.ones(2, np.float32)), np.full(2, number, np.complex64))


def test_imaginary_parts_are_never_dropped_in_silence():
    z = tnp.asarray([1 + 2j])
    with pytest.warns(np.exceptions.ComplexWarning):
        assert_same(z.astype(float), np.ones(1))
    for drop in float, lambda x: tnp.zeros(1).at[0].set(x), lambda x: tnp.asarray([x], float):
        with pytest.raises(TypeError, match=r"real|cannot hold"):
            drop(z[0])


def test_the_gradient_of_a_real_function_is_the_conjugate_of_its_ascent():
    assert tracer.grad(lambda z: abs(z) ** 2)(3 + 4j) == pytest.approx(6 - 8j)
    assert tracer.grad(lambda x: (x * (2 + 3j)).imag)(1.0) == 3


def test_a_complex_result_needs_a_promise():
    for derivative in tracer.grad, tracer.jacrev, tracer.jacfwd:
        with pytest.raises(tracer.DTypeError, match="holomorphic"):
            derivative(tnp.sin)(1 + 2j)
        assert derivative(tnp.sin, holomorphic=True)(1 + 2j) == pytest.approx(np.cos(1 + 2j))


@pytest.mark.parametrize("shape", [(3, 3), (4, 2), (2, 4)])
def test_spectral_sums_have_second_derivatives(shape):
    def sums(a):
        square = a[:2, :2]
        return tnp.linalg.matrix_norm(a, ord="nuc"), tnp.sum(tnp.sin(tnp.linalg.eigvalsh(square)))

    check_derivatives(sums, [drawn(*shape)], 2)


@eager_and_compiled
def test_eigenvectors_move_as_lapack_scales_them(run):
    for a in drawn(4, 4), drawn(4, 4).real:
        values, vectors = arrays(run(tnp.linalg.eig)(a))
        assert_close(a @ vectors, vectors * values, 1e-14)
        step, change = 1e-6, a.T
        before, after = (np.linalg.eig(a + sign * step * change)[1] + 0j for sign in (-1, 1))
        # The element that is made real may come out with either sign.
        before, after = (x * np.sign(np.vecdot(vectors, x, axis=0).real) for x in (before, after))
        tangent = run(lambda a, t: tracer.jvp(tnp.linalg.eig, (a,), (t,))[1][1])(a, change)
        assert_close(tangent, (after - before) / (2 * step), 1e-8)


@eager_and_compiled
def test_a_matrix_that_is_not_finite_spoils_only_its_own_factors(run):
    a = drawn(2, 3, 3)
    a[0, 0, 0] = np.nan
    for values in run(lambda a: (tnp.linalg.eigvals(a), tnp.linalg.svdvals(a)))(a):
        assert np.isnan(values[0]).all() and np.isfinite(values[1]).all()


@pytest.mark.parametrize("solver", [cg, bicgstab, gmres])
def test_krylov_solvers_and_their_gradients(solver):
    a, b = drawn(6, 6) / 4, drawn(6, seed=1)
    a = 3 * np.eye(6) + (a + a.conj().T if solver is cg else a)

    def loss(solve):
        return tracer.value_and_grad(lambda b: (solve(b) ** 2).real.sum())(b)

    found = loss(lambda b: solver(a, b, tol=1e-13)[0])
    assert_close(found, loss(lambda b: tnp.linalg.solve(a, b)), 1e-11)


def test_odeint_follows_schroedingers_equation():
    h, start = drawn(3, 3), drawn(3, seed=1)

    def loss(end):
        return tracer.value_and_grad(lambda t, y: abs(end(t, y)[0]) ** 2, (0, 1))(0.5, start)

    found = loss(lambda t, y: odeint(lambda y, _: -1j * h @ y, y, tnp.stack([0.0, t]))[1])
    assert_close(found, loss(lambda t, y: tracer.scipy.linalg.expm(-1j * h * t) @ y), 1e-6)
    assert_close(found[0], abs(scipy.linalg.expm(-0.5j * h) @ start)[0] ** 2, 1e-6)


def test_a_sparse_matrix_may_be_complex():
    a, x = np.triu(drawn(4, 4)), drawn(4, seed=1)
    assert_close(
        tracer.jit(lambda m: m @ x)(BCOO.from_scipy_sparse(scipy.sparse.csr_array(a))), a @ x, 1e-14
    )


def test_complex_normal_samples_have_a_variance_of_one():
    z = np.asarray(tracer.random.normal(tracer.random.key(0), (20_000,), np.complex64))
    assert z.dtype == np.complex64
    assert np.mean(abs(z) ** 2) == pytest.approx(1, abs=0.03) and abs(np.mean(z * z)) < 0.03


@on_each_backend
def test_loops_branches_and_callbacks_carry_complex_values(backend):
    def program(z):
        def step(total, x):
            total = lax.cond(x.real > 0, lambda: total * x, lambda: total + x.conj())
            return total, total.imag

        total, heights = lax.scan(step, 1j, z)
        return total, heights, tracer.pure_callback(np.flip, z, z)

    z = drawn(9)
    with tracer.disable_jit():
        expected = eager(program)(z)
    assert_close(tracer.jit(program, backend=backend)(z), expected, 1e-14)


def test_debug_nans_finds_one_in_a_part():
    with tracer.debug_nans(), pytest.raises(FloatingPointError):
        tracer.jit(lambda z: z * np.inf)(np.array([1j]))


def test_leading_zeros_give_no_roots():
    p = np.array([0, 0, 1, -3, 2, 0.0])
    assert_close(tnp.sort(tnp.roots(p)), np.array([0, 1, 2 + 0j]), 1e-15)
    found = tracer.jit(lambda p: tnp.roots(p, strip_zeros=False))(p)
    assert_close(tnp.sort(found[:3]), np.array([0, 1, 2 + 0j]), 1e-15)
    assert np.isnan(found[3:]).all()


@eager_and_compiled
def test_expm1_and_log1p_are_right_where_numpy_is_not(run):
    z = np.array([1000, complex(-np.inf, np.inf), complex(np.nan, 0), 1e-20 + 1e-20j])
    assert_same(run(tnp.expm1)(z), np.array([np.inf, -1, complex(np.nan, 0), 1e-20 + 1e-20j]))
    assert_same(run(tnp.log1p)(z[3:]), z[3:])
