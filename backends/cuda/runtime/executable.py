"""A compiled program, as the compiler hands it to the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tracer.core.dtypes import DType
from tracer.core.graph import NumpyArray, Type

from ...loop_ir.steps import Callback

STOPPED = -1
"""What the host puts in the first word of the fault record, to end any endless loop."""


class Launch(NamedTuple):
    """Of `THREADS` threads in each block. The kernel's one parameter is the table's address."""

    kernel: str
    blocks: int


class Scalar(NamedTuple):
    """A number in the arena, for which the host must wait."""

    offset: int
    dtype: DType


class Repeat(NamedTuple):
    turns: int
    body: Sequence[Command]


class While(NamedTuple):
    """Runs `test`, stops unless `goes_on` is then true, runs `body`, and starts again."""

    test: Sequence[Command]
    goes_on: Scalar
    body: Sequence[Command]


class Branch(NamedTuple):
    choice: Scalar
    bodies: Sequence[Sequence[Command]]


class HostCall(NamedTuple):
    callback: int
    offsets: Sequence[int]
    """Where its operands and then its results lie in the arena, each in row-major order."""


class Verify(NamedTuple):
    """Waits for the kernels so far, and raises if one has filled the fault record."""


Command: TypeAlias = Launch | Repeat | While | Branch | HostCall | Verify


@dataclass(frozen=True, eq=False)
class Executable:
    """Kernels find their memory in a table of 64-bit device addresses, so that one CUDA graph
    serves every call: the inputs, the results, the constants, the arena, and the fault record.

    Arrays are row-major, and aligned to `VECTOR_BYTES`. The memory of a result ends on a multiple
    of 4 bytes, since narrower elements are updated atomically by the word.

    The fault record is two int64 in mapped host memory, which are zero at first. A failed index
    check fills it with one more than the number of a callback, and with that callback's operand;
    the callback raises. A `Verify` follows each kernel that can fail or loop for ever, before any
    effect, and before any result overwrites a donated input.
    """

    ptx: str
    commands: Sequence[Command]
    inputs: Sequence[Type]
    results: Sequence[Type]
    constants: Sequence[NumpyArray]
    arena_bytes: int
    reusable: dict[int, int]
    """For a result, the donated input whose memory it may be given instead of fresh memory."""
    callbacks: Sequence[Callback]
