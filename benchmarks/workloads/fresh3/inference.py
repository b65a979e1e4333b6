"""Statistics, finance and control."""

import numpy as np

from ...programs import Function, Training, sized
from ..layers import normal, zeros


@sized(1201)
def density_bandwidth(ops, generator, points):
    """The leave-one-out likelihood of a kernel density estimate, at each of several bandwidths."""
    xp = ops.np

    def score(bandwidth, x):
        kernel = xp.exp(-0.5 * ((x[:, None] - x[None, :]) / bandwidth) ** 2)
        density = (kernel.sum(axis=1) - 1) / ((points - 1) * bandwidth * (2 * np.pi) ** 0.5)
        return xp.log(density).mean()

    sample = generator.beta(2, 2, points)
    return Function(ops.vmap(score, in_axes=(0, None)), [np.geomspace(0.04, 0.4, 7), sample])


@sized(919)
def radon_variational(ops, generator, homes):
    """A step of mean-field variational inference for a regression with an intercept by county."""
    xp, counties, draws = ops.np, 85, 4

    def log_joint(z, county, floor, radon):
        mean, slope, log_spread, log_noise, intercepts = z[0], z[1], z[2], z[3], z[4:]
        prior = (
            -0.5 * (((intercepts - mean) / xp.exp(log_spread)) ** 2).sum() - counties * log_spread
        )
        misfits = (radon - intercepts[county] - slope * floor) / xp.exp(log_noise)
        return prior - 0.5 * (z[:4] ** 2).sum() - 0.5 * (misfits**2).sum() - homes * log_noise

    def loss(parameters, noise, *survey):
        centre, raw = parameters
        scale = ops.softplus(raw)
        joints = ops.vmap(log_joint, in_axes=(0, None, None, None))(centre + scale * noise, *survey)
        return -joints.mean() - xp.log(scale).sum()

    county, floor = generator.integers(counties, size=homes), generator.integers(2, size=homes)
    radon = generator.normal(1.4, 0.3, counties)[county] + generator.normal(-0.6 * floor, 0.7)
    data = [generator.standard_normal((draws, counties + 4)), county, np.float64(floor), radon]
    return Training(loss, [np.zeros(counties + 4), np.full(counties + 4, -2.0)], data, rate=1e-4)


@sized(2503)
def spearman_matrix(ops, generator, rows):
    """The rank correlation of every pair of columns."""
    xp, columns = ops.np, 59

    def correlations(x):
        ranks = ops.cast(xp.argsort(xp.argsort(x, axis=0), axis=0), x.dtype)
        centred = ranks - ranks.mean(axis=0)
        scaled = centred / xp.sqrt((centred**2).sum(axis=0))
        return scaled.T @ scaled

    x = generator.standard_normal((rows, columns)) + generator.standard_normal((rows, 1))
    return Function(correlations, [x])


@sized(5039)
def garch_score(ops, generator, days):
    """The gradient of the likelihood of twenty years of returns, under an asymmetric GARCH."""
    xp = ops.np

    def loss(raw, returns):
        base, shock, leverage, memory = (ops.sigmoid(raw[k]) for k in range(4))
        errors = returns - raw[4]

        def update(variance, error):
            weight = xp.where(error < 0, shock + leverage, shock)
            return base + weight * error**2 + memory * variance, variance

        _, variances = ops.scan(update, (errors**2).mean(), errors)
        return 0.5 * (xp.log(variances) + errors**2 / variances).mean()

    raw = np.array([-3, -3, -2.5, 1.8, 0.02])
    return Function(ops.grad(loss), [raw, generator.standard_t(6, days)], has_loop=True)


@sized(1000)
def path_integral_control(ops, generator, samples):
    """Improve a cart-pole's plan by the weighted mean of many noisy rollouts."""
    xp, horizon, dt = ops.np, 45, 0.02

    def advance(state, forces):
        x, speed, angle, spin = (state[:, k] for k in range(4))
        sin, cos = xp.sin(angle), xp.cos(angle)
        push = (forces + 0.05 * spin**2 * sin) / 1.1
        turn = (9.81 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        rates = xp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], axis=1)
        return state + dt * rates, x**2 + 5 * (1 - cos) + 0.1 * (speed**2 + spin**2)

    def improve(state, plan, noise):
        _, costs = ops.scan(advance, xp.tile(state, (samples, 1)), plan[:, None] + noise)
        return plan + noise @ ops.softmax(-costs.sum(axis=0) / 10)

    noise = normal(generator, horizon, samples, scale=3)
    return Function(improve, [np.float32([0, 0, 0.2, 0]), zeros(horizon), noise], has_loop=True)


ALL = [density_bandwidth, radon_variational, spearman_matrix, garch_score, path_integral_control]
