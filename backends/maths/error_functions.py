"""The complementary error function, the normal distribution function, and the inverses."""

import math

from tracer.core.dtypes import FLOAT32
from tracer.primitives.error_functions import GAUSSIAN_REACH, ROOT_HALF

from ..builder import Kernel
from ..kernel import Value
from .exponential import exp_of_negative, exp_of_sum
from .floats import at_most, choose, fraction, two_product
from .logarithm import log
from .rare import mend
from .special_coefficients import ERFCX, ERFINV_CENTRE, ERFINV_FAR, ERFINV_TAIL

_FAR = 6.05
"""Where `ERFINV_FAR` takes over, which no float64 argument of `erfinv` reaches."""


def gaussian(k: Kernel, x: Value, scale: float) -> Value:
    size = at_most(k, abs(x), GAUSSIAN_REACH)
    exponential = exp_of_negative if scale < 0 else exp_of_sum
    return exponential(k, *two_product(k, size * scale, size))


def _erfcx_of_size(k: Kernel, size: Value) -> Value:
    """It is 1 / (x sqrt(pi)) to the last place well before the polynomials overflow."""
    is_huge = size > (2.0**13 if size.dtype == FLOAT32 else 2.0**28)
    near = fraction(k, size, ERFCX)
    numerator, denominator = choose(k, is_huge, (1 / math.sqrt(math.pi), size), near)
    return numerator / denominator


def erfcx(k: Kernel, x: Value) -> Value:
    mirrored = _erfcx_of_size(k, abs(x))
    return k.select(x < 0, k.fma(gaussian(k, x, 1), 2, -mirrored), mirrored)


def erfc(k: Kernel, x: Value) -> Value:
    tail = _erfcx_of_size(k, abs(x)) * gaussian(k, x, -1)
    return k.select(x < 0, 2 - tail, tail)


def _scaled_normal_tail(k: Kernel, x: Value) -> Value:
    return _erfcx_of_size(k, abs(x) * ROOT_HALF) * 0.5


def ndtr(k: Kernel, x: Value) -> Value:
    tail = _scaled_normal_tail(k, x) * gaussian(k, x, -0.5)
    return k.select(x > 0, 1 - tail, tail)


def log_ndtr(k: Kernel, x: Value) -> Value:
    """One logarithm serves both sides. Above 0 it is that of 1 - tail, whose rounding is undone."""
    scaled = _scaled_normal_tail(k, x)
    tail = scaled * gaussian(k, x, -0.5)
    mass = 1 - tail
    logarithm = log(k, k.select(x > 0, mass, scaled))
    return -(k.select(x > 0, (tail - (1 - mass)) / mass, x * 0.5 * x) - logarithm)


def _erfinv_over_argument(k: Kernel, gap: Value) -> tuple[Value, Value]:
    """erfinv(u) / u, and sqrt(-log(gap)), where `gap` is 1 - u^2."""
    w = -log(k, gap)
    root = k.operate("sqrt", w)
    centre, tail = fraction(k, w, ERFINV_CENTRE), fraction(k, root - 2, ERFINV_TAIL)
    numerator, denominator = choose(k, w < 4, centre, tail)
    ratio = k.select(w < 4, numerator / denominator, root - numerator / denominator)
    return k.select(gap.equals(0), math.inf, ratio), root


def erfinv(k: Kernel, u: Value) -> Value:
    return u * _erfinv_over_argument(k, (1 - u) * (1 + u))[0]


def _far_ratio(k: Kernel, root: Value) -> Value:
    numerator, denominator = fraction(k, root - _FAR, ERFINV_FAR)
    return root - numerator / denominator


def ndtri(k: Kernel, p: Value) -> Value:
    ratio, root = _erfinv_over_argument(k, p * 4 * (1 - p))
    if p.dtype in ERFINV_FAR:
        ratio = mend(k, ratio, (root > _FAR) & (p > 0) & (p < 1), "ndtri", _far_ratio, root)
    return k.fma(p, 2, -1) * ratio * math.sqrt(2)
