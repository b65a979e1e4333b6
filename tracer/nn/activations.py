"""Activations and normalisers for neural networks, finite wherever the true value is."""

import operator
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, checked_shape
from tracer.numpy.eager import at_once
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand
from tracer.numpy.reductions import numpy_sum
from tracer.primitives.reductions import finite_peak
from tracer.primitives.views import positions


# Either zero may win a maximum.
@at_once(lambda x: np.abs(np.maximum(x, 0.0)))
def relu(x: ArrayLike) -> Array:
    """`max(x, 0)`, whose gradient at 0 is 0. NaN passes through."""
    values = operand(x, borrow=True)
    return tnp.where(values <= 0, 0, values)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return prim.sigmoid(as_float(x))


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`."""
    return prim.logaddexp(as_float(x), 0.0)


def _peak(x: Array, axis: Axes) -> Array:
    """`finite_peak`, with the reduced axes kept."""
    axes = sorted(checked_axes("softmax or logsumexp", axis, x.ndim))
    return tnp.expand_dims(finite_peak(x, axes), axes)


def logsumexp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(a)))` over `axis`."""
    x = as_float(a)
    peak = _peak(x, axis)
    with np.errstate(divide="ignore", over="ignore"):
        total = tnp.log(tnp.sum(tnp.exp(x - peak), axis, keepdims=keepdims))
    return total + prim.reshape(peak, total.shape)


def _numpy_shifted(x: Any, axis: Axes) -> Any:
    if not x.ndim:
        raise ValueError("Only NumPy lets a scalar have an axis.")
    largest = np.finfo(x.dtype).max
    return x - np.minimum(np.maximum.reduce(x, axis, keepdims=True, initial=-largest), largest)


def _numpy_log_softmax(x: Any, axis: Axes = -1) -> Any:
    shifted = _numpy_shifted(x, axis)
    return shifted - np.log(numpy_sum(np.exp(shifted), axis, True))


def _numpy_softmax(x: Any, axis: Axes = -1) -> Any:
    weights = np.exp(_numpy_shifted(x, axis))
    return weights / numpy_sum(weights, axis, True)


@at_once(_numpy_log_softmax)
def log_softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`x - logsumexp(x)` along `axis`."""
    values = as_float(x)
    shifted = values - _peak(values, axis)
    return shifted - tnp.log(tnp.sum(tnp.exp(shifted), axis, keepdims=True))


@at_once(_numpy_softmax)
def softmax(x: ArrayLike, axis: Axes = -1) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`."""
    values = as_float(x)
    weights = tnp.exp(values - _peak(values, axis))
    # Spelt as a quotient, so that the stabilising rewrites recognise `log(softmax(x))`.
    return weights / tnp.sum(weights, axis, keepdims=True)


def one_hot(x: ArrayLike, num_classes: int, *, dtype: Any = None, axis: int = -1) -> Array:
    """1 at position `x` of a new axis and 0 elsewhere; all 0 if `x` is not a class.

    Without a `dtype` the result is a weak float, so it does not widen a float32 model.
    """
    labels = operand(x, borrow=True)
    (classes,) = checked_shape("one_hot", operator.index(num_classes))
    axis = checked_axis("one_hot", axis, labels.ndim + 1)
    shape = (*labels.shape[:axis], classes, *labels.shape[axis:])
    hot = tnp.equal(tnp.expand_dims(labels, axis), positions(shape, axis))
    if dtype is None:
        return cast(hot, dtypes.DEFAULT_FLOAT, weak=True)
    return tnp.astype(hot, dtype)
