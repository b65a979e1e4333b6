"""The tuning constants behind every choice that the GPU's passes make.

Times are in cycles of a multiprocessor, about 0.55 ns, and a word is 4 bytes of a thread's
registers. Fitted figures are weights, and some exceed what the hardware can do.
"""

from dataclasses import dataclass

from ..loop_ir.cost_model import LoopCosts


@dataclass(frozen=True)
class CostModel(LoopCosts):
    """Any positive values give a correct program. Each group of fields names its source."""

    # For an H100. Those that are not round were fitted to the times of some 5,000 schedules of 70
    # stages, so that the cheapest schedule by the model is among the fastest.
    launch: float = 1200.0  # cycles
    split_launch: float = 2400.0  # cycles for a kernel that finishes a split reduction
    host_wait: float = 25_000.0  # cycles for the host to learn a value
    new_block: float = 83.0  # cycles to start a block
    new_instruction: float = 0.6  # cycles to meet an instruction for the first time
    cache_pass: float = 0.86  # cycles for a pass through the first-level cache
    partial_byte: float = 0.18  # cycles to write a byte of partial totals, and read it again
    global_latency: float = 280.0  # cycles
    shared_latency: float = 40.0  # cycles
    barrier_latency: float = 40.0  # cycles
    panel_latency: float = 64.0  # cycles for each turn of a matmul's loop over panels
    shuffle_latency: float = 24.0  # cycles
    instruction_latency: float = 3.3  # cycles
    miss_slowdown: float = 2.2  # times longer that a load waits if it misses the L2 cache
    unrolled_by_driver: float = 17.0  # instructions of a loop that the driver lets wait together
    issue_rate: float = 5.4  # instructions of a warp in a cycle
    l2_rate: float = 66.0  # bytes in a cycle
    memory_rate: float = 13.0  # bytes in a cycle
    l2_bytes: int = 24 << 20  # that a stage can count on finding in the L2 cache
    tensor_instruction: float = 6.6  # ordinary instructions
    word_slowdown: float = 0.003  # share by which a map slows for each word that a thread holds
    overlap: float = 2.7  # order of the norm in which simultaneous costs add up, at least 1
    l2_piece: float = 52.0  # bytes' worth of time to start a consecutive run in the L2 cache
    memory_piece: float = 22.0  # bytes' worth of time to start one in memory
    part_sector: float = 200.0  # bytes' worth of time to write only a part of a sector

    # For chains, fitted on an H100 to the times of whole programs
    saved_by_joining: float = 1200.0  # cycles
    step_wait: float = 40.0  # cycles for each stage
    reduction_wait: float = 120.0  # further cycles for a reduction
    access_instructions: float = 1.0  # for each element that is loaded or stored
    least_instructions: float = 256.0  # of a stage in a block, however few points it has
    chained_term: float = 4.5  # instructions to load a term of a matmul, if no rows share them
    lone_term: float = 1.1  # instructions for a term of a matmul that has the GPU to itself
    matmul_waits: float = 2.0  # times longer than a map that a matmul waits
    fetch_slowdown: float = 1.3  # times more bytes that move than are needed

    # Rough counts in the generated code
    loop_instructions: int = 3  # for each trip
    address_instructions: int = 2  # for each access
    axis_instructions: int = 4  # to find a thread's place on an axis
    panel_instructions: float = 12.0  # for each turn of a matmul's loop over panels
    panel_load_instructions: int = 5  # for each load of a panel
    matmul_instructions: int = 60  # outside a matmul's loop
    spare_words: int = 24  # that a thread needs besides its values
    matmul_spare_words: int = 40  # likewise in a matmul
    address_words: int = 7  # for an element of a panel with an address and a guard of its own

    # Limits on a stage's schedule, set by hand
    most_unroll: int = 32  # places along one axis
    most_instructions: int = 1200  # in a stage's unrolled code
    most_words: int = 96  # of accumulators and loaded values, which leaves registers for all else
    most_serial_terms: int = 2048  # that a thread adds one after another, which loses accuracy
    first_waves: int = 4  # blocks for each multiprocessor, where the search for split-K starts
    idle_waves: int = 2  # blocks for each multiprocessor, of a copy that is usually skipped
    most_neighbours: int = 4  # blocks of a chain that are taken to share a multiprocessor
    smallest_split: int = 16_384  # points of a reduction that may be split
    fewest_split_terms: int = 64  # in each total of such a reduction, at least 2
    smallest_matmul: int = 2**18  # points of a matmul that may pass through shared memory
    most_panel_products: int = 1024  # multiply-adds of a word in a thread's turn
    most_accumulator_words: int = 64  # in a matmul, if two blocks are to share a multiprocessor
    most_matmul_words: int = 128  # likewise in all
    most_epilogue_instructions: int = 2500  # for all of a thread's totals in a matmul

    # Limits on fusion, chains and launches, set by hand
    largest_cached_value: int = 2**21  # points of a value that is better read again than fused
    smallest_shared_read: int = 4 << 20  # bytes; readers of less find it in the cache anyway
    longest_chain: int = 96  # steps
    largest_thread_row: int = 16  # points of a stage that a thread takes through a chain alone
    most_tiny_instructions: int = 64  # of a stage that one thread does sooner than a block
    heavy_volume: int = 2**26  # points of a matmul that joins no chain, if it is also deep
    heavy_depth: int = 256  # terms in each total of such a matmul
    most_resident: int = 6  # blocks of a chain on a multiprocessor
    most_reuse: int = 8  # terms of a matmul that can use one loaded value
    live_buffers: int = 3  # temporaries of a chain that are in use at a time
    l1_bytes: int = 100 * 1024  # that a tile can come back to before all have left the cache
    most_private_bytes: int = 40 * 1024  # of a chain's temporaries in shared memory
    most_register_bytes: int = 256  # of a temporary in one thread's registers
    most_privatised_bytes: int = 128  # of a loop's shared state that each member may copy
    long_kernel: float = 10_800.0  # cycles, above which a kernel is choosy about sharing a launch
    most_fused_kernels: int = 32  # in one launch
    furthest_move: int = 2  # launches by which a long kernel may move up
    most_recorded_launches: int = 512  # in a CUDA graph: enough to hide the cost of a replay
    turns_ahead: int = 16  # that the host's loop may queue, which run on after a Ctrl-C
    poll_instructions: int = 2**20  # between a `while` loop's reads of the host's memory
