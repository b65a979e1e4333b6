"""The passes that take a graph to CPU code, in order."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from tracer.core.graph import Graph
from tracer.transforms.simplify import simplify

from ..expressions import Role
from ..fuse import AxisMap, count_readers, fuse
from ..lower import Program, lower
from ..memory import overwrite_inputs
from ..stages import Stage
from . import costs
from .chains import Chain, form_chains
from .executable import ENTRY, Executable
from .layout import choose_layouts
from .native import Library, object_code
from .program import ProgramWriter
from .runtime import pool
from .target import Target, current_target

# About 30 µs, against 0.1 µs for releasing the GIL and taking it back when nobody else wants it.
_LONG_WORK = 100_000
# An epilogue is repeated for every accumulator, so a dearer one runs on the tile instead.
_DEAREST_EPILOGUE = 8


def compile_graph(graph: Graph, donated: Collection[int] = ()) -> Executable:
    target = current_target()
    program, steps = plan(graph, donated, target)
    writer = write(program, steps, target)
    threaded = any(isinstance(step, Chain) and step.chunks > 1 for step in steps)
    library = Library(
        object_code(writer.module, target), [ENTRY], pool.symbols() if threaded else {}
    )
    return Executable(
        library,
        graph.input_types,
        graph.output_types,
        program.constants,
        writer.arena_bytes,
        writer.scratch_bytes,
        reusable={x.position: x.overwrites.position for x in program.results if x.overwrites},
        is_long=sum(costs.stage_work(stage, target) for stage in program.stages) > _LONG_WORK,
    )


def plan(
    graph: Graph, donated: Collection[int], target: Target
) -> tuple[Program, list[Stage | Chain]]:
    program = lower(simplify(graph))
    program.stages = choose_layouts(program.stages, target)
    overwrite_inputs(program.stages, [program.inputs[i] for i in sorted(donated)], program.results)
    steps = form_chains(program.stages, target)
    return program, _fuse_everywhere(steps)


def write(program: Program, steps: Sequence[Stage | Chain], target: Target) -> ProgramWriter:
    inputs, results = len(program.inputs), len(program.results)
    first_pointer = {Role.INPUT: 0, Role.RESULT: inputs, Role.CONSTANT: inputs + results}
    return ProgramWriter(steps, first_pointer, target)


def _fuse_everywhere(steps: Sequence[Stage | Chain]) -> list[Stage | Chain]:
    readers = count_readers(steps)
    steps = [
        replace(step, stages=fuse(step.stages, _suits_one_loop, readers))
        if isinstance(step, Chain)
        else step
        for step in steps
    ]
    return fuse(steps, _suits_one_loop, readers)


def _suits_one_loop(producer: Stage, consumer: Stage, axes: AxisMap, merged: Stage) -> bool:
    if consumer.tile_axis is not None and axes[consumer.tile_axis] != producer.tile_axis:
        return False
    is_epilogue = len(axes) < len(producer.extents)
    sums_lanes = producer.vector_axis in producer.reduced
    if is_epilogue and merged.totals > 1:
        is_unrolled = producer.factors or sums_lanes
        if is_unrolled and costs.arithmetic(merged.epilogue) > _DEAREST_EPILOGUE:
            return False
    if consumer.vector_axis is None or (is_epilogue and sums_lanes):
        return True
    return axes[consumer.vector_axis] == producer.vector_axis
