"""Generates the one native function that runs a program's steps, and those that it calls."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tracer.core.dtypes import INT64, DType

from ...codegen.builder import Kernel, Variable
from ...codegen.host import Target
from ...codegen.kernel_ir import POINTER, Listener, Module, Value
from ...codegen.points import Environment
from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.messages import Exchange
from ...loop_ir.stages import Stage
from ...loop_ir.steps import (
    Branch,
    HostCall,
    NativeCall,
    Program,
    Repeat,
    Step,
    While,
    all_steps,
    count_users,
    own_buffers,
)
from ...passes.plan_memory import aligned, plan_arena
from ...runtime import host_calls, mpi
from ...runtime.executable import ENTRY
from ...runtime.routine import WORD
from ..runtime import jobs
from ..schedule.chains import CHUNK, ORIGIN, TURN, Chain
from ..schedule.double_buffering import Swap, swapped_groups
from ..schedule.k_blocking import K_BLOCK
from ..schedule.schedules import LoopNest, Piece, Stream, scheduled_work
from ..schedule.work import total_work
from .functions import LONG_WORK, WORK_BETWEEN_POLLS, PollingKernel, write_function
from .nest import generate

# LLVM's schedulers take quadratic time in straight-line code.
_STEPS_IN_A_BASIC_BLOCK = 100
# A larger temporary never lies on the stack, however little of it is used.
_MOST_STACK_BYTES = 512
# What a task is given, before the counters of the loops around it
_POINTERS, _ARENA, _ARGUMENTS = range(3)


@dataclass
class Frame:
    """Generates steps inside one function: the entry, an outlined one, or a chain's task."""

    writer: ProgramWriter
    k: Kernel
    pointers: Value
    arena: Value
    fuel: Variable | None
    """The work that is left before the next look for signals."""
    arguments: Mapping[str, Value] = field(default_factory=dict)
    addresses: dict[Buffer, Value] = field(default_factory=dict)
    chain: Chain | None = None
    tile: int | None = None
    """In a tile of `chain`, its size."""
    task: tuple[Value, Value] | None = None
    """In a task, the numbers of its thread and its chunk."""

    def pointer(self, number: int) -> Value:
        return self.k.load(self.k.offset(self.pointers, number, WORD), POINTER, unchanging=True)

    def state(self, word: int) -> Value:
        """Return the address of a word of the call's state."""
        return self.k.offset(self.pointer(self.writer.state_pointer), word, WORD)

    def address(self, buffer: Buffer) -> Value:
        if buffer in self.addresses:
            return self.addresses[buffer]
        if buffer in self.writer.places:
            return self.k.load(self.k.offset(self.arena, self.writer.places[buffer]), POINTER)
        if buffer in self.writer.offsets:
            return self.k.offset(self.arena, self.writer.offsets[buffer])
        if buffer.role is Role.TEMPORARY:
            # Only tiny stages use it, so LLVM can keep its elements in registers.
            self.addresses[buffer] = self.k.allocate(buffer.nbytes)
            return self.addresses[buffer]
        return self.given_address(buffer)

    def given_address(self, buffer: Buffer) -> Value:
        """Return where the caller holds an input, a result or a constant."""
        return self.pointer(self.writer.first_pointer[buffer.role] + buffer.position)

    def scalar(self, buffer: Buffer) -> Value:
        return self.k.load(self.address(buffer), buffer.dtype)

    def run(self, steps: Sequence[Step]) -> None:
        for first, run in itertools.groupby(steps, self.writer.program.outlined.get):
            (self.run_here if first is None else self.run_outlined)(list(run))

    def run_outlined(self, steps: Sequence[Step]) -> None:
        """Run steps in a function of their own, which is lent the fuel and returns a status."""
        tank = self.table([self.fuel.get()]) if self.fuel else self.k.constant(0, POINTER)
        given = [self.pointers, self.arena, tank, *self.arguments.values()]
        module = self.writer.module
        k = Kernel(module, f"outlined{len(module.functions)}", [x.dtype for x in given], INT64)
        pointers, arena, lent, *arguments = k.parameters
        fuel = self.fuel and k.variable(k.load(lent, INT64))
        named = dict(zip(self.arguments, arguments, strict=True))
        frame = type(self)(self.writer, k, pointers, arena, fuel, named)
        frame.run_here(steps)
        frame.poll(_turn_work(steps))
        if fuel:
            k.store(lent, fuel.get())
        k.finish(0)
        module.announce(k.function)
        self.stop_on(self.k.call(k.function.name, *given, result=INT64))
        if self.fuel:
            self.fuel.set(self.k.load(tank, INT64))

    def run_here(self, steps: Sequence[Step]) -> None:
        """Write steps into this function, with a poll for signals after each long stretch."""
        k, unpolled = self.k, 0.0
        for number, step in enumerate(self.writer.watch(steps, k, self.task), 1):
            if number % _STEPS_IN_A_BASIC_BLOCK == 0:
                # This branch is never taken, since no address has all of its bits set.
                self.stop_on(k.convert(k.load(self.pointers, INT64).equals(-1), INT64))
            match step:
                case Stage():
                    self.run_stage(step)
                case Chain():
                    context = self.table([self.pointers, self.arena, *self.arguments.values()])
                    self.run_task(self.write_task(step), context, step.chunks)
                case Repeat(blocks=[body]):
                    with k.loop(step.count) as turn:
                        replace(self, arguments={**self.arguments, step.counter: turn}).run(body)
                        self.poll(_turn_work(body))
                case While(blocks=[test, body]):
                    with k.forever():
                        self.run(test)
                        k.leave_if(~self.scalar(step.operands[0]))
                        self.run(body)
                        self.poll(_turn_work([*test, *body]))
                case Swap(results=[a, b]):
                    for buffer, address in ((a, self.address(b)), (b, self.address(a))):
                        k.store(k.offset(self.arena, self.writer.places[buffer]), address)
                case Branch():
                    self.run_branch(step)
                case Exchange():
                    self.exchange(step)
                case HostCall():
                    self.call_host(step)
                case NativeCall():
                    self.run_job(step)
            if self.fuel and isinstance(step, Stage | Chain | NativeCall):
                share = self.tile / self.chain.extent if self.chain and self.tile else 1
                unpolled += share * total_work([step], scheduled_work)
                if unpolled > WORK_BETWEEN_POLLS:
                    unpolled = 0
                    self.stop_on(k.call("tracer_poll", result=INT64))

    def run_stage(self, stage: Stage) -> None:
        """Run the pieces of a stage's schedule that are for the present size of tile."""
        for piece in stage.schedule.pieces:
            if piece.tile != self.tile:
                continue
            if not piece.k_blocks:
                given = (piece.parameters or {}).items()
                self.run_piece(piece, {name: self.k.constant(*value) for name, value in given})
                continue
            with self.k.loop(piece.k_blocks) as turn:
                self.run_piece(piece, {K_BLOCK: turn})
                self.poll(piece.nest.work)

    def run_piece(self, piece: Piece, arguments: Mapping[str, Value]) -> None:
        if piece.is_inlined:
            pointers = {buffer: self.address(buffer) for buffer in piece.stage.buffers}
            generate(self.k, piece.nest, Environment(pointers, self.arguments, frozenset()))
        elif self.writer.polls and piece.nest.work > LONG_WORK:
            self.call_piece(piece, arguments, PollingKernel)
            self.stop_if_interrupted()
        else:
            self.call_piece(piece, arguments, Kernel)

    def call_piece(
        self, piece: Piece, arguments: Mapping[str, Value], kind: type[Kernel], *extra: Value
    ) -> None:
        """Call a piece's function, and write that if it is new. `extra` parameters come first."""
        ahead = [self.stream_start(stream) for stream in piece.streams]
        arguments, names = {**self.arguments, **arguments}, self.writer.function_names
        given = [*extra, *map(self.address, piece.stage.buffers)]
        given += [*[arguments[name] for name in piece.stage.arguments], *ahead]
        if piece.nest not in names:
            names[piece.nest] = f"stage{len(names)}"
            k = kind(self.writer.module, names[piece.nest], [value.dtype for value in given])
            write_function(k, piece, k.parameters[len(extra) :])
        self.k.call(names[piece.nest], *given)

    def stream_start(self, stream: Stream) -> Value:
        assert self.chain
        row = stream.buffer.nbytes // self.chain.extent
        tile = self.k.offset(self.address(stream.buffer), self.arguments[ORIGIN], row)
        return self.k.offset(tile, stream.start)

    def run_branch(self, branch: Branch) -> None:
        k, blocks = self.k, branch.blocks
        index = k.convert(self.scalar(branch.operands[0]), INT64)
        k.switch(index, range(len(blocks)), lambda n: self.run(blocks[n]), rarely=branch.is_check)

    def table(self, values: Sequence[Value]) -> Value:
        table = self.k.allocate(len(values) * WORD)
        for number, value in enumerate(values):
            self.k.store(self.k.offset(table, number, WORD), value)
        return table

    def exchange(self, step: Exchange) -> None:
        addresses, details = map(self.address, step.arrays), mpi.arguments(step.message)
        status = self.k.call(mpi.NAME, *addresses, *details, result=INT64)
        with self.k.when(status.differs(0), rarely=True):
            self.call_host(step, [self.table([status])])

    def call_host(self, call: HostCall, addresses: Sequence[Value] = ()) -> None:
        state = self.pointer(self.writer.state_pointer)
        entry = self.pointer(self.writer.first_callback + call.number)
        arrays = self.table(addresses or [self.address(buffer) for buffer in call.arrays])
        self.stop_on(self.k.call("tracer_host_call", state, entry, arrays, result=INT64))

    def run_job(self, call: NativeCall) -> None:
        *buffers, workspace = *call.operands, *call.results
        arrays = [(self.address(buffer), buffer.nbytes) for buffer in buffers]
        words = jobs.context_of(call.job, self.address(workspace), arrays)
        context = self.table([self.k.cast(word) for word in words])
        self.run_task(call.job.symbol, context, jobs.chunks_of(call.job), jobs.is_long(call.job))

    def run_task(self, task: str, context: Value, chunks: int, polls: bool = False) -> None:
        k = self.k
        if polls:
            k.call("tracer_parallel_polling", k.symbol(task), context, chunks, result=INT64)
        elif chunks == 1:
            k.call(task, context, 0, 0)
        else:
            k.call("tracer_parallel", k.symbol(task), context, chunks)
        self.stop_if_interrupted()

    def stop_if_interrupted(self) -> None:
        """Stop after a function that may have polled, if it has left its work undone."""
        self.stop_on(self.k.atomic("load", self.state(host_calls.IS_INTERRUPTED)))

    def stop_on(self, status: Value) -> None:
        with self.k.when(status.differs(0), rarely=True):
            self.k.finish(None if self.task else status)

    def poll(self, work: float) -> None:
        """Charge the fuel for some work, and look for signals if it has run out."""
        if self.fuel:
            self.fuel.set(self.fuel.get() - math.ceil(min(work + 1, 2**62)))
            with self.k.when(self.fuel.get() < 0, rarely=True):
                self.fuel.set(WORK_BETWEEN_POLLS)
                self.stop_on(self.k.call("tracer_poll", result=INT64))

    def write_task(self, chain: Chain) -> str:
        """Write a function that runs one chunk of a chain, and return its name."""
        writer, (*starts, steps) = self.writer, chain.blocks
        k = Kernel(writer.module, f"chain{len(writer.module.functions)}", [POINTER, INT64, INT64])
        context, chunk, thread = k.parameters

        def given(number: int, dtype: DType) -> Value:
            return k.load(k.offset(context, number, WORD), dtype)

        pointers, arena = given(_POINTERS, POINTER), given(_ARENA, POINTER)
        frame = type(self)(writer, k, pointers, arena, writer.new_fuel(k), task=(thread, chunk))
        outer = {name: given(n, INT64) for n, name in enumerate(self.arguments, _ARGUMENTS)}
        offsets, nbytes = plan_arena(steps, chain.private_bytes, margin=writer.margin)
        writer.scratch_bytes = max(writer.scratch_bytes, nbytes)
        scratch = k.offset(frame.arena, thread * nbytes + writer.arena_bytes)
        frame.addresses = {buffer: k.offset(scratch, at) for buffer, at in offsets.items()}

        def run_tile(number: Value, turn: Value, size: int) -> None:
            frame.poll(_turn_work(steps) * (size / chain.extent))
            arguments = {**outer, ORIGIN: number * chain.tile, CHUNK: chunk, TURN: turn}
            replace(frame, arguments=arguments, chain=chain, tile=size).run(steps)

        for block in starts:
            replace(frame, arguments={CHUNK: chunk}).run(block)
        whole, rest = divmod(chain.extent, chain.tile)
        tiles = whole + bool(rest)
        first, end = chunk * tiles / chain.chunks, (chunk + 1) * tiles / chain.chunks
        count = k.select(end > whole, whole, end) - first
        with k.loop(count) as turn:
            run_tile(first + turn, turn, chain.tile)
        if rest:
            with k.when(end > whole):
                run_tile(k.constant(whole), count, rest)
        return k.function.name


