"""Optimisation, geometry and vision."""

import numpy as np

from ...programs import Function, Training, sized
from ..layers import glorot, normal, uniform, zeros


@sized(41)
def simplex_descent(ops, generator, assets):
    """A projected gradient step on a portfolio's risk and return, with weights that sum to one."""
    xp = ops.np

    def objective(weights, covariance, returns):
        return 0.5 * weights @ covariance @ weights - 0.5 * returns @ weights

    def step(weights, *market):
        moved = weights - 0.1 * ops.grad(objective)(weights, *market)
        descending = -xp.sort(-moved)
        levels = (xp.cumsum(descending, axis=0) - 1) / xp.arange(1, assets + 1, dtype=moved.dtype)
        return xp.maximum(moved - xp.max(levels), 0.0)

    covariance = np.cov(generator.standard_normal((assets, 250)))
    return Function(
        step, [np.full(assets, 1 / assets), covariance, generator.standard_normal(assets)]
    )


@sized(641)
def nonnegative_factors(ops, generator, rows):
    """A multiplicative update of both factors of a matrix, under the Kullback-Leibler loss."""
    columns, rank = 2311, 15

    def update(x, w, h):
        h = h * (w.T @ (x / (w @ h + 1e-9))) / w.sum(axis=0)[:, None]
        w = w * ((x / (w @ h + 1e-9)) @ h.T) / h.sum(axis=1)
        return ops.np.concatenate([w, h.T])

    factors = [0.1 + uniform(generator, rows, rank), 0.1 + uniform(generator, rank, columns)]
    return Function(update, [np.float32(generator.poisson(3, (rows, columns))), *factors])


@sized(7)
def inverse_kinematics(ops, generator, joints):
    """A step of damped least squares that brings a robot arm's hand towards a target."""
    xp = ops.np

    def hand(angles, links):
        pose = xp.eye(4, dtype=angles.dtype)
        for joint in range(joints):
            c, s = xp.cos(angles[joint]), xp.sin(angles[joint])
            o, i = xp.zeros_like(c), xp.ones_like(c)
            turn = xp.stack([c, -s, o, o, s, c, o, o, o, o, i, o, o, o, o, i]).reshape((4, 4))
            pose = pose @ turn @ links[joint]
        return pose[:3, 3]

    def step(angles, links, target):
        jacobian = ops.jacfwd(hand)(angles, links)
        damped = jacobian @ jacobian.T + 0.01 * xp.eye(3, dtype=angles.dtype)
        return angles + jacobian.T @ xp.linalg.solve(damped, target - hand(angles, links))

    links = np.tile(np.eye(4, dtype=np.float32), (joints, 1, 1))
    links[:, :3, :3], _ = np.linalg.qr(normal(generator, joints, 3, 3))
    links[:, :3, 3] = normal(generator, joints, 3, scale=0.2)
    return Function(step, [normal(generator, joints), links, np.float32([0.3, 0.2, 0.4])])


@sized(31_843)
def bundle_adjustment(ops, generator, sightings):
    """A step on cameras and landmarks, down the robust error of their projections."""
    xp, views, landmarks = ops.np, 49, 7776

    def loss(parameters, view, landmark, pixels):
        cameras, points = parameters[0][view], parameters[1][landmark]
        quaternions = cameras[:, :4] / ops.norm(cameras[:, :4], keepdims=True)
        real, axis = quaternions[:, :1], quaternions[:, 1:]
        twice = 2 * ops.cross(axis, points)
        seen = points + real * twice + ops.cross(axis, twice) + cameras[:, 4:7]
        flat = seen[:, :2] / seen[:, 2:]
        radius = (flat**2).sum(axis=1, keepdims=True)
        projected = cameras[:, 7:8] * (1 + cameras[:, 8:] * radius) * flat
        return xp.log1p(((projected - pixels) ** 2).sum(axis=1)).mean()

    cameras = generator.normal([1, 0, 0, 0, 0, 0, 8, 5, 0], 0.1, (views, 9))
    pairs = [generator.integers(count, size=sightings) for count in (views, landmarks)]
    data = [*pairs, generator.standard_normal((sightings, 2))]
    return Training(loss, [cameras, generator.standard_normal((landmarks, 3))], data, rate=1.0)


@sized(251, slack=5)
def radiance_field(ops, generator, rays):
    """A step of a small neural radiance field: encode points along rays, and composite them."""
    xp, samples, octaves, width = ops.np, 48, 6, 64

    def loss(parameters, origins, directions, depths, pixels):
        points = origins[:, None, :] + depths[..., None] * directions[:, None, :]
        waves = [wave(2.0**k * points) for k in range(octaves) for wave in (xp.sin, xp.cos)]
        hidden = ops.relu(ops.affine(xp.concatenate([points, *waves], axis=-1), *parameters[:2]))
        raw = ops.affine(ops.relu(ops.affine(hidden, *parameters[2:4])), *parameters[4:])
        thickness = ops.softplus(raw[..., 3]) * (2 / samples)
        weights = xp.exp(thickness - xp.cumsum(thickness, axis=1)) * (1 - xp.exp(-thickness))
        colours = (weights[..., None] * ops.sigmoid(raw[..., :3])).sum(axis=1)
        return ((colours - pixels) ** 2).mean()

    parameters = []
    for rows, columns in (3 + 6 * octaves, width), (width, width), (width, 4):
        parameters += [glorot(generator, rows, columns), zeros(columns)]
    depths = (
        (np.arange(samples, dtype=np.float32) + uniform(generator, rays, samples)) * 2 / samples
    )
    data = [*normal(generator, 2, rays, 3, scale=0.5), depths, uniform(generator, rays, 3)]
    return Training(loss, parameters, data, rate=0.5)


@sized(5, slack=5)
def super_resolution(ops, generator, batch):
    """A step of a sub-pixel convolutional network that triples the size of a grey image."""
    xp, height, width, zoom = ops.np, 51, 67, 3

    def loss(parameters, small, large):
        w1, w2, w3, b1, b2, b3 = parameters
        hidden = ops.relu(ops.conv(small, w1, padding=2) + b1)
        hidden = ops.relu(ops.conv(hidden, w2, padding=1) + b2)
        blocks = (ops.conv(hidden, w3, padding=1) + b3).reshape((batch, height, width, zoom, zoom))
        image = xp.transpose(blocks, (0, 1, 3, 2, 4)).reshape((batch, zoom * height, zoom * width))
        return ((image - large) ** 2).mean()

    shapes = (5, 5, 1, 48), (3, 3, 48, 24), (3, 3, 24, zoom**2)
    filters = [ops.laid_out(normal(generator, *shape, scale=0.05)) for shape in shapes]
    small = uniform(generator, batch, height, width, 1)
    data = [small, uniform(generator, batch, zoom * height, zoom * width)]
    return Training(loss, filters + [zeros(shape[-1]) for shape in shapes], data, rate=0.05)


ALL = [
    simplex_descent,
    nonnegative_factors,
    inverse_kinematics,
    bundle_adjustment,
    radiance_field,
    super_resolution,
]
