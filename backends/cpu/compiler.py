"""The passes that take a graph to CPU code, in order."""

from collections.abc import Collection
from typing import Any, NamedTuple

from tracer.core.checking import is_checking
from tracer.core.dtypes import UINT8
from tracer.core.graph import Graph, Node, Type
from tracer.transforms.rewriting import expanded
from tracer.transforms.simplify import simplify

from ..coalesce import coalesce
from ..expressions import Buffer
from ..fuse import Link, fuse
from ..lower import Program, lower
from ..machines import compiling
from ..memory import overwrite_inputs
from ..reuse import remembered
from ..stages import Stage
from ..steps import Evaluation, Job, NativeCall, all_steps
from ..verify import run_pass, verify
from . import costs
from .chains import form_chains
from .checked import CheckedWriter
from .executable import ENTRY, Executable
from .layout import choose_layouts
from .libraries import JOBS
from .native import Library, object_code
from .program import ProgramWriter
from .runtime import host, jobs, pool
from .target import Target, current_target

# About 30 µs, against 0.1 µs for releasing the GIL and taking it back when nobody else wants it.
_LONG_WORK = 100_000
# An epilogue is repeated for every accumulator, so a dearer one runs on the tile instead.
_DEAREST_EPILOGUE = 8
# Stages that only read the same share a loop if it is this long, and its totals fit the registers.
_LEAST_SHARED = 256
_MOST_TOTALS = 6


class _Request(NamedTuple):
    """All that is needed to make a job, whose routine's address differs between processes."""

    operation: Evaluation
    operands: list[Type]

    def job(self) -> Job:
        return JOBS[self.operation.name](*self.operands, **self.operation.params)


class Unloaded(NamedTuple):
    """A program as the disk keeps it."""

    code: bytes
    requests: list[_Request]
    shares_work: bool
    calls_host: bool
    details: dict[str, Any]
    """The other fields of its `Executable`."""


def plan(graph: Graph, donated: Collection[int], target: Target) -> Program:
    program = lower(simplify(expanded(graph, "cpu")), _native_call, accumulates=True)
    verify(program, "lower")
    given_up = [program.inputs[position] for position in sorted(donated)]
    run_pass(program, coalesce, program.results)
    run_pass(program, choose_layouts, target)
    run_pass(program, overwrite_inputs, given_up, program.results)
    run_pass(program, form_chains, target)
    run_pass(program, fuse, _suits_one_loop)
    return program


@compiling()
def compile_graph(graph: Graph, donated: Collection[int] = ()) -> Executable:
    target = current_target()

    def generate() -> Unloaded:
        program = plan(graph, donated, target)
        writer = CheckedWriter if is_checking() else ProgramWriter
        return assemble(program, writer(program, target))

    options = sorted(donated), target, pool.thread_count()
    return load(graph, remembered(graph, options, generate, (Unloaded, _Request)))


def assemble(program: Program, writer: ProgramWriter) -> Unloaded:
    calls = [step for step in all_steps(program.steps) if isinstance(step, NativeCall)]
    details = dict(
        constants=program.constants,
        arena_bytes=writer.arena_bytes,
        scratch_bytes=writer.scratch_bytes,
        reusable={x.position: x.overwrites.position for x in program.results if x.overwrites},
        is_long=bool(writer.work > _LONG_WORK),
        callbacks=program.callbacks,
    )
    return Unloaded(
        object_code(writer.module, writer.target),
        [*{call.job.symbol: _request(*call.origins) for call in calls}.values()],
        writer.shares_work,
        bool(writer.polls or program.callbacks),
        details,
    )


def load(graph: Graph, unloaded: Unloaded) -> Executable:
    imports = {job.symbol: job.address for job in map(_Request.job, unloaded.requests)}
    if unloaded.shares_work:
        imports |= pool.symbols()
    if unloaded.calls_host:
        imports |= host.symbols()
    library = Library(unloaded.code, [ENTRY], imports)
    return Executable(library, graph.input_types, graph.output_types, **unloaded.details)


def _request(node: Node) -> _Request:
    return _Request(Evaluation(node.primitive.name, node.params), [x.type for x in node.inputs])


def _native_call(node: Node, operands: list[Buffer], results: list[Buffer]) -> NativeCall:
    job = _request(node).job()
    workspace = Buffer((jobs.workspace_bytes(job),), UINT8)
    return NativeCall(operands=operands, results=[*results, workspace], job=job)


def _suits_one_loop(first: Stage, second: Stage, link: Link, merged: Stage) -> bool:
    if (first.tile_axis, first.outer_tile_axes) != (second.tile_axis, second.outer_tile_axes):
        return False
    if link is Link.SIBLING and (first.factors or second.factors or merged.volume < _LEAST_SHARED):
        return False
    if link not in (Link.VALUES, Link.TOTALS) and len(merged.reductions) > _MOST_TOTALS:
        return False
    is_epilogue = Link.TOTALS in link
    sums_lanes = first.vector_axis in first.reduced
    if is_epilogue and merged.totals > 1:
        is_unrolled = first.factors or sums_lanes
        if is_unrolled and costs.arithmetic(merged.epilogue) > _DEAREST_EPILOGUE:
            return False
    return second.vector_axis in (None, first.vector_axis) or (is_epilogue and sums_lanes)
