"""Statistics, finance and control."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal, uniform


@sized(999)
def bootstrap_quartiles(ops, generator, replicates):
    """The bootstrap's standard errors of a sample's quartiles and trimmed mean."""
    xp, size = ops.np, 401

    def errors(sample, draws):
        ordered = xp.sort(sample[draws], axis=1)
        quartiles = [ordered[:, k * size // 4] for k in (1, 2, 3)]
        estimates = xp.stack([*quartiles, ordered[:, size // 10 : -(size // 10)].mean(axis=1)])
        deviations = estimates - estimates.mean(axis=1, keepdims=True)
        return xp.sqrt((deviations**2).sum(axis=1) / (replicates - 1))

    draws = generator.integers(size, size=(replicates, size))
    return Function(errors, [generator.lognormal(size=size), draws])


@sized(100_003)
def poisson_irls(ops, generator, rows):
    """A step of iteratively reweighted least squares for a Poisson regression."""
    xp, features = ops.np, 23

    def step(coefficients, x, counts, exposure):
        predictor = x @ coefficients
        means = exposure * xp.exp(predictor)
        working = predictor + (counts - means) / means
        return xp.linalg.solve(x.T @ (means[:, None] * x), x.T @ (means * working))

    x, exposure = generator.standard_normal((rows, features)), generator.uniform(0.5, 2, rows)
    truth = 0.1 * generator.standard_normal(features)
    counts = generator.poisson(exposure * np.exp(x @ truth)).astype(np.float64)
    return Function(step, [0.5 * truth, x, counts, exposure])


@sized(1151)
def cox_gradient(ops, generator, patients):
    """The gradient of Cox's partial likelihood for survival times, some of them censored."""
    xp, covariates = ops.np, 11

    def loss(coefficients, x, times, events):
        order = xp.argsort(-times)
        risks = (x @ coefficients)[order]
        peak = xp.max(risks)
        log_at_risk = xp.log(xp.cumsum(xp.exp(risks - peak), axis=0)) + peak
        return -((risks - log_at_risk) * events[order]).sum() / events.sum()

    x, times = (
        generator.standard_normal((patients, covariates)),
        generator.exponential(size=patients),
    )
    events = np.float64(generator.random(patients) < 0.7)
    return Function(ops.grad(loss), [0.2 * generator.standard_normal(covariates), x, times, events])


@sized(250_007)
def implied_volatility(ops, generator, options):
    """Three of Newton's steps on the Black-Scholes price of each option, with vega by `grad`."""
    xp, rate = ops.np, 0.03

    def call(volatility, strike, years):
        spread = volatility * xp.sqrt(years)
        upper = (rate * years - xp.log(strike)) / spread + 0.5 * spread
        return ops.ndtr(upper) - strike * xp.exp(-rate * years) * ops.ndtr(upper - spread)

    def implied(quotes, strikes, years):
        vega = ops.vmap(ops.grad(call), in_axes=(0, 0, 0))
        guess = 0.3 * xp.ones_like(quotes)
        for _ in range(3):
            guess = guess - (call(guess, strikes, years) - quotes) / vega(guess, strikes, years)
        return guess

    strikes, years = generator.uniform(0.9, 1.1, options), generator.uniform(0.5, 2, options)
    intrinsic = np.maximum(1 - strikes * np.exp(-rate * years), 0)
    quotes = intrinsic + generator.uniform(0.05, 0.12, options) * np.sqrt(years)
    return Function(implied, [quotes, strikes, years])


@sized(150)
def riccati_gains(ops, generator, horizon):
    """The feedback gains of a time-varying linear-quadratic regulator, from the last step back."""
    xp, states, controls = ops.np, 12, 4

    def gains(dynamics, actuation, state_cost, control_cost):
        def back(value, system):
            a, b = system
            gain = xp.linalg.solve(control_cost + b.T @ value @ b, b.T @ value @ a)
            value = state_cost + a.T @ value @ (a - b @ gain)
            return 0.5 * (value + value.T), gain

        systems = xp.flip(dynamics, 0), xp.flip(actuation, 0)
        return xp.flip(ops.scan(back, state_cost, systems)[1], 0)

    dynamics = np.eye(states, dtype=np.float32) + normal(
        generator, horizon, states, states, scale=0.03
    )
    actuation = normal(generator, horizon, states, controls, scale=0.3)
    costs = [np.diag(0.5 + uniform(generator, count)) for count in (states, controls)]
    return Function(gains, [dynamics, actuation, *costs], has_loop=True)


ALL = [bootstrap_quartiles, poisson_irls, cox_gradient, implied_volatility, riccati_gains]
