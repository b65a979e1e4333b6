"""The operators and methods of `Array` and of ufuncs, and NumPy's two override protocols.

A plain `numpy.*` ufunc, and any call under a transform or on a GPU array, runs our function of the
same name. Where we have none, or ours does not take the arguments, NumPy's own runs if no array is
traced, and gives NumPy arrays. So it does for `atleast_1d` and its kin, by which libraries ask for
those.
"""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from tracer.core import tree
from tracer.core.aliasing import NumpyTracer
from tracer.core.array import Array, Concrete, is_for_scipy
from tracer.core.context import OPEN_TRACES
from tracer.core.errors import ShapeError
from tracer.core.process import imported
from tracer.core.tracing import Tracer, current_trace
from tracer.numpy import (
    aliasing,
    cumulative,
    datatypes,
    elementwise,
    floating_point,
    logic,
    manipulation,
    products,
    reductions,
    sorting,
    subscripts,
)
from tracer.numpy.arguments import Axes, require_axes
from tracer.numpy.manipulation import reshape
from tracer.numpy.promotion import SEQUENCES, ArrayLike, as_bool, operand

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
    "eq": logic.equal,
    "ne": logic.not_equal,
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}
# These methods of `ndarray` write into it, unlike the functions of their names.
IN_PLACE = {"fill", "partition", "put", "resize"}


def _operator(function: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Any]:
    def method(self: Array, other: Any) -> Any:
        return function(self, other) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    return method


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Array, Any], Any]:
    def method(self: Array, other: Any) -> Any:
        return function(other, self) if isinstance(other, _OPERAND_TYPES) else NotImplemented

    return method


def _reshape(self: Array, *shape: Any, order: str = "C") -> Array:
    """Return the array with a new shape, given as a tuple or as separate sizes."""
    return manipulation.reshape(self, shape[0] if len(shape) == 1 else shape, order)


def _transpose(self: Array, *axes: Any) -> Array:
    """Reorder the axes, which are given as a tuple or separately, or by default reverse them."""
    return manipulation.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _iterate(self: Array) -> Iterator[Array]:
    if self.ndim == 0:
        raise TypeError(f"Iteration needs an array with at least one axis, got {self.type}.")
    return map(functools.partial(subscripts.getitem, self), range(len(self)))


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


def _sort(self: Array, *args: Any, **kwargs: Any) -> Array:
    """Return the array sorted, as in JAX. Code that means NumPy's sort in place gets an error."""
    caller = sys._getframe(1)
    # The opcodes after the call, of which the inline caches are zeros.
    following = next(filter(None, caller.f_code.co_code[caller.f_lasti + 2 :: 2]))
    if isinstance(self, NumpyTracer) or following == dis.opmap["POP_TOP"]:
        _in_place("sort")(self)
    return sorting.sort(self, *args, **kwargs)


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
        "sort": _sort,
        "view": datatypes.view,
        "ptp": vocabulary["ptp"],
        "tobytes": lambda self, order="C": np.asarray(self).tobytes(order),
        "__neg__": elementwise.negative,
        "__pos__": elementwise.positive,
        "__abs__": elementwise.absolute,
        "__invert__": elementwise.invert,
        "__array_namespace__": datatypes.array_namespace,
        "to_device": datatypes.to_device,
        "real": property(floating_point.real),
        "imag": property(floating_point.imag),
        "__round__": _round,
        "__getitem__": subscripts.getitem,
        "__setitem__": subscripts.setitem,
        "__iter__": _iterate,
        "__contains__": lambda self, value: bool(reductions.any(self == value)),
        "__hash__": None,  # since `==` is elementwise
        "at": property(subscripts.At),
        "T": property(manipulation.transpose),
        "mT": property(manipulation.matrix_transpose),
        "itemsize": property(lambda self: self.dtype.itemsize),
        "reshape": _reshape,
        "transpose": _transpose,
        "flatten": manipulation.ravel,
    }
    operators = {f"__{name}__": _operator(f) for name, f in (_ARITHMETIC | _COMPARISONS).items()}
    operators |= {f"__r{name}__": _reflected(f) for name, f in _ARITHMETIC.items()}
    for name, member in (members | operators).items():
        setattr(Array, name, member)
    aliasing.install(members, operators)


