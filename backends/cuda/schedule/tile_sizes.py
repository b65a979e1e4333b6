"""Which tilings suit a GPU, and what each size of tile costs.

A tiling's work counts instructions, cycles of waiting, and the loads that a tile's rows can share.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import (
    USUAL_TRIPS,
    Branch,
    Control,
    Repeat,
    Step,
    While,
    all_stages,
    own_buffers,
)
from ...passes.tile import WHOLE, Slab, Tiling, Touch, join_all, stage_tiling, touches_of
from .. import cost_model
from ..target import SHARED_BYTES, THREADS, Target
from .mapping import memory_traffic
from .split_reduction import Split
from .thread_mapping import SCRATCH_BYTES

PRIVATE_BYTES = SHARED_BYTES - SCRATCH_BYTES
_LARGEST_ROW_OF_A_THREAD = 16
_MOST_WORK_OF_ONE_THREAD = 64
_HEAVY_VOLUME, _HEAVY_DEPTH = 2**26, 256
_MOST_RESIDENT = 6
_MOST_SHARING = 8
"""How many of a product's terms can use one loaded value."""
_LIVE_BUFFERS = 3
"""Only a few temporaries are in use at a time, and they share their memory."""
_CACHED_BYTES = 100 * 1024

# Fitted, like `costs`, but to the times of whole programs
_ACCESS = 1.0
_PRODUCT_LOADS = 4.5
"""For each term of a product in a chain, if no rows share them."""
_PRODUCT_ALONE = 1.1
"""Instructions for each term of a product that has the GPU to itself."""
_PRODUCT_WAITS = 2.0
_STEP_WAIT = 40.0
_REDUCTION_WAIT = 120.0
_FETCH = 1.3
_LEAST_WORK = 256.0
"""Of a stage in a block, in instructions, however few points it has."""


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
    outer: Sequence[Tiling] = ()
    """Further axes, along which a team has a single place."""


def is_tiny(step: Step) -> bool:
    """Whether one thread does this sooner than a block, which must meet at barriers."""
    return all(
        x.volume == 1 or x.volume * (1 + cost_model.arithmetic(x.exprs)) <= _MOST_WORK_OF_ONE_THREAD
        for x in all_stages([step])
    )


def is_usually_idle(stage: Stage) -> bool:
    """Whether it copies much of a donated input to a result that is usually that very memory."""
    source = stage.copied
    return source is stage.writes[0].overwrites is not None and stage.volume > THREADS


def trips(step: Control) -> int:
    if isinstance(step, Repeat):
        return step.count
    return USUAL_TRIPS if isinstance(step, While) else 1


def _runs_apart(stage: Stage) -> bool:
    """A deep and large product gains more from tiles in shared memory than from its neighbours."""
    is_heavy = stage.volume >= max(_HEAVY_VOLUME, _HEAVY_DEPTH * stage.totals)
    return isinstance(stage, Split) or is_usually_idle(stage) or (is_heavy and bool(stage.factors))


def tilings_of(step: Step) -> list[Tiling]:
    """The first, of a single tile, needs nothing of the steps but that they stay on the GPU."""
    if isinstance(step, Stage) and _runs_apart(step):
        return []
    if isinstance(step, Stage):
        axes = [axis for axis in step.parallel if step.extents[axis] > 1]
        tiled = [stage_tiling(step, axis, Counter(_work(step, axis))) for axis in axes]
        return [
            Tiling(1, {}, touches_of(step, None), Counter(_work(step, None))),
            *filter(None, tiled),
        ]
    own = {x.storage: Touch(WHOLE, 0, 0, 1, False, False) for x in own_buffers(step)}
    whole = Tiling(1, {}, own, Counter(waiting=round(cost_model.SHARED_LATENCY)))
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


def _work(stage: Stage, axis: int | None) -> dict[str, float]:
    instructions = sum(stage.points(x.axes) * cost_model.arithmetic([x]) for x in stage.exprs)
    instructions += _ACCESS * sum(stage.points(access.axes) for access in stage.accesses)
    if axis is None and is_tiny(stage):
        return {"waiting": instructions * cost_model.INSTRUCTION_LATENCY}
    is_far = any(buffer.role is not Role.TEMPORARY for buffer in stage.reads)
    waiting = _STEP_WAIT + (cost_model.GLOBAL_LATENCY if is_far else cost_model.SHARED_LATENCY)
    waiting += cost_model.arithmetic(stage.exprs) * cost_model.INSTRUCTION_LATENCY
    work = {
        "instructions": instructions,
        "waiting": waiting + bool(stage.reduced) * _REDUCTION_WAIT,
        "stages": 1,
    }
    if stage.factors:
        is_shared = axis is not None and any(not x.axes >> axis & 1 for x in stage.factors)
        work["shareable" if is_shared else "loads"] = _PRODUCT_LOADS * stage.volume
    return work


