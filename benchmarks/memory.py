"""Prints a process's memory through a million calls, and through thousands of compiles.

Run it as `python -m benchmarks.memory`, on Linux. Each workload first has a quarter as many turns
again, to fill the bounded caches. The growth is in bytes a turn, during the last quarter.
"""

import argparse
import gc
import itertools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tracer
import tracer.numpy as tnp
from tracer import lax

CALLS = 1_000_000
READINGS = 4

Workload = Callable[[int], object]
"""One turn, which is given a number that it has not had before."""


def resident_bytes() -> int:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def calls() -> Workload:
    step = tracer.jit(lambda state, rate: {"w": state["w"] * rate, "b": state["b"].sum() + rate})
    state = {"w": tnp.ones(300), "b": tnp.ones(3)}
    return lambda turn: step(state, 1 / turn)


def new_shapes() -> Workload:
    gradient = tracer.jit(tracer.grad(lambda x: (tnp.tanh(x) * x).sum()))
    return lambda turn: gradient(np.ones(turn))


def new_functions() -> Workload:
    return lambda turn: tracer.jit(lambda x: x * np.arange(turn, turn + 5.0) + 1 / turn)(1.0)


def eager_loops() -> Workload:
    return lambda turn: lax.scan(lambda total, x: (total + x, total), 0.0, np.ones(turn + 20))


def eager_samples() -> Workload:
    key = tracer.random.key(0)
    return lambda turn: tracer.random.bits(key, (turn,))


COMPILING = {
    "compiles of one function for new shapes": new_shapes,
    "compiles of new functions": new_functions,
    "eager scans of new lengths": eager_loops,
    "eager samples of new shapes": eager_samples,
}


def report(name: str, workload: Workload, turns: int) -> None:
    numbers, readings, batch = itertools.count(1), [], turns // READINGS
    for _ in range(1 + READINGS):
        for number in itertools.islice(numbers, batch):
            workload(number)
        readings.append(resident_bytes())
    sizes = "".join(f"{reading / 1e6:9.1f}" for reading in readings)
    growth = (readings[-1] - readings[-2]) / batch
    print(f"{f'{turns:,} {name}':<48}{sizes}{growth:14,.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--compiles", type=int, default=2000, help="of each kind (default: 2000)")
    compiles = parser.parse_args().compiles
    if compiles < READINGS:
        parser.error(f"--compiles must be at least {READINGS}")
    os.environ["TRACER_CACHE_MB"] = "0"  # Every compile is to be a real one.
    warnings.simplefilter("ignore", tracer.RetracingWarning)
    print(f"{'Resident MB at the start, and after each quarter':<93}{'growth':>14}")
    report("calls", calls(), CALLS)
    for name, make in COMPILING.items():
        report(name, make(), compiles)


if __name__ == "__main__":
    main()
