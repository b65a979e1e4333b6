"""The short cuts to NumPy are taken where they may be, and give what the long way gives."""

import itertools
import warnings

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same
from tracer import lax, nn, tree
from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Committed, Concrete
from tracer.primitives.fast_path import at_once

X = np.arange(6.0, dtype=np.float32).reshape(2, 3)


def spying(theirs, *arguments, **options):
    """A function that gives "ours" where it is not handed over."""

    @at_once(theirs, *arguments, **options)
    def function(a, b=None, *, axis=None):
        return "ours"

    return function


def test_plain_calls_are_handed_over():
    x = tnp.asarray(X)
    assert_same(spying(np.sum)(x, axis=(0,)), X.sum(0))
    assert_same(spying(np.add, 2)(X, 1), X + 1)
    assert_same(spying(np.take, 2, apart=(1, "i"))(x, np.array([4])), X.take([4]))
    assert_same(spying(np.eye, 0)(2), np.eye(2))
    assert_same(spying(np.linalg.qr)(x).R, np.linalg.qr(X).R)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: spying(np.sum)(x.with_weak(True)),
        lambda x: spying(np.sum)(x.astype(int)),
        lambda x: spying(np.sum)(tracer.device_put(x, "cpu")),
        lambda x: spying(np.sum)(np.ma.masked_array(X)),
        lambda x: spying(np.sum)(X.astype(">f4")),
        lambda x: spying(np.sum)(a=x),
        lambda x: spying(np.sum)(x, 2),
        lambda x: spying(np.sum)(x, tnp.asarray(0)),
        lambda x: spying(np.add, 2)(x, x.astype(float)),
        lambda x: spying(np.dot, 2)(x, 2.0),
        lambda x: spying(np.transpose)(X),
        lambda x: spying(np.asarray)(X),
        lambda x: spying(np.take, 2, apart=(1, "i"))(x, np.array([True])),
    ],
)
def test_other_calls_run_our_function(call):
    assert call(tnp.asarray(X)) == "ours"


def test_nothing_is_handed_over_in_a_trace():
    seen = []
    tracer.make_ir(lambda: seen.append(spying(np.sum)(X)))()
    assert seen == ["ours"]


def test_an_option_that_only_numpy_has_raises():
    with pytest.raises(TypeError, match="keepdims"):
        spying(np.sum)(X, keepdims=True)


def outcome(function, kind, operands):
    try:
        with warnings.catch_warnings(action="ignore"):
            result = function(*[kind(*x) if type(x) is tuple else x for x in operands])
    except (TypeError, ValueError, OverflowError) as error:
        return type(error)
    return result.dtype, result.weak, repr(result.tolist())


@pytest.mark.parametrize(
    "name",
    ["add", "subtract", "divide", "floor_divide", "maximum", "left_shift", "less", "equal"],
)
def test_operands_of_any_types_meet_as_they_do_the_long_way(name):
    values = np.array([-1, 0, 2**24 + 1])
    arrays = [(values.astype(dtype), False) for dtype in dtypes.SUPPORTED]
    arrays += [(values.astype(dtype), True) for dtype in ("int64", "float32", "float64")]
    others = [True, -1, 300, 2**63, 0.1, 2.0**24 + 1, np.float64(0.1), np.float32(2), X[0]]
    for operands in itertools.product(arrays + others, repeat=2):
        function = getattr(tnp, name)
        assert outcome(function, Concrete, operands) == outcome(function, Committed, operands)


@pytest.mark.parametrize("name", ["add", "divide", "less", "matmul"])
def test_a_trace_promotes_as_the_fast_path_does(name):
    function = getattr(tnp, name)
    dtypes_and_weakness = itertools.product(("int64", "float32", "float64"), (False, True))
    arrays = [Concrete(np.ones(2, dtype), weak) for dtype, weak in dtypes_and_weakness]
    for x, y in itertools.product(arrays, arrays + ([] if name == "matmul" else [2, 0.5])):
        seen = []

        def note(*traced, y=y, seen=seen):
            seen.append(function(traced[0], traced[1] if isinstance(y, Concrete) else y))

        tracer.make_ir(note)(x, y)
        eager = function(x, y)
        assert (seen[0].type, seen[0].weak) == (eager.type, eager.weak)


