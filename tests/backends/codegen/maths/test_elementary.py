"""The functions that are approximated, against higher precision."""

import math
import re

import numpy as np
import pytest

from benchmarks import accuracy
from benchmarks.accuracy import REFERENCES, evaluate
from tracer.backends.codegen import maths
from tracer.backends.codegen.builder import Kernel
from tracer.backends.codegen.kernel_ir import Module
from tracer.backends.runtime.native import assembly
from tracer.core.dtypes import FLOAT32, FLOAT64

BOUNDS = {"exp": 1.5, "log": 2, "log1p": 2, "pow": 1, "tan": 3.5, "logaddexp": 3.5}
"""In ulps. The others are held to 3."""


@pytest.fixture(params=[FLOAT32, FLOAT64], ids=str)
def dtype(request):
    if np.finfo(accuracy.WIDER[request.param]).eps == np.finfo(request.param).eps:
        pytest.skip("long doubles are no wider than float64 here, so there is no reference")
    return request.param


def instructions(block):
    for value in block:
        yield value
        for inner in value.blocks:
            yield from instructions(inner)


def worst(name, *operands):
    return accuracy.errors(name, operands, evaluate(name, *operands)).max()


@pytest.mark.parametrize("name", REFERENCES)
def test_whole_range_and_special_values(name, dtype, target):
    error, where = accuracy.worst_error(name, dtype, 40_000)
    assert error <= BOUNDS.get(name, 3), where


@pytest.mark.parametrize("name", [*REFERENCES, "floor_divide", "remainder"])
def test_a_lane_depends_on_no_other(name, dtype):
    operands = accuracy.arguments(name, dtype, 2000)
    alone = evaluate(name, *operands, lanes=1)
    for lanes in (3, 32):
        np.testing.assert_array_equal(evaluate(name, *operands, lanes=lanes), alone)


def test_the_reference_for_erf():
    x = np.concatenate([np.linspace(-8, 8, 1001), [1e-13, 1e-300]])
    np.testing.assert_allclose(REFERENCES["erf"](x), list(map(math.erf, x)), rtol=2e-14)


@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_arguments_closest_to_multiples_of_half_pi(name, dtype, target):
    multiples = np.arange(1, 100_000) * (2 * np.arctan(np.longdouble(1)))
    hardest = 16367173 * 2.0**72 if dtype == FLOAT32 else 6381956970095103 * 2.0**797
    assert worst(name, np.array([*multiples, hardest, 2 * hardest], dtype)) <= BOUNDS.get(name, 3)


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("exp", 0, 1),
        ("cos", 0, 1),
        ("cosh", 0, 1),
        ("sigmoid", 0, 0.5),
        ("sigmoid", 40, 1),
        ("tanh", 20, 1),
        ("erf", np.inf, 1),
        ("expm1", -np.inf, -1),
        ("sin", np.pi / 2, 1),
        ("asin", 1, np.pi / 2),
        ("acos", -1, np.pi),
        ("atan", np.inf, np.pi / 2),
        ("atan", 1, np.pi / 4),
        ("log", 2, np.log(2)),
    ],
)
def test_landmarks_are_exact(name, x, expected, dtype, target):
    assert evaluate(name, np.array([x], dtype))[0] == dtype.type(expected)


@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_bounded_functions_never_pass_one(name, dtype, target):
    assert abs(evaluate(name, np.linspace(-40, 40, 400_001, dtype=dtype))).max() <= 1


def test_powers_that_the_dtype_holds_are_exact(dtype, target):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    rows = [(x, y, x**y) for x in range(-300, 300) for y in range(60) if abs(x**y) <= limit]
    rows += [(x * x, 0.5, x) for x in range(2000)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(rows, dtype).T
    np.testing.assert_array_equal(evaluate("pow", x, y), expected)


@pytest.mark.parametrize("y", [-1, 0, 1, 2, 3, 4, -2.5, np.inf, np.nan])
def test_pow_with_a_constant_exponent(y, dtype):
    assert worst("pow", *accuracy.arguments("exp", dtype, 4000), dtype.type(y)) <= 2


@pytest.mark.parametrize("y", [1.5, 3.5, -0.5, -1.5, -3.5, 0.75, -3.875])
def test_fractional_powers_where_they_overflow_and_vanish(y, dtype, target):
    info = np.finfo(dtype)
    ends = np.array([info.smallest_subnormal, info.tiny, info.max], np.longdouble) ** (1 / y)
    ends = accuracy.nearby(np.repeat(ends.astype(dtype), 1000), np.random.default_rng(0))
    x = np.concatenate([ends, *accuracy.arguments("exp", dtype, 2000)])
    assert worst("pow", x, dtype.type(y)) <= BOUNDS["pow"]


def test_an_estimated_root_is_the_same_for_any_lanes(dtype):
    operands = *accuracy.arguments("exp", dtype, 2000), dtype.type(-1.5)
    for lanes in (1, 3, 32):
        np.testing.assert_array_equal(
            evaluate("pow", *operands, lanes=lanes), evaluate("pow", *operands)
        )


@pytest.mark.parametrize("exponent", [0, 1, 2, 5, -3, 16, 17, -40, 2**24 + 1])
def test_integer_pow(exponent, dtype):
    x = np.concatenate([np.linspace(-4, 4, 4001), [-0.0, -1, np.inf, -np.inf, np.nan]], dtype=dtype)
    result = evaluate("integer_pow", x, exponent=exponent)
    kept = np.isin(abs(x), [0, 1, np.inf]) | (abs(exponent) < 2**24)
    error = accuracy.errors("pow", [x, np.int64(exponent)], result)[kept]
    assert error.max() <= (abs(exponent) if abs(exponent) <= 16 else 1)


@pytest.mark.parametrize("exponent", [-1, -2, -3, -7, -16, -17])
def test_negative_powers_at_the_ends_of_the_range(exponent, dtype):
    info = np.finfo(dtype)
    powers = np.linspace(info.minexp - info.nmant - 3, info.maxexp + 3, 20_001)
    x = np.exp2(powers / exponent).astype(dtype)
    x = np.concatenate([x, -x])
    result = evaluate("integer_pow", x, exponent=exponent)
    assert accuracy.errors("pow", [x, np.int64(exponent)], result).max() <= -exponent
    assert evaluate("integer_pow", np.float32([1e22]), exponent=-2) == np.float32(9.8e-45)


def test_softplus(dtype, target):
    (x,) = accuracy.arguments("exp", dtype, 40_000)
    assert worst("logaddexp", dtype.type(0), x) <= BOUNDS["logaddexp"]


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "tanh", "sigmoid", "erf"])
def test_the_hot_functions_do_not_branch(name, dtype, target):
    module, _ = accuracy.build(name, [np.zeros(8, dtype)], 8, target)
    ops = {value.op for value in instructions(module.functions["run"].body)}
    assert not ops & {"when", "call", "forever"}


@pytest.mark.parametrize("name", [*REFERENCES, "floor_divide", "remainder"])
def test_no_library_is_called(name, target):
    module, _ = accuracy.build(name, accuracy.arguments(name, FLOAT32, 8), 4, target)
    callees = re.findall(r"^\s+(?:callq|bl)\s+_?(\S+)", assembly(module, target), re.MULTILINE)
    assert set(callees) <= set(module.functions)


def test_a_rare_path_is_built_once():
    module = Module()
    for lanes in (1, 16):
        k = Kernel(module, f"twice{lanes}", [(FLOAT32, lanes)])
        maths.apply(k, "sin", [maths.apply(k, "sin", k.parameters)])
    assert set(module.functions) == {"twice1", "twice16", "rare_sine_float32x1"}
