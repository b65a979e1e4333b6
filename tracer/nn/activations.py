"""Activations, finite wherever the true value is."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import checked_axis, checked_shape
from tracer.numpy.normalisers import log1mexp
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand
from tracer.primitives.fast_path import at_once
from tracer.primitives.views import positions

__all__ = [
    "celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh",
    "identity", "leaky_relu", "log1mexp", "log_sigmoid", "mish", "one_hot", "relu", "relu6", "selu",
    "sigmoid", "silu", "soft_sign", "softplus", "sparse_plus", "sparse_sigmoid", "squareplus",
    "swish",
]  # fmt: skip


# Either zero may win a maximum.
@at_once(lambda x: np.abs(np.maximum(x, 0.0)))
def relu(x: ArrayLike) -> Array:
    """Return `max(x, 0)`, whose gradient at 0 is 0. NaN passes through."""
    values = operand(x, borrow=True)
    return tnp.where(values <= 0, 0, values)


def sigmoid(x: ArrayLike) -> Array:
    """Return `1 / (1 + exp(-x))`."""
    return prim.sigmoid(as_float(x))


def softplus(x: ArrayLike) -> Array:
    """Return `log(1 + exp(x))`."""
    return prim.logaddexp(as_float(x), 0.0)


def log_sigmoid(x: ArrayLike) -> Array:
    """Return `log(sigmoid(x))`."""
    return -softplus(-as_float(x))


def identity(x: ArrayLike) -> Array:
    """Return `x` as an array."""
    return operand(x)


def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """Return `(x + sqrt(x * x + b)) / 2`."""
    values = as_float(x)
    # This is the value at `abs(x)`. Its product with the value at `-abs(x)` is `b / 4`.
    greater = abs(values) / 2 + tnp.hypot(values, tnp.sqrt(b)) / 2
    return tnp.where(values < 0, b / 4 / tnp.where(values < 0, greater, 1), greater)


def sparse_plus(x: ArrayLike) -> Array:
    """Return `relu(x)` with its corner replaced by a parabola between -1 and 1."""
    values = as_float(x)
    return tnp.where(values >= 1, values, tnp.square(sparse_sigmoid(values)))


def sparse_sigmoid(x: ArrayLike) -> Array:
    """Return `(x + 1) / 2` clipped to [0, 1], which is the derivative of `sparse_plus`."""
    return hard_tanh(x) / 2 + 0.5


def soft_sign(x: ArrayLike) -> Array:
    """Return `x / (1 + abs(x))`."""
    values = as_float(x)
    finite = tnp.where(tnp.isinf(values), 0, values)
    return tnp.where(tnp.isinf(values), tnp.sign(values), finite / (1 + abs(finite)))


def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """Return `x`, times `negative_slope` where it is negative."""
    values = as_float(x)
    return tnp.where(values >= 0, values, values * negative_slope)


def relu6(x: ArrayLike) -> Array:
    """Return `x` clipped to [0, 6], whose gradient at both corners is 0."""
    values = operand(x, borrow=True)
    return tnp.where(values >= 6, 6, relu(values))


def hard_tanh(x: ArrayLike) -> Array:
    """Return `x` clipped to [-1, 1], whose gradient at both corners is 1."""
    values = as_float(x)
    return tnp.where(values > 1, 1, tnp.where(values < -1, -1, values))


def hard_sigmoid(x: ArrayLike) -> Array:
    """Return `relu6(x + 3) / 6`."""
    return relu6(as_float(x) + 3) / 6


def _linear_above_zero(x: ArrayLike, below: Callable[[Array], Array]) -> Array:
    values = as_float(x)
    is_positive = values > 0
    return tnp.where(is_positive, values, below(tnp.where(is_positive, 0, values)))


def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Return `x` where it is positive, and elsewhere `alpha * (exp(x) - 1)`."""
    return _linear_above_zero(x, lambda x: tnp.expm1(x) * alpha)


def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Return `x` where it is positive, and elsewhere `alpha * (exp(x / alpha) - 1)`."""
    return _linear_above_zero(x, lambda x: tnp.expm1(x / alpha) * alpha)


def selu(x: ArrayLike) -> Array:
    """Return `elu`, scaled so that a standard normal keeps its mean and variance."""
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def _gated(x: ArrayLike, gate: Callable[[Array], Array]) -> Array:
    """Return `x * gate(x)`. The gate is exactly 0 or 1 beyond ±1000, and is not evaluated there."""
    values = as_float(x)
    near = tnp.where(abs(values) > 1000, 0, values)
    return tnp.where(values > 1000, values, near * gate(near))


def silu(x: ArrayLike) -> Array:
    """Return `x * sigmoid(x)`."""
    return _gated(x, sigmoid)


def hard_silu(x: ArrayLike) -> Array:
    """Return `x * hard_sigmoid(x)`."""
    return _gated(x, hard_sigmoid)


swish = silu
hard_swish = hard_silu


def mish(x: ArrayLike) -> Array:
    """Return `x * tanh(softplus(x))`."""
    return _gated(x, lambda x: tnp.tanh(softplus(x)))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """Return `x` times the normal distribution function, by default approximated with `tanh`."""
    if not approximate:
        return _gated(x, prim.ndtr)
    # This is `(1 + tanh(u)) / 2` as `sigmoid(2 * u)`, which does not cancel for negative `u`.
    slope = math.sqrt(8 / math.pi)
    return _gated(x, lambda x: sigmoid(x * (slope + slope * 0.044715 * (x * x))))


def glu(x: ArrayLike, axis: int = -1) -> Array:
    """Return the first half of `x` along `axis`, times the sigmoid of the second."""
    values = as_float(x)
    if values.shape[checked_axis("glu", axis, values.ndim)] % 2:
        raise ShapeError(f"glu needs an even size along axis {axis} to halve, got {values.type}.")
    linear, gate = tnp.split(values, 2, axis)
    return linear * sigmoid(gate)


def one_hot(x: ArrayLike, num_classes: int, *, dtype: Any = None, axis: int = -1) -> Array:
    """Return 1 at position `x` of a new axis and 0 elsewhere; all 0 if `x` is not a class.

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
