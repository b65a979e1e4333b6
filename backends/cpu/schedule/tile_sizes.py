"""Which tilings suit the CPU, and the best size of tile for each."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from ...codegen.host import CACHE_LINE, Target
from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Repeat, Step
from ...passes.tile import Tiling, Touch, continuations, join_all, stage_tiling, touches_of
from .. import cost_model

# The chunks depend on shapes alone, so that any number of threads gives the same bits.
_MOST_CHUNKS = 64
_MANY_CORES = 16
_MOST_STREAMS = 4
# The part of the wait for memory that prefetching hides behind as much arithmetic
_HIDDEN = 0.6
# A chunk adds its tiles' totals one after another, which loses accuracy if they are many.
_MOST_TILES_IN_A_SUM = 128
_LIVE_BUFFERS = 3
# How much slower a product is whose vectors come from many distant rows
_SCATTERED_PANEL = 1.25
# Threads run at different speeds, so many chunks beat two by this share of the work.
# It stays under what a chain may lose by a merge, or none would take in a stage with totals.
_UNEVEN = 0.03
# Signals are seen between tiles, so a small part of a tile's time counts against it.
_LONG_TILE = 0.001
# A loop with longer turns shares out each turn, which leaves its stages free to tile as they like.
_TURN_WORTH_SHARING = 40 * cost_model.FORK


class Plan(NamedTuple):
    cost: float
    tile: int
    chunks: int


def streams_of(tiling: Tiling, private: Container[Buffer], tile: int) -> list[Buffer]:
    """Large buffers whose tiles are contiguous. Left alone, the first stage to touch a tile
    would wait for memory, and memory would then idle through the others."""
    found = _distant(tiling, private)
    return found if tile <= _longest_prefetched(found, tiling) else []


def _distant(tiling: Tiling, private: Container[Buffer]) -> list[Buffer]:
    found = [
        buffer
        for buffer, touch in tiling.touches.items()
        if buffer not in private and touch.slab and touch.slab.step > 0
        if touch.stride * tiling.extent == buffer.nbytes > cost_model.FAR_BYTES
    ]
    found.sort(key=lambda buffer: -buffer.nbytes)
    return found[:_MOST_STREAMS] if tiling.calls > 1 else []


def _longest_prefetched(streams: list[Buffer], tiling: Tiling) -> float:
    return cost_model.L2_BYTES * tiling.extent / max(1, sum(buffer.nbytes for buffer in streams))


def _streaming(nbytes: int) -> float:
    return nbytes * max(cost_model.FROM_L3, _refetch(nbytes * _LIVE_BUFFERS))


def best_plan(tiling: Tiling, users: Mapping[Buffer, int]) -> Plan:
    private = tiling.private_buffers(users)
    streaming = reused = shared = revisited = totals = copies = streams = 0.0
    for buffer, touch in tiling.touches.items():
        if touch.combiner:
            copies += buffer.nbytes
            streaming += _streaming(touch.nbytes)
            continue
        if not touch.stride:
            totals += touch.nbytes * touch.is_written
            shared += touch.nbytes
            revisited += touch.nbytes * (touch.turns + touch.is_written)
            continue
        reused += touch.nbytes * touch.is_reused * max(2, touch.stages - (buffer not in private))
        if buffer not in private:
            streaming += _streaming(touch.nbytes)
            if buffer.role is Role.TEMPORARY and touch.nbytes > cost_model.HUGE_BYTES:
                streaming += touch.nbytes * cost_model.HUGE_TEMPORARY
            rows = touch.nbytes // (touch.stride * tiling.extent) * touch.turns
            is_far = touch.nbytes > cost_model.PAST_L2_BYTES and rows > 1
            streams += rows * (cost_model.NEW_FAR_STREAM if is_far else cost_model.NEW_STREAM)
    # Only a few buffers are in use at a time, and the private ones share their memory.
    sizes = [x.nbytes for x in tiling.touches.values() if x.stride and x.is_reused]
    footprint = sum(sorted(sizes)[-_LIVE_BUFFERS:])
    per_tile = cost_model.CALL * tiling.calls + streams + _refetch(shared) * revisited
    per_tile += totals * cost_model.UPDATE
    per_chunk = cost_model.CHUNK + (totals + copies) * cost_model.FROM_L3 * 2
    uneven = 0 if totals or copies else _UNEVEN  # That is not worth memory.
    per_fork = cost_model.FORK * (1 + cost_model.MIGRATION)
    # A last, shorter tile needs all of the code again.
    second_copy = cost_model.CODE * 300 * len(tiling.axes)
    distant = _distant(tiling, private)
    longest_prefetched = _longest_prefetched(distant, tiling)
    waits = sum(_streaming(buffer.nbytes) for buffer in distant)
    hidden = _HIDDEN * min(waits, sum(tiling.work.values()))
    best = Plan(math.inf, tiling.extent, 1)
    for tile in _tile_sizes(tiling.extent):
        tiles = -(-tiling.extent // tile)
        # Every thread holds a tile, so one that has outgrown the caches should not grow on.
        held = footprint * tile / tiling.extent
        time = (
            sum([work * _waste(tile, tiling.extent, *kind) for kind, work in tiling.work.items()])
            + streaming
            - hidden * (tile <= longest_prefetched)
            + reused * _refetch(held) * (1 + held / cost_model.HUGE_BYTES)
            + tiles * per_tile
        )
        fixed = second_copy * bool(tiling.extent % tile) + _LONG_TILE * time / tiles
        for chunks in _chunk_counts(tiles, bool(totals), copies):
            cost = time + fixed
            if chunks > 1:
                share = _longest_share(tiling.extent, tile, chunks) - uneven * (1 - 2 / chunks)
                cost = time * share + per_fork + chunks * per_chunk + fixed
            best = min(best, Plan(cost, tile, chunks))
    return best


def tilings_of(step: Step, target: Target) -> list[Tiling]:
    """A loop can be tiled as a whole if its lanes never meet, as a batch's do not."""
    if isinstance(step, Stage):
        return [tiling for tiling in _stage_tilings(step, target) if tiling]
    if not isinstance(step, Repeat) or not step.blocks[0]:
        return []
    if cost_model.total_work(step.blocks[0], target) > _TURN_WORTH_SHARING:
        return []
    parts = [[*filter(_has_lanes, tilings_of(inner, target))] for inner in step.blocks[0]]
    tilings = [tiling.repeated(step.count) for tiling in functools.reduce(join_all, parts)]
    # The donated inputs must outlast every tile of the loop, which may be interrupted.
    for tiling in tilings:
        for buffer in step.operands:
            touch = tiling.touches.get(buffer, Touch(None, 0, 0, 1, False, False))
            tiling.touches[buffer] = touch._replace(slab=None)
    return tilings


