"""The per-thread context: the open trace, the line that nodes are credited to, and the modes."""

from __future__ import annotations

import enum
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from tracer.core.errors import CALLERS_LINE, Location, hide_own_frames, user_location

if TYPE_CHECKING:
    from tracer.core.array import Array
    from tracer.core.tracing import Trace

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class NamedAxis(NamedTuple):
    name: Hashable
    size: int
    position: Array
    """This is each example's own place along the axis."""


@dataclass(eq=False)
class Context(threading.local):
    """All of the state that each thread has for itself."""

    trace: Trace | None = None
    """The innermost open trace, which records every operation."""
    location: Location | None = None
    """While a transform derives nodes from a node, the line that the user wrote for that."""
    site: Location | None = None
    """The user's line that was running when the present function began to be traced."""
    inherited: Location = CALLERS_LINE
    """The line that is credited with the nodes that our own code records at `site`."""
    in_python: bool = False
    """Whether jitted functions, loops and branches are run by Python."""
    supervisor: Callable[..., Any] | None = None
    """`(function, args, kwargs) -> result`, which makes each outermost call of a transform."""
    is_supervised: bool = False
    """Whether such a call is under way."""
    watch: Any = None
    """The `Watch` that notes which of the user's code runs while `jit` traces."""
    custom_calls: tuple[Any, ...] = ()
    """The calls of functions with custom derivatives that are being traced."""
    named_axes: tuple[NamedAxis, ...] = ()
    """The named axes of the `vmap`s whose functions are being traced, with the innermost last."""
    batched_axis: Hashable = None
    """The name, if any, of the axis over which a graph is being batched."""
    modes: dict[Mode, Any] = field(default_factory=dict)
    options: dict[str, tuple[Any, ExitStack]] = field(default_factory=dict)
    """The value that `config.update` has given each option, and the context that it holds open."""


context = Context()

OPEN_TRACES: list[Trace | None] = []
"""The open traces of all threads, and None for each open `setting`.

While it is empty, the native dispatcher need not ask Python about the thread's context.
"""


@contextmanager
def overriding(name: str, value: Any) -> Iterator[None]:
    """Give a field of this thread's context another value for a while."""
    outer = getattr(context, name)
    try:
        setattr(context, name, value)
        yield
    finally:
        setattr(context, name, outer)


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    """Override a field of which the native dispatcher must learn, as it must of a trace."""
    OPEN_TRACES.append(None)
    try:
        with overriding(name, value):
            yield
    finally:
        OPEN_TRACES.remove(None)


def is_debugging() -> bool:
    return context.in_python or context.supervisor is not None


def entry_point(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap a way into the user's code, to trim its tracebacks and to let `debug_nans` watch it."""

    @functools.wraps(function)
    def enter(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            if context.supervisor is None or context.is_supervised or context.trace:
                return function(*args, **kwargs)
            with setting("is_supervised", True):
                result: Result = context.supervisor(function, args, kwargs)
                return result
        except Exception as error:
            hide_own_frames(error)
            raise

    return enter


def current_location() -> Location:
    """Return the line to credit with a node that our own code is recording."""
    if fixed := context.location:
        return fixed
    location = user_location(3)
    return context.inherited if location == context.site else location


credited_to = functools.partial(overriding, "location")


class OwnLines:
    """Credits nodes to the lines of a function that is traced at `site`, or if ours, to its caller.

    A graph that `is_reused` has many callers, so it is only told which when it is inlined.
    """

    def __init__(self, site: Location, is_reused: bool) -> None:
        self.site, self.is_reused = site, is_reused

    def __enter__(self) -> None:
        self.outer = fixed, site, inherited = context.location, context.site, context.inherited
        caller = fixed or (inherited if self.site == site else self.site)
        context.inherited = CALLERS_LINE if self.is_reused else caller
        context.location, context.site = None, self.site

    def __exit__(self, *error: object) -> None:
        context.location, context.site, context.inherited = self.outer


class Mode:
    """A setting of a thread that changes what a function does, so that `jit` traces it for each.

    Its value is at first None. Programs tell only a true value from a false one.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.open_contexts: list[Any] = []
        """The value of each open context of any thread."""
        MODES.append(self)

    @property
    def value(self) -> Any:
        return context.modes.get(self)

    @contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        outer, context.modes[self] = self.value, value
        self.open_contexts.append(value)
        try:
            yield
        finally:
            context.modes[self] = outer
            self.open_contexts.remove(value)


MODES: list[Mode] = []


class Precision(enum.Enum):
    """`HIGHEST` is full precision, which products have unless told. The others allow TF32."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


PrecisionLike = Precision | str | None

_FULL = ("highest", "float32")
_REDUCED = ("high", "tensorfloat32", "default", "bfloat16", "fastest")

_TF32 = Mode("default_matmul_precision")


def allows_tf32(precision: PrecisionLike = None) -> bool:
    """Return whether a product may round float32 to TF32. None asks this thread's context."""
    if precision is None:
        return bool(_TF32.value)
    if isinstance(precision, Precision):
        return precision is not Precision.HIGHEST
    is_name = isinstance(precision, str)
    if is_name and precision in _FULL + _REDUCED:
        return precision in _REDUCED
    raise (ValueError if is_name else TypeError)(
        f"precision must be None, a `lax.Precision` or the name of one, got {precision!r:.60}.\n"
        f"Use one of {_FULL} for full precision, or of {_REDUCED} to allow TF32."
    )


@contextmanager
def default_matmul_precision(precision: PrecisionLike) -> Iterator[None]:
    """Set this thread's precision for `@`, and for the products that name none.

    None restores full precision. A jitted function is traced once for each setting.
    """
    with _TF32.set_to(precision is not None and allows_tf32(precision)):
        yield
