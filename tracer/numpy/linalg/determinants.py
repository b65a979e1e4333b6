"""Determinants, whose derivatives are right at singular matrices too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.control import builders
from tracer.control.custom import custom_jvp
from tracer.core.array import Array
from tracer.core.dtypes import INT32, INT64
from tracer.numpy import reductions
from tracer.numpy.eager import at_once
from tracer.numpy.linalg.inverses import factorised, inverse_of
from tracer.numpy.linalg.operands import matrices
from tracer.numpy.linalg.repeated import compiled_if_repeated
from tracer.numpy.promotion import ArrayLike
from tracer.primitives.matrices import as_column, as_row, diagonal, flipped


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@compiled_if_repeated()
def _sign_and_pivot_sizes(a: Array) -> tuple[Any, Any]:
    _, factors, pivots = factorised(matrices("slogdet", a))
    return _sign(factors, pivots), prim.abs(diagonal(factors))


@np.errstate(divide="ignore")
def _numpy_slogdet(a: Any) -> tuple[Any, Any]:
    """From our own factors, since NumPy's may find another matrix singular."""
    sign, sizes = _sign_and_pivot_sizes(a)
    return sign.value, np.add.reduce(np.log(sizes.value), -1)


def _numpy_det(a: Any) -> Any:
    if a.shape[-2:] in ((2, 2), (3, 3)):
        return _by_minors(a)
    if a.shape[-1] < 2:
        raise ValueError("A logarithm would round what is exact.")
    sign, logarithm = _numpy_slogdet(a)
    return sign * np.exp(logarithm)


@at_once(_numpy_det)
def det(a: ArrayLike) -> Array:
    """The determinant."""
    x = matrices("det", a)
    result: Array = _by_minors(x) if x.shape[-1] <= 3 else _det(*factorised(x))
    return result


def _by_minors(a: Array) -> Array:
    """A polynomial, which fuses with its neighbours, and all of whose derivatives are exact."""
    if (n := a.shape[-1]) < 2:
        return reductions.prod(a, (-2, -1))
    *first, upper, lower = [[a[..., row, column] for column in range(n)] for row in range(n)]

    def minor(i: int, j: int) -> Array:
        return upper[i] * lower[j] - upper[j] * lower[i]

    if not first:
        return minor(0, 1)
    return first[0][0] * minor(1, 2) + first[0][1] * minor(2, 0) + first[0][2] * minor(0, 1)


@at_once(_numpy_slogdet, results=SlogdetResult._make)
def slogdet(a: ArrayLike) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its size."""
    x, factors, pivots = factorised(matrices("slogdet", a))
    return SlogdetResult(_sign(factors, pivots), _log_det(x, factors, pivots))


def _sign(factors: Array, pivots: Array) -> Array:
    signs = prim.sign(diagonal(factors))
    signs = prim.select(prim.equal(pivots, prim.iota(signs.shape[-1], INT32)), signs, -signs)
    return reductions.prod(signs, -1) + 0  # Adding zero makes -0.0 positive.


@custom_jvp
def _log_det(a: Array, factors: Array, pivots: Array) -> Array:
    with np.errstate(divide="ignore"):
        return reductions.sum(prim.log(prim.abs(diagonal(factors))), -1)


@custom_jvp
def _det(a: Array, factors: Array, pivots: Array) -> Array:
    """By logarithms, since a product might overflow on its way to a modest result."""
    return _sign(factors, pivots) * prim.exp(_log_det(a, factors, pivots))


def _inner(a: Array, b: Array) -> Array:
    return reductions.sum(a * b, (-2, -1))


@_log_det.defjvp
def _log_det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _log_det(*primals), _inner(flipped(inverse_of(*primals)), tangents[0])


@_det.defjvp
def _det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _det(*primals), _inner(_cofactors(*primals), tangents[0])


def _cofactors(a: Array, factors: Array, pivots: Array) -> Array:
    fixed = prim.stop_gradient(a)
    # Near a singular matrix the inverse serves the first derivative, but not the second.
    negligible = reductions.max(prim.abs(fixed), -2) * float(np.finfo(a.dtype).eps) ** 0.5
    is_singular = reductions.any(prim.abs(diagonal(factors)) <= negligible, -1)

    def by_neighbours() -> Array:
        """Cofactors are affine along a change of rank one, which mends a rank of n - 1."""
        step = prim.select(_per_matrix(is_singular), _rank_one(fixed), 0)
        ahead, behind = factorised(a + step), factorised(a - step)
        # If one is singular still, the rank was lower, and every cofactor is zero.
        least = prim.minimum(prim.abs(diagonal(ahead[1])), prim.abs(diagonal(behind[1])))
        vanishes = _per_matrix(reductions.any(prim.equal(least, 0), -1))
        return prim.select(vanishes, 0, (_by_inverse(*ahead) + _by_inverse(*behind)) / 2)

    choice = prim.convert(reductions.any(is_singular), INT64)
    result: Array = builders.cond(choice, [lambda: _by_inverse(a, factors, pivots), by_neighbours])
    return result


def _per_matrix(x: Array) -> Array:
    return prim.reshape(x, (*x.shape, 1, 1))


def _by_inverse(a: Array, factors: Array, pivots: Array) -> Array:
    return _per_matrix(_det(a, factors, pivots)) * flipped(inverse_of(a, factors, pivots))


def _rank_one(a: Array) -> Array:
    """A matrix with the scales of the rows and columns of `a`, and no other likeness to it."""

    def scales(x: Array, axis: int) -> Array:
        largest = reductions.max(prim.abs(x), axis)
        return prim.select(prim.equal(largest, 0), 1, largest)

    rows = as_column(scales(a, -1))
    columns = as_row(scales(a / rows, -2))
    squares = prim.integer_pow(prim.iota(a.shape[-1], a.dtype) + 1, 2)
    return (rows * as_column(prim.sin(squares))) * (columns * prim.cos(squares))
