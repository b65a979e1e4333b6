"""Two passes that make serial steps safe on a GPU, whose threads race and cannot raise errors.

Scatter parallelisation makes the updates that may meet atomic:

    y[index[i]] += x[i], in order     atomic add of x[i] to y[index[i]]
    y[index[i]] = x[i], in order      atomic maximum of i in last[index[i]]; the winners store

Fault verification has the host wait for the last step that can fail, before any input is lost:

    check index; x[index] = 0         check index; verification; x[index] = 0
"""

from collections.abc import Sequence
from dataclasses import replace

from tracer.core.dtypes import BOOL, INT32, INT64

from ...loop_ir.expressions import Access, Buffer, Expr, Index, constant, load, position
from ...loop_ir.stages import Stage, Store
from ...loop_ir.steps import WORLD, Branch, Control, Step, While, all_steps
from ...lowering.views import merged
from ..ir import UPDATE, Verification


def parallelise_scatters(steps: Sequence[Step]) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if not isinstance(step, Stage):
            result.append(step.map_blocks(parallelise_scatters))
        else:
            result += _parallel(step) if step.ordered else [step]
    return result


def _parallel(stage: Stage) -> list[Stage]:
    """Return stages that do the work of an ordered scatter in any order."""

    def storing(access: Access, value: Expr) -> Stage:
        return replace(stage, stores=[Store(access, value)])

    ((access, value),) = stage.stores
    if access in stage.loads:
        return [storing(access, Expr(UPDATE, value.operands[1:], value.dtype, value.op))]
    # The last write must win, so the updates first bid for their places.
    dtype = INT32 if stage.volume < 2**31 else INT64
    axes = range(len(stage.extents))
    bid = position(merged(tuple(map(Index.of, axes)), stage.extents, axes), dtype)
    best = access._replace(buffer=Buffer(access.buffer.shape, dtype))
    wins = Expr("equal", [load(best), bid], BOOL, {})
    if access.mask:
        wins = Expr("bitwise_and", [access.mask, wins], BOOL, {})
    return [
        storing(best, constant(0, dtype)),
        storing(best, Expr(UPDATE, [bid], dtype, "maximum")),
        storing(access._replace(mask=wins), value),
    ]


def insert_verification(steps: Sequence[Step], donated: Sequence[Buffer]) -> list[Step]:
    """Verify after the last index check, or loop that may have to be stopped."""
    result, end = list(steps), 0
    for number, step in enumerate(steps):
        if isinstance(step, Control) and any(map(_can_fault, all_steps([step]))):
            result[number], end = replace(step, results=[*step.results, WORLD]), number + 1
    if end:
        result.insert(end, Verification(operands=donated, results=[WORLD]))
    return result


def _can_fault(step: Step) -> bool:
    return isinstance(step, While) or (isinstance(step, Branch) and step.is_check)
