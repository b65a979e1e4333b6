"""Linear solves, and what all primitives of linear algebra share, on stacks of matrices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.devices import backend
from tracer.core.dtypes import INT32, is_inexact
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Shape, Type
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.process import imported
from tracer.core.tracing import apply, same
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.elementwise import sum_tangents
from tracer.primitives.matching import Term, term
from tracer.primitives.type_rules import FLOATS, INEXACT, common_dtype, describe
from tracer.primitives.views import inverse, positions, with_batch_axis


def routine(name: str, infer: Rule, jvp: Rule, **rules: Rule) -> Primitive:
    """Define a primitive that a routine of the CPU back end computes, for eager calls too.

    So there is one calling logic, and a matrix is singular in a program only if it is so outside.
    """

    def evaluate(*values: NumpyArray, **params: Any) -> Any:
        if values[0].dtype.kind == "c":
            return _by_lapack(primitive, values[0], params)
        return backend().evaluate(primitive, values, params)

    def batch(operands: Sequence[Array], batched: Sequence[bool], **params: Any) -> Any:
        results = apply(primitive, with_batch_axis(operands, batched), params)
        return results, [True] * len(results)

    given: dict[str, Any] = {"batch": batch, **rules}
    primitive = Primitive(
        name, infer, evaluate, jvp, kind=Kind.LIBRARY, multiple_results=True, **given
    )
    return primitive


def _complex_lu(a: NumpyArray) -> list[NumpyArray]:
    getrf = imported("scipy.linalg").get_lapack_funcs("getrf", [a])
    factors, pivots = np.empty_like(a), np.empty(a.shape[:-1], INT32)
    for index in np.ndindex(a.shape[:-2]):
        factors[index].T[...], pivots[index], _ = getrf(a[index])
    return [factors, pivots]


def _complex_svd(a: NumpyArray, vectors: bool, full: bool) -> list[NumpyArray]:
    if not vectors:
        return [np.linalg.svdvals(a)]
    u, values, vh = np.linalg.svd(a, full)
    return [values, u, vh]


_COMPLEX_ROUTINES: dict[str, Rule] = {
    "lu": _complex_lu,
    "eigh": lambda a, vectors: np.linalg.eigh(a) if vectors else [np.linalg.eigvalsh(a)],
    "qr": lambda a, vectors, full: np.linalg.qr(a, "complete" if full else "reduced")[::-1],
    "svd": _complex_svd,
}
"""These factorise complex matrices. Solves and Cholesky's factor go by `embedded` real ones."""


def _by_lapack(primitive: Primitive, a: NumpyArray, params: dict[str, Any]) -> list[NumpyArray]:
    count = len(primitive.result_types([Type(a.shape, a.dtype)], params))
    return where_finite(lambda x: _COMPLEX_ROUTINES[primitive.name](x, **params)[:count], a)


def where_finite(factorise: Rule, a: NumpyArray) -> list[NumpyArray]:
    """Factorise a stack, and give NaN for each matrix that is not finite, which LAPACK refuses."""
    is_bad = np.asarray(~np.isfinite(a).all((-2, -1)))
    results = list(factorise(np.where(is_bad[..., None, None], 0, a)))
    for result in results:
        if is_inexact(result.dtype):
            result[is_bad] = np.nan
    return results


def require_matrices(name: str, a: Type, *, square: bool = True) -> None:
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        kind, shape = ("square matrices", "(..., n, n)") if square else ("matrices", "(..., m, n)")
        raise ShapeError(f"{name} needs {kind}, of shape {shape}, got {a}.")
    common_dtype(name, [a], INEXACT)


def stack_like(a: Type, *shape: int) -> Type:
    """Return the type of an array of this shape for each matrix of `a`."""
    return Type((*a.shape[:-2], *shape), a.dtype)


def _flip(ndim: int) -> Shape:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def flipped(a: Array) -> Array:
    """Transpose each matrix."""
    return prim.transpose(a, _flip(a.ndim))


def adjoint(a: Array) -> Array:
    """Transpose and conjugate each matrix."""
    return prim.conj(flipped(a))


def embedded(a: Array) -> Array:
    """Return real matrices that act on `interleaved` columns as these complex ones do on theirs."""
    re, im = prim.real(a), prim.imag(a)
    columns = [interleaved(prim.make_complex(*parts)) for parts in ((re, im), (-im, re))]
    joined = prim.concatenate([as_column(x) for x in columns], a.ndim)
    return prim.reshape(joined, (*a.shape[:-2], 2 * a.shape[-2], 2 * a.shape[-1]))


