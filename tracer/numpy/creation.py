"""Array creation. A regular array is a broadcast or an `iota`, which compiled code never stores."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.devices import Device, dlpack_gpu, is_foreign_gpu_array
from tracer.core.dtypes import INT64, DType, is_inexact
from tracer.core.errors import ShapeError
from tracer.core.tracing import current_trace, to_array
from tracer.jit.placement import device_put
from tracer.numpy.arguments import (
    ShapeLike,
    checked_axes,
    checked_shape,
    integers,
    refuse,
    require_axes,
    require_choice,
    vector,
)
from tracer.numpy.elementwise import add, divide, floor, log10, multiply, power, sign, subtract
from tracer.numpy.logic import where
from tracer.numpy.manipulation import broadcast_arrays, moveaxis, ravel, stack, with_axes
from tracer.numpy.promotion import (
    SEQUENCES,
    ArrayLike,
    cast,
    converted,
    from_nested,
    operand,
    owned,
    promote,
)
from tracer.primitives.fast_path import at_once
from tracer.primitives.type_rules import ANY
from tracer.primitives.views import positions

__all__ = [
    "arange",
    "array",
    "asanyarray",
    "asarray",
    "ascontiguousarray",
    "copy",
    "diag",
    "diagflat",
    "diagonal",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "frombuffer",
    "fromfunction",
    "full",
    "full_like",
    "geomspace",
    "identity",
    "indices",
    "linspace",
    "logspace",
    "meshgrid",
    "mgrid",
    "ogrid",
    "ones",
    "ones_like",
    "tri",
    "tril",
    "triu",
    "vander",
    "zeros",
    "zeros_like",
]  # fmt: skip


DeviceLike: TypeAlias = Device | str | None


def on_device(x: Array, device: DeviceLike) -> Array:
    """Return `x` on `device`, or where it is if that is None."""
    return x if device is None else device_put(x, device)


def array(
    object: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    *,
    device: DeviceLike = None,
) -> Array:
    """Return an array from numbers, arrays, or nested lists of them, traced or not.

    No `order` can be told from another, since the layout of an array is never seen.
    """
    require_choice("array", "order", order, (None, "K", "A", "C", "F"))
    x = _to_array(object, None if dtype is None else dtypes.canonical(dtype))
    x = on_device(with_axes(x, ndmin) if ndmin else x, device)
    if copy is False and not (
        isinstance(object, Array) and (object.dtype, object.device) == (x.dtype, x.device)
    ):
        raise ValueError(
            f"An immutable {x.type} cannot share the memory of this {type(object).__name__}.\n"
            "Leave out `copy=False`."
        )
    return owned(x) if copy and x is object else x


def _default_like(dtype: DType) -> DType:
    """Return the dtype that a weak array gets once it is made for its own sake."""
    return dtypes.canonical({"f": float, "c": complex}.get(dtype.kind, dtype))


def _to_array(value: Any, dtype: DType | None) -> Array:
    """Convert whatever `array` takes. Lists give arrays that are not weak."""
    if isinstance(value, Array):
        value = value.with_weak(value.weak)  # A `NumpyTracer` gives its present value.
    elif isinstance(value, np.matrix):
        value = np.asarray(value)
    elif isinstance(value, SEQUENCES):
        x = from_nested(value, dtype)
        return cast(x, _default_like(x.dtype) if x.weak else x.dtype)
    if type(value) in (float, complex) and dtype is None:
        return Concrete(np.array(value, dtypes.canonical(type(value))), weak=True)
    if isinstance(value, int | float) and dtype is not None:
        return Concrete(np.array(value, dtype))
    if not isinstance(value, Array | np.ndarray | np.generic) and hasattr(value, "__array__"):
        value = value if is_foreign_gpu_array(value) else np.asarray(value)
    if type(value) is np.ndarray and dtype is not None and value.dtype.kind in "biuf":
        value = value.astype(dtype, copy=False)  # which also admits float16
    return to_array(value) if dtype is None else converted(to_array(value), dtype)


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: DeviceLike = None,
) -> Array:
    """Do as `array` does, but return an `Array` that needs no change as it is."""
    return array(a, dtype, copy, order, device=device)


def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    """Do as `asarray` does, and give the result at least one axis."""
    return array(a, dtype, None, ndmin=1)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """Return a copy of another library's array, by default on the device where that lies."""
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"from_dlpack needs an array with `__dlpack__`, got {type(x).__name__}.")
    source = x if isinstance(x, Array) or dlpack_gpu(x) else np.from_dlpack(x)
    return array(source, copy=copy, device=device)


