"""Whether products of float32 arrays may round their operands to TF32, as tensor cores need."""

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.control.guards import LENGTH, Guard


class Precision(enum.Enum):
    """`HIGHEST` is full precision, which products have unless told. The others allow TF32."""

    DEFAULT = 0
    HIGH = 1
    HIGHEST = 2


PrecisionLike = Precision | str | None

_FULL = ("highest", "float32")
_REDUCED = ("high", "tensorfloat32", "default", "bfloat16", "fastest")


class _ThreadState(threading.local):
    tf32 = False


_state = _ThreadState()

_OPEN_CONTEXTS: list[None] = []
"""An item for each open context of any thread."""


def allows_tf32(precision: PrecisionLike = None) -> bool:
    """What `precision` says, or if it is None, what this thread's innermost context does."""
    if precision is None:
        return _state.tf32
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
    """Within this, on this thread, `@` and the products that name no precision have this one.

    None restores full precision. A jitted function is traced once for each setting.
    """
    outer, _state.tf32 = _state.tf32, precision is not None and allows_tf32(precision)
    _OPEN_CONTEXTS.append(None)
    try:
        yield
    finally:
        _state.tf32 = outer
        _OPEN_CONTEXTS.pop()


class _SettingGuard(Guard):
    """The dispatcher asks `holds` only if the number of open contexts is not `value`.

    So a program of full precision expects none, and one with TF32 a number that there never is.
    """

    def holds(self) -> bool:
        return _state.tf32 == bool(self.value)


def precision_guard() -> Guard:
    """A guard that holds wherever the setting is what it is here."""
    expected = -1 if _state.tf32 else 0
    return _SettingGuard(_OPEN_CONTEXTS, LENGTH, expected, "default_matmul_precision", False)
