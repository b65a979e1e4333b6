"""Statistics, finance and control."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal


@sized(10_007)
def mixture_em(ops, generator, points):
    """One step of EM for a mixture of Gaussians with full covariances."""
    xp, components, features = ops.np, 5, 7

    def step(x, weights, means, covariances):
        offsets = x[:, None, :] - means
        distances = xp.einsum("nki,kij,nkj->nk", offsets, xp.linalg.inv(covariances), offsets)
        log_joint = xp.log(weights) - 0.5 * (distances + xp.linalg.slogdet(covariances)[1])
        shares = ops.softmax(log_joint)
        counts = shares.sum(axis=0)
        means = shares.T @ x / counts[:, None]
        offsets = x[:, None, :] - means
        covariances = xp.einsum("nk,nki,nkj->kij", shares, offsets, offsets) / counts[:, None, None]
        return xp.concatenate([counts / points, means.ravel(), covariances.ravel()])

    means = 2 * generator.standard_normal((components, features))
    labels = generator.integers(components, size=points)
    x = means[labels] + generator.standard_normal((points, features))
    covariances = np.tile(2 * np.eye(features), (components, 1, 1))
    return Function(step, [x, np.full(components, 1 / components), means + 0.5, covariances])


@sized(307)
def gaussian_process(ops, generator, points):
    """The gradient of a Gaussian process's marginal likelihood by its kernel's parameters."""
    xp, features = ops.np, 6

    def loss(logs, x, y):
        signal, noise, lengths = xp.exp(logs[0]), xp.exp(logs[1]), xp.exp(logs[2:])
        distances = (((x[:, None, :] - x[None, :, :]) / lengths) ** 2).sum(axis=-1)
        kernel = signal * xp.exp(-0.5 * distances) + noise * xp.eye(points, dtype=x.dtype)
        factor = xp.linalg.cholesky(kernel)
        return 0.5 * (y * ops.cho_solve(factor, y)).sum() + xp.log(xp.diag(factor)).sum()

    x = generator.standard_normal((points, features))
    y = np.sin(x.sum(axis=1, keepdims=True)) + 0.3 * generator.standard_normal((points, 1))
    return Function(ops.grad(loss), [np.log([1, 0.1, *[1.5] * features]), x, y])


@sized(25)
def hamiltonian_schools(ops, generator, leaps):
    """A proposal of Hamiltonian Monte Carlo for the eight schools model, and its acceptance."""
    xp, step = ops.np, 0.1

    def transition(start, kick, threshold, effects, errors):
        def potential(q):
            mean, spread, offsets = q[0], xp.exp(q[1]), q[2:]
            prior = 0.5 * (mean / 5) ** 2 + xp.log1p((spread / 5) ** 2) - q[1]
            misfits = (effects - mean - spread * offsets) / errors
            return prior + 0.5 * (offsets**2).sum() + 0.5 * (misfits**2).sum()

        def leapfrog(_, state):
            q, p = state
            p = p - 0.5 * step * ops.grad(potential)(q)
            q = q + step * p
            return q, p - 0.5 * step * ops.grad(potential)(q)

        q, p = ops.fori_loop(0, leaps, leapfrog, (start, kick))
        gain = potential(start) - potential(q) + 0.5 * (kick**2 - p**2).sum()
        return xp.where(xp.log(threshold) < gain, q, start)

    data = np.array([[28.0, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]])
    state = generator.standard_normal((2, 10))
    return Function(transition, [*state, np.array(0.3), *data], has_loop=True)


@sized(20_011)
def asian_greeks(ops, generator, paths):
    """The sensitivities of an Asian option's price, by Monte Carlo over a year of days."""
    xp, days, strike = ops.np, 252, 100.0

    def price(market, shocks):
        spot, rate, volatility = market[0], market[1], market[2]
        returns = (rate - 0.5 * volatility**2) / days + volatility * days**-0.5 * shocks
        prices = spot * xp.exp(xp.cumsum(returns, axis=1))
        return xp.exp(-rate) * xp.maximum(prices.mean(axis=1) - strike, 0.0).mean()

    return Function(ops.grad(price), [np.float32([100, 0.03, 0.2]), normal(generator, paths, days)])


@sized(499)
def kalman_filter(ops, generator, steps):
    """Track a body's position and velocity in space from noisy positions."""
    xp = ops.np

    def track(readings, motion, sensor, motion_noise, sensor_noise, mean, covariance):
        def update(belief, reading):
            mean, covariance = belief
            mean, covariance = motion @ mean, motion @ covariance @ motion.T + motion_noise
            innovation = sensor @ covariance @ sensor.T + sensor_noise
            gain = xp.linalg.solve(innovation, sensor @ covariance).T
            mean = mean + gain @ (reading - sensor @ mean)
            return (mean, covariance - gain @ innovation @ gain.T), mean

        return ops.scan(update, (mean, covariance), readings)[1]

    readings = generator.standard_normal((steps, 3)).cumsum(axis=0)
    model = [np.eye(6) + 0.1 * np.eye(6, k=3), np.eye(3, 6), 0.05 * np.eye(6), 0.5 * np.eye(3)]
    return Function(track, [readings, *model, np.zeros(6), np.eye(6)], has_loop=True)


ALL = [mixture_em, gaussian_process, hamiltonian_schools, asian_greeks, kalman_filter]
