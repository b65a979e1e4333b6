"""Data types: their names, limits and conversions, and the Array API's inspection functions."""

import builtins
import sys
import warnings
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.devices import CPU, Device
from tracer.core.dtypes import DType
from tracer.core.errors import DTypeError, ShapeError, user_location
from tracer.jit.placement import device_put, devices
from tracer.numpy.creation import DeviceLike, array, on_device
from tracer.numpy.promotion import ArrayLike, cast, operand

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "astype",
    "bool",
    "bool_",
    "can_cast",
    "cdouble",
    "complex64",
    "complex128",
    "complex_",
    "csingle",
    "double",
    "finfo",
    "float32",
    "float64",
    "float_",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_",
    "intp",
    "isdtype",
    "promote_types",
    "result_type",
    "single",
    "uint",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]  # fmt: skip


_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True, eq=False)
class ScalarType:
    """Stands for a dtype wherever NumPy takes one. Calling it converts, traced values too."""

    dtype: DType

    def __call__(self, value: ArrayLike) -> Array:
        return array(value, self.dtype)

    def __eq__(self, other: object) -> builtins.bool:
        if isinstance(other, np.dtype):
            return other == self.dtype
        return other is self or other is self.dtype.type

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> str:
        return self.dtype.name

    def __repr__(self) -> str:
        return f"tracer.numpy.{self.dtype}"


bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float32, float64 = map(
    ScalarType, dtypes.REAL
)
csingle = complex64 = ScalarType(dtypes.COMPLEX64)
cdouble = complex_ = complex128 = ScalarType(dtypes.COMPLEX128)
float_, uint = float64, uint64
bool, double, int_, intp, single = bool_, float64, int64, int64, float32


def astype(
    x: ArrayLike, dtype: Any, *, copy: builtins.bool = True, device: DeviceLike = None
) -> Array:
    """Return `x` converted to `dtype`. Arrays are immutable, so `copy` makes no difference."""
    values, target = operand(x), dtypes.canonical(dtype)
    if values.dtype.kind == "c" and target.kind not in "bc":
        fault = "Converting complex values to real ones drops their imaginary parts.\nTake `.real`."
        warnings.warn_explicit(fault, np.exceptions.ComplexWarning, *user_location()[:2])
        values = prim.real(values)
    return on_device(cast(values, target), device)


