"""The passes that take a graph to GPU kernels, in order."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import get_args

from tracer.core.graph import Graph
from tracer.passes.pipeline import expanded, simplify

from ..codegen.llvm_pipeline import compiling
from ..loop_ir import steps as step_kinds
from ..loop_ir.expressions import Buffer
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Program, Step
from ..loop_ir.verifier import run_pass, verify
from ..lowering.lower import lower
from ..passes.coalesce_copies import coalesce
from ..passes.fuse import Link, fuse
from ..passes.plan_memory import overwrite_inputs, plan_arena
from ..runtime.compilation_cache import remembered
from .codegen.kernels import KernelWriter
from .codegen.ptx import ptx_of
from .cost_model import CostModel
from .runtime.executable import Branch, Command, Executable, HostCall, Repeat, Scalar, Verify, While
from .schedule.chains import form_chains
from .schedule.hazards import parallelise_scatters
from .schedule.horizontal_fusion import (
    CountedRepeat,
    Grid,
    Verification,
    form_grids,
    with_verification,
)
from .schedule.independent_loops import separate_lanes
from .schedule.memory_spaces import in_arena
from .target import Target

_LARGEST_IN_CACHE = 2**21


def plan(graph: Graph, donated: Collection[int], target: Target) -> Program:
    model = CostModel()
    program = lower(simplify(expanded(graph, "gpu"), model), model)
    verify(program, "lower")
    given_up = [program.inputs[position] for position in sorted(donated)]
    run_pass(program, coalesce, program.results, model, may_swap=False)
    run_pass(program, overwrite_inputs, given_up, program.results)
    run_pass(program, with_verification, given_up)
    run_pass(program, parallelise_scatters)
    run_pass(program, fuse, _suits_one_loop, model)
    run_pass(program, separate_lanes, target)
    run_pass(program, form_chains, target)
    run_pass(program, form_grids, target)
    return program


@compiling()
def compile_graph(graph: Graph, donated: Collection[int], target: Target) -> Executable:
    records = (Executable, Scalar, *get_args(Command))
    options = sorted(donated), target
    return remembered(graph, options, lambda: _generate(graph, donated, target), records)


def write(program: Program, target: Target) -> tuple[KernelWriter, list[Command], int]:
    """The kernels, the commands that launch them, and the bytes of the arena."""
    offsets, arena_bytes = plan_arena(program.steps, in_arena(program.steps))
    writer = KernelWriter(program, target, offsets)
    can_fault = any(isinstance(step, Verification) for step in program.steps)
    return writer, list(_commands(program.steps, writer, {}, [Verify()] * can_fault)), arena_bytes


def _generate(graph: Graph, donated: Collection[int], target: Target) -> Executable:
    program = plan(graph, donated, target)
    writer, commands, arena_bytes = write(program, target)
    return Executable(
        ptx_of(writer.module, writer.residents, target),
        commands,
        graph.input_types,
        graph.output_types,
        program.constants,
        arena_bytes,
        reusable={x.position: x.overwrites.position for x in program.results if x.overwrites},
        callbacks=program.callbacks,
    )


def _suits_one_loop(producer: Stage, consumer: Stage, link: Link, merged: Stage) -> bool:
    if link not in (Link.VALUES, Link.TOTALS):  # Chains and grids bring the others together.
        return False
    if producer.factors or consumer.factors:  # Tiles need one total, and no store before it.
        return bool(merged.factors) and all(store.is_late for store in merged.stores)
    # Fused with a sum over its rows, a value that others read could no longer join their chain.
    is_kept = len(merged.stores) > len(consumer.stores)
    sums_rows = 0 in merged.reduced - producer.reduced and len(merged.extents) > 1
    return not (is_kept and sums_rows and merged.volume < _LARGEST_IN_CACHE)


def _commands(
    steps: Sequence[Step],
    writer: KernelWriter,
    counters: Mapping[str, Buffer],
    verification: Sequence[Verify],
) -> Iterator[Command]:
    """`verification` comes before anything that a fault should have prevented."""

    def inside(block: Sequence[Step], **more: Buffer) -> list[Command]:
        return list(_commands(block, writer, {**counters, **more}, verification))

    def scalar(buffer: Buffer) -> Scalar:
        return Scalar(writer.offsets[buffer], buffer.dtype)

    for step in steps:
        match step:
            case Grid():
                yield writer.write(step, counters)
            case Verification():
                yield Verify()
            case CountedRepeat(blocks=[[first, *others]], results=[at_start, later, *_]):
                body = inside([first], **{step.counter: at_start})
                yield Repeat(step.count, body + inside(others, **{step.counter: later}))
            case step_kinds.Repeat():
                yield Repeat(step.count, inside(step.blocks[0]))
            case step_kinds.While(blocks=[test, body]):
                yield While([*inside(test), *verification], scalar(step.operands[0]), inside(body))
            case step_kinds.Branch():
                yield Branch(scalar(step.operands[0]), [*map(inside, step.blocks)])
            case step_kinds.HostCall():
                yield from verification
                yield HostCall(step.number, [writer.offsets[buffer] for buffer in step.arrays])
