"""The passes that take a graph to CPU code, in order."""

from collections.abc import Collection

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
from . import cost_model
from .codegen.batches import Batches
from .codegen.program import ProgramWriter
from .codegen.sanitiser import CheckedWriter
from .cost_model import CostModel
from .runtime import jobs
from .runtime.loading import Request, Unloaded
from .schedule.chains import form_chains
from .schedule.layout import choose_layouts

# About 30 µs, against 0.1 µs for releasing the GIL and taking it back when nobody else wants it.
_LONG_WORK = 100_000
# An epilogue is repeated for every accumulator, so a dearer one runs on the tile instead.
_DEAREST_EPILOGUE = 8
# Stages that only read the same share a loop if it is this long, and its totals fit the registers.
_LEAST_SHARED = 256
_MOST_TOTALS = 6


def plan(graph: Graph, donated: Collection[int], target: Target) -> Program:
    model = CostModel()
    program = lower(simplify(expanded(graph, "cpu"), model), model, _native_call, accumulates=True)
    verify(program, "lower")
    given_up = [program.inputs[position] for position in sorted(donated)]
    run_pass(program, coalesce, program.results, model)
    run_pass(program, choose_layouts, target)
    run_pass(program, overwrite_inputs, given_up, program.results)
    run_pass(program, form_chains, target)
    run_pass(program, fuse, _suits_one_loop, model)
    return program


def generate(graph: Graph, donated: Collection[int], target: Target) -> Unloaded:
    program, batches = plan(graph, donated, target), Batches(target)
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
        is_long=bool(writer.work > _LONG_WORK),
        callbacks=program.callbacks,
    )
    return Unloaded(
        batches.finish(writer.module),
        [*{call.job.symbol: Request.of(*call.origins) for call in calls}.values()],
        details,
    )


def _native_call(node: Node, operands: list[Buffer], results: list[Buffer]) -> NativeCall:
    job = Request.of(node).job()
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
        if is_unrolled and cost_model.arithmetic(merged.epilogue) > _DEAREST_EPILOGUE:
            return False
    return second.vector_axis in (None, first.vector_axis) or (is_epilogue and sums_lanes)
