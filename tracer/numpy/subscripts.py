"""Subscripts: reading `x[key]`, and making an array that differs at `x.at[key]`.

A key is parsed into items, its integers are brought into range, and the result becomes either a
view or the windows of one gather or scatter.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import BOOL, INT64, UINT64
from tracer.core.errors import ConcretizationError, DTypeError, ShapeError, index_error
from tracer.core.graph import NumpyArray, Shape
from tracer.numpy.promotion import SEQUENCES, ArrayLike, converted, operand
from tracer.primitives.fast_path import eager_value
from tracer.primitives.indexing import COMBINERS, over_windows
from tracer.primitives.literals import constant_value
from tracer.primitives.reductions import extremes
from tracer.primitives.views import inverse


class Item(NamedTuple):
    index: Any
    """None, a `range`, an `int`, or an `Array` of integers or booleans."""
    axis: int
    """The first axis that it applies to."""


class Key(NamedTuple):
    items: list[Item]
    """With `...` spelt out, so that they cover every axis."""
    adjacent: bool
    """Whether nothing stands between the integers and arrays, not even an empty `...`."""


def is_mask(index: Any) -> bool:
    return isinstance(index, Array) and index.dtype.kind == "b"


def parse(x: Array, key: Any) -> Key:
    """Check a key against the shape of `x`, and give each of its items an axis."""
    indices = [_index(item) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [i for i, index in enumerate(indices) if index is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError(f"An index may hold one `...`, got {len(ellipses)}.")
    used = sum(map(_axes_used, indices))
    if used > x.ndim:
        raise IndexError(f"Too many indices: {x.type} has {x.ndim} axes, got {used} indices.")
    advanced = [i for i, index in enumerate(indices) if isinstance(index, int | Array)]
    gap = ellipses[0] if ellipses else len(indices)
    indices[gap : gap + 1] = [slice(None)] * (x.ndim - used)

    items, axis = [], 0
    for index in indices:
        if is_mask(index) and index.shape != x.shape[axis : axis + index.ndim]:
            raise IndexError(
                f"A mask must have the shape of the axes that it indexes, got {index.type} at "
                f"axis {axis} of {x.type}."
            )
        items.append(Item(_range(index, x.shape[axis]) if type(index) is slice else index, axis))
        axis += _axes_used(index)
    return Key(items, not advanced or advanced[-1] - advanced[0] < len(advanced))


def mask_positions(mask: Array) -> list[Array]:
    """Return the integer arrays that select what `mask` does."""
    try:
        values = mask.known_value("Indexing by a mask", keeps_gradient=True)
    except ConcretizationError as error:
        cause = str(error).splitlines()[0]
        raise ConcretizationError(
            f"{cause}\nThe number of elements chosen would be unknown. Keep the shape with "
            "`where(mask, x, 0)`, or `x.at[mask].set(scalar)`."
        ) from None
    return [Concrete(positions.astype(INT64)) for positions in np.nonzero(np.atleast_1d(values))]


def integer_array(value: Any, name: str) -> Array:
    """Return an argument that holds indices, as an array."""
    index = _index(value)
    if not isinstance(index, int | Array) or is_mask(index):
        raise IndexError(f"{name} needs integers as indices, got {value!r:.60}.")
    return operand(index)


def _axes_used(index: Any) -> int:
    if index is None or index is Ellipsis:
        return 0
    return int(index.ndim) if is_mask(index) else 1


def _index(item: Any) -> Any:
    """Return one item of a key as None, `...`, an integer, a slice or an array."""
    if item is None or item is Ellipsis or type(item) in (int, slice):
        return item
    try:
        if not isinstance(item, (Array, np.ndarray, np.bool_, bool, *SEQUENCES)):
            return operator.index(item)
        index = operand(item, borrow=True)
        if isinstance(item, SEQUENCES) and index.size == 0:
            return Concrete(np.zeros(index.shape, INT64))
        if index.dtype.kind in "biu":
            return index
    except TypeError:
        pass
    raise IndexError(
        "An index is made of integers, slices, None, `...` and arrays of integers or booleans, "
        f"got {item!r:.60}.\nConvert floats with `.astype(int)`."
    )


def _range(index: slice, size: int) -> range:
    try:
        return range(size)[index]
    except ConcretizationError as error:
        cause = str(error).splitlines()[0]
        raise ConcretizationError(
            f"A slice needs bounds that are known while tracing, but {cause}\n"
            "For a fixed size at a traced start, use `lax.dynamic_slice_in_dim` or "
            "`lax.dynamic_update_slice_in_dim`."
        ) from None


_MODES = {None: "raise", "raise": "raise", "clip": "clip", "fill": "drop", "drop": "drop"}
_MODES["promise_in_bounds"] = "raise"  # A broken promise would corrupt memory.
_LARGEST = 2**63 - 1


class Start(NamedTuple):
    position: Array
    """Where each window begins, as an int64 that is in range whatever the index was."""
    valid: Array | None = None
    """Which indices were in range, if the others are to be dropped and there may be any."""
    known: NumpyArray | None = None
    """The values of `position`, if they are constants."""


def checked_mode(mode: Any) -> str:
    """Return what an index out of range does: "raise", "clip" or "drop"."""
    if not isinstance(mode, str | None) or mode not in _MODES:
        raise ValueError(
            f'`mode` must be None, "raise", "clip", "fill" or "drop", got {mode!r}.\n'
            "Leave it out to have every index checked."
        )
    return _MODES[mode]


def safe_start(
    index: Array, size: int, axis: int, mode: str, *, window: int = 1, wraps: bool = True
) -> Start:
    """Bring `index` into range, as starts of windows in an axis. If it `wraps`, -1 is the last."""
    last = size - window
    if mode == "clip" and last < 0:
        mode = "raise"
    known = constant_value(index)
    if known is not None:
        return _constant_start(index, known, size, last, axis, mode, wraps)

    if index.dtype == UINT64:
        index, wraps = prim.minimum(index, _LARGEST), False
    wraps = wraps and index.dtype.kind == "i"
    position = index = prim.convert(index, INT64)
    if wraps:
        position = prim.select(prim.less(index, 0), prim.add(index, size), index)
    if mode == "clip":
        return Start(prim.minimum(prim.maximum(position, 0), last))
    # As an unsigned number a negative is huge, so one comparison tests both ends.
    bad = prim.less_equal(last + 1, prim.bitcast(position, UINT64))
    position = prim.select(bad, 0, position)
    if mode == "drop":
        return Start(position, prim.bitwise_not(bad))
    prim.check(bad, index, index_error, size, axis)
    return Start(position)


def _constant_start(
    index: Array, known: NumpyArray, size: int, last: int, axis: int, mode: str, wraps: bool
) -> Start:
    """Do the work of `safe_start` now, for an index whose values are `known`."""
    if known.size == 0 or (int(known.min()) >= 0 and int(known.max()) <= last):
        return Start(prim.convert(index, INT64), None, known)
    position = (np.minimum(known, _LARGEST) if known.dtype == UINT64 else known).astype(INT64)
    if wraps:
        position = position + size * (position < 0)
    bad = np.asarray((position < 0) | (position > last), BOOL)
    if mode == "raise" and bad.any():
        raise index_error(int(known[bad].max()), size, axis)
    position = np.asarray(np.clip(position, 0, max(last, 0)))
    valid = Concrete(np.asarray(~bad)) if mode == "drop" and bad.any() else None
    return Start(Concrete(position), valid, position)


class Selection(NamedTuple):
    """The elements that a key names, as windows.

    The index shape is that of the key's arrays, followed by an axis for each strided slice. Other
    slices are windows, and an axis that is taken whole has no start.
    """

    axes: list[int]
    starts: list[Array]
    sizes: list[int]
    valid: Array | None
    """Which windows are in range, if some are to be dropped."""
    distinct: bool
    windows: Shape
    """The shape of the windows, as gather and scatter have it."""
    order: list[int]
    """The permutation of their axes that puts the elements in the order of `x[key]`."""
    shape: Shape
    """The shape of `x[key]`."""

    def from_windows(self, windows: Array) -> Array:
        return prim.reshape(prim.transpose(windows, self.order), self.shape)

    def to_windows(self, values: Array) -> Array:
        ordered = prim.reshape(values, [self.windows[axis] for axis in self.order])
        return prim.transpose(ordered, inverse(self.order))

    def read(self, x: Array, fill_value: ArrayLike) -> Array:
        """Return the elements of `x`, with `fill_value` for the windows that are dropped."""
        if x.size == 0 or 0 in self.windows:
            windows = prim.full(self.windows, 0, x.dtype)
        elif self.axes:
            windows = prim.gather(x, self.starts, self.axes, self.sizes)
        else:
            windows = prim.reshape(x, self.windows)
        if self.valid is not None:
            valid = over_windows(self.valid, self.windows)
            windows = prim.select(valid, windows, _filler(x, fill_value))
        return self.from_windows(windows).with_weak(x.weak)

    def write(self, x: Array, values: Array, method: str, is_unique: bool) -> Array:
        """Return `x` after the method of `x.at[...]` that has this name."""
        updates, combine = self.to_windows(values), _combiner(method, x)
        if x.size == 0 or updates.size == 0:
            return x
        if not self.axes:
            return _combined(x, prim.reshape(updates, x.shape), combine).with_weak(x.weak)
        distinct = self.distinct or is_unique
        return prim.scatter(x, updates, self.valid, self.starts, self.axes, combine, distinct)


def select_elements(x: Array, key: Key, mode: str, *, for_update: bool = False) -> Selection:
    """Return the windows that hold the elements of `x[key]`, and how to put those in order."""
    arrays, index_shape = _index_arrays(x, key, mode)
    found = {axis: safe_start(index, x.shape[axis], axis, mode) for axis, index in arrays.items()}
    distinct = for_update and _are_distinct(list(found.values()), index_shape)
    strided = [item for item in key.items if isinstance(item.index, range) and _skips(item.index)]
    grid = index_shape + tuple(len(item.index) for item in strided)

    def on_grid(values: Array) -> Array:
        return prim.broadcast(values, grid, range(len(index_shape) - values.ndim, len(index_shape)))

    starts = {axis: on_grid(start.position) for axis, start in found.items()}
    window = [1] * x.ndim
    shape: list[int] = []
    order: list[int] = []
    place = None if key.adjacent else (0, 0)
    next_stride = len(index_shape)
    for index, axis in key.items:
        if index is None:
            shape.append(1)
        elif not isinstance(index, range):
            place = place or (len(shape), len(order))
        elif _skips(index):
            steps = prim.add(prim.mul(prim.iota(len(index), INT64), index.step), index.start)
            starts[axis] = prim.broadcast(steps, grid, (next_stride,))
            shape.append(len(index))
            order.append(next_stride)
            next_stride += 1
        else:
            window[axis] = len(index)
            if len(index) < x.shape[axis]:
                starts[axis] = prim.full(grid, index.start if index else 0, INT64)
            shape.append(len(index))
            order.append(len(grid) + axis)

    # The arrays' axes stand where the arrays do in the key, or first if those are apart.
    in_shape, in_order = place or (0, 0)
    shape[in_shape:in_shape] = index_shape
    order[in_order:in_order] = range(len(index_shape))
    moves = order != sorted(order)
    order += [axis for axis in range(len(grid) + x.ndim) if axis not in order]  # all of size 1
    tests = [on_grid(start.valid) for start in found.values() if start.valid is not None]
    axes = sorted(starts)
    return Selection(
        axes,
        [starts[axis] for axis in axes],
        [window[axis] for axis in axes],
        functools.reduce(prim.bitwise_and, tests) if tests else None,
        distinct,
        (*grid, *window),
        order if moves else sorted(order),
        tuple(shape),
    )


def _skips(index: range) -> bool:
    return len(index) > 1 and index.step != 1


def _index_arrays(x: Array, key: Key, mode: str) -> tuple[dict[int, Array], Shape]:
    """Return the integer array of each axis that has one, and their broadcast shape."""
    arrays: dict[int, Array] = {}
    shapes = []
    for index, axis in key.items:
        if is_mask(index):
            positions = mask_positions(index)
            arrays.update(enumerate(positions[: index.ndim], axis))
            shapes.append(positions[0].shape)
        elif isinstance(index, Array):
            arrays[axis] = index
            shapes.append(index.shape)
        elif isinstance(index, int):
            size = x.shape[axis]
            if mode == "raise" and not -size <= index < size:
                raise index_error(index, size, axis)
            arrays[axis] = operand(min(max(index, -size - 1), size))
    try:
        shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes[0]
    except ValueError:
        raise IndexError(
            f"The arrays of an index must broadcast together, got the shapes {shapes}.\n"
            "For every combination of them, add axes, as in `x[i[:, None], j]`."
        ) from None
    if 0 in shape:  # An array that broadcasts to nothing names no element, in range or not.
        arrays |= {axis: prim.full(shape, 0, INT64) for axis in arrays if arrays[axis].ndim}
    return arrays, shape


def _are_distinct(starts: list[Start], shape: Shape) -> bool:
    """Return whether the constant ones among `starts` are enough to tell all the windows apart."""
    count = math.prod(shape)
    known = [np.broadcast_to(s.known, shape).ravel() for s in starts if s.known is not None]
    if count <= 1 or not known:
        return count <= 1
    ordered = np.stack(known)[:, np.lexsort(known)]
    return bool((ordered[:, 1:] != ordered[:, :-1]).any(axis=0).all())


_BASIC = frozenset({int, slice, type(None), type(...)})


def getitem(x: Array, key: Any) -> Array:
    """Return `x[key]`, as in NumPy."""
    if (values := eager_value(x)) is not None:
        try:
            plain = tuple(map(_plain, key)) if type(key) is tuple else _plain(key)
            return Concrete(np.asarray(values[plain]), x.weak)
        except (IndexError, OverflowError):
            pass  # The long way has the better message.
    return get(x, key)


def _plain(item: Any) -> Any:
    """Return an item of a key for NumPy, or raise. It would take a huge uint64 for a negative."""
    if type(item) is Concrete:
        item = item.value
    if type(item) in _BASIC or (type(item) is np.ndarray and item.dtype != UINT64):
        return item
    raise IndexError


def get(x: Array, key: Any, mode: str | None = None, fill_value: ArrayLike = None) -> Array:
    """Return `x[key]`, with a choice of what an index out of range does."""
    mode, parsed = checked_mode(mode), parse(x, key)
    if fill_value is not None and mode != "drop":
        raise ValueError('`fill_value` is used only with `mode="fill"`.\nPass that as well.')
    fixed = (range, type(None), int) if mode == "raise" else (range, type(None))
    if all(isinstance(item.index, fixed) for item in parsed.items):
        return _view(x, parsed)
    return select_elements(x, parsed, mode).read(x, fill_value)


def _view(x: Array, key: Key) -> Array:
    """Return a key of fixed integers, slices and None, as at most one slice and one reshape."""
    ranges: list[range] = []
    shape: list[int] = []
    for index, axis in key.items:
        if isinstance(index, int):
            size = x.shape[axis]
            if not -size <= index < size:
                raise index_error(index, size, axis)
            ranges.append(range(index % size, index % size + 1))
        elif index is None:
            shape.append(1)
        else:
            ranges.append(index)
            shape.append(len(index))
    starts, steps = [chosen.start for chosen in ranges], [chosen.step for chosen in ranges]
    return prim.reshape(prim.slice(x, starts, list(map(len, ranges)), steps), shape)


def _filler(x: Array, fill_value: ArrayLike) -> Array:
    """Return the fill value: by default NaN, or the dtype's value that is farthest from zero."""
    if fill_value is None:
        least, greatest = extremes(x.dtype)
        fill_value = {"f": math.nan, "c": math.nan, "i": least}.get(x.dtype.kind, greatest)
    filler = converted(fill_value, x.dtype)
    if filler.ndim:
        raise ShapeError(f"`fill_value` must be a scalar, got {filler.type}.")
    return filler


