"""Guards: the conditions on Python's state under which a traced program is still right.

A guard remembers what one place held when the function was traced. `reachability.py` finds the
places, and the dispatcher checks the same conditions natively in each call.
"""

import contextlib
import enum
import math
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from types import CellType, MemberDescriptorType, NoneType
from typing import Any, NamedTuple, Self

import numpy as np

from tracer.core.context import MODES, Mode
from tracer.core.graph import NumpyArray, Type
from tracer.core.tree import static_key

SCALARS = (bool, int, float, complex, str, bytes, np.generic, NoneType)
"""These are compared by value, and all else by identity."""
ABSENT = object()
_SAMPLES = 128


class Aspect(enum.Enum):
    """What a guard reads of its place, other than one key, index or slot."""

    LENGTH = enum.auto()
    ITEMS = enum.auto()
    """All that iterating over a container gives, which for a dict is its keys."""
    VALUES = enum.auto()
    """All the values of a dict."""
    BYTES = enum.auto()
    """The layout and the elements of a NumPy array."""
    SAMPLES = enum.auto()
    """The layout of a NumPy array, and a spread of its elements."""
    RESULT = enum.auto()
    """What a call of the place gives, for state that has no address, such as a thread's own."""
    CODE = enum.auto()
    """The code of a function, which a notebook's reloader replaces. The place is a weakref."""


class Contents(NamedTuple):
    type: Type
    strides: tuple[int, ...]
    elements: bytes


@dataclass(frozen=True, eq=False)
class Guard:
    place: Any
    name: Any
    """A key, an index, the descriptor of a slot, or a `Aspect`."""
    value: Any
    spelling: str
    """How the user's code refers to it."""
    key: Hashable
    """Guards that read the same thing have equal keys."""
    is_item: bool
    """Whether it guards the contents of a container."""

    @property
    def is_by_value(self) -> bool:
        """Return whether the same value may come back, and keeping it holds on to little memory."""
        return isinstance(self.value, SCALARS)

    def holds(self) -> bool:
        now = read(self.place, self.name)
        if self.name is Aspect.ITEMS or self.name is Aspect.VALUES:
            return len(now) == len(self.value) and all(map(_is_same, now, self.value))
        return now == self.value if type(now) is Contents else _is_same(now, self.value)

    def renewed(self) -> Self:
        """Return a guard on what the same place holds now."""
        return replace(self, value=read(self.place, self.name))


def _is_same(a: Any, b: Any) -> bool:
    is_comparable = type(a) is type(b) and issubclass(type(a), SCALARS)
    return a is b or (is_comparable and static_key(a) == static_key(b))


def read(place: Any, name: Any) -> Any:
    """Return what a place holds now, or `ABSENT`."""
    try:
        if is_of_instance(place, name):
            place = own_attributes(place())
            if place is None:
                return ABSENT
        if isinstance(name, Aspect):
            return _read_part(place, name)
        if isinstance(name, MemberDescriptorType):
            return name.__get__(place)
        if isinstance(place, dict):
            return dict.get(place, name, ABSENT)
        return place.cell_contents if isinstance(place, CellType) else list.__getitem__(place, name)
    except (AttributeError, LookupError, ReferenceError, ValueError):
        return ABSENT


def is_of_instance(place: Any, name: Any) -> bool:
    """Return whether the place is a weak reference, and stands for the dict of its instance."""
    return type(place) is weakref.ref and name is not Aspect.RESULT and name is not Aspect.CODE


def own_attributes(value: Any) -> dict[str, Any] | None:
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
        return attributes if isinstance(attributes, dict) else None
    return None


def _read_part(place: Any, part: Aspect) -> Any:
    match part:
        case Aspect.LENGTH:
            return (dict if isinstance(place, dict) else list).__len__(place)
        case Aspect.ITEMS | Aspect.VALUES:
            return tuple(iterable_of(place, part))
        case Aspect.BYTES | Aspect.SAMPLES:
            array = place.view(np.ndarray)
            elements = array if part is Aspect.BYTES else array[sampled_indices(array)]
            return Contents(Type(array.shape, array.dtype), array.strides, elements.tobytes("A"))
        case Aspect.RESULT:
            return place()
    return place().__code__


def iterable_of(container: Any, part: Aspect) -> Iterable[Any]:
    """Return a live view of the items that a guard compares."""
    return dict.values(container) if part is Aspect.VALUES else container  # type: ignore[no-any-return]


def sampled_indices(array: NumpyArray) -> tuple[NumpyArray, ...]:
    """Spread samples by the golden ratio, so that no length of row lines them up in a column."""
    fractions = np.arange(_SAMPLES) * (math.sqrt(5) - 1) / 2 % 1
    positions = (fractions * array.size).astype(np.intp)
    return np.unravel_index(np.append(positions, array.size - 1), array.shape)


@dataclass(frozen=True, eq=False)
class _ModeGuard(Guard):
    """The dispatcher asks `holds` only if the number of open contexts is not `value`.

    So a program expects none if the mode is off, and a number that there never is if it is on.
    """

    mode: Mode

    def holds(self) -> bool:
        return bool(self.mode.value) == bool(self.value)

    def renewed(self) -> Self:
        """Return this guard, since a trace leaves the modes as they were."""
        return self


def mode_guards() -> list[Guard]:
    """Return guards that hold wherever each mode is as it is here."""
    return [
        _ModeGuard(x.open_contexts, Aspect.LENGTH, -bool(x.value), x.name, x, False, x)
        for x in MODES
    ]
