"""Keeps the time to compile a very long block, such as an unrolled loop's, linear and short.

LLVM takes more than linear time in the size of a function, so the block is cut into parts, each a
function. And such a block repeats itself, so its stages are written in a form that they can share.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracer.core.dtypes import INT64, DType

from ...loop_ir.expressions import Access, Buffer, Expr, Index
from ...loop_ir.stages import Stage, rewrite
from ...loop_ir.steps import Step, all_stages, count_users
from .. import cost_model
from .chains import Chain

# A stage this small is written out as scalars in its caller.
_TINY_VOLUME = 8
TINY_WORK = 64
# Lengths are about in instructions.
_CALL = 5
_LONGEST_BLOCK = 2500
_LONGEST_PART = 400
# What the maths can do for any other operation depends on knowing its constants.
_PLAIN_ARITHMETIC = ("add", "sub", "mul")


def is_tiny(stage: Stage) -> bool:
    return stage.volume == 1 or (stage.volume <= _TINY_VOLUME and _work(stage) <= TINY_WORK)


def _work(stage: Stage) -> float:
    return stage.volume * (1 + cost_model.arithmetic(stage.exprs))


class Parts:
    """Where a program's long blocks are cut."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.first_of: dict[Step, Step] = {}
        """For each step of a long block, the first of its part."""
        self.repetitive: set[Stage] = set()
        """The stages in those steps, at any depth."""
        self._cut(steps)

    def shared_buffers(self, program: Sequence[Step]) -> list[Buffer]:
        """Those that may pass from one part to another."""
        users = count_users(program) if self.first_of else {}
        counts = [pair for step in self.first_of for pair in count_users([step]).items()]
        return [buffer for buffer, count in counts if count < users[buffer] and buffer.nbytes]

    def _cut(self, block: Sequence[Step]) -> float:
        """Cut it if it is long, and give what is left of its length."""
        lengths = [self._length(step) for step in block]
        if sum(lengths) <= _LONGEST_BLOCK:
            return sum(lengths)
        self.repetitive.update(all_stages(block))
        parts, room, first = 0, 0.0, block[0]
        for step, length in zip(block, lengths, strict=True):
            if room <= 0:
                parts, room, first = parts + 1, _LONGEST_PART, step
            self.first_of[step] = first
            room -= _CALL if isinstance(step, Stage) else length
        return parts * _CALL

    def _length(self, step: Step) -> float:
        if isinstance(step, Stage):
            return _work(step) if is_tiny(step) else _CALL
        return _CALL + (0 if isinstance(step, Chain) else sum(map(self._cut, step.blocks)))


def generalised(stage: Stage) -> tuple[Stage, dict[str, tuple[Any, DType]]]:
    """A flattened stage that takes its offsets and constants as arguments, with their values.

    Those are what differs between the turns of an unrolled loop.
    """
    given: dict[str, tuple[Any, DType]] = {}

    def parameter(number: Any, dtype: DType) -> Expr:
        name = f"given{len(given)}"
        given[name] = number, dtype
        return Expr("argument", (), dtype, name)

    starts = {access.buffer: access.indices[0].offset for access in stage.accesses}
    shifts = {
        x: Index(((parameter(x, INT64), 1),), -x) for x in dict.fromkeys(starts.values()) if x
    }

    def shifted(access: Access) -> Access:
        if (shift := shifts.get(starts[access.buffer])) is None:
            return access
        return access._replace(indices=(Index.sum([(access.indices[0], 1), (shift, 1)]),))

    fixed = {x for expr in stage.exprs if expr.op not in _PLAIN_ARITHMETIC for x in expr.operands}
    constants = [x for x in stage.exprs if x.op == "constant" and x not in fixed]
    replaced = {x: parameter(x.attribute, x.dtype) for x in constants if x.dtype.kind == "f"}
    if given:
        stage = replace(stage, stores=rewrite(stage, on_access=shifted, replaced=replaced))
    return stage, given
