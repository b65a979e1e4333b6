"""Logistic regression, with the formulas exactly as a textbook gives them.

From these starting weights `p` rounds to 1 for some rows, so that NumPy's `log(1 - p)` is -inf and
its gradient NaN. tracer rewrites the formulas to stable forms before it differentiates them.
"""

import numpy as np

import tracer

RATE = 0.1
STEPS = 10_000


def probability(w, b, x):
    return 1 / (1 + np.exp(-x @ w - b))


def cost(w, b, x, y):
    p = probability(w, b, x)
    return np.mean(-y * np.log(p) - (1 - y) * np.log(1 - p)) + 0.01 * np.sum(w**2)


@tracer.jit
def step(w, b, x, y):
    value, (w_gradient, b_gradient) = tracer.value_and_grad(cost, argnums=(0, 1))(w, b, x, y)
    return w - RATE * w_gradient, b - RATE * b_gradient, value


generator = np.random.default_rng(0)
x = generator.standard_normal((400, 784))
y = generator.integers(2, size=400)
w = generator.standard_normal(784)
b = np.zeros(())

costs = []
for index in range(STEPS):
    w, b, value = step(w, b, x, y)
    costs.append(float(value))
    if index % 2000 == 0:
        print(f"Step {index:4}: cost {costs[-1]:.4f}")

accuracy = float(np.mean((probability(w, b, x) > 0.5) == y))
print(f"Finite in {np.isfinite(costs).sum()} of {STEPS} steps; accuracy {accuracy:.4f}")