def interleaved(b: Array) -> Array:
    """Return the real part of each row, followed by its imaginary part."""
    rows = prim.concatenate([as_row(prim.real(b)), as_row(prim.imag(b))], b.ndim - 1)
    return prim.reshape(rows, (*b.shape[:-2], 2 * b.shape[-2], b.shape[-1]))


def from_interleaved(b: Array) -> Array:
    return prim.make_complex(b[..., ::2, :], b[..., 1::2, :])


def from_embedded(a: Array) -> Array:
    return from_interleaved(a[..., ::2])


def like(x: Array, model: Array) -> Array:
    """Return a real array in the dtype of a matrix, which may be complex."""
    return prim.convert(x, model.dtype).with_weak(x.weak)


def product(a: Array, b: Array, *more: Array) -> Array:
    """Multiply stacks of matrices of one stack shape, always in full precision."""
    stack = range(3, a.ndim + 1)
    result = prim.dot(a, b, [(*stack, 0, 1), (*stack, 1, 2), (*stack, 0, 2)])
    return product(result, *more) if more else result


def as_row(x: Array) -> Array:
    return prim.reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Array) -> Array:
    return prim.reshape(x, (*x.shape, 1))


def leading_columns(a: Array, count: int) -> Array:
    return prim.slice_axis(a, a.ndim - 1, 0, count)


def _rows_and_columns(shape: Sequence[int]) -> tuple[Array, Array]:
    matrix = tuple(shape[-2:])
    return positions(matrix, 0), positions(matrix, 1)


def identity(type: Type) -> Array:
    is_diagonal = prim.equal(*_rows_and_columns(type.shape))
    return prim.broadcast_to(prim.convert(is_diagonal, type.dtype), type.shape)


def triangle(a: Array, lower: bool, *, strict: bool = False) -> Array:
    """Put zeros outside one triangle, and on the diagonal too if it is `strict`."""
    row, column = _rows_and_columns(a.shape)
    compare = prim.less if strict else prim.less_equal
    return prim.select(compare(column, row) if lower else compare(row, column), a, 0)


def symmetric(a: Array) -> Array:
    """Return the symmetric, or if complex the Hermitian, matrices with these lower triangles."""
    places = _rows_and_columns(a.shape)
    if a.dtype.kind == "c":
        a = prim.select(prim.equal(*places), like(prim.real(a), a), a)
    return prim.select(prim.less(*places), adjoint(a), a)


def diagonal(a: Array) -> Array:
    """Return the diagonal of each square matrix."""
    *stack, n, _ = a.shape
    return prim.slice_axis(prim.reshape(a, (*stack, n * n)), len(stack), 0, n, n + 1)


# Each solve is linear in its last operand `b`, whose columns are the right-hand sides.


def triangular_solve(
    a: Array, b: Array, *, lower: bool, unit: bool = False, transposed: bool = False
) -> Array:
    """Solve with one triangle of `a`, or with its transpose. A `unit` diagonal is not read."""
    if a.dtype.kind == "c":  # With ones on its diagonal, the embedded matrix is a triangle too.
        a, lower = (flipped(a), not lower) if transposed else (a, lower)
        rest = triangle(a, lower, strict=True)
        if not unit:
            pivots = as_column(diagonal(a))
            rest, b = rest / pivots, b / pivots
        return from_interleaved(
            triangular_solve(embedded(rest), interleaved(b), lower=lower, unit=True)
        )
    return _solved(triangular_solve_p, [a], b, lower=lower, unit=unit, transposed=transposed)


def solve(a: Array, factors: Array, pivots: Array, b: Array, *, transposed: bool = False) -> Array:
    """Solve with `a`, given what `lu` makes of it. Derivatives go by `a` and reuse those."""
    return _solved(solve_p, [a, factors, pivots], b, transposed=transposed)


def swap_rows(pivots: Array, b: Array, *, transposed: bool = False) -> Array:
    """Swap each row `i` of `b` in turn with row `pivots[i]`, or undo that."""
    if b.dtype.kind == "c":
        return prim.by_parts(lambda part: swap_rows(pivots, part, transposed=transposed), b)
    return _solved(swap_rows_p, [pivots], b, transposed=transposed)


def _stack_of(x: Array | Type) -> Shape:
    return x.shape[: -2 if x.dtype.kind == "f" else -1]


