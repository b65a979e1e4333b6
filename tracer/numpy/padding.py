"""`pad`. Each mode makes the two borders of an axis, and the axes are padded in turn."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Shape
from tracer.eager.fast_path import at_once
from tracer.numpy import quantiles, reductions
from tracer.numpy.arguments import checked_axis
from tracer.numpy.creation import full, linspace
from tracer.numpy.indexing import getitem, slice_along
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.numpy.shapes import flip, squeeze
from tracer.primitives.indexing import window_shape
from tracer.primitives.type_rules import ANY

__all__ = ["pad"]

_BEFORE, _AFTER = range(2)
_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": quantiles.median,
}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty")),
}


def _numpy_pad(a: Any, pad_width: Any, mode: Any = "constant") -> Any:
    # NumPy would leave an "empty" border unset.
    return np.pad(a, pad_width, mode.replace("empty", "constant"))


@at_once(_numpy_pad, kinds=ANY)
def pad(array: ArrayLike, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Array:
    """`array` with a border. Widths and values are one for all, a pair, or a pair for each axis.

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
    """A function from an array, an axis, a side and a width to that border."""
    if mode == "constant":
        return functools.partial(_constant, full((x.ndim, 2), option, x.dtype))
    if mode == "linear_ramp":
        dtype = x.dtype if x.dtype.kind == "f" else None
        return functools.partial(_ramp, full((x.ndim, 2), 0 if option is None else option, dtype))
    if mode in _STATISTICS:
        lengths = _pairs(x, max(x.shape, default=0) if option is None else option)
        return functools.partial(_statistic, _STATISTICS[mode], lengths)
    if option not in (None, "even", "odd"):
        raise ValueError(f"pad takes reflect_type='even' or 'odd', got {option!r}.")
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
    """Copies of the elements that the places of a border stand for."""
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
    return getitem(x, (slice(None),) * axis + (sources,))


def _odd_image(mode: str, x: Array, axis: int, side: int, width: int) -> Array:
    if width > x.shape[axis] - (mode == "reflect"):
        raise NotImplementedError(
            f"pad makes one odd reflection at most, got a width of {width} for {x.type}.\n"
            "Pad several times."
        )
    return prim.sub(prim.mul(_end(x, axis, side), 2), _image(mode, x, axis, side, width))
