"""Comparisons that several test files share: of values, derivatives and batches."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import tree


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
        if wanted.dtype.kind not in "fc":
            assert_same(got, wanted)
            continue
        scale = np.abs(wanted).max(initial=1, where=np.isfinite(wanted))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, strict=True)


def float_outputs(function):
    """`function`, giving a list of those of its results that have derivatives."""
    return lambda *args: [x for x in tree.leaves(function(*args)) if x.dtype.kind in "fc"]


def check_derivatives(function, args, order):
    """`check_grads` for float64, ten times stricter than it is by default."""
    tracer.debug.check_grads(function, args, order, atol=1e-6, rtol=1e-6)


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
