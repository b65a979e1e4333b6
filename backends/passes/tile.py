"""Loop tiling: find the ways to cut a chain of stages along one axis into independent tiles.

    for i < 1000: t[i] = f(x[i])        for start in 0, 100, ... 900:
    for i < 1000: y[i] = g(t[i])            for i < 100: t[i] = f(x[start + i])
                                            for i < 100: y[start + i] = g(t[i])

The temporary shrinks to one tile (array contraction), and threads can take different tiles. This
module finds the legal tilings and applies one. Each target chooses among them, and sizes the tile.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from tracer.core.graph import Shape

from ..loop_ir.expressions import Access, Buffer, Index, Role, bounds
from ..loop_ir.stages import Stage
from .collapse_loops import continues, flatten, indices_of

_MOST_TILINGS = 6

_Item = TypeVar("_Item")


class Slab(NamedTuple):
    """A slab is the part of a buffer that each step of the tiled axis keeps to.

    Step `i` uses `abs(step)` places from `first + i * step` along `dimension`, so no tiles meet.
    """

    shape: Shape
    dimension: int
    first: float
    step: int


WHOLE = Slab((), 0, 0, 1)
"""This is the slab of a stage that runs as a single tile."""


class Touch(NamedTuple):
    """A touch summarises how a chain uses one buffer."""

    slab: Slab | None
    nbytes: int
    stride: int
    """The access moves so many bytes for each step of the tiled axis: 0 if all tiles share it."""
    stages: int
    is_written: bool
    is_reused: bool
    turns: float = 1
    """A loop in the chain comes back to the same bytes so many times."""
    combiner: str | None = None
    """If the tiles only combine values into the buffer, this names the operation."""

    def repeated(self, count: int, buffer: Buffer) -> Touch:
        nbytes = min(buffer.nbytes, self.nbytes * count)
        return self._replace(nbytes=nbytes, turns=self.turns * count * self.nbytes / (nbytes or 1))

    def join(self, other: Touch) -> Touch:
        return Touch(
            self.slab if self.slab == other.slab else None,
            max(self.nbytes, other.nbytes),
            min(self.stride, other.stride),
            self.stages + other.stages,
            self.is_written or other.is_written,
            True,
            max(self.turns, other.turns),
            self.combiner if self.combiner == other.combiner else None,
        )


@dataclass
class Tiling:
    extent: int
    axes: dict[Stage, int]
    touches: dict[Buffer, Touch]
    work: Counter[Any]
    """The work is counted in whatever kinds the target's cost model tells apart."""
    calls: int = 1

    def repeated(self, count: int) -> Tiling:
        touches = {buffer: touch.repeated(count, buffer) for buffer, touch in self.touches.items()}
        work = Counter({kind: work * count for kind, work in self.work.items()})
        return Tiling(self.extent, self.axes, touches, work, self.calls * count)

    def join(self, other: Tiling) -> Tiling | None:
        """Return both in one loop over tiles, unless a tile would need what another writes."""
        if self.extent != other.extent:
            return None
        touches = self.touches | other.touches
        for buffer in self.touches.keys() & other.touches.keys():
            touches[buffer] = touch = self.touches[buffer].join(other.touches[buffer])
            if touch.is_written and not (touch.slab or touch.combiner):
                return None
        axes, work = self.axes | other.axes, self.work + other.work
        return Tiling(self.extent, axes, touches, work, self.calls + other.calls)

    def private_buffers(self, users: Mapping[Buffer, int]) -> dict[Buffer, int]:
        """Return the temporaries that are confined to one tile, with their tiled dimensions."""
        return {
            buffer: touch.slab.dimension
            for buffer, touch in self.touches.items()
            if touch.slab and buffer.role is Role.TEMPORARY and touch.stages == users[buffer]
            if (touch.slab.first, touch.slab.step) == (0, 1)
        }


def join_all(first: Sequence[Tiling], second: Sequence[Tiling]) -> list[Tiling]:
    return [both for a in first for b in second if (both := a.join(b))][:_MOST_TILINGS]


def touches_of(stage: Stage, axis: int | None) -> dict[Buffer, Touch]:
    """Return how the stage uses each buffer if tiled along `axis`, or with None as one tile."""
    touches: dict[Buffer, Touch] = {}
    for access in dict.fromkeys(stage.accesses):
        touch, storage = _touch(stage, access, axis), access.buffer.storage
        if earlier := touches.get(storage):  # The accesses may be to different parts of it.
            nbytes = min(storage.nbytes, earlier.nbytes + touch.nbytes)
            touch = earlier.join(touch)._replace(nbytes=nbytes, stages=1, is_reused=touch.is_reused)
        touches[storage] = touch
    return touches


