"""Estimates of how long stages and steps take, in the cost model's adds."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ...codegen import maths
from ...codegen.host import Target
from ...loop_ir.expressions import Expr
from ...loop_ir.stages import Stage
from ...loop_ir.steps import NativeCall, Repeat, Step, While
from ..cost_model import CostModel

_OWN_OPERATIONS = dict(constant=0, argument=0, load=0, position=1, inside=1, reduce=1)


def operation(expr: Expr) -> float:
    """Return the time of an expression's own arithmetic, on one vector."""
    if expr.op in _OWN_OPERATIONS:
        return _OWN_OPERATIONS[expr.op]
    return maths.cost(expr.op, expr.operands[-1].dtype)


def arithmetic(exprs: Iterable[Expr]) -> float:
    return sum(map(operation, exprs))


def total_work(steps: Sequence[Step], stage_work: Callable[[Stage], float]) -> float:
    """Return about the longest time on one thread, which is infinite with a `while` loop."""
    total = 0.0
    for step in steps:
        if isinstance(step, Stage):
            total += stage_work(step)
        elif isinstance(step, NativeCall):
            total += step.job.items * step.job.work
        elif isinstance(step, While):
            return math.inf
        else:
            turn = sum(total_work(block, stage_work) for block in step.blocks)
            total += (turn + 1) * step.count if isinstance(step, Repeat) else turn
    return total


@dataclass(frozen=True, eq=False)
class Machine:
    """A processor with its cost model, which is all that the scheduling passes know of it."""

    target: Target
    model: CostModel

    def lanes(self, stage: Stage) -> int:
        """Count the stage's narrowest floats, or else widest integers, that fill a register."""
        dtypes = {expr.dtype for expr in stage.exprs if expr.axes or expr is stage.stores[0].value}
        floats = [dtype.itemsize for dtype in dtypes if dtype.kind == "f"]
        return self.target.vector_bytes // min(floats or [max(x.itemsize for x in dtypes)])

    def vectors(self, count: int, lanes: int) -> float:
        """Return how many vectors' time `count` elements take. A short tail takes less than one."""
        whole, rest = divmod(count, lanes)
        return whole + (0 if not rest else self.model.short_vector if 2 * rest <= lanes else 1)

    def work_along(self, stage: Stage, axis: int | None, run: int, lanes: int) -> float:
        """Return a stage's time with vectors along `axis`, where `run` elements are contiguous."""
        model, density = self.model, self.vectors(run, lanes) / run
        epilogue = arithmetic(stage.epilogue) + model.memory_access * bool(stage.reduced)
        if axis in stage.reduced:
            epilogue *= model.shared_epilogue
            epilogue += model.horizontal_sum * len(stage.reductions)
        else:
            epilogue *= density
        if not stage.factors:
            traffic = model.memory_access * (len(stage.accesses) - len(stage.reductions))
            body = arithmetic(stage.body) + len(stage.reductions) + traffic
        elif axis in stage.reduced:
            body = model.dot_step
        else:
            body = model.narrow_matmul_step if run <= lanes else model.matmul_step
        return stage.volume * density * body + stage.totals * epilogue

    def stage_work(self, stage: Stage) -> float:
        axis = stage.vector_axis
        run = 1 if axis is None else stage.extents[axis]
        return self.work_along(stage, axis, run, self.lanes(stage))

    def work(self, steps: Sequence[Step]) -> float:
        return total_work(steps, self.stage_work)


machine_of = functools.lru_cache(1)(Machine)
"""Gives one machine for equal arguments. Caches compare machines by identity, which is quick."""
