"""Generates a matmul, tiled in shared memory and in registers, with double buffering.

While the threads of a block multiply one pair of panels, the next pair is on its way to their
registers. Two pairs alternate in shared memory, so a turn needs one barrier.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Value
from ...codegen.points import Environment, Point, Span
from ...loop_ir.expressions import walk
from ...loop_ir.stages import Stage
from ..ir import MatmulTiles
from ..target import TENSOR_DEPTH, THREADS, VECTOR_BYTES
from .blocks import BlockKernel
from .nest import index_type
from .points import ThreadEvaluator

# Which side each bit of a thread's number moves along, as long as that side needs more. Lanes
# that read the same words of shared memory are served together if they are 1 or 2 apart.
_PLAIN_BITS = (0, 1, 1, 1, 0)
_TENSOR_BITS = (1, 1, 0, 0, 0)


_Run = tuple[int, int, list[Point]]
"""How far across and down a panel some neighbouring elements are, and their points."""


def generate_matmul(
    k: BlockKernel, stage: Stage, tiles: MatmulTiles, environment: Environment, block: Value
) -> None:
    """Generate the work of one block: one tile of the result, over one chunk of the terms."""
    matmul = _Matmul(ThreadEvaluator(k, stage, environment), tiles, block)
    turns, depth, (rows, columns) = tiles.turns(), tiles.panel_depth, tiles.unroll
    start, zero = matmul.chunk * (turns * depth), k.constant(0, matmul.dtype)
    totals = [[k.variable(zero) for _ in range(columns)] for _ in range(rows)]
    first, loaded = k.constant(0, matmul.integer), matmul.fetch(start)
    # The loads cross the loop's back edge, or the driver would put them off until they are needed.
    ahead = [k.variable(x) for x in matmul.fetch(start + depth)] if turns > 1 else []
    matmul.stash(start, iter(loaded), first)
    k.barrier()
    if turns == 1:
        matmul.multiply(totals, first)
    else:
        with k.loop(k.constant(turns, matmul.integer)) as turn:
            following = (turn + 1) * depth + start
            matmul.multiply(totals, turn & 1)
            matmul.stash(following, (x.get() for x in ahead), turn + 1 & 1)
            for variable, value in zip(ahead, matmul.fetch(following + depth), strict=True):
                variable.set(value)
            k.barrier()
    matmul.finish(totals)


class _Matmul:
    def __init__(self, thread: ThreadEvaluator, tiles: MatmulTiles, block: Value) -> None:
        k, stage, sides, batch_axes = thread.k, thread.stage, tiles.sides, tiles.batch_axes
        self.k, self.stage, self.tiles, self.thread = k, stage, tiles, thread
        self.dtype = stage.reductions[0].dtype
        self.integer = index_type([*stage.extents, tiles.depth, *(x.size for x in sides)])
        radices = [*tiles.counts()[::-1], *(stage.extents[a] for a in batch_axes), tiles.chunks]
        column, row, *batch, self.chunk = k.digits(k.convert(block, self.integer), radices)
        self.origins = row * tiles.size(0), column * tiles.size(1)
        self.batch = {a: Span(((x, 1),), 0, 1) for a, x in zip(batch_axes, batch, strict=True)}
        thread.set_chunk(self.chunk)
        sizes = [tiles.panel_depth * tiles.pitch(n) * self.dtype.itemsize for n in range(2)]
        self.set_bytes = sum(sizes)
        self.panels = [k.offset(k.shared(0, 2 * self.set_bytes), at) for at in (0, sizes[0])]
        self.loads = [[x for x in walk([side.factor]) if x.op == "load"] for side in sides]
        self.bits = self.share_bits()
        self.numbers = [k.convert(k.thread_bits(bits), self.integer) for bits in self.bits]
        self.runs = [min(unroll, VECTOR_BYTES // self.dtype.itemsize) for unroll in tiles.unroll]
        if tiles.uses_tensor_cores:
            self.runs[1] = tiles.unroll[1]

    def share_bits(self) -> list[list[int]]:
        """Return the bits of a thread's number that give its place along each side."""
        bits: list[list[int]] = [[], []]
        wishes = _TENSOR_BITS if self.tiles.uses_tensor_cores else _PLAIN_BITS
        for bit in range(THREADS.bit_length() - 1):
            side = wishes[bit] if bit < len(wishes) else 1
            bits[side if 1 << len(bits[side]) < self.tiles.threads[side] else 1 - side].append(bit)
        return bits

    # Places

    def locate(
        self, axes: Sequence[int], start: Value, offset: int, run: int, may_overrun: bool
    ) -> list[dict[int, Span]]:
        """Return the places along `axes`, counted as one, of a run from `start + offset`."""
        extents, first = [self.stage.extents[axis] for axis in axes], start + offset
        if len(axes) == 1:
            spans = [Span(((start, 1),), offset, 1)]
        else:
            spans = [Span(((digit, 1),), 0, 1) for digit in self.k.digits(first, extents)]
        places = [
            dict(zip(axes, [spans[0].part(lane, 1), *spans[1:]], strict=True))
            for lane in range(run)
        ]
        if may_overrun:
            inside = first < math.prod(extents)
            self.thread.guards.update({item: inside for place in places for item in place.items()})
        return places

    def along_side(self, side: int, start: Value, offset: int, run: int) -> list[dict[int, Span]]:
        own = self.tiles.sides[side]
        may_overrun = own.size % self.tiles.size(side) > 0
        return self.locate(own.axes, self.origins[side] + start, offset, run, may_overrun)

    def in_panel(self, side: int, parity: Value, start: Value, offset: int) -> Value:
        k, size = self.k, self.dtype.itemsize
        own = k.offset(k.offset(self.panels[side], start, size), parity, self.set_bytes)
        return k.offset(own, offset, size)

    # Bringing in the panels

    def grid(self, side: int) -> tuple[list[Value], list[int], list[int], Value | None]:
        """Return this thread's first place in a panel, the length of its runs and their spacing,
        each along the side and the depth, and whether the panel is large enough to need it."""
        k, own = self.k, self.tiles.sides[side]
        sizes, near = [self.tiles.size(side), self.tiles.panel_depth], int(own.is_read_along_depth)
        runs, threads = [1, 1], [1, 1]
        runs[near] = own.width
        threads[near] = min(THREADS, sizes[near] // own.width)
        threads[1 - near] = min(THREADS // threads[near], sizes[1 - near])
        far, close = k.divide(k.convert(k.thread, self.integer), threads[near])
        is_needed = None
        if math.prod(threads) < THREADS:
            far, is_needed = far & threads[1 - near] - 1, far < threads[1 - near]
        starts = [far, close * own.width] if near else [close * own.width, far]
        return starts, runs, [n * run for n, run in zip(threads, runs, strict=True)], is_needed

    def runs_of(self, side: int, depth: Value) -> tuple[ThreadEvaluator, list[_Run]]:
        """Return this thread's part of the panel that starts at `depth`."""
        own, depth_axes = self.tiles.sides[side], self.tiles.depth_axes
        starts, lengths, spacings, _ = self.grid(side)
        runs = []
        for across in range(0, self.tiles.size(side), spacings[0]):
            for down in range(0, self.tiles.panel_depth, spacings[1]):
                places = itertools.product(
                    self.along_side(side, starts[0], across, lengths[0]),
                    self.locate(depth_axes, depth + starts[1], down, lengths[1], may_overrun=True),
                )
                runs.append((across, down, [self.thread.point(self.batch, *x) for x in places]))
        by_axis = {own.axes[0]: lengths[0], depth_axes[0]: lengths[1]}
        return self.thread.afresh(by_axis), runs

    def fetch(self, depth: Value) -> list[Value]:
        """Start the loads of a pair of panels, and nothing else, so that none is waited for."""
        loaded = []
        for side, loads in enumerate(self.loads):
            evaluator, runs = self.runs_of(side, depth)
            for point in [point for _, _, points in runs for point in points]:
                values = evaluator.values_at(walk(loads), point)
                loaded += [values[load] for load in loads]
        return loaded

    def stash(self, depth: Value, loaded: Iterator[Value], parity: Value) -> None:
        for side in range(2):
            self.stash_side(side, depth, loaded, parity)

    def stash_side(self, side: int, depth: Value, loaded: Iterator[Value], parity: Value) -> None:
        """Compute one factor from its loaded values, and store its panel in shared memory."""
        k, own, tiles, loads = self.k, self.tiles.sides[side], self.tiles, self.loads[side]
        (across, down), _, _, is_needed = self.grid(side)
        evaluator, runs = self.runs_of(side, depth)
        exprs = list(walk([own.factor], without=loads))
        depth_axes = sum(1 << axis for axis in self.tiles.depth_axes)

        # The order of the terms is free. This one keeps a run's depths far apart in the panel,
        # and those of neighbouring threads near, which suits the banks.
        def row(depth: int) -> int:
            return (depth % 4 * (tiles.panel_depth // 4) + depth // 4) * tiles.pitch(side)

        def element(point: Point) -> Value:
            given = {load: next(loaded) for load in loads}
            value = evaluator.values_at(exprs, point, given)[own.factor]
            if own.factor.op != "load" or own.factor.axes & depth_axes != depth_axes:
                inside = evaluator.is_inside(point, depth_axes)
                assert inside is not None
                value = k.select(inside, value, 0)
            return k.to_tf32(value) if tiles.uses_tensor_cores else value

        start = (down & 3) * row(1) + (down >> 2) * row(4) + across
        with k.only_if(is_needed):
            for further, lower, points in runs:
                values = [element(point) for point in points]
                vectors = values if own.is_read_along_depth else [_vector(k, values)]
                for lane, vector in enumerate(vectors):
                    k.store(self.in_panel(side, parity, start, row(lower + lane) + further), vector)

    # Multiplying them

    def offsets(self, side: int) -> range:
        """Return the offsets of a thread's runs in a tile."""
        return range(0, self.tiles.size(side), self.tiles.threads[side] * self.runs[side])

    def read(
        self, side: int, parity: Value, start: Value, offsets: Iterable[int], lanes: int
    ) -> list[Value]:
        k, pointers = self.k, [self.in_panel(side, parity, start, offset) for offset in offsets]
        vectors = [k.load(pointer, self.dtype, lanes) for pointer in pointers]
        return [k.extract(vector, lane) for vector in vectors for lane in range(lanes)]

    def read_own(
        self, side: int, parity: Value, depth: int, lower: Value | None = None
    ) -> list[Value]:
        """Load the thread's places in the row `depth`, or in the one that is `lower` than that."""
        pitch, run = self.tiles.pitch(side), self.runs[side]
        start = self.numbers[side] * run + (0 if lower is None else lower * pitch)
        return self.read(side, parity, start, [depth * pitch + x for x in self.offsets(side)], run)

    def multiply(self, totals: Sequence[Sequence[Variable]], parity: Value) -> None:
        """Add the product of one pair of panels to the accumulators."""
        sums = [[total.get() for total in row] for row in totals]
        if self.tiles.uses_tensor_cores:
            for depth in range(0, self.tiles.panel_depth, TENSOR_DEPTH):
                self.multiply_on_tensor_cores(sums, parity, depth)
        else:
            for depth in range(self.tiles.panel_depth):
                left, right = [self.read_own(side, parity, depth) for side in range(2)]
                for (i, a), (j, b) in itertools.product(enumerate(left), enumerate(right)):
                    sums[i][j] = self.k.fma(a, b, sums[i][j])
        for total, value in zip(itertools.chain(*totals), itertools.chain(*sums), strict=True):
            total.set(value)

    def multiply_on_tensor_cores(self, sums: list[list[Value]], parity: Value, depth: int) -> None:
        """Any rows and columns can make up a tensor core's tile, so a thread keeps its runs: of
        `n` columns, `j` and `j + n / 2` are its two in tile `j`."""
        k, half, pitch = self.k, self.tiles.unroll[1] // 2, self.tiles.pitch(1)
        lower, group, warp = [
            k.convert(k.thread_bits(bits), self.integer)
            for bits in (self.bits[1][:2], self.bits[0][:3], self.bits[1][2:])
        ]
        start = (warp * 8 + group) * half + lower * pitch
        left = [self.read_own(0, parity, depth + step, lower) for step in (0, 4)]
        right = [self.read(1, parity, start, [(depth + step) * pitch], half) for step in (0, 4)]
        for i, j in itertools.product(range(0, len(sums), 2), range(half)):
            places = list(itertools.product((i, i + 1), (j, j + half)))
            results = k.multiply_tiles(
                [x for row in left for x in row[i : i + 2]],
                [row[j] for row in right],
                [sums[row][column] for row, column in places],
            )
            for (row, column), result in zip(places, results, strict=True):
                sums[row][column] = result

    def finish(self, totals: Sequence[Sequence[Variable]]) -> None:
        """Run the epilogue on each of the thread's totals."""
        places, runs = [], {}
        for side, own in enumerate(self.tiles.sides):
            run = runs[own.axes[0]] = math.gcd(self.runs[side], self.stage.extents[own.axes[0]])
            start = self.numbers[side] * self.runs[side]
            firsts = [x + y for x in self.offsets(side) for y in range(0, self.runs[side], run)]
            places.append([x for first in firsts for x in self.along_side(side, start, first, run)])
        (reduction,) = self.stage.reductions
        values = {
            self.thread.point(self.batch, row, column): {reduction: totals[i][j].get()}
            for (i, row), (j, column) in itertools.product(*map(enumerate, places))
        }
        self.thread.afresh(runs).finish(values)


def _vector(k: BlockKernel, values: Sequence[Value]) -> Value:
    vector = k.constant(0, values[0].dtype, len(values))
    for lane, value in enumerate(values):
        vector = k.insert(vector, lane, value)
    return vector
