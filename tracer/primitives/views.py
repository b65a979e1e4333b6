"""Primitives that move elements without computing: each is linear, and is index arithmetic."""

from __future__ import annotations

import builtins
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, DType, canonical
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Shape, Type
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import bind
from tracer.primitives.fast_path import eager_value
from tracer.primitives.type_rules import ANY, common_dtype, describe, require_axes

if TYPE_CHECKING:
    from tracer.primitives.cotangent import Cotangent

Axes = tuple[int, ...]


def linear(
    name: str, infer: Rule, evaluate: Rule, *, kind: Kind, batch: Rule, transpose: Rule
) -> Primitive:
    """Define a primitive that is linear in its one operand, and so is its own derivative.

    Its rules are `batch(x)` and `transpose(cotangent, type of x)`.
    """
    primitive: Primitive = Primitive(
        name,
        infer,
        evaluate,
        kind=kind,
        jvp=lambda primals, tangents, **params: (
            bind(primitive, *primals, **params),
            bind(primitive, *tangents, **params),
        ),
        batch=lambda operands, batched, **params: batch(*operands, **params),
        transpose=lambda cotangent, operands, **params: [transpose(cotangent, *operands, **params)],
    )
    return primitive


def shifted(axes: Sequence[int]) -> Axes:
    """Return the same axes, once a batch axis stands before them."""
    return tuple(axis + 1 for axis in axes)


def other_axes(axes: Sequence[int], ndim: int) -> Axes:
    return tuple(axis for axis in range(ndim) if axis not in axes)


