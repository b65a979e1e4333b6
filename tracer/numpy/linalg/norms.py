"""Norms of vectors and matrices, and condition numbers."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.eager.fast_path import at_once, reduced_at_once
from tracer.numpy import reductions
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.elementwise import absolute, power
from tracer.numpy.linalg.decompositions import svdvals
from tracer.numpy.linalg.inverses import inv
from tracer.numpy.linalg.operands import matrices, require_choice
from tracer.numpy.linalg.repeated import compiled_if_repeated
from tracer.numpy.promotion import ArrayLike, as_float, cast
from tracer.numpy.shapes import expand_dims, moveaxis
from tracer.primitives import norms
from tracer.primitives.reductions import unreduce
from tracer.primitives.type_rules import FLOATS

Order = float | str | None

_BY_VALUES = (None, 2, -2)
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
    return _if_in_range(np.sqrt(reductions.numpy_sum(x * x, axis, keepdims)))


@at_once(_euclidean)
def norm(x: ArrayLike, ord: Order = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """A vector norm along one axis, or a matrix norm along two. By default it is Euclidean."""
    values = as_float(x)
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


@reduced_at_once(_root_of_squares, FLOATS)
def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Order = 2
) -> Array:
    """The norm of any order, of the vectors that these axes hold together."""
    values = as_float(x)
    axes = tuple(sorted(checked_axes("vector_norm", axis, values.ndim)))
    if ord is None or ord == 2:
        return reductions.with_kept_axes(norms.norm([values], axes), values, axes, keepdims)
    if isinstance(ord, str):
        raise ValueError(f"The norm of a vector needs a number as `ord`, got {ord!r}.")
    if ord == 0:
        count = reductions.count_nonzero(values, axes, keepdims=keepdims)
        return cast(count, values.dtype, values.weak)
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
    """The Frobenius or nuclear norm, or the operator norm of order 1, 2 or infinity. A negative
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
        sizes = svdvals(a) if abs(ord) == 2 else reductions.sum(prim.abs(a), axis)
        result = reductions.max(sizes, -1, initial=0) if ord > 0 else reductions.min(sizes, -1)
    if ord in ("nuc", 2):
        # The derivative of a norm at zero is taken to be 0, although all singular values tie.
        result = prim.select(prim.equal(result, 0), 0, result)
    return expand_dims(result, (-2, -1)) if keepdims else result


def cond(x: ArrayLike, p: Order = None) -> Array:
    """The condition number in the norm of order `p`. It is infinite for a singular matrix."""
    return _cond_by_values(x, p) if p in _BY_VALUES else _cond(x, p)


def _cond(x: ArrayLike, p: Order) -> Array:
    by_values = p in _BY_VALUES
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


_cond_by_values = compiled_if_repeated()(_cond)
