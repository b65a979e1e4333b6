"""Classify MNIST's digits with a 784-50-50-10 network, trained by SGD with momentum."""

from itertools import pairwise

import numpy as np
from tqdm import trange

import tracer
from tracer import nn
from tracer.datasets import mnist

WIDTHS = [784, 50, 50, 10]
RATE = 0.001
DECAY = 1e-7
MOMENTUM = 0.9
BATCH = 300
EPOCHS = 50


def logits(layers, images):
    x = images.reshape(-1, 784).astype(np.float32)
    for w, b in layers[:-1]:
        x = np.tanh(x @ w + b)
    w, b = layers[-1]
    return x @ w + b


def loss(layers, images, labels):
    targets = nn.one_hot(labels, 10, dtype=np.float32)
    return -np.mean(np.sum(targets * nn.log_softmax(logits(layers, images)), axis=1))


@tracer.jit
def step(layers, velocity, rate, images, labels):
    gradients = tracer.grad(loss)(layers, images, labels)
    velocity = tracer.tree.map(lambda v, g: MOMENTUM * v - rate * g, velocity, gradients)
    return tracer.tree.map(lambda p, v: p + v, layers, velocity), velocity


@tracer.jit
def accuracy(layers, images, labels):
    return np.mean(np.argmax(logits(layers, images), axis=1) == labels)


(images, labels), test = mnist()
training_size = len(images) * 9 // 10
validation = images[training_size:], labels[training_size:]

generator = np.random.default_rng(0)
layers = [
    (generator.uniform(-0.05, 0.05, shape).astype(np.float32), np.zeros(shape[1], np.float32))
    for shape in pairwise(WIDTHS)
]
velocity = tracer.tree.map(np.zeros_like, layers)

steps_done = 0
progress = trange(EPOCHS, unit="epoch")
for _ in progress:
    for batch in generator.permutation(training_size).reshape(-1, BATCH):
        rate = RATE / (1 + DECAY * steps_done)
        layers, velocity = step(layers, velocity, rate, images[batch], labels[batch])
        steps_done += 1
    progress.set_postfix(validation=f"{float(accuracy(layers, *validation)):.2%}", refresh=False)

print(f"Test accuracy: {float(accuracy(layers, *test)):.2%}")
