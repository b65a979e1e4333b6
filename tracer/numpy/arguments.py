"""Checking the arguments that are not arrays: axes, shapes and NumPy's options."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape, check_shape
from tracer.numpy.promotion import ArrayLike, operand
from tracer.primitives.fast_path import Function

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]

_INT = frozenset({int})


def integers(value: Any) -> tuple[int, ...]:
    """Return an integer or a sequence of them, as a tuple of Python's."""
    if type(value) is int:
        return (value,)
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    several = isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) > 0
    if type(value) is range:
        # A list that is too long for memory fails at once. From Python 3.14 a tuple grows instead.
        return tuple(list(value))
    return tuple(map(_integer, value)) if several else (_integer(value),)


def _integer(value: Any) -> int:
    if isinstance(value, float | np.floating):
        raise TypeError(
            f"A size or an axis must be an integer, got {value!r}.\n"
            "Divide with `//`, or convert with `int()`."
        )
    if isinstance(value, Array | np.ndarray) and (value.ndim or value.dtype.kind == "f"):
        raise TypeError(
            f"A size or an axis must be an integer, got an array of {value.dtype}.\nPut arrays "
            "to join in one list, compare two with `maximum` or `minimum`, or convert with `int()`."
        )
    return operator.index(value)


def checked_shape(name: str, shape: ShapeLike) -> Shape:
    sizes = integers(shape)
    if sizes and min(sizes) < 0:
        raise ShapeError(f"{name} needs sizes of zero or more, got {sizes}.")
    check_shape(name, sizes)
    return sizes


def checked_axis(name: str, axis: int, ndim: int) -> int:
    """Return `axis` counted from the front."""
    axis = _integer(axis)
    if not -ndim <= axis < ndim:
        allowed = f"an axis from {-ndim} to {ndim - 1}" if ndim else "no axis for a scalar"
        raise np.exceptions.AxisError(f"{name} takes {allowed}, got {axis}.")
    return axis % ndim


def checked_axes(name: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple([checked_axis(name, axis, ndim) for axis in integers(axes)])
    if len(set(found)) < len(found):
        raise ValueError(f"{name} takes each axis once, got {axes} of {ndim} axes.")
    return found


def require_axes(name: str, x: Array, least: int) -> None:
    if x.ndim < least:
        raise ShapeError(f"{name} needs an array with {least} or more axes, got {x.type}.")


def refuse_out(name: str, out: Any) -> None:
    if out is not None:
        raise TypeError(
            f"{name} cannot write into `out`, since arrays are immutable.\nUse its result instead."
        )


def require_choice(name: str, option: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} needs one of {list(choices)} as `{option}`, got {value!r}.")


def vector(name: str, a: ArrayLike, role: str = "", advice: str = "") -> Array:
    """Return a borrowed operand that must have one axis."""
    x = operand(a, borrow=True)
    if x.ndim != 1:
        raise ShapeError(f"{name} needs a vector{role}, got {x.type}.{advice}")
    return x


def flat_or_along(name: str, a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """Return a borrowed operand and its checked axis. An axis of None flattens it."""
    x = operand(a, borrow=True)
    if axis is None:
        return prim.reshape(x, (x.size,)), 0
    return x, checked_axis(name, axis, x.ndim)


def require(holds: Array, message: str) -> None:
    """Raise a `ValueError` when the program gets here, unless `holds` is true everywhere."""
    refuse(~holds, prim.full(holds.shape, 0, INT64), message)


def refuse(bad: Array, values: Array, message: str) -> None:
    """Raise a `ValueError` when the program gets here, with a `bad` value for `{}` in `message`."""
    prim.check(bad, values, _value_error, message)


def _value_error(value: int, message: str) -> ValueError:
    return ValueError(message.replace("{}", str(value)))


def named(name: str, doc: str, function: Function) -> Function:
    """Give a generated function the name and the description that `help` shows."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function
