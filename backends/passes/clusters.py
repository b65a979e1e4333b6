"""Clustering of the dependence graph: merge steps without making a cycle.

    a -> b -> c, a -> c     a and b may become one cluster; a and c may not, as b runs between

Loop fusion and chain forming are built on this. Each merge repairs the topological order locally.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from ..loop_ir.expressions import Buffer

# Giving up on a longer search for a cycle only forgoes a merge, and keeps the pass near-linear.
_LONGEST_SEARCH = 200
_SIBLINGS_TRIED = 3


class Task(Protocol):
    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...


Item = TypeVar("Item", bound=Task)


class Cluster(Generic[Item]):
    def __init__(self, item: Item, rank: int) -> None:
        self.item = item
        self.rank = rank
        """This is the cluster's place in a topological order of the dependence graph."""
        self.before: set[Cluster[Item]] = set()
        self.after: set[Cluster[Item]] = set()
        self.merged_into: Cluster[Item] | None = None

    def current(self) -> Cluster[Item]:
        cluster = self
        while cluster.merged_into:
            cluster = cluster.merged_into
        return cluster

    def can_merge(self, later: Cluster[Item]) -> bool:
        return _reachable(self, later, forwards=True) is not None

    def merge(self, later: Cluster[Item], item: Item) -> bool:
        """Become `item`, which does the work of both, unless a third must run between them."""
        descendants = _reachable(self, later, forwards=True)
        ancestors = _reachable(later, self, forwards=False)
        if descendants is None or ancestors is None:
            return False
        ranks = sorted(x.rank for x in (*ancestors, self, later, *descendants))
        for cluster, rank in zip([*ancestors, self, later, *descendants], ranks, strict=True):
            cluster.rank = rank
        for other in later.before:
            other.after.discard(later)
            _link(other, self)
        for other in later.after:
            other.before.discard(later)
            _link(self, other)
        self.item, later.merged_into = item, self
        return True


def clusters_of(items: Sequence[Item]) -> list[Cluster[Item]]:
    """Return the dependence graph: a cluster for each step, after those that it must follow."""
    clusters = [Cluster(item, rank) for rank, item in enumerate(items)]
    writers: dict[Buffer, Cluster[Item]] = {}
    readers: dict[Buffer, list[Cluster[Item]]] = defaultdict(list)
    for cluster in clusters:
        for buffer in (*cluster.item.reads, *cluster.item.writes):
            if buffer.storage in writers:
                _link(writers[buffer.storage], cluster)
        for buffer in cluster.item.reads:
            readers[buffer.storage].append(cluster)
        for buffer in cluster.item.writes:
            for reader in readers.pop(buffer.storage, ()):
                _link(reader, cluster)
            writers[buffer.storage] = cluster
    return clusters


def in_order(clusters: Sequence[Cluster[Item]]) -> list[Item]:
    remaining = [cluster for cluster in clusters if cluster.merged_into is None]
    return [cluster.item for cluster in sorted(remaining, key=lambda cluster: cluster.rank)]


def merge_neighbours(
    clusters: Sequence[Cluster[Item]],
    join: Callable[[Item, Item], Item | None],
    smallest_shared: int,
    may_join: Callable[[Item, Item], bool],
) -> None:
    """Offer `join` each writer and reader, and the readers of more than `smallest_shared` bytes.

    A pair may have a third step between them that joins one of them later, so go round.
    """
    pairs = _neighbours(clusters, smallest_shared)
    refused: set[tuple[Item, Item]] = set()
    merged_any = True
    while merged_any:
        merged_any = False
        for pair in pairs:
            first, second = sorted((x.current() for x in pair), key=lambda x: x.rank)
            items = (first.item, second.item)
            if first is second or items in refused:
                continue
            if may_join(*items) and first.can_merge(second):
                if both := join(*items):
                    merged_any |= first.merge(second, both)
                else:
                    refused.add(items)


def _neighbours(
    clusters: Sequence[Cluster[Item]], smallest_shared: int
) -> list[tuple[Cluster[Item], Cluster[Item]]]:
    """Return the pairs of steps that use the same memory, those that share the most first."""
    pairs = []
    users: dict[Buffer, list[Cluster[Item]]] = defaultdict(list)
    for cluster in clusters:
        used = (*cluster.item.reads, *cluster.item.writes)
        for buffer in dict.fromkeys(x.storage for x in used):
            earlier = users[buffer]
            writer = [x for x in earlier[:1] if buffer in x.item.writes]
            pairs += [(2 * buffer.nbytes, other, cluster) for other in writer]
            if buffer.nbytes > smallest_shared:
                siblings = dict.fromkeys(earlier[1:3] + earlier[-_SIBLINGS_TRIED:])
                pairs += [(buffer.nbytes, other, cluster) for other in siblings]
            earlier.append(cluster)
    return [(a, b) for _, a, b in sorted(pairs, key=lambda pair: -pair[0])]


def _link(first: Cluster[Item], second: Cluster[Item]) -> None:
    if first is not second:
        first.after.add(second)
        second.before.add(first)


def _reachable(
    start: Cluster[Item], end: Cluster[Item], forwards: bool
) -> list[Cluster[Item]] | None:
    """Return the clusters ranked between the two that `start` reaches; None if they reach `end`."""
    low, high = sorted((start.rank, end.rank))
    found: set[Cluster[Item]] = set()
    pending = [start]
    while pending:
        cluster = pending.pop()
        for other in cluster.after if forwards else cluster.before:
            if (other is end and cluster is not start) or len(found) > _LONGEST_SEARCH:
                return None
            if low < other.rank < high and other not in found:
                found.add(other)
                pending.append(other)
    return sorted(found, key=lambda cluster: cluster.rank)
