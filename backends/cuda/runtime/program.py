"""A compiled program, loaded on a GPU, and the host's part in running it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tracer.core.dtypes import INT64, UINT8
from tracer.core.graph import Graph, NumpyArray, Type

from ...loop_ir.messages import Message, link
from .. import pipeline
from . import driver
from .code import Action, AsLongAs, Code, OneOf, Replay, Times
from .driver import cuda
from .executable import STOPPED, Executable, HostCall, Scalar, Verify
from .gpu import Gpu
from .memory import aligned

LARGEST_INLINE, MOST_INLINE = 1024, 4096
"""The bytes of one host argument, and of all, that may travel behind the table."""

_TURNS_AHEAD = 16
"""How far a loop runs ahead of the GPU, and so how much of it runs on after a Ctrl-C."""

_launch = driver.library.cuGraphLaunch
_copy_to_device = cuda.memcpy_htod_async


def program_of(gpu: Gpu, graph: Graph, donated: tuple[int, ...]) -> "Program":
    def load() -> Program:
        executable = graph.derive(
            ("executable", donated, gpu.target),
            lambda: pipeline.compile_graph(graph, donated, gpu.target),
        )
        return gpu.within(Program, gpu, executable)

    return graph.derive(("program", donated, gpu), load)


class Program:
    """Its methods are called within the GPU's context."""

    # As in a `Buffer`, the finaliser is a builtin in a slot.
    __slots__ = ("__del__", "__dict__")
    __del__: Callable[[], None]

    def __init__(self, gpu: Gpu, executable: Executable) -> None:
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
        self.actions = code.actions(executable.commands)

    def set_table(self, table: bytes) -> None:
        if table != self._written:
            self._written = None
            _copy_to_device(self.table.address, table, self.gpu.stream)
            self._written = table

    def replay(self, replay: Replay) -> None:
        if status := _launch(replay, self.gpu.stream_handle):
            driver.check("cuGraphLaunch", status)


def can_fail(action: Action) -> bool:
    """A check or a callback may raise, and a loop may be interrupted."""
    if isinstance(action, OneOf):
        return any(can_fail(inner) for body in action.bodies for inner in body)
    return not isinstance(action, Replay)


class Run:
    """One call of a program that needs the host. It leaves the GPU to others during a callback."""

    def __init__(self, program: Program, table: bytes, arena: int) -> None:
        self._program, self._gpu = program, program.gpu
        self._table, self._arena = table, arena

    def carry_out(self, actions: Sequence[Action]) -> None:
        """Called from outside the GPU's context."""
        requests = self._follow(actions)
        answer: list[tuple[int, NumpyArray]] = []
        while request := self._gpu.within(self._advance, requests, answer):
            command, operands = request
            callback = self._program.executable.callbacks[command.callback]
            values = callback.function(*operands)
            places = zip(command.offsets[len(operands) :], callback.results, strict=True)
            answer = [
                (offset, np.broadcast_to(np.asarray(value, type.dtype), type.shape))
                for (offset, type), value in zip(places, values or (), strict=True)
            ]

    def _advance(
        self, requests: Iterator[HostCall], answer: Sequence[tuple[int, NumpyArray]]
    ) -> tuple[HostCall, list[NumpyArray]] | None:
        """Up to the next callback, whose operands it fetches."""
        gpu = self._gpu
        if gpu.fault[0]:  # A second Ctrl-C cut the last `_stop` short.
            self._stop()
        self._program.set_table(self._table)
        for offset, values in answer:
            gpu.write(self._arena + offset, values)
        try:
            if (command := next(requests, None)) is None:
                return None
            types = self._program.executable.callbacks[command.callback].operands
            places = zip(command.offsets, types, strict=False)
            operands = [gpu.read(self._arena + offset, type) for offset, type in places]
            self._verify()
            return command, operands
        except BaseException:
            self._stop()
            raise

    def _follow(self, actions: Sequence[Action]) -> Iterator[HostCall]:
        for action in actions:
            match action:
                case Replay():
                    self._program.replay(action)
                case Verify():
                    self._verify()
                case HostCall():
                    if not self._send_directly(action):
                        yield action
                case Times(turns, body):
                    for turn in range(1, turns + 1):
                        yield from self._follow(body)
                        if turn % _TURNS_AHEAD == 0:
                            self._verify()
                case AsLongAs(test, goes_on, body):
                    yield from self._follow(test)
                    while self._number(goes_on):
                        yield from self._follow(body)
                        yield from self._follow(test)
                case OneOf(choice, bodies):
                    yield from self._follow(bodies[self._number(choice)])

    def _send_directly(self, call: HostCall) -> bool:
        """Whether this is a collective's message, which a CUDA-aware MPI has sent as it lies."""
        message = self._program.executable.callbacks[call.callback].function
        if not (isinstance(message, Message) and link().sends_from_gpu(message)):
            return False
        self._verify()  # MPI knows nothing of our stream.
        link().exchange(message, *[self._arena + offset for offset in call.offsets])
        return True

    def _number(self, scalar: Scalar) -> int:
        value = self._gpu.read(self._arena + scalar.offset, Type((), scalar.dtype))
        self._raise_fault()
        return int(value)

    def _verify(self) -> None:
        self._gpu.wait()
        self._raise_fault()

    def _raise_fault(self) -> None:
        number, operand = self._gpu.fault.tolist()
        if number:
            callback = self._program.executable.callbacks[number - 1]
            callback.function(
                *[np.full(shape, operand, dtype) for shape, dtype in callback.operands]
            )
            raise AssertionError("The callback of a failed check did not raise.")

    def _stop(self) -> None:
        fault: Any = self._gpu.fault
        fault[0] = STOPPED
        self._gpu.wait()
        fault[:] = 0
