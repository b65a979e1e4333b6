"""Generate the kernel IR for a stage's expressions at one point of its loop nest.

The points of an unrolled block share each value that does not depend on an axis where they differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tracer.core.dtypes import INT64, DType

from ..loop_ir.expressions import Access, Buffer, Expr, Index
from . import maths
from .builder import Kernel
from .kernel_ir import Value


class Span(NamedTuple):
    """A span is `length` consecutive places on an axis, from `offset + sum(counter * step)`."""

    counters: tuple[tuple[Value, int], ...]
    offset: int
    length: int

    def part(self, start: int, length: int) -> "Span":
        return Span(self.counters, self.offset + start, length)


Block = tuple[Span, ...]


class Point(NamedTuple):
    """A point has one place on every axis but `axis`, whose span fills a vector's first lanes."""

    spans: Block
    axis: int | None
    lanes: int

    @property
    def length(self) -> int:
        return 1 if self.axis is None else self.spans[self.axis].length


class Environment(NamedTuple):
    """An environment holds the addresses and the arguments that a stage's code is given."""

    pointers: Mapping[Buffer, Value]
    arguments: Mapping[str, Value]
    unchanging: frozenset[Buffer]
    """Nothing in the function writes these buffers, so their loads may be hoisted."""
    ahead: Sequence[tuple[Value, int]] = ()
    """The stage prefetches these ranges little by little. Each is a start and a number of bytes."""


class Evaluator(ABC):
    """This evaluates the points of one unrolled block, and shares what they have in common."""

    def __init__(self, k: Kernel, environment: Environment) -> None:
        self.k = k
        self.environment = environment
        self.known: dict[object, Value] = {}
        self.given: Mapping[Expr, Value] = {}
        """These bounds tests and masks have one known value throughout the block."""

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
        if expr in self.given:
            return self.given[expr]
        match expr.op:
            case "constant":
                return self.k.constant(expr.attribute, expr.dtype)
            case "argument":
                return self.environment.arguments[expr.attribute]
            case "position":
                return self.position(expr.attribute, expr.dtype, point, values)
            case "inside":
                return values[expr.operands[0]] < expr.attribute.size
            case "load":
                return self.load(expr.attribute, point, values)
        return maths.apply(self.k, expr.op, [values[x] for x in expr.operands], **expr.attribute)

    def terms(
        self, index: Index, point: Point, values: Mapping[Expr, Value]
    ) -> tuple[list[tuple[Value, int]], int, int]:
        """Split an index into scaled values, outermost first, an offset, and the lanes' stride."""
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
        """Return the first lane's address and the lanes' stride, or every lane's address and 0."""
        k, itemsize = self.k, access.buffer.dtype.itemsize
        terms, offset, step = self.terms(access.indices[0], point, values)
        pointer = self.environment.pointers[access.buffer]
        for value, scale in terms:
            pointer = k.offset(pointer, value if scale > 0 else -value, abs(scale) * itemsize)
        pointer = k.offset(pointer, offset, itemsize)
        if pointer.lanes > 1 and step:
            return k.offset(pointer, self.ramp(step, point.lanes), itemsize), 0
        return pointer, step

    @abstractmethod
    def load(self, access: Access, point: Point, values: Mapping[Expr, Value]) -> Value: ...


def accumulate(k: Kernel, reduction: Expr, total: Value, factors: Sequence[Value]) -> Value:
    """Add a term to the accumulator `total`, or the product of two by a fused multiply-add."""
    if len(factors) == 2:
        return k.fma(factors[0], factors[1], total)
    return maths.apply(k, reduction.attribute, [total, factors[0]])
