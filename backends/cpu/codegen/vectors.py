"""Loads and stores a vector of a stage's points, whatever the strides, and shuffles vectors."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from tracer.core.dtypes import BOOL

from ...codegen.builder import Kernel
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Evaluator, Point
from ...loop_ir.expressions import Access, Expr, walk
from ..schedule.schedules import (
    lanes_for,
    loads_interleaved,
    stores_interleaved,
    stride,
    transposing_axis,
)


class VectorEvaluator(Evaluator):
    def __init__(self, k: Kernel, environment: Environment, block: Block, interleave: int) -> None:
        super().__init__(k, environment)
        self.block, self.longest_interleave = block, interleave

    def values_of(self, roots: Iterable[Expr], point: Point) -> dict[Expr, Value]:
        values: dict[Expr, Value] = {}
        self.evaluate(walk(roots), point, values)
        return values

    def first_lanes(self, count: int, lanes: int) -> Value | None:
        if count == lanes:
            return None
        return self.k.constant(tuple(lane < count for lane in range(lanes)), BOOL, lanes)

    def mask(self, access: Access, point: Point, values: Mapping[Expr, Value]) -> Value | None:
        tail = self.first_lanes(point.length, point.lanes)
        if access.mask is None:
            return tail
        mask = self.k.splat(values[access.mask], point.lanes)
        return mask if tail is None else mask & tail

    def load(self, access: Access, point: Point, values: Mapping[Expr, Value]) -> Value:
        """Load by a broadcast, a vector, a transpose, shuffles or a gather: the first that fits."""
        k, dtype, lanes = self.k, access.buffer.dtype, point.lanes
        unchanging = access.buffer in self.environment.unchanging
        # A transposed load reads the whole block, of which a mask here says nothing.
        may_transpose = access.mask is None
        if access.mask is not None and values[access.mask].op == "constant":
            if not values[access.mask].attribute:
                return k.constant(0, dtype)
            access = access._replace(mask=None)

        def read(pointer: Value, lanes: int, mask: Value | None = None) -> Value:
            return k.load(pointer, dtype, lanes, mask, unchanging=unchanging)

        pointer, step = self.address(access, point, values)
        if access.mask is not None and pointer.lanes == 1:
            # Even a load that is wholly masked off is slow if its page is not mapped.
            inside, tail = values[access.mask], self.first_lanes(point.length, lanes)
            if step == 0 and inside.lanes > 1 and tail is not None:
                inside &= tail  # The spare lanes may lie in the next row, and be inside.
            pointer = k.select(k.any(inside), pointer, self.environment.pointers[access.buffer])
        if pointer.lanes == 1 and step == 0:
            value = read(pointer, 1)
            return value if access.mask is None else k.select(inside, value, 0)
        mask = self.mask(access, point, values)
        if pointer.lanes > 1 or step == 1:
            return read(pointer, lanes, mask)
        if step == -1:
            start = k.offset(pointer, 1 - lanes, dtype.itemsize)
            return self.reverse(read(start, lanes, None if mask is None else self.reverse(mask)))
        if access.mask is None:
            column = self.load_transposed(access, point, values) if may_transpose else None
            if column is not None:
                return column
            if loads_interleaved(step, dtype, self.longest_interleave):
                value = k.constant(0, dtype, lanes)
                for first, count, places in _covering_vectors(point, step):
                    within = self.first_lanes(count, lanes)
                    part = read(k.offset(pointer, first, dtype.itemsize), lanes, within)
                    order = [lanes + places[i] if i in places else i for i in range(lanes)]
                    value = k.shuffle(value, part, order)
                return value
        return read(k.offset(pointer, self.ramp(step, lanes), dtype.itemsize), lanes, mask)

    def load_transposed(
        self, access: Access, point: Point, values: Mapping[Expr, Value]
    ) -> Value | None:
        """Read the block along the axis where it is contiguous, and transpose it in registers."""
        assert point.axis is not None
        across = transposing_axis(access, point.axis)
        if across is None or not 1 < self.block[across].length <= point.lanes:
            return None
        k, dtype, span = self.k, access.buffer.dtype, self.block[across]
        corner = (*point.spans[:across], span.part(0, 1), *point.spans[across + 1 :])
        if (access, corner, 0) not in self.known:
            pointer, _ = self.address(access, point._replace(spans=corner), values)
            width, step = lanes_for(span.length), stride(access, point.axis)
            mask = self.first_lanes(span.length, width)
            rows = [
                k.load(k.offset(pointer, row * step, dtype.itemsize), dtype, width, mask)
                for row in range(point.length)
            ]
            for number, column in enumerate(transpose(k, rows, point.lanes)):
                self.known[access, corner, number] = column
        return self.known[access, corner, point.spans[across].offset - span.offset]

    def reverse(self, vector: Value) -> Value:
        return self.k.shuffle(vector, vector, range(vector.lanes - 1, -1, -1))

    def store(
        self, access: Access, value: Value, point: Point, values: Mapping[Expr, Value]
    ) -> None:
        """Store by shuffles, a vector, a scatter or a scalar: the first that fits."""
        k, lanes, dtype = self.k, point.lanes, value.dtype
        pointer, step = self.address(access, point, values)
        if access.mask is None and stores_interleaved(step, dtype, self.longest_interleave, lanes):
            value = k.splat(value, lanes)
            for start, _, places in _covering_vectors(point, step):
                sources = {place: lane for lane, place in places.items()}
                spread = k.shuffle(value, value, [sources.get(i, 0) for i in range(lanes)])
                filled = k.constant(tuple(i in sources for i in range(lanes)), BOOL, lanes)
                k.store(k.offset(pointer, start, dtype.itemsize), spread, filled)
            return
        if step not in (0, 1):
            pointer = k.offset(pointer, self.ramp(step, lanes), dtype.itemsize)
        mask = self.mask(access, point, values)
        if lanes > 1 or mask is None:
            return k.store(pointer, k.splat(value, lanes), mask)
        with k.when(mask):
            k.store(pointer, value)


def _covering_vectors(point: Point, step: int) -> Iterator[tuple[int, int, dict[int, int]]]:
    """Yield vectors that cover a point's elements, `step` apart, and end with the last of them.

    Each has a start, a length, and the place in it of some of the point's lanes.
    """
    reach = (point.length - 1) * step + 1
    count = min(reach, point.lanes)
    for first in range(0, reach, count):
        start = min(first, reach - count)
        held = [lane for lane in range(point.length) if first <= lane * step < first + count]
        if held:
            yield start, count, {lane: lane * step - start for lane in held}


def _padded(values: Sequence[Value], count: int) -> list[Value]:
    return [*values, *[values[-1]] * (count - len(values))]


def _pairs(values: Sequence[Value]) -> list[tuple[Value, Value]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _alternate(k: Kernel, a: Value, b: Value, start: int) -> Value:
    return k.shuffle(a, b, range(start, 2 * a.lanes, 2))


def transpose(k: Kernel, rows: Sequence[Value], lanes: int) -> list[Value]:
    """Return the columns, of `lanes` each, of at most that many rows that are no wider."""
    width = rows[0].lanes
    vectors = _padded(rows, lanes)
    while vectors[0].lanes < lanes:
        vectors = [k.shuffle(a, b, range(2 * a.lanes)) for a, b in _pairs(vectors)]
    # Taking the even elements and then the odd ones moves one bit of the column to the front.
    for _ in range(width.bit_length() - 1):
        vectors = [_alternate(k, a, b, start) for start in (0, 1) for a, b in _pairs(vectors)]
    return vectors


def reduce_each(
    k: Kernel, vectors: Sequence[Value], combine: Callable[[Value, Value], Value]
) -> Value:
    """Return a vector whose lane `i` is the total of `vectors[i]`, combined in a fixed order."""
    count = lanes_for(len(vectors))
    level = _padded(vectors, count)
    while len(level) > 1:
        level = [combine(_alternate(k, *x, 0), _alternate(k, *x, 1)) for x in _pairs(level)]
    (total,) = level
    while total.lanes > count:
        total = combine(*[k.shuffle(total, total, range(i, total.lanes, 2)) for i in (0, 1)])
    return total
