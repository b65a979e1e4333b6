"""Turning what users pass into arrays, and bringing operands to one dtype."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import DType
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import MOST_AXES
from tracer.core.tracing import Tracer, to_array
from tracer.primitives.fast_path import eager_value
from tracer.primitives.validation import check_fits

ArrayLike: TypeAlias = Any
"""An array of ours or NumPy's, a number, or nested lists of those."""

SEQUENCES = (list, tuple, range)


def operand(value: ArrayLike, *, borrow: bool = False) -> Array:
    """Return `value` as an array. Only a caller whose result cannot alias it may `borrow` it."""
    if isinstance(value, Array):
        return value
    if isinstance(value, SEQUENCES):
        return from_nested(value)
    return to_array(value, borrow=borrow)


def owned(x: Array) -> Array:
    """Return `x` in memory of its own, for a borrowed operand that turns out to be the result."""
    if type(x) is Concrete:
        return Concrete(x.known_value("a copy").copy(), x.weak)
    return x.new_handle(x.weak)


def cast(x: Array, dtype: DType, weak: bool = False) -> Array:
    """Return `x` with this dtype and weakness, adding no node if it has the dtype already."""
    if (values := eager_value(x)) is not None and values.dtype != dtype and x.dtype.kind != "c":
        return Concrete(values.astype(dtype), weak)
    return (x if x.dtype == dtype else prim.convert(x, dtype)).with_weak(weak)


def converted(value: ArrayLike, dtype: DType) -> Array:
    """Convert `value` to an array of this dtype. A Python integer that does not fit raises."""
    if isinstance(value, SEQUENCES):
        return from_nested(value, dtype)
    return _convert(_scalar_or_array(value, borrow=False), dtype, weak=False)


def promote(
    *values: ArrayLike, floating: bool = False, inexact: bool = False, borrow: bool = True
) -> list[Array]:
    """Convert the values to arrays of the dtype in which they meet.

    That is a real float if `floating`, and a float or a complex dtype if `inexact`.
    """
    items = [_scalar_or_array(value, borrow) for value in values]
    dtype, weak = _common_type(items, floating, inexact)
    return [_convert(item, dtype, weak) for item in items]


def _common_type(
    items: Sequence[Any], floating: bool = False, inexact: bool = False
) -> tuple[DType, bool]:
    dtype, weak = dtypes.promote(map(_type_of, items))
    if floating and dtype.kind == "c":
        raise DTypeError(
            f"This function needs real operands, got ones that meet in {dtype}.\n"
            "Take `.real` or `abs`, or apply it to each part."
        )
    return dtypes.to_float(dtype, weak) if floating or inexact else (dtype, weak)


def is_wide(x: Any) -> bool:
    """Return whether `x` is an array that would lose digits by its promotion to float32.

    Those are arrays of 32- or 64-bit integers, such as Unix times, and weak float64 arrays, which
    arithmetic makes of them. A weak scalar stands for a Python number, which adapts as in NumPy.
    """
    if not isinstance(x, Array) or (x.weak and not x.ndim) or x.dtype.kind == "c":
        return False
    return x.dtype.itemsize > (4 if x.dtype.kind == "f" else 2)


def promote_exactly(*values: ArrayLike, **kind: bool) -> list[Array]:
    """Promote the values, but to weak float64 where float32 would round a wide one.

    Functions that subtract or compare their operands need this, since they magnify that rounding.
    """
    items = [_scalar_or_array(value, borrow=True) for value in values]
    dtype, weak = _common_type(items, **kind)
    if dtypes.real_of(dtype) == dtypes.FLOAT32 and any(map(is_wide, items)):
        dtype, weak = dtypes.doubled(dtype), True
    return [_convert(item, dtype, weak) for item in items]


def promote_for(first: ArrayLike, *others: ArrayLike, **kind: bool) -> list[Array]:
    """Promote the values exactly if the `first` holds wide integers, and else as usual."""
    x = _scalar_or_array(first, borrow=True)
    exactly = is_wide(x) and x.dtype.kind != "f"
    return (promote_exactly if exactly else promote)(x, *others, **kind)


def promoted_type(*values: ArrayLike, **kind: bool) -> tuple[DType, bool]:
    """Return the dtype and the weakness that `promote` would give to the values."""
    return _common_type([_scalar_or_array(value, borrow=True) for value in values], **kind)


def needs_no_promotion(x: ArrayLike, y: ArrayLike) -> bool:
    """Return whether a primitive of floats can take this pair as it is, Python numbers too."""
    first: Any = (x.dtype, x.weak) if isinstance(x, Array) else type(x)
    second: Any = (y.dtype, y.weak) if isinstance(y, Array) else type(y)
    return _are_promoted(first, second)


