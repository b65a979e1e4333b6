"""The Euclidean norm, which neither overflows nor underflows, and its derivatives at zero.

At zero the norm has a corner. Its first derivative there is taken to be 0, and its higher ones are
NaN, except along a direction that leaves the vector at zero.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.core.graph import NumpyArray
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.elementwise import sum_tangents
from tracer.primitives.reductions import unreduce
from tracer.primitives.views import Axes, shifted, with_batch_axis

# Numbers from the reciprocal of this up to this have squares that can be summed as they are.
# Multiplying or dividing by its square, which is exact, brings any other number into that range.
_REACH = {FLOAT32: 2.0**44, FLOAT64: 2.0**360}


def norm(
    parts: Sequence[Array], axes: Axes, divisor: Array | None = None, *, rescales: bool = True
) -> Array:
    """Return the root of the sum of the squares of `parts` over `axes`, divided by `divisor`.

    The parts have one type, and the divisor, which gets no derivative, has that of the result.
    Unless it `rescales`, which costs a little, the squares may overflow or underflow.
    """
    if divisor is None:
        kept = [size for axis, size in enumerate(parts[0].shape) if axis not in axes]
        divisor = prim.full(kept, 1, parts[0].dtype)
    (result,) = apply(norm_p, [divisor, *parts], {"axes": axes, "rescales": rescales})
    return result.with_weak(all(x.weak for x in parts))


def squared_norm(operands: Sequence[Array], axes: Axes) -> Array:
    """Return the square of what the primitive `norm` gives for these operands."""
    divisor, *parts = operands
    squares = functools.reduce(prim.add, [prim.integer_pow(x, 2) for x in parts])
    return prim.div(prim.reduce_sum(squares, axes), divisor)


def needs_no_scaling(lengths: Any) -> bool:
    """Return whether norms that NumPy found from plain squares lost nothing to their range."""
    least, most = (lengths.min(), lengths.max()) if lengths.ndim else (lengths, lengths)
    return bool(1 / _REACH[lengths.dtype] < least and most < math.inf)


@np.errstate(over="ignore", under="ignore")
def _evaluate(divisor: NumpyArray, *parts: NumpyArray, axes: Axes, rescales: bool) -> Any:
    def root(arrays: Sequence[NumpyArray]) -> Any:
        squares = functools.reduce(np.add, map(np.square, arrays))
        return np.sqrt(prim.reduce_sum.evaluate(squares, axes) / divisor)

    lengths = root(parts)
    if not (rescales and parts[0].size) or needs_no_scaling(lengths):
        return lengths
    sizes = functools.reduce(np.maximum, map(np.abs, parts))
    exponents = np.frexp(sizes.max(axes, keepdims=True))[1]
    return np.ldexp(root([np.ldexp(x, -exponents) for x in parts]), exponents.squeeze(axes))


def _composed(operands: Sequence[Array], axes: Axes, rescales: bool) -> Array:
    if not rescales:
        return prim.sqrt(squared_norm(operands, axes))
    divisor, *parts = operands
    if divisor.dtype == FLOAT32:  # float64 holds all of its squares, which saves a pass.
        wide = [prim.convert(x, FLOAT64) for x in operands]
        return prim.convert(prim.sqrt(squared_norm(wide, axes)), FLOAT32)
    largest = prim.reduce_max(functools.reduce(prim.maximum, map(prim.abs, parts)), axes)
    scaled = [prim.mul(x, unreduce(_scale(largest, 2), x.shape, axes)) for x in parts]
    return prim.mul(prim.sqrt(squared_norm([divisor, *scaled], axes)), _scale(largest, -2))


def _scale(size: Array, power: int) -> Array:
    """Return the reach to this `power` where `size` is tiny, its inverse where huge, and else 1."""
    reach, one = _REACH[size.dtype], prim.full((), 1, size.dtype)
    unless_huge = prim.select(prim.less(size, 1 / reach), reach**power, one)
    return prim.select(prim.less(reach, size), reach**-power, unless_huge)


def _norm_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], axes: Axes, rescales: bool
) -> tuple[Array, Array | None]:
    """Project the tangents on the unit vector, which is taken to be zero at the corner."""
    divisor, *parts = primals
    length = norm(parts, axes, divisor, rescales=rescales)
    is_zero = prim.equal(length, 0)
    # One reciprocal serves a whole vector, once it is scaled so that it cannot overflow.
    scale = _scale(length, 2)
    reciprocal = prim.div(1, prim.select(is_zero, 1, prim.mul(length, scale)))
    at_zero, scale, reciprocal = (
        unreduce(y, parts[0].shape, axes) for y in (is_zero, scale, reciprocal)
    )
    shares = [
        _at_corner("tangent", tangent, x, at_zero) * (x * scale * reciprocal)
        for x, tangent in zip(parts, tangents[1:], strict=True)
        if tangent is not None
    ]
    total = sum_tangents(shares)
    return length, None if total is None else prim.div(prim.reduce_sum(total, axes), divisor)


def _batch_norm(
    operands: Sequence[Array], batched: Sequence[bool], axes: Axes, rescales: bool
) -> Array:
    divisor, *parts = with_batch_axis(operands, batched)
    return norm(parts, shifted(axes), divisor, rescales=rescales)


norm_p = Primitive(
    "norm",
    lambda divisor, *parts, axes, rescales: divisor,
    _evaluate,
    _norm_jvp,
    _batch_norm,
    kind=Kind.MARKER,
    simplify=_composed,
)


def _at_corner(role: str, change: Array, x: Array, at_zero: Array) -> Array:
    """Apply a linear map to `change`, for vectors `x` that are at the corner where `at_zero`.

    A "tangent" or a "cotangent" becomes 0 there, and the derivative of that by `x` is a "bend".
    A bend is NaN where a vector leaves the corner, and 0 everywhere else. It is a product with
    infinity in which zero wins, which no other primitive can express in both modes.
    """
    return apply(corner_p, [change, x, at_zero], {"role": role})[0]


def _corner_values(change: Any, at_zero: Any, role: str, select: Any) -> Any:
    if role != "bend":
        return select(at_zero, 0, change)
    return select(at_zero & (change != 0), np.nan, 0.0).astype(change.dtype)


def _corner_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], role: str
) -> tuple[Array, Array | None]:
    (change, *place), (of_change, of_x, _) = primals, tangents
    shares = [None if of_change is None else _at_corner(role, of_change, *place)]
    if of_x is not None and role == "cotangent":
        # A cotangent of 0, as `cos` gives at 0, does not make the second derivative vanish.
        shares.append(_at_corner("bend", of_x, *place))
    elif of_x is not None:
        shares.append(prim.mul(of_x, _at_corner("bend", prim.stop_gradient(change), *place)))
    return _at_corner(role, *primals), sum_tangents(shares)


def _transpose_corner(
    cotangent: Cotangent, operands: Sequence[Any], role: str
) -> list[Cotangent | None]:
    other = {"tangent": "cotangent", "cotangent": "tangent", "bend": "bend"}[role]
    share = cotangent.scaled(lambda y: _at_corner(other, y, *operands[1:]), keeps_zeros=False)
    return [share, None, None]


corner_p = Primitive(
    "corner",
    lambda change, x, at_zero, role: change,
    lambda change, x, at_zero, role: _corner_values(change, at_zero, role, np.where),
    _corner_jvp,
    lambda xs, batched, role: _at_corner(role, *with_batch_axis(xs, batched)),
    _transpose_corner,
    kind=Kind.MARKER,
    simplify=lambda operands, role: _corner_values(operands[0], operands[2], role, prim.select),
)
