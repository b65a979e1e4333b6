"""Hamiltonian Monte Carlo on a banana-shaped density, with many chains at once under `vmap`.

The target is x ~ Normal(0, 1) and y ~ Normal(x^2 / 2, 1), so its moments are known.
"""

import numpy as np

import tracer
from tracer import lax, random

CHAINS = 64
WARM_UP = 200
DRAWS = 2000
LEAPS = 10
STEP_SIZE = 0.2


def potential(position):
    """Minus the logarithm of the density, up to a constant."""
    x, y = position
    return (x**2 + (y - x**2 / 2) ** 2) / 2


def energy(position, momentum):
    return potential(position) + np.sum(momentum**2) / 2


def leapfrog(_, state):
    position, momentum = state
    position = position + STEP_SIZE / 2 * momentum
    momentum = momentum - STEP_SIZE * tracer.grad(potential)(position)
    return position + STEP_SIZE / 2 * momentum, momentum


def transition(position, key):
    momentum_key, acceptance_key = random.split(key)
    start = (position, random.normal(momentum_key, position.shape))
    end = lax.fori_loop(0, LEAPS, leapfrog, start)
    accepted = random.bernoulli(acceptance_key, np.exp(energy(*start) - energy(*end)))
    position = np.where(accepted, end[0], position)
    return position, (position, accepted)


def chain(key):
    start_key, key = random.split(key)
    start = random.normal(start_key, (2,))
    _, (positions, accepted) = lax.scan(transition, start, random.split(key, WARM_UP + DRAWS))
    return positions[WARM_UP:], accepted[WARM_UP:]


positions, accepted = tracer.jit(tracer.vmap(chain))(random.split(random.key(0), CHAINS))
means, variances = positions.mean(axis=(0, 1)), positions.var(axis=(0, 1))

print(f"{CHAINS} chains of {DRAWS:,} draws, {accepted.mean():.1%} accepted")
print("Exact:   means 0.000 0.500, variances 1.000 1.500")
print("Sampled: means {:.3f} {:.3f}, variances {:.3f} {:.3f}".format(*means, *variances))
