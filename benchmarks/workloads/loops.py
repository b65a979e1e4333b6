"""Programs with compiled loops or indexing by arrays."""

import numpy as np

from ..programs import Function, Training, sized
from .layers import cross_entropy, glorot, normal, zeros


@sized(2000, sweep=(200, 20_000))
def ode_grad(ops, generator, steps):
    dt = 0.005

    def loss(rates, start, observed):
        def lotka_volterra(state):
            prey, predators = state[0], state[1]
            births = rates[0] * prey - rates[1] * prey * predators
            return ops.np.stack([births, rates[2] * prey * predators - rates[3] * predators])

        def runge_kutta(state, observation):
            k1 = lotka_volterra(state)
            k2 = lotka_volterra(state + dt / 2 * k1)
            k3 = lotka_volterra(state + dt / 2 * k2)
            k4 = lotka_volterra(state + dt * k3)
            state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            return state, state - observation

        _, errors = ops.scan(runge_kutta, start, observed)
        return (errors**2).mean()

    rates, start = np.array([1.5, 1.0, 1.0, 3.0]), np.array([1.0, 1.0])
    observed = generator.uniform(0, 5, (steps, 2))
    return Function(ops.grad(loss), [rates, start, observed], has_loop=True)


@sized(16, sweep=(1, 128, 1024))
def gru(ops, generator, batch):
    length, width = 100, 64

    def loss(parameters, start, inputs, targets):
        return ((ops.gru(width, start, inputs, *parameters) - targets) ** 2).mean()

    parameters = [*(glorot(generator, width, 3 * width) for _ in range(2)), zeros(3 * width)]
    sequences = [normal(generator, length, batch, width) for _ in range(2)]
    return Training(loss, parameters, [zeros(batch, width), *sequences], rate=0.1, has_loop=True)


@sized(128, sweep=(8, 2048, 32_768))
def embedding(ops, generator, batch):
    """A bag-of-words classifier, whose step touches a small part of a large table."""
    vocabulary, width, length, classes = 50_000, 64, 20, 10

    def loss(parameters, words, targets):
        table, w, b = parameters
        return cross_entropy(ops, ops.affine(ops.lookup(table, words).mean(axis=1), w, b), targets)

    # A word's update shrinks as the batch grows, and must not vanish in the table's rounding.
    table = normal(generator, vocabulary, width, scale=0.1 * 128 / batch)
    parameters = [table, glorot(generator, width, classes), zeros(classes)]
    words = generator.integers(vocabulary, size=(batch, length))
    targets = np.eye(classes, dtype=np.float32)[generator.integers(classes, size=batch)]
    return Training(loss, parameters, [words, targets], rate=0.1, has_lookup=True)


@sized(10_000, sweep=(1000, 100_000))
def update_loop(ops, generator, length):
    """A Gauss-Seidel sweep, in which each element needs the one just written."""

    def sweep(x):
        def relax(i, x):
            return ops.set_element(x, i, (x[i - 1] + x[i + 1]) / 2)

        return ops.fori_loop(1, length - 1, relax, x)

    return Function(sweep, [normal(generator, length)], has_loop=True)
