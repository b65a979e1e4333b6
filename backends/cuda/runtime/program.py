"""A compiled program, loaded on a GPU as CUDA graphs, and the host's part in running it."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracer.core.dtypes import INT64, UINT8
from tracer.core.graph import Graph, NumpyArray, Type

from ...loop_ir.expressions import Buffer
from ...loop_ir.messages import Message, link
from ...loop_ir.steps import Branch, Control, HostCall, Repeat, Step, While
from .. import pipeline
from ..ir import ArenaBuffer, Launch, Verification
from ..target import THREADS
from . import driver
from .driver import cuda
from .gpu import Gpu
from .memory import aligned

LARGEST_INLINE, MOST_INLINE = 1024, 4096
"""The bytes of one host argument, and of all, that may travel behind the table."""

_STOPPED = -1  # In the first word of the fault record, this ends any endless loop.
_CAPTURE_RELAXED = 2  # The collector may run any library's finalisers during a capture.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""A `CUgraphEdgeData`: from the programmatic port, to the whole node, of the programmatic type."""

_launch = driver.library.cuGraphLaunch
_copy_to_device = cuda.memcpy_htod_async


@dataclass(eq=False, kw_only=True)
class Replay(Control):
    """A run of launches, as an instantiated CUDA graph."""

    graph: ctypes.c_void_p


