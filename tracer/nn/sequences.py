"""Layers over sequences, which are laid out as `[batch, time, features]`."""

import math
from typing import Any

import numpy as np

from tracer import lax, random
from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.nn.activations import sigmoid
from tracer.nn.basic import GLOROT, Dense, Dropout, checked_input, checked_size, new_weight
from tracer.nn.initializers import Initializer
from tracer.nn.layer import Layer
from tracer.numpy.normalisers import softmax
from tracer.numpy.promotion import ArrayLike, operand
from tracer.random.keys import checked_key


def _checked_mask(layer: Layer, mask: ArrayLike, *shapes: Shape) -> Array:
    """Return `mask`, if it holds booleans of one of these shapes, where any size may be 1."""
    name, values = type(layer).__name__, operand(mask)
    if values.dtype.kind != "b":
        raise DTypeError(
            f"{name} needs a mask of booleans, true where an input counts, got {values.type}.\n"
            "For one of zeros and ones, pass `mask != 0`."
        )
    for shape in shapes:
        pairs = zip(values.shape, shape, strict=False)
        if values.ndim == len(shape) and all(size in (1, wanted) for size, wanted in pairs):
            return values
    raise ShapeError(
        f"{name} needs a mask of shape {' or '.join(map(str, shapes))}, got {values.type}.\n"
        "An axis along which it does not vary may have size 1, as in `mask[:, None]`."
    )


