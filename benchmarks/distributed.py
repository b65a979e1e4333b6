"""Prints what a second rank gains on mnist_cnn, what a collective costs, and an estimate for more.

Run it as `python -m benchmarks.distributed`, on two free cores. It needs mpi4py and `mpiexec`.
"""

import argparse
import importlib
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tracer
from tracer import distributed, nn, optim, random, train

BATCH, STEPS, EPOCHS = 128, 12, 6
"""For each rank, and in each epoch. The first epoch compiles, and is not counted."""
ELEMENTS = [1, 128, 1024, 2048, 2**14, 2**17, 2**20]
TURNS = 30
# Two for each batch norm, forwards and backwards, then the gradients, and the scores.
MESSAGES_IN_A_STEP = 2 * 2 * 2 + 2
MACHINES = [2, 4, 8, 16, 32, 64]
NETWORKS = {"10 Gb/s, 30 µs": (10e9 / 8, 30e-6), "100 Gb/s, 2 µs": (100e9 / 8, 2e-6)}
"""Bytes in a second, in each direction at once, and the seconds that one hop takes."""
ONE, TWO, APART = "one rank", "two ranks", "two processes that exchange nothing"


def network() -> nn.Layer:
    """That of examples/mnist_cnn.py."""
    keys = iter(random.split(random.key(0), 5))

    def convolution(channels: int) -> list[Any]:
        filters = nn.Conv(channels, 32, (5, 5), key=next(keys), bias=False)
        return [filters, nn.BatchNorm(32, eps=1e-4), nn.relu, nn.MaxPool((2, 2))]

    def dense(inputs: int) -> list[Any]:
        return [nn.Dense(inputs, 800, key=next(keys)), nn.relu, nn.Dropout(0.5)]

    layers = [*convolution(1), *convolution(32), nn.Flatten(), *dense(512), *dense(800)]
    return nn.Sequential(*layers, nn.Dense(800, 10, key=next(keys)))


def time_steps() -> list[float]:
    """The seconds of a step of `fit`, in each epoch."""
    batch, generator, ends = BATCH * distributed.size(), np.random.default_rng(0), []
    x = generator.random((batch * STEPS, 28, 28, 1), np.float32)
    y = generator.integers(10, size=len(x))
    train.fit(
        *(network(), nn.cross_entropy, optim.sgd(0.01, momentum=0.9, nesterov=True), x, y),
        epochs=EPOCHS,
        batch_size=batch,
        after_epoch=lambda _: ends.append(time.perf_counter()),
    )
    return (np.diff(ends) / STEPS).tolist()


def time_sums() -> list[dict[str, float]]:
    """For each size, the seconds of one sum in each way. The ways take turns."""
    world, found = importlib.import_module("mpi4py.MPI").COMM_WORLD, []
    for elements in ELEMENTS:
        x, calls = np.zeros(elements, np.float32), max(2, min(200, 2**20 // elements))
        ways = {
            "mpi4py": partial(world.Allreduce, x, np.empty_like(x)),
            "in jit": partial(tracer.jit(lambda x: distributed.all_sum(x)), x),
            "eager": partial(distributed.all_sum, x),
        }
        times = defaultdict(list)
        for _ in range(TURNS):
            for name, way in ways.items():
                world.Barrier()
                times[name].append(_seconds_of(way, calls))
        found.append({name: statistics.median(seconds) for name, seconds in times.items()})
    return found


def _seconds_of(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


PARTS = {"steps": time_steps, "sums": time_sums}


def launch(part: str, ranks: int, **settings: str) -> Any:
    """What rank 0 measures."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        sys.exit('This needs `mpiexec`. Run `pip install -e ".[mpi]" mpich`.')
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", __spec__.name, "--part", part]
    environment = os.environ | {"TRACER_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | settings
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    return json.loads(output.splitlines()[0])


def network_seconds(machines: int, nbytes: int, bandwidth: float, latency: float) -> float:
    """Of a step: a sum by halving and then doubling, and the gather that opens each message."""
    hops = math.ceil(math.log2(machines)) * (2 + MESSAGES_IN_A_STEP)
    return 2 * (machines - 1) / machines * nbytes / bandwidth + hops * latency


def estimate(alone: float, paired: float, nbytes: int) -> list[list[str]]:
    """Rows of a table. The network's time adds to that of a step which already sums locally."""
    rows = []
    for machines in MACHINES:
        rows.append([str(machines)])
        for network in NETWORKS.values():
            step = paired + network_seconds(machines, nbytes, *network)
            rows[-1] += [f"{step * 1e3:.1f}", f"{machines * alone / step:.1f}"]
    return rows


def print_table(title: str, heads: list[str], rows: Iterable[list[str]]) -> None:
    print(f"{title}\n")
    for cells in [heads, ["--:"] * len(heads), *rows]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def report_steps(rounds: int) -> tuple[float, float]:
    times = defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(rounds):
            for name, ranks, setting in (ONE, 1, "1"), (TWO, 2, "1"), (APART, 2, "0"):
                settings = {"TRACER_MPI": setting, "TRACER_CACHE_DIR": cache, "TRACER_CACHE_MB": ""}
                times[name] += launch("steps", ranks, **settings)
    steps = {name: statistics.median(seconds) for name, seconds in times.items()}
    print_table(
        f"A step of mnist_cnn, with one thread and {BATCH} examples for each process",
        ["Job", "Step, ms", "Examples a second, against one rank"],
        (
            [name, f"{step * 1e3:.1f}", f"{(1 if name == ONE else 2) * steps[ONE] / step:.2f}"]
            for name, step in steps.items()
        ),
    )
    return steps[ONE], steps[TWO]


def report_sums() -> None:
    rows = []
    for elements, times in zip(ELEMENTS, launch("sums", 2), strict=True):
        cells = [f"{seconds * 1e6:,.1f}" for seconds in times.values()]
        rows.append([f"{4 * elements:,}", *cells, f"{times['in jit'] / times['mpi4py']:.2f}"])
    heads = ["Bytes", "mpi4py's `Allreduce`", "`all_sum` in `jit`", "eagerly", "`jit` over mpi4py"]
    print_table("A sum of float32 over two ranks, in µs", heads, rows)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="turns that the jobs take")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.part:
        measured = PARTS[options.part]()
        if distributed.rank() == 0:
            os.write(1, f"{json.dumps(measured)}\n".encode())
        return
    alone, paired = report_steps(options.rounds)
    report_sums()
    nbytes = sum(leaf.nbytes for leaf in tracer.tree.leaves(network()))
    heads = [f"{name}: {what}" for name in NETWORKS for what in ("step, ms", "speed-up")]
    title = f"An estimate for one such rank on each machine, whose message has {nbytes:,} bytes"
    print_table(title, ["Machines", *heads], estimate(alone, paired, nbytes))


if __name__ == "__main__":
    main()
