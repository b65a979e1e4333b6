"""The operations whose results must be NumPy's, bit for bit."""

import numpy as np
import pytest

from benchmarks import accuracy
from benchmarks.accuracy import evaluate
from tracer import primitives
from tracer.backends.codegen import maths
from tracer.core.dtypes import BOOL, FLOAT32, FLOAT64, INTEGERS, REAL
from tracer.primitives.elementwise import Elementwise

FLOATS = (FLOAT32, FLOAT64)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (BOOL, *INTEGERS)
OPERATIONS = {
    "add": (np.add, NUMBERS),
    "sub": (np.subtract, NUMBERS),
    "mul": (np.multiply, NUMBERS),
    "div": (np.divide, FLOATS),
    "neg": (np.negative, NUMBERS),
    "abs": (np.abs, REAL),
    "sign": (np.sign, NUMBERS),
    "sqrt": (np.sqrt, FLOATS),
    "floor": (np.floor, FLOATS),
    "ceil": (np.ceil, FLOATS),
    "round": (np.rint, FLOATS),
    "trunc": (np.trunc, FLOATS),
    "copysign": (np.copysign, FLOATS),
    "stop_gradient": (np.positive, FLOATS),
    "maximum": (np.maximum, REAL),
    "minimum": (np.minimum, REAL),
    "floor_divide": (np.floor_divide, NUMBERS),
    "remainder": (np.remainder, NUMBERS),
    "bitwise_and": (np.bitwise_and, BITS),
    "bitwise_or": (np.bitwise_or, BITS),
    "bitwise_xor": (np.bitwise_xor, BITS),
    "bitwise_not": (np.invert, BITS),
    "shift_left": (np.left_shift, INTEGERS),
    "shift_right": (np.right_shift, INTEGERS),
    "equal": (np.equal, REAL),
    "not_equal": (np.not_equal, REAL),
    "less": (np.less, REAL),
    "less_equal": (np.less_equal, REAL),
}
GUARDED = ("floor_divide", "remainder", "shift_left", "shift_right", "maximum", "minimum")


def cases(names):
    return [(name, dtype.name) for name in names for dtype in OPERATIONS[name][1]]


def samples(dtype):
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        plain = np.array([0.1, -7, 2.5, 360], dtype)
        return np.concatenate(
            [accuracy.special_values(dtype), plain, accuracy.spread(dtype, 160, random)]
        )
    info = np.iinfo(dtype)
    edges = [*range(-9, 10), info.bits - 1, info.bits, info.min, info.min + 1, info.max]
    anything = random.integers(info.min, info.max, 40, dtype)
    return np.concatenate([np.array([x for x in edges if x >= info.min], dtype), anything])


def assert_same(result, expected, signed_zeros=True):
    np.testing.assert_array_equal(result, expected, strict=True)
    if signed_zeros and result.dtype in FLOATS:
        np.testing.assert_array_equal(
            np.signbit(result[result == 0]), np.signbit(expected[result == 0])
        )


def check(name, *operands, lanes=None):
    # Which zero is the greater differs between NumPy's own builds.
    signed_zeros = name not in ("maximum", "minimum")
    expected = OPERATIONS[name][0](*operands)
    assert_same(evaluate(name, *operands, lanes=lanes), expected, signed_zeros)


def all_pairs(name, dtype):
    return [x.ravel() for x in np.meshgrid(*[samples(dtype)] * OPERATIONS[name][0].nin)]


@pytest.mark.parametrize(("name", "dtype"), cases(OPERATIONS))
def test_scalars_and_vectors(name, dtype):
    for lanes in (1, 8):
        check(name, *all_pairs(name, dtype), lanes=lanes)


@pytest.mark.parametrize(("name", "dtype"), cases(GUARDED))
def test_each_target(name, dtype, target):
    check(name, *all_pairs(name, dtype), lanes=4)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_vectors_of_integers_at_the_edge_of_what_floats_divide(dtype):
    near = np.concatenate([2**bits + np.arange(-8, 8) for bits in (26, 47, 48, 49, 53)])
    near = np.concatenate([near, -near]).astype(dtype)
    operands = np.meshgrid(near, np.concatenate([near, samples(dtype)]))
    check("floor_divide", *[x.ravel() for x in operands], lanes=8)


@pytest.mark.parametrize(("name", "dtype"), cases(GUARDED))
def test_constant_operands(name, dtype):
    x, least = samples(dtype), np.min(samples(dtype))  # For floats the least is NaN.
    for constant in [*np.array([0, 1, -1, 4, 7, -7]).astype(dtype), least]:
        check(name, x, constant, lanes=4)
    check(name, least, x, lanes=4)


@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_division_over_the_whole_range(name, dtype, target):
    a, b = accuracy.arguments(name, dtype, 40_000)
    multiples = b * np.round(a)
    check(name, np.concatenate([a, multiples, np.nextafter(multiples, 0)]), np.tile(b, 3))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_powers_of_integers_wrap(dtype):
    x, y = all_pairs("mul", dtype)
    x, y = x[y >= 0], y[y >= 0]
    assert_same(evaluate("pow", x, y, lanes=4), x**y)
    assert_same(evaluate("pow", x, dtype.type(5), lanes=4), x**5)
    assert_same(evaluate("integer_pow", x, exponent=37, lanes=4), x**37)


def test_negative_powers_of_integers_round_towards_zero():
    x = np.array([1, -1, 2, -2, 0])
    for y in (np.full(5, -3), np.int64(-3)):
        assert evaluate("pow", x, y).tolist() == [1, -1, 0, 0, 0]


@pytest.mark.parametrize("source", REAL, ids=str)
def test_convert_bitcast_and_select(source):
    x = samples(source)
    for dtype in REAL:
        held = x[(x > -1) & (x < 127)] if source in FLOATS and dtype in INTEGERS else x
        assert_same(evaluate("convert", held, dtype=dtype, lanes=4), held.astype(dtype))
        if dtype.itemsize == source.itemsize and BOOL not in (source, dtype):
            assert_same(evaluate("bitcast", x, dtype=dtype, lanes=4), x.view(dtype))
    odd = np.arange(x.size) % 2 == 1
    assert_same(evaluate("select", odd, x, x[0]), np.where(odd, x, x[0]))


def test_every_elementwise_primitive_is_written_and_tested():
    found = [x for x in vars(primitives).values() if isinstance(x, Elementwise)]
    names = {x.name for x in found if not x.simplify} - {"real", "imag", "complex"}  # legalised
    tested = {*OPERATIONS, *accuracy.REFERENCES, "integer_pow", "convert", "bitcast", "select"}
    tested |= {accuracy.VARIANTS.get(name, [name])[0] for name in accuracy.SPECIAL_REFERENCES}
    assert "exp" in names
    assert names <= tested
    assert all(maths.cost(name, FLOAT64) >= maths.cost(name, FLOAT32) >= 0 for name in tested)