def broadcast(x: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """Repeat `x` to fill `shape`. Axis `i` of `x` becomes axis `axes[i]`."""
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if not axes and (scalar := eager_value(x)) is not None and not scalar.ndim and -1 not in shape:
        try:  # This is several times as quick as `np.broadcast_to`.
            view = np.ndarray(shape, scalar.dtype, scalar, 0, (0,) * len(shape))
        except ValueError:
            pass  # The long way has the better message.
        else:
            view.setflags(write=False)
            return Concrete(view, x.weak)
    return bind(broadcast_p, x, shape=shape, axes=tuple(axes))


def broadcast_to(x: Array, shape: Sequence[int]) -> Array:
    """Broadcast as NumPy does, matching the last axes."""
    return broadcast(x, shape, range(len(shape) - x.ndim, len(shape)))


def full(shape: Sequence[int], value: Any, dtype: Any) -> Array:
    return broadcast(Concrete(np.array(value, canonical(dtype))), shape, ())


def zeros(type: Type) -> Array:
    return full(type.shape, 0, type.dtype)


def with_batch_axis(operands: Sequence[Array], batched: Sequence[bool]) -> list[Array]:
    """Return the operands, with those that have no batch axis repeated along one."""
    size = operands[batched.index(True)].shape[0]
    return [
        x if has_axis else broadcast_to(x, (size, *x.shape))
        for x, has_axis in zip(operands, batched, strict=True)
    ]


def _broadcast_type(x: Type, shape: Shape, axes: Axes) -> Type:
    if (
        len(axes) != x.ndim
        or min(shape + axes, default=0) < 0
        or max(axes, default=-1) >= len(shape)
        or any(size not in (1, shape[axis]) for size, axis in zip(x.shape, axes, strict=True))
    ):
        raise ShapeError(
            f"broadcast needs each axis to match its target or have size 1, got {x} for the "
            f"shape {shape}.\nAdd axes of size 1 where it should repeat, as in `x[:, None]`."
        )
    if len(axes) > 1:
        require_axes("broadcast", axes, len(shape))
    return Type(shape, x.dtype)


def _broadcast_values(x: NumpyArray, shape: Shape, axes: Axes) -> NumpyArray:
    sizes = dict(zip(axes, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _transpose_broadcast(cotangent: Cotangent, x: Type, shape: Shape, axes: Axes) -> Cotangent:
    kept = [axis for axis, size in zip(axes, x.shape, strict=True) if size == shape[axis]]
    return cotangent.sum(other_axes(kept, len(shape))).moved(lambda y: reshape(y, x.shape))


broadcast_p = linear(
    "broadcast",
    _broadcast_type,
    _broadcast_values,
    kind=Kind.VIEW,
    batch=lambda x, shape, axes: broadcast(x, (x.shape[0], *shape), (0, *shifted(axes))),
    transpose=_transpose_broadcast,
)


def reshape(x: Array, shape: Sequence[int]) -> Array:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    values = eager_value(x)
    if values is not None and math.prod(shape) == values.size and min(shape, default=0) >= 0:
        return Concrete(values.reshape(shape), x.weak)
    return bind(reshape_p, x, shape=shape)


def _reshape_type(x: Type, shape: Shape) -> Type:
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise ShapeError(
            f"reshape needs a shape with the {x.size} elements of {x}, got {shape}.\n"
            "Write -1 for one size to have it worked out."
        )
    return Type(shape, x.dtype)


reshape_p = linear(
    "reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    kind=Kind.VIEW,
    batch=lambda x, shape: reshape(x, (x.shape[0], *shape)),
    transpose=lambda cotangent, x, shape: cotangent.moved(lambda y: reshape(y, x.shape)),
)


def transpose(x: Array, permutation: Sequence[int]) -> Array:
    """Axis `i` of the result is axis `permutation[i]` of `x`."""
    permutation = tuple(permutation)
    if permutation == tuple(range(x.ndim)):
        return x
    values = eager_value(x)
    if values is not None and sorted(permutation) == list(range(values.ndim)):
        return Concrete(values.transpose(permutation), x.weak)
    return bind(transpose_p, x, permutation=permutation)


def move_axis(x: Array, source: int, destination: int) -> Array:
    permutation = list(other_axes((source,), x.ndim))
    permutation.insert(destination, source)
    return transpose(x, permutation)


def inverse(permutation: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def _transpose_type(x: Type, permutation: Axes) -> Type:
    if sorted(permutation) != list(range(x.ndim)):
        raise ShapeError(f"transpose needs each axis of {x} exactly once, got {permutation}.")
    return Type(tuple(x.shape[axis] for axis in permutation), x.dtype)


transpose_p = linear(
    "transpose",
    _transpose_type,
    lambda x, permutation: x.transpose(permutation),
    kind=Kind.VIEW,
    batch=lambda x, permutation: transpose(x, (0, *shifted(permutation))),
    transpose=lambda cotangent, x, permutation: cotangent.moved(
        lambda y: transpose(y, inverse(permutation))
    ),
)


def slice(x: Array, starts: Sequence[int], sizes: Sequence[int], steps: Sequence[int]) -> Array:
    """Element `i` of each axis of the result is element `start + i * step` of `x`."""
    # One spelling for each selection, so that equal slices merge and whole ones vanish.
    starts = tuple(start if size else 0 for start, size in zip(starts, sizes, strict=True))
    steps = tuple(step if size > 1 else 1 for step, size in zip(steps, sizes, strict=True))
    sizes = tuple(sizes)
    if sizes == x.shape and not any(starts) and all(step == 1 for step in steps):
        return x
    return bind(slice_p, x, starts=starts, sizes=sizes, steps=steps)


def slice_axis(x: Array, axis: int, start: int, size: int, step: int = 1) -> Array:
    """Slice along one axis."""
    return slice(
        x,
        replaced((0,) * x.ndim, axis, start),
        replaced(x.shape, axis, size),
        replaced((1,) * x.ndim, axis, step),
    )


def replaced(values: Axes, axis: int, value: int) -> Axes:
    return (*values[:axis], value, *values[axis + 1 :])


def _slice_type(x: Type, starts: Axes, sizes: Shape, steps: Axes) -> Type:
    if len(sizes) != x.ndim or not all(
        size == 0
        or (size > 0 and step and 0 <= start < limit and 0 <= start + (size - 1) * step < limit)
        for limit, start, size, step in zip(x.shape, starts, sizes, steps, strict=True)
    ):
        raise ShapeError(f"slice must stay within {x}, got {starts=}, {sizes=} and {steps=}.")
    return Type(sizes, x.dtype)


def _slice_values(x: NumpyArray, starts: Axes, sizes: Shape, steps: Axes) -> NumpyArray:
    index = []
    for start, size, step in zip(starts, sizes, steps, strict=True):
        stop = start + size * step
        index.append(builtins.slice(start, stop if stop >= 0 else None, step))
    return x[tuple(index)]


def _unslice(y: Array, shape: Shape, starts: Axes, steps: Axes) -> Array:
    """Put the elements of a slice back in their places, among zeros."""
    low = list(starts)
    for axis, (size, step) in enumerate(zip(y.shape, steps, strict=True)):
        if step < 0:
            y = slice_axis(y, axis, size - 1, size, -1)
            low[axis] += (size - 1) * step
        if (stride := abs(step)) > 1:
            spread = replaced(y.shape, axis, size * stride)
            y = reshape(y, (*y.shape[: axis + 1], 1, *y.shape[axis + 1 :]))
            y = pad(y, (0,) * y.ndim, replaced((0,) * y.ndim, axis + 1, stride - 1))
            y = slice_axis(reshape(y, spread), axis, 0, (size - 1) * stride + 1)
    high = [limit - start - size for limit, start, size in zip(shape, low, y.shape, strict=True)]
    return pad(y, low, high)


slice_p = linear(
    "slice",
    _slice_type,
    _slice_values,
    kind=Kind.VIEW,
    batch=lambda x, starts, sizes, steps: slice(x, (0, *starts), (x.shape[0], *sizes), (1, *steps)),
    transpose=lambda cotangent, x, starts, sizes, steps: cotangent.placed(
        lambda y: _unslice(y, x.shape, starts, steps)
    ),
)


def pad(x: Array, low: Sequence[int], high: Sequence[int]) -> Array:
    """Put `low[i]` zeros before axis `i`, and `high[i]` after it."""
    return bind(pad_p, x, low=tuple(low), high=tuple(high)) if any(low) or any(high) else x


def _pad_type(x: Type, low: Axes, high: Axes) -> Type:
    if not len(low) == len(high) == x.ndim or min(low + high) < 0:
        raise ShapeError(f"pad needs amounts of 0 or more for each axis of {x}, got {low}, {high}.")
    return Type(tuple(map(sum, zip(low, x.shape, high, strict=True))), x.dtype)


def _pad_values(x: NumpyArray, low: Axes, high: Axes) -> NumpyArray:
    result = np.zeros(*_pad_type(Type(x.shape, x.dtype), low, high))
    _slice_values(result, low, x.shape, (1,) * x.ndim)[...] = x
    return result


pad_p = linear(
    "pad",
    _pad_type,
    _pad_values,
    kind=Kind.MOVEMENT,
    batch=lambda x, low, high: pad(x, (0, *low), (0, *high)),
    transpose=lambda cotangent, x, low, high: cotangent.moved(
        lambda y: slice(y, low, x.shape, (1,) * x.ndim)
    ),
)


def concatenate(xs: Sequence[Array], axis: int) -> Array:
    return xs[0] if len(xs) == 1 else bind(concatenate_p, *xs, axis=axis)


def _concatenate_type(*xs: Type, axis: int) -> Type:
    require_axes("concatenate", (axis,), xs[0].ndim)
    if len({(x.ndim, replaced(x.shape, axis, 0)) for x in xs}) > 1:
        raise ShapeError(
            f"concatenate needs shapes that match except along axis {axis}, got {describe(xs)}.\n"
            "Choose the axis on which they differ, or reshape them to match."
        )
    shape = replaced(xs[0].shape, axis, sum(x.shape[axis] for x in xs))
    return Type(shape, common_dtype("concatenate", xs, ANY))


def _concatenate_jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], axis: int
) -> tuple[Array, Array]:
    filled = [zeros(x.type) if t is None else t for x, t in zip(primals, tangents, strict=True)]
    return concatenate(primals, axis), concatenate(filled, axis)


def _transpose_concatenate(
    cotangent: Cotangent, operands: Sequence[Array | Type], axis: int
) -> list[Cotangent | None]:
    def piece(start: int, size: int) -> Cotangent:
        return cotangent.moved(lambda y: slice_axis(y, axis, start, size))

    pieces, start = [], 0
    for x in operands:
        pieces.append(piece(start, x.shape[axis]) if isinstance(x, Type) else None)
        start += x.shape[axis]
    return pieces


concatenate_p = Primitive(
    "concatenate",
    _concatenate_type,
    lambda *xs, axis: np.concatenate(xs, axis),
    kind=Kind.MOVEMENT,
    jvp=_concatenate_jvp,
    batch=lambda xs, batched, axis: concatenate(with_batch_axis(xs, batched), axis + 1),
    transpose=_transpose_concatenate,
)


def positions(shape: Shape, axis: int) -> Array:
    """Return each element's index along `axis`."""
    return broadcast(iota(shape[axis], INT64), shape, (axis,))


def iota(size: int, dtype: DType) -> Array:
    """Return the numbers from 0 up to `size`."""
    return bind(iota_p, size=size, dtype=canonical(dtype))


iota_p = Primitive(
    "iota",
    lambda size, dtype: Type((size,), dtype),
    lambda size, dtype: np.arange(size).astype(dtype, copy=False),
    kind=Kind.GENERATOR,
)
