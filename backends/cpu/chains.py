"""Groups stages into chains that run tile by tile, so that each finds its operands in cache.

A chain is also the unit of threading: its tiles are dealt out in chunks. Softmax, a layer norm or
a whole small network with its gradient becomes one chain along the batch axis.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar

from tracer.core.dtypes import BOOL, INT64

from ..clusters import Cluster, clusters_of, in_order
from ..expressions import Access, Buffer, Expr, Index, argument, constant, identity_of, load
from ..flatten import flatten
from ..stages import Stage, Store, own_indices
from ..steps import Control, Step, all_stages, count_users, map_stages
from . import costs
from .target import CACHE_LINE, Target
from .tiling import Plan, Tiling, join_all, tilings_of

# A small stage often costs a chain a little, and is the bridge to a large one that gains a lot.
_TOLERANCE = 1.04
_LONGEST_CHAIN = 96
_SIBLINGS_TRIED = 3

_Item = TypeVar("_Item")
_ORIGIN = argument("origin")


class Prefetch(NamedTuple):
    """A part of a buffer's next tile, in bytes from the start of the current one."""

    buffer: Buffer
    start: int
    nbytes: int


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    """For each of `chunks` runs of tiles, and each tile in it, runs its block.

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

    def share_prefetching(self, target: Target) -> dict[Stage, list[Prefetch]]:
        """The longer stages each fetch a part, in proportion to their time."""
        works = {stage: costs.stage_work(stage, target) for stage in all_stages([self])}
        longest = max(works.values())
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

    def tile_of(self, buffer: Buffer) -> Buffer:
        return replace(buffer, shape=_with_item(buffer.shape, self.private[buffer], self.tile))

    def flatten(self, stage: Stage, size: int) -> Stage:
        """The stage's work on one tile of this size."""
        axis = stage.tile_axis
        assert axis is not None

        def locate(access: Access) -> Index:
            if access.buffer not in self.private:
                return access.flat()
            indices = _with_item(access.indices, self.private[access.buffer], Index.of(axis))
            return Access(self.tile_of(access.buffer), indices).flat()

        stage = replace(stage, extents=_with_item(stage.extents, axis, size))
        return flatten(stage, {axis: Index(((axis, 1), (_ORIGIN, 1)))}, locate)


def _with_item(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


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
        plans = [(tiling.best_plan(self.users), tiling) for tiling in self.tilings]
        return min(plans, key=lambda pair: pair[0].cost)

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

    def in_block(steps: Sequence[Step]) -> list[Step]:
        groups = [
            _Group([step], tilings_of(step, target), costs.total_work([step], target), users)
            for step in steps
        ]
        clusters = clusters_of(groups)
        _merge_groups(_neighbours(clusters))
        formed: list[Step] = []
        for group in in_order(clusters):
            formed += _chain_of(group) or [
                step if isinstance(step, Stage) else step.map_blocks(in_block)
                for step in group.steps
            ]
        return formed

    return in_block(steps)


def _neighbours(
    clusters: Sequence[Cluster[_Group]],
) -> list[tuple[Cluster[_Group], Cluster[_Group]]]:
    """Pairs of stages that use the same memory, starting with those that share the most."""
    pairs = []
    users: dict[Buffer, list[Cluster[_Group]]] = defaultdict(list)
    for cluster in clusters:
        for buffer in dict.fromkeys(x.storage for x in cluster.item.reads + cluster.item.writes):
            earlier = users[buffer]
            writer = [x for x in earlier[:1] if buffer in x.item.writes]
            pairs += [(2 * buffer.nbytes, other, cluster) for other in writer]
            if buffer.nbytes > costs.L1_BYTES:
                pairs += [(buffer.nbytes, other, cluster) for other in earlier[-_SIBLINGS_TRIED:]]
            earlier.append(cluster)
    return [(a, b) for _, a, b in sorted(pairs, key=lambda pair: -pair[0])]


def _merge_groups(pairs: Sequence[tuple[Cluster[_Group], Cluster[_Group]]]) -> None:
    """A pair may have a third stage between them that joins one of them later, so go round."""
    refused: set[tuple[_Group, _Group]] = set()
    merged_any = True
    while merged_any:
        merged_any = False
        for pair in pairs:
            first, second = sorted((x.current() for x in pair), key=lambda x: x.rank)
            groups = (first.item, second.item)
            is_small = first.item.work + second.item.work < costs.FORK / 4
            if first is second or is_small or groups in refused or not first.can_merge(second):
                continue
            if group := first.item.join(second.item):
                merged_any |= first.merge(second, group)
            else:
                refused.add(groups)


def _chain_of(group: _Group) -> list[Step]:
    """The group as a chain and the stages that finish its totals, if tiling it is any gain."""
    if not group.tilings or group.work < costs.FORK / 4:
        return []
    plan, tiling = group.best
    if plan.tile == tiling.extent:
        return []
    finishes = []

    def tiled(stage: Stage) -> Stage:
        stage = replace(stage, tile_axis=tiling.axes[stage])
        if stage.tile_axis in stage.reduced:
            stage, finish = _split_reduction(stage, plan.chunks)
            finishes.append(finish)
        return stage

    private = tiling.private_buffers(group.users)
    chain = Chain(
        blocks=[map_stages(group.steps, tiled)],
        extent=tiling.extent,
        tile=plan.tile,
        chunks=plan.chunks,
        private=private,
        streams=tiling.streams(private, plan.tile),
    )
    return [chain, *finishes]


def _split_reduction(stage: Stage, chunks: int) -> tuple[Stage, Stage]:
    """A stage that adds a tile to its chunk's totals, and one that adds those up, in order."""
    ((access, total),) = stage.stores
    result, how, dtype = access.buffer, total.attribute, total.dtype
    spacing = -(-CACHE_LINE // result.nbytes)  # Threads must not write to one cache line.
    order = (0, *(d + 1 for d in result.order or range(len(result.shape))))
    partial = Buffer((chunks * spacing, *result.shape), dtype, order=order)

    own = Access(partial, (Index(((argument("chunk"), spacing),)), *access.indices))
    is_first = Expr("equal", [argument("turn"), constant(0, INT64)], BOOL, {})
    start = constant(identity_of(how, dtype), dtype)
    so_far = Expr("select", [is_first, start, load(own)], dtype, {})
    accumulate = replace(stage, stores=[Store(own, Expr(how, [so_far, total], dtype, {}))])

    indices, extents = own_indices(result.shape)
    chunk = len(extents)
    term = load(Access(partial, (Index(((chunk, spacing),)), *indices)))
    store = Store(Access(result, indices), Expr("reduce", [term], dtype, how))
    vector_axis = min(range(chunk), key=store.access.flat().coefficient, default=None)
    return accumulate, Stage((*extents, chunks), [store], frozenset({chunk}), vector_axis)
