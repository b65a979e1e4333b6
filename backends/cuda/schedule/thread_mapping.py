"""Thread mapping: share a stage's axes among blocks, threads, unrolled code and vectors.

    for i < 2048, reduce j < 512      256 blocks, each of 8 rows by 32 threads
      y[i] += x[i, j]                 a thread adds four vectors of 4, and then the threads combine

This one form covers maps, transposes, reductions along any axes and small matmuls. The search is
hill climbing on an estimate of the time, so nothing is timed and every run gets the same code.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...codegen import maths
from ...loop_ir.expressions import Access, Buffer, Expr
from ...loop_ir.stages import Stage
from ..ir import UPDATE, Share, ThreadMapping, vector_width
from ..target import LINE, SCRATCH_BYTES, SECTOR, THREADS, WARP, Target

_GATHER_STRIDE = 4096  # stands for any stride that is beyond a cache line
_INSTRUCTIONS = dict(constant=0, argument=0, load=0, position=1, inside=1, reduce=1) | {UPDATE: 1}


class Setting(NamedTuple):
    """What a mapping must suit, besides its stage."""

    target: Target
    chunks: int | None = 1
    """How many blocks share each total. None leaves the number free."""
    neighbours: int = 0
    """For a stage in a chain, how many blocks of the chain share a multiprocessor."""
    short_axis: int | None = None
    """The axis that is only `short_extent` long in the chain's last tile."""
    short_extent: int = 0


def arithmetic(exprs: Iterable[Expr]) -> float:
    """Return roughly how many instructions these expressions take."""
    return sum(_INSTRUCTIONS[x.op] if x.op in _INSTRUCTIONS else _maths_cost(x) for x in exprs)


def _maths_cost(expr: Expr) -> int:
    dtype = expr.operands[-1].dtype
    return maths.cost(expr.op, dtype) * (2 if dtype.itemsize == 8 else 1)


def strides_of(access: Access, stage: Stage) -> tuple[int, ...]:
    """Return the bytes by which a flattened access moves along each axis."""
    (index,), size = access.indices, access.buffer.dtype.itemsize
    indexing = [term.axes for term, _ in index.terms if not isinstance(term, int)]
    return tuple(
        _GATHER_STRIDE if any(x >> a & 1 for x in indexing) else abs(index.coefficient(a)) * size
        for a in range(len(stage.extents))
    )


def memory_traffic(stage: Stage) -> int:
    """Return the bytes that must cross between the GPU and its memory."""

    def touched(accesses: Sequence[Access]) -> int:
        counts: Counter[Buffer] = Counter()
        for access in accesses:
            counts[access.buffer] += stage.points(access.axes) * access.buffer.dtype.itemsize
        return sum(min(buffer.nbytes, count) for buffer, count in counts.items())

    return touched(stage.loads) + touched([store.access for store in stage.stores])


def map_to_one_thread(stage: Stage, target: Target) -> ThreadMapping:
    """Unroll all that fits, since a thread's arrays stay in registers only if it needs no loop."""
    room = target.costs.most_instructions / (1 + arithmetic(stage.exprs))
    shares = {}
    for axis, extent in reversed([*enumerate(stage.extents)]):
        is_unrolled = extent <= room
        shares[axis] = Share(1, extent, 1, 1) if is_unrolled else Share(1, 1, 1, extent)
        room = room / extent if is_unrolled else 1
    return ThreadMapping(0, shares, math.prod(shares[axis].steps for axis in stage.parallel))


class _Use(NamedTuple):
    """An access, as far as its cost goes."""

    strides: tuple[int, ...]
    widths: tuple[int, ...]
    itemsize: int
    is_shared: bool
    is_late: bool
    is_load: bool


class _Features(NamedTuple):
    """All that the estimate knows of a stage, so that like stages share one search."""

    extents: tuple[int, ...]
    reduced: frozenset[int]
    uses: tuple[_Use, ...]
    arithmetic: tuple[tuple[int, float], ...]  # the instructions that depend on each set of axes
    epilogue: float
    total_bytes: int  # of one accumulator for each reduction
    sums_floats: bool
    nbytes: int


