"""The names of dtypes, and conversion between them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import DType
from tracer.core.errors import DTypeError
from tracer.numpy.creation import array
from tracer.numpy.promotion import ArrayLike, cast, operand

__all__ = [
    "astype", "bool_", "float32", "float64", "int8", "int16", "int32", "int64", "result_type",
    "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


@dataclass(frozen=True, eq=False)
class ScalarType:
    """Stands for a dtype wherever NumPy takes one. Calling it converts, traced values too."""

    dtype: DType

    def __call__(self, value: ArrayLike) -> Array:
        return array(value, self.dtype)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.dtype.type or other is self.dtype

    def __hash__(self) -> int:
        return hash(self.dtype.type)

    def __repr__(self) -> str:
        return f"tracer.numpy.{self.dtype}"


bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64 = map(
    ScalarType, dtypes.SUPPORTED
)


def astype(x: ArrayLike, dtype: Any, *, copy: bool = True) -> Array:
    """`x` converted to `dtype`. Arrays are immutable, so `copy` makes no difference."""
    return cast(operand(x), dtypes.canonical(dtype))


def view(x: Array, dtype: Any) -> Array:
    """The bits of `x`, read as another dtype of the same width."""
    target = dtypes.canonical(dtype)
    if target.itemsize != x.dtype.itemsize or dtypes.BOOL in (target, x.dtype):
        raise DTypeError(
            f"view needs two numeric dtypes of one width, got {x.dtype} and {target}.\n"
            "Use `astype` to convert values."
        )
    return prim.bitcast(x, target).with_weak(False)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype in which these arrays, numbers and dtypes meet."""

    def type_of(item: Any) -> tuple[DType, bool]:
        if isinstance(item, type | str | np.dtype | ScalarType):
            return dtypes.canonical(item), item is int or item is float
        x = operand(item, borrow=True)
        return x.dtype, x.weak

    return dtypes.promote(map(type_of, arrays_and_dtypes))[0]