def slice_along(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    """Return `x[start:stop]` along a non-negative `axis`."""
    return index_along(x, axis, slice(start, stop))


def index_along(x: Array, axis: int, index: Any) -> Array:
    """Return `x[index]` along a non-negative `axis`."""
    return getitem(x, (slice(None),) * axis + (index,))


def setitem(x: Array, key: Any, value: Any) -> NoReturn:
    raise TypeError(
        f"Arrays are immutable, so an item of {x.type} cannot be assigned.\n"
        "Write `x = x.at[i].set(value)` for `x[i] = value`, and `x = x.at[i].add(value)` for `+=`."
    )


_COMBINE = {
    "set": None,
    "add": "add",
    "subtract": "add",
    "multiply": "mul",
    "min": "minimum",
    "max": "maximum",
}
_ON_BOOLEANS = {"add": "maximum", "mul": "minimum"}


class At:
    """What `x.at` gives: index it to name some elements of `x`."""

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> "Elements":
        return Elements(self._array, key)

    def __call__(self, *args: Any) -> NoReturn:
        raise TypeError(
            "`x.at` takes an index in brackets, and then a method.\n"
            "Write `x = x.at[i].set(value)`, or `.add(value)`."
        )

    __setitem__ = __call__

    # Without this, Python would iterate by indexing, and never stop.
    __iter__ = None


class Elements:
    """The elements `x[key]`. Each update gives a new array, of the shape and dtype of `x`.

    Every occurrence of a repeated index takes part, and in `set` the last one wins. An index out of
    range raises an `IndexError`, unless `mode` is "clip", to use the nearest element, or "fill" or
    "drop", which both read `fill_value` and write nothing. `unique_indices` promises that no index
    repeats, which makes gradients cheaper; `indices_are_sorted` is a promise that gains nothing.
    """

    __slots__ = ("_array", "_key")

    def __init__(self, array: Array, key: Any) -> None:
        self._array = array
        self._key = key

    def get(
        self,
        *,
        mode: str | None = None,
        fill_value: ArrayLike = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        """Return the elements, with a choice of what an index out of range does."""
        return get(self._array, self._key, mode, fill_value)

    def _update(
        self,
        name: str,
        values: ArrayLike,
        *,
        mode: str | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
    ) -> Array:
        """Return the array with the elements replaced by `values`, or combined with them."""
        x, mode = self._array, checked_mode(mode)
        key, updates = parse(x, self._key), as_updates(name, x, values)
        if (mask := _unknown_mask(x, key, updates)) is not None:
            combined = _combined(x, updates, _combiner(name, x))
            return prim.select(mask, combined, x).with_weak(x.weak)
        chosen = select_elements(x, key, mode, for_update=True)
        return chosen.write(x, _fitted(name, updates, chosen.shape), name, unique_indices)

    set = functools.partialmethod(_update, "set")
    add = functools.partialmethod(_update, "add")
    subtract = functools.partialmethod(_update, "subtract")
    mul = multiply = functools.partialmethod(_update, "multiply")
    min = functools.partialmethod(_update, "min")
    max = functools.partialmethod(_update, "max")

    def divide(self, values: ArrayLike, **options: Any) -> Array:
        """Divide the elements by `values`. The result is inexact, whatever `x` is."""
        return self._array / self._products(values, options)

    def power(self, values: ArrayLike, **options: Any) -> Array:
        """Raise the elements to the powers `values`."""
        return self._array ** self._products(values, options)

    def _products(self, values: ArrayLike, options: dict[str, Any]) -> Array:
        ones = prim.full(self._array.shape, 1, self._array.dtype).with_weak(self._array.weak)
        return Elements(ones, self._key)._update("multiply", values, **options)

    def apply(self, func: Callable[[Array], Array], **options: Any) -> Array:
        """Apply an elementwise function to each element, as often as its index occurs."""
        x = self._array
        counts = Elements(prim.full(x.shape, 0, INT64), self._key)._update("add", 1, **options)

        def again(state: tuple[Array, Array]) -> tuple[Array, Array]:
            y, left = state
            return prim.select(left > 0, as_updates("apply", x, func(y)), y), left - 1

        def goes_on(state: tuple[Array, Array]) -> Array:
            return prim.reduce_max(state[1] > 0, range(x.ndim))

        result: Array = builders.while_loop(goes_on, again, (x, counts))[0] if x.size else x
        return result


def as_updates(name: str, x: Array, values: ArrayLike) -> Array:
    given = operand(values)
    kinds = {"b": "b", "f": "biuf", "c": "biufc"}.get(x.dtype.kind, "biu")
    kinds += "iuf" if name == "set" else ""
    if given.dtype.kind not in kinds:
        raise DTypeError(
            f"`.at[].{name}` keeps the dtype of {x.type}, which cannot hold {given.type}.\n"
            "Convert one of them with `.astype`."
        )
    updates = converted(values if isinstance(values, int | list | tuple) else given, x.dtype)
    return prim.neg(updates) if name == "subtract" else updates


def _combiner(method: str, x: Array) -> str | None:
    combine = _COMBINE[method]
    return _ON_BOOLEANS.get(combine, combine) if combine and x.dtype.kind == "b" else combine


def _combined(x: Array, updates: Array, combine: str | None) -> Array:
    return updates if combine is None else COMBINERS[combine](x, updates)


def _fitted(name: str, updates: Array, shape: Shape) -> Array:
    """Broadcast as an assignment does, which allows spare leading axes of size 1."""
    spare = max(updates.ndim - len(shape), 0)
    target = (1,) * spare + shape
    sizes = zip(reversed(updates.shape), reversed(target), strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(
            f"`.at[].{name}` needs values that broadcast to the shape {shape} of the chosen "
            f"elements, got {updates.type}."
        )
    return prim.broadcast_to(prim.reshape(updates, updates.shape[spare:]), shape)


def _unknown_mask(x: Array, key: Key, updates: Array) -> Array | None:
    """Return the key as a mask of all of `x`, if the host lacks it and need not count it."""
    partial = [
        (index, axis)
        for index, axis in key.items
        if not (isinstance(index, range) and index == range(x.shape[axis]))
    ]
    if len(partial) != 1:
        return None
    ((mask, axis),) = partial
    if not is_mask(mask) or isinstance(mask, Concrete):
        return None
    after = x.shape[axis + mask.ndim :]
    if updates.ndim > len(after) or np.broadcast_shapes(updates.shape, after) != after:
        return None
    return prim.broadcast(mask, x.shape, range(axis, axis + mask.ndim))
