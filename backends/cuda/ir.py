"""What the loop IR gains on a GPU: kinds of step, and the schedule of a stage.

The passes in `schedule/` make these, and the generators in `codegen/` only obey them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..loop_ir.expressions import Access, Buffer, Expr
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Control, Repeat, While
from ..passes.plan_memory import aligned
from .target import THREADS, VECTOR_BYTES, VECTOR_LANES

CHUNK, TILE, PLACE = "chunk", "tile", "place"
"""The arguments that tell a stage its part of a split reduction, its tile of a chain, and
(numbered) its place on each outer axis of the chain."""
UPDATE = "update"
"""As a store's value, this atomically combines its operand with what is there."""


@dataclass(eq=False, repr=False)
class SplitK(Stage):
    """Each of `chunks` blocks takes a part of the terms, and stores totals of its own."""

    chunks: int = 1


@dataclass(eq=False, kw_only=True)
class WhileActive(While):
    """A batched loop with no test, but a flag for each member in its first operand. A tile stops
    when its own flags are clear, so this can run only in a chain."""


@dataclass(eq=False, kw_only=True)
class CountedRepeat(Repeat):
    """Its first two results hold the turn: one for a turn's first launch, one for the others."""


class MemorySpaces(NamedTuple):
    """Where a chain keeps its private buffers. Any others are in the arena."""

    register_sizes: Mapping[Buffer, int] = {}
    shared_offsets: Mapping[Buffer, int] = {}
    shared_bytes: int = 0

    def of(self, buffer: Buffer) -> str:
        if buffer in self.register_sizes:
            return "registers"
        return "shared" if buffer in self.shared_offsets else "global"


