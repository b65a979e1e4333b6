"""Operations over sliding windows: convolutions, which are products, and `reduce_window`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.context import PrecisionLike, allows_tf32
from tracer.core.dtypes import FLOAT32
from tracer.core.errors import DTypeError, ShapeError
from tracer.core.graph import Type
from tracer.core.tracing import current_trace
from tracer.jit.api import compiled
from tracer.numpy import add, maximum, minimum
from tracer.numpy.arguments import integers
from tracer.numpy.promotion import ArrayLike, converted, promote
from tracer.numpy.promotion import operand as as_operand
from tracer.primitives.reductions import extremes
from tracer.primitives.views import Axes, inverse
from tracer.primitives.windows import Slide, overlap_add, windows

__all__ = [
    "ConvDimensionNumbers", "conv", "conv_dimension_numbers", "conv_general_dilated",
    "conv_general_dilated_patches", "conv_transpose", "conv_with_general_padding",
    "padtype_to_pads", "reduce_window",
]  # fmt: skip

# NumPy's product copies the windows out, so more of them than this run compiled even when eager.
_MOST_EAGER_TAPS = 2**22
REDUCTIONS: list[tuple[tuple[Any, ...], prim.Reduction]] = [
    ((add, np.add, operator.add), prim.reduce_sum),
    ((maximum, np.maximum), prim.reduce_max),
    ((minimum, np.minimum), prim.reduce_min),
]

Pairs = tuple[tuple[int, int], ...]
Padding = str | Sequence[Sequence[int]]


class ConvDimensionNumbers(NamedTuple):
    """These are each array's axes: batch, feature, spatial; for the kernel, out, in, spatial."""

    lhs_spec: Axes
    rhs_spec: Axes
    out_spec: Axes


