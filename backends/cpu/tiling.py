"""The ways to cut a chain of stages into tiles along one shared axis, and what each costs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracer.core.graph import Shape

from ..expressions import Access, Buffer, Index, Role
from ..stages import Stage
from ..steps import Repeat, Step
from ..views import bounds
from . import costs
from .target import Target

# The chunks depend on shapes alone, so that any number of threads gives the same bits.
_MOST_CHUNKS = 64
_MANY_CORES = 16
_MOST_TILINGS = 4
_MOST_STREAMS = 4
# A chunk adds its tiles' totals one after another, which loses accuracy if they are many.
_MOST_TILES_IN_A_SUM = 128
_LIVE_BUFFERS = 3
# Signals are seen between tiles, so a small part of a tile's time counts against it.
_LONG_TILE = 0.001
# A loop with longer turns shares out each turn, which leaves its stages free to tile as they like.
_TURN_WORTH_SHARING = 40 * costs.FORK


class Slab(NamedTuple):
    """Step `i` of the tiled axis keeps to `abs(step)` places from `first + i * step`, along one
    dimension of a buffer of this shape. So no two tiles meet there."""

    shape: Shape
    dimension: int
    first: float
    step: int


class Touch(NamedTuple):
    """How a chain uses one buffer."""

    slab: Slab | None
    nbytes: int
    stride: int
    """How many bytes it moves for a step along the tiled axis: 0 if every tile uses the same."""
    stages: int
    is_written: bool
    is_reused: bool
    turns: float = 1
    """How often a loop comes back to the same bytes."""

    def repeated(self, count: int, buffer: Buffer) -> Touch:
        nbytes = min(buffer.nbytes, self.nbytes * count)
        return self._replace(nbytes=nbytes, turns=self.turns * count * self.nbytes / nbytes)

    def join(self, other: Touch) -> Touch:
        return Touch(
            self.slab if self.slab == other.slab else None,
            max(self.nbytes, other.nbytes),
            min(self.stride, other.stride),
            self.stages + other.stages,
            self.is_written or other.is_written,
            True,
            max(self.turns, other.turns),
        )


class Plan(NamedTuple):
    cost: float
    tile: int
    chunks: int


@dataclass
class Tiling:
    extent: int
    axes: dict[Stage, int]
    touches: dict[Buffer, Touch]
    work: Counter[tuple[int, bool]]
    """Split by the lanes that a tile must fill, and by whether a product wants several vectors."""
    calls: int = 1

    def repeated(self, count: int) -> Tiling:
        touches = {buffer: touch.repeated(count, buffer) for buffer, touch in self.touches.items()}
        work = Counter({kind: work * count for kind, work in self.work.items()})
        return Tiling(self.extent, self.axes, touches, work, self.calls * count)

    def join(self, other: Tiling) -> Tiling | None:
        """Both in one loop over tiles, unless a tile would need what another tile writes."""
        if self.extent != other.extent:
            return None
        touches = self.touches | other.touches
        for buffer in self.touches.keys() & other.touches.keys():
            touches[buffer] = touch = self.touches[buffer].join(other.touches[buffer])
            if touch.is_written and not touch.slab:
                return None
        axes, work = self.axes | other.axes, self.work + other.work
        return Tiling(self.extent, axes, touches, work, self.calls + other.calls)

    def private_buffers(self, users: Mapping[Buffer, int]) -> dict[Buffer, int]:
        """The temporaries of which only a tile need exist, each with its tiled dimension."""
        return {
            buffer: touch.slab.dimension
            for buffer, touch in self.touches.items()
            if touch.slab and buffer.role is Role.TEMPORARY and touch.stages == users[buffer]
            if (touch.slab.first, touch.slab.step) == (0, 1)
        }

    def streams(self, private: Container[Buffer], tile: int) -> list[Buffer]:
        """Large buffers whose tiles are contiguous. Left alone, the first stage to touch a tile
        would wait for memory, and memory would then idle through the others."""
        found = [
            buffer
            for buffer, touch in self.touches.items()
            if buffer not in private and touch.slab and touch.slab.step > 0
            if touch.stride * self.extent == buffer.nbytes > costs.FAR_BYTES
        ]
        fits = sum(buffer.nbytes for buffer in found) * tile <= costs.L2_BYTES * self.extent
        return (
            found
            if fits and len(found) <= _MOST_STREAMS and 1 < self.calls == len(self.axes)
            else []
        )

    def best_plan(self, users: Mapping[Buffer, int]) -> Plan:
        private = self.private_buffers(users)
        streaming = reused = shared = revisited = totals = streams = 0.0
        for buffer, touch in self.touches.items():
            if not touch.stride:
                totals += touch.nbytes * touch.is_written
                shared += touch.nbytes
                revisited += touch.nbytes * (touch.turns + touch.is_written)
                continue
            reused += touch.nbytes * touch.is_reused * max(2, touch.stages)
            if buffer not in private:
                streaming += touch.nbytes * max(costs.FROM_L3, _refetch(touch.nbytes))
                if buffer.role is Role.TEMPORARY and touch.nbytes > costs.HUGE_BYTES:
                    streaming += touch.nbytes * costs.HUGE_TEMPORARY
                streams += touch.nbytes // (touch.stride * self.extent) * touch.turns
        # Only a few buffers are in use at a time, and the private ones share their memory.
        sizes = [x.nbytes for x in self.touches.values() if x.stride and x.is_reused]
        footprint = sum(sorted(sizes)[-_LIVE_BUFFERS:])
        per_tile = (
            costs.CALL * self.calls + costs.NEW_STREAM * streams + _refetch(shared) * revisited
        )
        # A last, shorter tile needs all of the code again.
        second_copy = costs.CODE * 300 * len(self.axes)
        best = Plan(math.inf, self.extent, 1)
        for tile in _tile_sizes(self.extent):
            tiles = -(-self.extent // tile)
            # Every thread holds a tile, so one that has outgrown the caches should not grow on.
            held = footprint * tile / self.extent
            time = (
                sum([work * _waste(tile, self.extent, *kind) for kind, work in self.work.items()])
                + streaming
                + reused * _refetch(held) * (1 + held / costs.HUGE_BYTES)
                + tiles * per_tile
            )
            fixed = second_copy * bool(self.extent % tile) + _LONG_TILE * time / tiles
            for chunks in _chunk_counts(tiles, bool(totals)):
                cost = time + fixed
                if chunks > 1:
                    overhead = costs.FORK + chunks * (totals * costs.FROM_L3 * 2 + costs.CALL)
                    cost = time * _longest_share(self.extent, tile, chunks) + overhead + fixed
                best = min(best, Plan(cost, tile, chunks))
        return best


def tilings_of(step: Step, target: Target) -> list[Tiling]:
    """A loop can be tiled as a whole if its lanes never meet, as a batch's do not."""
    if isinstance(step, Stage):
        found = [_stage_tiling(step, axis, target) for axis in range(len(step.extents))]
        return [tiling for tiling in found if tiling]
    if not isinstance(step, Repeat) or not step.blocks[0]:
        return []
    if costs.total_work(step.blocks[0], target) > _TURN_WORTH_SHARING:
        return []
    parts = [
        [x for x in tilings_of(inner, target) if all(a not in s.reduced for s, a in x.axes.items())]
        for inner in step.blocks[0]
    ]
    tilings = [tiling.repeated(step.count) for tiling in functools.reduce(join_all, parts)]
    # The donated inputs must outlast every tile of the loop, which may be interrupted.
    for tiling in tilings:
        for buffer in step.operands:
            touch = tiling.touches.get(buffer, Touch(None, 0, 0, 1, False, False))
            tiling.touches[buffer] = touch._replace(slab=None)
    return tilings


