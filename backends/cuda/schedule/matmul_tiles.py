"""Matmul tiling: choose the tiles of a matmul whose factors pass through shared memory.

    for i, j, reduce k < 2048        a block takes 128 x 128 totals, a thread 8 x 8 in registers;
      c[i, j] += a[i, k] * b[k, j]   each turn brings 128 x 16 of `a` and of `b` to shared memory

These tiles are also the way to the tensor cores.
"""

import itertools
import math
from collections.abc import Iterator

from tracer.core.dtypes import FLOAT32

from ...loop_ir.expressions import Expr, walk
from ...loop_ir.stages import Stage
from ..ir import MatmulTiles, Side, vector_width
from ..target import LINE, PROCESSOR_SHARED_BYTES, SHARED_BYTES, THREADS, VECTOR_BYTES, WARP, Target
from .thread_mapping import arithmetic, memory_traffic, strides_of

# The tiles that the generator can write, and the blocks for each multiprocessor that split-K tries
_THREADS = [(rows, THREADS // rows) for rows in (8, 16, 32, 64)]
_UNROLLS = [(2, 2), (4, 2), (2, 4), (4, 4), (8, 4), (4, 8), (8, 8)]
_DEPTHS = (8, 16, 32)
_WAVES = (0, 1, 2, 3, 4, 6)


def possible_tiles(stage: Stage, target: Target, chunks: int | None) -> Iterator[MatmulTiles]:
    """Yield every tiling that fits, with its cost, if this flattened stage is a large matmul."""
    if not stage.factors or stage.early_stores or stage.volume < target.costs.smallest_matmul:
        return
    if stage.reductions[0].attribute != "add" or stage.reductions[0].dtype.kind != "f":
        return
    untiled = _untiled(stage, target)
    estimator = _Estimator(stage, untiled, target)
    batches = math.prod(stage.extents[axis] for axis in untiled.batch_axes)
    for threads, unroll, depth in itertools.product(_THREADS, _UNROLLS, _DEPTHS):
        tiles = untiled._replace(threads=threads, unroll=unroll, panel_depth=depth)
        blocks, turns = batches * math.prod(tiles.counts()), tiles.turns()
        wanted = [n * target.processors // blocks for n in _WAVES]
        useful = {-(-turns // -(-turns // max(1, n))) for n in wanted}  # None is left without work.
        for count in [chunks] if chunks else sorted(useful):
            tiles = tiles._replace(chunks=count, blocks=blocks * count)
            if (cost := estimator.cost(tiles)) is not None:
                yield tiles._replace(cost=cost)


def _untiled(stage: Stage, target: Target) -> MatmulTiles:
    """Sort a matmul's axes into those of its two sides, its depth and its batch."""

    def strides(factor: Expr) -> list[float]:
        loads = [strides_of(x.attribute, stage) for x in walk([factor]) if x.op == "load"]
        axes = range(len(stage.extents))
        return [min((x[axis] for x in loads if x[axis]), default=math.inf) for axis in axes]

    dtype, written = stage.reductions[0].dtype, strides_of(stage.stores[0].access, stage)
    real = [axis for axis, extent in enumerate(stage.extents) if extent > 1]
    both = [min(pair) for pair in zip(*map(strides, stage.factors), strict=True)]
    depth_axes = sorted(stage.reduced.intersection(real), key=both.__getitem__)
    parallel = [axis for axis in real if axis not in stage.reduced]

    def side(factor: Expr, other: Expr) -> Side:
        own, alone = strides(factor), factor.axes & ~other.axes
        axes = sorted((axis for axis in parallel if alone >> axis & 1), key=own.__getitem__)
        nearest = min(axes[0], depth_axes[0], key=own.__getitem__)
        widths = [vector_width(x.attribute, nearest) for x in walk([factor]) if x.op == "load"]
        width = math.gcd(max(widths, default=1), stage.extents[nearest])
        width = min(width, VECTOR_BYTES // dtype.itemsize)
        size = math.prod(stage.extents[axis] for axis in axes)
        return Side(factor, tuple(axes), size, nearest in stage.reduced, width)

    sides = [side(*pair) for pair in itertools.permutations(stage.factors)]
    sides.sort(key=lambda side: -min(written[axis] for axis in side.axes))
    batch = [axis for axis in parallel if axis not in sides[0].axes + sides[1].axes]
    depth = math.prod(stage.extents[axis] for axis in depth_axes)
    may_round = stage.allows_tf32 and dtype == FLOAT32 and target.has_tensor_cores
    return MatmulTiles(sides, depth_axes, depth, batch, may_round)


class _Estimator:
    def __init__(self, stage: Stage, untiled: MatmulTiles, target: Target) -> None:
        self.target, self.itemsize = target, stage.reductions[0].dtype.itemsize
        self.factors = [arithmetic(walk([side.factor])) for side in untiled.sides]
        self.epilogue = arithmetic(stage.epilogue) + len(stage.accesses) - 1
        self.nbytes, self.totals = memory_traffic(stage), stage.totals

    def cost(self, tiles: MatmulTiles) -> float | None:
        """Return the time of the matmul with these tiles, or None if they do not fit."""
        target, costs, itemsize = self.target, self.target.costs, self.itemsize
        words, slots, depth = itemsize // 4, math.prod(tiles.unroll), tiles.panel_depth
        shared = 2 * depth * (tiles.pitch(0) + tiles.pitch(1)) * itemsize
        staged = [-(-tiles.size(n) * depth // THREADS) for n in range(2)]
        products: float = slots * depth * words
        ending = slots * self.epilogue
        if products > costs.most_panel_products or ending > costs.most_epilogue_instructions:
            return None
        if shared > SHARED_BYTES or slots * words > costs.most_accumulator_words:
            return None
        if tiles.uses_tensor_cores:
            reads = [tiles.unroll[0], tiles.unroll[1] // 2]
            rounds, products = depth // 4, products // WARP * costs.tensor_instruction
        else:
            reads, rounds = [n * words for n in tiles.unroll], depth
        plain = words * (slots + sum(staged)) + 2 * sum(reads) + costs.matmul_spare_words
        # Where several axes count as one, a lone element has an address and a guard of its own.
        lone = [n for n, side in enumerate(tiles.sides) if side.width == 1 and len(side.axes) > 1]
        registers = plain + costs.address_words * sum(staged[n] for n in lone)
        if registers > max(plain, costs.most_matmul_words):
            return None
        resident = min(target.resident_blocks(registers), PROCESSOR_SHARED_BYTES // shared)
        instructions = products + rounds * sum(-(-n // 4) for n in reads) + costs.panel_instructions
        passes = rounds * sum(n if tiles.uses_tensor_cores else max(1, n / 2) for n in reads)
        nbytes = pieces = 0.0
        for n, side in enumerate(tiles.sides):
            loads = -(-staged[n] // side.width)
            stores = staged[n] if side.is_read_along_depth else loads
            moving = costs.panel_load_instructions * loads + stores
            instructions += moving + staged[n] * self.factors[n]
            piece = itemsize * (depth if side.is_read_along_depth else tiles.size(n))
            passes += staged[n] * words * (1 + max(1, LINE / piece))
            panel = min(tiles.size(n), side.size) * depth * itemsize
            nbytes, pieces = nbytes + panel, pieces + panel / piece
        fetching, turns = (nbytes + pieces * costs.l2_piece) / costs.l2_rate, tiles.turns()
        turn = target.overlapped(target.issue_time(instructions), passes * THREADS / WARP, fetching)
        stored = slots * THREADS * itemsize / costs.l2_rate
        busy = turns * turn + target.issue_time(ending + costs.matmul_instructions) + stored
        wait = costs.global_latency * target.slowdown(self.nbytes)
        delay = turns * (max(0, wait - turn) + costs.panel_latency) + 2 * wait
        cost = target.launch_time(tiles.blocks, resident, busy, delay, self.nbytes, nbytes / pieces)
        if tiles.chunks > 1:
            cost += target.finishing_time(self.totals * tiles.chunks * itemsize)
        return cost + (instructions + ending) * costs.new_instruction
