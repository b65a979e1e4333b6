"""Keys and the generator behind them, and the checks of a sampler's arguments.

The generator is Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy
as 1, 2, 3". A key is two uint32 words. It enciphers each element's position, so an element depends
on no other. Keys and counters are laid out as JAX lays them out, which gives the same streams.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import INT64, UINT32, UINT64, DType
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike, checked_shape
from tracer.numpy.promotion import ArrayLike, cast, operand

__all__ = ["PRNGKey", "bits", "clone", "fold_in", "key", "key_data", "split", "wrap_key_data"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
_KINDS = {"f": "a float", "u": "an unsigned integer", "iu": "an integer"}


class Words(NamedTuple):
    """Keys, counters and their ciphers have 64 bits each, as two uint32 arrays of one shape."""

    high: Array
    low: Array

    @staticmethod
    def of(key: Array) -> "Words":
        return Words(*[prim.reshape(prim.slice_axis(key, 0, start, 1, 1), ()) for start in (0, 1)])

    @staticmethod
    def halves(x: Array) -> "Words":
        """Return the words of a uint64 array."""
        return Words(prim.convert(x >> 32, UINT32), prim.convert(x, UINT32))

    def joined(self) -> Array:
        return (prim.convert(self.high, UINT64) << 32) | prim.convert(self.low, UINT64)

    def stacked(self) -> Array:
        """Return the form in which users hold keys, with the words along a last axis."""
        columns = [prim.reshape(word, (*word.shape, 1)) for word in self]
        return prim.concatenate(columns, self.high.ndim).with_weak(False)

    def child(self, number: Array | int) -> "Words":
        """Return the key at this position among those that this key splits into."""
        low = prim.full((), number, UINT32) if isinstance(number, int) else number
        return encipher(self, Words(prim.full((), 0, UINT32), low))

    def children(self, shape: Shape) -> "Words":
        """Return the cipher of each position in `shape`, to serve as new keys or as random bits."""
        # A scalar takes an iota too: that is never folded, so NumPy's maths never makes a sample.
        size = math.prod(shape)
        if size > 2**32:
            return encipher(self, Words.halves(prim.reshape(prim.iota(size, UINT64), shape)))
        return self.child(prim.reshape(prim.iota(size, UINT32), shape))

    def bits(self, shape: Shape, dtype: DType) -> Array:
        words = self.children(shape)
        return words.joined() if dtype == UINT64 else prim.convert(words.high ^ words.low, dtype)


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


def key(seed: ArrayLike, *, impl: str | None = None) -> Array:
    """Return the key for an integer seed. The same key always gives the same samples."""
    _require_threefry("key", impl)
    x = _scalar("key", "seed", seed)
    if x.dtype.itemsize < 8:  # The sign of a narrow seed stays out of the high word.
        x = prim.convert(x, UINT32)
    return Words.halves(prim.convert(x, UINT64)).stacked()


PRNGKey = key


def key_data(keys: ArrayLike) -> Array:
    """Return the words of a key or of an array of keys, which are the keys themselves."""
    return _checked_keys("key_data", keys)


def clone(key: ArrayLike) -> Array:
    """Return the same key, to say that it is used twice on purpose."""
    return _checked_keys("clone", key)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: str | None = None) -> Array:
    """Return the keys with these words: the inverse of `key_data`."""
    _require_threefry("wrap_key_data", impl)
    return _checked_keys("wrap_key_data", key_bits_array)


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """Return `num` independent keys, along a first axis (or along several, if `num` is a shape)."""
    return _split(checked_key("split", key), shape=sample_shape("split", num))


@compiled
def _split(key: Array, *, shape: Shape) -> Array:
    return Words.of(key).children(shape).stacked()


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """Return a new key for each value of `data`, an integer such as a step's number or a hash."""
    return _fold_in(checked_key("fold_in", key), _scalar("fold_in", "data", data))


