"""Rewrites a batched loop so that its lanes never meet, and one kernel can take each to its end.

Two things would tie them together. Scalars that all share, such as a counter, get a copy in each
lane. And a `while` that runs as long as any lane is active is told which are.
"""

import functools
import itertools
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

from ...loop_ir.expressions import Access, Buffer, Index, Role, load
from ...loop_ir.stages import Stage, map_stage
from ...loop_ir.steps import (
    Control,
    Repeat,
    Step,
    While,
    all_stages,
    count_readers,
    count_users,
    map_stages,
)
from ...passes.tile import Tiling, join_all
from ..target import Target
from .chains import cost_in_chains
from .tile_sizes import WhileActive, is_tiny, tilings_of

_MOST_COPIED_BYTES = 128


def separate_lanes(steps: Sequence[Step], target: Target) -> list[Step]:
    users, readers = count_users(steps), count_readers(steps)

    def in_block(block: Sequence[Step]) -> list[Step]:
        return [x for step in block for x in ([step] if isinstance(step, Stage) else best(step))]

    def best(step: Control) -> Sequence[Step]:
        inside = count_readers([step])
        step = step.map_blocks(in_block)
        separated = _separated(step, {x for x in step.writes if readers[x] > inside[x]})
        if separated is None:
            return [step]
        costs = [
            cost_in_chains(x, ChainMap(users, count_users(x)), target) for x in ([step], separated)
        ]
        return separated if costs[1] < costs[0] else [step]

    return in_block(steps)


def _separated(step: Control, read_outside: set[Buffer]) -> list[Step] | None:
    loop = _by_flags(step)
    if not isinstance(loop, Repeat | WhileActive):
        return None
    stages = list(all_stages([loop]))
    parts = [tilings_of(stage) for stage in itertools.filterfalse(is_tiny, stages)]
    tilings = functools.reduce(join_all, parts) if parts else []
    tiling = max(tilings, key=lambda tiling: tiling.extent, default=None)
    if tiling is None or tiling.extent == 1 or (loop is step and len(parts) == len(stages)):
        return None
    common = [stage for stage in stages if stage not in tiling.axes]
    scalars = dict.fromkeys(buffer for stage in common for buffer in stage.writes)
    in_lanes = {buffer for stage in tiling.axes for buffer in stage.writes}
    if any(buffer in in_lanes for stage in common for buffer in (*stage.reads, *stage.writes)):
        return None
    if any(x.nbytes > _MOST_COPIED_BYTES or x.role is not Role.TEMPORARY for x in scalars):
        return None
    if not scalars.keys().isdisjoint(loop.operands):  # So few lanes that their flags are tiny
        return None
    copies = {x: Buffer((tiling.extent, *x.shape), x.dtype) for x in scalars}
    (result,) = map_stages([loop], lambda stage: _in_each_lane(stage, tiling, copies))
    if not any(found.extent > 1 for found in tilings_of(result)):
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


def _by_flags(loop: Control) -> Control:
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


def _in_each_lane(stage: Stage, tiling: Tiling, copies: dict[Buffer, Buffer]) -> Stage:
    lane = Index.of(tiling.axes.get(stage, len(stage.extents)))
    if stage not in tiling.axes:
        stage = replace(stage, extents=(*stage.extents, tiling.extent))

    def own(access: Access) -> Access:
        if access.buffer not in copies:
            return access
        return Access(copies[access.buffer], (lane, *access.indices), access.mask)

    return stage.with_accesses(own)
