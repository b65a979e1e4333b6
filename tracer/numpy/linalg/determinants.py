"""Determinants, whose derivatives are right at singular matrices too."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.control import builders
from tracer.control.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.dtypes import INT32, INT64
from tracer.numpy import reductions
from tracer.numpy.linalg.inverses import factorised, inverse_of
from tracer.numpy.linalg.operands import matrices
from tracer.numpy.promotion import ArrayLike
from tracer.primitives.matrices import as_column, as_row, diagonal, flipped

# So few pivots are multiplied as they are. More might overflow on the way to a modest product.
_FEW = 4


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def det(a: ArrayLike) -> Array:
    """The determinant."""
    result: Array = _det(*factorised(matrices("det", a)))
    return result


def slogdet(a: ArrayLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    x, factors, pivots = factorised(matrices("slogdet", a))
    return SlogdetResult(_sign(_terms(factors, pivots)), _log_det(x, factors, pivots))


def _terms(factors: Array, pivots: Array) -> Array:
    """Numbers whose product is the determinant."""
    own = diagonal(factors)
    return prim.select(prim.equal(pivots, prim.iota(own.shape[-1], INT32)), own, prim.neg(own))


def _sign(terms: Array) -> Array:
    return reductions.prod(prim.sign(terms), -1) + 0  # Adding zero makes -0.0 positive.


@custom_jvp
def _log_det(a: Array, factors: Array, pivots: Array) -> Array:
    with np.errstate(divide="ignore"):
        return reductions.sum(prim.log(prim.abs(diagonal(factors))), -1)


@custom_jvp
def _det(a: Array, factors: Array, pivots: Array) -> Array:
    terms = _terms(factors, pivots)
    if a.shape[-1] <= _FEW:
        return reductions.prod(terms, -1) + 0
    return _sign(terms) * prim.exp(_log_det(a, factors, pivots))


def _inner(a: Array, b: Array) -> Array:
    return reductions.sum(a * b, (-2, -1))


@_log_det.defjvp
def _log_det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _log_det(*primals), _inner(flipped(inverse_of(*primals)), tangents[0])


@_det.defjvp
def _det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _det(*primals), _inner(_cofactors(*primals), tangents[0])


def _cofactors(a: Array, factors: Array, pivots: Array) -> Array:
    if a.shape[-1] <= 3:
        return _small_cofactors(a)
    fixed = prim.stop_gradient(a)
    # Near a singular matrix the inverse serves the first derivative, but not the second.
    negligible = reductions.max(abs(fixed), -2) * float(np.finfo(a.dtype).eps) ** 0.5
    is_singular = reductions.any(abs(diagonal(factors)) <= negligible, -1)

    def by_neighbours() -> Array:
        """Cofactors are affine along a change of rank one, which mends a rank of n - 1."""
        step = prim.select(_per_matrix(is_singular), _rank_one(fixed), 0)
        return (_by_inverse(*factorised(a + step)) + _by_inverse(*factorised(a - step))) / 2

    choice = prim.convert(reductions.any(is_singular), INT64)
    result: Array = builders.cond(choice, [lambda: _by_inverse(a, factors, pivots), by_neighbours])
    return result


def _per_matrix(x: Array) -> Array:
    return prim.reshape(x, (*x.shape, 1, 1))


def _by_inverse(a: Array, factors: Array, pivots: Array) -> Array:
    """Right unless the rank is n - 1."""
    scaled = _per_matrix(_det(a, factors, pivots)) * flipped(inverse_of(a, factors, pivots))
    return prim.select(_per_matrix(reductions.any(diagonal(factors) == 0, -1)), 0, scaled)


def _rank_one(a: Array) -> Array:
    """A matrix with the scales of the rows and columns of `a`, and no other likeness to it."""

    def scales(x: Array, axis: int) -> Array:
        largest = reductions.max(abs(x), axis)
        return prim.select(largest == 0, 1, largest)

    rows = as_column(scales(a, -1))
    columns = as_row(scales(a / rows, -2))
    squares = prim.integer_pow(prim.iota(a.shape[-1], a.dtype) + 1, 2)
    return (rows * as_column(prim.sin(squares))) * (columns * prim.cos(squares))


def _small_cofactors(a: Array) -> Array:
    """As polynomials, all of whose derivatives are exact."""
    n = a.shape[-1]

    def moved(rows: int, columns: int) -> Array:
        return a[..., (np.arange(n)[:, None] + rows) % n, (np.arange(n) + columns) % n]

    if n == 3:
        return moved(1, 1) * moved(2, 2) - moved(1, 2) * moved(2, 1)
    if n == 2:
        return moved(1, 1) * np.array([[1, -1], [-1, 1]], a.dtype)
    return prim.full(a.shape, 1, a.dtype)
