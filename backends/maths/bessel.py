"""The modified Bessel functions of orders 0 and 1, times exp(-|x|)."""

import math

from ..builder import Kernel
from ..kernel import Value
from .floats import at_most, copysign, correction
from .special_coefficients import I0, I1, Ratios


def _root(k: Kernel, size: Value, start: float, ratios: Ratios) -> Value:
    """sqrt(start + 2 pi size + R(size)), by way of a sixteenth of that sum, which stays finite."""
    total = k.fma(size, math.pi / 8, correction(k, size, ratios) * 0.0625) + start / 16
    return k.operate("sqrt", total) * 4


def i0e(k: Kernel, x: Value) -> Value:
    return 1 / _root(k, abs(x), 1, I0)


def i1e(k: Kernel, x: Value) -> Value:
    size, root = at_most(k, abs(x), 2.0**56), _root(k, abs(x), 4, I1)
    return copysign(k, size / k.fma(size, root, root), x)
