"""Sliding windows. Compiled code reads them in place, so a moving sum stores none."""

import numpy as np

from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import Axes, ShapeLike, checked_axis, checked_shape, integers
from tracer.numpy.promotion import ArrayLike, operand
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY
from tracer.primitives.windows import Slide, windows

__all__ = ["sliding_window_view"]


@at_once(np.lib.stride_tricks.sliding_window_view, kinds=ANY)
def sliding_window_view(x: ArrayLike, window_shape: ShapeLike, axis: Axes = None) -> Array:
    """Return every window along the given axes, by default all. The windows' own axes come last."""
    view, widths = operand(x), checked_shape("sliding_window_view", window_shape)
    given = range(view.ndim) if axis is None else integers(axis)
    axes = [checked_axis("sliding_window_view", along, view.ndim) for along in given]
    if len(axes) != len(widths):
        raise ShapeError(
            f"sliding_window_view needs a size for each of the axes {axes}, got {widths}."
        )
    for along, width in zip(axes, widths, strict=True):
        count = view.shape[along] - width + 1
        if count < 1:
            raise ShapeError(f"sliding_window_view needs windows that fit, got {widths}.")
        view = windows(view, [Slide(along, view.shape[along], count, width)])
    return view