def copy(a: ArrayLike) -> Array:
    """Return the values of `a` under a handle of their own, which outlives the donation of `a`."""
    return array(a)


def _float_by_default(dtype: Any) -> DType:
    return dtypes.DEFAULT_FLOAT if dtype is None else dtypes.canonical(dtype)


def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Return an array of `shape` filled with `fill_value`, which is broadcast."""
    filled = prim.broadcast_to(array(fill_value, dtype), checked_shape("full", shape))
    return on_device(filled, device)


def zeros(shape: ShapeLike, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Return an array of zeros."""
    return on_device(prim.full(checked_shape("zeros", shape), 0, _float_by_default(dtype)), device)


def ones(shape: ShapeLike, dtype: Any = None, *, device: DeviceLike = None) -> Array:
    """Return an array of ones."""
    return on_device(prim.full(checked_shape("ones", shape), 1, _float_by_default(dtype)), device)


@at_once(lambda a, fill_value: np.full_like(a, fill_value), 2)
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: Any = None,
    *,
    shape: ShapeLike | None = None,
    device: DeviceLike = None,
) -> Array:
    """Fill an array that has the shape, dtype and device of `a`, unless those are given."""
    x = operand(a, borrow=True)
    shape = x.shape if shape is None else shape
    filled = full(shape, fill_value, x.dtype if dtype is None else dtype)
    if device is None and current_trace() is None:
        device = x.placement
    return on_device(filled, device).with_weak(x.weak and dtype is None)


@at_once(lambda a: np.zeros(a.shape, a.dtype), kinds=ANY)
def zeros_like(
    a: ArrayLike, dtype: Any = None, *, shape: ShapeLike | None = None, device: DeviceLike = None
) -> Array:
    """Return zeros with the shape and dtype of `a`."""
    return full_like(a, 0, dtype, shape=shape, device=device)


@at_once(lambda a: np.ones(a.shape, a.dtype), kinds=ANY)
def ones_like(
    a: ArrayLike, dtype: Any = None, *, shape: ShapeLike | None = None, device: DeviceLike = None
) -> Array:
    """Return ones with the shape and dtype of `a`."""
    return full_like(a, 1, dtype, shape=shape, device=device)


# An array that cannot be written to gains nothing from being left unset.
empty, empty_like = zeros, zeros_like
asanyarray = asarray


def _diagonal_grid(name: str, rows: int, columns: int | None, k: int) -> tuple[Array, Array]:
    """Return each element's column, and the column where diagonal `k` crosses its row."""
    shape = checked_shape(name, (rows, rows if columns is None else columns))
    row, offset = positions(shape, 0), max(-shape[0], min(operator.index(k), shape[1]))
    return positions(shape, 1), prim.add(row, offset) if offset else row


