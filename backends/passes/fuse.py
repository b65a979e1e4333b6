"""Loop fusion: merge two stages into one loop nest.

Producer-consumer (vertical) fusion passes values in registers, and drops the temporary:

    for i, reduce k: t[i] = sum(w[i, k] * x[k])     for i, reduce k:
    for i: y[i] = tanh(t[i])                            y[i] = tanh(sum(w[i, k] * x[k]))

Sibling (horizontal) fusion loads a shared input once, and computes common subexpressions once:

    reduce i: a = sum(x[i])                         reduce i:
    reduce i: b = max(x[i])                             v = x[i]; a = sum(v); b = max(v)

This pass decides what is legal. Each target's `FusionPolicy` decides what is profitable.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Flag, auto
from functools import partial

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import AFTER_REDUCTION, Access, Buffer, Index, Role
from ..loop_ir.stages import Stage, rewrite
from ..loop_ir.steps import CROWD, Step, count_readers
from .clusters import Cluster, clusters_of, in_order


class Link(Flag):
    """A link says how the second of two stages is related to the first."""

    VALUES = auto()  # It reads what the first stores at each point.
    TOTALS = auto()  # It reads the first's reductions, and so becomes their epilogue.
    SIBLING = auto()  # It reads an array that the first reads too.
    REGROUPED = auto()  # One of them has several axes where the other has one.


FusionPolicy = Callable[[Stage, Stage, Link, Stage], bool]
"""A policy says whether to fuse two stages, now on the same axes, into the last argument."""


def fuse(steps: Sequence[Step], wanted: FusionPolicy, costs: LoopCosts) -> Sequence[Step]:
    """Greedily fuse the stages of each block: producers with consumers, and then siblings."""
    readers = count_readers(steps)  # This is of the whole program, and is kept up to date.

    def fuse_block(block: Sequence[Step]) -> list[Step]:
        clusters = clusters_of(
            [x if isinstance(x, Stage) else x.map_blocks(fuse_block) for x in block]
        )
        for pair in _candidates(clusters, costs):
            early, late = sorted((x.current() for x in pair), key=lambda x: x.rank)
            first, second = early.item, late.item
            if early is late or not (isinstance(first, Stage) and isinstance(second, Stage)):
                continue
            is_small = len(block) > CROWD and second.volume <= costs.small_stage_volume
            if is_small and len(second.exprs) > costs.heavy_stage_body:
                continue  # It would gain little, and trying many such stages is slow.
            matched = _on_common_axes(first, second, costs)
            merged = matched and _merge(*matched[:2], readers)
            if matched and merged and wanted(*matched, merged) and early.merge(late, merged):
                readers.subtract([*first.reads, *second.reads])
                readers.update(merged.reads)
        return in_order(clusters)

    return fuse_block(steps)


def _candidates(
    clusters: Sequence[Cluster[Step]], costs: LoopCosts
) -> Iterator[list[Cluster[Step]]]:
    """Yield each step with those that it depends on, and then with others that read the same."""
    for cluster in clusters:
        for other in sorted(cluster.before, key=lambda other: -other.rank):
            yield [other, cluster]
    earlier: dict[Buffer, list[Cluster[Step]]] = defaultdict(list)
    for cluster in clusters:
        if cluster.merged_into is None and isinstance(stage := cluster.item, Stage):
            for buffer in dict.fromkeys(access.buffer for access in _streams(stage)):
                yield from ([x, cluster] for x in earlier[buffer][-costs.fusion_siblings_tried :])
                earlier[buffer].append(cluster)


def _streams(stage: Stage) -> list[Access]:
    """Return the loads that take another element at every point."""
    return [x for x in stage.loads if not x.operands and stage.points(x.axes) == stage.volume > 1]


def _on_common_axes(
    first: Stage, second: Stage, costs: LoopCosts
) -> tuple[Stage, Stage, Link] | None:
    """Return both stages on one set of axes, and how they are linked, or None if there is none."""
    is_too_long = len(first.exprs) + len(second.exprs) > costs.longest_fused_body
    if is_too_long or first.ordered or second.ordered:
        return None
    move = partial(_moved, costs.fused_vector_multiple)
    stores = {store.access.buffer: store for store in first.stores}
    loads = [access for access in second.loads if access.buffer in stores]
    if not loads:
        for theirs, own in itertools.product(_streams(first), _streams(second)):
            if theirs.buffer is own.buffer and (moved := move(second, own, first, theirs)):
                return first, moved, Link.SIBLING
        return None
    if len({stores[access.buffer].is_late for access in loads}) != 1:
        return None
    store = stores[loads[0].buffer]
    if moved := move(second, loads[0], first, store.access, store.is_late):
        rank = len(first.parallel if store.is_late else first.extents)
        link = Link.TOTALS if store.is_late else Link.VALUES
        return first, moved, link | Link.REGROUPED if len(second.extents) < rank else link
    if not first.reduced and (moved := move(first, store.access, second, loads[0])):
        return moved, second, Link.VALUES | Link.REGROUPED
    return None


def _moved(
    multiple: int, stage: Stage, own: Access, host: Stage, theirs: Access, is_late: bool = False
) -> Stage | None:
    """Return `stage` on the axes of `host`, if the two accesses then reach each element together.

    If it `is_late` it runs after the host's reduction. A vector axis may be regrouped only if its
    innermost part is a `multiple`, so that vectors stay full.
    """
    axes: dict[int, Index] = {}
    for index, other in zip(own.indices, theirs.indices, strict=True):
        if index.axis is not None:
            axes[index.axis] = other
        else:
            alike = {scale: Index.of(term) for term, scale in other.terms}
            axes |= {x: alike[n] for x, n in index.terms if isinstance(x, int) and n in alike}
    covered = host.parallel if is_late else range(len(host.extents))
    parts: dict[int | None, list[int]] = {}
    for axis, index in axes.items():
        terms = sorted(index.terms, key=lambda term: term[1])
        parts[axis] = [term for term, _ in terms if isinstance(term, int)]
        sizes = [host.extents[part] for part in parts[axis]]
        strides = [math.prod(sizes[:number]) for number in range(len(terms))]
        is_grouping = not index.offset and [scale for _, scale in terms] == strides
        if not is_grouping or len(sizes) < len(terms) or math.prod(sizes) != stage.extents[axis]:
            return None
    if len(axes) != len(stage.extents) or sorted(itertools.chain(*parts.values())) != [*covered]:
        return None
    vectors, tiles = (parts.get(axis, []) for axis in (stage.vector_axis, stage.tile_axis))
    if len(tiles) > 1 or (len(vectors) > 1 and host.extents[vectors[0]] % multiple):
        return None
    return replace(
        stage,
        extents=host.extents,
        stores=rewrite(stage, axes),
        reduced=frozenset(part for axis in stage.reduced for part in parts[axis]),
        vector_axis=next(iter(vectors), None),
        tile_axis=next(iter(tiles), None),
        outer_tile_axes=frozenset(x for axis in stage.outer_tile_axes for x in parts[axis]),
    )


def _merge(first: Stage, second: Stage, readers: Counter[Buffer]) -> Stage | None:
    """Return one stage that does the work of both, or None if that would break a dependence."""
    if first.reduced and second.reduced and first.reduced != second.reduced:
        return None
    values = {store.access: store.value for store in first.stores}
    written = {buffer.storage for buffer in first.writes}
    if any(x.buffer.storage in written and x not in values for x in second.loads):
        return None
    moved = replace(second, stores=rewrite(second, known=values, shared=first.exprs))
    takes_totals = any(values[x].axes == AFTER_REDUCTION for x in second.loads if x in values)
    if takes_totals and (second.reduced or not all(store.is_late for store in moved.stores)):
        return None
    # Memory that the second overwrites may be read only at the point that overwrites it.
    for access, (target, _) in itertools.product(first.accesses, moved.stores):
        if access.buffer.storage is target.buffer.storage and not access.is_same_element(target):
            return None
    kept = [
        store
        for store in first.stores
        if (buffer := store.access.buffer).role is not Role.TEMPORARY
        or readers[buffer] > (buffer in second.reads)
    ]
    return replace(
        first,
        stores=[*kept, *moved.stores],
        reduced=first.reduced | second.reduced,
        origins=first.origins + second.origins,
    )
