"""The methods of ufuncs, such as `add.reduce` and `maximum.accumulate`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tracer.core.array import Array
from tracer.numpy import cumulative, reductions
from tracer.numpy.arguments import Axes, require_axes
from tracer.numpy.promotion import ArrayLike, as_bool, operand
from tracer.numpy.shapes import reshape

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


def install(vocabulary: Mapping[str, Any]) -> None:
    """Give these methods to the functions that are ufuncs of two operands in NumPy."""
    for name, function in vocabulary.items():
        theirs = vars(np).get(name)
        if isinstance(theirs, np.ufunc) and theirs.nin == 2 and theirs.signature is None:
            function.outer = functools.partial(_outer, function)
    for name, reduction in _REDUCE.items():
        vocabulary[name].reduce = functools.partial(_reduce, reduction)
    for name, running in _ACCUMULATE.items():
        vocabulary[name].accumulate = functools.partial(_accumulate, running)
