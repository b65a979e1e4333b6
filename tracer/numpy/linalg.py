"""Linear algebra that composes from sums and products."""

import math

from tracer.core.array import Array
from tracer.numpy import reductions
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.elementwise import absolute, power, sqrt, square
from tracer.numpy.promotion import ArrayLike, as_float, cast

__all__ = ["norm"]


def norm(
    x: ArrayLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Array:
    """A vector norm of any order along one axis, or the Frobenius norm along two."""
    values = as_float(x)
    axes = checked_axes("norm", axis, values.ndim)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return sqrt(reductions.sum(square(values), axes, keepdims=keepdims))
    if len(axes) != 1 or isinstance(ord, str):
        raise NotImplementedError(
            "norm supports a number as `ord` along one axis, and 'fro' along two, "
            f"got {ord!r} along axes {axes} of {values.type}."
        )
    if ord == 0:
        count = reductions.count_nonzero(values, axes, keepdims=keepdims)
        return cast(count, values.dtype, values.weak)
    sizes = absolute(values)
    if ord == math.inf:
        return reductions.max(sizes, axes, keepdims=keepdims, initial=0)
    if ord == -math.inf:
        return reductions.min(sizes, axes, keepdims=keepdims)
    return power(reductions.sum(power(sizes, ord), axes, keepdims=keepdims), 1 / ord)
