"""Special functions in the precision of their argument, since no library's take long doubles.

They are slow sums, which share no code or fitted coefficients with tracer's own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special
from numpy.typing import NDArray

__all__ = [
    "digamma", "erfc", "erfcinv", "erfcx", "erfinv", "gamma", "gammaln", "gaussian", "i0e", "i1e",
    "log_ndtr", "log_ratio", "logit", "ndtr", "ndtri", "trigamma", "xlog1py", "xlogy",
]  # fmt: skip

Numbers = NDArray[Any]

_BERNOULLI = {2: (1, 6), 4: (-1, 30), 6: (1, 42), 8: (-1, 30), 10: (5, 66), 12: (-691, 2730)}
_STEPS = 40
"""So far up, those terms of Stirling's series reach the precision of a long double."""
_ROOT = (1.4616321449683622, 9.549995429965697e-17)
"""Where digamma is 0, as a sum."""


def _pi(like: Numbers) -> Any:
    return 4 * np.arctan(like.dtype.type(1))


def erf(x: Numbers) -> Numbers:
    """From a series of positive terms."""
    x = np.clip(x, -7, 7)
    x, tiny = np.where(abs(x) < 1e-12, 0, x), np.where(abs(x) < 1e-12, x, 0)
    total, ratio = np.ones_like(x), 2 * x * x
    for odd in range(301, 1, -2):
        total = 1 + total * ratio / odd
    return np.where(x == 0, tiny, x * total * np.exp(-x * x)) * 2 / np.sqrt(_pi(x))


def gaussian(x: Numbers, scale: float = -0.5) -> Numbers:
    x = np.clip(x, -99, 99)
    high = np.round(x * 1024) / 1024
    return np.exp(scale * high * high) * np.exp(scale * (x - high) * (x + high))


def erfcx(x: Numbers) -> Numbers:
    """From Laplace's continued fraction, where that converges."""
    size = fraction = np.maximum(abs(x), 1)
    for n in range(300, 0, -1):
        fraction = size + n / 2 / fraction
    far = 1 / fraction / np.sqrt(_pi(x))
    far = np.where(x < 0, 2 * gaussian(x, 1) - far, far)
    return np.where(abs(x) < 1, (1 - erf(np.clip(x, -1, 1))) * gaussian(x, 1), far)


def erfc(x: Numbers) -> Numbers:
    tail = erfcx(abs(x)) * gaussian(x, -1)
    return np.where(x < 0, 2 - tail, tail)


def _scaled_tail(x: Numbers) -> Numbers:
    return erfcx(abs(x) / np.sqrt(x.dtype.type(2))) / 2


def ndtr(x: Numbers) -> Numbers:
    tail = _scaled_tail(x) * gaussian(x, -0.5)
    return np.where(x > 0, 1 - tail, tail)


def log_ndtr(x: Numbers) -> Numbers:
    return np.where(x > 0, np.log1p(-ndtr(-x)), np.log(_scaled_tail(x)) - x * x / 2)


def _inverse(guess: Numbers, centre: Numbers, tail: Numbers) -> Numbers:
    """A step of Newton's method towards erf(y) = centre, where `tail` is 1 - |centre|."""
    y = abs(guess).astype(centre.dtype)
    excess = np.where(tail < 0.5, tail - erfc(y), erf(y) - abs(centre))
    step = excess * np.sqrt(_pi(y)) / 2 / gaussian(y, -1)
    return np.copysign(np.where(np.isinf(y), y, y - step), centre)


def erfinv(x: Numbers) -> Numbers:
    return _inverse(scipy.special.erfinv(x.astype(float)), x, 1 - abs(x))


def ndtri(p: Numbers) -> Numbers:
    root = np.sqrt(p.dtype.type(2))
    guess = scipy.special.ndtri(p.astype(float)) / root
    return root * _inverse(guess, 2 * p - 1, 2 * np.minimum(p, 1 - p))


def _stirling(x: Numbers, order: int) -> Numbers:
    """The size of this derivative of Stirling's error."""
    return sum(
        top * math.factorial(n + order - 2) / x ** (n + order - 1) / (bottom * math.factorial(n))
        for n, (top, bottom) in _BERNOULLI.items()
    )


def _zeta(power: int, x: Numbers) -> Numbers:
    y = x + _STEPS
    rest = y ** (1 - power) / (power - 1) + y**-power / 2
    rest = rest + _stirling(y, power) / float(math.factorial(power - 1))
    return rest + sum((x + n) ** -power for n in reversed(range(_STEPS)))