def view(x: Array, dtype: Any) -> Array:
    """Return the bytes of `x`, read as another dtype. Another width resizes the last axis."""
    target = dtypes.canonical(dtype)
    old, new = x.dtype.itemsize, target.itemsize
    if dtypes.BOOL in (target, x.dtype):
        raise DTypeError(
            f"view needs two numeric dtypes, got {x.dtype} and {target}.\n"
            "Use `astype` to convert values."
        )
    if old != new and (not x.ndim or x.shape[-1] * old % new):
        raise ShapeError(f"view needs a last axis whose bytes make whole {target}, got {x.type}.")
    if old == new and "c" not in (x.dtype.kind, target.kind):
        return prim.bitcast(x, target).with_weak(False)
    shape = (*x.shape[:-1], x.shape[-1] * old // new) if x.ndim else ()
    if x.dtype.kind == "c":
        x = prim.concatenate([prim.reshape(part, (x.size, 1)) for part in prim.parts_of(x)], 1)
    reals = _regrouped(prim.reshape(x, (x.size,)), dtypes.real_of(target))
    if target.kind == "c":
        reals = prim.make_complex(reals[::2], reals[1::2])
    return prim.reshape(reals, shape).with_weak(False)


def _regrouped(x: Array, target: DType) -> Array:
    """Return a real vector's bytes as a vector of another dtype, on a little-endian machine."""
    if target == x.dtype:
        return x
    old, new = (np.dtype(f"u{dtype.itemsize}") for dtype in (x.dtype, target))
    narrow, wide = sorted((old, new), key=lambda dtype: dtype.itemsize)
    count, bits = wide.itemsize // narrow.itemsize, prim.bitcast(x, old)
    shifts = prim.iota(count, wide) * (8 * narrow.itemsize)
    if old == wide:
        pieces = prim.convert(bits[:, None] >> shifts, new)
        return prim.bitcast(prim.reshape(pieces, (pieces.size,)), target)
    pieces = prim.convert(prim.reshape(bits, (len(x) // count, count)), new)
    return prim.bitcast(prim.reduce_sum(pieces << shifts, (1,)), target)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype in which these arrays, numbers and dtypes meet."""

    def type_of(item: Any) -> tuple[DType, builtins.bool]:
        if isinstance(item, type | str | np.dtype | ScalarType):
            return dtypes.canonical(item), any(item is kind for kind in (int, float, complex))
        x = operand(item, borrow=True)
        return x.dtype, x.weak

    return dtypes.promote(map(type_of, arrays_and_dtypes))[0]


def promote_types(type1: Any, type2: Any) -> DType:
    """Return the dtype in which two dtypes meet."""
    return result_type(_dtype_of(type1), _dtype_of(type2))


def _dtype_of(value: Any) -> DType:
    """Return the dtype of an array, or the one that `value` names."""
    return value.dtype if isinstance(value, Array | np.ndarray | np.generic) else np.dtype(value)


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> builtins.bool:
    """Return whether NumPy's rule `casting` lets an array or a dtype become the dtype `to`."""
    return builtins.bool(np.can_cast(_dtype_of(from_), _dtype_of(to), casting))


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Return whether `dtype` is `kind`: a dtype, a name such as "integral", or a tuple of them."""
    if isinstance(kind, tuple):
        return any([isdtype(dtype, one) for one in kind])
    if not isinstance(kind, str):
        return builtins.bool(np.dtype(dtype) == np.dtype(kind))
    if kind not in _KINDS:
        raise ValueError(f"isdtype takes a dtype or one of {list(_KINDS)}, got {kind!r}.")
    return np.dtype(dtype).kind in _KINDS[kind]


class _Limits:
    """NumPy's limits of a dtype, as Python's numbers, which are weak."""

    def __init__(self, limits: Any) -> None:
        self._limits = limits

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_limits"), name)
        return value.item() if isinstance(value, np.number) else value

    def __repr__(self) -> str:
        return repr(self._limits)


class finfo(_Limits):
    """The limits of a float dtype, or of an array's: `eps`, `max`, `tiny`, `bits` and others."""

    def __init__(self, type: Any, /) -> None:
        super().__init__(np.finfo(_dtype_of(type)))


class iinfo(_Limits):
    """The limits of an integer dtype, or of an array's: `min`, `max` and `bits`."""

    def __init__(self, type: Any, /) -> None:
        super().__init__(np.iinfo(_dtype_of(type)))


_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__array_api_version__ = _VERSIONS[-1]


class __array_namespace_info__:
    """The devices, dtypes and abilities of `tracer.numpy`. Every device has the same dtypes."""

    def capabilities(self) -> dict[str, Any]:
        # A shape can depend on values only outside `jit`, and portable code must not count on it.
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Device:
        return CPU

    def devices(self) -> list[Device]:
        try:
            return [CPU, *devices("gpu")]
        except RuntimeError:
            return [CPU]

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        integer = dtypes.INT64
        floats = {
            "real floating": dtypes.DEFAULT_FLOAT,
            "complex floating": dtypes.canonical(complex),
        }
        return floats | {"integral": integer, "indexing": integer}

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        return {
            dtype.name: dtype for dtype in dtypes.SUPPORTED if kind is None or isdtype(dtype, kind)
        }


def array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    """Return the module `tracer.numpy`."""
    if api_version not in (None, *_VERSIONS):
        raise ValueError(
            f"tracer.numpy has the versions {_VERSIONS} of the standard, got {api_version!r}."
        )
    return sys.modules["tracer.numpy"]


def to_device(self: Array, device: DeviceLike, /, *, stream: None = None) -> Array:
    """Return the array on `device`."""
    if stream is not None:
        raise ValueError(f"to_device takes no stream, since tracer has its own, got {stream!r}.")
    moved: Array = self if device is None else device_put(self, device)
    return moved
