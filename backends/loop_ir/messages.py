"""Collectives as messages: the arrays of each dtype lie end to end in one."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from tracer.core.devices import backend
from tracer.core.dtypes import UINT8, DType
from tracer.core.graph import NumpyArray, Type

from .steps import HostCall

Description = tuple[str, ...]
"""What a rank is doing: the call, and then each of its arrays. All ranks must have the same."""


@dataclass(frozen=True)
class Message:
    """`count` elements from each rank. As a callback's function, it has the host send them."""

    kind: str
    root: int
    dtype: DType
    count: int
    description: Description

    def __call__(self, values: NumpyArray) -> list[NumpyArray]:
        return [link().send(self, values)]


@dataclass(frozen=True)
class Failure:
    """The function of the callback that is told why native code could not send a message."""

    description: Description

    def __call__(self, status: NumpyArray) -> NoReturn:
        raise link().error(int(status), self.description)


@dataclass(eq=False, kw_only=True)
class Exchange(HostCall):
    """Sends the first of `arrays` and receives into the second, which may be the same, without
    Python. Its callback is a `Failure`."""

    message: Message


class Parcel(NamedTuple):
    message: Message
    starts: dict[int, int]
    """For the position of an operand, where its elements begin in the message."""


def link() -> Any:
    """To the other ranks. MPI is called by the host, whichever device the program runs on."""
    return backend("runtime", "mpi").Link.opened


def signal(*description: str) -> Message:
    """A message with nothing in it, which only waits for the others and checks what they do."""
    return Message("gather", 0, UINT8, 0, description)


@functools.lru_cache(maxsize=1024)
def fingerprint(description: Description) -> int:
    digest = hashlib.sha256(repr(description).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@functools.lru_cache(maxsize=1024)
def parcels(primitive: str, operands: Sequence[Type], call: Any) -> list[Parcel]:
    """A collective's messages, of which there is at least one. Empty arrays are in none."""
    title = call.title + ", again for a derivative or a Python value" * (primitive != "collective")
    arrays = (f"`{name}` as {type}" for name, type in zip(call.names, operands, strict=True))
    description = (title, *arrays)
    starts: dict[DType, dict[int, int]] = defaultdict(dict)
    counts: dict[DType, int] = defaultdict(int)
    for position, type in enumerate(operands):
        if type.size:
            starts[type.dtype][position] = counts[type.dtype]
            counts[type.dtype] += type.size
    found = [
        Parcel(Message(call.kind, call.root, dtype, count, description), starts[dtype])
        for dtype, count in counts.items()
    ]
    return found or [Parcel(signal(*description), {})]
