"""Dense layers, embeddings, dropout and `Sequential`, and the checks that all layers share."""

import copy
import inspect
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import UINT32, UINT64
from tracer.core.errors import DTypeError, ShapeError, show_checked
from tracer.core.graph import Shape
from tracer.jit.api import compiled
from tracer.nn import initializers
from tracer.nn.initializers import Initializer
from tracer.nn.layer import Layer, as_layer
from tracer.nn.training import training_call
from tracer.numpy.promotion import ArrayLike, as_float, cast, operand
from tracer.random.keys import Words, checked_dtype, checked_key, encipher

GLOROT = initializers.glorot_uniform()
_UNIT_NORMAL = initializers.normal(1.0)


def checked_size(layer: Layer, name: str, size: Any) -> int:
    """Return `size`, or raise unless it is a positive integer."""
    needs = f"{type(layer).__name__} needs a positive integer for `{name}`, got {size!r:.60}."
    try:
        number = operator.index(size)
    except TypeError:
        raise TypeError(needs) from None
    if number < 1:
        raise ValueError(needs)
    return number


def _require_unstacked(layer: Layer, parameter: Array, ndim: int) -> None:
    if parameter.ndim != ndim:
        raise ShapeError(
            f"{type(layer).__name__} needs a parameter of rank {ndim}, but holds {parameter.type}."
            "\nIf it is a stack of layers, call it with `vmap(lambda layer: layer(x))(stack)`."
        )


def checked_input(
    layer: Layer,
    x: ArrayLike,
    weight: Array,
    *leading: str,
    rank: int = 2,
    groups: int = 1,
    name: str = "an input",
) -> Array:
    """Return `x` in the dtype of `weight`, if it has the `leading` axes and then the features.

    The weight has `rank` axes, and takes the features in `groups`. "..." is any number of axes.
    """
    _require_unstacked(layer, weight, rank)
    values, features = operand(x, borrow=True), weight.shape[max(rank - 2, 0)] * groups
    least = len(leading) - leading.count("...") + 1
    has_rank = values.ndim >= least if "..." in leading else values.ndim == least
    if has_rank and values.shape[-1] == features:
        return cast(values, weight.dtype)
    if values.shape[-1:] == (features,):
        advice = "Give it those axes: `x[None]` makes a batch of one example."
    elif has_rank and values.ndim > 2 and values.shape[1] == features:
        advice = "Channels come last: write `moveaxis(x, 1, -1)`."
    elif values.ndim > 2 and values.size == values.shape[0] * features:
        advice = "Put `nn.Flatten()` before it."
    elif features == 1 and values.ndim >= least - 1:
        advice = "Add the last axis with `x[..., None]`."
    else:
        advice = "Reshape the input, or build the layer for the size of its last axis."
    raise ShapeError(
        f"{type(layer).__name__} needs {name} of shape [{', '.join([*leading, str(features)])}], "
        f"got {values.type}.\n{advice}"
    )


def checked_ids(name: str, what: str, ids: ArrayLike, count: int) -> Array:
    """Return `ids`, and have the program raise IndexError unless they are in `range(count)`."""
    values = operand(ids, borrow=True)
    if values.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs integer {what}, got {values.type}.\nUse `.astype(int)`.")
    prim.check((values < 0) | (values >= count), values, _id_error, name, what, count)
    return values


def _id_error(value: int, name: str, what: str, count: int) -> IndexError:
    return IndexError(
        f"{name} needs {what} from 0 to {count - 1}, got {show_checked(value)}.\n"
        "Number them from 0, and give the model a place for each."
    )


def new_weight(layer: Layer, init: Initializer, key: ArrayLike, shape: Shape, dtype: Any) -> Array:
    """Draw a weight with `init`, whose arguments and result are checked."""
    name = type(layer).__name__
    is_maker = inspect.isfunction(init) and init.__annotations__.get("return") is Initializer
    if is_maker or not callable(init):
        raise TypeError(
            f"{name} needs a function of `(key, shape, dtype)` for `init`, got {init!r:.60}.\n"
            "Call the maker to get one, as in `init=nn.initializers.he_normal()`."
        )
    dtype = checked_dtype(name, dtype)
    weight = tnp.asarray(init(checked_key(name, key), shape, dtype), dtype)
    if weight.shape != shape:
        raise ShapeError(f"{name} needs a weight of shape {shape} from `init`, got {weight.type}.")
    return copy.copy(weight)  # An `init` may give one array to several layers, to start them alike.


