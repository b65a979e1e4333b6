"""One GPU: its context, its stream, waiting for it, and copying to and from it."""

import ctypes
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from tracer.core.devices import Device
from tracer.core.dtypes import INT64, UINT8
from tracer.core.graph import NumpyArray, Type
from tracer.core.process import after_exit_hooks

from ..target import Target
from . import driver
from .driver import cuda, library
from .memory import Buffer, Memory, Result, form_of, unowned

_OLDEST_CAPABILITY = 75
_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_STAGING_BYTES = 64 * 1024
# A wait spins at first, and later sleeps for a small share of the time that it has taken so far.
_SPIN_SECONDS, _SLEEP_SHARE, _LONGEST_SLEEP = 0.02, 1 / 200, 0.002
_EXIT_SECONDS = 2

_pop_context = cuda.Context.pop
_query = library.cuStreamQuery


class Gpu:
    """Whatever touches the driver runs `within` it."""

    def __init__(self, device: Device) -> None:
        card = cuda.Device(device.id)
        major, minor = card.compute_capability()
        processors = card.get_attribute(cuda.device_attribute.MULTIPROCESSOR_COUNT)
        self.device = device
        self.target = Target(10 * major + minor, processors)
        if self.target.capability < _OLDEST_CAPABILITY:
            raise RuntimeError(
                f"The GPU back end needs compute capability 7.5 or later, but {device} "
                f"({card.name()}) has {major}.{minor}.\nUse a newer card, or the CPU."
            )
        # PyCUDA's destructors abort the process in a forked child, and may at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.lock: Any = threading.RLock()
        self.overlaps_launches = self.target.overlaps_launches
        self.memory = Memory(self, card.total_memory())
        self.uploads: dict[int, tuple[Buffer, Any]] = {}
        """The copies of immutable host arrays, by the ids of those, for as long as they live."""
        self.discarded: list[Callable[[], None]] = []
        """What frees the code of programs that have died, once the stream is idle."""
        self.context = card.retain_primary_context()
        self._push_context = self.context.push
        self.within(self._start)

    def _start(self) -> None:
        self.stream = cuda.Stream(_NON_BLOCKING)
        self.stream_handle = ctypes.c_void_p(self.stream.handle)
        self.recorder = cuda.Stream(_NON_BLOCKING)
        """Only captures graphs, which another library's use of the main stream would spoil."""
        self._event = ctypes.c_void_p()  # PyCUDA's events do not show their handles.
        driver.call("cuEventCreate", ctypes.byref(self._event), _DISABLE_TIMING)
        self._staging = cuda.pagelocked_empty(_STAGING_BYTES, UINT8)
        self.fault = cuda.pagelocked_zeros(2, INT64, mem_flags=cuda.host_alloc_flags.DEVICEMAP)
        address = self.fault.base.get_device_pointer()
        self.fault_buffer = unowned(int(address), form_of(self, Type((2,), INT64)))

    def within(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function(*arguments)` with the GPU to itself and its context current."""
        with self.lock:
            try:
                self._push_context()  # Inside, since a Ctrl-C may come as it returns.
                return function(*arguments)
            except cuda.Error as error:
                raise _failure(self.device, error) from None
            finally:
                _pop_context()

    def wait(self) -> None:
        """Wait until all work so far is done."""
        wait_for(self.stream_handle)
        while self.discarded:
            self.discarded.pop()()

    def precede(self, stream: int) -> None:
        """Make another stream's later work wait for ours so far."""
        driver.call("cuEventRecord", self._event, self.stream_handle)
        driver.call("cuStreamWaitEvent", ctypes.c_void_p(stream), self._event, 0)

    def write(self, address: int, values: NumpyArray) -> None:
        """Copy values to the GPU. The caller may change them as soon as this returns."""
        if values.size:
            values = np.ascontiguousarray(values)
            cuda.memcpy_htod_async(address, values, self.stream)
            # The driver has staged ordinary memory by now, but reads page-locked memory later.
            if driver.pointer_attribute(driver.MEMORY_TYPE, values.ctypes.data):
                self.wait()

    def copy(self, address: int, type: Type) -> Buffer:
        buffer = self.memory.new(type)
        if type.nbytes:
            cuda.memcpy_dtod_async(buffer.address, address, type.nbytes, self.stream)
        return buffer

    def upload(self, values: NumpyArray) -> Buffer:
        buffer = self.memory.new(Type(values.shape, values.dtype))
        self.write(buffer.address, values)
        return buffer

    def upload_once(self, values: NumpyArray) -> Buffer:
        """Return the one copy on the GPU of an `Array`'s values, which never change."""
        key = id(values)
        if (entry := self.uploads.get(key)) is None:
            values.flags.writeable = False  # which keeps a call on the CPU from reusing them
            watcher = weakref.ref(values, functools.partial(self.uploads.pop, key))
            entry = self.uploads[key] = self.upload(values), watcher
        return entry[0]

    def read(self, address: int, type: Type) -> NumpyArray:
        values = np.empty(*type)
        if 0 < values.nbytes <= _STAGING_BYTES:
            staged = self._staging[: values.nbytes]
            cuda.memcpy_dtoh_async(staged, address, self.stream)
            self.wait()
            values[...] = np.ndarray(*type, staged)
            return values
        self.wait()  # A copy to ordinary memory would wait too, but deaf to Ctrl-C.
        if values.size:
            cuda.memcpy_dtoh_async(values, address, self.stream)
            self.wait()
        return values


def wait_for(stream: ctypes.c_void_p) -> None:
    """Poll a stream, since the driver's waits cannot be interrupted. Each poll releases the GIL."""
    start = time.perf_counter()
    while (status := _query(stream)) == driver.NOT_READY:
        if (elapsed := time.perf_counter() - start) > _SPIN_SECONDS:
            time.sleep(min(elapsed * _SLEEP_SHARE, _LONGEST_SLEEP))
    driver.check("cuStreamQuery", status)


def _failure(device: Device, error: Exception) -> Exception:
    if isinstance(error, cuda.MemoryError):
        return MemoryError(f"{device} is out of memory: {error}.\nDrop arrays that are not needed.")
    return RuntimeError(
        f"CUDA failed on {device}: {error}.\nThe cause may be earlier work, ours or another "
        "library's. If later calls fail too, only a new process can use this GPU again."
    )


_opened: dict[Device, Gpu] = {}
_opening = threading.RLock()


def gpu_of(device: Device) -> Gpu:
    """Return the GPU, which is started at its first use."""
    if device not in _opened:
        count = driver.device_count()
        if device.id >= count:
            raise ValueError(
                f"There is no {device}: this machine has {count} GPU(s), numbered from 0.\n"
                '`tracer.devices("gpu")` lists them.'
            )
        with _opening:
            try:
                _opened[device] = _opened.get(device) or Gpu(device)
            except cuda.Error as error:
                raise _failure(device, error) from None
    return _opened[device]


class _Forked:
    """This takes the place of a GPU's lock in a forked child, and refuses every use."""

    def __enter__(self) -> None:
        driver.refuse_after_fork()

    def __exit__(self, *error: object) -> None:
        pass

    def acquire(self, timeout: float) -> None:
        pass


def _disown_in_child() -> None:
    for gpu in _opened.values():
        gpu.lock = _Forked()


def _keep_other_threads_out() -> None:
    """PyCUDA aborts the process if a daemon thread is ended with a context pushed."""
    for gpu in list(_opened.values()):
        gpu.lock.acquire(timeout=_EXIT_SECONDS)


after_exit_hooks(_keep_other_threads_out)
os.register_at_fork(after_in_child=_disown_in_child)
