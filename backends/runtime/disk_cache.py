"""The folder in which compiled code outlives its process.

Nothing is locked. An entry is written under another name and then renamed, and it begins with a
checksum. So whatever goes wrong, a reader finds a whole entry or none, and that costs a compile.
"""

import functools
import hashlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from stat import S_IWGRP, S_IWOTH

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import platformdirs

import tracer
from tracer.core import process

DEFAULT_MEGABYTES = 256
# The first digit of a key chooses its share of the bound, so a write looks at few of the files.
_SHARES = 16
# An entry counts as at least this much, which bounds the time that listing the folder takes.
_LEAST_BYTES = 16_000
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# The folder may hold other files, which are not ours to remove.
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(code|[0-9a-f]+\.partial)")
_SOURCE_FOLDERS = (os.path.dirname(tracer.__file__), os.path.dirname(os.path.dirname(__file__)))
# NumPy and SciPy compute the constants that are folded, and builds of one version may differ.
_LIBRARIES = ("llvmlite", "numpy", "scipy")


def folder() -> str:
    with suppress(RuntimeError):
        setting = os.environ.get("TRACER_CACHE_DIR")
        return str(Path(setting or platformdirs.user_cache_path("tracer") / "code").expanduser())
    raise FileNotFoundError("This user has no home folder.")


def most_bytes() -> int:
    setting = os.environ.get("TRACER_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not setting.isdecimal():
        raise ValueError(
            f"TRACER_CACHE_MB must be a whole number of megabytes, got {setting!r}.\n"
            "Set it to 0 to keep no compiled code on disk."
        )
    return int(setting) * 10**6


def is_on() -> bool:
    return most_bytes() > 0 and _compiler() is not None


def key_of(*parts: object) -> str:
    """Name what this compiler makes of `parts`, whose `repr` must tell all about them."""
    return hashlib.sha256(repr((_compiler(), parts)).encode()).hexdigest()


def read(key: str) -> bytes | None:
    """Return an entry, or None if it is missing, damaged or writable by others."""
    # Without O_NONBLOCK, a pipe of that name would be waited for.
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError), _private_folder() as place:
        with _closing(os.open(f"{key}.code", flags, dir_fd=place)) as file:
            status = os.fstat(file)
            if not _is_private(status) or status.st_size > most_bytes():
                return None
            entry = os.read(file, status.st_size)
            with suppress(OSError):
                os.utime(file)  # The entry that has gone unused for longest is removed first.
        checksum, contents = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        return contents if checksum == _checksum(key, contents) else None
    return None


def write(key: str, contents: bytes) -> None:
    """Store an entry if it fits, evicting the least recently used. Failures are ignored."""
    room = most_bytes() // _SHARES - max(_CHECKSUM_BYTES + len(contents), _LEAST_BYTES)
    # A module that was loaded after the sources changed is not the one that the key names.
    if room < 0 or _described_with(len(sys.modules)) != _compiler():
        return
    partial = f"{key}.{os.urandom(8).hex()}.partial"
    with suppress(OSError):
        os.makedirs(folder(), 0o700, exist_ok=True)
        with _private_folder() as place:
            _shrink(place, key[0], room)
            try:
                opener = functools.partial(os.open, mode=0o600, dir_fd=place)
                with open(partial, "xb", opener=opener) as file:
                    file.write(_checksum(key, contents) + contents)
                os.replace(partial, f"{key}.code", src_dir_fd=place, dst_dir_fd=place)
            except BaseException:
                with suppress(OSError):
                    os.unlink(partial, dir_fd=place)
                raise


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _shrink(place: int, share: str, room: int) -> None:
    """Remove a share's oldest files, among them any that a killed writer left, until it fits."""
    files = []
    for name in os.listdir(place):
        if name[0] == share and _OUR_FILE.fullmatch(name):
            with suppress(FileNotFoundError):
                status = os.lstat(name, dir_fd=place)
                files.append((status.st_mtime_ns, max(status.st_size, _LEAST_BYTES), name))
    for _, size, name in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with suppress(OSError):
                os.unlink(name, dir_fd=place)


@contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _private_folder() -> Iterator[int]:
    """Yield the folder's descriptor, so that the folder that is checked is the one used."""
    with _closing(os.open(folder(), os.O_RDONLY | os.O_DIRECTORY)) as place:
        if not _is_private(os.fstat(place)):
            _warn_once(folder())
            raise PermissionError
        yield place


def _is_private(status: os.stat_result) -> bool:
    """Tell whether only this user can write a file. Its writer can run code as its reader."""
    return status.st_uid == os.geteuid() and not status.st_mode & (S_IWGRP | S_IWOTH)


@functools.lru_cache(maxsize=1)
def _warn_once(path: str) -> None:
    warnings.warn(
        f"Compiled code is not kept in {path}, which is another user's or which others can write."
        "\nRun `chmod 700` on it, or set TRACER_CACHE_DIR to a folder of your own.",
        RuntimeWarning,
        stacklevel=1,
    )


def _describe_compiler() -> str | None:
    """Return a digest of the sources, or None if they may not be those that are loaded.

    Reading them all would take longer than a call that finds its code. The time of a file's last
    change serves instead, since no editor or installer can set it.
    """
    try:
        files = sorted({file for root in _SOURCE_FOLDERS for file in _sources(root)})
        files += map(_described_library, _LIBRARIES)
    except OSError:
        return None
    if not files or not process.are_as_imported(max(changed for _, _, changed in files)):
        return None
    versions = sys.version, np.__version__, llvmlite.__version__, llvm.llvm_version_info
    system = llvm.get_process_triple(), os.sysconf("SC_PAGESIZE")
    return hashlib.sha256(repr((files, versions, system)).encode()).hexdigest()


@functools.lru_cache(maxsize=1)
def _described_with(modules: int) -> str | None:
    """Describe the compiler again only once more modules are loaded: it takes milliseconds."""
    return _describe_compiler()


@functools.cache
def _compiler() -> str | None:
    return _described_with(len(sys.modules))


def _described(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return path, status.st_size, status.st_ctime_ns


def _described_library(name: str) -> tuple[str, int, int]:
    """Describe a file that each installation writes anew, since SciPy is slow to import."""
    found = importlib.util.find_spec(name)
    return _described(found.origin) if found and found.origin else (name, 0, 0)


def _sources(path: str) -> Iterator[tuple[str, int, int]]:
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                yield _described(entry.path)
            elif entry.name != "__pycache__" and entry.is_dir():
                yield from _sources(entry.path)
