"""The inverses of sine, cosine and tangent."""

import math

import numpy as np

from ..builder import Kernel
from ..kernel import Value
from .coefficients import ASIN, ATAN
from .floats import LAYOUTS, at_least, at_most, bits, copysign, odd_series, polynomial
from .trigonometric import half_pi_parts


def _fold(k: Kernel, x: Value) -> tuple[Value, Value, Value]:
    """Whether |x| > 1/2, and a sine of at most 1/2 with its square.

    The sine is |x|, or else that of half the angle acos(|x|).
    """
    size = abs(x)
    steep = size > 0.5
    square = k.select(steep, k.fma(size, -0.5, 0.5), x * x)
    return steep, k.select(steep, k.operate("sqrt", square), size), square


def asin(k: Kernel, x: Value) -> Value:
    steep, sine, square = _fold(k, x)
    digits = LAYOUTS[x.dtype].digits
    half_pi, half_pi_low = half_pi_parts(digits, digits)
    excess = polynomial(k, square, ASIN[x.dtype]) * square
    # Half of pi/2 cancels, so the large terms meet before anything is rounded.
    complement = k.fma(sine, -2, half_pi) + k.fma(sine * -2, excess, half_pi_low)
    return copysign(k, k.select(steep, complement, k.fma(excess, sine, sine)), x)


def acos(k: Kernel, x: Value) -> Value:
    steep, sine, square = _fold(k, x)
    angle = odd_series(k, sine, square, ASIN[x.dtype])
    doubled = k.select(x < 0, k.fma(angle, -2, math.pi), angle + angle)
    return k.select(steep, doubled, math.pi / 2 - copysign(k, angle, x))


def _first_quadrant(k: Kernel, ratio: Value, steep: Value) -> Value:
    """atan(ratio), or atan(1 / ratio) where `steep`. The ratio is from 0 to 1."""
    angle = odd_series(k, ratio, ratio * ratio, ATAN[ratio.dtype])
    return k.select(steep, math.pi / 2 - angle, angle)


def atan(k: Kernel, x: Value) -> Value:
    size = abs(x)
    return copysign(k, _first_quadrant(k, at_most(k, size, 1) / at_least(k, size, 1), size > 1), x)


def atan2(k: Kernel, y: Value, x: Value) -> Value:
    rise, run = abs(y), abs(x)
    steep = rise > run
    ratio = k.select(steep, run, rise) / k.select(steep, rise, run)
    # Two zeros lie on the axis, and two infinities on the diagonal.
    ratio = k.select(rise.equals(run), k.convert(rise > 0, x.dtype), ratio)
    angle = _first_quadrant(k, ratio, steep)
    leftward = k.bitcast(bits(k, x), np.dtype(f"i{x.dtype.itemsize}")) < 0  # as -0.0 is
    return copysign(k, k.select(leftward, math.pi - angle, angle), y)
