"""Products of several matrices, and the Array API's spellings of other products."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy import creation, products
from tracer.numpy.arguments import checked_axis, refuse_out
from tracer.numpy.linalg.solving import inv
from tracer.numpy.promotion import ArrayLike, operand, owned, promote
from tracer.primitives.fast_path import at_once
from tracer.primitives.solving import identity
from tracer.primitives.type_rules import ANY

__all__ = ["cross", "diagonal", "matrix_power", "multi_dot", "outer", "trace"]


@at_once(np.linalg.matrix_power, when=lambda a, n: n >= 2)  # An inverse must be ours.
def matrix_power(a: ArrayLike, n: int) -> Array:
    """Raise `a` to the power `n` by repeated squaring. A negative `n` inverts it first."""
    x, n = operand(a, borrow=True), operator.index(n)
    if x.ndim < 2 or x.shape[-2] != x.shape[-1]:
        raise ShapeError(f"matrix_power needs square matrices, got {x.type}.")
    if n in (0, 1):
        return owned(x) if n else identity(x.type).with_weak(x.weak)
    result = base = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _never_scales(arrays: list[Any]) -> bool:
    """Return whether no product can have one element. BLAS would scale a NaN by zero to zero."""
    is_scalar = arrays[0].ndim == arrays[-1].ndim == 1
    return not is_scalar and all(x.ndim and 1 not in x.shape for x in arrays)


@at_once(np.linalg.multi_dot, kinds=ANY, joins=True, when=_never_scales)
def multi_dot(arrays: Sequence[ArrayLike], *, out: None = None) -> Array:
    """Multiply matrices in the cheapest order. The first and the last may be vectors."""
    refuse_out("multi_dot", out)
    if len(arrays) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, got {len(arrays)}.")
    xs = promote(*arrays)
    if len(xs) == 2:
        return products.dot(*xs)
    if any(x.ndim != 2 for x in xs[1:-1]) or not {xs[0].ndim, xs[-1].ndim} <= {1, 2}:
        raise ShapeError(f"multi_dot needs matrices, got {[x.type for x in xs]}.")
    rows, columns = math.prod(xs[0].shape[:-1]), math.prod(xs[-1].shape[1:])
    sizes = [rows, *(x.shape[0] for x in xs[1:]), columns]

    @functools.cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """Return the multiplications that `xs[start:end]` needs, and where to split it."""
        choices = [
            (cheapest(start, i)[0] + cheapest(i, end)[0] + sizes[start] * sizes[i] * sizes[end], i)
            for i in range(start + 1, end)
        ]
        return min(choices, default=(0, start))

    def multiplied(start: int, end: int) -> Array:
        split = cheapest(start, end)[1]
        return xs[start] if split == start else multiplied(start, split) @ multiplied(split, end)

    return multiplied(0, len(xs))


@at_once(np.linalg.cross, 2)
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """Return cross products of the vectors of size 3 along `axis`."""
    x, y = promote(x1, x2)
    if any(z.shape[checked_axis("cross", axis, z.ndim)] != 3 for z in (x, y)):
        raise ShapeError(f"cross needs size 3 along axis {axis}, got {x.type} and {y.type}.")
    return products.cross(x, y, axis=axis)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Return the matrix of products of the elements of two vectors."""
    x, y = promote(x1, x2)
    if (x.ndim, y.ndim) != (1, 1):
        raise ShapeError(f"linalg.outer needs two vectors, got {x.type} and {y.type}.")
    return products.outer(x, y)


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """Return a diagonal of each matrix."""
    return creation.diagonal(x, offset, -2, -1)


@at_once(lambda x, offset=0: x.trace(offset, -2, -1), kinds=ANY)
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """Return the sum of a diagonal of each matrix."""
    return products.trace(x, offset, -2, -1, dtype)
