"""Polynomials as vectors of coefficients, the highest power first."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.control_flow.api import scan
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, FLOAT64, complex_of, doubled, real_of
from tracer.core.errors import ShapeError
from tracer.core.graph import turns
from tracer.numpy.arguments import checked_shape, require_axes, vector
from tracer.numpy.creation import arange, eye, ones_like, vander
from tracer.numpy.elementwise import add, sqrt, square, subtract
from tracer.numpy.linalg import eigvals, inv, lstsq
from tracer.numpy.manipulation import concatenate, transpose, with_axes
from tracer.numpy.promotion import (
    ArrayLike,
    as_inexact,
    cast,
    is_wide,
    operand,
    owned,
    promote,
    promote_exactly,
    promoted_type,
)
from tracer.numpy.rearranging import roll, trim_zeros
from tracer.numpy.reductions import argmax, sum
from tracer.numpy.signals import convolve
from tracer.numpy.sorting import argsort
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "poly",
    "polyadd",
    "polyder",
    "polydiv",
    "polyfit",
    "polyint",
    "polymul",
    "polysub",
    "polyval",
    "roots",
]


# So many steps of Horner's rule are written out, and so fused into one pass over the points.
_UNROLLED = 32


@at_once(np.polyval, 2, ANY)
def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """Return the polynomial `p` at each `x`, by Horner's rule."""
    # The terms of a polynomial in wide points, such as Unix times, cancel.
    coefficients, points = (promote_exactly if is_wide(operand(x, borrow=True)) else promote)(p, x)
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
    return cast(total, *promoted_type(p, x))


def _coefficients(name: str, p: ArrayLike) -> Array:
    return vector(name, with_axes(p, 1), " of coefficients")


def _aligned(name: str, *polynomials: ArrayLike) -> list[Array]:
    vectors = [_coefficients(name, p) for p in polynomials]
    return [prim.pad(x, [max(map(len, vectors)) - len(x)], [0]) for x in vectors]


@at_once(np.polyadd, 2, when=lambda a1, a2: a1.ndim < 2 and a2.ndim < 2)
def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Return the sum of two polynomials."""
    return add(*_aligned("polyadd", a1, a2))


@at_once(np.polysub, 2, when=lambda a1, a2: a1.ndim < 2 and a2.ndim < 2)
def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Return the difference of two polynomials."""
    return subtract(*_aligned("polysub", a1, a2))


