"""`logsumexp` and the softmaxes, which `nn` and `scipy.special` share."""

from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.eager.fast_path import at_once
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.promotion import ArrayLike, as_float
from tracer.numpy.reductions import numpy_sum
from tracer.primitives.reductions import finite_peak, peak_of


def _peak(x: Array, axis: Axes) -> Array:
    """`finite_peak`, with the reduced axes kept."""
    axes = sorted(checked_axes("softmax", axis, x.ndim))
    return tnp.expand_dims(finite_peak(x, axes), axes)


def logsumexp(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """`log(sum(exp(a)))` over `axis`."""
    x = as_float(a)
    axes = sorted(checked_axes("logsumexp", axis, x.ndim))
    peak = tnp.expand_dims(peak_of(x, axes), axes)
    # Infinite elements that tie for the peak share the gradient, as they do in `logaddexp`.
    with np.errstate(divide="ignore", over="ignore"):
        total = tnp.log(tnp.sum(tnp.exp(prim.lead(x, peak)), axis, keepdims=keepdims))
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
