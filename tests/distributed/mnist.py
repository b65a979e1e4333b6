"""The network of examples/mnist_cnn.py, and the check of its weights that each rank makes."""

import os

import numpy as np

import tracer
from tracer import nn, optim, random, train, tree
from tracer.datasets import mnist


def trained(dtype=np.float64, batch_size=13, steps=3):
    keys = iter(random.split(random.key(0), 5))

    def convolution(channels):
        filters = nn.Conv(channels, 32, (5, 5), key=next(keys), bias=False, dtype=dtype)
        return filters, nn.BatchNorm(32, eps=1e-4, dtype=dtype), nn.relu, nn.MaxPool((2, 2))

    def dense(inputs):
        return nn.Dense(inputs, 800, key=next(keys), dtype=dtype), nn.relu, nn.Dropout(0.5)

    layers = [*convolution(1), *convolution(32), nn.Flatten(), *dense(512), *dense(800)]
    model = nn.Sequential(*layers, nn.Dense(800, 10, key=next(keys), dtype=dtype))
    images, labels = (array[: batch_size * steps] for array in mnist().train)
    optimizer = optim.sgd(0.01, momentum=0.9, nesterov=True)
    x = images[..., None].astype(dtype) / 255
    return train.fit(model, nn.cross_entropy, optimizer, x, labels, batch_size=batch_size).model


def difference(model, other):
    return max(tree.leaves(tree.map(lambda x, y: float(abs(x - y).max()), model, other)))


def check_the_weights_are_those_of_one_process():
    model = trained()
    assert difference(model, tracer.load(os.environ["EXPECTED"], model)) < 1e-13
