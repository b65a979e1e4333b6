"""The one lock, under which code is compiled and libraries are loaded. Calls never take it."""

import atexit
import functools
import importlib
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

Result = TypeVar("Result")

LOCK = threading.RLock()
# A child would wait for ever for work on a thread that it does not have, and for the locks that
# such work takes: an import's, LLVM's, or before Python 3.12 a `cached_property`'s.
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class _ExitHook:
    """Python drops its exit hooks once all have run, and only after that ends daemon threads."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self._is_exiting = function, False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:  # A child of `multiprocessing` drops the hooks without running them.
            self._function()


def after_exit_hooks(function: Callable[[], object]) -> None:
    """Call a function at exit, after every `atexit` hook: those may wait for other threads."""
    atexit.register(_ExitHook(function))


# LLVM's globals are destroyed at exit, which would crash a daemon thread that is compiling.
after_exit_hooks(LOCK.acquire)


def once(function: Callable[..., Result]) -> Callable[..., Result]:
    """Like `functools.cache`, but threads that come together share one call."""
    remembered = functools.cache(function)

    @functools.cache
    @functools.wraps(function)
    def locked(*arguments: object) -> Result:
        with LOCK:
            return remembered(*arguments)

    return locked


@once
def imported(name: str) -> ModuleType:
    """A module that is too slow to import before it is needed."""
    return importlib.import_module(name)
