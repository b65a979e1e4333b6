"""Norms, condition numbers, and determinants, whose derivatives are right at singular matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.custom import custom_jvp
from tracer.control_flow import builders
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import FLOAT64, INT32, INT64, real_of
from tracer.core.errors import ShapeError
from tracer.core.tracing import concrete_value
from tracer.numpy import reductions
from tracer.numpy.arguments import Axes, checked_axes, require_choice
from tracer.numpy.elementwise import absolute, power
from tracer.numpy.floating_point import spacing
from tracer.numpy.linalg.decompositions import matrices, svdvals
from tracer.numpy.linalg.solving import factorised, inv, inverse_of
from tracer.numpy.manipulation import expand_dims, moveaxis
from tracer.numpy.promotion import ArrayLike, as_inexact, cast
from tracer.primitives import factorisations, norms
from tracer.primitives.fast_path import at_once
from tracer.primitives.reductions import unreduce
from tracer.primitives.solving import as_column, as_row, diagonal, flipped, identity, product

__all__ = ["SlogdetResult", "cond", "det", "matrix_norm", "norm", "slogdet", "vector_norm"]


Order = float | str | None

_MATRIX_ORDERS = (None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def _if_in_range(lengths: Any) -> Any:
    if not norms.needs_no_scaling(lengths):
        raise ValueError("The squares may have overflowed or underflowed.")
    return lengths


@np.errstate(over="ignore", under="ignore")
def _euclidean(x: Any, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        raise TypeError("Other orders may need LAPACK, where NumPy's manners are not ours.")
    return _if_in_range(np.linalg.norm(x, None, axis, keepdims))


@np.errstate(over="ignore", under="ignore")
def _root_of_squares(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return _if_in_range(np.sqrt(reductions.numpy_sum(x * x, axis, keepdims=keepdims)))


@at_once(_euclidean)
def norm(x: ArrayLike, ord: Order = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """Return a vector norm along one axis, or a matrix norm along two: by default Euclidean."""
    values = as_inexact(x)
    axes = checked_axes("norm", axis, values.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        return vector_norm(values, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ShapeError(
            f"norm needs one axis or two, got {axes} of {values.type}.\n"
            "`vector_norm` takes any number."
        )
    result = matrix_norm(moveaxis(values, axes, (-2, -1)), ord=ord)
    return expand_dims(result, axes) if keepdims else result


@at_once(_root_of_squares)
def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Order = 2
) -> Array:
    """Return the norm of any order, of the vectors that these axes hold together."""
    values = as_inexact(x)
    axes = tuple(sorted(checked_axes("vector_norm", axis, values.ndim)))
    if ord is None or ord == 2:
        return reductions.with_kept_axes(
            norms.norm(prim.parts_of(values), axes), values, axes, keepdims
        )
    if isinstance(ord, str):
        raise ValueError(f"The norm of a vector needs a number as `ord`, got {ord!r}.")
    if ord == 0:
        count = reductions.count_nonzero(values, axes, keepdims=keepdims)
        return cast(count, real_of(values.dtype), values.weak)
    sizes = absolute(values)
    if ord == math.inf:
        return reductions.max(sizes, axes, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return reductions.min(sizes, axes, keepdims=keepdims)
    return reductions.with_kept_axes(_power_norm(sizes, axes, ord), values, axes, keepdims)


def _power_norm(sizes: Array, axes: tuple[int, ...], order: float) -> Array:
    """Return the norm of any other order. Its derivative at zero is taken to be 0."""
    unit = None
    if abs(order) > 1:
        # In units of the dominant size, the total is at least 1 and cannot overflow.
        dominant = (prim.reduce_max if order > 0 else prim.reduce_min)(sizes, axes)
        is_usable = (dominant > 0) & (dominant < math.inf)
        unit = prim.stop_gradient(prim.select(is_usable, dominant, 1))
        sizes = sizes / unreduce(unit, sizes.shape, axes)
    total = reductions.sum(power(sizes, order), axes)
    root = power(total, 1 / order)
    root = prim.select(prim.equal(total, 0), 0, root) if order > 0 else root
    return root if unit is None else root * unit


@at_once(lambda x: _root_of_squares(x, (-2, -1)))
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    """Return the Frobenius, nuclear, or operator norm of order 1, 2 or infinity. A negative
    order takes the least where that takes the greatest."""
    require_choice("The norm of a matrix", "ord", ord, _MATRIX_ORDERS)
    a = matrices("matrix_norm", x, square=False)
    if ord == "nuc":
        result = reductions.sum(svdvals(a), -1)
    elif ord in (2, -2) and 0 not in a.shape[-2:]:
        result = svdvals(a)[..., 0 if ord == 2 else -1]
    elif ord is None or isinstance(ord, str):
        result = vector_norm(a, axis=(-2, -1))
    else:
        axis = -2 if abs(ord) == 1 else -1
        sizes = svdvals(a) if abs(ord) == 2 else reductions.sum(absolute(a), axis)
        result = reductions.max(sizes, -1, initial=0) if ord > 0 else reductions.min(sizes, -1)
    if ord in ("nuc", 2):
        # The derivative of a norm at zero is taken to be 0, although all singular values tie.
        result = prim.select(prim.equal(result, 0), 0, result)
    return expand_dims(result, (-2, -1)) if keepdims else result


def cond(x: ArrayLike, p: Order = None) -> Array:
    """Return the condition number in the norm of order `p`, which is infinite if singular."""
    by_values = p in (None, 2, -2)
    a = matrices("cond", x, square=not by_values)
    if 0 in a.shape[-2:]:
        raise ShapeError(f"cond needs matrices that are not empty, got {a.type}.")
    with np.errstate(all="ignore"):
        if by_values:
            values = svdvals(a)
            first, last = values[..., 0], values[..., -1]
            ratio = last / first if p == -2 else first / last
        else:
            ratio = matrix_norm(a, ord=p) * matrix_norm(inv(a), ord=p)
    holds_nan = reductions.any(prim.not_equal(a, a), (-2, -1))
    return prim.select(holds_nan | prim.equal(ratio, ratio), ratio, math.inf)


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


@np.errstate(divide="ignore")
def _numpy_slogdet(a: Any) -> tuple[Any, Any]:
    """Work from our own factors, since NumPy's may find another matrix singular."""
    factors, pivots = map(concrete_value, factorisations.lu(Concrete(a)))
    values = factors.diagonal(0, -2, -1)
    signs = np.sign(np.where(pivots == np.arange(a.shape[-1]), values, -values))
    return np.multiply.reduce(signs, -1) + 0, np.add.reduce(np.log(np.abs(values)), -1)


