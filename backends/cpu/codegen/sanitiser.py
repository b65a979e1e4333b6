"""The sanitiser: canaries round every buffer, and in the checking mode poison and bounds checks.

A check of addresses in the IR cannot see a store that LLVM makes wider than it was asked to.
Canaries can, and they leave the stages' functions exactly as a user gets them. With bounds checks,
an access that would leave its buffer goes to a harmless place instead.

A fault only leaves a report, so a worker thread never fails. The program raises after the block.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tracer.core.dtypes import INT32, INT64, UINT8, DType
from tracer.core.errors import InvalidIRError
from tracer.core.graph import NumpyArray, Type

from ...codegen.builder import Kernel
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
from ..schedule.schedules import Piece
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
        """Run a step between laying and checking the canaries of what it writes."""
        k, writer, results = self.k, self.writer, self.writer.program.results
        if step is writer.first_step:
            k.store(self.address(REPORT), k.constant(-1))
            for donor in filter(None, [result.overwrites for result in results]):
                self.copy(self.address(donor), self.given_address(donor), donor)
        elif step is writer.last_step:
            for result in results:
                self.copy(self.given_address(result), self.address(result), result)
        # The arena's memory is used again, so the canaries are laid afresh for each step. Those
        # that threads share are laid before the chain, or one thread might mend another's damage.
        written = step.writes if isinstance(step, Stage | NativeCall | Chain) else []
        for buffer in written:
            if (buffer in writer.private) == (self.task is not None):
                k.call(writer.lay_canaries, self.address(buffer), self.size(buffer))
        super().run_here([step])
        for buffer in [] if isinstance(step, Chain) else written:
            fault = self.address(REPORT), len(writer.faults)
            writer.faults.append((step, f"wrote outside {buffer}"))
            k.call(writer.check_canaries, self.address(buffer), self.size(buffer), *fault)

    def copy(self, target: Value, source: Value, buffer: Buffer) -> None:
        self.k.call("memcpy", target, source, buffer.nbytes, result=POINTER)

    def size(self, buffer: Buffer) -> int:
        """Return a buffer's bytes. Of a private one, the last tile may use less than there is."""
        sizes = self.chain.private_bytes if self.chain else {}
        return sizes.get(buffer, buffer.nbytes)


class CanaryWriter(ProgramWriter):
    """Writes a program with canaries, and adds to `program` the callback that reports a fault.

    The caller's arrays have no room for canaries. So the results, and the donated inputs that they
    overwrite, are worked on in the arena, and copied in at the start and out at the end.
    """

    frame_type = CanaryFrame
    margin = CANARY_BYTES

    def __init__(self, program: Program, target: Target, listener: Listener | None = None) -> None:
        self.faults: list[tuple[Step, str]] = []
        """What each number in a report stands for."""
        self.complaint = HostCall(number=len(program.callbacks), arrays=[REPORT])
        program.callbacks.append(Callback(partial(_complain, self.faults), [Type((), INT64)], []))
        self.private = private_buffers(program.steps)
        self.first_step, self.last_step = Control(results=[REPORT]), Control(operands=[REPORT])
        steps = [self.first_step, *program.steps, self.last_step]
        super().__init__(replace(program, steps=steps), target, listener)

    def lay_out_arena(self, moving: Mapping[Buffer, list[Buffer]]) -> tuple[dict[Buffer, int], int]:
        steps = self.program.steps
        used = [x for step in all_steps(steps) for x in own_buffers(step) if x not in self.private]
        sizes = {x: x.nbytes for x in used if x.role is Role.TEMPORARY}
        offsets, end = plan_arena(steps, sizes, moving, CANARY_BYTES)
        for result in self.program.results:
            offsets[result] = offsets[result.storage] = end + CANARY_BYTES
            end += aligned(result.nbytes) + 2 * CANARY_BYTES
        return offsets, end

    @cached_property
    def lay_canaries(self) -> str:
        """Name a function that lays canaries round a buffer, given its address and its bytes."""
        k = Kernel(self.module, "lay_canaries", [POINTER, INT64])
        for place in _sides(k):
            k.store(place, k.constant(CANARY, UINT8, CANARY_BYTES))
        return k.function.name

    @cached_property
    def check_canaries(self) -> str:
        """Name a function that checks a buffer's canaries, and leaves a number in the report."""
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


# These bytes make a NaN of a float, and -1 of an integer.
_POISON = 0xFF
# A stage's first parameter is a table of these words, and then of each buffer's bytes.
_REPORT_ADDRESS, _FIRST_NUMBER, _SIZES = range(3)
_HARMLESS_OFFSET = 64


class _GuardedKernel(Kernel):
    """A stage's function, in which every load and store is checked against its buffer."""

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
        """Return the pointer, or a harmless one and leave a report if the access would stray."""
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


class _CheckedFrame(CanaryFrame):
    writer: CheckedWriter

    def run_step(self, step: Step) -> None:
        for buffer in self.writer.births.get(step, ()):
            arguments = self.address(buffer), self.k.constant(_POISON, INT32), self.size(buffer)
            self.k.call("memset", *arguments, result=POINTER)
        super().run_step(step)

    def run_piece(self, piece: Piece, arguments: Mapping[str, Value]) -> None:
        """Call a bounds-checked function, even for a piece that would be inlined."""
        words = [len(self.writer.faults), *map(self.size, piece.stage.buffers)]
        self.writer.faults += [(piece.stage, f"reached outside {x}") for x in piece.stage.buffers]
        limits = self.table([self.address(REPORT), *map(self.k.constant, words)])
        self.call_piece(piece, arguments, _GuardedKernel, limits)


class CheckedWriter(CanaryWriter):
    """Writes a program that also poisons memory before its first use, and checks every access."""

    frame_type = _CheckedFrame

    def __init__(self, program: Program, target: Target) -> None:
        self.births = _births(program.steps)
        super().__init__(program, target)


def _births(steps: Sequence[Step]) -> dict[Step, list[Buffer]]:
    """Return the buffers that each step is the first to write, in the program or in a tile."""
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