@pytest.mark.parametrize("name", ["sum", "mean", "var"])
def test_long_float32_sums_across_memory_keep_their_digits(name):
    x = np.random.default_rng(0).uniform(1, 2, (2**18, 2)).astype(np.float32)
    expected = getattr(np, name)(x.astype(np.float64), 0).astype(np.float32)
    assert_close(getattr(tnp, name)(x, 0), expected, 3e-7)
    assert_close(getattr(tnp, name)(x.T, -1), expected, 3e-7)


def test_a_view_that_numpy_makes_cannot_be_unlocked():
    with pytest.raises(ValueError, match="WRITEABLE"):
        np.transpose(tnp.asarray(X)).setflags(write=True)


def described(function, kind, operands):
    """The type of the error, or else the types and the values of the results."""
    try:
        with warnings.catch_warnings(action="ignore"):
            results = tree.leaves(function(*map(kind, operands)))
    except (TypeError, ValueError, IndexError) as error:
        return type(error), []
    return [(x.type, x.weak) for x in results], results


def copying(name, *args, **options):
    return lambda *arrays: getattr(tnp, name)(*arrays, *args, inplace=False, **options)


@pytest.mark.parametrize(
    ("function", "kinds"),
    [
        *[(f, "f") for f in (nn.relu, nn.softmax, nn.log_softmax, lax.cummax, lax.sort, tnp.cov)],
        *[(f, "f") for f in (tnp.corrcoef, tnp.trapezoid, tnp.polyint, tnp.cumulative_sum)],
        *[(f, "f") for f in (tnp.linalg.det, tnp.linalg.slogdet, tnp.linalg.matrix_norm)],
        *[(f, "ff") for f in (tnp.dot, tnp.inner, tnp.polyadd, tnp.meshgrid, tnp.broadcast_arrays)],
        *[(f, "ff") for f in (tnp.matmul, tnp.linalg.solve, prim.div, prim.less)],
        *[(f, "f") for f in (tnp.linalg.inv, tnp.lexsort, tnp.stack, tnp.concatenate)],
        *[(f, "f") for f in (tnp.nanvar, tnp.nanstd, tnp.nanmax, tnp.nanmean, tnp.nancumsum)],
        (prim.select, "bff"),
        (lambda *keys: tnp.lexsort(keys), "ff"),
        (lambda *arrays: tnp.hstack(arrays), "ff"),
        (lambda a, b: tnp.tensordot(a, b, 0), "ff"),
        (lambda *arrays: tnp.linalg.multi_dot(arrays), "ff"),
        (lambda *index: tnp.ravel_multi_index(index, (3, 2)), "ii"),
        (copying("fill_diagonal"), "ff"),
        (copying("put", mode="clip"), "fif"),
        (copying("put_along_axis", 0), "fif"),
        (copying("place"), "fbf"),
        (lax.select, "bff"),
    ],
)
def test_odd_shapes_and_values_fare_as_they_do_the_long_way(function, kinds):
    rng = np.random.default_rng(0)
    shapes = [(), (0,), (1,), (3,), (1, 1), (3, 1), (3, 3), (4, 4)]
    values = {"f": [0, 0, 1.5, -2, np.inf, np.nan], "i": [-1, 0, 1, 1, 2], "b": [False, True]}
    for _ in range(100):
        pair = rng.choice(len(shapes), 2)
        operands = [np.array(rng.choice(values[k], shapes[rng.choice(pair)])) for k in kinds]
        ours, long_way = (described(function, kind, operands) for kind in (Concrete, Committed))
        assert ours[0] == long_way[0], operands
        assert_close(ours[1], long_way[1], 1e-12)
