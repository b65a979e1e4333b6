"""Tile size selection: which tilings suit the CPU, and the best tile and chunks for each.

    softmax(f32[4096, 512])    is tiled by 4 rows, which fit L1, and dealt out in chunks

The choice depends on shapes and the model alone, never on the number of threads.
"""

import functools
import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from ...codegen.host import CACHE_LINE
from ...loop_ir.expressions import Buffer, Role
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Repeat, Step
from ...passes.tile import Tiling, Touch, continuations, join_all, stage_tiling, touches_of
from ..cost_model import CostModel
from .work import Machine

# The search's breadth: the counts of chunks that it tries, and the largest trial divisor
_CHUNK_COUNTS, _LARGEST_DIVISOR = (1, 4, 16), 512


class TileSize(NamedTuple):
    cost: float
    tile: int
    chunks: int


def streams_of(
    tiling: Tiling, private: Container[Buffer], tile: int, model: CostModel
) -> list[Buffer]:
    """Return the large buffers whose tiles are contiguous, and worth prefetching. Left alone, the
    first stage to touch a tile would wait for memory, which would then idle through the others."""
    found, longest = _streams(tiling, private, model)
    return found if tile <= longest else []


def _streams(
    tiling: Tiling, private: Container[Buffer], model: CostModel
) -> tuple[list[Buffer], float]:
    """Return the buffers that could be prefetched, and the longest tile of them that fits L2."""
    found = [
        buffer
        for buffer, touch in tiling.touches.items()
        if tiling.calls > 1 and buffer not in private and touch.slab and touch.slab.step > 0
        if touch.stride * tiling.extent == buffer.nbytes > model.far_bytes
    ]
    found = sorted(found, key=lambda buffer: -buffer.nbytes)[: model.prefetched_streams]
    return found, model.l2_bytes * tiling.extent / max(1, sum(x.nbytes for x in found))


def _streaming(nbytes: int, model: CostModel) -> float:
    """Return the time to read or write an array once."""
    return nbytes * max(model.from_l3, _refetch(nbytes * model.live_buffers, model))


def _refetch(nbytes: float, model: CostModel) -> float:
    """Return the time, for each byte, to use a working set of this size again."""
    if nbytes <= model.l1_bytes:
        return model.from_l1 * nbytes / model.l1_bytes
    if nbytes > model.l3_bytes:
        return model.from_memory
    return model.from_l2 if nbytes <= model.l2_bytes else model.from_l3


