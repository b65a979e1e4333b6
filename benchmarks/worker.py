"""Trials in a process of their own, which runs only when asked to."""

import getpass
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from .programs import Work
from .trial import Case, Resident

ROOT = Path(__file__).parent.parent
TIMEOUT_SECONDS = 600

# These would hold OpenBLAS to another CPU's kernels, or choose the device.
UNSET = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "TRACER_BACKEND"}
# And this would have each process compile the source of tracer, but not that of a peer.
UNSET |= {"PYTHONDONTWRITEBYTECODE"}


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
        trial: str = "benchmarks.trial:Trial",
        caches: Path | None = None,
        checkout: Path = ROOT,
        settings: dict[str, str] | None = None,
    ) -> None:
        """Its caches are in the folder given, or else empty, and its tracer is the checkout's."""
        self.limit = limit
        self.scratch = tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True)
        self.caches = caches or Path(self.scratch.name)
        self.connection, far_end = Pipe()
        command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
        command += [trial, framework, device, str(checkout)]
        # PyTensor's Numba holds llvmlite back, but tracer is timed on the one that its users get.
        if framework == "tracer" and (folder := os.environ.get("TRACER_BENCH_LLVMLITE")):
            settings = {"PYTHONPATH": os.path.abspath(folder)} | (settings or {})
        with far_end:
            self.process = subprocess.Popen(
                [*command, str(far_end.fileno())],
                cwd=ROOT,
                env=_environment(Path(self.scratch.name), self.caches) | (settings or {}),
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                # A group, so that signals reach the compilers that a framework starts.
                process_group=0,
            )
        self._signal(signal.SIGSTOP)

    def load(self) -> float:
        return self._ask(TIMEOUT_SECONDS, "load")

    def prepare(self, case: Case) -> None:
        self._ask(self.limit, "prepare", case)

    def start(self, case: Case, *options: Any) -> tuple[float, list[np.ndarray]]:
        return self._ask(self.limit, "start", case, *options)

    def footprint(self, case: Case) -> Resident:
        return self._ask(self.limit, "footprint", case)

    def work(self, case: Case) -> Work:
        return self._ask(self.limit, "work", case)

    def describe(self, case: Case) -> str:
        return self._ask(self.limit, "describe", case)

    def time(self, case: Case, calls: int) -> float:
        return self._ask(self.limit, "time", case, calls)

    def forget(self) -> None:
        self._ask(self.limit, "forget")

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.scratch.cleanup()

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


class Workers:
    """A lasting worker for each name, which is replaced if it has ended."""

    def __init__(self, make: Callable[[str], Worker]) -> None:
        self._make = make
        self._workers: dict[str, Worker] = {}

    def __getitem__(self, name: str) -> Worker:
        if name in self._workers and self._workers[name].process.returncode is not None:
            self._workers.pop(name).close()
        if name not in self._workers:
            self._workers[name] = self._make(name)
        return self._workers[name]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def all_at_once(tasks: Iterable[Callable[[], Any]]) -> None:
    """For asking several workers for what is not timed."""
    tasks = list(tasks)
    with ThreadPoolExecutor(len(tasks) or 1) as threads:
        for future in [threads.submit(task) for task in tasks]:
            future.result()


def _environment(scratch: Path, caches: Path) -> dict[str, str]:
    # `torch.compile` precompiles its headers here, wherever it is told to keep the rest.
    (caches / "inductor").mkdir(parents=True, exist_ok=True)
    with suppress(KeyError, OSError):  # The user may have no name.
        (scratch / f"torchinductor_{getpass.getuser()}").symlink_to(caches / "inductor")
    return {name: value for name, value in os.environ.items() if name not in UNSET} | {
        "TMPDIR": str(scratch),
        "TRACER_CACHE_DIR": f"{caches}/tracer",
        "TRACER_CACHE_MB": "",
        "JAX_COMPILATION_CACHE_DIR": f"{caches}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "CUDA_CACHE_PATH": f"{caches}/cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take most of a card that is shared.
        "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
        "NUMBA_CACHE_DIR": f"{caches}/numba",
        "PYTENSOR_FLAGS": f"base_compiledir={caches}/pytensor",
    }


class _Checkout:
    """Finds tracer in a checkout, whichever is installed. Its back ends lie beside the package."""

    def __init__(self, root: str) -> None:
        self.root = root

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name in ("tracer", "tracer.backends")
        return PathFinder.find_spec(name, [self.root]) if is_ours else None


def serve() -> None:
    """The worker's side: answer requests until the other end closes."""
    kind, framework, device, checkout, descriptor = sys.argv[1:]
    sys.meta_path.insert(0, _Checkout(checkout))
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
