"""Generates a kernel for each grid of a scheduled program, and the steps that launch them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from tracer.core.dtypes import BOOL, INT32, INT64

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Module, Value
from ...codegen.points import Environment
from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Branch, HostCall, Program, Repeat, Step, While, all_stages, all_steps
from .. import ir
from ..target import THREADS, Target
from .blocks import BlockKernel
from .matmul import generate_matmul
from .nest import Limit, generate_nest, index_type
from .ptx import llvm_text

_WORD = INT64.itemsize


class KernelWriter:
    def __init__(
        self, program: Program, target: Target, offsets: Mapping[Buffer, int], arena_bytes: int
    ) -> None:
        self.target, self.offsets, self.arena_bytes = target, offsets, arena_bytes
        # Where each kind of address begins in the table
        counts = len(program.inputs), len(program.results), len(program.constants)
        roles = Role.INPUT, Role.RESULT, Role.CONSTANT, Role.TEMPORARY
        self.first_entries = dict(zip(roles, itertools.accumulate(counts, initial=0), strict=True))
        self._module = Module()
        self._residents: dict[str, int] = {}
        self.host_steps = list(self._host_steps(program.steps, {}))

    def llvm_ir(self) -> str:
        return llvm_text(self._module, self._residents)

    def _host_steps(self, steps: Sequence[Step], counters: Mapping[str, Buffer]) -> Iterator[Step]:
        """Yield the steps with launches for their grids, and no more than the host must know.
        `counters` hold the turns of the loops around them."""

        def inside(block: Sequence[Step], **more: Buffer) -> list[Step]:
            return list(self._host_steps(block, {**counters, **more}))

        def located(buffers: Sequence[Buffer]) -> list[Buffer]:
            return [ir.ArenaBuffer(x.shape, x.dtype, offset=self.offsets[x]) for x in buffers]

        for step in steps:
            match step:
                case ir.Grid():
                    yield self._write(step, counters)
                case ir.Verification():
                    yield ir.Verification()
                case ir.CountedRepeat(blocks=[[first, *others]], counter=name):
                    body = inside([first], **{name: step.results[0]})
                    body += inside(others, **{name: step.results[1]})
                    yield Repeat(blocks=[body], count=step.count, counter=name)
                case Repeat(blocks=[block]):
                    yield Repeat(blocks=[inside(block)], count=step.count, counter=step.counter)
                case While(blocks=blocks) | Branch(blocks=blocks):
                    deciding = located(step.operands[:1])
                    yield type(step)(blocks=[*map(inside, blocks)], operands=deciding)
                case HostCall():
                    yield HostCall(number=step.number, arrays=located(step.arrays))

    def _write(self, grid: ir.Grid, counters: Mapping[str, Buffer]) -> ir.Launch:
        """Write a kernel in which each step of the grid has a range of the blocks."""
        k = BlockKernel(self._module, f"kernel{len(self._module.functions)}")
        if self.target.overlaps_launches:
            k.follow_previous_kernel()
        written = {buffer.storage for buffer in grid.writes}
        unchanging = frozenset(x for x in grid.reads if x.storage not in written)
        # Blocks start in order, and a step that has few is apt to take long over each.
        steps = sorted(grid.blocks[0], key=ir.blocks_launched)
        *starts, blocks = itertools.accumulate(map(ir.blocks_launched, steps), initial=0)

        def run(number: int) -> None:
            frame, step = _Frame(self, k, unchanging), steps[number]
            frame.enter(step, counters)
            if isinstance(step, Stage):
                frame.run_alone(ir.schedule_of(step), k.block - starts[number])
            elif isinstance(step, ir.Chain):
                _ChainFrame(**vars(frame), chain=step).run_chain(k.block - starts[number])

        k.switch(k.block, starts, run)
        self._residents[k.function.name] = grid.resident
        return ir.Launch(kernel=k.function.name, thread_blocks=blocks)


@dataclass
class _Frame:
    """Generates one step of a grid."""

    writer: KernelWriter
    k: BlockKernel
    unchanging: frozenset[Buffer]
    addresses: dict[Buffer, Value] = field(default_factory=dict)
    arguments: dict[str, Value] = field(default_factory=dict)

    def entry(self, role: Role, position: int = 0) -> Value:
        """Load an address from the table as if it could change, so that no load of the data can
        move before the wait for the kernel before."""
        k, number = self.k, self.writer.first_entries[role] + position
        table = k.in_global_memory(k.parameters[0])
        return k.in_global_memory(k.load(k.offset(table, number, _WORD), INT64))

    def enter(self, step: Step, counters: Mapping[str, Buffer]) -> None:
        """Find the step's buffers, and the turns of the loops around it."""
        offsets, entry = self.writer.offsets, cache(self.entry)
        for buffer in (*step.reads, *step.writes, *counters.values()):
            if buffer in offsets:
                self.addresses[buffer] = self.k.offset(entry(Role.TEMPORARY), offsets[buffer])
            elif buffer.role is not Role.TEMPORARY:
                self.addresses[buffer] = entry(buffer.role, buffer.position)
        self.arguments = {name: self.scalar(buffer) for name, buffer in counters.items()}

    def environment(self) -> Environment:
        return Environment(self.addresses, self.arguments, self.unchanging)

    def scalar(self, buffer: Buffer) -> Value:
        return self.k.load(self.addresses[buffer], buffer.dtype)

    def run_alone(self, schedule: ir.Schedule, block: Value) -> None:
        """Generate a stage that has blocks of its own, of which this is number `block`."""
        k, (stage, mapping, blocks, *_) = self.k, schedule
        if isinstance(mapping, ir.MatmulTiles):
            generate_matmul(k, stage, mapping, self.environment(), block)
        elif schedule.is_usually_idle:
            source, target = [self.addresses[x] for x in (*stage.reads, *stage.writes)]
            turns = k.divide(mapping.blocks + blocks - 1 - block, blocks)[0]
            with k.when(source.differs(target)), k.loop(turns) as turn:
                generate_nest(k, schedule, self.environment(), turn * blocks + block)
        else:
            generate_nest(k, schedule, self.environment(), block)


