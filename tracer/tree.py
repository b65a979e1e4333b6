"""Functions over pytrees: nested tuples, lists, dicts and registered classes, with any leaves."""

import builtins
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from tracer.core.key_paths import KeyPath, flatten_with_path
from tracer.core.tree import (
    Class,
    IsLeaf,
    TreeDef,
    broadcast_prefix,
    flatten,
    leaves,
    map,
    register_dataclass,
    structure,
    unflatten,
)
from tracer.core.tree import register_node as register_pytree_node

__all__ = [
    "TreeDef", "all", "broadcast", "flatten", "flatten_with_path", "leaves", "leaves_with_path",
    "map", "map_with_path", "reduce", "reduce_associative", "register_dataclass",
    "register_pytree_node", "register_pytree_node_class", "static", "structure", "transpose",
    "unflatten",
]  # fmt: skip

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


def reduce_associative(
    operation: Callable[[Any, Any], Any],
    tree: Any,
    *,
    identity: Any = _ABSENT,
    is_leaf: IsLeaf = None,
) -> Any:
    """Combine the leaves in pairs, and then those results. A tree of none gives `identity`."""
    level = leaves(tree, is_leaf)
    if not level and identity is _ABSENT:
        raise TypeError("A tree with no leaves has nothing to reduce.\nPass an `identity`.")
    while len(level) > 1:
        level = [functools.reduce(operation, level[i : i + 2]) for i in range(0, len(level), 2)]
    return level[0] if level else identity


def all(tree: Any, *, is_leaf: IsLeaf = None) -> bool:
    """Return whether every leaf is true."""
    return builtins.all(leaves(tree, is_leaf))


def broadcast(prefix_tree: Any, full_tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Return a tree like `full_tree`, whose leaves are those of `prefix_tree` above them."""
    return unflatten(structure(full_tree), broadcast_prefix(prefix_tree, full_tree, is_leaf))


def transpose(outer_treedef: TreeDef, inner_treedef: TreeDef | None, pytree: Any) -> Any:
    """Turn a tree of trees inside out, as from a list of dicts to a dict of lists.

    With None, the inner structure is that of the first inner tree.
    """
    subtrees = outer_treedef.flatten_up_to(pytree)
    if inner_treedef is None:
        if not subtrees:
            raise ValueError(f"{outer_treedef} has no inner tree.\nPass the inner structure.")
        inner_treedef = structure(subtrees[0])
    rows = [inner_treedef.flatten_up_to(subtree) for subtree in subtrees]
    columns = [[row[i] for row in rows] for i in range(inner_treedef.num_leaves)]
    return inner_treedef.unflatten([outer_treedef.unflatten(column) for column in columns])


def leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    """Return each leaf after the keys that lead to it."""
    return flatten_with_path(tree, is_leaf)[0]


def map_with_path(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Do as `map` does, but give `f` each leaf's key path as its first argument."""
    pairs, treedef = flatten_with_path(tree, is_leaf)
    others = [treedef.flatten_up_to(other) for other in rest]
    return treedef.unflatten([f(*pair, *more) for pair, *more in zip(pairs, *others, strict=True)])


def static(**options: Any) -> Any:
    """Declare a field that `register_dataclass` keeps static. The options are `field`'s."""
    metadata = {**(options.pop("metadata", None) or {}), "static": True}
    return dataclasses.field(metadata=metadata, **options)


def register_pytree_node_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten(self)` and `tree_unflatten(cls, aux, children)`."""
    methods: Any = cls
    register_pytree_node(cls, methods.tree_flatten, methods.tree_unflatten)
    return cls
