"""Solving linear systems, exactly or by least squares."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.api import jvp
from tracer.autodiff.custom import custom_jvp
from tracer.control_flow.api import cond
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import FLOAT64, INT32
from tracer.core.errors import ShapeError
from tracer.core.tracing import concrete_value
from tracer.numpy import reductions
from tracer.numpy.linalg.decompositions import matrices, on_columns, read_as, svdvals, system
from tracer.numpy.manipulation import moveaxis
from tracer.numpy.promotion import (
    ArrayLike,
    as_float,
    as_inexact,
    cast,
    converted,
    operand,
    promote_exactly,
)
from tracer.primitives import factorisations, solving
from tracer.primitives.fast_path import at_once
from tracer.primitives.solving import (
    as_column,
    as_row,
    embedded,
    flipped,
    from_embedded,
    from_interleaved,
    identity,
    interleaved,
    product,
)

__all__ = ["inv", "lstsq", "matrix_rank", "pinv", "solve", "tensorinv", "tensorsolve"]


_FEWEST_TO_SUBSTITUTE = 128
_NUMPYS_RCOND = 1e-15


def factorised(a: Array) -> list[Array]:
    """Return `a`, its LU factors and their pivots. Derivatives go by `a` alone."""
    return [a, *factorisations.lu(prim.stop_gradient(a))]


def _numpy_solve(a: Any, b: Any) -> Any:
    """Run our own routines, since NumPy's may find another matrix singular."""
    matrix, columns = Concrete(a), Concrete(b if b.ndim > 1 else b[:, None])
    factors, pivots = factorisations.lu(matrix)
    x = concrete_value(solving.solve(matrix, factors, pivots, columns))
    return x if b.ndim > 1 else x[..., 0]


