"""Reading and writing windows of an array at computed places.

`starts` holds an int64 array for each of `axes`, all of one shape, the *index shape*. The windows
have that shape followed by the array's, in which each of `axes` has the window's size.

Every window must lie within the array. Nothing here or in compiled code checks that: whoever makes
`starts` clamps them, and reports the user's mistakes with `check`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.lib.stride_tricks import as_strided

from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT64
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Shape, Type
from tracer.core.primitive import REGISTRY, Kind, Primitive
from tracer.core.tracing import apply, bind, build_graph
from tracer.primitives import cotangent as levels
from tracer.primitives import views
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.elementary import (
    bitwise_and,
    bitwise_or,
    equal,
    less,
    maximum,
    minimum,
    not_equal,
)
from tracer.primitives.elementwise import add, bitwise_not, convert, div, mul, select
from tracer.primitives.literals import is_finite, literal
from tracer.primitives.reductions import reduce_max
from tracer.primitives.type_rules import ANY, NUMBERS, common_dtype, describe, require_axes
from tracer.primitives.views import Axes, full, shifted, with_batch_axis, zeros

COMBINERS = {"add": add, "mul": mul, "maximum": maximum, "minimum": minimum}
SET_ONLY = "set_only"
"""As a scatter's `combine`: set the windows, and leave anything at all in the other elements.