def estimate_alone(stage: Stage, target: Target) -> float:
    """As rough as the estimate for a chain, so that the two can be compared."""
    if is_usually_idle(stage):
        return cost_model.GLOBAL_LATENCY
    work = _work(stage, None)
    instructions = work.get("instructions", 0)
    waiting = max(work["waiting"], cost_model.GLOBAL_LATENCY)
    if stage.factors:
        instructions += (_PRODUCT_ALONE - 1) * stage.volume
        waiting *= _PRODUCT_WAITS
    blocks = min(-(-stage.volume // THREADS), _MOST_RESIDENT * target.processors)
    busy = cost_model.issue_time(instructions / blocks / THREADS, THREADS)
    nbytes = memory_traffic(stage)
    busy = cost_model.overlapped(busy, _FETCH * nbytes / blocks / cost_model.L2_BYTES)
    return cost_model.launch_time(blocks, _MOST_RESIDENT, busy, waiting, nbytes, target)


def plans_for(
    tilings: Sequence[Tiling], users: Mapping[Buffer, int], target: Target
) -> Iterator[Plan]:
    """Each tiling alone, and within those that come before it."""
    outer: list[Tiling] = []
    for tiling in tilings:
        yield from _Estimate(tiling, (), users, target).plans()
        is_new = all(other.axes[x] != axis for other in outer for x, axis in tiling.axes.items())
        if tiling.extent > 1 and is_new:
            if outer:
                yield from _Estimate(tiling, tuple(outer), users, target).plans()
            outer.append(tiling)


def private_in_all(tilings: Sequence[Tiling], users: Mapping[Buffer, int]) -> dict[Buffer, int]:
    """With their dimensions in the first."""
    first, *others = [tiling.private_buffers(users) for tiling in tilings]
    return {x: dimension for x, dimension in first.items() if all(x in own for own in others)}


class _Estimate:
    """Sizes are in bytes, for one place along the outer axes."""

    def __init__(
        self, tiling: Tiling, outer: Sequence[Tiling], users: Mapping[Buffer, int], target: Target
    ) -> None:
        self.tiling, self.outer, self.target = tiling, outer, target
        self.places = math.prod(x.extent for x in outer)
        private = private_in_all([tiling, *outer], users)
        sizes = sorted(buffer.nbytes / self.places for buffer in private)
        self.private = sum(sizes)
        self.held = sum(sizes[-_LIVE_BUFFERS:])
        self.traffic = self.common = self.revisited = self.reread = self.scattered = 0.0
        self.streams: dict[int, float] = defaultdict(float)
        """What the tiles share out, by how many consecutive bytes a row has."""
        for buffer, touch in tiling.touches.items():
            if buffer in private:
                continue
            strides = [x.touches[buffer].stride for x in outer]
            nbytes = touch.nbytes / math.prod(compress([x.extent for x in outer], strides))
            self.traffic += touch.nbytes
            if touch.stride or tiling.extent == 1:
                is_in_one_piece = tiling.extent == 1 or touch.stride * tiling.extent >= touch.nbytes
                self.streams[cost_model.LINE if is_in_one_piece else touch.stride] += nbytes
                self.scattered += (
                    nbytes * min(touch.stride, cost_model.SECTOR) / buffer.dtype.itemsize
                )
                self.revisited += nbytes * (touch.stages > 1)
                self.reread += nbytes * (touch.stages - 1)
            else:
                self.common += nbytes * (touch.turns if nbytes > cost_model.SHARED_BYTES else 1)

    def plans(self) -> Iterator[Plan]:
        extent = self.tiling.extent
        most = _LARGEST_ROW_OF_A_THREAD * extent * self.places
        if extent > 1 and all(stage.volume <= most for stage in self.tiling.axes):
            yield Plan(self.cost(THREADS, True), self.tiling, 1, True, self.outer)
        for power in range(extent.bit_length()):
            yield Plan(self.cost(1 << power, False), self.tiling, 1 << power, False, self.outer)

    def cost(self, rows: int, is_by_thread: bool) -> float:
        """If a block has so many rows."""
        extent, work = self.tiling.extent, self.tiling.work
        blocks = (
            -(-extent * self.places // rows) if is_by_thread else -(-extent // rows) * self.places
        )
        rows = min(rows, extent * self.places)
        part = rows / extent
        held = self.held * part * (not is_by_thread)
        loads = work["shareable"] / min(rows, _MOST_SHARING) + work["loads"] / _MOST_SHARING**0.5
        instructions = (work["instructions"] + loads) * part / self.places
        instructions += work["stages"] * _LEAST_WORK * (not is_by_thread)
        spilt = 2 * self.private * (held > PRIVATE_BYTES)
        # The more that a tile comes back to, the less of it is still in the cache by then.
        spilt += self.reread * min(1, self.revisited * part / _CACHED_BYTES) ** 2
        # A tile of a few columns uses only a part of each pair of sectors.
        streamed = sum(
            n * max(1, 2 * cost_model.SECTOR / (x * rows)) for x, n in self.streams.items()
        )
        if is_by_thread:  # Then even the parts of one row travel apart.
            streamed = self.scattered
        fetched = _FETCH * (self.common + (streamed + spilt) * part) / cost_model.L2_BYTES
        busy = cost_model.overlapped(
            cost_model.issue_time(instructions / THREADS, THREADS), fetched
        )
        waiting = (
            instructions / rows * cost_model.INSTRUCTION_LATENCY
            if is_by_thread
            else work["waiting"]
        )
        resident = min(_MOST_RESIDENT, int(cost_model.SHARED_BYTES // min(held + 1, PRIVATE_BYTES)))
        nbytes = self.traffic + spilt * self.places
        latency = waiting + cost_model.GLOBAL_LATENCY
        return cost_model.launch_time(blocks, resident, busy, latency, nbytes, self.target)
