"""Loads and stores a thread's points of a stage, several at a time where they are neighbours."""

import math
from collections.abc import Iterable, Mapping, Sequence

from tracer.core.dtypes import BOOL, UINT8

from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Evaluator, Point, Span
from ...loop_ir.expressions import Access, Expr
from ...loop_ir.stages import Store
from ..schedule.hazards import UPDATE, update
from ..target import VECTOR_BYTES
from .blocks import BlockKernel, all_of

NOWHERE = Span((), 0, 1)
"""The place on an axis that nothing moves along."""
_MOST_LANES = 4

Guards = dict[tuple[int, Span], Value]
"""For a place on an axis that may lie past its end, whether it is inside."""
Values = dict[Expr, Value]


def vector_width(access: Access, axis: int) -> int:
    """How many neighbours along `axis` one instruction may move, if the first is aligned so."""
    (index,) = access.indices
    if index.coefficient(axis) != 1 or any(x.axes >> axis & 1 for x in access.operands):
        return 1
    others = [scale for term, scale in index.terms if term != axis]
    most = min(_MOST_LANES, VECTOR_BYTES // access.buffer.dtype.itemsize)
    return math.gcd(most, index.offset, *others)


def point_at(spans: Iterable[Span]) -> Point:
    return Point(tuple(spans), None, 1)


class ThreadEvaluator(Evaluator):
    """Along each axis a thread has aligned runs of `runs[axis]` places, all inside or all not."""

    k: BlockKernel

    def __init__(
        self, k: BlockKernel, environment: Environment, runs: Mapping[int, int], guards: Guards
    ) -> None:
        super().__init__(k, environment)
        self.runs = runs
        self.guards = guards

    def values_at(self, exprs: Iterable[Expr], point: Point, given: Values | None = None) -> Values:
        values = given or {}
        self.evaluate(exprs, point, values)
        return values

    def compute(self, expr: Expr, point: Point, values: Mapping[Expr, Value]) -> Value:
        if expr.op == UPDATE:
            return values[expr.operands[0]]
        return super().compute(expr, point, values)

    def is_inside(self, point: Point, axes: int) -> Value | None:
        places = [place for place in enumerate(point.spans) if axes >> place[0] & 1]
        return all_of([self.guards.get(place) for place in places])

    def vector_at(self, access: Access, point: Point) -> tuple[Point, int, int]:
        """The first point of the vector that holds this one, its lanes, and this one's lane."""
        for axis, run in self.runs.items():
            lanes = min(run, vector_width(access, axis)) if run > 1 else 1
            if lanes > 1:
                spans, lane = list(point.spans), point.spans[axis].offset % lanes
                spans[axis] = spans[axis].part(-lane, 1)
                return point_at(spans), lanes, lane
        return point, 1, 0

    def locate(
        self, access: Access, point: Point, values: Mapping[Expr, Value], axes: int
    ) -> tuple[Value, Value | None]:
        """The address, and whether to touch it."""
        mask = values[access.mask] if access.mask else None
        return self.address(access, point, values)[0], all_of([self.is_inside(point, axes), mask])

    def load(self, access: Access, point: Point, values: Mapping[Expr, Value]) -> Value:
        k, buffer = self.k, access.buffer
        first, lanes, lane = self.vector_at(access, point)
        pointer, mask = self.locate(access, first, values, access.axes)
        if (key := (access, pointer, mask)) not in self.known:
            dtype = UINT8 if buffer.dtype == BOOL else buffer.dtype
            unchanging = buffer in self.environment.unchanging
            self.known[key] = k.load(pointer, dtype, lanes, mask, unchanging=unchanging)
        return k.convert(k.extract(self.known[key], lane), buffer.dtype)

    def store(
        self, stores: Sequence[Store], points: Mapping[Point, Values], is_alone: bool = False
    ) -> None:
        """A thread that `is_alone` with its memory needs no atomic updates."""
        k = self.k
        for access, value in stores:
            dtype = UINT8 if value.dtype == BOOL else value.dtype
            vectors: dict[Block, Value] = {}
            for point, values in points.items():
                if value.op == UPDATE:
                    pointer, mask = self.locate(access, point, values, -1)
                    with k.only_if(mask):
                        update(k, value.attribute, pointer, values[value], is_alone)
                    continue
                first, lanes, lane = self.vector_at(access, point)
                vector = vectors.get(first.spans, k.constant(0, dtype, lanes))
                vector = k.insert(vector, lane, k.convert(values[value], dtype))
                vectors[first.spans] = vector
                if lane == lanes - 1:
                    pointer, mask = self.locate(access, first, values, -1)
                    with k.only_if(mask):
                        k.store(pointer, vector)
