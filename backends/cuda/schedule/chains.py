"""Groups steps into chains, each of which is one kernel.

A team takes a tile of a shared axis through all of a chain's steps, loops included, with the
temporaries in its own memory. A team is a block, or a single thread if rows are tiny. Softmax, the
rows of a small network, or a batch of loops becomes one chain; so does a whole small program, as a
single tile.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace

from ...loop_ir.expressions import Access, Buffer, Index, argument
from ...loop_ir.stages import Stage, rewrite
from ...loop_ir.steps import Control, Repeat, Step, count_users, map_stages
from ...passes.clusters import clusters_of, in_order, merge_neighbours
from ...passes.tile import Tiling, join_all
from .. import cost_model
from ..target import THREADS, Target
from .split_reduction import split_reductions
from .tile_sizes import (
    Plan,
    WhileActive,
    estimate_alone,
    plans_for,
    private_in_all,
    tilings_of,
    trips,
)

PLACE = "place"
_LONGEST_CHAIN = 96
_SAVED_BY_JOINING = 1200.0
_SMALLEST_WORTH_SHARING = 4 << 20
"""Two readers of a smaller array run side by side, and find it in the cache."""


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    extent: int
    tile: int
    outer: Sequence[int]
    """The extents of further axes. Stages know their place on each as a numbered `PLACE`."""
    is_by_thread: bool
    private: Mapping[Buffer, int]
    """The temporaries of which a team needs only its tile, with their tiled dimensions."""
    cost: float

    is_concurrent = True

    @property
    def radices(self) -> list[int]:
        """How many tiles there are, and then places along the outer axes, the innermost first."""
        return [-(-self.extent // self.tile), *reversed(self.outer)]

    @property
    def blocks_launched(self) -> int:
        return -(-math.prod(self.radices) // (THREADS if self.is_by_thread else 1))


def form_chains(steps: Sequence[Step], target: Target) -> list[Step]:
    return _Planner(count_users(steps), target).plan_block(steps)[0]


def cost_in_chains(
    steps: Sequence[Step], users: MutableMapping[Buffer, int], target: Target
) -> float:
    return _Planner(users, target).plan_block(steps)[1]


@dataclass(eq=False)
class _Group:
    """A chain in the making, which keeps every tiling open that suits all of its steps."""

    steps: list[Step]
    tilings: list[Tiling]
    plan: Plan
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
    users: MutableMapping[Buffer, int]
    target: Target

    def plan_block(self, steps: Sequence[Step]) -> tuple[list[Step], float]:
        """The steps, and their cost. Reductions are split only here, so that a loop which a chain
        takes whole has them as they were."""
        split = split_reductions(steps, self.target)
        before, after = [
            count_users([x for x in own if isinstance(x, Stage)]) for own in (steps, split)
        ]
        users = {x: self.users.get(x, 0) - before[x] + count for x, count in after.items()}
        return replace(self, users=ChainMap(users, self.users)).chain_up(split)

    def chain_up(self, steps: Sequence[Step]) -> tuple[list[Step], float]:
        clusters = clusters_of([*map(self.group_of, steps)])
        # A merge that gives up the longest axis, such as the batch, would rule out many others.
        for may_join in (_keeps_longest_axis, _may_join):
            merge_neighbours(clusters, self.join, _SMALLEST_WORTH_SHARING, may_join)
        groups = in_order(clusters)
        return [*map(self.step_of, groups)], sum(cost_model.LAUNCH + x.plan.cost for x in groups)

    def group_of(self, step: Step) -> _Group:
        tilings = tilings_of(step)
        if isinstance(step, Stage):
            return _Group([step], tilings, Plan(estimate_alone(step, self.target)), step)
        if isinstance(step, WhileActive):
            return _Group([step], tilings, min(self.plans(tilings), key=lambda x: x.cost), step)
        blocks = [self.plan_block(block) for block in step.blocks]
        waiting = 0 if isinstance(step, Repeat) else cost_model.HOST_WAIT
        by_host = Plan(trips(step) * (waiting + cost_model.LAUNCH + sum(x for _, x in blocks)))
        plan = min([by_host, *self.plans(tilings)], key=lambda plan: plan.cost)
        return _Group([step], tilings, plan, replace(step, blocks=[x for x, _ in blocks]))

    def join(self, first: _Group, second: _Group) -> _Group | None:
        tilings = join_all(first.tilings, second.tilings)
        plan = min(self.plans(tilings), key=lambda plan: plan.cost, default=None)
        if plan is None or plan.cost > first.plan.cost + _SAVED_BY_JOINING + second.plan.cost:
            return None
        return _Group(first.steps + second.steps, tilings, plan, first.apart)

    def plans(self, tilings: Sequence[Tiling]) -> Iterator[Plan]:
        return plans_for(tilings, self.users, self.target)

    def step_of(self, group: _Group) -> Step:
        cost, tiling, tile, is_by_thread, outer = group.plan
        if tiling is None:
            return group.apart
        private = private_in_all([tiling, *outer], self.users)
        parts = {buffer: _part_of(buffer, outer) for buffer in private}

        def tiled(stage: Stage) -> Stage:
            own = _at_one_place(stage, outer, parts) if outer else stage
            return replace(own, tile_axis=tiling.axes.get(stage))

        return Chain(
            blocks=[map_stages(group.steps, tiled)],
            extent=tiling.extent,
            tile=tile,
            outer=[x.extent for x in outer],
            is_by_thread=is_by_thread,
            private={parts[buffer]: dimension for buffer, dimension in private.items()},
            cost=cost,
        )


def _part_of(buffer: Buffer, outer: Sequence[Tiling]) -> Buffer:
    """As much of a private buffer as one place along the outer axes needs."""
    slabs = [tiling.touches[buffer].slab for tiling in outer]
    gone = {slab.dimension for slab in slabs if slab}
    shape = tuple(1 if dimension in gone else n for dimension, n in enumerate(buffer.shape))
    return replace(buffer, shape=shape) if outer else buffer


def _at_one_place(stage: Stage, outer: Sequence[Tiling], parts: Mapping[Buffer, Buffer]) -> Stage:
    places = {x.axes[stage]: Index.of(argument(f"{PLACE}{n}")) for n, x in enumerate(outer)}

    def in_part(access: Access) -> Access:
        if (part := parts.get(access.buffer)) is None:
            return access
        pairs = zip(access.indices, part.shape, strict=True)
        return Access(part, tuple(x if size > 1 else Index() for x, size in pairs), access.mask)

    extents = tuple(1 if axis in places else n for axis, n in enumerate(stage.extents))
    return replace(stage, extents=extents, stores=rewrite(stage, places, in_part))


def _may_join(first: _Group, second: _Group) -> bool:
    is_short = len(first.steps) + len(second.steps) <= _LONGEST_CHAIN
    return is_short and bool(first.tilings) and bool(second.tilings)


def _keeps_longest_axis(first: _Group, second: _Group) -> bool:
    if not _may_join(first, second):
        return False
    a, b = [max(group.tilings, key=lambda tiling: tiling.extent) for group in (first, second)]
    return a.join(b) is not None
