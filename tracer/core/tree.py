"""Pytrees: nested containers, taken apart into leaves and a structure, and put back together."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import NoneType
from typing import Any, TypeVar

import numpy as np

Flatten = Callable[[Any], tuple[Iterable[Any], Any]]
"""`node -> (children, static data)`"""
Unflatten = Callable[[Any, Any], Any]
"""`(static data, children) -> node`"""
IsLeaf = Callable[[Any], bool] | None
Class = TypeVar("Class", bound=type)

# Walks over a tree recurse with a few frames a level, and Python allows 1000 frames by default.
MAX_DEPTH = 200
# A list that holds another twice, which holds another twice and so on, would never be walked.
MAX_LEAVES = 1_000_000


def static_key(value: Any) -> Hashable:
    """Return a key that is equal only for values that a program cannot tell apart.

    Unlike `==`, it separates 1, 1.0 and True, and 0.0 and -0.0, and NaN matches itself. Builtin
    containers and dataclasses count by their present contents; anything else by its own `==`.
    """
    kind: Any = type(value)
    if kind is str or kind is int:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *[static_key(item) for item in value]
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, np.generic | np.ndarray):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return kind, *[static_key(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return kind, frozenset([static_key(item) for item in value])
    if _compares_by_fields(value):
        fields = [field.name for field in dataclasses.fields(value) if field.compare]
        contents = static_key([getattr(value, name) for name in fields])
        # The class may have written an `__eq__` that looks beyond those fields.
        return kind, contents, value if value.__hash__ else None
    return kind, value


def _compares_by_fields(value: Any) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return options is not None and options.eq


class TreeDef:
    """The structure of a tree. `kind` is the type of its root, or None if that is a leaf."""

    __slots__ = ("_aux_key", "aux", "children", "kind", "num_leaves")

    def __init__(self, kind: type | None, aux: Any, children: tuple[TreeDef, ...]) -> None:
        self.kind = kind
        self.aux = aux
        self.children = children
        self.num_leaves: int = sum([child.num_leaves for child in children]) if kind else 1
        self._aux_key = None if aux is None else static_key(aux)

    @property
    def num_nodes(self) -> int:
        return 1 + sum([child.num_nodes for child in self.children])

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        return unflatten(self, leaves)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """Return the subtrees of `tree` that stand where this structure has its leaves."""
        found: list[Any] = []
        _match(self, tree, found, [])
        return found

    def pairs_with(self, other: TreeDef) -> bool:
        """Return whether the two are equal, but for the order of a layer's dicts of children."""
        a, b = _as_plain_dict(self), _as_plain_dict(other)
        is_alike = (a.kind, a._aux_key, len(a.children)) == (b.kind, b._aux_key, len(b.children))
        return is_alike and all(
            x.pairs_with(y) for x, y in zip(a.children, b.children, strict=True)
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, TreeDef)
            and self.kind is other.kind
            and self._aux_key == other._aux_key
            and self.children == other.children
        )

    def __hash__(self) -> int:
        return hash((self.kind, self._aux_key, self.children))

    def __repr__(self) -> str:
        return f"TreeDef({_format(self)})"

    def __format__(self, spec: str) -> str:
        """Return words for the structure, for the message of an error."""
        return format(_format(self, "array") if self.kind else "one array", spec)


LEAF = TreeDef(None, None, ())


def _flatten_dict(node: dict[Any, Any]) -> tuple[list[Any], tuple[Any, ...]]:
    try:
        keys = tuple(sorted(node))
    except TypeError:
        raise TypeError(
            f"A dict in a tree needs keys that can be sorted, got {list(node)!r:.100}.\n"
            "Use keys of one type, or an OrderedDict."
        ) from None
    return [node[key] for key in keys], keys


class ChildDict(dict[Any, Any]):
    """A layer's dict of children, which keeps the order of its keys when it is rebuilt.

    Its leaves come in the order of a plain dict's, so it pairs with any dict of the same keys.
    """

    __slots__ = ()