def _solved(primitive: Primitive, system: Sequence[Array], b: Array, **params: bool) -> Array:
    """Stacks broadcast. Right-hand sides that share a matrix become columns of one system."""
    own, (rows, columns) = _stack_of(system[0]), b.shape[-2:]
    if own == b.shape[:-2]:
        (x,) = apply(primitive, [*system, b], params)
        x.weak = b.weak and system[0].weak
        return x
    stack = np.broadcast_shapes(own, b.shape[:-2])
    padded, rank = (1,) * (len(stack) - len(own)) + own, len(stack)
    shared = [axis for axis in range(rank) if padded[axis] != stack[axis]]
    order = [*(axis for axis in range(rank) if axis not in shared), rank, *shared, rank + 1]
    moved = prim.transpose(prim.broadcast_to(b, (*stack, rows, columns)), order)
    width = math.prod(stack[axis] for axis in shared) * columns
    x = _solved(primitive, system, prim.reshape(moved, (*own, rows, width)), **params)
    return prim.transpose(prim.reshape(x, moved.shape), inverse(order))


def _solver(name: str, change: Callable[..., Array] | None, **rules: Any) -> Primitive:
    """Define a solve. `change(tangent)` is how the matrix changes with the first operand."""

    def infer(*operands: Type, **params: bool) -> list[Type]:
        *system, b = operands
        square = (*b.shape[:-1], *b.shape[-2:-1])
        for x in system:
            if b.ndim < 2 or x.shape != (b.shape[:-1] if x.dtype == INT32 else square):
                raise ShapeError(f"{name} got operands that do not fit: {describe(operands)}.")
        common_dtype(name, [b, *(x for x in system if x.dtype != INT32)], FLOATS)
        return [b]

    def jvp(
        primals: Sequence[Array], tangents: Sequence[Array | None], transposed: bool, **params: bool
    ) -> tuple[list[Array], list[Array | None]]:
        *system, b = primals
        x, shares = _solved(primitive, system, b, **params, transposed=transposed), [tangents[-1]]
        if change and tangents[0] is not None:
            moved = change(tangents[0], **params)
            shares.append(product(flipped(moved) if transposed else moved, prim.neg(x)))
        if (total := sum_tangents(shares)) is None:
            return [x], [None]
        return [x], [_solved(primitive, system, total, **params, transposed=transposed)]

    def batch(
        operands: Sequence[Array], batched: Sequence[bool], **params: bool
    ) -> tuple[list[Array], list[bool]]:
        *system, b = operands
        system = with_batch_axis(system, batched[:-1]) if any(batched[:-1]) else system
        return [_solved(primitive, system, b, **params)], [True]

    def transpose(
        cotangents: Sequence[Cotangent], operands: Sequence[Any], **params: bool
    ) -> list[Cotangent | None]:
        (cotangent,), (*system, b) = cotangents, operands
        params["transposed"] = not params["transposed"]
        value = _solved(primitive, system, cotangent.applied(), **params)
        # A column that is masked throughout gives zeros, even with a singular matrix.
        axes = (*range(b.ndim - 2), b.ndim - 1)
        used = cotangent.sum([b.ndim - 2]).moved(lambda x: prim.broadcast(x, b.shape, axes))
        return [*[None] * len(system), used.scaled(lambda _: value, keeps_zeros=False)]

    primitive = routine(name, infer, jvp, batch=batch, transpose=transpose, **rules)
    return primitive


def _without_transposing(
    operands: Sequence[Array], lower: bool, unit: bool, transposed: bool
) -> list[Array] | None:
    """Solve with a matrix where it lies, in place of its transpose."""
    a, b = operands
    match term(a):
        case Term(prim.transpose_p, [source], {"permutation": order}) if order == _flip(a.ndim):
            flags = {"lower": not lower, "unit": unit, "transposed": not transposed}
            return [triangular_solve(source, b, **flags)]
    return None


def _without_matrix(operands: Sequence[Array], transposed: bool) -> list[Array] | None:
    """Put the factors in place of the matrix, which only derivatives need."""
    a, factors, pivots, b = operands
    return None if same(a, factors) else [solve(factors, factors, pivots, b, transposed=transposed)]


triangular_solve_p = _solver(
    "triangular_solve",
    lambda tangent, lower, unit: triangle(tangent, lower, strict=unit),
    simplify=_without_transposing,
)
solve_p = _solver("solve", lambda tangent: tangent, simplify=_without_matrix)
swap_rows_p = _solver("swap_rows", None)
