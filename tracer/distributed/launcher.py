"""What `mpiexec` or `srun` tells a process, and ending the whole job when one rank fails."""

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

from tracer.core.backend import Link
from tracer.core.devices import number_in_environment

# The innermost launcher comes first, since `mpiexec` in a Slurm job starts its helpers with `srun`.
# A batch script has Slurm's other counts too, but only the tasks of a step have this one.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# A launcher that is told to abort may drop the output that it has not yet passed on.
_SECONDS_FOR_OUTPUT = 0.1
_INTERRUPTED = 128 + signal.SIGINT


def mpi_setting() -> str:
    value = os.environ.get("TRACER_MPI") or "1"
    if value not in ("0", "1", "host"):
        raise ValueError(f'TRACER_MPI must be "0", "1" or "host", got {value!r}.')
    return value


def launched_size() -> int:
    """Return how many processes were started together with this one, itself included."""
    return number_in_environment(_SIZES, 1)


class _Exit(NamedTuple):
    """A call of `sys.exit`, of which Python keeps neither the status nor the traceback."""

    status: Any
    stack: str
    outermost: FrameType
    instruction: int


class _Watcher:
    """It replaces `sys.excepthook` and `sys.exit`, so that no rank waits for a failed one."""

    def __init__(self) -> None:
        self.link: Link | None = None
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
        # If the exit was caught, the outermost frame has moved on since.
        if (call := self.last_exit) and call.outermost.f_lasti == call.instruction:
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


def watch(link: Link) -> None:
    """From now on a failure aborts the job, and an orderly end is told to the other ranks."""
    watcher = _watcher()
    watcher.link, watcher.process = link, os.getpid()
    # `MPI.Finalize` begins by deleting the attributes of this communicator.
    key = link.mpi.Comm.Create_keyval(delete_fn=lambda *_: link.close(""))
    link.mpi.COMM_SELF.Set_attr(key, None)


def _is_under_hydra() -> bool:
    """Tell whether this very process, and not its parent, has a line to MPICH's launcher."""
    try:
        return stat.S_ISSOCK(os.fstat(int(os.environ["PMI_FD"])).st_mode)
    except (KeyError, ValueError, OSError):
        return False


# That launcher overlooks a rank that fails before it has started MPI, unless a signal ends it.
if mpi_setting() != "0" and launched_size() > 1 and _is_under_hydra():
    _watcher()