def _unflatten_child_dict(keys: tuple[Any, ...], children: Sequence[Any]) -> ChildDict:
    by_key = dict(zip(sorted(keys), children, strict=True))
    return ChildDict({key: by_key[key] for key in keys})


def _flatten_defaultdict(node: defaultdict[Any, Any]) -> tuple[list[Any], Any]:
    children, keys = _flatten_dict(node)
    return children, (node.default_factory, keys)


NODES: dict[type, tuple[Flatten, Unflatten]] = {
    NoneType: (lambda node: ((), None), lambda aux, children: None),
    tuple: (lambda node: (node, None), lambda aux, children: tuple(children)),
    list: (lambda node: (node, None), lambda aux, children: list(children)),
    dict: (_flatten_dict, lambda keys, children: dict(zip(keys, children, strict=True))),
    ChildDict: (lambda node: (_flatten_dict(node)[0], tuple(node)), _unflatten_child_dict),
    OrderedDict: (
        lambda node: (node.values(), tuple(node)),
        lambda keys, children: OrderedDict(zip(keys, children, strict=True)),
    ),
    defaultdict: (
        _flatten_defaultdict,
        lambda aux, children: defaultdict(aux[0], zip(aux[1], children, strict=True)),
    ),
}
"""How to open and rebuild each kind of node. Namedtuples need no entry."""

_CHILD_NAMES: dict[type, Callable[[Any], Sequence[str]]] = {}


def register_node(cls: type, flatten: Flatten, unflatten: Unflatten) -> None:
    """Make `cls` a container: `flatten(node) -> (children, aux)`, `unflatten(aux, children)`."""
    if not isinstance(cls, type):
        raise TypeError(f"Expected a class to register as a tree node, got {cls!r:.60}.")
    if cls in NODES:
        raise ValueError(f"{cls.__name__} is already a tree node. Register each class once.")
    NODES[cls] = flatten, unflatten


def name_children(cls: type, names: Callable[[Any], Sequence[str]]) -> None:
    """Have paths spell the children of `cls` as attributes, which `names(aux)` lists."""
    _CHILD_NAMES[cls] = names


def register_dataclass(
    nodetype: Class,
    data_fields: Sequence[str] | None = None,
    meta_fields: Sequence[str] | None = None,
) -> Class:
    """Make a dataclass a container of its `data_fields`; its `meta_fields` are static.

    By default the static fields are those declared with `field(metadata={"static": True})`.
    """
    name = nodetype.__name__
    if not dataclasses.is_dataclass(nodetype):
        raise TypeError(f"register_dataclass needs a dataclass, got {name}.\nAdd `@dataclass`.")
    fields = {field.name: field for field in dataclasses.fields(nodetype) if field.init}
    if data_fields is None and meta_fields is None:
        meta_fields = [key for key, field in fields.items() if field.metadata.get("static")]
        data_fields = [key for key in fields if key not in meta_fields]
    data, meta = tuple(data_fields or ()), tuple(meta_fields or ())
    if sorted(data + meta) != sorted(fields):
        raise ValueError(
            f"register_dataclass needs each field of {name}, {list(fields)}, named once, "
            f"got data_fields={list(data)} and meta_fields={list(meta)}."
        )

    def flatten_fields(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, key) for key in data], tuple([getattr(node, key) for key in meta])

    def unflatten_fields(aux: tuple[Any, ...], children: Sequence[Any]) -> Any:
        return nodetype(**dict(zip(data + meta, (*children, *aux), strict=True)))

    register_node(nodetype, flatten_fields, unflatten_fields)
    name_children(nodetype, lambda _: data)
    return nodetype


