"""The modified Bessel functions of orders 0 and 1, times exp(-|x|)."""

from ..builder import Kernel
from ..kernel import Value
from .coefficients import Coefficients
from .exponential import exp_of_negative
from .floats import copysign, polynomial
from .special_coefficients import I0_FAR, I0_NEAR, I1_FAR, I1_NEAR


def _scaled(k: Kernel, size: Value, unscaled: Value, far: Coefficients) -> Value:
    large = polynomial(k, 1 / size, far[size.dtype]) / k.operate("sqrt", size)
    return k.select(size > 8, large, unscaled * exp_of_negative(k, -size))


def i0e(k: Kernel, x: Value) -> Value:
    return _scaled(k, abs(x), polynomial(k, x * x, I0_NEAR[x.dtype]), I0_FAR)


def i1e(k: Kernel, x: Value) -> Value:
    unscaled = polynomial(k, x * x, I1_NEAR[x.dtype]) * abs(x)
    return copysign(k, _scaled(k, abs(x), unscaled, I1_FAR), x)
