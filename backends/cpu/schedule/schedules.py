"""A stage's schedule on the CPU: all that the passes decide, and all that the generators obey.

A `Schedule` has a `Piece` for each size of tile and each run of K-blocks, and each piece runs a
`LoopNest`. It prints a line for each piece, in the axes of its stage:

    tile 96, 3 K-blocks: i1 < 512 vector 16 unroll 4, i0 < 96 unroll 6, reduce i2 < 200; packed
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracer.core.dtypes import BOOL, DType

from ...loop_ir.expressions import Access, Buffer, Expr
from ...loop_ir.stages import Stage

# Masked stores are quick only with AVX-512, whose vectors are this wide.
_MASKED_STORE_BYTES = 64


class Loop(NamedTuple):
    axis: int
    step: int
    trips: int


class Interior(NamedTuple):
    """The values of an `inside` test's index for which it gives its usual answer."""

    first: int
    last: int
    answer: bool


class Stream(NamedTuple):
    """A part of a buffer's next tile to prefetch, in bytes from the start of the current tile."""

    buffer: Buffer
    start: int
    nbytes: int


@dataclass(eq=False)
class LoopNest:
    """The loops of a flattened stage. Pieces that differ only in their buffers share one."""

    stage: Stage
    repeats: float = 1
    """About how often it runs in a call."""
    work: float = 0
    """The estimated time of one run, by which the code spaces its polls for signals."""
    vector_axis: int | None = None
    lanes: int = 1
    longest_interleave: int = 1
    """The longest stride of an access that moves whole vectors and shuffles them."""
    order: Sequence[int] = ()
    """The axes from outermost to innermost. The reduced ones are always inside the others."""
    unrolling: Mapping[int, int] = field(default_factory=dict)
    """The register tile: how many vectors, or else elements, one step along an axis takes."""
    totals_axis: int | None = None
    """If the vector axis is reduced, the axis whose totals are gathered into one vector."""
    sum_block: int = 1
    """About how many steps an accumulator takes before it starts afresh."""
    sum_loops: Mapping[int, Sequence[Loop]] = field(default_factory=dict)
    """For a long reduced axis, the loops over blocks that take the place of its own loop."""
    interiors: Mapping[Expr, Interior] = field(default_factory=dict)
    """The tests that a second copy of the body leaves out."""
    prefetched_rows: Sequence[Access] = ()
    """What each step prefetches: the rows that its gathers will read later."""
    prefetched_results: Sequence[Access] = ()
    """What each register tile prefetches before it is summed: the memory of its epilogue."""
    prefetched_lines: int = 0
    """The most cache lines of each `Stream` that a step prefetches."""

    def loop(self, axis: int) -> Loop:
        step = self.unrolling.get(axis, 1) * (self.lanes if axis == self.vector_axis else 1)
        return Loop(axis, step, -(-self.stage.extents[axis] // step))

    def __str__(self) -> str:
        def show(axis: int) -> str:
            blocks = [loop.trips for loop in self.sum_loops.get(axis, ())]
            return _listed(
                " ",
                ("reduce", axis in self.stage.reduced),
                (f"i{axis} < {self.stage.extents[axis]}", True),
                (f"vector {self.lanes}", axis == self.vector_axis),
                (f"unroll {self.unrolling.get(axis)}", self.unrolling.get(axis, 1) > 1),
                (f"in blocks {'x'.join(map(str, blocks))}", blocks),
            )

        return _listed(
            "; ",
            (", ".join(show(x) for x in self.order if self.stage.extents[x] > 1) or "scalar", True),
            (f"transpose totals along i{self.totals_axis}", self.totals_axis is not None),
            ("peel interior", self.interiors),
            ("prefetch rows", self.prefetched_rows),
            ("prefetch results", self.prefetched_results),
        )


@dataclass(eq=False)
class Piece:
    """A part of a stage's work that one call of a loop nest does."""

    stage: Stage
    """That work, flattened: each access has one index, and the loops are collapsed."""
    tile: int | None
    """In a chain, the size of the tiles for which it runs."""
    repeats: float
    is_inlined: bool = False
    parameters: Mapping[str, tuple[Any, DType]] | None = None
    """If it is outlined, the offsets and constants that it takes as arguments."""
    k_blocks: int = 0
    """If it is K-blocked, how many blocks it sums in turn."""
    streams: Sequence[Stream] = ()
    nest: LoopNest = field(init=False)

    def __str__(self) -> str:
        when = _listed(
            ", ", (f"tile {self.tile}", self.tile), (f"{self.k_blocks} K-blocks", self.k_blocks)
        )
        return (when and f"{when}: ") + _listed(
            "; ",
            (str(self.nest), True),
            ("prefetch next tile", self.streams),
            ("packed", any(buffer.is_packed for buffer in self.stage.reads)),
            ("inlined", self.is_inlined),
            ("outlined", self.parameters is not None),
        )


@dataclass(eq=False)
class Schedule:
    pieces: Sequence[Piece]
    work: float
    """The estimated time of the whole stage."""
    split: str = ""
    """How the stage is split among chunks that each have a private copy of its result."""
    is_tiny: bool = False
    """Whether the stage is so small that its buffers can live in registers."""

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.split, *map(str, self.pieces)]))


def _listed(separator: str, *options: tuple[str, object]) -> str:
    return separator.join(text for text, applies in options if applies)


def scheduled_work(stage: Stage) -> float:
    schedule: Schedule = stage.schedule
    return schedule.work


def lanes_for(count: int) -> int:
    """Return the lanes of the narrowest vector that holds `count` elements."""
    return 1 << (count - 1).bit_length()


def stride(access: Access, axis: int) -> int:
    return access.indices[0].coefficient(axis)


def transposing_axis(access: Access, vector_axis: int) -> int | None:
    """Return the axis along which a load is contiguous, if that is not the vector axis."""
    terms = access.indices[0].terms
    if abs(stride(access, vector_axis)) > 1 and not any(x.axes for x in access.operands):
        return next((x for x, step in terms if step == 1 and isinstance(x, int)), None)
    return None


def loads_interleaved(step: int, dtype: DType, longest: int) -> bool:
    """Tell whether elements `step` apart are loaded as whole vectors and shuffled."""
    return 1 < step <= (min(2, longest) if dtype == BOOL else longest)


def stores_interleaved(step: int, dtype: DType, longest: int, lanes: int) -> bool:
    """Tell whether elements `step` apart are shuffled and stored as whole, masked vectors."""
    return 1 < step <= longest and dtype != BOOL and lanes * dtype.itemsize >= _MASKED_STORE_BYTES
