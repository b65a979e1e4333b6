"""Observing a program as it runs: its values with `print` and `callback`, its time with `profile`.

Prints and callbacks happen in program order, once each time that the program reaches them:
derivatives do not repeat them, and under `vmap` a call on mapped values is made for each element.
"""

import builtins
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracer.control_flow.callbacks import ARRAYS, NUMERIC, host_effect
from tracer.core.context import entry_point
from tracer.core.tracing import require_untraced, to_array
from tracer.jit.api import Jitted, jit
from tracer.transforms.arguments import Function, require_callable
from tracer.transforms.inspection import ShapeDtypeStruct

_SECONDS = 0.2
_MOST_ROWS = 30
_WIDEST_CELL = 44


def callback(callback: Function, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Call `callback(*args, **kwargs)`, with NumPy arrays in place of arrays and numbers.

    Calls are in order whether or not that is asked for with `ordered`.
    """
    require_callable("debug.callback", callback)
    host_effect(callback, args, kwargs, NUMERIC)


def print(fmt: str, *args: Any, ordered: bool = False, **kwargs: Any) -> None:
    """Print `fmt.format(*args, **kwargs)`. An f-string would be formatted too early."""
    if not isinstance(fmt, str):
        raise TypeError(
            f"`debug.print` needs a format string first, got {type(fmt).__name__}.\n"
            'Write `debug.print("{}", x)`.'
        )
    _FieldChecker().vformat(fmt, args, kwargs)
    host_effect(_print, (fmt, *args), kwargs, ARRAYS)


def _print(fmt: str, /, *args: Any, **kwargs: Any) -> None:
    builtins.print(fmt.format(*args, **kwargs))


class _FieldChecker(string.Formatter):
    """This formatter matches fields with arguments, and looks at no values."""

    def get_field(
        self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[str, int | str]:
        name = field_name.partition(".")[0].partition("[")[0]
        key = int(name) if name.isdecimal() else name
        if key not in (*range(len(args)), *kwargs):
            raise ValueError(
                f"`debug.print` got no argument for the field `{{{field_name}}}`.\n"
                'Pass one for each, as in `debug.print("{} {y}", x, y=y)`.'
            )
        return "", key

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def check_unused_args(
        self, used_args: set[int | str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args]:
            raise ValueError(
                f"`debug.print` got the arguments {unused}, for which its format has no field.\n"
                'Write `debug.print("x is {}", x)`, with a plain string and not an f-string.'
            )


@dataclass(frozen=True, repr=False)
class Profile:
    """A profile holds the time of each kernel, and prints as a table."""

    kernels: list[Any]
    """The slowest comes first. Each has its `name`, `operations` and `lines`, and its `seconds`
    and `runs` in one call."""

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
        line = "  ".join(map("{{:{}{}}}".format, ">>><<<", widths))
        return "\n".join(line.format(*row).rstrip() for row in rows)


def _cell(items: list[str]) -> str:
    text = ", ".join(items)
    return text if len(text) <= _WIDEST_CELL else f"…{text[1 - _WIDEST_CELL :]}"


@entry_point
def profile(fun: Function, /, *args: Any, **kwargs: Any) -> Profile:
    """Measure the time that each kernel takes in `fun(*args, **kwargs)`, compiled for the CPU.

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
