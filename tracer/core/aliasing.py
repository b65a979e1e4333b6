"""Alias analysis for `+=` on traced values that would be NumPy arrays if they were not traced.

NumPy's `a += b` writes into `a`, but a graph is pure, so the name `a` is rebound instead. The two
agree until the old value is read again, through `a` or an array that shares its memory.

    v += a; return v            goes on, since nothing can tell the difference
    y = x[1:]; y *= 2; return x raises at the use of `x`
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracer.core.array import Array
from tracer.core.errors import Location, describe_location, user_location
from tracer.core.graph import NumpyArray, Type, Var
from tracer.core.tracing import Trace, Tracer

TakeView = Callable[[NumpyArray], NumpyArray] | None
"""NumPy's own way from an array to a view of it, or None if the view may be any part of it."""


class _Update(NamedTuple):
    region: Region
    operator: str
    location: Location

    def __str__(self) -> str:
        return f"`{self.operator}=` at {describe_location(self.location)}"

    @property
    def advice(self) -> str:
        return (
            f"Write `a = a {self.operator} b` for `a {self.operator}= b`, and return the new value "
            "to where it is needed. For a part of an array, use `x = x.at[i].set(...)`."
        )


class Region:
    """The memory of a NumPy array: all of an allocation, or a view of another region."""

    def __init__(self, type: Type, parent: Region | None = None, take: TakeView = None) -> None:
        self.type, self.parent, self.take = type, parent, take
        self.updates: list[_Update] = parent.updates if parent else []
        """The updates of the whole allocation, in order."""
        self.unused: list[_Update] = parent.unused if parent else []
        """The updates whose results nothing has read yet."""
        self._model: NumpyArray | None = None
        self._is_exact = True

    def overlaps(self, other: Region) -> bool:
        return self is other or np.shares_memory(self._modelled(), other._modelled())

    def _modelled(self) -> NumpyArray:
        """Return a real NumPy array that lies as this region does. Its pages are never written."""
        chain = [self]
        while chain[-1]._model is None and (parent := chain[-1].parent):
            chain.append(parent)
        base = chain.pop()
        model = base._model = np.zeros(*base.type) if base._model is None else base._model
        for region in reversed(chain):
            view = None
            if base._is_exact and region.take:
                with contextlib.suppress(TypeError):  # An argument was traced.
                    view = region.take(model)
            # Whether `reshape` copies depends on the layout in memory, which a trace does not know.
            if view is not None and (not view.size or np.may_share_memory(view, model)):
                model = view
            else:
                region._is_exact = False
            base, region._model = region, model
        return model


class NumpyTracer(Tracer):
    """A traced value that stands for a NumPy array or a scalar, and not for an `Array`.

    `tracer.numpy` installs operators and methods that keep track of which results are views.
    """

    __slots__ = ("_region", "_seen", "_variable", "is_scalar")

    def __init__(self, trace: Trace, var: Var, weak: bool, is_scalar: bool) -> None:
        self.owner, self._variable, self.weak, self.is_scalar = trace, var, weak, is_scalar
        self.shape, self.dtype = self.type = var.type
        self._region: Region | None = None
        self._seen = 0
        """How many of the allocation's updates this value is known to be consistent with."""

    @property
    def variable(self) -> Var:  # type: ignore[override]
        """Return the variable for a use of the value, or raise if an update has made it stale."""
        if (region := self._region) and region.updates:
            for update in region.updates[self._seen :]:
                if region.overlaps(update.region):
                    raise TypeError(
                        f"This {self.type} stands for a NumPy array that {update} would have "
                        "changed in place, but under a transform that only rebinds a name, and the "
                        f"update would be lost.\n{update.advice}"
                    )
            self._seen = len(region.updates)
            region.unused[:] = [x for x in region.unused if not region.overlaps(x.region)]
        return self._variable

    @property
    def region(self) -> Region:
        self._region = self._region or Region(self.type)
        return self._region

    def with_weak(self, weak: bool) -> Array:
        return Tracer(self.owner, self.variable, weak)

    def unchecked(self) -> Tracer:
        """Return the value for taking a view of it, which reads no element."""
        return Tracer(self.owner, self._variable, self.weak)

    def note_view_of(self, base: NumpyTracer, take: TakeView) -> None:
        self._region, self._seen = Region(self.type, base.region, take), base._seen

    def note_update_of(self, old: NumpyTracer, operator: str) -> None:
        """Record that NumPy would have written this value into the memory of `old`."""
        region = self._region = old.region
        if self.size:
            region.updates.append(update := _Update(region, operator, user_location()))
            region.unused.append(update)
        self._seen = len(region.updates)

    def require_updates_used(self) -> None:
        """Refuse an update of this argument whose only purpose is to change the caller's array."""
        for update in self._region.unused if self._region else ():
            raise TypeError(
                f"{update} would change the caller's NumPy array `{self._variable.name}` in place, "
                f"but `{self.owner.transform}` never changes an argument, and nothing uses the new "
                f"value.\n{update.advice}"
            )


def stands_for_numpy(leaf: Any) -> bool:
    """Return whether an argument has NumPy's or Python's semantics, and not those of `Array`."""
    return isinstance(leaf, _HOST_VALUES)


_HOST_VALUES = (NumpyTracer, np.ndarray, np.generic, float, int)


def stand_in_for(leaf: Any, value: Tracer) -> Tracer:
    """Return `value` as the kind of traced value that behaves as the argument `leaf` does."""
    if not stands_for_numpy(leaf):
        return value
    is_array = isinstance(leaf, np.ndarray) or not getattr(leaf, "is_scalar", True)
    return NumpyTracer(value.owner, value.variable, value.weak, not (value.shape or is_array))