def _numpy_det(a: Any) -> Any:
    """Compute `det` with NumPy, by the formulas that a program uses."""
    if a.shape == (3, 3):  # Python's floats are several times as quick as NumPy's.
        found = _eliminated(a.tolist(), lambda holds, x, y: x if holds else y, math.ulp)
        return a.dtype.type(found)
    if a.shape[-2:] in ((2, 2), (3, 3)):
        rows = _entries(a.astype(FLOAT64, copy=False))
        found = _minor(*rows) if len(rows) == 2 else _eliminated(rows, np.where, np.spacing)
        return found.astype(a.dtype)
    if a.shape[-1] < 2:
        raise ValueError("A logarithm would round what is exact.")
    sign, logarithm = _numpy_slogdet(a)
    return sign * np.exp(logarithm)


@at_once(_numpy_det)
def det(a: ArrayLike) -> Array:
    """Return the determinant."""
    x = matrices("det", a)
    if x.shape[-1] < 2:
        return reductions.prod(x, (-2, -1))
    if x.dtype.kind == "c":
        found: Array = _minor(*_entries(x)) if x.shape[-1] == 2 else prim.exp(_complex_log_det(x))
        return found
    if x.shape[-1] > 3:
        result: Array = _det(*factorised(x))
        return result
    # These formulas fuse with their neighbours. In float64, products of float32 entries are exact.
    wide = cast(x, FLOAT64)
    result = _det_of_three(wide) if x.shape[-1] == 3 else _minor(*_entries(wide))
    return cast(result, x.dtype, x.weak)


