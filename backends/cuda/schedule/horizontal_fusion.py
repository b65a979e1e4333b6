"""Horizontal fusion: pack kernels that do not depend on each other into one launch.

    launch w -= rate * dw     launch: blocks 0 to 39 update w,
    launch b -= rate * db             and block 40 updates b

The host replays the launches of a loop unchanged, so this pass also puts its counter in memory.
"""

from collections.abc import Sequence
from dataclasses import replace

from tracer.core.dtypes import INT64

from ...loop_ir.expressions import Access, Buffer, Expr, constant, load
from ...loop_ir.stages import Stage, copy_stage, map_stage
from ...loop_ir.steps import Repeat, Step, all_stages
from ...passes.clusters import Cluster, clusters_of
from ..ir import Chain, CountedRepeat, Grid
from ..target import Target
from .tile_sizes import estimate_alone


def form_grids(steps: Sequence[Step], target: Target) -> list[Step]:
    """Let each kernel join the first launch that follows all that it needs, and that suits it."""
    costs = target.costs
    slots: list[Step | list[Step]] = []
    places: dict[Cluster[Step], int] = {}
    long: set[Step] = set()

    def has_room(launch: list[Step], step: Step) -> bool:
        """All get the registers and shared memory of the most demanding, which must not cost a
        long kernel its occupancy."""
        if len(launch) >= costs.most_fused_kernels:
            return False
        if step in long:
            return long.isdisjoint(launch) and all(map(_is_light, launch))
        return long.isdisjoint(launch) or _is_light(step)

    for cluster in clusters_of([x for step in steps for x in _with_counters(step)]):
        step, places[cluster] = cluster.item, len(slots)
        if not isinstance(step, Stage | Chain):
            step = step.map_blocks(lambda block: form_grids(block, target))
            slots.append(_advancing(step) if isinstance(step, CountedRepeat) else step)
            continue
        earliest = max((places[other] + 1 for other in cluster.before), default=0)
        cost = step.cost if isinstance(step, Chain) else estimate_alone(step, target)
        if cost > costs.long_kernel:  # To keep few large arrays alive, this never moves far.
            long.add(step)
            earliest = max(earliest, len(slots) - costs.furthest_move)
        for place in range(earliest, len(slots)):
            if isinstance(launch := slots[place], list) and has_room(launch, step):
                launch.append(step)
                places[cluster] = place
                break
        else:
            slots.append([step])
    return [Grid(blocks=[slot]) if isinstance(slot, list) else slot for slot in slots]


def _is_light(step: Step) -> bool:
    return isinstance(step, Stage) and not step.factors


def _with_counters(step: Step) -> list[Step]:
    """A loop that the host replays counts its turns in memory, if its stages ask for them."""
    if not isinstance(step, Repeat):
        return [step]
    exprs = (expr for stage in all_stages([step]) for expr in stage.exprs)
    if not any(expr.op == "argument" and expr.attribute == step.counter for expr in exprs):
        return [step]
    counters = Buffer((), INT64), Buffer((), INT64)
    loop = CountedRepeat(
        blocks=step.blocks,
        operands=step.operands,
        results=[*counters, *step.results],
        count=step.count,
        counter=step.counter,
    )
    return [map_stage(counters[0], lambda _: constant(0, INT64)), loop]


def _advancing(loop: CountedRepeat) -> CountedRepeat:
    """The first launch of a turn copies the first counter, and the last advances it."""
    first, second = loop.results[:2]
    following = Expr("add", [load(Access(second, ())), constant(1, INT64)], INT64, {})
    body = list(loop.blocks[0])
    if not isinstance(body[0], Grid):
        body.insert(0, Grid(blocks=[[]]))
    if len(body) == 1 or not isinstance(body[-1], Grid):
        body.append(Grid(blocks=[[]]))
    for place, stage in (0, copy_stage(first, second)), (-1, map_stage(first, lambda _: following)):
        grid = body[place]
        assert isinstance(grid, Grid)
        body[place] = Grid(blocks=[[*grid.blocks[0], stage]])
    return replace(loop, blocks=[body])
