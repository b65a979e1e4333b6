"""Chooses the tiles of a matrix product whose factors pass through shared memory."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tracer.core.dtypes import FLOAT32

from ...loop_ir.expressions import Expr, walk
from ...loop_ir.stages import Stage
from .. import cost_model
from ..codegen.points import vector_width
from ..target import SHARED_BYTES, THREADS, VECTOR_BYTES, WARP
from .mapping import Setting, memory_traffic, strides_of

TENSOR_DEPTH = 8
_SMALLEST_VOLUME = 2**18
_MOST_PRODUCTS_IN_A_TURN = 1024
_MOST_WORDS = 64
"""Of accumulators, if two blocks are to share a multiprocessor."""
_LONGEST_EPILOGUE = 2500
_SPARE_REGISTERS = 40
_ADDRESS_REGISTERS = 7
_SHARED_REGISTERS = 128
"""For each thread, if two blocks are to share a multiprocessor."""


class Side(NamedTuple):
    """One factor, and the parallel axes on which only it depends."""

    factor: Expr
    axes: tuple[int, ...]
    """The innermost first."""
    size: int
    is_read_along_depth: bool
    width: int
    """How many of its elements are read at a time."""


class Product(NamedTuple):
    sides: tuple[Side, Side]
    """The second lies along the result's rows."""
    depth_axes: tuple[int, ...]
    depth: int
    batch_axes: tuple[int, ...]


class Tiles(NamedTuple):
    cost: float
    product: Product
    threads: tuple[int, int]
    """Along each side."""
    unroll: tuple[int, int]
    depth: int
    uses_tensor_cores: bool
    chunks: int
    blocks: int

    def size(self, side: int) -> int:
        return self.threads[side] * self.unroll[side]

    def pitch(self, side: int) -> int:
        """Of a panel, which has a row for each depth. The padding spreads those over the banks."""
        return self.size(side) + (8 if self.depth <= 16 or self.uses_tensor_cores else 4)


def choose_tiles(stage: Stage, setting: Setting) -> Tiles | None:
    """For a flattened stage, if it is a product that is large enough."""
    return min(possible_tiles(stage, setting), key=lambda tiles: tiles.cost, default=None)


