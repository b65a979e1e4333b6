"""A stable sort along the last axis, in which NaN comes last, and -0.0 equals 0.0.

Short lines get a rank sort. Longer ones get a bitonic sort on a GPU, and on a CPU NumPy's vector
sort, which for indices runs the passes of an LSD radix sort.
"""

from collections.abc import Sequence

import numpy as np

from tracer import primitives as prim
from tracer.autodiff.jvp import JvpResult
from tracer.autodiff.partial_eval import Flagged
from tracer.control_flow import builders
from tracer.control_flow.callbacks import pure_callback
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT32, INT64, UINT8, UINT32, UINT64
from tracer.core.errors import DTypeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, concrete_value
from tracer.primitives.reductions import extremes
from tracer.primitives.type_rules import require_axes
from tracer.primitives.views import positions
from tracer.transforms.inspection import ShapeDtypeStruct

# Up to these lengths it is quickest to compare every pair.
_MOST_RANKED = {"cpu": 24, "gpu": 256}
# Below this size NumPy's stable sorts beat its vector sorts and what makes those stable.
_FEW = 2048
# Selecting beats sorting for one place from this length on, and for several from its square.
_SHORTEST_SELECTED = 128
_MOST_SELECTED = 16


def sort(x: Array, kth: Array | None = None, *, indices: bool = False) -> Array:
    """Return the lines of `x` in order, or the `indices` that put them so.

    Given int64 places as `kth`, the elements between any two of them may come in any order.
    """
    if x.dtype.kind == "c":
        order = _complex_order(x)
        return order if indices else take_along(x, order)
    operands = [x]
    if kth is not None and 0 < kth.size <= _MOST_SELECTED:
        is_long = x.shape[-1] >= _SHORTEST_SELECTED ** min(kth.size, 2)
        operands += [prim.reshape(kth, (kth.size,))] * is_long
    return apply(_sort, operands, {"indices": indices})[0].with_weak(x.weak and not indices)


def _complex_order(x: Array) -> Array:
    """Sort by the real parts and then by the imaginary ones, with any that holds a NaN last."""
    order = sort(prim.imag(x), indices=True)
    for key in prim.real(x), prim.not_equal(x, x):
        order = take_along(order, sort(take_along(key, order), indices=True))
    return order


def take_along(x: Array, indices: Array, axis: int = -1) -> Array:
    """Do as `take_along_axis` does, for int64 indices that are known to be in range."""
    starts = [positions(indices.shape, other) for other in range(x.ndim)]
    starts[axis] = indices
    return prim.reshape(prim.gather(x, starts, range(x.ndim), (1,) * x.ndim), indices.shape)


def integer_keys(x: Array) -> Array:
    """Return integers that compare as the elements of `x` sort."""
    if x.dtype.kind == "c":
        raise DTypeError(f"Expected real keys to order by, got {x.type}.\nTake `.real` or `abs`.")
    if x.dtype.kind != "f":
        return prim.convert(x, UINT8) if x.dtype.kind == "b" else x
    dtype = np.dtype(f"i{x.dtype.itemsize}")
    size = prim.bitcast(prim.abs(prim.stop_gradient(x)), dtype)
    signed = prim.select(prim.less(x, 0), prim.neg(size), size)
    return prim.select(prim.equal(x, x), signed, np.iinfo(dtype).max)


def _infer(x: Type, *kth: Type, indices: bool) -> list[Type]:
    require_axes("sort", (0,), x.ndim)
    return [Type(x.shape, INT64) if indices else x]


def sorted_values(x: NumpyArray) -> NumpyArray:
    """Sort a NumPy array stably, by NumPy's unstable vector sort where that is quicker."""
    result = x.copy()
    result.sort(kind="stable" if x.size < _FEW or x.itemsize == 1 else None)
    if x.size >= _FEW and x.dtype.kind == "f" and (zeros := x == 0).any():
        result[result == 0] = x[zeros]  # The only ties that can be told apart.
    return result


def sorted_indices(x: NumpyArray) -> NumpyArray:
    """Return the indices that sort a NumPy array stably."""
    if x.size < _FEW or x.itemsize < 4 or x.shape[-1] < _SHORTEST_SELECTED:
        return x.argsort(kind="stable")
    return concrete_value(_radix_argsort(integer_keys(Concrete(x))))


def _evaluate(x: NumpyArray, *kth: NumpyArray, indices: bool) -> list[NumpyArray]:
    if kth:
        return [x.argpartition(kth[0]) if indices else np.partition(x, kth[0])]
    return [sorted_indices(x) if indices else sorted_values(x)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], indices: bool) -> JvpResult:
    order = sort(*primals, indices=True)
    if indices:
        return [order], [None]
    return [take_along(primals[0], order)], [take_along(tangents[0], order)]


def _batch(operands: Sequence[Array], batched: Sequence[bool], indices: bool) -> Flagged:
    """Sort all examples at once, and partition each at the places that any of them wants."""
    return [sort(*operands, indices=indices)], (batched[0],)