def map_to_threads(stage: Stage, setting: Setting, shared: Container[Buffer] = ()) -> ThreadMapping:
    """Return the best mapping found for a flattened stage, with these buffers in shared memory."""
    early = {expr.attribute for expr in stage.body if expr.op == "load"}

    def use_of(access: Access, is_late: bool, is_load: bool) -> _Use:
        strides, buffer = strides_of(access, stage), access.buffer
        widths = tuple(vector_width(access, axis) for axis in range(len(strides)))
        return _Use(strides, widths, buffer.dtype.itemsize, buffer in shared, is_late, is_load)

    uses = [use_of(access, access not in early, True) for access in stage.loads]
    uses += [use_of(store.access, store.is_late, False) for store in stage.stores]
    every_axis = -1
    instructions = defaultdict(float, {every_axis: float(len(stage.reductions))})
    for expr in stage.generated_body:
        instructions[expr.axes] += arithmetic([expr])
    features = _Features(
        stage.extents,
        stage.reduced,
        tuple(uses),
        tuple(item for item in instructions.items() if item[1]),
        arithmetic(stage.epilogue),
        sum(max(4, total.dtype.itemsize) for total in stage.reductions),
        any(x.attribute == "add" and x.dtype.kind == "f" for x in stage.reductions),
        memory_traffic(stage),
    )
    return _search(features, setting)


@functools.lru_cache(4096)
def _search(features: _Features, setting: Setting) -> ThreadMapping:
    """Go downhill from a plain mapping, for each axis that threads might lie along."""
    searches = [_Search(features, setting, order) for order in _orders(features)]
    found = [search.descend(start) for search in searches for start in search.starts()]
    return min(found, key=_rank).mapping


def _orders(features: _Features) -> list[tuple[int, ...]]:
    """Return orders of the axes, each beginning with the one that coalesces a heavy access."""
    extents, uses = features.extents, features.uses

    def weight(use: _Use) -> int:
        return math.prod(n for n, stride in zip(extents, use.strides, strict=True) if stride)

    def distance(axis: int) -> float:
        return sum(weight(use) * math.log2(1 + use.strides[axis]) for use in uses)

    axes = sorted((a for a, n in reversed([*enumerate(extents)]) if n > 1), key=distance)
    if not axes:
        return [()]
    # Stores come first, and so win a tie: memory takes scattered loads better.
    heaviest = sorted(reversed(uses), key=weight, reverse=True)[:3]
    firsts = [min(axes, key=lambda axis: use.strides[axis] or math.inf) for use in heaviest]
    return [(first, *(a for a in axes if a != first)) for first in dict.fromkeys(firsts)]


class _Choice(NamedTuple):
    threads: tuple[int, ...]
    unrolls: tuple[int, ...]
    waves: int = 0  # if not 0, split-K makes about so many blocks for each multiprocessor


class _Estimate(NamedTuple):
    excess: float  # how many times too large the mapping is for a block, or 0 if it fits
    mapping: ThreadMapping


def _rank(estimate: _Estimate) -> tuple[float, float]:
    return estimate.excess, estimate.mapping.cost


@dataclass
class _Counts:
    blocks: int = 1
    threads: int = 1
    slots: int = 1  # a thread's parallel points
    trips: int = 1
    terms: int = 1  # of each total, in a thread's trip
    lanes: int = 1  # the threads of one warp that share a total
    warps: int = 1  # that share a total
    copies: int = 1  # of the loop's body, since each tail needs another
    chunks: int = 1
    longest: int | None = None  # the reduced axis with the most steps


