"""Pytrees of arrays in safetensors files. docs/reference/saving.md defines the format."""

import enum
import functools
import json
import numbers
import os
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracer.core import dtypes
from tracer.core.array import Array, placed
from tracer.core.graph import NumpyArray, Type
from tracer.core.process import replace_file
from tracer.core.tracing import Tracer, resumed
from tracer.core.tree import ChildDict, TreeDef, flatten, keyed_children, leaf_keys
from tracer.nn.basic import Dropout
from tracer.nn.layer import Layer, compared_fields
from tracer.nn.normalisation import BatchNorm
from tracer.transforms.arguments import name_of, named_array
from tracer.transforms.inspection import ShapeDtypeStruct

FORMAT_VERSION = 2

_METADATA = "__metadata__"  # The one name in a header that is not an array's.
_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.
_DTYPES = {dtypes.short_name(dtype).upper(): dtype for dtype in dtypes.SUPPORTED}
_KINDS_OF_NUMBERS = {bool: "b", int: "iu", float: "f", complex: "c"}
_ABSENT: Any = object()
# These do not change what the weights mean, and fine-tuning often changes them.
_ONLY_FOR_TRAINING = {(Dropout, "rate"), (BatchNorm, "momentum")}
_LONGEST_TEXT = 80

Orders = Mapping[str, list[str]]
"""This maps the path of each layer's dict of children to its keys, in their order."""


class CheckpointError(ValueError):
    """A file is damaged, or does not hold the tree that was asked for."""


class _Metadata(NamedTuple):
    """This is what a file's metadata says of its tree."""

    weak: set[str]
    static: dict[str, str]
    orders: Orders | None
    """This is None for format 1, whose layers ran their dicts of children in sorted order."""
    complex: Collection[str] = ()
    """These arrays have their real and imaginary parts along a further axis."""


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write the arrays and numbers of a pytree to a safetensors file, all at once or not at all."""
    import safetensors.numpy

    file = _checked_path(path, "save(path, tree)")
    leaves, structure = flatten(tree)
    values, weak, paired = {}, [], []
    for name, leaf in zip(_names(structure), leaves, strict=True):
        x = _array(leaf, f"`save` cannot store the leaf `{name}`")
        # safetensors copies memory as it lies, whatever the strides.
        values[name] = np.asarray(x.known_value("`save`"), order="C")
        weak += [name] * x.weak
        if x.dtype.kind == "c":  # safetensors has no complex128.
            values[name] = values[name][..., None].view(dtypes.real_of(x.dtype))
            paired.append(name)

    notes = {
        "version": FORMAT_VERSION,
        "weak": weak,
        "complex": paired,
        "static": static_settings(structure),
        "orders": dict_orders(structure),
    }
    # One entry, since several would be written in a different order each time.
    metadata = {"tracer": json.dumps(notes, sort_keys=True)}
    replace_file(file, safetensors.numpy.save(values, metadata))


def load(path: str | os.PathLike[str], like: Any = _ABSENT, *, check_static: bool = True) -> Any:
    """Return the saved pytree. It must have the leaves, shapes, dtypes and static values of `like`.

    Each leaf comes back as the kind of thing that `like` has there, and on the same device.
    Without `like`, the result is a dict of arrays by name, and any safetensors file will do.
    `check_static=False` puts the arrays into a model of other settings, such as another stride.
    """
    import safetensors

    file = _checked_path(path, "load(path, like)")
    file.open("rb").close()  # Python's errors say more than the library's.
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            notes = _read_metadata(file, stored.metadata())
            types = {name: _type(file, name, stored.get_slice(name)) for name in stored.keys()}  # noqa: SIM118
            types |= {name: _joined_type(file, name, types.get(name)) for name in notes.complex}
            if like is _ABSENT:
                like = {name: ShapeDtypeStruct(*type) for name, type in types.items()}
            leaves, structure = flatten(like)
            templates = dict(zip(_names(structure), leaves, strict=True))
            _check_fit(file, types, templates)
            if check_static:
                _check_static(file, notes.static, static_settings(structure))
            return reordered(structure, notes.orders).unflatten(
                _restored(
                    _viewed(stored.get_tensor(name), types[name]), name in notes.weak, template
                )
                for name, template in templates.items()
            )
    except safetensors.SafetensorError as error:
        fault = _truncation(file) or f"is damaged, or is not a safetensors file ({error})"
        raise CheckpointError(f"{file} {fault}.\nSave it or copy it again.") from None


def _checked_path(path: Any, call: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`{call}` needs a file's path first, got {type(path).__name__}.")
    return Path(path).expanduser()


def _array(leaf: Any, subject: str) -> Array:
    if isinstance(leaf, Tracer):
        raise TypeError(f"{subject}, which is traced.\nCall it outside `jit`, `grad` and `vmap`.")
    with resumed(None):
        return named_array(leaf, subject, "Leave it out of the tree.", borrow=True)


def _names(structure: TreeDef) -> list[str]:
    """Name each leaf. Files depend on the names, so a change needs a new `FORMAT_VERSION`."""
    routes = leaf_keys(structure)
    is_flat = all(len(keys) == 1 and isinstance(keys[0], str) for keys in routes)
    if is_flat and (_METADATA,) not in routes:
        names = [str.__str__(name) for (name,) in routes]
    else:
        names = [".".join(map(_spelt, keys)) for keys in routes]
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} leaves would be named `{name}`.\nGive them distinct keys.")
    return names


def _spelt(key: Any) -> str:
    """Spell one step of a leaf's name, as docs/reference/saving.md defines."""
    if isinstance(key, enum.Enum):
        key = key.name
    if isinstance(key, str) and key.isascii() and key.isidentifier() and key != _METADATA:
        return key
    if isinstance(key, numbers.Integral):
        return str(int(key))
    try:
        return json.dumps([key])
    except TypeError:
        raise TypeError(
            f"The key {key!r:.60} has no spelling that would last in a file.\n"
            "Use strings, numbers, enums, or tuples of strings and numbers."
        ) from None


