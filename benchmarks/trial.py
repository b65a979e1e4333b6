"""One workload on one framework, in this process."""

import time
from functools import partial

import numpy as np

from . import frameworks
from .programs import Training
from .workloads import WORKLOADS

# Enough for a fault in the update, or in the momentum, to show in the result.
CHECKED_STEPS = 3


class Trial:
    def __init__(self, framework: str, workload: str) -> None:
        self.framework_name = framework
        self.workload = workload

    def start(self) -> tuple[float, list[np.ndarray]]:
        """The seconds from handing over the function to its first result, and values to check."""
        self.framework = ops = frameworks.load(self.framework_name)
        program = WORKLOADS[self.workload](ops, np.random.default_rng(0))
        if program.has_loop and not ops.supports_loops:
            raise NotImplementedError("it cannot compile a loop")

        if isinstance(program, Training):
            build = ops.compile_training
            inputs = [program.parameters, program.initial_velocities(), program.data]
        else:
            build, inputs = ops.compile_function, [program.arguments]
        build = partial(build, program, *([ops.array(x) for x in arrays] for arrays in inputs))

        start = time.perf_counter()
        self.run = build()
        results = self.run(1)
        first_call = time.perf_counter() - start

        if not isinstance(program, Training):
            return first_call, [ops.to_numpy(result) for result in results]

        loss, *parameters = map(ops.to_numpy, self.run(CHECKED_STEPS - 1))
        # The parameters themselves would look right after a small step in any direction.
        moves = [new - old for new, old in zip(parameters, program.parameters, strict=True)]
        return first_call, [loss, np.concatenate(moves, axis=None)]

    def time(self, calls: int) -> float:
        """The seconds that so many calls take."""
        start = time.perf_counter()
        results = self.run(calls)
        seconds = time.perf_counter() - start

        if not np.isfinite(self.framework.to_numpy(results[0])).all():
            raise FloatingPointError("the result is not finite")
        return seconds

    def close(self) -> None:
        """Nothing outlives a trial that runs in this process."""
