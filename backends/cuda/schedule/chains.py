"""Kernel fusion: make chains, each of which is one kernel.

    m[i] = max(x[i, :])                   for each tile of i, in one block:
    s[i] = sum(exp(x[i, :] - m[i]))         m, s and y of those rows,
    y[i, j] = exp(x[i, j] - m[i]) / s[i]    with m and s in shared memory

A batch of loops becomes one chain too, and so does a whole small program, as a single tile.
`passes/form_chains.py` groups the steps, and `tile_sizes.py` makes the GPU's decisions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...loop_ir.expressions import Access, Buffer, Index, argument
from ...loop_ir.stages import Stage, rewrite
from ...loop_ir.steps import Step, count_users, map_stages
from ...passes.form_chains import Group, join_groups
from ...passes.tile import Tiling
from ..ir import PLACE, Chain, WhileActive
from ..target import Target
from .split_reduction import Versioned, unsplit
from .tile_sizes import (
    TileChoice,
    estimate_alone,
    estimate_by_host,
    private_in_all,
    tile_choices,
    tilings_of,
)


def form_chains(steps: Sequence[Step], target: Target) -> list[Step]:
    return ChainFormer(count_users(unsplit(steps)), target).form(steps)[0]


@dataclass(eq=False)
class _Group(Group):
    choice: TileChoice
    apart: Step
    """This runs if the choice has no tiling."""
    former: ChainFormer

    @property
    def cost(self) -> float:
        return self.choice.cost

    def followed_by(self, later: _Group, tilings: list[Tiling]) -> _Group:
        choices = tile_choices(tilings, self.former.users, self.former.target)
        best = min(choices, key=lambda choice: choice.cost, default=TileChoice(math.inf))
        return replace(self, steps=self.steps + later.steps, tilings=tilings, choice=best)

    def can_be_tiled_with(self, later: _Group) -> bool:
        return bool(self.tilings and later.tilings)

    def shares_longest_axis(self, later: _Group) -> bool:
        if not self.can_be_tiled_with(later):
            return False
        a, b = [max(group.tilings, key=lambda tiling: tiling.extent) for group in (self, later)]
        return a.join(b) is not None


@dataclass
class ChainFormer:
    users: Mapping[Buffer, int]
    """How many steps of the whole program use each buffer."""
    target: Target

    def replacing(self, old: Step, new: Sequence[Step]) -> ChainFormer:
        """Return the former for steps that take the place of `old` in the program."""
        before, after = count_users([old]), count_users(unsplit(new))
        users = {x: self.users.get(x, 0) - before[x] + count for x, count in after.items()}
        return ChainFormer(users, self.target)

    def form(self, steps: Sequence[Step]) -> tuple[list[Step], float]:
        """Return the steps of one block in chains, and their cost."""
        # A merge that gives up the longest axis, such as the batch, would rule out many others.
        costs, rounds = self.target.costs, [_Group.shares_longest_axis, _Group.can_be_tiled_with]
        limits = costs.longest_chain, costs.smallest_shared_read
        groups = [*map(self.group_of, steps)]
        groups = join_groups(groups, rounds, *limits, saving=costs.saved_by_joining)
        return [*map(self.step_of, groups)], sum(costs.launch + x.cost for x in groups)

    def group_of(self, step: Step) -> _Group:
        """Return a step on its own. A loop either is one kernel, or has the host run its turns."""
        (whole,), former = unsplit([step]), self
        tilings = tilings_of(whole, self.target)
        if isinstance(step, Versioned):
            step = step.version
            former = self.replacing(whole, [step.map_blocks(unsplit)])
        if isinstance(step, Stage):
            choices = [TileChoice(estimate_alone(step, self.target))]
        else:
            choices = [*tile_choices(tilings, self.users, self.target)]
        if not isinstance(step, Stage | WhileActive):
            blocks = [former.form(block) for block in step.blocks]
            by_host = estimate_by_host(step, sum(cost for _, cost in blocks), self.target)
            choices.insert(0, TileChoice(by_host))
            step = replace(step, blocks=[block for block, _ in blocks])
        choice = min(choices, key=lambda choice: choice.cost)
        return _Group([whole], tilings, choice, step, self)

    def step_of(self, group: _Group) -> Step:
        """Return the chain that a finished group has chosen to be, or else its one step."""
        cost, tiling, tile, is_by_thread, outer = group.choice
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
    """Return as much of a private buffer as one place along the outer axes needs."""
    gone = {slab.dimension for tiling in outer if (slab := tiling.touches[buffer].slab)}
    shape = tuple(1 if dimension in gone else n for dimension, n in enumerate(buffer.shape))
    return replace(buffer, shape=shape) if outer else buffer


def _at_one_place(stage: Stage, outer: Sequence[Tiling], parts: Mapping[Buffer, Buffer]) -> Stage:
    """Return the stage's work at the place on the outer axes that its arguments give."""
    places = {x.axes[stage]: Index.of(argument(f"{PLACE}{n}")) for n, x in enumerate(outer)}

    def in_part(access: Access) -> Access:
        if (part := parts.get(access.buffer)) is None:
            return access
        pairs = zip(access.indices, part.shape, strict=True)
        return Access(part, tuple(x if size > 1 else Index() for x, size in pairs), access.mask)

    extents = tuple(1 if axis in places else n for axis, n in enumerate(stage.extents))
    return replace(stage, extents=extents, stores=rewrite(stage, places, in_part))
