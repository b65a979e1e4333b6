"""Solving linear systems: with a triangle, with an LU factorisation, or with its pivots alone.

Each is linear in its last operand `b`, whose columns are the right-hand sides.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT32
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape, Type
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply, producer, same
from tracer.primitives.checks import FLOATS, common_dtype, describe
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.elementwise import sum_tangents
from tracer.primitives.matrices import flipped, product, routine, triangle
from tracer.primitives.views import inverse, with_batch_axis


def triangular_solve(
    a: Array, b: Array, *, lower: bool, unit: bool = False, transposed: bool = False
) -> Array:
    """Solve with one triangle of `a`, or with its transpose. A `unit` diagonal is not read."""
    return _solved(_triangular_solve, [a], b, lower=lower, unit=unit, transposed=transposed)


def solve(a: Array, factors: Array, pivots: Array, b: Array, *, transposed: bool = False) -> Array:
    """Solve with `a`, given what `lu` makes of it. Derivatives go by `a` and reuse those."""
    return _solved(_solve, [a, factors, pivots], b, transposed=transposed)


def swap_rows(pivots: Array, b: Array, *, transposed: bool = False) -> Array:
    """Swap each row `i` of `b` in turn with row `pivots[i]`, or undo that."""
    return _solved(_swap_rows, [pivots], b, transposed=transposed)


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
    """`change(tangent)` is how the matrix changes with the first operand."""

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
    (a, b), made = operands, producer(operands[0])
    last_swapped = (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    if made is None or made[0].params.get("permutation") != last_swapped:
        return None
    return [triangular_solve(made[1][0], b, lower=not lower, unit=unit, transposed=not transposed)]


def _without_matrix(operands: Sequence[Array], transposed: bool) -> list[Array] | None:
    """Only derivatives need it, so the factors take its place."""
    a, factors, pivots, b = operands
    return None if same(a, factors) else [solve(factors, factors, pivots, b, transposed=transposed)]


_triangular_solve = _solver(
    "triangular_solve",
    lambda tangent, lower, unit: triangle(tangent, lower, strict=unit),
    simplify=_without_transposing,
)
_solve = _solver("solve", lambda tangent: tangent, simplify=_without_matrix)
_swap_rows = _solver("swap_rows", None)
