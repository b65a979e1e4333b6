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
    USUAL_TRIPS,
    Branch,
    HostCall,
    NativeCall,
    Program,
    Repeat,
    Step,
    While,
    all_steps,
    own_buffers,
)
from ...passes.collapse_loops import flatten
from ...passes.plan_memory import aligned, plan_arena
from ...runtime import host_calls, mpi
from ...runtime.executable import ENTRY
from ...runtime.routine import WORD
from .. import cost_model
from ..runtime import jobs
from ..schedule import k_blocking
from ..schedule.chains import Chain, Prefetch
from ..schedule.double_buffering import Swap, swapped_groups
from ..schedule.outlining import TINY_WORK, Parts, generalised, is_tiny
from ..schedule.register_tiles import scalar_schedule
from . import nest
from .functions import LONG_WORK, WORK_BETWEEN_POLLS, PollingFunctions, StageFunctions

_STEPS_IN_A_BASIC_BLOCK = 100
# What a task is given, before the counters of the loops around it
_POINTERS, _ARENA, _ARGUMENTS = range(3)


class ProgramWriter:
    """Makes `module`, whose entry is as `Executable` describes."""

    functions_type = StageFunctions

    def __init__(self, program: Program, target: Target, listener: Listener | None = None) -> None:
        self.target = target
        self.module = Module(has_fma=target.has_fma, has_scaling=target.has_avx512)
        self.module.listener = listener
        self.stages = self.functions_type(self.module, target)
        self.long_stages = PollingFunctions(self.stages)
        self.work = cost_model.total_work(program.steps, target)
        self.polls = self.work > LONG_WORK
        inputs, results = len(program.inputs), len(program.results)
        self.first_pointer = {Role.INPUT: 0, Role.RESULT: inputs, Role.CONSTANT: inputs + results}
        self.first_callback = inputs + results + len(program.constants)
        self.state_pointer = self.first_callback + len(program.callbacks)
        self.parts = Parts(program.steps)
        moving = swapped_groups(program.steps)
        self.offsets, self.arena_bytes = self.lay_out_arena(program.steps, moving)
        self.places = {x: self.arena_bytes + number * WORD for number, x in enumerate(moving)}
        """Where in the arena the present address is kept of each buffer that is swapped."""
        self.arena_bytes += aligned(len(moving) * WORD)
        self.scratch_bytes = 0
        k = Kernel(self.module, ENTRY, [POINTER, POINTER], INT64, exported=True)
        pointers, arena = k.parameters
        for buffer, place in self.places.items():
            k.store(k.offset(arena, place), k.offset(arena, self.offsets[buffer]))
        frame = self.new_frame(k, pointers, arena, _new_fuel(k, self.polls))
        harmless = list(itertools.takewhile(_keeps_arguments, program.steps))
        frame.run(harmless)
        if overwriting := program.steps[len(harmless) :]:
            k.store(frame.state(host_calls.IS_COMMITTED), k.constant(1))
            frame.run(overwriting)
        k.finish(0)

    def new_frame(self, k: Kernel, pointers: Value, arena: Value, fuel: Variable | None) -> Frame:
        return Frame(self, k, pointers, arena, fuel)

    def lay_out_arena(
        self, steps: Sequence[Step], moving: Mapping[Buffer, Sequence[Buffer]]
    ) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each buffer that lies in the arena, and the bytes of them all."""
        return plan_arena(steps, _in_arena(steps, self.parts), moving)

    def lay_out_scratch(self, chain: Chain) -> tuple[dict[Buffer, int], int]:
        """Return the offset of each private buffer in a thread's scratch, and their bytes."""
        return plan_arena(chain.blocks[-1], chain.private_bytes)

    def watch(
        self, steps: Sequence[Step], k: Kernel, task: tuple[Value, Value] | None
    ) -> Iterable[Step]:
        """The steps, as they are to be generated. A subclass may put code around each."""
        return steps


