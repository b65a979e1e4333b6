"""Generates the loops of one nest, as its schedule says."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracer.core.dtypes import BOOL, INT64

from ...codegen import maths
from ...codegen.builder import Kernel, Variable
from ...codegen.host import CACHE_LINE
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Point, Span, accumulate
from ...loop_ir.expressions import Access, Expr, identity_of, reach
from ..schedule.schedules import Loop, LoopNest, lanes_for
from .vectors import VectorEvaluator, reduce_each


class _Slot(NamedTuple):
    """Names an accumulator: its reduction, its parallel point, and which share of the terms."""

    reduction: Expr
    spans: Block
    share: int


def generate(k: Kernel, nest: LoopNest, environment: Environment) -> None:
    """Write a nest's loops into `k`."""
    writer, stage = _NestWriter(k, nest, environment), nest.stage
    parallel = [nest.loop(axis) for axis in nest.order if axis not in stage.reduced]
    for block in writer.sweep(parallel, tuple(Span((), 0, extent) for extent in stage.extents)):
        if stage.reduced:
            totals = writer.points(block, stage.parallel, nest.vector_axis, nest.lanes)
            writer.prefetch(nest.prefetched_results, block, totals)
            writer.finish(block, writer.reduce(writer.reduced_loops, block))
        else:
            writer.run_body(block, _Accumulators(k))


def _unmasked(span: Span) -> list[Span]:
    """Cut a span into two whole vectors if possible: a load waits long for a masked store."""
    rest = span.length & -span.length
    first = span.length - rest
    return [span.part(0, first), span.part(first, rest)] if first.bit_count() == 1 else [span]


class _Accumulators:
    """Accumulators are plain values in straight-line code, and variables across control flow."""

    def __init__(self, k: Kernel) -> None:
        self.k = k
        self.values: dict[_Slot, Value] = {}
        self.variables: dict[_Slot, Variable] = {}

    def declare(self, slot: _Slot, lanes: int) -> None:
        self.variables[slot] = self.k.variable(self.identity(slot, lanes))

    def identity(self, slot: _Slot, lanes: int) -> Value:
        dtype = slot.reduction.dtype
        return self.k.constant(identity_of(slot.reduction.attribute, dtype), dtype, lanes)

    def add(self, slot: _Slot, factors: Sequence[Value], lanes: int, mask: Value | None) -> None:
        k = self.k
        old = self.variables[slot].get() if self.variables else self.values.get(slot)
        if old is None:
            new = factors[0] if len(factors) == 1 else factors[0] * factors[1]
        else:
            new = accumulate(k, slot.reduction, old, factors)
        if mask is not None:
            new = k.select(mask, new, self.identity(slot, lanes) if old is None else old)
        if self.variables:
            self.variables[slot].set(new)
        else:
            self.values[slot] = k.splat(new, lanes)

    def read(self) -> dict[_Slot, Value]:
        return self.values or {slot: variable.get() for slot, variable in self.variables.items()}


