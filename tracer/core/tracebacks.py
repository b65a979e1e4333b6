"""Making a traceback lead to the user's line, and not through our own frames."""

import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import TypeVar

from tracer.core.errors import Location, is_internal

Error = TypeVar("Error", bound=BaseException)

# From our own code these mostly mean a bug in it, and a report of that needs our frames.
_BUGS = (AssertionError, KeyError, NameError, UnboundLocalError)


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
    entries = list(_entries(error))
    is_bug = isinstance(error, _BUGS) and is_internal(entries[-1].tb_frame)
    if not is_bug and os.environ.get("TRACER_FULL_TRACEBACKS", "0") in ("", "0"):
        _relink(error, [entry for entry in entries if not is_internal(entry.tb_frame)])


def leading_to(location: Location, error: Error) -> Error:
    """The error, whose traceback now ends at a line that was traced earlier, unless it passes
    through the user's code already."""
    entries = list(_entries(error))
    is_ours = all(is_internal(entry.tb_frame) for entry in entries)
    if location.line and is_ours and not isinstance(error, _BUGS):
        frame = _frame_at(location)
        _relink(error, [*entries, TracebackType(None, frame, frame.f_lasti, location.line)])
    return error


def _frame_at(location: Location) -> FrameType:
    """A finished frame whose code claims to be that whole line."""
    code = compile("frames.append(here())", location.file, "eval")
    # Each entry puts one two-byte instruction on the first line, at no column. Under a debugger or
    # profiler, CPython 3.11 writes past the end of an array if there are more entries than that.
    table = bytes([0x80 | 13 << 3, 0]) * (len(code.co_code) // 2)
    code = code.replace(co_name=location.function, co_firstlineno=location.line, co_linetable=table)
    frames: list[FrameType] = []
    eval(code, {"frames": frames, "here": sys._getframe})
    return frames.pop()
