"""Loop collapsing, loop interchange, blocked summation and interior peeling.

    for i < 8, j < 16: y[i, j] = ...    becomes    for j < 128: y[j] = ...
    for j, i: y[i, j] = ...             becomes    for i, j: y[i, j] = ...
    s = sum(x[k], k < 4096)             becomes    s = sum(sum(x[128*b + k], k < 128), b < 32)
    y[i] = x[i - 1] if inside(i)        has no masks in the blocks that are clear of the edge

Collapsing comes first, and gives each stage the schedule that the later passes fill in.
"""

import math
from collections.abc import Sequence

from ...loop_ir.expressions import Expr, Index, argument, reach
from ...loop_ir.stages import Stage
from ...loop_ir.steps import USUAL_TRIPS, Branch, Repeat, Step, While
from ...passes.collapse_loops import flatten
from ...passes.tile import flatten_tile
from ..cost_model import CostModel
from .chains import CHUNK, ORIGIN, Chain
from .schedules import Interior, Loop, LoopNest, Piece, Schedule, stride
from .work import Machine

# A block may be so many times shorter than asked, to leave no tail.
_BLOCK_SLACK = 4


def collapse_loops(steps: Sequence[Step], machine: Machine) -> None:
    """Give each stage a schedule, with a flattened piece for each size of tile that it meets."""
    origin = Index.of(argument(ORIGIN))

    def visit(
        steps: Sequence[Step], repeats: float, chain: Chain | None = None, size: int = 0
    ) -> None:
        for step in steps:
            if isinstance(step, Stage):
                if chain:
                    flat = flatten_tile(step, size, origin, chain.private, chain.tile)
                else:
                    flat = flatten(step, {})
                if not chain or size == chain.tile:
                    step.schedule = Schedule([], machine.stage_work(step), _split(step, chain))
                step.schedule.pieces.append(Piece(flat, size or None, repeats))
            elif isinstance(step, Chain):
                *starts, body = step.blocks
                whole, rest = divmod(step.extent, step.tile)
                for block in starts:
                    visit(block, repeats * step.chunks)
                visit(body, repeats * whole, step, step.tile)
                visit(body if rest else (), repeats, step, rest)
            else:
                for block in step.blocks:
                    visit(block, repeats * _trips(step), chain, size)

    visit(steps, 1)


def _trips(step: Step) -> int:
    """Guess how often a step runs its blocks. Those of a failed check do not count."""
    if isinstance(step, Repeat | While):
        return step.count if isinstance(step, Repeat) else USUAL_TRIPS
    return 0 if isinstance(step, Branch) and step.is_check else 1


def _split(stage: Stage, chain: Chain | None) -> str:
    """Describe what privatisation has done to a stage."""
    if not chain or CHUNK not in stage.arguments:
        return ""
    return f"{'split-K' if stage.reduced else 'privatised'} in {chain.chunks} chunks"


def order_loops(nest: LoopNest) -> None:
    """Put the loops that move furthest in memory outermost, and the vector axis innermost."""
    stage = nest.stage

    def place(axis: int) -> tuple[int, int]:
        if axis in stage.ordered:
            return -1, axis
        distance = sum(abs(stride(access, axis)) for access in stage.accesses)
        return axis in stage.reduced, 1 if axis == nest.vector_axis else -distance

    nest.order = sorted(range(len(stage.extents)), key=place)


def order_panels(nest: LoopNest, model: CostModel) -> None:
    """Order the two loops over a matmul's register tiles, so that what is read again is near."""
    stage = nest.stage
    if not stage.factors:
        return
    # The axis that loads more at each step goes outside, so that its panel stays in L1.
    tiled = sorted(set(nest.unrolling) - stage.reduced, key=lambda axis: -nest.loop(axis).step)
    row_bytes = stage.volume // stage.totals * stage.factors[0].dtype.itemsize
    sizes = [stage.extents[axis] * row_bytes for axis in tiled]
    if len(tiled) == 2 and sizes[1] > max(sizes[0], model.l2_bytes):
        tiled.reverse()  # The inner axis's operand is read again for each outer step.
    others = [axis for axis in nest.order if axis not in stage.reduced and axis not in tiled]
    nest.order = others + tiled + [axis for axis in nest.order if axis in stage.reduced]


def block_sums(nest: LoopNest, model: CostModel) -> None:
    """Cut the long loops of a floating-point sum into blocks, so that its error grows slowly."""
    stage = nest.stage
    if not any(x.attribute == "add" and x.dtype.kind == "f" for x in stage.reductions):
        nest.sum_block = stage.volume
        return
    most = max(_BLOCK_SLACK, model.matmul_sum_block if stage.factors else model.sum_block)

    def split(loop: Loop) -> list[Loop]:
        if loop.trips <= 2 * most:
            return [loop]
        lengths = range(most, most // _BLOCK_SLACK, -1)
        length = next((n for n in lengths if loop.trips % n == 0), most)
        outer = Loop(loop.axis, loop.step * length, -(-loop.trips // length))
        return [*split(outer), loop._replace(trips=length)]

    nest.sum_block = most
    nest.sum_loops = {x: loops for x in stage.reduced if len(loops := split(nest.loop(x))) > 1}


def peel_interior(nest: LoopNest, model: CostModel) -> None:
    """Find the tests of a pad or a concatenation that give one answer in most blocks."""
    stage = nest.stage
    # A matmul's tile is too much code to have twice, and a scalar stage's tests are settled.
    if nest.vector_axis is None or stage.factors:
        return
    steps = [min(nest.loop(axis).step, extent) for axis, extent in enumerate(stage.extents)]
    tests = [expr for expr in stage.body if expr.op == "inside"]
    nest.interiors = {x: found for x in tests if (found := _interior(x, steps, model))}


def _interior(test: Expr, steps: list[int], model: CostModel) -> Interior | None:
    """Return a test's longest run of one answer, if enough blocks of `steps` lie within it."""
    size, least, greatest = test.attribute
    if greatest - least == math.inf:
        return None
    inside = Interior(max(least, 0), min(greatest, size - 1), True)
    runs = Interior(least, -1, False), inside, Interior(size, greatest, False)
    run = max(runs, key=lambda run: run.last - run.first)
    back, forth = reach(test.operands[0].attribute, steps)
    edges = (run.first > least) + (run.last < greatest)
    clear = run.last - run.first + 1 - edges * (forth - back)
    is_usual = clear >= model.interior_share * (greatest - least + 1)
    return run if run.first <= run.last and is_usual else None
