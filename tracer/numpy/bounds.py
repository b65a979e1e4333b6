"""Making an index safe to use: negatives wrap, and what is out of range raises or is excused."""

from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import BOOL, INT64, UINT64
from tracer.core.errors import index_error
from tracer.core.graph import NumpyArray
from tracer.primitives.literals import constant_value

_MODES = {None: "raise", "raise": "raise", "clip": "clip", "fill": "drop", "drop": "drop"}
_LARGEST = 2**63 - 1


class Start(NamedTuple):
    position: Array
    """Where each window begins, as an int64 that is in range whatever the index was."""
    valid: Array | None = None
    """Which indices were in range, if the others are to be dropped and there may be any."""
    known: NumpyArray | None = None
    """The values of `position`, if they are constants."""


def checked_mode(mode: Any) -> str:
    """What an index out of range does: "raise", "clip" or "drop"."""
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise ValueError(
            f'`mode` must be None, "raise", "clip", "fill" or "drop", got {mode!r}.\n'
            "Leave it out to have every index checked."
        )
    return _MODES[mode]


def safe_start(
    index: Array, size: int, axis: int, mode: str, *, window: int = 1, wraps: bool = True
) -> Start:
    """The integers `index` as starts of windows in an axis. If it `wraps`, -1 is the last."""
    last = size - window
    if mode == "clip" and last < 0:
        mode = "raise"
    known = constant_value(index)
    if known is not None:
        return _constant_start(index, known, size, last, axis, mode, wraps)

    if index.dtype == UINT64:
        index, wraps = prim.minimum(index, _LARGEST), False
    wraps = wraps and index.dtype.kind == "i"
    position = index = prim.convert(index, INT64)
    if wraps:
        position = prim.select(prim.less(index, 0), prim.add(index, size), index)
    if mode == "clip":
        return Start(prim.minimum(prim.maximum(position, 0), last))
    # As an unsigned number a negative is huge, so one comparison tests both ends.
    bad = prim.less_equal(last + 1, prim.bitcast(position, UINT64))
    position = prim.select(bad, 0, position)
    if mode == "drop":
        return Start(position, prim.bitwise_not(bad))
    prim.check(bad, index, index_error, size, axis)
    return Start(position)


def _constant_start(
    index: Array, known: NumpyArray, size: int, last: int, axis: int, mode: str, wraps: bool
) -> Start:
    if known.size == 0 or (int(known.min()) >= 0 and int(known.max()) <= last):
        return Start(prim.convert(index, INT64), None, known)
    position = (np.minimum(known, _LARGEST) if known.dtype == UINT64 else known).astype(INT64)
    if wraps:
        position = position + size * (position < 0)
    bad = np.asarray((position < 0) | (position > last), BOOL)
    if mode == "raise" and bad.any():
        raise index_error(int(known[bad].max()), size, axis)
    position = np.asarray(np.clip(position, 0, max(last, 0)))
    valid = Concrete(np.asarray(~bad)) if mode == "drop" and bad.any() else None
    return Start(Concrete(position), valid, position)
