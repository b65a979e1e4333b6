"""Factorisations of stacks of matrices. Where one fails, that matrix's results are all NaN."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT32, is_inexact, real_of
from tracer.core.graph import Type
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import apply
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.solving import (
    adjoint,
    as_column,
    as_row,
    embedded,
    flipped,
    from_embedded,
    identity,
    leading_columns,
    product,
    require_matrices,
    routine,
    stack_like,
    swap_rows,
    symmetric,
    triangle,
    triangular_solve,
)
from tracer.primitives.views import with_batch_axis

Duals = tuple[Sequence[Array], Sequence[Array | None]]

# LAPACK splits a repeated value by less than this many units in the last place of the largest.
_ULPS_OF_NOISE = 16


IN_USE: set[str] = set()
"""The factorisations that this process has asked for, so that a search for others can be spared."""


def _factorised(primitive: Primitive, a: Array, **params: bool) -> list[Array]:
    IN_USE.add(primitive.name)
    if a.size:
        results = apply(primitive, [a], params)
    else:  # LAPACK takes no empty matrices. What has elements is then an orthogonal factor, or R.
        types = primitive.result_types([a.type], params)
        results = [identity(x) if x.ndim == a.ndim else prim.zeros(x) for x in types]
    return [x.with_weak(is_inexact(x.dtype)) for x in results] if a.weak else results


def _right_solve(b: Array, upper: Array) -> Array:
    """Return `b` times the inverse of an upper triangle."""
    return flipped(triangular_solve(upper, flipped(b), lower=False, transposed=True))


def _largest(values: Array) -> Array:
    return as_column(prim.reduce_max(prim.abs(prim.stop_gradient(values)), (values.ndim - 1,)))


def noise(values: Array) -> Array:
    """Return, as a column, the gap within which eigenvalues or singular values count as equal."""
    return _largest(values) * (_ULPS_OF_NOISE * float(np.finfo(values.dtype).eps))


def is_negligible(part: Array, whole: Array) -> Array:
    """Return where `part` is so far below the largest of `whole` that rounding may explain it."""
    return prim.abs(part) <= _largest(whole) * float(np.finfo(whole.dtype).eps) ** 0.5


def _or_nan(divisor: Array, values: Array) -> Array:
    """Return the reciprocals of sums or gaps of `values`, or NaN where they vanish."""
    vanishes = prim.abs(divisor) <= as_column(noise(values))
    return prim.div(1, prim.select(vanishes, math.nan, divisor))


def _between(divisor: Array, values: Array) -> Array:
    """Return `_or_nan` with zeros on the diagonal, since no vector turns into itself."""
    return prim.select(prim.equal(identity(divisor.type), 1), 0, _or_nan(divisor, values))


def _unless_tied(change: Array, values: Array, *, singular: bool) -> Array:
    """Return the tangent of sorted `values`, with NaN where they have no derivative.

    That is where they repeat, or where a `singular` value is zero. Reverse mode sees the function
    of the values, which has a derivative if it gives equal ones equal weights, and a zero none.
    """
    return apply(tied_p, [change, prim.stop_gradient(values)], {"singular": singular})[0]


def _at_ties(values: Array, weights: Array | None, singular: bool) -> Array:
    """Return NaN for each value that equals a neighbour of another weight, and 1 for the rest."""
    axis, count = values.ndim - 1, values.shape[-1]
    nowhere, one_more = (0,) * values.ndim, (*(0,) * axis, 1)

    def steps(x: Array) -> Array:
        """The last singular value has a zero for its neighbour."""
        return x - prim.pad(prim.slice_axis(x, axis, 1, count - 1), nowhere, one_more)

    is_tied = prim.abs(steps(values)) <= noise(values)
    if not singular:
        is_tied &= prim.iota(count, INT32) < count - 1
    if weights is not None:
        is_tied &= ~is_negligible(steps(weights), weights)
    is_tied |= prim.pad(prim.slice_axis(is_tied, axis, 0, count - 1), one_more, nowhere)
    return prim.select(is_tied, math.nan, prim.full((), 1, values.dtype))


def _transpose_tied(
    cotangent: Cotangent, operands: Sequence[Any], singular: bool
) -> list[Cotangent | None]:
    weights = prim.stop_gradient(cotangent.applied())
    factors = _at_ties(operands[1], weights, singular)
    return [cotangent.scaled(lambda y: y * factors, keeps_zeros=False), None]


def _evaluate_tied(change: Array, values: Array, singular: bool) -> Array:
    return change * _at_ties(values, None, singular)


tied_p = Primitive(
    "tied",
    lambda change, values, singular: change,
    _evaluate_tied,
    kind=Kind.MARKER,
    jvp=lambda primals, tangents, singular: (
        _unless_tied(*primals, singular=singular),
        _unless_tied(tangents[0], primals[1], singular=singular),
    ),
    batch=lambda operands, batched, singular: _unless_tied(
        *with_batch_axis(operands, batched), singular=singular
    ),
    transpose=_transpose_tied,
    simplify=lambda operands, singular: _evaluate_tied(operands[0], operands[1], singular),
    evaluates_arrays=True,
)


def _completed(basis: Array, tangent: Array) -> Array:
    """Extend the tangent of a basis's leading columns to the rest, which turn only as they must."""
    count, axis = tangent.shape[-1], basis.ndim - 1
    if count == basis.shape[-1]:
        return tangent
    others = prim.slice_axis(basis, axis, count, basis.shape[-1] - count)
    turned = product(leading_columns(basis, count), product(adjoint(tangent), prim.neg(others)))
    return prim.concatenate([tangent, turned], axis)


