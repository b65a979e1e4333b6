"""Jobs: native routines that work through a batch, in a program or at once.

A routine is a task of the pool. Its context is a table of words: those named below, then the job's
sizes, and then for each array its address and the bytes of one item.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tracer.core.dtypes import INT64, UINT8
from tracer.core.graph import NumpyArray

from ...codegen.kernel_ir import POINTER, Value
from ...loop_ir.steps import Job
from ...passes.plan_memory import aligned
from ...runtime import thread_pool
from ...runtime.executable import runtime_address
from ...runtime.python_objects import DATA
from ...runtime.routine import WORD, Routine
from ..codegen.functions import LONG_WORK
from ..cost_model import CostModel

PARAMETERS = (POINTER, INT64, INT64)
"""A routine takes the context, the chunk and the thread."""

_ITEMS, _CHUNKS, _WORKSPACE, _WORKSPACE_BYTES, _SIZES = range(5)
_MOST_CHUNKS = 64
_WORK_IN_A_CHUNK = 4 * CostModel.fork

Address = TypeVar("Address", int, Value)


def most_chunks(work: float) -> int:
    """Very long work takes more chunks than threads need, since signals are seen between them."""
    return max(_MOST_CHUNKS, int(work / LONG_WORK * 4))


def chunks_of(job: Job) -> int:
    work = job.items * job.work
    return max(1, min(job.items, most_chunks(work), int(work / _WORK_IN_A_CHUNK)))


def is_long(job: Job) -> bool:
    return job.items * job.work > LONG_WORK


def workspace_bytes(job: Job) -> int:
    """Return the size of the workspaces of all the threads that can have a share in a job."""
    return aligned(job.workspace) * min(chunks_of(job), thread_pool.thread_count())


def context_of(
    job: Job, workspace: Address, arrays: Sequence[tuple[Address, int]]
) -> list[Address | int]:
    """Return a job's context, given the address and the bytes of each operand and result."""
    words: list[Address | int] = [job.items, chunks_of(job), workspace, aligned(job.workspace)]
    words += job.sizes
    for address, nbytes in arrays:
        words += [address, nbytes // max(job.items, 1)]
    return words


@contextmanager
def each_item(k: Routine, sizes: int, arrays: int) -> Iterator[list[Value]]:
    """Loop over items. Yield the sizes, the item's part of each array, and the workspace."""
    with each_run(k, sizes, arrays, 1) as (given, parts, _, workspace):
        yield [*given, *[start for start, _ in parts], workspace]


@contextmanager
def each_run(
    k: Routine, sizes: int, arrays: int, length: int
) -> Iterator[tuple[list[Value], list[tuple[Value, Value]], Value, Value]]:
    """Loop over runs of `length` items. Yield the sizes, the address and the bytes of the
    first item's part of each array, how many items are left, and the workspace."""
    context, chunk, thread = k.parameters
    items, chunks = k.word(context, _ITEMS), k.word(context, _CHUNKS)
    runs = (items + (length - 1)) / length
    first, end = chunk * runs / chunks, (chunk + 1) * runs / chunks
    workspace = k.offset(k.pointer(context, _WORKSPACE), thread * k.word(context, _WORKSPACE_BYTES))
    given = [k.word(context, _SIZES + number) for number in range(sizes)]
    fields = range(_SIZES + sizes, _SIZES + sizes + 2 * arrays, 2)
    places = [(k.pointer(context, field), k.word(context, field + 1)) for field in fields]
    with k.loop(end - first) as run:
        item = (first + run) * length
        parts = [(k.offset(start, item * nbytes), nbytes) for start, nbytes in places]
        yield given, parts, items - item, workspace


@functools.cache
def _function(address: int, prototype: Any = ctypes.CFUNCTYPE) -> Any:
    """Wrap a function of three words, which by default runs without the GIL."""
    return prototype(None, *[ctypes.c_void_p] * 3)(address)


def run_job(job: Job, operands: Sequence[NumpyArray], results: Sequence[NumpyArray]) -> None:
    """Fill `results`, which are C-contiguous."""
    plain = [x if x.flags.carray else np.require(x, None, ["C", "A"]) for x in operands]
    workspace = np.empty(workspace_bytes(job), UINT8)
    arrays = [(_address(x), x.nbytes) for x in (*plain, *results)]
    words = context_of(job, _address(workspace), arrays)
    context = (ctypes.c_int64 * len(words))(*words)
    if words[_CHUNKS] == 1 and not is_long(job):
        _function(job.address)(context, 0, 0)
    else:
        run_task = _function(runtime_address(thread_pool.run_task.name), ctypes.PYFUNCTYPE)
        run_task(job.address, context, words[_CHUNKS])


def _address(x: NumpyArray) -> int:
    """Return `x.ctypes.data` in a fifth of the time."""
    return ctypes.c_int64.from_address(id(x) + DATA * WORD).value
