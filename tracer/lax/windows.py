"""`reduce_window`, and the arguments that it shares with convolutions."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.numpy.arguments import integers
from tracer.numpy.elementwise import add, maximum, minimum
from tracer.numpy.promotion import ArrayLike, converted
from tracer.numpy.promotion import operand as as_operand
from tracer.primitives.reductions import extremes
from tracer.primitives.windows import Slide, overlap_add, windows

Pairs = tuple[tuple[int, int], ...]
Padding = str | Sequence[Sequence[int]]

_REDUCTIONS: list[tuple[tuple[Any, ...], prim.Reduction]] = [
    ((add, np.add, operator.add), prim.reduce_sum),
    ((maximum, np.maximum), prim.reduce_max),
    ((minimum, np.minimum), prim.reduce_min),
]


def reduce_window(
    operand: ArrayLike,
    init_value: ArrayLike,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Array:
    """`init_value` and the elements of each window, combined by `lax.add`, `lax.max` or `lax.min`.

    Padding takes no part. Tied extremes share the gradient equally.
    """
    name, x = "reduce_window", as_operand(operand)
    known = next((entry for entry in _REDUCTIONS if computation in entry[0]), None)
    if known is None:
        raise ValueError(
            f"{name} needs lax.add, lax.max or lax.min, got {computation!r:.60}.\n"
            "For others, reduce the last axes of `sliding_window_view`."
        )
    (combine, *_), reduce = known
    if reduce is prim.reduce_sum and x.dtype.kind == "b":
        raise DTypeError(f"{name} needs numbers to add, got {x.type}.\nConvert with `astype`.")
    neutral = 0 if reduce is prim.reduce_sum else extremes(x.dtype)[reduce is prim.reduce_min]
    if np.ndim(init_value):
        raise ShapeError(f"{name} needs a scalar init_value, got the shape {np.shape(init_value)}.")
    widths = positive(name, "window_dimensions", window_dimensions, x.ndim)
    strides = positive(name, "window_strides", window_strides, x.ndim)
    spacings = positive(name, "base_dilation", base_dilation, x.ndim)
    dilations = positive(name, "window_dilation", window_dilation, x.ndim)
    pairs = padding_pairs(name, padding, x.shape, widths, strides, dilations)

    x = _spaced(x, spacings, neutral)
    every = map(slid, range(x.ndim), x.shape, widths, strides, dilations, pairs)
    slides = [s for s in every if (s.number, s.width, s.stride, s.low) != (s.size, 1, 1, 0)]
    result = reduce(windows(x, slides, neutral), range(x.ndim, x.ndim + len(slides)))
    # An infinity stands for the end of an integer's range.
    end = {prim.reduce_max: -np.inf, prim.reduce_min: np.inf}.get(reduce)
    if not isinstance(init_value, Array) and init_value in (neutral, end):
        return result
    return combine(result, converted(init_value, x.dtype))


def _spaced(x: Array, spacings: Sequence[int], fill: Any) -> Array:
    """`x` with its elements so far apart."""
    slides = [
        Slide(axis, (count - 1) * spacing + 1, count, 1, spacing)
        for axis, (count, spacing) in enumerate(zip(x.shape, spacings, strict=True))
        if spacing > 1 and count > 1
    ]
    if not slides:
        return x
    shape = x.shape + (1,) * len(slides)
    is_filled = overlap_add(prim.full(shape, True, bool), slides)
    return prim.select(is_filled, overlap_add(prim.reshape(x, shape), slides), fill)


def slid(
    axis: int, size: int, width: int, stride: int, dilation: int, padding: tuple[int, int]
) -> Slide:
    """All the windows that fit."""
    room = size + sum(padding) - (width - 1) * dilation - 1
    return Slide(axis, size, max(room // stride + 1, 0), width, stride, dilation, padding[0])


def positive(name: str, what: str, values: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """A number for each axis, where None means ones."""
    numbers = (1,) * rank if values is None else integers(values)
    if len(numbers) != rank or min(numbers, default=1) < 1:
        raise ValueError(f"{name} needs {what} to be {rank} positive integers, got {values!r:.60}.")
    return numbers


def padding_pairs(
    name: str,
    padding: Padding,
    sizes: Sequence[int],
    widths: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Pairs:
    mode = padding.upper() if isinstance(padding, str) else None
    if mode not in ("VALID", "SAME", "SAME_LOWER"):
        return checked_pairs(name, padding, len(sizes), '"VALID", "SAME", "SAME_LOWER"')
    pairs = []
    for size, width, stride, dilation in zip(sizes, widths, strides, dilations, strict=True):
        reach = Slide(0, size, -(-size // stride), width, stride, dilation).reach
        total = 0 if mode == "VALID" else max(reach - size, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        pairs.append((before, total - before))
    return tuple(pairs)


def checked_pairs(name: str, padding: Padding, rank: int, modes: str) -> Pairs:
    is_listed = np.iterable(padding) and not isinstance(padding, str)
    pairs = [integers(pair) for pair in padding] if is_listed else [()]
    if [len(pair) for pair in pairs] != [2] * rank:
        raise ValueError(
            f"{name} needs padding to be {modes} or {rank} pairs (before, after), "
            f"got {padding!r:.60}."
        )
    return tuple((before, after) for before, after in pairs)
