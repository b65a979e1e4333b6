"""A compiled program, and the runtime library that all programs share."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from tracer.core.graph import NumpyArray, Type
from tracer.core.process import once

from ..loop_ir.steps import Callback
from . import dispatcher, host_calls, memory_pool, python_objects, thread_pool
from .native import Library
from .routine import Code, fixed_code

ENTRY = "program"


@dataclass(frozen=True, eq=False)
class Executable:
    """The function `int64 program(void **pointers, void *arena)` returns zero on success.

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
    """This maps a result to the donated input whose memory it may be given."""
    is_long: bool
    """A long call releases the GIL."""
    callbacks: Sequence[Callback] = ()

    @property
    def address(self) -> int:
        return self.library.address(ENTRY)


# The runtime library: the dispatcher, the two pools and the calls to the host

_FOR_PROGRAMS = (
    host_calls.tracer_host_call,
    host_calls.tracer_poll,
    thread_pool.tracer_parallel,
    thread_pool.tracer_parallel_polling,
)


@once
def start_compiling_runtime() -> None:
    """Have the runtime library compiled on another thread while the first program is planned."""
    if thread_pool.thread_count() > 1:
        _code().start()


@functools.cache
def runtime_address(name: str) -> int:
    return _library().address(name)


def runtime_symbols() -> dict[str, int]:
    """Return the addresses of the functions that a program may import."""
    return {function.name: runtime_address(function.name) for function in _FOR_PROGRAMS}


@once
def _code() -> Code:
    functions = [x.define for x in (*_FOR_PROGRAMS, thread_pool.run_task, dispatcher.dispatch)]
    return fixed_code("runtime", functions + [x.define for x in dispatcher.INSTRUCTIONS])


@once
def _library() -> Library:
    parts = python_objects, dispatcher, memory_pool, thread_pool, host_calls
    return _code().load({name: at for part in parts for name, at in part.imports().items()})
