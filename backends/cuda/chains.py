"""Groups steps into chains, each of which is one kernel.

A team takes a tile of a shared axis through all of a chain's steps, loops included, with the
temporaries in its own memory. A team is a block, or a single thread if rows are tiny. Softmax, the
rows of a small network, or a batch of loops becomes one chain; so does a whole small program, as a
single tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..clusters import clusters_of, in_order, merge_neighbours
from ..expressions import Buffer
from ..stages import Stage
from ..steps import (
    Control,
    Repeat,
    Step,
    count_users,
    map_stages,
)
from ..tilings import Tiling, join_all
from . import costs
from .splits import split_reductions
from .target import THREADS, Target
from .tiling import Plan, WhileActive, estimate_alone, plans_for, tilings_of, trips

_LONGEST_CHAIN = 96
_SMALLEST_WORTH_SHARING = 4 << 20
"""Two readers of a smaller array run side by side, and find it in the cache."""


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


def form_chains(steps: Sequence[Step], target: Target) -> list[Step]:
    return _Planner(count_users(steps), target).plan_block(steps)[0]


def cost_in_chains(steps: Sequence[Step], users: Mapping[Buffer, int], target: Target) -> float:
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
    users: Mapping[Buffer, int]
    target: Target

    def plan_block(self, steps: Sequence[Step]) -> tuple[list[Step], float]:
        # A loop that a chain takes whole has its reductions as they were.
        clusters = clusters_of([*map(self.group_of, split_reductions(steps, self.target))])
        # A merge that gives up the longest axis, such as the batch, would rule out many others.
        for may_join in (_keeps_longest_axis, _may_join):
            merge_neighbours(clusters, self.join, _SMALLEST_WORTH_SHARING, may_join)
        groups = in_order(clusters)
        return [*map(self.step_of, groups)], sum(costs.LAUNCH + x.plan.cost for x in groups)

    def group_of(self, step: Step) -> _Group:
        tilings = tilings_of(step)
        if isinstance(step, Stage):
            return _Group([step], tilings, Plan(estimate_alone(step, self.target)), step)
        if isinstance(step, WhileActive):
            return _Group([step], tilings, min(self.plans(tilings), key=lambda x: x.cost), step)
        blocks = [self.plan_block(block) for block in step.blocks]
        waiting = 0 if isinstance(step, Repeat) else costs.HOST_WAIT
        by_host = Plan(trips(step) * (waiting + costs.LAUNCH + sum(x for _, x in blocks)))
        plan = min([by_host, *self.plans(tilings)], key=lambda plan: plan.cost)
        return _Group([step], tilings, plan, replace(step, blocks=[x for x, _ in blocks]))

    def join(self, first: _Group, second: _Group) -> _Group | None:
        tilings = join_all(first.tilings, second.tilings)
        plan = min(self.plans(tilings), key=lambda plan: plan.cost, default=None)
        if plan is None or plan.cost > first.plan.cost + costs.LAUNCH + second.plan.cost:
            return None
        return _Group(first.steps + second.steps, tilings, plan, first.apart)

    def plans(self, tilings: Sequence[Tiling]) -> Iterator[Plan]:
        for tiling in tilings:
            yield from plans_for(tiling, tiling.private_buffers(self.users), self.target)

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
