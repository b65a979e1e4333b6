"""Finding a graph's compiled program on disk, before anything has been done to the graph.

An entry holds plain data. Where the program has one of the graph's arrays or callbacks, the entry
holds only its place in the graph, and is given the one that the present graph has there.
"""

import dataclasses
import hashlib
import marshal
import os
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from tracer.core.context import allows_tf32
from tracer.core.dtypes import DEFAULT_FLOAT
from tracer.core.graph import Graph, Node, NumpyArray, Type
from tracer.eager.fingerprint import structure

from ..loop_ir.messages import Failure, Message
from ..loop_ir.steps import Callback, Complaint, Evaluation
from . import disk_cache

Made = TypeVar("Made")

_ATOMS = (NoneType, bool, int, str, bytes)
_CALLED_PARAMETERS = ("callback", "fault")
"""A program only calls the values of these parameters, so they have no bearing on its code."""
_RECORDS = (Callback, Complaint, Evaluation, Failure, Message, Type)
# Every other variable of ours is in the key, so that a new one cannot be forgotten.
_IDLE_SETTINGS = (
    "TRACER_BACKEND",
    "TRACER_CACHE_",
    "TRACER_MPI",
    "TRACER_NUM_THREADS",
    "TRACER_TEST_",
)


class _UnknownObjectError(Exception):
    """Another process could not be told what this is, so the program is not kept."""


def remembered(
    graph: Graph, options: object, make: Callable[[], Made], records: Sequence[type]
) -> Made:
    """Return what `make` gives, or once gave for an equal graph and `options`.

    That is plain data, in containers and in the named tuples and dataclasses of `records`.
    """
    key, fingerprint = None, PortableFingerprint()
    if disk_cache.is_on():
        with suppress(_UnknownObjectError):
            key = disk_cache.key_of(
                fingerprint.of_graph(graph), options, _settings(), _arithmetic()
            )
    if key is None:
        return make()
    codec = _Codec(fingerprint.live, [*_RECORDS, *records])
    if (entry := disk_cache.read(key)) is not None:
        found: Made = codec.decode(marshal.loads(entry))
        return found
    made = make()
    with suppress(_UnknownObjectError):
        disk_cache.write(key, marshal.dumps(codec.encode(made)))
    return made


def _settings() -> object:
    names = [x for x in os.environ if x.startswith("TRACER_") and not x.startswith(_IDLE_SETTINGS)]
    return [(name, os.environ[name]) for name in sorted(names)], DEFAULT_FLOAT, allows_tf32()


def _arithmetic() -> object:
    """Return what else bears on a folded constant: NumPy's instructions, and flushed denormals."""
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    return features, sys.float_info.min / 2 > 0


class PortableFingerprint:
    """Spells a graph's fingerprint as text that means the same in any process."""

    def __init__(self) -> None:
        self.live: list[Any] = []
        """The arrays and callbacks that have been met, each once."""
        self._texts: dict[int, str] = {}
        self._graphs: dict[Graph, str] = {}
        self._equals: dict[Hashable, int] = {}

    def of_graph(self, graph: Graph) -> str:
        if graph not in self._graphs:
            if not all(node.primitive.is_built_in for node in graph.nodes):
                raise _UnknownObjectError
            text = repr(structure(graph, self._of_parameters))
            self._graphs[graph] = hashlib.sha256(text.encode()).hexdigest()
        return self._graphs[graph]

    def _of_parameters(self, node: Node) -> str:
        if node.primitive.body:  # The rest are rules for derivatives, which have all been taken.
            return self.of_graph(node.primitive.body(**node.params))
        return "".join(
            f" {name}={self._of_live(value) if name in _CALLED_PARAMETERS else self._of(value)}"
            for name, value in node.params.items()
        )

    def _of(self, value: Any) -> str:
        kind = type(value)
        if kind in _ATOMS:
            return repr(value)
        if isinstance(value, tuple):
            return f"{kind.__name__}({','.join(map(self._of, value))})"
        if isinstance(value, np.dtype):
            return value.str
        if kind is Graph:
            return self.of_graph(value)
        if kind is np.ndarray:
            return self._of_live(value)
        if kind is float:  # Its `repr` would not tell one NaN from another.
            return f"float({struct.pack('d', value).hex()})"
        if isinstance(value, np.generic):
            return f"{value.dtype.str}({value.tobytes().hex()})"
        raise _UnknownObjectError

    def _of_live(self, value: Any) -> str:
        if id(value) not in self._texts:
            place = len(self.live)
            if isinstance(value, np.ndarray):
                contents = _of_array(value)
            else:  # Calls of equal callbacks may be merged.
                contents = f"like {self._equals.setdefault(value, place)}"
            self._texts[id(value)] = f"#{place} {contents}"
            self.live.append(value)
        return self._texts[id(value)]


def _of_array(value: NumpyArray) -> str:
    """Spell an array. Even a large one's values bear on the code, as indices in range do.

    Its strides set the order in which NumPy adds it up, if that is folded.
    """
    digest = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
    return f"{value.dtype.str}{value.shape}{value.strides}{digest}"


def _fields_of(record: Any) -> dict[str, Any]:
    """Return the fields of a named tuple, or those of a dataclass that are not their defaults."""
    if hasattr(record, "_asdict"):
        return dict(record._asdict())
    pairs = [(field, getattr(record, field.name)) for field in dataclasses.fields(record)]
    return {field.name: value for field, value in pairs if value is not field.default}


class _Codec:
    """Converts a program to and from what `marshal` takes, where a tuple begins with its kind."""

    def __init__(self, live: Sequence[Any], records: Sequence[type]) -> None:
        self.live, self.records = live, records

    def encode(self, made: Any) -> Any:
        places = {id(value): place for place, value in enumerate(self.live)}

        def encode(value: Any) -> Any:
            kind = type(value)
            if kind in _ATOMS or kind is float:
                return value
            if id(value) in places:
                return "live", places[id(value)]
            if kind is list:
                return [*map(encode, value)]
            if kind is dict:
                return "dict", *map(encode, value.items())
            if kind is tuple:
                return "tuple", *map(encode, value)
            if kind in self.records:
                return self.records.index(kind), encode(_fields_of(value))
            if isinstance(value, np.dtype):
                return "dtype", value.name
            if kind is np.ndarray:
                return "array", value.dtype.name, [*value.shape], value.tobytes()
            raise _UnknownObjectError

        return encode(made)

    def decode(self, data: Any) -> Any:
        match data:
            case list():
                return [*map(self.decode, data)]
            case ("live", place):
                value = self.live[place]
                is_array = isinstance(value, np.ndarray)
                return np.require(value, requirements=["C", "A"]) if is_array else value
            case ("dict", *items):
                return dict(map(self.decode, items))
            case ("tuple", *items):
                return tuple(map(self.decode, items))
            case (int(number), fields):
                return self.records[number](**self.decode(fields))
            case ("dtype", name):
                return np.dtype(name)
            case ("array", name, shape, contents):
                return np.frombuffer(contents, name).reshape(shape).copy()
        return data
