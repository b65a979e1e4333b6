"""Decides where each temporary lives: in registers, in shared memory or in the arena."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Step, all_steps, own_buffers
from ...passes.plan_memory import aligned, plan_arena
from ...passes.tile import tile_bytes
from ..target import VECTOR_BYTES
from .chains import Chain
from .tile_sizes import PRIVATE_BYTES, is_tiny

_MOST_BYTES_IN_REGISTERS = 256


class Homes(NamedTuple):
    """Where a chain keeps its private buffers. Any others are in the arena."""

    in_registers: dict[Buffer, int]
    """Their sizes."""
    in_shared: dict[Buffer, int]
    """Their offsets."""
    shared_bytes: int


def homes_of(chain: Chain) -> Homes:
    (steps,) = chain.blocks
    sizes = {buffer: buffer.nbytes for buffer in chain.private}
    if chain.extent > 1:
        sizes = tile_bytes(chain.private, chain.extent, chain.tile)
    if chain.is_by_thread:
        return Homes(sizes, {}, 0)
    of_block = _used_by_block(steps) if chain.extent == 1 else set(sizes)
    alone = {x: n for x, n in sizes.items() if x not in of_block and n <= _MOST_BYTES_IN_REGISTERS}
    wanted = sorted((x for x in sizes if x not in alone), key=sizes.__getitem__)
    while True:
        offsets, nbytes = plan_arena(steps, {buffer: sizes[buffer] for buffer in wanted})
        if nbytes <= PRIVATE_BYTES:
            return Homes(alone, offsets, nbytes)
        wanted.pop()


def _used_by_block(steps: Sequence[Step]) -> set[Buffer]:
    """What the steps use, but for those that the first thread runs alone."""
    found: set[Buffer] = set()
    for step in itertools.filterfalse(is_tiny, steps):
        found.update(own_buffers(step))
        if not isinstance(step, Stage):
            found.update(*map(_used_by_block, step.blocks))
    return found


def spacing_in_arena(buffer: Buffer) -> int:
    """A private buffer that is left in the arena has a copy for each place on the outer axes."""
    return aligned(buffer.nbytes, VECTOR_BYTES)


def in_arena(steps: Sequence[Step]) -> dict[Buffer, int]:
    used = [buffer for step in all_steps(steps) for buffer in own_buffers(step)]
    sizes = {buffer: buffer.nbytes for buffer in used if buffer.role is Role.TEMPORARY}
    for chain in all_steps(steps):
        if isinstance(chain, Chain):
            homes = homes_of(chain)
            sizes |= {x: spacing_in_arena(x) * math.prod(chain.outer) for x in chain.private}
            for buffer in (*homes.in_registers, *homes.in_shared):
                del sizes[buffer]
    return sizes
