"""Comparisons that several test files share: of values, derivatives and batches."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import tree

STEP = 1e-6


def arrays(values):
    """The leaves of a tree, as NumPy arrays."""
    return [np.asarray(leaf) for leaf in tree.leaves(values)]


def assert_same(actual, expected):
    """Equal in shape, dtype and every value, where NaN equals NaN."""
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def assert_close(actual, expected, tolerance):
    """Equal in shape and dtype, and floats within `tolerance` of the largest, or of 1."""
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        if wanted.dtype.kind != "f":
            assert_same(got, wanted)
            continue
        scale = np.abs(wanted).max(initial=1, where=np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, strict=True)


def float_outputs(function):
    """`function`, giving a list of those of its results that have derivatives."""
    return lambda *args: [x for x in tree.leaves(function(*args)) if x.dtype.kind == "f"]


def _random_like(values, rng):
    return [rng.standard_normal(x.shape).astype(x.dtype) for x in values]


def _inner(xs, ys):
    return sum(np.vdot(x, y) for x, y in zip(arrays(xs), arrays(ys), strict=True))


def check_derivatives(function, args, rng, order):
    """Compare both modes with central differences, and then the derivatives of each in turn.

    `function` takes float64 arrays and gives a list of them.
    """
    count = len(args)
    tangents = _random_like(args, rng)
    ahead, behind = (
        arrays(function(*[np.asarray(x + step * t) for x, t in zip(args, tangents, strict=True)]))
        for step in (STEP, -STEP)
    )
    slopes = [np.asarray((a - b) / (2 * STEP)) for a, b in zip(ahead, behind, strict=True)]
    cotangents = _random_like(slopes, rng)

    def forward(*both):
        return tracer.jvp(function, both[:count], both[count:])[1]

    def reverse(*both):
        return list(tracer.vjp(function, *both[:count])[1](list(both[count:])))

    assert_close(forward(*args, *tangents), slopes, 1e-6)
    gradients = reverse(*args, *cotangents)
    assert [(g.shape, g.dtype) for g in gradients] == [(x.shape, x.dtype) for x in args]
    error = _inner(gradients, tangents) - _inner(slopes, cotangents)
    assert abs(error) <= 1e-6 * (1 + np.sqrt(_inner(slopes, slopes)))

    if order > 1:
        check_derivatives(forward, [*args, *tangents], rng, order - 1)
        check_derivatives(reverse, [*args, *cotangents], rng, order - 1)


def batch_and_loop(function, examples, in_axes):
    """Arguments for `vmap(function, in_axes)` made from `examples`, and what a loop gives."""
    columns = list(zip(*examples, strict=True))
    batch = [
        column[0] if axis is None else np.stack(column, axis)
        for column, axis in zip(columns, in_axes, strict=True)
    ]
    results = [
        arrays(function(*[c[0 if a is None else i] for c, a in zip(columns, in_axes, strict=True)]))
        for i in range(len(examples))
    ]
    return batch, [np.stack(column) for column in zip(*results, strict=True)]


def eager(function):
    """`function` run at once, on the arrays that a transform would give it."""
    return lambda *args: function(*tree.map(tnp.asarray, args))


eager_and_compiled = pytest.mark.parametrize("run", [eager, tracer.jit], ids=["eager", "jit"])


ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
on_each_backend = pytest.mark.parametrize("backend", ["cpu", ON_GPU])


def primitives_of(function, *args):
    """The names of the nodes that `function` records, constants aside."""
    names = [node.primitive.name for node in tracer.make_ir(function)(*args).nodes]
    return [name for name in names if name != "constant"]
