"""Samplers that count the outcomes of independent trials."""

import math
from typing import Any

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, DType
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike, require_axes
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random.continuous import draw_unit
from tracer.random.keys import Words, checked_dtype, checked_key, floats, sample_shape
from tracer.scipy.special.basic import log_binomial

__all__ = ["binomial", "geometric", "multinomial"]

_MOST_FOR_WAITING = 10
"""Up to this mean, a binomial count comes from the waits between its successes."""


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Draw the number of trials up to the first success, or the dtype's greatest if that is less.

    A `p` that is no probability gives 0.
    """
    chance, dtype = floats(p), checked_dtype("geometric", dtype, "iu")
    shape = sample_shape("geometric", shape, p=chance.shape)
    return _geometric(checked_key("geometric", key), chance, shape=shape, dtype=dtype)


@compiled
def _geometric(key: Array, p: Array, *, shape: Shape, dtype: DType) -> Array:
    p, greatest = prim.stop_gradient(p), np.iinfo(dtype).max
    unit = tnp.maximum(draw_unit(Words.of(key), shape, p.dtype), float(np.finfo(p.dtype).epsneg))
    count = tnp.where((p >= 0) & (p <= 1), tnp.floor(tnp.log(unit) / -abs(tnp.log1p(-p))) + 1, 0)
    fits = count < float(greatest)
    return tnp.where(fits, cast(tnp.where(fits, count, 0), dtype), greatest)


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Draw the number of successes in `n` trials, as a float. Parameters out of range give NaN."""
    count, chance = floats(n, FLOAT64), floats(p, FLOAT64)
    shape = sample_shape("binomial", shape, n=count.shape, p=chance.shape)
    key, dtype = checked_key("binomial", key), checked_dtype("binomial", dtype)
    return cast(_binomial(key, count, chance, shape=shape), dtype)


@compiled
def _binomial(key: Array, n: Array, p: Array, *, shape: Shape) -> Array:
    n, p = tnp.floor(prim.stop_gradient(n)), prim.stop_gradient(p)
    q = tnp.minimum(p, 1 - p)
    is_valid = (n >= 0) & (n < math.inf) & (q >= 0)
    is_many, is_few = (
        is_valid & (n * q > _MOST_FOR_WAITING),
        is_valid & (n * q <= _MOST_FOR_WAITING),
    )
    few = _by_waiting(
        Words.of(key), tnp.where(is_few & (q > 0), n, 0), tnp.where(q > 0, q, 0.5), shape
    )
    # The others take part with these parameters, as in JAX: the stream depends on the rounds taken.
    trials, chance = tnp.where(is_many, n, 1e4), tnp.where(is_many, q, 0.5)
    many = _by_rejection(Words.of(key), trials, chance, tnp.any(is_many), shape)
    count = tnp.where(is_many, many, few)
    return tnp.where(is_valid, tnp.where(p < 0.5, count, n - count), math.nan)


def _by_waiting(key: Words, n: Array, p: Array, shape: Shape) -> Array:
    """Count how many geometric waits fit into `n` trials."""

    def step(state: Any) -> Any:
        key, count, used = state
        wait = tnp.ceil(tnp.log(draw_unit(key.child(0), shape, FLOAT64)) / tnp.log1p(-p))
        return key.child(1), tnp.where(used + wait <= n, count + 1, count), used + wait

    start = key, tnp.zeros(shape, FLOAT64), tnp.zeros(shape, FLOAT64)
    count: Array = lax.while_loop(lambda state: tnp.any(state[2] < n), step, start)[1]
    return count


def _by_rejection(key: Words, n: Array, p: Array, needed: Array, shape: Shape) -> Array:
    """Draw by algorithm BTRS of Hoermann's "The generation of binomial random variates", with its
    names and constants.
    """
    spread = tnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a, alpha = -0.0873 + 0.0248 * b + 0.01 * p, (2.83 + 5.1 / b) * spread
    mode = tnp.floor((n + 1) * p)
    peak = log_binomial(mode, n - mode, p)

    def attempt(state: Any) -> Any:
        key, count, waiting = state
        u, v = (
            draw_unit(key.child(1), shape, FLOAT64) - 0.5,
            draw_unit(key.child(2), shape, FLOAT64),
        )
        u_s = 0.5 - abs(u)
        k = tnp.floor((2 * a / u_s + b) * u + n * p + 0.5)
        surely = (u_s >= 0.07) & (v <= 0.92 - 4.2 / b)
        under = tnp.log(v * alpha / (a / (u_s * u_s) + b)) <= log_binomial(k, n - k, p) - peak
        accepted = surely | ((k >= 0) & (k <= n) & under)
        return key.child(0), tnp.where(accepted, k, count), waiting & ~accepted

    start = key, tnp.zeros(shape, FLOAT64), prim.broadcast_to(needed, shape)
    count: Array = lax.while_loop(lambda state: tnp.any(state[2]), attempt, start)[1]
    return count


def multinomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, *, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Share out `n` trials among the outcomes along the last axis of `p`, and of `shape`."""
    count, chances = floats(n, FLOAT64), floats(p, FLOAT64)
    require_axes("multinomial", chances, 1)
    shape = sample_shape("multinomial", shape, n=(*count.shape, 1), p=chances.shape)
    key, dtype = checked_key("multinomial", key), checked_dtype("multinomial", dtype)
    return cast(_multinomial(key, count, chances, shape=shape), dtype)


@compiled
def _multinomial(key: Array, n: Array, p: Array, *, shape: Shape) -> Array:
    """Draw each outcome's count in turn, from the trials that the earlier ones have left."""
    p = tnp.moveaxis(prim.broadcast_to(p, shape), -1, 0)
    shares = tnp.where(p == 0, 0, tnp.minimum(p / lax.cumsum(p, 0, reverse=True), 1))

    def step(left: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        count = _binomial(row[0], left, row[1], shape=shape[:-1])
        return left - count, count

    keys = Words.of(key).children((len(p),)).stacked()
    return tnp.moveaxis(lax.scan(step, prim.broadcast_to(n, shape[:-1]), (keys, shares))[1], 0, -1)