def _digamma(x: Numbers) -> Numbers:
    y = x + _STEPS
    plain = np.log(y) - 0.5 / y - _stirling(y, 1) - sum(1 / (x + n) for n in range(_STEPS))
    offset, root = x - _ROOT[0] - _ROOT[1], x.dtype.type(_ROOT[0]) + _ROOT[1]
    near = -sum(_zeta(n + 1, root) * (-offset) ** n for n in range(24, 0, -1))
    return np.where(abs(offset) < 0.2, near, plain)


def _gammaln(x: Numbers) -> Numbers:
    steps = np.clip(np.ceil(24 - x), 0, None)
    y, rising = x + steps, math.prod(np.where(n < steps, x + n, 1) for n in range(24))
    result = (y - 0.5) * (np.log(y) - 1) + (np.log(2 * _pi(x)) - 1) / 2 + _stirling(y, 0)
    result -= np.log(rising)
    for zero in np.array([1, 2], x.dtype):
        near = abs(x - zero) < 0.45
        offset = x[near] - zero
        terms = sum(_zeta(n, zero) * (-offset) ** n / n for n in range(56, 1, -1))
        result[near] = terms + offset * _digamma(np.array([zero]))
    return result


def _sin_pi(x: Numbers) -> Numbers:
    return np.sin(_pi(x) * (x - np.round(x))) * np.where(np.round(x) % 2, -1, 1)


def gammaln(x: Numbers) -> Numbers:
    mirrored = _gammaln(abs(x))
    result = np.where(x < 0, np.log(abs(_pi(x) / x)) - np.log(abs(_sin_pi(x))) - mirrored, mirrored)
    return np.where(np.isinf(x), x, np.where((x < 0) & (x % 1 == 0), np.inf, result))


def gamma(x: Numbers) -> Numbers:
    sign = np.where(x < 0, _sin_pi(x) / abs(_sin_pi(x)), np.copysign(1, x))
    return sign * np.exp(gammaln(x))


def digamma(x: Numbers) -> Numbers:
    cotangent = np.where(x % 1 == 0, np.nan, _sin_pi(0.5 - abs(x % 2)) / _sin_pi(x))
    return np.where(
        x < -0.5, _digamma(1 - x) - _pi(x) * cotangent, np.where(x, _digamma(x), -1 / x)
    )


def trigamma(x: Numbers) -> Numbers:
    return np.where(x < 0, (_pi(x) / _sin_pi(x)) ** 2 - _zeta(2, 1 - x), _zeta(2, x))


def _scaled_bessel(order: int) -> Callable[[Numbers], Numbers]:
    """From the power series, and far out from Hankel's expansion."""

    def function(x: Numbers) -> Numbers:
        size, near, far = abs(x), np.ones_like(x), np.ones_like(x)
        for n in range(70, 0, -1):
            near = 1 + near * size * size / (4 * n * (n + order))
            far = 1 + far * ((2 * n - 1) ** 2 - 4 * order**2) / (8 * n * size)
        near *= (size / 2) ** order * np.exp(-size)
        result = np.where(size < 30, near, far / np.sqrt(2 * _pi(x)) / np.sqrt(size))
        return np.copysign(result, x) if order else result

    return function


def unscaled(scaled: Callable[[Numbers], Numbers]) -> Callable[[Numbers], Numbers]:
    return lambda x: np.where(np.isinf(x), np.nan, scaled(x) * np.exp(abs(x)))


def sinc(x: Numbers) -> Numbers:
    return np.where(x == 0, 1, _sin_pi(x) / _pi(x) / x + 0)


def erfcinv(x: Numbers) -> Numbers:
    tail = np.minimum(x, 2 - x)
    guess = scipy.special.ndtri_exp(np.log(tail / 2).astype(float)) / np.sqrt(2)
    return _inverse(
        np.where(tail > 0.5, scipy.special.erfinv(1 - x.astype(float)), guess), 1 - x, tail
    )


def rel_entr(x: Numbers, y: Numbers) -> Numbers:
    return np.where((x == 0) & ~np.isnan(y), 0, x * log_ratio(x, y))


def logit(p: Numbers) -> Numbers:
    return np.where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p) - np.log1p(-p))


def log_ratio(x: Numbers, y: Numbers) -> Numbers:
    return np.where(abs(x / y - 1) < 0.5, np.log1p((x - y) / y), np.log(x / y))


def xlogy(x: Numbers, y: Numbers) -> Numbers:
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


def xlog1py(x: Numbers, y: Numbers) -> Numbers:
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log1p(y))


i0e, i1e = _scaled_bessel(0), _scaled_bessel(1)
