"""The operators and methods of `NumpyTracer`, which follow NumPy in what is a view of what.

A result stands for a NumPy array wherever it would be one without the transform. Our own code gets
plain traced values, since it is written for immutable arrays.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tracer.core.aliasing import NumpyTracer, TakeView
from tracer.core.array import Array
from tracer.core.errors import is_internal
from tracer.core.tracing import Tracer, current_trace
from tracer.numpy.promotion import cast

Function = Callable[..., Any]

_VIEWS = frozenset({
    "T", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_to", "diagonal",
    "dsplit", "expand_dims", "flip", "fliplr", "flipud", "hsplit", "mT", "matrix_transpose",
    "moveaxis", "ravel", "real", "reshape", "rollaxis", "rot90", "sliding_window_view", "split",
    "squeeze", "swapaxes", "transpose", "unstack", "view", "vsplit",
})  # fmt: skip
"""The functions, methods and properties whose results are views of their first operand."""
_VIEWS_OF_EACH = (np.atleast_1d, np.atleast_2d, np.atleast_3d, np.broadcast_arrays)
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip


def _allocated(result: Any) -> Any:
    """Return the result of an operation as new NumPy arrays, or as scalars if it has no axes."""
    if isinstance(result, Tracer):
        return NumpyTracer(result.owner, result.variable, result.weak, not result.shape)
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", type(result))(map(_allocated, result))
    if isinstance(result, Array) and (trace := current_trace()):
        return _allocated(Tracer(trace, trace.variable_of(result), result.weak))
    return result


def _view(base: Any, result: Any, take: TakeView) -> Any:
    """Return the result of an operation as one or several views of `base`."""
    if not isinstance(base, NumpyTracer) or base.is_scalar:
        return _allocated(result)
    if isinstance(result, tuple | list):
        parts = [take and functools.partial(_part, take, n) for n in range(len(result))]
        return type(result)(map(functools.partial(_view, base), result, parts))
    view = _allocated(result)
    if isinstance(view, NumpyTracer):
        view.note_view_of(base, take)
        if view.is_scalar:  # NumPy copies a single element, so this reads it.
            return _allocated(view)
    return view


def _part(take: Function, index: int, model: Any) -> Any:
    return take(model)[index]


def _has_array(operands: tuple[Any, ...]) -> bool:
    """Return whether an operand is an `Array`, which makes an `Array` of arithmetic's result."""
    return any([isinstance(x, Array) and type(x) is not NumpyTracer for x in operands])


def _is_view(name: str, x: NumpyTracer, result: Any, options: Mapping[str, Any]) -> bool:
    if name == "astype":
        return options.get("copy") is False and result.dtype == x.dtype
    return name == "diag" and x.ndim == 2


def _binary(method: Function) -> Function:
    def wrapper(self: NumpyTracer, other: Any) -> Any:
        result = method(self, other)
        is_array = isinstance(other, Array) and type(other) is not NumpyTracer
        return result if is_array or is_internal(sys._getframe(1)) else _allocated(result)

    return wrapper


def _method(name: str, method: Function) -> Function:
    def wrapper(self: NumpyTracer, *args: Any, **kwargs: Any) -> Any:
        if is_internal(sys._getframe(1)):
            return method(self, *args, **kwargs)
        if name in _VIEWS:
            is_called = callable(getattr(np.ndarray, name))
            taking: Function = operator.methodcaller if is_called else operator.attrgetter
            result = method(self.unchecked(), *args, **kwargs)
            return _view(self, result, taking(name, *args, **kwargs))
        result = method(self, *args, **kwargs)
        if name in ("conj", "conjugate") or _is_view(name, self, result, kwargs):
            return _view(self, result, None)
        return _allocated(result)

    return functools.wraps(method)(wrapper)


def _item(x: NumpyTracer, key: Any) -> Any:
    items = key if isinstance(key, tuple) else (key,)
    if any([isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) for item in items]):
        return _allocated(Array.__getitem__(x, key))
    is_traced = any([isinstance(item, Array) for item in items])
    # The ellipsis makes a view even of one element.
    key_of_view = items if any([item is ... for item in items]) else (*items, ...)
    take = None if is_traced else operator.itemgetter(key_of_view)
    return _view(x, Array.__getitem__(x.unchecked(), key), take)


def _getitem(self: NumpyTracer, key: Any) -> Any:
    return Array.__getitem__(self, key) if is_internal(sys._getframe(1)) else _item(self, key)


def _iterate(self: NumpyTracer) -> Iterator[Any]:
    if not self.shape or is_internal(sys._getframe(1)):
        return Array.__iter__(self)
    return map(functools.partial(_item, self), range(len(self)))


def _ufunc(self: NumpyTracer, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    result = Array.__array_ufunc__(self, ufunc, method, *args, **kwargs)  # type: ignore[attr-defined]
    return result if _has_array(args) or is_internal(sys._getframe(1)) else _allocated(result)


def _function(
    self: NumpyTracer, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    call = functools.partial(Array.__array_function__, self, function, types)  # type: ignore[attr-defined]
    if is_internal(sys._getframe(1)):
        return call(args, kwargs)
    if function in _VIEWS_OF_EACH and len(args) > 1:
        return tuple([_view(x, y, None) for x, y in zip(args, call(args, kwargs), strict=True)])
    name, rest = function.__name__, args[1:]
    if name in _VIEWS and args and args[0] is self:
        result = call((self.unchecked(), *rest), kwargs)
        return _view(self, result, lambda model: function(model, *rest, **kwargs))
    result = call(args, kwargs)
    is_rearranged = function is np.einsum and len(args) == 2 and result.size == self.size
    if is_rearranged or _is_view(name, self, result, kwargs):
        return _view(self, result, None)
    return _allocated(result)


def _augmented(name: str, method: Function) -> Function:
    """Return `__iadd__` or its like, for every kind of traced value."""

    def wrapper(self: Tracer, other: Any) -> Any:
        result = method(self, other)
        if result is NotImplemented or is_internal(sys._getframe(1)):
            return result
        if trace := current_trace():
            trace.has_augmented_assignment = True
        if not isinstance(self, NumpyTracer):
            return result
        # Where NumPy would refuse to write, the code can only mean to rebind, as JAX does.
        fits = result.shape == self.shape and np.can_cast(result.dtype, self.dtype, "same_kind")
        if self.is_scalar or not fits:
            return result if _has_array((other,)) else _allocated(result)
        new = _allocated(result if self.weak else cast(result, self.dtype))
        new.is_scalar = False
        new.note_update_of(self, _SYMBOLS[name])
        return new

    return wrapper


def install(members: Mapping[str, Any], operators: Mapping[str, Function]) -> None:
    """Give `NumpyTracer` a counterpart of each of `Array`'s members and binary operators."""
    wrappers: dict[str, Any] = {name: _binary(method) for name, method in operators.items()}
    for name, member in members.items():
        if isinstance(member, property) and member.fget and name in _VIEWS:
            wrappers[name] = property(_method(name, member.fget))
        elif callable(member) and hasattr(np.ndarray, name):
            wrappers[name] = _method(name, member)
    wrappers |= {"__getitem__": _getitem, "__iter__": _iterate}
    wrappers |= {"__array_ufunc__": _ufunc, "__array_function__": _function}
    for name, wrapper in wrappers.items():
        setattr(NumpyTracer, name, wrapper)
    for name in _SYMBOLS:
        setattr(Tracer, f"__i{name}__", _augmented(name, operators[f"__{name}__"]))