def _has_lanes(tiling: Tiling) -> bool:
    has_totals = any(axis in stage.reduced for stage, axis in tiling.axes.items())
    return not has_totals and not any(touch.combiner for touch in tiling.touches.values())


def _stage_tilings(stage: Stage, target: Target) -> Iterator[Tiling | None]:
    """Their work is split by the lanes that a tile must fill, and by whether it is a product's."""
    axes, work = range(len(stage.extents)), cost_model.stage_work(stage, target)
    runs = {axis: continuations(stage, axis) for axis in axes}
    spanned = {x for axis, outer in runs.items() if axis != stage.vector_axis for x in outer}
    # Partial totals take the result's place, which they cannot if the stage adds to it.
    for axis in stage.parallel if stage.writes[0] in stage.reads else axes:
        lanes = cost_model.lanes_of(stage, target) if axis == stage.vector_axis else 1
        slowing = _SCATTERED_PANEL if _reads_scattered_panel(stage, axis) else 1
        kinds = Counter({(lanes, bool(stage.factors)): work * slowing})
        if runs[axis] and axis not in spanned:
            yield stage_tiling(stage, axis, kinds, runs[axis])
        if not (stage.ordered and _shares_lines(stage, axis)) and not _repeats_tests(stage, axis):
            yield stage_tiling(stage, axis, kinds) or _into_copies(stage, axis, kinds)


def _into_copies(stage: Stage, axis: int, work: Counter[Any]) -> Tiling | None:
    """Tiles whose updates may meet can still run apart, if each chunk has a copy of the array."""
    if not stage.combiner:
        return None
    touches, storage = touches_of(stage, axis), stage.writes[0].storage
    touches[storage] = touches[storage]._replace(slab=None, combiner=stage.combiner)
    return Tiling(stage.extents[axis], {stage: axis}, touches, work)


