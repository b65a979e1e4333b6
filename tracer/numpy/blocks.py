"""Building an array from nested blocks, or from the items of an index: `block`, `r_` and `c_`."""

from collections.abc import Callable, Sequence
from typing import Any

from tracer.core.array import Array
from tracer.core.graph import MOST_AXES
from tracer.numpy.creation import arange, linspace
from tracer.numpy.joining import column_stack, concatenate
from tracer.numpy.promotion import operand
from tracer.numpy.shapes import with_axes

__all__ = ["block", "c_", "r_"]


def block(arrays: Any) -> Array:
    """Nested lists of arrays as one: the innermost lists join along the last axis, and so on."""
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