@at_once(lambda N, M=None, k=0, dtype=None: np.eye(N, M, k, dtype), 0)
def eye(
    N: int, M: int | None = None, k: int = 0, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Return an `N` by `M` matrix with ones on diagonal `k`."""
    matrix = cast(prim.equal(*_diagonal_grid("eye", N, M, k)), _float_by_default(dtype))
    return on_device(matrix, device)


def identity(n: int, dtype: Any = None) -> Array:
    """Return the identity matrix."""
    return eye(n, dtype=dtype)


@at_once(lambda N: np.tri(checked_shape("tri", (N,))[0]), 0)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Array:
    """Return an `N` by `M` matrix with ones on and below diagonal `k`."""
    return cast(prim.less_equal(*_diagonal_grid("tri", N, M, k)), _float_by_default(dtype))


@at_once(lambda start, stop=None, step=None: np.arange(start, stop, step), 0)
def arange(
    start: Any, stop: Any = None, step: Any = None, dtype: Any = None, *, device: DeviceLike = None
) -> Array:
    """Return values from `start` up to but without `stop`, `step` apart. These fix a shape."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = bounds = [
        operand(bound).known_value("a bound of `arange`").item()
        for bound in (start, stop, 1 if step is None else step)
    ]
    if step == 0 or not all(map(math.isfinite, bounds)):
        raise ValueError(f"arange needs finite bounds and a step other than 0, got {bounds}.")
    integral = all(isinstance(bound, int) for bound in bounds)
    steps = -((start - stop) // step) if integral else math.ceil((stop - start) / step)
    (size,) = checked_shape("arange", max(0, steps))
    target = dtypes.INT64 if integral and dtype is None else _float_by_default(dtype)

    # As in NumPy, the spacing is that of the first two values once they have the dtype.
    ends = [start, start + step if size > 1 else start + 1]
    if is_inexact(target):
        first, second = np.array(ends, target)
        values, spacing = prim.iota(size, target), (second - first).item()
    else:  # Arithmetic that wraps serves every integer dtype.
        first, second = np.array([int(end) % 2**64 for end in ends], np.uint64).view(np.int64)
        values, spacing = prim.iota(size, dtypes.INT64), np.diff([first, second]).item()
    if size > 1 and spacing != 1:
        values = prim.mul(values, spacing)
    return on_device(cast(prim.add(values, first.item()) if first else values, target), device)


@at_once(lambda start, stop, num=50: np.linspace(start, stop, num), 0)
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: DeviceLike = None,
) -> Any:
    """Return `num` evenly spaced values from `start` to `stop`, and with `retstep` the step."""
    (num,) = checked_shape("linspace", num)
    first, last = broadcast_arrays(*promote(start, stop, inexact=True))
    intervals = num - 1 if endpoint else num
    step = divide(subtract(last, first), max(intervals, 1))
    index = positions((num, *first.shape), 0)
    values = add(multiply(index, step), first)
    if endpoint and num > 1:
        values = where(prim.equal(index, intervals), last, values)

    own = _default_like(first.dtype) if first.weak else first.dtype
    target = own if dtype is None else dtypes.canonical(dtype)
    values = moveaxis(cast(floor(values) if target.kind in "iu" else values, target), 0, axis)
    values = on_device(values, device)
    if retstep:
        return values, step if intervals > 0 else full_like(step, math.nan)
    return values


def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Array]:
    """Return coordinate arrays from coordinate vectors; "xy" indexing swaps the first two axes."""
    require_choice("meshgrid", "indexing", indexing, ("xy", "ij"))
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    grids = [
        prim.reshape(x, tuple(x.size if other == axis else 1 for other in range(len(xi))))
        for x, axis in zip(map(operand, xi), axes, strict=True)
    ]
    return grids if sparse else broadcast_arrays(*grids)


def _finished(values: Array, dtype: Any, axis: int, bound: Array) -> Array:
    if dtype is None:
        dtype = _default_like(bound.dtype) if bound.weak else bound.dtype
    return moveaxis(cast(values, dtypes.canonical(dtype)), 0, axis)


@at_once(lambda start, stop, num=50: np.logspace(start, stop, num), 0)
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """Return `base` to `num` evenly spaced powers from `start` to `stop`."""
    first, last, bases = broadcast_arrays(*promote(start, stop, base, inexact=True))
    exponents = linspace(first, last, num, endpoint, dtype=first.dtype)
    return _finished(power(bases, exponents), dtype, axis, first)


@at_once(lambda start, stop, num=50: np.geomspace(start, stop, num), 0)
def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
) -> Array:
    """Return `num` values from `start` to `stop`, each the same multiple of the one before."""
    first, last = broadcast_arrays(*promote(start, stop, inexact=True))
    has_zero = (first == 0) | (last == 0)
    refuse(has_zero, has_zero, "geomspace needs bounds other than 0.")
    turn = sign(first)
    # Powers of 10 come out exact in that base.
    values = logspace(log10(first / turn), log10(last / turn), num, endpoint, dtype=first.dtype)
    index = positions(values.shape, 0)
    values = where((index == num - 1) & endpoint, last, values * turn)
    return _finished(where(index == 0, first, values), dtype, axis, first)


@at_once(lambda dimensions: np.indices(dimensions), 0)
def indices(dimensions: Sequence[int], dtype: Any = int, sparse: bool = False) -> Any:
    """Return, for each axis of a shape, every element's index along it."""
    shape = checked_shape("indices", dimensions)
    grids = meshgrid(*[arange(size, dtype=dtype) for size in shape], sparse=sparse, indexing="ij")
    return tuple(grids) if sparse else array(grids, dtype)