@compiled
def _fold_in(key: Array, data: Array) -> Array:
    high, low = Words.halves(cast(data, UINT64))
    if data.dtype.kind == "i":  # What fits an int32 gives the same key in any dtype.
        wide = cast(data, INT64)
        high = prim.select((wide < 0) & (wide >= -(2**31)), 0, high)
    return encipher(Words.of(key), Words(high, low)).stacked()


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Draw unsigned integers, uint64 by default, whose bits are all uniform."""
    dtype = checked_dtype("bits", dtype, "u")
    return _bits(checked_key("bits", key), shape=sample_shape("bits", shape), dtype=dtype)


@compiled
def _bits(key: Array, *, shape: Shape, dtype: DType) -> Array:
    return Words.of(key).bits(shape, dtype)


def _checked_keys(name: str, keys: ArrayLike) -> Array:
    """Return `keys`, or raise unless it is a key or an array of keys."""
    x = operand(keys) if isinstance(keys, Array | np.ndarray) else None
    if x is None or x.dtype != dtypes.UINT32 or x.shape[-1:] != (2,):
        error = ShapeError if x is not None and x.dtype == dtypes.UINT32 else DTypeError
        raise error(
            f"{name} needs a key, which is a u32[2], got "
            f"{type(keys).__name__ if x is None else x.type}.\n"
            "Make one with `random.key(seed)`, and more from it with `random.split`."
        )
    return x


def checked_key(name: str, key: ArrayLike) -> Array:
    x = _checked_keys(name, key)
    if x.ndim > 1:
        raise ShapeError(
            f"{name} needs one key, which is a u32[2], got the array of keys {x.type}.\n"
            "Pick one by its index, or map over them with `vmap`."
        )
    return x


def checked_dtype(name: str, dtype: Any, kinds: str = "f") -> DType:
    """Return the dtype of the samples: by default the default float, or an integer of 64 bits."""
    if dtype is None:
        return dtypes.DEFAULT_FLOAT if kinds == "f" else np.dtype(f"{kinds[0]}8")
    found = dtypes.canonical(dtype)
    if found.kind not in kinds:
        raise DTypeError(f"{name} needs {_KINDS[kinds]} dtype, got {found}.")
    return found


def ints(name: str, what: str, value: ArrayLike) -> Array:
    """Return the parameter `what` as an array, or raise unless it holds integers."""
    x = operand(value)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs an integer `{what}`, got {x.type}.\nConvert it first.")
    return x


def floats(value: ArrayLike, dtype: DType | None = None) -> Array:
    """Return a parameter in `dtype`, or else in its own float dtype, or else in the default."""
    x = operand(value, borrow=True)
    if dtype is None:
        dtype = x.dtype if x.dtype.kind == "f" and not x.weak else dtypes.DEFAULT_FLOAT
    return cast(x, dtype)


def sample_shape(name: str, shape: ShapeLike | None, **parameters: Shape) -> Shape:
    """Return the shape of the samples: the parameters' own, or a given one that they must fit."""
    try:
        wanted = None if shape is None else checked_shape(name, shape)
    except TypeError as error:
        if type(error) is not TypeError:  # Ours already explain.
            raise
        raise TypeError(
            f"{name} needs a shape made of integers, got {shape!r:.60}.\n"
            "Check the order of the arguments."
        ) from None
    if wanted is not None and not any(parameters.values()):
        return wanted
    try:
        common = np.broadcast_shapes(wanted or (), *parameters.values())
    except ValueError:
        common = None
    if common is None or wanted not in (None, common):
        given = " and ".join(f"`{what}` of shape {sizes}" for what, sizes in parameters.items())
        goal = "together" if wanted is None else f"to the shape {wanted}"
        raise ShapeError(
            f"{name} needs parameters that broadcast {goal}, got {given}.\n"
            "`shape` is that of the whole result, so it ends with the parameters' axes."
        )
    return common


def _scalar(name: str, what: str, value: ArrayLike) -> Array:
    x = ints(name, what, value)
    if x.ndim:
        raise ShapeError(f"{name} needs a scalar `{what}`, got {x.type}.\nMap it with `vmap`.")
    return x


def _require_threefry(name: str, impl: str | None) -> None:
    if impl not in (None, "threefry2x32"):
        raise NotImplementedError(f"{name} has only the generator 'threefry2x32', got {impl!r}.")
