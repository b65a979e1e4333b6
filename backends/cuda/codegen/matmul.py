"""Generates a matrix product, tiled in shared memory and in registers.

While the threads of a block multiply one pair of panels, the next pair is on its way to their
registers. Two pairs alternate in shared memory, so a turn needs one barrier.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Value
from ...codegen.points import Environment, Point, Span
from ...loop_ir.expressions import walk
from ...loop_ir.stages import Stage
from ..schedule.matmul_tiles import TENSOR_DEPTH, Tiles
from ..target import THREADS, VECTOR_BYTES
from .blocks import BlockKernel
from .nest import CHUNK, finish_totals, index_type
from .points import NOWHERE, Guards, ThreadEvaluator, point_at

# Which side each bit of a thread's number moves along, as long as that side needs more. Lanes
# that read the same words of shared memory are served together if they are 1 or 2 apart.
_PLAIN_BITS = (0, 1, 1, 1, 0)
_TENSOR_BITS = (1, 1, 0, 0, 0)


class _Run(NamedTuple):
    """Neighbouring elements of a panel, and how far they are from the thread's first."""

    across: int
    down: int
    points: list[Point]


def generate_product(
    k: BlockKernel, stage: Stage, tiles: Tiles, environment: Environment, block: Value
) -> None:
    generator = _Product(k, stage, tiles, environment, block)
    turns = -(-tiles.product.depth // (tiles.depth * tiles.chunks))
    start = generator.chunk * (turns * tiles.depth)
    totals = [
        [k.variable(k.constant(0, generator.dtype)) for _ in range(tiles.unroll[1])]
        for _ in range(tiles.unroll[0])
    ]
    first = k.constant(0, generator.integer)
    loaded = generator.fetch(start)
    # The loads cross the loop's back edge, or the driver would put them off until they are needed.
    ahead = [k.variable(x) for x in generator.fetch(start + tiles.depth)] if turns > 1 else []
    generator.stash(start, iter(loaded), first)
    k.barrier()
    if turns == 1:
        generator.multiply(totals, first)
    else:
        with k.loop(k.constant(turns, generator.integer)) as turn:
            following = (turn + 1) * tiles.depth + start
            generator.multiply(totals, turn & 1)
            generator.stash(following, (x.get() for x in ahead), turn + 1 & 1)
            for variable, value in zip(
                ahead, generator.fetch(following + tiles.depth), strict=True
            ):
                variable.set(value)
            k.barrier()
    generator.finish(totals)


class _Product:
    def __init__(
        self, k: BlockKernel, stage: Stage, tiles: Tiles, environment: Environment, block: Value
    ) -> None:
        self.k, self.stage, self.tiles, self.product = k, stage, tiles, tiles.product
        self.dtype = stage.reductions[0].dtype
        self.most_lanes = VECTOR_BYTES // self.dtype.itemsize
        sides, batch_axes = self.product.sides, self.product.batch_axes
        self.integer = index_type([*stage.extents, self.product.depth, *(x.size for x in sides)])
        self.guards: Guards = {}
        counts = [-(-side.size // tiles.size(n)) for n, side in enumerate(sides)]
        radices = [*counts[::-1], *(stage.extents[axis] for axis in batch_axes), tiles.chunks]
        column, row, *batch, self.chunk = k.digits(k.convert(block, self.integer), radices)
        self.origins = row * tiles.size(0), column * tiles.size(1)
        self.batch = {a: Span(((x, 1),), 0, 1) for a, x in zip(batch_axes, batch, strict=True)}
        arguments = {**environment.arguments, CHUNK: self.chunk}
        self.environment = environment._replace(arguments=arguments)
        sizes = [tiles.depth * tiles.pitch(n) * self.dtype.itemsize for n in range(2)]
        self.set_bytes = sum(sizes)
        self.panels = [k.offset(k.shared(0, 2 * self.set_bytes), at) for at in (0, sizes[0])]
        self.loads = [[x for x in walk([side.factor]) if x.op == "load"] for side in sides]
        self.bits = self.share_bits()
        self.lanes = [k.convert(k.thread_bits(bits), self.integer) for bits in self.bits]
        self.runs = [min(unroll, self.most_lanes) for unroll in tiles.unroll]
        if tiles.uses_tensor_cores:
            self.runs[1] = tiles.unroll[1]

    def share_bits(self) -> list[list[int]]:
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
        """The places along `axes`, counted as one, of a run from `start + offset`."""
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
            self.guards.update({item: inside for place in places for item in place.items()})
        return places

    def point(self, *places: dict[int, Span]) -> Point:
        spans = {axis: span for place in (self.batch, *places) for axis, span in place.items()}
        return point_at(spans.get(axis, NOWHERE) for axis in range(len(self.stage.extents)))

    def along_side(self, side: int, start: Value, offset: int, run: int) -> list[dict[int, Span]]:
        own = self.product.sides[side]
        may_overrun = own.size % self.tiles.size(side) > 0
        return self.locate(own.axes, self.origins[side] + start, offset, run, may_overrun)

    def in_panel(self, side: int, parity: Value, start: Value, offset: int) -> Value:
        k, size = self.k, self.dtype.itemsize
        own = k.offset(k.offset(self.panels[side], start, size), parity, self.set_bytes)
        return k.offset(own, offset, size)

    # Bringing in the panels

    def grid(self, side: int) -> tuple[list[Value], list[int], list[int], Value | None]:
        """Along the side and the depth: this thread's first place in a panel, the length of its
        runs, and their spacing. And whether a panel is large enough to need this thread."""
        k, own = self.k, self.product.sides[side]
        sizes, near = [self.tiles.size(side), self.tiles.depth], int(own.is_read_along_depth)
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
        """This thread's part of the panel that starts at `depth`."""
        own, depth_axes = self.product.sides[side], self.product.depth_axes
        starts, lengths, spacings, _ = self.grid(side)
        runs = []
        for across in range(0, self.tiles.size(side), spacings[0]):
            for down in range(0, self.tiles.depth, spacings[1]):
                places = itertools.product(
                    self.along_side(side, starts[0], across, lengths[0]),
                    self.locate(depth_axes, depth + starts[1], down, lengths[1], may_overrun=True),
                )
                runs.append(_Run(across, down, [self.point(*place) for place in places]))
        by_axis = {own.axes[0]: lengths[0], depth_axes[0]: lengths[1]}
        return ThreadEvaluator(self.k, self.environment, by_axis, self.guards), runs

    def fetch(self, depth: Value) -> list[Value]:
        """Only the loads, so that nothing waits for them yet."""
        loaded = []
        for side, loads in enumerate(self.loads):
            evaluator, runs = self.runs_of(side, depth)
            for point in [point for run in runs for point in run.points]:
                values = evaluator.values_at(walk(loads), point)
                loaded += [values[load] for load in loads]
        return loaded

    def stash(self, depth: Value, loaded: Iterator[Value], parity: Value) -> None:
        for side in range(2):
            self.stash_side(side, depth, loaded, parity)

    def stash_side(self, side: int, depth: Value, loaded: Iterator[Value], parity: Value) -> None:
        k, own, tiles, loads = self.k, self.product.sides[side], self.tiles, self.loads[side]
        (across, down), _, _, is_needed = self.grid(side)
        evaluator, runs = self.runs_of(side, depth)
        exprs = list(walk([own.factor], without=loads))
        depth_axes = sum(1 << axis for axis in self.product.depth_axes)

        # The order of the terms is free. This one keeps a run's depths far apart in the panel,
        # and those of neighbouring threads near, which suits the banks.
        def row(depth: int) -> int:
            return (depth % 4 * (tiles.depth // 4) + depth // 4) * tiles.pitch(side)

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
            for run in runs:
                values = [element(point) for point in run.points]
                vectors = values if own.is_read_along_depth else [_vector(k, values)]
                for lane, vector in enumerate(vectors):
                    offset = row(run.down + lane) + run.across
                    k.store(self.in_panel(side, parity, start, offset), vector)

    # Multiplying them

    def offsets(self, side: int) -> range:
        """Of a thread's runs in a tile."""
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
        """The thread's places in the row `depth`, or in the one that is `lower` than that."""
        pitch, run = self.tiles.pitch(side), self.runs[side]
        start = self.lanes[side] * run + (0 if lower is None else lower * pitch)
        return self.read(side, parity, start, [depth * pitch + x for x in self.offsets(side)], run)

    def multiply(self, totals: Sequence[Sequence[Variable]], parity: Value) -> None:
        sums = [[total.get() for total in row] for row in totals]
        if self.tiles.uses_tensor_cores:
            for depth in range(0, self.tiles.depth, TENSOR_DEPTH):
                self.multiply_on_tensor_cores(sums, parity, depth)
        else:
            for depth in range(self.tiles.depth):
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
        places, runs = [], {}
        for side, own in enumerate(self.product.sides):
            run = runs[own.axes[0]] = math.gcd(self.runs[side], self.stage.extents[own.axes[0]])
            start = self.lanes[side] * self.runs[side]
            firsts = [x + y for x in self.offsets(side) for y in range(0, self.runs[side], run)]
            places.append([x for first in firsts for x in self.along_side(side, start, first, run)])
        (reduction,) = self.stage.reductions
        values = {
            self.point(row, column): {reduction: totals[i][j].get()}
            for (i, row), (j, column) in itertools.product(*map(enumerate, places))
        }
        evaluator = ThreadEvaluator(self.k, self.environment, runs, self.guards)
        finish_totals(evaluator, self.stage, values)


def _vector(k: BlockKernel, values: Sequence[Value]) -> Value:
    vector = k.constant(0, values[0].dtype, len(values))
    for lane, value in enumerate(values):
        vector = k.insert(vector, lane, value)
    return vector
