"""Inlining, outlining and function merging: which code goes into which function.

    y = x + 1, of 3 elements            becomes    three scalar additions in the caller
    s1; s2; ...; s900                   becomes    f1(); ...; f12(), where f1 is s1; ...; s80
    b = tanh(a @ w); c = tanh(b @ w)    becomes    two calls of one function

LLVM takes more than linear time in the size of a function. And a very long block, such as an
unrolled loop's, repeats itself, so its stages are put in a form in which they can share code.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from tracer.core.dtypes import INT64, DType

from ...loop_ir.expressions import Access, Buffer, Expr, Index
from ...loop_ir.stages import Stage, describe, rewrite
from ...loop_ir.steps import Step, all_stages
from ..cost_model import CostModel
from .chains import Chain
from .schedules import LoopNest, Piece
from .work import Machine, arithmetic

# What the maths can do for any other operation depends on knowing its constants.
_PLAIN_ARITHMETIC = ("add", "sub", "mul")


def inline_tiny_stages(steps: Sequence[Step], model: CostModel) -> None:
    """Mark the pieces that are small enough to be written out as scalars in their caller."""

    def is_tiny(stage: Stage) -> bool:
        if not 1 < stage.volume <= model.tiny_points:
            return stage.volume == 1
        return _instructions(stage) <= model.tiny_instructions

    for stage in all_stages(steps):
        stage.schedule.is_tiny = is_tiny(stage)
        for piece in stage.schedule.pieces:
            piece.is_inlined = is_tiny(piece.stage)


def _instructions(stage: Stage) -> float:
    return stage.volume * (1 + arithmetic(stage.exprs))


def outline(steps: Sequence[Step], model: CostModel) -> dict[Step, Step]:
    """Cut the long blocks. Return, for each of their steps, the first step of its function."""
    firsts: dict[Step, Step] = {}
    call = model.call_instructions

    def length_of(step: Step) -> float:
        if isinstance(step, Stage):
            return _instructions(step) if step.schedule.is_tiny else call
        return call + (0 if isinstance(step, Chain) else sum(map(cut, step.blocks)))

    def cut(block: Sequence[Step]) -> float:
        """Cut a block if it is long, and return what is left of its length."""
        lengths = [length_of(step) for step in block]
        if sum(lengths) <= model.longest_function:
            return sum(lengths)
        functions, room, first = 0, 0.0, block[0]
        for step, length in zip(block, lengths, strict=True):
            if room <= 0:
                functions, room, first = functions + 1, model.outlined_function, step
            firsts[step] = first
            room -= call if isinstance(step, Stage) else length
        return functions * call

    cut(steps)
    for stage in dict.fromkeys(all_stages(list(firsts))):
        for piece in stage.schedule.pieces:
            if stage in firsts or not piece.is_inlined:
                _parameterise(piece)
    return firsts


def _parameterise(piece: Piece) -> None:
    """Make arguments of a piece's offsets and constants, in which unrolled turns differ."""
    stage = piece.stage
    given: dict[str, tuple[Any, DType]] = {}

    def parameter(number: Any, dtype: DType) -> Expr:
        name = f"given{len(given)}"
        given[name] = number, dtype
        return Expr("argument", (), dtype, name)

    starts = {access.buffer: access.indices[0].offset for access in stage.accesses}
    shifts = {
        x: Index(((parameter(x, INT64), 1),), -x) for x in dict.fromkeys(starts.values()) if x
    }

    def shifted(access: Access) -> Access:
        if (shift := shifts.get(starts[access.buffer])) is None:
            return access
        return access._replace(indices=(Index.sum([(access.indices[0], 1), (shift, 1)]),))

    fixed = {x for expr in stage.exprs if expr.op not in _PLAIN_ARITHMETIC for x in expr.operands}
    constants = [x for x in stage.exprs if x.op == "constant" and x not in fixed]
    replaced = {x: parameter(x.attribute, x.dtype) for x in constants if x.dtype.kind == "f"}
    if given:
        piece.stage = replace(stage, stores=rewrite(stage, on_access=shifted, replaced=replaced))
    piece.parameters, piece.is_inlined = given, False


def merge_functions(steps: Sequence[Step], machine: Machine) -> list[LoopNest]:
    """Give each piece a loop nest, which equal pieces share. Return the nests to be scheduled.

    An inlined piece has no loops and no vectors, so that a tiny array can live in registers.
    """
    nests: dict[Hashable, LoopNest] = {}
    for piece in [x for stage in all_stages(steps) for x in stage.schedule.pieces]:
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
