"""Generates a stage's loops, for the threads of a block or for a thread on its own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.core.dtypes import INT32, INT64, DType

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Operand, Value
from ...codegen.points import Environment, Point, Span, accumulate
from ...loop_ir.expressions import Expr, identity_of, walk
from ...loop_ir.stages import Stage
from ..schedule.mapping import Schedule
from ..target import LANE_BITS, THREADS
from .blocks import BlockKernel, combine
from .points import NOWHERE, Guards, ThreadEvaluator, Values, point_at

CHUNK = "chunk"
"""The argument that tells a block which of its partial totals to write."""


class Limit(NamedTuple):
    """How far an axis really goes in this block, if that may be as little as `least`."""

    axis: int
    extent: Value
    least: int


class Place(NamedTuple):
    """Where a stage runs."""

    block: Value | None = None
    """Which of the stage's own blocks this is. Without one, this block does the work of all."""
    is_alone: bool = False
    """Whether a single thread runs it."""
    scratch: int = 0
    """Where the shared memory starts that it may use."""
    limit: Limit | None = None


def index_type(extents: Sequence[int]) -> DType:
    return INT32 if max(extents, default=0) < 2**30 else INT64


def generate(
    k: BlockKernel, stage: Stage, schedule: Schedule, environment: Environment, place: Place
) -> None:
    nest = _Nest(k, stage, schedule, environment, place)
    if place.block is not None:
        nest.run_block(place.block)
    elif schedule.blocks == 1:
        nest.run_block(k.constant(0, INT32))
    else:
        with k.loop(k.constant(schedule.blocks, index_type([schedule.blocks]))) as block:
            nest.run_block(block)
            if any(bit >= LANE_BITS for bit in nest.reduced_bits):
                k.barrier()  # The next turn writes the same shared memory.


