"""What a model computes with besides its arrays, as text that lasts from process to process.

Files hold this text, so a change to its spelling would refuse them.
"""

import dataclasses
import enum
import functools
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tracer.core.tree import ChildDict, TreeDef, keyed_children
from tracer.nn.basic import Dropout
from tracer.nn.layer import Layer
from tracer.nn.normalisation import BatchNorm
from tracer.transforms.arguments import name_of

Orders = Mapping[str, list[str]]
"""The keys of each layer's dict of children, in their order, by the path to that dict."""

# These do not change what the weights mean, and fine-tuning often changes them.
_ONLY_FOR_TRAINING = {(Dropout, "rate"), (BatchNorm, "momentum")}
_LONGEST_TEXT = 80


def static_settings(structure: TreeDef) -> dict[str, str]:
    """Describe the static values in a tree by their paths, as in `{"attention.heads": "2"}`."""
    return {
        name: _shortened(text)
        for path, node in _nodes(structure, "")
        for name, text in _own_settings(node, path)
    }


def dict_orders(structure: TreeDef) -> Orders:
    """Return the order of each dict of children in a tree."""
    nodes = _nodes(structure, "")
    return {path: list(map(_text, node.aux)) for path, node in nodes if node.kind is ChildDict}


def reordered(node: TreeDef, orders: Orders | None, path: str = "") -> TreeDef:
    """Return a structure whose dicts of children have these orders, or with None, are sorted."""
    if node.kind is None:
        return node
    aux = node.aux
    if node.kind is ChildDict and orders is None:
        aux = tuple(sorted(aux))
    elif node.kind is ChildDict and orders and path in orders:
        places = {key: place for place, key in enumerate(orders[path])}
        aux = tuple(sorted(aux, key=lambda key: places.get(_text(key), len(places))))
    children = [reordered(child, orders, _joined(path, key)) for key, child in keyed_children(node)]
    return TreeDef(node.kind, aux, tuple(children))


def _nodes(node: TreeDef, path: str) -> Iterator[tuple[str, TreeDef]]:
    if node.kind is not None:
        yield path, node
        for key, child in keyed_children(node):
            yield from _nodes(child, _joined(path, key))


def _joined(path: str, key: Any) -> str:
    step = str.__str__(key) if isinstance(key, str) else _text(key)
    return f"{path}.{step}" if path else step


def _own_settings(node: TreeDef, path: str) -> Iterator[tuple[str, str]]:
    kind: Any = node.kind
    if issubclass(kind, Layer):
        if kind.__module__.startswith("tracer.nn."):  # A class of the user's may be renamed.
            yield _joined(path, "__class__"), kind.__name__
        for name, value in node.aux.static.items():
            if not any((base, name) in _ONLY_FOR_TRAINING for base in kind.__mro__):
                yield from _described(_joined(path, name), value)
    elif kind in (list, tuple, dict, defaultdict, ChildDict, OrderedDict):
        # A layer without arrays, such as an activation, would otherwise never be missed.
        if any(child.kind and issubclass(child.kind, Layer) for child in node.children):
            yield _joined(path, "keys()"), _text([key for key, _ in keyed_children(node)])
    elif node.aux is not None:
        yield from _described(_joined(path, "static"), node.aux)


def _described(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """A dataclass is described field by field, so that it may gain a field later."""
    if _is_dataclass(value):
        for name, item in _fields(value).items():
            yield from _described(_joined(path, name), item)
    else:
        yield path, _text(value)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> dict[str, Any]:
    return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value) if x.compare}


def _text(value: Any) -> str:
    """Spell a value without addresses or hash order. Of an unknown object, give only the type."""
    match value:
        case enum.Enum():
            return str(value.name)
        case np.generic() | np.ndarray():
            return _text(value.tolist())
        case float() if value.is_integer():
            return repr(int(value))
        case None | int() | float() | complex() | str() | bytes() | range() | slice():
            return repr(value)
        case np.dtype():
            return value.name
        case tuple() | list():
            return f"({', '.join(map(_text, value))})"
        case set() | frozenset():
            return f"{{{', '.join(sorted(map(_text, value)))}}}"
        case dict():
            return f"{{{', '.join(sorted(map(_text, value.items())))}}}"
        case functools.partial():
            return _text((value.func, *value.args, value.keywords))
    return _text(_fields(value)) if _is_dataclass(value) else name_of(value)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... with the checksum {zlib.crc32(ascii(text).encode()):08x}"