The array is then neither copied nor filled. It serves as scratch, after all differentiation.
"""


def gather(x: Array, starts: Sequence[Array], axes: Sequence[int], sizes: Sequence[int]) -> Array:
    """Return the windows of `x` that begin at `starts`, and have these `sizes` along `axes`."""
    return bind(gather_p, x, *starts, axes=tuple(axes), sizes=tuple(sizes)).with_weak(x.weak)


def scatter(
    x: Array,
    updates: Array,
    active: Array | None,
    starts: Sequence[Array],
    axes: Sequence[int],
    combine: str | None = None,
    distinct: bool = False,
) -> Array:
    """Write, or combine, each `active` window of `updates` into `x`, in row-major order.

    An `active` of None stands for all. `distinct` promises that no two active windows overlap.
    """
    active = full(starts[0].shape, True, BOOL) if active is None else active
    params = {"axes": tuple(axes), "combine": combine, "distinct": distinct or active.size <= 1}
    return bind(scatter_p, x, updates, active, *starts, **params).with_weak(x.weak)


class Places(NamedTuple):
    """These operands and parameters of a scatter say where it writes."""

    active: Array
    starts: Sequence[Array]
    axes: Axes
    sizes: Shape
    distinct: bool

    @classmethod
    def of(cls, operands: Sequence[Any], axes: Axes, distinct: bool) -> "Places":
        _, updates, active, *starts = operands
        return cls(active, starts, axes, _sizes(updates.shape, active.ndim, axes), distinct)

    def read(self, x: Array) -> Array:
        return gather(x, self.starts, self.axes, self.sizes)

    def write(self, x: Array, updates: Array, combine: str | None = None) -> Array:
        return scatter(x, updates, self.active, self.starts, self.axes, combine, self.distinct)


def over_windows(values: Array, shape: Shape) -> Array:
    """Repeat an array of the index shape over each window."""
    return views.broadcast(values, shape, range(values.ndim))


def _sizes(updates: Shape, rank: int, axes: Axes) -> Shape:
    return tuple(updates[rank + axis] for axis in axes)


def window_shape(shape: Shape, axes: Axes, sizes: Shape) -> Shape:
    """Return `shape`, with `sizes` on `axes`."""
    chosen = dict(zip(axes, sizes, strict=True))
    return tuple(chosen.get(axis, size) for axis, size in enumerate(shape))


def _windows_type(name: str, x: Type, starts: Sequence[Type], axes: Axes, sizes: Shape) -> Type:
    require_axes(name, axes, x.ndim)
    if len(set(starts)) != 1 or starts[0].dtype != INT64 or len(starts) != len(axes):
        raise ShapeError(
            f"{name} needs int64 starts of one shape for the axes {axes}, got {describe(starts)}."
        )
    window = window_shape(x.shape, axes, sizes)
    if starts[0].size and not all(0 <= window[axis] <= x.shape[axis] for axis in axes):
        raise ShapeError(f"{name} needs windows that fit in {x}, got the shape {window}.")
    return Type(starts[0].shape + window, x.dtype)


def _all_windows(x: NumpyArray, axes: Axes, sizes: Shape) -> NumpyArray:
    """Return a view of `x` that, indexed by starts, gives their windows."""
    window = window_shape(x.shape, axes, sizes)
    counts = [max(x.shape[axis] - window[axis] + 1, 0) for axis in axes]
    return as_strided(x, (*counts, *window), (*[x.strides[axis] for axis in axes], *x.strides))


def _with_batch_starts(starts: Sequence[Array]) -> list[Array]:
    """Put before batched starts one that keeps each lane to its own part of the array."""
    shape = starts[0].shape
    return [views.broadcast(views.iota(shape[0], INT64), shape, (0,)), *starts]


def _gather_batch(
    operands: Sequence[Array], batched: Sequence[bool], axes: Axes, sizes: Shape
) -> Array:
    x, *starts = operands
    if not any(batched[1:]):
        return views.move_axis(gather(x, starts, shifted(axes), sizes), starts[0].ndim, 0)
    starts = with_batch_axis(starts, batched[1:])
    if not batched[0]:
        return gather(x, starts, axes, sizes)
    windows = gather(x, _with_batch_starts(starts), (0, *shifted(axes)), (1, *sizes))
    return views.reshape(windows, starts[0].shape + window_shape(x.shape[1:], axes, sizes))


def _gather_transpose(
    cotangent: Cotangent, operands: Sequence[Any], axes: Axes, sizes: Shape
) -> list[Cotangent | None]:
    x, *starts = operands

    def place(y: Array) -> Array:
        combine = "maximum" if y.dtype == BOOL else "add"
        return scatter(full(x.shape, 0, y.dtype), y, None, starts, axes, combine)

    return [cotangent.placed(place), *[None] * len(starts)]


gather_p = Primitive(
    "gather",
    lambda x, *starts, axes, sizes: _windows_type("gather", x, starts, axes, sizes),
    lambda x, *starts, axes, sizes: _all_windows(x, axes, sizes)[starts],
    kind=Kind.MOVEMENT,
    jvp=lambda primals, tangents, axes, sizes: (
        gather(primals[0], primals[1:], axes, sizes),
        gather(tangents[0], primals[1:], axes, sizes),
    ),
    batch=_gather_batch,
    transpose=_gather_transpose,
)


def _scatter_type(
    x: Type, updates: Type, active: Type, *starts: Type, axes: Axes, combine: str | None, **_: bool
) -> Type:
    if combine not in (None, SET_ONLY, *COMBINERS):
        raise ValueError(f"scatter combines by None or one of {list(COMBINERS)}, got {combine!r}.")
    common_dtype("scatter", [x, updates], NUMBERS if combine in ("add", "mul") else ANY)
    require_axes("scatter", axes, x.ndim)
    fits = updates.ndim == active.ndim + x.ndim
    sizes = _sizes(updates.shape, active.ndim, axes) if fits else (0,) * len(axes)
    windows = _windows_type("scatter", x, starts, axes, sizes)
    if windows != updates or active != Type(starts[0].shape, BOOL):
        raise ShapeError(
            f"scatter needs a window of {x} and a bool for each start, got "
            f"{describe([updates, active])} for starts of {starts[0]}."
        )
    return x


def _scatter_values(
    x: NumpyArray,
    updates: NumpyArray,
    active: NumpyArray,
    *starts: NumpyArray,
    axes: Axes,
    combine: str | None,
    distinct: bool,
) -> NumpyArray:
    result = x.copy()
    windows = _all_windows(result, axes, _sizes(updates.shape, active.ndim, axes))
    # The mask also flattens the index shape, which leaves NumPy only one order to write in.
    index, updates = tuple(start[active] for start in starts), updates[active]
    if combine is None or combine == SET_ONLY:
        windows[index] = updates
        return result
    ufunc: Any = COMBINERS[combine].evaluate
    if distinct:
        windows[index] = ufunc(windows[index], updates)
    else:
        ufunc.at(windows, index, updates)
    return result


def _scatter_batch(
    operands: Sequence[Array], batched: Sequence[bool], axes: Axes, **params: Any
) -> Array:
    x, updates, active, *starts = with_batch_axis(operands, batched)
    if not any(batched[2:]):
        updates = views.move_axis(updates, 0, active.ndim - 1)
        return scatter(x, updates, operands[2], operands[3:], shifted(axes), **params)
    updates = views.reshape(updates, (*active.shape, 1, *updates.shape[active.ndim :]))
    return scatter(x, updates, active, _with_batch_starts(starts), (0, *shifted(axes)), **params)


def _scatter_jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    axes: Axes,
    combine: str | None,
    distinct: bool,
) -> tuple[Array, Array]:
    """Scatter the tangents. Updates that meet in a product or an extremum share the result."""
    places = Places.of(primals, axes, distinct)
    (x, updates), (tx, tu) = primals[:2], tangents[:2]
    result = places.write(x, updates, combine)
    base = zeros(x.type) if tx is None else tx
    if combine == "add":
        return result, base if tu is None else places.write(base, tu, "add")
    if combine is None:
        return result, places.write(base, zeros(updates.type) if tu is None else tu)
    if distinct:
        rule: Any = COMBINERS[combine].jvp
        _, tangent = rule([places.read(x), updates], [None if tx is None else places.read(tx), tu])
        return result, places.write(base, tangent)
    if combine != "mul":
        return result, _extremum_tangent(places, x, updates, result, tx, tu)
    base = base if tx is None else places.write(tx, updates, "mul")
    if tu is not None:
        base = places.write(base, mul(tu, _other_factors(places, x, updates)), "add")
    return result, base


def _extremum_tangent(
    places: Places, x: Array, updates: Array, result: Array, tx: Array | None, tu: Array | None
) -> Array:
    """Tied elements share equally. A NaN is the extremum wherever there is one."""
    kept = bitwise_or(equal(x, result), not_equal(x, x))
    chosen = bitwise_or(equal(updates, places.read(result)), not_equal(updates, updates))
    count = places.write(convert(kept, x.dtype), convert(chosen, x.dtype), "add")
    total = zeros(x.type) if tx is None else select(kept, tx, 0)
    if tu is not None:
        total = places.write(total, select(chosen, tu, 0), "add")
    return div(total, count)


def _other_factors(places: Places, x: Array, updates: Array) -> Array:
    """Return for each update the product of everything else that meets it.

    That is what comes before it times what comes after, each from a `scan` over the windows. With
    no division, it is right to every order, however many factors are zero.
    """
    count, rank = places.active.size, places.active.ndim
    rows = [
        views.reshape(y, (count, *y.shape[rank:])) for y in (updates, places.active, *places.starts)
    ]

    def step(product: Array, update: Array, active: Array, *starts: Array) -> list[Array]:
        place = places._replace(active=active, starts=starts, distinct=True)
        so_far = place.read(product)
        return [place.write(product, mul(so_far, update)), so_far]

    body = build_graph(step, [x.type, *(Type(y.shape[1:], y.dtype) for y in rows)])
    params = {"graph": body, "length": count, "consts": 0, "carries": 1}
    before, after = (
        apply(REGISTRY["scan"], [start, *rows], params | {"reverse": reverse})[1]
        for start, reverse in ((x, False), (full(x.shape, 1, x.dtype), True))
    )
    return views.reshape(mul(before, after), updates.shape)


def _order(shape: Shape) -> Array:
    """Number the windows in the order in which they are written."""
    return views.reshape(views.iota(math.prod(shape), INT64), shape)


def _survivors(places: Places, shape: Shape) -> Array:
    """Return which elements of active windows no later one overwrites, in a shape to broadcast."""
    active, starts, axes, sizes, _ = places
    count, rank = active.size, active.ndim
    table = window_shape((1,) * len(shape), axes, tuple(shape[axis] for axis in axes))
    if math.prod(sizes) == 1 and count * count <= math.prod(table):
        # Comparing every pair of a few starts spares a pass over a large array.
        def pairs(values: Array) -> list[Array]:
            flat = views.reshape(values, (count,))
            return [views.broadcast(flat, (count, count), (axis,)) for axis in (0, 1)]

        tests = [less(*pairs(_order(active.shape))), pairs(active)[1]]
        tests += [equal(*pairs(start)) for start in starts]
        overwritten = reduce_max(functools.reduce(bitwise_and, tests), (1,))
        return views.reshape(bitwise_not(overwritten), active.shape + (1,) * len(shape))
    order = _order(active.shape)
    order = views.broadcast(order, active.shape + window_shape(table, axes, sizes), range(rank))
    return equal(places.read(places.write(full(table, -1, INT64), order)), order)


def _scatter_transpose(
    cotangent: Cotangent, operands: Sequence[Any], axes: Axes, combine: str | None, distinct: bool
) -> list[Cotangent | None]:
    """Gather the cotangent for the updates that survive, and pass on what was not overwritten."""
    places = Places.of(operands, axes, distinct)
    x, updates = operands[:2]
    results: list[Cotangent | None] = [None] * len(operands)
    if isinstance(updates, Type):
        assert combine in (None, "add"), f"scatter by {combine} is not linear in its updates"
        windows = cotangent.moved(places.read)
        if literal(places.active) is not True:
            windows = windows.where(over_windows(places.active, updates.shape))
        if combine is None and not distinct:
            windows = windows.where(views.broadcast_to(_survivors(places, x.shape), updates.shape))
        results[1] = windows

    if isinstance(x, Type) and combine is None:
        value, mask = (
            places.write(y, full(updates.shape, 0, y.dtype))
            for y in (cotangent.value, cotangent.full_mask())
        )
        level = levels.of(mask, None, cotangent.level)
        results[0] = Cotangent(value, mask, cotangent.pending, level)
    elif isinstance(x, Type) and combine == "mul":
        results[0] = cotangent.scaled(
            lambda y: places.write(y, updates, "mul"), keeps_zeros=is_finite(updates)
        )
    elif isinstance(x, Type):
        results[0] = cotangent
    return results


scatter_p = Primitive(
    "scatter",
    _scatter_type,
    _scatter_values,
    kind=Kind.MOVEMENT,
    jvp=_scatter_jvp,
    batch=_scatter_batch,
    transpose=_scatter_transpose,
)
