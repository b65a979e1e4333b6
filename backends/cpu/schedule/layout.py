"""Layout assignment and packing: choose vector axes and layouts, and copy operands where it pays.

    y = x.T * 2    stores y column by column, so that both accesses are contiguous
    c = a @ b.T    becomes    p = copy(b), transposed; c = a @ p
    c = a @ b      becomes    p = copy(b); c = a @ p

Tiling then makes a packed copy one narrow panel, which stays in cache.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...loop_ir.expressions import Access, Buffer, Index, expressions_in
from ...loop_ir.stages import Stage, copy_stage
from ...loop_ir.steps import USUAL_TRIPS, Control, Repeat, Step, While, all_stages, all_steps
from ...passes.collapse_loops import continues
from .schedules import loads_interleaved, stores_interleaved
from .work import Machine

_Use = tuple[Buffer, int | None]
"""A buffer, with the dimension that a stage's vectors run along."""


def choose_layouts(steps: Sequence[Step], machine: Machine) -> Sequence[Step]:
    """Decide stage by stage: each adapts to what it reads, and lays out what it writes."""
    # A trial run lets loops settle the layouts that they use, so that the rest adapts to them.
    for step in reversed(list(all_steps(steps))):
        if isinstance(step, Repeat | While):
            _LayoutChooser(machine).run([step])
    return _LayoutChooser(machine).run(steps)


def pack_operands(steps: Sequence[Step], machine: Machine) -> Sequence[Step]:
    """Pack each large operand of a matmul in which one step along K lands far from the last."""
    return _Packer(machine).run(steps) if any(x.factors for x in all_stages(steps)) else steps


def _dimension_along(access: Access, axis: int) -> int | None:
    """Return the dimension that, were it innermost, would make an access contiguous on `axis`."""
    steps = [(d, x.coefficient(axis)) for d, x in enumerate(access.indices) if x.coefficient(axis)]
    return steps[0][0] if len(steps) == 1 and abs(steps[0][1]) == 1 else None


def _order_ending_in(buffer: Buffer, innermost: int) -> tuple[int, ...]:
    return (*(d for d in buffer.order or range(len(buffer.shape)) if d != innermost), innermost)


def _like(buffer: Buffer, innermost: int) -> Buffer:
    return Buffer(buffer.shape, buffer.dtype, order=_order_ending_in(buffer, innermost))


def _flat_if_vectorised(access: Access, axis: int) -> Index:
    dimension = _dimension_along(access, axis)
    if access.buffer.order is None and dimension is not None:
        access = access._replace(buffer=_like(access.buffer, dimension))
    return access.flat()


def _redirected(stage: Stage, axis: int, moved: Mapping[_Use, Buffer]) -> Stage:
    """Return the stage with copies in place of some of its buffers."""
    if all(copy is buffer for (buffer, _), copy in moved.items()):
        return stage
    return stage.with_accesses(
        lambda x: x._replace(buffer=moved.get((x.buffer, _dimension_along(x, axis)), x.buffer))
    )


