"""What a graph becomes on a GPU, for people to read. It needs neither a card nor PyCUDA."""

from collections.abc import Collection, Sequence
from typing import NoReturn

from tracer.core.devices import Device, backend
from tracer.core.graph import Graph
from tracer.passes.pipeline import expanded, simplify

from ..lowering.listing import Listing, Memory, memory_of
from .codegen.ptx import ptx_of
from .pipeline import plan, write
from .target import Target

_H100 = Target(capability=90, processors=132)


class Inspection:
    def __init__(
        self, graph: Graph, donated: Collection[int], names: Sequence[str], device: Device
    ) -> None:
        self._target = _target_of(device)
        self._program = plan(graph, donated, self._target)
        self._writer = write(self._program, self._target)
        simplified = simplify(expanded(graph, "gpu"), self._target.costs)
        self.listing = Listing(self._program, simplified, names)

    def llvm_ir(self) -> str:
        return self._writer.llvm_ir()

    def assembly(self) -> str:
        return ptx_of(self.llvm_ir(), self._target)

    def memory(self) -> Memory:
        return memory_of(self._program, self._writer.arena_bytes)

    def profile(self, values: object, seconds: float) -> NoReturn:
        raise NotImplementedError(
            "`debug.profile` times kernels on the CPU, but this call runs on a GPU.\n"
            "Run the script under `nsys profile --cuda-graph-trace=node`, or profile the call "
            'with `backend="cpu"` and arguments that are not on the GPU.'
        )


def _target_of(device: Device) -> Target:
    """Return the device's own target if it is a card that can be used, or else an H100."""
    if device.platform != "gpu":
        return _H100
    try:
        target: Target = backend("gpu").gpu_of(device).target
    except (ImportError, RuntimeError):
        return _H100
    return target
