"""Sparse updates: keep the cost of an indexed update to that of the elements that it names.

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
from typing import NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT32, INT64
from tracer.core.graph import Shape
from tracer.core.primitive import Kind
from tracer.core.tracing import apply_node, same
from tracer.passes.simplifier import branched, is_shared, simplifier
from tracer.primitives.indexing import COMBINERS, SET_ONLY, Places, over_windows, window_shape
from tracer.primitives.literals import constant_value, literal
from tracer.primitives.matching import Rules, Term, unbroadcast, without_views
from tracer.primitives.views import Axes, other_axes, replaced

# How many scatters and scalings are taken apart at once. It bounds the work done for each node.
_DEPTH = 64

rules = Rules()


class _Scatter(NamedTuple):
    places: Places
    updates: Array


_Step = _Scatter | Callable[[Array], Array]
"""A step adds windows to an array that began as zeros, or scales it."""


@rules.on(prim.add)
def _add(a: Term, b: Term) -> Array | None:
    # The later operand first, since a long sum grows on the left.
    for x, y in ((a, b), (b, a)):
        if (steps := _steps(y)) and (total := _added(x, steps)) is not None:
            return total
    return None


rules.on(prim.bitwise_or)(lambda a, b: _add(a, b) if a.dtype == BOOL else None)


@rules.on(prim.sub)
def _sub(a: Term, b: Term) -> Array | None:
    steps = _steps(b)
    return _added(a, [*steps, prim.neg]) if steps else None


def _combiner(x: Array) -> str:
    """Return how updates are summed: masks are, as the cotangents that they belong to, by `or`."""
    return "maximum" if x.dtype == BOOL else "add"


def _is_sparse(part: Array, whole: Array) -> bool:
    return whole.size >= simplifier().costs.smallest_sparsity * part.size > 0


def _are_distinct(places: Places) -> bool:
    """Return whether no windows meet: by a promise, or as a start counts along each index axis."""
    if places.distinct:
        return True
    counted: set[int] = set()
    for start, size in zip(places.starts, places.sizes, strict=True):
        source, labels = without_views(start)
        values = constant_value(source) if len(labels) == 1 else None
        if values is not None and (np.diff(values) >= size).all():
            counted.update(labels)
    return all(axis in counted or size == 1 for axis, size in enumerate(places.active.shape))


def _steps(x: Term) -> list[_Step] | None:
    """Return the steps that make `x` from zeros, if there are such and nothing needs it whole."""
    steps: list[_Step] = []
    for _ in range(_DEPTH):
        if steps and x.number == 0:
            return steps[::-1] if isinstance(steps[-1], _Scatter) else None
        if is_shared(x):
            may_vanish = x.primitive is prim.scatter_p and x.variable not in simplifier().results
            if not (may_vanish and _is_sparse(x.operands[1], x)):
                return None
        match x:
            case Term(prim.scatter_p, operands, {"combine": how} as params) if how == _combiner(x):
                places = Places.of(operands, params["axes"], params["distinct"])
                steps.append(_Scatter(places, operands[1]))
                y = operands[0]
            case Term(prim.pad_p, [block], {"low": low}) if _is_sparse(block, x):
                return [_Scatter(_block(low, block.shape, x.shape), block), *steps[::-1]]
            case Term(prim.neg, [y]):
                steps.append(prim.neg)
            case Term(
                prim.mul | prim.div, [y, Term(prim.broadcast_p, [Term(shape=()) as factor])]
            ) | Term(prim.mul, [Term(prim.broadcast_p, [Term(shape=()) as factor]), y]):
                steps.append(functools.partial(_scaled_by, x.node.primitive, factor))
            case _:
                return None
        x = y
    return None


def _scaled_by(operation: prim.Elementwise, factor: Array, x: Array) -> Array:
    return operation(x, factor)


def _block(low: Axes, sizes: Shape, shape: Shape) -> Places:
    axes = tuple(axis for axis, size in enumerate(shape) if sizes[axis] < size)
    starts = [prim.full((), low[axis], INT64) for axis in axes]
    return Places(prim.full((), True, BOOL), starts, axes, tuple(sizes[a] for a in axes), True)


def _scaled(x: Array, steps: Sequence[_Step]) -> Array:
    for step in steps:
        x = x if isinstance(step, _Scatter) else step(x)
    return x


def _added(x: Array, steps: list[_Step]) -> Array | None:
    """Add to `x` what `steps` make of zeros, or return None if a whole pass costs no more."""
    parts = [step for step in steps if isinstance(step, _Scatter)]
    if x.dtype.kind != "f":  # Sums of integers are the same in any order.
        return _written(x, _scaled_parts(steps))

    elsewhere = _scaled(prim.full((), 0, x.dtype), steps)
    spoils = prim.not_equal(elsewhere, elsewhere)  # A factor such as inf turns zeros into NaN.
    is_harmless = literal(spoils) is False
    is_direct = len(parts) == 1 and _are_distinct(parts[0].places)
    if not (_is_worth_merging(parts, x) or (is_direct and is_harmless)):
        return None
    x = _written(x, _scaled_parts(steps) if is_direct else _merged(steps, x))
    return x if is_harmless else _spoiled(x, [part.places for part in parts], spoils)


def _scaled_parts(steps: Sequence[_Step]) -> list[_Scatter]:
    """Return the scatters among `steps`, each with what `steps` make of updates that meet none."""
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
    elements, costs = sum(part.updates.size for part in parts), simplifier().costs
    return (costs.merge_element_cost + costs.merge_slot_cost / row) * elements < x.size


def _spoiled(x: Array, places: Sequence[Places], spoils: Array) -> Array:
    """Return `x`, with NaN outside all of `places` if `spoils` holds."""

    def with_nans() -> Array:
        named = prim.full(x.shape, False, BOOL)
        for each in places:
            shape = each.active.shape + window_shape(x.shape, each.axes, each.sizes)
            named = each.write(named, prim.full(shape, True, BOOL), "maximum")
        return prim.select(named, x, math.nan)

    return branched(spoils, with_nans, lambda: x)


def _slots(starts: Sequence[Array], sizes: Shape) -> tuple[Array, Array, Array]:
    """Return for each update the last one with its starts, if it is that, and if it is alone."""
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
    """Return scatters that add what `steps` make of zeros, and whose active windows never meet."""
    axes = _indexed_axes(steps)
    steps = [_in_rows(step, axes) if isinstance(step, _Scatter) else step for step in steps]
    columns = zip(*[s.places.starts for s in steps if isinstance(s, _Scatter)], strict=True)
    starts = [prim.concatenate([prim.reshape(y, (y.size,)) for y in ys], 0) for ys in columns]
    slots, is_last, is_alone = _slots(starts, tuple(x.shape[axis] for axis in axes))
    holds_sum = prim.bitwise_and(is_last, prim.bitwise_not(is_alone))

    count, ones, first = slots.size, (1,) * len(axes), 0
    row = [x.shape[axis] for axis in other_axes(axes, x.ndim)]
    window = window_shape(x.shape, axes, ones)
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
    """Return the same updates in windows one element wide on `axes`."""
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
    starts, ones = [*map(start_along, axes)], (1,) * len(axes)
    updates = prim.reshape(updates, (*shape, *window_shape(window, axes, ones)))
    return _Scatter(Places(over_windows(active, shape), starts, axes, ones, False), updates)


@rules.on(prim.reduce_sum)
def _sum(x: Term, axes: Axes) -> Array | None:
    """Sum only the elements that were put among zeros."""
    match _steps(x) if x.dtype.kind == "f" else None:
        case [_Scatter() as part] if not _are_distinct(part.places) and _is_sparse(part.updates, x):
            arrays = [_written(prim.zeros(x.type), [piece]) for piece in _merged([part], x)]
            return functools.reduce(prim.add, [prim.reduce_sum(y, axes) for y in arrays])
    match x:
        case Term(prim.pad_p, [source]):
            if all(source.shape[axis] == x.shape[axis] for axis in other_axes(axes, x.ndim)):
                return prim.reduce_sum(source, axes)
        case Term(prim.neg, [opposite]):
            total = _reduced_scatter(prim.reduce_sum, opposite, axes)
            return None if total is None else prim.sub(prim.zeros(total.type), total)
    return _reduced_scatter(prim.reduce_sum, x, axes)


@rules.on(prim.reduce_max)
def _any(x: Term, axes: Axes) -> Array | None:
    return _reduced_scatter(prim.reduce_max, x, axes) if x.dtype == BOOL else None


def _reduced_scatter(reduction: prim.Reduction, x: Term, axes: Axes) -> Array | None:
    """Reduce the updates of a scatter into zeros, and scatter what is left of them."""
    match x:
        case Term(prim.scatter_p, [Term(number=0), updates, *_], {"combine": how}):
            places = Places.of(x.operands, x.params["axes"], x.params["distinct"])
        case _:
            return None
    kept, active = other_axes(axes, x.ndim), places.active
    left = {kept.index(a): y for a, y in zip(places.axes, places.starts, strict=True) if a in kept}
    if how != _combiner(x) or (left and not _is_sparse(updates, x)):
        return None
    # Floats that meet must be summed first, since they may cancel.
    if x.dtype.kind == "f" and not _are_distinct(places):
        return None
    summed = [active.ndim + axis for axis in axes]
    if not left:
        used = prim.select(over_windows(active, updates.shape), updates, prim.zeros(updates.type))
        return reduction(used, (*range(active.ndim), *summed))
    empty = prim.full([x.shape[axis] for axis in kept], 0, x.dtype)
    return prim.scatter(empty, reduction(updates, summed), active, [*left.values()], [*left], how)


@rules.on(prim.select)
def _select(condition: Term, on_true: Term, on_false: Term) -> Array | None:
    """Make a choice between an array and an update of it part of that update's mask."""
    source, along = unbroadcast(condition)
    for new, old, is_taken in (on_true, on_false, True), (on_false, on_true, False):
        scatters: list[Term] = []
        while new.primitive is prim.scatter_p and not is_shared(new) and len(scatters) < _DEPTH:
            scatters.append(new)
            new = new.operands[0]
            if same(new, old) and all(_lies_within(x, along) for x in scatters):
                mask = source if is_taken else prim.bitwise_not(source)
                result: Array = old
                for scatter in reversed(scatters):
                    result = _masked(mask, along, result, scatter)
                return result
    return None


