"""Reading the key of `x[key]`: what each of its items is, and which axis it applies to."""

import operator
from typing import Any, NamedTuple

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64
from tracer.core.errors import ConcretizationError
from tracer.numpy.promotion import SEQUENCES, operand


class Item(NamedTuple):
    index: Any
    """None, a `range`, an `int`, or an `Array` of integers or booleans."""
    axis: int
    """The first axis that it applies to."""


class Key(NamedTuple):
    items: list[Item]
    """With `...` spelt out, so that they cover every axis."""
    adjacent: bool
    """Whether nothing stands between the integers and arrays, not even an empty `...`."""


def is_mask(index: Any) -> bool:
    return isinstance(index, Array) and index.dtype.kind == "b"


def parse(x: Array, key: Any) -> Key:
    indices = [_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [i for i, index in enumerate(indices) if index is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"An index may hold one `...`, got {len(ellipses)}.")
    used = sum(map(_axes_used, indices))
    if used > x.ndim:
        raise IndexError(f"Too many indices: {x.type} has {x.ndim} axes, got {used} indices.")
    advanced = [i for i, index in enumerate(indices) if isinstance(index, int | Array)]
    gap = ellipses[0] if ellipses else len(indices)
    indices[gap : gap + 1] = [slice(None)] * (x.ndim - used)

    items, axis = [], 0
    for index in indices:
        if is_mask(index) and index.shape != x.shape[axis : axis + index.ndim]:
            raise IndexError(
                f"A mask must have the shape of the axes that it indexes, got {index.type} at "
                f"axis {axis} of {x.type}."
            )
        items.append(Item(_range(index, x.shape[axis]) if type(index) is slice else index, axis))
        axis += _axes_used(index)
    return Key(items, not advanced or advanced[-1] - advanced[0] < len(advanced))


def mask_positions(mask: Array) -> list[Array]:
    """The integer arrays that select what `mask` does."""
    try:
        values = mask.known_value("Indexing by a mask", keeps_gradient=True)
    except ConcretizationError as error:
        cause = str(error).splitlines()[0]
        raise ConcretizationError(
            f"{cause}\nThe number of elements chosen would be unknown. Keep the shape with "
            "`where(mask, x, 0)`, or `x.at[mask].set(scalar)`."
        ) from None
    return [Concrete(positions.astype(INT64)) for positions in np.nonzero(np.atleast_1d(values))]


def integer_array(value: Any, name: str) -> Array:
    """An argument that holds indices, as an array."""
    index = _index(value)
    if not isinstance(index, int | Array) or is_mask(index):
        raise IndexError(f"{name} needs integers as indices, got {value!r:.60}.")
    return operand(index)


def _axes_used(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    return int(index.ndim) if is_mask(index) else 1


def _index(item: Any) -> Any:
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    try:
        if not isinstance(item, (Array, np.ndarray, np.bool_, bool, *SEQUENCES)):
            return operator.index(item)
        index = operand(item, borrow=True)
        if isinstance(item, SEQUENCES) and index.size == 0:
            return Concrete(np.zeros(index.shape, INT64))
        if index.dtype.kind != "f":
            return index
    except TypeError:
        pass
    raise IndexError(
        "An index is made of integers, slices, None, `...` and arrays of integers or booleans, "
        f"got {item!r:.60}.\nConvert floats with `.astype(int)`."
    )


def _range(index: slice, size: int) -> range:
    try:
        return range(size)[index]
    except ConcretizationError as error:
        cause = str(error).splitlines()[0]
        raise ConcretizationError(
            f"A slice needs bounds that are known while tracing, but {cause}\n"
            "For a fixed size at a traced start, use `lax.dynamic_slice_in_dim` or "
            "`lax.dynamic_update_slice_in_dim`."
        ) from None