class _Copier(ABC):
    """Rewrites one block, and hoists the copies that it makes out of the loops around it."""

    def __init__(
        self, machine: Machine, outer: _Copier | None = None, loop: Control | None = None
    ) -> None:
        self.machine, self.model, self.outer = machine, machine.model, outer
        self.changing = set(loop.writes if loop else ())
        self.trips = loop.count if isinstance(loop, Repeat) else USUAL_TRIPS
        self.steps: list[Step] = []
        self.copies: dict[Buffer, dict[int, Buffer]] = {}
        """For a buffer, its up-to-date copies by their innermost dimension."""

    @abstractmethod
    def add(self, stage: Stage) -> None:
        """Append a stage, with any copies that it needs."""

    def run(self, steps: Sequence[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Stage):
                self.add(step)
            else:
                outer = self if isinstance(step, Repeat | While) else None
                blocks = [type(self)(self.machine, outer, step).run(x) for x in step.blocks]
                self.append(replace(step, blocks=blocks))
        return self.steps

    def append(self, step: Step) -> None:
        self.steps.append(step)
        for buffer in step.writes:
            self.copies.pop(buffer, None)

    def keeper_of(self, buffer: Buffer) -> tuple[_Copier, int]:
        """Return the outermost block in which to copy a buffer, and the turns that it serves."""
        if self.outer is None or buffer in self.changing:
            return self, 1
        keeper, turns = self.outer.keeper_of(buffer)
        return keeper, turns * self.trips

    def packed(self, buffer: Buffer, innermost: int) -> Buffer:
        buffer.order = buffer.order or tuple(range(len(buffer.shape)))
        copy = replace(_like(buffer, innermost), is_packed=True)
        self.keeper_of(buffer)[0].copy(buffer, copy)
        return copy

    def copy(self, source: Buffer, destination: Buffer) -> None:
        stage = copy_stage(source, destination)
        flat = stage.stores[0].access.flat()
        stage.vector_axis = min(range(len(stage.extents)), key=flat.coefficient, default=None)
        self.append(stage)


class _LayoutChooser(_Copier):
    def add(self, stage: Stage) -> None:
        """Choose the stage's cheapest vector axis, and settle the layouts that follow from it."""
        axes = [axis for axis in range(len(stage.extents)) if axis not in stage.ordered]
        if not axes:
            return self.append(stage)
        # Of equals, the last axis wins, which keeps buffers in row-major order.
        options = {axis: self.cost_along(stage, axis) for axis in reversed(axes)}
        stage.vector_axis = axis = min(options, key=lambda axis: options[axis][0])
        moved: dict[_Use, Buffer] = {}
        copies_back = []
        for access in stage.accesses:
            buffer, dimension = access.buffer, _dimension_along(access, axis)
            if dimension is None or (buffer, dimension) in moved:
                pass
            elif access not in options[axis][1]:
                buffer.order = buffer.order or _order_ending_in(buffer, dimension)
            elif buffer in stage.writes:
                moved[buffer, dimension] = _like(buffer, dimension)
                copies_back.append((moved[buffer, dimension], buffer))
            else:
                copies = self.keeper_of(buffer)[0].copies.setdefault(buffer, {})
                if dimension not in copies:
                    copies[dimension] = self.packed(buffer, dimension)
                moved[buffer, dimension] = copies[dimension]
        self.append(_redirected(stage, axis, moved))
        for source, destination in copies_back:
            self.copy(source, destination)

    def cost_along(self, stage: Stage, axis: int) -> tuple[float, list[Access]]:
        """Return the cost of vectors along `axis`, and the accesses that then go to a copy."""
        model, cost, lanes = self.model, 0.0, self.machine.lanes(stage)
        copied: list[Access] = []
        indices = [expr.attribute for expr in stage.exprs if expr.op == "position"]
        # One copy serves all of a buffer's accesses along a dimension, so their costs add up.
        copyable: dict[_Use, dict[Access, float]] = defaultdict(dict)
        for access in stage.accesses:
            buffer, flat = access.buffer, _flat_if_vectorised(access, axis)
            size, step = math.prod(buffer.shape), flat.coefficient(axis)
            is_gathered = any(x.axes >> axis & 1 for x in expressions_in(access.indices))
            if abs(step) <= 1 and not is_gathered:
                indices.append(flat)
                if buffer.order is None and step != access.flat().coefficient(axis):
                    cost += size * model.relayout_risk
                continue
            is_plain, longest = not is_gathered and access.mask is None, model.longest_interleave
            # Beyond pairs, one copy that later stages share beats shuffling out every column.
            shuffle = model.shuffled_element * step**2
            if buffer in stage.writes:
                is_shuffle = is_plain and stores_interleaved(step, buffer.dtype, longest, lanes)
                each = shuffle if is_shuffle else model.scattered_element
                direct = stage.points(access.axes) * each
                can_copy = stage.covers(access) and buffer not in stage.reads
            else:
                is_shuffle = is_plain and loads_interleaved(step, buffer.dtype, longest)
                gather = model.gathered_element * (model.shared_gather if stage.factors else 1)
                direct, can_copy = stage.volume * (shuffle if is_shuffle else gather), True
            dimension = _dimension_along(access, axis)
            if dimension is not None and can_copy and not is_gathered:
                copyable[buffer, dimension][access] = direct
            else:
                cost += direct
        for (buffer, along), directs in copyable.items():
            (keeper, turns), size = self.keeper_of(buffer), math.prod(buffer.shape)
            is_new = along not in keeper.copies.get(buffer, ())
            copy = is_new * (size * model.transposed_element + model.stage_call) / turns
            copied += directs if copy < sum(directs.values()) else ()
            cost += min(copy, sum(directs.values()))
        run = stage.extents[axis]
        for outer in reversed(range(axis)):
            if not copied and continues(stage, indices, outer, axis, run):
                run *= stage.extents[outer]
        return cost + self.machine.work_along(stage, axis, run, lanes), copied


class _Packer(_Copier):
    def add(self, stage: Stage) -> None:
        if (axis := stage.vector_axis) is None:
            return self.append(stage)
        moved: dict[_Use, Buffer] = {}
        for access in [factor.attribute for factor in stage.factors if factor.op == "load"]:
            if (use := (access.buffer, _dimension_along(access, axis))) not in moved:
                moved[use] = self.operand(stage, access, axis)
        self.append(_redirected(stage, axis, moved))

    def operand(self, stage: Stage, access: Access, axis: int) -> Buffer:
        """Return the buffer from which a matmul should read a factor: its own, or a copy."""
        model, buffer, flat = self.model, access.buffer, access.flat()
        depth = min(stage.reduced, key=lambda axis: abs(flat.coefficient(axis)) or math.inf)
        used = stage.points(access.axes)
        dimension = _dimension_along(access, axis if access.axes >> axis & 1 else depth)
        if (
            dimension is None
            or buffer.is_packed
            or buffer.nbytes <= model.l2_bytes
            or used < model.packing_coverage * math.prod(buffer.shape)
            or stage.volume < model.packing_reuse * used
            or abs(flat.coefficient(depth)) * buffer.dtype.itemsize < model.distant_bytes
        ):
            return buffer
        return self.packed(buffer, dimension)
