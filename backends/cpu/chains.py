"""Groups stages into chains that run tile by tile, so that each finds its operands in cache.

A chain is also the unit of threading: its tiles are dealt out in chunks. Softmax, a layer norm or
a whole small network with its gradient becomes one chain along the batch axis.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tracer.core.dtypes import BOOL, INT64

from ..clusters import Cluster, clusters_of, in_order
from ..expressions import Access, Buffer, Expr, Index, argument, constant, identity_of, load
from ..memory import ALIGNMENT
from ..stages import Stage, Store, own_indices
from . import costs
from .target import Target
from .tiling import Plan, Tiling

# A small stage often costs a chain a little, and is the bridge to a large one that gains a lot.
_TOLERANCE = 1.04
_LONGEST_CHAIN = 96
_SIBLINGS_TRIED = 3


@dataclass(eq=False)
class Chain:
    """For each of `chunks` runs of tiles, and each tile in it, run the stages in order.

    Stages may use the arguments `origin` (where the tile starts), `chunk`, and `turn` (how many
    tiles of this chunk came before).
    """

    stages: Sequence[Stage]
    extent: int
    tile: int
    chunks: int
    private: Mapping[Buffer, int]
    """The buffers of which each thread holds one tile, with their tiled dimensions."""

    @property
    def reads(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.reads]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for stage in self.stages for buffer in stage.writes]


@dataclass(eq=False)
class _Group:
    """A chain in the making, which keeps every tiling open that suits all of its stages."""

    stages: list[Stage]
    tilings: list[Tiling]
    work: float
    users: Mapping[Buffer, int]

    @property
    def reads(self) -> list[Buffer]:
        return self.stages[0].reads

    @property
    def writes(self) -> list[Buffer]:
        return self.stages[0].writes

    @cached_property
    def best(self) -> tuple[Plan, Tiling]:
        plans = [(tiling.best_plan(self.users), tiling) for tiling in self.tilings]
        return min(plans, key=lambda pair: pair[0].cost)

    def join(self, later: _Group) -> _Group | None:
        """Both as one group, if that is possible and no slower."""
        tilings = [both for a in self.tilings for b in later.tilings if (both := a.join(b))]
        stages = self.stages + later.stages
        if not tilings or len(stages) > _LONGEST_CHAIN:
            return None
        group = _Group(stages, tilings[:4], self.work + later.work, self.users)
        apart = self.best[0].cost + later.best[0].cost
        return group if group.best[0].cost <= apart * _TOLERANCE else None


def form_chains(stages: Sequence[Stage], target: Target) -> list[Stage | Chain]:
    users = Counter(b for stage in stages for b in {x.buffer.storage for x in stage.accesses})
    groups = []
    for stage in stages:
        tilings = [Tiling.of(stage, axis, target) for axis in range(len(stage.extents))]
        work = costs.stage_work(stage, target)
        groups.append(_Group([stage], [x for x in tilings if x], work, users))
    clusters = clusters_of(groups)
    _merge_groups(_neighbours(clusters))
    return [step for group in in_order(clusters) for step in _steps_of(group)]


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


def _steps_of(group: _Group) -> Sequence[Stage | Chain]:
    if not group.tilings or group.work < costs.FORK / 4:
        return group.stages
    plan, tiling = group.best
    if plan.tile == tiling.extent:
        return group.stages
    stages, finishes = [], []
    for stage in group.stages:
        stage = replace(stage, tile_axis=tiling.axes[stage])
        if stage.tile_axis in stage.reduced:
            stage, finish = _split_reduction(stage, plan.chunks)
            finishes.append(finish)
        stages.append(stage)
    private = tiling.private_buffers(group.users)
    return [Chain(stages, tiling.extent, plan.tile, plan.chunks, private), *finishes]


def _split_reduction(stage: Stage, chunks: int) -> tuple[Stage, Stage]:
    """A stage that adds a tile to its chunk's totals, and one that adds those up, in order."""
    ((access, total, _),) = stage.stores
    result, how, dtype = access.buffer, total.attribute, total.dtype
    spacing = -(-ALIGNMENT // result.nbytes)  # Threads must not write to one cache line.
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