_LIVE: set["Code"] = set()
"""PyCUDA's modules must not die where their context is not current."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_LIVE))


class Code:
    """What the driver holds for a program. Its methods are called within the GPU's context."""

    def __init__(self, gpu: Gpu, ptx: str, table: int) -> None:
        self._gpu, self._ptx, self._table = gpu, ptx, table
        self._module: Any = None
        self._kernels: dict[str, Any] = {}
        self._graphs: list[ctypes.c_void_p] = []
        _LIVE.add(self)

    def free(self) -> None:
        while self._graphs:
            driver.call("cuGraphExecDestroy", self._graphs.pop())
        self._kernels.clear()
        self._module = None
        _LIVE.discard(self)

    def record(self, steps: Sequence[Step]) -> list[Step]:
        """Return the steps with each run of launches made one replay."""
        result: list[Step] = []
        runs = itertools.groupby(self._unrolled(steps), lambda step: isinstance(step, Launch))
        for are_launches, run in runs:
            result += [self._replay([*run])] if are_launches else run
        return result

    def _unrolled(self, steps: Sequence[Step]) -> Iterator[Any]:
        """Unroll each loop of nothing but launches, as far as one graph should hold."""
        most = self._gpu.target.costs.most_recorded_launches
        for step in steps:
            if isinstance(step, Repeat) and (size := _count_launches(step.blocks[0])) <= most:
                group, turns = most // max(1, int(size)), step.count if size else 0
                if turns > group:
                    body = self.record([replace(step, count=group)])
                    yield replace(step, count=turns // group, blocks=[body])
                    turns %= group
                yield from list(self._unrolled(step.blocks[0])) * turns
            elif isinstance(step, Control):
                yield step.map_blocks(self.record) if step.blocks else step

    def _replay(self, launches: Sequence[Launch]) -> Replay:
        retrying = self._gpu.memory.retrying
        for name in dict.fromkeys(launch.kernel for launch in launches):
            if name not in self._kernels:
                retrying(functools.partial(self._load, name), "memory for a program's code")
        graph = retrying(lambda: self._instantiate(launches), "memory for a program's launches")
        self._graphs.append(graph)
        return Replay(graph=graph)

    def _load(self, name: str) -> None:
        if self._module is None:
            self._module = cuda.module_from_buffer(self._ptx.encode())
        self._kernels[name] = self._module.get_function(name).prepare("P")

    def _instantiate(self, launches: Sequence[Launch]) -> ctypes.c_void_p:
        """Return a graph of the launches, which overlap if the driver can do that."""
        gpu = self._gpu
        if gpu.overlaps_launches and len(launches) > 1:
            try:
                return self._capture(launches, overlaps=True)
            except cuda.MemoryError:
                raise
            except (cuda.Error, AttributeError):
                replay = self._capture(launches, overlaps=False)
                gpu.overlaps_launches = False  # So it was the driver that could not.
                return replay
        return self._capture(launches, overlaps=False)

    def _capture(self, launches: Sequence[Launch], overlaps: bool) -> ctypes.c_void_p:
        stream, graph, replay = self._gpu.recorder, ctypes.c_void_p(), ctypes.c_void_p()
        handle = ctypes.c_void_p(stream.handle)
        try:
            try:
                driver.call("cuStreamBeginCapture_v2", handle, _CAPTURE_RELAXED)
                for launch in launches:
                    start = self._kernels[launch.kernel].prepared_async_call
                    start((launch.thread_blocks, 1), (THREADS, 1, 1), stream, self._table)
            finally:
                status = driver.library.cuStreamEndCapture(handle, ctypes.byref(graph))
            driver.check("cuStreamEndCapture", status)
            if overlaps:
                _overlap(graph, len(launches) - 1)
            flags = ctypes.c_ulonglong(0)
            driver.call("cuGraphInstantiateWithFlags", ctypes.byref(replay), graph, flags)
        finally:
            if graph:
                driver.library.cuGraphDestroy(graph)
        return replay


def _overlap(graph: ctypes.c_void_p, edges: int) -> None:
    """Let each kernel of a graph start before the last has ended, and wait for it by itself."""
    sources, targets = (ctypes.c_void_p * edges)(), (ctypes.c_void_p * edges)()
    count = ctypes.c_size_t(edges)
    driver.call("cuGraphGetEdges_v2", graph, sources, targets, None, ctypes.byref(count))
    driver.call("cuGraphRemoveDependencies_v2", graph, sources, targets, None, count)
    kinds = _PROGRAMMATIC_EDGE * edges
    driver.call("cuGraphAddDependencies_v2", graph, sources, targets, kinds, count)


def _count_launches(steps: Sequence[Step]) -> float:
    """Return how many launches these are, or infinity if the host has a part in them."""
    total = 0.0
    for step in steps:
        if not isinstance(step, Repeat):
            total += 1 if isinstance(step, Launch) else math.inf
        elif step.count:
            total += step.count * _count_launches(step.blocks[0])
    return total


def program_of(gpu: Gpu, graph: Graph, donated: tuple[int, ...]) -> "Program":
    def load() -> Program:
        executable = graph.derive(
            ("executable", donated, gpu.target),
            lambda: pipeline.compile_graph(graph, donated, gpu.target),
        )
        return gpu.within(Program, gpu, executable)

    return graph.derive(("program", donated, gpu), load)


class Program:
    """A loaded executable. Its methods are called within the GPU's context."""

    # As in a `Buffer`, the finaliser is a builtin in a slot.
    __slots__ = ("__del__", "__dict__")
    __del__: Callable[[], None]

    def __init__(self, gpu: Gpu, executable: pipeline.Executable) -> None:
        if gpu.discarded:
            gpu.wait()
        self.gpu, self.executable = gpu, executable
        self.fixed = list(map(gpu.upload, executable.constants))
        self.words = len(executable.inputs) + len(executable.results) + len(self.fixed) + 2
        self.table_bytes = aligned(self.words * INT64.itemsize)
        small = [aligned(x.nbytes) for x in executable.inputs if x.nbytes <= LARGEST_INLINE]
        self.table = gpu.memory.new(Type((self.table_bytes + min(sum(small), MOST_INLINE),), UINT8))
        self._written: bytes | None = None
        code = Code(gpu, executable.ptx, self.table.address)
        self.__del__ = functools.partial(gpu.discarded.append, code.free)
        self.steps = code.record(executable.steps)

    def set_table(self, table: bytes) -> None:
        if table != self._written:
            self._written = None
            _copy_to_device(self.table.address, table, self.gpu.stream)
            self._written = table

    def replay(self, replay: Replay) -> None:
        if status := _launch(replay.graph, self.gpu.stream_handle):
            driver.check("cuGraphLaunch", status)


class Run:
    """One call of a program that needs the host. It leaves the GPU to others during a callback."""

    def __init__(self, program: Program, table: bytes, arena: int) -> None:
        self._program, self._gpu = program, program.gpu
        self._table, self._arena, self._callbacks = table, arena, program.executable.callbacks

    def carry_out(self, steps: Sequence[Step]) -> None:
        """Run the steps and their callbacks. This is called from outside the GPU's context."""
        calls = self._follow(steps)
        answer: list[tuple[Buffer, NumpyArray]] = []
        while request := self._gpu.within(self._advance, calls, answer):
            call, operands = request
            values = self._callbacks[call.number].function(*operands)
            answer = [
                (x, np.broadcast_to(np.asarray(value, x.dtype), x.shape))
                for x, value in zip(call.arrays[len(operands) :], values or (), strict=True)
            ]

    def _advance(
        self, calls: Iterator[HostCall], answer: Sequence[tuple[Buffer, NumpyArray]]
    ) -> tuple[HostCall, list[NumpyArray]] | None:
        """Store the last callback's results, run up to the next one, and fetch its operands."""
        if self._gpu.fault[0]:  # A second Ctrl-C cut the last `_stop` short.
            self._stop()
        self._program.set_table(self._table)
        for buffer, values in answer:
            self._gpu.write(self._address(buffer), values)
        try:
            if (call := next(calls, None)) is None:
                return None
            operands = [*map(self._read, call.arrays[: len(self._callbacks[call.number].operands)])]
            self._verify()
            return call, operands
        except BaseException:
            self._stop()
            raise

    def _follow(self, steps: Sequence[Step]) -> Iterator[HostCall]:
        """Interpret the steps, and yield at each call that needs Python."""
        for step in steps:
            match step:
                case Replay():
                    self._program.replay(step)
                case Verification():
                    self._verify()
                case HostCall():
                    message = self._callbacks[step.number].function
                    if isinstance(message, Message) and link().sends_from_gpu(message):
                        self._verify()  # A CUDA-aware MPI knows nothing of our stream.
                        link().exchange(message, *map(self._address, step.arrays))
                    else:
                        yield step
                case Repeat(blocks=[body]):
                    for turn in range(1, step.count + 1):
                        yield from self._follow(body)
                        if turn % self._gpu.target.costs.turns_ahead == 0:
                            self._verify()
                case While(blocks=[test, body]):
                    yield from self._follow(test)
                    while self._decision(step):
                        yield from self._follow([*body, *test])
                case Branch():
                    yield from self._follow(step.blocks[self._decision(step)])

    def _address(self, buffer: Buffer) -> int:
        assert isinstance(buffer, ArenaBuffer)
        return self._arena + buffer.offset

    def _read(self, buffer: Buffer) -> NumpyArray:
        return self._gpu.read(self._address(buffer), Type(buffer.shape, buffer.dtype))

    def _decision(self, step: Control) -> int:
        value = self._read(step.operands[0])
        self._raise_fault()
        return int(value.item())

    def _verify(self) -> None:
        self._gpu.wait()
        self._raise_fault()

    def _raise_fault(self) -> None:
        number, operand = self._gpu.fault.tolist()
        if number:
            function, types, _ = self._callbacks[number - 1]
            function(*[np.full(shape, operand, dtype) for shape, dtype in types])
            raise AssertionError("The callback of a failed check did not raise.")

    def _stop(self) -> None:
        fault: Any = self._gpu.fault
        fault[0] = _STOPPED
        self._gpu.wait()
        fault[:] = 0
