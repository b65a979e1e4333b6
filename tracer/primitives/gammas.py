"""The gamma function, its logarithm, and that logarithm's derivatives."""

import functools
import math
from typing import Any

import numpy as np
from numpy.polynomial import polynomial as polynomials

from tracer.core.dtypes import FLOAT64
from tracer.core.graph import NumpyArray
from tracer.primitives.checks import FLOATS
from tracer.primitives.elementary import smooth
from tracer.primitives.elementwise import Elementwise, mul
from tracer.primitives.series import from_scipy, mended

_gammaln, _digamma, _zeta = map(from_scipy, ("gammaln", "digamma", "zeta"))


@functools.cache
def cotangent_slopes(order: int) -> list[float]:
    """The P for which P(cot(pi x)) is this derivative of pi cot(pi x)."""
    if order == 0:
        return [0, math.pi]
    slope = polynomials.polyder(cotangent_slopes(order - 1))
    return list(map(float, polynomials.polymul(slope, [-math.pi, 0, -math.pi])))


def value_at_poles(order: int) -> float:
    """SciPy's choice for `polygamma` at negative integers, which is the limit from above."""
    return math.nan if order == 0 else math.inf if order % 2 else -math.inf


@functools.cache
def _series_at_two() -> Any:
    """Taylor's series of gammaln(2 + t) / t, highest power first."""
    powers = np.arange(24, 1, -1)
    return np.append(_zeta(powers, 2) * (-1.0) ** powers / powers, 1 - np.euler_gamma)


def _gammaln_near_zeros(x: NumpyArray) -> Any:
    """Adding 0 mends a -0."""
    offset, series = x - np.rint(x), _series_at_two()
    raised = np.vander(offset, len(series)) @ series * offset
    return raised - np.log1p(offset) * (x < 1.5) + 0


def _gammaln_values(x: NumpyArray) -> Any:
    """SciPy overflows for denormals, and near 1 and 2 its error is small in absolute terms only."""
    result = _gammaln(x)
    if x.dtype != FLOAT64:
        return result
    result = mended(result, np.abs(x) < 1e-300, lambda x: -np.log(np.abs(x)), x)
    return mended(result, np.abs(np.abs(x - 1.5) - 0.5) < 0.4, _gammaln_near_zeros, x)


def _reflected(x: NumpyArray, order: int) -> Any:
    offset = x - np.rint(x)
    cotangent = np.sin(np.pi * (0.5 - np.abs(offset))) / np.sin(np.pi * offset)
    periodic = polynomials.polyval(cotangent, cotangent_slopes(order))
    result = (-1) ** order * _polygamma_values(1 - x, order) - periodic
    if order == 0:  # Near digamma's root, the rounding of 1 - x would show.
        result += (1 - (1 - x) - x) / (0.5 - x)
    return np.where(offset == 0, value_at_poles(order), result)


def _polygamma_values(x: NumpyArray, order: int) -> Any:
    """Below 0 SciPy loses digits near the poles, and its zeta takes a step for each unit."""
    reflects = x < -0.25
    direct = np.where(reflects, 1, x)
    if order == 0:
        result = _digamma(direct)
    else:
        factor = (-1.0) ** (order + 1) * math.factorial(order)
        with np.errstate(over="ignore"):
            result = (factor * _zeta(order + 1, direct.astype(FLOAT64))).astype(x.dtype)
    return mended(result, reflects, functools.partial(_reflected, order=order), x)


polygamma: Elementwise = Elementwise(
    "polygamma",
    _polygamma_values,
    FLOATS,
    lambda t, x, y, order: mul(t, polygamma(x, order=order + 1)),
)
gammaln = smooth("gammaln", _gammaln_values, lambda x, y: polygamma(x, order=0))
gamma = smooth("gamma", from_scipy("gamma"), lambda x, y: mul(y, polygamma(x, order=0)))
