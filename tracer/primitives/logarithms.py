"""Logarithms of ratios, and products with logarithms in which 0 log(0) is 0."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.graph import NumpyArray
from tracer.primitives.checks import FLOATS
from tracer.primitives.elementary import inverse, log, log1p
from tracer.primitives.elementwise import Elementwise, add, div, mul, neg, select, sub
from tracer.primitives.literals import literal
from tracer.primitives.logic import bitwise_and, equal, less_equal
from tracer.primitives.series import from_scipy


def _times_logarithm(
    name: str, logarithm: Elementwise, argument: Callable[[Array], Array]
) -> Elementwise:
    """x logarithm(y), where logarithm(y) = log(argument(y)). It is flat at 0 log(0)."""

    def unless_void(x: Array, y: Array, value: Array, instead: float) -> Array:
        if literal(x):
            return value
        return select(bitwise_and(equal(x, 0), less_equal(argument(y), 0)), instead, value)

    return Elementwise(
        name,
        from_scipy(name),
        FLOATS,
        lambda t, x, y, result: mul(t, unless_void(x, y, logarithm(y), 0)),
        lambda t, x, y, result: mul(t, div(x, unless_void(x, y, argument(y), 1))),
    )


def _log_ratio_values(x: NumpyArray, y: NumpyArray) -> Any:
    with np.errstate(all="ignore"):
        excess = np.abs(x - y) / np.minimum(x, y)
        return np.where(
            excess < np.inf, np.copysign(np.log1p(excess), x - y), np.log(x) - np.log(y)
        )


xlogy = _times_logarithm("xlogy", log, lambda y: y)
xlog1py = _times_logarithm("xlog1py", log1p, lambda y: add(1, y))
logit = inverse("logit", from_scipy("logit"), lambda p, y: mul(p, sub(1, p)))
log_ratio = Elementwise(
    "log_ratio",
    _log_ratio_values,
    FLOATS,
    lambda t, x, y, result: div(t, x),
    lambda t, x, y, result: neg(div(t, y)),
)
"""log(x / y) for x, y >= 0, with the quotient neither rounded nor out of range."""
