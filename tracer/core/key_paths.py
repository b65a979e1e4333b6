"""Key paths: the keys, positions and attributes that lead from a tree's root to each leaf."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from tracer.core import tree
from tracer.core.tree import IsLeaf, TreeDef

KeyPath = tuple[Any, ...]
FlattenWithKeys = Callable[[Any], tuple[Iterable[tuple[Any, Any]], Any]]
"""`node -> ((key, child) pairs, static data)`"""

KEYED_NODES: dict[type, FlattenWithKeys] = {}
"""The classes whose instances name their own children."""


@dataclass(frozen=True)
class SequenceKey:
    """This is a position in a list or a tuple."""

    idx: int

    def __str__(self) -> str:
        return f"[{self.idx}]"


@dataclass(frozen=True)
class DictKey:
    """This is a key of a dict."""

    key: Hashable

    def __str__(self) -> str:
        return f"[{self.key!r}]"


@dataclass(frozen=True)
class GetAttrKey:
    """This is an attribute of a namedtuple, a dataclass or a layer."""

    name: str

    def __str__(self) -> str:
        return f".{self.name}"


@dataclass(frozen=True)
class FlattenedIndexKey:
    """This is a position among the children of a class that gives them no names."""

    key: int

    def __str__(self) -> str:
        return f"[<flat index {self.key}>]"


def keystr(keys: KeyPath, *, simple: bool = False, separator: str = "") -> str:
    """Spell a key path as Python would, as `[0]['w']`, or if `simple` by the bare keys."""

    def bare(key: Any) -> Any:
        is_ours = isinstance(key, SequenceKey | DictKey | GetAttrKey | FlattenedIndexKey)
        return next(iter(vars(key).values())) if is_ours else key

    return separator.join(str(bare(key) if simple else key) for key in keys)


def children_with_keys(node: Any, structure: TreeDef) -> list[tuple[Any, Any]]:
    """Return each child of a node that has this structure, after its key."""
    if structure.kind in KEYED_NODES:
        return list(KEYED_NODES[structure.kind](node)[0])
    opened = tree.open_node(node)
    assert opened is not None

    def entry(key: Any) -> Any:
        if isinstance(node, dict) and tree.dict_keys(structure) is not None:
            return DictKey(key)
        if isinstance(key, str):
            return GetAttrKey(key)
        return SequenceKey(key) if structure.kind in (list, tuple) else FlattenedIndexKey(key)

    keys = [entry(key) for key, _ in tree.keyed_children(structure)]
    return list(zip(keys, opened[0], strict=True))


def flatten_with_path(
    pytree: Any, is_leaf: IsLeaf = None
) -> tuple[list[tuple[KeyPath, Any]], TreeDef]:
    """Return what `flatten` does, with each leaf after the keys that lead to it."""
    found: list[tuple[KeyPath, Any]] = []

    def visit(node: Any, structure: TreeDef, path: KeyPath) -> None:
        if structure.kind is None:
            found.append((path, node))
            return
        pairs = zip(children_with_keys(node, structure), structure.children, strict=True)
        for (key, child), inner in pairs:
            visit(child, inner, (*path, key))

    whole = tree.structure(pytree, is_leaf)
    visit(pytree, whole, ())
    return found, whole
