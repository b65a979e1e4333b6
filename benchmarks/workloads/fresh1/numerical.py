"""Optimisation, geometry and vision."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal, uniform


@sized(389)
def sinkhorn(ops, generator, sources):
    """The plan of entropic optimal transport between two clouds, iterated in the log domain."""
    xp, targets, blur = ops.np, 521, 0.1

    def plan(x, y, log_a, log_b):
        cost = ((x[:, None] - y[None]) ** 2).sum(axis=-1)

        def balance(_, potentials):
            f, g = potentials
            f = blur * (log_a - ops.logsumexp((g[None, :] - cost) / blur, axis=1))
            return f, blur * (log_b - ops.logsumexp((f[:, None] - cost) / blur, axis=0))

        f, g = ops.fori_loop(0, 30, balance, (xp.zeros_like(log_a), xp.zeros_like(log_b)))
        return xp.exp((f[:, None] + g[None, :] - cost) / blur)

    clouds = [uniform(generator, count, 2) for count in (sources, targets)]
    masses = [np.full(count, -np.log(count), np.float32) for count in (sources, targets)]
    return Function(plan, [*clouds, *masses], has_loop=True)


@sized(13)
def newton_rosenbrock(ops, generator, unknowns):
    """A damped Newton step on Rosenbrock's function."""
    xp = ops.np

    def rosenbrock(x):
        return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()

    def step(x):
        curvature = ops.hessian(rosenbrock)(x) + 1e-3 * xp.eye(unknowns, dtype=x.dtype)
        return x - xp.linalg.solve(curvature, ops.grad(rosenbrock)(x))

    return Function(step, [generator.uniform(1.1, 1.3, unknowns)])


@sized(2003)
def chamfer_grad(ops, generator, points):
    """The gradient of the chamfer distance from a predicted cloud to a scanned one."""
    xp = ops.np

    def chamfer(predicted, scanned):
        distances = ((predicted[:, None, :] - scanned[None, :, :]) ** 2).sum(axis=-1)
        return xp.min(distances, axis=1).mean() + xp.min(distances, axis=0).mean()

    clouds = [normal(generator, points, 3), normal(generator, 1500, 3)]
    return Function(ops.grad(chamfer), clouds)


@sized(6890)
def blend_skinning(ops, generator, vertices):
    """Pose a body's mesh: a rotation for each joint by Rodrigues' formula, blended by weights."""
    xp, joints = ops.np, 24

    def rotation(vector):
        angle = ops.norm(vector)
        x, y, z = (vector[axis] / angle for axis in range(3))
        zero = xp.zeros_like(x)
        skew = xp.stack([zero, -z, y, z, zero, -x, -y, x, zero]).reshape((3, 3))
        return xp.eye(3, dtype=x.dtype) + xp.sin(angle) * skew + (1 - xp.cos(angle)) * skew @ skew

    def pose(turns, shifts, build, template, shapes, weights):
        rest = template + xp.einsum("vck,k->vc", shapes, build)
        blended = xp.einsum("vj,jab->vab", weights, ops.vmap(rotation, in_axes=(0,))(turns))
        return xp.einsum("vab,vb->va", blended, rest) + weights @ shifts

    body = [normal(generator, vertices, 3), normal(generator, vertices, 3, 10, scale=0.05)]
    weights = generator.dirichlet(np.full(joints, 0.5), vertices).astype(np.float32)
    return Function(pose, [*normal(generator, 2, joints, 3), normal(generator, 10), *body, weights])


@sized(3)
def structural_similarity(ops, generator, batch):
    """The SSIM of pairs of colour photographs, under a separable Gaussian window."""

    def similarity(x, y, down, across):
        def blur(image):
            return ops.conv(ops.conv(image, down, groups=3), across, groups=3)

        mean_x, mean_y = blur(x), blur(y)
        variances = blur(x * x) - mean_x**2 + blur(y * y) - mean_y**2
        covariance = blur(x * y) - mean_x * mean_y
        luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
        return (luminance * (2 * covariance + 9e-4) / (variances + 9e-4)).mean(axis=(1, 2, 3))

    bell = np.exp(-(np.arange(-5, 6, dtype=np.float32) ** 2) / 4.5)
    window = np.repeat(bell / bell.sum(), 3)
    filters = [ops.laid_out(window.reshape(*shape, 1, 3)) for shape in [(11, 1), (1, 11)]]
    x = uniform(generator, batch, 321, 481, 3)
    return Function(similarity, [x, x + normal(generator, *x.shape, scale=0.1), *filters])


@sized(375)
def flow_warp_grad(ops, generator, height):
    """The gradient, by an optical flow, of the error of a bilinear warp and of its roughness."""
    xp, width = ops.np, 621

    def loss(flow, source, target):
        y = xp.clip(xp.arange(height, dtype=flow.dtype)[:, None] + flow[..., 0], 0, height - 1.5)
        x = xp.clip(xp.arange(width, dtype=flow.dtype) + flow[..., 1], 0, width - 1.5)
        row, column = ops.to_index(xp.floor(y)), ops.to_index(xp.floor(x))
        down, right = (y - xp.floor(y))[..., None], (x - xp.floor(x))[..., None]
        top = source[row, column] * (1 - right) + source[row, column + 1] * right
        bottom = source[row + 1, column] * (1 - right) + source[row + 1, column + 1] * right
        error = xp.sqrt((top * (1 - down) + bottom * down - target) ** 2 + 1e-3).mean()
        roughness = xp.abs(flow[1:] - flow[:-1]).mean() + xp.abs(flow[:, 1:] - flow[:, :-1]).mean()
        return error + 0.1 * roughness

    flow = normal(generator, height, width, 2, scale=3)
    return Function(ops.grad(loss), [flow, *uniform(generator, 2, height, width, 3)])


ALL = [
    sinkhorn,
    newton_rosenbrock,
    chamfer_grad,
    blend_skinning,
    structural_similarity,
    flow_warp_grad,
]
