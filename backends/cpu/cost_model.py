"""The CPU's cost model: the tuning constants behind every choice of layout, tile and schedule.

Time is counted in *adds*: the time of one vector addition, about 0.3 ns. Any positive values give
a correct program, since they bear only on speed and rounding.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated

from ..codegen.host import CHOSEN_MODEL, tuned_cache_sizes
from ..loop_ir.cost_model import LoopCosts

KIB, MIB = 2**10, 2**20
Fitted = Annotated[float, "fitted"]


@dataclass(frozen=True)
class CostModel(LoopCosts):
    """Each group of fields names its unit and its source. A `Fitted` weight was first measured on
    Zen 4, and `benchmarks/calibrate.py` refits it. A *chosen* limit was set by hand."""

    # Bytes that a core can count on keeping in a cache. `host_model` scales them to the host's.
    l1_bytes: int = 24 * KIB
    l2_bytes: int = 400 * KIB
    past_l2_bytes: int = 800 * KIB  # Most of a larger array misses L2 within one call,
    far_bytes: int = 2 * MIB  # and all of one this large does from one call to the next.
    l3_bytes: int = 16 * MIB

    # Adds for each vector
    memory_access: Fitted = 1.0  # a load or a store
    streamed_vector: Fitted = 1.5  # a matmul's vector load, which misses L1
    latency: Fitted = 8.0  # an accumulator's update, which the next must wait for
    horizontal_sum: Fitted = 4.0  # reducing one vector to a scalar
    transposed_sum: Fitted = 3.0  # each of several vectors that are reduced together,
    transposed_sum_end: Fitted = 8.0  # and the vector of their totals
    matmul_step: Fitted = 1.03  # a multiply-add in a register tile
    narrow_matmul_step: Fitted = 1.12  # the same, in a tile that is one vector wide
    dot_step: Fitted = 1.06  # the same, with vectors along K
    register_tile_start: Fitted = 0.25  # loading a register tile's other operand afresh

    # Adds for each element
    gathered_element: Fitted = 2.5
    scattered_element: Fitted = 4.0
    transposed_element: Fitted = 0.5  # copying it into another layout
    relayout_risk: Fitted = 1 / 16  # the chance that a later stage must do so
    shuffled_element: Fitted = 1 / 16  # an interleaved access, times the square of its stride

    # Adds for each byte
    from_l1: Fitted = 0.016 / 3  # when the working set fills L1
    from_l2: Fitted = 0.016
    from_l3: Fitted = 0.05
    from_memory: Fitted = 0.2
    updated_byte: Fitted = 0.04  # loading a partial total, adding to it and storing it
    merged_byte: Fitted = 0.1  # writing a chunk's private copy, and reading it to merge it

    # Adds for each event
    loop_step: Fitted = 1.0  # counting and branching
    total_store: Fitted = 2.0  # storing a finished accumulator
    stage_call: Fitted = 25.0
    new_stream: Fitted = 16.0  # starting on another row of an array
    new_far_stream: Fitted = 100.0  # the same, in an array of over `past_l2_bytes`
    chunk_start: Fitted = 100.0
    fork: Fitted = 6000.0  # waking the threads, and waiting for them
    migration: Fitted = 6000.0  # moving a short chain's data between cores; more between dies

    # Ratios
    short_vector: Fitted = 0.75  # of a vector's time, for a tail that fits one half as wide
    shared_epilogue: Fitted = 0.25  # of an epilogue, for each total of a horizontal sum
    shared_gather: Fitted = 0.25  # of a gather, in a register tile that reuses it
    access_overlap: Fitted = 3.0  # of an access's time to the part that arithmetic does not hide
    hidden_wait: Fitted = 0.6  # of the wait for memory, which prefetching hides
    scattered_panel: Fitted = 1.25  # a matmul's slowing when its vectors come from distant rows
    uneven_threads: Fitted = 0.03  # of the work, saved by many chunks; < `chain_tolerance - 1`

    # The price of code, chosen to balance first calls against later ones
    instruction_price: float = 8.0  # adds that one more instruction must save,
    instruction_share: float = 1 / 1000  # and the share of the stage's time that it must
    stage_instructions: int = 300  # a typical stage's instructions, which a last tile repeats
    call_instructions: int = 5
    tiny_points: int = 8  # A stage of at most so many points,
    tiny_instructions: int = 64  # and so many scalar instructions, is inlined.
    longest_function: int = 2500  # instructions, past which a block is outlined
    outlined_function: int = 400  # instructions in each function that it is cut into
    first_batch: int = 500  # instructions; LLVM's start-up takes as long as writing 300
    batch_growth: int = 3  # LLVM's time for an instruction, over Python's

    # Layout, packing, K-blocking and double buffering, chosen
    distant_bytes: int = KIB  # Rows this far apart are separate streams to the prefetcher.
    longest_interleave: int = 4  # elements: the longest stride that is shuffled, not gathered
    packing_reuse: int = 96  # uses of each element that pay for packing it
    packing_coverage: float = 0.5  # the share of a buffer that a matmul must use to pack it
    k_block_terms: int = 192  # the fewest terms that pay for another pass over the totals,
    k_block_reuse: int = 48  # and the fewest uses of each element that do
    smallest_swap: int = 4 * KIB  # bytes; a smaller copy is quicker than looking up addresses

    # Chains and their tiles, chosen
    chain_tolerance: float = 1.04  # the slowing that a join may cost, as a bridge to a better one
    chain_steps: int = 96  # the most steps in a chain
    least_chain: float = 0.25  # forks of work, below which nothing is tiled
    long_merge: float = 4.0  # forks of work, above which the merging of copies is chained too
    long_turn: float = 40.0  # forks of work, above which a loop's turns are shared out one by one
    live_buffers: int = 3  # buffers of a chain that are in use at one time
    most_chunks: int = 64  # It ignores the host's threads, so that any number gives the same bits.
    many_cores: int = 16  # Chunks are balanced for two cores, and for so many
    many_cores_weight: float = 0.2  # with this weight.
    tiles_in_a_sum: int = 128  # tiles whose totals a chunk may add in turn, for accuracy
    most_copied_bytes: int = 16 * MIB  # in all the private copies of a scatter's array
    huge_bytes: int = 256 * MIB  # A larger temporary may need fresh pages on every call,
    huge_byte: float = 2.0  # at so many adds for each byte.
    long_tile: float = 0.001  # the share of a tile's time charged for delaying signals
    register_tile_vectors: int = 4  # a typical register tile's width,
    register_tile_rows: int = 64  # and the rows that share one start

    # Fusion, chosen
    dearest_epilogue: int = 8  # adds; an epilogue is repeated for every accumulator
    least_shared_points: int = 256  # Stages that only read the same share a loop this long,
    most_fused_reductions: int = 6  # if their accumulators are this few.

    # Register tiles, chosen
    map_unrolling: int = 4  # the most vectors in a step of a stage with no reduction
    tile_vectors: int = 12  # the most vectors in a row of a register tile
    tile_rows: int = 16  # the most rows in one
    depth_unrolling: int = 8  # the most accumulators for one total
    operand_registers: int = 2  # registers kept from the accumulators for operands,
    value_registers: int = 12  # and at most so many for the values in between
    short_reduction: int = 9  # steps; the processor runs one such reduction beside the next
    most_streams: int = 8  # distant rows that can be read side by side at full speed
    steps_between_edges: int = 24  # the fewest steps in a row, for each slow one at a pad's edge
    long_dependency: int = 64  # adds in a dependency chain that the processor cannot look past,
    dependency_share: float = 1 / 3  # if they are this share of the arithmetic
    registers_per_dependency: int = 8  # registers that each of the interleaved chains needs
    broad_row: int = 16  # vectors in a row,
    broad_work: int = 512  # and in a call, that pay for interleaving them

    # Sums, peeling and prefetching, chosen
    sum_block: int = 128  # terms after which a sum starts afresh, so that its error grows slowly
    matmul_sum_block: int = 1024  # the same, where the accumulators fill the registers
    interior_share: float = 0.6  # the share of the blocks that must be clear of an edge to peel it
    prefetched_streams: int = 4  # buffers whose next tile a chain prefetches
    prefetching_stage: float = 1 / 8  # of the longest stage's time, for a stage to take part
    prefetched_lines: int = 8  # the most cache lines of a stream that one step asks for
    gather_bytes_ahead: int = 2 * KIB  # A gather prefetches rows this far on,
    fewest_rows_ahead: int = 2  # within these limits.
    most_rows_ahead: int = 16

    # Adds in a whole call or turn, chosen
    work_without_gil: int = 100_000  # 30 µs, against 0.1 µs to release the GIL and take it back
    shortest_timed_turn: int = 1000  # A profile would mostly time its clock in a shorter turn.


# For each level of cache: its bytes on the machine that the defaults suit, and the fields it sets
_CACHES = {
    1: (48 * KIB, ["l1_bytes"]),
    2: (MIB, ["l2_bytes", "past_l2_bytes", "far_bytes"]),
    3: (32 * MIB, ["l3_bytes"]),
}


def host_model() -> CostModel:
    """Return the default model, scaled to those of the host's caches whose sizes are known."""
    return _scaled(*tuned_cache_sizes().items())


@functools.cache
def _scaled(*caches: tuple[int, int]) -> CostModel:
    model, sizes = CostModel(), dict(caches)
    for level, (usual, names) in _CACHES.items():
        scale = sizes.get(level, usual) / usual
        model = replace(model, **{name: round(getattr(model, name) * scale) for name in names})
    return model


def current_model() -> CostModel:
    """Return the model that `using_model` has set, or else the host's."""
    return CHOSEN_MODEL.get() or host_model()


@contextmanager
def using_model(model: CostModel) -> Iterator[None]:
    """Make this thread compile with another model, as the fuzzer and the calibration do."""
    token = CHOSEN_MODEL.set(model)
    try:
        yield
    finally:
        CHOSEN_MODEL.reset(token)