class Dense(Layer):
    """Compute `x @ weight + bias`, over the last axis."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        key: ArrayLike,
        bias: bool = True,
        init: Initializer = GLOROT,
        dtype: Any = np.float32,
    ) -> None:
        inputs = checked_size(self, "in_features", in_features)
        outputs = checked_size(self, "out_features", out_features)
        self.weight = new_weight(self, init, key, (inputs, outputs), dtype)
        self.bias = tnp.zeros(outputs, self.weight.dtype) if bias else None

    def __call__(self, x: ArrayLike) -> Array:
        y = checked_input(self, x, self.weight, "...") @ self.weight
        return y if self.bias is None else y + self.bias


class Embedding(Layer):
    """Look up a row of `weight` for each integer. One outside `range(count)` raises IndexError."""

    def __init__(
        self,
        count: int,
        features: int,
        *,
        key: ArrayLike,
        init: Initializer = _UNIT_NORMAL,
        dtype: Any = np.float32,
    ) -> None:
        shape = checked_size(self, "count", count), checked_size(self, "features", features)
        self.weight = new_weight(self, init, key, shape, dtype)

    def __call__(self, ids: ArrayLike) -> Array:
        _require_unstacked(self, self.weight, 2)
        rows = checked_ids("Embedding", "ids", ids, len(self.weight))
        return tnp.take(self.weight, rows, 0, mode="clip")


class Flatten(Layer):
    """Merge all axes after the batch's."""

    def __call__(self, x: ArrayLike) -> Array:
        values = operand(x)
        if values.ndim < 2:
            raise ShapeError(
                f"Flatten needs an input of shape [batch, ...], with two axes or more, got "
                f"{values.type}.\n`x[None]` makes a batch of one example."
            )
        return tnp.reshape(values, (len(values), math.prod(values.shape[1:])))


class Dropout(Layer):
    """In training, zero each element with probability `rate`, and scale up the rest."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = _checked_rate(rate)

    def __call__(self, x: ArrayLike) -> Array:
        rate = _checked_rate(self.rate)  # `replace` may have set it
        if not self.is_training or not rate:
            return operand(x)
        values = as_float(x)
        shape, call = values.shape, training_call("Dropout")
        if (share := call.share) and values.size and shape and shape[0] % share.size == 0:
            each, key = values.size // share.size, call.next_common_key(type(self).__name__)
            start, size = each * share.start, each * share.total
        else:
            key, start, size = self.next_key(), 0, values.size
        kept = _kept(key, shape=shape, rate=rate, start=start, size=size)
        return tnp.where(kept, values * (1 / (1 - rate)), 0)


def _checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(
            f"Dropout needs a rate of at least 0 and less than 1, got {rate}.\n"
            "It is the share of the elements to drop."
        )
    return float(rate)


@compiled
def _kept(key: Array, *, shape: Shape, rate: float, start: int, size: int) -> Array:
    """Return the elements from `start` of a mask of `size`, which covers all ranks' examples.

    It spends the fewest bits on an element that resolve `rate`: one for a half.
    """
    tolerance = min(2**-17, rate / 1000, (1 - rate) / 1000)
    widths = (n for n in (1, 2, 4, 8, 16) if abs(round(rate * 2**n) / 2**n - rate) <= tolerance)
    width, count = next(widths, 32), math.prod(shape)
    ciphers = -(-size * width // 64)
    if count < ciphers:  # A small share enciphers for each element, and not for the whole mask.
        places, start = prim.iota(count, UINT64) + start, 0
        high, low = encipher(Words.of(key), Words.halves(places % ciphers))
        words = tnp.where(places % (2 * ciphers) < ciphers, high, low)
        shifts = prim.convert(places // (2 * ciphers), UINT32)
    else:
        words = tnp.concatenate(Words.of(key).children((ciphers,)))
        shifts = prim.iota(32 // width, UINT32)[:, None]
    draws = (words >> shifts * width) & (2**width - 1)
    kept = draws >= min(round(rate * 2**width), 2**width - 1)
    return kept.ravel()[start : start + count].reshape(shape)


class Sequential(Layer):
    """Call layers and plain functions in turn, each on the result of the last."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(
                    f"Sequential needs layers or functions, got {layer!r:.60} at position "
                    f"{position}.\nWrite `nn.Flatten()`, not `nn.Flatten`; unpack a list with `*`."
                )
        self.layers: tuple[Layer, ...] = tuple(map(as_layer, layers))

    def __call__(self, x: Any) -> Any:
        for position, layer in enumerate(self.layers):
            try:
                x = layer(x)
            except ShapeError as error:
                error.add_note(f"This is in `.layers[{position}]` of a Sequential.")
                raise
        return x

    def __getitem__(self, index: int | slice) -> Any:
        """Return a layer, or for a slice, a Sequential."""
        found = self.layers[index]
        return Sequential(*found) if isinstance(found, tuple) else found

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)
