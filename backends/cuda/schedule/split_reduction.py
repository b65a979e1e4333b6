"""Splits a reduction among blocks if it has too few totals to keep the GPU busy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from ...loop_ir.expressions import Access, Buffer, Expr, Index, Role, argument, load
from ...loop_ir.stages import Stage, Store, rewrite
from ...loop_ir.steps import Step
from ...lowering.views import Indices
from ...passes.collapse_loops import flatten
from ..codegen.nest import CHUNK
from ..target import THREADS, Target
from .mapping import Schedule, Setting
from .matmul_tiles import Tiles, choose_tiles
from .search import choose_schedule

_SMALLEST_VOLUME = 64 * THREADS
_FEWEST_TERMS = 64


@dataclass(eq=False, repr=False)
class Split(Stage):
    """Each of `chunks` blocks takes a part of the terms, and stores totals of its own."""

    chunks: int = 1


def best_alone(stage: Stage, target: Target, chunks: int | None) -> Schedule | Tiles:
    """For a flattened stage that has its blocks to itself."""
    setting = Setting(target, chunks)
    schedule, tiles = choose_schedule(stage, setting), choose_tiles(stage, setting)
    return tiles if tiles and tiles.cost < schedule.cost else schedule


def split_reductions(steps: Sequence[Step], target: Target) -> list[Step]:
    """Those of this block. Partial totals are added in a fixed order, so every run agrees."""
    return [x for step in steps for x in (_parts(step, target) if _is_deep(step) else [step])]


def _is_deep(step: Step) -> TypeGuard[Stage]:
    if not isinstance(step, Stage):
        return False
    return step.volume >= max(_SMALLEST_VOLUME, _FEWEST_TERMS * step.totals)


def _parts(stage: Stage, target: Target) -> Sequence[Step]:
    if _sums_rows_of_temporary(stage):
        by_rows, finish = _by_rows(stage)
        return [by_rows, *split_reductions([finish], target)]
    chunks = best_alone(flatten(stage, {}), target, None).chunks
    return _in_chunks(stage, chunks) if chunks > 1 else [stage]


def _sums_rows_of_temporary(stage: Stage) -> bool:
    """Whether it has a single total of long rows, which the chain that makes them could sum."""
    *rows, length = stage.extents
    is_made_here = any(buffer.role is Role.TEMPORARY for buffer in stage.reads)
    has_rows = length >= _FEWEST_TERMS and math.prod(rows) >= _FEWEST_TERMS
    return not stage.parallel and has_rows and is_made_here


def _by_rows(stage: Stage) -> tuple[Stage, Stage]:
    *rows, _ = stage.extents
    indices = tuple(map(Index.of, range(len(rows))))
    stores, finish = _with_partials(stage, rows, indices, indices)
    return (
        Stage(stage.extents, stores, frozenset({len(rows)})),
        Stage(tuple(rows), finish, frozenset(range(len(rows)))),
    )


def _in_chunks(stage: Stage, chunks: int) -> list[Stage]:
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
        Split(stage.extents, stores, stage.reduced, allows_tf32=stage.allows_tf32, chunks=chunks),
        Stage(extents, finish, stage.reduced),
    ]


def _with_partials(
    stage: Stage, shape: Sequence[int], written: Indices, read: Indices
) -> tuple[list[Store], list[Store]]:
    """The stores of a stage that leaves partial totals, and of one that finishes them."""
    stores = list(stage.early_stores)
    totals = {}
    for total in stage.reductions:
        partial = Buffer(tuple(shape), total.dtype)
        stores.append(Store(Access(partial, written), total))
        totals[total] = Expr("reduce", [load(Access(partial, read))], total.dtype, total.attribute)
    late = replace(stage, stores=[store for store in stage.stores if store.is_late])
    return stores, rewrite(late, replaced=totals)
