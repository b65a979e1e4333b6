"""Replacing a file so that a crash, a kill or a full disk leaves the old one or the new one."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, contents: bytes) -> None:
    """Like `path.write_bytes`, this follows links, and keeps a file's owner and permissions."""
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
    """The status of the file that is there, if there is one. A rename would replace anything."""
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
