"""Sharing compiled code between calls whose models, losses and optimisers are alike."""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from tracer import nn, tree
from tracer.core.tree import static_key
from tracer.jit.api import jit

Function = Callable[..., Any]
MOST_FUNCTIONS_KEPT = 64


class Task(NamedTuple):
    """All that compiled code depends on besides arrays."""

    structure: tree.TreeDef
    """Of the model, or in training of the model and the optimiser's state."""
    scorers: tuple[Function, ...] = ()
    """The loss, and then the metrics."""
    update: Any = None
    """The optimiser's, without its fixed rates, which are arguments of the step."""


def compiled(function: Function, task: Task, *fixed: Any, donate: bool = False) -> Function:
    """`function(task, *fixed, ...)`, jitted. The first of its other arguments may be donated."""
    return _jitted(function, _Alike(_likeness(task), task), fixed, donate)


@dataclass(frozen=True)
class _Alike:
    likeness: Hashable
    task: Task = field(compare=False)


@functools.lru_cache(MOST_FUNCTIONS_KEPT)
def _jitted(function: Function, alike: _Alike, fixed: tuple[Any, ...], donate: bool) -> Function:
    bound = functools.partial(function, alike.task, *fixed)
    vars(bound)["__name__"] = function.__name__
    return jit(bound, donate_argnums=0 if donate else None)


def _parts(value: Any) -> Iterable[Any] | None:
    """What decides how `value` behaves, so that any two calls of `optim.sgd` give like updates.

    A closure of the user's is like itself alone, since its variables may be rebound.
    """
    match value:
        case tuple() | list():
            return value
        case dict():
            return value.items()
        case tree.TreeDef(kind=kind, aux=aux, children=children):
            is_layer = kind is not None and issubclass(kind, nn.Layer)
            return kind, (aux.names, aux.static) if is_layer else aux, children
        case functools.partial():
            return value.func, value.args, value.keywords
        case FunctionType() if not value.__closure__ or _is_ours(value.__globals__.get("__name__")):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, id(value.__globals__), defaults, cells
        case _ if callable(value) and _is_ours(type(value).__module__):
            return vars(value).values()
    return None


def _is_ours(module: str | None) -> bool:
    return (module or "").startswith("tracer.optim.")


def _likeness(value: Any) -> Hashable:
    if (parts := _parts(value)) is not None:
        return type(value), *map(_likeness, parts)
    try:
        hash(key := static_key(value))
    except TypeError:
        return id(value)  # The kept task holds it, so the id stays its own.
    return key
