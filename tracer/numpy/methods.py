"""The operators and methods of `Array`, which the core cannot define without the vocabulary."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tracer.core.array import Array
from tracer.numpy import (
    comparison,
    datatypes,
    elementwise,
    indexing,
    products,
    reals,
    reductions,
    shapes,
    standard,
    updates,
    views,
)
from tracer.numpy.promotion import SEQUENCES

_OPERAND_TYPES = (Array, float, int, np.ndarray, np.generic, complex, *SEQUENCES)

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "divmod": elementwise.divmod,
    "pow": elementwise.power,
    "matmul": products.matmul,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "lshift": elementwise.left_shift,
    "rshift": elementwise.right_shift,
}
_COMPARISONS = {
    "eq": comparison.equal,
    "ne": comparison.not_equal,
    "lt": comparison.less,
    "le": comparison.less_equal,
    "gt": comparison.greater,
    "ge": comparison.greater_equal,
}
# These methods of `ndarray` write into it, unlike the functions of their names.
IN_PLACE = {"fill", "partition", "put", "resize", "sort"}


def _operator(function: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Any]:
    def method(self: Array, other: Any) -> Any:
        return function(self, other) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Any]:
    def method(self: Array, other: Any) -> Any:
        return function(other, self) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    return method


def _reshape(self: Array, *shape: Any, order: str = "C") -> Array:
    """The array with a new shape, given as a tuple or as separate sizes."""
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape, order)


def _transpose(self: Array, *axes: Any) -> Array:
    """The array with its axes reordered, given as a tuple or separately; by default reversed."""
    return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _iterate(self: Array) -> Iterator[Array]:
    if self.ndim == 0:
        raise TypeError(f"Iteration needs an array with at least one axis, got {self.type}.")
    return map(functools.partial(indexing.getitem, self), range(len(self)))


def _round(self: Array, ndigits: int | None = None) -> Array:
    rounded = elementwise.round(self, ndigits or 0)
    return datatypes.astype(rounded, int) if ndigits is None else rounded


def _in_place(name: str) -> Callable[..., NoReturn]:
    def method(self: Array, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"Arrays are immutable, so `.{name}()` cannot change {self.type} in place.\n"
            "Use a new array, as in `x = tracer.numpy.sort(x)` or `x = x.at[i].set(value)`."
        )

    return method


def install(vocabulary: Mapping[str, Any]) -> None:
    """Give `Array` its operators, and each method of `ndarray` that `vocabulary` has a name for."""
    members: dict[str, Any] = {
        name: function
        for name, function in vocabulary.items()
        if callable(function) and callable(vars(np.ndarray).get(name))
    }
    members |= {name: _in_place(name) for name in IN_PLACE}
    members |= {
        "compress": lambda self, condition, *args, **kwargs: vocabulary["compress"](
            condition, self, *args, **kwargs
        ),
        "view": datatypes.view,
        "__neg__": elementwise.negative,
        "__pos__": elementwise.positive,
        "__abs__": elementwise.absolute,
        "__invert__": elementwise.invert,
        "__array_namespace__": standard.array_namespace,
        "__complex__": lambda self: complex(float(self)),
        "to_device": standard.to_device,
        "real": property(reals.real),
        "imag": property(reals.imag),
        "__round__": _round,
        "__getitem__": indexing.getitem,
        "__setitem__": indexing.setitem,
        "__iter__": _iterate,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__hash__": None,  # since `==` is elementwise
        "at": property(updates.At),
        "T": property(shapes.transpose),
        "mT": property(shapes.matrix_transpose),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "reshape": _reshape,
        "transpose": _transpose,
        "flatten": shapes.ravel,
    }
    operators = {f"__{name}__": _operator(f) for name, f in (_ARITHMETIC | _COMPARISONS).items()}
    operators |= {f"__r{name}__": _reflected(f) for name, f in _ARITHMETIC.items()}
    for name, member in (members | operators).items():
        setattr(Array, name, member)
    views.install(members, operators)
