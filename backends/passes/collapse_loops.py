"""Loop collapsing: linearise a stage's indices, and join the loops that then run on as one.

for i < 4, j < 8:               for j < 32:
    y[i, j] = exp(x[i, j])          y[j] = exp(x[j])
"""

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
    """Substitute `axes`, linearise each access, and collapse all loops but the one `apart`."""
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
    """Return every index in which the stage uses its axes."""
    positions = [expr.attribute for expr in stage.exprs if expr.op == "position"]
    return [*map(locate, stage.accesses), *positions]


def continues(stage: Stage, indices: Iterable[Index], outer: int, inner: int, run: int) -> bool:
    """Return whether a step along `outer` equals `run` steps along `inner`, in every index."""
    return (outer in stage.reduced) == (inner in stage.reduced) and all(
        index.coefficient(outer) == index.coefficient(inner) * run for index in indices
    )
