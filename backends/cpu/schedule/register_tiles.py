"""Chooses a stage's loop order and its register tile: how far each loop is unrolled.

Unrolling two parallel axes of a reduction shares each load between several accumulators. For a
matrix product that is the usual micro-kernel, so products need no generator of their own.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...codegen.host import Target
from ...loop_ir.expressions import Access, Expr
from ...loop_ir.stages import Stage
from .. import cost_model

Unrolling = dict[int, int]

_LONG_CHAIN = 64
_VECTORS_WORTH_BREADTH = 512

_SHORT_REDUCTION = 9
# A step that meets the edge of a pad is slow, so a row should have many others.
_STEPS_BETWEEN_EDGES = 24


@dataclass(frozen=True)
class Schedule:
    vector_axis: int | None
    lanes: int
    unrolling: Unrolling
    """How many vectors, or else elements, one step along an axis takes."""
    order: list[int]
    """The loops from outermost to innermost. The reduced ones are always inside the others."""
    totals_axis: int | None = None
    """If the vector axis is reduced, the axis whose totals are gathered into one vector."""

    def step(self, axis: int) -> int:
        return self.unrolling.get(axis, 1) * (self.lanes if axis == self.vector_axis else 1)


def lanes_for(count: int) -> int:
    """The narrowest vector that holds `count` elements."""
    return 1 << (count - 1).bit_length()


def stride(access: Access, axis: int) -> int:
    return access.indices[0].coefficient(axis)


def transposing_axis(access: Access, vector_axis: int) -> int | None:
    """For a load that is contiguous along another axis than the vectors, that axis."""
    terms = access.indices[0].terms
    if abs(stride(access, vector_axis)) > 1 and not any(x.axes for x in access.operands):
        return next((x for x, step in terms if step == 1 and isinstance(x, int)), None)
    return None


def scalar_schedule(stage: Stage) -> Schedule:
    """No loops and no vectors, so that a tiny array can live in registers."""
    return Schedule(None, 1, dict(enumerate(stage.extents)), list(range(len(stage.extents))))


def _breadth(stage: Stage, target: Target, repeats: float) -> int:
    """How many registers a vector takes. A processor cannot look past a long chain of dependent
    steps to the next vector, so the instructions for several go side by side."""
    axis, lanes = stage.vector_axis, cost_model.lanes_of(stage, target)
    if axis is None or stage.factors or stage.ordered or stage.extents[axis] < 16 * lanes:
        return 1
    for access in stage.accesses:
        if stride(access, axis) not in (0, 1) or any(x.axes >> axis & 1 for x in access.operands):
            return 1
    varying = [expr for expr in stage.body if expr.axes >> axis & 1]
    chains: dict[Expr, float] = {}
    for expr in varying:
        before = max([chains.get(x, 0) for x in expr.operands], default=0)
        chains[expr] = before + cost_model.operation(expr)
    is_long = max(chains.values(), default=0) >= max(
        _LONG_CHAIN, cost_model.arithmetic(varying) / 3
    )
    is_hot = stage.volume * repeats >= _VECTORS_WORTH_BREADTH * lanes
    return target.registers // 8 if is_long and is_hot else 1


def choose_schedule(stage: Stage, target: Target, repeats: float) -> Schedule:
    """For a flattened stage that runs `repeats` times in a call."""
    return _Chooser(stage, target, repeats).choose()


class _Chooser:
    def __init__(self, stage: Stage, target: Target, repeats: float) -> None:
        self.stage, self.target, self.repeats = stage, target, repeats
        self.axis = axis = stage.vector_axis
        run = 1 if axis is None else stage.extents[axis]
        widest = cost_model.lanes_of(stage, target) * _breadth(stage, target, repeats)
        self.lanes = min(widest, lanes_for(run))
        self.steps = [-(-n // self.lanes) if a == axis else n for a, n in enumerate(stage.extents)]
        self.sums_lanes = axis in stage.reduced
        # The processor runs one short reduction beside the next.
        terms = math.prod(self.steps[a] for a in stage.reduced)
        self.has_long_chains = terms > _SHORT_REDUCTION or bool(stage.factors)
        by_distance = sorted(range(len(self.steps)), key=self.distance, reverse=True)
        free = [a for a in by_distance if a not in stage.reduced | stage.ordered]
        self.parallel = sorted(stage.ordered) + free
        self.reduced = [a for a in by_distance if a in stage.reduced]
        # The arithmetic and the memory accesses of one point, by the axes that they depend on
        self.arithmetic: dict[int, float] = defaultdict(float)
        self.accesses: dict[int, float] = defaultdict(float)
        self.transposed = []
        for expr in stage.body:
            self.arithmetic[expr.axes] += cost_model.operation(expr)
            if expr.op == "load" and expr.axes:
                self.accesses[expr.axes] += self.load_cost(expr)
                if axis is not None and (u := transposing_axis(expr.attribute, axis)) is not None:
                    self.transposed.append(u)
        self.arithmetic[-1] += sum(x.operands[0].op != "mul" for x in stage.reductions)
        self.accesses[-1] += sum(not store.is_late for store in stage.stores)
        self.epilogue = cost_model.arithmetic(stage.epilogue) + 2 * bool(stage.reduced)

    def load_cost(self, load: Expr) -> float:
        """A product's vectors come from further off than the numbers that it broadcasts."""
        is_vector = self.axis is not None and load.axes >> self.axis & 1
        is_streamed = is_vector and self.stage.factors and not self.sums_lanes
        return cost_model.STREAMED_VECTOR if is_streamed else cost_model.MEMORY_ACCESS

    def distance(self, axis: int) -> float:
        """How far a step along `axis` moves in memory. The vector axis goes innermost."""
        if axis == self.axis:
            return -1
        return sum(abs(stride(access, axis)) for access in self.stage.accesses)

    def choose(self) -> Schedule:
        unrolling, totals_axis = min(self.candidates(), key=lambda pair: self.cost(*pair))
        parallel = self.parallel
        if self.stage.factors:
            # The axis that loads more at each step goes outside, so that its panel stays near.
            def bytes_loaded(axis: int) -> int:
                return unrolling[axis] * (self.lanes if axis == self.axis else 1)

            tiled = sorted(set(unrolling) & set(parallel), key=bytes_loaded, reverse=True)
            sizes = [*map(self.operand_bytes, tiled)]
            if len(tiled) == 2 and sizes[1] > max(sizes[0], cost_model.L2_BYTES):
                tiled.reverse()  # The inner axis's operand is read again for each outer step.
            parallel = [axis for axis in parallel if axis not in tiled] + tiled
        return Schedule(self.axis, self.lanes, unrolling, parallel + self.reduced, totals_axis)

    def operand_bytes(self, axis: int) -> int:
        """What a product reads of the operand that has this axis, to get to the end of it."""
        stage = self.stage
        terms = math.prod(stage.extents[a] for a in stage.reduced)
        return stage.extents[axis] * terms * stage.factors[0].dtype.itemsize

    def factors(self, axis: int, most: int) -> list[int]:
        """The unrollings worth trying: the largest, and those that leave no tail."""
        steps = self.steps[axis]
        most = max(1, min(most, steps))
        even = [n for n in range(most, 0, -1) if steps % n == 0]
        return sorted({1, most, -(-steps // -(-steps // most)), *even[:3], min(most, 2)})

    def candidates(self) -> Iterator[tuple[Unrolling, int | None]]:
        stage = self.stage
        yield {}, None
        if self.axis is None:
            return
        if self.transposed and not stage.ordered:
            u = self.transposed[0]
            for count in (2, 4, 8):
                yield {u: min(count, self.lanes, self.steps[u])}, None
        if not stage.reduced:
            has_edges = any(x.op == "inside" and x.axes >> self.axis & 1 for x in stage.body)
            most = min(4, self.steps[self.axis] // _STEPS_BETWEEN_EDGES) if has_edges else 4
            yield from (({self.axis: n}, None) for n in self.factors(self.axis, most))
            return
        # What is not an accumulator is left for operands and the values in between.
        spare = 2 + (not self.target.has_fma) + (0 if stage.factors else min(len(stage.body), 12))
        room = max(1, (self.target.registers - spare) // len(stage.reductions))
        depth = self.reduced[-1]
        wide = [a for a in reversed(self.parallel) if self.steps[a] > 1]
        for first in wide[:2] if self.sums_lanes else [self.axis]:
            totals_axis = first if self.sums_lanes else None
            most = min(room, self.lanes if self.sums_lanes else 12)
            sharing = [a for a in wide if a != first and self.shares_loads(a, first)]
            for count in range(1, min(most, self.steps[first]) + 1):
                for second in sharing[:2]:
                    fits = max((room - count) // count, room // (count + 1))
                    for rows in self.factors(second, min(fits, 16)):
                        yield {first: count, second: rows}, totals_axis
                if count in self.factors(first, most) or count in (4, 8):
                    for split in self.factors(depth, min(room // count, 8)):
                        yield {first: count, depth: split}, totals_axis
        if self.sums_lanes:
            yield from (({depth: n}, None) for n in self.factors(depth, min(room, 8)))

    def shares_loads(self, axis: int, other: int) -> bool:
        return any(axes >> other & 1 and not axes >> axis & 1 for axes in self.accesses)

    def streams(self, sizes: list[tuple[int, int]]) -> int:
        """How many distant places an unrolled step reads."""

        def rows(access: Access) -> int:
            near = cost_model.DISTANT_BYTES // access.buffer.dtype.itemsize
            return math.prod([size for axis, size in sizes if abs(stride(access, axis)) >= near])

        return sum(count for count in map(rows, self.stage.loads) if count > 1)

    def cost(self, unrolling: Unrolling, totals_axis: int | None) -> float:
        """The time of all steps, whole ones and tails, plus a charge for their code."""
        stage, axes = self.stage, list(unrolling)
        rolled = [axis for axis in range(len(self.steps)) if axis not in unrolling]
        other_steps = math.prod([self.steps[axis] for axis in rolled])
        time = code = 0.0
        for pieces in itertools.product(*[_pieces(self.steps[a], unrolling[a]) for a in axes]):
            sizes = [(axis, size) for axis, (size, _) in zip(axes, pieces, strict=True)]
            steps = other_steps * math.prod([count for _, count in pieces])
            arithmetic, accesses = (
                _unrolled(self.arithmetic, sizes),
                _unrolled(self.accesses, sizes),
            )
            points = math.prod([size for _, size in sizes])
            for u in self.transposed:
                rows = dict(sizes).get(u, 1)
                accesses += points * (
                    self.lanes * cost_model.GATHER if rows == 1 else self.lanes / rows
                )
            if stage.reduced and not stage.factors:
                accesses *= max(1, self.streams(sizes) / cost_model.MOST_STREAMS)
            latency = cost_model.LATENCY if self.has_long_chains else 0
            time += steps * (max(arithmetic, accesses, latency) + accesses / 3 + 1)
            code += arithmetic + accesses
            if stage.reduced:
                depth = math.prod([-(-self.steps[a] // unrolling.get(a, 1)) for a in stage.reduced])
                totals = math.prod([size for axis, size in sizes if axis not in stage.reduced])
                groups = totals / dict(sizes)[totals_axis] if totals_axis is not None else totals
                ending = (points - totals) * len(stage.reductions) + groups * self.epilogue
                if self.sums_lanes:
                    ending += (3 * totals + 8 * groups) * len(stage.reductions)
                time += steps / depth * (ending + cost_model.LATENCY)
                code += ending
        return time * self.repeats * (1 + cost_model.CODE_FRACTION * code) + cost_model.CODE * code


def _pieces(steps: int, factor: int) -> list[tuple[int, int]]:
    """The size and the number of whole blocks, and of the tail."""
    whole, rest = divmod(steps, factor)
    return [(size, count) for size, count in ((factor, whole), (rest, 1)) if size and count]


def _unrolled(by_axes: dict[int, float], sizes: list[tuple[int, int]]) -> float:
    total = 0.0
    for axes, cost in by_axes.items():
        for axis, size in sizes:
            if axes >> axis & 1:
                cost *= size
        total += cost
    return total
