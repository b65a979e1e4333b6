"""Splits a reduction among blocks if it has too few totals to keep the GPU busy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..expressions import Access, Buffer, Expr, Index, argument, load
from ..flatten import flatten
from ..stages import Stage, Store, rewrite
from ..steps import Step
from .nest import CHUNK
from .schedule import Schedule, Setting
from .search import choose_schedule
from .target import THREADS, Target
from .tiles import Tiles, choose_tiles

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
    result: list[Step] = []
    for step in steps:
        if not isinstance(step, Stage) or not _is_deep(step):
            result.append(step)
        else:
            chunks = best_alone(flatten(step, {}), target, None).chunks
            result += _split(step, chunks) if chunks > 1 else [step]
    return result


def _is_deep(stage: Stage) -> bool:
    return stage.volume >= max(_SMALLEST_VOLUME, _FEWEST_TERMS * stage.totals)


def _split(stage: Stage, chunks: int) -> list[Stage]:
    """The partial totals are added in a fixed order, so results are the same on every run."""
    axes = [axis for axis in stage.parallel if stage.extents[axis] > 1]
    shape, indices = [stage.extents[axis] for axis in axes], [Index.of(axis) for axis in axes]
    own, counted = Index.of(argument(CHUNK)), min(stage.reduced)
    stores = [store for store in stage.stores if not store.is_late]
    totals = {}
    for total in stage.reductions:
        partial = Buffer((chunks, *shape), total.dtype)
        stores.append(Store(Access(partial, (own, *indices)), total))
        term = load(Access(partial, (Index.of(counted), *indices)))
        totals[total] = Expr("reduce", [term], total.dtype, total.attribute)
    late = replace(stage, stores=[store for store in stage.stores if store.is_late])
    extents = tuple(
        chunks if axis == counted else 1 if axis in stage.reduced else extent
        for axis, extent in enumerate(stage.extents)
    )
    return [
        Split(stage.extents, stores, stage.reduced, allows_tf32=stage.allows_tf32, chunks=chunks),
        Stage(extents, rewrite(late, replaced=totals), stage.reduced),
    ]
