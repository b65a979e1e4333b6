"""Rows for linear algebra. Signs and bases that are LAPACK's choice are taken out of results."""

import numpy as np
import scipy.linalg

import tracer.scipy.linalg
from tests.operations import REFERENCE, TRACER, row

TRACER.scipy_linalg, REFERENCE.scipy_linalg = tracer.scipy.linalg, scipy.linalg

# Orders on both sides of where plain loops give way to LAPACK
SQUARES = (((2, 3, 3),), ((9, 9),))
SYSTEMS = (((3, 3), (2, 3, 2)), ((9, 9), (9,)), ((9, 9), (9, 4)))
OBLONGS = (((2, 4, 3),), ((3, 5),))


def matrices(name, function, shapes, **options):
    defaults = {"kinds": "f", "domain": (-1, 1), "special": False, "signed_zeros": False}
    row(name, function, shapes, **defaults | {"ulps": 256} | options)


def apart(a):
    """Well conditioned, with distinct singular values and eigenvalues, and definite if square."""
    rows, columns = a.shape[-2:]
    steps = np.eye(rows, columns) * (2 + np.arange(columns))
    return a / max(rows, columns, 2) + steps.astype(a.dtype)


def pivoted(a):
    return apart(a)[..., ::-1, :]


def determinants(xp, a):
    return xp.linalg.det(pivoted(a) / 4), *xp.linalg.slogdet(pivoted(a))


def inverses(xp, a):
    return xp.linalg.inv(pivoted(a)), *[xp.linalg.matrix_power(pivoted(a), n) for n in (0, -3)]


def eigen(xp, a):
    values, vectors = xp.linalg.eigh(apart(a))
    return values, vectors * vectors[..., :1, :].conj(), xp.linalg.eigvalsh(apart(a), "U")


def general_eigen(xp, a):
    values, vectors = (x + 0j for x in xp.linalg.eig(apart(a) + 3 * (a - a.mT)))
    return values, vectors * vectors[..., :1, :].conj(), xp.linalg.eigvals(pivoted(a)) + 0j


def beyond(basis, count):
    """The projection on the columns that complete a basis."""
    return basis[..., count:] @ basis[..., count:].mT.conj()


def qr(xp, a):
    (q, r), least = xp.linalg.qr(apart(a), "complete"), min(a.shape[-2:])
    return *xp.linalg.qr(apart(a)), beyond(q, least), r, xp.linalg.qr(apart(a), "r")


def svd(xp, a):
    (u, values, vh), least = xp.linalg.svd(apart(a)), min(a.shape[-2:])
    pairs = u[..., :least, None] * vh[..., None, :least, :]
    return pairs, values, beyond(u, least), beyond(vh.mT.conj(), least), xp.linalg.svdvals(apart(a))


def pseudo_inverse(xp, a):
    return xp.linalg.pinv(apart(a)), xp.linalg.matrix_rank(apart(a))


def norms(xp, a):
    linalg, a = xp.linalg, pivoted(a)
    return (
        [linalg.matrix_norm(a, ord=order) for order in ("fro", "nuc", -1, 2, np.inf)],
        linalg.norm(a, -2, (-1, -2), True),
        linalg.vector_norm(a, axis=(0, -1), ord=3),
        [linalg.cond(a, order) for order in (None, 1)],
    )


def slopes_of_norms(xp, a):
    """The tangents of two norms along the matrix itself, which are those norms."""

    def both(a):
        return xp.linalg.matrix_norm(a), xp.linalg.svdvals(a)

    return both(apart(a)) if xp is REFERENCE else tracer.jvp(both, (apart(a),), (apart(a),))[1]


def products(xp, a, v):
    linalg = xp.linalg
    return (
        linalg.multi_dot([v, a, a.T, a]),
        linalg.matrix_power(a, 5),
        linalg.cross(a, v),
        linalg.outer(v, v),
        linalg.diagonal(a, offset=1),
        linalg.trace(a, offset=-1),
        linalg.vecdot(linalg.matmul(a, linalg.matrix_transpose(a)), linalg.tensordot(a, v, axes=1)),
    )


def triangular(xp, a, b):
    solve, a = xp.scipy_linalg.solve_triangular, apart(a)
    return solve(a, b), solve(a, b, "T", lower=True, unit_diagonal=True)


def definite(xp, a, b):
    linalg, a = xp.scipy_linalg, apart(a)
    solutions = linalg.cho_solve(linalg.cho_factor(a, True), b), linalg.solve(a, b, assume_a="pos")
    return xp.linalg.cholesky(a), linalg.cholesky(a), *solutions


def lu(xp, a, b):
    linalg = xp.scipy_linalg
    factors = linalg.lu_factor(pivoted(a))
    return *factors, linalg.lu_solve(factors, b), linalg.lu_solve(factors, b, 1)