Layouts = ConvDimensionNumbers | Sequence[str] | None


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Layouts = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Slide the kernel `rhs` over `lhs`, without flipping it.

    `padding` is "VALID", "SAME", "SAME_LOWER" or a (before, after) pair for each spatial axis.
    `dimension_numbers` such as ("NHWC", "HWIO", "NHWC") name the layouts, by default NCHW and OIHW.
    """
    name = "conv_general_dilated"
    x, kernel = promote(lhs, rhs)
    if preferred_element_type is not None:
        x, kernel = (converted(array, preferred_element_type) for array in (x, kernel))
    if x.dtype.kind == "b":
        raise DTypeError(f"{name} needs numbers, got {x.type}.\nConvert with `astype`.")
    layouts = _layouts(name, x.type, kernel.type, dimension_numbers)
    rank = x.ndim - 2
    strides = _positive(name, "window_strides", window_strides, rank)
    spacings = _positive(name, "lhs_dilation", lhs_dilation, rank)
    dilations = _positive(name, "rhs_dilation", rhs_dilation, rank)
    groups = _positive(name, "group counts", [feature_group_count, batch_group_count], 2)
    batch, channels, *sizes = (x.shape[axis] for axis in layouts.lhs_spec)
    filters, depth, *widths = (kernel.shape[axis] for axis in layouts.rhs_spec)
    if channels != depth * groups[0] or filters % max(groups) or batch % groups[1]:
        raise ShapeError(
            f"{name} needs the input's {channels} channels to be the kernel's {depth} times "
            f"feature_group_count, {groups[0]}, and groups that divide the {filters} filters and "
            f"the batch, got {x.type} and {kernel.type} laid out as {layouts}.\n"
            'Name the layouts, as in dimension_numbers=("NHWC", "HWIO", "NHWC").'
        )
    if min(groups) > 1 or 0 in widths:
        raise ValueError(
            f"{name} needs a kernel that is not empty and one group count of 1, got "
            f"{kernel.type} and {groups}."
        )
    if isinstance(padding, str) and max(spacings, default=1) > 1:
        raise ValueError(
            f"{name} needs padding as pairs if lhs_dilation is given, got {padding!r}.\n"
            "`conv_transpose` takes the names."
        )
    pairs = _padding_pairs(name, padding, sizes, widths, strides, dilations)
    is_large = x.size * math.prod(widths) > _MOST_EAGER_TAPS and not current_trace()
    run = _compiled_convolution if is_large else _convolution
    steps = tuple(zip(strides, spacings, dilations, pairs, strict=True))
    return run(x, kernel, layouts=layouts, steps=steps, groups=groups, tf32=allows_tf32(precision))


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Apply `conv_general_dilated` in its default layouts, with no dilation."""
    options = precision, preferred_element_type
    return conv_with_general_padding(lhs, rhs, window_strides, padding, None, None, *options)


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Apply `conv_general_dilated` in its default layouts."""
    return conv_general_dilated(
        *(lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation),
        precision=precision,
        preferred_element_type=preferred_element_type,
    )


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Layouts = None,
    precision: PrecisionLike = None,
) -> Array:
    """Return the windows of a convolution. Each channel becomes one for each tap of its window."""
    name, x = "conv_general_dilated_patches", as_operand(lhs)
    layouts, rank = _layouts(name, x.type, x.type, dimension_numbers), x.ndim - 2
    widths = _positive(name, "filter_shape", filter_shape, rank)
    strides = _positive(name, "window_strides", window_strides, rank)
    dilations = _positive(name, "rhs_dilation", rhs_dilation, rank)
    x = prim.transpose(x, layouts.lhs_spec)
    x = spaced(x, (1, 1, *_positive(name, "lhs_dilation", lhs_dilation, rank)), 0)
    pairs = _padding_pairs(name, padding, x.shape[2:], widths, strides, dilations)
    spatial = range(2, x.ndim)
    taps = windows(
        x, list(map(_fitting_windows, spatial, x.shape[2:], widths, strides, dilations, pairs))
    )
    shape = (x.shape[0], x.shape[1] * math.prod(widths), *taps.shape[2 : x.ndim])
    taps = prim.transpose(taps, (0, 1, *range(x.ndim, taps.ndim), *spatial))
    return prim.transpose(prim.reshape(taps, shape), inverse(layouts.out_spec))


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: Layouts
) -> ConvDimensionNumbers:
    """Return layouts such as ("NHWC", "HWIO", "NHWC") as the numbers of their axes."""
    x, kernel = (Type(integers(shape), FLOAT32) for shape in (lhs_shape, rhs_shape))
    return _layouts("conv_dimension_numbers", x, kernel, dimension_numbers)


def padtype_to_pads(
    in_shape: Sequence[int],
    window_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str,
) -> list[tuple[int, int]]:
    """Return the padding before and after each axis that "SAME" or its like stands for."""
    sizes = in_shape, window_shape, window_strides, (1,) * len(in_shape)
    return [(int(a), int(b)) for a, b in _padding_pairs("padtype_to_pads", padding, *sizes)]


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Layouts = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Enlarge `lhs` by `strides`, in a convolution whose layouts are by default NHWC and HWIO.

    With `transpose_kernel`, it is the gradient of the convolution that has the kernel `rhs`.
    """
    name = "conv_transpose"
    x, kernel = promote(lhs, rhs)
    rank = x.ndim - 2
    data = (0, rank + 1, *range(1, rank + 1))
    channels_last = ConvDimensionNumbers(data, (rank + 1, rank, *range(rank)), data)
    layouts = _layouts(name, x.type, kernel.type, dimension_numbers or channels_last)
    strides = _positive(name, "strides", strides, rank)
    dilations = _positive(name, "rhs_dilation", rhs_dilation, rank)
    filters, depth, *spatial = layouts.rhs_spec
    if transpose_kernel:
        kernel = _flipped(kernel, spatial)
        layouts = layouts._replace(rhs_spec=(depth, filters, *spatial))
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        spans = [(kernel.shape[a] - 1) * d + 1 for a, d in zip(spatial, dilations, strict=True)]
        pairs = transposed_padding(padding.upper(), spans, strides)
    else:
        pairs = _checked_pairs(name, padding, rank, '"SAME", "VALID"')
    return conv_general_dilated(
        *(x, kernel, (1,) * rank, pairs, strides, dilations, layouts),
        precision=precision,
        preferred_element_type=preferred_element_type,
    )


