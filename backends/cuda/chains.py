"""Groups steps into chains, each of which is one kernel.

A team takes a tile of a shared axis through all of a chain's steps, loops included, with the
temporaries in its own memory. A team is a block, or a single thread if rows are tiny. Softmax, the
rows of a small network, or a batch of loops becomes one chain; so does a whole small program, as a
single tile.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..clusters import clusters_of, in_order, merge_neighbours
from ..expressions import Buffer, Role
from ..stages import Stage
from ..steps import (
    Branch,
    Control,
    Repeat,
    Step,
    While,
    all_stages,
    count_users,
    map_stages,
    own_buffers,
)
from ..tilings import WHOLE, Tiling, Touch, join_all, stage_tiling, touches_of
from . import costs
from .schedule import SCRATCH_BYTES, memory_traffic
from .splits import Split
from .target import SHARED_BYTES, THREADS, Target

PRIVATE_BYTES = SHARED_BYTES - SCRATCH_BYTES
_LONGEST_CHAIN = 96
_LARGEST_ROW_OF_A_THREAD = 16
_MOST_WORK_OF_ONE_THREAD = 64
_SMALLEST_WORTH_SHARING = 4 << 20
"""Two readers of a smaller array run side by side, and find it in the cache."""
_MOST_RESIDENT = 6


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    extent: int
    tile: int
    is_by_thread: bool
    private: Mapping[Buffer, int]
    """The temporaries of which a team needs only its tile, with their tiled dimensions."""
    cost: float

    is_concurrent = True

    @property
    def blocks_launched(self) -> int:
        return -(-self.extent // (THREADS if self.is_by_thread else self.tile))


class _Plan(NamedTuple):
    cost: float
    tiling: Tiling | None = None
    """None for a step that runs apart from any chain."""
    tile: int = 1
    is_by_thread: bool = False


def is_tiny(step: Step) -> bool:
    """Whether one thread does this sooner than a block, which must meet at barriers."""
    return all(
        x.volume == 1 or x.volume * (1 + costs.arithmetic(x.exprs)) <= _MOST_WORK_OF_ONE_THREAD
        for x in all_stages([step])
    )


def is_usually_idle(stage: Stage) -> bool:
    """Whether it copies much of a donated input to a result that is usually that very memory."""
    source = stage.copied
    return source is stage.writes[0].overwrites is not None and stage.volume > THREADS


def form_chains(steps: Sequence[Step], target: Target) -> list[Step]:
    return _Planner(count_users(steps), target).plan_block(steps)[0]


@dataclass(eq=False)
class _Group:
    """A chain in the making, which keeps every tiling open that suits all of its steps."""

    steps: list[Step]
    tilings: list[Tiling]
    plan: _Plan
    apart: Step
    """What to run if the plan has no tiling."""

    @property
    def reads(self) -> list[Buffer]:
        return self.steps[0].reads

    @property
    def writes(self) -> list[Buffer]:
        return self.steps[0].writes


@dataclass
class _Planner:
    users: Mapping[Buffer, int]
    target: Target

    def plan_block(self, steps: Sequence[Step]) -> tuple[list[Step], float]:
        clusters = clusters_of([self.group_of(step) for step in steps])
        # A merge that gives up the longest axis, such as the batch, would rule out many others.
        for may_join in (_keeps_longest_axis, _may_join):
            merge_neighbours(clusters, self.join, _SMALLEST_WORTH_SHARING, may_join)
        groups = in_order(clusters)
        return [*map(self.step_of, groups)], sum(costs.LAUNCH + x.plan.cost for x in groups)

    def group_of(self, step: Step) -> _Group:
        tilings = _tilings_of(step)
        if isinstance(step, Stage):
            return _Group([step], tilings, _Plan(estimate_alone(step, self.target)), step)
        blocks = [self.plan_block(block) for block in step.blocks]
        waiting = 0 if isinstance(step, Repeat) else costs.HOST_WAIT
        by_host = _Plan(_trips(step) * (waiting + costs.LAUNCH + sum(x for _, x in blocks)))
        plan = min([by_host, *self.plans(tilings)], key=lambda plan: plan.cost)
        return _Group([step], tilings, plan, replace(step, blocks=[x for x, _ in blocks]))

    def join(self, first: _Group, second: _Group) -> _Group | None:
        tilings = join_all(first.tilings, second.tilings)
        plan = min(self.plans(tilings), key=lambda plan: plan.cost, default=None)
        if plan is None or plan.cost > first.plan.cost + costs.LAUNCH + second.plan.cost:
            return None
        return _Group(first.steps + second.steps, tilings, plan, first.apart)

    def plans(self, tilings: Sequence[Tiling]) -> Iterator[_Plan]:
        for tiling in tilings:
            yield from _plans_for(tiling, tiling.private_buffers(self.users), self.target)

    def step_of(self, group: _Group) -> Step:
        cost, tiling, tile, is_by_thread = group.plan
        if tiling is None:
            return group.apart
        return Chain(
            blocks=[map_stages(group.steps, lambda x: replace(x, tile_axis=tiling.axes.get(x)))],
            extent=tiling.extent,
            tile=tile,
            is_by_thread=is_by_thread,
            private=tiling.private_buffers(self.users),
            cost=cost,
        )


def _may_join(first: _Group, second: _Group) -> bool:
    is_short = len(first.steps) + len(second.steps) <= _LONGEST_CHAIN
    return is_short and bool(first.tilings) and bool(second.tilings)


def _keeps_longest_axis(first: _Group, second: _Group) -> bool:
    if not _may_join(first, second):
        return False
    a, b = [max(group.tilings, key=lambda tiling: tiling.extent) for group in (first, second)]
    return a.join(b) is not None


def _trips(step: Control) -> int:
    if isinstance(step, Repeat):
        return step.count
    return costs.USUAL_TRIPS if isinstance(step, While) else 1


# Tilings. Their work counts instructions, the cycles of waiting, and loads that rows can share.


def _tilings_of(step: Step) -> list[Tiling]:
    """The first, of a single tile, needs nothing of the steps but that they stay on the GPU."""
    if isinstance(step, Split) or (isinstance(step, Stage) and is_usually_idle(step)):
        return []
    if isinstance(step, Stage):
        axes = [axis for axis in step.parallel if step.extents[axis] > 1]
        tiled = [stage_tiling(step, axis, _work(step, axis)) for axis in axes]
        return [Tiling(1, {}, touches_of(step, None), _work(step, None)), *filter(None, tiled)]
    own = {x.storage: Touch(WHOLE, 0, 0, 1, False, False) for x in own_buffers(step)}
    whole = Tiling(1, {}, own, Counter(waiting=costs.SHARED_LATENCY))
    if isinstance(step, Branch) and step.is_check:
        return [whole]
    if not isinstance(step, Repeat | While | Branch):
        return []
    parts = [_tilings_of(inner) for block in step.blocks for inner in block]
    if not isinstance(step, Repeat) or not parts:
        parts.append([whole])
    return [tiling.repeated(_trips(step)) for tiling in functools.reduce(join_all, parts)]


def _work(stage: Stage, axis: int | None) -> Counter[str]:
    work: Counter[str] = Counter()
    for expr in stage.exprs:
        work["instructions"] += stage.points(expr.axes) * math.ceil(costs.arithmetic([expr]))
    work["instructions"] += sum(stage.points(access.axes) for access in stage.accesses)
    if stage.factors:
        is_shared = axis is not None and any(not x.axes >> axis & 1 for x in stage.factors)
        work["shareable" if is_shared else "instructions"] += 2 * stage.volume
    if axis is None and is_tiny(stage):
        return Counter(waiting=round(work.total() * costs.INSTRUCTION_LATENCY))
    is_far = any(buffer.role is not Role.TEMPORARY for buffer in stage.reads)
    waiting = costs.BARRIER + (costs.GLOBAL_LATENCY if is_far else costs.SHARED_LATENCY)
    waiting += costs.arithmetic(stage.exprs) * 2 * costs.INSTRUCTION_LATENCY
    work["waiting"] = round(waiting + bool(stage.reduced) * 5 * costs.EXCHANGE)
    return work


def estimate_alone(stage: Stage, target: Target) -> float:
    """As rough as the estimate for a chain, so that the two can be compared."""
    if is_usually_idle(stage):
        return costs.GLOBAL_LATENCY
    work = _work(stage, None)
    instructions = work["instructions"] - stage.volume * 2.5 * bool(stage.factors)
    blocks = min(-(-stage.volume // THREADS), _MOST_RESIDENT * target.processors)
    busy = costs.issue_time(max(0, instructions) / blocks / THREADS, THREADS)
    waiting = max(work["waiting"], costs.GLOBAL_LATENCY) * (2 if stage.factors else 1)
    return costs.launch_time(blocks, _MOST_RESIDENT, busy, waiting, memory_traffic(stage), target)


def _plans_for(tiling: Tiling, private: Mapping[Buffer, int], target: Target) -> Iterator[_Plan]:
    extent, work = tiling.extent, tiling.work
    own, shared = 0, 0.0
    streams: Counter[int] = Counter()
    for buffer, touch in tiling.touches.items():
        if buffer in private:
            own += buffer.nbytes
        elif touch.stride or extent == 1:
            is_in_one_piece = extent == 1 or touch.stride * extent >= touch.nbytes
            streams[costs.LINE if is_in_one_piece else touch.stride] += touch.nbytes
        else:
            shared += touch.nbytes * (touch.turns if touch.nbytes > costs.SHARED_BYTES else 1)
    # Only a few temporaries are in use at a time, and they share their memory.
    held = sum(sorted(buffer.nbytes for buffer in private)[-3:])

    def plan(tile: int, is_by_thread: bool) -> _Plan:
        rows = THREADS if is_by_thread else tile
        part = min(1, rows / extent)
        instructions = part * (work["instructions"] + work["shareable"] / min(rows, 8))
        spilt = 2 * own if held * part > PRIVATE_BYTES and not is_by_thread else 0
        # A tile of a few columns uses only a part of each sector, or pair of sectors.
        streamed = sum(
            n * max(1, 2 * costs.SECTOR / (stride * rows)) for stride, n in streams.items()
        )
        fetched = (shared + (streamed + spilt) * part) / costs.L2_BYTES
        busy = costs.overlapped(costs.issue_time(instructions / THREADS, THREADS), fetched)
        waiting = work["waiting"] + costs.GLOBAL_LATENCY
        if is_by_thread:
            waiting = instructions / min(rows, extent) * costs.INSTRUCTION_LATENCY
            waiting += costs.GLOBAL_LATENCY
        resident = min(
            _MOST_RESIDENT, int(costs.SHARED_BYTES // min(held * part + 1, PRIVATE_BYTES))
        )
        blocks, nbytes = -(-extent // rows), streams.total() + spilt
        cost = costs.launch_time(blocks, resident, busy, waiting, nbytes, target)
        return _Plan(cost, tiling, tile, is_by_thread)

    if extent > 1 and all(x.volume <= _LARGEST_ROW_OF_A_THREAD * extent for x in tiling.axes):
        yield plan(1, is_by_thread=True)
        return
    for power in range(extent.bit_length()):
        yield plan(1 << power, is_by_thread=False)
