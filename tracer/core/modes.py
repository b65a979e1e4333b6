"""The debugging modes of a thread, and the way into every transform, where they apply."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from tracer.core.errors import hide_own_frames
from tracer.core.tracing import OPEN_TRACES, Trace, current_trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _ThreadState(threading.local):
    in_python = False
    """Whether jitted functions, loops and branches are run by Python."""
    supervisor: Callable[..., Any] | None = None
    """`(function, args, kwargs) -> result`, which makes each outermost call of a transform."""
    is_supervised = False
    """Whether such a call is under way."""


modes = _ThreadState()

_NEVER_ENTERED = Trace("debugging")


def is_debugging() -> bool:
    return modes.in_python or modes.supervisor is not None


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    # The dispatcher watches this list anyway, so calls pay nothing for there being modes.
    OPEN_TRACES.append(_NEVER_ENTERED)
    outer = getattr(modes, name)
    try:
        setattr(modes, name, value)
        yield
    finally:
        setattr(modes, name, outer)
        OPEN_TRACES.remove(_NEVER_ENTERED)


def entry_point(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function by which the user's code is traced or run."""

    @functools.wraps(function)
    def enter(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            if modes.supervisor is None or modes.is_supervised or current_trace():
                return function(*args, **kwargs)
            with setting("is_supervised", True):
                result: Result = modes.supervisor(function, args, kwargs)
                return result
        except Exception as error:
            hide_own_frames(error)
            raise

    return enter
