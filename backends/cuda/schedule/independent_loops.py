"""Privatisation in batched loops: part a batch's members, so one kernel can take each to its end.

    while any(active):            for each member b:
        t += dt                       while active[b]:
        x[b] = f(x[b], t)                 t[b] += dt; x[b] = f(x[b], t[b])

Two things tie the members together: scalars that all share, and a test of whether any is active.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ...loop_ir.expressions import Access, Buffer, Index, Role, load
from ...loop_ir.stages import Stage, map_stage
from ...loop_ir.steps import Repeat, Step, While, all_stages, count_readers, count_users, map_stages
from ...passes.tile import Tiling, join_all
from ..ir import WhileActive
from ..target import Target
from .chains import ChainFormer
from .split_reduction import split_reductions
from .tile_sizes import is_tiny, tilings_of


def separate_batched_loops(steps: Sequence[Step], target: Target) -> list[Step]:
    """Separate the members of each loop whose chains are then the cheaper."""
    former, readers = ChainFormer(count_users(steps), target), count_readers(steps)

    def in_block(block: Sequence[Step]) -> list[Step]:
        return [x for step in block for x in best(step)]

    def best(step: Step) -> list[Step]:
        def cost(version: list[Step]) -> float:
            split = split_reductions(version, target)
            return former.replacing(step, split).form(split)[1]

        if isinstance(step, Stage):
            return [step]
        inside, loop = count_readers([step]), step.map_blocks(in_block)
        separated = _separated(loop, {x for x in loop.writes if readers[x] > inside[x]}, target)
        return min([loop], separated, key=cost) if separated else [loop]

    return in_block(steps)


def _separated(step: Step, read_outside: set[Buffer], target: Target) -> list[Step] | None:
    """Return steps that run the loop with its members apart, if it has any that can be parted."""
    loop = _by_flags(step)
    if not isinstance(loop, Repeat | WhileActive):
        return None
    stages = list(all_stages([loop]))
    parts = [tilings_of(stage, target) for stage in stages if not is_tiny(stage, target)]
    tilings = functools.reduce(join_all, parts) if parts else []
    tiling = max(tilings, key=lambda tiling: tiling.extent, default=None)
    if tiling is None or tiling.extent == 1 or (loop is step and len(parts) == len(stages)):
        return None
    common = [stage for stage in stages if stage not in tiling.axes]
    scalars = dict.fromkeys(buffer for stage in common for buffer in stage.writes)
    batched = {buffer for stage in tiling.axes for buffer in stage.writes}
    if any(buffer in batched for stage in common for buffer in (*stage.reads, *stage.writes)):
        return None
    most = target.costs.most_privatised_bytes
    if any(x.nbytes > most or x.role is not Role.TEMPORARY for x in scalars):
        return None
    if not scalars.keys().isdisjoint(loop.operands):  # So few members that their flags are tiny
        return None
    copies = {x: Buffer((tiling.extent, *x.shape), x.dtype) for x in scalars}
    (result,) = map_stages([loop], lambda stage: _for_each_member(stage, tiling, copies))
    if not any(found.extent > 1 for found in tilings_of(result, target)):
        return None

    def copy_in(buffer: Buffer) -> Stage:
        return map_stage(copies[buffer], lambda at: load(Access(buffer, at[1:])))

    def copy_back(buffer: Buffer) -> Stage:
        return map_stage(buffer, lambda at: load(Access(copies[buffer], (Index(), *at))))

    carried = _read_before_written(stages)
    return [
        *(copy_in(x) for x in copies if x in carried or x in read_outside),
        result,
        *(copy_back(x) for x in copies if x in read_outside),
    ]


def _by_flags(loop: Step) -> Step:
    """Return a `while` whose test is only `any(flags)` as a loop that reads the flags itself."""
    match loop:
        case While(is_masked=True, blocks=[[Stage(loads=[flags], extents=[_] as extents)], body]):
            if flags.indices == (Index.of(0),) and flags.buffer.shape == extents:
                operands = [flags.buffer, *loop.operands[1:]]
                return WhileActive(blocks=[[], body], operands=operands, results=loop.results)
    return loop


def _read_before_written(stages: Sequence[Stage]) -> set[Buffer]:
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for stage in stages:
        read.update(buffer for buffer in stage.reads if buffer not in written)
        written.update(x.access.buffer for x in stage.stores if stage.covers(x.access))
    return read


def _for_each_member(stage: Stage, tiling: Tiling, copies: dict[Buffer, Buffer]) -> Stage:
    """Return the stage with each member of the batch using its own copy of the scalars."""
    member = Index.of(tiling.axes.get(stage, len(stage.extents)))
    if stage not in tiling.axes:
        stage = replace(stage, extents=(*stage.extents, tiling.extent))

    def own(access: Access) -> Access:
        if access.buffer not in copies:
            return access
        return Access(copies[access.buffer], (member, *access.indices), access.mask)

    return stage.with_accesses(own)
