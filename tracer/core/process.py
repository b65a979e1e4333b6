"""What tracer needs of its process: a lock, exit hooks, late imports and safe writes to files."""

import atexit
import errno
import functools
import importlib
import os
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import TypeVar

Result = TypeVar("Result")

LOCK = threading.RLock()
"""Code is compiled and libraries are loaded under this lock. Calls never take it."""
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
    """Cache a function's results, so that threads that come together share one call."""
    remembered = functools.cache(function)

    @functools.cache
    @functools.wraps(function)
    def locked(*arguments: object) -> Result:
        with LOCK:
            return remembered(*arguments)

    return locked


@once
def imported(name: str) -> ModuleType:
    """Import a module that is too slow to import before it is needed."""
    return importlib.import_module(name)


def _folder_identity() -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.dirname(__file__))
    except OSError:
        return None
    return status.st_dev, status.st_ino


IMPORTED_AT = time.time_ns()
IMPORTED_FROM = _folder_identity()


def are_as_imported(last_change: int) -> bool:
    """Return whether the source files are still those from which this process was loaded."""
    # Renaming a folder, or pointing a link elsewhere, can put older files in their place.
    return last_change <= IMPORTED_AT and _folder_identity() == IMPORTED_FROM


def replace_file(path: Path, contents: bytes) -> None:
    """Write a file so that a crash, a kill or a full disk leaves the old one or the new one.

    Like `path.write_bytes`, this follows links, and keeps a file's owner and permissions.
    """
    target = Path(os.path.realpath(path))
    # The name is cut so that the longest that a folder allows still leaves room.
    temporary = target.parent / f".{target.name[:40]}.{os.urandom(8).hex()}.tmp"
    try:
        _write_new(temporary, contents, _replaceable(target))
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError):  # It would name the temporary, or no file at all.
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    _sync_folder(target.parent)


def _replaceable(target: Path) -> os.stat_result | None:
    """Return the status of the file that is there, if any, or raise if it must not be replaced."""
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        code = errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL
        raise OSError(code, "Expected a regular file, got a folder, pipe or device")
    if not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, "The file is read-only")
    return status


def _write_new(path: Path, contents: bytes, earlier: os.stat_result | None) -> None:
    mode = 0o600 if earlier else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if earlier:
            # Only root may give a file away, and some file systems have no owners or modes.
            for owner in (-1, earlier.st_uid):
                with suppress(OSError):
                    os.fchown(file.fileno(), owner, earlier.st_gid)
            with suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(earlier.st_mode))
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Make a rename outlast a loss of power, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
