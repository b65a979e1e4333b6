"""Merges a stage into the loops of one that it reads, so that values pass in registers."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from .clusters import clusters_of, in_order
from .expressions import Buffer, Index, Role
from .stages import Stage, rewrite
from .steps import Step, count_readers

AxisMap = Mapping[int, int]
Judge = Callable[[Stage, Stage, AxisMap, Stage], bool]
"""Whether a target wants a producer and a consumer, whose axes map so, to become this stage."""

# Longer loop bodies run out of registers, and take more than linear time to compile.
_LONGEST_BODY = 160


def fuse(steps: Sequence[Step], wanted: Judge) -> Sequence[Step]:
    return _fuse_block(steps, wanted, count_readers(steps))


def _fuse_block(steps: Sequence[Step], wanted: Judge, readers: Counter[Buffer]) -> list[Step]:
    """`readers` counts the steps of the whole program that read each buffer, and is kept true."""
    inside = partial(_fuse_block, wanted=wanted, readers=readers)
    steps = [step if isinstance(step, Stage) else step.map_blocks(inside) for step in steps]
    clusters = clusters_of(steps)
    for cluster in clusters:
        for other in sorted(cluster.before, key=lambda other: -other.rank):
            cluster, other = cluster.current(), other.current()
            producer, consumer = other.item, cluster.item
            if not (isinstance(producer, Stage) and isinstance(consumer, Stage)):
                continue
            axes = _match_axes(producer, consumer) if other in cluster.before else None
            merged = None if axes is None else _merge(producer, consumer, axes, readers)
            if axes is None or merged is None or not wanted(producer, consumer, axes, merged):
                continue
            if other.merge(cluster, merged):
                readers.subtract([*producer.reads, *consumer.reads])
                readers.update(merged.reads)
    return in_order(clusters)


def _match_axes(producer: Stage, consumer: Stage) -> AxisMap | None:
    """The producer's axis for each of the consumer's, if their loops can be the same."""
    is_too_long = len(producer.exprs) + len(consumer.exprs) > _LONGEST_BODY
    if is_too_long or producer.ordered or consumer.ordered:
        return None
    stores = {store.access.buffer: store for store in producer.stores}
    loads = [access for access in consumer.loads if access.buffer in stores]
    if len({stores[access.buffer].is_late for access in loads}) != 1:
        return None
    store = stores[loads[0].buffer]
    pairs = zip(loads[0].indices, store.access.indices, strict=True)
    axes = {a.axis: b.axis for a, b in pairs if a.axis is not None and b.axis is not None}
    covered = producer.parallel if store.is_late else range(len(producer.extents))
    if len(axes) != len(consumer.extents) or sorted(axes.values()) != list(covered):
        return None
    if any(consumer.extents[a] != producer.extents[b] for a, b in axes.items()):
        return None
    reduced = {axes[axis] for axis in consumer.reduced}
    return None if reduced and producer.reduced and reduced != producer.reduced else axes


def _merge(
    producer: Stage, consumer: Stage, axes: AxisMap, readers: Counter[Buffer]
) -> Stage | None:
    values = {store.access: store.value for store in producer.stores}
    renaming = {axis: Index.of(new) for axis, new in axes.items()}
    moved = replace(consumer, stores=rewrite(consumer, renaming, known=values))
    # The producer may itself load what it then overwrites, which is no load of the consumer's.
    earlier = set(producer.exprs)
    loads = [x.attribute for x in moved.exprs if x.op == "load" and x not in earlier]
    if any(access.buffer in producer.writes for access in loads):
        return None
    if len(axes) < len(producer.extents) and not all(store.is_late for store in moved.stores):
        return None
    # Memory that the consumer overwrites may be read only at the point that overwrites it.
    for access, (written, _) in itertools.product(producer.accesses, moved.stores):
        if access.buffer.storage is written.buffer.storage and not access.is_same_element(written):
            return None
    kept = [
        store
        for store in producer.stores
        if (buffer := store.access.buffer).role is not Role.TEMPORARY
        or readers[buffer] > (buffer in consumer.reads)
    ]
    reduced = producer.reduced | {axes[axis] for axis in consumer.reduced}
    origins = producer.origins + consumer.origins
    return replace(producer, stores=[*kept, *moved.stores], reduced=reduced, origins=origins)
