"""Groups stages into chains that run tile by tile, so that each finds its operands in cache.

A chain is also the unit of threading: its tiles are dealt out in chunks. Softmax, a layer norm or
a whole small network with its gradient becomes one chain along the batch axis.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...codegen.host import Target
from ...loop_ir.expressions import Buffer, Index, argument
from ...loop_ir.stages import Stage
from ...loop_ir.steps import CROWD, Control, Repeat, Step, While, count_users, map_stages
from ...passes.clusters import clusters_of, in_order, merge_neighbours
from ...passes.tile import Tiling, continuations, flatten_tile, join_all, tile_bytes
from .. import cost_model
from .double_buffering import with_swaps
from .privatise import Shares
from .tile_sizes import Plan, best_plan, streams_of, tilings_of

# A small stage often costs a chain a little, and is the bridge to a large one that gains a lot.
_TOLERANCE = 1.04
_LONGEST_CHAIN = 96
_LONG_FINISH = 4

_ORIGIN = argument("origin")


class Prefetch(NamedTuple):
    """A part of a buffer's next tile, in bytes from the start of the current one."""

    buffer: Buffer
    start: int
    nbytes: int


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    """For each of `chunks` runs of tiles, and each tile in it, runs its last block. Any other block
    runs once, as the chunk starts.

    Stages may use the arguments `origin` (where the tile starts), `chunk`, and `turn` (how many
    tiles of this chunk came before).
    """

    extent: int
    tile: int
    chunks: int
    private: Mapping[Buffer, int]
    """The buffers of which each thread holds one tile, with their tiled dimensions."""
    streams: Sequence[Buffer]
    """The buffers whose next tile is prefetched while this one is worked on."""

    is_concurrent = True

    @cached_property
    def private_bytes(self) -> dict[Buffer, int]:
        """The size of one tile of each private buffer."""
        return tile_bytes(self.private, self.extent, self.tile)

    def share_prefetching(self, target: Target) -> dict[Stage, list[Prefetch]]:
        """The longer stages each fetch a part, in proportion to their time."""
        works = {
            stage: cost_model.stage_work(stage, target)
            for stage in self.blocks[-1]
            if isinstance(stage, Stage)
        }
        longest = max(works.values(), default=0)
        works = {stage: work for stage, work in works.items() if work > longest / 8}
        sizes = {buffer: buffer.nbytes // self.extent * self.tile for buffer in self.streams}
        total, done, shares = sum(works.values()), 0.0, {}
        for stage, work in works.items():
            shares[stage] = [
                Prefetch(buffer, round(size * (1 + done / total)), math.ceil(size * work / total))
                for buffer, size in sizes.items()
            ]
            done += work
        return shares

    def flatten(self, stage: Stage, size: int) -> Stage:
        """The stage's work on one tile of this size."""
        return flatten_tile(stage, size, Index.of(_ORIGIN), self.private, self.tile)


@dataclass(eq=False)
class _Group:
    """A chain in the making, which keeps every tiling open that suits all of its steps."""

    steps: list[Step]
    tilings: list[Tiling]
    work: float
    users: Mapping[Buffer, int]

    @property
    def reads(self) -> list[Buffer]:
        return self.steps[0].reads

    @property
    def writes(self) -> list[Buffer]:
        return self.steps[0].writes

    @cached_property
    def best(self) -> tuple[Plan, Tiling]:
        plans = [(best_plan(tiling, self.users), tiling) for tiling in self.tilings]
        return min(plans, key=lambda pair: pair[0].cost)

    def is_worth_joining(self, later: _Group) -> bool:
        return (
            bool(self.tilings and later.tilings) and self.work + later.work >= cost_model.FORK / 4
        )

    def join(self, later: _Group) -> _Group | None:
        """Both as one group, if that is possible and no slower."""
        steps = self.steps + later.steps
        tilings = join_all(self.tilings, later.tilings) if len(steps) <= _LONGEST_CHAIN else []
        if not tilings:
            return None
        group = _Group(steps, tilings, self.work + later.work, self.users)
        apart = self.best[0].cost + later.best[0].cost
        return group if group.best[0].cost <= apart * _TOLERANCE else None


def form_chains(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    users = count_users(steps)

    def in_block(steps: Sequence[Step], copies: float = math.inf) -> list[Step]:
        """If the steps merge the `copies` that a chain's chunks made, a further merge is chained
        only if it has fewer, so that the recursion ends."""
        works = [cost_model.total_work([step], target) for step in steps]
        # Among large steps, a small one may be the bridge between two of them.
        is_crowd = len(steps) > CROWD and sum(works) < len(steps) * cost_model.FORK
        least = cost_model.FORK if is_crowd else 0
        groups = [
            _Group([step], tilings_of(step, target) if work >= least else [], work, users)
            for step, work in zip(steps, works, strict=True)
        ]
        clusters = clusters_of(groups)
        merge_neighbours(clusters, _Group.join, cost_model.L1_BYTES, _Group.is_worth_joining)
        formed: list[Step] = []
        for group in in_order(clusters):
            if not (chained := _chain_of(group)):
                formed += map(inside, group.steps)
                continue
            chain, *finish = chained
            chunks = group.best[0].chunks
            is_long = cost_model.total_work(finish, target) > _LONG_FINISH * cost_model.FORK
            formed.append(chain)
            formed += in_block(finish, chunks) if is_long and chunks < copies else finish
        return formed

    def inside(step: Step) -> Step:
        if isinstance(step, Repeat | While):
            step = step.map_blocks(lambda block: with_swaps(block, users))
        return step if isinstance(step, Stage) else step.map_blocks(in_block)

    return in_block(steps)


def _chain_of(group: _Group) -> list[Step]:
    """The group as a chain and the stages that finish its totals, if tiling it is any gain."""
    if not group.tilings or group.work < cost_model.FORK / 4:
        return []
    plan, tiling = group.best
    if plan.tile == tiling.extent:
        return []
    scattered = {
        buffer: Shares(buffer, how, plan.chunks)
        for buffer in {stage.writes[0]: None for stage in tiling.axes}
        if plan.chunks > 1 and (how := tiling.touches[buffer.storage].combiner)
    }
    finishes = [shares.added_to_whole() for shares in scattered.values()]

    def tiled(stage: Stage) -> Stage:
        axis = tiling.axes[stage]
        outer = continuations(stage, axis) if stage.extents[axis] < tiling.extent else frozenset()
        stage = replace(stage, tile_axis=axis, outer_tile_axes=outer)
        if axis in stage.reduced:
            shares = Shares(stage.writes[0], stage.reductions[0].attribute, plan.chunks)
            finishes.append(shares.totalled())
            return shares.summed_by(stage)
        if stage.writes[0] in scattered:
            return stage.with_accesses(scattered[stage.writes[0]].own)
        return stage

    private = tiling.private_buffers(group.users)
    starts = [[shares.cleared() for shares in scattered.values()]] if scattered else []
    chain = Chain(
        blocks=[*starts, map_stages(group.steps, tiled)],
        extent=tiling.extent,
        tile=plan.tile,
        chunks=plan.chunks,
        private=private,
        streams=streams_of(tiling, private, plan.tile),
    )
    return [chain, *finishes]
