"""What `jit(f).lower(*args)` gives: every form that a call takes on its way to native code."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tracer.core.backend import Inspection
from tracer.core.devices import Device, inspector
from tracer.core.graph import Graph
from tracer.passes.legalise import legalised
from tracer.passes.pipeline import simplify
from tracer.transforms.pictures import Picture, require_drawable


@dataclass(frozen=True, repr=False, eq=False)
class Lowered:
    """One call of a jitted function, for the device that it would run on. Nothing has run."""

    name: str
    graph: Graph
    """The graph as it was traced."""
    device: Device
    donated: tuple[int, ...]
    _result_names: Sequence[str]
    _compile: Callable[["Lowered"], Any]

    def compile(self) -> Any:
        """Compile the call now, and return a function of its arguments that are not static."""
        return self._compile(self)

    @property
    def simplified(self) -> Graph:
        """Return the graph with its calls inlined, and with less work in it."""
        graph = simplify(legalised(self.graph))
        for var, name in zip(graph.inputs, self._argument_names, strict=True):
            var.name = name  # Inlining forgets them.
        return graph

    def kernels(self) -> str:
        """Return the loop nests, with the operations and the lines that each comes from."""
        return str(self.inspection.listing)

    def llvm_ir(self) -> str:
        return str(self.inspection.llvm_ir())

    def assembly(self) -> str:
        """Return the CPU's instructions, or PTX if the call runs on a GPU."""
        return str(self.inspection.assembly())

    def ptx(self) -> str:
        """Return the code for the GPU that the call runs on, or if there is none, for an H100."""
        return str(self._inspect("gpu").assembly())

    def memory(self) -> Any:
        """Return the bytes of `arguments`, `constants`, `results`, `temporaries` and `total`."""
        return self.inspection.memory()

    def picture(self, *, fused: bool = False) -> Picture:
        """Draw the graph as traced, or with `fused` as compiled, with a box round each kernel."""
        require_drawable(self.graph)
        graph, groups = self.graph, {}
        if fused:
            graph, groups = self.inspection.listing.graph, self.inspection.listing.groups()
        return Picture(graph, self._argument_names, self._result_names, groups)

    def as_text(self) -> str:
        """Return the graph, the simplified graph, the kernels and the memory."""
        parts = {
            "graph": self.graph,
            "simplified": self.simplified,
            "kernels": self.kernels(),
            "memory": self.memory(),
        }
        return "\n\n".join(f"# {title}\n{part}" for title, part in parts.items())

    __str__ = as_text

    def __repr__(self) -> str:
        return f"Lowered({self.name}({', '.join(map(str, self.graph.input_types))}), {self.device})"

    @property
    def _argument_names(self) -> list[str]:
        return [var.name or f"captured{n}" for n, var in enumerate(self.graph.inputs)]

    @cached_property
    def inspection(self) -> Inspection:
        """Return the back end's own account of the call."""
        return self._inspect(self.device.platform)

    def _inspect(self, platform: str) -> Inspection:
        return inspector(platform)(self.graph, self.donated, self._argument_names, self.device)
