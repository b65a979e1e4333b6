"""The ways to cut a chain of stages into tiles along one axis, so that none needs another."""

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
    """Step `i` of the tiled axis keeps to `abs(step)` places from `first + i * step`, along one
    dimension of a buffer of this shape. So no two tiles meet there."""

    shape: Shape
    dimension: int
    first: float
    step: int


WHOLE = Slab((), 0, 0, 1)
"""What a single tile keeps to."""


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
    combiner: str | None = None
    """How all tiles combine values into it, if that is their only use of it."""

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
    """Of whatever kinds the target tells apart."""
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
            if touch.is_written and not (touch.slab or touch.combiner):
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


def join_all(first: Sequence[Tiling], second: Sequence[Tiling]) -> list[Tiling]:
    return [both for a in first for b in second if (both := a.join(b))][:_MOST_TILINGS]


def touches_of(stage: Stage, axis: int | None) -> dict[Buffer, Touch]:
    """Without an axis, the stage is a single tile."""
    touches: dict[Buffer, Touch] = {}
    for access in stage.accesses:
        touch, storage = _touch(stage, access, axis), access.buffer.storage
        joined = touches.get(storage, touch).join(touch)
        touches[storage] = joined._replace(stages=1, is_reused=touch.is_reused)
    return touches


def stage_tiling(
    stage: Stage, axis: int, work: Counter[Any], outer: Collection[int] = ()
) -> Tiling | None:
    """Along `axis`, and on through the `outer` ones that `continuations` gives."""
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
    """The axes that lie end to end with `axis` in every array, as a batch does with its rows."""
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
    """A buffer for one tile, of tiles that start in `dimension` and run on for `extent`."""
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
    """The stage's work on `size` places from `origin`. A `private` buffer holds one `tile`."""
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
