"""Memory space assignment and schedule selection: the two passes that settle how stages run.

    chain over 2048 rows, 4 at a time     t is in shared memory
      t[i] = max(x[i, :])                 one block: i1 threads=32 unroll=16 vector=4, i0 threads=4

Both annotate the steps in place: each chain gets its `spaces`, and each stage its `schedule`.
"""

import math
from collections.abc import Iterator, Sequence

from ...loop_ir.expressions import Buffer, Index, Role, argument
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Step, all_stages, all_steps, own_buffers
from ...passes.collapse_loops import flatten
from ...passes.plan_memory import plan_arena
from ...passes.tile import flatten_tile, tile_bytes
from ..ir import (
    TILE,
    Chain,
    Grid,
    MatmulTiles,
    MemorySpaces,
    Schedule,
    SplitK,
    ThreadMapping,
    blocks_launched,
    spacing_in_arena,
)
from ..target import Target
from .matmul_tiles import possible_tiles
from .thread_mapping import Setting, map_to_one_thread, map_to_threads
from .tile_sizes import is_tiny, is_usually_idle


def assign_memory_spaces(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    for chain in _chains(steps):
        chain.spaces = _spaces_of(chain, target)
    return steps


def _chains(steps: Sequence[Step]) -> Iterator[Chain]:
    return (step for step in all_steps(steps) if isinstance(step, Chain))


def _spaces_of(chain: Chain, target: Target) -> MemorySpaces:
    """Put what only one thread uses in registers, and the smallest of the rest in shared memory."""
    (steps,) = chain.blocks
    sizes = {buffer: buffer.nbytes for buffer in chain.private}
    if chain.extent > 1:
        sizes = tile_bytes(chain.private, chain.extent, chain.tile)
    if chain.is_by_thread:
        return MemorySpaces(sizes)
    of_block = set(sizes)
    if chain.extent == 1:  # The first thread runs the tiny steps alone.
        of_block = {y for x in all_steps(steps) if not is_tiny(x, target) for y in own_buffers(x)}
    most = target.costs.most_register_bytes
    alone = {x: nbytes for x, nbytes in sizes.items() if x not in of_block and nbytes <= most}
    wanted = sorted((x for x in sizes if x not in alone), key=sizes.__getitem__)
    while True:
        offsets, nbytes = plan_arena(steps, {buffer: sizes[buffer] for buffer in wanted})
        if nbytes <= target.private_bytes:
            return MemorySpaces(alone, offsets, nbytes)
        wanted.pop()


def plan_global_memory(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Return the offset in the arena of each temporary in global memory, and the arena's size."""
    used = [buffer for step in all_steps(steps) for buffer in own_buffers(step)]
    sizes = {buffer: buffer.nbytes for buffer in used if buffer.role is Role.TEMPORARY}
    for chain in _chains(steps):
        sizes |= {x: spacing_in_arena(x) * math.prod(chain.outer) for x in chain.private}
        for buffer in (*chain.spaces.register_sizes, *chain.spaces.shared_offsets):
            del sizes[buffer]
    return plan_arena(steps, sizes)


def choose_schedules(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    """Give each stage its schedule, and each grid the occupancy that it must allow."""
    for grid in (step for step in all_steps(steps) if isinstance(step, Grid)):
        for step in grid.blocks[0]:
            for stage in all_stages([step]):
                if isinstance(step, Chain):
                    stage.schedule = _in_chain(stage, step, target)
                else:
                    stage.schedule = _alone(stage, target)
        is_crowded = sum(map(blocks_launched, grid.blocks[0])) > target.processors
        # Before capability 8.0 a second block of a matmul would find no shared memory anyway.
        grid.resident = 2 if is_crowded and target.capability >= 80 else 1
    return steps


def best_mapping(nest: Stage, target: Target, chunks: int | None) -> ThreadMapping | MatmulTiles:
    """Return the fastest way to run a flattened stage that has its blocks to itself."""
    found: list[ThreadMapping | MatmulTiles] = [map_to_threads(nest, Setting(target, chunks))]
    found += possible_tiles(nest, target, chunks)
    return min(found, key=lambda mapping: mapping.cost)


def _alone(stage: Stage, target: Target) -> Schedule:
    nest = flatten(stage, {})
    mapping = best_mapping(nest, target, stage.chunks if isinstance(stage, SplitK) else 1)
    if is_usually_idle(stage):  # A few blocks take turns, so that having no work costs little.
        blocks = min(mapping.blocks, target.costs.idle_waves * target.processors)
        return Schedule(nest, mapping, blocks, is_usually_idle=True)
    return Schedule(nest, mapping, mapping.blocks)


def _in_chain(stage: Stage, chain: Chain, target: Target) -> Schedule:
    """Return the schedule of one tile of a stage, for the block or the thread that takes it."""
    spaces, rest = chain.spaces, chain.extent % chain.tile
    if stage.tile_axis is None:
        nest = flatten(stage, {})
    else:
        own = {x: chain.private[x] for x in (*spaces.register_sizes, *spaces.shared_offsets)}
        origin = Index(((argument(TILE), chain.tile),))
        nest = flatten_tile(stage, chain.tile, origin, own, chain.tile, keeps_axis=bool(rest))
    stored = list(dict.fromkeys(map(spaces.of, stage.writes)))
    if chain.is_by_thread or (chain.extent == 1 and is_tiny(stage, target)):
        return Schedule(nest, map_to_one_thread(nest, target), is_single_thread=True, spaces=stored)
    neighbours = min(target.costs.most_neighbours, -(-blocks_launched(chain) // target.processors))
    setting = Setting(target, 1, neighbours, stage.tile_axis if rest else None, rest)
    return Schedule(nest, map_to_threads(nest, setting, spaces.shared_offsets), spaces=stored)
