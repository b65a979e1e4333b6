"""Classify MNIST's digits with one linear layer, taking all 60,000 images in every step."""

import numpy as np

import tracer
from tracer import nn
from tracer.datasets import mnist

RATE = 0.1
STEPS = 400


def logits(parameters, x):
    w, b = parameters
    return x @ w + b


def loss(parameters, x, targets):
    return -np.mean(np.sum(targets * nn.log_softmax(logits(parameters, x)), axis=1))


@tracer.jit
def step(parameters, x, targets):
    gradients = tracer.grad(loss)(parameters, x, targets)
    return tracer.tree.map(lambda p, g: p - RATE * g, parameters, gradients)


@tracer.jit
def accuracy(parameters, x, labels):
    return np.mean(np.argmax(logits(parameters, x), axis=1) == labels)


images, labels = mnist().train
x = images.reshape(-1, 784).astype(np.float32) / 255
targets = nn.one_hot(labels, 10, dtype=np.float32)
parameters = np.zeros((784, 10), np.float32), np.zeros(10, np.float32)

accuracies = [float(accuracy(parameters, x, labels))]
for done in range(1, STEPS + 1):
    parameters = step(parameters, x, targets)
    if done % 50 == 0:
        accuracies.append(float(accuracy(parameters, x, labels)))
        print(f"Step {done:3}: training accuracy {accuracies[-1]:.2%}")

print("Accuracies:", *(f"{value:.5f}" for value in accuracies))
