"""Reduction splitting (split-K, privatisation): let parts of one total be summed side by side.

    y[i] = sum(x[i, :])    becomes    partial[chunk, i] = sum(x[i, that chunk's terms])
                                      y[i] = sum(partial[:, i])

The partial totals are merged in a fixed order, so every run gives the same bits. Each target
decides what to split, and into how many parts.
"""

from collections.abc import Sequence
from dataclasses import replace

from tracer.core.graph import Shape

from ..loop_ir.expressions import (
    Access,
    Buffer,
    Expr,
    Index,
    constant,
    identity_of,
    load,
    unless_first,
)
from ..loop_ir.stages import Stage, Store, own_indices, rewrite


class Partials:
    """This holds a copy of `whole` for each part of the work, and makes the stages that use them.

    The parts form an array of shape `counts`, in which `part` is the running one. Their copies lie
    `spacing` apart, and are merged by the operation `how`.
    """

    def __init__(
        self, whole: Buffer, how: str, counts: Shape, part: Sequence[Index], spacing: int = 1
    ) -> None:
        self.whole, self.how, self.counts, self.part = whole, how, counts, part
        self.spacing = spacing
        rank, inner = len(counts), whole.order or range(len(whole.shape))
        shape = (*[count * spacing for count in counts], *whole.shape)
        self.copies = Buffer(shape, whole.dtype, order=(*range(rank), *[rank + d for d in inner]))
        indices, self.extents = own_indices(whole.shape)
        self.element = Access(whole, indices)
        axes = range(len(self.extents))
        self.vector_axis = min(axes, key=self.element.flat().coefficient, default=None)

    def own(self, access: Access, part: Sequence[Index] = ()) -> Access:
        """Return the access, moved from the whole to the running or the given part's copy."""
        if access.buffer is not self.whole:
            return access
        place = [Index.sum([(index, self.spacing)]) for index in part or self.part]
        return Access(self.copies, (*place, *access.indices), access.mask)

    def total(self, access: Access, axes: Sequence[int]) -> Expr:
        """Return an element's total over all parts, which these reduced axes count."""
        term = load(self.own(access, [*map(Index.of, axes)]))
        return Expr("reduce", [term], self.whole.dtype, self.how)

    def combined(self, a: Expr, b: Expr) -> Expr:
        return Expr(self.how, [a, b], self.whole.dtype, {})

    def summed_by(self, stage: Stage, turn: Expr) -> Stage:
        """Return a reduction that adds to its part's totals, or starts them if `turn` is 0."""
        ((access, total),) = stage.stores
        so_far = unless_first(turn, load(self.own(access)), self.how)
        return replace(stage, stores=[Store(self.own(access), self.combined(so_far, total))])

    def totalled(self) -> Stage:
        """Return a stage that reduces the parts' totals into the whole."""
        extents = (*self.extents, *self.counts)
        axes = range(len(self.extents), len(extents))
        store = Store(self.element, self.total(self.element, axes))
        return Stage(extents, [store], frozenset(axes), self.vector_axis)

    def cleared(self) -> Stage:
        """Return a stage that fills the running part's copy with the operation's identity."""
        dtype = self.whole.dtype
        # Only -0.0 leaves every float as it is.
        is_float_sum = self.how == "add" and dtype.kind == "f"
        start = constant(-0.0 if is_float_sum else identity_of(self.how, dtype), dtype)
        store = Store(self.own(self.element), start)
        return Stage(self.extents, [store], vector_axis=self.vector_axis)

    def added_to_whole(self) -> Stage:
        """Return a stage that merges the copies term by term: a reduction would lose a -0.0."""
        total, (count,) = load(self.element), self.counts
        for part in range(count):
            total = self.combined(total, load(self.own(self.element, [Index((), part)])))
        return Stage(self.extents, [Store(self.element, total)], vector_axis=self.vector_axis)


def by_rows(stage: Stage) -> tuple[Stage, Stage]:
    """Split a stage with no parallel axis into one that totals each row, and one for the rest."""
    rows, axes = stage.extents[:-1], range(len(stage.extents) - 1)
    stores, finish = _split(stage, rows, [*map(Index.of, axes)], axes)
    return Stage(stage.extents, stores, frozenset({len(rows)})), Stage(
        rows, finish, frozenset(axes)
    )


def in_chunks(stage: Stage, chunks: int, chunk: Index) -> tuple[list[Store], Stage]:
    """Return the stores that leave the totals of one `chunk`, and a stage that merges those."""
    counted = min(stage.reduced)
    stores, finish = _split(stage, (chunks,), [chunk], [counted])
    extents = tuple(
        chunks if axis == counted else 1 if axis in stage.reduced else extent
        for axis, extent in enumerate(stage.extents)
    )
    return stores, Stage(extents, finish, stage.reduced)


def _split(
    stage: Stage, counts: Shape, part: Sequence[Index], counted: Sequence[int]
) -> tuple[list[Store], list[Store]]:
    """Return the stores that leave partial totals, and those that finish the stage from them."""
    axes = [axis for axis in stage.parallel if stage.extents[axis] > 1]
    shape, indices = tuple(stage.extents[x] for x in axes), tuple(map(Index.of, axes))
    stores, totals = list(stage.early_stores), {}
    for total in stage.reductions:
        element = Access(Buffer(shape, total.dtype), indices)
        partials = Partials(element.buffer, total.attribute, counts, part)
        stores.append(Store(partials.own(element), total))
        totals[total] = partials.total(element, counted)
    late = replace(stage, stores=[store for store in stage.stores if store.is_late])
    return stores, rewrite(late, replaced=totals)
