"""The complementary error function, the normal distribution function, and the inverses."""

import math
from fractions import Fraction

import numpy as np

from tracer.primitives.special import GAUSSIAN_REACH, ROOT_HALF

from ..builder import Kernel
from ..kernel_ir import Value
from .exponential import exp_of_sum, exp_over
from .floats import (
    LAYOUTS,
    LN2,
    at_most,
    choose,
    correction,
    fraction,
    mend,
    parts,
    rational,
    two_product,
)
from .logarithm import log
from .special_coefficients import ERFCX, ERFINV_CENTRE, ERFINV_FAR, ERFINV_TAIL

_ROOT_TWO = Fraction("1.414213562373095048801688724209698078570")
_QUARTER_SLOPES = {1: (0.5, -0.056886537273620996), ROOT_HALF: (0.25, 0.06332853432887506)}
"""sqrt(pi) / 4 times each scale, as a power of two, whose products are exact, and the rest."""
_CENTRE = 6.25
"""Where `ERFINV_TAIL` takes over, which one uniform argument in a thousand reaches."""
_FAR = 6.05
"""Where `ERFINV_FAR` takes over, which no float64 argument of `erfinv` reaches."""


def gaussian(k: Kernel, x: Value, scale: float) -> Value:
    size = at_most(k, abs(x), GAUSSIAN_REACH)
    return exp_of_sum(k, *two_product(k, size * scale, size))


def _quarter_over_erfcx(k: Kernel, size: Value, scale: float = 1) -> Value:
    """1 / (4 erfcx(size scale)), which is finite for any size."""
    rest = correction(k, size if scale == 1 else size * scale, ERFCX) * 0.25
    high, low = _QUARTER_SLOPES[scale]
    finite = at_most(k, size, float(np.finfo(size.dtype).max))
    return k.fma(size, high, k.fma(finite, low, rest)) + 0.25


def erfcx(k: Kernel, x: Value) -> Value:
    mirrored = 0.25 / _quarter_over_erfcx(k, abs(x))
    return k.select(x < 0, k.fma(gaussian(k, x, 1), 2, -mirrored), mirrored)


def _tail(k: Kernel, x: Value, scale: float, shares: int) -> Value:
    """erfc(|x| scale) / shares, where the square of `scale` is 1 or 1/2."""
    layout, factor = LAYOUTS[x.dtype], round(2 * scale * scale) / 2
    size = at_most(k, abs(x), math.sqrt((layout.bias + layout.digits) * LN2 / factor))
    rest = rational(k, size * scale, ERFCX)
    high, low = _QUARTER_SLOPES[scale]
    divisor = k.fma(k.fma(size, 4 * high, k.fma(size, 4 * low, rest)), shares, shares)
    return exp_over(k, *two_product(k, size * -factor, size), divisor)


def erfc(k: Kernel, x: Value) -> Value:
    tail = _tail(k, x, 1, 1)
    return k.select(x < 0, 2 - tail, tail)


def _normal_tail(k: Kernel, x: Value) -> Value:
    return _tail(k, x, ROOT_HALF, 2)


def ndtr(k: Kernel, x: Value) -> Value:
    tail = _normal_tail(k, x)
    return k.select(x > 0, 1 - tail, tail)


def log_ndtr(k: Kernel, x: Value) -> Value:
    """One logarithm serves both sides. Above 0 it is that of 1 - tail, whose rounding is undone."""
    tail = _normal_tail(k, x)
    mass = 1 - tail
    logarithm = log(k, k.select(x > 0, mass, _quarter_over_erfcx(k, abs(x), ROOT_HALF) * 8))
    return -k.select(x > 0, (tail - (1 - mass)) / mass - logarithm, x * 0.5 * x + logarithm)


def _erfinv_over_argument(k: Kernel, gap: Value) -> Value:
    """erfinv(u) / u, where `gap` is 1 - u^2."""
    w = -log(k, gap)
    centre = k.fma(w, 0.25, rational(k, w, ERFINV_CENTRE)) + 0.875
    return mend(k, centre, w > _CENTRE, "erfinv", _tail_ratio, w, together=8)


def _tail_ratio(k: Kernel, w: Value) -> Value:
    root = k.operate("sqrt", w)
    terms = fraction(k, root - 2, ERFINV_TAIL)
    if w.dtype in ERFINV_FAR:
        terms = choose(k, root > _FAR, fraction(k, root - _FAR, ERFINV_FAR), terms)
    return k.select(w < math.inf, root - terms[0] / terms[1], w)


def erfinv(k: Kernel, u: Value) -> Value:
    return u * _erfinv_over_argument(k, (1 - u) * (1 + u))


def erfcinv(k: Kernel, x: Value) -> Value:
    return (1 - x) * _erfinv_over_argument(k, x * (2 - x))


def ndtri(k: Kernel, p: Value) -> Value:
    digits = LAYOUTS[p.dtype].digits
    root, root_low = parts(_ROOT_TWO, digits, digits)
    z = 0 - erfcinv(k, p + p)
    return k.select(abs(z) < math.inf, k.fma(z, root, z * root_low), z)