class ProgramWriter:
    """Makes `module`, whose entry is as `Executable` describes."""

    frame_type = Frame
    margin = 0
    """The bytes that each buffer has to itself on both sides."""

    def __init__(self, program: Program, target: Target, listener: Listener | None = None) -> None:
        self.program = program
        self.module = Module(has_fma=target.has_fma, has_scaling=target.has_avx512)
        self.module.listener = listener
        self.function_names: dict[LoopNest, str] = {}
        self.work = total_work(program.steps, scheduled_work)
        self.polls = self.work > LONG_WORK
        inputs, results = len(program.inputs), len(program.results)
        self.first_pointer = {Role.INPUT: 0, Role.RESULT: inputs, Role.CONSTANT: inputs + results}
        self.first_callback = inputs + results + len(program.constants)
        self.state_pointer = self.first_callback + len(program.callbacks)
        moving = swapped_groups(program.steps)
        self.offsets, self.arena_bytes = self.lay_out_arena(moving)
        self.places = {x: self.arena_bytes + number * WORD for number, x in enumerate(moving)}
        """Where in the arena the present address is kept of each buffer that is swapped."""
        self.arena_bytes += aligned(len(moving) * WORD)
        self.scratch_bytes = 0
        k = Kernel(self.module, ENTRY, [POINTER, POINTER], INT64, exported=True)
        pointers, arena = k.parameters
        for buffer, place in self.places.items():
            k.store(k.offset(arena, place), k.offset(arena, self.offsets[buffer]))
        frame = self.frame_type(self, k, pointers, arena, self.new_fuel(k))
        harmless = list(itertools.takewhile(_keeps_arguments, program.steps))
        frame.run(harmless)
        if overwriting := program.steps[len(harmless) :]:
            k.store(frame.state(host_calls.IS_COMMITTED), k.constant(1))
            frame.run(overwriting)
        k.finish(0)

    def new_fuel(self, k: Kernel) -> Variable | None:
        return k.variable(WORK_BETWEEN_POLLS) if self.polls else None

    def lay_out_arena(self, moving: Mapping[Buffer, list[Buffer]]) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each buffer that lies in the arena, and the bytes of them all."""
        return plan_arena(self.program.steps, _in_arena(self.program), moving)

    def watch(
        self, steps: Sequence[Step], k: Kernel, task: tuple[Value, Value] | None
    ) -> Iterable[Step]:
        """Return the steps that are to be generated. A subclass may put code around each."""
        return steps


def _keeps_arguments(step: Step) -> bool:
    return not any(buffer.role is Role.RESULT and buffer.overwrites for buffer in step.writes)


def private_buffers(steps: Sequence[Step]) -> set[Buffer]:
    """Return the buffers of which each thread holds one tile."""
    return {x for step in all_steps(steps) if isinstance(step, Chain) for x in step.private}


def _in_arena(program: Program) -> dict[Buffer, int]:
    """Return the size of each temporary that is not a thread's own, nor fit for registers."""
    needed = []
    users = count_users(program.steps) if program.outlined else {}
    for step in program.outlined:  # What it shares may pass from one function to another.
        needed += [x for x, count in count_users([step]).items() if count < users[x] and x.nbytes]
    for step in all_steps(program.steps):
        is_call = isinstance(step, Swap) or (isinstance(step, Stage) and not step.schedule.is_tiny)
        needed += [x for x in own_buffers(step) if is_call or x.nbytes > _MOST_STACK_BYTES]
        needed += [*step.reads, *step.writes] if isinstance(step, Chain) else []
    private = private_buffers(program.steps)
    return {x: x.nbytes for x in needed if x.role is Role.TEMPORARY and x not in private}


def _turn_work(body: Sequence[Step]) -> float:
    """Return the work of a loop's turn, in which an inner loop's counts once, as it pays too."""
    return total_work(
        [x for x in all_steps(body) if isinstance(x, Stage | NativeCall)], scheduled_work
    )