def _read_metadata(file: Path, metadata: dict[str, str] | None) -> _Metadata:
    """Parse the metadata of any format version up to ours. Another library's file has none."""
    if not metadata or "tracer" not in metadata:
        return _Metadata(set(), {}, {})
    try:
        notes = json.loads(metadata["tracer"])
        if notes["version"] == 1:
            return _Metadata(set(notes["weak"]), {}, None)
        if notes["version"] <= FORMAT_VERSION:
            orders = {path: list(map(str, keys)) for path, keys in dict(notes["orders"]).items()}
            return _Metadata(
                set(notes["weak"]), dict(notes["static"]), orders, set(notes["complex"])
            )
    except (ValueError, TypeError, KeyError, RecursionError):
        raise CheckpointError(f"{file} has damaged metadata: {metadata['tracer']:.100}") from None
    raise CheckpointError(
        f"{file} has format version {notes['version']}, and this release of tracer reads versions "
        f"up to {FORMAT_VERSION}.\nUpgrade tracer to load it."
    )


def _type(file: Path, name: str, entry: Any) -> Type:
    if entry.get_dtype() not in _DTYPES:
        raise CheckpointError(
            f"{file} holds `{name}` as {entry.get_dtype()}, and tracer supports bool, integers, "
            "float32 and float64.\nConvert it with the library that wrote it."
        )
    return Type(tuple(entry.get_shape()), _DTYPES[entry.get_dtype()])


def _joined_type(file: Path, name: str, parts: Type | None) -> Type:
    if parts is None or parts.shape[-1:] != (2,) or parts.dtype.kind != "f":
        raise CheckpointError(f"{file} has damaged metadata: `{name}` holds no complex numbers.")
    return Type(parts.shape[:-1], dtypes.complex_of(parts.dtype))


