"""Packs kernels that do not depend on each other into one launch, and adds the waits for faults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracer.core.dtypes import INT64

from ...loop_ir.expressions import Access, Buffer, Expr, constant, load
from ...loop_ir.stages import Stage, copy_stage, map_stage
from ...loop_ir.steps import WORLD, Branch, Control, Repeat, Step, While, all_stages, all_steps
from ...passes.clusters import Cluster, clusters_of
from .. import cost_model
from ..target import Target
from .chains import Chain
from .tile_sizes import estimate_alone

_LONGEST_PART = 9 * cost_model.LAUNCH
_MOST_PARTS = 32
_FURTHEST_MOVE = 2


@dataclass(eq=False, kw_only=True)
class Grid(Control):
    """One launch. Each step of its block, a stage or a chain, gets some of the thread blocks."""

    is_concurrent = True


@dataclass(eq=False, kw_only=True)
class Verification(Control):
    """The host waits here, and raises if a kernel has failed."""


@dataclass(eq=False, kw_only=True)
class CountedRepeat(Repeat):
    """Its first two results hold the turn: one for a turn's first launch, one for the others."""


def can_fault(step: Step) -> bool:
    """Whether it has an index check, or a loop that may have to be stopped."""
    return any(
        isinstance(x, While) or (isinstance(x, Branch) and x.is_check) for x in all_steps([step])
    )


def with_verification(steps: Sequence[Step], donated: Sequence[Buffer]) -> list[Step]:
    """Verify after the last step that can fault, and before any donated input is overwritten."""
    faulting = [number for number, step in enumerate(steps) if can_fault(step)]
    result = [
        replace(step, results=[*step.results, WORLD])
        if isinstance(step, Control) and can_fault(step)
        else step
        for step in steps
    ]
    if faulting:
        result.insert(faulting[-1] + 1, Verification(operands=donated, results=[WORLD]))
    return result


@dataclass
class _Launch:
    parts: list[Step]
    is_long: bool


def form_grids(steps: Sequence[Step], target: Target) -> list[Step]:
    """A short kernel joins the first launch that follows all that it needs, and that suits it."""
    slots: list[Step | _Launch] = []
    places: dict[Cluster[Step], int] = {}
    for cluster in clusters_of([x for step in steps for x in _with_counters(step)]):
        step = cluster.item
        if not isinstance(step, Stage | Chain):
            step = step.map_blocks(lambda block: form_grids(block, target))
            slots.append(_advancing(step) if isinstance(step, CountedRepeat) else step)
            places[cluster] = len(slots) - 1
            continue
        cost = step.cost if isinstance(step, Chain) else estimate_alone(step, target)
        is_long = cost > _LONGEST_PART
        earliest = max((places[other] + 1 for other in cluster.before), default=0)
        # To keep few large arrays alive at a time, a long kernel never moves far.
        for place in range(max(earliest, is_long * (len(slots) - _FURTHEST_MOVE)), len(slots)):
            if isinstance(launch := slots[place], _Launch) and _has_room(launch, step, is_long):
                launch.parts.append(step)
                launch.is_long |= is_long
                break
        else:
            place = len(slots)
            slots.append(_Launch([step], is_long))
        places[cluster] = place
    return [Grid(blocks=[slot.parts]) if isinstance(slot, _Launch) else slot for slot in slots]


def _has_room(launch: _Launch, step: Step, is_long: bool) -> bool:
    """All parts get the registers and shared memory of the most demanding, which must not cost a
    long one its occupancy."""

    def is_light(step: Step) -> bool:
        return isinstance(step, Stage) and not step.factors

    if len(launch.parts) >= _MOST_PARTS:
        return False
    if is_long:
        return not launch.is_long and all(map(is_light, launch.parts))
    return not launch.is_long or is_light(step)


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
    return [_setting(counters[0], constant(0, INT64)), loop]


def _advancing(loop: CountedRepeat) -> CountedRepeat:
    """The first launch of a turn copies the first counter, and the last advances it."""
    first, second = loop.results[:2]
    following = Expr("add", [load(Access(second, ())), constant(1, INT64)], INT64, {})
    body = list(loop.blocks[0])
    if not isinstance(body[0], Grid):
        body.insert(0, Grid(blocks=[[]]))
    if len(body) == 1 or not isinstance(body[-1], Grid):
        body.append(Grid(blocks=[[]]))
    for place, stage in (0, copy_stage(first, second)), (-1, _setting(first, following)):
        grid = body[place]
        assert isinstance(grid, Grid)
        body[place] = Grid(blocks=[[*grid.blocks[0], stage]])
    return replace(loop, blocks=[body])


def _setting(counter: Buffer, value: Expr) -> Stage:
    return map_stage(counter, lambda _: value)
