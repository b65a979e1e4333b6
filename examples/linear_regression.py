"""Fit a line to ten points by gradient descent, and plot the cost and the fit."""

import matplotlib.pyplot as plt
import numpy as np

import tracer

RATE = 0.001
EPOCHS = 10


def predict(w, x):
    return x @ w[1:] + w[0]


def cost(w, x, y):
    return np.sum((predict(w, x) - y) ** 2)


@tracer.jit
def step(w, x, y):
    value, gradient = tracer.value_and_grad(cost)(w, x, y)
    return w - RATE * gradient, value


x = np.arange(10.0).reshape(10, 1)
y = np.array([1, 1.3, 3.1, 2, 5, 6.3, 6.6, 7.4, 8, 9])
w = np.zeros(2)

costs = []
for _ in range(EPOCHS):
    w, value = step(w, x, y)
    costs.append(float(value))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.plot(range(1, EPOCHS + 1), costs, marker="o")
left.set(xlabel="epoch", ylabel="summed squared error", title="Cost")
right.scatter(x, y, color="black", label="data")
right.plot(x, predict(np.asarray(w), x), label="fitted line")
right.set(xlabel="x", ylabel="y", title="Fit")
right.legend()
figure.savefig("linear_regression.png")

print("Saved linear_regression.png")
print("Costs:", *(f"{value:.6f}" for value in costs))
