"""The check that a Python integer fits the dtype that it takes on, as NumPy makes it."""

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import INT64, UINT64, DType
from tracer.core.errors import NO_AXIS
from tracer.core.tracing import producer
from tracer.primitives.elementwise import convert
from tracer.primitives.indexing import check_index
from tracer.primitives.literals import VIEWS, constant_value
from tracer.primitives.logic import bitwise_or, less
from tracer.primitives.piecewise import minimum


def check_fits(x: Array, dtype: DType) -> None:
    """Raise when the program gets here if `x`, made of Python integers, would wrap in `dtype`."""
    if not x.weak or x.dtype == dtype or x.dtype.kind not in "iu" or dtype.kind not in "iu":
        return
    limits, own = np.iinfo(dtype), np.iinfo(x.dtype)
    least, greatest = max(limits.min, own.min), min(limits.max, own.max)
    if not _is_surely_within(x, least, greatest):
        bad = bitwise_or(less(x, least), less(greatest, x))
        shown = minimum(x, 2**63 - 1) if x.dtype == UINT64 else x
        check_index(bad, convert(shown, INT64), limits.max, NO_AXIS)


def _is_surely_within(x: Array, least: int, greatest: int, depth: int = 4) -> bool:
    """Spares the likes of `where(x > 0, 1, 0)` a pass over all of their elements."""
    made = producer(x)
    if made and depth and (made[0].primitive.name in VIEWS or made[0].primitive.name == "select"):
        return all(_is_surely_within(y, least, greatest, depth - 1) for y in made[1][-2:])
    known = constant_value(x)
    return known is not None and bool(np.all((least <= known) & (known <= greatest)))