def _expand(x: Array, *kth: Array, platform: str, indices: bool) -> list[Array] | None:
    """Choose the algorithm for this platform and length. None leaves it to a native routine."""
    length, places = x.shape[-1], positions(x.shape, x.ndim - 1)
    if not x.size or length == 1:
        return [places if indices else x]
    if length <= _MOST_RANKED[platform]:
        return [_rank_sort(integer_keys(x), places if indices else x)]
    if platform == "gpu":
        if not indices and x.dtype.kind in "iu":
            return _bitonic_sort([x])
        places = prim.convert(places, INT32 if length < 2**31 else INT64)
        order = prim.convert(_bitonic_sort([integer_keys(x), places])[1], INT64)
        return [order if indices else take_along(x, order)]
    if kth:  # NumPy offers its selection to Python alone.
        like = ShapeDtypeStruct(*_infer(x.type, indices=indices)[0])
        return [pure_callback(np.argpartition if indices else _partition, like, x, *kth)]
    return [_radix_argsort(integer_keys(x))] if indices else None


def _partition(x: NumpyArray, kth: NumpyArray) -> NumpyArray:
    x.partition(kth)  # A callback's arguments are its own.
    return x


def _radix_argsort(keys: Array) -> Array:
    """Sort words that hold a key above its position, since only unstable sorts are vectorised.

    A key that does not fit is taken in parts, the least significant first.
    """
    bits, width = 8 * keys.dtype.itemsize, (keys.shape[-1] - 1).bit_length()
    word = UINT32 if bits + width <= 32 else UINT64
    room = min(8 * word.itemsize - width, 32)
    biased = prim.bitwise_xor(keys, extremes(keys.dtype)[0])
    unsigned = prim.bitcast(biased, np.dtype(f"u{bits // 8}"))
    places, order = prim.convert(positions(keys.shape, keys.ndim - 1), word), None
    for low in range(0, bits, room):
        part = prim.convert(unsigned if order is None else take_along(unsigned, order), word)
        part = prim.bitwise_and(prim.shift_right(part, low), 2**room - 1)
        words = sort(prim.bitwise_or(prim.shift_left(part, width), places))
        found = prim.convert(prim.bitwise_and(words, 2**width - 1), INT64)
        order = found if order is None else take_along(order, found)
    assert order is not None
    return order


def _precedes(a: Sequence[Array], b: Sequence[Array]) -> Array:
    """Compare lexicographically: by the first of each, and then by the second if there is one."""
    less = prim.less(a[0], b[0])
    if len(a) == 1:
        return less
    return prim.bitwise_or(less, prim.bitwise_and(prim.equal(a[0], b[0]), prim.less(a[1], b[1])))


def _rank_sort(keys: Array, values: Array) -> Array:
    """Scatter each value to its rank, which is the number of keys that precede its own."""
    last, pairs = keys.ndim - 1, (*keys.shape, keys.shape[-1])
    own, other = (
        [prim.broadcast(keys, pairs, (*range(last), axis)), positions(pairs, axis)]
        for axis in (last, last + 1)
    )
    ranks = prim.reduce_sum(prim.convert(_precedes(other, own), INT32), (last + 1,))
    starts = [positions(keys.shape, axis) for axis in range(last)] + [prim.convert(ranks, INT64)]
    windows = prim.reshape(values, values.shape + (1,) * values.ndim)
    return prim.scatter(prim.zeros(values.type), windows, None, starts, range(last + 1), None, True)


def _bitonic_sort(arrays: list[Array]) -> list[Array]:
    """Run Batcher's network, in the form whose every exchange puts the lesser element first.

    An element whose partner would lie beyond the end therefore stays, and nothing is padded.
    """
    shape = arrays[0].shape
    length, last = shape[-1], len(shape) - 1
    flips = []
    for level in range((length - 1).bit_length()):
        flips += [2 ** (level + 1) - 1, *[2**bit for bit in reversed(range(level))]]

    def exchange(own: list[Array], flipped: Array) -> list[Array]:
        place = prim.iota(length, INT64)
        partner = prim.minimum(prim.bitwise_xor(place, flipped), length)
        partner = prim.select(prim.equal(partner, length), place, partner)
        other = [take_along(x, prim.broadcast(partner, shape, (last,))) for x in own]
        takes = prim.equal(_precedes(other, own), prim.less(place, partner))
        return [prim.select(takes, *pair) for pair in zip(other, own, strict=True)]

    def there_and_back(own: list[Array], pair: list[Array]) -> tuple[list[Array], None]:
        """Make two passes. One cannot work in place, so a loop over single ones would copy."""
        return exchange(exchange(own, pair[0]), pair[1]), None

    flips += [0] * (len(flips) % 2)
    pairs = [Concrete(np.array(flips[first::2], INT64)) for first in (0, 1)]
    result: list[Array] = builders.scan(there_and_back, arrays, pairs, len(flips) // 2, False)[0]
    return result


_sort = Primitive(
    "sort",
    _infer,
    _evaluate,
    _jvp,
    _batch,
    kind=Kind.ALGORITHM,
    expand=_expand,
    multiple_results=True,
)
