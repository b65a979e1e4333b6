"""Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

A key enciphers each element's position, so an element depends on no other. Keys and counters are
laid out as JAX lays them out, which gives the same streams.
"""

import math
from typing import NamedTuple

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import UINT32, UINT64, DType
from tracer.core.graph import Shape
from tracer.jit.api import compiled

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


class Words(NamedTuple):
    """Keys, counters or their ciphers: 64 bits each, as two uint32 arrays of one shape."""

    high: Array
    low: Array

    def joined(self) -> Array:
        return (prim.convert(self.high, UINT64) << 32) | prim.convert(self.low, UINT64)

    def stacked(self) -> Array:
        """The form in which users hold keys, with the words along a last axis."""
        columns = [prim.reshape(word, (*word.shape, 1)) for word in self]
        return prim.concatenate(columns, self.high.ndim).with_weak(False)


def halves(x: Array) -> Words:
    """The words of a uint64 array."""
    return Words(prim.convert(x >> 32, UINT32), prim.convert(x, UINT32))


@compiled  # so that the rounds are traced and batched once for each shape
def encipher(key: Words, counter: Words) -> Words:
    schedule = (key.high, key.low, key.high ^ key.low ^ _PARITY)
    x, y = counter.high + key.high, counter.low + key.low
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x = x + schedule[group % 3]
        y = y + (schedule[(group + 1) % 3] + group)
    return Words(x, y)


def child(key: Words, number: Array | int) -> Words:
    """The key at this position among those that `key` splits into."""
    low = prim.full((), number, UINT32) if isinstance(number, int) else number
    return encipher(key, Words(prim.full((), 0, UINT32), low))


def children(key: Words, shape: Shape) -> Words:
    """The cipher of each position in `shape`, to serve as new keys or as random bits."""
    # A scalar takes an iota too: that is never folded, so NumPy's maths never makes a sample.
    size = math.prod(shape)
    if size > 2**32:
        return encipher(key, halves(prim.reshape(prim.iota(size, UINT64), shape)))
    return child(key, prim.reshape(prim.iota(size, UINT32), shape))


def random_bits(key: Words, shape: Shape, dtype: DType) -> Array:
    words = children(key, shape)
    return words.joined() if dtype == UINT64 else prim.convert(words.high ^ words.low, dtype)
