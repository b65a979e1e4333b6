"""Split-K: share a reduction among blocks, if it has too few totals to keep the GPU busy.

    y[i] = sum(x[i, :])       partial[chunk, i] = sum(x[i, that chunk's terms])
                              y[i] = sum(partial[:, i])

This module decides which stages to split, and `passes/split_reduction.py` rewrites them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ...loop_ir.expressions import Index, Role, argument
from ...loop_ir.stages import Stage
from ...loop_ir.steps import Control, Step
from ...passes.collapse_loops import flatten
from ...passes.split_reduction import by_rows, in_chunks
from ..ir import CHUNK, SplitK, WhileActive
from ..target import Target
from .selection import best_mapping


@dataclass(eq=False, kw_only=True)
class Versioned(Control):
    """A loop or branch in two versions, of which `form_chains` keeps one. The host would run the
    `version` whose reductions are split, but a chain would take the `original` whole."""

    version: Control
    original: Control


def unsplit(steps: Sequence[Step]) -> list[Step]:
    return [step.original if isinstance(step, Versioned) else step for step in steps]


def split_reductions(steps: Sequence[Step], target: Target) -> list[Step]:
    result: list[Step] = []
    for step in steps:
        if isinstance(step, Stage):
            result += _split(step, target)
            continue
        if not isinstance(step, WhileActive):  # which only a chain can run
            version = step.map_blocks(lambda block: split_reductions(block, target))
            if version.blocks != [*map(list, step.blocks)]:
                step = Versioned(blocks=[[version]], version=version, original=step)
        result.append(step)
    return result


def _split(stage: Stage, target: Target) -> Sequence[Stage]:
    """Decide whether to split a stage, and how."""
    fewest = max(2, target.costs.fewest_split_terms)
    if stage.volume < max(target.costs.smallest_split, fewest * stage.totals):
        return [stage]
    # The chain that makes the long rows of a single total could also sum each of them.
    *rows, length = stage.extents
    is_made_here = any(buffer.role is Role.TEMPORARY for buffer in stage.reads)
    if not stage.parallel and is_made_here and min(length, math.prod(rows)) >= fewest:
        rowwise, finish = by_rows(stage)
        return [rowwise, *_split(finish, target)]
    chunks = best_mapping(flatten(stage, {}), target, None).chunks
    if chunks == 1:
        return [stage]
    stores, finish = in_chunks(stage, chunks, Index.of(argument(CHUNK)))
    extents, reduced = stage.extents, stage.reduced
    return [SplitK(extents, stores, reduced, allows_tf32=stage.allows_tf32, chunks=chunks), finish]
