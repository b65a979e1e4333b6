"""The cost model behind every choice of schedule and chain.

The unit is a cycle of a multiprocessor, about 0.55 ns. The figures that are not round were fitted
to the times of some 5,000 schedules of 70 stages on an H100, so that the cheapest schedule by the
model is among the fastest. They are weights, and some exceed what the hardware can do.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ..codegen import maths
from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import Expr
from .schedule.hazards import UPDATE
from .target import THREADS, WARP, Target

# For each time that it happens
LAUNCH = 1200.0
SPLIT = 2400.0
"""A kernel to finish a reduction, whose first part can then join no chain."""
HOST_WAIT = 25_000.0
NEW_BLOCK = 83.0
CODE = 0.6
"""Meeting an instruction for the first time."""
CACHE_PASS = 0.86
PARTIAL_BYTE = 0.18
"""Writing a byte of partial totals, and reading it again."""

# How long a thread waits
GLOBAL_LATENCY = 280.0
SHARED_LATENCY = 40.0
BARRIER = 40.0
TURN = 64.0
"""Of a product's loop over panels."""
EXCHANGE = 24.0
INSTRUCTION_LATENCY = 3.3
MEMORY_SLOWNESS = 2.2
"""How many times longer a load waits if it misses the second-level cache."""
UNROLLED_BY_DRIVER = 17.0
"""About how many instructions of a loop the driver lets wait together."""

# What a multiprocessor gets through in a cycle
WARP_INSTRUCTIONS = 5.4
L2_BYTES = 66.0
MEMORY_BYTES = 13.0

TENSOR_INSTRUCTION = 6.6
"""In ordinary instructions."""
MAP_WORD = 0.003
"""The share by which a stage without reductions slows for each word that a thread holds."""
OVERLAP = 2.7
"""The order of the norm in which simultaneous costs add up."""

# As so many more bytes to move
NEW_PIECE = 52.0
MEMORY_PIECE = 22.0
"""Starting a run of consecutive bytes: in the second-level cache, and in memory."""
PART_SECTOR = 200.0
"""Writing only a part of a sector."""

LINE = 128
SECTOR = 32
SHARED_BYTES = 200 * 1024
CACHED_BYTES = 24 << 20
_REGISTERS = 65_536
_MOST_THREADS = 2048

_FREE = frozenset({"constant", "argument", "load"})


def arithmetic(exprs: Iterable[Expr]) -> float:
    """Roughly how many instructions these take."""
    return sum(map(_instructions, exprs))


def _instructions(expr: Expr) -> float:
    if expr.op in _FREE:
        return 0
    if expr.op in ("position", "inside", "reduce", UPDATE):
        return 1
    dtype = expr.operands[-1].dtype
    return maths.cost(expr.op, dtype) * (2 if dtype.itemsize == 8 else 1)


def issue_time(instructions: float, threads: float) -> float:
    """For so many instructions in each of so many threads."""
    return instructions * math.ceil(threads / WARP) / WARP_INSTRUCTIONS


def overlapped(*times: float) -> float:
    """The time of things that go on at once, and get a little in each other's way."""
    return float(sum([time**OVERLAP for time in times]) ** (1 / OVERLAP))


def slowness(nbytes: float) -> float:
    return MEMORY_SLOWNESS if nbytes > CACHED_BYTES else 1


def resident_blocks(registers: int) -> int:
    """How many fit a multiprocessor if each thread would like so many registers."""
    return max(2, min(_MOST_THREADS, _REGISTERS // registers) // THREADS)


def launch_time(
    blocks: int,
    resident: int,
    busy: float,
    latency: float,
    nbytes: float,
    target: Target,
    piece: float = math.inf,
) -> float:
    """Each block keeps a multiprocessor `busy`, and takes `latency` longer if it is alone there.
    Together they touch `nbytes`, in runs of about `piece` bytes."""
    share = -(-blocks // target.processors)
    in_turn = -(-share // resident) * (busy + latency) + share * NEW_BLOCK
    moved = nbytes * (1 + MEMORY_PIECE / piece) * (nbytes > CACHED_BYTES)
    from_memory = moved / MEMORY_BYTES / target.processors
    return overlapped(share * (busy + NEW_BLOCK), in_turn, from_memory)


def finishing(nbytes: int, target: Target) -> float:
    """Adding up so many bytes of partial totals in another kernel."""
    return SPLIT + PARTIAL_BYTE * nbytes / target.processors


@dataclass(frozen=True)
class CostModel(LoopCosts):
    """The tuning constants of this target."""
