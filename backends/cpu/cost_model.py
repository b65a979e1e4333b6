"""The cost model behind every choice of layout, tile and unrolling.

The unit is the time of one vector addition, about 0.3 ns. The figures were measured on Zen 4;
only their rough proportions matter.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tracer.core.dtypes import BOOL, DType

from ..codegen import maths
from ..codegen.host import Target
from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import Expr
from ..loop_ir.stages import Stage
from ..loop_ir.steps import NativeCall, Repeat, Step, While

# For each vector or scalar
MEMORY_ACCESS = 1.0
STREAMED_VECTOR = 1.5
SUM_ACROSS_LANES = 4.0
LATENCY = 8.0
"""How many independent accumulators keep the arithmetic units busy."""

# For each element
GATHER = 2.5
SCATTER = 4.0
TRANSPOSE = 0.5

# For each byte
FROM_L2 = 0.016
UPDATE = 0.04
"""Loading a total, adding to it and storing it, even in the first cache."""
FROM_L3 = 0.05
FROM_MEMORY = 0.2
HUGE_TEMPORARY = 2.0
"""Its pages may be fresh on every call, and the machine may not have them."""

# For each time that it happens
CALL = 25.0
NEW_STREAM = 16.0
NEW_FAR_STREAM = 100.0
CHUNK = 100.0
FORK = 6000.0
MIGRATION = 1.0
"""Moving a short chain's data between cores, in forks. It is far more between dies."""

CODE = 8.0
"""The run time that one more instruction must save to be worth compiling."""
CODE_FRACTION = 1 / 1000
"""And the part of a stage's time that it must save, however long the stage runs."""

# What a core can count on keeping in each cache, in bytes
L1_BYTES = 24 * 1024
L2_BYTES = 400 * 1024
L3_BYTES = 16 * 1024 * 1024
HUGE_BYTES = 256 * 1024 * 1024
PAST_L2_BYTES = 2 * L2_BYTES
FAR_BYTES = 2 * 1024 * 1024
"""An array this large is not in a core's own cache from one call to the next."""

MOST_STREAMS = 8
"""More distant rows than this, read side by side, defeat the prefetchers and share cache sets."""
DISTANT_BYTES = 1024
LONGEST_WOVEN_STEP = 4
"""Elements up to this far apart are moved as whole vectors, and shuffled."""

_LEAVES = frozenset({"constant", "argument", "load"})


def operation(expr: Expr) -> float:
    if expr.op in _LEAVES:
        return 0
    if expr.op in ("position", "inside", "reduce"):
        return 1
    return maths.cost(expr.op, expr.operands[-1].dtype)


def arithmetic(exprs: Iterable[Expr]) -> float:
    return sum(map(operation, exprs))


def lanes_of(stage: Stage, target: Target) -> int:
    """Enough to fill a register with the stage's narrowest float, or else its widest integer."""
    dtypes = {expr.dtype for expr in stage.exprs if expr.axes or expr is stage.stores[0].value}
    floats = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"]
    return target.vector_bytes // min(floats or [max(dtype.itemsize for dtype in dtypes)])


def is_woven(step: int, dtype: DType) -> bool:
    return 1 < step <= (2 if dtype == BOOL else LONGEST_WOVEN_STEP)


def stores_woven(step: int, dtype: DType, lanes: int) -> bool:
    """That takes masked stores, which are quick only where vectors are as wide as this."""
    return is_woven(step, dtype) and dtype != BOOL and lanes * dtype.itemsize >= 64


def vectors(count: int, lanes: int) -> float:
    """How many vectors' time `count` elements take. A short tail uses a narrower vector."""
    whole, rest = divmod(count, lanes)
    return whole + (0 if not rest else 0.75 if 2 * rest <= lanes else 1)


def work(stage: Stage, axis: int | None, run: int, lanes: int) -> float:
    """The time of a stage with vectors along `axis`, if `run` elements are contiguous there."""
    density = vectors(run, lanes) / run
    epilogue = arithmetic(stage.epilogue) + MEMORY_ACCESS * bool(stage.reduced)
    if axis in stage.reduced:
        epilogue = epilogue / 4 + SUM_ACROSS_LANES * len(stage.reductions)
    else:
        epilogue *= density
    if stage.factors:
        # Operands are reused from registers, the less so the narrower the tile.
        body = 1.06 if axis in stage.reduced else 1.03 + 0.09 * (run <= lanes)
    else:
        traffic = MEMORY_ACCESS * (len(stage.accesses) - len(stage.reductions))
        body = arithmetic(stage.body) + len(stage.reductions) + traffic
    return stage.volume * density * body + stage.totals * epilogue


def stage_work(stage: Stage, target: Target) -> float:
    axis = stage.vector_axis
    run = 1 if axis is None else stage.extents[axis]
    return work(stage, axis, run, lanes_of(stage, target))


def own_work(step: Step, target: Target) -> float:
    """Apart from the steps inside it."""
    if isinstance(step, NativeCall):
        return step.job.items * step.job.work
    return stage_work(step, target) if isinstance(step, Stage) else 0


def total_work(steps: Sequence[Step], target: Target) -> float:
    """At most about this long on one thread, which is infinite if there is a `while` loop."""
    total = 0.0
    for step in steps:
        if isinstance(step, Stage | NativeCall):
            total += own_work(step, target)
        elif isinstance(step, While):
            return math.inf
        else:
            turn = sum(total_work(block, target) for block in step.blocks)
            total += (turn + 1) * step.count if isinstance(step, Repeat) else turn
    return total


@dataclass(frozen=True)
class CostModel(LoopCosts):
    """The tuning constants of this target."""
