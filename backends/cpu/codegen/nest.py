"""Generates the loops of one scheduled stage."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.core.dtypes import BOOL

from ...codegen import maths
from ...codegen.builder import Kernel, Variable
from ...codegen.kernel_ir import Value
from ...codegen.points import Block, Environment, Point, Span, accumulate
from ...loop_ir.expressions import Expr, identity_of, walk
from ...loop_ir.stages import Stage
from ..schedule.register_tiles import Schedule, lanes_for
from .interior import Interior
from .prefetching import Prefetcher
from .vectors import VectorEvaluator, reduce_each

# A sum starts afresh after this many terms, so that its error grows slowly. A product's tile
# fills the registers, which makes a fresh start dearer.
_SUM_BLOCK = 128
_PRODUCT_BLOCK = 1024


class _Loop(NamedTuple):
    axis: int
    step: int
    trips: int


class _Slot(NamedTuple):
    """Names an accumulator: its reduction, its parallel point, and which share of the terms."""

    reduction: Expr
    spans: Block
    share: int


def generate(k: Kernel, stage: Stage, schedule: Schedule, environment: Environment) -> None:
    nest = _Nest(k, stage, schedule, environment)
    whole = tuple(Span((), 0, extent) for extent in stage.extents)
    for block in nest.sweep(nest.parallel_loops, whole):
        if stage.reduced:
            totals = nest.points(block, stage.parallel, schedule.vector_axis, schedule.lanes)
            nest.prefetcher.before_sums(block, totals)
            nest.finish(block, nest.reduce(nest.reduced_loops, block))
        else:
            nest.run_body(block, _Totals(k))


def _unmasked(span: Span) -> list[Span]:
    """As two whole vectors, if it can be. A load waits long for a masked store that it overlaps."""
    rest = span.length & -span.length
    first = span.length - rest
    return [span.part(0, first), span.part(first, rest)] if first.bit_count() == 1 else [span]


class _Totals:
    """Accumulators. They are plain values in straight-line code, and variables across control."""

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


class _Nest:
    def __init__(
        self, k: Kernel, stage: Stage, schedule: Schedule, environment: Environment
    ) -> None:
        self.k, self.stage, self.schedule, self.environment = k, stage, schedule, environment
        self.block_length = _PRODUCT_BLOCK if stage.factors else _SUM_BLOCK
        if not any(x.attribute == "add" and x.dtype.kind == "f" for x in stage.reductions):
            self.block_length = stage.volume
        self.parallel_loops: list[_Loop] = []
        self.reduced_loops: list[_Loop] = []
        for axis in schedule.order:
            step = schedule.step(axis)
            loop = _Loop(axis, step, -(-stage.extents[axis] // step))
            if axis in stage.reduced:
                self.reduced_loops += self.split(loop)
            else:
                self.parallel_loops.append(loop)
        self.prefetcher = Prefetcher(k, stage, schedule, environment)
        self.interior = Interior(k, stage, schedule, environment)

    def split(self, loop: _Loop) -> list[_Loop]:
        """A long loop as loops over blocks, of a length that leaves no tail if there is one."""
        most = self.block_length
        if loop.trips <= 2 * most:
            return [loop]
        length = next((n for n in range(most, most // 4, -1) if loop.trips % n == 0), most)
        outer = _Loop(loop.axis, loop.step * length, -(-loop.trips // length))
        return [*self.split(outer), loop._replace(trips=length)]

    def sweep(self, loops: Sequence[_Loop], block: Block) -> Iterator[Block]:
        """Open `loops`, and give the block inside them: once for whole steps, once for a tail."""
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
        """The points of a block along `axes`, with vectors of at most `lanes` along `axis`."""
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
        return self.points(block, range(len(block)), self.schedule.vector_axis, self.schedule.lanes)

    def slot(self, reduction: Expr, block: Block, point: Point) -> _Slot:
        spans = tuple([point.spans[axis] for axis in self.stage.parallel])
        if self.schedule.vector_axis is None:
            return _Slot(reduction, spans, 0)
        axis = self.reduced_loops[-1].axis
        return _Slot(reduction, spans, point.spans[axis].offset - block[axis].offset)

    def forget_if_ordered(self, evaluator: VectorEvaluator) -> None:
        """Before a point stores, since it may load what the one before it stored."""
        if self.stage.ordered:
            evaluator.known.clear()

    def run_body(self, block: Block, totals: _Totals) -> None:
        self.prefetcher.during(block, self.body_points(block))
        for evaluator in self.interior.versions(block):
            if (mask := self.mask_of_whole(block)) is None:
                self.run_points(block, totals, evaluator)
                continue
            values: dict[Expr, Value] = {}
            evaluator.evaluate(walk([mask]), Point(block, None, 1), values)
            with self.k.when(values[mask]):
                evaluator.given = {**evaluator.given, mask: self.k.constant(True, BOOL)}
                evaluator.known.clear()
                self.run_points(block, totals, evaluator)

    def mask_of_whole(self, block: Block) -> Expr | None:
        """The mask of a scatter, if it is the same throughout `block`, and so can skip it."""
        mask = self.stage.stores[0].access.mask
        if mask is None or self.stage.reduced or len(self.stage.stores) > 1:
            return None
        varies = any(span.length > 1 and mask.axes >> axis & 1 for axis, span in enumerate(block))
        return None if varies or all(span.length == 1 for span in block) else mask

    def run_points(self, block: Block, totals: _Totals, evaluator: VectorEvaluator) -> None:
        for point in self.body_points(block):
            if not self.stage.reduced:
                self.forget_if_ordered(evaluator)
            values: dict[Expr, Value] = {}
            evaluator.evaluate(self.stage.generated_body, point, values)
            for store in self.stage.early_stores:
                evaluator.store(store.access, values[store.value], point, values)
            sums_lanes = point.axis in self.stage.reduced
            mask = evaluator.first_lanes(point.length, point.lanes) if sums_lanes else None
            for reduction, factors in self.stage.terms.items():
                slot = self.slot(reduction, block, point)
                totals.add(slot, [values[x] for x in factors], point.lanes, mask)

    def reduce(self, loops: Sequence[_Loop], block: Block) -> dict[_Slot, Value]:
        """The accumulators after running `loops` from fresh ones."""
        totals = _Totals(self.k)
        if self.interior.runs or any(block[loop.axis].length >= 2 * loop.step for loop in loops):
            first = list(block)
            for axis, step, _ in loops:
                first[axis] = first[axis].part(0, min(step, first[axis].length))
            for point in self.body_points(tuple(first)):
                for reduction in self.stage.terms:
                    totals.declare(self.slot(reduction, tuple(first), point), point.lanes)
        if len(loops) > 1 and math.prod(loop.trips for loop in loops) > 2 * self.block_length:
            for inner in self.sweep(loops[:1], block):
                for slot, value in self.reduce(loops[1:], inner).items():
                    totals.add(slot, [value], value.lanes, None)
        else:
            for inner in self.sweep(loops, block):
                self.run_body(inner, totals)
        return totals.read()

    def finish(self, block: Block, accumulators: dict[_Slot, Value]) -> None:
        """Combine the accumulators into totals, and run what follows from those."""
        k, stage, schedule = self.k, self.stage, self.schedule
        shares = _Totals(k)
        for slot, value in accumulators.items():
            shares.add(slot._replace(share=0), [value], value.lanes, None)
        totals = shares.read()
        sums_lanes = schedule.vector_axis in stage.reduced
        axis = schedule.totals_axis if sums_lanes else schedule.vector_axis

        def total(reduction: Expr, point: Point) -> Value:
            def of(point: Point) -> Value:
                return totals[_Slot(reduction, tuple(point.spans[a] for a in stage.parallel), 0)]

            if not sums_lanes:
                return of(point)
            rows = [of(x) for x in self.points(point.spans, stage.parallel, None, 1)]
            return reduce_each(k, rows, lambda *pair: maths.apply(k, reduction.attribute, pair))

        evaluator = VectorEvaluator(k, self.environment, block)
        for point in self.points(
            block, stage.parallel, axis, 1 if axis is None else schedule.lanes
        ):
            self.forget_if_ordered(evaluator)
            values = {reduction: total(reduction, point) for reduction in stage.reductions}
            evaluator.evaluate(stage.epilogue, point, values)
            for store in stage.stores:
                if store.is_late:
                    evaluator.store(store.access, values[store.value], point, values)
