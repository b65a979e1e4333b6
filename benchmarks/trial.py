"""Workloads on one framework and device, in this process."""

import ctypes
import gc
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import card, frameworks
from .programs import Function, Training, Work
from .workloads import EVERYTHING

# Enough for a fault in the update, or in the momentum, to show in the result.
CHECKED_STEPS = 3
# Of a larger result, about this many evenly spaced elements are checked.
CHECKED_ELEMENTS = 2**22


class Case(NamedTuple):
    workload: str
    size: int
    precision: str | None = None  # "float32", "tensorfloat32", or whatever the framework has.


class Resident(NamedTuple):
    """A process's resident bytes."""

    before: int
    """After the imports, with the inputs made."""
    peak: int
    libraries: int
    """The part of the growth that is pages of files, such as LLVM's own code."""


class Trial:
    def __init__(self, framework: str, device: str = "cpu") -> None:
        self.framework, self.device = framework, device
        self.timers: dict[Case, Callable[[int], float]] = {}
        self.prepared: dict[Case, tuple[Any, Function | Training, Callable]] = {}

    def load(self) -> float:
        """The seconds to import the framework and open the device, for which no first call pays."""
        start = time.perf_counter()
        frameworks.load(self.framework, self.device, None).array(np.zeros(1, np.float32))
        if self.device == "gpu":
            card.name()  # The driver that the framework has loaded must be a real one.
        return time.perf_counter() - start

    def prepare(self, case: Case) -> None:
        """Make the program and its inputs now, and keep them."""
        self.prepared[case] = self._made(case)

    def start(self, case: Case, checked: bool = True) -> tuple[float, list[np.ndarray]]:
        """The seconds from handing over the function to its first result, and values to check."""
        ops, program, build = self.prepared.get(case) or self._made(case)
        is_training = isinstance(program, Training)

        start = time.perf_counter()
        run = build()
        results = run(1)
        first_call = time.perf_counter() - start

        def timer(calls: int) -> float:
            start = time.perf_counter()
            results = run(calls)
            seconds = time.perf_counter() - start
            if is_training:  # A function gives the same result each time.
                _finite(ops.to_numpy(results[0]))
            return seconds

        self.timers[case] = timer
        if not checked:
            return first_call, []
        if not is_training:
            return first_call, [_finite(_sample(ops.to_numpy(result))) for result in results]

        loss, *parameters = map(ops.to_numpy, run(CHECKED_STEPS - 1))
        # The parameters themselves would look right after a small step in any direction.
        moves = [new - old for new, old in zip(parameters, program.parameters, strict=True)]
        return first_call, [loss, np.concatenate(moves, axis=None)]

    def time(self, case: Case, calls: int) -> float:
        """The seconds that so many calls of a case take, once it has been started."""
        return self.timers[case](calls)

    def footprint(self, case: Case) -> Resident:
        """Start a case that is prepared, and call it twice more."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Free pages that are still resident would hide growth.
        Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the peak so far.
        before, mapped = _status_bytes("VmHWM"), _status_bytes("RssFile")
        self.start(case, checked=False)
        for _ in range(2):
            self.time(case, 1)
        return Resident(before, _status_bytes("VmHWM"), _status_bytes("RssFile") - mapped)

    def work(self, case: Case) -> Work:
        """Of a case that is prepared, on tracer. No other framework's process imports that."""
        ops, program, _ = self.prepared[case]
        return import_module(f"{__package__}.floors").work_of(ops, program)

    def describe(self, case: Case) -> str:
        """A few words on a case that is prepared."""
        _, program, _ = self.prepared[case]
        words = ["step"] * isinstance(program, Training)
        words.append(f"{EVERYTHING[case.workload].scale.replace('_', ' ')} {case.size:,}")
        return ", ".join(words + ["float64"] * any(x.dtype == np.float64 for x in program.inputs))

    def forget(self) -> None:
        """Free the arrays and programs of every case."""
        self.timers.clear()
        self.prepared.clear()
        gc.collect()

    def close(self) -> None:
        """Nothing outlives a trial that runs in this process."""

    def _made(self, case: Case) -> tuple[Any, Function | Training, Callable]:
        """The adaptor, the program, and what hands it over with its inputs."""
        ops = frameworks.load(self.framework, self.device, case.precision)
        program = EVERYTHING[case.workload].make(ops, np.random.default_rng(0), case.size)

        if isinstance(program, Training):
            build = ops.compile_training
            inputs = [program.parameters, program.initial_velocities(), program.data]
        else:
            build, inputs = ops.compile_function, [program.arguments]
        arrays = [[ops.array(x) for x in group] for group in inputs]
        return ops, program, partial(build, program, *arrays)


def _status_bytes(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def _sample(value: np.ndarray) -> np.ndarray:
    if value.size <= CHECKED_ELEMENTS:
        return value
    stride = value.size // CHECKED_ELEMENTS | 1  # An odd one meets every column of 2^n.
    return value.ravel()[::stride].copy()


def _finite(value: np.ndarray) -> np.ndarray:
    if not np.isfinite(value).all():
        raise FloatingPointError("the result is not finite")
    return value
