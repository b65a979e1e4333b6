"""Times every way into tracer, on a small and a large input, beside the peers that are installed.

Run it as `python -m benchmarks.entries`. Words after that choose the lines that hold any of them.
The peers' results are checked against tracer's.
"""

import argparse
import functools
import importlib
import importlib.util
import math
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import tracer
from tracer import nn

from .scaling import print_row

LEAST_ROUNDS = 3
ROUND_SECONDS = 0.002
LINE_SECONDS = 0.6
LEAVES = 500

Call = Callable[[], Any]


class Size(NamedTuple):
    rows: int
    width: int
    layers: int
    """Of the network that is traced and compiled, where the size of its arrays matters little."""


SIZES = {"small": Size(8, 4, 2), "large": Size(4096, 64, 16)}


class Library:
    """What a line needs of tracer or of a peer. The first two can compile."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.api: Any = importlib.import_module(name)
        if name == "torch":
            self.numpy, self.array, self.grad = self.api, self.api.tensor, self.torch_grad
            return
        if name == "jax":
            self.api.config.update("jax_enable_x64", True)
            self.api.config.update("jax_platforms", "cpu")
        self.numpy = importlib.import_module(f"{name}.numpy")
        self.array, self.grad = self.numpy.array, self.api.grad

    def torch_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def gradient(parameters: list[Any], *rest: Any) -> Any:
            leaves = [x.detach().requires_grad_() for x in parameters]
            return self.api.autograd.grad(function(leaves, *rest), leaves)

        return gradient

    def waiting(self, call: Call) -> Call:
        """One program makes all of JAX's results, so it is enough to wait for the first."""

        def call_and_wait() -> Any:
            first = results = call()
            while isinstance(first, tuple | list | dict):
                first = next(iter(first.values())) if isinstance(first, dict) else first[0]
            if isinstance(first, self.api.Array):
                first.block_until_ready()
            return results

        return call_and_wait if self.name == "jax" else call


class Problem:
    """A network with its data, in one library."""

    def __init__(self, library: Library, size: Size, layers: int = 2) -> None:
        self.library, self.api, self.size = library, library.api, size
        normal, width = np.random.default_rng(0).normal, size.width
        shapes = [(width, width), (width,)] * layers
        self.weights = [library.array(normal(size=shape) / width**0.5) for shape in shapes]
        self.host_x = normal(size=(size.rows, width))
        self.x, self.y = library.array(self.host_x), library.array(normal(size=self.host_x.shape))

    def predict(self, weights: Any, x: Any) -> Any:
        for matrix, bias in zip(weights[::2], weights[1::2], strict=True):
            x = self.library.numpy.tanh(x @ matrix + bias)
        return x

    def loss(self, weights: Any, x: Any, y: Any) -> Any:
        return self.library.numpy.mean((self.predict(weights, x) - y) ** 2)

    def energy(self, arrays: Any) -> Any:
        (x,), numpy = arrays, self.library.numpy
        return numpy.sum(0.5 * x * x + 0.1 * x * x * x * x - numpy.exp(-x * x))

    def springs(self, arrays: Any) -> Any:
        """A Python loop of many operations."""
        (position,), speed = arrays, 0.0
        for _ in range(10):
            speed = speed - 0.1 * position * (1.0 + position * position)
            position = position + 0.1 * speed
        return self.library.numpy.sum(position * position)

    def on_data(self, function: Callable[..., Any]) -> Call:
        return functools.partial(function, self.weights, self.x, self.y)


def with_arguments(p: Problem, *args: Any, **kwargs: Any) -> Call:
    def scaled(x: Any, scale: Any = 2.0, shift: Any = 0, power: int = 1) -> Any:
        return scale * x**power + shift

    return functools.partial(p.api.jit(scaled, static_argnames="power"), *args, **kwargs)