def _lies_within(scatter: Term, axes: Axes) -> bool:
    """Return whether each window of a scatter has a single place along these axes."""
    window, params = scatter.operands[1].shape[scatter.operands[2].ndim :], scatter.params
    is_narrow = all(window[axis] == 1 and axis in params["axes"] for axis in axes)
    return is_narrow and params["combine"] != SET_ONLY


def _masked(mask: Array, along: Axes, x: Array, scatter: Term) -> Array:
    (_, updates, active, *starts), params = scatter.operands, scatter.params
    if along:
        places = [starts[params["axes"].index(axis)] for axis in along]
        mask = prim.reshape(
            prim.gather(mask, places, range(len(along)), [1] * len(along)), active.shape
        )
    return prim.scatter(x, updates, active & mask, starts, **params)


@rules.on(prim.gather_p)
def _gather(x: Term, *starts: Term, axes: Axes, sizes: Shape) -> Array | None:
    if 0 in (shape := starts[0].shape + window_shape(x.shape, axes, sizes)):
        return prim.full(shape, 0, x.dtype)
    narrow = _narrowed(starts, x)
    return prim.gather(x, narrow, axes, sizes) if narrow else None


def _narrowed(starts: Sequence[Term], x: Array) -> list[Array] | None:
    """Keep many checked starts as int32, which halves their traffic."""
    fewest = simplifier().costs.smallest_narrowed_index

    def narrow(start: Term) -> Array:
        match start:
            case Term(kind=Kind.VIEW, operands=[source]):
                return apply_node(start.node, [narrow(source)])[0]
            case Term(prim.select) if start.size >= fewest:
                return prim.convert(prim.convert(start, INT32), INT64)
        return start

    if starts[0].size < fewest or max(x.shape) >= 2**31:
        return None
    results = [*map(narrow, starts)]
    return None if all(map(same, results, starts)) else results


