"""A trial in a fresh process of its own, with empty caches, which runs only when it is asked to."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import numpy as np

from .trial import Trial

TIMEOUT_SECONDS = 600

# These would hold OpenBLAS to the kernels of another CPU, or give JAX a warm cache.
UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "JAX_COMPILATION_CACHE_DIR"}


class WorkerError(Exception):
    """A worker's trial raised, or its process ended or hung."""


class Worker:
    """Has the methods of `Trial`. Between calls it is stopped, since idle thread pools spin."""

    def __init__(self, framework: str, workload: str) -> None:
        self.caches = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
        self.connection, far_end = Pipe()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        with far_end:
            self.process = subprocess.Popen(
                [*command, framework, workload, str(far_end.fileno())],
                cwd=Path(__file__).parent.parent,
                env=_environment(self.caches.name),
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                # A group, so that signals reach the compilers that a framework starts.
                process_group=0,
            )
        self._signal(signal.SIGSTOP)

    def start(self) -> tuple[float, list[np.ndarray]]:
        return self._ask("start")

    def time(self, calls: int) -> float:
        return self._ask("time", calls)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.caches.cleanup()

    def _ask(self, method: str, *arguments: Any) -> Any:
        self._signal(signal.SIGCONT)
        try:
            self.connection.send((method, arguments))
            if not self.connection.poll(TIMEOUT_SECONDS):
                raise WorkerError(f"no result after {TIMEOUT_SECONDS} s")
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
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/torch",
        "NUMBA_CACHE_DIR": f"{caches}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
    }


def serve() -> None:
    """The worker's side: answer requests until the other end closes."""
    framework, workload, descriptor = sys.argv[1:]
    trial, connection = Trial(framework, workload), Connection(int(descriptor))
    with suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(trial, method)(*arguments)
            except NotImplementedError as error:
                reply = NotImplementedError(str(error))
            except Exception as error:
                # As text, since unpickling a framework's own exception would import the framework.
                reply = WorkerError(f"{type(error).__name__}: {error}")
            connection.send(reply)
