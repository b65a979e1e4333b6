"""Every row of the table: against NumPy, compiled, batched and differentiated."""

import functools
import inspect
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.rows  # noqa: F401
import tracer
import tracer.numpy as tnp
from tests.checks import (
    arrays,
    assert_close,
    assert_same,
    batch_and_loop,
    check_derivatives,
    eager,
    float_outputs,
    on_each_backend,
)
from tests.operations import REFERENCE, ROWS, TRACER
from tracer import lax, nn, ops, tree
from tracer.core import dtypes
from tracer.core.graph import check
from tracer.core.primitive import REGISTRY

SEEDS = st.integers(0, 2**32 - 1)
WITH_ARGUMENTS = [row for row in ROWS if row.shapes[0]]
DIFFERENTIABLE = [row for row in WITH_ARGUMENTS if row.differentiable and "f" in row.kinds]


def over(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


@pytest.fixture(autouse=True)
def quiet_special_values():
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield


def ours(row):
    return functools.partial(row.function, TRACER)


def dtypes_of(row):
    return [dtype for dtype in dtypes.SUPPORTED if dtype.kind in row.kinds]


def ordinary(row, shapes, dtype, rng):
    low, high = row.domain
    if dtype.kind == "b":
        return [np.asarray(rng.random(shape) < 0.5) for shape in shapes]
    if dtype.kind == "u":
        low = max(low, 0)
    return [np.asarray(rng.uniform(low, high, shape)).astype(dtype) for shape in shapes]


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3]
        sizes += [20, 88, 100, 709, 1000, 2**31, 1e22, limits.max, np.inf]
        return np.array([np.nan, *sizes, *[-float(size) for size in sizes]], dtype)
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, limits.max - 1, limits.max, limits.bits - 1, limits.bits]
    return np.array(values + [n for n in (-7, -2, -1, 0, 1, 2, 5, 7) if n >= limits.min], dtype)


def special(row, dtype, rng, sign=0):
    if row.elementwise:
        combinations = itertools.product(special_values(dtype), repeat=len(row.shapes[0]))
        return [np.array(column) for column in zip(*combinations, strict=True)]
    # Huge finite floats are left out, since whether their sum overflows depends on its order.
    rare = [np.nan, np.inf, -np.inf, -0.0] if dtype.kind == "f" else special_values(dtype)
    if sign:
        rare = [x for x in rare if int(x) * sign >= 0]
    args = ordinary(row, row.shapes[0], dtype, rng)
    return [
        np.where(rng.random(x.shape) < 0.05, rng.choice(rare, x.shape), x).astype(dtype)
        for x in args
    ]


def cases(row, dtype):
    rng = np.random.default_rng(0)
    shapes = row.shapes if dtype.kind == "f" else row.shapes[:2]
    found = [ordinary(row, case, dtype, rng) for case in shapes]
    # Where extreme integers cancel in a mean, what is left depends on the order of the terms.
    signs = (-1, 1) if row.name.startswith("mean") and dtype == np.int64 else (0,)
    return found + [special(row, dtype, rng, sign) for sign in signs if row.special]


def assert_matches(row, actual, expected):
    for got, wanted in zip(arrays(actual), arrays(expected), strict=True):
        if wanted.dtype.kind != "f":
            assert_same(got, wanted)
            continue
        limits = np.finfo(wanted.dtype)
        if row.elementwise:
            relative = row.ulps * limits.eps
            absolute = limits.eps if row.cancels else row.ulps * limits.smallest_subnormal
            np.testing.assert_allclose(got, wanted, relative, absolute, strict=True)
        else:
            assert_close(got, wanted, row.ulps * limits.eps)
        if row.signed_zeros:
            zeros = (wanted == 0) & (got == 0)
            assert_same(np.signbit(got[zeros]), np.signbit(wanted[zeros]))


@over(ROWS)
def test_eager_matches_numpy(row):
    for dtype in dtypes_of(row):
        for args in cases(row, dtype):
            results = tree.leaves(eager(ours(row))(*args))
            assert all(isinstance(result, tracer.Array) for result in results)
            if dtype.kind != "f" and all(x.weak and x.dtype.kind == "f" for x in results):
                # NumPy picks the narrowest float that holds the integers; we take the default.
                args = [x.astype(np.float64) for x in args]
            assert_matches(row, results, row.function(REFERENCE, *args))