def transposed_padding(padding: str, spans: Sequence[int], strides: Sequence[int]) -> Pairs:
    pairs = []
    for span, stride in zip(spans, strides, strict=True):
        total = span + stride - 2 + (max(span - stride, 0) if padding == "VALID" else 0)
        before = span - 1 if padding == "VALID" or stride >= span else -(-total // 2)
        pairs.append((before, total - before))
    return tuple(pairs)


def _layouts(name: str, x: Type, kernel: Type, given: Layouts) -> ConvDimensionNumbers:
    """Return the checked axes of the input, the kernel and the result, from letters or numbers."""
    if not 2 <= x.ndim == kernel.ndim:
        raise ShapeError(
            f"{name} needs an input with batch, channel and spatial axes, and a kernel with as "
            f"many, got {x} and {kernel}.\n"
            "Add axes of size 1, as in `x[None, ..., None]`."
        )
    axes = list(range(x.ndim))
    specs: list[Any] = [axes] * 3 if given is None else list(given)
    if len(specs) == 3 and all(isinstance(spec, str) for spec in specs):
        spatial = [letter for letter in specs[1] if letter not in "OI"]
        specs = [
            [spec.find(letter) for letter in (*named, *spatial)] * (len(spec) == x.ndim)
            for spec, named in zip(specs, ("NC", "OI", "NC"), strict=True)
        ]
    if len(specs) != 3 or any(isinstance(s, str) or sorted(integers(s)) != axes for s in specs):
        raise ValueError(
            f"{name} needs dimension_numbers that name each of {x.ndim} axes once, in the input, "
            f"the kernel and the result, got {given!r:.80}.\n"
            'Write them as ("NHWC", "HWIO", "NHWC").'
        )
    return ConvDimensionNumbers(*map(integers, specs))


def _flipped(x: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        x = prim.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def _convolution(
    x: Array,
    kernel: Array,
    *,
    layouts: ConvDimensionNumbers,
    steps: Sequence[tuple[int, int, int, tuple[int, int]]],
    groups: Sequence[int],
    tf32: bool,
) -> Array:
    """Multiply windows by the kernel. `steps` has each axis's stride, dilations and padding."""
    (batch, channel, *spatial), rank = layouts.lhs_spec, len(steps)
    filters, depth, *kernel_spatial = layouts.rhs_spec
    x = prim.transpose(x, (batch, *spatial, channel))
    kernel = prim.transpose(kernel, (*kernel_spatial, depth, filters))
    (examples, *sizes, channels), (*widths, inputs, outputs) = x.shape, kernel.shape

    # The labels of the product. A single group has no axis, so that no reshape is needed.
    places, taps = range(rank), range(rank, 2 * rank)
    example, source, target, *group = range(2 * rank, 2 * rank + 3 + (max(groups) > 1))
    counts = [max(groups)] * len(group)
    kernel = prim.reshape(kernel, (*widths, inputs, *counts, outputs // max(groups)))
    if groups[1] > 1:
        x = prim.reshape(x, (*counts, examples // groups[1], *sizes, channels))
        x = prim.move_axis(x, 0, rank + 1)
    else:
        x = prim.reshape(x, (examples, *sizes, *counts, inputs))
    x_labels, y_labels = ((example, *places, *group, last) for last in (source, target))
    kernel_labels = (*taps, source, *group, target)

    if all(spacing == 1 for _, spacing, _, _ in steps):
        slides = [
            _fitting_windows(1 + axis, sizes[axis], widths[axis], stride, dilation, padding)
            for axis, (stride, _, dilation, padding) in enumerate(steps)
        ]
        labels = (*x_labels, *taps), kernel_labels, y_labels
        y = prim.dot(windows(x, slides), kernel, labels, tf32)
    else:  # Each input adds its share to the places that it reaches, so no zero is multiplied.
        slides = []
        for axis, (_, spacing, dilation, padding) in enumerate(steps):
            count, width = sizes[axis], widths[axis]
            span = max((count - 1) * spacing + 1, 0)
            size = _fitting_windows(0, span, width, 1, dilation, padding).number
            low = (width - 1) * dilation - padding[0]
            slides.append(Slide(1 + axis, size, count, width, spacing, dilation, low))
        labels = x_labels, kernel_labels, (*y_labels, *taps)
        y = overlap_add(prim.dot(x, _flipped(kernel, places), labels, tf32), slides)
        for axis, (stride, *_) in enumerate(steps, 1):
            y = prim.slice_axis(y, axis, 0, -(-y.shape[axis] // stride), stride)

    batch, channel, *spatial = layouts.out_spec
    y = prim.reshape(y, (*y.shape[: rank + 1], outputs))
    return prim.transpose(y, inverse((batch, *spatial, channel)))


_compiled_convolution = compiled(_convolution)


def reduce_window(
    operand: ArrayLike,
    init_value: ArrayLike,
    computation: Callable[[Any, Any], Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Array:
    """Combine `init_value` and the elements of each window by `lax.add`, `lax.max` or `lax.min`.

    Padding takes no part. Tied extremes share the gradient equally.
    """
    name, x = "reduce_window", as_operand(operand)
    known = next((entry for entry in REDUCTIONS if computation in entry[0]), None)
    if known is None:
        raise ValueError(
            f"{name} needs lax.add, lax.max or lax.min, got {computation!r:.60}.\n"
            "For others, reduce the last axes of `sliding_window_view`."
        )
    (combine, *_), reduce = known
    if reduce is prim.reduce_sum and x.dtype.kind == "b":
        raise DTypeError(f"{name} needs numbers to add, got {x.type}.\nConvert with `astype`.")
    neutral = 0 if reduce is prim.reduce_sum else extremes(x.dtype)[reduce is prim.reduce_min]
    if np.ndim(init_value):
        raise ShapeError(f"{name} needs a scalar init_value, got the shape {np.shape(init_value)}.")
    widths = _positive(name, "window_dimensions", window_dimensions, x.ndim)
    strides = _positive(name, "window_strides", window_strides, x.ndim)
    spacings = _positive(name, "base_dilation", base_dilation, x.ndim)
    dilations = _positive(name, "window_dilation", window_dilation, x.ndim)
    pairs = _padding_pairs(name, padding, x.shape, widths, strides, dilations)

    x = spaced(x, spacings, neutral)
    every = map(_fitting_windows, range(x.ndim), x.shape, widths, strides, dilations, pairs)
    slides = [s for s in every if (s.number, s.width, s.stride, s.low) != (s.size, 1, 1, 0)]
    result = reduce(windows(x, slides, neutral), range(x.ndim, x.ndim + len(slides)))
    # An infinity stands for the end of an integer's range.
    end = {prim.reduce_max: -np.inf, prim.reduce_min: np.inf}.get(reduce)
    if not isinstance(init_value, Array) and init_value in (neutral, end):
        return result
    return combine(result, converted(init_value, x.dtype))


def spaced(x: Array, spacings: Sequence[int], fill: Any) -> Array:
    """Return `x` with its elements `spacings` apart, and `fill` between them."""
    slides = [
        Slide(axis, (count - 1) * spacing + 1, count, 1, spacing)
        for axis, (count, spacing) in enumerate(zip(x.shape, spacings, strict=True))
        if spacing > 1 and count > 1
    ]
    if not slides:
        return x
    shape = x.shape + (1,) * len(slides)
    is_filled = overlap_add(prim.full(shape, True, bool), slides)
    return prim.select(is_filled, overlap_add(prim.reshape(x, shape), slides), fill)


def _fitting_windows(
    axis: int, size: int, width: int, stride: int, dilation: int, padding: tuple[int, int]
) -> Slide:
    """Return the slide along `axis` that has all the windows that fit."""
    room = size + sum(padding) - (width - 1) * dilation - 1
    return Slide(axis, size, max(room // stride + 1, 0), width, stride, dilation, padding[0])


def _positive(name: str, what: str, values: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return a positive integer for each axis, where None means ones."""
    numbers = (1,) * rank if values is None else integers(values)
    if len(numbers) != rank or min(numbers, default=1) < 1:
        raise ValueError(f"{name} needs {what} to be {rank} positive integers, got {values!r:.60}.")
    return numbers


def _padding_pairs(
    name: str,
    padding: Padding,
    sizes: Sequence[int],
    widths: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Pairs:
    """Return the padding before and after each axis, from a mode's name or from such pairs."""
    mode = padding.upper() if isinstance(padding, str) else None
    if mode not in ("VALID", "SAME", "SAME_LOWER"):
        return _checked_pairs(name, padding, len(sizes), '"VALID", "SAME", "SAME_LOWER"')
    pairs = []
    for size, width, stride, dilation in zip(sizes, widths, strides, dilations, strict=True):
        reach = Slide(0, size, -(-size // stride), width, stride, dilation).reach
        total = 0 if mode == "VALID" else max(reach - size, 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        pairs.append((before, total - before))
    return tuple(pairs)


def _checked_pairs(name: str, padding: Padding, rank: int, modes: str) -> Pairs:
    is_listed = np.iterable(padding) and not isinstance(padding, str)
    pairs = [integers(pair) for pair in padding] if is_listed else [()]
    if [len(pair) for pair in pairs] != [2] * rank:
        raise ValueError(
            f"{name} needs padding to be {modes} or {rank} pairs (before, after), "
            f"got {padding!r:.60}."
        )
    return tuple((before, after) for before, after in pairs)