Function = Callable[..., Any]

_REDUCE: dict[str, Function] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "maximum": reductions.max,
    "minimum": reductions.min,
    "logical_or": reductions.any,
    "logical_and": reductions.all,
}
_ACCUMULATE: dict[str, Function] = {
    "add": cumulative.cumsum,
    "multiply": cumulative.cumprod,
    "maximum": cumulative.cummax,
    "minimum": cumulative.cummin,
    "logaddexp": cumulative.cumlogsumexp,
    "logical_or": lambda x, axis: cumulative.cummax(as_bool(x), axis),
    "logical_and": lambda x, axis: cumulative.cummin(as_bool(x), axis),
}


def _reduce(reduction: Function, array: ArrayLike, axis: Axes = 0, **options: Any) -> Any:
    return reduction(array, axis, **options)


def _accumulate(running: Function, array: ArrayLike, axis: int = 0, **options: Any) -> Any:
    x = operand(array, borrow=True)
    require_axes("accumulate", x, 1)
    return running(x, axis, **options)


def _outer(function: Function, a: ArrayLike, b: ArrayLike, /) -> Array:
    x, y = operand(a), operand(b)
    result: Array = function(reshape(x, x.shape + (1,) * y.ndim), y)
    return result


def install_ufunc_methods(vocabulary: Mapping[str, Any]) -> None:
    """Give these methods to the functions that are ufuncs of two operands in NumPy."""
    for name, function in vocabulary.items():
        theirs = vars(np).get(name)
        if isinstance(theirs, np.ufunc) and theirs.nin == 2 and theirs.signature is None:
            function.outer = functools.partial(_outer, function)
    for name, reduction in _REDUCE.items():
        vocabulary[name].reduce = functools.partial(_reduce, reduction)
    for name, running in _ACCUMULATE.items():
        vocabulary[name].accumulate = functools.partial(_accumulate, running)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Our function for each of NumPy's."""

_PLAIN = frozenset({int, float, bool, str, type, type(None), np.ndarray})
_COMPARISON_UFUNCS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_CONVERSIONS = {np.atleast_1d, np.atleast_2d, np.atleast_3d}


