"""Loads and stores a thread's points of a stage, in vectors where they are neighbours."""

import copy
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tracer.core.dtypes import BOOL, FLOAT32, INT64, UINT8, UINT32, UINT64

from ...codegen import maths
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Evaluator, Point, Span
from ...loop_ir.expressions import Access, Expr
from ...loop_ir.stages import Stage, Store
from ..ir import CHUNK, UPDATE, vector_width
from .blocks import BlockKernel, all_of

NOWHERE = Span((), 0, 1)
"""The place on an axis that nothing moves along."""

# The hardware's atomic sum of float32 takes denormals for zero. Added to a number of this size
# they vanish in any case, and none can result.
_LEAST_ADDED_BY_HARDWARE = 2.0**-100

Values = dict[Expr, Value]


class ThreadEvaluator(Evaluator):
    k: BlockKernel

    def __init__(self, k: BlockKernel, stage: Stage, environment: Environment) -> None:
        super().__init__(k, environment)
        self.stage = stage
        self.runs: Mapping[int, int] = {}
        """Along each axis a thread has aligned runs of so many places, all inside or all not."""
        self.guards: dict[tuple[int, Span], Value] = {}
        """For a place on an axis that may lie past its end, whether it is inside."""

    def afresh(self, runs: Mapping[int, int]) -> "ThreadEvaluator":
        """Return an evaluator for another piece of unrolled code, which shares the guards."""
        other = copy.copy(self)
        other.runs, other.known = runs, {}
        return other

    def set_chunk(self, chunk: Value) -> None:
        arguments = {**self.environment.arguments, CHUNK: chunk}
        self.environment = self.environment._replace(arguments=arguments)

    def point(self, *places: Mapping[int, Span]) -> Point:
        spans = {axis: span for place in places for axis, span in place.items()}
        return Point(tuple(spans.get(a, NOWHERE) for a in range(len(self.stage.extents))), None, 1)

    def finish(self, totals: Mapping[Point, Values]) -> None:
        """Generate the stage's epilogue at these points."""
        points = {x: self.values_at(self.stage.epilogue, x, own) for x, own in totals.items()}
        self.store([store for store in self.stage.stores if store.is_late], points)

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
        """Return the first point of the vector that holds this one, its lanes, and this lane."""
        for axis, run in self.runs.items():
            lanes = min(run, vector_width(access, axis)) if run > 1 else 1
            if lanes > 1:
                spans, lane = list(point.spans), point.spans[axis].offset % lanes
                spans[axis] = spans[axis].part(-lane, 1)
                return point._replace(spans=tuple(spans)), lanes, lane
        return point, 1, 0

    def locate(
        self, access: Access, point: Point, values: Mapping[Expr, Value], axes: int
    ) -> tuple[Value, Value | None]:
        """Return the address, and whether to touch it."""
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
        """Store at every point. A thread that `is_alone` with its memory needs no atomics."""
        k = self.k
        for access, value in stores:
            dtype = UINT8 if value.dtype == BOOL else value.dtype
            vectors: dict[Block, Value] = {}
            for point, values in points.items():
                if value.op == UPDATE:
                    pointer, mask = self.locate(access, point, values, -1)
                    with k.only_if(mask):
                        _update(k, value.attribute, pointer, values[value], is_alone)
                    continue
                first, lanes, lane = self.vector_at(access, point)
                vector = vectors.get(first.spans, k.constant(0, dtype, lanes))
                vector = k.insert(vector, lane, k.convert(values[value], dtype))
                vectors[first.spans] = vector
                if lane == lanes - 1:
                    pointer, mask = self.locate(access, first, values, -1)
                    with k.only_if(mask):
                        k.store(pointer, vector)


def _update(k: BlockKernel, combine: str, pointer: Value, value: Value, is_alone: bool) -> None:
    """Combine a value into memory, with the hardware's atomic instruction where that is exact."""
    dtype = value.dtype
    if is_alone:
        k.store(pointer, maths.apply(k, combine, [k.load(pointer, dtype), value]))
    elif combine == "add" and dtype == FLOAT32:
        with k.when(abs(value) < _LEAST_ADDED_BY_HARDWARE, rarely=True):
            _compare_and_swap(k, combine, pointer, value)
        with k.otherwise():
            k.update(combine, pointer, value)
    elif dtype.itemsize >= 4 and (combine == "add" or (combine != "mul" and dtype.kind != "f")):
        k.update(combine, pointer, value)
    else:
        _compare_and_swap(k, combine, pointer, value)


def _compare_and_swap(k: BlockKernel, combine: str, pointer: Value, value: Value) -> None:
    """Exchange the word that holds the element for a new one, until no other thread has first."""
    dtype, size = value.dtype, value.dtype.itemsize
    word, bits = UINT64 if size == 8 else UINT32, np.dtype(f"u{size}")
    shift = k.constant(0, word)
    if size < word.itemsize:
        place = k.bitcast(pointer, INT64) & word.itemsize - 1
        pointer, shift = k.offset(pointer, -place), k.convert(place * 8, word)
    others = ~(k.constant(256**size - 1, word) << shift)
    fit = k.convert if dtype == BOOL else k.bitcast
    # A first guess of zero, which costs one more try, saves a load that races with the others.
    seen = k.variable(k.constant(0, word))
    with k.forever():
        old = seen.get()
        element = fit(k.convert(old >> shift, bits), dtype)
        new = fit(maths.apply(k, combine, [element, value]), bits)
        found = k.compare_exchange(pointer, old, old & others | k.convert(new, word) << shift)
        seen.set(found)
        k.leave_if(found.equals(old))
