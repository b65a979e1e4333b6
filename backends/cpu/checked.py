"""The checking mode's code, which poisons memory before use and bounds-checks every access.

An access that would leave its buffer goes to a harmless place instead, and leaves a report as a
damaged canary does.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tracer.core.dtypes import INT32, INT64, DType

from ..builder import Kernel, Variable
from ..expressions import Buffer, Role
from ..kernel import POINTER, Value, base_of
from ..lower import Program
from ..stages import Stage
from ..steps import Step, all_steps
from .canaries import REPORT, CanaryFrame, CanaryWriter
from .chains import Chain
from .functions import StageFunctions
from .program import Frame, private_buffers
from .runtime.routine import WORD
from .target import Target

# These bytes make a NaN of a float, and -1 of an integer.
_POISON = 0xFF
_LIMITS = Buffer((), INT64)
"""A stage's first parameter: a table of the words below, and then of each buffer's bytes."""
_REPORT_ADDRESS, _FIRST_NUMBER, _SIZES = range(3)
_HARMLESS_OFFSET = 64


class _GuardedKernel(Kernel):
    """A stage's function."""

    def load(
        self,
        pointer: Value,
        dtype: DType,
        lanes: int = 1,
        mask: Value | None = None,
        *,
        unchanging: bool = False,
    ) -> Value:
        pointer = self.guarded(pointer, dtype, lanes, mask)
        return super().load(pointer, dtype, lanes, mask, unchanging=unchanging)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        super().store(self.guarded(pointer, value.dtype, value.lanes, mask), value, mask)

    @cached_property
    def unheard(self) -> Value:
        return self.allocate(WORD)

    def limit(self, number: int, dtype: DType = INT64) -> Value:
        return super().load(self.offset(self.parameters[0], number, WORD), dtype, unchanging=True)

    def guarded(self, pointer: Value, dtype: DType, lanes: int, mask: Value | None) -> Value:
        base = base_of(pointer)
        if base.op in ("allocate", "symbol"):  # The maths' own memory
            return pointer
        assert base.op == "parameter", f"cannot tell which buffer a {base.op} points into"
        number, size = base.attribute - 1, dtype.itemsize
        first = last = self.bitcast(pointer, INT64) - self.bitcast(base, INT64)
        if pointer.lanes == 1 and mask is None:
            last += (lanes - 1) * size
        elif pointer.lanes == 1 and lanes > 1:
            first = last = first + self.constant(tuple(range(0, lanes * size, size)), INT64, lanes)
        is_outside = (first < 0) | (last > self.limit(_SIZES + number) - size)
        strays = self.any(is_outside if mask is None else is_outside & mask)
        report = self.limit(_REPORT_ADDRESS, POINTER)
        # A branch for each access would make LLVM much slower.
        code = self.limit(_FIRST_NUMBER) + number
        super().store(self.select(strays, report, self.unheard), code)
        return self.select(strays, self.offset(report, _HARMLESS_OFFSET), pointer)


class _GuardedFunctions(StageFunctions):
    kernel_type = _GuardedKernel


class _CheckedFrame(CanaryFrame):
    writer: CheckedWriter

    def run_step(self, step: Step) -> None:
        for buffer in self.writer.births.get(step, ()):
            arguments = self.address(buffer), self.k.constant(_POISON, INT32), self.size(buffer)
            self.k.call("memset", *arguments, result=POINTER)
        super().run_step(step)

    def generate(self, stage: Stage, ahead: Sequence[tuple[Value, int]]) -> None:
        pointers = self.pointers_of(stage)
        words = [len(self.writer.faults), *map(self.size, pointers)]
        for buffer in pointers:
            self.writer.new_fault(stage, f"reached outside {buffer}")
        limits = self.table([self.address(REPORT), *map(self.k.constant, words)])
        given = {_LIMITS: limits, **pointers}
        self.writer.stages.call(self.k, stage, given, self.arguments, ahead, self.repeats)


class CheckedWriter(CanaryWriter):
    functions_type = _GuardedFunctions

    def __init__(self, program: Program, target: Target) -> None:
        self.births = _births(program.steps)
        super().__init__(program, target)

    def new_frame(self, k: Kernel, pointers: Value, arena: Value, fuel: Variable | None) -> Frame:
        return _CheckedFrame(self, k, pointers, arena, fuel)


def _births(steps: Sequence[Step]) -> dict[Step, list[Buffer]]:
    """The buffers that each step is the first to write: of the program's, or of a tile's own."""
    chains = [step for step in all_steps(steps) if isinstance(step, Chain)]
    private = private_buffers(chains)
    own = [x for step in steps for x in step.writes if x.role in (Role.TEMPORARY, Role.RESULT)]
    shared = {x for x in own if x not in private and not x.overwrites}
    births = {}
    for block, unborn in [(steps, shared), *[(x.blocks[-1], set(x.private)) for x in chains]]:
        for step in block:
            births[step] = [x for x in step.writes if x in unborn and x.nbytes]
            unborn.difference_update(step.writes)
    return births
