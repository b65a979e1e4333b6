"""`sort`: a stable sort along the last axis, with an algorithm for each platform and length.

NaN comes last, and -0.0 equals 0.0.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.control import builders
from tracer.control.host import pure_callback
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT32, INT64, UINT8, UINT64
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Primitive
from tracer.core.tracing import bind
from tracer.primitives.checks import require_axes
from tracer.primitives.views import positions
from tracer.transforms.shapes import ShapeDtypeStruct

# Up to these lengths it is quickest to compare every pair.
_MOST_RANKED = {"cpu": 32, "gpu": 256}
# Below this size NumPy's stable sorts beat its vector sorts and what makes those stable.
_FEW = 512


def sort(x: Array, *, indices: bool = False, kth: int | None = None) -> Array:
    """The lines of `x` in order, or the `indices` that put them so.

    With `kth`, the elements before that place may come in any order, and so may those after it.
    """
    return bind(_sort, x, indices=indices, kth=kth).with_weak(x.weak and not indices)


def take_along(x: Array, indices: Array, axis: int = -1) -> Array:
    """`take_along_axis` for int64 indices that are known to be in range."""
    starts = [positions(indices.shape, other) for other in range(x.ndim)]
    starts[axis] = indices
    return prim.reshape(prim.gather(x, starts, range(x.ndim), (1,) * x.ndim), indices.shape)


def integer_keys(x: Array) -> Array:
    """Integers that compare as the elements of `x` sort."""
    if x.dtype.kind != "f":
        return prim.convert(x, UINT8) if x.dtype.kind == "b" else x
    dtype = np.dtype(f"i{x.dtype.itemsize}")
    size = prim.bitcast(prim.abs(prim.stop_gradient(x)), dtype)
    signed = prim.select(prim.less(x, 0), prim.neg(size), size)
    return prim.select(prim.equal(x, x), signed, np.iinfo(dtype).max)


def _infer(x: Type, indices: bool, kth: int | None) -> Type:
    require_axes("sort", (0,), x.ndim)
    return Type(x.shape, INT64) if indices else x


def sorted_values(x: NumpyArray, indices: bool, kth: int | None = None) -> NumpyArray:
    """`sort` for a NumPy array."""
    if kth is not None:
        return x.argpartition(kth) if indices else np.partition(x, kth)
    if indices:
        return x.argsort(kind="stable") if x.size < _FEW or x.itemsize < 4 else _stable_order(x)
    result = x.copy()
    result.sort(kind="stable" if x.size < _FEW or x.itemsize == 1 else None)
    if x.dtype.kind == "f" and x.size >= _FEW and (zeros := x == 0).any():
        result[result == 0] = x[zeros]  # The only ties that can be told apart.
    return result


def _stable_order(x: NumpyArray) -> NumpyArray:
    """Sort words that hold a key above a position, since only unstable sorts are vectorised."""
    keys = x
    if x.dtype.kind == "f":
        keys = (x + 0).view(f"i{x.itemsize}")  # Adding zero makes -0.0 positive.
        greatest = np.iinfo(keys.dtype).max
        np.bitwise_xor(keys, (keys >> 8 * x.itemsize - 1) & greatest, out=keys)
        keys[np.isnan(x)] = greatest
    least, width = keys.min(), (x.shape[-1] - 1).bit_length()
    lost = max((int(keys.max()) - int(least)).bit_length() + width - 64, 0)
    words = np.subtract(keys, least, dtype=UINT64, casting="unsafe", order="C")
    words >>= lost
    words <<= width
    words |= np.arange(x.shape[-1], dtype=UINT64)
    words.sort()
    if lost:
        # Keys that differ only in the bits that were lost lie side by side, and are sorted again.
        tied = np.zeros(x.shape, bool)
        tied[..., 1:] = (words[..., 1:] ^ words[..., :-1]) < 2**width
        tied[..., :-1] |= tied[..., 1:]
    words &= 2**width - 1
    order: NumpyArray = words.view(INT64)
    if lost:
        places = np.flatnonzero(tied)
        lines, found = places // x.shape[-1], order.ravel()[places]
        again = np.lexsort((keys.ravel()[lines * x.shape[-1] + found], lines))
        order.ravel()[places] = found[again]
    return order


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], indices: bool, kth: int | None
) -> tuple[Array, Array | None]:
    order = sort(primals[0], indices=True, kth=kth)
    if indices:
        return order, None
    return take_along(primals[0], order), take_along(tangents[0], order)


def _expand(x: Array, platform: str, indices: bool, kth: int | None) -> Array:
    length = x.shape[-1]
    if not x.size or length == 1:
        return positions(x.shape, x.ndim - 1) if indices else x
    if length <= _MOST_RANKED[platform]:
        return _by_ranks(integer_keys(x), positions(x.shape, x.ndim - 1) if indices else x)
    if platform == "cpu":
        like = ShapeDtypeStruct(*_infer(x.type, indices, kth))
        result: Array = pure_callback(_on_host(indices, kth), like, x, vmap_method="expand_dims")
        return result
    if not indices and x.dtype.kind in "iu":
        return _bitonic([x])[0]
    places = prim.convert(positions(x.shape, x.ndim - 1), INT32 if length < 2**31 else INT64)
    order = prim.convert(_bitonic([integer_keys(x), places])[1], INT64)
    return order if indices else take_along(x, order)


@functools.cache
def _on_host(indices: bool, kth: int | None) -> Any:
    return functools.partial(sorted_values, indices=indices, kth=kth)


def _precedes(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """By the first of each, and by the second, if there is one, where those are equal."""
    less = prim.less(a[0], b[0])
    if len(a) == 1:
        return less
    return prim.bitwise_or(less, prim.bitwise_and(prim.equal(a[0], b[0]), prim.less(a[1], b[1])))


def _by_ranks(keys: Array, values: Array) -> Array:
    """Each value goes to the place that is the number of keys before its own."""
    last, pairs = keys.ndim - 1, (*keys.shape, keys.shape[-1])
    own, other = (
        [prim.broadcast(keys, pairs, (*range(last), axis)), positions(pairs, axis)]
        for axis in (last, last + 1)
    )
    ranks = prim.reduce_sum(prim.convert(_precedes(other, own), INT32), (last + 1,))
    starts = [positions(keys.shape, axis) for axis in range(last)] + [prim.convert(ranks, INT64)]
    windows = prim.reshape(values, values.shape + (1,) * values.ndim)
    return prim.scatter(prim.zeros(values.type), windows, None, starts, range(last + 1), None, True)


def _bitonic(arrays: list[Array]) -> list[Array]:
    """Batcher's network, in the form whose every exchange puts the lesser element first.

    An element whose partner would lie beyond the end therefore stays, and nothing is padded.
    """
    shape = arrays[0].shape
    length, last = shape[-1], len(shape) - 1
    flips = []
    for level in range((length - 1).bit_length()):
        flips += [2 ** (level + 1) - 1, *[2**bit for bit in reversed(range(level))]]

    def exchange(own: list[Array], flipped: Array) -> tuple[list[Array], None]:
        place = prim.iota(length, INT64)
        partner = prim.minimum(prim.bitwise_xor(place, flipped), length)
        partner = prim.select(prim.equal(partner, length), place, partner)
        other = [take_along(x, prim.broadcast(partner, shape, (last,))) for x in own]
        takes = prim.equal(_precedes(other, own), prim.less(place, partner))
        return [prim.select(takes, *pair) for pair in zip(other, own, strict=True)], None

    passes = Concrete(np.array(flips, INT64))
    result: list[Array] = builders.scan(exchange, arrays, passes, len(flips), False)[0]
    return result


_sort = Primitive(
    "sort",
    _infer,
    sorted_values,
    jvp=_jvp,
    batch=lambda operands, batched, **params: sort(operands[0], **params),
    expand=_expand,
)
