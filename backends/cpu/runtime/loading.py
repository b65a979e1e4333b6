"""Getting a graph's executable, from the disk or else from the compiler.

The compiler and the library routines are imported only if they are needed. That would otherwise
be much of the time of a first call that finds its code.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tracer.core.graph import Graph, Node, NumpyArray, Type
from tracer.core.primitive import Primitive
from tracer.core.process import imported

from ...codegen.host import current_target, model_key
from ...codegen.llvm_pipeline import compiling
from ...loop_ir.messages import Failure, link
from ...loop_ir.steps import Evaluation, Job
from ...runtime import thread_pool
from ...runtime.compilation_cache import remembered
from ...runtime.executable import ENTRY, Executable, runtime_symbols, start_compiling_runtime
from ...runtime.native import Library


class Request(NamedTuple):
    """A request is what the disk keeps of a job, whose address differs between processes."""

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
    """These are the other fields of its `Executable`."""


@compiling()
def compile_graph(graph: Graph, donated: Collection[int] = ()) -> Executable:
    target = current_target()

    def generate() -> Any:
        start_compiling_runtime()
        return imported("tracer.backends.cpu.pipeline").generate(graph, donated, target)

    options = sorted(donated), target, model_key(), thread_pool.thread_count()
    return load(graph, remembered(graph, options, generate, (Unloaded, Request)))


def load(graph: Graph, unloaded: Unloaded) -> Executable:
    imports = {job.symbol: job.address for job in map(Request.job, unloaded.requests)}
    imports |= runtime_symbols()
    details = unloaded.details
    if any(isinstance(callback.function, Failure) for callback in details["callbacks"]):
        imports |= link().symbols
        details = details | {"is_long": True}  # It may wait for other ranks.
    library = Library(unloaded.code, [ENTRY], imports)
    return Executable(library, graph.input_types, graph.output_types, **details)


def evaluate(
    primitive: Primitive, operands: Sequence[NumpyArray], params: dict[str, Any]
) -> list[NumpyArray]:
    """Run a primitive's library routine at once."""
    return imported("tracer.backends.cpu.libraries").evaluate(primitive, operands, params)