def fromfunction(
    function: Callable[..., Any], shape: Sequence[int], *, dtype: Any = float, **kwargs: Any
) -> Any:
    """Return what `function` gives for the arrays of `indices(shape)`."""
    return function(*indices(shape, dtype), **kwargs)


def _lower_mask(name: str, x: Array, k: int) -> Array:
    require_axes(name, x, 1)
    return tri(x.shape[-min(x.ndim, 2)], x.shape[-1], k, bool)


def _zero_like(x: Array) -> Array:
    return prim.full((), 0, x.dtype).with_weak(x.weak)


@at_once(np.tril, kinds=ANY)
def tril(m: ArrayLike, k: int = 0) -> Array:
    """Return each matrix of `m` with zeros above diagonal `k`. A vector is each row of a square."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("tril", x, k), x, _zero_like(x))


@at_once(np.triu, kinds=ANY)
def triu(m: ArrayLike, k: int = 0) -> Array:
    """Return each matrix of `m` with zeros below diagonal `k`. A vector is each row of a square."""
    x = operand(m, borrow=True)
    return prim.select(_lower_mask("triu", x, k - 1), _zero_like(x), x)


@at_once(lambda a, *args, **options: a.diagonal(*args, **options).copy(), kinds=ANY)
def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Return a diagonal of the matrices that two axes span, as the last axis of the result."""
    x, (offset,) = operand(a, borrow=True), integers(offset)
    require_axes("diagonal", x, 2)
    axes = checked_axes("diagonal", (axis1, axis2), x.ndim)
    corner = dict(sorted(zip(axes, (max(-offset, 0), max(offset, 0)), strict=True)))
    length = max(0, min(x.shape[axis] - start for axis, start in corner.items()))
    # Starts that count up are index arithmetic to the compiler, so this is a strided read.
    starts = [prim.add(prim.iota(length, INT64), start) for start in corner.values()]
    others = [size for axis, size in enumerate(x.shape) if axis not in axes]
    elements = prim.reshape(prim.gather(x, starts, list(corner), (1, 1)), (length, *others))
    return prim.move_axis(elements, 0, len(others))


@at_once(np.diag, kinds=ANY)
def diag(v: ArrayLike, k: int = 0) -> Array:
    """Return diagonal `k` of a matrix, or the matrix that has a vector as its diagonal `k`."""
    x = operand(v, borrow=True)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, got {x.type}.\nSee `diagonal`.")
    by_column = prim.pad(x, (max(k, 0),), (max(-k, 0),))
    return prim.select(eye(by_column.size, k=k, dtype=bool), by_column, _zero_like(x))


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """Return the matrix that has the flattened `v` as its diagonal `k`."""
    return diag(ravel(v), k)


@at_once(lambda x, *args, **options: np.vander(x, *args, **options).astype(x.dtype, copy=False))
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """Return a vector's powers as `N` columns, from the highest down unless `increasing`."""
    base = vector("vander", x)
    if not is_inexact(base.dtype):
        base = cast(base, np.promote_types(base.dtype, INT64), base.weak)
    shape = checked_shape("vander", (base.size, base.size if N is None else N))
    exponents = prim.iota(shape[1], INT64)
    if not increasing:
        exponents = prim.sub(shape[1] - 1, exponents)
    powers = prim.full(shape, 1, base.dtype).with_weak(base.weak)
    for bit in range((shape[1] - 1).bit_length()):
        base = prim.mul(base, base) if bit else prim.reshape(base, (shape[0], 1))
        is_set = prim.not_equal(prim.bitwise_and(exponents, 1 << bit), 0)
        powers = prim.select(is_set, prim.mul(powers, base), powers)
    return powers


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> Array:
    """Return a copy of the elements whose bytes lie in `buffer`."""
    return array(np.frombuffer(buffer, dtype, count, offset))


class _Grid:
    """Indexing this with slices gives their coordinates. A step of `5j` asks for five points."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        def line(part: slice) -> Array:
            start = 0 if part.start is None else part.start
            if isinstance(part.step, complex):
                points: Array = linspace(start, part.stop, int(abs(part.step)))
                return points
            return arange(start, part.stop, part.step)

        if isinstance(key, slice):
            return line(key)
        grids = meshgrid(*promote(*map(line, key)), sparse=self.sparse, indexing="ij")
        return tuple(grids) if self.sparse else stack(grids)


mgrid, ogrid = _Grid(False), _Grid(True)