@dataclass(eq=False, kw_only=True)
class Chain(Control):
    """A team, which is a block or a single thread, takes a tile through all of these steps."""

    extent: int
    tile: int
    outer: Sequence[int]
    """The extents of further axes, along which a team has a single place."""
    is_by_thread: bool
    private: Mapping[Buffer, int]
    """The temporaries of which a team needs only its tile, with their tiled dimensions."""
    cost: float
    spaces: MemorySpaces = MemorySpaces()  # noqa: RUF009

    is_concurrent = True

    @property
    def radices(self) -> list[int]:
        """How many tiles there are, and then places along the outer axes, the innermost first."""
        return [-(-self.extent // self.tile), *reversed(self.outer)]


@dataclass(eq=False, kw_only=True)
class Grid(Control):
    """One launch. Each step of its block, a stage or a chain, gets some of the thread blocks."""

    resident: int = 1
    """How many thread blocks must fit a multiprocessor."""

    is_concurrent = True


@dataclass(eq=False, kw_only=True)
class Launch(Control):
    """A grid whose kernel has been written. The kernel's one parameter is the table's address."""

    kernel: str
    thread_blocks: int


@dataclass(eq=False, kw_only=True)
class Verification(Control):
    """The host waits here, and raises if a kernel has filled the fault record."""


@dataclass(eq=False)
class ArenaBuffer(Buffer):
    """A temporary that the host reads or writes, in row-major order."""

    offset: int = 0


class Share(NamedTuple):
    """A step along an axis gives each of `threads` threads `unroll` places, in runs of `vector`."""

    threads: int
    unroll: int
    vector: int
    steps: int

    @property
    def step(self) -> int:
        return self.threads * self.unroll

    def places_within(self, extent: int) -> int:
        """Return how many of a thread's places can lie inside an axis this long."""
        return min(self.unroll, -(-extent // (self.threads * self.vector)) * self.vector)

    def __str__(self) -> str:
        return " ".join(f"{name}={n}" for name, n in self._asdict().items() if n > 1)


class ThreadMapping(NamedTuple):
    """A block takes one step along each parallel axis, and loops over the reduced ones."""

    cost: float
    shares: dict[int, Share]
    """These begin with the axis along which neighbouring threads lie."""
    blocks: int
    chunks: int = 1
    """How many blocks share the steps of `chunked_axis`, each with totals of its own."""
    chunked_axis: int | None = None

    def __str__(self) -> str:
        return ", ".join(f"i{axis} {x}" for axis, x in self.shares.items() if str(x)) or "scalar"


class Side(NamedTuple):
    """One factor of a matmul, and the parallel axes on which only it depends, innermost first."""

    factor: Expr
    axes: tuple[int, ...]
    size: int
    is_read_along_depth: bool
    width: int
    """How many of its elements are read at a time."""


class MatmulTiles(NamedTuple):
    """A block multiplies panels of the two sides, `panel_depth` terms deep, in shared memory."""

    sides: Sequence[Side]
    """The second lies along the result's rows. `threads` and `unroll` have a number for each."""
    depth_axes: Sequence[int]
    depth: int
    batch_axes: Sequence[int]
    uses_tensor_cores: bool
    threads: Sequence[int] = ()
    unroll: Sequence[int] = ()
    panel_depth: int = 1
    chunks: int = 1
    blocks: int = 1
    cost: float = 0

    def size(self, side: int) -> int:
        return self.threads[side] * self.unroll[side]

    def counts(self) -> list[int]:
        """Return how many tiles there are along each side."""
        return [-(-side.size // self.size(n)) for n, side in enumerate(self.sides)]

    def turns(self) -> int:
        """Return how many pairs of panels a block multiplies."""
        return -(-self.depth // (self.panel_depth * self.chunks))

    def pitch(self, side: int) -> int:
        """Return the length of a panel's row, which is padded to spread the rows over the banks."""
        return self.size(side) + (8 if self.panel_depth <= 16 or self.uses_tensor_cores else 4)

    def __str__(self) -> str:
        tile = f"{self.size(0)}x{self.size(1)}x{self.panel_depth}"
        cores = " on tensor cores" * self.uses_tensor_cores
        return f"matmul tile={tile} registers={self.unroll[0]}x{self.unroll[1]}{cores}"


class Schedule(NamedTuple):
    """How a stage runs."""

    nest: Stage
    """The stage, or one tile of it, with its loops collapsed. The mapping is of these axes."""
    mapping: ThreadMapping | MatmulTiles
    blocks: int = 0
    """How many blocks are launched for it. In a chain there are none: one team does it all."""
    is_single_thread: bool = False
    is_usually_idle: bool = False
    """Whether it is a copy that is skipped if its source and its target are one memory."""
    spaces: Sequence[str] = ("global",)
    """Where its stores go."""

    def __str__(self) -> str:
        team = "one thread" if self.is_single_thread else "one block"
        words = [f"blocks={self.blocks}" if self.blocks else team]
        words += [f"split-K={self.mapping.chunks}"] * (self.mapping.chunks > 1)
        words += ["unless in place"] * self.is_usually_idle
        return f"{' '.join(words)}: {self.mapping} -> {', '.join(self.spaces)}"


def schedule_of(stage: Stage) -> Schedule:
    assert isinstance(stage.schedule, Schedule)
    return stage.schedule


def blocks_launched(step: Stage | Control) -> int:
    """Return how many thread blocks a grid gives to a chain or to a scheduled stage."""
    if isinstance(step, Stage):
        return schedule_of(step).blocks
    assert isinstance(step, Chain)
    return -(-math.prod(step.radices) // (THREADS if step.is_by_thread else 1))


def spacing_in_arena(buffer: Buffer) -> int:
    """A private buffer that is left in the arena has a copy for each place on the outer axes."""
    return aligned(buffer.nbytes, VECTOR_BYTES)


def vector_width(access: Access, axis: int) -> int:
    """Return how many neighbours along `axis` one instruction may move, if the first is aligned."""
    (index,) = access.indices
    if index.coefficient(axis) != 1 or any(x.axes >> axis & 1 for x in access.operands):
        return 1
    others = [scale for term, scale in index.terms if term != axis]
    most = min(VECTOR_LANES, VECTOR_BYTES // access.buffer.dtype.itemsize)
    return math.gcd(most, index.offset, *others)