def _reads_scattered_panel(stage: Stage, axis: int) -> bool:
    """Whether each tile of a product along `axis` would load vectors from all of many far rows."""
    if stage.vector_axis is None or stage.vector_axis in stage.reduced:
        return False
    for factor in stage.factors:
        is_shared_vector = factor.axes >> stage.vector_axis & 1 and not factor.axes >> axis & 1
        if factor.op == "load" and is_shared_vector:
            buffer, flat = factor.attribute.buffer, factor.attribute.flat()
            step = min(abs(flat.coefficient(x)) for x in stage.reduced) * buffer.dtype.itemsize
            return bool(
                buffer.nbytes > cost_model.PAST_L2_BYTES and step >= cost_model.DISTANT_BYTES
            )
    return False


def _shares_lines(scatter: Stage, axis: int) -> bool:
    """Whether tiles along `axis` would write to the same cache lines, again and again."""
    access = scatter.stores[0].access
    row = scatter.extents[axis] * access.flat().coefficient(axis) * access.buffer.dtype.itemsize
    return 0 < row < cost_model.DISTANT_BYTES and row % (2 * CACHE_LINE) > 0


def _repeats_tests(stage: Stage, axis: int) -> bool:
    """Whether tiles along `axis` would cut up the short rows that a scatter's mask skips whole."""
    buffer, _, mask = stage.stores[0].access
    is_short = stage.extents[axis] * buffer.dtype.itemsize < cost_model.DISTANT_BYTES
    return mask is not None and axis == stage.vector_axis and not mask.axes >> axis & 1 and is_short


def _refetch(nbytes: float) -> float:
    """The cost, for each byte, of using a working set of this size again."""
    if nbytes <= cost_model.L1_BYTES:
        return cost_model.FROM_L2 / 3 * nbytes / cost_model.L1_BYTES
    if nbytes > cost_model.L3_BYTES:
        return cost_model.FROM_MEMORY
    return cost_model.FROM_L2 if nbytes <= cost_model.L2_BYTES else cost_model.FROM_L3


@functools.lru_cache(4096)
def _waste(tile: int, extent: int, lanes: int, is_product: bool) -> float:
    """How much longer the arithmetic takes in tiles than over the whole axis."""

    def time(count: int) -> float:
        vectors = cost_model.vectors(count, lanes)
        return vectors + 0.25 * is_product * math.ceil(vectors / 4 if lanes > 1 else vectors / 64)

    whole, rest = divmod(extent, tile)
    return (whole * time(tile) + time(rest)) / time(extent)


@functools.lru_cache(256)
def _tile_sizes(extent: int) -> list[int]:
    """Round numbers, and in each half octave the divisor that is most nearly round."""
    small = [n for n in range(1, min(extent, 512) + 1) if extent % n == 0]
    divisors = sorted({*small, *(extent // n for n in small)}, key=lambda n: n & -n)
    round_numbers = [base << power for base in (2, 3) for power in range(1, extent.bit_length())]
    by_octave = {round(2 * math.log2(n)): n for n in divisors}
    return sorted({extent, *by_octave.values(), *(n for n in round_numbers if n < extent)})


def _chunk_counts(tiles: int, has_totals: bool, copied: float) -> list[int]:
    """Each chunk has partial totals, and a copy of so many bytes that it scatters into."""
    counts = {min(tiles, chunks) for chunks in (1, 1 + bool(copied), 4, 16, _MOST_CHUNKS)}
    counts = {n for n in counts if n == 1 or n * copied <= cost_model.L3_BYTES}
    return [n for n in counts if not has_totals or tiles <= n * _MOST_TILES_IN_A_SUM]


@functools.lru_cache(4096)
def _longest_share(extent: int, tile: int, chunks: int) -> float:
    """The part of the work on the busiest thread: mostly of two, with an eye to many."""

    def share(threads: int) -> float:
        whole, rest = divmod(extent, tile)
        by_tiles = max(-(-whole // threads) * tile, whole // threads * tile + rest) / extent
        return max(by_tiles, -(-chunks // threads) / chunks if chunks < whole else 0)

    return share(2) + share(_MANY_CORES) / 5
