"""Trials in a fresh process of their own, with empty caches, which runs only when asked to."""

import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from .trial import Case, Trial

TIMEOUT_SECONDS = 600

# These would hold OpenBLAS to another CPU's kernels, give JAX a warm cache, or choose the device.
UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR", "TRACER_BACKEND"}


class WorkerError(Exception):
    """A worker's trial raised, or its process ended or hung."""


class TooSlowError(WorkerError):
    """A worker gave no result in time, and has been ended."""


class Worker:
    """Has the methods of `Trial`. Between calls it is stopped, since idle thread pools spin."""

    def __init__(
        self,
        framework: str,
        device: str = "cpu",
        limit: float = TIMEOUT_SECONDS,
        trial: type[Trial] = Trial,
        after: "Worker | None" = None,
    ) -> None:
        """Its caches are empty, unless it comes `after` a worker that is still open."""
        self.limit = limit
        self.caches = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
        self.connection, far_end = Pipe()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        command += [f"{trial.__module__}:{trial.__name__}", framework, device]
        with far_end:
            self.process = subprocess.Popen(
                [*command, str(far_end.fileno())],
                cwd=Path(__file__).parent.parent,
                env=_environment((after or self).caches.name),
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                # A group, so that signals reach the compilers that a framework starts.
                process_group=0,
            )
        self._signal(signal.SIGSTOP)

    def load(self) -> float:
        return self._ask(TIMEOUT_SECONDS, "load")

    def start(self, case: Case) -> tuple[float, list[np.ndarray]]:
        return self._ask(self.limit, "start", case)

    def time(self, case: Case, calls: int) -> float:
        return self._ask(self.limit, "time", case, calls)

    def forget(self) -> None:
        self._ask(self.limit, "forget")

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.caches.cleanup()

    def _ask(self, limit: float, method: str, *arguments: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(limit):
                self._signal(signal.SIGKILL)  # Its late reply would be taken for the next.
                self.process.wait()
                raise TooSlowError(f"no result after {limit:g} s")
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError(f"its process ended with status {self.process.wait()}") from None
        finally:
            self._signal(signal.SIGSTOP)

        if isinstance(reply, Exception):
            raise reply
        return reply

    def _signal(self, number: int) -> None:
        # Once the process has been waited for, its number may be another's.
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)


def _environment(caches: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in UNSET} | {
        "TMPDIR": caches,
        "TRACER_CACHE_DIR": f"{caches}/tracer",
        "TRACER_CACHE_MB": "",
        "CUDA_CACHE_PATH": f"{caches}/cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take most of a card that is shared.
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/torch",
        "NUMBA_CACHE_DIR": f"{caches}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
    }


def serve() -> None:
    """The worker's side: answer requests until the other end closes."""
    kind, framework, device, descriptor = sys.argv[1:]
    trial, connection = resolve_name(kind)(framework, device), Connection(int(descriptor))
    with suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(trial, method)(*arguments)
            except NotImplementedError as error:
                reply = NotImplementedError(str(error))
            except Exception as error:
                # As text, since unpickling a framework's own exception would import the framework.
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(frame.filename).name}:{frame.lineno}"
                reply = WorkerError(f"{type(error).__name__} at {place}: {error}")
            connection.send(reply)
