"""Shares out a stage's axes among blocks, threads and unrolled code, by the estimated time."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..expressions import AFTER_REDUCTION, Access, Buffer, factors_of, walk
from ..stages import Stage
from . import costs
from .points import vector_width
from .target import THREADS, WARP, Target

SCRATCH_BYTES = 16 * 1024
"""The most shared memory in which a block's warps may combine their totals."""
_MOST_UNROLL = 32
_MOST_WORDS = 96
"""Of accumulators and loaded values in a thread, which leaves registers for all else."""
_SPARE_REGISTERS = 24
_LONGEST_CODE = 1200
# A thread adds its terms one after another, which loses accuracy if they are many.
_MOST_TERMS = 2048
_SCATTERED = 4096
"""Stands for the stride of a gather."""
UNFIT = 1e30
"""The least cost of a schedule that would not fit a block."""


class Share(NamedTuple):
    """A step along an axis gives each of `threads` threads `unroll` places, in runs of `run`."""

    threads: int
    unroll: int
    run: int
    steps: int

    @property
    def step(self) -> int:
        return self.threads * self.unroll

    @property
    def offsets(self) -> list[int]:
        """Of a thread's places, from its first."""
        return [u // self.run * self.threads * self.run + u % self.run for u in range(self.unroll)]


class Schedule(NamedTuple):
    """A block takes one step along each parallel axis, and loops over the reduced ones."""

    cost: float
    shares: Mapping[int, Share]
    order: Sequence[int]
    """The axes, from the one along which neighbouring threads lie."""
    blocks: int
    chunks: int = 1
    """How many blocks share the steps of `chunked_axis`, each with totals of its own."""
    chunked_axis: int | None = None


class Setting(NamedTuple):
    """What a schedule must suit, besides its stage."""

    target: Target
    chunks: int | None = 1
    """None leaves the number free."""
    neighbours: int = 0
    """For a stage in a chain, how many blocks of that share a multiprocessor."""
    last_extent: tuple[int, int] | None = None
    """An axis that is shorter in the chain's last tile, and its extent there."""


class _Use(NamedTuple):
    """An access, as far as its cost goes."""

    strides: tuple[int, ...]
    """In bytes."""
    widths: tuple[int, ...]
    itemsize: int
    is_shared: bool
    is_late: bool
    is_load: bool


@dataclass(frozen=True)
class _Facts:
    extents: tuple[int, ...]
    reduced: frozenset[int]
    uses: tuple[_Use, ...]
    arithmetic: tuple[tuple[int, float], ...]
    """The instructions that depend on each set of axes."""
    epilogue: float
    total_bytes: int
    """Of one total of each reduction."""
    sums_floats: bool
    nbytes: int


def choose_schedule(
    stage: Stage, setting: Setting, in_shared: Mapping[Buffer, int] | None = None
) -> Schedule:
    """For a flattened stage."""
    return _search(_facts_of(stage, in_shared or {}), setting)


def lone_schedule(stage: Stage) -> Schedule:
    """For a single thread, whose arrays can stay in registers only if it needs no loop."""
    room = _LONGEST_CODE / (1 + costs.arithmetic(stage.exprs))
    shares = {}
    for axis, extent in reversed([*enumerate(stage.extents)]):
        is_unrolled = extent <= room
        shares[axis] = Share(1, extent, 1, 1) if is_unrolled else Share(1, 1, 1, extent)
        room = room / extent if is_unrolled else 1
    blocks = math.prod(shares[axis].steps for axis in stage.parallel)
    return Schedule(0, shares, list(shares), blocks)


def strides_of(access: Access, stage: Stage) -> tuple[int, ...]:
    (index,), size = access.indices, access.buffer.dtype.itemsize
    indexing = [term.axes for term, _ in index.terms if not isinstance(term, int)]
    return tuple(
        _SCATTERED if any(x >> axis & 1 for x in indexing) else abs(index.coefficient(axis)) * size
        for axis in range(len(stage.extents))
    )


def memory_traffic(stage: Stage) -> int:
    """The bytes that must cross between the GPU and its memory."""

    def touched(accesses: Sequence[Access]) -> int:
        counts: Counter[Buffer] = Counter()
        for access in accesses:
            counts[access.buffer] += stage.points(access.axes) * access.buffer.dtype.itemsize
        return sum(min(buffer.nbytes, count) for buffer, count in counts.items())

    return touched(stage.loads) + touched([store.access for store in stage.stores])


def _facts_of(stage: Stage, in_shared: Mapping[Buffer, int]) -> _Facts:
    axes = range(len(stage.extents))
    early = {expr.attribute for expr in stage.body if expr.op == "load"}
    kinds = [(access, access not in early, True) for access in stage.loads]
    kinds += [(store.access, store.is_late, False) for store in stage.stores]
    uses = [
        _Use(
            strides_of(access, stage),
            tuple(vector_width(access, axis) for axis in axes),
            access.buffer.dtype.itemsize,
            access.buffer in in_shared,
            *kind,
        )
        for access, *kind in kinds
    ]
    stored = [x for store in stage.stores if not store.is_late for x in store.operands]
    arithmetic: Counter[int] = Counter({AFTER_REDUCTION: len(stage.reductions)})
    for expr in walk([*(x for total in stage.reductions for x in factors_of(total)), *stored]):
        arithmetic[expr.axes] += costs.arithmetic([expr])  # type: ignore[assignment]
    return _Facts(
        stage.extents,
        stage.reduced,
        tuple(uses),
        tuple(item for item in arithmetic.items() if item[1]),
        costs.arithmetic(stage.epilogue),
        sum(max(4, total.dtype.itemsize) for total in stage.reductions),
        any(x.attribute == "add" and x.dtype.kind == "f" for x in stage.reductions),
        memory_traffic(stage),
    )


class _Choice(NamedTuple):
    threads: tuple[int, ...]
    unrolls: tuple[int, ...]
    waves: int = 0
    """If chunks are free, about how many blocks to make for each multiprocessor; or 0."""


@functools.lru_cache(4096)
def _search(facts: _Facts, setting: Setting) -> Schedule:
    """Downhill from a plain schedule, for each axis that threads might lie along."""
    searches = [_Search(facts, setting, order) for order in _orders(facts)]
    found = [search.descend(start) for search in searches for start in search.starts()]
    return min(found, key=lambda schedule: schedule.cost)


def _orders(facts: _Facts) -> list[tuple[int, ...]]:
    def weight(use: _Use) -> int:
        return math.prod(n for n, stride in zip(facts.extents, use.strides, strict=True) if stride)

    def distance(axis: int) -> float:
        return sum(weight(use) * math.log2(1 + use.strides[axis]) for use in facts.uses)

    axes = sorted((a for a, n in reversed([*enumerate(facts.extents)]) if n > 1), key=distance)
    if not axes:
        return [()]
    heaviest = sorted(facts.uses, key=weight, reverse=True)[:3]
    firsts = [min(axes, key=lambda axis: use.strides[axis] or math.inf) for use in heaviest]
    return [(first, *(a for a in axes if a != first)) for first in dict.fromkeys(firsts)]


class _Search:
    """Here axes are numbered by their place in `order`."""

    def __init__(self, facts: _Facts, setting: Setting, order: tuple[int, ...]) -> None:
        self.facts, self.setting, self.order = facts, setting, order
        self.extents = [facts.extents[axis] for axis in order]
        self.is_reduced = [axis in facts.reduced for axis in order]
        self.uses = [
            use._replace(
                strides=tuple(use.strides[axis] for axis in order),
                widths=tuple(use.widths[axis] for axis in order),
            )
            for use in facts.uses
        ]
        self.arithmetic = [
            ([place for place, axis in enumerate(order) if axes >> axis & 1], cost)
            for axes, cost in facts.arithmetic
        ]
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
        unrolls = tuple(1 if is_small or place else n for place, n in enumerate(self.widths))
        threads, left = [], THREADS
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
            self.tried[choice] = self.estimate(choice)
        return self.tried[choice]

    def estimate(self, choice: _Choice) -> Schedule:
        facts, setting = self.facts, self.setting
        shares = [
            Share(threads, unroll, math.gcd(unroll, width), -(-extent // (threads * unroll)))
            for threads, unroll, width, extent in zip(
                choice.threads, choice.unrolls, self.widths, self.extents, strict=True
            )
        ]
        blocks = trips = slots = terms = sharers = lane_sharers = used = copies = 1
        longest = None
        for place, share in enumerate(shares):
            if self.is_reduced[place]:
                trips, terms = trips * share.steps, terms * share.unroll
                sharers *= share.threads
                lane_sharers *= min(share.threads, max(1, WARP // used))
                copies *= 1 + (share.steps > 1 and self.extents[place] % share.step > 0)
                if longest is None or share.steps >= shares[longest].steps:
                    longest = place
            else:
                blocks, slots = blocks * share.steps, slots * share.unroll
            used *= share.threads
        chunks = setting.chunks or 1
        if longest is not None:
            steps = shares[longest].steps
            if choice.waves:
                chunks = max(1, min(steps, choice.waves * setting.target.processors // blocks))
            trips = trips // steps * -(-steps // chunks)

        # Lanes halve their slots for as long as that number is even, and warps share out the rest.
        in_lane = slots // math.gcd(slots, lane_sharers)
        warps = sharers // lane_sharers
        finished = -(-in_lane // warps)
        rounds = lane_sharers.bit_length() - 1
        words = facts.total_bytes // 4
        combining = words * (4 * (slots - in_lane) + 2 * in_lane * rounds)
        combining += words * (in_lane + 2 * finished * warps) * (warps > 1)
        waiting = rounds * costs.EXCHANGE + (warps > 1) * (costs.BARRIER + 2 * costs.SHARED_LATENCY)

        body = 3 * (trips > 1) + sum(
            cost * math.prod([choice.unrolls[place] for place in places])
            for places, cost in self.arithmetic
        )
        ending = combining + facts.epilogue * finished
        passes = fetched = 0.0
        live = slots * words
        latencies = [0.0, 0.0]
        key = tuple([share[:3] for share in shares])
        for use in self.uses:
            is_spread = use.is_late and sharers > 1
            count, elements, wavefronts, nbytes = _traffic(use, key, tuple(self.extents))
            repeats = 1 if use.is_late else trips
            if use.is_late:
                ending += 3 * finished if is_spread else count + 2
            else:
                body += count + 2
                live += use.is_load * elements * -(-use.itemsize // 4)
            passes += repeats * count * wavefronts
            if not use.is_shared:
                is_swept = any(s and r for s, r in zip(use.strides, self.is_reduced, strict=True))
                fetched += nbytes * (trips if is_swept else 1)
            if use.is_load:
                latency = costs.SHARED_LATENCY if use.is_shared else costs.GLOBAL_LATENCY
                latencies[use.is_late] = max(latencies[use.is_late], latency)

        instructions = trips * body + ending + 4 * len(shares)
        busy = costs.overlapped(
            costs.issue_time(instructions, used),
            passes * -(-used // WARP),
            fetched / costs.L2_BYTES,
        )
        latency = trips * latencies[0] + latencies[1] + waiting
        latency += instructions * costs.INSTRUCTION_LATENCY
        if setting.neighbours:
            cost = blocks * costs.overlapped(setting.neighbours * busy, busy + latency)
            most_words = _MOST_WORDS // min(setting.neighbours, 2)
        else:
            resident = max(
                1, min(costs.MOST_THREADS, costs.REGISTERS // (live + _SPARE_REGISTERS)) // THREADS
            )
            cost = costs.launch_time(
                blocks * chunks, resident, busy, latency, facts.nbytes, setting.target
            )
            most_words = _MOST_WORDS
        if chunks > 1:
            totals = math.prod(
                n for n, r in zip(self.extents, self.is_reduced, strict=True) if not r
            )
            cost += costs.finishing(totals * chunks * facts.total_bytes, setting.target)
        code = body * copies + ending
        cost += code * costs.CODE
        excess = max(
            live / most_words,
            code / _LONGEST_CODE,
            in_lane * THREADS * facts.total_bytes * (warps > 1) / SCRATCH_BYTES,
        )
        if excess > 1 and slots * terms > 1:
            cost = UNFIT * excess
        if facts.sums_floats and trips * terms > _MOST_TERMS:
            cost *= 1 + trips * terms / _MOST_TERMS
        by_axis = dict(zip(self.order, shares, strict=True))
        chunked = None if longest is None else self.order[longest]
        return Schedule(cost, by_axis, self.order, blocks * chunks, chunks, chunked)


@functools.lru_cache(65_536)
def _traffic(
    use: _Use, shares: tuple[tuple[int, int, int], ...], extents: tuple[int, ...]
) -> tuple[int, int, int, int]:
    """In one step: a thread's instructions and elements, the passes through the cache that one
    instruction of a warp takes, and the bytes that the block brings in."""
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
    places = set(offsets)
    if use.is_shared:
        size = max(4, width * use.itemsize)
        banks = Counter(word % (costs.LINE // size) for word in {x // size for x in places})
        wavefronts = max(banks.values())
    else:
        wavefronts = len({x // costs.LINE for x in places})
    wavefronts = max(wavefronts, width * use.itemsize // 8)
    piece, pieces = use.itemsize, 1
    for stride, count in sorted(spans):
        if stride < piece + costs.SECTOR:
            piece += (count - 1) * stride
        else:
            pieces *= count
    return (
        elements // width,
        elements,
        wavefronts,
        pieces * -(-piece // costs.SECTOR) * costs.SECTOR,
    )
