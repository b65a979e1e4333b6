import numpy as np
import pytest

from tracer.core import dtypes
from tracer.core.errors import DTypeError
from tracer.core.tracing import to_array


def parse(name):
    """A star marks a weak type."""
    return np.dtype(name.rstrip("*")), name.endswith("*")


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("float32", "float64", "float64"),
        ("float32", "float64*", "float32"),
        ("float32", "int64", "float32"),
        ("int32", "float64*", "float64*"),
        ("int8", "int64*", "int8"),
        ("int8", "uint8", "int16"),
        ("int64", "uint64", "float64*"),
        ("bool", "int64*", "int64*"),
        ("bool", "uint8", "uint8"),
        ("bool", "bool", "bool"),
    ],
)
def test_promotion(a, b, expected):
    assert dtypes.promote([parse(a), parse(b)]) == parse(expected)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.5, "float64*"),
        (np.float64(1.5), "float64*"),
        (np.float32(1.5), "float32"),
        (1, "int64*"),
        (2**63, "uint64*"),
        (True, "bool"),
        (np.array(1.5), "float64"),
        (np.ones(2, ">f4"), "float32"),
    ],
)
def test_type_of_a_users_value(value, expected):
    array = to_array(value)
    assert (array.dtype, array.weak) == parse(expected)


@pytest.mark.parametrize(
    "value", [np.clongdouble(1), np.ones(2, np.float16), np.array(["a"]), np.ma.array([1])]
)
def test_unsupported_values_are_refused(value):
    with pytest.raises(DTypeError):
        to_array(value)
