"""Teach a small network to tell three spirals apart, with tracer and then by hand in NumPy."""

import time
from itertools import pairwise

import numpy as np

import tracer
from tracer import nn

WIDTHS = [2, 32, 32, 3]
RATE = 0.2
STEPS = 3000


# With tracer: write the maths for one point. vmap batches it, grad differentiates, jit compiles.


def logits(layers, point):
    for w, b in layers[:-1]:
        point = np.tanh(point @ w + b)
    w, b = layers[-1]
    return point @ w + b


def point_loss(layers, point, target):
    return -np.sum(target * nn.log_softmax(logits(layers, point)))


def loss(layers, points, targets):
    return tracer.vmap(point_loss, in_axes=(None, 0, 0))(layers, points, targets).mean()


@tracer.jit
def tracer_step(layers, points, targets):
    gradients = tracer.grad(loss)(layers, points, targets)
    return tracer.tree.map(lambda p, g: p - RATE * g, layers, gradients)


# With NumPy alone: the same step on the whole batch, with its derivatives worked out on paper.


def numpy_step(layers, points, targets):
    (w1, b1), (w2, b2), (w3, b3) = layers
    hidden1 = np.tanh(points @ w1 + b1)
    hidden2 = np.tanh(hidden1 @ w2 + b2)
    scores = hidden2 @ w3 + b3
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))

    change3 = (odds / odds.sum(axis=1, keepdims=True) - targets) * (RATE / len(points))
    change2 = change3 @ w3.T * (1 - hidden2 * hidden2)
    change1 = change2 @ w2.T * (1 - hidden1 * hidden1)
    return [
        (w1 - points.T @ change1, b1 - change1.sum(axis=0)),
        (w2 - hidden1.T @ change2, b2 - change2.sum(axis=0)),
        (w3 - hidden2.T @ change3, b3 - change3.sum(axis=0)),
    ]


def spirals(generator, count):
    """Random points on three arms, and each one's arm as a one-hot row."""
    arms = np.arange(count) % 3
    radius = generator.uniform(0.1, 1, count)
    angle = 2 * np.pi * arms / 3 + 5 * radius + generator.normal(0, 0.2, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points.astype(np.float32), np.eye(3, dtype=np.float32)[arms]


def train(step, layers, data):
    """The trained layers, the seconds for the first step, and the seconds for each later one."""
    start = time.perf_counter()
    layers = step(layers, *data)
    first_done = time.perf_counter()
    for _ in range(STEPS - 1):
        layers = step(layers, *data)
    tracer.block_until_ready(layers)
    return layers, first_done - start, (time.perf_counter() - first_done) / (STEPS - 1)


def classify(layers, points):
    return np.asarray(logits(layers, points)).argmax(axis=-1)


def draw(layers):
    """The class that the network gives each place in the unit disc, as text."""
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 47), np.linspace(1, -1, 21)), axis=-1)
    marks = np.array(list("#o."))[classify(layers, grid)]
    marks[np.linalg.norm(grid, axis=-1) > 1.02] = " "
    return "\n".join("    " + "".join(row).rstrip() for row in marks)


generator = np.random.default_rng(0)
data = spirals(generator, 256)
new_points, new_targets = spirals(generator, 3000)
initial = [
    (generator.normal(0, rows**-0.5, (rows, columns)).astype("f4"), np.zeros(columns, "f4"))
    for rows, columns in pairwise(WIDTHS)
]

print(f"Training a {'-'.join(map(str, WIDTHS))} network on three spirals, for {STEPS:,} steps.\n")
runs = {"tracer": train(tracer_step, initial, data), "NumPy": train(numpy_step, initial, data)}
print(draw(runs["tracer"][0]))

print(f"\n{'':6}{'loss':>10}{'test accuracy':>16}{'first step':>14}{'later steps':>14}")
for name, (layers, first, later) in runs.items():
    final_loss = float(loss(layers, *data))
    accuracy = np.mean(classify(layers, new_points) == new_targets.argmax(axis=1))
    print(f"{name:6}{final_loss:10.5f}{accuracy:16.1%}{first * 1e3:11.1f} ms{later * 1e6:11.1f} µs")

speed = runs["NumPy"][2] / runs["tracer"][2]
print(f"\nOnce its first step has compiled it, tracer runs at {speed:.1f} times NumPy's speed.")
