"""Sets of integers that lie close together, as a flag for each value, which needs no sort."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.control_flow.api import cond
from tracer.core.array import Array
from tracer.core.dtypes import INT64, UINT64
from tracer.core.tracing import current_trace

# With fewer elements, a second algorithm is not worth compiling.
_FEWEST = 2**14
_FLAGS_FOR_AN_ELEMENT = 4


class Span(NamedTuple):
    """`length` consecutive integers. Their flags end with a false one, for all other integers."""

    low: Array
    length: int

    def places(self, x: Array) -> Array:
        return prim.convert(prim.minimum(_above(x, self.low), self.length), INT64)

    def flags(self, x: Array) -> Array:
        """Which of the integers are in a vector."""
        places, clear = self.places(x), prim.full((self.length + 1,), False, bool)
        return prim.scatter(clear, (places < self.length)[:, None], None, [places], (0,))

    def values(self, places: Array) -> Array:
        return prim.convert(places, self.low.dtype) + self.low


def _above(x: Array, low: Array) -> Array:
    """The difference wraps, so that it is huge for what lies below."""
    return prim.convert(x, UINT64) - prim.convert(low, UINT64)


def by_flags_or(
    x: Array, work: int, by_flags: Callable[[Span], Any], otherwise: Callable[[], Any]
) -> Any:
    """`by_flags` of a span from the least of a vector past its greatest, if that is short enough.

    `work` counts the elements that would `otherwise` be sorted or searched for.
    """
    if x.dtype.kind not in "iu" or not len(x) or work < _FEWEST or current_trace() is None:
        return otherwise()
    length = _FLAGS_FOR_AN_ELEMENT * work
    low = prim.reduce_min(x, (0,))
    if 256**x.dtype.itemsize <= length:
        return by_flags(Span(low, 256**x.dtype.itemsize))
    fits = _above(prim.reduce_max(x, (0,)), low) < length
    return cond(fits, lambda: by_flags(Span(low, length)), otherwise)