def _product_of(stage: Stage) -> Product | None:
    if not stage.factors or stage.volume < _SMALLEST_VOLUME:
        return None
    (total,) = stage.reductions
    if total.attribute != "add" or total.dtype.kind != "f":
        return None
    if not all(store.is_late for store in stage.stores):
        return None

    def strides(factor: Expr) -> list[float]:
        loads = [strides_of(x.attribute, stage) for x in walk([factor]) if x.op == "load"]
        axes = range(len(stage.extents))
        return [min((x[axis] for x in loads if x[axis]), default=math.inf) for axis in axes]

    written = strides_of(stage.stores[0].access, stage)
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
        width = min(width, VECTOR_BYTES // total.dtype.itemsize)
        size = math.prod(stage.extents[axis] for axis in axes)
        return Side(factor, tuple(axes), size, nearest in stage.reduced, width)

    sides = [side(*pair) for pair in itertools.permutations(stage.factors)]
    rows, columns = sorted(sides, key=lambda side: -min(written[axis] for axis in side.axes))
    batch = tuple(axis for axis in parallel if axis not in rows.axes + columns.axes)
    depth = math.prod(stage.extents[axis] for axis in depth_axes)
    return Product((rows, columns), tuple(depth_axes), depth, batch)


def possible_tiles(stage: Stage, setting: Setting) -> Iterator[Tiles]:
    product = _product_of(stage)
    if product is None:
        return
    dtype, target = stage.reductions[0].dtype, setting.target
    may_round = stage.allows_tf32 and dtype == FLOAT32 and target.has_tensor_cores
    work = _Work(
        dtype.itemsize,
        [cost_model.arithmetic(walk([side.factor])) for side in product.sides],
        cost_model.arithmetic(stage.epilogue) + len(stage.accesses) - 1,
        memory_traffic(stage),
        stage.totals,
    )
    batches = math.prod(stage.extents[axis] for axis in product.batch_axes)
    unrolls = [(2, 2), (4, 2), (2, 4), (4, 4), (8, 4), (4, 8), (8, 8)]
    for rows, unroll, depth in itertools.product([8, 16, 32, 64], unrolls, [8, 16, 32]):
        threads = (rows, THREADS // rows)
        tiles = Tiles(0, product, threads, unroll, depth, may_round, 1, 0)
        counts = [-(-side.size // tiles.size(n)) for n, side in enumerate(product.sides)]
        blocks, turns = batches * math.prod(counts), -(-product.depth // depth)
        waves = [n * target.processors // blocks for n in (0, 1, 2, 3, 4, 6)]
        # No chunk is left without work.
        useful = {-(-turns // -(-turns // max(1, n))) for n in waves}
        for chunks in [setting.chunks] if setting.chunks else sorted(useful):
            tiles = tiles._replace(chunks=chunks, blocks=blocks * chunks)
            if (cost := _estimate(tiles, work, setting)) is not None:
                yield tiles._replace(cost=cost)


class _Work(NamedTuple):
    itemsize: int
    factors: list[float]
    epilogue: float
    nbytes: int
    totals: int


def _estimate(tiles: Tiles, work: _Work, setting: Setting) -> float | None:
    """None if the tiles do not fit."""
    words, slots, depth = work.itemsize // 4, math.prod(tiles.unroll), tiles.depth
    shared = 2 * depth * (tiles.pitch(0) + tiles.pitch(1)) * work.itemsize
    staged = [-(-tiles.size(n) * depth // THREADS) for n in range(2)]
    products: float = slots * depth * words
    if tiles.uses_tensor_cores:
        reads = [tiles.unroll[0], tiles.unroll[1] // 2]
        rounds, products = depth // 4, products // 32 * cost_model.TENSOR_INSTRUCTION
    else:
        reads, rounds = [n * words for n in tiles.unroll], depth
    is_too_long = (
        slots * depth * words > _MOST_PRODUCTS_IN_A_TURN
        or slots * work.epilogue > _LONGEST_EPILOGUE
    )
    if is_too_long or shared > SHARED_BYTES or slots * words > _MOST_WORDS:
        return None
    registers = plain = words * (slots + sum(staged)) + 2 * sum(reads) + _SPARE_REGISTERS
    # Where several axes count as one, a lone element has an address and a guard of its own.
    registers += _ADDRESS_REGISTERS * sum(
        count
        for count, side in zip(staged, tiles.product.sides, strict=True)
        if side.width == 1 and len(side.axes) > 1
    )
    if registers > max(plain, _SHARED_REGISTERS):
        return None
    resident = min(cost_model.resident_blocks(registers), cost_model.SHARED_BYTES // shared)
    instructions = products + rounds * sum(-(-n // 4) for n in reads) + 12.0
    passes = rounds * sum(n if tiles.uses_tensor_cores else max(1, n / 2) for n in reads)
    nbytes = pieces = 0.0
    for n, side in enumerate(tiles.product.sides):
        loads = -(-staged[n] // side.width)
        stores = staged[n] if side.is_read_along_depth else loads
        instructions += 5 * loads + stores + staged[n] * work.factors[n]
        piece = work.itemsize * (depth if side.is_read_along_depth else tiles.size(n))
        passes += staged[n] * words * (1 + max(1, cost_model.LINE / piece))
        panel = min(tiles.size(n), side.size) * depth * work.itemsize
        nbytes, pieces = nbytes + panel, pieces + panel / piece
    fetched = nbytes + pieces * cost_model.NEW_PIECE
    turns = -(-tiles.product.depth // (depth * tiles.chunks))
    turn = cost_model.overlapped(
        cost_model.issue_time(instructions, THREADS),
        passes * THREADS / WARP,
        fetched / cost_model.L2_BYTES,
    )
    ending = slots * work.epilogue
    stored = slots * THREADS * work.itemsize / cost_model.L2_BYTES
    busy = turns * turn + cost_model.issue_time(ending + 60, THREADS) + stored
    wait = cost_model.GLOBAL_LATENCY * cost_model.slowness(work.nbytes)
    latency = turns * (max(0, wait - turn) + cost_model.TURN) + 2 * wait
    cost = cost_model.launch_time(
        tiles.blocks, resident, busy, latency, work.nbytes, setting.target, nbytes / pieces
    )
    if tiles.chunks > 1:
        cost += cost_model.finishing(work.totals * tiles.chunks * work.itemsize, setting.target)
    return cost + (instructions + ending) * cost_model.CODE
