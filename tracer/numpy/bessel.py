"""The modified Bessel functions. NumPy has that of order 0, and `scipy.special` both."""

import math

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.custom import custom_jvp
from tracer.core.array import Array
from tracer.numpy.promotion import ArrayLike, as_float

__all__ = ["i0"]

_HEADROOM = 8
"""Its exponential is close to a float of either width."""


@np.errstate(all="ignore")
def _unscaled(scaled: Array, x: Array) -> Array:
    """In two steps near the end, since exp(|x|) overflows before the product does."""
    size = prim.abs(x)
    is_huge = size > math.floor(math.log(np.finfo(x.dtype).max))
    product = scaled * prim.exp(prim.select(is_huge, size - _HEADROOM, size))
    return prim.select(is_huge, product * math.exp(_HEADROOM), product)


@custom_jvp
def _i0(x: Array) -> Array:
    return _unscaled(prim.i0e(x), x)


# The product rule would cancel near 0.
_i0.defjvps(lambda tangent, result, x: tangent * i1(x))


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    result: Array = _i0(as_float(x))
    return result


def i1(x: Array) -> Array:
    return _unscaled(prim.i1e(x), x)
