"""Sparse updates: adding a scatter into zeros to an array, without touching its other rows.

The gradient of a gather is a scatter into zeros, so `table - rate * gradient` can cost as little as
the rows that were read. The arithmetic stays as it is written: the updates that meet in a row are
summed from zero and scaled, in a compact array, and only then added to that row.

    ids = [7, 2, 7]       each update takes the slot of the last one with its id: [2, 1, 2]
    table[2] -= rate * updates[1]
    sums[2] = 0; sums[2] += updates[0]; sums[2] += updates[2]; table[7] -= rate * sums[2]

A row that no update names is left alone, where adding 0.0 would have turned -0.0 into 0.0.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT32, INT64
from tracer.core.graph import Shape
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer
from tracer.passes.indexing import are_distinct, is_sparse
from tracer.passes.simplifier import branched, is_result, is_shared, made_by
from tracer.primitives.indexing import SET_ONLY, Places, over_windows, window_shape
from tracer.primitives.literals import literal
from tracer.primitives.views import Axes, other_axes

# How many scatters and scalings are taken apart at once. It bounds the work done for each node.
_DEPTH = 64
# Merging costs about this much for each element named, if a dense update costs 1 for every element.
_COST_OF_ELEMENT = 0.5
# On the same scale, finding a row's slot costs this much.
_COST_OF_SLOT = 16


class _Scatter(NamedTuple):
    places: Places
    updates: Array


_Step = _Scatter | Callable[[Array], Array]
"""What is done in turn to an array of zeros: windows are added to it, or it is scaled."""


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive is prim.sub:
        steps = _steps(operands[1])
        return _added(operands[0], [*steps, prim.neg]) if steps else None
    if primitive is prim.add or (primitive is prim.bitwise_or and operands[0].dtype == BOOL):
        # The later operand first, since a long sum grows on the left.
        for x, y in (operands, operands[::-1]):
            if (steps := _steps(y)) and (total := _added(x, steps)) is not None:
                return total
    if primitive is prim.reduce_sum and operands[0].dtype.kind == "f":
        return _summed(operands[0], params["axes"])
    return None


def _combiner(x: Array) -> str:
    """Masks are summed as the cotangents that they belong to are, but by `or`."""
    return "maximum" if x.dtype == BOOL else "add"


def _steps(x: Array) -> list[_Step] | None:
    """The steps that make `x` from zeros, if there are such and nothing else needs it whole."""
    steps: list[_Step] = []
    for _ in range(_DEPTH):
        if steps and literal(x) == 0:
            return steps[::-1] if isinstance(steps[-1], _Scatter) else None
        if (made := producer(x)) is None:
            return None
        node, operands = made
        name, params = node.primitive.name, node.params
        may_vanish = name == "scatter" and not is_result(x)
        if is_shared(x) and not (may_vanish and is_sparse(operands[1], x)):
            return None
        if name == "scatter" and params["combine"] == _combiner(x):
            places = Places.of(operands, params["axes"], params["distinct"])
            steps.append(_Scatter(places, operands[1]))
            x = operands[0]
        elif name == "pad" and is_sparse(operands[0], x):
            places = _block(params["low"], operands[0].shape, x.shape)
            return [_Scatter(places, operands[0]), *steps[::-1]]
        elif scaled := _scaling(node.primitive, operands):
            x = scaled[0]
            steps.append(scaled[1])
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


def _scaled(x: Array, steps: Sequence[_Step]) -> Array:
    for step in steps:
        x = x if isinstance(step, _Scatter) else step(x)
    return x


def _added(x: Array, steps: list[_Step]) -> Array | None:
    """`x` plus what `steps` make of zeros, or None if a pass over all of it costs no more."""
    parts = [step for step in steps if isinstance(step, _Scatter)]
    if x.dtype.kind != "f":  # Sums of integers are the same in any order.
        return _written(x, _scaled_parts(steps))

    elsewhere = _scaled(prim.full((), 0, x.dtype), steps)
    spoils = prim.not_equal(elsewhere, elsewhere)  # A factor such as inf turns zeros into NaN.
    is_harmless = literal(spoils) is False
    is_direct = len(parts) == 1 and are_distinct(parts[0].places)
    if not (_is_worth_merging(parts, x) or (is_direct and is_harmless)):
        return None
    x = _written(x, _scaled_parts(steps) if is_direct else _merged(steps, x))
    return x if is_harmless else _spoiled(x, [part.places for part in parts], spoils)


def _summed(x: Array, axes: Axes) -> Array | None:
    """The sum of a scatter whose windows may meet, by way of scatters whose windows do not."""
    match _steps(x):
        case [_Scatter() as part] if not are_distinct(part.places) and is_sparse(part.updates, x):
            arrays = [_written(prim.zeros(x.type), [piece]) for piece in _merged([part], x)]
            return functools.reduce(prim.add, [prim.reduce_sum(y, axes) for y in arrays])
    return None


def _scaled_parts(steps: Sequence[_Step]) -> list[_Scatter]:
    """The scatters among `steps`, each with what `steps` make of its updates if they meet none."""
    parts = []
    for number, step in enumerate(steps):
        if isinstance(step, _Scatter):
            updates = step.updates
            if not all(isinstance(earlier, _Scatter) for earlier in steps[:number]):
                updates = prim.add(_scaled(prim.zeros(updates.type), steps[:number]), updates)
            parts.append(step._replace(updates=_scaled(updates, steps[number:])))
    return parts


def _written(x: Array, parts: Sequence[_Scatter]) -> Array:
    for places, updates in parts:
        x = places.write(x, updates, _combiner(x))
    return x


def _indexed_axes(steps: Sequence[_Step]) -> Axes:
    return tuple(sorted({a for s in steps if isinstance(s, _Scatter) for a in s.places.axes}))


def _is_worth_merging(parts: Sequence[_Scatter], x: Array) -> bool:
    row = math.prod(x.shape[axis] for axis in other_axes(_indexed_axes(parts), x.ndim))
    elements = sum(part.updates.size for part in parts)
    return _COST_OF_ELEMENT * elements + _COST_OF_SLOT * elements / row < x.size


def _spoiled(x: Array, places: Sequence[Places], spoils: Array) -> Array:
    """`x`, with NaN outside all of `places` if `spoils` holds."""

    def with_nans(x: Array, *operands: Array) -> Array:
        named, remaining = prim.full(x.shape, False, BOOL), iter(operands)
        for each in places:
            each = each._replace(
                active=next(remaining), starts=[next(remaining) for _ in each.axes]
            )
            shape = each.active.shape + window_shape(x.shape, each.axes, each.sizes)
            named = each.write(named, prim.full(shape, True, BOOL), "maximum")
        return prim.select(named, x, math.nan)

    operands = [y for each in places for y in (each.active, *each.starts)]
    return branched(spoils, with_nans, lambda x, *_: x, [x, *operands])


def _slots(starts: Sequence[Array], sizes: Shape) -> tuple[Array, Array, Array]:
    """For each update: the last one with its starts, whether it is that, and if it is alone."""
    (count,), axes, ones = starts[0].shape, range(len(sizes)), (1,) * len(sizes)
    order = prim.iota(count, INT32 if count < 2**31 else INT64)
    table = prim.full(sizes, 0, order.dtype)
    table = prim.scatter(table, prim.reshape(order, (count, *ones)), None, starts, axes, SET_ONLY)
    last = prim.reshape(prim.gather(table, starts, axes, ones), (count,))
    slots, is_earlier = prim.convert(last, INT64), prim.not_equal(last, order)
    flags = prim.full((count,), False, BOOL), prim.reshape(is_earlier, (count, 1))
    is_repeated = prim.bitwise_or(prim.scatter(*flags, None, [slots], (0,), "maximum"), is_earlier)
    return slots, prim.bitwise_not(is_earlier), prim.bitwise_not(is_repeated)


def _merged(steps: list[_Step], x: Array) -> list[_Scatter]:
    """Scatters that add what `steps` make of zeros, and of whose active windows no two meet."""
    axes = _indexed_axes(steps)
    steps = [_in_rows(step, axes) if isinstance(step, _Scatter) else step for step in steps]
    columns = zip(*[s.places.starts for s in steps if isinstance(s, _Scatter)], strict=True)
    starts = [prim.concatenate([prim.reshape(y, (y.size,)) for y in ys], 0) for ys in columns]
    slots, is_last, is_alone = _slots(starts, tuple(x.shape[axis] for axis in axes))
    holds_sum = prim.bitwise_and(is_last, prim.bitwise_not(is_alone))

    count, ones, first = slots.size, (1,) * len(axes), 0
    row, window = (
        [x.shape[axis] for axis in other_axes(axes, x.ndim)],
        window_shape(x.shape, axes, ones),
    )
    sums, zeros = (prim.full((count, *shape), 0, x.dtype) for shape in (row, (1, *row)))
    sums = prim.scatter(sums, zeros, holds_sum, [prim.iota(count, INT64)], (0,), SET_ONLY, True)
    lone: list[_Step] = []
    for step in steps:
        if isinstance(step, _Scatter):
            places, shape = step.places, step.places.active.shape
            own, alone = (
                prim.reshape(prim.slice_axis(y, 0, first, math.prod(shape)), shape)
                for y in (slots, is_alone)
            )
            first += own.size
            meets = prim.bitwise_and(places.active, prim.bitwise_not(alone))
            rows = prim.reshape(step.updates, (*shape, 1, *row))
            sums = prim.scatter(sums, rows, meets, [own], (0,), "add")
            places = places._replace(active=prim.bitwise_and(places.active, alone), distinct=True)
            lone.append(step._replace(places=places))
        else:
            sums = step(sums)
            lone.append(step)
    places = Places(holds_sum, starts, axes, ones, True)
    return [*_scaled_parts(lone), _Scatter(places, prim.reshape(sums, (count, *window)))]


def _in_rows(part: _Scatter, axes: Axes) -> _Scatter:
    """The same updates in windows one element wide on `axes`."""
    (active, starts, own_axes, _, _), updates = part
    rank, given = active.ndim, dict(zip(own_axes, starts, strict=True))
    window = updates.shape[rank:]
    wide = [axis for axis in axes if window[axis] > 1]
    shape = (*active.shape, *(window[axis] for axis in wide))

    def start_along(axis: int) -> Array:
        start = over_windows(given[axis], shape) if axis in given else prim.full(shape, 0, INT64)
        if axis not in wide:
            return start
        offsets = prim.iota(window[axis], INT64)
        return prim.add(start, prim.broadcast(offsets, shape, (rank + wide.index(axis),)))

    rest = other_axes(axes, len(window))
    updates = prim.transpose(updates, [*range(rank), *(rank + axis for axis in (*axes, *rest))])
    places = Places(
        over_windows(active, shape), [*map(start_along, axes)], axes, (1,) * len(axes), False
    )
    return _Scatter(
        places, prim.reshape(updates, (*shape, *window_shape(window, axes, places.sizes)))
    )
