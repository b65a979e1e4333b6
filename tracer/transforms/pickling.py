"""Pickling the functions that transforms return."""

import functools
import operator
import sys
from types import MethodType
from typing import Any

from tracer.transforms.arguments import Function

Recipe = tuple[Any, ...]
"""What `__reduce__` gives: a function that makes an object, its arguments, and perhaps a state."""


class Transformed:
    """The function that a transform has made of `fun`. Unlike a closure, it can be pickled."""

    # With `__call__` in a slot, a call takes no further Python frame.
    __slots__ = ("__call__", "__dict__", "__weakref__", "recipe")
    __call__: Function

    def __init__(self, call: Function, fun: Function, recipe: Recipe) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.__call__, self.recipe = call, recipe

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | Recipe:
        return name_for_pickling(self) or self.recipe

    def __deepcopy__(self, memo: object) -> "Transformed":
        return self

    def __repr__(self) -> str:
        return f"<transformed {vars(self)['__wrapped__']!r}>"


def name_for_pickling(wrapper: Any) -> str | None:
    """Give the name by which the caller, a `__reduce__` method, is to have `wrapper` pickled.

    A wrapper that has taken its function's place, as a decorator's does, must go by name, since
    `pickle` can no longer find that function. But cloudpickle sends the functions of some modules
    by value, because its reader cannot import them, and there the wrapper has to go by value too.
    """
    pickler = sys._getframe(2).f_globals  # Nothing else tells `__reduce__` who is asking.
    if "cloudpickle" in pickler.get("__name__", "").split("."):
        by_value = {"__main__", *pickler.get("list_registry_pickle_by_value", set)()}
        if any(f"{wrapper.__module__}.".startswith(f"{name}.") for name in by_value):
            return None
    try:
        name: str = wrapper.__qualname__
        found = operator.attrgetter(name)(sys.modules[wrapper.__module__])
    except (AttributeError, KeyError):
        return None
    return name if found is wrapper else None
