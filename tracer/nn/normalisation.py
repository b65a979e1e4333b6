"""Layers that bring values to mean 0 and variance 1, and then scale and shift each feature."""

from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.nn.basic import checked_input, checked_size
from tracer.nn.layer import Layer
from tracer.nn.training import State, training_call
from tracer.numpy.promotion import ArrayLike
from tracer.primitives import stop_gradient
from tracer.random.keys import checked_dtype


class _Normaliser(Layer):
    def __init__(self, features: int, *, eps: float = 1e-5, dtype: Any = np.float32) -> None:
        name = type(self).__name__
        if not eps >= 0:
            raise ValueError(f"{name} needs an `eps` of 0 or more, got {eps}.")
        self.scale = tnp.ones(checked_size(self, "features", features), checked_dtype(name, dtype))
        self.bias = tnp.zeros_like(self.scale)
        self.eps = float(eps)


class LayerNorm(_Normaliser):
    """Normalise over the last axis, in training and inference alike."""

    def __call__(self, x: ArrayLike) -> Array:
        values = checked_input(self, x, self.scale, "...", rank=1)
        centred = values - tnp.mean(values, -1, keepdims=True)
        variance = tnp.mean(centred * centred, -1, keepdims=True)
        return centred * (1 / tnp.sqrt(variance + self.eps)) * self.scale + self.bias


class BatchNorm(_Normaliser):
    """Normalise each channel over all the other axes, in training by the batch's statistics.

    Inference uses running ones. Each training call keeps the share `momentum` of those, and takes
    the rest from the batch's mean and unbiased variance.
    """

    def __init__(
        self, features: int, *, momentum: float = 0.9, eps: float = 1e-5, dtype: Any = np.float32
    ) -> None:
        super().__init__(features, eps=eps, dtype=dtype)
        if not 0 <= momentum <= 1:
            raise ValueError(f"BatchNorm needs a `momentum` from 0 to 1, got {momentum}.")
        self.mean = State(tnp.zeros_like(self.scale))
        self.variance = State(tnp.ones_like(self.scale))
        self.momentum = float(momentum)

    def __call__(self, x: ArrayLike) -> Array:
        values = checked_input(self, x, self.scale, "batch", "...", rank=1)
        if self.is_training:
            centred, variance = self._measure(values)
        else:
            centred = values - stop_gradient(self.mean.value)
            variance = stop_gradient(self.variance.value)
        return centred * (self.scale / tnp.sqrt(variance + self.eps)) + self.bias

    def _measure(self, x: Array) -> tuple[Array, Array]:
        """Return `x` less its mean, and its variance, and update the running statistics."""
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        if share := training_call("BatchNorm").share:
            count = count * share.total // share.size
        if count < 2:
            raise ShapeError(
                f"BatchNorm needs two values or more in each channel to train, got {x.type}.\n"
                "Use a larger batch, or `nn.LayerNorm`. Inference, `model(x)`, takes any batch."
            )
        mean = tnp.mean(x, axes)
        centred = x - mean
        variance = tnp.mean(centred * centred, axes)
        if share:
            own_mean, mean = mean, share.mean(mean)
            centred, variance = x - mean, share.mean(variance + tnp.square(own_mean - mean))
        for state, value in (self.mean, mean), (self.variance, variance * (count / (count - 1))):
            state.update(self.momentum * state.value + (1 - self.momentum) * value)
        return centred, variance
