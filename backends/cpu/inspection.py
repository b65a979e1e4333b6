"""What a graph becomes on the CPU, for people to read and to time. It is never taken from disk."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from tracer.core.devices import Device
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph
from tracer.passes.pipeline import expanded, simplify

from ..codegen.builder import Kernel
from ..codegen.host import CACHE_LINE, Target, current_target, emit_for_cpu
from ..codegen.kernel_ir import POINTER, Value
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Control, HostCall, NativeCall, Program, Repeat, Step, While, all_steps
from ..lowering.listing import Listing, Memory, memory_of
from ..runtime import thread_pool
from ..runtime.native import assembly
from ..runtime.routine import WORD, nanoseconds
from ..runtime.stubs import dispatcher, flat_stub
from .codegen.functions import Batches
from .codegen.program import ProgramWriter
from .cost_model import current_model
from .pipeline import assemble, plan
from .runtime.loading import load
from .schedule.chains import Chain
from .schedule.schedules import scheduled_work
from .schedule.work import total_work


class Timing(NamedTuple):
    """The time that one kernel takes in a call."""

    name: str
    seconds: float
    runs: float
    """How often it ran: once for each tile of its chain, and each turn of its loops."""
    operations: list[str]
    lines: list[str]


class Inspection:
    def __init__(
        self, graph: Graph, donated: Collection[int], names: Sequence[str], device: Device
    ) -> None:
        self._graph, self._target = graph, current_target()
        self._program = plan(graph, donated, self._target)
        simplified = simplify(expanded(graph, "cpu"), current_model())
        self.listing = Listing(self._program, simplified, names)

    @cached_property
    def _writer(self) -> ProgramWriter:
        return ProgramWriter(self._program, self._target)

    def llvm_ir(self) -> str:
        return emit_for_cpu(self._writer.module)

    def assembly(self) -> str:
        return assembly(self._writer.module, self._target)

    def memory(self) -> Memory:
        scratch = self._writer.scratch_bytes * thread_pool.thread_count()
        return memory_of(self._program, self._writer.arena_bytes + scratch)

    def profile(self, values: Sequence[Any], seconds: float) -> list[Timing]:
        """Run the program once to warm up, and then for about so long."""
        writer = _TimingWriter(self._program, self._target)
        batches = Batches(self._target, current_model())
        executable = load(self._graph, assemble(self._program, writer, batches))
        run = partial(dispatcher([flat_stub(executable, ())], _refuse), *values)
        run()
        writer.records[:] = 0
        calls, end = 0, time.perf_counter() + seconds
        while not calls or time.perf_counter() < end:
            run()
            calls += 1
        return list(self._timings(writer, calls))

    def _timings(self, writer: "_TimingWriter", calls: int) -> Iterator[Timing]:
        listing, (times, runs) = self.listing, writer.records.sum(axis=0).T / calls
        times = np.maximum(times - times[0] * runs, 0) * 1e-9
        kernels = {x: slot for x, slot in writer.slots.items() if not isinstance(x, Chain)}
        # Threads work side by side, so a chain's time on the clock is shared among its stages.
        for chain in writer.slots.keys() - kernels.keys():
            inside = [kernels[step] for step in all_steps([chain]) if step in kernels]
            times[inside] *= times[writer.slots[chain]] / (times[inside].sum() or 1)
        for step, slot in kernels.items():
            if runs[slot]:
                work = listing.operations(step), listing.lines(step)
                yield Timing(listing.title(step), float(times[slot]), float(runs[slot]), *work)


def _refuse(*values: Any) -> None:
    raise AssertionError("A program was given other values than it was traced for.")


class _TimingWriter(ProgramWriter):
    """Makes a program in which each thread adds up the time and the runs of each kernel."""

    def __init__(self, program: Program, target: Target) -> None:
        self._is_calibrated = False
        self.slots = {step: n for n, step in enumerate(_timed(program.steps), 1)}
        """Slot 0 times nothing, and so tells what reading the clock costs."""
        # The spare slots keep the threads to their own cache lines.
        count = 1 + len(self.slots) + CACHE_LINE // (2 * WORD)
        self.records = np.zeros((thread_pool.thread_count(), count, 2), INT64)
        super().__init__(program, target)

    def watch(
        self, steps: Sequence[Step], k: Kernel, task: tuple[Value, Value] | None
    ) -> Iterator[Step]:
        if not self._is_calibrated:
            self._is_calibrated = True
            nanoseconds(k)  # The first reading may find the clock's code out of the cache.
            with self._timing(k, 0, 0):
                pass
        for step in steps:
            if step in self.slots:
                with self._timing(k, task[0] if task else 0, self.slots[step]):
                    yield step
            else:
                yield step

    @contextmanager
    def _timing(self, k: Kernel, thread: Value | int, slot: int) -> Iterator[None]:
        start = nanoseconds(k)
        yield
        elapsed = nanoseconds(k) - start
        first = k.bitcast(k.constant(self.records[0, slot].ctypes.data), POINTER)
        record = k.offset(first, thread, self.records.strides[0])
        for field, amount in enumerate([elapsed, k.constant(1)]):
            place = k.offset(record, field, WORD)
            k.store(place, k.load(place, INT64) + amount)


def _timed(steps: Sequence[Step]) -> Iterator[Step]:
    """Yield the steps that get a clock: chains, stages, calls, and short loops as a whole."""
    for step in steps:
        inner = [x for block in step.blocks for x in block] if isinstance(step, Control) else []
        is_whole = isinstance(step, Stage | HostCall | NativeCall)
        if isinstance(step, Repeat | While):
            is_whole = total_work(inner, scheduled_work) < current_model().shortest_timed_turn
        if is_whole or isinstance(step, Chain):
            yield step
        if not is_whole:
            yield from _timed(inner)
