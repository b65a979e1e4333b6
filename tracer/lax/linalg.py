"""Factorisations and solves by XLA's conventions, on stacks of matrices."""

from typing import Any

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.control_flow.api import scan
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT32
from tracer.core.errors import ShapeError
from tracer.numpy.linalg.decompositions import matrices, system
from tracer.numpy.promotion import ArrayLike, cast, promote
from tracer.primitives import factorisations, solving
from tracer.primitives.solving import flipped
from tracer.scipy import linalg

__all__ = [
    "cholesky",
    "eig",
    "eigh",
    "lu",
    "lu_pivots_to_permutation",
    "qr",
    "schur",
    "svd",
    "triangular_solve",
    "tridiagonal_solve",
]  # fmt: skip


def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """Return the lower factor of the mean of `x` and its transpose, or of its lower triangle."""
    return tnp.linalg.cholesky(x, symmetrize_input=symmetrize_input)


def eigh(
    x: ArrayLike,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
) -> tuple[Array, Array]:
    """Return the eigenvectors first, unlike NumPy, and then the eigenvalues, which increase."""
    values, vectors = tnp.linalg.eigh(x, "L" if lower else "U", symmetrize_input)
    return vectors, values


def eig(
    x: ArrayLike, *, compute_left_eigenvectors: bool = True, compute_right_eigenvectors: bool = True
) -> list[Array]:
    """Return the eigenvalues, then the left eigenvectors and the right ones if they are wanted."""
    if not compute_left_eigenvectors and not compute_right_eigenvectors:
        return [tnp.linalg.eigvals(x)]
    values, right = tnp.linalg.eig(x)
    results = [values]
    if compute_left_eigenvectors:
        left = solving.adjoint(tnp.linalg.inv(right))
        results.append(left / tnp.linalg.norm(left, axis=-2, keepdims=True))
    return results + [right] * compute_right_eigenvectors


def schur(x: ArrayLike, *, compute_schur_vectors: bool = True) -> list[Array]:
    """Return the Schur form, and the vectors if they are wanted."""
    return list(linalg.schur(x)[: 1 + compute_schur_vectors])


def qr(x: ArrayLike, *, full_matrices: bool = True) -> tuple[Array, Array]:
    """Return orthonormal columns and an upper triangle, whose product is `x`."""
    q, r = tnp.linalg.qr(x, "complete" if full_matrices else "reduced")
    return q, r


def svd(x: ArrayLike, *, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return what `numpy.linalg.svd` does."""
    return tnp.linalg.svd(x, full_matrices, compute_uv)


def lu(x: ArrayLike) -> tuple[Array, Array, Array]:
    """Return L and U of a square `x` in one matrix, the row swaps, and the rows' final order."""
    factors, pivots = factorisations.lu(matrices("lu", x))
    return flipped(factors), pivots, lu_pivots_to_permutation(pivots, pivots.shape[-1])


def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: int) -> Array:
    """Return the order of the rows after each in turn has been swapped with its pivot."""
    swaps = tnp.asarray(pivots, INT32)
    if not swaps.ndim or swaps.shape[-1] > permutation_size:
        raise ShapeError(f"Expected at most {permutation_size} pivots in a row, got {swaps.type}.")
    rows = prim.broadcast_to(
        prim.iota(permutation_size, INT32), (*swaps.shape[:-1], permutation_size)
    )
    swaps = tnp.concatenate([swaps, rows[..., swaps.shape[-1] :]], -1)
    return cast(solving.swap_rows(swaps, cast(rows, FLOAT64)[..., None])[..., 0], INT32)


def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """Solve `x @ a == b` with one triangle of `a`, or with `left_side`, `a @ x == b`."""
    y = tnp.asarray(b)
    is_vector = y.ndim == tnp.ndim(a) - 1
    columns = y[..., None] if is_vector else y if left_side else tnp.matrix_transpose(y)
    options = {"lower": bool(lower), "unit": bool(unit_diagonal)}
    options["transposed"] = bool(transpose_a) == bool(left_side)
    matrix, columns = system("triangular_solve", a, columns)
    x = solving.triangular_solve(prim.conj(matrix) if conjugate_a else matrix, columns, **options)
    return x[..., 0] if is_vector else x if left_side else flipped(x)


def tridiagonal_solve(dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike) -> Array:
    """Solve for the columns `b`, where row `i` of the matrix holds `dl[i], d[i], du[i]`.

    This is Gaussian elimination with partial pivoting. `dl[0]` and `du[-1]` are not used.
    """
    *bands, sides = promote(dl, d, du, b, inexact=True)
    if sides.ndim < 2 or any(x.shape != sides.shape[:-1] for x in bands):
        raise ShapeError(
            "tridiagonal_solve needs three diagonals of shape (..., n) and `b` of (..., n, k), got "
            f"{[x.type for x in (*bands, sides)]}.\nFor one right-hand side, pass `b[..., None]`."
        )
    if not sides.size:
        return tnp.zeros_like(sides)
    below, middle, above = (tnp.moveaxis(x, -1, 0)[..., None] for x in bands)
    above, sides = above.at[-1].set(0), tnp.moveaxis(sides, -2, 0)

    def eliminate(pending: Any, row: Any) -> tuple[Any, Any]:
        """Keep the row with the greater first entry, and clear that entry from the other."""
        old = (pending[0], pending[1], tnp.zeros_like(pending[0]), pending[2])
        swaps = abs(row[0]) > abs(old[0])
        pivot = [tnp.where(swaps, new, x) for new, x in zip(row, old, strict=True)]
        other = [tnp.where(swaps, x, new) for new, x in zip(row, old, strict=True)]
        factor = other[0] / pivot[0]
        return tuple(x - factor * y for x, y in zip(other[1:], pivot[1:], strict=True)), pivot

    def substitute(later: Any, row: Any) -> tuple[Any, Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    rest = [x[1:] for x in (below, middle, above, sides)]
    (corner, _, side), rows = scan(eliminate, (middle[0], above[0], sides[0]), rest)
    last = side / corner
    _, earlier = scan(substitute, (last, tnp.zeros_like(last)), rows, reverse=True)
    return tnp.moveaxis(tnp.concatenate([earlier, last[None]]), 0, -2)
