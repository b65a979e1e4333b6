"""Cholesky, QR, and the eigenvalue and singular value decompositions."""

from typing import Any, NamedTuple

from tracer.core.array import Array
from tracer.numpy.linalg.operands import matrices, require_choice
from tracer.numpy.linalg.repeated import compiled_if_repeated
from tracer.numpy.promotion import ArrayLike
from tracer.primitives import factorisations
from tracer.primitives.solving import flipped, symmetric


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


@compiled_if_repeated()
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Array:
    """The triangle `L` for which `L @ L.mT` is `a`, or its transpose. NaN if there is none."""
    x = matrices("cholesky", a)
    return flipped(factorisations.cholesky(flipped(x))) if upper else factorisations.cholesky(x)


@compiled_if_repeated()
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Orthonormal columns `Q` and an upper triangle `R` whose product is `a`, or `R` alone."""
    require_choice("qr", "mode", mode, ("reduced", "complete", "r"))
    x = matrices("qr", a, square=False)
    r, *q = factorisations.qr(x, vectors=mode != "r", full=mode == "complete")
    return QRResult(q[0], r) if q else r


def _as_lower(name: str, a: ArrayLike, triangle: str) -> Array:
    require_choice(name, "UPLO", triangle, ("L", "U", "l", "u"))
    x = matrices(name, a)
    return x if triangle in "Ll" else flipped(x)


@compiled_if_repeated()
def eigh(a: ArrayLike, UPLO: str = "L") -> EighResult:
    """The increasing eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    return EighResult(*factorisations.eigh(_as_lower("eigh", a, UPLO), vectors=True))


@compiled_if_repeated()
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Array:
    """The increasing eigenvalues of a symmetric matrix."""
    return factorisations.eigh(_as_lower("eigvalsh", a, UPLO), vectors=False)[0]


def read_as(name: str, a: ArrayLike, hermitian: bool) -> Array:
    """Any matrices, or else the symmetric ones that their lower triangles stand for."""
    x = matrices(name, a, square=hermitian)
    return symmetric(x) if hermitian else x


@compiled_if_repeated()
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Orthonormal `U` and `Vh` and decreasing values `S` with `(U * S) @ Vh == a`, or `S` alone."""
    x = read_as("svd", a, hermitian)
    values, *vectors = factorisations.svd(x, vectors=bool(compute_uv), full=bool(full_matrices))
    return SVDResult(vectors[0], values, vectors[1]) if vectors else values


@compiled_if_repeated()
def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, in decreasing order."""
    return factorisations.svd(matrices("svdvals", x, square=False), vectors=False)[0]
