"""Picking among given items: classes, samples and shuffles."""

import math
import operator

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT64, INT64, UINT32
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike, checked_axis, require_axes
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.primitives.views import positions
from tracer.random.arguments import checked_key, floats, sample_shape, words_of
from tracer.random.continuous import draw_unit, gumbel
from tracer.random.discrete import randint
from tracer.random.threefry import Words, child, random_bits

__all__ = ["categorical", "choice", "permutation"]


def categorical(
    key: ArrayLike,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
) -> Array:
    """Positions along `axis`, with probabilities `softmax(logits, axis)`.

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
    """The greatest logits after Gumbel noise is added are a sample without replacement."""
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
    """Items of `a` along `axis`, which `shape` replaces. An integer stands for `arange(a)`.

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
    unit = cast(draw_unit(words_of(key), shape, weights.dtype), FLOAT64)
    return tnp.searchsorted(totals[:-1], totals[-1] * (1 - unit))


def permutation(key: ArrayLike, x: ArrayLike, axis: int = 0, independent: bool = False) -> Array:
    """`x` shuffled along `axis`, or `arange(x)` for an integer.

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
    """Positions along `axis`, sorted by random numbers.

    Sorting again breaks the ties, until there are size^3 outcomes for each element.
    """
    size = math.prod(shape)
    order = cast(prim.broadcast_to(positions(shape, axis), shape), INT64)
    if size < 2:
        return order

    def sort_again(_: Array, state: tuple[Words, Array]) -> tuple[Words, Array]:
        key, order = state
        numbers = random_bits(child(key, 1), shape, UINT32)
        return child(key, 0), lax.sort((numbers, order), axis)[1]

    rounds = math.ceil(3 * math.log2(size) / 32)
    _, order = lax.fori_loop(0, rounds, sort_again, (words_of(key), order))
    return order


def _population(name: str, given: ArrayLike, axis: int) -> tuple[Array | None, int, int]:
    """The items (None if only their number is given), their number, and their axis."""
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
