"""Statements that slide windows: convolutions and pooling, alone and as a network has them."""

import math


def convolution(writer, x, layout=None):
    if layout is None:
        x = _image(writer, x)
        layout = _layout(writer, len(x.shape))
    batch, channels, *sizes = (x.shape[axis] for axis in layout)
    groups, kind = writer.choose(1, 1, 1, 2, channels), writer.choose("feature", "feature", "batch")
    if (channels if kind == "feature" else batch) % groups:
        groups = 1
    is_spaced = writer.chance(0.2) and x.size <= writer.largest
    spacings = [writer.choose(1, 2, 2, 3) if is_spaced else 1 for _ in sizes]
    widths, options = _windows(writer, sizes, spacings)
    filters = groups * _filters(writer, batch * math.prod(sizes) * groups)
    depth = channels // groups if kind == "feature" else channels
    kernel, layouts = _kernel(writer, x, layout, (filters, depth, *widths))
    options += f", {layouts}, {kind}_group_count={groups}"
    return f"lax.conv_general_dilated({x}, {kernel}, {options})"


def transposed_convolution(writer, x):
    x = _image(writer, x)
    layout = _layout(writer, len(x.shape))
    batch, channels, *sizes = (x.shape[axis] for axis in layout)
    strides = [writer.choose(1, 2, 2, 3) for _ in sizes]
    dilations = [writer.choose(1, 1, 2) for _ in sizes]
    widths = [writer.choose(1, 2, 3, 4) for _ in sizes]
    pairs = [((w - 1) * d, writer.choose(0, 1, 3)) for w, d in zip(widths, dilations, strict=True)]
    padding, flips = writer.choose("SAME", "VALID", pairs), writer.chance(0.3)
    filters = _filters(writer, batch * math.prod(sizes) * math.prod(strides))
    features = (channels, filters) if flips else (filters, channels)
    kernel, layouts = _kernel(writer, x, layout, (*features, *widths))
    options = f"{strides}, {padding!r}, {dilations}, {layouts}, transpose_kernel={flips}"
    return f"lax.conv_transpose({x}, {kernel}, {options})"


def pooling(writer, x):
    """Along any axes. The initial value is never an infinity that padding could leave behind."""
    is_spaced = writer.chance(0.15) and x.size <= writer.largest
    sliding = {writer.axis(x) for _ in range(2)}
    spacings = [writer.choose(1, 2) if is_spaced else 1 for _ in x.shape]
    widths, options = _windows(writer, x.shape, spacings, sliding)
    how, start = writer.choose(("max", -9), ("max", 0), ("min", 9), ("add", 0), ("add", 1))
    start = abs(start) if x.kind == "u" else start
    return f"lax.reduce_window({x}, {start}, lax.{how}, {widths}, {options})"


def network(writer, x):
    """A convolution with channels last, and some of the layers that follow one."""
    x = _image(writer, x)
    last = len(x.shape) - 1
    y = writer.add(convolution(writer, x, (0, last, *range(1, last))))
    scale, shift = (writer.partner(y.shape[-1:], y.dtype) for _ in range(2))
    if writer.chance(0.5):
        axes = tuple(range(last))
        deviation = f"tnp.sqrt(tnp.var({y}, {axes}) + 0.01)"
        y = writer.add(f"({y} - {y}.mean({axes})) / {deviation} * {scale} + {shift}")
    activated = writer.choose(f"nn.relu({y} + {shift})", f"nn.relu({y})", f"tnp.tanh({y})", y)
    side = writer.choose(2, 2, 3)
    widths = (1, *[min(side, size) for size in y.shape[1:-1]], 1)
    strides = writer.choose(widths, widths, [min(width, 2) for width in widths])
    how = writer.choose("-np.inf, lax.max", "-np.inf, lax.max", "0, lax.add")
    padding = writer.choose("VALID", "SAME")
    return f"lax.reduce_window({activated}, {how}, {widths}, {strides}, '{padding}')"


def _image(writer, x):
    """`x` if it will do, or else a new batch of images with channels last."""
    if 3 <= len(x.shape) <= 5 and x.size <= writer.largest and writer.chance(0.8):
        return x
    rank = writer.choose(1, 2, 2, 2, 3)
    channels = writer.size(min(writer.largest // 4**rank, 65))
    batch = writer.size(min(writer.largest // channels // 5**rank, 65))
    side = max(2, round((writer.largest / channels / batch) ** (1 / rank)))
    sides = [writer.random.randint(-(-side // 2), side) for _ in range(rank)]
    return writer.new_input((batch, *sides, channels), x.dtype)


def _layout(writer, ndim):
    """The axes of the batch, the channels and space."""
    channels_last = (0, ndim - 1, *range(1, ndim - 1))
    anyhow = tuple(writer.random.sample(range(ndim), ndim))
    return writer.choose(channels_last, channels_last, tuple(range(ndim)), anyhow)


def _filters(writer, places):
    return writer.size(min(max(2 * writer.largest // places, 2), 65))


def _kernel(writer, x, layout, sizes):
    """A kernel with these sizes, as filters, depth and widths, and the `dimension_numbers`."""
    ndim = len(sizes)
    order = writer.choose((ndim - 1, ndim - 2, *range(ndim - 2)), _layout(writer, ndim))
    kernel = writer.partner([sizes[order.index(axis)] for axis in range(ndim)], x.dtype)
    result = layout if layout[1] == ndim - 1 else _layout(writer, ndim)
    return kernel, (layout, order, result)


def _windows(writer, sizes, spacings, sliding=None):
    """Widths of which at least one window fits, and the arguments that follow them."""
    widths, strides, pairs, dilations = [], [], [], []
    for axis, (size, spacing) in enumerate(zip(sizes, spacings, strict=True)):
        slides = sliding is None or axis in sliding
        pair = tuple(writer.random.choices((0, 0, 1, 2, 3, -1 * (size > 2)), k=2))
        pairs.append(pair if slides else (0, 0))
        strides.append(writer.choose(1, 1, 1, 2, 2, 3) if slides else 1)
        dilations.append(writer.choose(1, 1, 1, 2, 3))
        room = (size - 1) * spacing + 1 + min(sum(pairs[-1]), 0)
        width = writer.choose(1, 2, 3, 3, 5) if slides else 1
        widths.append(min(width, (room - 1) // dilations[-1] + 1))
    names = ("VALID", "SAME", "SAME_LOWER") * (max(spacings) == 1)
    return widths, f"{strides}, {writer.choose(pairs, *names)!r}, {spacings}, {dilations}"