@rules.on(prim.scatter_p)
def _scatter(*operands: Term, axes: Axes, combine: str | None, distinct: bool) -> Array | None:
    """Drop an update of nothing, and make a fixed one of nearly all elements a concatenation."""
    x, updates, active, *starts = operands
    if updates.size == 0 or active.number is False:
        return x
    if narrow := _narrowed(starts, x):
        return prim.scatter(x, updates, active, narrow, axes, combine, distinct)
    given = {axis: start.number for axis, start in zip(axes, starts, strict=True)}
    is_fixed = active.size == 1 and active.number and None not in given.values()
    is_most = x.size <= simplifier().costs.most_framed_ratio * updates.size
    if not (is_fixed and is_most) or combine == SET_ONLY:
        return None
    corner = tuple(given.get(axis, 0) for axis in range(x.ndim))
    block = prim.reshape(updates, updates.shape[active.ndim :])
    if combine is not None:
        block = COMBINERS[combine](prim.slice(x, corner, block.shape, (1,) * x.ndim), block)
    for axis in reversed(range(x.ndim)):
        start, shape = corner[axis], replaced(block.shape, axis, x.shape[axis])
        corner, end = replaced(corner, axis, 0), start + block.shape[axis]
        band = prim.slice(x, corner, shape, (1,) * x.ndim)
        before = prim.slice_axis(band, axis, 0, start)
        after = prim.slice_axis(band, axis, end, shape[axis] - end)
        block = prim.concatenate([before, block, after], axis)
    return block
