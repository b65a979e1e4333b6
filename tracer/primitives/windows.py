"""Sliding windows and their transpose, of which convolutions and pooling are made.

A convolution is a `dot` with windows, and pooling a reduction of them. Windows are a view, so
compiled code stores none, and the rules of those primitives give every derivative.
"""

import math
from collections.abc import Sequence
from itertools import groupby, product
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind
from tracer.core.tracing import bind
from tracer.primitives import views
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.elementwise import select


class Phase(NamedTuple):
    """Places that the same number of windows reach, in a regular grid.

    Place `(q, r)` of the grid is the sum of tap `r + t * tap_step` of window `q - t * window_step`
    over `t` in `range(terms)`. Some of those windows may not exist.
    """

    windows: range
    taps: range
    terms: int


class Slide(NamedTuple):
    """Along `axis`, tap `j` of window `i` is place `i * stride + j * dilation - low` of `size`."""

    axis: int
    size: int
    number: int
    """There are this many windows."""
    width: int
    stride: int = 1
    dilation: int = 1
    low: int = 0

    @property
    def reach(self) -> int:
        """Count the places from the first tap of the first window to the last of the last."""
        span = (self.number - 1) * self.stride + (self.width - 1) * self.dilation + 1
        return span if self.number and self.width else 0

    @property
    def tap_step(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def window_step(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    def phases(self) -> list[Phase]:
        def grid(tap: int) -> tuple[range, int]:
            offset = self.low - tap * self.dilation
            places = range(-(-offset // self.stride), -(-(offset + self.size) // self.stride))
            return places, len(range(tap, self.width, self.tap_step))

        found = []
        for (places, terms), run in groupby(range(min(self.tap_step, self.width)), grid):
            taps = list(run)
            found += [Phase(places, range(taps[0], taps[-1] + 1), terms)] * bool(places)
        return found

    def overhang(self) -> tuple[int, int]:
        """Count the missing windows that the phases ask for, before the first and after."""
        phases = self.phases()
        firsts = [x.windows.start - (x.terms - 1) * self.window_step for x in phases]
        end = max([self.number, *(x.windows.stop for x in phases)])
        return -min([0, *firsts]), end - self.number

    @property
    def has_gaps(self) -> bool:
        return sum(len(x.windows) * len(x.taps) for x in self.phases()) < self.size


Slides = tuple[Slide, ...]


def windows(x: Array, slides: Sequence[Slide], fill: Any = 0) -> Array:
    """Return a view in which each slide's axis numbers the windows, with a last axis of taps.

    A tap outside `x` is `fill`.
    """
    if x.size == 0 or not all(slide.reach for slide in slides):
        return views.full(_windows_type(x.type, tuple(slides)).shape, fill, x.dtype)
    starts, sizes = [0] * x.ndim, list(x.shape)
    for slide in slides:
        starts[slide.axis], sizes[slide.axis] = -slide.low, slide.reach
    # A step that is never taken may be of any size.
    exact = tuple(
        Slide(
            s.axis, s.reach, s.number, s.width, *(min(n, s.reach) for n in (s.stride, s.dilation))
        )
        for s in slides
    )
    framed = _framed(x, starts, sizes, fill)
    return bind(windows_p, framed, slides=exact) if slides else framed


def overlap_add(y: Array, slides: Sequence[Slide]) -> Array:
    """Sum at each place all the taps that lie there. For booleans, return whether any holds."""
    return bind(overlap_add_p, y, slides=tuple(slides)) if slides else y


def _framed(x: Array, starts: Sequence[int], sizes: Sequence[int], fill: Any) -> Array:
    """Return a block of `x` that may reach past its ends."""
    spans = list(zip(starts, sizes, x.shape, strict=True))
    low = [min(max(-start, 0), size) for start, size, _ in spans]
    kept = [max(min(start + size, whole) - max(start, 0), 0) for start, size, whole in spans]
    high = [size - before - inside for size, before, inside in zip(sizes, low, kept, strict=True)]
    part = views.slice(x, [max(start, 0) for start in starts], kept, [1] * x.ndim)
    padded = views.pad(part, low, high)
    if fill == 0 or padded is part:
        return padded
    return select(views.pad(views.full(kept, True, BOOL), low, high), padded, fill)


def _windows_type(x: Type, slides: Slides) -> Type:
    shape = list(x.shape)
    for slide in slides:
        if shape[slide.axis] != slide.size:
            raise ShapeError(f"windows needs an array that fits {slide}, got {x}.")
        shape[slide.axis] = slide.number
    return Type((*shape, *(slide.width for slide in slides)), x.dtype)


def _overlap_add_type(y: Type, slides: Slides) -> Type:
    shape = list(y.shape[: y.ndim - len(slides)])
    for slide in slides:
        shape[slide.axis] = slide.size
    if _windows_type(result := Type(tuple(shape), y.dtype), slides) != y:
        raise ShapeError(f"overlap_add needs an array that fits {slides}, got {y}.")
    return result


def _windows_values(x: NumpyArray, slides: Slides) -> NumpyArray:
    strides = list(x.strides)
    for slide in slides:
        strides.append(strides[slide.axis] * slide.dilation)
        strides[slide.axis] *= slide.stride
    return as_strided(x, _windows_type(Type(x.shape, x.dtype), slides).shape, strides, False, False)


def _overlap_add_values(y: NumpyArray, slides: Slides) -> NumpyArray:
    result = np.zeros(*_overlap_add_type(Type(y.shape, y.dtype), slides))
    for taps in product(*[range(slide.width) for slide in slides]):
        sources, places = [slice(None)] * result.ndim, [slice(None)] * result.ndim
        for (axis, size, count, _, stride, dilation, low), tap in zip(slides, taps, strict=True):
            offset = tap * dilation - low
            first = max(-(offset // stride), 0)
            end = max(min(-((offset - size) // stride), count), first)
            sources[axis] = slice(first, end)
            places[axis] = slice(first * stride + offset, end * stride + offset, stride)
        index: tuple[Any, ...] = (*sources, *taps)
        result[tuple(places)] += y[index]
    return result


def _with_batch_axis(slides: Slides) -> list[Slide]:
    return [slide._replace(axis=slide.axis + 1) for slide in slides]


def _transpose_windows(cotangent: Cotangent, x: Type, slides: Slides) -> Cotangent:
    value = overlap_add(cotangent.applied(), slides)
    if cotangent.mask is None and not any(slide.has_gaps for slide in slides):
        return Cotangent(value)
    level = None if cotangent.level is None else frozenset[int]()
    return Cotangent(value, overlap_add(cotangent.full_mask(), slides), None, level)


windows_p = views.linear(
    "windows",
    _windows_type,
    _windows_values,
    kind=Kind.VIEW,
    batch=lambda x, slides: windows(x, _with_batch_axis(slides)),
    transpose=_transpose_windows,
)
overlap_add_p = views.linear(
    "overlap_add",
    _overlap_add_type,
    _overlap_add_values,
    kind=Kind.MOVEMENT,
    batch=lambda y, slides: overlap_add(y, _with_batch_axis(slides)),
    transpose=lambda cotangent, y, slides: cotangent.settled().moved(lambda x: windows(x, slides)),
)