def _viewed(values: NumpyArray, type: Type) -> NumpyArray:
    return values if values.dtype == type.dtype else values.view(type.dtype)[..., 0]


def _check_fit(file: Path, types: dict[str, Type], templates: dict[str, Any]) -> None:
    faults = [_misfit(name, types.get(name), template) for name, template in templates.items()]
    faults += [f"it has `{name}`, which `like` lacks" for name in types if name not in templates]
    _refuse(file, list(filter(None, faults)), "`load(path)` shows what the file holds.")


def _check_static(file: Path, stored: dict[str, str], wanted: dict[str, str]) -> None:
    """Raise if a setting differs. One that only one side has passes, so a class may gain one."""
    faults = [
        f"`{name}` is {stored[name]} in the file, and {text} in `like`"
        for name, text in wanted.items()
        if stored.get(name, text) != text
    ]
    _refuse(file, faults, "If the change is meant, `load` takes `check_static=False`.")


def _refuse(file: Path, faults: list[str], advice: str) -> None:
    if faults:
        listed = [*faults[:5], f"and {len(faults) - 5} more"] if len(faults) > 5 else faults
        raise CheckpointError(
            "\n  ".join([f"{file} holds another tree than `like`:", *listed])
            + f"\nBuild `like` as the saved tree was built. {advice}"
        )


def _misfit(name: str, found: Type | None, template: Any) -> str | None:
    subject = f"`load` cannot fill the leaf `{name}` of `like`"
    is_typed = isinstance(template, Array | ShapeDtypeStruct)
    wanted = (template if is_typed else _array(template, subject)).type
    if found is None:
        return f"it lacks `{name}`, which is {wanted} in `like`"
    # Python's numbers have no width.
    is_number = not found.shape and found.dtype.kind in _KINDS_OF_NUMBERS.get(type(template), "")
    if found == wanted or is_number:
        return None
    return f"`{name}` is {found} in the file, and {wanted} in `like`"


def _restored(values: NumpyArray, weak: bool, template: Any) -> Any:
    if isinstance(template, np.ndarray | np.generic):
        return values if isinstance(template, np.ndarray) else values[()]
    if isinstance(template, int | float | complex):
        return values.item()
    return placed(values, weak, getattr(template, "placement", None))


def _truncation(file: Path) -> str | None:
    """Say where a file that the library refused is cut off, if that is what is wrong with it."""
    with file.open("rb") as stream:
        size, length = file.stat().st_size, int.from_bytes(stream.read(8), "little")
        header = stream.read(length) if length <= _MAX_HEADER_BYTES else None
    if size <= 8 or (header and header.startswith(b"{") and len(header) < length):
        return f"is cut off after {size} bytes, in its header and before its first leaf"
    try:
        entries = json.loads(header or b"")
        spans = [(*entries[name]["data_offsets"], name) for name in entries if name != _METADATA]
        lost = sorted((8 + length + end, start, name) for start, end, name in spans)
        lost = [span for span in lost if span[0] > size]
        return f"is cut off after {size} of {lost[-1][0]} bytes, in the leaf `{lost[0][2]}`"
    except (ValueError, TypeError, LookupError, RecursionError):
        return None


# Static values as text. Files hold this text, so a change to its spelling would refuse them.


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
    """Yield the path and the text of each static value of this node, but not of its children."""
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
    """Yield a value's text, or a dataclass's field by field, so that it may gain a field later."""
    if (fields := compared_fields(value)) is not None:
        for name, item in fields.items():
            yield from _described(_joined(path, name), item)
    else:
        yield path, _text(value)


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
    return name_of(value) if (fields := compared_fields(value)) is None else _text(fields)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[:_LONGEST_TEXT]}... with the checksum {zlib.crc32(ascii(text).encode()):08x}"
