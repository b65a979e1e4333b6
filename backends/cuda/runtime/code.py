"""A program's module, and its launches recorded as CUDA graphs."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..target import THREADS
from . import driver
from .driver import cuda
from .executable import Branch, Command, HostCall, Launch, Repeat, Scalar, Verify, While
from .gpu import Gpu

MOST_LAUNCHES = 512
"""To which a loop is unrolled: enough to hide the cost of a replay, and quick to record."""

_CAPTURE_RELAXED = 2  # The collector may run any library's finalisers during a capture.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""A `CUgraphEdgeData`: from the programmatic port, to the whole node, of the programmatic type."""

Replay: TypeAlias = ctypes.c_void_p
"""An instantiated graph."""


class Times(NamedTuple):
    turns: int
    body: Sequence["Action"]


class AsLongAs(NamedTuple):
    test: Sequence["Action"]
    goes_on: Scalar
    body: Sequence["Action"]


class OneOf(NamedTuple):
    choice: Scalar
    bodies: Sequence[Sequence["Action"]]


Action: TypeAlias = Replay | Times | AsLongAs | OneOf | HostCall | Verify
"""What the host does in a call: a command, with each run of launches made one replay."""

_LIVE: set["Code"] = set()
"""PyCUDA's modules must not die where their context is not current."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_LIVE))


class Code:
    """Its methods are called within the GPU's context."""

    def __init__(self, gpu: Gpu, ptx: str, table: int) -> None:
        self._gpu, self._ptx, self._table = gpu, ptx, table
        self._module: Any = None
        self._kernels: dict[str, Any] = {}
        self._replays: list[Replay] = []
        _LIVE.add(self)

    def free(self) -> None:
        while self._replays:
            driver.call("cuGraphExecDestroy", self._replays.pop())
        self._kernels.clear()
        self._module = None
        _LIVE.discard(self)

    def actions(self, commands: Sequence[Command]) -> list[Action]:
        actions: list[Action] = []
        launches: list[Launch] = []
        for item in self._unrolled(commands):
            if isinstance(item, Launch):
                launches.append(item)
                continue
            if launches:
                actions.append(self._replay(launches))
            actions.append(item)
            launches = []
        return [*actions, self._replay(launches)] if launches else actions

    def _unrolled(self, commands: Sequence[Command]) -> Iterator[Launch | Action]:
        for command in commands:
            match command:
                case Repeat(turns, body):
                    size = _count_launches(body)
                    if size is None or size > MOST_LAUNCHES:
                        yield Times(turns, self.actions(body))
                    elif size:
                        group = MOST_LAUNCHES // size
                        if turns > group:
                            yield Times(turns // group, self.actions([Repeat(group, body)]))
                            turns %= group
                        yield from list(self._unrolled(body)) * turns
                case While(test, goes_on, body):
                    yield AsLongAs(self.actions(test), goes_on, self.actions(body))
                case Branch(choice, bodies):
                    yield OneOf(choice, [self.actions(body) for body in bodies])
                case _:
                    yield command

    def _replay(self, launches: Sequence[Launch]) -> Replay:
        retrying = self._gpu.memory.retrying
        for name in dict.fromkeys(launch.kernel for launch in launches):
            if name not in self._kernels:
                retrying(functools.partial(self._load, name), "memory for a program's code")
        replay = retrying(lambda: self._instantiate(launches), "memory for a program's launches")
        self._replays.append(replay)
        return replay

    def _load(self, name: str) -> None:
        if self._module is None:
            self._module = cuda.module_from_buffer(self._ptx.encode())
        self._kernels[name] = self._module.get_function(name).prepare("P")

    def _instantiate(self, launches: Sequence[Launch]) -> Replay:
        gpu = self._gpu
        if gpu.overlaps_launches and len(launches) > 1:
            try:
                return self._record(launches, overlaps=True)
            except cuda.MemoryError:
                raise
            except (cuda.Error, AttributeError):
                replay = self._record(launches, overlaps=False)
                gpu.overlaps_launches = False  # So it was the driver that could not.
                return replay
        return self._record(launches, overlaps=False)

    def _record(self, launches: Sequence[Launch], overlaps: bool) -> Replay:
        stream, graph, replay = self._gpu.recorder, ctypes.c_void_p(), Replay()
        handle = ctypes.c_void_p(stream.handle)
        try:
            try:
                driver.call("cuStreamBeginCapture_v2", handle, _CAPTURE_RELAXED)
                for name, blocks in launches:
                    launch = self._kernels[name].prepared_async_call
                    launch((blocks, 1), (THREADS, 1, 1), stream, self._table)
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
    """Let each kernel of a chain start before the last has ended, and wait for it by itself."""
    sources, targets = (ctypes.c_void_p * edges)(), (ctypes.c_void_p * edges)()
    count = ctypes.c_size_t(edges)
    driver.call("cuGraphGetEdges_v2", graph, sources, targets, None, ctypes.byref(count))
    driver.call("cuGraphRemoveDependencies_v2", graph, sources, targets, None, count)
    kinds = _PROGRAMMATIC_EDGE * edges
    driver.call("cuGraphAddDependencies_v2", graph, sources, targets, kinds, count)


def _count_launches(commands: Sequence[Command]) -> int | None:
    """None if the host has a part in them."""
    total = 0
    for command in commands:
        if isinstance(command, Launch):
            total += 1
        elif isinstance(command, Repeat) and (size := _count_launches(command.body)) is not None:
            total += command.turns * size
        else:
            return None
    return total
