"""Software prefetching: ask early for memory that the processor cannot foresee a stage needing.

    for tile: f(x[tile]); g(...)    f and g each prefetch a part of x[tile + 1]
    for i: y[i] = table[rows[i]]    each step prefetches table[rows[i + 4]]
    c[i, j] = sum(a * b)            c's register tile is prefetched before it is summed

Only arrays that are too large to stay in a core's own cache are prefetched.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tracer.core.dtypes import INT64

from ...loop_ir.expressions import Access, Expr, Index, constant, load, position
from ...loop_ir.stages import Stage, Store, rewrite
from ...loop_ir.steps import Step, all_steps
from ..cost_model import CostModel
from .chains import Chain
from .schedules import LoopNest, Stream, stride


def prefetch_tiles(steps: Sequence[Step], model: CostModel) -> None:
    """Share out a chain's streams among its longer stages, in proportion to their time."""
    for chain in all_steps(steps):
        if not isinstance(chain, Chain) or not chain.streams:
            continue
        schedules = [step.schedule for step in chain.blocks[-1] if isinstance(step, Stage)]
        longest = max([schedule.work for schedule in schedules], default=0)
        schedules = [x for x in schedules if x.work > longest * model.prefetching_stage]
        sizes = {buffer: buffer.nbytes // chain.extent * chain.tile for buffer in chain.streams}
        total, done = sum(schedule.work for schedule in schedules), 0.0
        for schedule in schedules:
            streams = [
                Stream(x, round(size * (1 + done / total)), math.ceil(size * schedule.work / total))
                for x, size in sizes.items()
            ]
            done += schedule.work
            for piece in schedule.pieces:
                piece.streams = () if piece.k_blocks or piece.is_inlined else streams


def prefetch_accesses(nest: LoopNest, model: CostModel) -> None:
    """Choose the gathered rows, and the memory of a matmul's epilogue, that a nest prefetches."""
    stage, axis = nest.stage, nest.vector_axis
    nest.prefetched_lines = model.prefetched_lines
    if axis is None:
        return
    nest.prefetched_rows = list(_later_rows(nest, axis, model))
    if stage.factors and axis not in stage.reduced:
        loads = [expr.attribute for expr in stage.epilogue if expr.op == "load"]
        ends = [*loads, *(store.access for store in stage.stores if store.is_late)]
        far = [x for x in ends if x.buffer.nbytes > model.past_l2_bytes and _is_row(x, axis)]
        nest.prefetched_results = [*{(x.buffer.storage, x.indices): x for x in far}.values()]


def _is_row(access: Access, axis: int) -> bool:
    return stride(access, axis) == 1 and not any(x.axes >> axis & 1 for x in access.operands)


def _later_rows(nest: LoopNest, axis: int, model: CostModel) -> Iterator[Access]:
    """Yield each gather of distant rows, as it will be some rows on."""
    stage = nest.stage
    for access in stage.loads:
        if access.buffer.nbytes <= model.far_bytes or not _is_row(access, axis):
            continue
        rows = [a for a in nest.order if any(x.axes >> a & 1 for x in access.operands)]
        if not rows or (access.mask and access != stage.stores[0].access):
            continue
        count = model.gather_bytes_ahead // (stage.extents[axis] * access.buffer.dtype.itemsize)
        count = min(max(count, model.fewest_rows_ahead), model.most_rows_ahead)
        later = position(Index(((rows[-1], 1),), count), INT64)
        last = constant(stage.extents[rows[-1]] - 1, INT64)
        within = Index.of(Expr("minimum", [later, last], INT64, {}))
        alone = replace(stage, stores=[Store(access, load(access))])
        yield rewrite(alone, {rows[-1]: within})[0].access
