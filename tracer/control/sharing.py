"""Letting a fresh `jit(f)` find the programs of an earlier one, without keeping `f` alive."""

import builtins
import collections
import gc
import weakref
from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tracer.control.programs import ProgramCache
from tracer.transforms.arguments import Function

MOST_SHARED_CACHES = 64
_MOST_OBJECTS_SEARCHED = 10_000


class SharedCaches:
    """The caches of one function, or of one object's methods, for a fresh `jit(f)` to find.

    Guards often lead back to that owner. So if it holds its own jitted function, as after
    `self.loss = jit(self._loss)`, nothing else may hold these, or it would never be freed.
    """

    def __init__(self, owner: Any) -> None:
        self.caches: dict[Hashable, ProgramCache] = {}
        self.is_held_by_owner = False
        key, tables = id(owner), (_recent, _shared)  # The module may be gone when the owner goes.
        try:
            self.owner = weakref.ref(owner, lambda _: [table.pop(key, None) for table in tables])
        except TypeError:  # It has no weak references, so hold it to keep its id unique.
            self.owner = lambda: owner  # type: ignore[assignment]

    def release_if_held_by_owner(self) -> None:
        if not self.is_held_by_owner and _leads_to(self.owner(), self):
            self.is_held_by_owner = True
            _recent.pop(id(self.owner()), None)


_shared: weakref.WeakValueDictionary[int, SharedCaches] = weakref.WeakValueDictionary()
_recent: collections.OrderedDict[int, SharedCaches] = collections.OrderedDict()
"""This keeps the caches alive from one `jit(f)` to the next. Both go by the owner's id."""


def cache_for(function: Function, options: Hashable) -> tuple[ProgramCache, SharedCaches]:
    """Return the cache that `function` last had with these options, and what it belongs to."""
    owner, method = function, None
    if isinstance(function, MethodType):  # Each access makes a new bound method.
        owner, method = function.__self__, function.__func__  # type: ignore[assignment]
    shared = _shared.get(id(owner))
    if shared is None or shared.owner() is not owner:
        shared = _shared[id(owner)] = SharedCaches(owner)
    if not shared.is_held_by_owner:
        _recent.pop(id(owner), None)
        _recent[id(owner)] = shared
        if len(_recent) > MOST_SHARED_CACHES:
            _recent.popitem(last=False)
    return shared.caches.setdefault((method, options), ProgramCache()), shared


def _leads_to(start: Any, wanted: Any) -> bool:
    """Search the objects nearest to `start`, but not through modules, classes or other caches."""
    seen, queue = {id(start)}, collections.deque([start])
    while queue and len(seen) < _MOST_OBJECTS_SEARCHED:
        value = queue.popleft()
        if type(value) is FunctionType:
            seen |= {id(value.__globals__), id(vars(builtins))}
        found = gc.get_referents(value)
        for each in found if len(found) < _MOST_OBJECTS_SEARCHED // 10 else ():
            if each is wanted:
                return True
            if id(each) not in seen and not issubclass(type(each), _NOT_SEARCHED):
                seen.add(id(each))
                queue.append(each)
    return False


_NOT_SEARCHED = (type, ModuleType, ProgramCache, SharedCaches)