class _NestWriter:
    def __init__(self, k: Kernel, nest: LoopNest, environment: Environment) -> None:
        self.k, self.nest, self.stage, self.environment = k, nest, nest.stage, environment
        reduced = [axis for axis in nest.order if axis in nest.stage.reduced]
        self.reduced_loops = [x for a in reduced for x in nest.sum_loops.get(a, [nest.loop(a)])]
        self.cursors = [(k.variable(start), nbytes) for start, nbytes in environment.ahead]

    def evaluator(self, block: Block) -> VectorEvaluator:
        return VectorEvaluator(self.k, self.environment, block, self.nest.longest_interleave)

    def sweep(self, loops: Sequence[Loop], block: Block) -> Iterator[Block]:
        """Open `loops`, and yield the block inside: once for whole steps, once for a tail."""
        if not loops:
            yield block
            return
        (axis, step, _), span = loops[0], block[loops[0].axis]
        whole, rest = divmod(span.length, step)

        def inside(part: Span) -> Iterator[Block]:
            return self.sweep(loops[1:], (*block[:axis], part, *block[axis + 1 :]))

        if whole == 1:
            yield from inside(span.part(0, step))
        elif whole:
            with self.k.loop(whole) as counter:
                yield from inside(Span((*span.counters, (counter, step)), span.offset, step))
        if rest:
            yield from inside(span.part(whole * step, rest))

    def points(
        self, block: Block, axes: Sequence[int], axis: int | None, lanes: int
    ) -> Iterator[Point]:
        """Yield a block's points along `axes`, with vectors of at most `lanes` along `axis`."""
        parts = [[span] for span in block]
        for a in axes:
            span, step = block[a], lanes if a == axis else 1
            parts[a] = [
                span.part(i, min(step, span.length - i)) for i in range(0, span.length, step)
            ]
            if self.stage.ordered and not self.stage.reduced and a == axis:
                parts[a][-1:] = _unmasked(parts[a][-1])
        order = list(range(len(block)))
        if not self.stage.ordered:
            # The longest axis goes outermost, so that few shared values are live at a time.
            order.sort(key=lambda a: -len(parts[a]))
        places = [order.index(a) for a in range(len(block))]
        for chosen in itertools.product(*[parts[a] for a in order]):
            spans = tuple([chosen[place] for place in places])
            if axis is None or (axis in self.stage.reduced):
                yield Point(spans, axis, lanes)
            else:
                yield Point(spans, axis, lanes_for(spans[axis].length))

    def body_points(self, block: Block) -> Iterator[Point]:
        return self.points(block, range(len(block)), self.nest.vector_axis, self.nest.lanes)

    def slot(self, reduction: Expr, block: Block, point: Point) -> _Slot:
        spans = tuple([point.spans[axis] for axis in self.stage.parallel])
        if self.nest.vector_axis is None:
            return _Slot(reduction, spans, 0)
        axis = self.reduced_loops[-1].axis
        return _Slot(reduction, spans, point.spans[axis].offset - block[axis].offset)

    def prefetch_streams(self, block: Block) -> None:
        """Prefetch a block's share of the chain's next tile."""
        for cursor, nbytes in self.cursors:
            share = -(-nbytes * math.prod(span.length for span in block) // self.stage.volume)
            start = cursor.get()
            for line in range(0, share, CACHE_LINE)[: self.nest.prefetched_lines]:
                self.k.prefetch(self.k.offset(start, line))
            cursor.set(self.k.offset(start, share))

    def prefetch(self, accesses: Sequence[Access], block: Block, points: Iterable[Point]) -> None:
        """Prefetch each cache line that contiguous accesses reach at these points."""
        if not accesses or (axis := self.nest.vector_axis) is None:
            return
        evaluator = self.evaluator(block)
        for point, access in itertools.product(points, accesses):
            along = point.spans[axis].offset - block[axis].offset
            if along * access.buffer.dtype.itemsize % CACHE_LINE == 0:
                values = evaluator.values_of(access.operands, point)
                self.k.prefetch(evaluator.address(access, point, values)[0])

    def versions(self, block: Block) -> Iterator[VectorEvaluator]:
        """Open the branches for a block in the interior and at an edge, and yield an evaluator in
        each. A branch that the block cannot take is left out."""
        k, interior, edge = self.k, self.evaluator(block), self.evaluator(block)
        interior.given = {x: k.constant(run.answer, BOOL) for x, run in self.nest.interiors.items()}
        is_clear = k.constant(True, BOOL)
        for condition in sorted(self.interior_conditions(block, edge), key=lambda x: x.depth):
            if condition.op == "constant" and not condition.attribute:
                yield edge
                return
            is_clear &= condition
        if is_clear.op == "constant":
            yield interior
            return
        with k.when(is_clear):
            yield interior
        with k.otherwise():
            yield edge

    def interior_conditions(self, block: Block, evaluator: VectorEvaluator) -> Iterator[Value]:
        corner = Point(block, None, 1)
        for test, run in self.nest.interiors.items():
            (place,) = test.operands
            values = evaluator.values_of(place.operands, corner)
            start = evaluator.position(place.attribute, INT64, corner, values)
            back, forth = reach(place.attribute, [span.length for span in block])
            if run.first > test.attribute.least:
                yield start > run.first - back - 1
            if run.last < test.attribute.greatest:
                yield start < run.last - forth + 1

    def run_body(self, block: Block, totals: _Accumulators) -> None:
        """Write one step of the innermost loop."""
        self.prefetch_streams(block)
        self.prefetch(self.nest.prefetched_rows, block, self.body_points(block))
        for evaluator in self.versions(block):
            if (mask := self.mask_of_whole(block)) is None:
                self.run_points(block, totals, evaluator)
                continue
            with self.k.when(evaluator.values_of([mask], Point(block, None, 1))[mask]):
                evaluator.given = {**evaluator.given, mask: self.k.constant(True, BOOL)}
                evaluator.known.clear()
                self.run_points(block, totals, evaluator)

    def mask_of_whole(self, block: Block) -> Expr | None:
        """Return a scatter's mask, if it is the same throughout `block` and so can skip it."""
        mask = self.stage.stores[0].access.mask
        if mask is None or self.stage.reduced or len(self.stage.stores) > 1:
            return None
        varies = any(span.length > 1 and mask.axes >> axis & 1 for axis, span in enumerate(block))
        return None if varies or all(span.length == 1 for span in block) else mask

    def run_points(self, block: Block, totals: _Accumulators, evaluator: VectorEvaluator) -> None:
        for point in self.body_points(block):
            if self.stage.ordered and not self.stage.reduced:
                evaluator.known.clear()  # A point may load what the one before it stored.
            values: dict[Expr, Value] = {}
            evaluator.evaluate(self.stage.generated_body, point, values)
            for store in self.stage.early_stores:
                evaluator.store(store.access, values[store.value], point, values)
            is_horizontal = point.axis in self.stage.reduced
            mask = evaluator.first_lanes(point.length, point.lanes) if is_horizontal else None
            for reduction, factors in self.stage.terms.items():
                slot = self.slot(reduction, block, point)
                totals.add(slot, [values[x] for x in factors], point.lanes, mask)

    def reduce(self, loops: Sequence[Loop], block: Block) -> dict[_Slot, Value]:
        """Return the accumulators after running `loops` from fresh ones."""
        totals = _Accumulators(self.k)
        if self.nest.interiors or any(block[loop.axis].length >= 2 * loop.step for loop in loops):
            first = list(block)
            for axis, step, _ in loops:
                first[axis] = first[axis].part(0, min(step, first[axis].length))
            for point in self.body_points(tuple(first)):
                for reduction in self.stage.terms:
                    totals.declare(self.slot(reduction, tuple(first), point), point.lanes)
        if len(loops) > 1 and math.prod(loop.trips for loop in loops) > 2 * self.nest.sum_block:
            for inner in self.sweep(loops[:1], block):
                for slot, value in self.reduce(loops[1:], inner).items():
                    totals.add(slot, [value], value.lanes, None)
        else:
            for inner in self.sweep(loops, block):
                self.run_body(inner, totals)
        return totals.read()

    def finish(self, block: Block, accumulators: dict[_Slot, Value]) -> None:
        """Combine the accumulators into totals, and run what follows from those."""
        k, stage, nest = self.k, self.stage, self.nest
        shares = _Accumulators(k)
        for slot, value in accumulators.items():
            shares.add(slot._replace(share=0), [value], value.lanes, None)
        totals = shares.read()
        is_horizontal = nest.vector_axis in stage.reduced
        axis = nest.totals_axis if is_horizontal else nest.vector_axis

        def total(reduction: Expr, point: Point) -> Value:
            def of(point: Point) -> Value:
                return totals[_Slot(reduction, tuple(point.spans[a] for a in stage.parallel), 0)]

            if not is_horizontal:
                return of(point)
            rows = [of(x) for x in self.points(point.spans, stage.parallel, None, 1)]
            return reduce_each(k, rows, lambda *pair: maths.apply(k, reduction.attribute, pair))

        evaluator = self.evaluator(block)
        for point in self.points(block, stage.parallel, axis, 1 if axis is None else nest.lanes):
            if stage.ordered:
                evaluator.known.clear()
            values = {reduction: total(reduction, point) for reduction in stage.reductions}
            evaluator.evaluate(stage.epilogue, point, values)
            for store in stage.stores:
                if store.is_late:
                    evaluator.store(store.access, values[store.value], point, values)
