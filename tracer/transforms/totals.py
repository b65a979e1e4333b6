"""Adding up the cotangents that reach one variable."""

import functools
from dataclasses import replace
from itertools import pairwise

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.tracing import producer
from tracer.primitives import levels
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.literals import literal
from tracer.primitives.views import Axes

Margins = tuple[Axes, Axes]
"""How many zeros lie before a block, and after it, on each axis."""


class Total:
    """A sum in which the cotangents of slices are kept as blocks, apart from the zeros round them.

    Where the slices cut the variable up, as a cell's gates do, the blocks are joined, not added.
    """

    def __init__(self) -> None:
        self.whole: Cotangent | None = None
        self._blocks: dict[Margins, Cotangent] = {}

    def add(self, cotangent: Cotangent) -> None:
        if found := _as_block(cotangent):
            margins, block = found
            earlier = self._blocks.get(margins)
            self._blocks[margins] = earlier.plus(block) if earlier else block
        else:
            self.whole = self.whole.plus(cotangent) if self.whole else cotangent

    def result(self) -> Cotangent | None:
        blocks = dict(sorted(self._blocks.items()))
        if (axis := _axis_of_cuts(blocks)) is not None:
            parts = [_joined(list(blocks.values()), axis)]
        else:
            parts = [
                block.placed(functools.partial(prim.pad, low=low, high=high))
                for (low, high), block in blocks.items()
            ]
        parts = [self.whole, *parts] if self.whole else parts
        return functools.reduce(Cotangent.plus, parts) if parts else None


def _unpadded(x: Array | None) -> tuple[Margins, Array] | None:
    made = None if x is None else producer(x)
    if made is None or made[0].primitive.name != "pad":
        return None
    return (made[0].params["low"], made[0].params["high"]), made[1][0]


def _as_block(cotangent: Cotangent) -> tuple[Margins, Cotangent] | None:
    value, mask = _unpadded(cotangent.value), _unpadded(cotangent.mask)
    if not value or not mask or value[0] != mask[0] or cotangent.pending is not None:
        return None
    block = Cotangent(value[1])
    return value[0], block if literal(mask[1]) else replace(cotangent, value=value[1], mask=mask[1])


def _axis_of_cuts(blocks: dict[Margins, Cotangent]) -> int | None:
    """The one axis along which the blocks, in order, fill the array with no gap or overlap."""
    axes = {axis for margins in blocks for side in margins for axis, n in enumerate(side) if n}
    if len(axes) != 1:
        return None
    (axis,) = axes
    spans = [(low[axis], x.value.shape[axis], high[axis]) for (low, high), x in blocks.items()]
    touch = all(start + size == after[0] for (start, size, _), after in pairwise(spans))
    return axis if touch and spans[0][0] == spans[-1][2] == 0 else None


def _joined(blocks: list[Cotangent], axis: int) -> Cotangent:
    value = prim.concatenate([block.applied() for block in blocks], axis)
    if all(block.mask is None for block in blocks):
        return Cotangent(value)
    mask = prim.concatenate([block.full_mask() for block in blocks], axis)
    return Cotangent(value, mask, None, levels.common([block.level for block in blocks]))
