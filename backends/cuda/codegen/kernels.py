"""Generates the kernel of one launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

from tracer.core.dtypes import BOOL, INT32, INT64

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Module, Value
from ...codegen.points import Environment
from ...loop_ir.expressions import Buffer, Index, Role, argument
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Branch, HostCall, Program, Repeat, Step, While, all_stages, all_steps
from ...passes.collapse_loops import flatten
from ...passes.tile import flatten_tile
from ..runtime.executable import Launch
from ..schedule.chains import PLACE, Chain
from ..schedule.horizontal_fusion import Grid
from ..schedule.mapping import Schedule, Setting, lone_schedule
from ..schedule.matmul_tiles import Tiles
from ..schedule.memory_spaces import Homes, homes_of, spacing_in_arena
from ..schedule.search import choose_schedule
from ..schedule.split_reduction import Split, best_alone
from ..schedule.tile_sizes import WhileActive, is_tiny, is_usually_idle
from ..target import THREADS, Target
from . import nest
from .blocks import BlockKernel
from .matmul import generate_product
from .nest import Limit, Place

_WORD = 8
_TILE = "tile"
# Every team of a `while` loop reads the host's memory after about so many instructions: often
# enough to stop within a blink, and seldom enough not to crowd the bus.
_WORK_BETWEEN_POLLS = 2**20


class _Part(NamedTuple):
    step: Step
    blocks: int
    generate: Callable[[_Frame, Value], None]
    """Given which of its blocks this is."""


@dataclass
class KernelWriter:
    program: Program
    target: Target
    offsets: Mapping[Buffer, int]
    """In the arena."""
    module: Module = field(default_factory=Module)
    residents: dict[str, int] = field(default_factory=dict)
    """How many blocks of each kernel must fit a multiprocessor."""

    def write(self, grid: Grid, counters: Mapping[str, Buffer]) -> Launch:
        """`counters` hold the turns of the loops around the launch."""
        k = BlockKernel(self.module, f"kernel{len(self.module.functions)}")
        if self.target.overlaps_launches:
            k.follow_previous_kernel()
        written = {buffer.storage for buffer in grid.writes}
        unchanging = frozenset(x for x in grid.reads if x.storage not in written)
        # Blocks start in order, and a part that has few is apt to take long over each.
        parts = sorted(map(self.prepare, grid.blocks[0]), key=lambda part: part.blocks)
        starts = [0, *itertools.accumulate(part.blocks for part in parts)]

        def run_part(number: int) -> None:
            frame = _Frame(self, k, unchanging)
            frame.enter(parts[number].step, counters)
            parts[number].generate(frame, k.block - starts[number])

        k.switch(k.block, starts[:-1], run_part)
        # Before capability 8.0 a second block of a product would find no shared memory anyway.
        is_crowded = starts[-1] > self.target.processors and self.target.capability >= 80
        self.residents[k.function.name] = 2 if is_crowded else 1
        return Launch(k.function.name, starts[-1])

    def prepare(self, step: Step) -> _Part:
        if isinstance(step, Chain):
            return _Part(step, step.blocks_launched, partial(_Frame.run_chain, chain=step))
        assert isinstance(step, Stage)
        stage = flatten(step, {})
        plan = best_alone(stage, self.target, step.chunks if isinstance(step, Split) else 1)
        if is_usually_idle(step):
            assert not isinstance(plan, Tiles)
            blocks = min(plan.blocks, 2 * self.target.processors)
            copy = partial(_Frame.run_copy, stage=stage, plan=plan, blocks=blocks)
            return _Part(step, blocks, copy)
        return _Part(step, plan.blocks, partial(_Frame.run_alone, stage=stage, plan=plan))


@dataclass
class _Frame:
    """Generates the steps of one part of a kernel."""

    writer: KernelWriter
    k: BlockKernel
    unchanging: frozenset[Buffer]
    addresses: dict[Buffer, Value] = field(default_factory=dict)
    arguments: dict[str, Value] = field(default_factory=dict)
    chain: Chain | None = None
    homes: Homes = Homes({}, {}, 0)  # noqa: RUF009
    is_alone: bool = False
    fuel: Variable | None = None
    """The work that `while` loops may do before one looks at the fault record."""

    def entry(self, number: int) -> Value:
        """Read as if it could change, so that no load can move before the wait for the data."""
        k = self.k
        table = k.in_global_memory(k.parameters[0])
        return k.in_global_memory(k.load(k.offset(table, number, _WORD), INT64))

    def first_entries(self) -> list[int]:
        """Of the inputs, the results, the constants and the arena."""
        program = self.writer.program
        counts = len(program.inputs), len(program.results), len(program.constants)
        return [0, *itertools.accumulate(counts)]

    def enter(self, step: Step, counters: Mapping[str, Buffer]) -> None:
        k, offsets, entry = self.k, self.writer.offsets, cache(self.entry)
        *firsts, arena = self.first_entries()
        first = dict(zip((Role.INPUT, Role.RESULT, Role.CONSTANT), firsts, strict=True))
        for buffer in (*step.reads, *step.writes, *counters.values()):
            if buffer in offsets:
                self.addresses[buffer] = k.offset(entry(arena), offsets[buffer])
            elif buffer.role is not Role.TEMPORARY:
                self.addresses[buffer] = entry(first[buffer.role] + buffer.position)
        self.arguments = {name: self.scalar(buffer) for name, buffer in counters.items()}

    def fault_record(self) -> Value:
        return self.entry(self.first_entries()[-1] + 1)

    def environment(self) -> Environment:
        return Environment(self.addresses, self.arguments, self.unchanging)

    def scalar(self, buffer: Buffer) -> Value:
        return self.k.load(self.addresses[buffer], buffer.dtype)

    def run_alone(self, block: Value, stage: Stage, plan: Schedule | Tiles) -> None:
        if isinstance(plan, Tiles):
            generate_product(self.k, stage, plan, self.environment(), block)
        else:
            nest.generate(self.k, stage, plan, self.environment(), Place(block))

    def run_copy(self, block: Value, stage: Stage, plan: Schedule, blocks: int) -> None:
        """A few blocks take turns with the work, so that having none costs little."""
        k, (source,), (target,) = self.k, stage.reads, stage.writes
        turns = k.divide(plan.blocks + blocks - 1 - block, blocks)[0]
        with k.when(self.addresses[source].differs(self.addresses[target])), k.loop(turns) as turn:
            self.run_alone(turn * blocks + block, stage, plan)

    def run_chain(self, block: Value, chain: Chain) -> None:
        k, homes = self.k, homes_of(chain)
        self.chain, self.homes, self.is_alone = chain, homes, chain.is_by_thread
        self.addresses |= {x: k.allocate(nbytes) for x, nbytes in homes.in_registers.items()}
        self.addresses |= {x: k.shared(at, 0) for x, at in homes.in_shared.items()}
        k.shared(0, homes.shared_bytes)
        if any(isinstance(step, While) for step in all_steps([chain])):
            self.fuel = k.variable(k.constant(_WORK_BETWEEN_POLLS, INT32))
        teams = math.prod(chain.radices)
        team, exists = k.convert(block, nest.index_type([teams])), None
        if chain.is_by_thread:
            team = team * THREADS + k.convert(k.thread, team.dtype)
            exists = team < teams
        self.arguments[_TILE], *places = k.digits(team, chain.radices)
        self.arguments |= {f"{PLACE}{number}": x for number, x in enumerate(reversed(places))}
        place = k.divide(team, chain.radices[0])[0]
        for buffer in filter(
            self.writer.offsets.__contains__, chain.private if chain.outer else ()
        ):
            self.addresses[buffer] = k.offset(
                self.addresses[buffer], place, spacing_in_arena(buffer)
            )
        with k.only_if(exists):
            self.run(chain.blocks[0], meets_at_end=False)

    def run(self, steps: Sequence[Step], meets_at_end: bool = True) -> None:
        """The threads of a block meet after each step, or each run of tiny ones."""
        k, chain = self.k, self.chain
        assert chain is not None
        if self.is_alone:
            for step in steps:
                self.run_step(step)
            return
        parts: list[tuple[bool, list[Step]]] = []
        for is_alone, run in itertools.groupby(steps, lambda x: chain.extent == 1 and is_tiny(x)):
            alike = list(run)
            parts += [(True, alike)] if is_alone else [(False, [step]) for step in alike]
        for number, (is_alone, part) in enumerate(parts, 1):
            if is_alone:
                fuel = self.fuel and k.variable(k.constant(_WORK_BETWEEN_POLLS, INT32))
                with k.when(k.thread.equals(0)):
                    replace(self, is_alone=True, fuel=fuel).run(part)
            else:
                self.run_step(part[0])
            if meets_at_end or number < len(parts):
                k.barrier()

    def run_step(self, step: Step) -> None:
        k = self.k
        match step:
            case Stage():
                self.run_stage(step)
            case Repeat(blocks=[body]):
                with k.loop(k.constant(step.count, nest.index_type([step.count]))) as turn:
                    arguments = self.arguments | {step.counter: k.convert(turn, INT64)}
                    replace(self, arguments=arguments).run(body)
            case While(blocks=[test, body]):
                with k.forever():
                    self.run(test)
                    decide = self.any_flag if isinstance(step, WhileActive) else self.decision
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
        chain, homes, limit = self.chain, self.homes, None
        assert chain is not None
        rest = chain.extent % chain.tile
        if stage.tile_axis is None:
            stage = flatten(stage, {})
        else:
            own = {x: chain.private[x] for x in (*homes.in_registers, *homes.in_shared)}
            origin = Index(((argument(_TILE), chain.tile),))
            if rest:
                tile = self.arguments[_TILE]
                whole = self.k.constant(chain.tile, tile.dtype)
                extent = self.k.select(tile < chain.extent // chain.tile, whole, rest)
                limit = Limit(stage.tile_axis, extent, rest)
            stage = flatten_tile(stage, chain.tile, origin, own, chain.tile, keeps_axis=bool(rest))
        if self.is_alone:
            schedule = lone_schedule(stage)
        else:
            target = self.writer.target
            neighbours = min(4, -(-chain.blocks_launched // target.processors))
            setting = Setting(target, 1, neighbours, limit and (limit.axis, rest))
            schedule = choose_schedule(stage, setting, homes.in_shared)
        place = Place(None, self.is_alone, homes.shared_bytes, limit)
        nest.generate(self.k, stage, schedule, self.environment(), place)

    def decision(self, buffer: Buffer) -> Value:
        """Every thread reads it before any can go on to overwrite it."""
        value = self.scalar(buffer)
        if not self.is_alone:
            self.k.barrier()
        return value

    def any_flag(self, flags: Buffer) -> Value:
        """Of this tile's."""
        k, chain = self.k, self.chain
        assert chain is not None
        size = chain.tile if chain.extent > 1 else flags.shape[0]
        origin = k.convert(self.arguments[_TILE], INT64) * size
        is_own = flags in self.homes.in_registers or flags in self.homes.in_shared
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
        """Leave the loop if a check has failed, or the host wants it stopped."""
        k, fuel, chain = self.k, self.fuel, self.chain
        assert fuel is not None and chain is not None
        work = sum(len(x.exprs) * x.volume for x in all_stages([loop])) * chain.tile // chain.extent
        fuel.set(fuel.get() - min(_WORK_BETWEEN_POLLS, work + (16 if self.is_alone else THREADS)))
        with k.when(fuel.get() < 0, rarely=True):
            is_stopped = k.variable(k.constant(False, BOOL))
            with k.only_if(None if self.is_alone else k.thread.equals(0)):
                is_stopped.set(k.load_afresh(self.fault_record()).differs(0))
            k.leave_if(is_stopped.get() if self.is_alone else k.any_thread(is_stopped.get()))
            fuel.set(_WORK_BETWEEN_POLLS)