def polymul(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Return the product of two polynomials. Leading zeros stay, since no value may fix a shape."""
    factors = (_coefficients("polymul", p) for p in (a1, a2))
    first, second = (x if x.size else prim.pad(x, [1], [0]) for x in factors)
    return convolve(first, second)


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """Return the quotient and the remainder, which has the size of `u` unless it is trimmed."""
    top, bottom = (_coefficients("polydiv", p) for p in promote(u, v, inexact=True))
    count = len(top) - len(bottom) + 1
    if count < 1:
        return top[:1] * 0, trim_zeros(top, "f") if trim_leading_zeros else owned(top)

    def step(window: Array, following: Array) -> tuple[Array, Array]:
        window = concatenate([window, following[None]])
        factor = window[0] / bottom[0]
        return (window - factor * bottom)[1:], factor

    rest, quotient = scan(step, top[:-count], top[-count:])
    rest = prim.pad(rest, [count], [0])
    return quotient, trim_zeros(rest, "f") if trim_leading_zeros else rest


def poly(seq_of_zeros: ArrayLike) -> Array:
    """Return the monic polynomial with these roots, or a matrix's characteristic polynomial."""
    x = with_axes(as_inexact(seq_of_zeros), 1)
    zeros = eigvals(x) if x.ndim == 2 else vector("poly", x, " of roots, or a matrix")
    start = prim.pad(ones_like(zeros, shape=1), [0], [len(zeros)])
    product: Array = scan(lambda p, zero: (p - zero * roll(p, 1), None), start, zeros)[0]
    return product


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """Return the complex roots. Without `strip_zeros` it can be jitted, and ends in a NaN for
    each leading zero.
    """
    x = _coefficients("roots", as_inexact(p))
    x = trim_zeros(x, "f") if strip_zeros else x
    if (count := len(x) - 1) < 1:
        return cast(x[:0], complex_of(x.dtype), x.weak)
    # Leading zeros become trailing ones, whose roots are exactly 0.
    leading = argmax(x != 0)
    x = roll(x, -leading)
    companion = concatenate(
        [-x[None, 1:] / x[0], eye(count - 1, count, dtype=x.dtype).with_weak(x.weak)]
    )
    found = eigvals(companion)
    return prim.select(
        arange(count) < count - leading, found[argsort(found == 0, stable=True)], np.nan
    )


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """Differentiate a polynomial `m` times."""
    x, (order,) = _coefficients("polyder", p), checked_shape("polyder", m)
    for _ in turns("polyder", min(order, len(x))):
        x = x[:-1] * arange(len(x) - 1, 0, -1)
    return x


@at_once(lambda p: np.asarray(np.polyint(p), p.dtype))
def polyint(p: ArrayLike, m: int = 1, k: ArrayLike = None) -> Array:
    """Integrate a polynomial `m` times. `k` is one constant, or one for each step."""
    x, (order,) = _coefficients("polyint", p), checked_shape("polyint", m)
    constants = _coefficients("polyint", 0 if k is None else k)
    if len(constants) != 1 and len(constants) < order:
        raise ValueError(f"polyint needs one constant or {order}, got {len(constants)}.")
    for step in turns("polyint", order):
        constant = constants[step % len(constants), None]
        x = concatenate([x / arange(len(x), 0, -1), constant])
    return x


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """Fit a polynomial of degree `deg` to `y`, or to each of its columns, at the points `x`.

    `w` scales each residual. `full` adds the other results of `linalg.lstsq` and `rcond`, and `cov`
    the covariance of the coefficients, which the residuals scale unless it is "unscaled".
    """
    points, targets = promote_exactly(x, y, inexact=True)
    dtype, weak = points.dtype, points.weak
    if rcond is None:
        given = operand(x, borrow=True)
        is_single = real_of(given.dtype) == FLOAT32
        rcond = given.size * float(np.finfo(FLOAT32 if is_single else FLOAT64).eps)
    # As in NumPy, the powers are float64, in which they neither overflow nor lose the points.
    wide, narrow = doubled(dtype), {dtype.kind: dtype, "f": real_of(dtype)}
    results = _fit(cast(points, wide), cast(targets, wide), deg, rcond, full, w, cov)
    return tree.map(
        lambda z: cast(z, narrow[z.dtype.kind], weak) if z.dtype.kind in narrow else z, results
    )


def _fit(
    points: Array, targets: Array, deg: int, rcond: float, full: bool, w: ArrayLike, cov: bool | str
) -> Any:
    """Do the work of `polyfit`, for points and targets of double precision."""
    order = checked_shape("polyfit", deg)[0] + 1
    weights = prim.full(points.shape, 1, FLOAT64) if w is None else operand(w)
    if not (
        points.size and points.shape == weights.shape == targets.shape[:1] and targets.ndim < 3
    ):
        raise ShapeError(
            "polyfit needs a vector of points, with a value or a row of them and a weight for "
            f"each, got {points.type}, {targets.type} and {weights.type}."
        )
    weights = cast(weights, FLOAT64)
    powers = vander(points, order) * weights[:, None]
    # Columns of one length are far better conditioned.
    lengths = sqrt(sum(square(abs(powers)), 0))
    powers = powers / lengths
    scaled, residuals, *others = lstsq(powers, transpose(transpose(targets) * weights), rcond)
    coefficients = transpose(transpose(scaled) / lengths)
    if full:
        return coefficients, residuals, *others, operand(rcond)
    if not cov:
        return coefficients

    covariance = inv(transpose(powers) @ powers) / (lengths[:, None] * lengths)
    if cov == "unscaled":
        residuals = prim.full((1,), 1, FLOAT64)
    elif len(points) > order:
        residuals = residuals / (len(points) - order)
    else:
        raise ValueError(f"polyfit needs more than {order} points for `cov`, got {len(points)}.")
    covariances = covariance[..., None] * residuals
    return coefficients, covariances[..., 0] if targets.ndim == 1 else covariances