@over([row for row in WITH_ARGUMENTS if not row.name.startswith(("index", "view", "erf"))])
def test_results_never_alias_numpy_operands(row):
    for dtype in dtypes_of(row):
        for args in cases(row, dtype):
            results = arrays(ours(row)(*args))
            assert not any(np.shares_memory(x, y) for x in results for y in args)


@on_each_backend
@over(ROWS)
def test_compiled_matches_eager(row, backend):
    every_case = [args for dtype in dtypes_of(row) for args in cases(row, dtype)]
    compiled = tracer.jit(lambda cases: [ours(row)(*args) for args in cases], backend=backend)
    for args, results in zip(every_case, compiled(every_case), strict=True):
        expected = eager(ours(row))(*args)
        assert_matches(row, results, expected)
        assert [x.weak for x in tree.leaves(results)] == [x.weak for x in tree.leaves(expected)]


@over(WITH_ARGUMENTS)
def test_vmap_matches_a_loop(row):
    rng, dtype = np.random.default_rng(0), dtypes_of(row)[-1]
    for shapes in row.shapes:
        examples = [list(map(tnp.asarray, ordinary(row, shapes, dtype, rng))) for _ in range(3)]
        for in_axes in itertools.product((0, -1, None), repeat=len(shapes)):
            if set(in_axes) != {None}:
                batch, expected = batch_and_loop(ours(row), examples, in_axes)
                assert_close(tracer.vmap(ours(row), in_axes)(*batch), expected, 1e-13)


@over(DIFFERENTIABLE)
@settings(max_examples=4)
@given(data=st.data(), seed=SEEDS)
def test_derivatives_match_finite_differences(row, data, seed):
    rng = np.random.default_rng(seed)
    args = ordinary(row, data.draw(st.sampled_from(row.shapes)), dtypes.FLOAT64, rng)
    function = float_outputs(eager(ours(row)))
    check_derivatives(function, args, rng, order=2)


@on_each_backend
@over(DIFFERENTIABLE)
def test_compiled_float32_gradient_matches_eager(row, backend):
    args = ordinary(row, row.shapes[0], dtypes.FLOAT32, np.random.default_rng(0))

    def loss(args):
        return sum((tnp.arcsinh(y).sum() for y in float_outputs(ours(row))(*args)), tnp.zeros(()))

    expected = tracer.grad(loss)(args)
    assert all(gradient.dtype == np.float32 for gradient in expected)
    assert_close(tracer.jit(tracer.grad(loss), backend=backend)(args), expected, 1e-4)


def first_case(row):
    return [tnp.asarray(x) for x in cases(row, dtypes_of(row)[-1])[0]]


def test_rows_have_distinct_names():
    assert len({row.name for row in ROWS}) == len(ROWS)


def test_every_primitive_is_reached_by_a_row():
    graphs = [tracer.make_ir(ours(row))(*first_case(row)) for row in ROWS]
    for graph in graphs:
        check(graph)
    reached = {node.primitive.name for graph in graphs for node in graph.nodes}
    assert set(REGISTRY) - reached == set()


class Recorder:
    """A namespace that notes which functions are taken from it."""

    def __init__(self, namespace, taken):
        self.namespace, self.taken = namespace, taken

    def __getattr__(self, name):
        value = getattr(self.namespace, name)
        self.taken.add(value)
        return Recorder(value, self.taken) if inspect.ismodule(value) else value


def test_every_public_function_is_reached_by_a_row():
    taken = set()
    for row in ROWS:
        row.function(Recorder(TRACER, taken), *first_case(row))
    public = {
        name: getattr(module, name)
        for module in (tnp, tnp.linalg, nn, lax, ops)
        for name in getattr(module, "__all__", dir(module))
    }
    functions = {
        name: value
        for name, value in public.items()
        if inspect.isfunction(value) and value.__module__.startswith("tracer.")
    }
    assert {"sum", "norm", "relu", "select"} < functions.keys()
    assert [name for name, function in functions.items() if function not in taken] == []
