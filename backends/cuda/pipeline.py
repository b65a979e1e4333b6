"""The passes that take a graph to GPU kernels, in order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from tracer.core.graph import Graph, NumpyArray, Type
from tracer.passes.pipeline import expanded, simplify

from ..codegen.llvm_pipeline import compiling
from ..loop_ir.stages import Stage
from ..loop_ir.steps import Branch, Callback, HostCall, Program, Repeat, Step, While
from ..loop_ir.verifier import run_pass, verify
from ..lowering.lower import lower
from ..passes.coalesce_copies import coalesce
from ..passes.fuse import Link, fuse
from ..passes.plan_memory import overwrite_inputs
from ..runtime.compilation_cache import remembered
from .codegen.kernels import KernelWriter
from .codegen.ptx import ptx_of
from .cost_model import CostModel
from .ir import ArenaBuffer, Launch, Verification
from .schedule.chains import form_chains
from .schedule.hazards import insert_verification, parallelise_scatters
from .schedule.horizontal_fusion import form_grids
from .schedule.independent_loops import separate_batched_loops
from .schedule.selection import assign_memory_spaces, choose_schedules, plan_global_memory
from .schedule.split_reduction import split_reductions
from .target import Target


@dataclass(frozen=True, eq=False)
class Executable:
    """Kernels find their memory in a table of 64-bit device addresses, so that one CUDA graph
    serves every call: the inputs, the results, the constants, the arena, and the fault record.

    Arrays are row-major, and aligned to `VECTOR_BYTES`. The memory of a result ends on a multiple
    of 4 bytes, since narrower elements are updated atomically by the word.

    The fault record is two int64 in mapped host memory, which are zero at first. A failed index
    check fills it with one more than the number of a callback, and with that callback's operand;
    the callback raises. The host looks at it whenever it waits: before any effect or decision, and
    at a `Verification`, which comes before any result overwrites a donated input.
    """

    ptx: str
    steps: Sequence[Step]
    """What the host does: launches and verifications, in the loop IR's control flow."""
    inputs: Sequence[Type]
    results: Sequence[Type]
    constants: Sequence[NumpyArray]
    arena_bytes: int
    reusable: dict[int, int]
    """For a result, the donated input whose memory it may be given instead of fresh memory."""
    callbacks: Sequence[Callback]


def plan(graph: Graph, donated: Collection[int], target: Target) -> Program:
    """Return the graph as a program of grids, in which every stage has its schedule."""
    costs = target.costs
    program = lower(simplify(expanded(graph, "gpu"), costs), costs)
    verify(program, "lower")
    given_up = [program.inputs[position] for position in sorted(donated)]
    run_pass(program, coalesce, program.results, costs, may_swap=False)
    run_pass(program, overwrite_inputs, given_up, program.results)
    run_pass(program, insert_verification, given_up)
    run_pass(program, parallelise_scatters)
    run_pass(program, fuse, partial(_suits_one_loop, costs), costs)
    run_pass(program, separate_batched_loops, target)
    run_pass(program, split_reductions, target)
    run_pass(program, form_chains, target)
    run_pass(program, form_grids, target)
    run_pass(program, assign_memory_spaces, target)
    run_pass(program, choose_schedules, target)
    return program


def write(program: Program, target: Target) -> KernelWriter:
    return KernelWriter(program, target, *plan_global_memory(program.steps))


@compiling()
def compile_graph(graph: Graph, donated: Collection[int], target: Target) -> Executable:
    """Return the graph's executable, from the compilation cache if it is there."""

    def generate() -> Executable:
        program = plan(graph, donated, target)
        writer = write(program, target)
        return Executable(
            ptx_of(writer.llvm_ir(), target),
            writer.host_steps,
            graph.input_types,
            graph.output_types,
            program.constants,
            writer.arena_bytes,
            reusable={x.position: x.overwrites.position for x in program.results if x.overwrites},
            callbacks=program.callbacks,
        )

    records = Executable, ArenaBuffer, Launch, Verification, Repeat, While, Branch, HostCall
    return remembered(graph, (sorted(donated), target), generate, records)


def _suits_one_loop(
    costs: CostModel, producer: Stage, consumer: Stage, link: Link, merged: Stage
) -> bool:
    """Return whether loop fusion should merge these two stages."""
    if link not in (Link.VALUES, Link.TOTALS):  # Chains and grids bring the others together.
        return False
    if producer.factors or consumer.factors:  # Tiles need one total, and no store before it.
        return bool(merged.factors) and not merged.early_stores
    # Fused with a sum over its rows, a value that others read could no longer join their chain.
    is_kept = len(merged.stores) > len(consumer.stores)
    sums_rows = 0 in merged.reduced - producer.reduced and len(merged.extents) > 1
    return not (is_kept and sums_rows and merged.volume < costs.largest_cached_value)