def _turning_in_phase(x: Array) -> Array:
    """Return the imaginary part of the diagonal of `x`, as a complex matrix."""
    return prim.make_complex(0, prim.imag(x)) * identity(x.type)


def _real_stack(a: Type, size: int) -> Type:
    return Type((*a.shape[:-2], size), real_of(a.dtype))


def lu(a: Array) -> list[Array]:
    """Return L and U in one matrix, transposed as LAPACK leaves it, and pivots for `swap_rows`.

    A singular matrix has a zero on the diagonal.
    """
    return _factorised(lu_p, a)


def _lu_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Duals:
    factors, pivots = lu(*primals)
    both = flipped(factors)
    left = triangular_solve(both, swap_rows(pivots, *tangents), lower=True, unit=True)
    inner = _right_solve(left, both)
    below = triangle(inner, True, strict=True)
    change_of_l = below + product(triangle(both, True, strict=True), below)
    change_of_u = product(triangle(inner, False), triangle(both, False))
    return [factors, pivots], [flipped(change_of_l + change_of_u), None]


def cholesky(a: Array) -> Array:
    """Return the lower factor, from the lower triangle of `a`."""
    if a.dtype.kind == "c":  # Its diagonal is real, so the embedded factor is a triangle too.
        return from_embedded(cholesky(embedded(symmetric(a))))
    return _factorised(cholesky_p, a)[0]


def _cholesky_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> Duals:
    factor = cholesky(*primals)
    half = triangular_solve(factor, symmetric(*tangents), lower=True)
    inner = triangular_solve(factor, flipped(half), lower=True)
    halved_diagonal = 1 - identity(Type(factor.shape[-2:], factor.dtype)) / 2
    return [factor], [product(factor, triangle(inner * halved_diagonal, True))]


def qr(a: Array, *, vectors: bool, full: bool = False) -> list[Array]:
    """Return R, and then Q if `vectors`, which is square if `full`."""
    return _factorised(qr_p, a, vectors=vectors, full=full)


def _qr_types(a: Type, vectors: bool, full: bool) -> list[Type]:
    m, n = a.shape[-2:]
    kept = m if full else min(m, n)
    return [stack_like(a, kept, n), stack_like(a, m, kept)][: 1 + vectors]


def _qr_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], vectors: bool, full: bool
) -> Duals:
    """Split the change into a turn of Q, which is antisymmetric, and a change of the triangle."""
    (a,), (change,) = primals, tangents
    least, count = min(a.shape[-2:]), 1 + vectors
    results = qr(a, vectors=True, full=full)
    r, q = prim.slice_axis(results[0], a.ndim - 2, 0, least), leading_columns(results[1], least)
    scaled = _right_solve(leading_columns(change, least), leading_columns(r, least))
    within = product(adjoint(q), scaled)
    below = triangle(within, True, strict=True)
    turn = below - adjoint(below)
    if a.dtype.kind == "c":  # The diagonal of R stays real.
        turn += _turning_in_phase(within)
    change_of_r = triangle(product(adjoint(q), change) - product(turn, r), False)
    zero_rows = [whole - part for whole, part in zip(results[0].shape, r.shape, strict=True)]
    change_of_r = prim.pad(change_of_r, (0,) * a.ndim, zero_rows)
    change_of_q = _completed(results[1], scaled + product(q, turn - within))
    return results[:count], [change_of_r, change_of_q][:count]


