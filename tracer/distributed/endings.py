"""Ending the whole job when one rank fails, so that the others never wait for it."""

import atexit
import contextlib
import functools
import io
import os
import signal
import stat
import sys
import time
import traceback
from types import FrameType, TracebackType
from typing import Any, NamedTuple, NoReturn

from tracer.core import devices

# A launcher that is told to abort may drop the output that it has not yet passed on.
_SECONDS_FOR_OUTPUT = 0.1
_INTERRUPTED = 128 + signal.SIGINT


class _Exit(NamedTuple):
    """A call of `sys.exit`, of which Python keeps neither the status nor the traceback."""

    status: Any
    stack: str
    outermost: FrameType
    instruction: int

    @property
    def was_not_caught(self) -> bool:
        return self.outermost.f_lasti == self.instruction


class _Watcher:
    """Stands in for `sys.excepthook` and `sys.exit`, and has the last word at exit."""

    def __init__(self) -> None:
        self.link: Any = None
        self.process = os.getpid()
        self.last_exit: _Exit | None = None
        sys.excepthook = functools.partial(self.on_exception, sys.excepthook)
        sys.exit = functools.partial(self.on_exit, sys.exit)
        atexit.register(self.at_end)

    def on_exception(
        self, hook: Any, kind: type, error: BaseException, entries: TracebackType | None
    ) -> None:
        if os.getpid() != self.process:
            return hook(kind, error, entries)
        report = io.StringIO()  # One write keeps it apart from those of other ranks.
        try:
            with contextlib.redirect_stderr(report):
                hook(kind, error, entries)
        finally:
            self.abort(report.getvalue(), _INTERRUPTED if kind is KeyboardInterrupt else 1)

    def on_exit(self, leave: Any, status: Any = None, /) -> Any:
        frames = list(traceback.walk_stack(sys._getframe()))
        stack = "".join(traceback.StackSummary.extract(frames[:0:-1]).format())
        outermost, _ = frames[-1]
        self.last_exit = _Exit(status, stack, outermost, outermost.f_lasti)
        leave(status)

    def at_end(self) -> None:
        if os.getpid() != self.process:
            return
        report = ""
        if (call := self.last_exit) and call.was_not_caught:
            report = f"Traceback (most recent call last):\n{call.stack}SystemExit: {call.status}\n"
            if call.status not in (None, 0):
                self.abort(report, call.status if isinstance(call.status, int) else 1)
        if self.link:
            self.link.close(report)

    def abort(self, report: str, status: int) -> NoReturn:
        subject = f"Rank {self.link.rank} of {self.link.ranks}" if self.link else "A rank"
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        with contextlib.suppress(Exception):
            os.write(2, f"{subject} has failed, which ends the job.\n{report}".encode())
        time.sleep(_SECONDS_FOR_OUTPUT)
        if self.link is None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        elif not self.link.mpi.Is_finalized():
            self.link.mpi.COMM_WORLD.Abort(status)
        os._exit(status)


_watcher = functools.cache(_Watcher)


def watch(link: Any) -> None:
    """From now on a failure aborts the job, and an orderly end is told to the other ranks."""
    watcher = _watcher()
    watcher.link, watcher.process = link, os.getpid()
    # `MPI.Finalize` begins by deleting the attributes of this communicator.
    key = link.mpi.Comm.Create_keyval(delete_fn=lambda *_: link.close(""))
    link.mpi.COMM_SELF.Set_attr(key, None)


def _is_under_hydra() -> bool:
    """Whether this very process, and not its parent, has a line to MPICH's launcher."""
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False


# That launcher overlooks a rank that fails before it has started MPI, unless a signal ends it.
if devices.setting() != "0" and devices.launched_size() > 1 and _is_under_hydra():
    _watcher()
