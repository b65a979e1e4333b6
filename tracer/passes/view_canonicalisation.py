"""View canonicalisation: compose views, sink broadcasts and merges below work, and hoist slices.

    exp(broadcast(v))    becomes    broadcast(exp(v))
    (a @ b)[-1]          becomes    a[-1] @ b

In the normal form, a broadcast adds elements and its operand has no axis of size 1; a view that
leaves the elements in their order is a reshape.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Shape
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import bind
from tracer.passes.simplifier import is_shared, simplifier
from tracer.primitives.matching import Rules, Term, squeezed, unbroadcast
from tracer.primitives.products import align
from tracer.primitives.views import Axes, other_axes, replaced

# Searching a longer concatenation for each of its slices would take quadratic time.
_MOST_PIECES = 64
# Slices fork at each concatenation and product under them. A cube's ghost border has this many.
_MOST_NESTED = 12
# A slice moves towards the inputs by recursion, which must stay well inside Python's limit.
_DEEPEST = 24

rules = Rules()


def _pick(values: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [values[axis] for axis in axes]


def axes_after_reshape(axes: Sequence[int], old: Shape, new: Shape) -> Axes | None:
    """Return where `axes`, none of size 1, are in the new shape, unless one is split or merged."""
    before, after = (
        list(zip(shape, accumulate(shape, operator.mul), strict=True)) for shape in (old, new)
    )
    if not all(before[axis] in after for axis in axes):
        return None
    return tuple(after.index(before[axis]) for axis in axes)


@rules.on(Kind.ELEMENTWISE)
def _elementwise(primitive: Primitive, /, *operands: Term, **params: Any) -> Array | None:
    """Leave out of the work the axes along which every operand is a broadcast."""
    shape, sources = operands[0].shape, []
    for operand in operands:
        sources.append(unbroadcast(operand))
        if len(sources[-1][1]) == len(shape):
            return None
    used = sorted({axis for _, axes in sources for axis in axes})
    if len(used) == len(shape):
        return None
    smaller = [align(x, axes, used, _pick(shape, used)) for x, axes in sources]
    return prim.broadcast(bind(primitive, *smaller, **params), shape, used)


@rules.on(Kind.ELEMENTWISE)
def _before_merging(primitive: Primitive, /, *operands: Term, **params: Any) -> Array | None:
    """Work on operands before their axes are merged, so that one copy does both, or none."""
    arrays = [x for x in operands if x.number is None]
    shapes = {x.operands[0].shape if x.primitive is prim.reshape_p else () for x in arrays}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if sum(size > 1 for size in shape) <= operands[0].ndim:
        return None
    result = bind(primitive, *[prim.reshape(x, shape) for x in operands], **params)
    return prim.reshape(result, operands[0].shape)


@rules.on(Kind.REDUCTION)
def _reduction(primitive: prim.Reduction, x: Term, axes: Axes) -> Array | None:
    """Drop a reduction of single elements, and take an extremum before a broadcast."""
    kept = other_axes(axes, x.ndim)
    shape = _pick(x.shape, kept)
    if math.prod(shape) == x.size:
        return prim.reshape(x, shape)
    source, places = unbroadcast(x)
    if primitive not in (prim.reduce_max, prim.reduce_min) or len(places) == x.ndim:
        return None
    reduced = primitive(source, [axis for axis, place in enumerate(places) if place in axes])
    return align(reduced, [place for place in places if place in kept], kept, shape)


@rules.on(prim.broadcast_p)
def _broadcast(x: Term, shape: Shape, axes: Axes) -> Array | None:
    if math.prod(shape) == x.size:
        return prim.reshape(x, shape)
    source, places = unbroadcast(x) if x.primitive is prim.broadcast_p else squeezed(x)
    return None if len(places) == x.ndim else prim.broadcast(source, shape, _pick(axes, places))


@rules.on(prim.reshape_p)
def _reshape(x: Term, shape: Shape) -> Array | None:
    match x:
        case Term(prim.reshape_p, [source]):
            return prim.reshape(source, shape)
        case Term(prim.broadcast_p, [source], {"axes": places}):
            axes = axes_after_reshape(places, x.shape, shape)
            return None if axes is None else prim.broadcast(source, shape, axes)
    return None


@rules.on(prim.transpose_p)
def _transpose(x: Term, permutation: Axes) -> Array | None:
    shape, moved = _pick(x.shape, permutation), [axis for axis in permutation if x.shape[axis] != 1]
    match x:
        case Term(prim.transpose_p, [source], {"permutation": first}):
            return prim.transpose(source, _pick(first, permutation))
        case _ if moved == sorted(moved):
            return prim.reshape(x, shape)
        case Term(prim.broadcast_p, [source], {"axes": places}):
            return align(source, places, permutation, shape)
        case Term(prim.dot_p, [a, b], {"labels": [*given, out], "tf32": tf32}) if not is_shared(x):
            return prim.dot(a, b, (*given, _pick(out, permutation)), tf32)
    return None


@rules.on(prim.slice_p)
def _slice(x: Term, starts: Axes, sizes: Shape, steps: Axes) -> Array | None:
    match x:
        case Term(prim.slice_p, [source], {"starts": first, "steps": strides}):
            offsets = list(map(operator.add, first, map(operator.mul, starts, strides)))
            return prim.slice(source, offsets, sizes, list(map(operator.mul, steps, strides)))
        case Term(prim.broadcast_p, [source], {"axes": places}):
            part = prim.slice(source, *(_pick(values, places) for values in (starts, sizes, steps)))
            return prim.broadcast(part, sizes, places)
    trace = simplifier()
    trace.slicing += 1
    result = _slice_of_operands(x, starts, sizes, steps) if trace.slicing <= _DEEPEST else None
    trace.slicing -= 1
    return result


def _slice_of_operands(x: Term, starts: Axes, sizes: Shape, steps: Axes) -> Array | None:
    """Slice the operands of a concatenation or a product in place of its result."""
    match x:
        case Term(prim.concatenate_p, pieces, {"axis": axis}) if len(pieces) <= _MOST_PIECES:
            if not (is_shared(x) and _is_computed_in_place(x)):
                return _slice_of_pieces(pieces, axis, starts, sizes, steps)
        case Term(prim.dot_p, [a, b], {"labels": labels, "tf32": tf32}) if not is_shared(x):
            cuts = dict(zip(labels[2], zip(starts, sizes, steps, strict=True), strict=True))
            factors: list[Array] = [a, b]
            for number in range(2):
                for axis, label in enumerate(labels[number]):
                    if label in cuts:
                        factors[number] = prim.slice_axis(factors[number], axis, *cuts[label])
            return prim.dot(factors[0], factors[1], labels, tf32)
    return None


def _is_computed_in_place(whole: Term) -> bool:
    """Return whether most of a concatenation is work that nothing else needs on its own."""
    x = whole
    while x.primitive is prim.concatenate_p:
        x = max(x.operands, key=lambda piece: piece.size)
    return x.kind is Kind.ELEMENTWISE and not is_shared(x) and 2 * x.size > whole.size


def _slice_of_pieces(
    pieces: list[Term], axis: int, starts: Axes, sizes: Shape, steps: Axes
) -> Array | None:
    """Join the part of each piece that a slice of their concatenation takes, if they are few."""
    parts, step = [], steps[axis]
    upwards = slice(None, None, 1 if step > 0 else -1)
    places = range(starts[axis], starts[axis] + sizes[axis] * step, step)[upwards]
    for piece, end in zip(pieces, accumulate(x.shape[axis] for x in pieces), strict=True):
        first = end - piece.shape[axis]
        own = places[bisect_left(places, first) : bisect_left(places, end)][upwards]
        if own:
            parts.append((piece, own.start - first, len(own)))
    if not 0 < len(parts) <= simplifier().costs.most_sliced_pieces:
        return None
    if len(parts) > 1 and _are_nested([piece for piece, _, _ in parts]):
        return None
    sliced = [
        prim.slice(piece, replaced(starts, axis, start), replaced(sizes, axis, size), steps)
        for piece, start, size in parts[upwards]
    ]
    return prim.concatenate(sliced, axis)


def _are_nested(pieces: list[Term]) -> bool:
    """Return whether slices of these could fork too often, as they would after many rolls."""
    forks = 0
    while pieces and forks <= _MOST_NESTED:
        match x := pieces.pop():
            case Term(prim.slice_p | prim.concatenate_p | prim.dot_p, xs) if (
                len(xs) <= _MOST_PIECES
            ):
                pieces += xs
                forks += x.primitive is not prim.slice_p
    return forks > _MOST_NESTED


@rules.on(prim.pad_p)
def _pad(x: Term, low: Axes, high: Axes) -> Array | None:
    """Pad before broadcasting, which makes the mask of a slice small enough to fold."""
    if x.primitive is not prim.broadcast_p:
        return None
    source, places = unbroadcast(x)
    used = [axis for axis in range(x.ndim) if axis in places or low[axis] or high[axis]]
    if len(used) == x.ndim:
        return None
    smaller = align(source, places, used, _pick(x.shape, used))
    shape = list(map(sum, zip(low, x.shape, high, strict=True)))
    return prim.broadcast(prim.pad(smaller, _pick(low, used), _pick(high, used)), shape, used)


@rules.on(prim.concatenate_p)
def _concatenate(*xs: Term, axis: int) -> Array | None:
    parts = [x for x in xs if x.size]
    return prim.concatenate(parts, axis) if len(parts) < len(xs) else None
