"""Checking a sampler's keys, shapes, dtypes and parameters."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.dtypes import DType
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Shape
from tracer.numpy.arguments import ShapeLike, checked_shape
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.random.threefry import Words

_KINDS = {"f": "a float", "u": "an unsigned integer", "iu": "an integer"}


def checked_keys(name: str, keys: ArrayLike) -> Array:
    """A key, or an array of keys."""
    x = operand(keys) if isinstance(keys, Array | np.ndarray) else None
    if x is None or x.dtype != dtypes.UINT32 or x.shape[-1:] != (2,):
        error = ShapeError if x is not None and x.dtype == dtypes.UINT32 else DTypeError
        raise error(
            f"{name} needs a key, which is a u32[2], got "
            f"{type(keys).__name__ if x is None else x.type}.\n"
            "Make one with `random.key(seed)`, and more from it with `random.split`."
        )
    return x


def checked_key(name: str, key: ArrayLike) -> Array:
    x = checked_keys(name, key)
    if x.ndim > 1:
        raise ShapeError(
            f"{name} needs one key, which is a u32[2], got the array of keys {x.type}.\n"
            "Pick one by its index, or map over them with `vmap`."
        )
    return x


def words_of(key: Array) -> Words:
    return Words(*[prim.reshape(prim.slice_axis(key, 0, start, 1, 1), ()) for start in (0, 1)])


def checked_dtype(name: str, dtype: Any, kinds: str = "f") -> DType:
    """The dtype of the samples: by default the default float, or an integer of 64 bits."""
    if dtype is None:
        return dtypes.DEFAULT_FLOAT if kinds == "f" else np.dtype(f"{kinds[0]}8")
    found = dtypes.canonical(dtype)
    if found.kind not in kinds:
        raise DTypeError(f"{name} needs {_KINDS[kinds]} dtype, got {found}.")
    return found


def checked_integers(name: str, what: str, value: ArrayLike) -> Array:
    x = operand(value)
    if x.dtype.kind not in "iu":
        raise DTypeError(f"{name} needs an integer `{what}`, got {x.type}.\nConvert it first.")
    return x


def floats(value: ArrayLike, dtype: DType | None = None) -> Array:
    """A parameter in `dtype`, or else in its own float dtype, or else in the default."""
    x = operand(value, borrow=True)
    if dtype is None:
        dtype = x.dtype if x.dtype.kind == "f" and not x.weak else dtypes.DEFAULT_FLOAT
    return cast(x, dtype)


def sample_shape(name: str, shape: ShapeLike | None, **parameters: Shape) -> Shape:
    """The shape of the samples. It is the parameters' own unless given, and they must fit it."""
    try:
        wanted = None if shape is None else checked_shape(name, shape)
    except TypeError as error:
        if type(error) is not TypeError:  # Ours already explain.
            raise
        raise TypeError(
            f"{name} needs a shape made of integers, got {shape!r:.60}.\n"
            "Check the order of the arguments."
        ) from None
    if wanted is not None and not any(parameters.values()):
        return wanted
    try:
        common = np.broadcast_shapes(wanted or (), *parameters.values())
    except ValueError:
        common = None
    if common is None or wanted not in (None, common):
        given = " and ".join(f"`{what}` of shape {sizes}" for what, sizes in parameters.items())
        goal = "together" if wanted is None else f"to the shape {wanted}"
        raise ShapeError(
            f"{name} needs parameters that broadcast {goal}, got {given}.\n"
            "`shape` is that of the whole result, so it ends with the parameters' axes."
        )
    return common
