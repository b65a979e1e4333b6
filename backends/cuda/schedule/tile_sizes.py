"""Tile size selection for chains: which tilings suit a GPU, and what each size of tile costs.

A tiling's work counts instructions, cycles of waiting, and the loads that a tile's rows can share.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import USUAL_TRIPS, Branch, Repeat, Step, While, all_stages, own_buffers
from ...passes.tile import WHOLE, Slab, Tiling, Touch, join_all, stage_tiling, touches_of
from ..ir import SplitK, WhileActive
from ..target import LINE, PROCESSOR_SHARED_BYTES, SECTOR, THREADS, Target
from .thread_mapping import arithmetic, memory_traffic


class TileChoice(NamedTuple):
    cost: float
    tiling: Tiling | None = None  # None for a step that runs apart from any chain
    tile: int = 1
    is_by_thread: bool = False
    outer: Sequence[Tiling] = ()  # further axes, along which a team has a single place


def is_tiny(step: Step, target: Target) -> bool:
    """Return whether one thread does this sooner than a block, which must meet at barriers."""
    most, stages = target.costs.most_tiny_instructions, all_stages([step])
    return all(x.volume == 1 or x.volume * (1 + arithmetic(x.exprs)) <= most for x in stages)


def is_usually_idle(stage: Stage) -> bool:
    """Return whether it copies much of a donated input to a result that may be that very memory."""
    return stage.copied is stage.writes[0].overwrites is not None and stage.volume > THREADS


def _trips(step: Step) -> int:
    return step.count if isinstance(step, Repeat) else USUAL_TRIPS if isinstance(step, While) else 1


def tilings_of(step: Step, target: Target) -> list[Tiling]:
    """Return the ways in which a chain could take this step. The first, of a single tile, needs
    nothing of the step but that it stays on the GPU."""
    costs = target.costs
    if isinstance(step, Stage):
        # A deep and large matmul gains more from tiles in shared memory than from its neighbours.
        is_heavy = step.volume >= max(costs.heavy_volume, costs.heavy_depth * step.totals)
        if isinstance(step, SplitK) or is_usually_idle(step) or (is_heavy and step.factors):
            return []
        axes = [axis for axis in step.parallel if step.extents[axis] > 1]
        tiled = [stage_tiling(step, axis, Counter(_work(step, axis, target))) for axis in axes]
        whole = Tiling(1, {}, touches_of(step, None), Counter(_work(step, None, target)))
        return [whole, *filter(None, tiled)]
    own = {x.storage: Touch(WHOLE, 0, 0, 1, False, False) for x in own_buffers(step)}
    whole = Tiling(1, {}, own, Counter(waiting=round(costs.shared_latency)))
    if isinstance(step, Branch) and step.is_check:
        return [whole]
    if not isinstance(step, Repeat | While | Branch):
        return []
    parts = [tilings_of(inner, target) for block in step.blocks for inner in block]
    if isinstance(step, WhileActive):
        flags = step.operands[0]
        touch = Touch(Slab(flags.shape, 0, 0, 1), flags.nbytes, 1, 1, False, False)
        parts.append([whole, replace(whole, extent=flags.shape[0], touches={flags: touch})])
    elif not isinstance(step, Repeat) or not parts:
        parts.append([whole])
    return [tiling.repeated(_trips(step)) for tiling in functools.reduce(join_all, parts)]


def _work(stage: Stage, axis: int | None, target: Target) -> dict[str, float]:
    """Return a stage's work of each kind, if it is tiled along `axis` or is a single tile."""
    costs = target.costs
    instructions = sum(stage.points(x.axes) * arithmetic([x]) for x in stage.exprs)
    instructions += costs.access_instructions * sum(stage.points(x.axes) for x in stage.accesses)
    if axis is None and is_tiny(stage, target):
        return {"waiting": instructions * costs.instruction_latency}
    is_far = any(buffer.role is not Role.TEMPORARY for buffer in stage.reads)
    waiting = costs.step_wait + (costs.global_latency if is_far else costs.shared_latency)
    waiting += arithmetic(stage.exprs) * costs.instruction_latency
    waiting += bool(stage.reduced) * costs.reduction_wait
    work = {"instructions": instructions, "waiting": waiting, "stages": 1}
    if stage.factors:
        is_shared = axis is not None and any(not x.axes >> axis & 1 for x in stage.factors)
        work["shareable" if is_shared else "loads"] = costs.chained_term * stage.volume
    return work