@functools.cache
def _are_promoted(*types: Any) -> bool:
    arrays = [x for x in types if x is not int and x is not float]
    if not arrays or any(type(x) is not tuple for x in arrays):
        return False
    dtype = dtypes.promote(dtypes.OF_SCALARS.get(x, x) for x in types)[0]
    return dtype.kind == "f" and all(own == dtype for own, _ in arrays)


def as_float(value: ArrayLike) -> Array:
    """Return a borrowed operand for a function of real floats."""
    if isinstance(value, Array) and value.dtype.kind != "c":
        return value if value.dtype.kind == "f" else cast(value, dtypes.DEFAULT_FLOAT, weak=True)
    return promote(value, floating=True)[0]


def as_inexact(value: ArrayLike) -> Array:
    """Return a borrowed operand for a function of floats or complex numbers."""
    x = _scalar_or_array(value, borrow=True)
    return operand(x) if _type_of(x)[0].kind == "c" else as_float(x)


def as_bool(value: ArrayLike) -> Array:
    """Return a borrowed operand for logic: true where it is not zero."""
    x = operand(value, borrow=True)
    return x if x.dtype.kind == "b" else prim.not_equal(x, 0)


def from_nested(nested: Sequence[Any], dtype: DType | None = None) -> Array:
    """Return one array from nested lists, which may hold traced values."""
    items = _distinct_items(nested, 1)
    weak = False
    if dtype is None:
        dtype, weak = dtypes.promote(map(_type_of, items)) if items else (dtypes.FLOAT64, True)
        weak = weak and dtype.kind in "fc"  # As in NumPy, `pixels @ [1, 2, 1]` does not wrap.
    if any(isinstance(item, Tracer) or getattr(item, "placement", None) for item in items):
        return _stack_nested(nested, dtype).with_weak(weak)
    if dtype.kind not in "bc" and any(_type_of(item)[0].kind == "c" for item in items):
        return cast(from_nested(nested), dtype)  # This raises, where NumPy would only warn.
    return Concrete(np.array(nested, dtype), weak)


def _distinct_items(nested: Sequence[Any], depth: int) -> list[Any]:
    """List the arrays in nested lists, and a sample of each type of scalar in each list."""
    if depth > MOST_AXES:  # This also stops the walk of a list that contains itself.
        raise ShapeError(f"An array has at most {MOST_AXES} axes, got lists nested more deeply.")
    if isinstance(nested, range) and nested:
        return [max(nested[0], nested[-1])]
    kinds = set(map(type, nested))
    if kinds == {int}:
        return [max(nested)]
    if kinds <= dtypes.OF_SCALARS.keys():
        return [kind() for kind in kinds]
    items: list[Any] = []
    for item in nested:
        if isinstance(item, SEQUENCES):
            items += _distinct_items(item, depth + 1)
        else:
            items.append(_scalar_or_array(item, borrow=True))
    return items


def _stack_nested(nested: Any, dtype: DType) -> Array:
    if not isinstance(nested, SEQUENCES):
        return converted(nested, dtype)
    rows = [_stack_nested(item, dtype) for item in nested]
    if not rows:
        return prim.full((0,), 0, dtype)
    if any(row.shape != rows[0].shape for row in rows):
        raise ShapeError(
            f"An array needs items of one shape, got {[row.type for row in rows]}.\n"
            "Pad them to one shape, or join them with `concatenate`."
        )
    return prim.concatenate([prim.reshape(row, (1, *row.shape)) for row in rows], 0)


def _scalar_or_array(value: ArrayLike, borrow: bool) -> Any:
    is_ready = isinstance(value, Array) or type(value) in dtypes.OF_SCALARS
    return value if is_ready else operand(value, borrow=borrow)


def _type_of(item: Any) -> tuple[DType, bool]:
    if isinstance(item, Array):
        return item.dtype, item.weak
    if type(item) is int and item >= 2**63:
        return dtypes.UINT64, True
    return dtypes.OF_SCALARS[type(item)]


def _convert(item: Any, dtype: DType, weak: bool) -> Array:
    if isinstance(item, Array):
        if item.dtype is dtype:
            return item.with_weak(weak)
        check_fits(item, dtype)
        return cast(item, dtype, weak)
    if isinstance(item, complex):
        return cast(to_array(item), dtype, weak)
    # NumPy raises OverflowError here for a Python integer that the dtype cannot hold.
    return Concrete(np.array(item, dtype), weak)
