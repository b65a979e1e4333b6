"""Fit a network with three hidden units to the cosine, and plot the fit."""

import matplotlib.pyplot as plt
import numpy as np

import tracer

RATE = 0.1
STEPS = 1000


def predict(parameters, x):
    w1, b1, w2, b2 = parameters
    return np.tanh(x @ w1 + b1) @ w2 + b2


def loss(parameters, x, y):
    return np.mean((predict(parameters, x) - y) ** 2)


@tracer.jit
def step(parameters, x, y):
    value, gradients = tracer.value_and_grad(loss)(parameters, x, y)
    return tracer.tree.map(lambda p, g: p - RATE * g, parameters, gradients), value


generator = np.random.default_rng(0)
x = np.arange(-3, 3, 0.1).reshape(-1, 1)
y = np.cos(x)
parameters = [generator.standard_normal(shape) for shape in [(1, 3), (3,), (3, 1), (1,)]]

for index in range(STEPS):
    parameters, value = step(parameters, x, y)
    if index % 200 == 0:
        print(f"Step {index:3}: loss {float(value):.2e}")

figure, axes = plt.subplots(figsize=(6, 3.5), layout="constrained")
axes.scatter(x, y, s=10, color="black", label="cos x")
axes.plot(x, np.asarray(predict(parameters, x)), label="network")
axes.set(xlabel="x", ylabel="y", title=f"A 1-3-1 network after {STEPS:,} steps")
axes.legend()
figure.savefig("cosine.png")

print("Saved cosine.png")
print(f"Loss: {float(loss(parameters, x, y)):.2e}")
