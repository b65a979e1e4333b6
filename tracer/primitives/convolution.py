"""`convolve`: discrete convolution along the last axis of two arrays with the same other axes.

The result is where the shorter operand lies wholly within the longer, with `low` further elements
before that and `high` after, where they overlap in part. The transpose of a convolution is another
one, so no derivative needs a scatter. Compiled, it is a product with windows that are never stored.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, INT64
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import bind
from tracer.primitives import views
from tracer.primitives.cotangent import Cotangent, only_used
from tracer.primitives.elementary import not_equal
from tracer.primitives.elementwise import convert, mul, select
from tracer.primitives.indexing import gather
from tracer.primitives.products import bilinear_jvp, dot
from tracer.primitives.reductions import reduce_sum
from tracer.primitives.type_rules import NUMBERS, common_dtype

# The terms of overhanging windows form a triangle, of which bands skip most of the empty half.
_MOST_BANDS = 4
_NARROWEST_BAND = 256


def convolve(a: Array, b: Array, low: int, high: int) -> Array:
    """Convolve `a` with `b`. Each of `low` and `high` is less than the shorter one's size."""
    return bind(convolve_p, a, b, low=low, high=high)


def _convolve_type(a: Type, b: Type, low: int, high: int) -> Type:
    short, long = sorted((a.shape[-1], b.shape[-1]))
    if a.shape[:-1] != b.shape[:-1] or not (0 <= low < short and 0 <= high < short):
        raise ShapeError(f"convolve cannot overlap {a} and {b} with {low=} and {high=}.")
    size = low + long - short + 1 + high
    return Type((*a.shape[:-1], size), common_dtype("convolve", (a, b), NUMBERS))


def _convolve_values(a: NumpyArray, b: NumpyArray, low: int, high: int) -> NumpyArray:
    kernel, signal = sorted((a, b), key=lambda x: x.shape[-1])
    kernel, width = kernel[..., ::-1].copy(), kernel.shape[-1]
    signal = signal.conj()  # `vecdot` conjugates it again.
    middle = np.vecdot(sliding_window_view(signal, width, -1), kernel[..., None, :])
    before = [np.vecdot(signal[..., : width - n], kernel[..., n:]) for n in range(low, 0, -1)]
    after = [np.vecdot(signal[..., n - width :], kernel[..., :-n]) for n in range(1, high + 1)]
    start, end = ([total[..., None] for total in totals] for totals in (before, after))
    return np.concatenate([*start, middle, *end], -1)


def _reversed(x: Array) -> Array:
    return views.slice_axis(x, x.ndim - 1, x.shape[-1] - 1, x.shape[-1], -1)


def _pulled_back(cotangent: Array, other: Array, size: int, low: int) -> Array:
    """Return the cotangent of an operand of this `size`."""
    width, count = other.shape[-1], cotangent.shape[-1]
    # Where the wanted elements begin in the full convolution of the cotangent with `other`.
    start = width - min(size, width) + low
    ends = min(count, width) - 1 - start, start + size - max(count, width)
    return convolve(cotangent, _reversed(other), *ends)


def _reached(mask: Array, operand: Array | Type, other: Array | Type, low: int) -> Array:
    """Return which elements of `operand` meet any result that is in the `mask`."""
    ones = views.full(other.shape, 1, FLOAT32)
    return not_equal(_pulled_back(convert(mask, FLOAT32), ones, operand.shape[-1], low), 0)


def _transpose_convolve(
    cotangent: Cotangent, operands: Sequence[Any], low: int, high: int
) -> list[Cotangent | None]:
    is_first = isinstance(operands[0], Type)
    linear, other = operands if is_first else operands[::-1]
    mask = None
    if cotangent.mask is not None:
        mask = _reached(cotangent.mask, linear, other, low)
        other = only_used(_reached(cotangent.mask, other, linear, low), other)
    result = Cotangent(_pulled_back(cotangent.applied(), other, linear.shape[-1], low), mask)
    return [result, None] if is_first else [None, result]


def _windows(x: Array, width: int) -> Array:
    """Return the windows along the last axis, numbered by the first axis of the result."""
    return gather(x, [views.iota(x.shape[-1] - width + 1, INT64)], [x.ndim - 1], [width])


def _overhanging(part: Array, kernel: Array, low: int, high: int) -> Array:
    """Sum the windows that reach past `part`, where an infinite weight must meet no zero."""
    last, width, size = part.ndim - 1, kernel.shape[-1], part.shape[-1]
    inside = views.pad(views.full((size,), 1, part.dtype), [low], [high])
    padded = views.pad(part, [0] * last + [low], [0] * last + [high])
    count, sums = len(inside) - width + 1, []
    band = max(-(-count // _MOST_BANDS), _NARROWEST_BAND)
    for start in range(0, count, band):
        end = min(start + band, count)
        first = max(low - end + 1, 0)
        taps = min(low + size - start, width) - first
        flags, windows = (
            _windows(views.slice_axis(x, x.ndim - 1, start + first, end - start + taps - 1), taps)
            for x in (inside, padded)
        )
        is_used = views.broadcast(not_equal(flags, 0), windows.shape, (0, last + 1))
        terms = mul(windows, views.slice_axis(kernel, last, first, taps))
        sums.append(reduce_sum(select(is_used, terms, 0), (last + 1,)))
    return views.move_axis(views.concatenate(sums, 0), 0, last)


def _as_products(operands: Sequence[Array], low: int, high: int) -> Array:
    kernel, signal = sorted(operands, key=lambda x: x.shape[-1])
    kernel, width, last = _reversed(kernel), kernel.shape[-1], kernel.ndim - 1
    batch, place, tap = tuple(range(last)), last, last + 1
    labels = (place, *batch, tap), (*batch, tap), (*batch, place)
    parts = [dot(_windows(signal, width), kernel, labels)]
    if low:
        parts.insert(0, _overhanging(views.slice_axis(signal, last, 0, width - 1), kernel, low, 0))
    if high:
        end = views.slice_axis(signal, last, signal.shape[-1] - width + 1, width - 1)
        parts.append(_overhanging(end, kernel, 0, high))
    return views.concatenate(parts, last)


convolve_p: Primitive = Primitive(
    "convolve",
    _convolve_type,
    _convolve_values,
    bilinear_jvp(convolve),
    lambda xs, batched, **ends: bind(convolve_p, *views.with_batch_axis(xs, batched), **ends),
    _transpose_convolve,
    kind=Kind.PRODUCT,
    simplify=_as_products,
)
