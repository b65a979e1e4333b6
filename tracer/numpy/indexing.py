"""`x[key]`, for keys made of integers, slices, None and `...`."""

import operator
from typing import Any, NoReturn

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ConcretizationError


def getitem(x: Array, key: Any) -> Array:
    """`x[key]`, as at most one slice and one reshape."""
    ranges: list[range] = []
    result_shape: list[int] = []
    for item in _expand(x, key if isinstance(key, tuple) else (key,)):
        axis = len(ranges)
        if item is None:
            result_shape.append(1)
        elif isinstance(item, slice):
            ranges.append(range(x.shape[axis])[item])
            result_shape.append(len(ranges[-1]))
        else:
            position = _position(item, x, axis)
            ranges.append(range(position, position + 1))

    starts, steps = [chosen.start for chosen in ranges], [chosen.step for chosen in ranges]
    return prim.reshape(prim.slice(x, starts, list(map(len, ranges)), steps), result_shape)


def slice_along(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    """`x[start:stop]` along a non-negative `axis`."""
    return getitem(x, (slice(None),) * axis + (slice(start, stop),))


def setitem(x: Array, key: Any, value: Any) -> NoReturn:
    raise TypeError(
        f"Arrays are immutable, so an item of {x.type} cannot be assigned.\n"
        "Make a new array with `where(mask, new, x)` or `concatenate`, or outside a transform "
        "take a writable copy with `numpy.array(x)`."
    )


def _expand(x: Array, key: tuple[Any, ...]) -> tuple[Any, ...]:
    """`key` with full slices in place of its `...`, written or implied."""
    ellipses = [i for i, item in enumerate(key) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"An index may hold one `...`, got {len(ellipses)}.")
    used = sum([item is not None for item in key]) - len(ellipses)
    if used > x.ndim:
        raise IndexError(f"Too many indices: {x.type} has {x.ndim} axes, got {used} indices.")
    gap = ellipses[0] if ellipses else len(key)
    return key[:gap] + (slice(None),) * (x.ndim - used) + key[gap + 1 :]


def _position(item: Any, x: Array, axis: int) -> int:
    index, size = item if type(item) is int else _as_integer(item), x.shape[axis]
    if not -size <= index < size:
        raise IndexError(f"Index {index} is out of bounds for axis {axis} with size {size}.")
    return index % size


def _as_integer(item: Any) -> int:
    is_array = isinstance(item, Array | np.ndarray | np.generic)
    if isinstance(item, bool | list | tuple | range) or (
        is_array and (item.dtype.kind == "b" or (item.ndim and item.dtype.kind in "iu"))
    ):
        raise _unsupported("an array of integers or a boolean mask")
    try:
        return operator.index(item)
    except ConcretizationError as error:
        raise _unsupported("an integer that is not known while tracing") from error
    except TypeError:
        raise IndexError(
            f"An index is made of integers, slices, None and `...`, got {item!r:.60}."
        ) from None


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"Indexing takes fixed integers, slices, None and `...`, got {what}.\n"
        "Select with `where`, or multiply by `nn.one_hot(indices, size)` and sum."
    )
