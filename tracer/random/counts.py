"""Poisson counts: by counting arrivals for a low rate, and by rejection for a high one."""

from typing import Any

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, DType
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random.arguments import checked_dtype, checked_key, floats, sample_shape, words_of
from tracer.random.continuous import unit_from_bits
from tracer.random.threefry import Words, child, children
from tracer.scipy.stirling import log_poisson

__all__ = ["poisson"]

_LEAST_FOR_REJECTION = 10
_GREATEST_RATE = 1e20
"""Every count at this rate is beyond every dtype."""

_State = tuple[Words, Array, Array]


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Counts with mean `lam`. They stop at the dtype's greatest; a negative or NaN mean gives -1.

    In an unsigned dtype, that -1 is the greatest value too.
    """
    rate = floats(lam, FLOAT64)
    shape = sample_shape("poisson", shape, lam=rate.shape)
    dtype = checked_dtype("poisson", dtype, "iu")
    return _poisson(checked_key("poisson", key), rate, shape=shape, dtype=dtype)


@compiled
def _poisson(key: Array, rate: Array, *, shape: Shape, dtype: DType) -> Array:
    rate = tnp.minimum(prim.stop_gradient(rate), _GREATEST_RATE)
    high = rate >= _LEAST_FOR_REJECTION
    arrivals = _count_arrivals(words_of(key), tnp.where(high | ~(rate > 0), 0, rate), shape)
    # Low rates take part at this rate, as they do in JAX: the stream depends on the rounds taken.
    accepted = _by_rejection(words_of(key), tnp.where(high, rate, 1e5), tnp.any(high), shape)
    count = tnp.where(high, accepted, arrivals)
    greatest = np.iinfo(dtype).max
    fits = count < float(greatest)
    result = tnp.where(fits, cast(tnp.where(fits, count, 0), dtype), greatest)
    return tnp.where(rate >= 0, result, ~tnp.zeros((), dtype))


def _draw_unit(key: Words, shape: Shape) -> Array:
    """A float64 that begins with the digits of the float32 which JAX draws here."""
    high, low = children(key, shape)
    return unit_from_bits(Words(high ^ low, low).joined())


def _count_arrivals(key: Words, rate: Array, shape: Shape) -> Array:
    """Knuth's method: how many uniform factors keep a product above exp(-rate)."""
    limit = tnp.exp(-rate)

    def step(state: _State) -> _State:
        key, count, product = state
        product = product * _draw_unit(child(key, 1), shape)
        return child(key, 0), tnp.where(product > limit, count + 1, count), product

    start = (key, tnp.zeros(shape, tnp.int32), tnp.ones(shape, FLOAT64))
    _, count, _ = lax.while_loop(lambda state: tnp.any(state[2] > limit), step, start)
    return cast(count, FLOAT64)


def _by_rejection(key: Words, rate: Array, needed: Array, shape: Shape) -> Array:
    """Algorithm PTRS of Hoermann's "The transformed rejection method for generating Poisson
    random variables", with its names and constants.
    """
    b = 0.931 + 2.53 * tnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)
    v_r = 0.9277 - 3.6224 / (b - 2)

    def attempt(state: _State) -> _State:
        key, count, waiting = state
        u, v = _draw_unit(child(key, 1), shape) - 0.5, _draw_unit(child(key, 2), shape)
        u_s = 0.5 - tnp.abs(u)
        k = tnp.floor((2 * a / u_s + b) * u + rate + 0.43)
        surely = (u_s >= 0.07) & (v <= v_r)
        never = (k < 0) | ((u_s < 0.013) & (v > u_s))
        under = tnp.log(v * inverse_alpha / (a / (u_s * u_s) + b)) <= log_poisson(k, rate)
        accepted = surely | (~never & under)
        return child(key, 0), tnp.where(accepted, k, count), waiting & ~accepted

    start = (key, tnp.zeros(shape, FLOAT64), prim.broadcast_to(needed, shape))
    count: Array = lax.while_loop(lambda state: tnp.any(state[2]), attempt, start)[1]
    return count
