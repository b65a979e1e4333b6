"""Writes a loop nest as a function of its own, and hands finished functions to LLVM in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tracer.core.dtypes import INT64

from ...codegen.builder import Kernel
from ...codegen.host import Target
from ...codegen.kernel_ir import Function, Module, Operand, Value
from ...codegen.points import Environment
from ...runtime.native import Compilation
from ...runtime.thread_pool import thread_count
from ..cost_model import CostModel
from ..schedule.outlining import donor_copied_by
from ..schedule.schedules import Piece
from .nest import generate

# How promptly Ctrl-C is seen, in the cost model's adds, each of which is also about an instruction
LONG_WORK = 3e8
"""About 0.1 s. A program, a stage or a job that may take longer than this polls for signals."""
WORK_BETWEEN_POLLS = 3_000_000
"""About a millisecond."""
# Shorter loops are left as they are, so a test is rarely added to an innermost one.
_LONG_LOOP = 20 * WORK_BETWEEN_POLLS


def write_function(k: Kernel, piece: Piece, parameters: Sequence[Value]) -> None:
    """Write a piece's loop nest, whose parameters are its buffers, arguments and streams."""
    stage, given = piece.nest.stage, iter(parameters)
    pointers = {buffer: next(given) for buffer in stage.buffers}
    arguments = {name: next(given) for name in stage.arguments}
    ahead = [(next(given), stream.nbytes) for stream in piece.streams]
    if donor := donor_copied_by(stage):
        with k.when(pointers[stage.writes[0]].equals(pointers[donor])):
            k.finish()
    generate(k, piece.nest, Environment(pointers, arguments, stage.unchanging, ahead))
    k.module.announce(k.function)


class PollingKernel(Kernel):
    """A function whose long loops poll, and which returns early if the call is interrupted."""

    @contextmanager
    def loop(self, count: Operand, *, always_runs: bool = False) -> Iterator[Value]:
        with super().loop(count, always_runs=always_runs) as counter:
            yield counter
            turn = _instructions_run(self._scopes[-1].block)
            if turn * _trips(counter) > _LONG_LOOP:
                period = 1 << (WORK_BETWEEN_POLLS // turn).bit_length()
                with (
                    self.when((counter & (period - 1)).equals(0), rarely=True),
                    self.when(self.call("tracer_poll", result=INT64).differs(0)),
                ):
                    self.finish()


def _instructions_run(block: Sequence[Value]) -> int:
    """Count the instructions that one run of a block executes at most."""
    return len(block) + sum(_trips(x) * _instructions_run(y) for x in block for y in x.blocks)


def _trips(owner: Value) -> int:
    is_counted = owner.op == "loop" and owner.operands[0].op == "constant"
    return int(owner.operands[0].attribute) if is_counted else 1


class Batches:
    """Lets LLVM compile a module's first functions while Python is still writing the rest.

    Sizes alone decide where it is cut, and each batch is ready about when LLVM ends the last.
    """

    def __init__(self, target: Target, model: CostModel, effort: int = 1) -> None:
        self._target, self._growth, self._effort = target, model.batch_growth, effort
        self._started: list[Compilation] = []
        self._taken: set[Function] = set()
        self._waiting: list[Function] = []
        self._size, self._enough = 0, model.first_batch

    def take(self, module: Module, function: Function) -> None:
        """Accept a function to which nothing more will be added."""
        self._waiting.append(function)
        self._size += _instructions_in(function.body)
        if self._size >= self._enough and thread_count() > 1:
            self._started.append(self._compilation(module, self._waiting))
            self._started[-1].start()
            self._taken.update(self._waiting)
            self._waiting, self._size, self._enough = [], 0, self._size * self._growth

    def finish(self, module: Module) -> list[bytes]:
        """Return the object code of every batch."""
        rest = [function for function in module.functions.values() if function not in self._taken]
        return [batch.code() for batch in (*self._started, self._compilation(module, rest))]

    def _compilation(self, module: Module, functions: list[Function]) -> Compilation:
        visible = {function.name: replace(function, exported=True) for function in functions}
        return Compilation(replace(module, functions=visible), self._target, self._effort)


def _instructions_in(block: list[Value]) -> int:
    return len(block) + sum(_instructions_in(inner) for value in block for inner in value.blocks)
