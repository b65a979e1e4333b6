"""DLPack's capsules: making one for a buffer, and reading one."""

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tracer.core import dtypes
from tracer.core.errors import DTypeError
from tracer.core.graph import Shape, Type

from .memory import Buffer

CPU, CUDA = 1, 2
NO_STREAM, LEGACY_STREAM = -1, 1
VERSION = (1, 0)

_READ_ONLY, _IS_COPIED = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_PLAIN_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Strided(NamedTuple):
    """Another library's array."""

    address: int
    type: Type
    strides: Shape | None
    """In bytes. None stands for row-major."""


def export(buffer: Buffer, max_version: tuple[int, int] | None, is_copy: bool) -> Any:
    """Return a capsule that keeps `buffer` alive.

    NumPy makes it, for an array that is never read, and then the device is put right. So the
    deleter is NumPy's, which unlike one made with ctypes is safe on any thread and at exit.
    """
    gpu, (shape, dtype) = buffer.form
    interface = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (buffer.address, 0)}
    owner = SimpleNamespace(__array_interface__=interface, buffer=buffer)
    capsule = np.asarray(owner).__dlpack__(max_version=max_version)
    tensor, versioned = _open(capsule)
    tensor.device_type, tensor.device_id = CUDA, gpu.device.id
    if versioned is not None:
        versioned.flags |= _IS_COPIED if is_copy else _READ_ONLY
    return capsule


def read(capsule: Any) -> Strided:
    """Return what the capsule describes. It is left unconsumed, and so frees that when it dies."""
    tensor, _ = _open(capsule)
    kind = _KINDS.get(tensor.code, f"DLPack's type {tensor.code} of bits ")
    name = kind if (kind, tensor.bits) == ("bool", 8) else f"{kind}{tensor.bits}"
    dtype = next((x for x in dtypes.SUPPORTED if x.name == name and tensor.lanes == 1), None)
    if dtype is None:
        raise DTypeError(
            f"Expected booleans, integers, float32 or float64, got {name}.\n"
            "Convert the array in the library that made it."
        )
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    steps = tensor.strides[: tensor.ndim] if tensor.strides else None
    strides = None if steps is None else tuple(step * dtype.itemsize for step in steps)
    return Strided(tensor.data + tensor.byte_offset, Type(shape, dtype), strides)


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, _PLAIN_NAME):
        return _Tensor.from_address(_contents(capsule, _PLAIN_NAME)), None
    if _is_named(capsule, _VERSIONED_NAME):
        versioned = _Versioned.from_address(_contents(capsule, _VERSIONED_NAME))
        if versioned.major == VERSION[0]:
            return versioned.tensor, versioned
    raise BufferError(f"Expected an unused capsule of DLPack 1 or earlier, got {capsule!r}.")
