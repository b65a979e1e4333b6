"""Making keys, and raw bits from them. A key is a uint32 array of two words."""

from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64, UINT32, UINT64, DType
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.numpy.arguments import ShapeLike
from tracer.numpy.promotion import ArrayLike, cast
from tracer.random import threefry
from tracer.random.arguments import (
    checked_dtype,
    checked_integers,
    checked_key,
    checked_keys,
    sample_shape,
    words_of,
)

__all__ = ["PRNGKey", "bits", "fold_in", "key", "key_data", "split", "wrap_key_data"]


def _scalar(name: str, what: str, value: ArrayLike) -> Array:
    x = checked_integers(name, what, value)
    if x.ndim:
        raise ShapeError(f"{name} needs a scalar `{what}`, got {x.type}.\nMap it with `vmap`.")
    return x


def _require_threefry(name: str, impl: str | None) -> None:
    if impl not in (None, "threefry2x32"):
        raise NotImplementedError(f"{name} has only the generator 'threefry2x32', got {impl!r}.")


def key(seed: ArrayLike, *, impl: str | None = None) -> Array:
    """The key for an integer seed. The same key always gives the same samples."""
    _require_threefry("key", impl)
    x = _scalar("key", "seed", seed)
    if x.dtype.itemsize < 8:  # The sign of a narrow seed stays out of the high word.
        x = prim.convert(x, UINT32)
    return threefry.halves(prim.convert(x, UINT64)).stacked()


PRNGKey = key


def key_data(keys: ArrayLike) -> Array:
    """The words of a key or of an array of keys, which are the keys themselves."""
    return checked_keys("key_data", keys)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: str | None = None) -> Array:
    """The keys with these words: the inverse of `key_data`."""
    _require_threefry("wrap_key_data", impl)
    return checked_keys("wrap_key_data", key_bits_array)


def split(key: ArrayLike, num: ShapeLike = 2) -> Array:
    """`num` independent keys, along a first axis (or along several, if `num` is a shape)."""
    return _split(checked_key("split", key), shape=sample_shape("split", num))


@compiled
def _split(key: Array, *, shape: Shape) -> Array:
    return threefry.children(words_of(key), shape).stacked()


def fold_in(key: ArrayLike, data: ArrayLike) -> Array:
    """A new key for each value of `data`, an integer such as a step's number or a hash."""
    return _fold_in(checked_key("fold_in", key), _scalar("fold_in", "data", data))


@compiled
def _fold_in(key: Array, data: Array) -> Array:
    high, low = threefry.halves(cast(data, UINT64))
    if data.dtype.kind == "i":  # What fits an int32 gives the same key in any dtype.
        wide = cast(data, INT64)
        high = prim.select((wide < 0) & (wide >= -(2**31)), 0, high)
    return threefry.encipher(words_of(key), threefry.Words(high, low)).stacked()


def bits(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Unsigned integers, uint64 by default, whose bits are all uniform."""
    dtype = checked_dtype("bits", dtype, "u")
    return _bits(checked_key("bits", key), shape=sample_shape("bits", shape), dtype=dtype)


@compiled
def _bits(key: Array, *, shape: Shape, dtype: DType) -> Array:
    return threefry.random_bits(words_of(key), shape, dtype)
