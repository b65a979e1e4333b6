"""Collectives as messages: the arrays of each dtype lie end to end in one."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol

from tracer.core.dtypes import UINT8, DType
from tracer.core.graph import NumpyArray, Type
from tracer.distributed.primitive import Call

from .steps import HostCall

Description = tuple[str, ...]
"""This names a rank's call, and then each of its arrays. All ranks must have the same."""


@dataclass(frozen=True)
class Message:
    """Each rank sends `count` elements. As a callback's function, a message is sent by the host."""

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
    """Native code sends the first of `arrays` and receives into the second, which may be the
    same. The callback is a `Failure`."""

    message: Message


class Parcel(NamedTuple):
    message: Message
    starts: dict[int, int]
    """This maps an operand's position to where its elements begin in the message."""


class Transport(Protocol):
    """Programs need this much of the link to the other ranks, which `runtime/mpi.py` opens."""

    symbols: dict[str, int]

    def send(self, message: Message, values: NumpyArray) -> NumpyArray: ...
    def exchange(self, message: Message, source: int, target: int) -> None: ...
    def sends_from_gpu(self, message: Message) -> bool: ...
    def error(self, status: int, description: Description) -> Exception: ...


LINKS: list[Transport] = []


def link() -> Transport:
    """Return the open link. The host calls MPI, whichever device a program runs on."""
    return LINKS[-1]


def signal(*description: str) -> Message:
    """Return an empty message, which only waits for the others and checks what they do."""
    return Message("gather", 0, UINT8, 0, description)


@functools.lru_cache(maxsize=1024)
def fingerprint(description: Description) -> int:
    digest = hashlib.sha256(repr(description).encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


@functools.lru_cache(maxsize=1024)
def parcels(operands: Sequence[Type], call: Call, again: bool) -> list[Parcel]:
    """Return a collective's messages, of which there is at least one. Empty arrays are in none."""
    title = call.title + ", again for a derivative or a Python value" * again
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
