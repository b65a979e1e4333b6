"""The one bounded cache, in which every kind of graph and program is kept."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Value = TypeVar("Value")

_clock = itertools.count()


@dataclass(slots=True)
class _Entry(Generic[Value]):
    value: Value
    weight: float
    last_use: int


class BoundedCache(Generic[Value]):
    """An LRU cache whose entries' weights, each 1 unless `weigh` says more, fit in `capacity`.

    It takes no lock, so a finaliser or a forked child may use it. A race costs another build.
    """

    def __init__(self, capacity: int, weigh: Callable[[Value], float] = lambda _: 1) -> None:
        self.capacity, self._weigh = capacity, weigh
        self._entries: dict[Hashable, _Entry[Value]] = {}

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """Return the value under `key`, or else `build()`, which is kept if it can fit."""
        if entry := self._entries.get(key):
            entry.last_use = next(_clock)
            return entry.value
        return self.add(key, build())

    def add(self, key: Hashable, value: Value) -> Value:
        """Return the value under `key`, which is now `value` if there was none and it can fit."""
        entry = _Entry(value, max(self._weigh(value), 1), next(_clock))
        if entry.weight <= self.capacity:
            entry = self._entries.setdefault(key, entry)
            entry.last_use, total = next(_clock), 0.0
            for old, each in sorted(self._entries.copy().items(), key=lambda x: -x[1].last_use):
                if (total := total + each.weight) > self.capacity:
                    self.pop(old)
        return entry.value

    def pop(self, key: Hashable, default: Value | None = None) -> Value | None:
        return entry.value if (entry := self._entries.pop(key, None)) else default

    def values(self) -> list[Value]:
        """Return the values, the newest first. This does not count as a use of them."""
        return [entry.value for entry in reversed(self._entries.copy().values())]
