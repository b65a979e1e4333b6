"""All that the front end uses of this back end."""

from .runtime.array import GpuArray, put
from .runtime.calls import caller, run
from .runtime.driver import device_count
from .runtime.eager import apply
from .runtime.foreign import import_array

__all__ = ["GpuArray", "apply", "caller", "device_count", "import_array", "put", "run"]
