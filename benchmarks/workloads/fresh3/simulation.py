"""Physical simulation and signals."""

from itertools import pairwise

import numpy as np

from ...programs import Function, Training, sized
from ..layers import glorot, normal, uniform, zeros


@sized(1999)
def shock_tube(ops, generator, cells):
    """Three hundred steps of Euler's equations in a tube, by finite volumes with Rusanov's flux."""
    xp, gamma = ops.np, 1.4

    def step(_, state):
        edged = xp.concatenate([state[:, :1], state, state[:, -1:]], axis=1)
        density, momentum, energy = edged[0], edged[1], edged[2]
        velocity = momentum / density
        pressure = (gamma - 1) * (energy - 0.5 * momentum * velocity)
        flux = xp.stack([momentum, momentum * velocity + pressure, (energy + pressure) * velocity])
        speeds = xp.abs(velocity) + xp.sqrt(gamma * pressure / density)
        jumps = xp.maximum(speeds[1:], speeds[:-1]) * (edged[:, 1:] - edged[:, :-1])
        faces = 0.5 * (flux[:, 1:] + flux[:, :-1] - jumps)
        return state - 0.8 / xp.max(speeds) * (faces[:, 1:] - faces[:, :-1])

    state = np.where(np.arange(cells) < cells // 2, [[1], [0], [2.5]], [[0.125], [0], [0.25]])
    return Function(lambda state: ops.fori_loop(0, 300, step, state), [state], has_loop=True)


@sized(1_000_003)
def particle_in_cell(ops, generator, particles):
    """A step of a plasma on a ring: deposit the charge, integrate the field and push."""
    xp, cells, dt = ops.np, 400, 0.1

    def step(positions, velocities):
        left = ops.to_index(xp.floor(positions))
        right, share = (left + 1) % cells, positions - xp.floor(positions)
        charge = ops.segment_sum(1 - share, left, cells) + ops.segment_sum(share, right, cells)
        field = xp.cumsum(1 - charge * (cells / particles), axis=0)
        field = field - field.mean()
        velocities = velocities - dt * ((1 - share) * field[left] + share * field[right])
        return xp.stack([(positions + dt * velocities) % cells, velocities])

    beams = generator.choice([-3.0, 3.0], particles) + generator.standard_normal(particles)
    return Function(step, [generator.uniform(0, cells, particles), beams])


@sized(2540)
def burgers_network(ops, generator, points):
    """A step of a physics-informed network, whose loss is the residual of Burgers' equation."""
    xp, viscosity = ops.np, 0.01 / np.pi

    def loss(parameters, xs, ts):
        def u(x, t):
            hidden = xp.stack([x, t])
            for w, b in zip(parameters[:-1:2], parameters[1::2], strict=True):
                hidden = xp.tanh(hidden @ w + b)
            return t * (1 - x**2) * (hidden * parameters[-1]).sum() - xp.sin(np.pi * x)

        def residual(x, t):
            u_t, u_x = ops.grad(lambda t: u(x, t))(t), ops.grad(u)
            return u_t + u(x, t) * u_x(x, t) - viscosity * ops.grad(u_x)(x, t)

        return (ops.vmap(residual, in_axes=(0, 0))(xs, ts) ** 2).mean()

    parameters = []
    for rows, columns in pairwise([2, 20, 20, 20]):
        parameters += [glorot(generator, rows, columns), zeros(columns)]
    data = [2 * uniform(generator, points) - 1, uniform(generator, points)]
    return Training(loss, [*parameters, normal(generator, 20, scale=0.3)], data, rate=0.01)


@sized(30_011)
def heartbeat_envelope(ops, generator, samples):
    """The front of a beat detector on twelve leads: filter, differentiate, square and average."""
    xp, leads, taps, window = ops.np, 12, 31, 75

    def envelope(x, kernel):
        x = x - x.mean(axis=1, keepdims=True)
        band = ops.vmap(ops.convolve, in_axes=(0, None))(x, kernel)
        slopes = (2 * band[:, 4:] + band[:, 3:-1] - band[:, 1:-3] - 2 * band[:, :-4]) / 8
        totals = xp.cumsum(slopes**2, axis=1)
        means = (totals[:, window:] - totals[:, :-window]) / window
        return means / xp.max(means, axis=1, keepdims=True)

    lags = np.arange(taps) - taps // 2
    kernel = np.float32(
        (0.2 * np.sinc(0.2 * lags) - 0.05 * np.sinc(0.05 * lags)) * np.hamming(taps)
    )
    return Function(envelope, [normal(generator, leads, samples), kernel])


ALL = [shock_tube, particle_in_cell, burgers_network, heartbeat_envelope]
