"""Recover the rates of a predator-prey model from noisy counts, by differentiating its solver."""

import matplotlib.pyplot as plt
import numpy as np

import tracer
from tracer import lax, random

TRUE_RATES = np.array([1.1, 0.4, 0.1, 0.4])
START = np.array([6.0, 2.0])
DT = 0.05
TIMES = DT * np.arange(1, 401)
EVERY = 10  # One time in ten is observed.
NOISE = 0.05


def slope(state, rates):
    prey, predators = state
    birth, predation, growth, death = rates
    return np.stack([prey * (birth - predation * predators), predators * (growth * prey - death)])


def solve(rates):
    """Both populations at each of the times, by the classical Runge-Kutta method."""

    def step(state, _):
        k1 = slope(state, rates)
        k2 = slope(state + DT / 2 * k1, rates)
        k3 = slope(state + DT / 2 * k2, rates)
        k4 = slope(state + DT * k3, rates)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return lax.scan(step, START, length=len(TIMES))[1]


def loss(log_rates, counts):
    return np.mean(np.log(solve(np.exp(log_rates))[::EVERY] / counts) ** 2)


@tracer.jit
def fit(guess, counts):
    """Gradient descent with momentum. The whole fit is one compiled loop."""

    def step(state, _):
        log_rates, velocity = state
        value, gradient = tracer.value_and_grad(loss)(log_rates, counts)
        velocity = 0.98 * velocity - 0.005 * gradient
        return (log_rates + velocity, velocity), value

    (log_rates, _), losses = lax.scan(step, (np.log(guess), np.zeros(4)), length=2000)
    return np.exp(log_rates), losses


exact = solve(TRUE_RATES)[::EVERY]
counts = exact * np.exp(NOISE * random.normal(random.key(0), exact.shape))
guess = np.array([0.8, 0.5, 0.15, 0.5])
rates, losses = fit(guess, counts)

figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
curves = [np.asarray(x).T for x in (counts, solve(guess), solve(rates))]
for name, color, seen, before, after in zip(["prey", "predators"], "br", *curves, strict=True):
    axes.scatter(TIMES[::EVERY], seen, s=10, color=color)
    axes.plot(TIMES, before, ":", color=color, alpha=0.5, label=f"{name}, first guess")
    axes.plot(TIMES, after, color=color, label=f"{name}, fitted")
axes.set(xlabel="time", ylabel="population", title="Lotka-Volterra equations fitted to counts")
figure.legend(loc="outside right upper")
figure.savefig("ode_fit.png")

print("Saved ode_fit.png")
print(f"Loss: {losses[0]:.4f} at first, {losses[-1]:.4f} at last")
print(f"True rates:   {TRUE_RATES}")
print(f"Fitted rates: {np.asarray(rates).round(3)}")
