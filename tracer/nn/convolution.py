"""Layers that slide a window over one, two or three spatial axes, between batch and channels."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import lax
from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.lax.convolution import Pairs, transposed_padding
from tracer.nn.basic import GLOROT, checked_input, checked_size, new_weight
from tracer.nn.initializers import Initializer
from tracer.nn.layer import Layer
from tracer.numpy.promotion import ArrayLike, as_float, operand

Sizes = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def _window(layer: Layer, name: str, sizes: Sequence[int]) -> Shape:
    if not isinstance(sizes, Sequence) or len(sizes) not in _AXES:
        raise (ValueError if isinstance(sizes, Sequence) else TypeError)(
            f"{type(layer).__name__} needs a `{name}` with a size for each of 1 to 3 spatial axes, "
            f"got {sizes!r:.60}.\nWrite `(3, 3)` for images, or `(3,)` for sequences."
        )
    return _per_axis(layer, name, sizes, len(sizes))


def _for_each(layer: Layer, name: str, given: Any, count: int) -> Sequence[Any]:
    items = given if isinstance(given, Sequence) else [given] * count
    if len(items) != count:
        raise ValueError(
            f"{type(layer).__name__} needs one `{name}`, or one for each of its {count} spatial "
            f"axes, got {given!r:.60}."
        )
    return items


def _per_axis(layer: Layer, name: str, sizes: Sizes, count: int) -> Shape:
    return tuple(checked_size(layer, name, size) for size in _for_each(layer, name, sizes, count))


def _padding(layer: Layer, padding: Padding, count: int) -> str | Pairs:
    if isinstance(padding, str) and padding.upper() in ("VALID", "SAME"):
        return padding.upper()
    try:
        items = _for_each(layer, "padding", padding, count)
        pairs = [item if isinstance(item, Sequence) else (item, item) for item in items]
        return tuple((operator.index(before), operator.index(after)) for before, after in pairs)
    except (TypeError, ValueError):
        raise ValueError(
            f'{type(layer).__name__} needs "VALID", "SAME" or an integer for `padding`, or an '
            f"integer or a pair for each of its {count} spatial axes, got {padding!r:.60}."
        ) from None


def _require_room(layer: Layer, x: Array, spans: Sequence[int], padding: str | Pairs) -> None:
    """Raise unless the window, which covers `spans`, fits the padded input once."""
    if padding == "SAME":
        return
    added = [0] * len(spans) if isinstance(padding, str) else list(map(sum, padding))
    least = tuple(map(operator.sub, spans, added))
    if any(map(operator.lt, x.shape[1:-1], least)):
        raise ShapeError(
            f"{type(layer).__name__} needs spatial sizes of at least {least}, got {x.type}.\n"
            'Channels come last. Use a smaller window, fewer strides before it, or padding="SAME".'
        )


class _Convolution(Layer):
    """This holds the weight and the settings that `Conv` and `ConvTranspose` share."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Sequence[int],
        *,
        key: ArrayLike,
        stride: Sizes = 1,
        padding: Padding = "VALID",
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Initializer = GLOROT,
        dtype: Any = np.float32,
    ) -> None:
        window = _window(self, "kernel", kernel)
        inputs = checked_size(self, "in_channels", in_channels)
        outputs = checked_size(self, "out_channels", out_channels)
        self.stride = _per_axis(self, "stride", stride, len(window))
        self.padding = _padding(self, padding, len(window))
        self.dilation = _per_axis(self, "dilation", dilation, len(window))
        self.groups = checked_size(self, "groups", groups)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{type(self).__name__} needs `groups` that divide both its {inputs} input and "
                f"{outputs} output channels, got {groups}."
            )
        self.weight = new_weight(self, init, key, (*window, inputs // groups, outputs), dtype)
        self.bias = tnp.zeros(outputs, self.weight.dtype) if bias else None

    def _checked(self, x: ArrayLike) -> Array:
        axes = "batch", *_AXES[len(self.stride)]
        return checked_input(self, x, self.weight, *axes, rank=len(axes) + 1, groups=self.groups)

    def _spans(self) -> list[int]:
        pairs = zip(self.weight.shape[:-2], self.dilation, strict=True)
        return [(size - 1) * gap + 1 for size, gap in pairs]

    def _convolve(
        self, x: Array, stride: Shape, padding: str | Pairs, spread: Shape | None = None
    ) -> Array:
        spatial = "DHW"[-len(stride) :]
        layouts = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
        y = lax.conv_general_dilated(
            x, self.weight, stride, padding, spread, self.dilation, layouts, self.groups
        )
        return y if self.bias is None else y + self.bias


class Conv(_Convolution):
    """Correlate the input with a `weight` of shape `[*kernel, in_channels // groups, out]`.

    `padding` is "VALID" (none), "SAME" (to `ceil(size / stride)` outputs), or the zeros to add:
    one number, or for each spatial axis a number or a pair.
    """

    def __call__(self, x: ArrayLike) -> Array:
        values = self._checked(x)
        _require_room(self, values, self._spans(), self.padding)
        return self._convolve(values, self.stride, self.padding)


class ConvTranspose(_Convolution):
    """Enlarge by `stride`, as `lax.conv_transpose` does, with the arguments and weight of `Conv`.

    "SAME" gives `size * stride` outputs, and "VALID" also keeps what the kernel spreads beyond
    those. Numbers are cropped from the `(size - 1) * stride + span` places that the kernel reaches.
    """

    def __call__(self, x: ArrayLike) -> Array:
        values, spans = self._checked(x), self._spans()
        if isinstance(self.padding, str):
            pads = transposed_padding(self.padding, spans, self.stride)
        else:
            crops = zip(spans, self.padding, strict=True)
            pads = tuple((span - 1 - before, span - 1 - after) for span, (before, after) in crops)
        y = self._convolve(values, (1,) * len(spans), pads, self.stride)
        if not all(y.shape[1:-1]):
            raise ShapeError(
                f"ConvTranspose has nothing left of {values.type} after cropping {self.padding}.\n"
                "Use less `padding`."
            )
        return y


class _Pool(Layer):
    """This holds the window that `MaxPool` and `AvgPool` share."""

    def __init__(
        self, window: Sequence[int], *, stride: Sizes | None = None, padding: Padding = "VALID"
    ) -> None:
        self.window = _window(self, "window", window)
        self.stride = _per_axis(self, "stride", window if stride is None else stride, len(window))
        self.padding = _padding(self, padding, len(window))
        if not isinstance(self.padding, str) and any(
            max(pair) >= size for pair, size in zip(self.padding, self.window, strict=True)
        ):
            raise ValueError(
                f"{type(self).__name__} needs padding smaller than its window {self.window}, got "
                f"{padding}.\nA window of padding alone has no value."
            )

    def _reduce(self, x: Array, start: Any, combine: Any) -> Array:
        axes = ("batch", *_AXES[len(self.window)], "channels")
        if x.ndim != len(axes):
            raise ShapeError(
                f"{type(self).__name__} needs an input of shape [{', '.join(axes)}], got {x.type}."
                "\n`x[None]` makes a batch of one example, and `x[..., None]` adds one channel."
            )
        _require_room(self, x, self.window, self.padding)
        padding = self.padding if isinstance(self.padding, str) else ((0, 0), *self.padding, (0, 0))
        window, stride = (1, *self.window, 1), (1, *self.stride, 1)
        return lax.reduce_window(x, start, combine, window, stride, padding)


class MaxPool(_Pool):
    """Take the maximum of each window. By default the stride is the window. Padding is ignored."""

    def __call__(self, x: ArrayLike) -> Array:
        values = operand(x)
        if values.dtype.kind in "iu":
            return self._reduce(values, values.dtype.type(np.iinfo(values.dtype).min), lax.max)
        return self._reduce(as_float(values), -math.inf, lax.max)


class AvgPool(_Pool):
    """Take the mean of each window. By default the stride is the window. Padding is not counted."""

    def __call__(self, x: ArrayLike) -> Array:
        values = as_float(x)
        totals = self._reduce(values, 0.0, lax.add)
        if self.padding == "VALID":
            return totals * (1 / math.prod(self.window))
        inside = tnp.ones_like(values, shape=(1, *values.shape[1:-1], 1))
        return totals * (1 / self._reduce(inside, 0.0, lax.add))
