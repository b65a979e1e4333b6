"""Logic functions: comparisons, truth values, tests of floats, and `where`."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.numpy.elementwise import Binary, absolute, add, as_ufunc, multiply, subtract
from tracer.numpy.promotion import (
    ArrayLike,
    as_bool,
    as_float,
    as_inexact,
    cast,
    is_wide,
    needs_no_promotion,
    operand,
    promote,
    promote_exactly,
)
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY

__all__ = [
    "allclose", "array_equal", "array_equiv", "equal", "greater", "greater_equal", "isclose",
    "isfinite", "isinf", "isnan", "isneginf", "isposinf", "less", "less_equal", "logical_and",
    "logical_not", "logical_or", "logical_xor", "nan_to_num", "not_equal", "signbit", "where",
]  # fmt: skip


Relation = Callable[[Any, Any], bool]


def _comparison(name: str, primitive: Binary, relation: Relation) -> Binary:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        if needs_no_promotion(x1, x2):
            return primitive(x1, x2)
        x, y = (z if isinstance(z, int | float) else operand(z, borrow=True) for z in (x1, x2))
        if _is_integer(x) and _is_integer(y):
            return _compare_integers(primitive, relation, x, y)
        return primitive(*_comparable(x, y))

    return at_once(getattr(np, name), 2, ANY, promotes=True)(as_ufunc(name, function))


def _comparable(x: Any, y: Any, inexact: bool = False) -> Sequence[Array]:
    """Promote two operands without rounding wide integers to float32.

    Weak floats are still rounded, so that `x == [0.1, 0.2]` can hold for a float32 `x`.
    """
    if any(is_wide(z) and z.dtype.kind != "f" for z in (x, y)):
        return promote_exactly(x, y, inexact=inexact)
    return promote(x, y, inexact=inexact)


def _is_integer(x: Array | float) -> bool:
    return x.dtype.kind in "biu" if isinstance(x, Array) else isinstance(x, int)


def _compare_integers(primitive: Binary, relation: Relation, x: Any, y: Any) -> Array:
    """Compare integers by their true values, even where no one dtype holds both."""
    if isinstance(x, int) and isinstance(y, int):
        return prim.full((), relation(x, y), dtypes.BOOL)
    if isinstance(x, int):
        return _compare_integers(lambda a, b: primitive(b, a), lambda a, b: relation(b, a), y, x)
    if isinstance(y, int):
        limits = np.iinfo(dtypes.INT64 if x.dtype.kind == "b" else x.dtype)
        if limits.min <= y <= limits.max:
            return primitive(*promote(x.with_weak(False), y))
        return prim.full(x.shape, relation(0, y), dtypes.BOOL)

    if np.result_type(x.dtype, y.dtype).kind != "f":
        return primitive(*promote(x.with_weak(False), y.with_weak(False)))
    signed, if_negative = (x, relation(-1, 0)) if x.dtype.kind == "i" else (y, relation(0, -1))
    as_unsigned = primitive(cast(x, dtypes.UINT64), cast(y, dtypes.UINT64))
    return prim.select(prim.less(signed, 0), if_negative, as_unsigned)


equal = _comparison("equal", prim.equal, operator.eq)
not_equal = _comparison("not_equal", prim.not_equal, operator.ne)
less = _comparison("less", prim.less, operator.lt)
less_equal = _comparison("less_equal", prim.less_equal, operator.le)
greater = _comparison("greater", lambda x, y: prim.less(y, x), operator.gt)
greater_equal = _comparison("greater_equal", lambda x, y: prim.less_equal(y, x), operator.ge)


def _logical(name: str, primitive: Binary) -> Binary:
    function = as_ufunc(name, lambda x1, x2: primitive(as_bool(x1), as_bool(x2)))
    return at_once(getattr(np, name), 2, ANY)(function)


logical_and = _logical("logical_and", prim.bitwise_and)
logical_or = _logical("logical_or", prim.bitwise_or)
logical_xor = _logical("logical_xor", prim.bitwise_xor)


@at_once(np.logical_not, kinds=ANY)
def logical_not(x: ArrayLike, /) -> Array:
    """Return True where `x` is zero."""
    return prim.bitwise_not(as_bool(x))


@at_once(np.where, 3, ANY, apart=(0, ANY))
def where(condition: ArrayLike, x: ArrayLike = None, y: ArrayLike = None, /, **options: Any) -> Any:
    """Return `x` where `condition` holds and `y` elsewhere. The side not taken gets no gradient.

    With the condition alone it is `nonzero`, and takes its options.
    """
    if x is None and y is None:
        return operand(condition).nonzero(**options)
    if x is None or y is None or options:
        raise TypeError("where takes both `x` and `y`, or neither. Only then may it have a `size`.")
    chosen = prim.select(as_bool(condition), *promote(x, y))
    is_of_python_floats = chosen.weak and chosen.ndim and chosen.dtype == dtypes.FLOAT64
    return cast(chosen, dtypes.DEFAULT_FLOAT, weak=True) if is_of_python_floats else chosen


@at_once(np.isnan, kinds=ANY)
def isnan(x: ArrayLike, /) -> Array:
    """Return True where `x` is NaN."""
    values = operand(x, borrow=True)
    return prim.not_equal(values, values)


@at_once(np.isinf, kinds=ANY)
def isinf(x: ArrayLike, /) -> Array:
    """Return True where `x` is infinite, of either sign."""
    tests = [prim.equal(prim.abs(part), math.inf) for part in prim.parts_of(as_inexact(x))]
    return functools.reduce(prim.bitwise_or, tests)


def isposinf(x: ArrayLike, /) -> Array:
    """Return True where `x` is +inf."""
    return prim.equal(as_float(x), math.inf)


def isneginf(x: ArrayLike, /) -> Array:
    """Return True where `x` is -inf."""
    return prim.equal(as_float(x), -math.inf)


@at_once(np.isfinite, kinds=ANY)
def isfinite(x: ArrayLike, /) -> Array:
    """Return True where `x` is neither infinite nor NaN."""
    tests = [prim.less(prim.abs(part), math.inf) for part in prim.parts_of(as_inexact(x))]
    return functools.reduce(prim.bitwise_and, tests)


@at_once(np.signbit)
def signbit(x: ArrayLike, /) -> Array:
    """Return True where the sign bit is set, as it is in -0.0."""
    return prim.less(prim.copysign(1.0, as_float(x)), 0.0)


@at_once(lambda x: np.nan_to_num(x))
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike = None,
    neginf: ArrayLike = None,
) -> Array:
    """Replace NaN by `nan`, and infinities by default by the extreme finite values."""
    if not copy:
        raise TypeError("nan_to_num cannot write in place, since arrays are immutable.")
    values = result = operand(x)
    if values.dtype.kind == "c":
        return prim.by_parts(lambda part: nan_to_num(part, True, nan, posinf, neginf), values)
    if values.dtype.kind != "f":
        return values
    largest = float(np.finfo(values.dtype).max)
    for test, replacement in (
        (isnan, nan),
        (isposinf, largest if posinf is None else posinf),
        (isneginf, -largest if neginf is None else neginf),
    ):
        result = where(test(values), cast(operand(replacement), values.dtype, True), result)
    return result


@at_once(np.isclose, 2)
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> Array:
    """Test where `abs(a - b) <= atol + rtol * abs(b)`, or where both are the same infinity."""
    first, second = (z if isinstance(z, int | float) else operand(z, borrow=True) for z in (a, b))
    x, y = _comparable(first, second, inexact=True)
    with np.errstate(invalid="ignore", over="ignore"):
        near = less_equal(absolute(subtract(x, y)), add(atol, multiply(rtol, absolute(y))))
    close = logical_or(logical_and(near, isfinite(y)), equal(x, y))
    return logical_or(close, logical_and(isnan(x), isnan(y))) if equal_nan else close


def _everywhere(condition: Array) -> Array:
    return prim.reduce_min(condition, tuple(range(condition.ndim)))


@at_once(np.allclose, 2)
def allclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: ArrayLike = 1e-05,
    atol: ArrayLike = 1e-08,
    equal_nan: bool = False,
) -> Array:
    """Return whether `isclose` holds everywhere."""
    return _everywhere(isclose(a, b, rtol, atol, equal_nan))


@at_once(np.array_equal, 2, ANY)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Return whether two arrays have the same shape and values."""
    x, y = operand(a1, borrow=True), operand(a2, borrow=True)
    if x.shape != y.shape:
        return prim.full((), False, dtypes.BOOL)
    same = equal(x, y)
    return _everywhere(logical_or(same, logical_and(isnan(x), isnan(y))) if equal_nan else same)


@at_once(lambda a1, a2: (a1 == a2).all(), 2, ANY)
def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Return whether two arrays broadcast to the same values."""
    x, y = operand(a1, borrow=True), operand(a2, borrow=True)
    if any(m != n and 1 not in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        return prim.full((), False, dtypes.BOOL)
    return _everywhere(equal(x, y))
