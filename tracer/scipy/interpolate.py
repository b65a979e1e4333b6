"""Interpolation on a grid whose lines need not be evenly spaced."""

import functools
import math
from collections.abc import Sequence

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import require, require_choice, vector
from tracer.numpy.promotion import ArrayLike, as_float, as_inexact
from tracer.scipy.ndimage import Taps, blended

__all__ = ["RegularGridInterpolator"]

_NAME = "RegularGridInterpolator"


class RegularGridInterpolator:
    """This interpolates `values`, whose first axes lie at the increasing coordinates `points`.

    Outside the grid it raises if `bounds_error`, or gives `fill_value`, or for None extrapolates.
    """

    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: ArrayLike = math.nan,
    ) -> None:
        self.grid = tuple(as_float(vector(_NAME, tnp.asarray(line))) for line in points)
        self.values = as_inexact(tnp.asarray(values))
        self.method, self.bounds_error, self.fill_value = method, bounds_error, fill_value
        sizes = tuple(map(len, self.grid))
        if self.values.shape[: len(sizes)] != sizes or min(sizes, default=0) < 2:
            raise ShapeError(
                f"{_NAME} needs two points or more on each axis, and a value at each, got the "
                f"sizes {sizes} for {self.values.type}."
            )
        for line in self.grid:
            require(line[1:] > line[:-1], f"{_NAME} needs points that increase.")

    def __call__(self, xi: ArrayLike, method: str | None = None) -> Array:
        """Interpolate at points whose coordinates lie along the last axis, or come in a tuple."""
        method, rank = method or self.method, len(self.grid)
        require_choice(_NAME, "method", method, ("linear", "nearest"))
        x = as_float(tnp.stack(tnp.broadcast_arrays(*xi), -1) if isinstance(xi, tuple) else xi)
        x = tnp.reshape(x, (-1, rank)) if x.ndim < 2 and not isinstance(xi, tuple) else x
        if x.shape[-1] != rank:
            raise ShapeError(f"{_NAME} needs {rank} coordinates for each point, got {x.type}.")
        pairs = list(zip(self.grid, tnp.unstack(x, axis=-1), strict=True))
        each_value = (..., *[None] * (self.values.ndim - rank))

        def taps(line: Array, place: Array) -> Taps:
            low = tnp.clip(tnp.searchsorted(line, place) - 1, 0, len(line) - 2)
            share = (place - line[low]) / (line[low + 1] - line[low])
            if method == "nearest":
                return [(low + (share > 0.5), tnp.where(tnp.isnan(share), math.nan, 1)[each_value])]
            return [(low, 1 - share[each_value]), (low + 1, share[each_value])]

        total = blended(self.values.__getitem__, [taps(*pair) for pair in pairs])
        beyond = [(place < line[0]) | (place > line[-1]) for line, place in pairs]
        is_outside = functools.reduce(tnp.logical_or, beyond)
        if self.bounds_error:
            require(~is_outside, f"{_NAME} needs points within its grid.")
        if self.bounds_error or self.fill_value is None:
            return total
        return tnp.where(is_outside[each_value], self.fill_value, total)
