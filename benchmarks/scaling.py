"""Prints how compile time, run time and memory grow with a program's size.

Run it as `python -m benchmarks.scaling`.
"""

import argparse
import os
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import tracer
import tracer.numpy as tnp
from tracer import lax
from tracer.backends.cpu.backend import compile_graph

ROUNDS = 7
ROUND_SECONDS = 0.05
SCAN_STEPS = (10, 1_000_000)
ARRAY_SIZES = (1_000, 1_000_000)
UPDATE_STEPS = (1_000_000, 5_000_000)
BLOCKS = LAYERS_PER_BLOCK = 8
UNROLLED_STEPS = (300, 3000)

Function = Callable[..., Any]


def print_row(label: str, *cells: float | str) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:,.3f}" for cell in cells)
    print(f"{label:<44}" + "".join(f"{text:>14}" for text in texts), flush=True)


def seconds_once(function: Function, *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def seconds_per_call(call: Callable[[], Any]) -> float:
    """The median of some rounds, after a call that compiles."""
    call()
    timer, calls = timeit.Timer(call), 1
    while timer.timeit(calls) < ROUND_SECONDS:
        calls *= 2
    return statistics.median(timer.repeat(ROUNDS, calls)) / calls


def pendulum(steps: int) -> Function:
    """A new function each time, so that nothing compiled for an earlier one serves it."""

    def final_angle(stiffness: Any) -> Any:
        def step(state: Any, _: None) -> Any:
            angle, speed = state
            speed = speed - 0.01 * stiffness * tnp.sin(angle)
            return (angle + 0.01 * speed, speed), None

        return lax.scan(step, (1.0, 0.0), length=steps)[0][0]

    return final_angle


def compile_time() -> None:
    tracer.jit(tracer.grad(pendulum(100_000)))(1.0)  # The runtime is compiled once in a process.
    print_row("A scan's first call, ms", "compiling", "running")
    for name, transform in ("scan", lambda function: function), ("its gradient", tracer.grad):
        for steps in SCAN_STEPS:
            compiling, running = [], []
            for _ in range(ROUNDS):
                function = tracer.jit(transform(pendulum(steps)))
                first, second = seconds_once(function, 1.0), seconds_once(function, 1.0)
                compiling.append(first - second)
                running.append(second)
            medians = (1e3 * statistics.median(times) for times in (compiling, running))
            print_row(f"  {name}, {steps:,} steps", *medians)


def unrolled_loops(steps: int) -> dict[str, tuple[Function, Any]]:
    """Functions with a Python loop of so many steps, each with an argument."""
    normal = np.random.default_rng(0).normal
    rows, batches = normal(size=(steps, 16)), normal(size=(steps, 8, 4))

    def scalar(stiffness: Any) -> Any:
        angle, speed = 1.0, 0.0
        for _ in range(steps):
            speed = speed - 0.01 * stiffness * tnp.sin(angle)
            angle = angle + 0.01 * speed
        return angle

    def small_array(x: Any) -> Any:
        y = x
        for _ in range(steps):
            y = tnp.tanh(y) * x + 0.1 * y
        return y.sum()

    def recurrent(weights: Any) -> Any:
        state = tnp.zeros(16)
        for row in tnp.asarray(rows):
            state = tnp.tanh(weights @ state + row)
        return (state * state).sum()

    def batched(parameters: Any) -> Any:
        (weights, input_weights, bias), state, loss = parameters, tnp.zeros((8, 16)), 0.0
        for batch in tnp.asarray(batches):
            state = tnp.tanh(state @ weights + batch @ input_weights + bias)
            loss = loss + (state * state).mean()
        return loss

    weights = normal(size=(16, 16)) / 4
    return {
        "a pendulum, in scalars": (scalar, 0.5),
        "an array of 100": (small_array, np.linspace(0, 1, 100)),
        "an RNN of 16 units": (recurrent, weights),
        "with a batch, inputs and a loss each step": (
            batched,
            (weights, normal(size=(4, 16)), np.zeros(16)),
        ),
    }


def unrolled_time() -> None:
    counts = [f"{steps:,} steps" for steps in UNROLLED_STEPS]
    print_row("An unrolled loop's gradient, first call, s", *counts, "ratio")
    columns = [unrolled_loops(steps) for steps in UNROLLED_STEPS]
    for name in columns[0]:
        cases = [column[name] for column in columns]
        few, many = (seconds_once(tracer.jit(tracer.grad(loss)), x) for loss, x in cases)
        print_row(f"  {name}", few, many, many / few)


def seconds_to_update(size: int, steps: int) -> float:
    def step(i: Any, x: Any) -> Any:
        return x.at[i % size].add(1.0)

    function, x = tracer.jit(lambda x: lax.fori_loop(0, steps, step, x)), tnp.zeros(size)
    return seconds_per_call(lambda: function(x))


def update_time() -> None:
    """The slope between two counts of steps, which leaves out the one copy of the array."""
    print_row("Updating one element a step, ns", "a step")
    few, many = UPDATE_STEPS
    for size in ARRAY_SIZES:
        extra = seconds_to_update(size, many) - seconds_to_update(size, few)
        print_row(f"  in an array of {size:,}", 1e9 * extra / (many - few))


def planned_bytes(wrap: Callable[[Function], Function]) -> int:
    def block(x: Any, weights: Any) -> Any:
        for _ in range(LAYERS_PER_BLOCK):
            x = tnp.tanh(x @ weights)
            x = x - x.mean(0)  # The batch cannot go through the chain a tile at a time.
        return x

    def loss(x: Any, weights: Any) -> Any:
        for _ in range(BLOCKS):
            x = wrap(block)(x, weights)
        return (x * x).sum()

    graph = tracer.make_ir(tracer.grad(loss))(np.ones((4096, 32)), np.ones((32, 32)))
    return compile_graph(graph).arena_bytes


def planned_memory() -> None:
    print_row(f"The gradient of {BLOCKS * LAYERS_PER_BLOCK} layers of 1 MiB, MiB", "planned")
    print_row("  without checkpoint", planned_bytes(lambda block: block) / 2**20)
    label = f"  with a checkpoint every {LAYERS_PER_BLOCK} layers"
    print_row(label, planned_bytes(tracer.checkpoint) / 2**20)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__).parse_args()
    os.environ["TRACER_CACHE_MB"] = "0"  # Every compile is to be a real one.
    for section in compile_time, unrolled_time, update_time, planned_memory:
        section()
        print()


if __name__ == "__main__":
    main()
