"""Turns a stage's indices into positions in memory, and joins loops that then run on as one."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ..loop_ir.expressions import Access, Index
from ..loop_ir.stages import Stage, rewrite


def flatten(
    stage: Stage,
    axes: Mapping[int, Index],
    locate: Callable[[Access], Index] = Access.flat,
    apart: int | None = None,
) -> Stage:
    """The stage with `axes` substituted, and one index in every access. The axis `apart` is
    joined with no other."""
    stores = rewrite(stage, axes, lambda access: access._replace(indices=(locate(access),)))
    stage = replace(stage, stores=stores)
    indices = indices_of(stage, lambda access: access.indices[0])
    extents, vector_axis = list(stage.extents), stage.vector_axis
    for _, inner, outer in itertools.product(range(len(extents)), repeat=3):
        joinable = inner != outer != vector_axis and extents[inner] > 1 < extents[outer]
        if (
            joinable
            and not stage.ordered
            and apart not in (inner, outer)
            and continues(stage, indices, outer, inner, extents[inner])
        ):
            extents[inner], extents[outer] = extents[inner] * extents[outer], 1
    joined = {axis: Index() for axis, extent in enumerate(extents) if extent == 1}
    if not joined:
        return stage
    return replace(stage, extents=tuple(extents), stores=rewrite(stage, joined))


def indices_of(stage: Stage, locate: Callable[[Access], Index]) -> list[Index]:
    """Every use that the stage makes of its axes."""
    positions = [expr.attribute for expr in stage.exprs if expr.op == "position"]
    return [*map(locate, stage.accesses), *positions]


def continues(stage: Stage, indices: Iterable[Index], outer: int, inner: int, run: int) -> bool:
    """Whether a step along `outer` is the same as `run` steps along `inner`, for every index."""
    return (outer in stage.reduced) == (inner in stage.reduced) and all(
        index.coefficient(outer) == index.coefficient(inner) * run for index in indices
    )
