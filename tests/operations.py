"""The table of operations, whose rows are in rows/. One drives every check in test_operations.py.

A row's function takes a namespace first, so the same text runs on tracer and on the reference.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import tracer
import tracer.numpy as tnp
import tracer.scipy
from tests import references
from tracer import lax, nn, ops, primitives


def _axes(x, axis):
    """NumPy's reductions, unlike its other functions, let a scalar have the axes 0 and -1."""
    return None if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)


def _softmax(x, axis=-1):
    axis = _axes(x, axis)
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, _axes(x, axis), keepdims=True)


def _one_hot(x, classes, axis=-1):
    return np.moveaxis(x[..., None] == np.arange(classes), -1, axis).astype(float)


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x.astype(np.longdouble))).astype(x.dtype)


TRACER = SimpleNamespace(
    **vars(tnp),
    nn=nn,
    lax=lax,
    ops=ops,
    at=lambda x: tnp.asarray(x).at,
    jit=tracer.jit,
    erf=primitives.erf,
)
REFERENCE = SimpleNamespace(
    **vars(np),
    nn=SimpleNamespace(
        relu=lambda x: np.where(x <= 0, 0, x),
        sigmoid=_sigmoid,
        softplus=lambda x: np.logaddexp(x, 0),
        softmax=_softmax,
        log_softmax=_log_softmax,
        logsumexp=lambda x, axis=None, **options: np.logaddexp.reduce(x, axis, **options),
        one_hot=_one_hot,
    ),
    lax=references.LAX,
    ops=references.OPS,
    at=references.At,
    jit=lambda function: function,
    erf=lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
)


def public_functions():
    """Every function of the vocabulary by its full name. A distribution counts as one."""
    modules = [
        getattr(tracer.scipy, name)
        for name in ("fft", "linalg", "ndimage", "signal", "special", "stats")
    ]
    return {
        f"{module.__name__}.{name}": value
        for module in (tnp, tnp.fft, tnp.linalg, nn, lax, lax.linalg, ops, *modules)
        for name in getattr(module, "__all__", dir(module))
        if inspect.isfunction(value := getattr(module, name)) or ".stats" in module.__name__
        if value.__module__.startswith("tracer.") and not name.startswith("_")
    }


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    function: Callable
    shapes: tuple
    """The cases, each a shape for every argument. Dtypes other than floats run the first two.

    More are drawn: any that broadcast if the row is elementwise, any at all if it has an `axis`,
    and otherwise these, with a new size in the place of each distinct one but 1."""
    kinds: str = "biuf"
    """NumPy's codes for the kinds of dtype that apply."""
    domain: tuple = (-3.0, 3.0)
    """The range of ordinary values, where the function is smooth almost everywhere."""
    elementwise: bool = False
    """Whether to try every combination of special values, rather than a scattering of a few."""
    special: bool = True
    """Whether the result is defined outside the domain."""
    ulps: float = 0
    """The error allowed in a float, in units of the last place. Unless the row is elementwise,
    that place is the largest result's."""
    cancels: bool = False
    """Whether a small elementwise result can be a difference of terms near 1, with their error."""
    signed_zeros: bool = True
    differentiable: bool = True
    axis: str | None = None
    """Whether the function also takes `axis=` for any rank: "one" axis, or "several" or None."""
    least: int | None = 0
    """The least size to draw, where a smaller one has no meaning. None keeps the listed shapes."""


# Sizes lie on both sides of the vector widths: 2 to 16 floats, and up to 64 bytes.
UNARY = (((67,),), ((),), ((0,),), ((3,),), ((16,),), ((5, 17),))
BINARY = (((67,), (67,)), ((5, 1), (9,)), ((), ()), ((0, 3), (3,)), ((), (16,)), ((3, 33), (3, 1)))
TERNARY = (((67,),) * 3, ((5, 1), (9,), ()), ((),) * 3, ((0,),) * 3)
CUBES = (((3, 5, 17),), ((2, 67, 3),), ((1, 1, 1),), ((9, 4, 32),))
EMPTY_CUBES = (*CUBES, ((2, 0, 3),), ((0, 2, 0),))
ANY_RANK = (*EMPTY_CUBES, ((),), ((131,),))
MATRICES = (((5, 17),), ((9, 3),), ((1, 1),), ((0, 4),))
VECTORS = (((17,),), ((1,),), ((0,),))
PAIRS = (((5, 17),) * 2, ((9, 3),) * 2, ((0, 2),) * 2, ((2, 0),) * 2)
VECTOR_PAIRS = (((17,), (3,)), ((1,), (16,)), ((0,), (2,)))
DOTS = (
    ((7, 19), (19, 33)),
    ((67,), (67,)),
    ((5, 17), (17,)),
    ((17,), (17, 10)),
    ((2, 5, 9), (9, 16)),
    ((13, 1), (1, 3)),
    ((3, 0), (0, 4)),
    ((0, 3), (3, 4)),
)
BATCHES = (
    ((3, 5, 9), (3, 9, 17)),
    ((2, 1, 4, 3), (5, 3, 2)),
    ((4, 3), (2, 3, 17)),
    ((3,), (2, 3, 5)),
    ((1, 2, 3), (1, 3, 2)),
    ((0, 2, 3), (1, 3, 2)),
)
TABLES = (((5, 17),) * 2, ((9, 3),) * 2, ((1, 1),) * 2, ((4, 32),) * 2)
NO_ARGUMENTS = ((),)
POSITIVE = (0.3, 4.0)
UNIT = (-0.9, 0.9)
SUMS = {"ulps": 32, "signed_zeros": False}

ROWS: list[Row] = []


def row(name, function, shapes, **options):
    ROWS.append(Row(name, function, shapes, **options))


def each(names, shapes, *arguments, label="", keywords=None, **options):
    """A row for each named function, which is given the arrays and then `arguments`."""
    for name in names.split():

        def function(xp, *arrays, name=name, **drawn):
            for part in name.split("."):
                xp = getattr(xp, part)
            return xp(*arrays, *arguments, **(keywords or {}) | drawn)

        row(f"{name}-{label}" if label else name, function, shapes, **options)


def unary(names, *arguments, **options):
    each(names, UNARY, *arguments, elementwise=True, **options)


def binary(names, **options):
    each(names, BINARY, elementwise=True, **options)


def spelt(name, ours, formula, **options):
    def function(xp, x):
        return formula(x) if xp is REFERENCE else ours(x)

    row(name, function, (((5,),), ((2, 3),)), kinds="f", special=False, **SUMS, **options)


# A row that indexes by arrays takes the signs of an argument as its traced indices.
def places(x, size):
    """Indices with repeats and negatives, one for each element of `x`."""
    return (3 * (x > 0) + 7 * np.arange(x.size).reshape(x.shape)) % (2 * size) - size


def position(x, count):
    """A scalar in `range(count)`."""
    return (x > 0).sum() % count
