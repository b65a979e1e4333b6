"""Calling a program: its arguments, its results, and donation."""

import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer.core.array import Array, Concrete, Stored, donated_error
from tracer.core.devices import Device
from tracer.core.dtypes import INT64, UINT8
from tracer.core.graph import Graph, Type

from ...loop_ir.steps import Branch, Step, all_steps
from .array import GpuArray
from .gpu import gpu_of
from .memory import Buffer, aligned, form_of, unowned
from .program import LARGEST_INLINE, MOST_INLINE, Program, Replay, Run, program_of

Caller = Callable[[Sequence[Any]], list[Buffer]]

_REFERENCES_WHEN_ALONE = 3
"""The call's inputs, what it took from the handle, and the argument of `getrefcount`."""


def run(
    device: Device, graph: Graph, leaves: Sequence[Any], donated: tuple[int, ...] = ()
) -> list[Array]:
    return list(map(GpuArray, caller(device, graph, leaves, donated)(leaves)))


def caller(
    device: Device, graph: Graph, leaves: Sequence[Any], donated: tuple[int, ...] = ()
) -> Caller:
    """Return a function that runs the graph on leaves which are on the GPU wherever these are.

    The others may be host arrays or scalars. All must have the types of the graph's inputs.
    """
    on_host = tuple([index for index, x in enumerate(leaves) if type(x) is not GpuArray])

    def make() -> Caller:
        call = _Call(program_of(gpu_of(device), graph, donated), on_host, donated)
        return call.call_in_full if donated or call.needs_host else call.call_plainly

    return graph.derive(("caller", device, donated, on_host), make)


def _can_fail(step: Step) -> bool:
    """A check or a callback may raise, and a loop may be interrupted."""
    return not all(isinstance(x, Replay | Branch) for x in all_steps([step]))


class _Call:
    """Works out beforehand all that it can, since a small step's time is the host's time."""

    def __init__(self, program: Program, on_host: Sequence[int], donated: Sequence[int]) -> None:
        gpu, executable = program.gpu, program.executable
        self.program, self.gpu, self.donated = program, gpu, donated
        self.inline: list[tuple[int, Any, Buffer]] = []
        self.uploaded: list[tuple[int, Any]] = []
        layout = f"={program.words}Q{program.table_bytes - program.words * INT64.itemsize}x"
        for position in on_host:
            type, offset = executable.inputs[position], struct.calcsize(layout)
            room = program.table_bytes + MOST_INLINE - offset
            if type.nbytes <= min(LARGEST_INLINE, room):
                place = unowned(program.table.address + offset, form_of(gpu, type))
                self.inline.append((position, type.dtype, place))
                layout += f"{aligned(type.nbytes)}s"
            else:
                self.uploaded.append((position, type.dtype))
        self.has_host_leaves = bool(on_host)
        self.pack = struct.Struct(layout).pack
        arena = Type((executable.arena_bytes,), UINT8)
        with gpu.lock:
            self.requests = list(map(gpu.memory.request, [*executable.results, arena]))
        self.reusable = [
            (result, donor)
            for result, donor in sorted(executable.reusable.items())
            if donor not in on_host and executable.inputs[donor] == executable.results[result]
        ]
        # From this step on, a result may be overwriting a donated input.
        ends = [number for number, step in enumerate(program.steps, 1) if _can_fail(step)]
        self.point_of_no_return = max(ends, default=0)
        self.needs_host = not all(isinstance(step, Replay) for step in program.steps)

    def call_plainly(self, leaves: Sequence[Any]) -> list[Buffer]:
        return self.gpu.within(self._start_plainly, leaves)

    def _start_plainly(self, leaves: Sequence[Any]) -> list[Buffer]:
        inputs, inline = self._inputs(leaves)
        results = self.gpu.memory.take(self.requests)
        arena = results.pop()
        self._start(self._table(inputs, results, arena, inline))
        return results

    def _inputs(self, leaves: Sequence[Any]) -> tuple[list[Any], list[bytes]]:
        """Return the buffer of each input, and the bytes of those that travel behind the table."""
        if self.has_host_leaves:
            inputs = [x._value if isinstance(x, Stored) else x for x in leaves]
        else:
            inputs = [x._value for x in leaves]
        inline = []
        for position, dtype, place in self.inline:
            leaf, inputs[position] = leaves[position], place
            values = leaf.value if isinstance(leaf, Concrete) else np.asarray(leaf, dtype)
            inline.append(values.tobytes())
        for position, dtype in self.uploaded:
            if isinstance(leaf := leaves[position], Concrete):
                inputs[position] = self.gpu.upload_once(leaf.value)
            else:
                inputs[position] = self.gpu.upload(np.asarray(leaf, dtype))
        return inputs, inline

    def _table(
        self, inputs: list[Buffer], results: list[Buffer], arena: Buffer, inline: list[bytes]
    ) -> bytes:
        buffers = [*inputs, *results, *self.program.fixed, arena, self.gpu.fault_buffer]
        try:
            return self.pack(*[buffer.address for buffer in buffers], *inline)
        except AttributeError:  # Another thread has donated an argument since it was checked.
            raise donated_error() from None

    def _start(self, table: bytes) -> None:
        program = self.program
        program.set_table(table)
        for replay in program.steps:
            program.replay(replay)  # type: ignore[arg-type]

    def call_in_full(self, leaves: Sequence[Any]) -> list[Buffer]:
        """Run with donation or with the host's help, and give back what a failure has spared."""
        taken: list[tuple[Stored, Any]] = []
        written: list[Buffer] = []
        try:
            # The inputs are held, since a callback may take memory before the last has been read.
            table, _inputs, results, arena = self.gpu.within(self._begin, leaves, taken, written)
            if self.needs_host:
                run, steps = Run(self.program, table, arena.address), self.program.steps
                run.carry_out(steps[: self.point_of_no_return])
                written += results
                if rest := steps[self.point_of_no_return :]:
                    run.carry_out(rest)
        except BaseException:
            for handle, value in taken:
                # Only a Ctrl-C, or a fault of the GPU, comes too late for this.
                if not any(value is buffer for buffer in written):
                    handle._value = value
            raise
        return results

    def _begin(
        self, leaves: Sequence[Any], taken: list[tuple[Stored, Any]], written: list[Buffer]
    ) -> tuple[bytes, list[Buffer], list[Buffer], Buffer]:
        """Empty the donated handles into `taken`, and start a program that needs no host."""
        inputs, inline = self._inputs(leaves)
        handles = [x for position in self.donated if isinstance(x := leaves[position], Stored)]
        taken += [(handle, handle._value) for handle in handles]
        for handle in handles:
            handle._value = None
        reused = {
            result: inputs[donor]
            for result, donor in self.reusable
            if sys.getrefcount(inputs[donor]) == _REFERENCES_WHEN_ALONE
            and type(inputs[donor]) is Buffer
        }
        requests = [x for result, x in enumerate(self.requests) if result not in reused]
        results = self.gpu.memory.take(requests)
        arena = results.pop()
        for result, buffer in reused.items():
            results.insert(result, buffer)
        table = self._table(inputs, results, arena, inline)
        if not self.needs_host:
            written += results
            self._start(table)
        return table, inputs, results, arena