class _Nest:
    def __init__(
        self,
        k: BlockKernel,
        stage: Stage,
        schedule: Schedule,
        environment: Environment,
        place: Place,
    ) -> None:
        self.k, self.stage, self.schedule = k, stage, schedule
        self.environment, self.place = environment, place
        self.integer = index_type(stage.extents)
        self.guards: Guards = {}
        self.parallel = [axis for axis in schedule.order if axis not in stage.reduced]
        self.lanes: dict[int, Value] = {}
        """This thread's number among those along each axis."""
        self.reduced_bits: list[int] = []
        used = 0
        for axis in schedule.order:
            bits = range(used, used + schedule.shares[axis].threads.bit_length() - 1)
            self.lanes[axis], used = k.convert(k.thread_bits(bits), self.integer), bits.stop
            self.reduced_bits += bits if axis in stage.reduced else []
        self.is_needed = None if place.is_alone or 1 << used == THREADS else k.thread < 1 << used

    def evaluator(self, has_runs: bool = True) -> ThreadEvaluator:
        runs = {axis: self.schedule.shares[axis].run for axis in self.schedule.order if has_runs}
        return ThreadEvaluator(self.k, self.environment, runs, self.guards)

    def limit(self, axis: int) -> tuple[Operand, int]:
        """The end of an axis, and the least that it can be."""
        limit, extent = self.place.limit, self.stage.extents[axis]
        if limit and limit.axis == axis:
            return self.k.convert(limit.extent, self.integer), limit.least
        return extent, extent

    def spans(self, axis: int, origin: Span, steps: range) -> list[Span]:
        """This thread's places in the step that starts at `origin`, which is one of `steps`."""
        share, (end, least_end) = self.schedule.shares[axis], self.limit(axis)
        counters = (*origin.counters, (self.lanes[axis], share.run))
        counters = tuple(counter for counter in counters if counter[0].op != "constant")
        start = self.k.constant(origin.offset, self.integer)
        for counter, scale in counters:
            start = counter * scale + start
        if axis not in self.stage.reduced and counters:  # One term makes each address cheaper.
            origin, counters = NOWHERE, ((start, 1),)
        found = []
        count = share.places_within(self.stage.extents[axis] - steps[0] * share.step)
        for offset in share.offsets[:count]:
            first = offset - offset % share.run
            found.append(Span(counters, origin.offset + offset, 1))
            if steps[-1] * share.step + first + share.threads * share.run > least_end:
                self.guards[axis, found[-1]] = start + first < end
            else:
                self.guards.pop((axis, found[-1]), None)
        return found

    def points(self, spans: dict[int, list[Span]]) -> list[Point]:
        """The first axis of `spans` varies fastest."""
        axes, places = list(spans)[::-1], range(len(self.stage.extents))
        combinations = itertools.product(*[spans[axis] for axis in axes])
        chosen = [dict(zip(axes, x, strict=True)) for x in combinations]
        return [point_at(choice.get(axis, NOWHERE) for axis in places) for choice in chosen]

    def run_block(self, block: Value) -> None:
        k, schedule = self.k, self.schedule
        counts = [schedule.shares[axis].steps for axis in self.parallel]
        *numbers, chunk = k.digits(k.convert(block, self.integer), [*counts, schedule.chunks])
        spans = {
            axis: self.spans(axis, Span(((n, schedule.shares[axis].step),), 0, 1), range(count))
            for axis, n, count in zip(self.parallel, numbers, counts, strict=True)
        }
        arguments = {**self.environment.arguments, CHUNK: chunk}
        self.environment = self.environment._replace(arguments=arguments)
        totals = {
            point: {
                x: k.variable(k.constant(identity_of(x.attribute, x.dtype), x.dtype))
                for x in self.stage.terms
            }
            for point in self.points(spans)
        }
        reduced = [axis for axis in reversed(schedule.order) if axis in self.stage.reduced]
        with k.only_if(self.is_needed):
            for inner in self.sweep(reduced, chunk):
                self.run_body(totals, inner)
        if self.stage.terms:
            slots = {p: {x: total.get() for x, total in own.items()} for p, own in totals.items()}
            self.finish(slots, spans)

    def sweep(self, axes: Sequence[int], chunk: Value) -> Iterator[dict[int, list[Span]]]:
        """Open loops over `axes`, and give the places inside: for whole steps, and for a tail."""
        if not axes:
            yield {}
            return
        k, axis, step = self.k, axes[0], self.schedule.shares[axes[0]].step
        chunks = self.schedule.chunks if axis == self.schedule.chunked_axis else 1
        whole, rest = divmod(self.stage.extents[axis], step)

        def inside(origin: Span, steps: range) -> Iterator[dict[int, list[Span]]]:
            spans = self.spans(axis, origin, steps)
            return (inner | {axis: spans} for inner in self.sweep(axes[1:], chunk))

        if whole == chunks == 1:
            yield from inside(NOWHERE, range(1))
        elif whole:  # The chunks take the steps in turn.
            own = ((chunk, step),) if chunks > 1 else ()
            count = k.constant(whole // chunks, self.integer)
            if whole % chunks:
                count += k.convert(chunk < whole % chunks, self.integer)
            with k.loop(count, always_runs=whole >= chunks) as turn:
                yield from inside(Span((*own, (turn, chunks * step)), 0, 1), range(whole))
        if rest:
            with k.only_if(chunk.equals(chunks - 1) if chunks > 1 else None):
                yield from inside(Span((), whole * step, 1), range(whole, whole + 1))

    def run_body(
        self, totals: dict[Point, dict[Expr, Variable]], inner: dict[int, list[Span]]
    ) -> None:
        k, evaluator = self.k, self.evaluator()
        # An owner is the parallel point whose accumulators a point adds to.
        owners = {
            point_at(
                (term if axis in inner else owner).spans[axis] for axis in range(len(owner.spans))
            ): owner
            for term in self.points(inner)
            for owner in totals
        }
        # With every load first, they are all under way before any is waited for.
        loads = list(walk(expr for expr in self.stage.generated_body if expr.op == "load"))
        for point in owners:
            evaluator.values_at(loads, point)
        points = {point: evaluator.values_at(self.stage.generated_body, point) for point in owners}
        evaluator.store(self.stage.early_stores, points, self.place.is_alone)
        sums = {owner: {x: y.get() for x, y in own.items()} for owner, own in totals.items()}
        for point, values in points.items():
            inside = evaluator.is_inside(point, sum(1 << axis for axis in inner))
            own = sums[owners[point]]
            for reduction, old in own.items():
                new = accumulate(
                    k, reduction, old, [values[x] for x in self.stage.terms[reduction]]
                )
                own[reduction] = new if inside is None else k.select(inside, new, old)
        for owner, variables in totals.items():
            for reduction, variable in variables.items():
                variable.set(sums[owner][reduction])

    def finish(self, slots: dict[Point, Values], spans: dict[int, list[Span]]) -> None:
        """Run what follows from the totals."""
        k = self.k
        if not self.reduced_bits:
            with k.only_if(self.is_needed):
                finish_totals(self.evaluator(), self.stage, slots)
            return
        totals = combine(k, [*slots.values()], self.reduced_bits, self.place.scratch)
        with k.only_if(self.is_needed):
            for number, slot, is_mine in totals:
                with k.only_if(is_mine):
                    point = self.point_of_slot(number, spans)
                    finish_totals(self.evaluator(has_runs=False), self.stage, {point: slot})

    def point_of_slot(self, number: Value, spans: dict[int, list[Span]]) -> Point:
        k, counts = self.k, [len(own) for own in spans.values()]
        chosen = {}
        for (axis, own), digit in zip(spans.items(), k.digits(number, counts), strict=True):
            if len(own) == 1:
                chosen[axis] = own
                continue
            share = self.schedule.shares[axis]
            runs, within = k.divide(k.convert(digit, self.integer), share.run)
            place = runs * (share.threads * share.run) + within
            for start, _ in own[0].counters:
                place += start
            chosen[axis] = [Span(((place, 1),), 0, 1)]
            if (axis, own[-1]) in self.guards:
                self.guards[axis, chosen[axis][0]] = place < self.limit(axis)[0]
        return self.points(chosen)[0]


def finish_totals(evaluator: ThreadEvaluator, stage: Stage, totals: dict[Point, Values]) -> None:
    points = {x: evaluator.values_at(stage.epilogue, x, own) for x, own in totals.items()}
    evaluator.store([store for store in stage.stores if store.is_late], points)
