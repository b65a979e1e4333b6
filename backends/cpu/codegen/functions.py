"""Makes a stage a function of its own. Stages that differ only in their buffers share one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tracer.core.dtypes import INT64

from ...codegen.builder import Kernel
from ...codegen.host import Target
from ...codegen.kernel_ir import Module, Operand, Value
from ...codegen.points import Environment
from ...loop_ir.expressions import Buffer
from ...loop_ir.stages import Stage, describe
from ..schedule.register_tiles import choose_schedule
from . import nest


class StageFunctions:
    kernel_type = Kernel

    def __init__(self, module: Module, target: Target) -> None:
        self.module = module
        self.target = target
        self.names: dict[Hashable, str] = {}

    def call(
        self,
        caller: Kernel,
        stage: Stage,
        pointers: Mapping[Buffer, Value],
        arguments: Mapping[str, Value],
        ahead: Sequence[tuple[Value, int]],
        repeats: float,
    ) -> None:
        """Run a flattened stage. The arguments are as in `Environment` and `choose_schedule`."""
        used = dict.fromkeys(expr.attribute for expr in stage.exprs if expr.op == "argument")
        given = [*pointers.values(), *[arguments[name] for name in used], *[x for x, _ in ahead]]
        written = {buffer.storage for buffer in stage.writes}
        unchanging = frozenset(buffer for buffer in pointers if buffer.storage not in written)
        donor = _donor_copied_by(stage)
        roles = {x: f"{number} {x in unchanging} {x is donor}" for number, x in enumerate(pointers)}
        key = (describe(stage, roles.__getitem__), repeats, *[nbytes for _, nbytes in ahead])
        if key not in self.names:
            self.names[key] = f"stage{len(self.names)}"
            k = self.kernel_type(self.module, self.names[key], [value.dtype for value in given])
            parameters = iter(k.parameters)
            own = Environment(
                {buffer: next(parameters) for buffer in pointers},
                {name: next(parameters) for name in used},
                unchanging,
                [(next(parameters), nbytes) for _, nbytes in ahead],
            )
            if donor:
                with k.when(own.pointers[stage.writes[0]].equals(own.pointers[donor])):
                    k.finish()
            nest.generate(k, stage, choose_schedule(stage, self.target, repeats), own)
            self.module.announce(k.function)
        caller.call(self.names[key], *given)


def _donor_copied_by(stage: Stage) -> Buffer | None:
    """A donated input that the stage only copies to a result which may be that very memory."""
    (target, value), *others = stage.stores
    if others or value.op != "load" or not value.attribute.is_same_element(target):
        return None
    return target.buffer.overwrites if stage.reads == [target.buffer.overwrites] else None


# Polling for signals inside a stage that runs for a long time, so that Ctrl-C stops it.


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
