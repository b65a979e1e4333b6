"""The passes that take a graph to CPU code, in order."""

from collections.abc import Collection
from functools import partial

from tracer.core.dtypes import UINT8
from tracer.core.graph import Graph, Node, is_checking
from tracer.passes.pipeline import expanded, simplify

from ..codegen.host import Target
from ..loop_ir.expressions import Buffer
from ..loop_ir.stages import Stage
from ..loop_ir.steps import NativeCall, Program, all_steps
from ..loop_ir.verifier import run_pass, verify
from ..lowering.lower import lower
from ..passes.coalesce_copies import coalesce
from ..passes.fuse import Link, fuse
from ..passes.plan_memory import overwrite_inputs
from .codegen.functions import Batches
from .codegen.program import ProgramWriter
from .codegen.sanitiser import CheckedWriter
from .cost_model import CostModel, current_model
from .runtime import jobs
from .runtime.loading import Request, Unloaded
from .schedule.chains import form_chains
from .schedule.double_buffering import double_buffer
from .schedule.k_blocking import block_matmuls
from .schedule.layout import choose_layouts, pack_operands
from .schedule.loops import block_sums, collapse_loops, order_loops, order_panels, peel_interior
from .schedule.outlining import inline_tiny_stages, merge_functions, outline
from .schedule.prefetching import prefetch_accesses, prefetch_tiles
from .schedule.privatise import privatise
from .schedule.register_tiles import tile_registers, vectorise
from .schedule.work import arithmetic, machine_of


def plan(graph: Graph, donated: Collection[int], target: Target) -> Program:
    """Return the graph as a program in which every stage has its `Schedule`."""
    model = current_model()
    machine = machine_of(target, model)
    program = lower(simplify(expanded(graph, "cpu"), model), model, _native_call, accumulates=True)
    verify(program, "lower")
    given_up = [program.inputs[position] for position in sorted(donated)]

    # These passes rewrite the steps.
    run_pass(program, coalesce, program.results, model)
    run_pass(program, choose_layouts, machine)
    run_pass(program, pack_operands, machine)
    run_pass(program, overwrite_inputs, given_up, program.results)
    run_pass(program, double_buffer, model)
    run_pass(program, form_chains, machine)
    run_pass(program, privatise, machine)
    run_pass(program, fuse, partial(_suits_one_loop, model), model)

    # These leave the steps as they are, and fill in the stages' schedules.
    collapse_loops(program.steps, machine)
    inline_tiny_stages(program.steps, model)
    program.outlined = outline(program.steps, model)
    block_matmuls(program.steps, model)
    prefetch_tiles(program.steps, model)
    for nest in merge_functions(program.steps, machine):
        vectorise(nest, machine)
        order_loops(nest)
        tile_registers(nest, machine)
        order_panels(nest, model)
        block_sums(nest, model)
        peel_interior(nest, model)
        prefetch_accesses(nest, model)
    return program


def generate(graph: Graph, donated: Collection[int], target: Target) -> Unloaded:
    """Return the graph's object code, with all that is needed to load it."""
    program, batches = plan(graph, donated, target), Batches(target, current_model())
    if is_checking():
        return assemble(program, CheckedWriter(program, target), batches)
    return assemble(program, ProgramWriter(program, target, batches.take), batches)


def assemble(program: Program, writer: ProgramWriter, batches: Batches) -> Unloaded:
    calls = [step for step in all_steps(program.steps) if isinstance(step, NativeCall)]
    details = dict(
        constants=program.constants,
        arena_bytes=writer.arena_bytes,
        scratch_bytes=writer.scratch_bytes,
        reusable={x.position: x.overwrites.position for x in program.results if x.overwrites},
        is_long=bool(writer.work > current_model().work_without_gil),
        callbacks=program.callbacks,
    )
    requests = {call.job.symbol: Request.of(*call.origins) for call in calls}
    return Unloaded(batches.finish(writer.module), [*requests.values()], details)


def _native_call(node: Node, operands: list[Buffer], results: list[Buffer]) -> NativeCall:
    job = Request.of(node).job()
    workspace = Buffer((jobs.workspace_bytes(job),), UINT8)
    return NativeCall(operands=operands, results=[*results, workspace], job=job)


def _suits_one_loop(
    model: CostModel, first: Stage, second: Stage, link: Link, merged: Stage
) -> bool:
    """Tell whether fusing two stages keeps their tiles, their vectors and their register tile."""
    if (first.tile_axis, first.outer_tile_axes) != (second.tile_axis, second.outer_tile_axes):
        return False
    is_short = merged.volume < model.least_shared_points
    if link is Link.SIBLING and (first.factors or second.factors or is_short):
        return False
    is_dependent = link in (Link.VALUES, Link.TOTALS)
    if not is_dependent and len(merged.reductions) > model.most_fused_reductions:
        return False
    is_epilogue, is_horizontal = Link.TOTALS in link, first.vector_axis in first.reduced
    is_unrolled = is_epilogue and merged.totals > 1 and (first.factors or is_horizontal)
    if is_unrolled and arithmetic(merged.epilogue) > model.dearest_epilogue:
        return False
    return second.vector_axis in (None, first.vector_axis) or (is_epilogue and is_horizontal)