def scipys_factors(xp, a, b):
    linalg, metric = xp.scipy_linalg, apart(b @ b.T.conj())
    values, vectors = linalg.eigh(apart(a)[::-1, ::-1], metric)
    return (
        [values, vectors * vectors[:1].conj(), linalg.eigh(a, lower=False, eigvals_only=True)],
        [
            *[xp.asarray(x, a.dtype) for x in linalg.lu(pivoted(a))],
            *linalg.lu(pivoted(a), True),
            linalg.inv(metric),
            xp.asarray(linalg.det(a), a.dtype),
        ],
        [*linalg.qr(apart(a), mode="economic"), linalg.svd(apart(a), compute_uv=False)],
        [*linalg.polar(apart(a)), linalg.polar(apart(a), "left")[1]],
        linalg.eigh_tridiagonal(a[0].real, b[0, 1:].real, eigvals_only=True),
    )


def matrix_functions(xp, a, b):
    linalg = xp.scipy_linalg
    solution = linalg.solve_sylvester(apart(a), apart(b), a)
    slope = xp.asarray(linalg.expm_frechet(a, b, compute_expm=False), a.dtype)
    return linalg.sqrtm(apart(a)) + 0j, solution, slope


def on_the_host(xp, a):
    if xp is REFERENCE:
        xla = scipy.linalg.schur(a)[0], np.linalg.eigvals(a) + 0j
    else:
        xla = xp.lax.linalg.schur(a)[0], xp.lax.linalg.eig(a)[0]
    return *xp.scipy_linalg.schur(a, "complex"), *xp.scipy_linalg.hessenberg(a, True), *xla


def structured(xp, c, r):
    linalg = xp.scipy_linalg
    constants = linalg.hadamard, linalg.helmert, linalg.hilbert, linalg.invhilbert, linalg.dft
    return (
        [linalg.toeplitz(c, r), linalg.toeplitz(c), linalg.hankel(c, r), linalg.hankel(r)],
        [linalg.circulant(c), linalg.companion(c + 4), linalg.leslie(c, c[1:]), linalg.fiedler(r)],
        [linalg.convolution_matrix(c, 2, mode) for mode in ("full", "same", "valid")],
        [xp.asarray(make(4).real, c.dtype) for make in (*constants, linalg.pascal)],
    )


def of_tensors(xp, a, b):
    tensor = apart(a).reshape(2, 2, 4)
    return xp.linalg.tensorinv(tensor), xp.linalg.tensorsolve(tensor.T, b, (0,))


PAIR = (((3, 3), (3, 3)),)
SINGLE_SYSTEMS = (((3, 3), (3, 2)), *SYSTEMS[1:])

matrices("linalg.solve", lambda xp, a, b: xp.linalg.solve(pivoted(a), b), SYSTEMS)
matrices("linalg.inv", inverses, SQUARES)
matrices("linalg.det", determinants, (*SQUARES, ((4, 4),)))
matrices("linalg.eigh", eigen, SQUARES[:1])
matrices("linalg.eig", general_eigen, SQUARES[:1], least=1)
matrices("linalg.qr", qr, OBLONGS)
matrices("linalg.svd", svd, OBLONGS)
matrices("linalg.pinv", pseudo_inverse, OBLONGS, least=1)
matrices(
    "linalg.lstsq",
    lambda xp, a, b: xp.linalg.lstsq(apart(a), b),
    (((5, 3), (5, 2)), ((9, 2), (9,))),
    least=1,
)
matrices("linalg.matrix_norm", norms, SQUARES[:1], least=1)
matrices("linalg.norm tangents", slopes_of_norms, SQUARES[:1], least=1)
matrices("linalg.products", products, (((3, 3), (3,)),), kinds="if", domain=(-2, 2), least=None)
# SciPy's own take stacks only in its latest releases.
matrices("scipy.linalg.solve_triangular", triangular, SINGLE_SYSTEMS, least=1)
matrices("scipy.linalg.cho_solve", definite, SINGLE_SYSTEMS[::2], least=1)
matrices("scipy.linalg.lu_solve", lu, SINGLE_SYSTEMS[:2], least=1)
matrices("scipy.linalg.expm", lambda xp, a: xp.scipy_linalg.expm(4 * a), (((4, 4),),), least=1)
matrices(
    "scipy.linalg.block_diag",
    lambda xp, a, b: xp.scipy_linalg.block_diag(a, b, a),
    (((2, 3), (4,)),),
    kinds="if",
)
matrices("scipy.linalg.eigh", scipys_factors, PAIR, least=None)
matrices("scipy.linalg.sqrtm", matrix_functions, (((2, 2), (2, 2)),), least=None)
matrices("scipy.linalg.schur", on_the_host, (((3, 3),),), least=3, differentiable=False)
matrices("scipy.linalg.toeplitz", structured, (((4,), (3,)),), least=2)
matrices("linalg.tensorsolve", of_tensors, (((4, 4), (2, 2)),), least=None)
