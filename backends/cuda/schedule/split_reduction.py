"""Split-K: share a reduction among blocks, if it has too few totals to keep the GPU busy.

    y[i] = sum(x[i, :])       partial[chunk, i] = sum(x[i, that chunk's terms])
                              y[i] = sum(partial[:, i])

Partial totals are added in a fixed order, so every run agrees.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...loop_ir.expressions import Access, Buffer, Expr, Index, Role, argument, load
from ...loop_ir.stages import Stage, Store, rewrite
from ...loop_ir.steps import Control, Step
from ...lowering.views import Indices
from ...passes.collapse_loops import flatten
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
        by_rows, finish = _by_rows(stage)
        return [by_rows, *_split(finish, target)]
    chunks = best_mapping(flatten(stage, {}), target, None).chunks
    return _in_chunks(stage, chunks) if chunks > 1 else [stage]


# The rewrites themselves, which know nothing of the target


def _by_rows(stage: Stage) -> tuple[Stage, Stage]:
    """Return a stage that totals each row, and one that totals those."""
    *rows, _ = stage.extents
    indices = tuple(map(Index.of, range(len(rows))))
    stores, finish = _with_partials(stage, rows, indices, indices)
    return (
        Stage(stage.extents, stores, frozenset({len(rows)})),
        Stage(tuple(rows), finish, frozenset(range(len(rows)))),
    )


def _in_chunks(stage: Stage, chunks: int) -> list[Stage]:
    """Return a stage that totals each chunk of the terms, and one that totals those."""
    axes = [axis for axis in stage.parallel if stage.extents[axis] > 1]
    shape, indices = [stage.extents[axis] for axis in axes], [Index.of(axis) for axis in axes]
    counted = min(stage.reduced)
    written, read = (Index.of(argument(CHUNK)), *indices), (Index.of(counted), *indices)
    stores, finish = _with_partials(stage, [chunks, *shape], written, read)
    extents = tuple(
        chunks if axis == counted else 1 if axis in stage.reduced else extent
        for axis, extent in enumerate(stage.extents)
    )
    return [
        SplitK(stage.extents, stores, stage.reduced, allows_tf32=stage.allows_tf32, chunks=chunks),
        Stage(extents, finish, stage.reduced),
    ]


def _with_partials(
    stage: Stage, shape: Sequence[int], written: Indices, read: Indices
) -> tuple[list[Store], list[Store]]:
    """Return the stores of a stage that leaves partial totals, and of one that finishes them."""
    stores = list(stage.early_stores)
    totals = {}
    for total in stage.reductions:
        partial = Buffer(tuple(shape), total.dtype)
        stores.append(Store(Access(partial, written), total))
        totals[total] = Expr("reduce", [load(Access(partial, read))], total.dtype, total.attribute)
    late = replace(stage, stores=[store for store in stage.stores if store.is_late])
    return stores, rewrite(late, replaced=totals)
