"""What a workload may ask of a framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ..programs import Function, Training

# Makes so many calls, waits for them, and gives the last result. Training's is [loss, *parameters].
Run = Callable[[int], list[Any]]

LAYER_NORM_EPSILON = 1e-5
BATCH_NORM_EPSILON = 1e-4


class Framework(ABC):
    """The layers here are the plain formulas. A framework with a tuned kernel overrides them.

    Besides these, an adaptor has JAX's `grad`, `jacfwd`, `hessian`, `vmap`, `scan` and `fori_loop`.
    A loop's carry, and a scan's input, is an array or a tuple of them; its output is one or None.

    It also has `set_element(x, i, value)`, `segment_sum(values, segments, count)`,
    `cho_solve(lower, b)`, `logsumexp(x, axis)`, `softmax` and `log_softmax` of the last axis, and
    `relu`, `sigmoid`, `log_sigmoid`, `softplus`, `silu`, `gammaln` and `ndtr`.

    Images are NHWC and filters HWIO, in shape. For them there are `max_pool(x)`, of 2x2 windows,
    and `conv(x, w, stride=1, padding=0, groups=1)`, which pads each side by `padding`.
    """

    np: Any  # The framework's module of NumPy-like functions.

    def __init__(self, device: str, precision: str | None) -> None:
        """`device` is "cpu" or "gpu". Products have the `precision` named, or the framework's."""
        self.device, self.precision = device, precision

    @abstractmethod
    def array(self, value: Any) -> Any:
        """A copy of a NumPy array, in the form that the framework takes fastest, on the device."""

    @abstractmethod
    def compile_function(self, program: Function, arguments: list) -> Run: ...

    @abstractmethod
    def compile_training(
        self, program: Training, parameters: list, velocities: list, data: list
    ) -> Run: ...

    def to_numpy(self, value: Any) -> Any:
        return np.array(value)

    def laid_out(self, filters: np.ndarray) -> np.ndarray:
        """The same filters, in the order in memory that the framework convolves fastest."""
        return filters

    def affine(self, x, w, b):
        return x @ w + b

    def lookup(self, table, rows):
        return table[rows]

    def cast(self, x, dtype):
        return x.astype(dtype)

    def to_index(self, x):
        return x.astype("int32")

    def norm(self, x, keepdims=False):
        """Of vectors along the last axis."""
        return self.np.linalg.norm(x, axis=-1, keepdims=keepdims)

    def cross(self, a, b):
        """Of vectors along the last axis."""
        return self.np.cross(a, b)

    def convolve(self, signal, kernel):
        """Of vectors, where they overlap wholly."""
        return self.np.convolve(signal, kernel, mode="valid")

    def transposed(self, x):
        return x.T

    def gelu(self, x):
        return 0.5 * x * (1 + self.np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def layer_norm(self, x, gain, bias):
        centred = x - x.mean(axis=-1, keepdims=True)
        variance = (centred**2).mean(axis=-1, keepdims=True)
        return centred / self.np.sqrt(variance + LAYER_NORM_EPSILON) * gain + bias

    def batch_norm(self, x, gain, bias):
        """As in training, by the statistics of the batch."""
        centred = x - x.mean(axis=(0, 1, 2))
        variance = (centred**2).mean(axis=(0, 1, 2))
        return centred * (gain / self.np.sqrt(variance + BATCH_NORM_EPSILON)) + bias

    def attention(self, query, key, value, scale):
        return self.softmax(query @ key.swapaxes(-1, -2) * scale) @ value

    def cached_attention(self, query, keys, values, is_filled, scale):
        """Attend from `[batch, group, head, depth]` to caches of `[batch, time, group, depth]`."""
        scores = self.np.einsum("bghd,btgd->bght", query, keys) * scale
        weights = self.softmax(self.np.where(is_filled[:, None, None, :], scores, -1e9))
        return self.np.einsum("bght,btgd->bghd", weights, values)

    def gru(self, width, start, inputs, w_input, w_state, bias):
        """Give the state after each step. The inputs have time as their first axis."""

        def gates(x):
            return x[:, :width], x[:, width : 2 * width], x[:, 2 * width :]

        def cell(state, projected):
            x_reset, x_update, x_new = gates(projected)
            state_reset, state_update, state_new = gates(state @ w_state)
            reset = self.sigmoid(x_reset + state_reset)
            update = self.sigmoid(x_update + state_update)
            state = (1 - update) * self.np.tanh(x_new + reset * state_new) + update * state
            return state, state

        return self.scan(cell, start, self.affine(inputs, w_input, bias))[1]

    def power_spectrum(self, frames, cosines, sines):
        """Transform each row by the DFT's matrices, which a framework with an FFT ignores."""
        return (frames @ cosines) ** 2 + (frames @ sines) ** 2


def repeated(call: Callable[..., Any], arguments: list) -> Run:
    """Calls back to back. It is a run if `call` returns only when its result is ready."""

    def run(calls):
        for _ in range(calls):
            result = call(*arguments)
        return [result]

    return run
