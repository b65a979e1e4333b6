"""Decompositions, with SciPy's arguments and orders of results."""

import functools
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.dtypes import DType, complex_of
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.process import imported
from tracer.numpy.arguments import require_choice, vector
from tracer.numpy.linalg.decompositions import matrices
from tracer.numpy.linalg.eigenvalues import on_host
from tracer.numpy.promotion import ArrayLike, cast, promote
from tracer.primitives import factorisations, solving
from tracer.primitives.solving import adjoint, flipped, identity
from tracer.scipy.linalg.solving import solve_triangular

__all__ = ["eigh", "eigh_tridiagonal", "hessenberg", "lu", "polar", "qr", "schur", "svd"]


def by_scipy(name: str, a: Array, count: int, *options: Any, dtype: Any = None) -> list[Array]:
    """Have a function of `scipy.linalg` make `count` matrices like each one of `a`, on the host."""
    like = Type(a.shape, dtype or a.dtype)
    return on_host(_of_each(name, count, options, like.dtype), a, [like] * count)


@functools.cache
def _of_each(name: str, count: int, options: tuple[Any, ...], dtype: DType) -> Any:
    def factorise(a: NumpyArray) -> list[NumpyArray]:
        results = np.empty((count, *a.shape), dtype)
        for index in np.ndindex(a.shape[:-2] if a.size else 0):
            results[:, *index] = getattr(imported("scipy.linalg"), name)(a[index], *options)
        return list(results)

    return factorise


def schur(a: ArrayLike, output: str = "real") -> tuple[Array, Array]:
    """Return a triangle `T` and a unitary `Z` with `Z @ T @ Z.conj().mT == a`.

    A real `T` has a block of order two for each complex pair. There is no derivative.
    """
    require_choice("schur", "output", output, ("real", "complex"))
    x = matrices("schur", a)
    t, z = by_scipy("schur", x if output == "real" else cast(x, complex_of(x.dtype), x.weak), 2)
    return t, z


def hessenberg(
    a: ArrayLike, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """Return a similar matrix with one subdiagonal, and the unitary `Q` that leads there.

    There is no derivative.
    """
    h, *q = by_scipy("hessenberg", matrices("hessenberg", a), 1 + bool(calc_q), bool(calc_q))
    return (h, *q) if calc_q else h


def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """Return `P`, `L` and `U`, whose product is the square matrix `a`, or `P @ L` and `U`."""
    x = matrices("lu", a)
    factors, pivots = factorisations.lu(x)
    ones = identity(x.type).with_weak(x.weak)
    lower, upper = tnp.tril(flipped(factors), -1) + ones, tnp.triu(flipped(factors))
    if permute_l:
        return solving.swap_rows(pivots, lower, transposed=True), upper
    return solving.swap_rows(pivots, ones, transposed=True), lower, upper


def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    *,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """Return `Q` and `R`, or `R` alone in a tuple. "economic" leaves out the zero rows of `R`."""
    require_choice("qr", "mode", mode, ("full", "economic", "r"))
    q, r = tnp.linalg.qr(a, "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """Return what `numpy.linalg.svd` does."""
    return tnp.linalg.svd(a, full_matrices, compute_uv)


def eigh(
    a: ArrayLike,
    b: ArrayLike = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    *,
    check_finite: bool = True,
) -> Any:
    """Solve `a @ v == w * b @ v` for a Hermitian `a`, and a positive definite `b` or none."""
    given = [matrices("eigh", x) for x in (a, b) if x is not None]
    x, *metric = (solving.symmetric(y if lower else adjoint(y)) for y in given)
    if metric:
        factor = tnp.linalg.cholesky(*metric)
        for _ in range(2):
            x = adjoint(solve_triangular(factor, x, lower=True))
    if eigvals_only:
        return tnp.linalg.eigvalsh(x)
    values, vectors = tnp.linalg.eigh(x)
    return values, solve_triangular(factor, vectors, "C", lower=True) if metric else vectors


def eigh_tridiagonal(d: ArrayLike, e: ArrayLike, *, eigvals_only: bool = False) -> Any:
    """Do as `eigh` does, on the matrix that has the diagonal `d`, with `e` beside it."""
    middle, beside = (vector("eigh_tridiagonal", x) for x in promote(d, e, floating=True))
    if len(beside) != len(middle) - 1:
        fault = f"got {middle.type} and {beside.type}"
        raise ShapeError(f"eigh_tridiagonal needs one more in `d` than in `e`, {fault}.")
    return _spectrum(middle, beside) if eigvals_only else eigh(_tridiagonal(middle, beside))


def _tridiagonal(d: Array, e: Array) -> Array:
    return tnp.diag(d) + tnp.diag(e, -1)


def _values_of_bands(bands: NumpyArray) -> list[NumpyArray]:
    values, solve = np.empty_like(bands[..., 0, :]), imported("scipy.linalg").eigvalsh_tridiagonal
    for index in np.ndindex(values.shape[:-1]):
        values[index] = solve(bands[index][0], bands[index][1, 1:])
    return [values]


@custom_jvp
def _spectrum(d: Array, e: Array) -> Array:
    """Find the eigenvalues in linear memory. Only their derivatives need the whole matrix."""
    return on_host(_values_of_bands, tnp.stack([d, tnp.pad(e, (1, 0))]), [d.type])[0]


@_spectrum.defjvp
def _spectrum_jvp(primals: Any, tangents: Any) -> Any:
    return jvp(lambda *bands: tnp.linalg.eigvalsh(_tridiagonal(*bands)), primals, tangents)


def polar(a: ArrayLike, side: str = "right", *, method: str = "svd") -> tuple[Array, Array]:
    """Return an isometry `U` and a semidefinite `P` with `U @ P == a`, or `P @ U` on the "left".

    Either `method` goes by the singular values.
    """
    require_choice("polar", "side", side, ("right", "left"))
    require_choice("polar", "method", method, ("svd", "qdwh"))
    u, values, vh = tnp.linalg.svd(a, full_matrices=False)
    basis = adjoint(vh) if side == "right" else u
    return u @ vh, (basis * values[..., None, :]) @ adjoint(basis)
