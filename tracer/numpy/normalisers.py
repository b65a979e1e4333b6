"""`logsumexp`, `log1mexp` and the softmaxes, which `nn` and `scipy` share."""

import math
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.elementwise import exp, expm1, log, log1p
from tracer.numpy.logic import where
from tracer.numpy.manipulation import expand_dims
from tracer.numpy.promotion import ArrayLike, as_float
from tracer.numpy.reductions import numpy_sum, sum
from tracer.primitives.fast_path import at_once
from tracer.primitives.reductions import finite_peak, peak_of


def _shifted(a: ArrayLike, axis: Axes) -> Array:
    """Return `a` less its finite peak along `axis`, so that no exponential overflows."""
    x = as_float(a)
    axes = sorted(checked_axes("softmax", axis, x.ndim))
    return x - expand_dims(finite_peak(x, axes), axes)


def masked(a: ArrayLike, mask: ArrayLike, fill: float = -math.inf) -> Array:
    """Return `a` as floats, with `fill` wherever a given mask is false."""
    return as_float(a) if mask is None else where(mask, as_float(a), fill)


def logsumexp(
    a: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = None
) -> Array:
    """Return `log(sum(exp(a)))` over `axis`, of the elements `where` a mask holds."""
    x = masked(a, where)
    axes = sorted(checked_axes("logsumexp", axis, x.ndim))
    peak = expand_dims(peak_of(x, axes), axes)
    # Infinite elements that tie for the peak share the gradient, as they do in `logaddexp`.
    with np.errstate(divide="ignore", over="ignore"):
        total = log(sum(exp(prim.lead(x, peak)), axis, keepdims=keepdims))
    return total + prim.reshape(peak, total.shape)


def log1mexp(x: ArrayLike) -> Array:
    """Return `log(1 - exp(-x))`, for a positive `x`."""
    values = as_float(x)
    with np.errstate(divide="ignore"):
        near, far = log(-expm1(-values)), log1p(-exp(-values))
    return where(values < math.log(2), near, far)


def _numpy_shifted(x: Any, axis: Axes) -> Any:
    largest = np.finfo(x.dtype).max
    return x - np.minimum(np.maximum.reduce(x, axis, keepdims=True, initial=-largest), largest)


def _numpy_log_softmax(x: Any, axis: Axes = -1) -> Any:
    shifted = _numpy_shifted(x, axis)
    return shifted - np.log(numpy_sum(np.exp(shifted), axis, keepdims=True))


def _numpy_softmax(x: Any, axis: Axes = -1) -> Any:
    weights = np.exp(_numpy_shifted(x, axis))
    return weights / numpy_sum(weights, axis, keepdims=True)


@at_once(_numpy_log_softmax)
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Array:
    """Return `x - logsumexp(x)` along `axis`. Outside the mask `where`, it is -inf."""
    shifted = _shifted(masked(x, where), axis)
    with _quiet_if(where is not None):
        return masked(shifted - log(sum(exp(shifted), axis, keepdims=True)), where)


@at_once(_numpy_softmax)
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike = None) -> Array:
    """Return `exp(x) / sum(exp(x))` along `axis`. Outside the mask `where`, it is 0."""
    weights = exp(_shifted(masked(x, where), axis))
    with _quiet_if(where is not None):
        # Spelt as a quotient, so that the stabilising rewrites recognise `log(softmax(x))`.
        return masked(weights / sum(weights, axis, keepdims=True), where, 0.0)


def _quiet_if(is_masked: bool) -> np.errstate:
    """Keep NumPy from warning of a line that is masked off whole."""
    return np.errstate(all="ignore" if is_masked else None)
