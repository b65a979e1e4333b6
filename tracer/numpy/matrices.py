"""Triangles and diagonals."""

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import require_axes
from tracer.numpy.creation import eye, tri
from tracer.numpy.indexing import getitem
from tracer.numpy.promotion import ArrayLike, operand
from tracer.numpy.reductions import sum
from tracer.numpy.shapes import moveaxis

__all__ = ["diag", "diagonal", "trace", "tril", "triu"]


def _lower_mask(name: str, x: Array, k: int) -> Array:
    require_axes(name, x, 2)
    return tri(x.shape[-2], x.shape[-1], k, bool)


def _zero_like(x: Array) -> Array:
    return prim.full((), 0, x.dtype).with_weak(x.weak)


def tril(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix of `m` with zeros above diagonal `k`."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("tril", x, k), x, _zero_like(x))


def triu(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix of `m` with zeros below diagonal `k`."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("triu", x, k - 1), _zero_like(x), x)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A diagonal of the matrices that two axes span, as the last axis of the result."""
    x = operand(a)
    require_axes("diagonal", x, 2)
    x = moveaxis(x, (axis1, axis2), (-2, -1))
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    length = max(0, min(rows - row, columns - column))
    start, step = row * columns + column, columns + 1
    flat = prim.reshape(x, (*batch, rows * columns))
    return getitem(flat, (..., slice(start, start + length * step, step)))


def diag(v: ArrayLike, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the matrix that has a vector as its diagonal `k`."""
    x = operand(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, got {x.type}.\nSee `diagonal`.")
    by_column = prim.pad(x, (max(k, 0),), (max(-k, 0),))
    return prim.select(eye(by_column.size, k=k, dtype=bool), by_column, _zero_like(x))


def trace(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum of a diagonal."""
    return sum(diagonal(a, offset, axis1, axis2), -1)
