"""Sampling an array between its elements."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.dtypes import INT64, is_inexact
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import require_choice
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand

__all__ = ["map_coordinates"]

Taps = list[tuple[Array, ArrayLike]]
"""These are the indices that one axis reads, each with its weight."""


def _folded(index: Array, period: int, last: int) -> Array:
    return tnp.minimum(index % period, last - index % period)


_INSIDE: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda index, size: tnp.clip(index, 0, size - 1),
    "nearest": lambda index, size: tnp.clip(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "mirror": lambda index, size: _folded(index, max(2 * size - 2, 1), 2 * size - 2),
    "reflect": lambda index, size: _folded(index, 2 * size, 2 * size - 1),
}


def _rounded(x: Array) -> Array:
    """Round halves away from zero."""
    return tnp.trunc(x) + tnp.trunc(2 * (x - tnp.trunc(x)))


def blended(read: Callable[[tuple[Array, ...]], Array], axes: Sequence[Taps]) -> Array:
    """Return the sum over every combination of the axes' taps, of its element times its weights."""
    terms = [
        read(tuple(index for index, _ in taps)) * math.prod(weight for _, weight in taps)
        for taps in itertools.product(*axes)
    ]
    return functools.reduce(tnp.add, terms)


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike],
    order: int,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
) -> Array:
    """Sample at one array of coordinates for each axis: the nearest element, or linearly.

    As in JAX, "constant" and "wrap" are what SciPy calls "grid-constant" and "grid-wrap".
    """
    require_choice("map_coordinates", "order", order, (0, 1))
    require_choice("map_coordinates", "mode", mode, _INSIDE)
    x, places = operand(input, borrow=True), list(map(as_float, coordinates))
    if len(places) != x.ndim or not x.size or not places:
        fault = f"got {len(places)} for {x.type}"
        raise ShapeError(f"map_coordinates needs elements, and coordinates for each axis, {fault}.")

    def taps(place: Array) -> Taps:
        whole = tnp.floor(place) if order else _rounded(place)
        index = cast(tnp.clip(tnp.nan_to_num(whole), -(2.0**62), 2.0**62), INT64)
        return [(index, 1 - (place - whole)), (index + 1, place - whole)] if order else [(index, 1)]

    def read(indices: tuple[Array, ...]) -> Array:
        inside = list(map(_INSIDE[mode], indices, x.shape))
        values: Array = x.at[tuple(inside)].get(mode="clip")
        if mode != "constant":
            return values
        is_inside = functools.reduce(tnp.logical_and, map(tnp.equal, inside, indices))
        return tnp.where(is_inside, values, tnp.asarray(cval, x.dtype))

    total = blended(read, list(map(taps, places)))
    return cast(_rounded(total) if order and not is_inexact(x.dtype) else total, x.dtype, x.weak)
