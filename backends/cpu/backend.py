"""All that the front end uses of the CPU's back end. This module is its `CpuBackend`."""

from typing import TYPE_CHECKING

from ..runtime.mpi import Link as connect
from ..runtime.stubs import dispatcher, flat_stub, function_stub, reads_natively, tree_stub
from ..runtime.thread_pool import share_machine
from ..runtime.xla_ffi import Ticket as xla_ticket
from ..runtime.xla_ffi import handler_addresses as xla_handler
from .runtime.loading import compile_graph, evaluate

__all__ = ["compile_graph", "connect", "evaluate", "share_machine", "xla_handler", "xla_ticket"]
__all__ += ["dispatcher", "flat_stub", "function_stub", "reads_natively", "tree_stub"]

if TYPE_CHECKING:
    from tracer.core.backend import CpuBackend, Inspector

    from ..runtime import executable, stubs
    from . import backend, inspection

    _backend: CpuBackend[executable.Executable, stubs.Stub] = backend
    _inspector: Inspector = inspection.Inspection