@at_once(_numpy_solve, 2)
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the `x` for which `a @ x` is `b`. It is NaN where `a` is singular."""
    x, y = system("solve", a, b)
    if x.dtype.kind == "c":
        return on_columns(
            lambda columns: from_interleaved(solve(embedded(x), interleaved(columns))), y
        )
    matrix, factors, pivots = factorised(x)
    return on_columns(lambda columns: solving.solve(matrix, factors, pivots, columns), y)


def inverse_of(a: Array, factors: Array, pivots: Array) -> Array:
    return solving.solve(a, factors, pivots, identity(a.type)).with_weak(a.weak)


@at_once(lambda a: _numpy_solve(a, np.eye(a.shape[-1], dtype=a.dtype)), when=lambda a: a.ndim == 2)
def inv(a: ArrayLike) -> Array:
    """Return the inverse. It is NaN where `a` is singular."""
    x = matrices("inv", a)
    if x.dtype.kind == "c":
        return solve(x, identity(x.type).with_weak(x.weak))
    return inverse_of(*factorised(x))


def _default_rtol(a: Array) -> float:
    return max(a.shape[-2:]) * float(np.finfo(a.dtype).eps)


def _counts(values: Array, a: Array, rtol: ArrayLike | None) -> Array:
    """Return which singular values of `a` are not negligible beside the largest."""
    rtol = _default_rtol(a) if rtol is None else rtol
    largest = reductions.max(values, -1, keepdims=True, initial=0)
    return prim.less(largest * as_column(converted(rtol, values.dtype)), values)


def _one_of(name: str, option: str, value: ArrayLike | None, rtol: ArrayLike | None) -> None:
    if value is not None and rtol is not None:
        raise ValueError(f"{name} takes `{option}` or `rtol`, got both.")


def matrix_rank(
    A: ArrayLike,
    tol: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = None,
) -> Array:
    """Return how many singular values exceed `tol`, or `rtol` times the largest."""
    _one_of("matrix_rank", "tol", tol, rtol)
    x = prim.stop_gradient(as_inexact(A))
    if x.ndim < 2:
        return reductions.count_nonzero(reductions.any(x))
    values = svdvals(read_as("matrix_rank", x, hermitian))
    counts = _counts(values, x, rtol) if tol is None else values > as_column(as_float(tol))
    return reductions.count_nonzero(counts, -1)


@custom_jvp
def _pseudo_inverse(a: Array, values: Array, u: Array, vh: Array, counts: Array) -> Array:
    reciprocals = prim.select(counts, prim.div(1, prim.select(counts, values, 1)), 0)
    return product(flipped(vh) * as_row(reciprocals), flipped(u))


@_pseudo_inverse.defjvp
def _pseudo_inverse_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    """Differentiate at constant rank, after Golub and Pereyra. Equal values do no harm."""
    a, change, p = primals[0], tangents[0], _pseudo_inverse(*primals)
    if is_wide := a.shape[-2] < a.shape[-1]:  # Keep the square products small.
        a, change, p = flipped(a), flipped(change), flipped(p)
    left = product(p, flipped(p), flipped(change))
    right = product(flipped(change), flipped(p))
    total = left + product(right - product(left, a) - product(p, a, right) - product(p, change), p)
    p, total = (flipped(p), flipped(total)) if is_wide else (p, total)
    _, values, u, vh, counts = primals
    return p, total + _share_of_dropped(values, u, vh, counts, tangents[0])


def _share_of_dropped(values: Array, u: Array, vh: Array, counts: Array, change: Array) -> Array:
    """Return what singular values that are dropped, but are not zero, add to the tangent."""
    is_dropped = ~counts & (values > factorisations.noise(values))
    mixes = as_column(counts) & as_row(is_dropped)
    kept = prim.select(mixes, as_column(values), 1)
    ratio = prim.select(mixes, as_row(values), 0) / kept
    weights = ratio / (1 - ratio * ratio) / kept / kept
    inner = product(flipped(u), change, flipped(vh))
    crossed = weights * (ratio * inner + flipped(inner))
    mirrored = weights * (ratio * flipped(inner) + inner)
    share = product(flipped(vh), flipped(crossed) + mirrored, flipped(u))
    # Where there is none, the vectors are left out, since they may have no derivative.
    return prim.select(as_column(reductions.any(is_dropped, -1, keepdims=True)), share, 0)


def pinv(
    a: ArrayLike,
    rcond: ArrayLike | None = None,
    hermitian: bool = False,
    *,
    rtol: ArrayLike | None = _NUMPYS_RCOND,
) -> Array:
    """Return the pseudo-inverse, without singular values of at most `rtol` times the largest.

    As in NumPy it is computed in float64, and `rtol=None` is `max(m, n)` times the epsilon of `a`.
    """
    _one_of("pinv", "rcond", rcond, None if rtol is _NUMPYS_RCOND else rtol)
    given = read_as("pinv", a, hermitian)
    rtol = _default_rtol(given) if rtol is None else rtol
    if given.dtype.kind == "c":
        return from_embedded(pinv(embedded(given), rtol if rcond is None else rcond))
    x = cast(given, FLOAT64)
    values, u, vh = factorisations.svd(x, vectors=True)
    counts = _counts(values, x, rtol if rcond is None else rcond)
    return cast(_pseudo_inverse(x, values, u, vh, counts), given.dtype, given.weak)


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: float | None = None
) -> tuple[Array, Array, Array, Array]:
    """Find the least `x` that brings `a @ x` nearest to `b`, the residuals, rank and singular
    values. There are residuals whenever `a` has more rows than columns.

    As in NumPy it is computed in float64, whose epsilon also sets the default `rcond`.
    """
    x, y = system("lstsq", a, b, square=False)
    if x.ndim > 2 or y.ndim > 2:
        raise ShapeError(f"lstsq needs one matrix, got {x.type} and {y.type}.\nUse `vmap`.")
    if x.dtype.kind == "c":  # The embedded matrix has each singular value twice.
        rtol = max(x.shape) * float(np.finfo(FLOAT64).eps) if rcond is None else rcond
        sides = interleaved(y if y.ndim == 2 else as_column(y))
        solution, residuals, rank, _ = lstsq(embedded(x), sides, rtol)
        solution = prim.reshape(from_interleaved(solution), (x.shape[1], *y.shape[1:]))
        return solution, residuals, rank // 2, svdvals(x)
    # Wide integers keep their digits, and so does what is fitted to them.
    exact = promote_exactly(a, b, floating=True)
    dtype, weak = exact[0].dtype, exact[0].weak
    x, y = (cast(z, FLOAT64) for z in exact)
    rtol = _default_rtol(x) if rcond is None else rcond
    if isinstance(rtol, int | float) and rtol < 0:
        rtol = float(np.finfo(x.dtype).eps)
    columns = y if y.ndim == 2 else as_column(y)
    *floats, rank = _fit(x, columns, converted(rtol, x.dtype))
    solution, residuals, values = (cast(z, dtype, weak) for z in floats)
    solution = prim.reshape(solution, (x.shape[1], *y.shape[1:]))
    return solution, residuals if x.shape[0] > x.shape[1] else residuals[:0], rank, values


def _fit_by_svd(a: Array, b: Array, rtol: Array) -> tuple[Array, ...]:
    values, u, vh = factorisations.svd(a, vectors=True)
    counts = _counts(values, a, rtol)
    solution = product(_pseudo_inverse(a, values, u, vh, counts), b)
    errors, rank = product(a, solution) - b, reductions.count_nonzero(counts)
    return solution, reductions.sum(errors * errors, 0), values, prim.convert(rank, INT32)


@custom_jvp
def _fit(a: Array, b: Array, rtol: Array) -> tuple[Array, ...]:
    """Rotate a tall problem into a square one, which saves forming its singular vectors."""
    (rows, unknowns), sides = a.shape, b.shape[1]
    if sides <= unknowns and rows > 1.25 * (unknowns + sides):
        (both,) = factorisations.qr(prim.concatenate([a, b], 1), vectors=False)
        a, b = both[:, :unknowns], both[:, unknowns:]
        if unknowns >= _FEWEST_TO_SUBSTITUTE:
            return _fit_triangle(a, b, rtol)
    return _fit_by_svd(a, b, rtol)


def _fit_triangle(a: Array, b: Array, rtol: Array) -> tuple[Array, ...]:
    """Solve by substitution, with no singular vectors, if no singular value is negligible."""
    (values,), size = factorisations.svd(a, vectors=False), a.shape[1]

    def substitute() -> tuple[Array, ...]:
        solution = solving.triangular_solve(a[:size], b[:size], lower=False)
        return solution, reductions.sum(b[size:] * b[size:], 0), values, prim.full((), size, INT32)

    is_full = reductions.all(_counts(values, a, rtol))
    fit: tuple[Array, ...] = cond(is_full, substitute, lambda: _fit_by_svd(a, b, rtol))
    return fit


# The rotation has no derivative unless the rank is full.
_fit.defjvp(lambda primals, tangents: jvp(_fit_by_svd, primals, tangents))


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """Invert `a` as a matrix whose rows are its first `ind` axes, and whose columns the rest."""
    x = operand(a, borrow=True)
    if ind < 1:
        raise ValueError(f"tensorinv needs an `ind` of 1 or more, got {ind}.")
    rows, columns = x.shape[:ind], x.shape[ind:]
    return prim.reshape(inv(prim.reshape(x, (math.prod(rows), math.prod(columns)))), columns + rows)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Solve `tensordot(a, x, x.ndim) == b` for `x`, once the `axes` of `a` have been moved last."""
    x, y = moveaxis(a, axes or (), range(-len(axes or ()), 0)), operand(b, borrow=True)
    shape = x.shape[y.ndim :]
    matrix = prim.reshape(x, (y.size, math.prod(shape)))
    return prim.reshape(solve(matrix, prim.reshape(y, (y.size,))), shape)
