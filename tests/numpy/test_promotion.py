import itertools
import operator

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, eager_and_compiled
from tests.processes import run_python
from tracer.core import dtypes
from tracer.core.errors import DTypeError, ShapeError

RELATIONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]

STAYS_FLOAT32 = [
    lambda x: 1 - x * 0.1,
    lambda x: x / np.sqrt(64),
    lambda x: np.sqrt(64) * x,
    lambda x: x / tnp.sqrt(64),
    lambda x: x * tnp.arange(3),
    lambda x: np.arange(3) * x,
    lambda x: x * tnp.exp(tnp.arange(3) / 2),
    lambda x: x.sum() / (x > 0).sum(),
    lambda x: x * (x > 0).mean(),
    lambda x: x * tnp.where(x > 0, 1.0, 0.1),
    lambda x: x * [0.5, 1, 2],
    lambda x: x ** np.float64(2) + 2.0**x + x ** np.int64(3),
    lambda x: tnp.array([x[0], 1.0, 2]),
    lambda x: tnp.concatenate([x, tnp.arange(2)]),
    lambda x: tnp.clip(x, np.float64(0), 1),
    lambda x: tnp.linspace(x[0], 1.0, 3),
    lambda x: x @ tnp.ones(3, int),
]


@eager_and_compiled
def test_a_float32_model_stays_float32(run):
    results = run(lambda x: [f(x) for f in STAYS_FLOAT32])(np.ones(3, np.float32))
    assert [(y.dtype, y.weak) for y in results] == [(np.float32, False)] * len(results)


@eager_and_compiled
def test_a_float64_scalar_is_weak_on_either_side_of_a_comparison(run):
    tenth = np.float64(0.1)
    assert all(run(lambda x: (x == tenth, tenth == x, tenth >= x))(np.float32(0.1)))


def test_a_float64_array_widens():
    x = tnp.ones(3, tnp.float32)
    for wide in (np.ones(3), tnp.ones(3), tnp.array([1.0]), tnp.float64(1), tnp.arange(3.0)):
        assert (x * wide).dtype == np.float64


@pytest.mark.parametrize("exponent", [1, 2, 0.5, 2.5])
def test_a_power_is_weak_only_if_both_sides_are(exponent):
    assert (tnp.asarray(2.0) ** exponent).weak
    power = tnp.asarray(2.0) ** np.float32(exponent)
    assert (power.dtype, power.weak) == (np.float32, False)


def test_integers_promote_as_in_numpy():
    for a, b in itertools.product((dtypes.BOOL, *dtypes.INTEGERS), repeat=2):
        assert (tnp.ones(1, a) + tnp.ones(1, b)).dtype == np.result_type(a, b)
        assert (tnp.ones(1, a) + 1).dtype == np.result_type(a, 1)


@eager_and_compiled
def test_python_integers_beyond_the_dtype(run):
    x = np.array([0, 200, 255], np.uint8)
    for number in (256, -1):
        with pytest.raises(OverflowError, match="uint8"):
            run(lambda x, number=number: x + number)(x)

    def program(x):
        pairs = [pair for n in (-1, 200, 300, 2**70) for pair in ((x, n), (n, x))]
        compared = [relation(*pair) for relation in RELATIONS for pair in pairs]
        return compared, x / 300, np.clip(x, -5, 300), x * 1e30

    assert_same(run(program)(x), program(x))


@eager_and_compiled
def test_integers_compare_exactly(run):
    def program(*values):
        pairs = itertools.permutations(values, 2)
        return [relation(*pair) for pair in pairs for relation in RELATIONS]

    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    args = signed, unsigned, np.array([44, 0, 255], np.uint8), 300
    assert_same(run(program)(*args), program(*args))


def test_nested_lists_may_hold_traced_values():
    def rotation(angle):
        return tnp.array([[tnp.cos(angle), -tnp.sin(angle)], (0, np.float32(1))])

    assert_same(tracer.jvp(rotation, (0.0,), (1.0,))[1], np.array([[0, -1], [0, 0]], np.float32))
    with pytest.raises(ShapeError, match="one shape"):
        tracer.make_ir(lambda x: tnp.array([[x, x], [x]]))(1.0)


@pytest.mark.parametrize(
    "value", [[], [[], []], [True], [1, True], [1, 2.5], [2**63], range(3), [np.ones(2, "i2")]]
)
def test_lists_have_numpys_dtypes(value):
    assert_same(tnp.array(value), np.array(value))


def test_what_is_not_an_array_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(ShapeError, match="at most 64 axes"):
        tnp.array(cycle)
    for value in ("1", None, [1, "a"], {}):
        with pytest.raises(TypeError, match="Expected an array or a number"):
            tnp.add(value, 1)
    for value in (np.ones(2, np.clongdouble), np.ones(2, np.float16), np.array(["a"])):
        with pytest.raises(DTypeError, match="supports bool, integers"):
            tnp.ones(2) * value


def test_dtype_names_work_as_numpys_and_convert_traced_values():
    assert tnp.float32 == np.float32 and np.dtype(tnp.int8) == np.int8
    assert tnp.ones(1, "f4").dtype == tnp.float32 != tnp.float64
    assert tnp.finfo(tnp.float32).bits == tnp.iinfo(tnp.uint32).bits == 32
    assert_same(tracer.vmap(tnp.int8)(np.array([1.5, -2.5])), np.array([1, -2], np.int8))


def test_the_default_float_can_be_float32():
    code = """
import tracer, tracer.numpy as tnp
n = tnp.arange(2)
made = tnp.zeros(1), tnp.eye(1), tnp.arange(1.0), tnp.linspace(0, 1.0), tnp.array([0.5])
derived = tnp.full(1, 0.5), n / 2, n.mean(), tnp.sqrt(2)
mixed = n * 0.5, n / 0.5, n / 2 * 0.5, (n > 0) + 0.5, n**0.5, tnp.where(n > 0, 1.0, 0.1)
print(*{x.dtype for x in (*made, *derived, *mixed, tracer.jit(tnp.multiply)(n, 0.5))})
print(tracer.jit(lambda x, rate: x * (rate * 0.5))(tnp.ones((), "f8"), 0.2))
"""
    assert run_python(code, TRACER_DEFAULT_FLOAT="float32").split() == ["float32", "0.1"]


@pytest.mark.parametrize(
    ("dtype", "fitting", "beyond"),
    [("uint8", 255, 300), ("int32", -(2**31), 2**31), ("uint64", 0, -1)],
)
def test_a_traced_python_integer_never_wraps(dtype, fitting, beyond):
    x = np.zeros(2, dtype)
    add = tracer.jit(tnp.add)
    with pytest.raises(OverflowError, match=f"integer {beyond} is out of bounds for {dtype}"):
        add(x, beyond)
    assert_same(add(x, fitting), x + fitting)
    assert_same(tracer.jit(lambda x, n: tnp.clip(x + 5, -n, n))(x, 2**40), x + 5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.at[0].set(n),
        lambda x, n: tnp.full(2, n, x.dtype),
        lambda x, n: tnp.maximum(x, tnp.where(x > 0, 0, n)),
        lambda x, n: tracer.lax.fori_loop(0, n, lambda i, x: x + n, x),
    ],
)
def test_every_way_to_a_narrow_dtype_checks(function):
    with pytest.raises(OverflowError, match="300"):
        tracer.jit(function)(np.zeros(2, np.uint8), 300)


def test_integers_that_surely_fit_are_not_checked():
    program = tracer.make_ir(lambda x: x + tnp.where(x > 0, 1, -1))(np.zeros(2, np.int8))
    assert "check" not in str(program)
