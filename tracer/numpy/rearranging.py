"""Adding, removing and rearranging elements: `repeat`, `roll`, `insert`, `pad` and `block`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, is_inexact
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import MOST_AXES, NumpyArray, Shape
from tracer.numpy import reductions, statistics
from tracer.numpy.arguments import (
    Axes,
    ShapeLike,
    checked_axes,
    checked_axis,
    checked_shape,
    flat_or_along,
    integers,
    refuse,
    require_choice,
)
from tracer.numpy.creation import arange, full, linspace
from tracer.numpy.cumulative import cumsum
from tracer.numpy.manipulation import (
    column_stack,
    concatenate,
    flip,
    moveaxis,
    ravel,
    squeeze,
    tile,
    with_axes,
)
from tracer.numpy.promotion import ArrayLike, cast, converted, operand
from tracer.numpy.subscripts import At, get, getitem, index_along, safe_start, slice_along
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.indexing import window_shape
from tracer.primitives.literals import constant_value
from tracer.primitives.type_rules import ANY
from tracer.primitives.views import positions

__all__ = ["block", "c_", "delete", "insert", "pad", "r_", "repeat", "resize", "roll", "trim_zeros"]


# Up to this many runs of neighbours are copied one by one, which beats a gather of each element.
_FEW_RUNS = 8
_NEGATIVE_COUNT = "repeat needs counts of zero or more, got {}."


def _whole(name: str, value: ArrayLike) -> Array:
    x = operand(value)
    if x.dtype.kind == "f" and x.size:
        raise DTypeError(f"{name} needs integers, got {x.type}.\nConvert them with `.astype(int)`.")
    return cast(x, INT64)


@at_once(np.ndarray.repeat, kinds=ANY)
def repeat(
    a: ArrayLike,
    repeats: ArrayLike,
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
) -> Array:
    """Return each element of `a` along `axis`, as often as `repeats` says for all or for each.

    Traced counts need `total_repeat_length`. The result is cut to it, or filled up with the last
    element of `a`.
    """
    x, axis = flat_or_along("repeat", with_axes(a, 1), axis)
    counts, length = _whole("repeat", repeats), x.shape[axis]
    if counts.shape not in ((), (1,), (length,)):
        raise ShapeError(
            f"repeat needs one count, or one for each of {length} elements, got {counts.type}."
        )
    if total_repeat_length is not None:
        (total,) = checked_shape("repeat", total_repeat_length)
        sources = _sources(prim.broadcast_to(counts, (length,)), total)
        return get(x, (slice(None),) * axis + (sources,), "clip")
    known = counts.known_value("`repeat` without `total_repeat_length=`")
    if (known < 0).any():
        raise ValueError(_NEGATIVE_COUNT.format(known.min()))
    if known.size != 1:
        return index_along(x, axis, np.arange(length).repeat(known))
    count, before, after = known.item(), x.shape[:axis], x.shape[axis + 1 :]
    kept = tuple(i for i in range(x.ndim + 1) if i != axis + 1)
    copies = prim.broadcast(x, (*before, length, count, *after), kept)
    return prim.reshape(copies, (*before, length * count, *after))


def _sources(counts: Array, total: int) -> Array:
    """Count, for each place in the result, the elements whose copies all come before it."""
    refuse(prim.less(counts, 0), counts, _NEGATIVE_COUNT)
    ends = cumsum(slice_along(counts, 0, None, -1))
    return cumsum(At(prim.full((total,), 0, INT64))[ends].add(1, mode="drop"))


@at_once(lambda a, shift, axis=None: np.roll(a, integers(shift), axis), kinds=ANY)
def roll(a: ArrayLike, shift: ArrayLike, axis: Axes = None) -> Array:
    """Return `a` shifted along `axis`, with what leaves at one end coming back at the other."""
    x = operand(a)
    if axis is None:
        return prim.reshape(roll(ravel(x), shift, 0), x.shape)
    shifts, axes = with_axes(_whole("roll", shift), 1), integers(axis)
    if shifts.ndim > 1 or len({1, shifts.size, len(axes)}) > 2:
        raise ShapeError(
            f"roll needs one shift, or one for each axis in {axis}, got {shifts.type}."
        )
    cuts, known = [0] * x.ndim, constant_value(shifts)
    for which, given in np.broadcast(np.arange(shifts.size), axes):
        along = checked_axis("roll", given, x.ndim)
        size = max(x.shape[along], 1)
        if known is not None:
            cuts[along] = (cuts[along] - int(known[which])) % size
        elif x.size:
            amount = prim.remainder(getitem(shifts, int(which)), size)
            twice = prim.concatenate([x, x], along)
            x = prim.gather(twice, [prim.sub(size, amount)], [along], [size])
    return _swapped(x, cuts)


def _swapped(x: Array, cuts: list[int], axis: int = 0) -> Array:
    """Exchange the sides of each cut of `x`. All cuts come first, so each block moves once."""
    if axis == x.ndim:
        return x
    if not cuts[axis]:
        return _swapped(x, cuts, axis + 1)
    sides = slice_along(x, axis, cuts[axis], None), slice_along(x, axis, None, cuts[axis])
    return prim.concatenate([_swapped(side, cuts, axis + 1) for side in sides], axis)


@at_once(np.resize, kinds=ANY)
def resize(a: ArrayLike, new_shape: ShapeLike) -> Array:
    """Repeat the elements of `a` as far as `new_shape` has room. No elements give zeros."""
    x, shape = ravel(a), checked_shape("resize", new_shape)
    if not x.size:
        return prim.full(shape, 0, x.dtype)
    copies, rest = divmod(math.prod(shape), x.size)
    parts = [tile(x, copies), slice_along(x, 0, 0, rest)]
    return prim.reshape(prim.concatenate(parts, 0), shape)


def _known_indices(name: str, obj: Any) -> Any:
    if isinstance(obj, slice):
        return obj
    given = operand(obj)
    indices = given if given.dtype.kind == "b" else _whole(name, given)
    return indices.known_value(f"the indices of `{name}`", keeps_gradient=True)


def _in_order(sources: list[Array], axis: int, order: NumpyArray) -> Array:
    """Return the elements at `order` in one source, or in two that are joined along `axis`."""
    size = sources[0].shape[axis]
    breaks = np.flatnonzero((np.diff(order) != 1) | (order[1:] == size)) + 1
    if len(breaks) >= _FEW_RUNS or not order.size:
        return index_along(prim.concatenate(sources, axis), axis, order)
    pieces = []
    for run in np.split(order, breaks):
        source, start = (sources[0], run[0]) if run[0] < size else (sources[1], run[0] - size)
        pieces.append(prim.slice_axis(source, axis, int(start), len(run)))
    return prim.concatenate(pieces, axis)


@at_once(np.delete, kinds=ANY)
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    """Leave out the elements of `arr` at `obj` along `axis`. Only a single index may be traced."""
    x, axis = flat_or_along("delete", with_axes(arr, 1), axis)
    if isinstance(obj, Array) and not isinstance(obj, Concrete) and obj.ndim == 0 and x.size:
        place = safe_start(_whole("delete", obj), x.shape[axis], axis, "raise").position
        early, late = slice_along(x, axis, None, -1), slice_along(x, axis, 1, None)
        return prim.select(prim.less(positions(early.shape, axis), place), early, late)
    return _in_order([x], axis, np.delete(np.arange(x.shape[axis]), _known_indices("delete", obj)))


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """Put `values` before the elements of `arr` at `obj`, which cannot be traced, along `axis`."""
    x, axis = flat_or_along("insert", with_axes(arr, 1), axis)
    size, places = x.shape[axis], _known_indices("insert", obj)
    new = with_axes(converted(values, x.dtype), x.ndim)
    if (old := eager_value(x)) is not None and (fresh := eager_value(new)) is not None:
        return Concrete(np.insert(old, places, fresh, axis), x.weak)
    if isinstance(places, slice):
        places = np.arange(size)[places]
    elif places.dtype.kind == "b":
        places = np.flatnonzero(places)
    elif places.ndim == 0:
        new = moveaxis(new, 0, axis)
    count = new.shape[axis] if places.size == 1 else places.size
    new = prim.broadcast_to(new, window_shape(x.shape, (axis,), (count,)))
    order = np.insert(np.arange(size), places, np.arange(size, size + count))
    return _in_order([x, new], axis, order).with_weak(x.weak)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axes = None) -> Array:
    """Return `filt` without the zeros at its front and back. Its values fix the shape."""
    x, sides = operand(filt), trim.lower()
    require_choice("trim_zeros", "trim", sides, ("f", "b", "fb", "bf"))
    key = [slice(None)] * x.ndim
    for along in checked_axes("trim_zeros", axis, x.ndim):
        is_used = reductions.any(x, [other for other in range(x.ndim) if other != along])
        used = np.flatnonzero(is_used.known_value("`trim_zeros`", keeps_gradient=True)).tolist()
        start = used[0] if used and "f" in sides else 0
        key[along] = slice(start, used[-1] + 1 if "b" in sides else None) if used else slice(0)
    return getitem(x, tuple(key))


# Each mode of `pad` makes the two borders of an axis, and the axes are padded in turn.
_BEFORE, _AFTER = range(2)
_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": statistics.median,
}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


# NumPy would leave an "empty" border unset.
@at_once(np.pad, kinds=ANY, when=lambda a, pad_width, mode="constant": mode != "empty")
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """Add a border. Widths and values are one for all, a pair, or a pair for each axis.

    The modes are NumPy's, with `constant_values`, `end_values`, `reflect_type` and `stat_length`.
    """
    if mode not in _OPTIONS:
        error = NotImplementedError if callable(mode) else ValueError
        raise error(f"pad takes a mode among {list(_OPTIONS)}, got {mode!r}.")
    option = kwargs.pop(_OPTIONS[mode] or "", None)
    if kwargs:
        raise ValueError(f"pad with mode={mode!r} does not take {list(kwargs)}.")
    x = operand(array)
    if isinstance(pad_width, dict):
        named = {checked_axis("pad", axis, x.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(named.get(axis, 0), 2) for axis in range(x.ndim)]
    widths = _pairs(x, pad_width)
    if mode == "empty" or (mode == "constant" and _is_plain_zero(option)):
        return prim.pad(x, [low for low, _ in widths], [high for _, high in widths])

    border = _border_maker(x, mode, option)
    for axis, pair in enumerate(widths):
        if any(pair) and not x.shape[axis] and mode != "constant":
            raise ValueError(f"pad can extend an empty axis only by constants, got {x.type}.")
        before, after = ([border(x, axis, side, n)] if n else [] for side, n in enumerate(pair))
        x = prim.concatenate([*before, x, *after], axis).with_weak(x.weak)
    return x


def _pairs(x: Array, widths: Any) -> list[list[int]]:
    given = np.asarray(widths)
    if given.dtype.kind not in "iu" or (given < 0).any():
        raise ValueError(f"pad needs whole widths of zero or more, got {widths}.")
    try:
        return list(np.broadcast_to(given, (x.ndim, 2)).tolist())
    except ValueError:
        raise ShapeError(
            f"pad needs one width, a pair, or a pair for each axis of {x.type}, got {widths}."
        ) from None


def _is_plain_zero(value: ArrayLike) -> bool:
    return value is None or (isinstance(value, int | float) and not (value or np.signbit(value)))


def _border_maker(x: Array, mode: str, option: Any) -> Callable[[Array, int, int, int], Array]:
    """Return a function from an array, an axis, a side and a width to that border."""
    if mode == "constant":
        return functools.partial(_constant, full((x.ndim, 2), option, x.dtype))
    if mode == "linear_ramp":
        dtype = x.dtype if is_inexact(x.dtype) else None
        return functools.partial(_ramp, full((x.ndim, 2), 0 if option is None else option, dtype))
    if mode in _STATISTICS:
        lengths = _pairs(x, max(x.shape, default=0) if option is None else option)
        return functools.partial(_statistic, _STATISTICS[mode], lengths)
    require_choice("pad", "reflect_type", option, (None, "even", "odd"))
    return functools.partial(_odd_image if option == "odd" else _image, mode)


def _shape(x: Array, axis: int, width: int) -> Shape:
    return window_shape(x.shape, (axis,), (width,))


def _end(x: Array, axis: int, side: int, length: int = 1) -> Array:
    start = max(x.shape[axis] - length, 0) if side == _AFTER else 0
    return slice_along(x, axis, start, start + length)


def _constant(values: Array, x: Array, axis: int, side: int, width: int) -> Array:
    return prim.broadcast_to(getitem(values, (axis, side)), _shape(x, axis, width))


def _ramp(ends: Array, x: Array, axis: int, side: int, width: int) -> Array:
    edge = squeeze(_end(x, axis, side), axis)
    inwards = linspace(getitem(ends, (axis, side)), edge, width, False, dtype=x.dtype, axis=axis)
    return flip(inwards, axis) if side == _AFTER else inwards


def _statistic(
    function: Callable[..., Array], lengths: Any, x: Array, axis: int, side: int, width: int
) -> Array:
    value = function(_end(x, axis, side, lengths[axis][side]), axis, keepdims=True)
    if value.dtype != x.dtype:
        value = cast(value if x.dtype.kind == "b" else prim.round(value), x.dtype)
    return prim.broadcast_to(value, _shape(x, axis, width))


def _image(mode: str, x: Array, axis: int, side: int, width: int) -> Array:
    """Return copies of the elements that the places of a border stand for."""
    size = x.shape[axis]
    if mode == "edge" or size == 1:
        return prim.broadcast_to(_end(x, axis, side), _shape(x, axis, width))
    places: NumpyArray = np.arange(width) + (size if side == _AFTER else -width)
    if mode == "wrap":
        sources = places % size
    else:
        repeats_edge = mode == "symmetric"
        period = 2 * (size - 1 + repeats_edge)
        sources = np.minimum(places % period, period - repeats_edge - places % period)
    if width < size:
        return prim.slice_axis(x, axis, int(sources[0]), width, 1 if mode == "wrap" else -1)
    return index_along(x, axis, sources)


def _odd_image(mode: str, x: Array, axis: int, side: int, width: int) -> Array:
    if width > x.shape[axis] - (mode == "reflect"):
        raise NotImplementedError(
            f"pad makes one odd reflection at most, got a width of {width} for {x.type}.\n"
            "Pad several times."
        )
    return prim.sub(prim.mul(_end(x, axis, side), 2), _image(mode, x, axis, side, width))


def block(arrays: Any) -> Array:
    """Join nested lists of arrays: the innermost lists along the last axis, and so on outwards."""
    depth, first = 0, arrays
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
        if depth > MOST_AXES:
            raise ValueError(f"block needs lists nested at most {MOST_AXES} deep, got deeper ones.")

    def joined(item: Any, levels: int) -> Array:
        if isinstance(item, tuple):
            raise TypeError("block needs lists to arrange the blocks, got a tuple.")
        if isinstance(item, list) != (levels > 0) or (levels and not item):
            raise ValueError(f"block needs lists that are not empty, all nested {depth} deep.")
        if not levels:
            return with_axes(item, depth)
        parts = [joined(part, levels - 1) for part in item]
        rank = max(part.ndim for part in parts)
        return concatenate([with_axes(part, rank) for part in parts], -levels)

    return joined(arrays, depth)


class _Joiner:
    """Joins the items of an index. A slice is a range, in which a step of `5j` means 5 points."""

    def __init__(self, join: Callable[[Sequence[Array]], Array]) -> None:
        self._join = join

    def __getitem__(self, key: Any) -> Array:
        return self._join([_item(item) for item in (key if isinstance(key, tuple) else (key,))])


def _item(item: Any) -> Array:
    if isinstance(item, str):
        raise NotImplementedError(
            f"r_ and c_ take no directives, got {item!r}.\nUse `concatenate` with an axis."
        )
    if not isinstance(item, slice):
        return with_axes(operand(item), 1)
    start = 0 if item.start is None else item.start
    if isinstance(item.step, complex):
        points: Array = linspace(start, item.stop, int(abs(item.step)))
        return points
    return arange(start, item.stop, item.step)


r_ = _Joiner(concatenate)
c_ = _Joiner(column_stack)