class Partial(functools.partial[Any]):
    """This is `functools.partial` as a pytree: `func` is static, and the arguments are children."""

    def __new__(cls, func: Callable[..., Any], /, *args: Any, **keywords: Any) -> Partial:
        if isinstance(func, Partial):
            args, keywords, func = func.args + args, func.keywords | keywords, func.func
        self = super().__new__(cls, func)
        # The base class would merge a plain partial, whose arguments need not be arrays.
        self.__setstate__((func, args, keywords, None))  # type: ignore[attr-defined]
        return self


register_node(
    Partial,
    lambda node: ((node.args, node.keywords), node.func),
    lambda func, children: Partial(func, *children[0], **children[1]),
)
name_children(Partial, lambda _: ("args", "keywords"))


def open_node(tree: Any) -> tuple[Iterable[Any], Any] | None:
    """Return the children and static data of a node, or None for a leaf."""
    rules = NODES.get(type(tree))
    if rules is not None:
        return rules[0](tree)
    return (tree, None) if isinstance(tree, tuple) and hasattr(tree, "_fields") else None


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeDef]:
    """Return a tree's leaves, from left to right with a dict's keys sorted, and its structure."""
    found: list[Any] = []
    return found, _flatten(tree, is_leaf, found, 0)


def _flatten(tree: Any, is_leaf: IsLeaf, found: list[Any], depth: int) -> TreeDef:
    opened = None if is_leaf is not None and is_leaf(tree) else open_node(tree)
    if opened is None:
        found.append(tree)
        return LEAF
    if depth == MAX_DEPTH:
        raise ValueError(
            f"Expected a tree at most {MAX_DEPTH} levels deep, got a {type(tree).__name__} that "
            "contains itself or is nested more deeply.\nBreak the cycle, or use a flat list."
        )
    if len(found) > MAX_LEAVES:
        raise ValueError(
            f"Expected a tree of at most {MAX_LEAVES:,} leaves, got more.\n"
            "Stack leaves of one shape into an array."
        )
    children, aux = opened
    structures = [_flatten(child, is_leaf, found, depth + 1) for child in children]
    return TreeDef(type(tree), aux, tuple(structures))


def unflatten(treedef: TreeDef, leaves: Iterable[Any]) -> Any:
    """Return the tree that has this structure and these leaves."""
    if not isinstance(treedef, TreeDef):
        raise TypeError(f"unflatten takes a structure and then leaves, got {treedef!r:.60} first.")
    leaves = list(leaves)
    if len(leaves) != treedef.num_leaves:
        raise ValueError(f"{treedef} needs {treedef.num_leaves} leaves, got {len(leaves)}.")
    return _build(treedef, iter(leaves))


def _build(treedef: TreeDef, leaves: Iterator[Any]) -> Any:
    if treedef.kind is None:
        return next(leaves)
    children = tuple([_build(x, leaves) if x.kind else next(leaves) for x in treedef.children])
    rules = NODES.get(treedef.kind)
    return rules[1](treedef.aux, children) if rules else treedef.kind(*children)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves of `tree`, in the order of `flatten`."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: IsLeaf = None) -> TreeDef:
    """Return the structure of `tree`, without its leaves."""
    return flatten(tree, is_leaf)[1]


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: IsLeaf = None) -> Any:
    """Apply `f` to each leaf of `tree`, and to what the other trees hold in its place."""
    if not callable(f):
        raise TypeError(f"`tree.map` needs a function first, got {type(f).__name__}.")
    first, treedef = flatten(tree, is_leaf)
    others = [treedef.flatten_up_to(other) for other in rest]
    return _build(treedef, iter([f(*group) for group in zip(first, *others, strict=True)]))


