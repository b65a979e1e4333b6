"""Keeping the cost of an indexed read or update to that of the elements that it names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT32, INT64
from tracer.core.graph import Shape
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply_node, producer, same
from tracer.passes.reassociation import without_views
from tracer.passes.simplifier import argument_of, made_by, simplifier, unbroadcast
from tracer.primitives.indexing import COMBINERS, SET_ONLY, Places, over_windows, window_shape
from tracer.primitives.literals import VIEWS, constant_value, literal
from tracer.primitives.views import Axes, other_axes, replaced

# Up to this size, a fixed update costs less fused with its neighbours than as a step of its own.
_SMALL = 64
# So does one of nearly all elements, such as a grid's interior.
_NEARLY = 1.25
# With this many zeros for each element, a padding is a scatter, and a scatter is worth repeating.
_SPARSE = 256
_MANY_STARTS = 4096


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    rule = _RULES.get(primitive.name)
    return rule(*operands, **params) if rule else None


def is_sparse(part: Array, whole: Array) -> bool:
    return whole.size > _SMALL and whole.size >= _SPARSE * part.size > 0


def are_distinct(places: Places) -> bool:
    """Whether no two windows meet: by a promise, or since a start counts along each index axis."""
    if places.distinct:
        return True
    counted: set[int] = set()
    for start, size in zip(places.starts, places.sizes, strict=True):
        source, labels = without_views(start, tuple(range(start.ndim)))
        values = constant_value(source) if len(labels) == 1 else None
        if values is not None and (np.diff(values) >= size).all():
            counted.update(labels)
    return all(axis in counted or size == 1 for axis, size in enumerate(places.active.shape))


def _fixed_corner(starts: Sequence[Array], axes: Axes, ndim: int) -> list[int] | None:
    """Where the window begins on every axis, if there is one window and its place is fixed."""
    corner = dict(zip(axes, map(literal, starts), strict=True))
    if starts[0].size != 1 or None in corner.values():
        return None
    return [corner.get(axis, 0) for axis in range(ndim)]


def _gather(x: Array, *starts: Array, axes: Axes, sizes: Shape) -> Array | None:
    window, rank = window_shape(x.shape, axes, sizes), starts[0].ndim
    shape = starts[0].shape + window
    if 0 in shape:
        return prim.full(shape, 0, x.dtype)
    if (corner := _fixed_corner(starts, axes, x.ndim)) is not None:
        return prim.reshape(prim.slice(x, corner, window, (1,) * x.ndim), shape)
    source, places = unbroadcast(x)
    if set(places).isdisjoint(axes):
        return prim.broadcast(source, shape, [rank + place for place in places])
    narrow = _narrowed(starts, x)
    return prim.gather(x, narrow, axes, sizes) if narrow else None


def _narrowed(starts: Sequence[Array], x: Array) -> list[Array] | None:
    """Many checked starts are kept as int32, which halves their traffic."""

    def narrow(start: Array) -> Array:
        if (made := producer(start)) and made[0].primitive.name in VIEWS:
            return apply_node(made[0], [narrow(made[1][0])])[0]
        if start.size < _MANY_STARTS or not made_by(start, "select"):
            return start
        return prim.convert(prim.convert(start, INT32), INT64)

    if starts[0].size < _MANY_STARTS or max(x.shape) >= 2**31:
        return None
    results = [*map(narrow, starts)]
    return None if all(map(same, results, starts)) else results


def _scatter(*operands: Array, axes: Axes, combine: str | None, distinct: bool) -> Array | None:
    x, updates, active, *starts = operands
    if updates.size == 0 or literal(active) is False:
        return x
    if narrow := _narrowed(starts, x):
        return prim.scatter(x, updates, active, narrow, axes, combine, distinct)
    corner = _fixed_corner(starts, axes, x.ndim)
    if corner is None or literal(active) is None or combine == SET_ONLY:
        return None
    block = prim.reshape(updates, updates.shape[active.ndim :])
    if _SMALL < x.size <= _NEARLY * block.size:
        if combine is not None:
            block = COMBINERS[combine](prim.slice(x, corner, block.shape, (1,) * x.ndim), block)
        return _framed(block, x, tuple(corner))
    if x.size > _SMALL:
        return None
    high = [n - low - size for n, low, size in zip(x.shape, corner, block.shape, strict=True)]
    inside, block = (prim.pad(y, corner, high) for y in (prim.full(block.shape, True, BOOL), block))
    return prim.select(inside, block if combine is None else COMBINERS[combine](x, block), x)


def _framed(block: Array, x: Array, corner: Axes) -> Array:
    """`x` with `block` at `corner`, as the block with the rest of `x` joined on around it."""
    for axis in reversed(range(x.ndim)):
        start, shape = corner[axis], replaced(block.shape, axis, x.shape[axis])
        corner, end = replaced(corner, axis, 0), start + block.shape[axis]
        band = prim.slice(x, corner, shape, (1,) * x.ndim)
        sides = [
            prim.slice_axis(band, axis, *cut) for cut in ((0, start), (end, shape[axis] - end))
        ]
        block = prim.concatenate([sides[0], block, sides[1]], axis)
    return block


def _reduce_sum(x: Array, axes: Axes) -> Array | None:
    """A sum over every axis along which elements were put among zeros needs only the elements."""
    if made := made_by(x, "pad"):
        source = made[1][0]
        if all(source.shape[axis] == x.shape[axis] for axis in other_axes(axes, x.ndim)):
            return prim.reduce_sum(source, axes)
    opposite = argument_of(x, "neg")
    total = _reduced_scatter(prim.reduce_sum, "add", x if opposite is None else opposite, axes)
    return total if total is None or opposite is None else prim.sub(prim.zeros(total.type), total)


def _reduced_scatter(reduction: prim.Reduction, how: str, x: Array, axes: Axes) -> Array | None:
    """Reduce the updates of a scatter into zeros, and scatter what is left of them."""
    made = made_by(x, "scatter")
    if not made or made[0].params["combine"] != how or (how != "add" and x.dtype != BOOL):
        return None
    (base, updates, active, *starts), rank = made[1], made[1][2].ndim
    kept = other_axes(axes, x.ndim)
    left = {
        kept.index(a): y for a, y in zip(made[0].params["axes"], starts, strict=True) if a in kept
    }
    if literal(base) != 0 or (left and not is_sparse(updates, x)):
        return None
    # Floats that meet must be summed first, since they may cancel.
    places = Places.of(made[1], made[0].params["axes"], made[0].params["distinct"])
    if x.dtype.kind == "f" and not are_distinct(places):
        return None
    summed = [rank + axis for axis in axes]
    if not left:
        updates = prim.select(
            over_windows(active, updates.shape), updates, prim.zeros(updates.type)
        )
        return reduction(updates, (*range(rank), *summed))
    empty = prim.full([x.shape[axis] for axis in kept], 0, x.dtype)
    return prim.scatter(empty, reduction(updates, summed), active, [*left.values()], [*left], how)


def is_needless_check(bad: Array) -> bool:
    """Whether a `check` cannot raise, since `bad` is false or has been checked already."""
    trace = simplifier()
    variable = trace.variable_of(bad)
    repeats = variable in trace.checked
    trace.checked.add(variable)
    return repeats or bad.size == 0 or literal(bad) is False


_RULES: dict[str, Callable[..., Array | None]] = {
    "gather": _gather,
    "scatter": _scatter,
    "reduce_sum": _reduce_sum,
    "reduce_max": lambda x, axes: _reduced_scatter(prim.reduce_max, "maximum", x, axes),
}
