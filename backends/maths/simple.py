"""Operations of a few instructions, where NumPy's meaning differs from the machine's."""

import math

import numpy as np

from tracer.core.dtypes import BOOL

from ..builder import Kernel
from ..kernel import Value
from .floats import at_least, at_most, known


def _is_never_nan(x: Value) -> bool:
    return x.dtype.kind != "f" or (known(x) is not None and not math.isnan(known(x)))


def _extremum(k: Kernel, a: Value, b: Value, *, greatest: bool) -> Value:
    if _is_never_nan(a):
        a, b = b, a
    result = at_least(k, a, b) if greatest else at_most(k, a, b)
    return result if _is_never_nan(b) else k.select(b.differs(b), b, result)


def maximum(k: Kernel, a: Value, b: Value) -> Value:
    return a | b if a.dtype == BOOL else _extremum(k, a, b, greatest=True)


def minimum(k: Kernel, a: Value, b: Value) -> Value:
    return a & b if a.dtype == BOOL else _extremum(k, a, b, greatest=False)


def absolute(k: Kernel, x: Value) -> Value:
    return x if x.dtype.kind in "bu" else abs(x)


def sign(k: Kernel, x: Value) -> Value:
    if x.dtype.kind in "bu":
        return k.convert(x.differs(0), x.dtype)
    if x.dtype.kind == "i":
        return at_most(k, at_least(k, x, -1), 1)
    return k.select(x > 0, 1, k.select(x < 0, -1, abs(x)))


def to_whole(op: str, k: Kernel, x: Value) -> Value:
    return k.operate(op, x) if x.dtype.kind == "f" else x


def _as_unsigned(k: Kernel, x: Value) -> Value:
    return k.bitcast(x, np.dtype(f"u{x.dtype.itemsize}"))


def shift_left(k: Kernel, x: Value, count: Value) -> Value:
    return _shift_or_zero(k, "shl", x, count)


def shift_right(k: Kernel, x: Value, count: Value) -> Value:
    if x.dtype.kind == "u":
        return _shift_or_zero(k, "shr", x, count)
    return x >> k.bitcast(at_most(k, _as_unsigned(k, count), 8 * x.dtype.itemsize - 1), x.dtype)


def _shift_or_zero(k: Kernel, op: str, x: Value, count: Value) -> Value:
    width = 8 * x.dtype.itemsize
    if known(count) in range(width):
        return k.operate(op, x, count)
    return k.select(_as_unsigned(k, count) < width, k.operate(op, x, count & (width - 1)), 0)