def eigh(a: Array, *, vectors: bool) -> list[Array]:
    """Return increasing eigenvalues, and then `vectors` as columns, from the lower triangle."""
    return _factorised(eigh_p, a, vectors=vectors)


def _eigh_jvp(primals: Sequence[Array], tangents: Sequence[Array], vectors: bool) -> Duals:
    values, v = eigh(*primals, vectors=True)
    moved = product(symmetric(*tangents), v)
    slopes = prim.reduce_sum(prim.real(prim.conj(v) * moved), (v.ndim - 2,))
    change_of_values = _unless_tied(slopes, values, singular=False)
    if not vectors:
        return [values], [change_of_values]
    turn = _between(as_row(values) - as_column(values), values) * product(adjoint(v), moved)
    return [values, v], [change_of_values, product(v, turn)]


def svd(a: Array, *, vectors: bool, full: bool = False) -> list[Array]:
    """Return decreasing singular values, and then U and Vh if `vectors`, square if `full`."""
    return _factorised(svd_p, a, vectors=vectors, full=full and vectors)


def _svd_types(a: Type, vectors: bool, full: bool) -> list[Type]:
    m, n = a.shape[-2:]
    left, right = (m, n) if full else (min(m, n),) * 2
    types = [_real_stack(a, min(m, n)), stack_like(a, m, left), stack_like(a, right, n)]
    return types[: 1 + 2 * vectors]


def _svd_jvp(
    primals: Sequence[Array], tangents: Sequence[Array], vectors: bool, full: bool
) -> Duals:
    """Turn U and V together by the symmetric part of the change, and apart by the rest."""
    (a,), (change,) = primals, tangents
    values, whole_u, whole_vh = results = svd(a, vectors=True, full=full)
    u, v = (leading_columns(x, values.shape[-1]) for x in (whole_u, adjoint(whole_vh)))
    moved = product(change, v)
    slopes = prim.reduce_sum(prim.real(prim.conj(u) * moved), (a.ndim - 2,))
    change_of_values = _unless_tied(slopes, values, singular=True)
    if not vectors:
        return [values], [change_of_values]
    inner, row, column = product(adjoint(u), moved), as_row(values), as_column(values)
    together = (inner + adjoint(inner)) * (_between(row - column, values) / 2)
    apart = (inner - adjoint(inner)) * (_between(row + column, values) / 2)
    change_of_u, change_of_v = product(u, together + apart), product(v, together - apart)
    if a.dtype.kind == "c":  # The values stay real, so U takes up the change of phase.
        change_of_u += product(u, _turning_in_phase(inner)) * _or_nan(row, values)
    # The vectors of the longer side also leave their span.
    if a.shape[-2] > a.shape[-1]:
        change_of_u += (moved - product(u, inner)) * _or_nan(row, values)
    elif a.shape[-2] < a.shape[-1]:
        outside = product(adjoint(change), u) - product(v, adjoint(inner))
        change_of_v += outside * _or_nan(row, values)
    change_of_vh = adjoint(_completed(adjoint(whole_vh), change_of_v))
    return results, [change_of_values, _completed(whole_u, change_of_u), change_of_vh]


def _factorisation(name: str, types: Rule, jvp: Rule, *, square: bool = True) -> Primitive:
    def infer(a: Type, **params: bool) -> Any:
        require_matrices(name, a, square=square)
        return types(a, **params)

    return routine(name, infer, jvp)


lu_p = _factorisation("lu", lambda a: [a, Type(a.shape[:-1], INT32)], _lu_jvp)
cholesky_p = _factorisation("cholesky", lambda a: [a], _cholesky_jvp)
qr_p = _factorisation("qr", _qr_types, _qr_jvp, square=False)
eigh_p = _factorisation(
    "eigh", lambda a, vectors: [_real_stack(a, a.shape[-1]), a][: 1 + vectors], _eigh_jvp
)
svd_p = _factorisation("svd", _svd_types, _svd_jvp, square=False)