def with_tree(p: Problem, pack: Callable[[list[Any]], Any]) -> Call:
    """Doubles each leaf of the tree that `pack` makes of matrices and vectors in turn."""
    matrix, bias = p.weights[:2]
    tree = pack([x + layer for layer in range(LEAVES // 2) for x in (matrix, bias)])
    return functools.partial(p.api.jit(lambda tree: p.api.tree.map(lambda x: 2 * x, tree)), tree)


def as_dicts(leaves: list[Any]) -> Any:
    return {f"layer{i:03}": {"w": leaves[i], "b": leaves[i + 1]} for i in range(0, len(leaves), 2)}


def as_layers(leaves: list[Any]) -> Any:
    """JAX has no layers of its own, so it gets the dicts that Flax would hold."""
    if not isinstance(leaves[0], tracer.Array):
        return [{"0": leaves[i], "1": leaves[i + 1]} for i in range(0, len(leaves), 2)]
    layer = nn.Dense(*leaves[0].shape, key=tracer.random.key(0))
    pairs = zip(leaves[::2], leaves[1::2], strict=True)
    return [layer.replace(weight=weight, bias=bias) for weight, bias in pairs]


def around_jit(p: Problem) -> Call:
    predict = p.api.jit(p.predict)
    return p.on_data(p.api.grad(lambda weights, x, y: ((predict(weights, x) - y) ** 2).mean()))


def regression(p: Problem) -> Call:
    def loss(weights: Any, x: Any) -> Any:
        return p.library.numpy.mean(p.library.numpy.logaddexp(0.0, x @ weights))

    return functools.partial(p.library.grad(loss), p.weights[1], p.host_x)


def mapped(p: Problem, wrap: Callable[..., Any]) -> Call:
    return p.on_data(p.api.vmap(wrap(p.loss), (None, 0, 0)))


def scan(p: Problem) -> Call:
    matrix, bias = p.weights[:2]

    def step(state: Any, row: Any) -> Any:
        state = p.library.numpy.tanh(state @ matrix + row)
        return state, state.sum()

    return functools.partial(p.api.lax.scan, step, bias, p.x)


def first_steps(p: Problem, transform: Callable[..., Any], compiles: bool = False) -> Call:
    """Each call takes a new function, of which nothing is cached."""
    deep = Problem(p.library, p.size, p.size.layers)
    make_ir = tracer.make_ir if p.api is tracer else p.api.make_jaxpr

    def trace() -> None:
        deep.on_data(make_ir(transform(lambda *args: deep.loss(*args))))()

    def compile() -> Any:
        return deep.on_data(p.api.jit(transform(lambda *args: deep.loss(*args))))()

    return compile if compiles else trace


class Line(NamedTuple):
    make: Callable[[Problem], Call]
    peers: tuple[str, ...] = ("jax",)


EAGER = ("jax", "autograd", "torch")
LINES = {
    "jit(grad(f))": Line(lambda p: p.on_data(p.api.jit(p.api.grad(p.loss)))),
    "grad(jit(f))": Line(lambda p: p.on_data(p.api.grad(p.api.jit(p.loss)))),
    "value_and_grad(jit(f))": Line(lambda p: p.on_data(p.api.value_and_grad(p.api.jit(p.loss)))),
    "vmap(jit(f))": Line(lambda p: mapped(p, p.api.jit)),
    "grad of code that calls jit(f)": Line(around_jit),
    "one array": Line(lambda p: with_arguments(p, p.x)),
    "a NumPy array": Line(lambda p: with_arguments(p, p.host_x)),
    "a transposed NumPy array": Line(lambda p: with_arguments(p, p.host_x.T)),
    "a strided NumPy array": Line(lambda p: with_arguments(p, p.host_x[:, ::2])),
    "Python scalars": Line(lambda p: with_arguments(p, p.x, 0.5, 3)),
    "keyword arguments": Line(lambda p: with_arguments(p, x=p.x, shift=p.y)),
    "a static argument": Line(lambda p: with_arguments(p, p.x, power=2)),
    f"{LEAVES} leaves in a list": Line(lambda p: with_tree(p, list)),
    f"{LEAVES} leaves in dicts": Line(lambda p: with_tree(p, as_dicts)),
    f"{LEAVES} leaves in layers": Line(lambda p: with_tree(p, as_layers)),
    "un-jitted grad, a network": Line(lambda p: p.on_data(p.library.grad(p.loss)), EAGER),
    "un-jitted grad, a formula": Line(
        lambda p: functools.partial(p.library.grad(p.energy), [p.x]), EAGER
    ),
    "un-jitted grad, a Python loop": Line(
        lambda p: functools.partial(p.library.grad(p.springs), [p.x / 4]), EAGER
    ),
    "un-jitted grad, NumPy data": Line(regression, ("jax", "autograd")),
    "un-jitted vmap": Line(lambda p: mapped(p, lambda f: f), ("jax", "torch")),
    "scan, outside jit": Line(scan),
    "tracing f": Line(lambda p: first_steps(p, lambda f: f)),
    "tracing grad(f)": Line(lambda p: first_steps(p, p.api.grad)),
    "compiling grad(f), and one call": Line(lambda p: first_steps(p, p.api.grad, True)),
}


def seconds_of(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def best_seconds(calls: dict[str, Call]) -> dict[str, float]:
    """The libraries take short turns, so that a busy moment harms none of them alone."""
    best = dict.fromkeys(calls, math.inf)
    rounds, end = 0, time.perf_counter() + LINE_SECONDS
    while (rounds := rounds + 1) <= LEAST_ROUNDS or time.perf_counter() < end:
        for name, call in calls.items():
            count = 1 + int(ROUND_SECONDS / best[name])
            if count > 1:
                call()  # The others have emptied the caches.
            best[name] = min(best[name], seconds_of(call, count))
    return best


def check(label: str, results: dict[str, Any]) -> None:
    expected = tracer.tree.leaves(results.pop("tracer"))
    for name, found in results.items():
        for ours, theirs in zip(expected, tracer.tree.leaves(found), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-8, 1e-10, err_msg=f"{label}, in {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.entries", description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    os.environ["TRACER_CACHE_MB"] = "0"  # Every compile is to be a real one.
    names = ["tracer", *filter(importlib.util.find_spec, EAGER)]
    library = functools.cache(Library)
    for size in options.sizes:
        print_row(f"A call on a {size} input, µs", *names, "peer ÷ tracer")
        for label, line in LINES.items():
            if options.words and not any(word in label for word in options.words):
                continue
            calls = {
                name: library(name).waiting(line.make(Problem(library(name), SIZES[size])))
                for name in names
                if name in ("tracer", *line.peers)
            }
            check(label, {name: call() for name, call in calls.items()})
            times = best_seconds(calls)
            cells = [f"{1e6 * times[name]:,.1f}" if name in times else "" for name in names]
            ours = times.pop("tracer")
            print_row(f"  {label}", *cells, f"{min(times.values()) / ours:.2f}" if times else "")
        print()


if __name__ == "__main__":
    main()
