"""Settings of a thread that change what a function does, so that `jit` must trace it for each."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _ThreadState(threading.local):
    value: Any = None


class Mode:
    """A value for each thread, at first None. Programs tell only a true one from a false one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.open_contexts: list[Any] = []
        """The value of each open context of any thread."""
        self.here = _ThreadState()
        MODES.append(self)

    @contextmanager
    def set_to(self, value: Any) -> Iterator[None]:
        outer, self.here.value = self.here.value, value
        self.open_contexts.append(value)
        try:
            yield
        finally:
            self.here.value = outer
            self.open_contexts.remove(value)


MODES: list[Mode] = []
