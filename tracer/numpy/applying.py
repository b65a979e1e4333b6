"""Applying a function to each line of an array, or over several axes in turn."""

from collections.abc import Callable
from typing import Any

from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import ShapeLike, checked_axis, integers
from tracer.numpy.promotion import ArrayLike, operand
from tracer.numpy.shapes import expand_dims
from tracer.transforms.vmap import vmap

__all__ = ["apply_along_axis", "apply_over_axes"]


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    """`func1d` of each line along `axis`, whose place its result takes. It is traced by `vmap`."""
    x = operand(arr)
    axis = checked_axis("apply_along_axis", axis, x.ndim)

    def mapped(line: Array) -> Array:
        return operand(func1d(line, *args, **kwargs))

    function: Callable[[Array], Array] = mapped
    for position in range(1, x.ndim - axis):
        function = vmap(function, position, -1)
    for _ in range(axis):
        function = vmap(function)
    return function(x)


def apply_over_axes(func: Callable[[Array, int], Any], a: ArrayLike, axes: ShapeLike) -> Array:
    """`func(a, axis)` for each of `axes` in turn. An axis that it drops comes back with size 1."""
    x = operand(a)
    for axis in [checked_axis("apply_over_axes", axis, x.ndim) for axis in integers(axes)]:
        result = operand(func(x, axis))
        if x.ndim - result.ndim not in (0, 1):
            raise ShapeError(
                f"apply_over_axes needs a function that drops one axis at most, got {result.type} "
                f"from {x.type}."
            )
        x = result if result.ndim == x.ndim else expand_dims(result, axis)
    return x