def broadcast_prefix(prefix: Any, tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaf of `prefix` above each leaf of `tree`. `is_leaf` applies to `prefix`."""
    values, treedef = flatten(prefix, is_leaf)
    subtrees = treedef.flatten_up_to(tree)
    return [value for value, subtree in zip(values, subtrees, strict=True) for _ in leaves(subtree)]


def _as_plain_dict(treedef: TreeDef) -> TreeDef:
    return (
        TreeDef(dict, dict_keys(treedef), treedef.children)
        if treedef.kind is ChildDict
        else treedef
    )


def _match(treedef: TreeDef, tree: Any, found: list[Any], trail: list[tuple[TreeDef, int]]) -> None:
    if treedef.kind is None:
        found.append(tree)
        return
    treedef, tree = _as_plain_dict(treedef), dict(tree) if type(tree) is ChildDict else tree
    opened = open_node(tree) if type(tree) is treedef.kind else None
    children, aux = (tuple(opened[0]), opened[1]) if opened else ((), None)
    aux_key = None if aux is None else static_key(aux)
    if not opened or len(children) != len(treedef.children) or aux_key != treedef._aux_key:
        path = "".join(_steps(parent)[index] for parent, index in trail)
        raise ValueError(
            f"The trees differ at {path or 'the root'}: expected {_format(treedef):.200}, "
            f"got {_format(structure(tree)):.200}, where * is a leaf."
        )
    for index, child in enumerate(children):
        trail.append((treedef, index))
        _match(treedef.children[index], child, found, trail)
        trail.pop()


def leaf_paths(treedef: TreeDef) -> list[str]:
    """Return where each leaf is, as Python would spell it: `[0]['w'].bias`."""
    if treedef.kind is None:
        return [""]
    pairs = zip(_steps(treedef), treedef.children, strict=True)
    return [step + path for step, child in pairs for path in leaf_paths(child)]


def leaf_keys(treedef: TreeDef) -> list[tuple[Any, ...]]:
    """Return the keys, positions and attributes that lead to each leaf: `(0, "w", "bias")`."""
    if treedef.kind is None:
        return [()]
    return [(key, *rest) for key, child in keyed_children(treedef) for rest in leaf_keys(child)]


def keyed_children(treedef: TreeDef) -> list[tuple[Any, TreeDef]]:
    """Return each child of a node after its key, its position or the name of its attribute."""
    keys = dict_keys(treedef) or [
        step[1:] if step.startswith(".") else index for index, step in enumerate(_steps(treedef))
    ]
    return list(zip(keys, treedef.children, strict=True))


def dict_keys(treedef: TreeDef) -> Sequence[Any] | None:
    """Return the keys of a dict in the order of its children, or None for any other node."""
    if treedef.kind is ChildDict:
        return tuple(sorted(treedef.aux))
    if treedef.kind in (dict, OrderedDict, defaultdict):
        keys: Sequence[Any] = treedef.aux[1] if treedef.kind is defaultdict else treedef.aux
        return keys
    return None


def _steps(treedef: TreeDef) -> list[str]:
    """Return the subscript or attribute that leads to each child."""
    kind: Any = treedef.kind
    if kind in _CHILD_NAMES or kind not in NODES:
        fields = _CHILD_NAMES[kind](treedef.aux) if kind in NODES else kind._fields
        return [f".{name}" for name in fields]
    return [f"[{key!r}]" for key in dict_keys(treedef) or range(len(treedef.children))]


def _format(treedef: TreeDef, leaf: str = "*") -> str:
    kind, keys = treedef.kind, dict_keys(treedef)
    if kind is None or kind is NoneType:
        return "None" if kind else leaf
    parts = [_format(child, leaf) for child in treedef.children]
    if keys is not None:
        by_key = dict(zip(keys, parts, strict=True))
        order = treedef.aux if kind is ChildDict else keys
        items = ", ".join(f"{key!r}: {by_key[key]}" for key in order)
        return f"{{{items}}}" if kind is dict else f"{kind.__name__}({{{items}}})"
    if kind is list:
        return f"[{', '.join(parts)}]"
    if kind is tuple:
        return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"
    if treedef._aux_key not in (None, static_key(())):
        parts.append(f"static={treedef.aux!r}")
    return f"{kind.__name__}({', '.join(parts)})"
