"""The pieces that several workloads share."""

from itertools import pairwise

import numpy as np


def normal(generator, *shape, scale=1.0):
    return scale * generator.standard_normal(shape, np.float32)


def uniform(generator, *shape):
    return generator.random(shape, np.float32)


def one_hot(generator, classes, *shape):
    return np.eye(classes, dtype=np.float32)[generator.integers(classes, size=shape)]


def glorot(generator, rows, columns):
    return normal(generator, rows, columns, scale=(2 / (rows + columns)) ** 0.5)


def normalised_filters(ops, generator, side, inputs, outputs):
    """Glorot's filters, and the gain and bias of the batch norm that follows them."""
    scale = (2 / (side * side * (inputs + outputs))) ** 0.5
    filters = normal(generator, side, side, inputs, outputs, scale=scale)
    return [ops.laid_out(filters), 1 + zeros(outputs), zeros(outputs)]


def normalised_conv(ops, x, filters, gain, bias, **options):
    return ops.batch_norm(ops.conv(x, filters, **options), gain, bias)


def small_uniform(generator, *shape):
    return generator.uniform(-0.05, 0.05, shape).astype(np.float32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def digits(generator, count):
    """Stand-ins for MNIST: pixels from 0 to 1, a fifth of them inked, and one-hot labels."""
    pixels = np.maximum(5 * generator.random((count, 784), np.float32) - 4, 0)
    return pixels, np.eye(10, dtype=np.float32)[generator.integers(10, size=count)]


def cross_entropy(ops, logits, targets):
    return -(targets * ops.log_softmax(logits)).sum(axis=-1).mean()


def mlp_parameters(generator):
    parameters = []
    for rows, columns in pairwise([784, 50, 50, 10]):
        parameters += [small_uniform(generator, rows, columns), zeros(columns)]
    return parameters


def mlp_loss(ops, parameters, x, targets):
    w1, b1, w2, b2, w3, b3 = parameters
    hidden = ops.np.tanh(ops.affine(x, w1, b1))
    hidden = ops.np.tanh(ops.affine(hidden, w2, b2))
    return cross_entropy(ops, ops.affine(hidden, w3, b3), targets)
