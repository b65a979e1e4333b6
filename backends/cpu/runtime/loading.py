"""Getting a graph's executable, from the disk or else from the compiler.

The compiler and the library routines are imported only if they are needed. That would otherwise
be much of the time of a first call that finds its code.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from tracer.core.graph import Graph, Node, Type
from tracer.core.locking import imported

from ...codegen.host import current_target
from ...codegen.llvm_pipeline import compiling
from ...loop_ir.messages import Failure, link
from ...loop_ir.steps import Evaluation, Job
from ...runtime import core, thread_pool
from ...runtime.compilation_cache import remembered
from ...runtime.executable import ENTRY, Executable
from ...runtime.native import Library


class Request(NamedTuple):
    """All that is needed to make a job, whose routine's address differs between processes."""

    operation: Evaluation
    operands: list[Type]

    @staticmethod
    def of(node: Node) -> "Request":
        return Request(Evaluation(node.primitive.name, node.params), [x.type for x in node.inputs])

    def job(self) -> Job:
        make = imported("tracer.backends.cpu.libraries").JOBS[self.operation.name]
        job: Job = make(*self.operands, **self.operation.params)
        return job


class Unloaded(NamedTuple):
    """A program as the disk keeps it."""

    code: list[bytes]
    requests: list[Request]
    details: dict[str, Any]
    """The other fields of its `Executable`."""


@compiling()
def compile_graph(graph: Graph, donated: Collection[int] = ()) -> Executable:
    target = current_target()

    def generate() -> Any:
        core.start()
        return imported("tracer.backends.cpu.pipeline").generate(graph, donated, target)

    options = sorted(donated), target, thread_pool.thread_count()
    return load(graph, remembered(graph, options, generate, (Unloaded, Request)))


def load(graph: Graph, unloaded: Unloaded) -> Executable:
    imports = {job.symbol: job.address for job in map(Request.job, unloaded.requests)}
    imports |= core.symbols()
    details = unloaded.details
    if any(isinstance(callback.function, Failure) for callback in details["callbacks"]):
        imports |= link().symbols
        details = details | {"is_long": True}  # It may wait for other ranks.
    library = Library(unloaded.code, [ENTRY], imports)
    return Executable(library, graph.input_types, graph.output_types, **details)


def evaluate(*arguments: Any) -> Any:
    """`libraries.evaluate`, which runs a primitive's routine at once."""
    return imported("tracer.backends.cpu.libraries").evaluate(*arguments)
