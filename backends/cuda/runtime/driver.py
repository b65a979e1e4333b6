"""The CUDA driver: PyCUDA, and ctypes for the few functions that PyCUDA lacks."""

import ctypes
import os
from typing import Any, NoReturn

_ON_THE_CPU = 'To work on the CPU instead, leave out `backend="gpu"` and unset TRACER_BACKEND.'

try:
    import pycuda.driver as cuda

    library = ctypes.CDLL("libcuda.so.1")
except (ImportError, OSError) as error:
    if isinstance(error, ModuleNotFoundError):
        raise RuntimeError(
            f"The GPU back end needs PyCUDA, which cannot be imported: {error}.\n"
            'Install it with `pip install "tracer-jit[gpu]"`, which needs the CUDA toolkit. '
            + _ON_THE_CPU
        ) from None
    raise RuntimeError(
        f"The GPU back end needs NVIDIA's driver, which cannot be loaded: {error}.\n"
        "Install the driver, so that `nvidia-smi` works, or start the container with "
        f"`--gpus all`. {_ON_THE_CPU}"
    ) from None

_OUT_OF_MEMORY, NOT_READY = 2, 600
MEMORY_TYPE, DEVICE_ORDINAL = 2, 9
"""Attributes of a pointer."""

_owner: int | None = None
"""The process that started the driver."""


def device_count() -> int:
    """Return how many GPUs there are, which is at least one."""
    global _owner
    if _owner not in (None, os.getpid()):
        refuse_after_fork()
    try:
        cuda.init()
        count = int(cuda.Device.count())
        cause = "the driver lists none"
    except cuda.Error as error:
        count, cause = 0, str(error)
    if not count:
        raise RuntimeError(
            f"The GPU back end found no device that it can use: {cause}.\n"
            "Check that `nvidia-smi` lists one, that CUDA_VISIBLE_DEVICES does not hide it, and "
            f"that this process was not forked from one that used CUDA. {_ON_THE_CPU}"
        )
    _owner = os.getpid()
    return count


def refuse_after_fork() -> NoReturn:
    raise RuntimeError(
        "The GPU cannot be used in this process, which was forked after CUDA had started.\n"
        'Start processes with `multiprocessing.get_context("spawn")`, or fork before the first '
        "use of the GPU."
    )


def call(name: str, *arguments: Any) -> None:
    check(name, getattr(library, name)(*arguments))


def check(name: str, status: int) -> None:
    """Raise as PyCUDA does, unless the status is that of success."""
    if status:
        text = ctypes.c_char_p(b"unknown error")
        library.cuGetErrorString(status, ctypes.byref(text))
        kind = cuda.MemoryError if status == _OUT_OF_MEMORY else cuda.Error
        raise kind(f"{name} failed: {text.value.decode() if text.value else status}")


def pointer_attribute(attribute: int, address: int) -> int | None:
    """Return an attribute, or None for memory that the driver does not know, such as the heap."""
    value = ctypes.c_int()
    status = library.cuPointerGetAttribute(ctypes.byref(value), attribute, ctypes.c_uint64(address))
    return None if status else value.value