def _array_ufunc(self: Array, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    if method == "__call__" and "where" in kwargs and _holds_tracer((args, kwargs)):
        raise TypeError(
            f"{_name(ufunc)} cannot take `where=` with a traced value, since it writes nothing in "
            f"place.\nWrite `np.where(mask, {ufunc.__name__}(...), other)`, whose gradient also "
            "leaves out the masked elements."
        )
    if "out" in kwargs and _holds_tracer(args):
        raise TypeError(
            f"numpy.{ufunc.__name__} cannot write a traced value into a NumPy array, as `+=` "
            "and `out=` do.\nWrite `a = a + x` for `a += x`, or make `a` with `tracer.numpy`."
        )
    if method == "at" and isinstance(args[0], Array):
        # Not every version of NumPy heeds the read-only flag here.
        subscripts.setitem(args[0], args[1], None)
    if ufunc in _COMPARISON_UFUNCS and type(args[0]) is np.ndarray and args[0].ndim == 0:
        # NumPy makes the scalar in `np.float64(0.1) < x` an array, which would not be weak.
        args = (args[0][()], *args[1:])
    ours = _FUNCTIONS.get(ufunc)
    if method != "__call__":
        return _dispatch(getattr(ufunc, method), getattr(ours, method, None), args, kwargs)
    if ours is None and "scipy.special" in sys.modules and not _is_on_host(args):
        ours = _special_functions().get(ufunc)
    return _dispatch(ufunc, ours, args, kwargs)


@functools.cache
def _special_functions() -> dict[np.ufunc, Callable[..., Any]]:
    """Map each ufunc of `scipy.special` to ours, which is built on this package."""
    theirs, ours = map(imported, ("scipy.special", "tracer.scipy.special"))
    functions = {name: _FUNCTIONS[getattr(np, name)] for name in ("cbrt", "exp2", "expm1", "log1p")}
    functions |= {name: getattr(ours, name) for name in ours.__all__}
    return {
        getattr(theirs, name): function
        for name, function in functions.items()
        if isinstance(getattr(theirs, name, None), np.ufunc)
    }


def _is_on_host(arguments: Any) -> bool:
    return current_trace() is None and all(
        isinstance(leaf, Concrete) or not isinstance(leaf, Array) for leaf in tree.leaves(arguments)
    )


def _plain_on_host(arguments: Iterable[Any]) -> list[Any] | None:
    """Return the commonest arguments as NumPy's, found without walking a tree. Others give None."""
    found = []
    for value in arguments:
        kind = type(value)
        if kind is Concrete and not value.weak:
            value = np.asarray(value.value.data.toreadonly())
        elif kind is tuple or kind is list:
            if (items := _plain_on_host(value)) is None:
                return None
            value = kind(items)
        elif kind not in _PLAIN:
            return None
        found.append(value)
    return found


def _array_function(
    self: Array, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    # Libraries such as SciPy count on a NumPy array from `np.atleast_1d(x)` or `np.zeros_like(x)`.
    if function in _CONVERSIONS and is_for_scipy():
        return function(*map(np.asarray, args))
    if not (OPEN_TRACES and current_trace()) and (plain := _plain_on_host(args)) is not None:
        options = _plain_on_host(kwargs.values()) if kwargs else ()
        if options is not None:
            kwargs = dict(zip(kwargs, options, strict=True)) if kwargs else kwargs
            return getattr(function, "_implementation", function)(*plain, **kwargs)
    is_numpys = _is_on_host((args, kwargs)) or (function in _CONVERSIONS and not current_trace())
    ours = None if is_numpys else _FUNCTIONS.get(function)
    return _dispatch(function, ours, args, kwargs)


def _dispatch(
    theirs: Any, ours: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if ours is not None:
        try:
            return ours(*args, **kwargs)
        except (TypeError, NotImplementedError) as error:
            if isinstance(error, ShapeError) or _holds_tracer((args, kwargs)):
                raise
    elif _holds_tracer((args, kwargs)):
        raise NotImplementedError(
            f"{_name(theirs)} cannot take a traced value, since tracer lacks it.\n"
            "Compose it from the functions of `tracer.numpy`, call it through `pure_callback`, or "
            "call it outside the transform."
        )
    args, kwargs = tree.map(_to_numpy, (args, kwargs))
    # Skipping NumPy's dispatch keeps an array in some other container from coming back here.
    return getattr(theirs, "_implementation", theirs)(*args, **kwargs)


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{_name(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None)
    return f"{module}.{function.__name__}" if module else str(function.__name__)


def _holds_tracer(arguments: Any) -> bool:
    return any(isinstance(leaf, Tracer) for leaf in tree.leaves(arguments))


def _to_numpy(value: Any) -> Any:
    if not isinstance(value, Array):
        return value
    return value.item() if value.weak and value.ndim == 0 else np.asarray(value)


def install_protocols(vocabulary: Mapping[str, Any]) -> None:
    """Have NumPy hand its calls on an `Array` to the functions of the same names."""
    for theirs, ours in (
        (vars(np), vocabulary),
        (vars(np.linalg), vars(vocabulary["linalg"])),
        (vars(np.fft), vars(vocabulary["fft"])),
        (vars(np.lib.stride_tricks), vars(vocabulary["lib"].stride_tricks)),
    ):
        for name in ours.get("__all__", ours.keys()) & theirs.keys():
            if callable(ours[name]):
                _FUNCTIONS[theirs[name]] = ours[name]
    for name, member in ("__array_ufunc__", _array_ufunc), ("__array_function__", _array_function):
        setattr(Array, name, member)
