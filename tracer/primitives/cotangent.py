"""Cotangents with masks, so that a branch not taken contributes nothing, not even 0 * inf."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.primitive import Primitive
from tracer.core.tracing import producer, same
from tracer.primitives.elementwise import add, bitwise_not, select
from tracer.primitives.logic import bitwise_and, bitwise_or
from tracer.primitives.products import Labels, align, dot
from tracer.primitives.reductions import reduce_max, reduce_sum
from tracer.primitives.views import full

Function = Callable[[Array], Array]


class Cotangent(NamedTuple):
    """A cotangent that is `value` where `pending` holds, and zero elsewhere.

    `mask` says where the result depends on the value at all. It is needed only once a factor
    that may be infinite or NaN spoils the zeros outside it; until then it is dead code, and costs
    nothing. Either is None if it holds everywhere.
    """

    value: Array
    mask: Array | None = None
    pending: Array | None = None

    def applied(self) -> Array:
        """The plain array, with its zeros in place."""
        return self.value if self.pending is None else select(self.pending, self.value, 0)

    def where(self, condition: Array) -> Cotangent:
        def narrow(mask: Array | None) -> Array:
            return condition if mask is None else bitwise_and(mask, condition)

        return Cotangent(self.value, narrow(self.mask), narrow(self.pending))

    def scaled(self, function: Function, *, keeps_zeros: bool) -> Cotangent:
        """Through an elementwise linear function, which may or may not be sure to take 0 to 0."""
        pending = self.pending if keeps_zeros else self.mask
        return Cotangent(function(self.value), self.mask, pending)

    def moved(self, view: Function) -> Cotangent:
        """Through a function that only moves or repeats elements."""
        mask, pending = (None if x is None else view(x) for x in (self.mask, self.pending))
        return Cotangent(view(self.value), mask, pending)

    def placed(self, place: Function) -> Cotangent:
        """Through a function that puts the elements among zeros."""
        mask = full(self.value.shape, True, BOOL) if self.mask is None else self.mask
        return Cotangent(place(self.applied()), place(mask))

    def sum(self, axes: Sequence[int]) -> Cotangent:
        if not axes:
            return self
        mask = None if self.mask is None else reduce_max(self.mask, axes)
        return Cotangent(reduce_sum(self.applied(), axes), mask)

    def dot(self, other: Array, labels: Labels) -> Cotangent:
        value = dot(self.applied(), other, labels)
        if self.mask is None:
            return Cotangent(value)
        own, _, out = labels
        summed = [axis for axis, label in enumerate(own) if label not in out]
        kept = [label for label in own if label in out]
        mask = align(reduce_max(self.mask, summed), kept, out, value.shape)
        return Cotangent(value, mask)

    def plus(self, other: Cotangent) -> Cotangent:
        if _same_mask(self.mask, other.mask) and _same_mask(self.pending, other.pending):
            return Cotangent(add(self.value, other.value), self.mask, self.pending)
        if _are_opposite(self.pending, other.pending):
            assert self.pending is not None
            total = select(self.pending, self.value, other.value)
        else:
            total = add(self.applied(), other.applied())
        return Cotangent(total, _either(self.mask, other.mask))


def _either(a: Array | None, b: Array | None) -> Array | None:
    """`a | b`. Where the two branches of a `select` meet again, that is the mask before it."""
    if a is None or b is None or _are_opposite(a, b):
        return None
    left, right = _operands(a, bitwise_and), _operands(b, bitwise_and)
    if left and right and same(left[0], right[0]) and _are_opposite(left[1], right[1]):
        return left[0]
    return bitwise_or(a, b)


def _are_opposite(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return False
    return any(same(x, y) for x, z in ((a, b), (b, a)) for y in _operands(z, bitwise_not))


def _operands(x: Array, primitive: Primitive) -> list[Array]:
    made = producer(x)
    return made[1] if made and made[0].primitive is primitive else []


def _same_mask(a: Array | None, b: Array | None) -> bool:
    return a is b if a is None or b is None else same(a, b)
