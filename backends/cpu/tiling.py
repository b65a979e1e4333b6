"""The ways to cut a chain of stages into tiles along one shared axis, and what each costs."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tracer.core.graph import Shape

from ..expressions import Access, Buffer, Role
from ..stages import Stage
from . import costs
from .target import Target

# The chunks depend on shapes alone, so that any number of threads gives the same bits.
_MOST_CHUNKS = 64
_MANY_CORES = 16


class Touch(NamedTuple):
    """How a chain uses one buffer."""

    slab: tuple[Shape, int] | None
    """The shape and its dimension, if each tile keeps to its own slab along that dimension."""
    nbytes: int
    stride: int
    """How many bytes it moves for a step along the tiled axis: 0 if every tile uses the same."""
    stages: int
    is_written: bool
    is_reused: bool

    def join(self, other: Touch) -> Touch:
        return Touch(
            self.slab if self.slab == other.slab else None,
            max(self.nbytes, other.nbytes),
            min(self.stride, other.stride),
            self.stages + other.stages,
            self.is_written or other.is_written,
            True,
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

    @staticmethod
    def of(stage: Stage, axis: int, target: Target) -> Tiling | None:
        touches: dict[Buffer, Touch] = {}
        for access in stage.accesses:
            touch, storage = _touch(stage, access, axis), access.buffer.storage
            touches[storage] = (
                touches.get(storage, touch)
                .join(touch)
                ._replace(stages=1, is_reused=touch.is_reused)
            )
        # Only a reduction's partial totals can be gathered from several tiles.
        if axis not in stage.reduced and any(x.is_written and not x.slab for x in touches.values()):
            return None
        if axis in stage.reduced and any(
            x.storage is y.storage for x in stage.reads for y in stage.writes
        ):
            return None
        along_vectors = axis == stage.vector_axis
        lanes = costs.lanes_of(stage, target) if along_vectors else 1
        work = Counter({(lanes, bool(stage.factors)): costs.stage_work(stage, target)})
        return Tiling(stage.extents[axis], {stage: axis}, touches, work)

    def join(self, other: Tiling) -> Tiling | None:
        """Both in one loop over tiles, unless a tile would need what another tile writes."""
        if self.extent != other.extent:
            return None
        touches = self.touches | other.touches
        for buffer in self.touches.keys() & other.touches.keys():
            touches[buffer] = touch = self.touches[buffer].join(other.touches[buffer])
            if touch.is_written and not touch.slab:
                return None
        return Tiling(self.extent, self.axes | other.axes, touches, self.work + other.work)

    def private_buffers(self, users: Mapping[Buffer, int]) -> dict[Buffer, int]:
        """The temporaries of which only a tile need exist, each with its tiled dimension."""
        return {
            buffer: touch.slab[1]
            for buffer, touch in self.touches.items()
            if touch.slab and buffer.role is Role.TEMPORARY and touch.stages == users[buffer]
        }

    def best_plan(self, users: Mapping[Buffer, int]) -> Plan:
        private = self.private_buffers(users)
        streamed = reused = shared = totals = streams = 0.0
        for buffer, touch in self.touches.items():
            if not touch.stride:
                totals += touch.nbytes * touch.is_written
                shared += touch.nbytes * (not touch.is_written)
                continue
            reused += touch.nbytes * touch.is_reused
            if buffer not in private:
                streamed += touch.nbytes
                streams += touch.nbytes // (touch.stride * self.extent)
        per_tile = (
            costs.CALL * len(self.axes)
            + costs.NEW_STREAM * streams
            + _refetch(shared + totals) * (shared + 2 * totals)
        )
        # A last, shorter tile needs all of the code again.
        second_copy = costs.CODE * 300 * len(self.axes)
        best = Plan(math.inf, self.extent, 1)
        for tile in _tile_sizes(self.extent):
            tiles = -(-self.extent // tile)
            time = (
                sum([work * _waste(tile, self.extent, *kind) for kind, work in self.work.items()])
                + streamed * costs.FROM_L3
                + reused * _refetch(reused * tile / self.extent) * 2
                + tiles * per_tile
            )
            fixed = second_copy * bool(self.extent % tile)
            best = min(best, Plan(time + fixed, tile, 1))
            if time > costs.FORK:
                for chunks in _chunk_counts(tiles, bool(totals)):
                    overhead = costs.FORK + chunks * (totals * costs.FROM_L3 * 2 + costs.CALL)
                    cost = time * _longest_share(self.extent, tile, chunks) + overhead + fixed
                    best = min(best, Plan(cost, tile, chunks))
        return best


def _touch(stage: Stage, access: Access, axis: int) -> Touch:
    buffer = access.buffer
    dimensions = [d for d, index in enumerate(access.indices) if index.axis == axis]
    points = stage.points(access.axes)
    stride = abs(access.flat().coefficient(axis)) * buffer.dtype.itemsize
    nbytes = min(buffer.nbytes, points * buffer.dtype.itemsize)
    if not stride and access.axes >> axis & 1:  # a gather
        stride = max(1, nbytes // stage.extents[axis])
    is_written = buffer in stage.writes
    slab = (buffer.shape, dimensions[0]) if dimensions else None
    return Touch(slab, nbytes, stride, 1, is_written, points < stage.volume and not is_written)


def _refetch(nbytes: float) -> float:
    """The cost, for each byte, of using a working set of this size again."""
    if nbytes <= costs.L1_BYTES:
        return costs.FROM_L2 / 3 * nbytes / costs.L1_BYTES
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


def _chunk_counts(tiles: int, has_totals: bool) -> Iterator[int]:
    if tiles > 1:
        yield min(tiles, _MOST_CHUNKS)
    if has_totals:  # Each chunk has partial totals of its own, so fewer may be better.
        yield from (chunks for chunks in (4, 16) if chunks < tiles)


@functools.lru_cache(4096)
def _longest_share(extent: int, tile: int, chunks: int) -> float:
    """The part of the work on the busiest thread: mostly of two, with an eye to many."""

    def share(threads: int) -> float:
        whole, rest = divmod(extent, tile)
        by_tiles = max(-(-whole // threads) * tile, whole // threads * tile + rest) / extent
        return max(by_tiles, -(-chunks // threads) / chunks if chunks < whole else 0)

    return share(2) + share(_MANY_CORES) / 5