def join_all(first: Sequence[Tiling], second: Sequence[Tiling]) -> list[Tiling]:
    return [both for a in first for b in second if (both := a.join(b))][:_MOST_TILINGS]


def _stage_tiling(stage: Stage, axis: int, target: Target) -> Tiling | None:
    touches: dict[Buffer, Touch] = {}
    for access in stage.accesses:
        touch, storage = _touch(stage, access, axis), access.buffer.storage
        joined = touches.get(storage, touch).join(touch)
        touches[storage] = joined._replace(stages=1, is_reused=touch.is_reused)
    # Only a reduction's partial totals can be gathered from several tiles.
    if axis not in stage.reduced and any(x.is_written and not x.slab for x in touches.values()):
        return None
    lanes = costs.lanes_of(stage, target) if axis == stage.vector_axis else 1
    work = Counter({(lanes, bool(stage.factors)): costs.stage_work(stage, target)})
    return Tiling(stage.extents[axis], {stage: axis}, touches, work)


def _touch(stage: Stage, access: Access, axis: int) -> Touch:
    buffer = access.buffer
    points = stage.points(access.axes)
    stride = abs(access.flat().coefficient(axis)) * buffer.dtype.itemsize
    nbytes = min(buffer.nbytes, points * buffer.dtype.itemsize)
    if not stride and access.axes >> axis & 1:  # a gather
        stride = max(1, nbytes // stage.extents[axis])
    is_written = buffer in stage.writes
    slab = _slab(stage, access, axis)
    return Touch(slab, nbytes, stride, 1, is_written, points < stage.volume and not is_written)


def _slab(stage: Stage, access: Access, axis: int) -> Slab | None:
    for dimension, index in enumerate(access.indices):
        step = index.coefficient(axis)
        low, high = bounds(Index.sum([(index, 1), (Index.of(axis), -step)]), stage.extents)
        if high - low < abs(step):
            return Slab(access.buffer.shape, dimension, low, step)
    return None


def _refetch(nbytes: float) -> float:
    """The cost, for each byte, of using a working set of this size again."""
    if nbytes <= costs.L1_BYTES:
        return costs.FROM_L2 / 3 * nbytes / costs.L1_BYTES
    if nbytes > costs.L3_BYTES:
        return costs.FROM_MEMORY
    return costs.FROM_L2 if nbytes <= costs.L2_BYTES else costs.FROM_L3


@functools.lru_cache(4096)
def _waste(tile: int, extent: int, lanes: int, is_product: bool) -> float:
    """How much longer the arithmetic takes in tiles than over the whole axis."""

    def time(count: int) -> float:
        vectors = costs.vectors(count, lanes)
        return vectors + 0.25 * is_product * math.ceil(vectors / 4 if lanes > 1 else vectors / 64)

    whole, rest = divmod(extent, tile)
    return (whole * time(tile) + time(rest)) / time(extent)


@functools.lru_cache(256)
def _tile_sizes(extent: int) -> list[int]:
    """Round numbers, and in each half octave the divisor that is most nearly round."""
    small = [n for n in range(1, min(extent, 512) + 1) if extent % n == 0]
    divisors = sorted({*small, *(extent // n for n in small)}, key=lambda n: n & -n)
    round_numbers = [base << power for base in (2, 3) for power in range(1, extent.bit_length())]
    by_octave = {round(2 * math.log2(n)): n for n in divisors}
    return sorted({extent, *by_octave.values(), *(n for n in round_numbers if n < extent)})


def _chunk_counts(tiles: int, has_totals: bool) -> list[int]:
    if not has_totals:
        return [1, min(tiles, _MOST_CHUNKS)]
    # Each chunk has partial totals of its own, so fewer may be better.
    counts = {min(tiles, chunks) for chunks in (1, 4, 16, _MOST_CHUNKS)}
    return [chunks for chunks in counts if tiles <= chunks * _MOST_TILES_IN_A_SUM]


@functools.lru_cache(4096)
def _longest_share(extent: int, tile: int, chunks: int) -> float:
    """The part of the work on the busiest thread: mostly of two, with an eye to many."""

    def share(threads: int) -> float:
        whole, rest = divmod(extent, tile)
        by_tiles = max(-(-whole // threads) * tile, whole // threads * tile + rest) / extent
        return max(by_tiles, -(-chunks // threads) / chunks if chunks < whole else 0)

    return share(2) + share(_MANY_CORES) / 5
