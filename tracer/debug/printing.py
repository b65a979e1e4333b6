"""Looking at values as a program runs, where Python's `print` would show only their stand-ins.

These calls happen in program order, once each time that the program reaches them: derivatives do
not repeat them, and under `vmap` a call on mapped values is made for each element.
"""

import builtins
import string
from collections.abc import Mapping, Sequence
from typing import Any

from tracer.control_flow.callbacks import ARRAYS, NUMERIC, host_effect
from tracer.transforms.arguments import Function, require_callable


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
    """Matches fields with arguments, and looks at no values."""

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
