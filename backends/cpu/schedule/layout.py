"""Chooses each stage's vector axis and each temporary's layout, and copies an operand into
another layout where that is cheaper than reaching into the one that it has."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...codegen.host import Target
from ...loop_ir.expressions import Access, Buffer, Index, expressions_in
from ...loop_ir.stages import Stage, copy_stage
from ...loop_ir.steps import USUAL_TRIPS, Control, Repeat, Step, While, all_steps
from ...passes.collapse_loops import continues
from .. import cost_model

# A copy that brings distant rows together pays if each element is then used this often.
_REUSE_WORTH_PACKING = 96


def choose_layouts(steps: Sequence[Step], target: Target) -> Sequence[Step]:
    """Decide stage by stage: each adapts to what it reads, and lays out what it writes."""
    # A trial run lets loops settle the layouts that they use, so that the rest adapts to them.
    for step in reversed(list(all_steps(steps))):
        if isinstance(step, Repeat | While):
            _Planner(target).add_control(step)
    return _Planner(target).run(steps)


def _dimension_along(access: Access, axis: int) -> int | None:
    """The dimension that, if it were innermost, would make the access contiguous along `axis`."""
    steps = [(d, x.coefficient(axis)) for d, x in enumerate(access.indices) if x.coefficient(axis)]
    return steps[0][0] if len(steps) == 1 and abs(steps[0][1]) == 1 else None


def _order_ending_in(buffer: Buffer, innermost: int) -> tuple[int, ...]:
    return (*(d for d in buffer.order or range(len(buffer.shape)) if d != innermost), innermost)


def _flat_if_vectorised(access: Access, axis: int) -> Index:
    dimension = _dimension_along(access, axis)
    if access.buffer.order is None and dimension is not None:
        order = _order_ending_in(access.buffer, dimension)
        access = access._replace(buffer=replace(access.buffer, order=order))
    return access.flat()


class _Planner:
    """Plans one block. That of a loop knows the planner around it, and what the loop changes."""

    def __init__(
        self, target: Target, outer: "_Planner | None" = None, loop: Control | None = None
    ) -> None:
        self.target = target
        self.outer = outer
        self.changing = set(loop.writes if loop else ())
        self.trips = loop.count if isinstance(loop, Repeat) else USUAL_TRIPS
        self.steps: list[Step] = []
        self.copies: dict[Buffer, dict[int, Buffer]] = {}
        """For a buffer, its up-to-date copies by their innermost dimension."""

    def run(self, steps: Sequence[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Stage):
                self.add(step)
            else:
                self.add_control(step)
        return self.steps

    def add_control(self, step: Control) -> None:
        outer = self if isinstance(step, Repeat | While) else None
        self.append(step.map_blocks(lambda block: _Planner(self.target, outer, step).run(block)))

    def keeper_of(self, buffer: Buffer) -> "tuple[_Planner, int]":
        """The outermost block in which to copy a buffer, and how many turns one copy serves."""
        if self.outer is None or buffer in self.changing:
            return self, 1
        keeper, turns = self.outer.keeper_of(buffer)
        return keeper, turns * self.trips

    def add(self, stage: Stage) -> None:
        axes = [axis for axis in range(len(stage.extents)) if axis not in stage.ordered]
        if not axes:
            return self.append(stage)
        # Of equals, the last axis wins, which keeps buffers in row-major order.
        plans = {axis: self.plan(stage, axis) for axis in reversed(axes)}
        axis = min(plans, key=lambda axis: plans[axis][0])
        stage.vector_axis = axis

        def way(access: Access) -> tuple[Buffer, int | None]:
            """Unlike the access itself, this is the same once the stage is rewritten."""
            return access.buffer, _dimension_along(access, axis)

        moved: dict[tuple[Buffer, int | None], Buffer] = {}
        copies_back = []
        for access in stage.accesses:
            buffer, dimension = way(access)
            if dimension is None:
                pass
            elif access not in plans[axis][1]:
                buffer.order = buffer.order or _order_ending_in(buffer, dimension)
            elif buffer in stage.writes:
                moved[buffer, dimension] = self.like(buffer, dimension)
                copies_back.append((moved[buffer, dimension], buffer))
            else:
                copies = self.keeper_of(buffer)[0].copies.setdefault(buffer, {})
                if dimension not in copies:
                    copies[dimension] = self.packed(buffer, dimension)
                moved[buffer, dimension] = copies[dimension]
        for factor in stage.factors:
            if factor.op == "load" and way(factor.attribute) not in moved:
                moved[way(factor.attribute)] = self.brought_together(stage, factor.attribute, axis)
        if any(copy is not buffer for (buffer, _), copy in moved.items()):
            stage = stage.with_accesses(lambda x: x._replace(buffer=moved.get(way(x), x.buffer)))
        self.append(stage)
        for source, destination in copies_back:
            self.copy(source, destination)

    def append(self, step: Step) -> None:
        self.steps.append(step)
        for buffer in step.writes:
            self.copies.pop(buffer, None)

    def plan(self, stage: Stage, axis: int) -> tuple[float, list[Access]]:
        """The cost of vectors along `axis`, and the accesses that should then go to a copy."""
        cost, lanes = 0.0, cost_model.lanes_of(stage, self.target)
        copied = []
        indices = [expr.attribute for expr in stage.exprs if expr.op == "position"]
        for access in stage.accesses:
            buffer, flat = access.buffer, _flat_if_vectorised(access, axis)
            size, dimension = buffer.nbytes // buffer.dtype.itemsize, _dimension_along(access, axis)
            is_gathered = any(x.axes >> axis & 1 for x in expressions_in(access.indices))
            if abs(flat.coefficient(axis)) <= 1 and not is_gathered:
                indices.append(flat)
                if flat.coefficient(axis) != access.flat().coefficient(axis):
                    cost += (
                        size * cost_model.TRANSPOSE / 8
                    )  # A later stage may have to turn it back.
                continue
            step, is_plain = flat.coefficient(axis), not is_gathered and access.mask is None
            # Beyond pairs, one copy that later stages share beats shuffling out every column.
            shuffle = cost_model.TRANSPOSE * step**2 / 8
            if buffer in stage.writes:
                is_shuffle = is_plain and cost_model.stores_woven(step, buffer.dtype, lanes)
                direct = stage.points(access.axes) * (shuffle if is_shuffle else cost_model.SCATTER)
                can_copy = stage.covers(access) and buffer not in stage.reads
            else:
                is_shuffle = is_plain and cost_model.is_woven(step, buffer.dtype)
                direct = stage.volume * (shuffle if is_shuffle else cost_model.GATHER)
                if stage.factors and not is_shuffle:
                    direct /= 4  # A register tile shares its loads.
                can_copy = True
            keeper, turns = self.keeper_of(buffer)
            is_new = dimension not in keeper.copies.get(buffer, ())
            copy = is_new * (size * cost_model.TRANSPOSE + cost_model.CALL) / turns
            if dimension is not None and can_copy and not is_gathered and copy < direct:
                copied.append(access)
                direct = copy
            cost += direct
        run = stage.extents[axis]
        for outer in reversed(range(axis)):
            if not copied and continues(stage, indices, outer, axis, run):
                run *= stage.extents[outer]
        return cost + cost_model.work(stage, axis, run, lanes), copied

    def brought_together(self, stage: Stage, access: Access, axis: int) -> Buffer:
        """Pack a product's large operand if each step along the depth lands far from the last.

        Tiling then makes a vector operand's copy one narrow panel that stays in cache.
        """
        buffer, flat = access.buffer, access.flat()
        depth = min(stage.reduced, key=lambda axis: abs(flat.coefficient(axis)) or math.inf)
        used = stage.points(access.axes)
        dimension = _dimension_along(access, axis if access.axes >> axis & 1 else depth)
        if (
            dimension is None
            or not cost_model.L2_BYTES < buffer.nbytes <= 2 * used * buffer.dtype.itemsize
            or stage.volume < _REUSE_WORTH_PACKING * used
            or abs(flat.coefficient(depth)) * buffer.dtype.itemsize < cost_model.DISTANT_BYTES
        ):
            return buffer
        return self.packed(buffer, dimension)

    def like(self, buffer: Buffer, innermost: int) -> Buffer:
        return Buffer(buffer.shape, buffer.dtype, order=_order_ending_in(buffer, innermost))

    def packed(self, buffer: Buffer, innermost: int) -> Buffer:
        buffer.order = buffer.order or tuple(range(len(buffer.shape)))
        copy = self.like(buffer, innermost)
        self.keeper_of(buffer)[0].copy(buffer, copy)
        return copy

    def copy(self, source: Buffer, destination: Buffer) -> None:
        stage = copy_stage(source, destination)
        flat = stage.stores[0].access.flat()
        stage.vector_axis = min(range(len(stage.extents)), key=flat.coefficient, default=None)
        self.append(stage)
