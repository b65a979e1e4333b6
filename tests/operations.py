"""The table of operations: one row drives every check in test_operations.py.

A row's function takes a namespace first, so the same text runs on tracer and on the reference.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

import tracer
import tracer.numpy as tnp
from tests import references
from tracer import lax, nn, ops, primitives


def _softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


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


@dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    shapes: tuple
    """The cases, each a shape for every argument. Dtypes other than floats run the first two."""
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
NO_ARGUMENTS = ((),)
POSITIVE = (0.3, 4.0)
UNIT = (-0.9, 0.9)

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


# Arithmetic and logic
binary("add multiply copysign")
binary("subtract", kinds="iuf")
binary("divide floor_divide remainder divmod", domain=POSITIVE)
binary("maximum minimum", signed_zeros=False)
binary("power", kinds="f", domain=POSITIVE, ulps=4)
binary("power", label="integers", kinds="biu", domain=(0, 9), special=False)
binary("bitwise_and bitwise_or bitwise_xor left_shift right_shift", kinds="biu")
binary("equal not_equal less less_equal greater greater_equal")
binary("logical_and logical_or logical_xor")
binary("isclose", kinds="f")
unary("negative positive sign", kinds="iuf")
unary("absolute fabs square floor ceil trunc rint logical_not nan_to_num")
unary("isnan isinf isfinite isposinf isneginf signbit")
unary("reciprocal", kinds="f", domain=POSITIVE)
unary("invert", kinds="biu")
unary("round", kinds="iuf")
unary("round", 2, label="hundredths", kinds="iuf")
unary("round", -1, label="tens", kinds="if", domain=(-99, 99), special=False)
unary("clip", 1, 2, kinds="iuf")
for exponent in (0, 1, 2, 3, 7):
    unary("power", exponent, label=str(exponent), kinds="iuf", ulps=exponent)
for exponent in (-1, -2, 0.5, 2.5, 100):
    unary("power", exponent, label=str(exponent), kinds="f", domain=(0.5, 1.1), ulps=4)
row("where", lambda xp, c, x, y: xp.where(c > 0, x, y), TERNARY)
row("lax.select", lambda xp, x, y: xp.lax.select(x > y, x, y), PAIRS)
each("clip", TERNARY, label="arrays", signed_zeros=False)
each("allclose array_equal", PAIRS)
unary("lax.stop_gradient", differentiable=False)

# Elementary functions
unary("sqrt", domain=POSITIVE)
unary("log log2 log10 log1p", domain=POSITIVE, ulps=4)
unary("exp exp2 expm1 sin cos arctan sinh cosh tanh arcsinh deg2rad rad2deg", ulps=4)
unary("tan arcsin arccos arctanh", domain=UNIT, ulps=4)
unary("arccosh", domain=(1.2, 5.0), ulps=4)
unary("erf", kinds="f", ulps=4)
binary("arctan2 hypot", ulps=4)
binary("logaddexp", ulps=4, cancels=True)

# Conversions
for target in ("bool", "int8", "uint16", "int32", "uint64"):
    unary("astype", target, label=f"integers-to-{target}", kinds="biu")
    unary("astype", target, label=f"floats-to-{target}", kinds="f", domain=(0, 99), special=False)
unary("astype", "float32", label="float32", differentiable=False)
unary("astype", "float64", label="float64")
row("view", lambda xp, x: x.view(f"u{x.itemsize}"), UNARY, kinds="if")

# Reductions
SUMS = {"ulps": 32, "signed_zeros": False}
for label, axis in {"first": 0, "middle": 1, "last": -1, "outer": (2, 0)}.items():
    each("sum", EMPTY_CUBES, axis, label=label, **SUMS)
    each("max", CUBES, axis, label=label, signed_zeros=False)
for label, axis in {"first": 0, "last": -1}.items():
    kept = {"keepdims": True}
    each("prod", EMPTY_CUBES, axis, label=label, domain=(0.7, 1.3), **SUMS)
    each("mean var", CUBES, axis, label=label, keywords=kept, **SUMS)
    each("min argmax argmin", CUBES, axis, label=label, keywords=kept, signed_zeros=False)
    each("any all", EMPTY_CUBES, axis, label=label)
each("sum mean", ANY_RANK, **SUMS)
each("any all count_nonzero", ANY_RANK)
each("max min argmax argmin", (*CUBES, ((),)), signed_zeros=False)
each("std", CUBES[:2], keywords={"axis": 1, "ddof": 1}, **SUMS)
each("linalg.norm", CUBES, **SUMS)
for order in (0, 1, 3, np.inf, -np.inf):
    each("linalg.norm", CUBES[:2], order, -1, label=str(order), kinds="f", **SUMS)
row("sum-where", lambda xp, x: xp.sum(x, 1, where=x > 0, initial=1), CUBES, **SUMS)
row("mean-where", lambda xp, x: xp.mean(x, (0, 1), where=x > -2), CUBES[:2], **SUMS)
row("min-where", lambda xp, x: xp.min(x, 1, where=x > 0, initial=2), EMPTY_CUBES, kinds="iuf")

# Products
each("matmul dot", DOTS, **SUMS)
each("matmul dot", BATCHES, label="batches", **SUMS)
each("dot", (((), (3,)), ((2, 3), ())), label="scalar", signed_zeros=False)
each("inner vdot", PAIRS, **SUMS)
each("outer", VECTOR_PAIRS, signed_zeros=False)
each("tensordot", (((3, 4, 5), (4, 5, 17)), ((2, 3), (2, 3))), **SUMS)
each("tensordot", (((3, 4, 5), (5, 17, 3)),), ([0, 2], [2, 0]), label="axes", **SUMS)
row("matmul-transposed", lambda xp, a, b: (a.T @ b, a @ b.T), PAIRS, **SUMS)

# Shapes and indexing
each("ravel transpose flip squeeze atleast_1d atleast_2d copy array asarray", ANY_RANK[::2])
each("reshape", CUBES, (-1, 1), "F", label="fortran")
each("transpose", EMPTY_CUBES, (1, -1, 0), label="axes")
each("swapaxes moveaxis", CUBES, 0, -1)
each("expand_dims", CUBES, (0, -2))
each("matrix_transpose fliplr flipud tril triu diagonal diag", MATRICES)
each("tril triu diagonal", CUBES, -1, label="offset")
each("trace", CUBES, 1, 2, 1, **SUMS)
each("diag", VECTORS, -2, label="vector")
each("broadcast_to", (((3, 1),), ((17,),), ((),)), (2, 3, 17))
each("broadcast_arrays", BINARY)
each("tile", MATRICES, (2, 1, 3))
each("repeat", MATRICES, 3, 1)
each("meshgrid", VECTOR_PAIRS)
row("reshape", lambda xp, x: xp.reshape(x.T, (x.shape[1], -1)), CUBES)
row("index-integers", lambda xp, x: (x[0], x[-1, ..., 0], x[0, -1, 0]), CUBES)
row("index-slices", lambda xp, x: (x[1:, None, :-1], x[..., 2:99], x[:, 3:1]), EMPTY_CUBES)
row("index-steps", lambda xp, x: (x[::2, ::-1, 1::3], x[..., -2::-2]), EMPTY_CUBES)


# Indexing by arrays. A row takes the signs of an argument as its traced indices.
def places(x, size):
    """Indices with repeats and negatives, one for each element of `x`."""
    return (3 * (x > 0) + 7 * np.arange(x.size).reshape(x.shape)) % (2 * size) - size


def position(x, count):
    """A scalar in `range(count)`."""
    return (x > 0).sum() % count


def update(xp, x, y, name, key):
    key = key(y, len(x))
    return getattr(xp.at(x)[key], name)(xp.asarray(y)[key])


TABLES = (((5, 17),) * 2, ((9, 3),) * 2, ((1, 1),) * 2, ((4, 32),) * 2)
KEYS = {
    "repeats": lambda y, size: places(y[0], size),
    "one": lambda y, size: (position(y, size), slice(1, None)),
    "pairs": lambda y, size: (places(y[:, :1], size), places(y[0], y.shape[1])),
    "distinct": lambda y, size: (slice(None, None, -2), [0]),
}
for label, key in KEYS.items():
    row(f"get-{label}", lambda xp, x, y, key=key: xp.asarray(x)[key(y, len(x))], TABLES)
    for name in ("set", "add", "min", "max"):
        function = functools.partial(update, name=name, key=key)
        row(f"at-{name}-{label}", function, TABLES, **SUMS)
    function = functools.partial(update, name="multiply", key=key)
    row(f"at-multiply-{label}", function, TABLES, domain=(-1.3, 1.3), **SUMS)
row("at-subtract", functools.partial(update, name="subtract", key=KEYS["one"]), TABLES, kinds="iuf")
row("at-mask", lambda xp, x, y: xp.at(x)[y > 0].set(1), TABLES)
row("take", lambda xp, x, y: xp.take(x, places(y, x.shape[1]), 1), TABLES)
for mode in ("clip", "wrap"):
    row(f"take-{mode}", lambda xp, x, y, mode=mode: xp.take(x, places(y, 99), mode=mode), TABLES)
row("take_along_axis", lambda xp, x, y: xp.take_along_axis(x, places(y, len(x)), 0), TABLES)
for name in ("sum", "prod", "max", "min"):
    row(
        f"segment_{name}",
        lambda xp, x, y, name=name: getattr(xp.ops, f"segment_{name}")(
            x, xp.concatenate([np.arange(2), places(y[2:, 0], 1) + 1]), 2
        ),
        TABLES[:2],
        kinds="iuf",
        **SUMS,
    )
row(
    "dynamic_slice",
    lambda xp, x, y: (
        xp.lax.dynamic_slice(x, (position(y, 3), -3), (2, 2)),
        xp.lax.dynamic_slice_in_dim(x, position(y, 2), 2, 1),
        xp.lax.dynamic_index_in_dim(x, position(y, 3), keepdims=False),
    ),
    TABLES[:2],
)
row(
    "dynamic_update_slice",
    lambda xp, x, y: (
        xp.lax.dynamic_update_slice(x, y[:2, :2], (position(y, 3), -3)),
        xp.lax.dynamic_update_slice_in_dim(x, y[:, :2], position(y, 2), 1),
        xp.lax.dynamic_update_index_in_dim(x, y[0], position(y, 3), 0),
    ),
    TABLES[:2],
)

# Joining and cutting
for name in ("concatenate", "stack", "hstack", "vstack", "column_stack"):
    row(name, lambda xp, x, y, name=name: getattr(xp, name)([x, y, x]), PAIRS)
row("concatenate-last", lambda xp, x, y: xp.concatenate([x, y], -1), VECTOR_PAIRS)
row("stack-last", lambda xp, x, y: xp.stack([x, y], -1), (*PAIRS, ((), ())))
row("array-nested", lambda xp, x, y: xp.array([[x, y], [y, y]]), (((3,), (3,)), ((), ())))
each("append", PAIRS)
each("split", MATRICES, [1, 2, -1], 1)
each("array_split", MATRICES, 4)
each("unstack", MATRICES)
each("pad", MATRICES, ((1, 0), (2, 17)))
each("pad", MATRICES, 2, label="values", keywords={"constant_values": ((1, 2), (3, 4))})
each("roll", MATRICES, (2, -1), (0, 1))
each("diff", MATRICES, 2)

# Creation
for name in ("zeros", "ones"):
    each(name, NO_ARGUMENTS, (3, 17), kinds="f")
    each(f"{name}_like", UNARY)
each("full_like", UNARY, 1)
each("eye tri", NO_ARGUMENTS, 5, 17, -1, kinds="f")
each("identity arange", NO_ARGUMENTS, 19, kinds="f")
each("arange", NO_ARGUMENTS, 40, -9, -3, "int8", label="down", kinds="f")
each("arange", NO_ARGUMENTS, 0.3, 2, 0.1, label="floats", kinds="f")
row("full", lambda xp, x: xp.full((2, 17), x), (((),), ((17,),)))
each("linspace", (((), ()), ((3,), ())), 17, kinds="f", special=False, ulps=4)
row("inspection", lambda xp, x: xp.full(xp.shape(x), xp.ndim(x) + xp.size(x), x.dtype), UNARY)
row("result_type", lambda xp, x: xp.ones(3, xp.result_type(x, 1)), UNARY[:1])

# Neural networks, and calls
unary("nn.relu", kinds="iuf")
unary("nn.sigmoid nn.softplus", ulps=4)
for label, axis in {"first": 0, "last": -1}.items():
    each(
        "nn.softmax nn.log_softmax",
        EMPTY_CUBES,
        axis,
        label=label,
        kinds="f",
        special=False,
        **SUMS,
    )
    each("nn.logsumexp", EMPTY_CUBES, axis, label=label, kinds="f", **SUMS)
    each("nn.one_hot", MATRICES, 10, label=label, keywords={"axis": axis}, kinds="iu")
row("jit", lambda xp, x, y: xp.jit(lambda a: (a * y, a))(x), BINARY)


# Loops and branches
def scan(xp, x, y, reverse):
    def step(carry, row):
        return (carry[1], xp.maximum(carry[0] * row, y[0])), carry[0] + row

    return xp.lax.scan(step, (y[0], y[-1]), x, reverse=reverse)


def while_loop(xp, x, y):
    def step(carry):
        return carry[0] + 1, xp.tanh(carry[1] + y)

    return xp.lax.while_loop(lambda carry: carry[0] < position(y, 6), step, (0, x))[1]


def fori_loop(xp, x, y, count):
    rows = xp.asarray(y)
    return xp.lax.fori_loop(0, count(y), lambda i, z: xp.at(z)[i].add(z[i - 1] * rows[i]), x)


def branches(y):
    return [lambda x: x * y, lambda x: x + x, lambda x: y]


LOOPS = {"shapes": TABLES[:3], "domain": (-1.3, 1.3), **SUMS}
row("scan", functools.partial(scan, reverse=False), **LOOPS)
row("scan-reverse", functools.partial(scan, reverse=True), **LOOPS)
row("map", lambda xp, x, y: xp.lax.map(lambda row: row * y[0], x), **LOOPS)
row("while_loop", while_loop, kinds="f", **LOOPS)
row("fori_loop", functools.partial(fori_loop, count=len), **LOOPS)
row("fori_loop-traced", functools.partial(fori_loop, count=lambda y: position(y, len(y))), **LOOPS)
row("cond", lambda xp, x, y: xp.lax.cond(position(y, 2) > 0, *branches(y)[:2], x), **LOOPS)
row("switch", lambda xp, x, y: xp.lax.switch(position(y, 5) - 1, branches(y), x), **LOOPS)


# Calls to the host and special derivatives, each against the plain formula
@tracer.custom_jvp
def sine_on_host(x):
    tracer.debug.callback(np.sin, x)
    return tracer.pure_callback(np.sin, x, x)


@tracer.custom_vjp
def sine_in_reverse(x):
    return tnp.sin(x)


sine_on_host.defjvps(lambda t, result, x: tnp.cos(x) * t)
sine_in_reverse.defvjp(lambda x: (sine_in_reverse(x), x), lambda x, g: (tnp.cos(x) * g,))


def spelt(name, ours, formula, **options):
    def function(xp, x):
        return formula(x) if xp is REFERENCE else ours(x)

    row(name, function, (((5,),), ((2, 3),)), kinds="f", special=False, **SUMS, **options)


spelt("callbacks", sine_on_host.fun, np.sin, differentiable=False)
spelt("custom_jvp", sine_on_host, np.sin)
spelt("custom_vjp", sine_in_reverse, np.sin)
spelt(
    "custom_vjp-forward",
    lambda x: tracer.jvp(sine_in_reverse, (x,), (x,))[1],
    lambda x: np.cos(x) * x,
)
spelt(
    "masked-gradient",
    lambda x: tracer.grad(lambda w: tnp.where(x.ravel() > 0, x.reshape(-1, 1) @ w, 0).sum())(
        tnp.ones(1, x.dtype)
    ),
    lambda x: np.where(x > 0, x, 0).sum().reshape(1),
)
spelt("checkpoint", tracer.checkpoint(tnp.sin), np.sin)
spelt("checkpoint-gradient", tracer.grad(tracer.checkpoint(lambda x: tnp.sin(x).sum())), np.cos)
