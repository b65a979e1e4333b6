"""Loop collapsing and function merging, which give each stage its schedule and its loop nests.

for i < 8, j < 16: y[i, j] = x[i, j]    becomes    for j < 128: y[j] = x[j]
b = tanh(a @ w); c = tanh(b @ w)        becomes    two calls of one function
"""

from collections.abc import Hashable, Sequence

from ...loop_ir.expressions import Buffer, Index, argument
from ...loop_ir.stages import Stage, describe
from ...loop_ir.steps import USUAL_TRIPS, Branch, Repeat, Step, While
from ...passes.collapse_loops import flatten
from ...passes.tile import flatten_tile
from .chains import CHUNK, ORIGIN, Chain
from .schedules import LoopNest, Piece, Schedule, all_pieces
from .work import Machine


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


def merge_functions(steps: Sequence[Step], machine: Machine) -> list[LoopNest]:
    """Give each piece a loop nest, which equal pieces share. Return the nests to be scheduled.

    An inlined piece has no loops and no vectors, so that a tiny array can live in registers.
    """
    nests: dict[Hashable, LoopNest] = {}
    for piece in all_pieces(steps):
        stage = piece.stage
        if piece.is_inlined:
            unrolling = dict(enumerate(stage.extents))
            piece.nest = LoopNest(stage, order=list(unrolling), unrolling=unrolling)
            continue
        donor, unchanging = donor_copied_by(stage), stage.unchanging
        roles = {x: f"{n} {x in unchanging} {x is donor}" for n, x in enumerate(stage.buffers)}
        streams = [stream.nbytes for stream in piece.streams]
        key = describe(stage, roles.__getitem__), piece.repeats, *streams
        if key not in nests:
            nests[key] = LoopNest(stage, piece.repeats, machine.stage_work(stage))
        piece.nest = nests[key]
    return list(nests.values())


def donor_copied_by(stage: Stage) -> Buffer | None:
    """Return the donated input that a stage only copies to a result, which may be that memory."""
    (target, value), *others = stage.stores
    if others or value.op != "load" or not value.attribute.is_same_element(target):
        return None
    return target.buffer.overwrites if stage.reads == [target.buffer.overwrites] else None
