"""Generates a stage's loops, for the threads of a block or for a thread on its own."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tracer.core.dtypes import INT32, INT64, DType

from ...codegen.builder import Variable
from ...codegen.kernel_ir import Operand, Value
from ...codegen.points import Environment, Point, Span, accumulate
from ...loop_ir.expressions import Expr, identity_of, walk
from ..ir import Schedule, ThreadMapping
from ..target import LANE_BITS, THREADS
from .blocks import BlockKernel, combine
from .points import NOWHERE, ThreadEvaluator, Values


class Limit(NamedTuple):
    """How far an axis really goes in this block, if that may be as little as `least`."""

    axis: int
    extent: Value
    least: int


def index_type(extents: Sequence[int]) -> DType:
    return INT32 if max(extents, default=0) < 2**30 else INT64


def generate_nest(
    k: BlockKernel,
    schedule: Schedule,
    environment: Environment,
    block: Value | None,
    scratch: int = 0,
    limit: Limit | None = None,
) -> None:
    """Generate the work of one of the mapping's blocks, or of all in turn if `block` is None. It
    may use the shared memory from `scratch` on."""
    nest = _Nest(ThreadEvaluator(k, schedule.nest, environment), schedule, scratch, limit)
    blocks = schedule.mapping.blocks
    if block is not None or blocks == 1:
        nest.run_block(k.constant(0, INT32) if block is None else block)
        return
    with k.loop(k.constant(blocks, index_type([blocks]))) as turn:
        nest.run_block(turn)
        if any(bit >= LANE_BITS for bit in nest.reduced_bits):
            k.barrier()  # The next turn writes the same shared memory.


class _Nest:
    def __init__(
        self, thread: ThreadEvaluator, schedule: Schedule, scratch: int, limit: Limit | None
    ) -> None:
        assert isinstance(schedule.mapping, ThreadMapping)
        k, stage = thread.k, thread.stage
        self.mapping, self.shares = schedule.mapping, schedule.mapping.shares
        self.k, self.stage, self.thread, self.guards = k, stage, thread, thread.guards
        self.is_alone, self.scratch, self.short = schedule.is_single_thread, scratch, limit
        self.integer = index_type(stage.extents)
        self.vectors = {axis: share.vector for axis, share in self.shares.items()}
        self.numbers: dict[int, Value] = {}  # this thread's, among those along each axis
        self.reduced_bits: list[int] = []
        used = 0
        for axis, share in self.shares.items():
            bits = range(used, used + share.threads.bit_length() - 1)
            self.numbers[axis], used = k.convert(k.thread_bits(bits), self.integer), bits.stop
            self.reduced_bits += bits if axis in stage.reduced else []
        self.is_needed = None if self.is_alone or 1 << used == THREADS else k.thread < 1 << used

    def limit(self, axis: int) -> tuple[Operand, int]:
        """Return the end of an axis, and the least that it can be."""
        limit, extent = self.short, self.stage.extents[axis]
        if limit and limit.axis == axis:
            return self.k.convert(limit.extent, self.integer), limit.least
        return extent, extent

    def spans(self, axis: int, origin: Span, steps: range) -> list[Span]:
        """Return this thread's places in the step that starts at `origin`, one of `steps`."""
        share, (end, least_end) = self.shares[axis], self.limit(axis)
        counters = (*origin.counters, (self.numbers[axis], share.vector))
        counters = tuple(counter for counter in counters if counter[0].op != "constant")
        start = self.k.constant(origin.offset, self.integer)
        for counter, scale in counters:
            start = counter * scale + start
        if axis not in self.stage.reduced and counters:  # One term makes each address cheaper.
            origin, counters = NOWHERE, ((start, 1),)
        found = []
        count = share.places_within(self.stage.extents[axis] - steps[0] * share.step)
        for place in range(count):
            first = place // share.vector * share.threads * share.vector
            found.append(Span(counters, origin.offset + first + place % share.vector, 1))
            if steps[-1] * share.step + first + share.threads * share.vector > least_end:
                self.guards[axis, found[-1]] = start + first < end
            else:
                self.guards.pop((axis, found[-1]), None)
        return found

    def points(self, spans: dict[int, list[Span]]) -> list[Point]:
        """Return every combination of these places, with the first axis varying fastest."""
        axes = list(spans)[::-1]
        combinations = itertools.product(*[spans[axis] for axis in axes])
        return [self.thread.point(dict(zip(axes, x, strict=True))) for x in combinations]

    def run_block(self, block: Value) -> None:
        """Generate one step along each parallel axis, and the loops over the reduced ones."""
        k, shares = self.k, self.shares
        counts = {axis: x.steps for axis, x in shares.items() if axis not in self.stage.reduced}
        radices = [*counts.values(), self.mapping.chunks]
        *numbers, chunk = k.digits(k.convert(block, self.integer), radices)
        spans = {
            axis: self.spans(axis, Span(((n, shares[axis].step),), 0, 1), range(counts[axis]))
            for axis, n in zip(counts, numbers, strict=True)
        }
        self.thread.set_chunk(chunk)
        totals = {
            point: {
                x: k.variable(k.constant(identity_of(x.attribute, x.dtype), x.dtype))
                for x in self.stage.terms
            }
            for point in self.points(spans)
        }
        reduced = [axis for axis in reversed(shares) if axis in self.stage.reduced]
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
        k, axis, step = self.k, axes[0], self.shares[axes[0]].step
        chunks = self.mapping.chunks if axis == self.mapping.chunked_axis else 1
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
        """Generate one trip, whose places on the reduced axes are `inner`."""
        k, evaluator = self.k, self.thread.afresh(self.vectors)
        # An owner is the parallel point whose accumulators a point adds to.
        owners = {
            evaluator.point(dict(enumerate(owner.spans)), {a: term.spans[a] for a in inner}): owner
            for term in self.points(inner)
            for owner in totals
        }
        # With every load first, they are all under way before any is waited for.
        loads = list(walk(expr for expr in self.stage.generated_body if expr.op == "load"))
        for point in owners:
            evaluator.values_at(loads, point)
        points = {point: evaluator.values_at(self.stage.generated_body, point) for point in owners}
        evaluator.store(self.stage.early_stores, points, self.is_alone)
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
        """Combine the accumulators of the threads that share a total, and run the epilogue."""
        k = self.k
        if not self.reduced_bits:
            with k.only_if(self.is_needed):
                self.thread.afresh(self.vectors).finish(slots)
            return
        totals = combine(k, [*slots.values()], self.reduced_bits, self.scratch)
        with k.only_if(self.is_needed):
            for number, slot, is_mine in totals:
                with k.only_if(is_mine):
                    self.thread.afresh({}).finish({self.point_of_slot(number, spans): slot})

    def point_of_slot(self, number: Value, spans: dict[int, list[Span]]) -> Point:
        """Return the parallel point of the accumulators that `number` picks at run time."""
        k, counts = self.k, [len(own) for own in spans.values()]
        chosen = {}
        for (axis, own), digit in zip(spans.items(), k.digits(number, counts), strict=True):
            if len(own) == 1:
                chosen[axis] = own
                continue
            share = self.shares[axis]
            runs, within = k.divide(k.convert(digit, self.integer), share.vector)
            place = runs * (share.threads * share.vector) + within
            for start, _ in own[0].counters:
                place += start
            chosen[axis] = [Span(((place, 1),), 0, 1)]
            if (axis, own[-1]) in self.guards:
                self.guards[axis, chosen[axis][0]] = place < self.limit(axis)[0]
        return self.points(chosen)[0]
