"""What the Array API standard asks of a namespace and an array, besides their functions."""

import sys
from types import ModuleType
from typing import Any

from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.devices import CPU, Device
from tracer.core.dtypes import DType
from tracer.jit.placement import device_put, devices
from tracer.numpy.creation import DeviceLike
from tracer.numpy.datatypes import isdtype

__all__ = ["__array_api_version__", "__array_namespace_info__"]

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
        return {"real floating": dtypes.DEFAULT_FLOAT, "integral": integer, "indexing": integer}

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        return {
            dtype.name: dtype for dtype in dtypes.SUPPORTED if kind is None or isdtype(dtype, kind)
        }


def array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
    """`tracer.numpy`."""
    if api_version not in (None, *_VERSIONS):
        raise ValueError(
            f"tracer.numpy has the versions {_VERSIONS} of the standard, got {api_version!r}."
        )
    return sys.modules["tracer.numpy"]


def to_device(self: Array, device: DeviceLike, /, *, stream: None = None) -> Array:
    """The array on `device`."""
    if stream is not None:
        raise ValueError(f"to_device takes no stream, since tracer has its own, got {stream!r}.")
    moved: Array = self if device is None else device_put(self, device)
    return moved
