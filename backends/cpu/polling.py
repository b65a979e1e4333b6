"""Polling for signals inside a stage that runs for a long time, so that Ctrl-C stops it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tracer.core.dtypes import INT64

from ..builder import Kernel
from ..kernel import Operand, Value
from .functions import StageFunctions

# Work is in the units of the cost model, each of which is also about one instruction.
LONG_WORK = 3e8
"""About 0.1 s. A program, a stage or a job that may take longer than this polls."""
WORK_BETWEEN_POLLS = 3_000_000
"""About a millisecond."""
# Shorter loops are left as they are, so a test is rarely added to an innermost one.
_LONG_LOOP = 20 * WORK_BETWEEN_POLLS


class _PollingKernel(Kernel):
    """A function whose long loops poll, and which returns early if the call is interrupted."""

    @contextmanager
    def loop(self, count: Operand, *, always_runs: bool = False) -> Iterator[Value]:
        with super().loop(count, always_runs=always_runs) as counter:
            yield counter
            turn = _instructions(self._scopes[-1].block)
            if turn * _trips(counter) > _LONG_LOOP:
                period = 1 << (WORK_BETWEEN_POLLS // turn).bit_length()
                with (
                    self.when((counter & (period - 1)).equals(0), rarely=True),
                    self.when(self.call("tracer_poll", result=INT64).differs(0)),
                ):
                    self.finish()


class PollingFunctions(StageFunctions):
    """Writes the functions of long stages, and numbers them together with those of the others."""

    kernel_type = _PollingKernel

    def __init__(self, others: StageFunctions) -> None:
        super().__init__(others.module, others.target)
        self.names = others.names


def _instructions(block: Sequence[Value]) -> int:
    """Count the instructions that one run of a block executes at most."""
    return len(block) + sum(_trips(x) * _instructions(inner) for x in block for inner in x.blocks)


def _trips(owner: Value) -> int:
    is_counted = owner.op == "loop" and owner.operands[0].op == "constant"
    return int(owner.operands[0].attribute) if is_counted else 1
