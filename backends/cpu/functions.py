"""Makes a stage a function of its own. Stages that differ only in their buffers share one."""

from collections.abc import Hashable, Mapping, Sequence

from ..builder import Kernel
from ..expressions import Buffer
from ..kernel import Module, Value
from ..points import Environment
from ..stages import Stage, describe
from . import nest
from .schedule import choose_schedule
from .target import Target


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