def stage_tiling(
    stage: Stage, axis: int, work: Counter[Any], outer: Collection[int] = ()
) -> Tiling | None:
    """Return the tiling along `axis` and on through its `outer` continuations, if it is legal."""
    touches = touches_of(stage, axis)
    for access in stage.accesses:
        if any(Index.of(other) not in access.indices for other in outer):
            touches[access.buffer.storage] = touches[access.buffer.storage]._replace(slab=None)
    # Only a reduction's partial totals can be gathered from several tiles.
    if axis not in stage.reduced and any(x.is_written and not x.slab for x in touches.values()):
        return None
    extent = math.prod(stage.extents[other] for other in (axis, *outer))
    return Tiling(extent, {stage: axis}, touches, work)


def continuations(stage: Stage, axis: int) -> frozenset[int]:
    """Return the axes that lie end to end with `axis` in every array, as a batch and rows do."""
    found: set[int] = set()
    indices, run = indices_of(stage, Access.flat), stage.extents[axis]
    others = set(range(len(stage.extents))) - {axis, stage.vector_axis} - stage.ordered
    while outer := [x for x in others - found if continues(stage, indices, x, axis, run)]:
        found.add(outer[0])
        run *= stage.extents[outer[0]]
    return frozenset(found)


def tile_bytes(private: Mapping[Buffer, int], extent: int, tile: int) -> dict[Buffer, int]:
    return {x: _tile_of(x, dimension, extent, tile).nbytes for x, dimension in private.items()}


def _tile_of(buffer: Buffer, dimension: int, extent: int, tile: int) -> Buffer:
    """Return a buffer for one tile, where tiles start in `dimension` and run on for `extent`."""
    shape, order = list(buffer.shape), buffer.order or range(len(buffer.shape))
    covered = shape[dimension]
    for outer in reversed(order[: order.index(dimension)]):
        if covered < extent:
            covered, shape[outer] = covered * shape[outer], 1
    return replace(buffer, shape=_with_item(tuple(shape), dimension, tile))


def flatten_tile(
    stage: Stage,
    size: int,
    origin: Index,
    private: Mapping[Buffer, int],
    tile: int,
    keeps_axis: bool = False,
) -> Stage:
    """Return the stage for `size` places from `origin`. A `private` buffer holds one `tile`."""
    axis, outer = stage.tile_axis, stage.outer_tile_axes
    assert axis is not None
    extent = math.prod(stage.extents[other] for other in (axis, *outer))

    def locate(access: Access) -> Index:
        buffer, dimension = access.buffer, private.get(access.buffer)
        if dimension is None:
            return access.flat()
        part = _tile_of(buffer, dimension, extent, tile)
        return Access(part, _with_item(access.indices, dimension, Index.of(axis))).flat()

    extents = tuple(1 if other in outer else n for other, n in enumerate(stage.extents))
    stage = replace(stage, extents=_with_item(extents, axis, size))
    moved = dict.fromkeys(outer, Index()) | {axis: Index.sum([(Index.of(axis), 1), (origin, 1)])}
    return flatten(stage, moved, locate, axis if keeps_axis else None)


def _with_item(items: tuple[_Item, ...], position: int, item: _Item) -> tuple[_Item, ...]:
    return (*items[:position], item, *items[position + 1 :])


def _touch(stage: Stage, access: Access, axis: int | None) -> Touch:
    buffer = access.buffer
    points = stage.points(access.axes)
    nbytes = min(buffer.nbytes, points * buffer.dtype.itemsize)
    slab: Slab | None = WHOLE
    stride = nbytes
    if axis is not None:
        slab = _slab(stage, access, axis)
        stride = abs(access.flat().coefficient(axis)) * buffer.dtype.itemsize
        if not stride and access.axes >> axis & 1:  # a gather
            stride = max(1, nbytes // stage.extents[axis])
    is_written = buffer in stage.writes
    return Touch(slab, nbytes, stride, 1, is_written, points < stage.volume and not is_written)


def _slab(stage: Stage, access: Access, axis: int) -> Slab | None:
    for dimension, index in enumerate(access.indices):
        step = index.coefficient(axis)
        low, high = bounds(Index.sum([(index, 1), (Index.of(axis), -step)]), stage.extents)
        if high - low < abs(step):
            return Slab(access.buffer.shape, dimension, low, step)
    return None
