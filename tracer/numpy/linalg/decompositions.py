"""Decompositions: Cholesky, QR, eigenvalues and singular values, and the checks of operands."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import require_choice
from tracer.numpy.promotion import ArrayLike, as_inexact, operand, promote
from tracer.primitives import factorisations
from tracer.primitives.solving import adjoint, as_column, flipped, require_matrices, symmetric

__all__ = [
    "EighResult", "QRResult", "SVDResult", "cholesky", "eigh", "eigvalsh", "qr", "svd", "svdvals",
]  # fmt: skip


def matrices(name: str, a: ArrayLike, *, square: bool = True) -> Array:
    """Return a borrowed operand."""
    x = as_inexact(operand(a, borrow=True))
    require_matrices(name, x.type, square=square)
    return x


def system(name: str, a: ArrayLike, b: ArrayLike, *, square: bool = True) -> tuple[Array, Array]:
    """Return matrices and their right-hand sides, which are one vector or a stack of matrices."""
    x, y = promote(operand(a, borrow=True), b, inexact=True)
    require_matrices(name, x.type, square=square)
    try:
        fits = y.shape[-2:][:1] == x.shape[-2:-1]
        if x.shape[:-2] != y.shape[:-2]:
            np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        fits = False
    if not fits:
        rows = x.shape[-2]
        raise ShapeError(
            f"{name} needs `b` of shape ({rows},) or (..., {rows}, k) to go with {x.type}, got "
            f"{y.type}.\nFor a stack of vectors, pass `b[..., None]`."
        )
    return x, y


def on_columns(function: Callable[[Array], Array], b: Array) -> Array:
    """Return `function(b)`, where a vector counts as one column."""
    if b.ndim > 1:
        return function(b)
    result = function(as_column(b))
    return prim.reshape(result, result.shape[:-1])


class QRResult(NamedTuple):
    Q: Array
    R: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def cholesky(a: ArrayLike, /, *, upper: bool = False, symmetrize_input: bool = False) -> Array:
    """Find the triangle `L` with `L @ L.conj().mT == a`, or its adjoint. It is NaN if none is."""
    x = _symmetrised(matrices("cholesky", a), symmetrize_input)
    return flipped(factorisations.cholesky(flipped(x))) if upper else factorisations.cholesky(x)


def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Factorise `a` into orthonormal columns `Q` and an upper triangle `R`, or find `R` alone."""
    require_choice("qr", "mode", mode, ("reduced", "complete", "r"))
    x = matrices("qr", a, square=False)
    r, *q = factorisations.qr(x, vectors=mode != "r", full=mode == "complete")
    return QRResult(q[0], r) if q else r


def _symmetrised(x: Array, is_wanted: bool) -> Array:
    return x / 2 + adjoint(x) / 2 if is_wanted else x


def _as_lower(name: str, a: ArrayLike, triangle: str, symmetrise: bool) -> Array:
    require_choice(name, "UPLO", triangle, ("L", "U", "l", "u"))
    x = _symmetrised(matrices(name, a), symmetrise)
    return x if triangle in "Ll" else adjoint(x)


def eigh(a: ArrayLike, UPLO: str = "L", symmetrize_input: bool = False) -> EighResult:
    """Return the increasing eigenvalues of a Hermitian matrix, and its eigenvectors as columns."""
    return EighResult(
        *factorisations.eigh(_as_lower("eigh", a, UPLO, symmetrize_input), vectors=True)
    )


def eigvalsh(a: ArrayLike, UPLO: str = "L", symmetrize_input: bool = False) -> Array:
    """Return the increasing eigenvalues of a Hermitian matrix, such as a real symmetric one."""
    return factorisations.eigh(_as_lower("eigvalsh", a, UPLO, symmetrize_input), vectors=False)[0]


def read_as(name: str, a: ArrayLike, hermitian: bool) -> Array:
    """Return any matrices, or else the symmetric ones that their lower triangles stand for."""
    x = matrices(name, a, square=hermitian)
    return symmetric(x) if hermitian else x


def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Find orthonormal `U` and `Vh` and decreasing `S` with `(U * S) @ Vh == a`, or `S` alone."""
    x = read_as("svd", a, hermitian)
    values, *vectors = factorisations.svd(x, vectors=bool(compute_uv), full=bool(full_matrices))
    return SVDResult(vectors[0], values, vectors[1]) if vectors else values


def svdvals(x: ArrayLike, /) -> Array:
    """Return the singular values, in decreasing order."""
    return factorisations.svd(matrices("svdvals", x, square=False), vectors=False)[0]
