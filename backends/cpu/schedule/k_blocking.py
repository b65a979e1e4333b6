"""K-blocking: sum a deep matmul in blocks of terms, so that the operand it rereads stays in L2.

    for i, j: c[i, j] = sum(k < 4096)    becomes    for b < 8: for i, j: c[i, j] += sum(k < 512)

Between blocks the totals wait in the result's memory. The last block runs the epilogue.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...loop_ir.expressions import Expr, Index, argument, load, unless_first
from ...loop_ir.stages import Stage, Store, rewrite
from ...loop_ir.steps import Step, all_stages
from ..cost_model import CostModel
from .schedules import Piece

K_BLOCK = "block"
"""The argument that tells a piece which of its blocks it is at."""


def block_matmuls(steps: Sequence[Step], model: CostModel) -> None:
    """Replace each piece of a deep matmul by pieces that run in K-blocks."""
    for stage in all_stages(steps):
        if stage.factors:
            pieces = stage.schedule.pieces
            stage.schedule.pieces = [x for piece in pieces for x in _blocked(piece, model)]


def _blocked(piece: Piece, model: CostModel) -> list[Piece]:
    stage = piece.stage
    if piece.is_inlined or piece.parameters is not None or not stage.factors:
        return [piece]
    axis = max(stage.reduced, key=stage.extents.__getitem__)
    blocks = _in_blocks(stage, axis, _count(stage, stage.extents[axis], model))
    return [Piece(x, piece.tile, piece.repeats * n, k_blocks=n) for x, n in blocks] or [piece]


def _count(stage: Stage, depth: int, model: CostModel) -> int:
    """Count the blocks with which the smaller operand fits L2, with no tail if that can be."""
    sizes = [stage.points(factor.axes) for factor in stage.factors]
    if stage.volume < model.k_block_reuse * max(sizes):
        return 1
    nbytes = min(sizes) * stage.factors[0].dtype.itemsize
    least, most = -(-nbytes // model.l2_bytes), depth // model.k_block_terms
    counts = range(least, min(2 * least, most + 1))
    return next((count for count in counts if depth % count == 0), min(least, most))


def _in_blocks(stage: Stage, axis: int, count: int) -> list[tuple[Stage, int]]:
    """Return stages that do the work in blocks, each with its turns; or none, if none can."""
    (total,) = stage.reductions
    if count < 2 or stage.early_stores or stage.ordered or total.attribute != "add":
        return []
    read = {buffer.storage for buffer in stage.reads}
    homes = [
        access
        for access, value in stage.stores
        if value.dtype == total.dtype and access.buffer.storage not in read
        if access.mask is None and not any(x.axes for x in access.operands)
    ]
    if not homes:
        return []
    depth, turn, so_far = stage.extents[axis], argument(K_BLOCK), load(homes[0])
    length = -(-depth // count)
    rest = depth - (depth - 1) // length * length

    def block(start: Index, length: int, stores: list[Store]) -> Stage:
        extents = tuple(length if a == axis else n for a, n in enumerate(stage.extents))
        moved = {axis: Index.sum([(Index.of(axis), 1), (start, 1)])}
        return replace(stage, extents=extents, stores=rewrite(replace(stage, stores=stores), moved))

    added = Expr("add", [unless_first(turn, so_far, "add"), total], total.dtype, {})
    summing = block(Index(((turn, length),)), length, [Store(homes[0], added)])
    if rest == length and [store.value for store in stage.stores] == [total]:
        return [(summing, depth // length)]
    ending = rewrite(stage, replaced={total: Expr("add", [so_far, total], total.dtype, {})})
    return [(summing, (depth - rest) // length), (block(Index((), depth - rest), rest, ending), 1)]