@dataclass(kw_only=True)
class _ChainFrame(_Frame):
    """Generates a chain's steps for one team."""

    chain: ir.Chain
    is_alone: bool = False
    fuel: Variable | None = None
    """The instructions that `while` loops may run before one looks at the fault record."""

    def fault_record(self) -> Value:
        return self.entry(Role.TEMPORARY, 1)  # which follows the arena

    @property
    def most_fuel(self) -> int:
        return min(self.writer.target.costs.poll_instructions, 2**30)

    def run_chain(self, block: Value) -> None:
        """Find the team's tile and its private memory, and take the tile through the steps."""
        k, chain, spaces = self.k, self.chain, self.chain.spaces
        self.is_alone = chain.is_by_thread
        self.addresses |= {x: k.allocate(nbytes) for x, nbytes in spaces.register_sizes.items()}
        self.addresses |= {x: k.shared(at, 0) for x, at in spaces.shared_offsets.items()}
        k.shared(0, spaces.shared_bytes)
        if any(isinstance(step, While) for step in all_steps([chain])):
            self.fuel = k.variable(k.constant(self.most_fuel, INT32))
        teams = math.prod(chain.radices)
        team, exists = k.convert(block, index_type([teams])), None
        if chain.is_by_thread:
            team = team * THREADS + k.convert(k.thread, team.dtype)
            exists = team < teams
        self.arguments[ir.TILE], *places = k.digits(team, chain.radices)
        self.arguments |= {f"{ir.PLACE}{number}": x for number, x in enumerate(reversed(places))}
        place = k.divide(team, chain.radices[0])[0]
        for x in chain.private:
            if chain.outer and x in self.writer.offsets:
                self.addresses[x] = k.offset(self.addresses[x], place, ir.spacing_in_arena(x))
        with k.only_if(exists):
            self.run(chain.blocks[0], meets_at_end=False)

    def run(self, steps: Sequence[Step], meets_at_end: bool = True) -> None:
        """The threads of a block meet after each step, or each run of the first thread's own."""
        k, done = self.k, 0
        if self.is_alone:
            for step in steps:
                self.run_step(step)
            return
        for is_alone, alike in itertools.groupby(steps, self.is_for_first_thread):
            for run in [[*alike]] if is_alone else [[step] for step in alike]:
                if is_alone:
                    fuel = self.fuel and k.variable(k.constant(self.most_fuel, INT32))
                    with k.when(k.thread.equals(0)):
                        replace(self, is_alone=True, fuel=fuel).run(run)
                else:
                    self.run_step(run[0])
                done += len(run)
                if meets_at_end or done < len(steps):
                    k.barrier()

    def is_for_first_thread(self, step: Step) -> bool:
        schedules = map(ir.schedule_of, all_stages([step]))
        return self.chain.extent == 1 and all(x.is_single_thread for x in schedules)

    def run_step(self, step: Step) -> None:
        k = self.k
        match step:
            case Stage():
                self.run_stage(step)
            case Repeat(blocks=[body]):
                with k.loop(k.constant(step.count, index_type([step.count]))) as turn:
                    arguments = self.arguments | {step.counter: k.convert(turn, INT64)}
                    replace(self, arguments=arguments).run(body)
            case While(blocks=[test, body]):
                with k.forever():
                    self.run(test)
                    decide = self.any_flag if isinstance(step, ir.WhileActive) else self.decision
                    k.leave_if(~decide(step.operands[0]))
                    self.run(body)
                    self.poll(step)
            case Branch(is_check=True, blocks=[_, [HostCall() as call]]):
                with k.when(self.scalar(step.operands[0]), rarely=True):
                    self.record_fault(call)
            case Branch():
                choice = k.convert(self.decision(step.operands[0]), INT64)
                k.switch(choice, range(len(step.blocks)), lambda n: self.run(step.blocks[n]))

    def run_stage(self, stage: Stage) -> None:
        k, chain, limit = self.k, self.chain, None
        whole, rest = divmod(chain.extent, chain.tile)
        if rest and stage.tile_axis is not None:
            tile = self.arguments[ir.TILE]
            extent = k.select(tile < whole, k.constant(chain.tile, tile.dtype), rest)
            limit = Limit(stage.tile_axis, extent, rest)
        scratch = chain.spaces.shared_bytes
        generate_nest(k, ir.schedule_of(stage), self.environment(), None, scratch, limit)

    def decision(self, buffer: Buffer) -> Value:
        """Load a condition, which every thread reads before any can go on to overwrite it."""
        value = self.scalar(buffer)
        if not self.is_alone:
            self.k.barrier()
        return value

    def any_flag(self, flags: Buffer) -> Value:
        """Return whether any flag of this team's tile is set."""
        k, chain = self.k, self.chain
        size = chain.tile if chain.extent > 1 else flags.shape[0]
        origin = k.convert(self.arguments[ir.TILE], INT64) * size
        is_own = chain.spaces.of(flags) != "global"
        start = k.offset(self.addresses[flags], 0 if is_own else origin)
        if size == 1 and self.is_alone:
            return k.load(start, BOOL)
        team, found = 1 if self.is_alone else THREADS, k.variable(k.constant(False, BOOL))
        with k.loop(-(-size // team)) as turn:
            place = turn if self.is_alone else turn * team + k.convert(k.thread, INT64)
            exists = (place < size) & (origin + place < flags.shape[0])
            found.set(found.get() | k.load(k.offset(start, place), BOOL, mask=exists))
        return found.get() if self.is_alone else k.any_thread(found.get())

    def record_fault(self, call: HostCall) -> None:
        """The kernel runs on, since every access is clamped. Only the first fault is kept."""
        k, record = self.k, self.fault_record()
        with k.when(k.load_afresh(record).equals(0)):
            k.store(k.offset(record, _WORD), self.scalar(call.operands[0]))
            k.store(record, k.constant(call.number + 1))

    def poll(self, loop: While) -> None:
        """Leave the loop if a check has failed, or the host wants it stopped. This looks often
        enough to stop within a blink, and seldom enough not to crowd the bus."""
        k, fuel, chain = self.k, self.fuel, self.chain
        assert fuel is not None
        work = sum(len(x.exprs) * x.volume for x in all_stages([loop])) * chain.tile // chain.extent
        fuel.set(fuel.get() - min(self.most_fuel, work + (16 if self.is_alone else THREADS)))
        with k.when(fuel.get() < 0, rarely=True):
            is_stopped = k.variable(k.constant(False, BOOL))
            with k.only_if(None if self.is_alone else k.thread.equals(0)):
                is_stopped.set(k.load_afresh(self.fault_record()).differs(0))
            k.leave_if(is_stopped.get() if self.is_alone else k.any_thread(is_stopped.get()))
            fuel.set(self.most_fuel)
