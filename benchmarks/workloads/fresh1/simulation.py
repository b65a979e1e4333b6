"""Physical simulation and signals."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal, uniform


@sized(251)
def gray_scott(ops, generator, side):
    """A hundred steps of reaction and diffusion on a periodic grid."""
    xp, feed, kill = ops.np, 0.035, 0.06

    def laplacian(z):
        return xp.roll(z, 1, 0) + xp.roll(z, -1, 0) + xp.roll(z, 1, 1) + xp.roll(z, -1, 1) - 4 * z

    def step(_, state):
        u, v = state
        reaction = u * v * v
        return (
            u + 0.16 * laplacian(u) - reaction + feed * (1 - u),
            v + 0.08 * laplacian(v) + reaction - (feed + kill) * v,
        )

    def simulate(u, v):
        return xp.stack(ops.fori_loop(0, 100, step, (u, v)))

    u, v = 1 - 0.5 * uniform(generator, side, side), 0.3 * uniform(generator, side, side)
    return Function(simulate, [u, v], has_loop=True)


@sized(61)
def cloth_step(ops, generator, side):
    """A step of a sheet of masses and springs, whose forces are the gradient of its energy."""
    xp, dt = ops.np, 1e-3

    def energy(x, first, second, rest):
        lengths = ops.norm(x[first] - x[second])
        return 250 * ((lengths - rest) ** 2).sum() + 9.81 * x[:, 2].sum()

    def step(x, velocities, *springs):
        velocities = 0.999 * velocities - dt * ops.grad(energy)(x, *springs)
        return xp.stack([x + dt * velocities, velocities])

    grid = np.arange(side**2).reshape(side, side)
    first = np.concatenate([grid[1:], grid[:, 1:], grid[1:, 1:]], axis=None)
    second = np.concatenate([grid[:-1], grid[:, :-1], grid[:-1, :-1]], axis=None)
    flat = np.stack([grid // side, grid % side, 0.0 * grid], axis=-1).reshape(-1, 3)
    rest = np.linalg.norm(flat[first] - flat[second], axis=1)
    nudges, velocities = 0.1 * generator.standard_normal((2, *flat.shape))
    return Function(step, [flat + nudges, velocities, first, second, rest])


@sized(1500)
def ising_sweep(ops, generator, side):
    """A Metropolis sweep of the Ising model, over the black squares and then the white."""
    xp, beta = ops.np, 0.44

    def sweep(spins, draws):
        colours = (xp.arange(side)[:, None] + xp.arange(side)) % 2
        for colour in range(2):
            field = sum(xp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
            flips = (draws < xp.exp(-2 * beta * spins * field)) & xp.equal(colours, colour)
            spins = xp.where(flips, -spins, spins)
        return spins

    spins = generator.choice(np.float32([-1, 1]), (side, side))
    # Coarse draws keep clear of the thresholds, so that rounding flips no spin.
    return Function(sweep, [spins, (np.floor(1024 * uniform(generator, side, side)) + 0.5) / 1024])


@sized(160_000)
def log_mel(ops, generator, samples):
    """The log-mel spectrogram of ten seconds of speech."""
    xp, width, hop, bands = ops.np, 400, 160, 80
    count = 1 + (samples - width) // hop

    def spectrogram(audio, window, cosines, sines, filters):
        audio = xp.concatenate([audio[:1], audio[1:] - 0.97 * audio[:-1]])
        frames = audio[hop * xp.arange(count)[:, None] + xp.arange(width)] * window
        power = ops.power_spectrum(frames, cosines, sines)
        levels = xp.log10(xp.maximum(power @ filters, 1e-10))
        return (xp.maximum(levels, xp.max(levels) - 8) + 4) / 4

    bins = np.arange(width // 2 + 1)
    angles = 2 * np.pi * np.outer(np.arange(width), bins) / width
    mels = np.log1p(bins * 40 / 700) / np.log1p(8000 / 700) * (bands + 1)
    filters = np.maximum(1 - abs(mels[:, None] - np.arange(1, bands + 1)), 0)
    tables = [np.hanning(width), np.cos(angles), np.sin(angles), filters]
    return Function(spectrogram, [normal(generator, samples), *map(np.float32, tables)])


ALL = [gray_scott, cloth_step, ising_sweep, log_mel]
