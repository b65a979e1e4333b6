"""Checks the machine code's own writes, with canary bytes on both sides of every buffer.

A check of addresses in the IR cannot see a store that LLVM makes wider than it was asked to.
Canaries can, and they leave the stages' functions exactly as a user gets them.

A fault only leaves a report, so a worker thread never fails. The program raises at the end of the
block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tracer.core.dtypes import INT32, INT64, UINT8, DType
from tracer.core.errors import InvalidIRError
from tracer.core.graph import NumpyArray, Type

from ...codegen.builder import Kernel, Variable
from ...codegen.host import Target
from ...codegen.kernel_ir import POINTER, Listener, Value, base_of
from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import (
    Callback,
    Control,
    HostCall,
    NativeCall,
    Program,
    Step,
    all_steps,
    own_buffers,
)
from ...passes.plan_memory import ALIGNMENT, aligned, plan_arena
from ...runtime.routine import WORD
from ..schedule.chains import Chain
from .functions import StageFunctions
from .program import Frame, ProgramWriter, private_buffers

# A stray write is likely to hold zeros or a sign's ones, so the canary is neither.
CANARY = 0xA5
CANARY_BYTES = ALIGNMENT
REPORT = Buffer((256,), INT64)
"""Its first word is the number of a fault, or -1. The checking mode sends strays to the rest."""


class CanaryFrame(Frame):
    writer: CanaryWriter

    def run_here(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.run_step(step)
        if self.task is None:
            with self.k.when(self.scalar(REPORT) >= 0, rarely=True):
                self.call_host(self.writer.complaint)

    def run_step(self, step: Step) -> None:
        k, writer = self.k, self.writer
        if step is writer.first_step:
            k.store(self.address(REPORT), k.constant(-1))
            for donor in filter(None, [result.overwrites for result in writer.results]):
                self.copy(self.address(donor), self.given_address(donor), donor)
        elif step is writer.last_step:
            for result in writer.results:
                self.copy(self.given_address(result), self.address(result), result)
        # The arena's memory is used again, so the canaries are laid afresh for each step. Those
        # that threads share are laid before the chain, or one thread might mend another's damage.
        written = step.writes if isinstance(step, Stage | NativeCall | Chain) else []
        for buffer in written:
            if (buffer in writer.private) == (self.task is not None):
                k.call(writer.lay_canaries, self.address(buffer), self.size(buffer))
        super().run_here([step])
        for buffer in [] if isinstance(step, Chain) else written:
            fault = self.address(REPORT), writer.new_fault(step, f"wrote outside {buffer}")
            k.call(writer.check_canaries, self.address(buffer), self.size(buffer), *fault)

    def copy(self, target: Value, source: Value, buffer: Buffer) -> None:
        self.k.call("memcpy", target, source, buffer.nbytes, result=POINTER)

    def size(self, buffer: Buffer) -> int:
        """Return a buffer's bytes. Of a private one, the last tile may use less than there is."""
        sizes = self.tile[0].private_bytes if self.tile else {}
        return sizes.get(buffer, buffer.nbytes)


class CanaryWriter(ProgramWriter):
    """Writes a program with canaries, and adds to `program` the callback that reports a fault.

    The caller's arrays have no room for canaries. So the results, and the donated inputs that they
    overwrite, are worked on in the arena, and copied in at the start and out at the end.
    """

    def __init__(self, program: Program, target: Target, listener: Listener | None = None) -> None:
        self.faults: list[tuple[Step, str]] = []
        """What each number in a report stands for."""
        self.complaint = HostCall(number=len(program.callbacks), arrays=[REPORT])
        program.callbacks.append(Callback(partial(_complain, self.faults), [Type((), INT64)], []))
        self.results, self.private = program.results, private_buffers(program.steps)
        self.first_step, self.last_step = Control(results=[REPORT]), Control(operands=[REPORT])
        steps = [self.first_step, *program.steps, self.last_step]
        super().__init__(replace(program, steps=steps), target, listener)

    def new_frame(self, k: Kernel, pointers: Value, arena: Value, fuel: Variable | None) -> Frame:
        return CanaryFrame(self, k, pointers, arena, fuel)

    def new_fault(self, step: Step, description: str) -> int:
        self.faults.append((step, description))
        return len(self.faults) - 1

    def lay_out_arena(
        self, steps: Sequence[Step], moving: Mapping[Buffer, Sequence[Buffer]]
    ) -> tuple[dict[Buffer, int], int]:
        used = [x for step in all_steps(steps) for x in own_buffers(step) if x not in self.private]
        sizes = {x: x.nbytes for x in used if x.role is Role.TEMPORARY}
        offsets, end = plan_arena(steps, sizes, moving, CANARY_BYTES)
        for result in self.results:
            offsets[result] = offsets[result.storage] = end + CANARY_BYTES
            end += aligned(result.nbytes) + 2 * CANARY_BYTES
        return offsets, end

    def lay_out_scratch(self, chain: Chain) -> tuple[dict[Buffer, int], int]:
        return plan_arena(chain.blocks[-1], chain.private_bytes, margin=CANARY_BYTES)

    @cached_property
    def lay_canaries(self) -> str:
        """The name of a function that takes a buffer's address and its bytes."""
        k = Kernel(self.module, "lay_canaries", [POINTER, INT64])
        for place in _sides(k):
            k.store(place, k.constant(CANARY, UINT8, CANARY_BYTES))
        return k.function.name

    @cached_property
    def check_canaries(self) -> str:
        """The name of a function that also takes the report, and the number to leave in it."""
        k = Kernel(self.module, "check_canaries", [POINTER, INT64, POINTER, INT64])
        report, number = k.parameters[2:]
        before, after = (k.load(x, UINT8, CANARY_BYTES).differs(CANARY) for x in _sides(k))
        with k.when(k.any(before | after) & (k.load(report, INT64) < 0)):
            k.store(report, number)
        return k.function.name


def _sides(k: Kernel) -> tuple[Value, Value]:
    start, nbytes = k.parameters[:2]
    return k.offset(start, -CANARY_BYTES), k.offset(start, nbytes)


def _complain(faults: Sequence[tuple[Step, str]], number: NumpyArray) -> None:
    step, description = faults[int(number)]
    kind, text = ("routine", step.job.symbol) if isinstance(step, NativeCall) else ("stage", step)
    raise InvalidIRError(f"This {kind} {description}, which is a bug in tracer:\n{text}")


# The checking mode's code, which poisons memory before use and bounds-checks every access.
#
# An access that would leave its buffer goes to a harmless place instead, and leaves a report as a
# damaged canary does.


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