def _entries(a: Any) -> list[Any]:
    """Return the rows of a stack of ours or of NumPy's, each as a list of its entries."""
    order = range(a.shape[-1])
    return [[a[..., row, column] for column in order] for row in order]


def _minor(upper: Any, lower: Any, i: int = 0, j: int = 1) -> Any:
    return upper[i] * lower[j] - upper[j] * lower[i]


def _eliminated(rows: list[Any], select: Callable[..., Any], spacing: Callable[..., Any]) -> Any:
    """Return a determinant of order 3, by Bareiss's elimination with a pivot.

    It is as accurate as LU, where a sum of minors cancels, and it is exact for small integers.
    """
    sizes = [abs(row[0]) for row in rows]
    takes_second, takes_third = sizes[1] > sizes[0], (sizes[2] > sizes[0]) & (sizes[2] > sizes[1])
    # Rotating the rows brings the pivot to the top, and keeps the sign.
    top, middle, bottom = (
        [
            select(takes_third, third, select(takes_second, second, first))
            for first, second, third in zip(*rows[i:], *rows[:i], strict=True)
        ]
        for i in range(3)
    )
    # Dividing the first column by a power of two is exact, and keeps the products in range.
    unit = spacing(abs(top[0]) / 2) * 2.0**52
    for row in top, middle, bottom:
        row[0] = row[0] / unit
    reduced = [[_minor(top, row, 0, j) for j in (1, 2)] for row in (middle, bottom)]
    return _minor(reduced[0], reduced[1]) / select(top[0] == 0, 1.0, top[0]) * unit


@custom_jvp
def _det_of_three(a: Array) -> Array:
    result: Array = _eliminated(_entries(a), prim.select, spacing)
    return result


@_det_of_three.defjvp
def _det_of_three_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """Differentiate by the cofactors, which are polynomials and so are right at any rank."""
    rows, changes = _entries(primals[0]), _entries(tangents[0])
    shares = [
        changes[i][j] * _minor(rows[i - 2], rows[i - 1], j - 2, j - 1) for i, j in np.ndindex(3, 3)
    ]
    return _det_of_three(*primals), sum(shares[1:], shares[0])


@at_once(_numpy_slogdet, results=SlogdetResult._make)
def slogdet(a: ArrayLike) -> SlogdetResult:
    """Return the determinant's sign, and the logarithm of its size."""
    x = matrices("slogdet", a)
    if x.dtype.kind == "c":
        logarithm = _complex_log_det(x)
        size, turn = prim.real(logarithm), prim.exp(prim.make_complex(0, prim.imag(logarithm)))
        return SlogdetResult(prim.select(size == -math.inf, 0, turn), size)
    x, factors, pivots = factorised(x)
    return SlogdetResult(_sign(factors, pivots), _log_det(x, factors, pivots))


@custom_jvp
def _complex_log_det(a: Array) -> Array:
    """Return a logarithm of the determinant, on any branch. Its derivative needs a regular `a`."""
    factors, pivots = factorisations.lu(a)
    values = diagonal(factors)
    with np.errstate(divide="ignore"):
        logs = prim.log(
            prim.select(prim.equal(pivots, prim.iota(a.shape[-1], INT32)), values, -values)
        )
    return reductions.sum(logs, -1)


_complex_log_det.defjvps(lambda tangent, _, a: _inner(flipped(inv(a)), tangent))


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
    """Multiply the pivots by logarithms, since a product might overflow on its way."""
    return _sign(factors, pivots) * prim.exp(_log_det(a, factors, pivots))


def _inner(a: Array, b: Array) -> Array:
    return reductions.sum(a * b, (-2, -1))


@_log_det.defjvp
def _log_det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _log_det(*primals), _inner(flipped(inverse_of(*primals)), tangents[0])


@_det.defjvp
def _det_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return _det(*primals), _inner(_cofactors(*primals), tangents[0])


