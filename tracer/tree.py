"""Functions over pytrees: nested tuples, lists, dicts and registered classes, with any leaves."""

import functools
from collections.abc import Callable
from typing import Any

from tracer.core.tree import (
    Class,
    IsLeaf,
    TreeDef,
    flatten,
    leaves,
    map,
    register_dataclass,
    structure,
    unflatten,
)
from tracer.core.tree import register_node as register_pytree_node

__all__ = [
    "TreeDef",
    "flatten",
    "leaves",
    "map",
    "reduce",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "structure",
    "unflatten",
]

_ABSENT: Any = object()


def reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _ABSENT,
    is_leaf: IsLeaf = None,
) -> Any:
    """Return `functools.reduce` over the leaves of `tree`."""
    start = () if initializer is _ABSENT else (initializer,)
    return functools.reduce(function, leaves(tree, is_leaf), *start)


def register_pytree_node_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten(self)` and `tree_unflatten(cls, aux, children)`."""
    methods: Any = cls
    register_pytree_node(cls, methods.tree_flatten, methods.tree_unflatten)
    return cls
