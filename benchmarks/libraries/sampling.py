"""Bayesian inference with NumPyro and BlackJAX.

A sampler gives its posterior means, since rounding soon sends its chain another way.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide


def _classes(rows, columns):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, columns)).astype("f4")
    return x, (x @ np.linspace(-1, 1, columns) + generator.logistic(size=rows) > 0).astype("f4")


def _nuts(model, site, *data, draws=500):
    def run(key):
        mcmc = MCMC(NUTS(model), num_warmup=draws, num_samples=draws, progress_bar=False)
        mcmc.run(key, *data)
        return mcmc.get_samples()[site].mean(0)

    return jax.jit(run), jax.random.key(0)


def numpyro_schools():
    def model(errors, effects):
        mean = numpyro.sample("mean", dist.Normal(0, 5))
        spread = numpyro.sample("spread", dist.HalfCauchy(5))
        with numpyro.plate("schools", len(errors)):
            offsets = numpyro.sample("offsets", dist.Normal(0, 1))
            numpyro.sample("effects", dist.Normal(mean + spread * offsets, errors), obs=effects)

    errors, effects = np.float32([[15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]])
    return _nuts(model, "mean", errors, effects, draws=1000)


def numpyro_logistic():
    def model(x, y):
        weights = numpyro.sample("weights", dist.Normal(0, 1).expand([x.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)

    return _nuts(model, "weights", *_classes(1000, 12))


def numpyro_svi():
    generator = np.random.default_rng(0)
    groups = generator.integers(0, 40, 600)
    counts = generator.poisson(np.exp(generator.normal(1, 0.5, 40))[groups])

    def model():
        spread = numpyro.sample("spread", dist.Gamma(2, 2))
        levels = numpyro.sample("levels", dist.Normal(1, spread).expand([40]).to_event(1))
        numpyro.sample("counts", dist.Poisson(jnp.exp(levels[groups])).to_event(1), obs=counts)

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.01), Trace_ELBO())
    state = svi.init(jax.random.key(0))
    return jax.jit(lambda s: jax.lax.scan(lambda s, _: svi.update(s), s, length=2000)[1]), state


def _chain(sampler, start, draws):
    def run(key):
        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return jax.lax.scan(step, sampler.init(start), jax.random.split(key, draws))[1].mean(0)

    return run


def _logistic_density(rows, columns):
    x, y = _classes(rows, columns)
    return lambda w: jax.nn.log_sigmoid((2 * y - 1) * (x @ w)).sum() - w @ w / 2


def blackjax_nuts():
    sampler = blackjax.nuts(_logistic_density(200, 8), 0.05, jnp.ones(8))
    return jax.jit(_chain(sampler, jnp.zeros(8), 1000)), jax.random.key(0)


def blackjax_chains():
    def density(x):
        return -jnp.sum((x[1:] - 0.8 * x[:-1] - 1) ** 2) / 2 - x[0] ** 2 / 2

    run = _chain(blackjax.hmc(density, 0.2, jnp.ones(20), 15), jnp.zeros(20), 200)
    return jax.jit(lambda keys: jax.vmap(run)(keys).mean(0)), jax.random.split(
        jax.random.key(0), 32
    )


def blackjax_mala():
    sampler = blackjax.mala(_logistic_density(100, 5), 0.02)
    return jax.jit(_chain(sampler, jnp.zeros(5), 5000)), jax.random.key(0)


CHAOTIC = [numpyro_schools, numpyro_logistic, blackjax_nuts, blackjax_chains, blackjax_mala]
ALL = [*CHAOTIC, numpyro_svi]