class GRU(Layer):
    """A gated recurrent unit gives its hidden state after each step.

    The columns of its weights are those of the reset gate, the update gate and the candidate.
    The reset gate acts after the product with the state, as in PyTorch and Keras.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        key: ArrayLike,
        reverse: bool = False,
        init: Initializer = GLOROT,
        dtype: Any = np.float32,
    ) -> None:
        inputs = checked_size(self, "in_features", in_features)
        size = checked_size(self, "hidden_features", hidden_features)
        keys = random.split(checked_key("GRU", key), (2, 3))

        def gates(keys: Array, rows: int) -> Array:
            shape = rows, size
            return tnp.hstack([new_weight(self, init, keys[n], shape, dtype) for n in range(3)])

        self.input_weight = gates(keys[0], inputs)
        self.hidden_weight = gates(keys[1], size)
        self.bias = tnp.zeros(3 * size, self.input_weight.dtype)
        self.hidden_bias = tnp.zeros(size, self.input_weight.dtype)
        self.reverse = bool(reverse)

    def __call__(self, x: ArrayLike, state: ArrayLike = None, *, mask: ArrayLike = None) -> Array:
        """Start from `state`, or from zeros. A step that `mask` marks false keeps the state."""
        weight = self.input_weight
        values = checked_input(self, x, weight, "batch", "time")
        shape, dtype = (len(values), len(self.hidden_weight)), weight.dtype
        start = tnp.zeros(shape, dtype) if state is None else tnp.asarray(state, dtype)
        if start.shape != shape:
            raise ShapeError(
                f"GRU needs a state of shape {shape} for the input {values.type}, got {start.type}."
                "\nTo go on from the output `y` of an earlier call, pass `y[:, -1]`."
            )
        active = None
        if mask is not None:
            flags = tnp.broadcast_to(_checked_mask(self, mask, values.shape[:2]), values.shape[:2])
            values, active = tnp.where(flags[..., None], values, 0), flags.T[..., None]
        drives = tnp.swapaxes(values, 0, 1) @ weight + self.bias
        _, states = lax.scan(self._step, start, (drives, active), reverse=self.reverse)
        return tnp.swapaxes(states, 0, 1)

    def _step(self, state: Array, inputs: tuple[Array, Array | None]) -> tuple[Array, Array]:
        drive, active = inputs
        outer, inner = tnp.split(drive, 3, -1), tnp.split(state @ self.hidden_weight, 3, -1)
        reset, update = sigmoid(outer[0] + inner[0]), sigmoid(outer[1] + inner[1])
        candidate = tnp.tanh(outer[2] + reset * (inner[2] + self.hidden_bias))
        new = candidate + update * (state - candidate)
        new = new if active is None else tnp.where(active, new, state)
        return new, new


class MultiHeadAttention(Layer):
    """Compute scaled dot-product attention in `heads` heads, over projections of `features`.

    With `causal`, the queries stand for the last positions of the context, and none attends to a
    later one. `dropout` acts on the attention weights.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        key: ArrayLike,
        context_features: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        init: Initializer = GLOROT,
        dtype: Any = np.float32,
    ) -> None:
        self.heads = checked_size(self, "heads", heads)
        if checked_size(self, "features", features) % heads:
            raise ValueError(
                f"MultiHeadAttention needs `heads` that divide {features} features, got {heads}."
            )
        source = features if context_features is None else context_features
        sizes = features, checked_size(self, "context_features", source), source, features
        keys = random.split(checked_key("MultiHeadAttention", key), 4)
        self.query, self.key, self.value, self.output = (
            Dense(size, features, key=keys[n], bias=bias, init=init, dtype=dtype)
            for n, size in enumerate(sizes)
        )
        self.dropout = Dropout(dropout)
        self.causal = bool(causal)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike = None,
        *,
        mask: ArrayLike = None,
        causal: bool | None = None,
    ) -> Array:
        """Attend from `x` to `context`, or to `x` itself, wherever `mask` is true.

        A mask is `[queries, keys]`, `[batch, queries, keys]` or `[batch, heads, queries, keys]`.
        A query that may attend to nothing gets weights of 0.
        """
        queries = self._project(self.query, x, "an input")
        source = x if context is None else context
        keys, values = (self._project(part, source, "a context") for part in (self.key, self.value))
        if len(keys) != len(queries):
            raise ShapeError(
                f"MultiHeadAttention needs a context for each of {len(queries)} inputs, got "
                f"{len(keys)}.\nRepeat a shared one with `broadcast_to`."
            )
        scores = (queries * queries.shape[-1] ** -0.5) @ tnp.matrix_transpose(keys)
        weights = self._weights(scores, mask, self.causal if causal is None else causal)
        mixed = tnp.swapaxes(self.dropout(weights) @ values, 1, 2)
        return self.output(tnp.reshape(mixed, (*mixed.shape[:2], math.prod(mixed.shape[2:]))))

    def _project(self, dense: Dense, x: ArrayLike, name: str) -> Array:
        """Project `x` to the shape `[batch, heads, time, features // heads]`."""
        y = dense(checked_input(self, x, dense.weight, "batch", "time", name=name))
        shape = *y.shape[:2], self.heads, y.shape[2] // self.heads
        return tnp.swapaxes(tnp.reshape(y, shape), 1, 2)

    def _weights(self, scores: Array, mask: ArrayLike, causal: bool) -> Array:
        """Return the softmax of `scores` over the keys that `mask` and causality allow."""
        batch, _, rows, columns = scores.shape
        if causal and rows > columns:
            raise ShapeError(
                "A causal MultiHeadAttention needs a context that ends with the queries' own "
                f"positions, got {columns} keys for {rows} queries.\n"
                "Pass `causal=False`, and a `mask` that says which keys each query may see."
            )
        past = columns - rows
        earlier = tnp.arange(past, columns)[:, None] >= tnp.arange(columns) if causal else None
        if mask is None:
            return softmax(scores if earlier is None else tnp.where(earlier, scores, -math.inf))
        allowed = _checked_mask(self, mask, (rows, columns), (batch, rows, columns), scores.shape)
        allowed = allowed[:, None] if allowed.ndim == 3 else allowed
        allowed = allowed if earlier is None else allowed & earlier
        # A row of -inf alone would give NaN, in the gradient too.
        is_open = tnp.any(allowed, -1, keepdims=True)
        weights = softmax(tnp.where(allowed, scores, tnp.where(is_open, -math.inf, 0.0)))
        return tnp.where(is_open, weights, 0)
