"""Prints what `train.fit` adds to its steps, and the time of examples/mnist_mlp.py beside JAX's.

Run it as `python -m benchmarks.fit`. It needs MNIST, and leaves out JAX if that is not installed.
"""

import argparse
import contextlib
import copy
import functools
import importlib.util
import io
import multiprocessing
import os
import runpy
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np

import tracer
from tracer import datasets, nn, optim, random, train

from .scaling import print_row

EXAMPLE = Path(__file__).parent.parent / "examples" / "mnist_mlp.py"
WIDTHS = [784, 50, 50, 10]
RATE, DECAY, MOMENTUM = 0.001, 1e-7, 0.9
EXAMPLES, BATCH, EPOCHS = 54_000, 300, 50
EPOCHS_A_ROUND = 5

Clock = Callable[[], float]


def ways_to_train() -> dict[str, Callable[[], object]]:
    """Each does the steps of `EPOCHS_A_ROUND` epochs, with no validation."""
    images, labels = (array[:EXAMPLES] for array in datasets.mnist().train)
    key, small = random.key(0), nn.initializers.uniform(0.05)
    first, second, last = (nn.Dense(*shape, key=key, init=small) for shape in pairwise(WIDTHS))
    model = nn.Sequential(nn.Flatten(), first, np.tanh, second, np.tanh, last)
    optimizer = optim.sgd(RATE, MOMENTUM, decay=DECAY)
    start, structure = tracer.tree.flatten((model, optimizer.init(model)))

    def step(leaves, x, y):
        model, state = structure.unflatten(leaves)
        loss, gradients = tracer.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        updates, state = optimizer.update(gradients, state, model)
        return tracer.tree.leaves((optim.apply_updates(model, updates), state)), loss

    def loop(step, batches):
        compiled = tracer.jit(step, donate_argnums=0)

        def run():
            leaves = [copy.copy(leaf) for leaf in start]
            for batch in batches * EPOCHS_A_ROUND:
                leaves, _ = compiled(leaves, *batch)

        return run

    order = np.random.default_rng(0).permutation(EXAMPLES).reshape(-1, BATCH)
    fit = functools.partial(train.fit, model, nn.cross_entropy, optimizer, images, labels)
    return {
        "fit": lambda: fit(epochs=EPOCHS_A_ROUND, batch_size=BATCH, progress=False),
        "steps that gather their own batches": loop(
            lambda leaves, x, y, rows: step(leaves, x[rows], y[rows]),
            [(images, labels, rows) for rows in order],
        ),
        "steps on batches gathered beforehand": loop(
            step, [(images[rows], labels[rows]) for rows in order]
        ),
    }


def epoch_time(clock: Clock, rounds: int) -> None:
    ways = ways_to_train()
    times = {name: [] for name in ways}
    for _ in range(1 + rounds):  # The first compiles.
        for name, run in ways.items():
            started = clock()
            run()
            times[name].append((clock() - started) / EPOCHS_A_ROUND)
    epochs = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    print_row("An epoch of the MNIST network", "ms", "fit / this")
    for name, seconds in epochs.items():
        print_row(f"  {name}", 1e3 * seconds, epochs["fit"] / seconds)


def run_example(data: datasets.Dataset) -> float:
    with (
        mock.patch.object(datasets, "mnist", lambda: data),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return runpy.run_path(str(EXAMPLE))["scores"]["accuracy"]


def run_jax(data: datasets.Dataset, scans: bool) -> float:
    """The example's work, with a compiled call for each epoch if it `scans`, or else each step."""
    jax, jnp = importlib.import_module("jax"), importlib.import_module("jax.numpy")

    def scores(layers, images, labels):
        x = images.reshape(-1, WIDTHS[0]).astype(np.float32)
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        logits = x @ layers[-1][0] + layers[-1][1]
        terms = jax.nn.one_hot(labels, WIDTHS[-1]) * jax.nn.log_softmax(logits)
        return -terms.sum(1).mean(), jnp.mean(logits.argmax(1) == labels)

    def step(state, images, labels, rows):
        layers, velocity, count, totals = state
        differentiated = jax.value_and_grad(scores, has_aux=True)
        values, gradients = differentiated(layers, images[rows], labels[rows])
        velocity = jax.tree.map(lambda v, g: g + MOMENTUM * v, velocity, gradients)
        layers = jax.tree.map(lambda p, v: p - RATE / (1 + DECAY * count) * v, layers, velocity)
        return layers, velocity, count + 1, totals + jnp.stack(values)

    def epoch(state, images, labels, order):
        return jax.lax.scan(lambda s, rows: (step(s, images, labels, rows), None), state, order)[0]

    generator = np.random.default_rng(0)
    layers = [
        (generator.uniform(-0.05, 0.05, shape).astype(np.float32), np.zeros(shape[1], np.float32))
        for shape in pairwise(WIDTHS)
    ]
    state = layers, jax.tree.map(np.zeros_like, layers), np.float32(0), np.zeros(2, np.float32)
    training = jax.device_put([array[:EXAMPLES] for array in data.train])
    held_out = jax.device_put([array[EXAMPLES:] for array in data.train])
    advance, evaluate = jax.jit(epoch if scans else step, donate_argnums=0), jax.jit(scores)
    for _ in range(EPOCHS):
        order = generator.permutation(EXAMPLES).astype(np.int32).reshape(-1, BATCH)
        for rows in [order] if scans else order:
            state = advance(state, *training, rows)
        jax.device_get(evaluate(state[0], *held_out))
    return float(evaluate(state[0], *data.test)[1])


PROGRAMS = {
    "tracer": run_example,
    "JAX, a scan for each epoch": functools.partial(run_jax, scans=True),
    "JAX, a call for each step": functools.partial(run_jax, scans=False),
}


def timed(name: str, clock: Clock) -> tuple[float, float]:
    """The seconds, with compiling but without imports or reading MNIST, and the test accuracy."""
    os.environ.update(TRACER_CACHE_MB="0")
    importlib.import_module("jax" if "JAX" in name else "tracer.backends.cpu.backend")
    data = datasets.mnist()
    started = clock()
    accuracy = PROGRAMS[name](data)
    return clock() - started, accuracy


def whole_time(clock: Clock, rounds: int) -> None:
    os.environ.update(JAX_PLATFORMS="cpu")
    runs = {name: [] for name in PROGRAMS if "JAX" not in name or importlib.util.find_spec("jax")}
    for name in [*runs] * rounds:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs[name].append(process.submit(timed, name, clock).result())
    medians = {name: np.median(results, axis=0) for name, results in runs.items()}
    print_row(f"{EPOCHS} epochs in a new process", "s", "tracer / this", "accuracy")
    for name, (seconds, accuracy) in medians.items():
        print_row(f"  {name}", seconds, medians["tracer"][0] / seconds, accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each whole program")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    epoch_time(clock, 3 * options.rounds)
    print()
    whole_time(clock, options.rounds)


if __name__ == "__main__":
    main()