def estimate_alone(stage: Stage, target: Target) -> float:
    """Return a stage's time outside a chain, as roughly as a chain's, so that the two compare."""
    costs = target.costs
    if is_usually_idle(stage):
        return costs.global_latency
    work = _work(stage, None, target)
    instructions, waiting = work.get("instructions", 0), max(work["waiting"], costs.global_latency)
    if stage.factors:
        instructions = max(0, instructions + (costs.lone_term - 1) * stage.volume)
        waiting *= costs.matmul_waits
    blocks = min(-(-stage.volume // THREADS), costs.most_resident * target.processors)
    nbytes = memory_traffic(stage)
    fetching = costs.fetch_slowdown * nbytes / blocks / costs.l2_rate
    busy = target.overlapped(target.issue_time(instructions / blocks / THREADS), fetching)
    return target.launch_time(blocks, costs.most_resident, busy, waiting, nbytes, math.inf)


def estimate_by_host(step: Step, turn: float, target: Target) -> float:
    """Return the time of control flow that the host runs, if its blocks take `turn` together."""
    waiting = 0 if isinstance(step, Repeat) else target.costs.host_wait
    return _trips(step) * (waiting + target.costs.launch + turn)


def tile_choices(
    tilings: Sequence[Tiling], users: Mapping[Buffer, int], target: Target
) -> Iterator[TileChoice]:
    """Yield the sizes of tile for each tiling, both alone and within those that come before it."""
    outer: list[Tiling] = []
    for tiling in tilings:
        yield from _choices(tiling, (), users, target)
        is_new = all(other.axes[x] != axis for other in outer for x, axis in tiling.axes.items())
        if tiling.extent > 1 and is_new:
            if outer:
                yield from _choices(tiling, tuple(outer), users, target)
            outer.append(tiling)


def private_in_all(tilings: Sequence[Tiling], users: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """Return the temporaries that every tiling confines to a tile, with the first's dimensions."""
    first, *others = [tiling.private_buffers(users) for tiling in tilings]
    return {x: dimension for x, dimension in first.items() if all(x in own for own in others)}


def _choices(
    tiling: Tiling, outer: Sequence[Tiling], users: Mapping[Buffer, int], target: Target
) -> Iterator[TileChoice]:
    """Yield each size of tile with its cost. Sizes are in bytes, for one place along `outer`."""
    costs, extent, work, room = target.costs, tiling.extent, tiling.work, target.private_bytes
    places, private = math.prod(x.extent for x in outer), private_in_all([tiling, *outer], users)
    sizes = sorted(buffer.nbytes / places for buffer in private)
    all_private, live = sum(sizes), sum(sizes[-costs.live_buffers :])
    traffic = common = revisited = reread = scattered = 0.0
    # What the tiles share out, by how many consecutive bytes a row has
    streams: dict[int, float] = defaultdict(float)
    for buffer, touch in tiling.touches.items():
        if buffer in private:
            continue
        strides = [x.touches[buffer].stride for x in outer]
        nbytes = touch.nbytes / math.prod(compress([x.extent for x in outer], strides))
        traffic += touch.nbytes
        if touch.stride or extent == 1:
            is_in_one_piece = extent == 1 or touch.stride * extent >= touch.nbytes
            streams[LINE if is_in_one_piece else touch.stride] += nbytes
            scattered += nbytes * min(touch.stride, SECTOR) / buffer.dtype.itemsize
            revisited += nbytes * (touch.stages > 1)
            reread += nbytes * (touch.stages - 1)
        else:
            common += nbytes * (touch.turns if nbytes > PROCESSOR_SHARED_BYTES else 1)

    def cost(rows: int, is_by_thread: bool) -> float:
        blocks = -(-extent * places // rows) if is_by_thread else -(-extent // rows) * places
        rows = min(rows, extent * places)
        part, reuse = rows / extent, costs.most_reuse
        loads = work["shareable"] / min(rows, reuse) + work["loads"] / reuse**0.5
        instructions = (work["instructions"] + loads) * part / places
        if is_by_thread:  # Then even the parts of one row travel apart.
            held, streamed = 0.0, scattered
            waiting = instructions / rows * costs.instruction_latency
        else:
            held, waiting = live * part, work["waiting"]
            instructions += work["stages"] * costs.least_instructions
            # A tile of a few columns uses only a part of each pair of sectors.
            streamed = sum(n * max(1, 2 * SECTOR / (x * rows)) for x, n in streams.items())
        # The more that a tile comes back to, the less of it is still in the cache by then.
        evicted = min(1, revisited * part / costs.l1_bytes) ** 2
        spilt = 2 * all_private * (held > room) + reread * evicted
        fetching = costs.fetch_slowdown * (common + (streamed + spilt) * part) / costs.l2_rate
        busy = target.overlapped(target.issue_time(instructions / THREADS), fetching)
        resident = min(costs.most_resident, int(PROCESSOR_SHARED_BYTES // min(held + 1, room)))
        latency, nbytes = waiting + costs.global_latency, traffic + spilt * places
        return target.launch_time(blocks, resident, busy, latency, nbytes, math.inf)

    most = costs.largest_thread_row * extent * places
    if extent > 1 and all(stage.volume <= most for stage in tiling.axes):
        yield TileChoice(cost(THREADS, True), tiling, 1, True, outer)
    for power in range(extent.bit_length()):
        yield TileChoice(cost(1 << power, False), tiling, 1 << power, False, outer)
