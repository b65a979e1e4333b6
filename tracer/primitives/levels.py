"""Telling a mask that drops whole rows, as one for missing data does, from one like a relu's.

A product can keep a masked row of its other operand out of its sums, at the cost of a pass over
that operand. That is done only for the first kind of mask. A level is a guess at where it is worth
the cost: the rows that are left out are always found from the mask itself.
"""

import math
from collections.abc import Sequence

from tracer.core.array import Array
from tracer.core.tracing import producer, same
from tracer.primitives.literals import VIEWS
from tracer.primitives.views import other_axes

Level = frozenset[int] | None
"""The axes along which a condition behind a mask is constant.

It is None for no mask, and for one that only says if any element of a varying mask holds.
"""

# Views are followed this far, which bounds the work done for each node.
_DEPTH = 16


def of(
    mask: Array, source: Array | None = None, level: Level = None, depth: int = _DEPTH
) -> frozenset[int]:
    """The level of `mask`, which may have been made from a `source` with this `level`."""
    if source is not None and same(mask, source):
        return level or frozenset()
    if depth == 0 or (made := producer(mask)) is None:
        return frozenset()
    node, operands = made
    name, params = node.primitive.name, node.params
    if name == "scatter":
        return frozenset(other_axes(params["axes"] if level is None else (), mask.ndim))
    if name not in VIEWS and name not in ("pad", "bitwise_not"):
        return frozenset()

    (x,) = operands
    inner = of(x, source, level, depth - 1)
    varying = [axis for axis, size in enumerate(x.shape) if size != 1 and axis not in inner]
    if name == "broadcast":
        varying = [params["axes"][axis] for axis in varying]
    elif name == "transpose":
        varying = [params["permutation"].index(axis) for axis in varying]
    elif name == "windows":
        varying += [
            tap for tap, slide in enumerate(params["slides"], x.ndim) if slide.axis in varying
        ]
    elif name == "reshape":
        varying = _after_reshape(varying, x.shape, mask.shape)
    return frozenset(other_axes(varying, mask.ndim))


def _after_reshape(axes: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int]:
    """The new axes that hold any part of `axes`."""

    def span(shape: Sequence[int], axis: int) -> tuple[int, int]:
        return math.prod(shape[:axis]), math.prod(shape[: axis + 1])

    spans = [span(old, axis) for axis in axes]
    return [
        axis
        for axis in range(len(new))
        if any(span(new, axis)[0] < stop and start < span(new, axis)[1] for start, stop in spans)
    ]


def common(levels: Sequence[Level]) -> Level:
    """The level of a sum of cotangents, or of their concatenation."""
    known = [level for level in levels if level is not None]
    return frozenset.intersection(*known) if len(known) == len(levels) else None
