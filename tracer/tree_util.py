"""Registering classes as pytrees, key paths, and the functions of `tracer.tree` by longer names."""

from collections.abc import Iterable
from typing import Any

from tracer import tree
from tracer.core.key_paths import (
    KEYED_NODES,
    DictKey,
    FlattenedIndexKey,
    FlattenWithKeys,
    GetAttrKey,
    KeyPath,
    SequenceKey,
    children_with_keys,
    keystr,
)
from tracer.core.tree import NODES, Class, Flatten, IsLeaf, Partial, TreeDef, Unflatten, open_node
from tracer.tree import register_dataclass, register_pytree_node, register_pytree_node_class

__all__ = [
    "DictKey", "FlattenedIndexKey", "GetAttrKey", "KeyPath", "Partial", "PyTreeDef", "SequenceKey",
    "all_leaves", "flatten_one_level", "flatten_one_level_with_keys", "is_tree_node", "keystr",
    "register_dataclass", "register_pytree_node", "register_pytree_node_class",
    "register_pytree_with_keys", "register_pytree_with_keys_class", "register_static", "tree_all",
    "tree_broadcast", "tree_flatten", "tree_flatten_with_path", "tree_leaves",
    "tree_leaves_with_path", "tree_map", "tree_map_with_path", "tree_reduce",
    "tree_reduce_associative", "tree_structure", "tree_transpose", "tree_unflatten",
    "treedef_children", "treedef_is_leaf", "treedef_tuple",
]  # fmt: skip

PyTreeDef = TreeDef
tree_all, tree_broadcast, tree_transpose = tree.all, tree.broadcast, tree.transpose
tree_flatten, tree_flatten_with_path = tree.flatten, tree.flatten_with_path
tree_leaves, tree_leaves_with_path = tree.leaves, tree.leaves_with_path
tree_map, tree_map_with_path = tree.map, tree.map_with_path
tree_reduce, tree_reduce_associative = tree.reduce, tree.reduce_associative
tree_structure, tree_unflatten = tree.structure, tree.unflatten


def register_pytree_with_keys(
    nodetype: type,
    flatten_with_keys: FlattenWithKeys,
    unflatten_func: Unflatten,
    flatten_func: Flatten | None = None,
) -> None:
    """Register a class whose `flatten_with_keys(node)` gives `(key, child)` pairs and aux."""

    def without_keys(node: Any) -> tuple[list[Any], Any]:
        pairs, aux = flatten_with_keys(node)
        return [child for _, child in pairs], aux

    register_pytree_node(nodetype, flatten_func or without_keys, unflatten_func)
    KEYED_NODES[nodetype] = flatten_with_keys


def register_pytree_with_keys_class(cls: Class) -> Class:
    """Register a class that has `tree_flatten_with_keys` and `tree_unflatten`."""
    methods: Any = cls
    plain = getattr(cls, "tree_flatten", None)
    register_pytree_with_keys(cls, methods.tree_flatten_with_keys, methods.tree_unflatten, plain)
    return cls


def register_static(cls: Class) -> Class:
    """Make the instances of a hashable class nodes without leaves, which `jit` keeps static."""
    register_pytree_node(cls, lambda node: ((), node), lambda node, _: node)
    return cls


def is_tree_node(typ: type) -> bool:
    """Return whether the instances of a class are containers, and not leaves."""
    return typ in NODES or (issubclass(typ, tuple) and hasattr(typ, "_fields"))


def all_leaves(iterable: Iterable[Any], is_leaf: IsLeaf = None) -> bool:
    """Return whether no item is a container."""
    return all(tree.structure(item, is_leaf).kind is None for item in iterable)


def flatten_one_level(node: Any) -> tuple[list[Any], Any]:
    """Return the children of a container, and its static data."""
    if (opened := open_node(node)) is None:
        raise ValueError(f"Expected a container to take apart, got the leaf {node!r:.60}.")
    return list(opened[0]), opened[1]


def flatten_one_level_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Return the children of a container, each after its key, and its static data."""
    aux = flatten_one_level(node)[1]
    return children_with_keys(node, tree.structure(node)), aux


def treedef_children(treedef: TreeDef) -> list[TreeDef]:
    """Return the structures of the root's children."""
    return list(treedef.children)


def treedef_is_leaf(treedef: TreeDef) -> bool:
    """Return whether the root has no children."""
    return not treedef.children


def treedef_tuple(treedefs: Iterable[TreeDef]) -> TreeDef:
    """Return the structure of a tuple of trees that have these structures."""
    return TreeDef(tuple, None, tuple(treedefs))
