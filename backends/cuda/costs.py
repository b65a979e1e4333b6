"""The cost model behind every choice of schedule and chain.

The unit is a cycle of a multiprocessor, about 0.55 ns. The figures were measured on an H100;
only their rough proportions matter.
"""

import math
from collections.abc import Iterable

from .. import maths
from ..expressions import Expr
from .scatters import UPDATE
from .target import WARP, Target

LAUNCH = 2500.0
"""One more kernel in a graph, which must fill its pipelines and then drain them."""
HOST_WAIT = 25_000.0
USUAL_TRIPS = 100
"""A guess at how long a `while` loop runs."""

# How long a thread waits
GLOBAL_LATENCY = 450.0
SHARED_LATENCY = 40.0
BARRIER = 40.0
EXCHANGE = 30.0
INSTRUCTION_LATENCY = 2.0
NEW_BLOCK = 300.0
CODE = 3.0
"""For each instruction, the first time that a multiprocessor meets it."""

# What a multiprocessor gets through in a cycle
WARP_INSTRUCTIONS = 3.2
L2_BYTES = 32.0
MEMORY_BYTES = 12.5

LINE = 128
SECTOR = 32
REGISTERS = 65_536
MOST_THREADS = 2048
SHARED_BYTES = 200 * 1024

_FREE = frozenset({"constant", "argument", "load"})


def arithmetic(exprs: Iterable[Expr]) -> float:
    """Roughly how many instructions these take."""
    return sum(map(_instructions, exprs))


def _instructions(expr: Expr) -> float:
    if expr.op in _FREE:
        return 0
    if expr.op in ("position", "reduce", UPDATE):
        return 1
    dtype = expr.operands[-1].dtype
    return maths.cost(expr.op, dtype) * (2 if dtype.itemsize == 8 else 1)


def issue_time(instructions: float, threads: float) -> float:
    """For so many instructions in each of so many threads."""
    return instructions * math.ceil(threads / WARP) / WARP_INSTRUCTIONS


def overlapped(*times: float) -> float:
    """The time of things that go on at once, and get a little in each other's way."""
    return float(sum([time**3 for time in times]) ** (1 / 3))


def launch_time(
    blocks: int, resident: int, busy: float, latency: float, nbytes: float, target: Target
) -> float:
    """Each block keeps a multiprocessor `busy`, and takes `latency` longer if it is alone there.
    Together they move `nbytes` to and from memory."""
    share = -(-blocks // target.processors)
    in_turn = -(-share // resident) * (busy + latency + NEW_BLOCK)
    return overlapped(share * busy, in_turn, nbytes / MEMORY_BYTES / target.processors)


def finishing(nbytes: int, target: Target) -> float:
    """Writing so many bytes of partial totals, and adding them up in another kernel."""
    return LAUNCH + 2 * GLOBAL_LATENCY + 2 * nbytes / MEMORY_BYTES / target.processors
