"""Running sums, searching and stable sorting of vectors, built from loops and indexing."""

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.numpy.promotion import cast

_DIGIT_BITS = 8


def running_sum(x: Array) -> Array:
    sums: Array = lax.scan(lambda total, item: (total + item,) * 2, tnp.zeros((), x.dtype), x)[1]
    return sums


def search(ascending: Array, values: Array) -> Array:
    """The first position that holds at least each value, or the last position if none does."""

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) >> 1
        beyond = (tnp.take(ascending, middle, mode="clip") < values) & (middle < high)
        return tnp.where(beyond, middle + 1, low), tnp.where(beyond, high, middle)

    last = len(ascending) - 1
    start = (tnp.zeros(values.shape, INT64), tnp.full(values.shape, last, INT64))
    found: Array = lax.fori_loop(0, last.bit_length(), halve, start)[0]
    return found


def sort_by(keys: Array, values: Array) -> Array:
    """`values` in the order of their unsigned `keys`, ties as they came: a radix sort."""

    def by_digit(pair: tuple[Array, Array], shift: Array) -> tuple[tuple[Array, ...], None]:
        places = _places(cast((pair[0] >> shift) & (2**_DIGIT_BITS - 1), INT64))
        return tuple([tnp.zeros_like(x).at[places].set(x, mode="clip") for x in pair]), None

    shifts = tnp.arange(0, 8 * keys.dtype.itemsize, _DIGIT_BITS, dtype=keys.dtype)
    (_, values), _ = lax.scan(by_digit, (keys, values), shifts)
    return values


def _places(digits: Array) -> Array:
    """Where each digit goes in a stable sort: after the smaller ones and the earlier equal ones."""

    def count(counts: Array, digit: Array) -> tuple[Array, Array]:
        rank = tnp.take(counts, digit, mode="clip")
        return counts.at[digit].set(rank + 1, mode="clip"), rank

    counts, ranks = lax.scan(count, tnp.zeros(2**_DIGIT_BITS, INT64), digits)
    return tnp.take(running_sum(counts) - counts, digits, mode="clip") + ranks


def descending_order(x: Array) -> Array:
    """The positions of floats from the greatest to the least."""
    bits = prim.bitcast(prim.stop_gradient(x), np.dtype(f"u{x.dtype.itemsize}"))
    all_but_sign = np.iinfo(bits.dtype).max >> 1
    # Negative floats already descend as their bits ascend, and come after the others.
    keys = tnp.where(bits > all_but_sign, bits, bits ^ all_but_sign)
    return sort_by(keys, prim.iota(len(x), INT64))
