"""Cuts a deep product into blocks of terms, so that the operand that it reads again and again
stays in a core's own cache. Between blocks, the totals wait in the result's memory."""

from dataclasses import replace
from typing import NamedTuple

from tracer.core.dtypes import BOOL, INT64

from ...loop_ir.expressions import Expr, Index, argument, constant, load
from ...loop_ir.stages import Stage, Store, rewrite
from .. import cost_model

BLOCK = "block"
# Shorter blocks, or fewer uses of each element, do not pay for another pass over the totals.
_FEWEST_TERMS = 192
_LEAST_REUSE = 48


class Blocks(NamedTuple):
    """`stage` runs so many `turns`, and knows which it is at as the argument `BLOCK`."""

    stage: Stage
    turns: int


def in_blocks(stage: Stage) -> list[Blocks]:
    """What does the work of a flattened stage, if it is to be cut."""
    if (count := _count(stage)) < 2 or stage.early_stores or stage.ordered:
        return []
    (total,), read = stage.reductions, {buffer.storage for buffer in stage.reads}
    homes = [
        access
        for access, value in stage.stores
        if value.dtype == total.dtype and access.buffer.storage not in read
        if access.mask is None and not any(x.axes for x in access.operands)
    ]
    if not homes or total.attribute != "add":
        return []
    axis, turn = _depth(stage), argument(BLOCK)
    depth = stage.extents[axis]
    length = -(-depth // count)
    rest = depth - (depth - 1) // length * length

    def part(start: Index, length: int, stores: list[Store]) -> Stage:
        extents = tuple(length if a == axis else n for a, n in enumerate(stage.extents))
        moved = {axis: Index.sum([(Index.of(axis), 1), (start, 1)])}
        return replace(stage, extents=extents, stores=rewrite(replace(stage, stores=stores), moved))

    so_far = load(homes[0])
    is_first = Expr("equal", [turn, constant(0, INT64)], BOOL, {})
    earlier = Expr("select", [is_first, constant(0, total.dtype), so_far], total.dtype, {})
    added = Store(homes[0], Expr("add", [earlier, total], total.dtype, {}))
    summing = part(Index(((turn, length),)), length, [added])
    if rest == length and [store.value for store in stage.stores] == [total]:
        return [Blocks(summing, depth // length)]
    ending = rewrite(stage, replaced={total: Expr("add", [so_far, total], total.dtype, {})})
    last = part(Index((), depth - rest), rest, ending)
    return [Blocks(summing, (depth - rest) // length), Blocks(last, 1)]


def _depth(stage: Stage) -> int:
    return max(stage.reduced, key=stage.extents.__getitem__)


def _count(stage: Stage) -> int:
    sizes = [stage.points(factor.axes) for factor in stage.factors]
    if not sizes or stage.volume < _LEAST_REUSE * max(sizes):
        return 1
    depth, nbytes = stage.extents[_depth(stage)], min(sizes) * stage.factors[0].dtype.itemsize
    least, most = -(-nbytes // max(cost_model.L2_BYTES, 1)), depth // _FEWEST_TERMS
    counts = range(least, min(2 * least, most + 1))
    return next((count for count in counts if depth % count == 0), min(least, most))
