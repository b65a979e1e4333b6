"""Optimisation, geometry and vision."""

import numpy as np

from ...programs import Function, sized
from ..layers import normal, uniform


@sized(1009)
def fista_lasso(ops, generator, unknowns):
    """Sixty accelerated proximal steps towards a sparse solution of an underdetermined system."""
    xp, rows, step, penalty = ops.np, 251, 0.1, 0.05

    def solve(start, a, b):
        def iterate(_, state):
            x, ahead, t = state
            moved = ahead - step * (a.T @ (a @ ahead - b))
            shrunk = xp.sign(moved) * xp.maximum(xp.abs(moved) - step * penalty, 0.0)
            next_t = (1 + xp.sqrt(1 + 4 * t**2)) / 2
            return shrunk, shrunk + (t - 1) / next_t * (shrunk - x), next_t

        return ops.fori_loop(0, 60, iterate, (start, start, xp.ones_like(b[0])))[0]

    a = generator.standard_normal((rows, unknowns)) / rows**0.5
    truth = generator.standard_normal(unknowns) * (generator.random(unknowns) < 0.03)
    return Function(solve, [np.zeros(unknowns), a, a @ truth], has_loop=True)


@sized(173)
def peak_fit(ops, generator, points):
    """A Levenberg-Marquardt step that fits two Gaussian peaks on a sloping base to a spectrum."""
    xp = ops.np

    def residuals(p, x, y):
        first = p[0] * xp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2)
        second = p[3] * xp.exp(-0.5 * ((x - p[4]) / p[5]) ** 2)
        return first + second + p[6] + p[7] * x - y

    def step(p, x, y):
        jacobian = ops.jacfwd(residuals)(p, x, y)
        curvature = jacobian.T @ jacobian
        damped = curvature + 0.01 * xp.diag(xp.diag(curvature))
        return p - xp.linalg.solve(damped, jacobian.T @ residuals(p, x, y))

    x = np.linspace(-5, 5, points)
    y = (
        2 * np.exp(-((x + 1.2) ** 2))
        + np.exp(-((x - 2) ** 2))
        + generator.normal(0.3, 0.05, points)
    )
    return Function(step, [np.array([1.5, -1, 0.8, 1.2, 1.8, 0.6, 0, 0]), x, y])


@sized(187)
def vertex_normals(ops, generator, side):
    """The unit normal at each vertex of a mesh of triangles, weighted by their areas."""

    def normals(vertices, faces):
        corners = vertices[faces]
        areas = ops.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        sums = sum(ops.segment_sum(areas, faces[:, corner], side**2) for corner in range(3))
        return sums / ops.norm(sums, keepdims=True)

    grid = np.arange(side**2).reshape(side, side)
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, :-1], grid[1:, 1:]
    faces = np.stack([a, b, c, b, d, c], axis=-1).reshape(-1, 3)
    flat = np.float32([grid.ravel() % side, grid.ravel() // side, 0 * grid.ravel()]).T
    return Function(
        normals, [np.ascontiguousarray(flat) + normal(generator, side**2, 3, scale=0.1), faces]
    )


@sized(503)
def kabsch_rmsd(ops, generator, frames):
    """How far each frame of a molecule's trajectory is from a reference, once best rotated."""
    xp, atoms = ops.np, 214

    def distance(frame, reference):
        p, q = frame - frame.mean(axis=0), reference - reference.mean(axis=0)
        u, _, vt = xp.linalg.svd(p.T @ q)
        handedness = xp.sign(xp.linalg.det(u @ vt))
        rotation = u @ vt + (handedness - 1) * xp.outer(u[:, 2], vt[2])
        return xp.sqrt(((p @ rotation - q) ** 2).sum(axis=1).mean())

    reference = normal(generator, atoms, 3) * np.float32([9, 6, 4])
    turns, _ = np.linalg.qr(normal(generator, frames, 3, 3))
    trajectory = (reference + normal(generator, frames, atoms, 3)) @ turns
    return Function(ops.vmap(distance, in_axes=(0, None)), [trajectory, reference])


@sized(719)
def bilateral_filter(ops, generator, height):
    """Smooth a grey image and keep its edges, over windows of five by five."""
    xp, width, radius = ops.np, 1279, 2

    def smooth(image):
        padded = xp.pad(image, ((radius, radius), (radius, radius)), mode="edge")
        total = weights = 0
        for dy in range(2 * radius + 1):
            for dx in range(2 * radius + 1):
                shifted = padded[dy : dy + height, dx : dx + width]
                apart = (dy - radius) ** 2 + (dx - radius) ** 2
                weight = xp.exp(-apart / (2 * 1.5**2) - (shifted - image) ** 2 / (2 * 0.2**2))
                total, weights = total + weight * shifted, weights + weight
        return total / weights

    return Function(smooth, [uniform(generator, height, width)])


@sized(8732)
def anchor_matching(ops, generator, anchors):
    """A detector's targets: each anchor's offsets to the box that it overlaps most, if enough."""
    xp, objects = ops.np, 37

    def area(sides):
        return sides[..., 0] * sides[..., 1]

    def targets(priors, boxes):
        low = xp.maximum(priors[:, None, :2], boxes[None, :, :2])
        high = xp.minimum(priors[:, None, 2:], boxes[None, :, 2:])
        common = area(xp.maximum(high - low, 0.0))
        sides, box_sides = priors[:, 2:] - priors[:, :2], boxes[:, 2:] - boxes[:, :2]
        overlaps = common / (area(sides)[:, None] + area(box_sides) - common)
        best = xp.argmax(overlaps, axis=1)
        shifts = (boxes[best, :2] - priors[:, :2]) / sides
        offsets = xp.concatenate([shifts, xp.log(box_sides[best] / sides)], axis=1)
        return xp.where(xp.max(overlaps, axis=1)[:, None] > 0.4, offsets, 0.0)

    corners = 0.6 * uniform(generator, anchors + objects, 2)
    boxes = np.hstack([corners, corners + 0.05 + 0.35 * uniform(generator, *corners.shape)])
    return Function(targets, [boxes[:anchors], boxes[anchors:]])


ALL = [fista_lasso, peak_fit, vertex_normals, kabsch_rmsd, bilateral_filter, anchor_matching]
