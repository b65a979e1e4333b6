"""Linear systems, and the factors with which they are solved."""

from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.autodiff.implicit import custom_linear_solve
from tracer.control_flow.callbacks import pure_callback
from tracer.core.array import Array
from tracer.core.dtypes import INT32
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import NumpyArray
from tracer.core.process import imported
from tracer.numpy.arguments import require_choice
from tracer.numpy.linalg.decompositions import matrices, on_columns, system
from tracer.numpy.promotion import ArrayLike, operand, promote
from tracer.primitives import factorisations, solving
from tracer.primitives.solving import flipped

__all__ = [
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "inv",
    "lu_factor",
    "lu_solve",
    "solve",
    "solve_sylvester",
    "solve_triangular",
]

_TRANSPOSES = {0: False, "N": False, 1: True, "T": True, 2: True, "C": True}
_CONJUGATED = (2, "C")
_DEFINITE = ("pos", "positive definite")
_SYMMETRIC = ("sym", "symmetric")
_HERMITIAN = ("her", "hermitian")
_TRIANGULAR = ("lower triangular", "upper triangular")


def _is_transposed(name: str, trans: int | str) -> bool:
    require_choice(name, "trans", trans, _TRANSPOSES)
    return _TRANSPOSES[trans]


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with one triangle of `a`, or with that triangle's transpose."""
    x, y = system("solve_triangular", a, b)
    x = prim.conj(x) if trans in _CONJUGATED else x
    options = {"lower": bool(lower), "unit": bool(unit_diagonal)}
    options["transposed"] = _is_transposed("solve_triangular", trans)
    return on_columns(lambda columns: solving.triangular_solve(x, columns, **options), y)


def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """Return Cholesky's factor, which unlike NumPy's is the upper one by default."""
    return tnp.linalg.cholesky(a, upper=not lower)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """Return Cholesky's factor and `lower`, which is the pair that `cho_solve` takes."""
    return cholesky(a, lower), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with a positive definite matrix, given its factor and whether that is the lower one."""
    return _cho_solve(c_and_lower[0], b, bool(c_and_lower[1]))


def _cho_solve(c: ArrayLike, b: ArrayLike, lower: bool) -> Array:
    factor, y = system("cho_solve", c, b)

    def solved(columns: Array) -> Array:
        for transposed in not lower, lower:
            matrix = prim.conj(factor) if transposed else factor
            columns = solving.triangular_solve(matrix, columns, lower=lower, transposed=transposed)
        return columns

    return on_columns(solved, y)


def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, Array]:
    """Return L and U in one matrix, and for each row in turn the row that it was swapped with."""
    factors, pivots = factorisations.lu(matrices("lu_factor", a))
    return flipped(factors), pivots


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Solve with a matrix or its transpose, given what `lu_factor` makes of it."""
    return _lu_solve(lu_and_piv[0], lu_and_piv[1], b, trans)


def _lu_solve(lu: ArrayLike, piv: ArrayLike, b: ArrayLike, trans: int) -> Array:
    (factors, y), given = system("lu_solve", lu, b), operand(piv, borrow=True)
    if given.shape != factors.shape[:-1] or given.dtype.kind not in "iu":
        error = DTypeError if given.shape == factors.shape[:-1] else ShapeError
        raise error(f"lu_solve needs an integer for each row of {factors.type}, got {given.type}.")
    factors = prim.conj(factors) if trans in _CONJUGATED else factors
    pivots, transposed = prim.convert(given, INT32), _is_transposed("lu_solve", trans)

    def solved(x: Array) -> Array:
        x = x if transposed else solving.swap_rows(pivots, x)
        for is_l in (not transposed, transposed):
            x = solving.triangular_solve(factors, x, lower=is_l, unit=is_l, transposed=transposed)
        return solving.swap_rows(pivots, x, transposed=True) if transposed else x

    return on_columns(solved, y)


def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Array:
    """Solve `a @ x = b` for `x`. Of a symmetric or definite `a`, one triangle is read."""
    kinds = (None, "gen", "general", *_SYMMETRIC, *_HERMITIAN, *_DEFINITE, *_TRIANGULAR)
    require_choice("solve", "assume_a", assume_a, kinds)
    x, y = system("solve", a, b)
    if assume_a in _TRIANGULAR:
        return solve_triangular(x, y, int(transposed), lower=assume_a == "lower triangular")
    if assume_a in _DEFINITE:
        return cho_solve(cho_factor(prim.conj(x) if transposed else x, lower), y)
    if assume_a in _HERMITIAN:
        x = solving.symmetric(x if lower else solving.adjoint(x))
    elif assume_a in _SYMMETRIC:
        x = x if lower else flipped(x)
        x = tnp.tril(x) + flipped(tnp.tril(x, -1))
    return tnp.linalg.solve(flipped(x) if transposed else x, y)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Return the inverse."""
    return tnp.linalg.inv(a)


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Return the determinant."""
    return tnp.linalg.det(a)


def _sylvester_values(a: NumpyArray, b: NumpyArray, c: NumpyArray) -> NumpyArray:
    """LAPACK perturbs a singular equation until it has a solution, which the residual betrays."""
    if c.size and all(np.isfinite(x).all() for x in (a, b, c)):
        x: NumpyArray = imported("scipy.linalg").solve_sylvester(a, b, c)
        if abs(a @ x + x @ b - c).max() <= np.finfo(c.dtype).eps ** 0.25 * abs(c).max():
            return x
    return np.full_like(c, np.nan)


def solve_sylvester(A: ArrayLike, B: ArrayLike, C: ArrayLike) -> Array:
    """Solve `A @ X + X @ B == C` for `X`, which LAPACK does on the host."""

    def solved(a: Array, b: Array, c: Array) -> Any:
        def solver(*matrices: Array) -> Any:
            return lambda _, y: pure_callback(_sylvester_values, y, *matrices, y)

        return custom_linear_solve(lambda x: a @ x + x @ b, c, solver(a, b), solver(a.T, b.T))

    operands = promote(A, B, C, inexact=True)
    x: Array = tnp.vectorize(solved, signature="(m,m),(n,n),(m,n)->(m,n)")(*operands)
    return x.with_weak(operands[0].weak)
