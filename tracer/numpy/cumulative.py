"""Prefix sums and other scans, and their inverses: differences, gradients and integrals."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.algorithms.prefix_sum import cumulate
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32, is_inexact
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import NumpyArray, turns
from tracer.numpy.arguments import (
    Axes,
    checked_axes,
    checked_axis,
    named,
    refuse_out,
    require_axes,
    require_choice,
)
from tracer.numpy.elementwise import absolute, subtract
from tracer.numpy.logic import not_equal, where
from tracer.numpy.manipulation import concatenate, moveaxis, ravel
from tracer.numpy.promotion import (
    ArrayLike,
    as_float,
    as_inexact,
    cast,
    operand,
    promote_exactly,
    promote_for,
)
from tracer.numpy.reductions import accumulator, numpy_sum, sum, without_nan
from tracer.numpy.subscripts import slice_along
from tracer.primitives.fast_path import at_once
from tracer.primitives.indexing import window_shape
from tracer.primitives.reductions import SHORT_SUM
from tracer.primitives.type_rules import ANY, NUMBERS

__all__ = [
    "cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "diff", "ediff1d", "gradient",
    "nancumprod", "nancumsum", "trapezoid", "unwrap",
]  # fmt: skip


Scan = Callable[..., Array]

_NEUTRAL = {"add": 0, "mul": 1}
_NOUNS = {"add": "sum", "mul": "product", "logaddexp": "`logsumexp`"}
_FOR_BOOLS = {"add": "maximum", "mul": "minimum"}


def _running(x: Array, combine: str, axis: int, reverse: bool = False) -> Array:
    combine = _FOR_BOOLS.get(combine, combine) if x.dtype.kind == "b" else combine
    return cumulate(x, combine=combine, axis=axis, reverse=bool(reverse))


def _accumulate(
    name: str, combine: str, a: ArrayLike, axis: int | None, dtype: Any, out: None
) -> Array:
    refuse_out(name, out)
    x = accumulator(a, dtype)
    if axis is None or not x.ndim:
        x = prim.reshape(x, (x.size,))
    return _running(x, combine, checked_axis(name, axis or 0, x.ndim))


def _short_cumsum(a: NumpyArray, axis: int | None = None) -> NumpyArray:
    if a.size > SHORT_SUM and a.dtype == FLOAT32:
        raise OverflowError("NumPy's float32 total may stop growing.")
    return a.cumsum(axis)


def _flattening(name: str, combine: str, theirs: Any, skips_nan: bool = False) -> Scan:
    """Make one of NumPy's scans, which flatten the array if they are given no axis."""

    def function(
        a: ArrayLike, axis: int | None = None, dtype: Any = None, out: None = None
    ) -> Array:
        x = without_nan(a, _NEUTRAL[combine]) if skips_nan else a
        return _accumulate(name, combine, x, axis, dtype, out)

    doc = f"Return the running {_NOUNS[combine]} along `axis`, or of the flattened array."
    doc += f"\n\nNaN counts as {_NEUTRAL[combine]}." * skips_nan
    return at_once(theirs, kinds=ANY)(named(name, doc, function))


cumsum = _flattening("cumsum", "add", _short_cumsum)
cumprod = _flattening("cumprod", "mul", np.ndarray.cumprod)
nancumsum = _flattening(
    "nancumsum", "add", lambda a, axis=None: _short_cumsum(np.where(a == a, a, 0), axis), True
)
nancumprod = _flattening("nancumprod", "mul", np.nancumprod, True)


def _standard(name: str, combine: str, theirs: Any) -> Scan:
    """Make one of the Array API's scans, which never flatten."""

    def function(
        x: ArrayLike,
        /,
        *,
        axis: int | None = None,
        dtype: Any = None,
        out: None = None,
        include_initial: bool = False,
    ) -> Array:
        values = operand(x, borrow=True)
        if axis is None and values.ndim > 1:
            raise ShapeError(f"{name} needs an `axis` for more than a vector, got {values.type}.")
        result = _accumulate(name, combine, values, axis, dtype, out)
        if not include_initial:
            return result
        along = (axis or 0) % result.ndim
        shape = (*result.shape[:along], 1, *result.shape[along + 1 :])
        first = prim.full(shape, _NEUTRAL[combine], result.dtype).with_weak(result.weak)
        return prim.concatenate([first, result], along)

    doc = f"Return the running {_NOUNS[combine]}, which may begin with that of no elements."
    gate = at_once(theirs, kinds=ANY, when=lambda x, axis=None: axis is not None or x.ndim < 2)
    return gate(named(name, doc, function))


cumulative_sum = _standard("cumulative_sum", "add", _short_cumsum)
cumulative_prod = _standard("cumulative_prod", "mul", np.ndarray.cumprod)


