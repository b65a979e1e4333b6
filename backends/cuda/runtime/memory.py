"""A GPU's memory, in blocks that are kept for reuse.

All work is on one stream, so a block may be given out again as soon as the host has dropped it.
PyCUDA's own pool does not serve: it aborts the process if a block dies where no context is current.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tracer.core.graph import Type

from ...passes import plan_memory
from ..target import VECTOR_BYTES
from .driver import cuda

if TYPE_CHECKING:
    from .gpu import Gpu

Result = TypeVar("Result")

aligned = functools.partial(plan_memory.aligned, step=VECTOR_BYTES)

_CLASS_BITS = 5
"""The leading bits that tell sizes apart, so that at most a sixteenth of a block is wasted."""
_MOST_LENT, _LARGE_SHARE = 16, 1 / 256
"""Lent blocks are taken back, at the cost of a wait, when they are many or a request is large."""


class Form(NamedTuple):
    gpu: Gpu
    type: Type


form_of = functools.lru_cache(4096)(Form)
"""Equal forms are then mostly one object, which the dispatcher recognises at once."""


class Buffer:
    """The memory of one array.

    Its `__del__` is a slot that holds a builtin. That runs on any thread, needs no context, and
    cannot swallow a Ctrl-C as a finaliser written in Python would.
    """

    __slots__ = ("__del__", "address", "base", "form")

    address: int
    form: Form
    base: Buffer
    """Set in a view."""
    __del__: Callable[[], Any]

    def view(self, type: Type) -> Buffer:
        view = unowned(self.address, form_of(self.form.gpu, type))
        view.base = getattr(self, "base", self)
        return view


class SharedBuffer(Buffer):
    """A buffer whose memory may be seen by other ways, and so is never overwritten by a result."""

    __slots__ = ()


def unowned(address: int, form: Form) -> Buffer:
    buffer = SharedBuffer()
    buffer.address, buffer.form = address, form
    return buffer


Request = tuple[Form, list[int]]
"""What a buffer is to hold, and the addresses of the idle blocks that fit it."""


def _size_class(nbytes: int) -> int:
    nbytes = aligned(max(nbytes, 1))
    return aligned(nbytes, step=1 << (nbytes.bit_length() - _CLASS_BITS))


class Memory:
    """A caching allocator. Its methods are called within the GPU's context."""

    def __init__(self, gpu: Gpu, capacity: int) -> None:
        self.gpu = gpu
        self.capacity = capacity
        self.held_bytes = 0
        """Taken from the driver, whether in use or idle."""
        self._idle: dict[int, list[int]] = collections.defaultdict(list)
        self._allocations: dict[int, Any] = {}
        self._returns: dict[int, Callable[[], None]] = {}
        self._lent: list[Callable[[], None]] = []
        """The returns of blocks that another library's streams may still be using."""

    @property
    def idle_bytes(self) -> int:
        return sum(size * len(addresses) for size, addresses in self._idle.items())

    def request(self, type: Type) -> Request:
        return form_of(self.gpu, type), self._idle[_size_class(type.nbytes)]

    def take(self, requests: Sequence[Request]) -> list[Buffer]:
        buffers, returns = [], self._returns
        for form, idle in requests:
            address = idle.pop() if idle else self._refill(form.type, idle)
            buffer = Buffer()
            buffer.__del__ = returns[address]
            buffer.address = address
            buffer.form = form
            buffers.append(buffer)
        return buffers

    def new(self, type: Type) -> Buffer:
        return self.take([self.request(type)])[0]

    def lend(self, buffer: Buffer) -> None:
        """Note that another library can see this memory, and may use it after dropping it."""
        owner = getattr(buffer, "base", buffer)
        owner.__class__ = SharedBuffer
        owner.__del__ = functools.partial(self._lent.append, self._returns[owner.address])

    def retrying(self, attempt: Callable[[], Result], purpose: str) -> Result:
        """Return `attempt()`, with a second try after freeing all that can be spared."""
        try:
            return attempt()
        except cuda.MemoryError:
            self.gpu.uploads.clear()
            self.release()
        try:
            return attempt()
        except cuda.MemoryError:
            raise self._exhausted(purpose) from None

    def release(self) -> None:
        """Hand the idle blocks back to the driver."""
        self.gpu.wait()
        self._recall()
        for size, idle in list(self._idle.items()):
            while idle:
                address = idle.pop()
                del self._returns[address]
                self.held_bytes -= size
                self._allocations.pop(address).free()

    def _refill(self, type: Type, idle: list[int]) -> int:
        """Return the address of a block for `type`: a lent one taken back, or else a new one."""
        size = _size_class(type.nbytes)
        purpose = f"{type.nbytes:,} bytes for {type}"
        if size > self.capacity:
            raise self._exhausted(purpose)
        if len(self._lent) >= _MOST_LENT or size > self.capacity * _LARGE_SHARE:
            self._recall()
        if idle:
            return idle.pop()
        if self.held_bytes > self.capacity / 2 and self.idle_bytes > self.capacity / 2:
            self.release()  # for the sake of other libraries
        allocation = self.retrying(functools.partial(cuda.mem_alloc, size), purpose)
        address = int(allocation)
        self._allocations[address] = allocation
        self._returns[address] = functools.partial(idle.append, address)
        self.held_bytes += size
        return address

    def _recall(self) -> None:
        if count := len(self._lent):
            cuda.Context.synchronize()
            for _ in range(count):
                self._lent.pop(0)()

    def _exhausted(self, purpose: str) -> MemoryError:
        return MemoryError(
            f"Could not allocate {purpose} on {self.gpu.device}, which has {self.capacity:,} "
            f"bytes, of which tracer is using {self.held_bytes - self.idle_bytes:,}.\n"
            "Work on smaller batches, or drop arrays that are no longer needed."
        )
