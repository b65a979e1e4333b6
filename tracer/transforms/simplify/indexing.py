"""Keeping the cost of an indexed read or update to that of the elements that it names.

The gradient of a gather is a scatter into zeros. Added to an array, scaled or not, it becomes a
scatter into that array, so an embedding's training step touches only its own rows. The other rows
are then left as they are, where adding zeros would have turned -0.0 to 0.0, or scaling zeros by an
infinity would have made NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT64
from tracer.core.graph import Shape
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer
from tracer.primitives.indexing import COMBINERS, Places, over_windows, window_shape
from tracer.primitives.literals import literal
from tracer.primitives.views import Axes, other_axes
from tracer.transforms.simplify.matching import is_shared, made_by, simplifier, unbroadcast

# How many scatters and scalings are taken apart at once. It bounds the work done for each node.
_DEPTH = 64
# Up to this size, a fixed update costs less fused with its neighbours than as a step of its own.
_SMALL = 64
# A padding counts as a scatter if it has this many elements for each one that is not zero.
_SPARSE = 256


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    rule = _RULES.get(primitive.name)
    return rule(*operands, **params) if rule else None


class _Part(NamedTuple):
    """Windows to be added into zeros, once each of `scalings` has been applied to them."""

    places: Places
    updates: Array
    scalings: Sequence[Callable[[Array], Array]]

    def add_to(self, x: Array) -> Array:
        updates = functools.reduce(lambda y, scale: scale(y), self.scalings, self.updates)
        return self.places.write(x, updates, "add")


def _parts(x: Array) -> list[_Part] | None:
    """`x` as a sum of scatters into zeros, if it is one and nothing else needs it whole."""
    parts: list[_Part] = []
    scalings: tuple[Callable[[Array], Array], ...] = ()
    for _ in range(_DEPTH):
        if parts and literal(x) == 0:
            return parts[::-1]
        if (made := producer(x)) is None or is_shared(x):
            return None
        node, operands = made
        if node.primitive.name == "scatter" and node.params["combine"] == "add":
            places = Places.of(operands, node.params["axes"], node.params["distinct"])
            parts.append(_Part(places, operands[1], scalings))
            x = operands[0]
        elif node.primitive.name == "pad" and x.size >= _SPARSE * operands[0].size > 0:
            places = _block(node.params["low"], operands[0].shape, x.shape)
            return [_Part(places, operands[0], scalings), *parts[::-1]]
        elif scaled := _scaling(node.primitive, operands):
            x, scalings = scaled[0], (scaled[1], *scalings)
        else:
            return None
    return None


def _block(low: Axes, sizes: Shape, shape: Shape) -> Places:
    axes = tuple(axis for axis, size in enumerate(shape) if sizes[axis] < size)
    starts = [prim.full((), low[axis], INT64) for axis in axes]
    return Places(prim.full((), True, BOOL), starts, axes, tuple(sizes[a] for a in axes), True)


def _scaling(
    primitive: Primitive, operands: list[Array]
) -> tuple[Array, Callable[[Array], Array]] | None:
    """The array that this operation scales by one number, and the function that does so."""
    if primitive is prim.neg:
        return operands[0], prim.neg
    if primitive is not prim.mul and primitive is not prim.div:
        return None
    operation = prim.mul if primitive is prim.mul else prim.div
    for x, other in (operands, operands[::-1]) if operation is prim.mul else (operands,):
        if (made := made_by(other, "broadcast")) and made[1][0].ndim == 0:
            factor = made[1][0]
            return x, lambda y: operation(y, factor)  # noqa: B023
    return None


def _add(a: Array, b: Array) -> Array | None:
    # The later operand first, since a long sum grows on the left.
    for x, y in ((a, b), (b, a)):
        if parts := _parts(y):
            return functools.reduce(lambda total, part: part.add_to(total), parts, x)
    return None


def _sub(a: Array, b: Array) -> Array | None:
    if parts := _parts(b):
        parts = [part._replace(scalings=(*part.scalings, prim.neg)) for part in parts]
        return functools.reduce(lambda total, part: part.add_to(total), parts, a)
    return None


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
    return None


def _scatter(*operands: Array, axes: Axes, combine: str | None, distinct: bool) -> Array | None:
    x, updates, active, *starts = operands
    if updates.size == 0 or literal(active) is False:
        return x
    corner = _fixed_corner(starts, axes, x.ndim)
    if corner is None or x.size > _SMALL or literal(active) is None:
        return None
    block = prim.reshape(updates, updates.shape[active.ndim :])
    high = [n - low - size for n, low, size in zip(x.shape, corner, block.shape, strict=True)]
    inside, block = (prim.pad(y, corner, high) for y in (prim.full(block.shape, True, BOOL), block))
    return prim.select(inside, block if combine is None else COMBINERS[combine](x, block), x)


def _reduce_sum(x: Array, axes: Axes) -> Array | None:
    """A sum over every axis along which elements were put among zeros needs only the elements."""
    if made := made_by(x, "pad"):
        source = made[1][0]
        if all(source.shape[axis] == x.shape[axis] for axis in other_axes(axes, x.ndim)):
            return prim.reduce_sum(source, axes)
    made = made_by(x, "scatter")
    if made and made[0].params["combine"] == "add" and set(made[0].params["axes"]) <= set(axes):
        base, updates, active, *_ = made[1]
        if literal(base) == 0:
            kept = prim.select(over_windows(active, updates.shape), updates, 0)
            rank = active.ndim
            return prim.reduce_sum(kept, (*range(rank), *[rank + axis for axis in axes]))
    return None


def is_needless_check(bad: Array) -> bool:
    """Whether a `check` cannot raise, since `bad` is false or has been checked already."""
    trace = simplifier()
    variable = trace.variable_of(bad)
    repeats = variable in trace.checked
    trace.checked.add(variable)
    return repeats or bad.size == 0 or literal(bad) is False


_RULES: dict[str, Callable[..., Array | None]] = {
    "add": _add,
    "sub": _sub,
    "gather": _gather,
    "scatter": _scatter,
    "reduce_sum": _reduce_sum,
}
