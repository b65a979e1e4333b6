"""Finds a good schedule for a stage, by small changes that each lower the estimated time."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...loop_ir.expressions import Buffer
from ...loop_ir.stages import Stage
from ..target import THREADS, WARP
from .mapping import Facts, Schedule, Setting, Share, Use, facts_of
from .thread_mapping import SCRATCH_BYTES, Estimator

_MOST_UNROLL = 32


def choose_schedule(
    stage: Stage, setting: Setting, in_shared: Mapping[Buffer, int] | None = None
) -> Schedule:
    """For a flattened stage."""
    return _search(facts_of(stage, in_shared or {}), setting)


class _Choice(NamedTuple):
    threads: tuple[int, ...]
    unrolls: tuple[int, ...]
    waves: int = 0
    """If chunks are free, about how many blocks to make for each multiprocessor; or 0."""


@functools.lru_cache(4096)
def _search(facts: Facts, setting: Setting) -> Schedule:
    """Downhill from a plain schedule, for each axis that threads might lie along."""
    searches = [_Search(facts, setting, order) for order in _orders(facts)]
    found = [search.descend(start) for search in searches for start in search.starts()]
    return min(found, key=lambda schedule: schedule.cost)


def _orders(facts: Facts) -> list[tuple[int, ...]]:
    def weight(use: Use) -> int:
        return math.prod(n for n, stride in zip(facts.extents, use.strides, strict=True) if stride)

    def distance(axis: int) -> float:
        return sum(weight(use) * math.log2(1 + use.strides[axis]) for use in facts.uses)

    axes = sorted((a for a, n in reversed([*enumerate(facts.extents)]) if n > 1), key=distance)
    if not axes:
        return [()]
    # Stores come first, and so win a tie: memory takes scattered loads better.
    heaviest = sorted(reversed(facts.uses), key=weight, reverse=True)[:3]
    firsts = [min(axes, key=lambda axis: use.strides[axis] or math.inf) for use in heaviest]
    return [(first, *(a for a in axes if a != first)) for first in dict.fromkeys(firsts)]


class _Search:
    """Here axes are numbered by their place in `order`."""

    def __init__(self, facts: Facts, setting: Setting, order: tuple[int, ...]) -> None:
        self.setting, self.total_bytes = setting, facts.total_bytes
        self.extents = [facts.extents[axis] for axis in order]
        self.estimator = Estimator(facts, setting, order)
        short_axis, short_extent = setting.last_extent or (None, 0)
        self.widths = [
            math.gcd(
                max(use.widths[axis] for use in facts.uses),
                facts.extents[axis],
                short_extent * (axis == short_axis),
            )
            for axis in order
        ]
        self.unrolls = [
            [n for n in range(1, _MOST_UNROLL + 1) if extent % n == 0 or n.bit_count() == 1]
            for extent in self.extents
        ]
        self.tried: dict[_Choice, Schedule] = {}

    def starts(self) -> Iterator[_Choice]:
        is_small = math.prod(self.extents) <= THREADS
        # With many totals, only a single warp is sure to fit.
        is_wide = self.total_bytes * max(self.widths, default=1) * THREADS > SCRATCH_BYTES
        unrolls = tuple(1 if is_small or place else n for place, n in enumerate(self.widths))
        threads, left = [], WARP if is_wide else THREADS
        for extent, unroll in zip(self.extents, unrolls, strict=True):
            threads.append(min(left, 1 << (-(-extent // unroll) - 1).bit_length()))
            left //= threads[-1]
        yield _Choice(tuple(threads), unrolls)
        if self.setting.chunks is None and not is_small:
            yield _Choice(tuple(threads), unrolls, 4)

    def descend(self, choice: _Choice) -> Schedule:
        while math.prod(self.extents) > WARP:
            best = min([choice, *self.moves(choice)], key=lambda x: self.schedule(x).cost)
            if best == choice:
                break
            choice = best
        return self.schedule(choice)

    def moves(self, choice: _Choice) -> Iterator[_Choice]:
        threads, unrolls, waves = choice
        places = range(len(threads))

        def scaled(numbers: tuple[int, ...], up: int | None, down: int | None) -> tuple[int, ...]:
            return tuple(
                n * 2 if p == up else n // 2 if p == down else n for p, n in enumerate(numbers)
            )

        for place, unroll in enumerate(unrolls):
            for other in self.unrolls[place]:
                is_near = unroll / 3 < other < unroll * 3 or other == self.extents[place]
                if is_near and other != unroll:
                    changed = (*unrolls[:place], other, *unrolls[place + 1 :])
                    yield _Choice(threads, changed, waves)
        givers = [place for place in places if threads[place] > 1]
        takers = [place for place in places if threads[place] < self.extents[place]]
        spare = [None] * (math.prod(threads) < THREADS)
        for giver in (*givers, *spare):
            for taker in (*takers, None):
                if giver != taker:
                    moved = scaled(threads, taker, giver)
                    yield _Choice(moved, unrolls, waves)
                    yield _Choice(moved, scaled(unrolls, giver, None), waves)
                    if taker is not None and unrolls[taker] % 2 == 0:
                        yield _Choice(moved, scaled(unrolls, None, taker), waves)
        if waves:
            yield from (_Choice(threads, unrolls, n) for n in (waves * 2, waves // 2) if n)

    def schedule(self, choice: _Choice) -> Schedule:
        if choice not in self.tried:
            parts = zip(choice.threads, choice.unrolls, self.widths, self.extents, strict=True)
            shares = [
                Share(threads, unroll, math.gcd(unroll, width), -(-extent // (threads * unroll)))
                for threads, unroll, width, extent in parts
            ]
            self.tried[choice] = self.estimator.schedule(shares, choice.waves)
        return self.tried[choice]
