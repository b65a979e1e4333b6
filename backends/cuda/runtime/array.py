"""An array whose values are on a GPU."""

from typing import Any

import numpy as np

from tracer.core.array import Array, Stored, is_shared_by_dlpack
from tracer.core.devices import Device
from tracer.core.graph import NumpyArray, Type

from . import dlpack
from .gpu import Gpu, gpu_of
from .memory import Buffer


def put(values: NumpyArray, weak: bool, device: Device) -> Array:
    gpu = gpu_of(device)
    return GpuArray(gpu.within(gpu.upload, values), weak)


class GpuArray(Stored):
    """Its buffer may still be being computed. Whatever needs the values on the host waits."""

    __slots__ = ("_exported",)
    _exported: Buffer
    """A consumer of `__cuda_array_interface__` holds only the handle, which may be donated."""

    @property
    def type(self) -> Type:
        type: Type = self.value.form.type
        return type

    @property
    def placement(self) -> Device:  # type: ignore[override]
        return self._gpu.device

    @property
    def _gpu(self) -> Gpu:
        gpu: Gpu = self.value.form.gpu
        return gpu

    def known_value(self, use: str, *, keeps_gradient: bool = False) -> NumpyArray:
        buffer = self.value
        return self._gpu.within(self._gpu.read, buffer.address, buffer.form.type)

    def block_until_ready(self) -> Array:
        gpu = self._gpu
        gpu.within(gpu.wait)
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError(
                f"NumPy cannot share the memory of an array on {self.device}.\n"
                "Leave out `copy=False`."
            )
        if copy:
            return np.asarray(self.known_value("conversion to a NumPy array"), dtype)
        return super().__array__(dtype, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Share the memory. It is not marked read-only, since PyTorch would refuse it."""
        gpu, buffer = self._gpu, self.value
        self._exported = buffer
        gpu.within(gpu.memory.lend, buffer)
        self.block_until_ready()  # Not every consumer heeds the stream.
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "data": (buffer.address if self.size else 0, False),
            "stream": gpu.stream.handle,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.placement.id

    def __dlpack__(  # type: ignore[override]
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != dlpack.CPU or copy is False:
                raise BufferError(
                    f"An array on {self.device} is exported there, or as a copy to the CPU, but "
                    f"got {dl_device=} and {copy=}.\nMove it first, with `tracer.device_put`."
                )
            return super().__dlpack__(max_version=max_version, copy=True)
        if stream is not None and (not isinstance(stream, int) or stream < dlpack.NO_STREAM):
            raise ValueError(f"`stream` must be None, -1 or a stream's handle, got {stream!r}.")
        copies = not is_shared_by_dlpack(copy, max_version)
        buffer = self._gpu.within(_hand_over, self.value, stream, copies)
        return dlpack.export(buffer, max_version, is_copy=copies)


def _hand_over(buffer: Buffer, stream: int | None, copies: bool) -> Buffer:
    """Return the buffer or a copy of it, lent to a consumer whose `stream` then waits for it."""
    gpu, type = buffer.form
    if copies:
        buffer = gpu.copy(buffer.address, type)
    gpu.memory.lend(buffer)
    if stream != dlpack.NO_STREAM:
        gpu.precede(stream or dlpack.LEGACY_STREAM)
    elif copies:
        gpu.wait()  # The consumer cannot know that there is a copy to wait for.
    return buffer
