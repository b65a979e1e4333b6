"""Reducing the rows of an array in groups."""

import operator
from collections.abc import Callable
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64, DType
from tracer.core.errors import ConcretizationError, ShapeError
from tracer.numpy.arguments import checked_shape
from tracer.numpy.promotion import ArrayLike, cast, operand
from tracer.numpy.subscripts import checked_mode, integer_array, safe_start
from tracer.primitives.reductions import extremes

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _segment_reduction(
    name: str, result: str, combine: str, identity: Callable[[DType], Any]
) -> Callable[..., Array]:
    """Make the function `name`, which scatters rows into an array of `identity` with `combine`."""

    def function(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: str | None = None,
    ) -> Array:
        x, ids = operand(data, borrow=True), integer_array(segment_ids, name)
        if ids.shape != x.shape[: ids.ndim]:
            raise ShapeError(f"{name} needs an id for each row of {x.type}, got {ids.type}.")
        if x.dtype.kind == "b" and combine in ("add", "mul"):
            x = cast(x, INT64)
        count, row = _count(name, ids, num_segments), x.shape[ids.ndim :]
        start = safe_start(ids, count, 0, checked_mode(mode), wraps=False)
        totals = prim.full((count, *row), identity(x.dtype), x.dtype).with_weak(x.weak)
        if totals.size == 0:
            return totals
        rows = prim.reshape(x, (*ids.shape, 1, *row))
        return prim.scatter(
            totals, rows, start.valid, [start.position], [0], combine, unique_indices
        )

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""Return as row `k` the {result} of the rows of `data` whose id is `k`.

    An id outside `range(num_segments)` raises an `IndexError`, unless `mode` is "drop" or "clip".
    `num_segments` defaults to one more than the greatest id, if that is known while tracing.
    """
    return function


def _count(name: str, ids: Array, given: int | None) -> int:
    if given is not None:
        return checked_shape(name, operator.index(given))[0]
    try:
        values = ids.known_value(f"{name} without `num_segments`", keeps_gradient=True)
    except ConcretizationError as error:
        raise ConcretizationError(f"{str(error).splitlines()[0]}\nPass `num_segments`.") from None
    return max(int(values.max()) + 1, 0) if values.size else 0


segment_sum = _segment_reduction("segment_sum", "sum", "add", lambda dtype: 0)
segment_prod = _segment_reduction("segment_prod", "product", "mul", lambda dtype: 1)
segment_max = _segment_reduction("segment_max", "maximum", "maximum", lambda d: extremes(d)[0])
segment_min = _segment_reduction("segment_min", "minimum", "minimum", lambda d: extremes(d)[1])
