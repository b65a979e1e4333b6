"""The special functions, compiled and eager, against higher precision."""

import math

import numpy as np
import pytest

from benchmarks import accuracy
from benchmarks.accuracy import SPECIAL_REFERENCES, evaluate
from tracer import primitives
from tracer.core.dtypes import FLOAT32, FLOAT64

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).eps == np.finfo(FLOAT64).eps, reason="long doubles are no reference"
)
over_dtypes = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
BOUNDS = {"gaussian": 1, "logit": 2.5}
"""In ulps. The others are held to 4."""


@over_dtypes
@pytest.mark.parametrize("name", SPECIAL_REFERENCES)
def test_whole_range_and_special_values(name, dtype, target):
    error, where = accuracy.worst_error(name, dtype, 2000)
    assert error <= BOUNDS.get(name, 4), where


@over_dtypes
@pytest.mark.parametrize("name", accuracy.COMPOSED)
def test_functions_that_are_composed(name, dtype):
    error, where = accuracy.search(name, dtype, 2000, rounds=0)
    assert error <= (5 if name == "i1" else 4), where


@over_dtypes
@pytest.mark.parametrize("name", SPECIAL_REFERENCES)
def test_eager_values_are_nearly_as_close(name, dtype):
    operands = accuracy.arguments(name, dtype, 2000)
    if name == "gamma":  # SciPy's gives up just before it underflows.
        operands = [x[~(x < -170)] for x in operands]
    primitive, params = accuracy.VARIANTS.get(name, (name, {}))
    result = getattr(primitives, primitive).evaluate(*operands, **params)
    error = accuracy.errors(name, operands, result)
    assert error.max() <= 12, [x[error.argmax()] for x in operands]


@pytest.mark.parametrize("name", ["gamma", "gammaln", "digamma", "ndtri", "logit"])
def test_a_lane_depends_on_no_other(name):
    operands = accuracy.arguments(name, FLOAT64, 500)
    np.testing.assert_array_equal(evaluate(name, *operands), evaluate(name, *operands, lanes=1))


@over_dtypes
def test_landmarks_are_exact(dtype):
    for name, x, expected in [
        ("gamma", range(1, 9), [math.factorial(n) for n in range(8)]),
        ("gammaln", [1, 2], [0, 0]),
        ("erfc", [0, -30], [1, 2]),
        ("ndtr", [0, 30], [0.5, 1]),
        ("i0e", [0], [1]),
    ]:
        np.testing.assert_array_equal(evaluate(name, np.array(x, dtype)), expected)
