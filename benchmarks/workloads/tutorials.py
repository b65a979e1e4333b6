"""One training step of each of the classic tutorials."""

from functools import partial

import numpy as np

from ..programs import Training, sized
from .layers import (
    cross_entropy,
    digits,
    glorot,
    mlp_loss,
    mlp_parameters,
    normalised_conv,
    normalised_filters,
    small_uniform,
    zeros,
)


@sized(10, sweep=(1000, 100_000, 10_000_000))
def linreg(ops, generator, points):
    def loss(parameters, x, y):
        (w,) = parameters
        return ((x @ w[1:] + w[0] - y) ** 2).sum()

    repeated = np.arange(points) % 10
    x = repeated.astype(np.float32).reshape(points, 1)
    y = np.array([1, 1.3, 3.1, 2, 5, 6.3, 6.6, 7.4, 8, 9], np.float32)[repeated]
    return Training(loss, [zeros(2)], [x, y], rate=0.01 / points)


@sized(60, sweep=(1200, 24_000, 480_000))
def cosine_net(ops, generator, points):
    def loss(parameters, x, y):
        w1, b1, w2, b2 = parameters
        hidden = ops.np.tanh(ops.affine(x, w1, b1))
        return ((ops.affine(hidden, w2, b2) - y) ** 2).mean()

    parameters = [generator.standard_normal(shape) for shape in [(1, 3), (3,), (3, 1), (1,)]]
    x = np.arange(-3, 3, 6 / points)[:points].reshape(-1, 1)
    return Training(loss, parameters, [x, np.cos(x)], rate=0.1)


@sized(400, sweep=(40, 4000, 40_000))
def logreg(ops, generator, batch):
    def loss(parameters, x, y):
        w, b = parameters
        # Not the tutorial's `-x @ w - b`, which has some peers negate the whole of `x`.
        p = 1 / (1 + ops.np.exp(-(x @ w + b)))
        return (-y * ops.np.log(p) - (1 - y) * ops.np.log(1 - p)).mean() + 0.01 * (w**2).sum()

    x = generator.standard_normal((batch, 784))
    y = generator.integers(2, size=batch).astype(np.float64)
    # Small weights keep `p` off 0 and 1, where peers that take the formula literally give NaN.
    w = 0.01 * generator.standard_normal(784)
    return Training(loss, [w, np.zeros(())], [x, y], rate=0.1)


@sized(20, sweep=(2, 200, 2000))
def autoencoder(ops, generator, batch):
    def loss(parameters, x):
        w, hidden_bias, visible_bias = parameters
        hidden = ops.relu(ops.affine(x, w, hidden_bias))
        return ((ops.sigmoid(ops.affine(hidden, w.T, visible_bias)) - x) ** 2).mean()

    pixels, _ = digits(generator, batch)
    parameters = [small_uniform(generator, 784, 500), zeros(500), zeros(784)]
    return Training(loss, parameters, [pixels], rate=0.1)


@sized(300, sweep=(3, 30, 10_000))
def mnist_mlp(ops, generator, batch):
    pixels, targets = digits(generator, batch)
    parameters = mlp_parameters(generator)
    return Training(partial(mlp_loss, ops), parameters, [pixels, targets], rate=0.001, momentum=0.9)


@sized(60_000, sweep=(60, 600, 6000))
def softmax_regression(ops, generator, batch):
    def loss(parameters, x, targets):
        return cross_entropy(ops, ops.affine(x, *parameters), targets)

    return Training(loss, [zeros(784, 10), zeros(10)], [*digits(generator, batch)], rate=0.1)


# One relu of a dense layer that opens by rounding makes 1.5% of difference in three steps.
@sized(128, sweep=(8, 32, 1024), slack=50)
def mnist_cnn(ops, generator, batch):
    def loss(parameters, x, targets, *masks):
        for layer in parameters[:3], parameters[3:6]:
            x = ops.max_pool(ops.relu(normalised_conv(ops, x, *layer)))
        x = x.reshape((batch, 512))
        for layer, mask in zip([parameters[6:8], parameters[8:10]], masks, strict=True):
            x = ops.relu(ops.affine(x, *layer)) * mask
        return cross_entropy(ops, ops.affine(x, *parameters[10:]), targets)

    parameters = [
        *normalised_filters(ops, generator, 5, 1, 32),
        *normalised_filters(ops, generator, 5, 32, 32),
        *(glorot(generator, 512, 800), zeros(800)),
        *(glorot(generator, 800, 800), zeros(800)),
        *(glorot(generator, 800, 10), zeros(10)),
    ]
    pixels, targets = digits(generator, batch)
    # Dropout's masks are inputs, so that every framework drops the same units.
    masks = [generator.choice(np.float32([0, 2]), (batch, 800)) for _ in range(2)]
    data = [pixels.reshape(batch, 28, 28, 1), targets, *masks]
    return Training(loss, parameters, data, rate=0.01, momentum=0.9, nesterov=True)
