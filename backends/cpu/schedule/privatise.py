"""Gives each chunk of a chain its own copy of what all tiles add to: totals, or a scatter's array.

The copies are merged in order afterwards, so any number of threads gives the same bits.
"""

from dataclasses import replace

from tracer.core.dtypes import BOOL, INT64

from ...codegen.host import CACHE_LINE
from ...loop_ir.expressions import (
    Access,
    Buffer,
    Expr,
    Index,
    argument,
    constant,
    identity_of,
    load,
)
from ...loop_ir.stages import Stage, Store, own_indices

_CHUNK = Index.of(argument("chunk"))


class Shares:
    def __init__(self, whole: Buffer, how: str, chunks: int) -> None:
        self.whole, self.how, self.chunks = whole, how, chunks
        self.spacing = -(-CACHE_LINE // whole.nbytes)  # Threads must not write to one cache line.
        order = (0, *(d + 1 for d in whole.order or range(len(whole.shape))))
        self.copies = Buffer((chunks * self.spacing, *whole.shape), whole.dtype, order=order)
        indices, self.extents = own_indices(whole.shape)
        self.element = Access(whole, indices)
        axes = range(len(self.extents))
        self.vector_axis = min(axes, key=self.element.flat().coefficient, default=None)

    def own(self, access: Access, chunk: Index = _CHUNK) -> Access:
        """The access, moved to a chunk's copy if it is to the whole."""
        if access.buffer is not self.whole:
            return access
        place = Index.sum([(chunk, self.spacing)]), *access.indices
        return Access(self.copies, place, access.mask)

    def combined(self, a: Expr, b: Expr) -> Expr:
        return Expr(self.how, [a, b], self.whole.dtype, {})

    def summed_by(self, stage: Stage) -> Stage:
        """A reduction that adds its tile to the chunk's totals, which its first tile starts."""
        ((access, total),) = stage.stores
        own, dtype = self.own(access), self.whole.dtype
        is_first = Expr("equal", [argument("turn"), constant(0, INT64)], BOOL, {})
        start = constant(identity_of(self.how, dtype), dtype)
        so_far = Expr("select", [is_first, start, load(own)], dtype, {})
        return replace(stage, stores=[Store(own, self.combined(so_far, total))])

    def cleared(self) -> Stage:
        dtype = self.whole.dtype
        # Only -0.0 leaves every float as it is.
        is_float_sum = self.how == "add" and dtype.kind == "f"
        start = constant(-0.0 if is_float_sum else identity_of(self.how, dtype), dtype)
        return self.everywhere(Store(self.own(self.element), start))

    def added_to_whole(self) -> Stage:
        """Term by term, since a reduction would turn -0.0 into 0.0."""
        total = load(self.element)
        for chunk in range(self.chunks):
            total = self.combined(total, load(self.own(self.element, Index((), chunk))))
        return self.everywhere(Store(self.element, total))

    def totalled(self) -> Stage:
        chunk = len(self.extents)
        term = load(self.own(self.element, Index.of(chunk)))
        store = Store(self.element, Expr("reduce", [term], self.whole.dtype, self.how))
        return Stage((*self.extents, self.chunks), [store], frozenset({chunk}), self.vector_axis)

    def everywhere(self, store: Store) -> Stage:
        return Stage(self.extents, [store], vector_axis=self.vector_axis)
