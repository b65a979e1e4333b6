"""`profile`: where the time of a compiled call goes."""

from dataclasses import dataclass
from typing import Any

from tracer.core.modes import entry_point
from tracer.core.tracing import require_untraced, to_array
from tracer.jit.api import Jitted, jit
from tracer.transforms.arguments import Function, require_callable
from tracer.transforms.inspection import ShapeDtypeStruct

_SECONDS = 0.2
_MOST_ROWS = 30
_WIDEST_CELL = 44


@dataclass(frozen=True, repr=False)
class Profile:
    """Prints as a table."""

    kernels: list[Any]
    """Slowest first, each with its `name`, `operations` and `lines`, and its `seconds` and `runs`
    in one call."""

    @property
    def seconds(self) -> float:
        return float(sum(kernel.seconds for kernel in self.kernels))

    def __repr__(self) -> str:
        total, rest = self.seconds, self.kernels[_MOST_ROWS:]

        def spent(seconds: float) -> list[str]:
            return [f"{seconds * 1e6:,.1f}", f"{seconds / (total or 1):.0%}"]

        rows = [["µs", "share", "runs", "kernel", "operations", "lines"]]
        rows += [
            [*spent(x.seconds), f"{x.runs:,.0f}", x.name, _cell(x.operations), ", ".join(x.lines)]
            for x in self.kernels[:_MOST_ROWS]
        ]
        if rest:
            rows.append([*spent(sum(x.seconds for x in rest)), "", f"{len(rest)} more", "", ""])
        rows.append([*spent(total), "", "all", "", ""])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        line = "  ".join(
            f"{{:{side}{width}}}" for side, width in zip(">>><<<", widths, strict=True)
        )
        return "\n".join(line.format(*row).rstrip() for row in rows)


def _cell(items: list[str]) -> str:
    text = ", ".join(items)
    return text if len(text) <= _WIDEST_CELL else f"…{text[1 - _WIDEST_CELL :]}"


@entry_point
def profile(fun: Function, /, *args: Any, **kwargs: Any) -> Profile:
    """The time that each kernel takes in `fun(*args, **kwargs)`, compiled for the CPU.

    The call is repeated for a fifth of a second, with any effects. No argument is donated.
    """
    require_callable("debug.profile", fun)
    jitted = fun if isinstance(fun, Jitted) else jit(fun)
    lowered, operands = jitted._caller.lower(args, kwargs)
    if any(isinstance(x, ShapeDtypeStruct) for x in operands):
        raise TypeError(
            "`debug.profile` runs the call, so it needs arrays, and not only shapes.\n"
            "To see the kernels without running them, use `jit(f).lower(*args)`."
        )
    arrays = [to_array(x, borrow=True) for x in operands]
    require_untraced(arrays)
    kernels = lowered.inspection.profile(arrays, _SECONDS)
    return Profile(sorted(kernels, key=lambda kernel: -kernel.seconds))
