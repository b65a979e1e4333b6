"""Workloads on one framework and device, in this process."""

import gc
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from . import card, frameworks
from .programs import Training
from .workloads import EVERYTHING

# Enough for a fault in the update, or in the momentum, to show in the result.
CHECKED_STEPS = 3
# Of a larger result, about this many evenly spaced elements are checked.
CHECKED_ELEMENTS = 2**22


class Case(NamedTuple):
    workload: str
    size: int
    precision: str | None = None  # "float32", "tensorfloat32", or whatever the framework has.


class Trial:
    def __init__(self, framework: str, device: str = "cpu") -> None:
        self.framework, self.device = framework, device
        self.timers: dict[Case, Callable[[int], float]] = {}

    def load(self) -> float:
        """The seconds to import the framework and open the device, for which no first call pays."""
        start = time.perf_counter()
        frameworks.load(self.framework, self.device, None).array(np.zeros(1, np.float32))
        if self.device == "gpu":
            card.name()  # The driver that the framework has loaded must be a real one.
        return time.perf_counter() - start

    def start(self, case: Case) -> tuple[float, list[np.ndarray]]:
        """The seconds from handing over the function to its first result, and values to check."""
        ops = frameworks.load(self.framework, self.device, case.precision)
        program = EVERYTHING[case.workload].make(ops, np.random.default_rng(0), case.size)
        if program.has_loop and not ops.supports_loops:
            raise NotImplementedError("it cannot compile a loop")

        is_training = isinstance(program, Training)
        if is_training:
            build = ops.compile_training
            inputs = [program.parameters, program.initial_velocities(), program.data]
        else:
            build, inputs = ops.compile_function, [program.arguments]
        build = partial(build, program, *([ops.array(x) for x in arrays] for arrays in inputs))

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
        if not is_training:
            return first_call, [_finite(_sample(ops.to_numpy(result))) for result in results]

        loss, *parameters = map(ops.to_numpy, run(CHECKED_STEPS - 1))
        # The parameters themselves would look right after a small step in any direction.
        moves = [new - old for new, old in zip(parameters, program.parameters, strict=True)]
        return first_call, [loss, np.concatenate(moves, axis=None)]

    def time(self, case: Case, calls: int) -> float:
        """The seconds that so many calls of a case take, once it has been started."""
        return self.timers[case](calls)

    def forget(self) -> None:
        """Free the arrays and programs of every case."""
        self.timers.clear()
        gc.collect()

    def close(self) -> None:
        """Nothing outlives a trial that runs in this process."""


def _sample(value: np.ndarray) -> np.ndarray:
    if value.size <= CHECKED_ELEMENTS:
        return value
    stride = value.size // CHECKED_ELEMENTS | 1  # An odd one meets every column of 2^n.
    return value.ravel()[::stride].copy()


def _finite(value: np.ndarray) -> np.ndarray:
    if not np.isfinite(value).all():
        raise FloatingPointError("the result is not finite")
    return value
