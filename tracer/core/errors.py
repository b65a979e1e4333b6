"""The errors that tracer raises, and where in the user's program they arose."""

import ast
import inspect
import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn, TypeVar

Error = TypeVar("Error", bound=BaseException)

_INTERNAL = ("tracer.", "numpy.", "opt_einsum.", "contextlib")
_MOST_MODULES = 10_000
# From our own code these mostly mean a bug in it, and a report of that needs our frames.
_BUGS = (AssertionError, KeyError, NameError, UnboundLocalError)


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
    """Spell a value that compiled code checked in an int64, where a larger one saturates."""
    return f"{value} or more" if value == 2**63 - 1 else show_integer(int(value))


def show_integer(value: int) -> str:
    """Spell an integer, or its length if it is one that Python might refuse to print."""
    return str(value) if value.bit_length() < 256 else f"<{value.bit_length()} bits>"


def index_error(index: int, size: int, axis: int) -> IndexError:
    """Return the error for an index out of range, whether tracing or running finds it."""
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
        """Return this location, or if it has no line of its own, that of the node around it."""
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
    """Return whether a frame is ours, or of a library that passes the user's calls on to us."""
    return _is_internal[frame.f_globals.get("__name__")]


def user_location(skipped: int = 1) -> Location:
    """Return the user's innermost line, past `skipped` frames that are known to be internal.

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
    """Return the function that the user's code is calling, if that can be found."""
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
    end = place and (place.end_lineno, place.end_col_offset)
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(lines))):
            if isinstance(node, ast.Call) and (node.end_lineno, node.end_col_offset) == end:
                return ast.unparse(node.func)
    return name


def _entries(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _relink(error: BaseException, entries: list[TracebackType]) -> None:
    rest = None
    for entry in reversed(entries):
        rest = TracebackType(rest, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = rest


def hide_own_frames(error: BaseException) -> None:
    """Leave only the user's frames in a traceback, unless it shows a bug of ours."""
    entries = list(_entries(error))
    is_bug = isinstance(error, _BUGS) and is_internal(entries[-1].tb_frame)
    if not is_bug and os.environ.get("TRACER_FULL_TRACEBACKS", "0") in ("", "0"):
        _relink(error, [entry for entry in entries if not is_internal(entry.tb_frame)])


def leading_to(location: Location, error: Error) -> Error:
    """Make a traceback end at a line that was traced earlier, if it has none of the user's."""
    entries = list(_entries(error))
    is_ours = all(is_internal(entry.tb_frame) for entry in entries)
    if location.line and is_ours and not isinstance(error, _BUGS):
        frame = _frame_at(location)
        _relink(error, [*entries, TracebackType(None, frame, frame.f_lasti, location.line)])
    return error


def _frame_at(location: Location) -> FrameType:
    """Return a finished frame whose code claims to be that whole line."""
    code = compile("frames.append(here())", location.file, "eval")
    # Each entry puts one two-byte instruction on the first line, at no column. Under a debugger or
    # profiler, CPython 3.11 writes past the end of an array if there are more entries than that.
    table = bytes([0x80 | 13 << 3, 0]) * (len(code.co_code) // 2)
    code = code.replace(co_name=location.function, co_firstlineno=location.line, co_linetable=table)
    frames: list[FrameType] = []
    eval(code, {"frames": frames, "here": sys._getframe})
    return frames.pop()


# What to tell someone who looks for a name that NumPy, JAX or Theano has, and tracer has not.
_ADVICE = {
    "function": "Write a Python function, and compile it with `tracer.jit`",
    "shared": "Pass the value as an argument, and return the new one",
    "tree_map tree_leaves tree_flatten": "Use `tracer.tree`, as in `tracer.tree.map`",
    "pmap shard_map sharding make_mesh NamedSharding P with_sharding_constraint": (
        "A program runs on one device. To map, use `tracer.vmap`, which takes an `axis_name`; for "
        "several processes, `tracer.distributed`"
    ),
    "core extend interpreters": "JAX's internals have no counterpart here. Try `tracer.jax`",
    "random": "Use `tracer.random`, whose samplers take a key",
    "seed rand randn default_rng RandomState": (
        "There is no hidden state: write `random.normal(random.key(seed), shape)`"
    ),
    "scalar vector matrix dscalar dvector dmatrix fscalar fvector fmatrix ivector": (
        "There are no symbolic variables to declare: a function's arguments take their place"
    ),
    "set_subtensor inc_subtensor put": "Write `x.at[i].set(value)`, or `.add(value)`",
    "float16 bfloat16": "The floats are float32 and float64",
    "save load": "Use `tracer.save` and `tracer.load`",
}


def explain_missing(namespace: dict[str, Any]) -> None:
    """Give a module a `__getattr__`, unseen by type checkers, which would take any name then."""

    def explain(name: str) -> NoReturn:
        fault = f"module {namespace['__name__']!r} has no attribute {name!r}"
        advice = None if name.startswith("_") else _advice(name)
        raise AttributeError(f"{fault}.\n{advice}." if advice else fault)

    namespace["__getattr__"] = explain


def _advice(name: str) -> str | None:
    for names, advice in _ADVICE.items():
        if name in names.split():
            return advice
    for other in ("tracer.numpy", "tracer.nn", "tracer.lax"):
        if other in sys.modules and name in vars(sys.modules[other]):
            return f"It is in `{other}`"
    return None
