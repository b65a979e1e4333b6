"""Checking the sizes that a layer is built with, and the input that it meets."""

import operator
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError, show_checked
from tracer.nn.layer import Layer
from tracer.numpy.promotion import ArrayLike, cast, operand


def checked_size(layer: Layer, name: str, size: Any) -> int:
    """A positive integer."""
    needs = f"{type(layer).__name__} needs a positive integer for `{name}`, got {size!r:.60}."
    try:
        number = operator.index(size)
    except TypeError:
        raise TypeError(needs) from None
    if number < 1:
        raise ValueError(needs)
    return number


def require_single(layer: Layer, parameter: Array, ndim: int) -> None:
    if parameter.ndim != ndim:
        raise ShapeError(
            f"{type(layer).__name__} needs a parameter of rank {ndim}, but holds {parameter.type}."
            "\nIf it is a stack of layers, call it with `vmap(lambda layer: layer(x))(stack)`."
        )


def checked_input(
    layer: Layer, x: ArrayLike, like: Array, features: int, *leading: str, name: str = "an input"
) -> Array:
    """`x` in the dtype of `like`, if it has the `leading` axes and then one of `features`.

    The axis "..." stands for any number of axes.
    """
    values = operand(x, borrow=True)
    least = len(leading) - leading.count("...") + 1
    has_rank = values.ndim >= least if "..." in leading else values.ndim == least
    if has_rank and values.shape[-1] == features:
        return cast(values, like.dtype)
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
    """Integers that raise IndexError, when the program gets here, unless in `range(count)`."""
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