def _strict(name: str, combine: str, theirs: Any = None) -> Scan:
    """Make one of `lax`'s scans. Only floats take the fast path, since NumPy widens integers."""

    def function(x: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
        values = as_float(x) if combine == "logaddexp" else operand(x, borrow=True)
        return _running(values, combine, checked_axis(name, axis, values.ndim), reverse)

    noun = _NOUNS.get(combine, combine)
    doc = f"Return the running {noun} along `axis`, from its end if `reverse`. No integer widens."
    gate = at_once(lambda x, axis=0: theirs(x, checked_axis(name, axis, x.ndim)))
    return gate(named(name, doc, function)) if theirs else named(name, doc, function)


cummax = _strict("cummax", "maximum", np.maximum.accumulate)
cummin = _strict("cummin", "minimum", np.minimum.accumulate)
cumlogsumexp = _strict("cumlogsumexp", "logaddexp")
lax_cumsum = _strict("cumsum", "add", _short_cumsum)
lax_cumprod = _strict("cumprod", "mul", np.ndarray.cumprod)


lax_cumsum.__module__ = lax_cumprod.__module__ = "tracer.lax"  # Pickle finds them by name there.


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """Compute the running totals of a tree of arrays, by an associative `fn(earlier, later)`.

    `fn` gets many pairs at once, along that axis. It is called about `2 * log2(length)` times.
    """
    leaves, structure = tree.flatten(elems)
    arrays = [operand(leaf) for leaf in leaves]
    axes = [checked_axis("associative_scan", axis, x.ndim) for x in arrays]
    lengths = {x.shape[along] for x, along in zip(arrays, axes, strict=True)}
    if len(lengths) != 1:
        raise ShapeError(
            f"associative_scan needs arrays of one length along axis {axis}, got "
            f"{[x.type for x in arrays]}."
        )

    def part(xs: list[Array], start: int, size: int, step: int) -> list[Array]:
        return [prim.slice_axis(*pair, start, size, step) for pair in zip(xs, axes, strict=True)]

    def joined(earlier: list[Array], later: list[Array]) -> list[Array]:
        results, returned = tree.flatten(fn(*map(structure.unflatten, (earlier, later))))
        results = [operand(result) for result in results]
        if not returned.pairs_with(structure) or [x.type for x in results] != [
            x.type for x in later
        ]:
            raise TypeError(
                f"associative_scan needs a function that returns what it takes, but {structure} of "
                f"{[x.type for x in later]} becomes {returned} of {[x.type for x in results]}."
            )
        return results

    def totals(xs: list[Array], length: int) -> list[Array]:
        """Scan the pairs for the totals at odd places, each of which gives the next total."""
        if length < 2:
            return xs
        half, rest = length // 2, (length - 1) // 2
        odd = totals(joined(part(xs, 0, half, 2), part(xs, 1, half, 2)), half)
        even = part(xs, 0, 1, 1)
        if rest:
            later = joined(part(odd, 0, rest, 1), part(xs, 2, rest, 2))
            even = [prim.concatenate(pair, i) for *pair, i in zip(even, later, axes, strict=True)]
        return [_interleaved(*each) for each in zip(even, odd, axes, strict=True)]

    (length,) = lengths
    if reverse and length:
        turned = totals(part(arrays, length - 1, length, -1), length)
        return structure.unflatten(part(turned, length - 1, length, -1))
    return structure.unflatten(totals(arrays, length))


def _interleaved(even: Array, odd: Array, axis: int) -> Array:
    outer, count, inner = even.shape[:axis], even.shape[axis], even.shape[axis + 1 :]
    filled = prim.pad(odd, (0,) * odd.ndim, np.subtract(even.shape, odd.shape).tolist())
    columns = [prim.reshape(x, (*outer, count, 1, *inner)) for x in (even, filled)]
    both = prim.reshape(prim.concatenate(columns, axis + 1), (*outer, 2 * count, *inner))
    return prim.slice_axis(both, axis, 0, count + odd.shape[axis])


@at_once(lambda a, n=1, axis=-1: np.diff(a, n, axis), kinds=ANY)
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Array:
    """Take the differences of neighbours along `axis`, `n` times, once the ends are joined on."""
    x = operand(a)
    require_axes("diff", x, 1)
    if n < 0:
        raise ValueError(f"diff needs an order of zero or more, got {n}.")
    axis = checked_axis("diff", axis, x.ndim)
    if n:
        end = window_shape(x.shape, (axis,), (1,))
        x, *ends = promote_for(x, *[part for part in (prepend, append) if part is not None])
        parts = [x, *ends] if prepend is None else [ends[0], x, *ends[1:]]
        x = concatenate([y if y.ndim else prim.broadcast_to(y, end) for y in parts], axis)
    difference = not_equal if x.dtype.kind == "b" else subtract
    for _ in turns("diff", min(n, x.shape[axis])):
        x = difference(slice_along(x, axis, 1, None), slice_along(x, axis, None, -1))
    return x


@at_once(lambda ary: np.ediff1d(ary), kinds=NUMBERS)
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    """Return the differences of the flattened `ary`, between `to_begin` and `to_end`."""
    x = ravel(ary)
    parts = [ravel(y) for y in (to_begin, subtract(x[1:], x[:-1]), to_end) if y is not None]
    if not is_inexact(x.dtype) and any(is_inexact(y.dtype) and y.size for y in parts):
        raise DTypeError(f"ediff1d needs ends that {x.type} can hold, got floats.")
    return concatenate(parts, dtype=x.dtype).with_weak(x.weak)


@at_once(np.gradient)
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    """Return central differences along each axis: an array for one axis, else a tuple.

    The spacing is one number for all axes, or for each a number or a vector of coordinates.
    """
    y = as_inexact(f)
    axes = checked_axes("gradient", axis, y.ndim)
    spacings = [operand(spacing) for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and spacings[0].ndim == 0:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(
            f"gradient needs a spacing for each of {len(axes)} axes, got {len(varargs)}."
        )
    require_choice("gradient", "edge_order", edge_order, (1, 2))
    slopes = tuple(
        moveaxis(_slopes(moveaxis(y, along, -1), spacing, edge_order), -1, along)
        for along, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _slopes(y: Array, spacing: Array, edge_order: int) -> Array:
    """Return central differences along the last axis, and one-sided ones at its ends."""
    size = y.shape[-1]
    if size <= edge_order or spacing.shape not in ((), (size,)):
        raise ShapeError(
            f"gradient needs more than {edge_order} samples along an axis, and one spacing or a "
            f"coordinate for each, got {size} samples and {spacing.type}."
        )
    steps = diff(promote_exactly(spacing, floating=True)[0]) if spacing.ndim else spacing
    steps = cast(steps, y.dtype, y.weak)
    gaps = prim.broadcast_to(steps, (size - 1,))

    def chord(start: int, stop: int) -> Array:
        return diff(y[..., start : stop + 1]) / gaps[start:stop]

    def edge(outer: int, inner: int) -> Array:
        slope = chord(outer, outer + 1)
        if edge_order == 1:
            return slope
        share = gaps[outer] / (gaps[outer] + gaps[inner])
        return slope + share * (slope - chord(inner, inner + 1))

    if spacing.ndim:
        before, after = gaps[:-1], gaps[1:]
        middle = (after * chord(0, size - 2) + before * chord(1, size - 1)) / (before + after)
    else:
        middle = (y[..., 2:] - y[..., :-2]) / (2 * steps)
    return concatenate([edge(0, 1), middle, edge(size - 2, size - 3)], -1)


@at_once(lambda y: numpy_sum((y[..., 1:] + y[..., :-1]) * 0.5, -1))
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """Integrate along `axis` the lines between samples, which lie at `x`, or `dx` apart."""
    heights, widths = as_inexact(y), dx
    along = checked_axis("trapezoid", axis, heights.ndim)
    if x is not None:
        places = operand(x)
        if places.ndim == 1:
            widths = prim.reshape(
                diff(places), (max(places.size - 1, 0),) + (1,) * (heights.ndim - along - 1)
            )
        else:
            widths = diff(places, axis=axis)
    sides = slice_along(heights, along, 1, None) + slice_along(heights, along, None, -1)
    return sum(sides * widths * 0.5, axis)


@at_once(np.unwrap)
def unwrap(
    p: ArrayLike, discont: ArrayLike = None, axis: int = -1, *, period: ArrayLike = 2 * math.pi
) -> Array:
    """Add whole periods to `p`, so that no step is longer than `discont` or half a period."""
    x, period = promote_for(p, period)
    axis = checked_axis("unwrap", axis, x.ndim)
    steps = diff(x, axis=axis)
    half = period / 2 if x.dtype.kind == "f" else period // 2
    wrapped = (steps + half) % period - half
    # A step of exactly half a period keeps its sign.
    wrapped = where((2 * wrapped == -period) & (steps > 0), half, wrapped)
    is_small = absolute(steps) < (period / 2 if discont is None else discont)
    corrections = cumsum(where(is_small, 0, wrapped - steps), axis, x.dtype)
    rest = slice_along(x, axis, 1, None) + corrections.with_weak(x.weak)
    return concatenate([slice_along(x, axis, None, 1), rest], axis)