def best_tile_size(tiling: Tiling, users: Mapping[Buffer, int], machine: Machine) -> TileSize:
    """Choose the tile and the chunks that take least time, in arithmetic, memory and overheads."""
    model, extent, private = machine.model, tiling.extent, tiling.private_buffers(users)
    streaming = reused = shared = revisited = totals = copies = new_streams = 0.0
    for buffer, touch in tiling.touches.items():
        if touch.combiner:
            copies += buffer.nbytes
            streaming += _streaming(touch.nbytes, model)
            continue
        if not touch.stride:
            totals += touch.nbytes * touch.is_written
            shared += touch.nbytes
            revisited += touch.nbytes * (touch.turns + touch.is_written)
            continue
        reused += touch.nbytes * touch.is_reused * max(2, touch.stages - (buffer not in private))
        if buffer not in private:
            streaming += _streaming(touch.nbytes, model)
            if buffer.role is Role.TEMPORARY and touch.nbytes > model.huge_bytes:
                streaming += touch.nbytes * model.huge_byte
            rows = touch.nbytes // (touch.stride * extent) * touch.turns
            is_far = touch.nbytes > model.past_l2_bytes and rows > 1
            new_streams += rows * (model.new_far_stream if is_far else model.new_stream)
    # Only a few buffers are in use at a time, and the private ones share their memory.
    sizes = [x.nbytes for x in tiling.touches.values() if x.stride and x.is_reused]
    footprint = sum(sorted(sizes)[-model.live_buffers :])
    per_tile = model.stage_call * tiling.calls + new_streams + _refetch(shared, model) * revisited
    per_tile += totals * model.updated_byte
    per_chunk = model.chunk_start + (totals + copies) * model.merged_byte
    uneven = 0 if totals or copies else model.uneven_threads  # That is not worth memory.
    per_fork = model.fork + model.migration
    # A last, shorter tile needs all of the code again.
    second_copy = model.instruction_price * model.stage_instructions * len(tiling.axes)
    streams, longest_prefetched = _streams(tiling, private, model)
    waits = sum(_streaming(buffer.nbytes, model) for buffer in streams)
    hidden = model.hidden_wait * min(waits, sum(tiling.work.values()))
    # Each chunk has its own partial totals, and its own copy of what it scatters into.
    most_chunks = max(1, model.most_copied_bytes / copies) if copies else math.inf
    most_tiles = model.tiles_in_a_sum if totals else math.inf
    works = [(work, _wastes(extent, *kind, machine)) for kind, work in tiling.work.items()]
    best = TileSize(math.inf, extent, 1)
    for tile, shares in _shares(extent, bool(copies), machine).items():
        tiles = -(-extent // tile)
        # Every thread holds a tile, so one that has outgrown the caches should not grow on.
        held = footprint * tile / extent
        time = (
            sum([work * wastes[tile] for work, wastes in works])
            + streaming
            - hidden * (tile <= longest_prefetched)
            + reused * _refetch(held, model) * (1 + held / model.huge_bytes)
            + tiles * per_tile
        )
        fixed = second_copy * bool(extent % tile) + model.long_tile * time / tiles
        for chunks, share in shares.items():
            if chunks > most_chunks or tiles > chunks * most_tiles:
                continue
            cost = time + fixed
            if chunks > 1:
                share -= uneven * (1 - 2 / chunks)
                cost = time * share + per_fork + chunks * per_chunk + fixed
            if cost < best.cost:
                best = TileSize(cost, tile, chunks)
    return best


@functools.lru_cache(256)
def _wastes(extent: int, lanes: int, is_matmul: bool, machine: Machine) -> dict[int, float]:
    """Return, for each size of tile, how many times longer the arithmetic takes than untiled."""
    model = machine.model
    length = model.register_tile_vectors if lanes > 1 else model.register_tile_rows

    def time(count: int) -> float:
        vectors = machine.vectors(count, lanes)
        return vectors + model.register_tile_start * is_matmul * math.ceil(vectors / length)

    untiled = time(extent)
    return {n: (extent // n * time(n) + time(extent % n)) / untiled for n in _tile_sizes(extent)}


@functools.lru_cache(256)
def _tile_sizes(extent: int) -> list[int]:
    """Return round numbers, and in each half octave the divisor that is most nearly round."""
    small = [n for n in range(1, min(extent, _LARGEST_DIVISOR) + 1) if extent % n == 0]
    divisors = sorted({*small, *(extent // n for n in small)}, key=lambda n: n & -n)
    round_numbers = [base << power for base in (2, 3) for power in range(1, extent.bit_length())]
    by_octave = {round(2 * math.log2(n)): n for n in divisors}
    return sorted({extent, *by_octave.values(), *(n for n in round_numbers if n < extent)})


@functools.lru_cache(256)
def _shares(extent: int, has_copies: bool, machine: Machine) -> dict[int, dict[int, float]]:
    """Return, for each size of tile and count of chunks, the busiest thread's share of the work:
    mostly of two threads, with an eye to many."""
    model = machine.model
    counts = sorted({*_CHUNK_COUNTS, 1 + has_copies, model.most_chunks})

    def share(tile: int, chunks: int, threads: int) -> float:
        whole, rest = divmod(extent, tile)
        by_tiles = max(-(-whole // threads) * tile, whole // threads * tile + rest) / extent
        return max(by_tiles, -(-chunks // threads) / chunks if chunks < whole else 0)

    return {
        tile: {
            n: share(tile, n, 2) + share(tile, n, model.many_cores) * model.many_cores_weight
            for n in dict.fromkeys([min(count, -(-extent // tile)) for count in counts])
        }
        for tile in _tile_sizes(extent)
    }


def tilings_of(step: Step, machine: Machine) -> list[Tiling]:
    """Return the ways to tile a step. A whole loop can be, along a batch whose rows never meet."""
    if isinstance(step, Stage):
        return [tiling for tiling in _stage_tilings(step, machine) if tiling]
    if not isinstance(step, Repeat) or not step.blocks[0]:
        return []
    if machine.work(step.blocks[0]) > machine.model.long_turn * machine.model.fork:
        return []
    parts = [[*filter(_is_batch, tilings_of(inner, machine))] for inner in step.blocks[0]]
    tilings = [tiling.repeated(step.count) for tiling in functools.reduce(join_all, parts)]
    # The donated inputs must outlast every tile of the loop, which may be interrupted.
    for tiling in tilings:
        for buffer in step.operands:
            touch = tiling.touches.get(buffer, Touch(None, 0, 0, 1, False, False))
            tiling.touches[buffer] = touch._replace(slab=None)
    return tilings


def _is_batch(tiling: Tiling) -> bool:
    has_totals = any(axis in stage.reduced for stage, axis in tiling.axes.items())
    return not has_totals and not any(touch.combiner for touch in tiling.touches.values())


def _stage_tilings(stage: Stage, machine: Machine) -> Iterator[Tiling | None]:
    """Yield a stage's tilings. Their work is keyed by the lanes that a tile must fill, and by
    whether it is a matmul's."""
    model, axes, work = machine.model, range(len(stage.extents)), machine.stage_work(stage)
    runs = {axis: continuations(stage, axis) for axis in axes}
    spanned = {x for axis, outer in runs.items() if axis != stage.vector_axis for x in outer}
    # Partial totals take the result's place, which they cannot if the stage adds to it.
    for axis in stage.parallel if stage.writes[0] in stage.reads else axes:
        lanes = machine.lanes(stage) if axis == stage.vector_axis else 1
        slowing = model.scattered_panel if _reads_scattered_panel(stage, axis, model) else 1
        kinds = Counter({(lanes, bool(stage.factors)): work * slowing})
        if runs[axis] and axis not in spanned:
            yield stage_tiling(stage, axis, kinds, runs[axis])
        if not _cuts_short_rows(stage, axis, model):
            yield stage_tiling(stage, axis, kinds) or _into_copies(stage, axis, kinds)


def _into_copies(stage: Stage, axis: int, work: Counter[Any]) -> Tiling | None:
    """Tile a scatter whose updates may meet, given that each chunk has a copy of the array."""
    if not stage.combiner:
        return None
    touches, storage = touches_of(stage, axis), stage.writes[0].storage
    touches[storage] = touches[storage]._replace(slab=None, combiner=stage.combiner)
    return Tiling(stage.extents[axis], {stage: axis}, touches, work)


def _reads_scattered_panel(stage: Stage, axis: int, model: CostModel) -> bool:
    """Tell whether each tile of a matmul along `axis` would load vectors from many far rows."""
    if stage.vector_axis is None or stage.vector_axis in stage.reduced:
        return False
    for factor in stage.factors:
        is_shared_vector = factor.axes >> stage.vector_axis & 1 and not factor.axes >> axis & 1
        if factor.op == "load" and is_shared_vector:
            buffer, flat = factor.attribute.buffer, factor.attribute.flat()
            step = min(abs(flat.coefficient(x)) for x in stage.reduced) * buffer.dtype.itemsize
            return bool(buffer.nbytes > model.past_l2_bytes and step >= model.distant_bytes)
    return False


def _cuts_short_rows(stage: Stage, axis: int, model: CostModel) -> bool:
    """Tell whether tiles along `axis` would cut up a scatter's short rows. They would then write
    to the same cache lines again and again, or each repeat the test that skips a whole row."""
    access = stage.stores[0].access
    nbytes = stage.extents[axis] * access.buffer.dtype.itemsize
    row = nbytes * access.flat().coefficient(axis) if stage.ordered else 0
    shares_lines = 0 < row < model.distant_bytes and row % (2 * CACHE_LINE) > 0
    skips_rows = access.mask is not None and not access.mask.axes >> axis & 1
    return shares_lines or (
        skips_rows and axis == stage.vector_axis and nbytes < model.distant_bytes
    )
