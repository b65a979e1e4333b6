"""Physical simulation and signals."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal, uniform, zeros


@sized(200)
def waveform_inversion(ops, generator, steps):
    """The gradient of a seismic record's misfit by the speeds of sound in the ground."""
    xp, depth, width = ops.np, 71, 113

    def misfit(speeds, source, wavelet, observed):
        def advance(fields, pulse):
            previous, current = fields
            edged = xp.pad(current, ((1, 1), (1, 1)))
            around = edged[2:, 1:-1] + edged[:-2, 1:-1] + edged[1:-1, 2:] + edged[1:-1, :-2]
            following = 2 * current - previous + speeds**2 * (around - 4 * current) + pulse * source
            return (current, following), following[2]

        _, record = ops.scan(advance, (xp.zeros_like(speeds), xp.zeros_like(speeds)), wavelet)
        return 0.5 * ((record - observed) ** 2).sum()

    rows, columns = np.indices((depth, width))
    source = np.float32(1 / (1 + (rows - 5) ** 2 + (columns - width // 2) ** 2) ** 2)
    phase = np.float32((np.arange(steps) - 20) / 8) ** 2
    data = [
        source,
        (1 - 2 * phase) / np.exp(np.minimum(phase, 20)),
        normal(generator, steps, width),
    ]
    speeds = 0.4 + 0.1 * uniform(generator, depth, width)
    return Function(ops.grad(misfit), [speeds, *data], has_loop=True)


@sized(601)
def lattice_boltzmann(ops, generator, length):
    """A step of flow past a cylinder on the D2Q9 lattice: collide, bounce back and stream."""
    xp, height = ops.np, 151
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]

    def step(f, directions, weights, opposite, is_solid):
        density = f.sum(axis=-1, keepdims=True)
        velocity = xp.einsum("xyq,qd->xyd", f, directions) / density
        along = xp.einsum("xyd,qd->xyq", velocity, directions)
        speed = (velocity**2).sum(axis=-1, keepdims=True)
        equilibrium = density * weights * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed)
        f = xp.where(is_solid[..., None], f[..., opposite], f - 1.7 * (f - equilibrium))
        streams = [xp.roll(xp.roll(f[..., q], x, 0), y, 1) for q, (x, y) in enumerate(moves)]
        return xp.stack(streams, axis=-1)

    weights = np.float32([16, 4, 4, 4, 4, 1, 1, 1, 1]) / 36
    opposite = np.array([moves.index((-x, -y)) for x, y in moves])
    x, y = np.indices((length, height))
    is_solid = np.hypot(x - length / 5, y - height / 2) < height / 9
    f = weights * (1 + normal(generator, length, height, 9, scale=0.05))
    return Function(step, [f, np.float32(moves), weights, opposite, is_solid])


@sized(3)
def lagrangian_pendulum(ops, generator, links):
    """The accelerations of a pendulum of several links, by differentiating its Lagrangian."""
    xp = ops.np

    def lagrangian(state, masses, lengths):
        angles, rates = state[:links], state[links:]
        across = xp.cumsum(lengths * rates * xp.cos(angles), axis=0)
        up = xp.cumsum(lengths * rates * xp.sin(angles), axis=0)
        heights = -xp.cumsum(lengths * xp.cos(angles), axis=0)
        return (masses * (0.5 * (across**2 + up**2) - 9.81 * heights)).sum()

    def accelerations(state, *body):
        forces = ops.grad(lagrangian)(state, *body)[:links]
        second = ops.hessian(lagrangian)(state, *body)[links:]
        return xp.linalg.solve(second[:, links:], forces - second[:, :links] @ state[links:])

    body = generator.uniform(0.5, 1.5, (2, links))
    return Function(accelerations, [generator.standard_normal(2 * links), *body])


@sized(22_050)
def biquad_bank(ops, generator, samples):
    """Half a second of sound through a bank of band-pass filters, a third of an octave apart."""
    bands = 19

    def analyse(sound, b, a, rest):
        def tick(memory, x):
            first, second = memory
            y = b[0] * x + first
            return (b[1] * x - a[0] * y + second, b[2] * x - a[1] * y), y

        _, outputs = ops.scan(tick, (rest, rest), sound)
        return 10 * ops.np.log10((outputs**2).mean(axis=0))

    angles = 2 * np.pi * 200 * 2 ** (np.arange(bands) / 3) / 44_100
    width = np.sin(angles) / 8.6
    b = np.float32([width, 0 * width, -width] / (1 + width))
    a = np.float32([-2 * np.cos(angles), 1 - width] / (1 + width))
    return Function(analyse, [normal(generator, samples), b, a, zeros(bands)], has_loop=True)


ALL = [waveform_inversion, lattice_boltzmann, lagrangian_pendulum, biquad_bank]
