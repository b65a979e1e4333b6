"""Vectorisation and register tiling (unroll-and-jam): how much of each loop one step takes.

    for i, j, k: c[i, j] += a[i, k] * b[k, j]    becomes steps of 6 rows by 4 vectors, in registers

Unrolling two parallel axes of a reduction shares each load between several accumulators. For a
matmul that is the usual micro-kernel, so matmuls need no generator of their own.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from ...loop_ir.expressions import Expr
from .schedules import LoopNest, lanes_for, stride, transposing_axis
from .work import Machine, arithmetic, operation

Unrolling = dict[int, int]

# The search's breadth: unrollings that it always tries, how many divisors, and how many axes
_ROUND_COUNTS, _DIVISORS, _AXES = (2, 4, 8), 3, 2
# The maths and the checking mode take vectors of at most so many registers.
_BROADEST = 4
_EVERY_AXIS = -1


def vectorise(nest: LoopNest, machine: Machine) -> None:
    """Choose the width of the vectors, along the axis that the layouts were chosen for."""
    stage, axis = nest.stage, nest.stage.vector_axis
    nest.vector_axis, nest.longest_interleave = axis, machine.model.longest_interleave
    if axis is not None:
        lanes = machine.lanes(stage)
        widest = lanes * _breadth(nest, axis, lanes, machine)
        nest.lanes = min(widest, lanes_for(stage.extents[axis]))


def _breadth(nest: LoopNest, axis: int, lanes: int, machine: Machine) -> int:
    """Count the registers that a vector takes. A processor cannot look past a long chain of
    dependent steps to the next vector, so the instructions for several go side by side."""
    stage, model = nest.stage, machine.model
    is_hot = stage.volume * nest.repeats >= model.broad_work * lanes
    if (
        stage.factors
        or stage.ordered
        or not is_hot
        or stage.extents[axis] < model.broad_row * lanes
    ):
        return 1
    for access in stage.accesses:
        if stride(access, axis) not in (0, 1) or any(x.axes >> axis & 1 for x in access.operands):
            return 1
    depths: dict[Expr, float] = {}
    for expr in stage.body:
        if expr.axes >> axis & 1:
            before = max([depths.get(x, 0) for x in expr.operands], default=0)
            depths[expr] = before + operation(expr)
    long = max(model.long_dependency, arithmetic(depths) * model.dependency_share)
    if max(depths.values(), default=0) < long:
        return 1
    return min(
        lanes_for(machine.target.registers // model.registers_per_dependency or 1), _BROADEST
    )


def tile_registers(nest: LoopNest, machine: Machine) -> None:
    """Choose how far each loop is unrolled, by the estimated time of each candidate."""
    if nest.vector_axis is not None:
        search = _Search(nest, nest.vector_axis, machine)
        nest.unrolling, nest.totals_axis = min(search.candidates(), key=lambda x: search.cost(*x))


class _Search:
    """The register tiles that a vectorised and ordered nest may have, and their costs."""

    def __init__(self, nest: LoopNest, axis: int, machine: Machine) -> None:
        stage, model = nest.stage, machine.model
        self.nest, self.stage, self.axis = nest, stage, axis
        self.target, self.model = machine.target, model
        self.steps = [nest.loop(a).trips for a in range(len(stage.extents))]
        self.is_horizontal = axis in stage.reduced
        terms = math.prod(self.steps[a] for a in stage.reduced)
        self.latency = model.latency if terms > model.short_reduction or stage.factors else 0
        # A matmul's vectors come from further off than the numbers that it broadcasts.
        is_streamed = stage.factors and not self.is_horizontal
        vector_load = model.streamed_vector if is_streamed else model.memory_access
        # The arithmetic and the memory accesses of one point, by the axes that they depend on
        self.arithmetic: dict[int, float] = defaultdict(float)
        self.accesses: dict[int, float] = defaultdict(float)
        self.transposed = []
        for expr in stage.body:
            self.arithmetic[expr.axes] += operation(expr)
            if expr.op == "load" and expr.axes:
                is_vector = expr.axes >> axis & 1
                self.accesses[expr.axes] += vector_load if is_vector else model.memory_access
                if (across := transposing_axis(expr.attribute, axis)) is not None:
                    self.transposed.append(across)
        self.arithmetic[_EVERY_AXIS] += sum(x.operands[0].op != "mul" for x in stage.reductions)
        self.accesses[_EVERY_AXIS] += model.memory_access * len(stage.early_stores)
        self.epilogue = arithmetic(stage.epilogue) + model.total_store
        # For each load of a reduction, the axes along which its rows are distant
        self.distant = [
            {
                a
                for a in nest.order
                if abs(stride(x, a)) * x.buffer.dtype.itemsize >= model.distant_bytes
            }
            for x in (stage.loads if stage.reduced and not stage.factors else ())
        ]

    def counts(self, axis: int, most: int) -> list[int]:
        """Return the unrollings worth trying: the largest, and those that leave no tail."""
        steps = self.steps[axis]
        most = max(1, min(most, steps))
        even = [n for n in range(most, 0, -1) if steps % n == 0]
        return sorted({1, most, -(-steps // -(-steps // most)), *even[:_DIVISORS], min(most, 2)})

    def candidates(self) -> Iterator[tuple[Unrolling, int | None]]:
        """Yield each unrolling that fits the registers, with its `LoopNest.totals_axis`."""
        stage, model, axis, lanes = self.stage, self.model, self.axis, self.nest.lanes
        yield {}, None
        for across in self.transposed[:1] if not stage.ordered else ():
            yield from (({across: min(n, lanes, self.steps[across])}, None) for n in _ROUND_COUNTS)
        if not stage.reduced:
            most = model.map_unrolling
            if any(x.op == "inside" and x.axes >> axis & 1 for x in stage.body):
                most = min(most, self.steps[axis] // model.steps_between_edges)
            yield from (({axis: n}, None) for n in self.counts(axis, most))
            return
        spare = model.operand_registers + (not self.target.has_fma)
        spare += 0 if stage.factors else min(len(stage.body), model.value_registers)
        room = max(1, (self.target.registers - spare) // len(stage.reductions))
        depth = self.nest.order[-1]
        wide = [a for a in self.nest.order[::-1] if a not in stage.reduced and self.steps[a] > 1]
        for first in wide[:_AXES] if self.is_horizontal else [axis]:
            totals_axis = first if self.is_horizontal else None
            most = min(room, lanes if self.is_horizontal else model.tile_vectors)
            sharing = [a for a in wide if a != first and self.shares_loads(a, first)]
            alone = {*self.counts(first, most), *_ROUND_COUNTS}
            for count in range(1, min(most, self.steps[first]) + 1):
                fits = min(max((room - count) // count, room // (count + 1)), model.tile_rows)
                seconds = [(second, fits) for second in sharing[:_AXES]]
                if count in alone:
                    seconds.append((depth, min(room // count, model.depth_unrolling)))
                for second, limit in seconds:
                    for rows in self.counts(second, limit):
                        yield {first: count, second: rows}, totals_axis
        if self.is_horizontal:
            most = min(room, model.depth_unrolling)
            yield from (({depth: n}, None) for n in self.counts(depth, most))

    def shares_loads(self, axis: int, other: int) -> bool:
        return any(axes >> other & 1 and not axes >> axis & 1 for axes in self.accesses)

    def cost(self, unrolling: Unrolling, totals_axis: int | None) -> float:
        """Return the time of all steps, whole ones and tails, plus the price of their code."""
        stage, model, lanes = self.stage, self.model, self.nest.lanes
        other_steps = math.prod([n for axis, n in enumerate(self.steps) if axis not in unrolling])
        depth = math.prod([-(-self.steps[a] // unrolling.get(a, 1)) for a in stage.reduced])
        time = code = 0.0
        for blocks in itertools.product(*[_blocks(self.steps[a], n) for a, n in unrolling.items()]):
            sizes, steps, points, totals = {}, other_steps, 1, 1
            for axis, (size, count) in zip(unrolling, blocks, strict=True):
                sizes[axis], steps, points = size, steps * count, points * size
                totals *= 1 if axis in stage.reduced else size
            computing, accesses = _unrolled(self.arithmetic, sizes), _unrolled(self.accesses, sizes)
            for across in self.transposed:
                rows = sizes.get(across, 1)
                accesses += points * (lanes * model.gathered_element if rows == 1 else lanes / rows)
            if self.distant:
                streams = [math.prod([sizes[a] for a in sizes if a in x]) for x in self.distant]
                accesses *= max(1, sum([n for n in streams if n > 1]) / model.most_streams)
            busy = max(computing, accesses, self.latency)
            time += steps * (busy + accesses / model.access_overlap + model.loop_step)
            code += computing + accesses
            if stage.reduced:
                groups = totals if totals_axis is None else totals / sizes[totals_axis]
                ending = (points - totals) * len(stage.reductions) + groups * self.epilogue
                if self.is_horizontal:
                    sums = model.transposed_sum * totals + model.transposed_sum_end * groups
                    ending += sums * len(stage.reductions)
                time += steps / depth * (ending + model.latency)
                code += ending
        time *= self.nest.repeats
        return time * (1 + model.instruction_share * code) + model.instruction_price * code


def _blocks(steps: int, count: int) -> list[tuple[int, int]]:
    """Return the size and the number of the whole blocks of a loop, and then of its tail."""
    whole, rest = divmod(steps, count)
    return [(count, whole)] * bool(whole) + [(rest, 1)] * bool(rest)


def _unrolled(by_axes: dict[int, float], sizes: Unrolling) -> float:
    """Return the cost of a block, in which a value is repeated along the axes it depends on."""
    total = 0.0
    for axes, cost in by_axes.items():
        for axis, size in sizes.items():
            if axes >> axis & 1:
                cost *= size
        total += cost
    return total
