"""What the special functions share: SciPy's values, polynomials, and Stirling's series."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64, DType
from tracer.core.graph import NumpyArray
from tracer.core.locking import imported
from tracer.primitives.elementwise import add, mul

STIRLING_FROM = 8
"""From here on, `stirling_terms` reach the precision of their dtype."""


@functools.cache
def _scipy_function(name: str) -> Any:
    # SciPy takes longer to import than all of tracer.
    return getattr(imported("scipy.special"), name)


def from_scipy(name: str) -> Callable[..., Any]:
    """A function of `scipy.special`, which is loaded by the first call."""
    return lambda *operands: _scipy_function(name)(*operands)


def odd_from_scipy(name: str) -> Callable[..., Any]:
    """For a function with the sign of its argument, which SciPy drops from -0."""
    return lambda x: np.copysign(_scipy_function(name)(x), x)


def mended(
    result: NumpyArray, wrong: NumpyArray, compute: Callable[[NumpyArray], Any], x: NumpyArray
) -> NumpyArray:
    """SciPy's `result`, with `compute` of `x` as float64 where it is `wrong`."""
    if np.count_nonzero(wrong):
        result = np.asarray(result)
        with np.errstate(all="ignore"):
            result[wrong] = compute(np.asarray(x)[wrong].astype(FLOAT64, copy=False))
    return result


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """Horner's rule, for two or more coefficients. The lowest power comes first."""
    total = mul(x, coefficients[-1])
    for coefficient in reversed(coefficients[1:-1]):
        total = mul(add(total, coefficient), x)
    return add(total, coefficients[0])


@functools.cache
def bernoulli(n: int) -> Fraction:
    earlier = sum(math.comb(n + 1, j) * bernoulli(j) for j in range(n))
    return -Fraction(earlier) / (n + 1) if n else Fraction(1)


@functools.cache
def stirling_terms(dtype: DType, order: int = 0, count: int | None = None) -> list[float]:
    """The P for which P(1 / x^2) / x^(order + 1) is the size of this derivative of Stirling's
    error, which is gammaln(x) - (x - 1/2) log(x) + x - log(2 pi) / 2."""
    count = count or (3 if dtype == FLOAT32 else 9)
    return [
        float(bernoulli(n) * math.factorial(n + order - 2) / math.factorial(n))
        for n in range(2, 2 * count + 1, 2)
    ]
