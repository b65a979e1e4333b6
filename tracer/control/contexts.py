"""Settings of a thread that change what a function does, so that `jit` must trace it for each."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from tracer.control.guards import Guard, Part


class _ThreadState(threading.local):
    value: Any = None


class Mode:
    """A value for each thread, at first None. Programs tell only a true one from a false one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.open_contexts: list[Any] = []
        """The value of each open context of any thread."""
        self.here = _ThreadState()
        _MODES.append(self)

    @contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        outer, self.here.value = self.here.value, value
        self.open_contexts.append(value)
        try:
            yield
        finally:
            self.here.value = outer
            self.open_contexts.remove(value)


_MODES: list[Mode] = []


@dataclass(frozen=True, eq=False)
class _ModeGuard(Guard):
    """The dispatcher asks `holds` only if the number of open contexts is not `value`.

    So a program expects none if the mode is off, and a number that there never is if it is on.
    """

    mode: Mode

    def holds(self) -> bool:
        return bool(self.mode.here.value) == bool(self.value)

    def renewed(self) -> Self:
        """A trace leaves the modes as they were."""
        return self


def mode_guards() -> list[Guard]:
    """Guards that hold wherever each mode is as it is here."""
    return [
        _ModeGuard(x.open_contexts, Part.LENGTH, -bool(x.here.value), x.name, x, False, x)
        for x in _MODES
    ]
