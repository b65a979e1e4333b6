"""Composing views, and putting off broadcasts until after the work.

In the normal form, a broadcast adds elements and its operand has no axis of size 1; a view that
leaves the elements in their order is a reshape.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Shape
from tracer.core.primitive import Primitive
from tracer.core.tracing import bind, producer
from tracer.passes.simplifier import (
    axes_after_reshape,
    is_shared,
    made_by,
    simplifier,
    squeezed,
    unbroadcast,
)
from tracer.primitives.products import align
from tracer.primitives.views import Axes, other_axes, replaced

# Searching a longer concatenation for each of its slices would take quadratic time.
_MOST_PIECES = 64
# A slice is joined anew from this many pieces at most, as a roll or a ghost border has.
_MOST_PARTS = 3
# And with this many concatenations and products under them, as a cube's ghost border has.
_MOST_NESTED = 12
# A slice moves towards the inputs by recursion, which must stay well inside Python's limit.
_DEEPEST = 24


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if isinstance(primitive, prim.Elementwise):
        return _elementwise(primitive, operands, params)
    if isinstance(primitive, prim.Reduction):
        return _reduction(primitive, operands[0], params["axes"])
    rule = _RULES.get(primitive.name)
    return rule(*operands, **params) if rule else None


def _pick(values: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [values[axis] for axis in axes]


def _elementwise(
    primitive: Primitive, operands: list[Array], params: dict[str, Any]
) -> Array | None:
    shape = operands[0].shape
    sources = []
    for operand in operands:
        sources.append(unbroadcast(operand))
        if len(sources[-1][1]) == len(shape):
            return None
    used = sorted({axis for _, axes in sources for axis in axes})
    if len(used) == len(shape):
        return None
    smaller = [align(x, axes, used, _pick(shape, used)) for x, axes in sources]
    return prim.broadcast(bind(primitive, *smaller, **params), shape, used)


def _reduction(primitive: prim.Reduction, x: Array, axes: Axes) -> Array | None:
    kept = other_axes(axes, x.ndim)
    shape = _pick(x.shape, kept)
    if math.prod(shape) == x.size:
        return prim.reshape(x, shape)
    source, places = unbroadcast(x)
    if primitive.name not in ("reduce_max", "reduce_min") or len(places) == x.ndim:
        return None
    reduced = primitive(source, [axis for axis, place in enumerate(places) if place in axes])
    return align(reduced, [place for place in places if place in kept], kept, shape)


def _broadcast(x: Array, shape: Shape, axes: Axes) -> Array | None:
    if math.prod(shape) == x.size:
        return prim.reshape(x, shape)
    source, places = unbroadcast(x) if made_by(x, "broadcast") else squeezed(x)
    return None if len(places) == x.ndim else prim.broadcast(source, shape, _pick(axes, places))


def _reshape(x: Array, shape: Shape) -> Array | None:
    if made := made_by(x, "reshape"):
        return prim.reshape(made[1][0], shape)
    if not made_by(x, "broadcast"):
        return None
    source, places = unbroadcast(x)
    axes = axes_after_reshape(places, x.shape, shape)
    return None if axes is None else prim.broadcast(source, shape, axes)


def _transpose(x: Array, permutation: Axes) -> Array | None:
    shape = _pick(x.shape, permutation)
    if made := made_by(x, "transpose"):
        return prim.transpose(made[1][0], _pick(made[0].params["permutation"], permutation))
    moved = [axis for axis in permutation if x.shape[axis] != 1]
    if moved == sorted(moved):
        return prim.reshape(x, shape)
    if made_by(x, "broadcast"):
        return align(*unbroadcast(x), permutation, shape)
    if (made := made_by(x, "dot")) and not is_shared(x):
        node, (a, b) = made
        a_labels, b_labels, out_labels = node.params["labels"]
        labels = a_labels, b_labels, _pick(out_labels, permutation)
        return prim.dot(a, b, labels, node.params["tf32"])
    return None


def _slice(x: Array, starts: Axes, sizes: Shape, steps: Axes) -> Array | None:
    if made := made_by(x, "slice"):
        node, (source,) = made
        first, stride = node.params["starts"], node.params["steps"]
        offsets = map(operator.mul, starts, stride)
        strides = list(map(operator.mul, steps, stride))
        return prim.slice(source, list(map(operator.add, first, offsets)), sizes, strides)
    if made_by(x, "broadcast"):
        source, places = unbroadcast(x)
        part = prim.slice(source, *(_pick(values, places) for values in (starts, sizes, steps)))
        return prim.broadcast(part, sizes, places)
    trace = simplifier()
    trace.slicing += 1
    result = _slice_of_operands(x, starts, sizes, steps) if trace.slicing <= _DEEPEST else None
    trace.slicing -= 1
    return result


def _slice_of_operands(x: Array, starts: Axes, sizes: Shape, steps: Axes) -> Array | None:
    if (made := made_by(x, "concatenate")) and len(made[1]) <= _MOST_PIECES:
        if is_shared(x) and _is_computed_in_place(x):
            return None
        return _slice_of_pieces(made[1], made[0].params["axis"], starts, sizes, steps)
    if (made := made_by(x, "dot")) and not is_shared(x):
        node, operands = made
        *given, kept = node.params["labels"]
        cuts = dict(zip(kept, zip(starts, sizes, steps, strict=True), strict=True))
        for number, labels in enumerate(given):
            for axis, label in enumerate(labels):
                if label in cuts:
                    operands[number] = prim.slice_axis(operands[number], axis, *cuts[label])
        return prim.dot(operands[0], operands[1], node.params["labels"], node.params["tf32"])
    return None


def _is_computed_in_place(whole: Array) -> bool:
    """Whether most of a concatenation is work that nothing else needs on its own."""
    x = whole
    while made := made_by(x, "concatenate"):
        x = max(made[1], key=lambda piece: piece.size)
    made = producer(x)
    is_work = made is not None and isinstance(made[0].primitive, prim.Elementwise)
    return is_work and not is_shared(x) and 2 * x.size > whole.size


def _slice_of_pieces(
    pieces: list[Array], axis: int, starts: Axes, sizes: Shape, steps: Axes
) -> Array | None:
    """The part of each piece that a slice of their concatenation takes, if they are few."""
    parts, step = [], steps[axis]
    upwards = slice(None, None, 1 if step > 0 else -1)
    places = range(starts[axis], starts[axis] + sizes[axis] * step, step)[upwards]
    for piece, end in zip(pieces, accumulate(x.shape[axis] for x in pieces), strict=True):
        first = end - piece.shape[axis]
        own = places[bisect_left(places, first) : bisect_left(places, end)][upwards]
        if own:
            parts.append((piece, own.start - first, len(own)))
    if not 0 < len(parts) <= _MOST_PARTS:
        return None
    if len(parts) > 1 and _are_nested([piece for piece, _, _ in parts]):
        return None
    sliced = [
        prim.slice(piece, replaced(starts, axis, start), replaced(sizes, axis, size), steps)
        for piece, start, size in parts[upwards]
    ]
    return prim.concatenate(sliced, axis) if len(sliced) > 1 else sliced[0]


def _are_nested(pieces: list[Array]) -> bool:
    """Whether slices of these could fork too often, as they would after many rolls."""
    forks = 0
    while pieces and forks <= _MOST_NESTED:
        if made := producer(pieces.pop()):
            name, operands = made[0].primitive.name, made[1]
            if name in ("slice", "concatenate", "dot") and len(operands) <= _MOST_PIECES:
                pieces += operands
                forks += name != "slice"
    return forks > _MOST_NESTED


def _pad(x: Array, low: Axes, high: Axes) -> Array | None:
    """The mask of a slice is a padded broadcast, which this makes small enough to fold."""
    if not made_by(x, "broadcast"):
        return None
    source, places = unbroadcast(x)
    used = [axis for axis in range(x.ndim) if axis in places or low[axis] or high[axis]]
    if len(used) == x.ndim:
        return None
    smaller = align(source, places, used, _pick(x.shape, used))
    shape = list(map(sum, zip(low, x.shape, high, strict=True)))
    return prim.broadcast(prim.pad(smaller, _pick(low, used), _pick(high, used)), shape, used)


def _concatenate(*xs: Array, axis: int) -> Array | None:
    parts = [x for x in xs if x.size]
    return prim.concatenate(parts, axis) if len(parts) < len(xs) else None


_RULES: dict[str, Callable[..., Array | None]] = {
    "broadcast": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
}
