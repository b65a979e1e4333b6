"""Copying another library's GPU array, by DLPack or by `__cuda_array_interface__`.

Each import waits for its copy, after which the source may be changed or freed on any stream.
"""

import ctypes
import functools
import math
from typing import Any

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.devices import Device, dlpack_gpu
from tracer.core.dtypes import INT64, UINT8, DType
from tracer.core.errors import DTypeError
from tracer.core.graph import Graph, Shape, Type
from tracer.core.tracing import build_graph

from ..target import VECTOR_BYTES
from . import dlpack, driver
from .array import GpuArray
from .calls import caller
from .dlpack import Strided
from .driver import cuda
from .gpu import Gpu, gpu_of, wait_for
from .memory import Buffer, form_of, unowned

_MOST_LAYOUTS = 64


def import_array(source: Any) -> Array:
    """Return a copy of another library's array, on the GPU where that lies."""
    # DLPack comes first, since PyTorch's interface does not say what to wait for.
    if (device := dlpack_gpu(source)) is not None:
        gpu = gpu_of(device)
        capsule = gpu.within(_capsule_of, source, gpu.stream.handle)
        return GpuArray(_copy(gpu, dlpack.read(capsule)))
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DTypeError("Expected a plain array, got a masked one, whose mask would be lost.")
    type = Type(tuple(map(int, interface["shape"])), dtypes.canonical(interface["typestr"]))
    if not interface["typestr"].endswith(type.dtype.str[1:]) or interface["typestr"][0] == ">":
        raise DTypeError(f"Expected this machine's byte order, got {interface['typestr']!r}.")
    address, strides = int(interface["data"][0] or 0), interface.get("strides")
    gpu = _owner_of(address) if type.size else gpu_of(Device("gpu", 0))
    if interface.get("stream") is not None:
        gpu.within(wait_for, ctypes.c_void_p(interface["stream"]))
    elif interface["version"] < 3:
        gpu.within(cuda.Context.synchronize)
    return GpuArray(_copy(gpu, Strided(address, type, strides and tuple(map(int, strides)))))


def _capsule_of(source: Any, stream: int) -> Any:
    try:
        return source.__dlpack__(stream=stream, max_version=dlpack.VERSION)
    except TypeError:  # It is older than DLPack 1.
        return source.__dlpack__(stream=stream)


def _owner_of(address: int) -> Gpu:
    driver.device_count()
    ordinal = driver.pointer_attribute(driver.DEVICE_ORDINAL, address)
    if ordinal is None or ordinal < 0:
        raise ValueError(
            f"`__cuda_array_interface__` gives the address {address:#x}, which is on no GPU.\n"
            "Check that the array has not been freed."
        )
    return gpu_of(Device("gpu", ordinal))


def _copy(gpu: Gpu, source: Strided) -> Buffer:
    is_whole = _is_row_major(source)
    buffer = gpu.within(gpu.copy, source.address, source.type) if is_whole else _gather(gpu, source)
    gpu.within(gpu.wait)
    return buffer


def _is_row_major(source: Strided) -> bool:
    shape, dtype = source.type
    return not source.type.size or all(
        size == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
        for axis, (size, stride) in enumerate(zip(shape, source.strides or (), strict=False))
    )


def _gather(gpu: Gpu, source: Strided) -> Buffer:
    """Read the source where it lies, as a flat array that begins at an aligned address."""
    (shape, dtype), strides = source.type, source.strides or ()
    if any(offset % dtype.itemsize for offset in (source.address, *strides)):
        shape, strides, dtype = (*shape, dtype.itemsize), (*strides, 1), UINT8
    lowest = source.address + sum(min(0, (n - 1) * s) for n, s in zip(shape, strides, strict=True))
    start = lowest - lowest % VECTOR_BYTES
    steps = tuple(stride // dtype.itemsize for stride in strides)
    graph = _gathering(shape, dtype, steps, (source.address - start) // dtype.itemsize)
    leaves = [GpuArray(unowned(start, form_of(gpu, graph.input_types[0])))]
    (buffer,) = caller(gpu.device, graph, leaves)(leaves)
    buffer.form = form_of(gpu, source.type)
    return buffer


@functools.lru_cache(_MOST_LAYOUTS)
def _gathering(shape: Shape, dtype: DType, steps: Shape, first: int) -> Graph:
    def gather(flat: Array) -> list[Array]:
        index = prim.full(shape, first, INT64)
        for axis, (size, step) in enumerate(zip(shape, steps, strict=True)):
            offsets = prim.mul(prim.iota(size, INT64), step)
            index = prim.add(index, prim.broadcast(offsets, shape, (axis,)))
        return [prim.reshape(prim.gather(flat, [index], (0,), (1,)), shape)]

    last = first + sum(max(0, (size - 1) * step) for size, step in zip(shape, steps, strict=True))
    return build_graph(gather, [Type((last + 1,), dtype)])
