"""Checks that the type rules of several families share."""

import functools
from collections.abc import Sequence

from tracer.core.dtypes import DType, short_name
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Type

# Sets of dtypes, spelt as NumPy's kind codes.
FLOATS = "f"
INTEGERS = "iu"
INEXACT = "fc"
REALS = "iuf"
NUMBERS = "iufc"
BITS = "biu"
ANY = "biufc"

_DESCRIPTIONS = {
    "c": "complex numbers",
    FLOATS: "real floats",
    INTEGERS: "integers",
    INEXACT: "floats or complex numbers",
    REALS: "integers or real floats",
    NUMBERS: "numbers",
    BITS: "integers or booleans",
    ANY: "booleans or numbers",
}


def common_dtype(name: str, operands: Sequence[Type], kinds: str) -> DType:
    """Return the dtype of all of `operands`, which must be of one of `kinds`."""
    dtype = operands[0].dtype
    for operand in operands:
        if operand.dtype != dtype:
            raise DTypeError(
                f"{name} needs operands of one dtype, got {describe(operands)}.\n"
                "Convert one of them with `.astype`."
            )
    if dtype.kind not in kinds:
        raise DTypeError(
            f"{name} needs {_DESCRIPTIONS[kinds]}, got {short_name(dtype)}.\n"
            "Convert the operands with `.astype`."
        )
    return dtype


@functools.cache
def are_axes(axes: tuple[int, ...], ndim: int) -> bool:
    """Return whether `axes` are increasing, and in range."""
    return list(axes) == [axis for axis in range(ndim) if axis in axes]


def require_axes(name: str, axes: Sequence[int], ndim: int) -> None:
    if not are_axes(tuple(axes), ndim):
        raise ShapeError(f"{name} needs increasing axes in range({ndim}), got {tuple(axes)}.")


def describe(operands: Sequence[Type]) -> str:
    return " and ".join(map(repr, operands))
