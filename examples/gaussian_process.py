"""Gaussian-process regression. SciPy fits the hyperparameters, and tracer supplies the gradient."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import tracer
from tracer.scipy.linalg import solve_triangular

NOISE = 0.2


def truth(x):
    return np.sin(x) + 0.5 * np.sin(2.3 * x)


def covariance(a, b, amplitude, length):
    return amplitude**2 * np.exp(-0.5 * ((a[:, None] - b) / length) ** 2)


def factor_of(x, amplitude, length, noise):
    """Cholesky's factor of the covariance of the observations."""
    return np.linalg.cholesky(covariance(x, x, amplitude, length) + noise**2 * np.eye(len(x)))


def loss(log_parameters, x, y):
    """The negative logarithm of the marginal likelihood."""
    factor = factor_of(x, *np.exp(log_parameters))
    whitened = solve_triangular(factor, y, lower=True)
    return (whitened @ whitened + len(x) * np.log(2 * np.pi)) / 2 + np.log(np.diag(factor)).sum()


loss_and_gradient = tracer.jit(tracer.value_and_grad(loss))


@tracer.jit
def predict(parameters, x, y, grid):
    """The posterior's mean and standard deviation at each point of the grid."""
    amplitude, length, _ = parameters
    factor = factor_of(x, *parameters)
    weights = solve_triangular(factor, covariance(x, grid, amplitude, length), lower=True)
    mean = solve_triangular(factor, y, lower=True) @ weights
    return mean, np.sqrt(amplitude**2 - (weights**2).sum(0))


generator = np.random.default_rng(0)
x = np.concatenate([generator.uniform(0, 5, 35), generator.uniform(7.5, 10, 15)])
y = truth(x) + NOISE * generator.standard_normal(len(x))

start = np.log([1.0, 1.0, 1.0])
fit = minimize(loss_and_gradient, start, args=(x, y), jac=True, method="L-BFGS-B")
amplitude, length, noise = parameters = np.exp(fit.x)

grid = np.linspace(-1, 11, 300)
mean, deviation = map(np.asarray, predict(parameters, x, y, grid))
covered = np.mean(np.abs(mean - truth(grid)) < 2 * deviation)

figure, axes = plt.subplots(figsize=(7, 3.5), layout="constrained")
axes.fill_between(grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.2, label="± 2 sd")
axes.plot(grid, mean, label="posterior mean")
axes.plot(grid, truth(grid), "k:", label="truth")
axes.scatter(x, y, s=10, color="k", label="observations")
axes.set(xlabel="x", ylabel="y", title="A Gaussian process, fitted by its marginal likelihood")
figure.legend(loc="outside right upper")
figure.savefig("gaussian_process.png")

print("Saved gaussian_process.png")
print(f"Loss: {loss(start, x, y):.4f} at first, {fit.fun:.4f} after {fit.nit} steps")
print(f"Amplitude {amplitude:.4f}, length {length:.4f}, noise {noise:.4f}")
print(f"The band holds {covered:.0%} of the true curve")
