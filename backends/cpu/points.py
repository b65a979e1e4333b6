"""Generates the values of a stage's expressions at one point of its loops, as vectors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tracer.core.dtypes import BOOL, INT64, DType

from .. import maths
from ..builder import Kernel
from ..expressions import Access, Buffer, Expr, Index
from ..kernel import Value
from .lanes import transpose
from .schedule import lanes_for, stride, transposing_axis


class Span(NamedTuple):
    """`length` consecutive places on an axis, from `offset + sum(counter * step)`."""

    counters: tuple[tuple[Value, int], ...]
    offset: int
    length: int

    def part(self, start: int, length: int) -> "Span":
        return Span(self.counters, self.offset + start, length)


Block = tuple[Span, ...]


class Point(NamedTuple):
    """One place on every axis but `axis`, whose span fills the first of a vector's `lanes`."""

    spans: Block
    axis: int | None
    lanes: int

    @property
    def length(self) -> int:
        return 1 if self.axis is None else self.spans[self.axis].length


class Environment(NamedTuple):
    """What a stage's code is given."""

    pointers: Mapping[Buffer, Value]
    arguments: Mapping[str, Value]
    unchanging: frozenset[Buffer]
    """The buffers that nothing in the function writes, whose loads may move out of loops."""
    ahead: Sequence[tuple[Value, int]] = ()
    """Memory to prefetch, little by little while the stage runs: its start and its bytes."""


class Evaluator:
    """Evaluates the points of one unrolled block, sharing what they have in common."""

    def __init__(self, k: Kernel, environment: Environment, block: Block) -> None:
        self.k = k
        self.environment = environment
        self.block = block
        self.known: dict[object, Value] = {}

    def evaluate(self, exprs: Iterable[Expr], point: Point, values: dict[Expr, Value]) -> None:
        """Add `exprs`, which are in order, to `values`."""
        places: dict[int, Block] = {}
        for expr in exprs:
            if expr.axes not in places:
                spans = enumerate(point.spans)
                places[expr.axes] = tuple([span for axis, span in spans if expr.axes >> axis & 1])
            key = (expr, places[expr.axes])
            if key not in self.known:
                self.known[key] = self.compute(expr, point, values)
            values[expr] = self.known[key]

    def compute(self, expr: Expr, point: Point, values: Mapping[Expr, Value]) -> Value:
        match expr.op:
            case "constant":
                return self.k.constant(expr.attribute, expr.dtype)
            case "argument":
                return self.environment.arguments[expr.attribute]
            case "position":
                return self.position(expr.attribute, expr.dtype, point, values)
            case "load":
                return self.load(expr.attribute, point, values)
        return maths.apply(self.k, expr.op, [values[x] for x in expr.operands], **expr.attribute)

    def terms(
        self, index: Index, point: Point, values: Mapping[Expr, Value]
    ) -> tuple[list[tuple[Value, int]], int, int]:
        """An index as scaled values, outermost first, an offset, and the step between lanes."""
        terms, offset, step = [], index.offset, 0
        for term, scale in index.terms:
            if isinstance(term, Expr):
                terms.append((values[term], scale))
                continue
            span = point.spans[term]
            terms += [(counter, size * scale) for counter, size in span.counters]
            offset += span.offset * scale
            if term == point.axis and point.lanes > 1:
                step = scale
        return sorted(terms, key=lambda term: (term[0].lanes, term[0].depth)), offset, step

    def ramp(self, step: int, lanes: int, dtype: DType = INT64) -> Value:
        return self.k.constant(tuple(lane * step for lane in range(lanes)), dtype, lanes)

    def position(
        self, index: Index, dtype: DType, point: Point, values: Mapping[Expr, Value]
    ) -> Value:
        k = self.k
        terms, offset, step = self.terms(index, point, values)
        integer = dtype if dtype.kind in "iu" else INT64
        total = k.constant(offset, integer)
        for value, scale in terms:
            total = k.convert(value, integer) * scale + total
        return k.convert(total + self.ramp(step, point.lanes, integer) if step else total, dtype)

    def address(
        self, access: Access, point: Point, values: Mapping[Expr, Value]
    ) -> tuple[Value, int]:
        """Of the first lane, with the step between lanes; or else of every lane, with 0."""
        k, itemsize = self.k, access.buffer.dtype.itemsize
        terms, offset, step = self.terms(access.indices[0], point, values)
        pointer = self.environment.pointers[access.buffer]
        for value, scale in terms:
            pointer = k.offset(pointer, value if scale > 0 else -value, abs(scale) * itemsize)
        pointer = k.offset(pointer, offset, itemsize)
        if pointer.lanes > 1 and step:
            return k.offset(pointer, self.ramp(step, point.lanes), itemsize), 0
        return pointer, step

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
        k, dtype, lanes = self.k, access.buffer.dtype, point.lanes
        unchanging = access.buffer in self.environment.unchanging

        def read(pointer: Value, lanes: int, mask: Value | None = None) -> Value:
            return k.load(pointer, dtype, lanes, mask, unchanging=unchanging)

        pointer, step = self.address(access, point, values)
        if access.mask is not None and pointer.lanes == 1:
            # Even a load that is wholly masked off is slow if its page is not mapped.
            inside = values[access.mask]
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
            if (column := self.load_transposed(access, point, values)) is not None:
                return column
            if step == 2:
                wide = read(pointer, 2 * lanes, self.first_lanes(2 * point.length - 1, 2 * lanes))
                return k.shuffle(wide, wide, range(0, 2 * lanes, 2))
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
        k = self.k
        pointer, step = self.address(access, point, values)
        if step not in (0, 1):
            pointer = k.offset(pointer, self.ramp(step, point.lanes), value.dtype.itemsize)
        mask = self.mask(access, point, values)
        if point.lanes > 1 or mask is None:
            return k.store(pointer, k.splat(value, point.lanes), mask)
        with k.when(mask):
            k.store(pointer, value)
