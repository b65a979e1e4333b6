"""Polynomials as vectors of coefficients, the highest power first."""

import numpy as np

from tracer import primitives as prim
from tracer.control.loops import scan
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import checked_shape, require_axes
from tracer.numpy.creation import arange
from tracer.numpy.eager import at_once
from tracer.numpy.elementwise import add, subtract
from tracer.numpy.joining import concatenate
from tracer.numpy.promotion import ArrayLike, promote_pair
from tracer.numpy.shapes import with_axes
from tracer.numpy.signals import convolve
from tracer.primitives.checks import ANY

__all__ = ["polyadd", "polyder", "polyint", "polymul", "polysub", "polyval"]

# So many steps of Horner's rule are written out, and so fused into one pass over the points.
_UNROLLED = 32


@at_once(np.polyval, 2, ANY)
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """The polynomial `p` at each `x`, by Horner's rule."""
    coefficients, points = promote_pair(p, x)
    require_axes("polyval", coefficients, 1)

    def steps(total: Array, run: Array) -> tuple[Array, None]:
        for index in range(len(run)):
            total = total * points + run[index]
        return total, None

    shape = np.broadcast_shapes(points.shape, coefficients.shape[1:])
    zero = prim.full(shape, 0, points.dtype).with_weak(points.weak and coefficients.weak)
    count, first = divmod(len(coefficients), _UNROLLED)
    total = steps(zero, coefficients[:first])[0]
    if count:
        runs = prim.reshape(coefficients[first:], (count, _UNROLLED, *coefficients.shape[1:]))
        total = scan(steps, total, runs)[0]
    return total


def _coefficients(name: str, p: ArrayLike) -> Array:
    x = with_axes(p, 1)
    if x.ndim > 1:
        raise ShapeError(f"{name} needs a vector of coefficients, got {x.type}.")
    return x


def _aligned(name: str, *polynomials: ArrayLike) -> list[Array]:
    vectors = [_coefficients(name, p) for p in polynomials]
    return [prim.pad(x, [max(map(len, vectors)) - len(x)], [0]) for x in vectors]


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials."""
    return add(*_aligned("polyadd", a1, a2))


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The difference of two polynomials."""
    return subtract(*_aligned("polysub", a1, a2))


def polymul(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The product of two polynomials. Leading zeros stay, since no value may fix a shape."""
    factors = (_coefficients("polymul", p) for p in (a1, a2))
    return convolve(*[x if x.size else prim.pad(x, [1], [0]) for x in factors])


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """Derivative number `m` of a polynomial."""
    x, (order,) = _coefficients("polyder", p), checked_shape("polyder", m)
    for _ in range(order):
        x = x[:-1] * arange(len(x) - 1, 0, -1)
    return x


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Array:
    """Antiderivative number `m` of a polynomial. `k` is one constant, or one for each step."""
    x, (order,) = _coefficients("polyint", p), checked_shape("polyint", m)
    constants = _coefficients("polyint", 0 if k is None else k)
    if len(constants) != 1 and len(constants) < order:
        raise ValueError(f"polyint needs one constant or {order}, got {len(constants)}.")
    for step in range(order):
        constant = constants[step % len(constants), None]
        x = concatenate([x / arange(len(x), 0, -1), constant])
    return x