def _new_fuel(k: Kernel, polls: bool) -> Variable | None:
    return k.variable(WORK_BETWEEN_POLLS) if polls else None


def _keeps_arguments(step: Step) -> bool:
    return not any(buffer.role is Role.RESULT and buffer.overwrites for buffer in step.writes)


def private_buffers(steps: Sequence[Step]) -> set[Buffer]:
    """Return the buffers of which each thread holds one tile."""
    return {x for step in all_steps(steps) if isinstance(step, Chain) for x in step.private}


def _in_arena(steps: Sequence[Step], parts: Parts) -> dict[Buffer, int]:
    """The size of each temporary that is not a thread's own, nor small enough for registers."""
    chains = [step for step in all_steps(steps) if isinstance(step, Chain)]
    private = private_buffers(chains)
    needed = [buffer for chain in chains for buffer in (*chain.reads, *chain.writes)]
    needed += parts.shared_buffers(steps)
    for step in all_steps(steps):
        is_call = isinstance(step, Swap) or (isinstance(step, Stage) and not is_tiny(step))
        needed += [x for x in own_buffers(step) if is_call or x.nbytes > TINY_WORK * WORD]
    return {x: x.nbytes for x in needed if x.role is Role.TEMPORARY and x not in private}


@dataclass
class Frame:
    """Generates steps inside one function: the entry, a part, or a chain's task."""

    writer: ProgramWriter
    k: Kernel
    pointers: Value
    arena: Value
    fuel: Variable | None
    """The work that is left before the next look for signals."""
    arguments: Mapping[str, Value] = field(default_factory=dict)
    addresses: dict[Buffer, Value] = field(default_factory=dict)
    repeats: float = 1
    """About how often the code being generated runs in a call."""
    tile: tuple[Chain, int] | None = None
    """In a task, its chain and the size of the tile."""
    prefetches: Mapping[Stage, Sequence[Prefetch]] = field(default_factory=dict)
    task: tuple[Value, Value] | None = None
    """In a task, the numbers of its thread and its chunk."""
    inlines: bool = True
    """Whether a tiny stage is written out in this function."""

    def pointer(self, number: int) -> Value:
        return self.k.load(self.k.offset(self.pointers, number, WORD), POINTER, unchanging=True)

    def state(self, word: int) -> Value:
        """Give the address of a word of the call's state."""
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
        for first, part in itertools.groupby(steps, self.writer.parts.first_of.get):
            (self.run_here if first is None else self.run_part)(list(part))

    def run_part(self, steps: Sequence[Step]) -> None:
        """Run steps in a function of their own, which is lent the fuel and gives a status."""
        tank = self.table([self.fuel.get()]) if self.fuel else self.k.constant(0, POINTER)
        given = [self.pointers, self.arena, tank, *self.arguments.values()]
        module = self.writer.module
        k = Kernel(module, f"part{len(module.functions)}", [x.dtype for x in given], INT64)
        pointers, arena, lent, *arguments = k.parameters
        frame = self.writer.new_frame(
            k, pointers, arena, self.fuel and k.variable(k.load(lent, INT64))
        )
        frame.arguments = dict(zip(self.arguments, arguments, strict=True))
        frame.repeats = self.repeats
        frame.run_here(steps)
        frame.poll(steps)
        if frame.fuel:
            k.store(lent, frame.fuel.get())
        k.finish(0)
        module.announce(k.function)
        self.stop_on(self.k.call(k.function.name, *given, result=INT64))
        if self.fuel:
            self.fuel.set(self.k.load(tank, INT64))

    def run_here(self, steps: Sequence[Step]) -> None:
        k, unpolled = self.k, 0.0
        for number, step in enumerate(self.writer.watch(steps, k, self.task), 1):
            if number % _STEPS_IN_A_BASIC_BLOCK == 0:
                self.end_basic_block()
            match step:
                case Stage():
                    self.run_stage(step)
                case Chain():
                    self.run_chain(step)
                case Repeat(blocks=[body]):
                    inner = replace(self, repeats=self.repeats * step.count)
                    with k.loop(step.count) as turn:
                        inner.arguments = {**self.arguments, step.counter: turn}
                        inner.run(body)
                        self.poll(body)
                case While(blocks=[test, body]):
                    inner = replace(self, repeats=self.repeats * USUAL_TRIPS)
                    with k.forever():
                        inner.run(test)
                        k.leave_if(~self.scalar(step.operands[0]))
                        inner.run(body)
                        self.poll([*test, *body])
                case Swap():
                    self.swap(*step.results)
                case Branch():
                    self.run_branch(step)
                case Exchange():
                    self.exchange(step)
                case HostCall():
                    self.call_host(step)
                case NativeCall():
                    self.run_job(step)
            if self.fuel and isinstance(step, Stage | Chain | NativeCall):
                share = self.tile[1] / self.tile[0].extent if self.tile else 1
                unpolled += share * cost_model.total_work([step], self.writer.target)
                if unpolled > WORK_BETWEEN_POLLS:
                    unpolled = 0
                    self.stop_on(k.call("tracer_poll", result=INT64))

    def run_stage(self, stage: Stage) -> None:
        ahead, parts = [], self.writer.parts
        is_repetitive, is_shared = stage in parts.repetitive, stage in parts.first_of
        if self.tile is None:
            stage = flatten(stage, {})
        else:
            chain, size = self.tile
            for buffer, start, nbytes in self.prefetches.get(stage, ()):
                row = buffer.nbytes // chain.extent
                tile = self.k.offset(self.address(buffer), self.arguments["origin"], row)
                ahead.append((self.k.offset(tile, start), nbytes))
            stage = chain.flatten(stage, size)
        if is_shared or (is_repetitive and not is_tiny(stage)):
            stage, given = generalised(stage)
            values = {name: self.k.constant(*value) for name, value in given.items()}
            frame = replace(self, arguments={**self.arguments, **values}, inlines=False)
            frame.generate(stage, ahead)
        elif blocks := k_blocking.in_blocks(stage):
            for part, count in blocks:
                with self.k.loop(count) as turn:
                    arguments = {**self.arguments, k_blocking.BLOCK: turn}
                    frame = replace(self, arguments=arguments, repeats=self.repeats * count)
                    frame.generate(part, ())
                    self.poll([part])
        else:
            self.generate(stage, ahead)

    def pointers_of(self, stage: Stage) -> dict[Buffer, Value]:
        return {access.buffer: self.address(access.buffer) for access in stage.accesses}

    def generate(self, stage: Stage, ahead: Sequence[tuple[Value, int]]) -> None:
        pointers = self.pointers_of(stage)
        if self.inlines and is_tiny(stage):
            environment = Environment(pointers, self.arguments, frozenset())
            nest.generate(self.k, stage, scalar_schedule(stage), environment)
            return
        polls = self.writer.polls and cost_model.stage_work(stage, self.writer.target) > LONG_WORK
        functions = self.writer.long_stages if polls else self.writer.stages
        functions.call(self.k, stage, pointers, self.arguments, ahead, self.repeats)
        if polls:
            self.stop_if_interrupted()

    def end_basic_block(self) -> None:
        """LLVM's schedulers take quadratic time in straight-line code, so add a branch that is
        never taken: no address in the table has all of its bits set."""
        self.stop_on(self.k.convert(self.k.load(self.pointers, INT64).equals(-1), INT64))

    def run_branch(self, branch: Branch) -> None:
        index = self.k.convert(self.scalar(branch.operands[0]), INT64)
        frame = replace(self, repeats=0) if branch.is_check else self
        numbers = range(len(branch.blocks))
        self.k.switch(index, numbers, lambda n: frame.run(branch.blocks[n]), rarely=branch.is_check)

    def swap(self, a: Buffer, b: Buffer) -> None:
        for buffer, address in ((a, self.address(b)), (b, self.address(a))):
            self.k.store(self.k.offset(self.arena, self.writer.places[buffer]), address)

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
        if polls:
            self.k.call(
                "tracer_parallel_polling", self.k.symbol(task), context, chunks, result=INT64
            )
        elif chunks == 1:
            self.k.call(task, context, 0, 0)
        else:
            self.k.call("tracer_parallel", self.k.symbol(task), context, chunks)
        self.stop_if_interrupted()

    def stop_if_interrupted(self) -> None:
        """This must follow any function that may have polled, since it may have left its work."""
        self.stop_on(self.k.atomic("load", self.state(host_calls.IS_INTERRUPTED)))

    def stop_on(self, status: Value) -> None:
        with self.k.when(status.differs(0), rarely=True):
            self.k.finish(None if self.task else status)

    def poll(self, body: Sequence[Step], share: float = 1) -> None:
        """Charge for a turn of a loop, which does `share` of the body. Inner loops pay too."""
        if self.fuel is None:
            return
        k = self.k
        work = sum(cost_model.own_work(step, self.writer.target) for step in all_steps(body))
        self.fuel.set(self.fuel.get() - math.ceil(min(work * share + 1, 2**62)))
        with k.when(self.fuel.get() < 0, rarely=True):
            self.fuel.set(WORK_BETWEEN_POLLS)
            self.stop_on(k.call("tracer_poll", result=INT64))

    def run_chain(self, chain: Chain) -> None:
        context = self.table([self.pointers, self.arena, *self.arguments.values()])
        self.run_task(self.write_task(chain), context, chain.chunks)

    def write_task(self, chain: Chain) -> str:
        """A function that runs one chunk of a chain."""
        writer, (*starts, steps) = self.writer, chain.blocks
        k = Kernel(writer.module, f"chain{len(writer.module.functions)}", [POINTER, INT64, INT64])
        context, chunk, thread = k.parameters

        def given(number: int, dtype: DType) -> Value:
            return k.load(k.offset(context, number, WORD), dtype)

        pointers, arena = given(_POINTERS, POINTER), given(_ARENA, POINTER)
        frame = writer.new_frame(k, pointers, arena, _new_fuel(k, self.fuel is not None))
        frame.prefetches = chain.share_prefetching(writer.target)
        frame.task = thread, chunk
        outer = {name: given(n, INT64) for n, name in enumerate(self.arguments, _ARGUMENTS)}
        offsets, nbytes = writer.lay_out_scratch(chain)
        writer.scratch_bytes = max(writer.scratch_bytes, nbytes)
        scratch = k.offset(frame.arena, thread * nbytes + writer.arena_bytes)
        frame.addresses = {buffer: k.offset(scratch, at) for buffer, at in offsets.items()}

        def run_tile(number: Value, turn: Value, size: int, repeats: int) -> None:
            frame.poll(steps, size / chain.extent)
            replace(
                frame,
                arguments={**outer, "origin": number * chain.tile, "chunk": chunk, "turn": turn},
                repeats=self.repeats * repeats,
                tile=(chain, size),
            ).run(steps)

        for block in starts:
            replace(frame, arguments={"chunk": chunk}, repeats=self.repeats * chain.chunks).run(
                block
            )
        whole, rest = divmod(chain.extent, chain.tile)
        tiles = whole + bool(rest)
        first, end = chunk * tiles / chain.chunks, (chunk + 1) * tiles / chain.chunks
        count = k.select(end > whole, whole, end) - first
        with k.loop(count) as turn:
            run_tile(first + turn, turn, chain.tile, whole)
        if rest:
            with k.when(end > whole):
                run_tile(k.constant(whole), count, rest, 1)
        return k.function.name
