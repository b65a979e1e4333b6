"""What NumPy's functions of complex numbers come to for real ones."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.eager.fast_path import at_once
from tracer.numpy.creation import full_like, zeros_like
from tracer.numpy.promotion import ArrayLike, as_float, operand
from tracer.primitives.type_rules import ANY

__all__ = [
    "angle", "conj", "conjugate", "imag", "iscomplex", "iscomplexobj", "isreal", "isrealobj",
    "isscalar", "real",
]  # fmt: skip


def real(val: ArrayLike) -> Array:
    """`val` itself."""
    return operand(val)


def imag(val: ArrayLike) -> Array:
    """Zeros."""
    return zeros_like(val)


def angle(z: ArrayLike, deg: bool = False) -> Array:
    """0 where `z` is positive, and half a turn where it is negative."""
    radians = prim.atan2(0.0, prim.stop_gradient(as_float(z)))
    return prim.mul(radians, 180 / math.pi) if deg else radians


@at_once(lambda x: np.ones(x.shape, bool), kinds=ANY)
def isreal(x: ArrayLike) -> Array:
    """True everywhere."""
    return full_like(x, True, bool)


@at_once(lambda x: np.zeros(x.shape, bool), kinds=ANY)
def iscomplex(x: ArrayLike) -> Array:
    """False everywhere."""
    return full_like(x, False, bool)


def iscomplexobj(x: Any) -> bool:
    """Whether `x` has a complex dtype, which no `Array` has."""
    if isinstance(x, list | tuple):
        return any(map(iscomplexobj, x))
    return not isinstance(x, Array) and bool(np.iscomplexobj(x))


def isrealobj(x: Any) -> bool:
    """Whether `x` has no complex dtype."""
    return not iscomplexobj(x)


def isscalar(element: Any) -> bool:
    """Whether `element` is a number, or an `Array` with no axes, which stands for one."""
    return element.ndim == 0 if isinstance(element, Array) else np.isscalar(element)


conj = conjugate = real
