"""Triangles, diagonals and Vandermonde matrices."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64
from tracer.core.errors import ShapeError
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import checked_axes, checked_shape, integers, refuse_out, require_axes
from tracer.numpy.creation import eye, tri
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.numpy.reductions import sum
from tracer.numpy.shapes import ravel
from tracer.primitives.type_rules import ANY

__all__ = [
    "diag", "diag_indices", "diag_indices_from", "diagflat", "diagonal", "trace", "tril",
    "tril_indices", "tril_indices_from", "triu", "triu_indices", "triu_indices_from", "vander",
]  # fmt: skip


def _lower_mask(name: str, x: Array, k: int) -> Array:
    require_axes(name, x, 1)
    return tri(x.shape[-min(x.ndim, 2)], x.shape[-1], k, bool)


def _zero_like(x: Array) -> Array:
    return prim.full((), 0, x.dtype).with_weak(x.weak)


@at_once(np.tril, kinds=ANY)
def tril(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix of `m` with zeros above diagonal `k`. A vector is each row of a square."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("tril", x, k), x, _zero_like(x))


@at_once(np.triu, kinds=ANY)
def triu(m: ArrayLike, k: int = 0) -> Array:
    """Each matrix of `m` with zeros below diagonal `k`. A vector is each row of a square."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("triu", x, k - 1), _zero_like(x), x)


@at_once(lambda a, *args, **options: a.diagonal(*args, **options).copy(), kinds=ANY)
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A diagonal of the matrices that two axes span, as the last axis of the result."""
    x, (offset,) = operand(a, borrow=True), integers(offset)
    require_axes("diagonal", x, 2)
    axes = checked_axes("diagonal", (axis1, axis2), x.ndim)
    corner = dict(sorted(zip(axes, (max(-offset, 0), max(offset, 0)), strict=True)))
    length = max(0, min(x.shape[axis] - start for axis, start in corner.items()))
    # Starts that count up are index arithmetic to the compiler, so this is a strided read.
    starts = [prim.add(prim.iota(length, INT64), start) for start in corner.values()]
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    elements = prim.reshape(prim.gather(x, starts, list(corner), (1, 1)), (length, *others))
    return prim.move_axis(elements, 0, len(others))


@at_once(np.diag, kinds=ANY)
def diag(v: ArrayLike, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the matrix that has a vector as its diagonal `k`."""
    x = operand(v, borrow=True)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, got {x.type}.\nSee `diagonal`.")
    by_column = prim.pad(x, (max(k, 0),), (max(-k, 0),))
    return prim.select(eye(by_column.size, k=k, dtype=bool), by_column, _zero_like(x))


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """The matrix that has the flattened `v` as its diagonal `k`."""
    return diag(ravel(v), k)


@at_once(lambda a, offset=0, axis1=0, axis2=1: a.trace(offset, axis1, axis2), kinds=ANY)
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: Any = None,
    out: None = None,
) -> Array:
    """The sum of a diagonal."""
    refuse_out("trace", out)
    return sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def _triangle_indices(name: str, n: int, k: int, m: int | None) -> tuple[Array, ...]:
    rows, columns = checked_shape(name, (n, n if m is None else m))
    found = getattr(np, name)(rows, *integers(k), columns)
    return tuple(Concrete(index.astype(INT64, copy=False)) for index in found)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and below diagonal `k` of an `n` by `m` matrix."""
    return _triangle_indices("tril_indices", n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, ...]:
    """The rows and columns of the elements on and above diagonal `k` of an `n` by `m` matrix."""
    return _triangle_indices("triu_indices", n, k, m)


def _matrix_shape(name: str, a: ArrayLike) -> tuple[int, ...]:
    x = operand(a, borrow=True)
    if x.ndim != 2:
        raise ShapeError(f"{name} needs a matrix, got {x.type}.")
    return x.shape


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`tril_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("tril_indices_from", arr)
    return tril_indices(rows, k, columns)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, ...]:
    """`triu_indices` for the shape of `arr`."""
    rows, columns = _matrix_shape("triu_indices_from", arr)
    return triu_indices(rows, k, columns)


@at_once(lambda n: (np.arange(*checked_shape("diag_indices", (n,))),) * 2, 0)
def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of size `n`."""
    size, count = checked_shape("diag_indices", (n, ndim))
    return (prim.iota(size, INT64),) * count


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """`diag_indices` for the shape of `arr`."""
    x = operand(arr, borrow=True)
    if x.ndim < 2 or len(set(x.shape)) > 1:
        raise ShapeError(f"diag_indices_from needs two or more axes of one size, got {x.type}.")
    return diag_indices(len(x), x.ndim)


@at_once(lambda x, *args, **options: np.vander(x, *args, **options).astype(x.dtype, copy=False))
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The powers of a vector as `N` columns, from the highest to the zeroth unless `increasing`."""
    base = operand(x, borrow=True)
    if base.ndim != 1:
        raise ShapeError(f"vander needs a vector, got {base.type}.")
    if base.dtype.kind != "f":
        base = cast(base, np.promote_types(base.dtype, INT64), base.weak)
    shape = checked_shape("vander", (base.size, base.size if N is None else N))
    exponents = prim.iota(shape[1], INT64)
    if not increasing:
        exponents = prim.sub(shape[1] - 1, exponents)
    powers = prim.full(shape, 1, base.dtype).with_weak(base.weak)
    for bit in range((shape[1] - 1).bit_length()):
        base = prim.mul(base, base) if bit else prim.reshape(base, (shape[0], 1))
        is_set = prim.not_equal(prim.bitwise_and(exponents, 1 << bit), 0)
        powers = prim.select(is_set, prim.mul(powers, base), powers)
    return powers
