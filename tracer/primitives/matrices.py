"""What the primitives of linear algebra share. Their arrays are stacks of matrices."""

from collections.abc import Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.devices import backend
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Primitive, Rule
from tracer.core.tracing import apply
from tracer.primitives.checks import FLOATS, common_dtype
from tracer.primitives.views import positions, with_batch_axis


def routine(name: str, infer: Rule, jvp: Rule, **rules: Rule) -> Primitive:
    """A primitive that the CPU back end has a routine for, which also evaluates it eagerly.

    So there is one calling logic, and a matrix is singular in a program only if it is so outside.
    """

    def evaluate(*values: NumpyArray, **params: Any) -> Any:
        return backend().evaluate(primitive, values, params)

    def batch(operands: Sequence[Array], batched: Sequence[bool], **params: Any) -> Any:
        results = apply(primitive, with_batch_axis(operands, batched), params)
        return results, [True] * len(results)

    given: dict[str, Any] = {"batch": batch, **rules}
    primitive = Primitive(name, infer, evaluate, jvp, multiple_results=True, **given)
    return primitive


def require_matrices(name: str, a: Type, *, square: bool = True) -> None:
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        kind, shape = ("square matrices", "(..., n, n)") if square else ("matrices", "(..., m, n)")
        raise ShapeError(f"{name} needs {kind}, of shape {shape}, got {a}.")
    if a.dtype.kind != "f":
        common_dtype(name, [a], FLOATS)


def stack_like(a: Type, *shape: int) -> Type:
    """An array of this shape for each matrix of `a`."""
    return Type((*a.shape[:-2], *shape), a.dtype)


def flipped(a: Array) -> Array:
    """Each matrix transposed."""
    return prim.transpose(a, (*range(a.ndim - 2), a.ndim - 1, a.ndim - 2))


def product(a: Array, b: Array, *more: Array) -> Array:
    """For stacks of one shape, and always in full precision."""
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
    """Zeros outside one triangle, and on the diagonal too if it is `strict`."""
    row, column = _rows_and_columns(a.shape)
    compare = prim.less if strict else prim.less_equal
    return prim.select(compare(column, row) if lower else compare(row, column), a, 0)


def symmetric(a: Array) -> Array:
    """The symmetric matrices that have the lower triangles of `a`."""
    return prim.select(prim.less(*_rows_and_columns(a.shape)), flipped(a), a)


def diagonal(a: Array) -> Array:
    """Of square matrices."""
    *stack, n, _ = a.shape
    return prim.slice_axis(prim.reshape(a, (*stack, n * n)), len(stack), 0, n, n + 1)
