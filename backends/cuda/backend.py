"""All that the front end uses of the GPU's back end. This module is its `GpuBackend`."""

from typing import TYPE_CHECKING

from .runtime.array import GpuArray, put
from .runtime.calls import caller, run
from .runtime.driver import device_count
from .runtime.eager import apply
from .runtime.foreign import import_array
from .runtime.gpu import gpu_of

__all__ = ["GpuArray", "apply", "caller", "device_count", "gpu_of", "import_array", "put", "run"]

if TYPE_CHECKING:
    from tracer.core.backend import GpuBackend, Inspector

    from . import backend, inspection

    _backend: GpuBackend = backend
    _inspector: Inspector = inspection.Inspection
