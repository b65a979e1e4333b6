"""Samplers of discrete distributions: booleans, integers, counts, choices and shuffles."""

import math
import operator
from typing import Any

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64, UINT32, UINT64, DType
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike, checked_axis, require_axes
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.primitives.views import positions
from tracer.random.continuous import draw_unit, gumbel, unit_from_bits
from tracer.random.keys import Words, checked_dtype, checked_key, floats, ints, sample_shape
from tracer.scipy.special.basic import log_poisson

__all__ = ["bernoulli", "categorical", "choice", "permutation", "poisson", "rademacher", "randint"]

_LOW_HALF = 2**32 - 1
_LEAST_FOR_REJECTION = 10
_GREATEST_RATE = 1e20
"""Every count at this rate is beyond every dtype."""

_Carry = tuple[Words, Array, Array]


def bernoulli(key: ArrayLike, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Array:
    """Draw True with probability `p`, which is resolved to 2^-52, or to 2^-23 if it is float32."""
    chance = floats(p)
    shape = sample_shape("bernoulli", shape, p=chance.shape)
    return _bernoulli(checked_key("bernoulli", key), chance, shape=shape)


@compiled
def _bernoulli(key: Array, p: Array, *, shape: Shape) -> Array:
    return draw_unit(Words.of(key), shape, p.dtype) < p


def rademacher(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw -1 and 1 with equal probability, by default as integers."""
    signs = tnp.where(bernoulli(key, 0.5, shape), 1, -1)
    return tnp.astype(signs, INT64 if dtype is None else dtype)


def randint(
    key: ArrayLike, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: Any = None
) -> Array:
    """Draw uniform integers in [minval, maxval), as far as `dtype` holds them; `minval` if none.

    Twice the dtype's bits are drawn for each, so no value is favoured by more than a part in 2^32.
    """
    dtype = checked_dtype("randint", dtype, "iu")
    low = ints("randint", "minval", minval)
    # The end of uint64's whole range fits no dtype.
    inclusive = type(maxval) is int and maxval == 2**64
    high = ints("randint", "maxval", maxval - 1 if inclusive else maxval)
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
    return cast(start + draw(Words.of(key), shape, greatest), dtype)


def _clipped(x: Array, dtype: DType) -> Array:
    own, wanted = np.iinfo(x.dtype), np.iinfo(dtype)
    return cast(tnp.clip(x, max(own.min, wanted.min), min(own.max, wanted.max)), dtype)


def _two_draws(key: Words, shape: Shape, dtype: DType) -> list[Array]:
    return [key.child(number).bits(shape, dtype) for number in (0, 1)]


def _draw_narrow(key: Words, shape: Shape, greatest: Array) -> Array:
    """Draw integers from 0 to `greatest`, which is below 2^32."""
    return Words(*_two_draws(key, shape, UINT32)).joined() % (greatest + 1)


def _draw_wide(key: Words, shape: Shape, greatest: Array) -> Array:
    """Draw integers from 0 to any `greatest`, from 128 bits.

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
    """Return the upper 64 bits of a product."""
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_HALF, b >> 32, b & _LOW_HALF
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & _LOW_HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Draw counts with mean `lam`, up to the dtype's greatest. A negative or NaN mean gives -1.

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
    arrivals = _count_arrivals(Words.of(key), tnp.where(high | ~(rate > 0), 0, rate), shape)
    # Low rates take part at this rate, as they do in JAX: the stream depends on the rounds taken.
    accepted = _by_rejection(Words.of(key), tnp.where(high, rate, 1e5), tnp.any(high), shape)
    count = tnp.where(high, accepted, arrivals)
    greatest = np.iinfo(dtype).max
    fits = count < float(greatest)
    result = tnp.where(fits, cast(tnp.where(fits, count, 0), dtype), greatest)
    return tnp.where(rate >= 0, result, ~tnp.zeros((), dtype))


def _draw_wide_unit(key: Words, shape: Shape) -> Array:
    """Draw a float64 that begins with the digits of the float32 which JAX draws here."""
    high, low = key.children(shape)
    return unit_from_bits(Words(high ^ low, low).joined())


def _count_arrivals(key: Words, rate: Array, shape: Shape) -> Array:
    """Count how many uniform factors keep a product above exp(-rate), which is Knuth's method."""
    limit = tnp.exp(-rate)

    def step(state: _Carry) -> _Carry:
        key, count, product = state
        product = product * _draw_wide_unit(key.child(1), shape)
        return key.child(0), tnp.where(product > limit, count + 1, count), product

    start = (key, tnp.zeros(shape, tnp.int32), tnp.ones(shape, FLOAT64))
    _, count, _ = lax.while_loop(lambda state: tnp.any(state[2] > limit), step, start)
    return cast(count, FLOAT64)


def _by_rejection(key: Words, rate: Array, needed: Array, shape: Shape) -> Array:
    """Draw by algorithm PTRS of Hoermann's "The transformed rejection method for generating Poisson
    random variables", with its names and constants.
    """
    b = 0.931 + 2.53 * tnp.sqrt(rate)
    a = -0.059 + 0.02483 * b
    inverse_alpha = 1.1239 + 1.1328 / (b - 3.4)
    v_r = 0.9277 - 3.6224 / (b - 2)

    def attempt(state: _Carry) -> _Carry:
        key, count, waiting = state
        u, v = _draw_wide_unit(key.child(1), shape) - 0.5, _draw_wide_unit(key.child(2), shape)
        u_s = 0.5 - tnp.abs(u)
        k = tnp.floor((2 * a / u_s + b) * u + rate + 0.43)
        surely = (u_s >= 0.07) & (v <= v_r)
        never = (k < 0) | ((u_s < 0.013) & (v > u_s))
        under = tnp.log(v * inverse_alpha / (a / (u_s * u_s) + b)) <= log_poisson(k, rate)
        accepted = surely | (~never & under)
        return key.child(0), tnp.where(accepted, k, count), waiting & ~accepted

    start = (key, tnp.zeros(shape, FLOAT64), prim.broadcast_to(needed, shape))
    return lax.while_loop(lambda state: tnp.any(state[2]), attempt, start)[1]


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
) -> Array:
    """Draw positions along `axis`, with probabilities `softmax(logits, axis)`.

    `shape` ends with the other axes of `logits`. Without `replace`, the samples along the axes
    before those are distinct.
    """
    scores = floats(logits)
    require_axes("categorical", scores, 1)
    axis = checked_axis("categorical", axis, scores.ndim)
    batch = scores.shape[:axis] + scores.shape[axis + 1 :]
    shape = sample_shape("categorical", shape, logits=batch)
    draws = math.prod(shape[: len(shape) - len(batch)])
    _require_enough("categorical", scores.shape[axis], max(draws, 1), replace)
    key = checked_key("categorical", key)
    return _categorical(key, scores, axis=axis, shape=shape, replace=bool(replace))


@compiled
def _categorical(key: Array, logits: Array, *, axis: int, shape: Shape, replace: bool) -> Array:
    """Take the greatest logits after adding Gumbel noise, which samples without replacement."""
    leading = len(shape) - logits.ndim + 1
    axis_in_shape = leading + axis
    noisy_shape = (*shape[:axis_in_shape], logits.shape[axis], *shape[axis_in_shape:])
    if replace:
        noisy = logits + gumbel(key, noisy_shape, logits.dtype)
        return cast(tnp.argmax(noisy, axis_in_shape), INT64)
    noisy = logits + gumbel(key, noisy_shape[leading:], logits.dtype)
    _, order = lax.top_k(prim.stop_gradient(noisy), math.prod(shape[:leading]), axis=axis)
    return prim.reshape(tnp.moveaxis(order, axis, 0), shape)


def choice(
    key: ArrayLike,
    a: ArrayLike,
    shape: ShapeLike = (),
    replace: bool = True,
    p: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Draw items of `a` along `axis`, which `shape` replaces. An integer stands for `arange(a)`.

    `p` holds their weights, which need not sum to 1.
    """
    key = checked_key("choice", key)
    items, count, axis = _population("choice", a, axis)
    shape = sample_shape("choice", shape)
    _require_enough("choice", count, math.prod(shape), replace)
    weights = None if p is None else floats(p)
    if weights is not None and weights.shape != (count,):
        raise ShapeError(f"choice needs a `p` for each of {count} items, got {weights.type}.")

    if not math.prod(shape):
        picks = tnp.zeros(shape, INT64)
    elif weights is not None:
        picks = _weighted(key, weights, shape=shape, replace=bool(replace))
    elif replace:
        picks = randint(key, shape, 0, count)
    else:
        picks = prim.reshape(_shuffled(key, shape=(count,), axis=0)[: math.prod(shape)], shape)
    return picks if items is None else tnp.take(items, picks, axis, mode="clip")


@compiled
def _weighted(key: Array, weights: Array, *, shape: Shape, replace: bool) -> Array:
    weights = prim.stop_gradient(weights)
    if not replace:
        return _categorical(key, tnp.log(weights), axis=0, shape=shape, replace=False)
    # Whole numbers have the same sums in any order, and so on any device. None that is positive
    # rounds to zero.
    shares = cast(weights, FLOAT64) / tnp.max(weights) * 2.0 ** (62 - len(weights).bit_length())
    totals = cast(tnp.cumsum(cast(prim.ceil(shares), INT64)), FLOAT64)
    unit = cast(draw_unit(Words.of(key), shape, weights.dtype), FLOAT64)
    return tnp.searchsorted(totals[:-1], totals[-1] * (1 - unit))


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """Return `x` shuffled along `axis`, or `arange(x)` for an integer.

    With `independent`, each line along that axis is shuffled in its own way.
    """
    key = checked_key("permutation", key)
    items, count, axis = _population("permutation", x, axis)
    if items is not None and independent:
        order = _shuffled(key, shape=items.shape, axis=axis)
        return tnp.take_along_axis(items, order, axis, mode="clip")
    order = _shuffled(key, shape=(count,), axis=0)
    return order if items is None else tnp.take(items, order, axis, mode="clip")


@compiled
def _shuffled(key: Array, *, shape: Shape, axis: int) -> Array:
    """Return positions along `axis`, sorted by random numbers.

    Sorting again breaks the ties, until there are size^3 outcomes for each element.
    """
    size = math.prod(shape)
    order = cast(prim.broadcast_to(positions(shape, axis), shape), INT64)
    if size < 2:
        return order

    def sort_again(_: Array, state: tuple[Words, Array]) -> tuple[Words, Array]:
        key, order = state
        numbers = key.child(1).bits(shape, UINT32)
        return key.child(0), lax.sort((numbers, order), axis)[1]

    rounds = math.ceil(3 * math.log2(size) / 32)
    return lax.fori_loop(0, rounds, sort_again, (Words.of(key), order))[1]


def _population(name: str, given: ArrayLike, axis: int) -> tuple[Array | None, int, int]:
    """Return the items (None if only their number is given), their number, and their axis."""
    items = operand(given)
    if items.ndim:
        axis = checked_axis(name, axis, items.ndim)
        return items, items.shape[axis], axis
    if items.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs an array of items or their number, got {items.type}.")
    count = operator.index(items)
    if count < 0:
        raise ValueError(f"{name} needs a number of items that is zero or more, got {count}.")
    return None, count, checked_axis(name, axis, 1)


def _require_enough(name: str, count: int, draws: int, replace: bool) -> None:
    if draws and not count:
        raise ValueError(f"{name} needs at least one item to pick from, got none.")
    if draws > count and not replace:
        raise ValueError(
            f"{name} cannot pick {draws} distinct items from {count}.\n"
            "Ask for fewer, or pass `replace=True`."
        )
