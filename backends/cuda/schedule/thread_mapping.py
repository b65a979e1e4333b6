"""Estimates how long a stage takes under a schedule."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import cost_model
from ..target import THREADS, WARP
from .mapping import LONGEST_CODE, Facts, Schedule, Setting, Share, Use

SCRATCH_BYTES = 8 * 1024
"""The most shared memory in which a block's warps may combine their totals."""
UNFIT = 1e30
"""The least cost of a schedule that would not fit a block."""
_MOST_WORDS = 96
"""Of accumulators and loaded values in a thread, which leaves registers for all else."""
_SPARE_REGISTERS = 24
# A thread adds its terms one after another, which loses accuracy if they are many.
_MOST_TERMS = 2048


@dataclass
class _Counts:
    blocks: int = 1
    threads: int = 1
    slots: int = 1
    """A thread's parallel points."""
    trips: int = 1
    terms: int = 1
    """Of each total, in a thread's trip."""
    lanes: int = 1
    """Of one warp, that share a total."""
    warps: int = 1
    """That share a total."""
    copies: int = 1
    """Of the loop's body, since each tail needs another."""
    chunks: int = 1
    longest: int | None = None
    """The reduced axis with the most steps."""

    @property
    def slots_in_lane(self) -> int:
        """Lanes halve their slots for as long as that number is even."""
        return self.slots // math.gcd(self.slots, self.lanes)

    @property
    def finished(self) -> int:
        """How many totals a thread finishes, once warps have shared them out."""
        return -(-self.slots_in_lane // self.warps)


@dataclass
class _Work:
    """Of one thread, but for `fetched`."""

    body: float
    """Instructions in a trip."""
    ending: float
    words: int
    passes: float = 0
    """Through the first-level cache."""
    fetched: float = 0
    """Bytes that the block moves to or from the second-level cache."""
    nbytes: int = 1
    pieces: int = 1
    body_wait: float = 0
    ending_wait: float = 0


class Estimator:
    """Here axes are numbered by their place in `order`."""

    def __init__(self, facts: Facts, setting: Setting, order: Sequence[int]) -> None:
        self.facts, self.setting, self.order = facts, setting, order
        self.extents = tuple(facts.extents[axis] for axis in order)
        self.is_reduced = [axis in facts.reduced for axis in order]
        self.totals = math.prod(facts.extents[x] for x in order if x not in facts.reduced)
        self.uses = Counter(
            use._replace(
                strides=tuple(use.strides[axis] for axis in order),
                widths=tuple(use.widths[axis] for axis in order),
            )
            for use in facts.uses
        )
        self.swept = {
            use
            for use in self.uses
            if any(use.strides[place] for place, x in enumerate(self.is_reduced) if x)
        }
        self.arithmetic = [
            ([place for place, axis in enumerate(order) if axes >> axis & 1], cost)
            for axes, cost in facts.arithmetic
        ]

    def schedule(self, shares: Sequence[Share], waves: int) -> Schedule:
        """With `waves`, chunks are made until each multiprocessor has about so many blocks."""
        counts = self.count(shares, waves)
        cost = self.cost(counts, self.work(shares, counts))
        chunked = None if counts.longest is None else self.order[counts.longest]
        by_axis = dict(zip(self.order, shares, strict=True))
        blocks = counts.blocks * counts.chunks
        return Schedule(cost, by_axis, self.order, blocks, counts.chunks, chunked)

    def count(self, shares: Sequence[Share], waves: int) -> _Counts:
        counts = _Counts(chunks=self.setting.chunks or 1)
        for place, share in enumerate(shares):
            if self.is_reduced[place]:
                lanes = min(share.threads, max(1, WARP // counts.threads))
                counts.lanes *= lanes
                counts.warps *= share.threads // lanes
                counts.trips *= share.steps
                counts.terms *= share.unroll
                counts.copies *= 1 + (share.steps > 1 and self.extents[place] % share.step > 0)
                if counts.longest is None or share.steps >= shares[counts.longest].steps:
                    counts.longest = place
            else:
                counts.blocks *= share.steps
                counts.slots *= share.places_within(self.extents[place])
            counts.threads *= share.threads
        if counts.longest is not None:
            steps = shares[counts.longest].steps
            if waves:
                wanted = waves * self.setting.target.processors // counts.blocks
                counts.chunks = max(1, min(steps, wanted))
            counts.trips = counts.trips // steps * -(-steps // counts.chunks)
        return counts

    def work(self, shares: Sequence[Share], counts: _Counts) -> _Work:
        words, rounds = self.facts.total_bytes // 4, counts.lanes.bit_length() - 1
        in_lane, finished = counts.slots_in_lane, counts.finished
        combining = 4 * (counts.slots - in_lane) + 2 * in_lane * rounds
        combining += (in_lane + 2 * finished * counts.warps) * (counts.warps > 1)
        body = 3 * (counts.trips > 1) + sum(
            cost * math.prod([shares[place].unroll for place in places])
            for places, cost in self.arithmetic
        )
        work = _Work(body, words * combining + self.facts.epilogue * finished, counts.slots * words)
        key = tuple([share[:3] for share in shares])
        for use, alike in self.uses.items():
            moved = _traffic(use, key, self.extents)
            wait = use.is_load * (
                cost_model.SHARED_LATENCY if use.is_shared else cost_model.GLOBAL_LATENCY
            )
            if use.is_late:
                is_spread = counts.lanes * counts.warps > 1
                work.ending += alike * (3 * finished if is_spread else moved.instructions + 2)
                work.ending_wait = max(work.ending_wait, wait)
            else:
                work.body += alike * (moved.instructions + 2)
                work.words += alike * use.is_load * moved.elements * -(-use.itemsize // 4)
                work.body_wait = max(work.body_wait, wait)
            trips = 1 if use.is_late else counts.trips
            work.passes += alike * trips * moved.instructions * moved.passes
            if not use.is_shared:
                nbytes = moved.nbytes + moved.pieces * cost_model.NEW_PIECE
                nbytes += moved.part_sectors * cost_model.PART_SECTOR * (not use.is_load)
                times = alike * (trips if use in self.swept else 1)
                work.fetched += times * nbytes
                work.nbytes += times * moved.nbytes
                work.pieces += times * moved.pieces
        work.ending_wait += rounds * cost_model.EXCHANGE
        work.ending_wait += (counts.warps > 1) * (
            cost_model.BARRIER + 2 * cost_model.SHARED_LATENCY
        )
        return work

    def cost(self, counts: _Counts, work: _Work) -> float:
        facts, (target, _, neighbours, _) = self.facts, self.setting
        instructions = counts.trips * work.body + work.ending + 4 * len(self.order)
        busy = cost_model.overlapped(
            cost_model.issue_time(instructions, counts.threads),
            work.passes * -(-counts.threads // WARP) * cost_model.CACHE_PASS,
            work.fetched / cost_model.L2_BYTES,
        )
        # The driver unrolls a short loop, so that several trips wait together.
        together = (
            min(counts.trips, 1 + cost_model.UNROLLED_BY_DRIVER / work.body) if work.body else 1
        )
        waiting = counts.trips / together * work.body_wait * cost_model.slowness(facts.nbytes)
        latency = waiting + work.ending_wait + instructions * cost_model.INSTRUCTION_LATENCY
        if neighbours:
            cost = counts.blocks * cost_model.overlapped(neighbours * busy, busy + latency)
        else:
            resident = cost_model.resident_blocks(work.words + _SPARE_REGISTERS)
            blocks, piece = counts.blocks * counts.chunks, work.nbytes / work.pieces
            cost = cost_model.launch_time(
                blocks, resident, busy, latency, facts.nbytes, target, piece
            )
            cost *= 1 + work.words * cost_model.MAP_WORD * (not facts.reduced)
        if counts.chunks > 1:
            cost += cost_model.finishing(self.totals * counts.chunks * facts.total_bytes, target)
        code = work.body * counts.copies + work.ending
        excess = max(
            work.words / _MOST_WORDS * (2 if neighbours > 1 else 1),
            code / LONGEST_CODE,
        )
        scratch = counts.slots_in_lane * THREADS * facts.total_bytes * (counts.warps > 1)
        if scratch > SCRATCH_BYTES or (excess > 1 and counts.slots * counts.terms > 1):
            return UNFIT * max(excess, scratch / SCRATCH_BYTES)
        in_a_row = counts.trips * counts.terms
        if facts.sums_floats and in_a_row > _MOST_TERMS:
            cost *= 1 + in_a_row / _MOST_TERMS
        return cost + code * cost_model.CODE


class _Traffic(NamedTuple):
    """Of one access, in one step."""

    instructions: int
    elements: int
    """Of one thread, like the instructions."""
    passes: int
    """Through the cache, for one instruction of a warp."""
    nbytes: int
    """Of the whole block, in whole sectors."""
    pieces: int
    part_sectors: int


@functools.lru_cache(65_536)
def _traffic(
    use: Use, shares: tuple[tuple[int, int, int], ...], extents: tuple[int, ...]
) -> _Traffic:
    elements = width = 1
    offsets, spans = [0], []
    for (threads, unroll, run), stride, most, extent in zip(
        shares, use.strides, use.widths, extents, strict=True
    ):
        lanes = range(min(threads, WARP // len(offsets)))
        offsets = [x + min(lane * run, extent - 1) * stride for lane in lanes for x in offsets]
        if stride:
            elements *= unroll
            width = max(width, min(run, most))
            spans.append((stride, min(threads * unroll, extent)))
    size = max(4, width * use.itemsize)
    if use.is_shared:
        banks = Counter(word % (cost_model.LINE // size) for word in {x // size for x in offsets})
        passes = max(banks.values())
    else:
        passes = len({x // cost_model.LINE for x in offsets})
    piece, pieces = use.itemsize, 1
    for stride, count in sorted(spans):
        if stride < piece + cost_model.SECTOR:
            piece += (count - 1) * stride
        else:
            pieces *= count
    sectors = -(-piece // cost_model.SECTOR) + (not use.is_aligned)
    part_sectors = (not use.is_aligned or piece % cost_model.SECTOR > 0) * pieces
    # Each instruction writes through to the second level, however little of a sector it fills.
    if not use.is_load:
        touched = len({x // cost_model.SECTOR for x in offsets})
        wasted = max(0, touched - len(set(offsets)) * width * use.itemsize // cost_model.SECTOR)
        part_sectors += wasted * elements // width * -(-math.prod(x[0] for x in shares) // WARP)
    nbytes = pieces * sectors * cost_model.SECTOR
    return _Traffic(
        elements // width, elements, max(passes, size // 8), nbytes, pieces, part_sectors
    )
