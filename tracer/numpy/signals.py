"""Signals: convolution, correlation, interpolation and window functions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import checked_shape, named
from tracer.numpy.cumulative import diff
from tracer.numpy.elementwise import absolute, maximum
from tracer.numpy.floating_point import imag, iscomplexobj, real
from tracer.numpy.logic import isfinite, isinf, where
from tracer.numpy.manipulation import concatenate, flip, with_axes
from tracer.numpy.promotion import ArrayLike, cast, operand, promote, promote_exactly, promote_for
from tracer.numpy.sorting import argsort, searchsorted
from tracer.numpy.subscripts import get
from tracer.primitives import convolution
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.type_rules import ANY

__all__ = [
    "bartlett", "blackman", "convolve", "correlate", "hamming", "hanning", "interp", "kaiser",
]  # fmt: skip


def _vectors(name: str, a: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
    x, y = (with_axes(z, 1) for z in promote(a, v))
    if x.ndim > 1 or y.ndim > 1 or not (x.size and y.size):
        raise ShapeError(
            f"{name} needs two vectors that are not empty, got {x.type} and {y.type}.\n"
            "For many at once, use `vmap`."
        )
    return x, y


def _convolved(name: str, x: Array, y: Array, mode: str, leans_right: bool = False) -> Array:
    spare = min(x.size, y.size) - 1
    low = (spare + (not leans_right)) // 2
    ends = {"full": (spare, spare), "same": (low, spare - low), "valid": (0, 0)}
    if mode not in ends:
        raise ValueError(f"{name} takes a mode among {list(ends)}, got {mode!r}.")
    if x.dtype.kind == "b":
        return prim.not_equal(convolution.convolve(cast(x, INT64), cast(y, INT64), *ends[mode]), 0)
    return convolution.convolve(x, y, *ends[mode])


@at_once(np.convolve, 2, ANY)
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full", *, precision: Any = None) -> Array:
    """Convolve two vectors: in "full", to the "same" size as the longer, or only where "valid"."""
    return _convolved("convolve", *_vectors("convolve", a, v), mode)


@at_once(np.correlate, 2, ANY)
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid", *, precision: Any = None) -> Array:
    """Return the sum of `a[n + k] * conj(v[n])` for each lag `k`, with the modes of `convolve`."""
    x, y = _vectors("correlate", a, v)
    return _convolved("correlate", x, flip(prim.conj(y)), mode, leans_right=x.size < y.size)


@at_once(lambda x, xp, fp: np.interp(x, xp, fp).astype(x.dtype), 3)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: ArrayLike = None,
) -> Array:
    """Interpolate at `x` by straight lines between the points `(xp, fp)`, where `xp` increases.

    Beyond its ends they are `left` and `right`, by default the ends of `fp`. With a `period`,
    `x` and `xp` are taken modulo that, and `xp` may have any order.
    """
    if iscomplexobj(fp):

        def of(part: Callable[[ArrayLike], Array]) -> Array:
            ends = [None if end is None else part(end) for end in (left, right)]
            return interp(x, xp, part(fp), ends[0], ends[1], period)

        return prim.make_complex(of(real), of(imag))
    places, knots = promote_exactly(x, xp, floating=True)
    # Wide places are subtracted in float64, but do not widen the result.
    values = promote_for(fp, x, xp, floating=True)[0]
    if values.dtype.itemsize > places.dtype.itemsize:
        places, knots = (cast(operand(y), values.dtype, values.weak) for y in (x, xp))
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(
            "interp needs vectors `xp` and `fp` of one size that are not empty, "
            f"got {knots.type} and {values.type}."
        )
    arrays: list[Any] = [eager_value(table) for table in (places, knots, values)]
    are_numbers = all(isinstance(option, int | float | None) for option in (left, right, period))
    if are_numbers and all(array is not None for array in arrays):
        found = np.interp(arrays[0], arrays[1], arrays[2], left, right, period)
        return Concrete(np.asarray(found, values.dtype), values.weak)
    if period is None:
        ends = [
            values[end] if given is None else cast(operand(given), values.dtype, values.weak)
            for given, end in ((left, 0), (right, -1))
        ]
        inside = where(places < knots[0], ends[0], _on_lines(places, knots, values))
        return where(places > knots[-1], ends[1], inside)

    if isinstance(period, int | float) and period == 0:
        raise ValueError("interp needs a period other than 0.")
    period = absolute(period)
    order = argsort(knots % period)
    knots, values = get(knots % period, order, "clip"), get(values, order, "clip")
    knots = concatenate([knots[-1:] - period, knots, knots[:1] + period])
    return _on_lines(places % period, knots, concatenate([values[-1:], values, values[:1]]))


def _on_lines(places: Array, knots: Array, values: Array) -> Array:
    """Return the value at each place of the line that starts at the last knot before it."""
    if knots.size == 1:
        return prim.broadcast_to(values[0], places.shape)
    gaps, starts, ends = cast(diff(knots), values.dtype, values.weak), values[:-1], values[1:]
    # A line that starts at an infinity stays there, unless it ends at the other.
    rises = where(isinf(starts), where(isfinite(ends), 0, ends), ends - starts)
    slopes = rises / where(prim.equal(gaps, 0), 1, gaps)
    # The last knot begins a line of its own, so that its value too is met exactly.
    slopes = concatenate([slopes, slopes[-1:]])
    line = maximum(searchsorted(knots, places, "right") - 1, 0)
    knot, value, slope = (get(table, line, "clip") for table in (knots, values, slopes))
    is_exact = prim.equal(places, knot) & ~isfinite(slope)
    return where(is_exact, value, slope * cast(places - knot, values.dtype, values.weak) + value)


def _window(theirs: Callable[..., Any]) -> Callable[..., Array]:
    """Wrap one of NumPy's windows, which depends on no array and so is a constant."""

    def function(M: int, *args: float, **kwargs: float) -> Array:
        values = theirs(*checked_shape(theirs.__name__, M), *args, **kwargs)
        return Concrete(values.astype(dtypes.DEFAULT_FLOAT, copy=False))

    doc = f"Return the window of `M` points that `numpy.{theirs.__name__}` gives."
    return named(theirs.__name__, doc, function)


bartlett = _window(np.bartlett)
blackman = _window(np.blackman)
hamming = _window(np.hamming)
hanning = _window(np.hanning)
kaiser = _window(np.kaiser)