def _is_nearly_singular(a: Array, factors: Array) -> Array:
    """Return where the inverse would serve the first derivative, but not the second."""
    sizes = reductions.max(prim.abs(prim.stop_gradient(a)), -2)
    negligible = sizes * float(np.finfo(a.dtype).eps) ** 0.5
    return reductions.any(prim.abs(diagonal(factors)) <= negligible, -1)


def _cofactors(a: Array, factors: Array, pivots: Array) -> Array:
    """Return the matrix of cofactors: from the inverse, unless some matrix is nearly singular."""
    fixed, is_singular = prim.stop_gradient(a), _is_nearly_singular(a, factors)

    def by_neighbours() -> Array:
        """Mend a rank of n - 1 by a change of rank one, along which cofactors are affine."""
        step = prim.select(_per_matrix(is_singular), _rank_one(fixed), 0)
        ahead, behind = factorised(a + step), factorised(a - step)
        # If one is singular still, the rank was lower, and every cofactor is zero.
        least = prim.minimum(prim.abs(diagonal(ahead[1])), prim.abs(diagonal(behind[1])))
        vanishes = _per_matrix(reductions.any(prim.equal(least, 0), -1))
        found = prim.select(vanishes, 0, (_by_inverse(*ahead) + _by_inverse(*behind)) / 2)
        is_lower = _per_matrix(_is_nearly_singular(*ahead[:2]) | _is_nearly_singular(*behind[:2]))
        return prim.select(is_lower, _at_low_rank(a, prim.stop_gradient(found)), found)

    choice = prim.convert(reductions.any(is_singular), INT64)
    result: Array = builders.cond(choice, [lambda: _by_inverse(a, factors, pivots), by_neighbours])
    return result


@custom_jvp
def _at_low_rank(a: Array, cofactors: Array) -> Array:
    """Give the cofactors of `a` a derivative that needs no inverse."""
    return cofactors


@_at_low_rank.defjvp
def _at_low_rank_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """Differentiate between the singular vectors, where a minor is a product of values."""
    rows, columns = _scales(prim.stop_gradient(primals[0]))
    values, u, vh = factorisations.svd(primals[0] / rows / columns, vectors=True)
    inner = product(flipped(u), tangents[0] / rows / columns, flipped(vh))
    # The floor is far below the error of the values, and keeps their logarithms finite.
    logs = prim.log(prim.maximum(values, float(np.finfo(values.dtype).eps) ** 2))
    total = reductions.sum(logs + prim.log(rows[..., 0]) + prim.log(columns[..., 0, :]), -1)
    eye = identity(inner.type)
    without_two = _per_matrix(total) - as_row(logs) - as_column(logs)
    minors = prim.exp(prim.select(prim.equal(eye, 1), -np.inf, without_two))
    on_diagonal = reductions.sum(minors * as_row(diagonal(inner)), -1, keepdims=True)
    change = product(u, eye * on_diagonal - minors * flipped(inner), vh) / rows / columns
    sign = _sign(*factorised(product(u, vh))[1:])
    return _at_low_rank(*primals), _per_matrix(sign) * change


def _per_matrix(x: Array) -> Array:
    return prim.reshape(x, (*x.shape, 1, 1))


def _by_inverse(a: Array, factors: Array, pivots: Array) -> Array:
    return _per_matrix(_det(a, factors, pivots)) * flipped(inverse_of(a, factors, pivots))


def _scales(a: Array) -> tuple[Array, Array]:
    """Return a column and a row by which to divide `a`, so that each of its lines peaks at 1."""

    def scales(x: Array, axis: int) -> Array:
        largest = reductions.max(prim.abs(x), axis)
        return prim.select(prim.equal(largest, 0), 1, largest)

    rows = as_column(scales(a, -1))
    return rows, as_row(scales(a / rows, -2))


def _rank_one(a: Array) -> Array:
    """Make a matrix with the scales of the rows and columns of `a`, and no other likeness."""
    rows, columns = _scales(a)
    squares = prim.integer_pow(prim.iota(a.shape[-1], a.dtype) + 1, 2)
    return (rows * as_column(prim.sin(squares))) * (columns * prim.cos(squares))
