"""Random booleans and integers in a range."""

from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import UINT32, UINT64, DType
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random.arguments import (
    checked_dtype,
    checked_integers,
    checked_key,
    floats,
    sample_shape,
    words_of,
)
from tracer.random.continuous import draw_unit
from tracer.random.threefry import Words, child, random_bits

__all__ = ["bernoulli", "randint"]

_LOW_HALF = 2**32 - 1


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """True with probability `p`, which is resolved to 2^-52, or to 2^-23 if it is float32."""
    chance = floats(p)
    shape = sample_shape("bernoulli", shape, p=chance.shape)
    return _bernoulli(checked_key("bernoulli", key), chance, shape=shape)


@compiled
def _bernoulli(key: Array, p: Array, *, shape: Shape) -> Array:
    return draw_unit(words_of(key), shape, p.dtype) < p


def randint(
    key: ArrayLike, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None
) -> Array:
    """Uniform integers in [minval, maxval), as far as `dtype` holds those; `minval` if none.

    Twice the dtype's bits are drawn for each, so no value is favoured by more than a part in 2^32.
    """
    dtype = checked_dtype("randint", dtype, "iu")
    low = checked_integers("randint", "minval", minval)
    # The end of uint64's whole range fits no dtype.
    inclusive = type(maxval) is int and maxval == 2**64
    high = checked_integers("randint", "maxval", maxval - 1 if inclusive else maxval)
    shape = sample_shape("randint", shape, minval=low.shape, maxval=high.shape)
    key = checked_key("randint", key)
    return _randint(key, low, high, inclusive=inclusive, shape=shape, dtype=dtype)


@compiled
def _randint(
    key: Array, low: Array, high: Array, *, inclusive: bool, shape: Shape, dtype: DType
) -> Array:
    low, high = low.with_weak(False), high.with_weak(False)  # A weak uint64 meets ints as a float.
    first, end = _clipped(low, dtype), _clipped(high, dtype)
    last = end
    if not inclusive:
        last = tnp.where(high > np.iinfo(dtype).max, end, tnp.where(end > first, end - 1, first))
    start = cast(first, UINT64)
    greatest = cast(last, UINT64) - start
    draw = _draw_wide if dtype.itemsize == 8 else _draw_narrow
    return cast(start + draw(words_of(key), shape, greatest), dtype)


def _clipped(x: Array, dtype: DType) -> Array:
    own, wanted = np.iinfo(x.dtype), np.iinfo(dtype)
    return cast(tnp.clip(x, max(own.min, wanted.min), min(own.max, wanted.max)), dtype)


def _two_draws(key: Words, shape: Shape, dtype: DType) -> list[Array]:
    return [random_bits(child(key, number), shape, dtype) for number in (0, 1)]


def _draw_narrow(key: Words, shape: Shape, greatest: Array) -> Array:
    """Integers from 0 to `greatest`, which is below 2^32."""
    return Words(*_two_draws(key, shape, UINT32)).joined() % (greatest + 1)


def _draw_wide(key: Words, shape: Shape, greatest: Array) -> Array:
    """Integers from 0 to any `greatest`, from 128 bits.

    A span of up to 2^32 takes their remainder, as JAX does. That would overflow for a longer one,
    which is multiplied by them as by a fraction.
    """
    high, low = _two_draws(key, shape, UINT64)
    span = greatest + 1
    short = tnp.minimum(greatest, _LOW_HALF) + 1
    radix = -short % short  # which is 2^64 % short
    remainder = (high % short * radix + low % short) % short

    middle = high * span
    carry = prim.convert(middle + _multiply_high(low, span) < middle, UINT64)
    scaled = tnp.where(tnp.equal(span, 0), high, _multiply_high(high, span) + carry)
    return tnp.where(greatest <= _LOW_HALF, remainder, scaled)


def _multiply_high(a: Array, b: Array) -> Array:
    """The upper 64 bits of a product."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_HALF, b >> 32, b & _LOW_HALF
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & _LOW_HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)
