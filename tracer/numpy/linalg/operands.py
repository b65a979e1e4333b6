"""Checking and promoting the operands of linear algebra."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike, as_float, operand, promote_pair
from tracer.primitives.solving import as_column, require_matrices


def matrices(name: str, a: ArrayLike, *, square: bool = True) -> Array:
    """A borrowed operand."""
    x = as_float(operand(a, borrow=True))
    require_matrices(name, x.type, square=square)
    return x


def system(name: str, a: ArrayLike, b: ArrayLike, *, square: bool = True) -> tuple[Array, Array]:
    """Matrices and their right-hand sides, which are one vector or a stack of matrices."""
    x, y = promote_pair(operand(a, borrow=True), b, floating=True)
    require_matrices(name, x.type, square=square)
    try:
        fits = y.shape[-2:][:1] == x.shape[-2:-1]
        if x.shape[:-2] != y.shape[:-2]:
            np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    except ValueError:
        fits = False
    if not fits:
        rows = x.shape[-2]
        raise ShapeError(
            f"{name} needs `b` of shape ({rows},) or (..., {rows}, k) to go with {x.type}, got "
            f"{y.type}.\nFor a stack of vectors, pass `b[..., None]`."
        )
    return x, y


def on_columns(function: Callable[[Array], Array], b: Array) -> Array:
    """`function(b)`, where a vector counts as one column."""
    if b.ndim > 1:
        return function(b)
    result = function(as_column(b))
    return prim.reshape(result, result.shape[:-1])


def require_choice(name: str, option: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} needs one of {list(choices)} as `{option}`, got {value!r}.")
