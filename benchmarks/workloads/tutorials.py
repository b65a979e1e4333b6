"""One training step of each of the classic dense tutorials."""

from functools import partial

import numpy as np

from ..programs import Training
from .layers import cross_entropy, digits, mlp_loss, mlp_parameters, small_uniform, zeros


def linreg(ops, generator):
    def loss(parameters, x, y):
        (w,) = parameters
        return ((x @ w[1:] + w[0] - y) ** 2).sum()

    x = np.arange(10, dtype=np.float32).reshape(10, 1)
    y = np.array([1, 1.3, 3.1, 2, 5, 6.3, 6.6, 7.4, 8, 9], np.float32)
    return Training(loss, [zeros(2)], [x, y], rate=0.001)


def cosine_net(ops, generator):
    def loss(parameters, x, y):
        w1, b1, w2, b2 = parameters
        hidden = ops.np.tanh(ops.affine(x, w1, b1))
        return ((ops.affine(hidden, w2, b2) - y) ** 2).mean()

    parameters = [generator.standard_normal(shape) for shape in [(1, 3), (3,), (3, 1), (1,)]]
    x = np.arange(-3, 3, 0.1).reshape(-1, 1)
    return Training(loss, parameters, [x, np.cos(x)], rate=0.1)


def logreg(ops, generator):
    def loss(parameters, x, y):
        w, b = parameters
        # Not the tutorial's `-x @ w - b`, which has some peers negate the whole of `x`.
        p = 1 / (1 + ops.np.exp(-(x @ w + b)))
        return (-y * ops.np.log(p) - (1 - y) * ops.np.log(1 - p)).mean() + 0.01 * (w**2).sum()

    x = generator.standard_normal((400, 784))
    y = generator.integers(2, size=400).astype(np.float64)
    # Small weights keep `p` off 0 and 1, where peers that take the formula literally give NaN.
    w = 0.01 * generator.standard_normal(784)
    return Training(loss, [w, np.zeros(())], [x, y], rate=0.1)


def autoencoder(ops, generator):
    def loss(parameters, x):
        w, hidden_bias, visible_bias = parameters
        hidden = ops.relu(ops.affine(x, w, hidden_bias))
        return ((ops.sigmoid(ops.affine(hidden, w.T, visible_bias)) - x) ** 2).mean()

    pixels, _ = digits(generator, 20)
    parameters = [small_uniform(generator, 784, 500), zeros(500), zeros(784)]
    return Training(loss, parameters, [pixels], rate=0.1)


def mnist_mlp(ops, generator):
    pixels, targets = digits(generator, 300)
    parameters = mlp_parameters(generator)
    return Training(partial(mlp_loss, ops), parameters, [pixels, targets], rate=0.001, momentum=0.9)


def softmax_regression(ops, generator):
    def loss(parameters, x, targets):
        return cross_entropy(ops, ops.affine(x, *parameters), targets)

    return Training(loss, [zeros(784, 10), zeros(10)], [*digits(generator, 60_000)], rate=0.1)
