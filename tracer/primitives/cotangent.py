"""Cotangents with masks, so that a branch not taken contributes nothing, not even 0 * inf."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, same
from tracer.primitives.elementary import bitwise_and, bitwise_or
from tracer.primitives.elementwise import add, select
from tracer.primitives.matching import Term, term
from tracer.primitives.products import Labels, align, dot
from tracer.primitives.reductions import reduce_max, reduce_sum
from tracer.primitives.views import full, other_axes, with_batch_axis

Function = Callable[[Array], Array]
Level = frozenset[int] | None
"""A level holds the axes along which a condition behind a mask is constant.

It is None for no mask, and for one that only says if any element of a varying mask holds. It tells
a mask that drops whole rows, as one for missing data does, from one like a relu's. Only for the
first does a product pay a pass over its other operand, to keep the masked rows out of its sums. A
level is only a guess at where that is worth it: the rows left out are found from the mask itself.
"""

# Views are followed this far, which bounds the work done for each node.
_DEPTH = 16


@dataclass(frozen=True, eq=False)
class Cotangent:
    """A cotangent that is `value` where `pending` holds, and zero elsewhere.

    `mask` says where the result depends on the value at all. It is needed only once a factor
    that may be infinite or NaN spoils the zeros outside it; until then it is dead code, and costs
    nothing. Either is None if it holds everywhere.
    """

    value: Array
    mask: Array | None = None
    pending: Array | None = None
    level: Level = None

    def applied(self) -> Array:
        """Return the plain array, with its zeros in place."""
        return self.value if self.pending is None else select(self.pending, self.value, 0)

    def settled(self) -> Cotangent:
        """Return the same cotangent with nothing pending."""
        return replace(self, value=self.applied(), pending=None)

    def full_mask(self) -> Array:
        return full(self.value.shape, True, BOOL) if self.mask is None else self.mask

    def where(self, condition: Array) -> Cotangent:
        def narrow(mask: Array | None) -> Array:
            return condition if mask is None else bitwise_and(mask, condition)

        level = of(condition).union(self.level or ())
        return Cotangent(self.value, narrow(self.mask), narrow(self.pending), level)

    def scaled(self, function: Function, *, keeps_zeros: bool) -> Cotangent:
        """Pass through an elementwise linear function, which may not be sure to take 0 to 0."""
        pending = self.pending if keeps_zeros else self.mask
        return Cotangent(function(self.value), self.mask, pending, self.level)

    def moved(self, view: Function) -> Cotangent:
        """Pass through a function that only moves or repeats elements."""
        if self.mask is None:
            return Cotangent(view(self.value))
        mask, pending = view(self.mask), None if self.pending is None else view(self.pending)
        level = None if self.level is None else of(mask, self.mask, self.level)
        return Cotangent(view(self.value), mask, pending, level)

    def placed(self, place: Function) -> Cotangent:
        """Pass through a function that puts the elements among zeros."""
        mask = place(self.full_mask())
        return Cotangent(place(self.applied()), mask, None, of(mask, self.mask, self.level))

    def sum(self, axes: Sequence[int]) -> Cotangent:
        if not axes:
            return self
        value = reduce_sum(self.applied(), axes)
        if self.mask is None:
            return Cotangent(value)
        level = None
        if self._is_level_along(axes):
            kept = other_axes(axes, self.value.ndim)
            level = frozenset(new for new, old in enumerate(kept) if self._is_level_along([old]))
        return Cotangent(value, reduce_max(self.mask, axes), None, level)

    def dot(self, other: Array, labels: Labels, tf32: bool = False) -> Cotangent:
        """Multiply by `other`, keeping out of the sums any of its rows that the mask drops."""
        if self.mask is None:
            return Cotangent(dot(self.value, other, labels, tf32))
        own, theirs, out = labels

        def mask_along(target: Sequence[int], shape: Sequence[int]) -> tuple[Array, Level]:
            axes = [axis for axis, label in enumerate(own) if label not in target]
            kept, rest = [label for label in own if label in target], self.sum(axes)
            rest = rest.moved(lambda x: align(x, kept, target, shape))
            return rest.full_mask(), rest.level

        # A row of `other` that meets only masked elements may hold anything, as missing data does.
        used, level = mask_along(theirs, other.shape)
        other = other if level is None else only_used(used, other)
        value = dot(self.applied(), other, labels, tf32)
        mask, level = mask_along(out, value.shape)
        return Cotangent(value, mask, None, level)

    def plus(self, other: Cotangent) -> Cotangent:
        level = common([self.level, other.level])
        if _same_mask(self.mask, other.mask) and _same_mask(self.pending, other.pending):
            return Cotangent(add(self.value, other.value), self.mask, self.pending, level)
        if _are_opposite(self.pending, other.pending):
            assert self.pending is not None
            total = select(self.pending, self.value, other.value)
        else:
            total = add(self.applied(), other.applied())
        mask = _either(self.mask, other.mask)
        return Cotangent(total, mask, None, None if mask is None else level)

    def _is_level_along(self, axes: Sequence[int]) -> bool:
        level, shape = self.level, self.value.shape
        return level is not None and all(axis in level or shape[axis] == 1 for axis in axes)


tree.register_dataclass(Cotangent, ["value", "mask", "pending"], ["level"])


def only_used(used: Array, x: Array) -> Array:
    """Return `x`, of which any element that is not `used` may be made zero."""
    return apply(only_used_p, [used, x], {})[0]


def _batch_only_used(operands: Sequence[Array], batched: Sequence[bool]) -> Array:
    """Lanes that share `x` go on sharing it, with what any of them uses."""
    used, x = operands
    used, x = with_batch_axis(operands, batched) if batched[1] else (reduce_max(used, (0,)), x)
    return only_used(used, x)


only_used_p = Primitive(
    "only_used",
    lambda used, x: x,
    lambda used, x: np.where(used, x, 0),
    kind=Kind.MARKER,
    jvp=lambda primals, tangents: (only_used(*primals), only_used(primals[0], tangents[1])),
    batch=_batch_only_used,
    transpose=lambda cotangent, operands: [None, cotangent.where(operands[0])],
    simplify=lambda operands: select(*operands, 0),
)


def _either(a: Array | None, b: Array | None) -> Array | None:
    """Return `a | b`. Where the branches of a `select` meet again, that is the mask before it."""
    if a is None or b is None or _are_opposite(a, b):
        return None
    match term(a), term(b):
        case Term(prim.bitwise_and, [before, p]), Term(prim.bitwise_and, [again, q]):
            if same(before, again) and _are_opposite(p, q):
                return before
    return bitwise_or(a, b)


def _are_opposite(a: Array | None, b: Array | None) -> bool:
    for x, y in ((a, b), (b, a)):
        match term(x):
            case Term(prim.bitwise_not, [opposite]) if _same_mask(opposite, y):
                return True
    return False


def _same_mask(a: Array | None, b: Array | None) -> bool:
    return a is b if a is None or b is None else same(a, b)


def of(
    mask: Array, source: Array | None = None, level: Level = None, depth: int = _DEPTH
) -> frozenset[int]:
    """Return the level of `mask`, which may have been made from a `source` with this `level`."""
    if source is not None and same(mask, source):
        return level or frozenset()
    match view := term(mask) if depth else None:
        case Term(prim.scatter_p, _, {"axes": axes}):
            return frozenset(other_axes(axes if level is None else (), mask.ndim))
        case Term(kind=Kind.VIEW) | Term(prim.pad_p | prim.bitwise_not):
            (x,) = view.operands
        case _:
            return frozenset()

    inner = of(x, source, level, depth - 1)
    varying = [axis for axis, size in enumerate(x.shape) if size != 1 and axis not in inner]
    match view.primitive, view.params:
        case prim.broadcast_p, {"axes": axes}:
            varying = [axes[axis] for axis in varying]
        case prim.transpose_p, {"permutation": permutation}:
            varying = [permutation.index(axis) for axis in varying]
        case prim.windows_p, {"slides": slides}:
            varying += [tap for tap, slide in enumerate(slides, x.ndim) if slide.axis in varying]
        case prim.reshape_p, _:
            varying = _after_reshape(varying, x.shape, mask.shape)
    return frozenset(other_axes(varying, mask.ndim))


def _after_reshape(axes: Sequence[int], old: Sequence[int], new: Sequence[int]) -> list[int]:
    """Return the new axes that hold any part of `axes`."""

    def span(shape: Sequence[int], axis: int) -> tuple[int, int]:
        return math.prod(shape[:axis]), math.prod(shape[: axis + 1])

    spans = [span(old, axis) for axis in axes]
    return [
        axis
        for axis in range(len(new))
        if any(span(new, axis)[0] < stop and start < span(new, axis)[1] for start, stop in spans)
    ]


def common(levels: Sequence[Level]) -> Level:
    """Return the level of a sum of cotangents, or of their concatenation."""
    known = [level for level in levels if level is not None]
    return frozenset.intersection(*known) if len(known) == len(levels) else None
