"""What the indexing and control flow that NumPy lacks should give, as plain Python loops."""

import functools
from types import SimpleNamespace

import numpy as np

import tracer.numpy as tnp
from tracer import tree


class At:
    def __init__(self, x, key=None):
        self.x, self.key = x, key

    def __getitem__(self, key):
        return At(self.x, key)

    def _update(self, ufunc, values):
        result = self.x.copy()
        if ufunc is None:
            result[self.key] = values
        else:
            ufunc.at(result, self.key, values)
        return result

    set = functools.partialmethod(_update, None)
    add = functools.partialmethod(_update, np.add)
    subtract = functools.partialmethod(_update, np.subtract)
    multiply = functools.partialmethod(_update, np.multiply)
    min = functools.partialmethod(_update, np.minimum)
    max = functools.partialmethod(_update, np.maximum)


def _block(x, starts, sizes):
    corner = [start % size for start, size in zip(starts, x.shape, strict=True)]
    return tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))


def _segments(ufunc):
    def reduce(data, ids, count):
        return np.stack([ufunc.reduce(data[ids == k], 0, data.dtype) for k in range(count)])

    return reduce


def _update_in_dim(x, update, start, axis):
    starts = [start * (other == axis) for other in range(x.ndim)]
    return At(x, _block(x, starts, update.shape)).set(update)


def _scan(f, init, xs=None, length=None, reverse=False):
    count = len(tree.leaves(xs)[0]) if length is None else length
    carry, ys = init, [None] * count
    for i in range(count)[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, tree.map(lambda x, i=i: x[i], xs))
    return carry, tree.map(lambda *steps: tnp.stack(steps), *ys)


def _while_loop(test, body, carry):
    while test(carry):
        carry = body(carry)
    return carry


def _fori_loop(lower, upper, body, carry):
    for i in range(lower, upper):
        carry = body(i, carry)
    return carry


def _switch(index, branches, *operands):
    return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def _windows(x, widths, strides, padding, spacings, dilations, fill):
    """Axes for the windows of the leading axes, for their taps, and then the others."""
    rank = len(widths)
    spacings, dilations = spacings or [1] * rank, dilations or [1] * rank
    sizes = [
        (max((n - 1) * spacing + 1, 0) + sum(pair) - (width - 1) * dilation - 1) // stride + 1
        for n, spacing, pair, width, dilation, stride in zip(
            x.shape, spacings, padding, widths, dilations, strides, strict=False
        )
    ]
    result = np.full((*np.maximum(sizes, 0), *widths, *x.shape[rank:]), fill, x.dtype)
    for index in np.ndindex(result.shape[: 2 * rank]):
        place = np.multiply(index[:rank], strides) + np.multiply(index[rank:], dilations)
        source, between = np.divmod(place - [low for low, _ in padding], spacings)
        if not between.any() and all(0 <= i < n for i, n in zip(source, x.shape, strict=False)):
            result[index] = x[tuple(source)]
    return result


def _convolution(
    x, w, strides, padding, spacings=None, dilations=None, dimension_numbers=None, groups=1
):
    """For channels last, and padding as pairs."""
    rank = x.ndim - 2
    taps = _windows(np.moveaxis(x, 0, -2), w.shape[:rank], strides, padding, spacings, dilations, 0)
    axes = [*range(rank, 2 * rank), -1], range(rank + 1)
    pairs = zip(np.split(taps, groups, -1), np.split(w, groups, -1), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(a, b, axes) for a, b in pairs], -1), -2, 0)


def _reduce_window(x, initial, ufunc, widths, strides, padding, spacings=None, dilations=None):
    taps = _windows(
        x, widths, strides, padding, spacings, dilations, 0 if ufunc is np.add else initial
    )
    return ufunc.reduce(taps, tuple(range(x.ndim, taps.ndim)), x.dtype, initial=initial)


CONTROL_FLOW = {
    "scan": _scan,
    "while_loop": _while_loop,
    "fori_loop": _fori_loop,
    "map": lambda f, xs: _scan(lambda carry, x: (carry, f(x)), None, xs)[1],
    "switch": _switch,
    "cond": lambda pred, if_true, if_false, *operands: (if_true if pred else if_false)(*operands),
}
LAX = SimpleNamespace(
    select=np.where,
    add=np.add,
    max=np.maximum,
    min=np.minimum,
    conv_general_dilated=_convolution,
    conv_transpose=lambda x, w, strides, pads: _convolution(x, w, [1] * len(pads), pads, strides),
    reduce_window=_reduce_window,
    stop_gradient=lambda x: x,
    dynamic_slice=lambda x, starts, sizes: x[_block(x, starts, sizes)],
    dynamic_slice_in_dim=lambda x, start, size, axis=0: x.take(start + np.arange(size), axis),
    dynamic_index_in_dim=lambda x, index, keepdims: x.take([index] if keepdims else index, 0),
    dynamic_update_slice=lambda x, y, starts: At(x, _block(x, starts, y.shape)).set(y),
    dynamic_update_slice_in_dim=_update_in_dim,
    dynamic_update_index_in_dim=lambda x, y, index, axis: _update_in_dim(
        x, np.expand_dims(y, axis), index, axis
    ),
    **CONTROL_FLOW,
)
OPS = SimpleNamespace(
    segment_sum=_segments(np.add),
    segment_prod=_segments(np.multiply),
    segment_max=_segments(np.maximum),
    segment_min=_segments(np.minimum),
)
