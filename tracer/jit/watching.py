"""Watching which of the user's code runs while a function is traced.

Python 3.12 and later report that through `sys.monitoring`, at no cost to the rest of the code.
Python 3.11 has only the hooks of profilers and debuggers, and the one that is free is borrowed.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.context import context, overriding
from tracer.core.process import LOCK
from tracer.jit.guards import SCALARS, Guard

_LIBRARIES = frozenset({"tracer", "numpy", "scipy", "opt_einsum", "llvmlite"})
_STANDARD_FOLDER = os.path.dirname(os.__file__)
_SPARE_TOOL_IDS = (4, 3)
"""The ids that `sys.monitoring` does not reserve for debuggers, profilers and the like."""


def is_library(module: Any) -> bool:
    """Return whether the module of this name is ours or a dependency, and holds no user's state."""
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(4096)
def is_users(module: str | None) -> bool:
    """Return whether a module is neither such a library nor a part of Python."""
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return not is_library(package) and not package.startswith("namedtuple_")
    # The user's own `wave.py` hides the standard module.
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is not None and not file.startswith(_STANDARD_FOLDER)


@dataclass
class Run:
    """A code object that has run, and the objects that its frames have held."""

    code: CodeType
    globals: dict[str, Any]
    objects: dict[int, Any] = field(default_factory=dict)
    arrays: weakref.WeakValueDictionary[int, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )
    """NumPy arrays are held weakly, since a loop may make any number of large ones."""

    def hold(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            self.arrays[id(value)] = value
        elif not issubclass(kind, (Array, *SCALARS)):
            self.objects[id(value)] = value


class Watch:
    """What has run on one thread during one trace of a jitted function."""

    def __init__(self) -> None:
        self.runs: dict[tuple[int, int], Run] = {}
        self.inherited: list[Guard] = []
        """The guards of the jitted functions that it has called, whose code need not have run."""
        self.is_complete = True
        """This is false if other tools left no hook by which to watch."""
        self.is_provisional = False
        """Whether one of those functions may do something else when it is called again."""

    def _run_of(self, frame: FrameType | None) -> Run | None:
        return frame and self.runs.get((id(frame.f_code), id(frame.f_globals)))

    def note_start(self, frame: FrameType) -> None:
        """Note a frame that starts within the trace. Outside it, only a finaliser can start."""
        is_within = context.trace or context.in_python  # `ensure_compile_time_eval` suspends it.
        if is_within and not self._run_of(frame) and not _is_importing(frame):
            self.runs[id(frame.f_code), id(frame.f_globals)] = Run(frame.f_code, frame.f_globals)

    def note_return(self, frame: FrameType, result: Any) -> None:
        if run := self._run_of(frame):
            closure = run.code.co_freevars  # Those are found by their names, as globals are.
            if frame.f_locals is not frame.f_globals:
                for name, value in list(frame.f_locals.items()):
                    if name not in closure:
                        run.hold(value)
            (self._run_of(frame.f_back) or run).hold(result)


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether the traced function is importing a module, which happens only once."""
    while frame and frame.f_code is not watched.__code__:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def watched(function: Callable[[], Any]) -> tuple[Any, Watch]:
    """Call `function`, and return its result together with what ran."""
    outer, watch = context.watch, Watch()
    watch.is_complete = outer is None or outer.is_complete
    with overriding("watch", watch), contextlib.nullcontext() if outer else _hooked(watch):
        return function(), watch


if sys.version_info >= (3, 12):
    _monitoring, _events = sys.monitoring, sys.monitoring.events
    _outermost: list[Watch] = []

    def _on_event(code: CodeType, offset: int, *result: Any) -> Any:
        frame = sys._getframe(1)
        if not is_users(frame.f_globals.get("__name__")):
            return _monitoring.DISABLE
        if watch := context.watch:
            watch.note_return(frame, *result) if result else watch.note_start(frame)
        return None

    @functools.cache
    def _tool() -> int | None:
        tool = next((tool for tool in _SPARE_TOOL_IDS if not _monitoring.get_tool(tool)), None)
        if tool is not None:
            _monitoring.use_tool_id(tool, "tracer")
            for event in (_events.PY_START, _events.PY_RESUME, _events.PY_RETURN):
                _monitoring.register_callback(tool, event, _on_event)
        return tool

    @contextlib.contextmanager
    def _hooked(watch: Watch) -> Iterator[None]:
        """Turn events on until the last thread has finished tracing, since they come from all."""
        try:
            with LOCK:
                _outermost.append(watch)
                watch.is_complete = (tool := _tool()) is not None
                if tool is not None:
                    events = _events.PY_START | _events.PY_RESUME | _events.PY_RETURN
                    _monitoring.set_events(tool, events)
            yield
        finally:
            with LOCK:
                _outermost.remove(watch)
                if not _outermost and (tool := _tool()) is not None:
                    _monitoring.set_events(tool, 0)

else:

    def _on_event(frame: FrameType, event: str, result: Any) -> Any:
        is_wanted = event == "call" or event == "return"
        if is_wanted and is_users(frame.f_globals.get("__name__")) and (watch := context.watch):
            watch.note_start(frame) if event == "call" else watch.note_return(frame, result)
            return _on_event
        return None

    @contextlib.contextmanager
    def _hooked(watch: Watch) -> Iterator[None]:
        """Borrow the profiler's hook if it is free: a `breakpoint()` would take the debugger's."""
        is_profiling = sys.getprofile() is not None
        get, put = (
            (sys.gettrace, sys.settrace) if is_profiling else (sys.getprofile, sys.setprofile)
        )
        if get() is None:
            put(_on_event)
        try:
            yield
        finally:
            watch.is_complete = get() is _on_event
            if watch.is_complete:
                put(None)
