"""Making plain `numpy.*` calls work on our arrays, through NumPy's two override protocols.

A ufunc, and any call under a transform or on a GPU array, runs our function of the same name.
Where we have none, or ours does not take the arguments, NumPy's own runs if no array is traced, and
gives NumPy arrays. So it does for `atleast_1d` and its kin, by which libraries ask for those.
"""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tracer.core import tree
from tracer.core.array import Array, Concrete, is_for_scipy
from tracer.core.errors import ShapeError
from tracer.core.locking import imported
from tracer.core.tracing import OPEN_TRACES, Tracer, current_trace
from tracer.numpy import indexing

_FUNCTIONS: dict[Any, Callable[..., Any]] = {}
"""Our function for each of NumPy's."""

_PLAIN = frozenset({int, float, bool, str, type, type(None), np.ndarray})
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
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
        indexing.setitem(args[0], args[1], None)
    if ufunc in _COMPARISONS and type(args[0]) is np.ndarray and args[0].ndim == 0:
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
    """Our function for each ufunc of `scipy.special`. They are built on this package."""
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
    """The commonest arguments as NumPy's, found without walking a tree. Others give None."""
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


def install(vocabulary: Mapping[str, Any]) -> None:
    """Have NumPy hand its calls on an `Array` to the functions of the same names."""
    for theirs, ours in (
        (vars(np), vocabulary),
        (vars(np.linalg), vars(vocabulary["linalg"])),
        (vars(np.lib.stride_tricks), vars(vocabulary["lib"].stride_tricks)),
    ):
        for name in ours.get("__all__", ours.keys()) & theirs.keys():
            if callable(ours[name]):
                _FUNCTIONS[theirs[name]] = ours[name]
    for name, member in ("__array_ufunc__", _array_ufunc), ("__array_function__", _array_function):
        setattr(Array, name, member)
