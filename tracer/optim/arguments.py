"""Checking hyper-parameters, which may be traced."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.tracing import Tracer
from tracer.numpy.promotion import cast

Scalar: TypeAlias = Any
"""A number, or an array of one, which may be traced."""


class Range(NamedTuple):
    words: str
    holds: Callable[[float], bool]


FINITE = Range("finite", math.isfinite)
POSITIVE = Range("above 0", lambda x: x > 0)
NOT_NEGATIVE = Range("finite and at least 0", lambda x: 0 <= x < math.inf)
FRACTION = Range("at least 0 and below 1", lambda x: 0 <= x < 1)


def checked(name: str, value: Scalar, allowed: Range = NOT_NEGATIVE) -> Scalar:
    """`value` as a weak float, which widens no model. The range of a traced one is not known."""
    if isinstance(value, Array | np.ndarray):
        is_number = value.shape == () and value.dtype.kind in "iuf"
    else:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number:
        advice = "\nTo try several values at once, use `vmap`." if hasattr(value, "shape") else ""
        raise TypeError(f"`{name}` must be one number, got {value!r:.60}.{advice}")
    if isinstance(value, Tracer):
        return cast(value, dtypes.FLOAT64, weak=True)
    if not allowed.holds(float(value)):
        raise ValueError(f"`{name}` must be {allowed.words}, got {value}.")
    return float(value)