class _Search:
    """The mappings of one order of axes. Here axes are numbered by their place in `order`."""

    def __init__(self, features: _Features, setting: Setting, order: tuple[int, ...]) -> None:
        def in_order(numbers: Sequence[int]) -> tuple[int, ...]:
            return tuple([numbers[axis] for axis in order])

        self.features, self.setting, self.order = features, setting, order
        self.extents = in_order(features.extents)
        self.is_reduced = [axis in features.reduced for axis in order]
        self.totals = math.prod(features.extents[x] for x in order if x not in features.reduced)
        self.uses = Counter(
            use._replace(strides=in_order(use.strides), widths=in_order(use.widths))
            for use in features.uses
        )
        reduced = [place for place, axis in enumerate(order) if axis in features.reduced]
        self.swept = {use for use in self.uses if any(use.strides[place] for place in reduced)}
        self.arithmetic = [
            ([place for place, axis in enumerate(order) if axes >> axis & 1], cost)
            for axes, cost in features.arithmetic
        ]
        self.widths = [
            math.gcd(
                max(use.widths[axis] for use in features.uses),
                features.extents[axis],
                setting.short_extent * (axis == setting.short_axis),
            )
            for axis in order
        ]
        unrolls = range(1, setting.target.costs.most_unroll + 1)
        self.unrolls = [
            [n for n in unrolls if extent % n == 0 or n.bit_count() == 1] for extent in self.extents
        ]
        self.tried: dict[_Choice, _Estimate] = {}

    def starts(self) -> Iterator[_Choice]:
        """Yield plain choices, whose totals are sure to fit the scratch memory."""
        is_small = math.prod(self.extents) <= THREADS
        is_wide = self.features.total_bytes * max(self.widths, default=1) * THREADS > SCRATCH_BYTES
        unrolls = tuple(1 if is_small or place else n for place, n in enumerate(self.widths))
        threads, left = [], WARP if is_wide else THREADS
        for extent, unroll in zip(self.extents, unrolls, strict=True):
            threads.append(min(left, 1 << (-(-extent // unroll) - 1).bit_length()))
            left //= threads[-1]
        yield _Choice(tuple(threads), unrolls)
        if self.setting.chunks is None and not is_small:
            yield _Choice(tuple(threads), unrolls, self.setting.target.costs.first_waves)

    def descend(self, choice: _Choice) -> _Estimate:
        while math.prod(self.extents) > WARP:
            best = min([choice, *self.moves(choice)], key=lambda x: _rank(self.estimate(x)))
            if best == choice:
                break
            choice = best
        return self.estimate(choice)

    def moves(self, choice: _Choice) -> Iterator[_Choice]:
        """Yield the neighbours of a choice: another unrolling, threads moved, or other waves."""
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
                    yield _Choice(threads, (*unrolls[:place], other, *unrolls[place + 1 :]), waves)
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

    def estimate(self, choice: _Choice) -> _Estimate:
        if choice not in self.tried:
            parts = zip(choice.threads, choice.unrolls, self.widths, self.extents, strict=True)
            shares = [
                Share(threads, unroll, math.gcd(unroll, width), -(-extent // (threads * unroll)))
                for threads, unroll, width, extent in parts
            ]
            counts = self.count(shares, choice.waves)
            excess, cost = self.cost(shares, counts)
            chunked = None if counts.longest is None else self.order[counts.longest]
            by_axis, chunks = dict(zip(self.order, shares, strict=True)), counts.chunks
            mapping = ThreadMapping(cost, by_axis, counts.blocks * chunks, chunks, chunked)
            self.tried[choice] = _Estimate(excess, mapping)
        return self.tried[choice]

    def count(self, shares: Sequence[Share], waves: int) -> _Counts:
        """Return how the points of the stage fall to blocks, threads and trips."""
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

    def cost(self, shares: Sequence[Share], counts: _Counts) -> tuple[float, float]:
        """Return by how much a mapping is too large for a block, and its time if it fits."""
        features, target, neighbours = self.features, self.setting.target, self.setting.neighbours
        costs, trips, has_warps = target.costs, counts.trips, counts.warps > 1

        # A thread's instructions: in a trip, and at the end, where `combine` sums the accumulators.
        in_lane = counts.slots // math.gcd(counts.slots, counts.lanes)
        finished, rounds = -(-in_lane // counts.warps), counts.lanes.bit_length() - 1
        combining = 4 * (counts.slots - in_lane) + 2 * in_lane * rounds
        combining += (in_lane + 2 * finished * counts.warps) * has_warps
        body = costs.loop_instructions * (trips > 1) + sum(
            cost * math.prod([shares[place].unroll for place in places])
            for places, cost in self.arithmetic
        )
        ending = features.total_bytes // 4 * combining + features.epilogue * finished
        words = counts.slots * (features.total_bytes // 4)

        # Its passes through the L1 cache and its waits, and the block's traffic with the L2 cache
        passes = fetched = body_wait = ending_wait = 0.0
        nbytes = pieces = 1
        key = tuple([share[:3] for share in shares])
        for use, alike in self.uses.items():
            moved = _traffic(use, key, self.extents)
            instructions = moved.instructions + costs.address_instructions
            wait = use.is_load * (costs.shared_latency if use.is_shared else costs.global_latency)
            if use.is_late:
                is_spread = counts.lanes * counts.warps > 1
                one_by_one = (1 + costs.address_instructions) * finished
                ending += alike * (one_by_one if is_spread else instructions)
                ending_wait = max(ending_wait, wait)
            else:
                body += alike * instructions
                words += alike * use.is_load * moved.elements * -(-use.itemsize // 4)
                body_wait = max(body_wait, wait)
            repeats = 1 if use.is_late else trips
            passes += alike * repeats * moved.instructions * moved.passes
            if not use.is_shared:
                times = alike * (repeats if use in self.swept else 1)
                worth = moved.nbytes + moved.pieces * costs.l2_piece
                fetched += times * (worth + moved.part_sectors * costs.part_sector)
                nbytes, pieces = nbytes + times * moved.nbytes, pieces + times * moved.pieces
        ending_wait += rounds * costs.shuffle_latency
        ending_wait += has_warps * (costs.barrier_latency + 2 * costs.shared_latency)

        if has_warps and in_lane * THREADS * features.total_bytes > SCRATCH_BYTES:
            return math.inf, math.inf  # This is the hardware's limit, which nothing may outweigh.
        code = body * counts.copies + ending
        crowding = 2 if neighbours > 1 else 1
        excess = max(words / costs.most_words * crowding, code / costs.most_instructions)
        if excess > 1 and counts.slots * counts.terms > 1:
            return excess, math.inf

        issued = trips * body + ending + costs.axis_instructions * len(self.order)
        in_cache = passes * -(-counts.threads // WARP) * costs.cache_pass
        issuing = target.issue_time(issued, counts.threads)
        busy = target.overlapped(issuing, in_cache, fetched / costs.l2_rate)
        # The driver unrolls a short loop, so that several trips wait together.
        together = min(trips, 1 + costs.unrolled_by_driver / body) if body else 1
        waiting = trips / together * body_wait * target.slowdown(features.nbytes)
        latency = waiting + ending_wait + issued * costs.instruction_latency
        if neighbours:
            cost = counts.blocks * target.overlapped(neighbours * busy, busy + latency)
        else:
            resident = target.resident_blocks(words + costs.spare_words)
            blocks, piece = counts.blocks * counts.chunks, nbytes / pieces
            cost = target.launch_time(blocks, resident, busy, latency, features.nbytes, piece)
            cost *= 1 + words * costs.word_slowdown * (not features.reduced)
        if counts.chunks > 1:
            cost += target.finishing_time(self.totals * counts.chunks * features.total_bytes)
        if features.sums_floats and trips * counts.terms > costs.most_serial_terms:
            cost *= 1 + trips * counts.terms / costs.most_serial_terms
        return 0, cost + code * costs.new_instruction


class _Traffic(NamedTuple):
    instructions: int  # of one thread
    elements: int  # of one thread
    passes: int  # through the L1 cache, for one instruction of a warp
    nbytes: int  # of the whole block, in whole sectors
    pieces: int
    part_sectors: int  # that are written


@functools.lru_cache(65_536)
def _traffic(use: _Use, shares: tuple[tuple[int, ...], ...], extents: tuple[int, ...]) -> _Traffic:
    """Return what one access moves in one step, given its coalescing and its bank conflicts."""
    elements = width = 1
    offsets, spans = [0], []
    for (threads, unroll, vector), stride, most, extent in zip(
        shares, use.strides, use.widths, extents, strict=True
    ):
        if (lanes := min(threads, WARP // len(offsets))) > 1:
            moves = [min(lane * vector, extent - 1) * stride for lane in range(lanes)]
            offsets = [x + move for move in moves for x in offsets]
        if stride:
            elements *= unroll
            width = max(width, min(vector, most))
            spans.append((stride, min(threads * unroll, extent)))
    size = max(4, width * use.itemsize)
    if use.is_shared:
        banks = Counter(word % (LINE // size) for word in {x // size for x in offsets})
        passes = max(banks.values())
    else:
        passes = len({x // LINE for x in offsets})
    piece, pieces = use.itemsize, 1
    for stride, count in sorted(spans):
        if stride < piece + SECTOR:
            piece += (count - 1) * stride
        else:
            pieces *= count
    is_unaligned = any(x >= SECTOR // 2 and x % SECTOR for x in use.strides)
    nbytes, partly = pieces * (-(-piece // SECTOR) + is_unaligned) * SECTOR, 0
    if not use.is_load:  # Each store writes through to the L2 cache, however little it fills.
        touched = len({x // SECTOR for x in offsets})
        wasted = max(0, touched - len(set(offsets)) * width * use.itemsize // SECTOR)
        partly = (is_unaligned or piece % SECTOR > 0) * pieces
        partly += wasted * elements // width * -(-math.prod(x[0] for x in shares) // WARP)
    return _Traffic(elements // width, elements, max(passes, size // 8), nbytes, pieces, partly)
