"""Merges a stage into the loops of one that it reads, so that values pass in registers, or of one
that reads the same, so that both load it and compute what they have in common once."""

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
    """What the second of two stages has to do with the first."""

    VALUES = auto()
    TOTALS = auto()
    SIBLING = auto()
    REGROUPED = auto()
    """One of them has several axes where the other has one."""


Judge = Callable[[Stage, Stage, Link, Stage], bool]
"""Whether a target wants two stages, which are now on the same axes, to become this one."""

# Longer loop bodies run out of registers, and take more than linear time to compile.
_LONGEST_BODY = 160
_SIBLINGS_TRIED = 3
_SMALL_VOLUME = 1024
# Vectors stay full along a part of their axis if it is a multiple of this.
_WIDEST_VECTOR = 16


def fuse(steps: Sequence[Step], wanted: Judge, costs: LoopCosts) -> Sequence[Step]:
    return _fuse_block(steps, wanted, count_readers(steps))


def _fuse_block(steps: Sequence[Step], wanted: Judge, readers: Counter[Buffer]) -> list[Step]:
    """`readers` counts the steps of the whole program that read each buffer, and is kept true."""
    inside = partial(_fuse_block, wanted=wanted, readers=readers)
    steps = [step if isinstance(step, Stage) else step.map_blocks(inside) for step in steps]
    clusters = clusters_of(steps)
    for pair in itertools.chain(_writers_and_readers(clusters), _siblings(clusters)):
        early, late = sorted((x.current() for x in pair), key=lambda x: x.rank)
        if early is late or not (isinstance(early.item, Stage) and isinstance(late.item, Stage)):
            continue
        if len(steps) > CROWD and _gains_little(late.item):
            continue
        matched = _on_common_axes(early.item, late.item)
        merged = matched and _merge(*matched[:2], readers)
        if matched and merged and wanted(*matched, merged):
            before = [*early.item.reads, *late.item.reads]
            if early.merge(late, merged):
                readers.subtract(before)
                readers.update(merged.reads)
    return in_order(clusters)


def _gains_little(stage: Stage) -> bool:
    """Its arrays are in cache, and its arithmetic outweighs a call. Trying it is also slow."""
    return stage.volume <= _SMALL_VOLUME and len(stage.exprs) > _LONGEST_BODY // 8


_Pairs = Iterator[tuple[Cluster[Step], Cluster[Step]]]


def _writers_and_readers(clusters: Sequence[Cluster[Step]]) -> _Pairs:
    for cluster in clusters:
        for other in sorted(cluster.before, key=lambda other: -other.rank):
            yield other, cluster


def _siblings(clusters: Sequence[Cluster[Step]]) -> _Pairs:
    earlier: dict[Buffer, list[Cluster[Step]]] = defaultdict(list)
    for cluster in clusters:
        if cluster.merged_into is None and isinstance(stage := cluster.item, Stage):
            for buffer in dict.fromkeys(access.buffer for access in _streams(stage)):
                yield from ((other, cluster) for other in earlier[buffer][-_SIBLINGS_TRIED:])
                earlier[buffer].append(cluster)


def _streams(stage: Stage) -> list[Access]:
    """The loads that take another element at every point."""
    return [x for x in stage.loads if not x.operands and stage.points(x.axes) == stage.volume > 1]


def _on_common_axes(first: Stage, second: Stage) -> tuple[Stage, Stage, Link] | None:
    if len(first.exprs) + len(second.exprs) > _LONGEST_BODY or first.ordered or second.ordered:
        return None
    stores = {store.access.buffer: store for store in first.stores}
    loads = [access for access in second.loads if access.buffer in stores]
    if not loads:
        for theirs, own in itertools.product(_streams(first), _streams(second)):
            if theirs.buffer is own.buffer and (moved := _moved(second, own, first, theirs)):
                return first, moved, Link.SIBLING
        return None
    if len({stores[access.buffer].is_late for access in loads}) != 1:
        return None
    store = stores[loads[0].buffer]
    if moved := _moved(second, loads[0], first, store.access, store.is_late):
        rank = len(first.parallel if store.is_late else first.extents)
        link = Link.TOTALS if store.is_late else Link.VALUES
        return first, moved, link | Link.REGROUPED if len(second.extents) < rank else link
    if not first.reduced and (moved := _moved(first, store.access, second, loads[0])):
        return moved, second, Link.VALUES | Link.REGROUPED
    return None


def _moved(
    stage: Stage, own: Access, host: Stage, theirs: Access, after_reduction: bool = False
) -> Stage | None:
    """`stage` on the axes of `host`, if that makes the two accesses reach each element together."""
    axes: dict[int, Index] = {}
    for index, other in zip(own.indices, theirs.indices, strict=True):
        if index.axis is not None:
            axes[index.axis] = other
        else:
            alike = {scale: Index.of(term) for term, scale in other.terms}
            axes |= {x: alike[n] for x, n in index.terms if isinstance(x, int) and n in alike}
    covered = host.parallel if after_reduction else range(len(host.extents))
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
    if len(tiles) > 1 or (len(vectors) > 1 and host.extents[vectors[0]] % _WIDEST_VECTOR):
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
