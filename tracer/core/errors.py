"""The errors that tracer raises, and where in the user's program they arose."""

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple

_INTERNAL = ("tracer.", "numpy.", "opt_einsum.", "contextlib")
_MOST_MODULES = 10_000


class ShapeError(TypeError, ValueError):
    """Shapes do not fit an operation. JAX raises the first base class, and NumPy the second."""


class DTypeError(TypeError):
    """A dtype is not supported, or does not fit an operation."""


class ConcretizationError(TypeError):
    """Python needed the value of an array that is not known while tracing."""


class EscapedTracerError(RuntimeError):
    """A traced value was used after, or outside, the transform that made it."""


class DonatedError(RuntimeError):
    """An array was used after it was donated to a jitted call."""


class NonlinearError(TypeError):
    """A custom rule had to be transposed, but is not linear."""


class InvalidIRError(AssertionError):
    """A pass broke a rule of the graph or of the kernel IR. This is a bug in tracer."""


def show_checked(value: int) -> str:
    """Compiled code holds what it checks in an int64, where a larger unsigned value saturates."""
    return f"{value} or more" if value == 2**63 - 1 else show_integer(int(value))


def show_integer(value: int) -> str:
    """Python refuses to print a very long one."""
    return str(value) if value.bit_length() < 256 else f"<{value.bit_length()} bits>"


def index_error(index: int, size: int, axis: int) -> IndexError:
    """The error for an index out of range, whether it is found while tracing or while running."""
    fault = f"Index {show_checked(index)} is out of bounds for axis {axis} with size {size}"
    if -size <= index < size:
        fault += ": a slice must fit whole from its start, and a segment id cannot be negative"
    return IndexError(
        f'{fault}.\nTo allow it, pass `mode="clip"`, `"fill"` or `"drop"`, as in '
        '`x.at[i].get(mode="clip")`.'
    )


class Location(NamedTuple):
    """A line of the user's, and how a node comes from it."""

    file: str
    line: int
    function: str
    derivative_of: str = ""
    """The operation there whose derivative the node helps to compute, if any."""
    is_backward: bool = False

    def within(self, caller: "Location") -> "Location":
        """This location, or if it has no line of its own, that of the node around it."""
        if self.line:
            return self
        return caller._replace(is_backward=True) if self.is_backward else caller


CALLERS_LINE = Location("", 0, "")


class _Modules(dict[object, bool]):
    """Whether the module of each name is internal."""

    def __missing__(self, name: object) -> bool:
        if len(self) > _MOST_MODULES:
            self.clear()
        return self.setdefault(name, str(name).startswith(_INTERNAL))


_is_internal = _Modules()


def is_internal(frame: FrameType) -> bool:
    """Whether a frame is ours, or of a library that passes the user's calls on to us."""
    return _is_internal[frame.f_globals.get("__name__")]


def user_location(skipped: int = 1) -> Location:
    """The line of the innermost frame that is not internal, as the `skipped` ones are known to be.

    Every node comes this way, so it spares itself the calls of `is_internal` and of `Location`.
    """
    frame: FrameType = sys._getframe(skipped)
    while _is_internal[frame.f_globals.get("__name__")] and (caller := frame.f_back):
        frame = caller
    code = frame.f_code
    return tuple.__new__(Location, (code.co_filename, frame.f_lineno, code.co_name, "", False))


def describe_location(location: Location) -> str:
    return f"{os.path.basename(location.file)}:{location.line}" if location.line else "the call"


@contextmanager
def naming_the_call() -> Iterator[None]:
    """Add to a `ConcretizationError` which foreign function asked for the value."""
    try:
        yield
    except ConcretizationError as error:
        if (name := _called_name()) not in (None, "float"):
            error.args = (
                f"{error}\n`{name}` asked for it, and cannot take a traced value: look for its "
                "like in `tracer.numpy` or `tracer.scipy`, or call it through `pure_callback`.",
            )
        raise


def _called_name() -> str | None:
    """The function that the user's code is calling, if that can be found."""
    frame, name = sys._getframe(1), None
    while frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("numpy", "scipy", "tracer", "contextlib"):
            break
        if package in ("numpy", "scipy") and frame.f_code.co_name in frame.f_globals:
            name = frame.f_code.co_name
        frame = frame.f_back
    # A function written in C has no frame, so the name is read from the text of the call.
    place = inspect.getframeinfo(frame, context=0).positions
    lines = linecache.getlines(frame.f_code.co_filename)
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if (
                isinstance(node, ast.Call)
                and place
                and (
                    (node.end_lineno, node.end_col_offset)
                    == (place.end_lineno, place.end_col_offset)
                )
            ):
                return ast.unparse(node.func)
    return name
