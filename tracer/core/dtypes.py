"""The supported dtypes, and how they promote.

Promotion keeps a float32 model in float32: integers never widen a float, and a *weak* value (a
Python scalar, or a function of such scalars and of integers) takes the dtype of what it meets.
"""

import functools
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from tracer.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
INTEGERS: tuple[DType, ...] = tuple(
    np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)
)
REAL: tuple[DType, ...] = (BOOL, *INTEGERS, FLOAT32, FLOAT64)
"""These are all that a back end meets, since complex values become pairs of floats before."""
SUPPORTED: tuple[DType, ...] = (*REAL, COMPLEX64, COMPLEX128)

OF_SCALARS: dict[type, tuple[DType, bool]] = {
    bool: (BOOL, False),
    int: (INT64, True),
    float: (FLOAT64, True),
    complex: (COMPLEX128, True),
    np.float64: (FLOAT64, True),
    np.complex128: (COMPLEX128, True),
}
"""The dtype of each type of Python's numbers, and whether it is weak."""

# Equal dtypes need not be identical (`long` and `long long`), so look up the one that we use.
_CANONICAL = {dtype: dtype for dtype in SUPPORTED}


def _read_default_float() -> DType:
    name = os.environ.get("TRACER_DEFAULT_FLOAT") or "float64"
    if name not in ("float32", "float64"):
        raise ValueError(f"TRACER_DEFAULT_FLOAT must be float32 or float64, got {name!r}.")
    return np.dtype(name)


DEFAULT_FLOAT: DType = _read_default_float()


def canonical(dtype: Any) -> DType:
    """Return the supported, native-order dtype that `dtype` names."""
    if dtype is float:
        return DEFAULT_FLOAT
    if dtype is complex:
        return complex_of(DEFAULT_FLOAT)
    try:
        given = np.dtype(dtype)
    except TypeError:
        raise DTypeError(
            f"Expected a dtype such as `float32`, got {dtype!r:.60}.\nCheck the order of the "
            "arguments. A shape is one tuple, as in `zeros((2, 3))`."
        ) from None
    found = _CANONICAL.get(given if given.isnative else given.newbyteorder("="))
    if found is None:
        advice = {
            "c": "Convert it with `.astype(np.complex128)`.",
            "f": "Convert it with `.astype(np.float32)`.",
        }.get(given.kind, "Convert the data to numbers first.")
        raise DTypeError(
            f"tracer supports bool, integers, float32, float64 and complex numbers of those, got "
            f"{given}.\n{advice}"
        )
    return found


def is_inexact(dtype: DType) -> bool:
    """Return whether the dtype is a float or complex. Only such values have derivatives."""
    return dtype.kind in "fc"


def real_of(dtype: DType) -> DType:
    """Return the dtype of a value's real part."""
    return dtype if dtype.kind != "c" else FLOAT32 if dtype == COMPLEX64 else FLOAT64


def complex_of(dtype: DType) -> DType:
    """Return the complex dtype that has the precision of an inexact one."""
    return COMPLEX64 if real_of(dtype) == FLOAT32 else COMPLEX128


def doubled(dtype: DType) -> DType:
    """Return the dtype of double precision that is complex if this one is."""
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


def short_name(dtype: DType) -> str:
    return "bool" if dtype.kind == "b" else f"{dtype.kind}{dtype.itemsize * 8}"


def promote(operands: Iterable[tuple[DType, bool]]) -> tuple[DType, bool]:
    """Return the dtype in which `(dtype, weak)` operands meet, and whether the result is weak."""
    return _promote(frozenset(operands))


@functools.cache
def _promote(operands: frozenset[tuple[DType, bool]]) -> tuple[DType, bool]:
    if any(dtype.kind == "c" for dtype, _ in operands):  # The parts decide the precision.
        part, weak = promote((real_of(dtype), weak) for dtype, weak in operands)
        return complex_of(part), weak
    for kinds in ("f", "iu"):
        highest = [(dtype, weak) for dtype, weak in operands if dtype.kind in kinds]
        if strong := [dtype for dtype, weak in highest if not weak]:
            dtype = np.result_type(*strong)
            # No integer holds both int64 and uint64: they meet in a float, which is weak.
            return dtype, dtype.kind not in kinds
        if highest:
            dtype = np.result_type(*(dtype for dtype, _ in highest))
            # Python's floats keep their precision only among Python's numbers.
            has_array = any(not weak or other == FLOAT32 for other, weak in operands)
            return DEFAULT_FLOAT if dtype == FLOAT64 and has_array else dtype, True
    return BOOL, False


def to_float(dtype: DType, weak: bool) -> tuple[DType, bool]:
    """Return the type in which `sqrt` and its like compute. A float made of integers is weak."""
    return (dtype, weak) if is_inexact(dtype) else (DEFAULT_FLOAT, True)
