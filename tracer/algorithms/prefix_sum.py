"""Prefix sums: `cumulate` gives running sums, products and extrema, and linear recurrences.

When compiled it becomes a sequential loop, or a blocked scan where that has too little parallelism:

    [1, 2 | 3, 4 | 5, 6]  ->  [1, 3 | 3, 7 | 5, 11] + [0 | 3 | 10]  ->  [1, 3, 6, 10, 15, 21]
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.sort import take_along
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, INT64, DType, doubled, real_of
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import bind
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.matching import without_views
from tracer.primitives.reductions import SHORT_SUM, extremes
from tracer.primitives.type_rules import common_dtype, describe, require_axes
from tracer.primitives.views import Axes, other_axes, positions, with_batch_axis

_COMBINERS = {x.name: x for x in (prim.add, prim.mul, prim.maximum, prim.minimum, prim.logaddexp)}
_BLOCK = 32
# So many lines keep a GPU busy with a thread for each.
_ENOUGH_LINES = 2**15
# A product of this many factors costs no more as a chain of multiplications than as a reduction.
_SHORT_PRODUCT = 16


def cumulate(x: Array, *factors: Array, combine: str, axis: int, reverse: bool = False) -> Array:
    """Return `y[i] = combine(y[i - 1], x[i])` along `axis`, by the primitive of that name.

    A sum may have `factors`, of which the first is zero: `y[i] = factors[i] * y[i - 1] + x[i]`.
    That is the form of the other derivatives, and needs no division.
    """
    return bind(_cumulate, x, *factors, combine=combine, axis=axis, reverse=reverse)


def identity(combine: str, dtype: DType) -> Any:
    least, greatest = extremes(dtype)
    return {"add": -0.0, "mul": 1, "minimum": greatest}.get(combine, least)


def _infer(x: Type, *factors: Type, combine: str, axis: int, reverse: bool) -> Type:
    require_axes("cumulate", (axis,), x.ndim)
    common_dtype("cumulate", [x], _COMBINERS[combine].kinds)
    if factors and (combine != "add" or factors != (x,)):
        raise ShapeError(f"cumulate takes factors like {x} for a sum, got {describe(factors)}.")
    return x


def _accumulator_dtype(combine: str, dtype: DType, length: int) -> DType:
    """Widen a long float32 sum, which would stop growing at 2²⁴ times its terms."""
    is_long = combine == "add" and real_of(dtype) == FLOAT32 and length > SHORT_SUM
    return doubled(dtype) if is_long else dtype


def _evaluate(x: NumpyArray, *factors: NumpyArray, combine: str, axis: int, reverse: bool) -> Any:
    """Use NumPy's `accumulate`, or for a recurrence Hillis and Steele's doubling."""
    if reverse:
        flipped = [np.flip(y, axis) for y in (x, *factors)]
        return np.flip(_evaluate(*flipped, combine=combine, axis=axis, reverse=False), axis)
    if not factors:
        ufunc = np.multiply if combine == "mul" else getattr(np, combine)
        wide = _accumulator_dtype(combine, x.dtype, x.shape[axis])
        return ufunc.accumulate(x, axis, wide).astype(x.dtype, copy=False)
    total, factor = (np.moveaxis(y, axis, 0).copy() for y in (x, *factors))
    for reach in (2**power for power in range((len(total) - 1).bit_length())):
        total[reach:] += factor[reach:] * total[:-reach]
        factor[reach:] = factor[reach:] * factor[:-reach]
    if not np.isfinite(total).all():  # A product of factors may overflow where no total does.
        total, factor = (np.moveaxis(y, axis, 0).copy() for y in (x, *factors))
        for index in range(1, len(total)):
            total[index] += factor[index] * total[index - 1]
    return np.moveaxis(total, 0, axis)


def previous(x: Array, first: Any, axis: int, reverse: bool = False) -> Array:
    """Return the element before each one along `axis`, or the value `first` where there is none."""
    edge = prim.full(prim.slice_axis(x, axis, 0, 1).shape, first, x.dtype)
    rest = prim.slice_axis(x, axis, int(reverse), x.shape[axis] - 1)
    return prim.concatenate([rest, edge] if reverse else [edge, rest], axis)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], combine: str, axis: int, reverse: bool
) -> tuple[Array, Array | None]:
    """Write the tangent as a linear recurrence, or for an extremum as a gather of the records."""

    def run(*operands: Array, combine: str = "add") -> Array:
        return cumulate(*operands, combine=combine, axis=axis, reverse=reverse)

    (x, *factors), tangent = primals, tangents[0]
    result = run(*primals, combine=combine)
    if not x.size:
        return result, None
    before = previous(result, identity(combine, x.dtype), axis, reverse)
    place = positions(x.shape, axis)
    first = x.shape[axis] - 1 if reverse else 0
    if combine == "add":
        if factors and tangents[1] is not None:
            share = prim.mul(tangents[1], before)
            tangent = share if tangent is None else prim.add(tangent, share)
        return result, run(tangent, *factors)
    if combine == "mul":
        return result, run(prim.mul(tangent, before), prim.select(prim.equal(place, first), 0, x))
    if combine == "logaddexp":
        gap = prim.select(prim.equal(place, first), math.inf, prim.lead(x, before))
        return result, run(prim.mul(tangent, prim.sigmoid(gap)), prim.sigmoid(prim.neg(gap)))
    is_record = prim.bitwise_and(prim.not_equal(result, before), prim.equal(before, before))
    holders = run(prim.select(is_record, place, first), combine="minimum" if reverse else "maximum")
    return result, take_along(tangent, holders, axis)


def _transpose(
    cotangent: Cotangent, operands: Sequence[Any], combine: str, axis: int, reverse: bool
) -> list[Cotangent | None]:
    assert combine == "add" and not any(isinstance(x, Type) for x in operands[1:])
    factors, mask = operands[1:], cotangent.mask
    if mask is not None:
        if axis in without_views(mask, tuple(range(mask.ndim))).labels:  # Else it is constant.
            mask = cumulate(mask, combine="maximum", axis=axis, reverse=not reverse)
        factors = [prim.select(mask, factor, 0) for factor in factors]
    factors = [previous(factor, 0, axis, not reverse) for factor in factors]
    value = cumulate(cotangent.applied(), *factors, combine="add", axis=axis, reverse=not reverse)
    return [Cotangent(value, mask), *[None] * len(factors)]


def _batch(operands: Sequence[Array], batched: Sequence[bool], axis: int, **params: Any) -> Array:
    return cumulate(*with_batch_axis(operands, batched), axis=axis + 1, **params)


def as_loops(*operands: Array, platform: str, combine: str, axis: int, reverse: bool) -> Array:
    """Expand `cumulate` for `platform`: sequentially, or in blocks with a sequential fallback."""
    x = operands[0]
    length = x.shape[axis]
    if not x.size or length == 1:
        return x
    # A CPU is quickest step by step, unless each step is a long wait for the one before.
    in_turn = combine != "logaddexp" if platform == "cpu" else x.size >= _ENOUGH_LINES * length
    if in_turn or length <= _BLOCK:
        return _sequential(operands, combine, axis, reverse)[0]

    def turned(y: Array) -> Array:
        return prim.slice_axis(y, axis, length - 1, length, -1) if reverse else y

    result = turned(_blocked([*map(turned, operands)], combine, axis))
    if x.dtype.kind != "f" or (combine != "mul" and len(operands) == 1):
        return result
    # A block's own product may leave the range of floats, though no running product does.
    is_sound = prim.less(prim.abs(result), math.inf)
    if combine == "mul":
        expected = prim.abs(prim.mul(previous(result, 1, axis, reverse), x))
        is_kept = prim.less(expected, float(np.finfo(x.dtype).smallest_normal))
        is_sound = prim.bitwise_and(is_sound, prim.bitwise_or(is_kept, prim.not_equal(result, 0)))
    return _if_all(is_sound, result, lambda: _sequential(operands, combine, axis, reverse)[0])


def _if_all(flags: Array, result: Array, otherwise: Callable[[], Array]) -> Array:
    index = prim.convert(prim.reduce_min(flags, range(flags.ndim)), INT64)
    chosen: Array = builders.cond(index, [otherwise, lambda: result])
    return chosen


def _product_as_compiled(x: Array, platform: str, axes: Axes) -> Array | None:
    """Expand `reduce_prod`, to take its factors in order wherever another order would overflow.

    A vector's lanes would take `[big, small, big, small, ...]` to inf and 0, and so to NaN.
    """
    if x.dtype.kind != "f" or not x.size:
        return None
    kept = other_axes(axes, x.ndim)
    shape = [x.shape[axis] for axis in kept]
    rows = prim.reshape(prim.transpose(x, (*axes, *kept)), (x.size // math.prod(shape), *shape))
    if len(rows) <= _SHORT_PRODUCT:
        factors = [prim.slice_axis(rows, 0, index, 1) for index in range(len(rows))]
        return prim.reshape(functools.reduce(prim.mul, factors), shape)

    def in_turn() -> Any:
        ones = prim.full(shape, 1, x.dtype)
        return builders.scan(lambda a, b: (prim.mul(a, b), None), ones, rows, len(rows), False)[0]

    result = prim.reduce_prod(x, axes)
    size = prim.abs(result)
    return _if_all(prim.bitwise_and(prim.less(0, size), prim.less(size, math.inf)), result, in_turn)


# The rule needs loops, which the primitives cannot import.
prim.reduce_prod.expand = _product_as_compiled


def _joined(combine: str, earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
    """Return the total of two adjacent runs, and the product of their factors if they have any."""
    if len(later) == 1:
        return [_COMBINERS[combine](earlier[0], later[0])]
    return [prim.add(prim.mul(later[1], earlier[0]), later[0]), prim.mul(earlier[1], later[1])]


def _sequential(operands: Sequence[Array], combine: str, axis: int, reverse: bool) -> list[Array]:
    rows = [prim.move_axis(x, axis, 0) for x in operands]
    (length, *shape), dtype = rows[0].shape, rows[0].dtype
    wide = _accumulator_dtype(combine, dtype, length)

    def step(totals: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        totals = _joined(combine, totals, [prim.convert(x, wide) for x in row])
        return totals, [prim.convert(total, dtype) for total in totals]

    start = [prim.full(shape, value, wide) for value in (identity(combine, dtype), 1)[: len(rows)]]
    _, results = builders.scan(step, start, rows, length, reverse)
    return [prim.move_axis(y, 0, axis) for y in results]


def _blocked(operands: Sequence[Array], combine: str, axis: int) -> Array:
    """Scan all blocks side by side, and then join each to the total of those before it."""
    shape = operands[0].shape
    length, outer, inner = shape[axis], shape[:axis], shape[axis + 1 :]
    if length <= _BLOCK:
        return _sequential(operands, combine, axis, False)[0]
    count = -(-length // _BLOCK)
    extra = [count * _BLOCK - length if other == axis else 0 for other in range(len(shape))]
    padded = [prim.pad(x, [0] * len(shape), extra) for x in operands]
    blocks = [prim.reshape(x, (*outer, count, _BLOCK, *inner)) for x in padded]
    local = _sequential(blocks, combine, axis + 1, False)
    totals = [prim.slice_axis(x, axis + 1, _BLOCK - 1, 1) for x in local]
    ends = _blocked(totals, combine, axis)
    starts = previous(ends, identity(combine, ends.dtype), axis)
    result = _joined(combine, [starts] * len(local), local)[0]
    if combine == "add" and len(local) == 1 and ends.dtype.kind == "f":
        # `ends` were rounded in another order. A sum must not pass them only to fall back, nor
        # move where a term is zero.
        passes = prim.bitwise_and(prim.less(local[0], totals[0]), prim.less(ends, result))
        result = prim.select(prim.bitwise_or(passes, prim.equal(local[0], totals[0])), ends, result)
    return prim.slice_axis(prim.reshape(result, padded[0].shape), axis, 0, length)


_cumulate = Primitive(
    "cumulate",
    _infer,
    _evaluate,
    kind=Kind.ALGORITHM,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    expand=as_loops,
)
