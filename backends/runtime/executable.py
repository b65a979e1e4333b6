"""A compiled program, as the compiler hands it to the runtime."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracer.core.graph import NumpyArray, Type

from ..loop_ir.steps import Callback
from .native import Library

ENTRY = "program"


@dataclass(frozen=True, eq=False)
class Executable:
    """`int64 program(void **pointers, void *arena)`, which returns zero on success.

    `pointers` holds the addresses of the inputs, the results and the constants, then an entry for
    each callback, and last the call's state. The arrays are C-contiguous, and the program writes
    only to the results. The arena is aligned to 64 bytes, and holds `arena_bytes` and then
    `scratch_bytes` for each thread of the pool.

    The program shares out work by calling `tracer_parallel(task, context, chunks)`, which runs
    `task(context, chunk, thread)` once for every chunk; the calling thread is number 0.

    Outside tasks it may call `tracer_host_call(state, entry, arrays)`, with the addresses of a
    callback's operands and results. A long program calls `tracer_poll()` on every thread about
    once in a millisecond. If either gives nonzero it has raised, and the program returns that
    status. So that a failure loses nothing, no reused input is written before the last host call
    or loop. Before it writes one, the program marks the call's state as committed.
    """

    library: Library
    inputs: Sequence[Type]
    results: Sequence[Type]
    constants: Sequence[NumpyArray]
    arena_bytes: int
    scratch_bytes: int
    reusable: dict[int, int]
    """For a result, the donated input whose memory it may be given instead of fresh memory."""
    is_long: bool
    """Whether a call takes long enough to be worth releasing the GIL."""
    callbacks: Sequence[Callback] = ()

    @property
    def address(self) -> int:
        return self.library.address(ENTRY)
