"""Which tilings suit a GPU, and what each size of tile costs.

A tiling's work counts instructions, cycles of waiting, and the loads that a tile's rows can share.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..expressions import Buffer, Role
from ..stages import Stage
from ..steps import (
    Branch,
    Control,
    Repeat,
    Step,
    While,
    all_stages,
    own_buffers,
)
from ..tilings import WHOLE, Slab, Tiling, Touch, join_all, stage_tiling, touches_of
from . import costs
from .schedule import SCRATCH_BYTES, memory_traffic
from .splits import Split
from .target import SHARED_BYTES, THREADS, Target

PRIVATE_BYTES = SHARED_BYTES - SCRATCH_BYTES
_LARGEST_ROW_OF_A_THREAD = 16
_MOST_WORK_OF_ONE_THREAD = 64
_MOST_RESIDENT = 6
_CACHED_BYTES = 128 * 1024


@dataclass(eq=False, kw_only=True)
class WhileActive(While):
    """Has no test, but a flag for each lane in its first operand. A tile stops when its own are
    clear, so it can run only in a chain."""


class Plan(NamedTuple):
    cost: float
    tiling: Tiling | None = None
    """None for a step that runs apart from any chain."""
    tile: int = 1
    is_by_thread: bool = False


def is_tiny(step: Step) -> bool:
    """Whether one thread does this sooner than a block, which must meet at barriers."""
    return all(
        x.volume == 1 or x.volume * (1 + costs.arithmetic(x.exprs)) <= _MOST_WORK_OF_ONE_THREAD
        for x in all_stages([step])
    )


def is_usually_idle(stage: Stage) -> bool:
    """Whether it copies much of a donated input to a result that is usually that very memory."""
    source = stage.copied
    return source is stage.writes[0].overwrites is not None and stage.volume > THREADS


def trips(step: Control) -> int:
    if isinstance(step, Repeat):
        return step.count
    return costs.USUAL_TRIPS if isinstance(step, While) else 1


def tilings_of(step: Step) -> list[Tiling]:
    """The first, of a single tile, needs nothing of the steps but that they stay on the GPU."""
    if isinstance(step, Split) or (isinstance(step, Stage) and is_usually_idle(step)):
        return []
    if isinstance(step, Stage):
        axes = [axis for axis in step.parallel if step.extents[axis] > 1]
        tiled = [stage_tiling(step, axis, _work(step, axis)) for axis in axes]
        return [Tiling(1, {}, touches_of(step, None), _work(step, None)), *filter(None, tiled)]
    own = {x.storage: Touch(WHOLE, 0, 0, 1, False, False) for x in own_buffers(step)}
    whole = Tiling(1, {}, own, Counter(waiting=costs.SHARED_LATENCY))
    if isinstance(step, Branch) and step.is_check:
        return [whole]
    if not isinstance(step, Repeat | While | Branch):
        return []
    parts = [tilings_of(inner) for block in step.blocks for inner in block]
    if isinstance(step, WhileActive):
        flags = step.operands[0]
        touch = Touch(Slab(flags.shape, 0, 0, 1), flags.nbytes, 1, 1, False, False)
        parts.append([whole, replace(whole, extent=flags.shape[0], touches={flags: touch})])
    elif not isinstance(step, Repeat) or not parts:
        parts.append([whole])
    return [tiling.repeated(trips(step)) for tiling in functools.reduce(join_all, parts)]


def _work(stage: Stage, axis: int | None) -> Counter[str]:
    work: Counter[str] = Counter()
    for expr in stage.exprs:
        work["instructions"] += stage.points(expr.axes) * math.ceil(costs.arithmetic([expr]))
    work["instructions"] += sum(stage.points(access.axes) for access in stage.accesses)
    if stage.factors:
        is_shared = axis is not None and any(not x.axes >> axis & 1 for x in stage.factors)
        work["shareable" if is_shared else "instructions"] += 2 * stage.volume
    if axis is None and is_tiny(stage):
        return Counter(waiting=round(work.total() * costs.INSTRUCTION_LATENCY))
    is_far = any(buffer.role is not Role.TEMPORARY for buffer in stage.reads)
    waiting = costs.BARRIER + (costs.GLOBAL_LATENCY if is_far else costs.SHARED_LATENCY)
    waiting += costs.arithmetic(stage.exprs) * 2 * costs.INSTRUCTION_LATENCY
    work["waiting"] = round(waiting + bool(stage.reduced) * 5 * costs.EXCHANGE)
    return work


def estimate_alone(stage: Stage, target: Target) -> float:
    """As rough as the estimate for a chain, so that the two can be compared."""
    if is_usually_idle(stage):
        return costs.GLOBAL_LATENCY
    work = _work(stage, None)
    instructions = work["instructions"] - stage.volume * 2.5 * bool(stage.factors)
    blocks = min(-(-stage.volume // THREADS), _MOST_RESIDENT * target.processors)
    busy = costs.issue_time(max(0, instructions) / blocks / THREADS, THREADS)
    waiting = max(work["waiting"], costs.GLOBAL_LATENCY) * (2 if stage.factors else 1)
    return costs.launch_time(blocks, _MOST_RESIDENT, busy, waiting, memory_traffic(stage), target)


def plans_for(tiling: Tiling, private: Mapping[Buffer, int], target: Target) -> Iterator[Plan]:
    extent, work = tiling.extent, tiling.work
    own = revisited = reread = 0
    shared = 0.0
    streams: Counter[int] = Counter()
    for buffer, touch in tiling.touches.items():
        if buffer in private:
            own += buffer.nbytes
        elif touch.stride or extent == 1:
            is_in_one_piece = extent == 1 or touch.stride * extent >= touch.nbytes
            streams[costs.LINE if is_in_one_piece else touch.stride] += touch.nbytes
            revisited += touch.nbytes * (touch.stages > 1)
            reread += touch.nbytes * (touch.stages - 1)
        else:
            shared += touch.nbytes * (touch.turns if touch.nbytes > costs.SHARED_BYTES else 1)
    # Only a few temporaries are in use at a time, and they share their memory.
    held = sum(sorted(buffer.nbytes for buffer in private)[-3:])

    def plan(tile: int, is_by_thread: bool) -> Plan:
        rows = THREADS if is_by_thread else tile
        part = min(1, rows / extent)
        instructions = part * (work["instructions"] + work["shareable"] / min(rows, 8))
        spilt = 2.0 * own if held * part > PRIVATE_BYTES and not is_by_thread else 0
        # The more that a tile comes back to, the less of it is still in the cache by then.
        spilt += reread * min(1, revisited * part / _CACHED_BYTES) ** 2
        # A tile of a few columns uses only a part of each sector, or pair of sectors.
        streamed = sum(
            n * max(1, 2 * costs.SECTOR / (stride * rows)) for stride, n in streams.items()
        )
        fetched = (shared + (streamed + spilt) * part) / costs.L2_BYTES
        busy = costs.overlapped(costs.issue_time(instructions / THREADS, THREADS), fetched)
        waiting = work["waiting"] + costs.GLOBAL_LATENCY
        if is_by_thread:
            waiting = instructions / min(rows, extent) * costs.INSTRUCTION_LATENCY
            waiting += costs.GLOBAL_LATENCY
        resident = min(
            _MOST_RESIDENT, int(costs.SHARED_BYTES // min(held * part + 1, PRIVATE_BYTES))
        )
        blocks, nbytes = -(-extent // rows), streams.total() + spilt
        cost = costs.launch_time(blocks, resident, busy, waiting, nbytes, target)
        return Plan(cost, tiling, tile, is_by_thread)

    if extent > 1 and all(x.volume <= _LARGEST_ROW_OF_A_THREAD * extent for x in tiling.axes):
        yield plan(1, is_by_thread=True)
        return
    for power in range(extent.bit_length()):
        yield plan(1 << power, is_by_thread=False)
