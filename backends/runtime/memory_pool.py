"""The pool of blocks for results and arenas, which the GIL protects.

The block freed last is used first, so a training loop neither faults pages nor leaves the cache.
Sizes are known when a program is loaded, and so is the free list that each block comes from.
"""

import mmap
import os

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray
from tracer.core.process import once

from ..codegen.host import CACHE_LINE
from ..codegen.kernel_ir import POINTER, Value
from .python_objects import BASE, FLAGS, OWNS_DATA, REFERENCES, ObjectRoutine
from .routine import WORD, NativeFunction, Pointer, static_words

SMALLEST_POOLED = 1024
"""NumPy keeps its own cache of smaller buffers."""
_SMALLEST_ON_HUGE_PAGES = 4 << 20  # as in NumPy
_MOST_IDLE_BYTES = 1 << 30

# Four sizes to each doubling, up to what no machine can give.
_SIZE_CLASSES = 240
_LARGEST = 1 << 62
# The pool's record. One for each size class follows it.
_IDLE_BYTES, _LIMIT = range(2)
_FIRST_FREE, _BYTES = range(2)
_RECORD_WORDS = 2
# A block's header, which lies just before it.
_NEXT_FREE, _SIZE_CLASS, _ALLOCATION = range(-3, 0)


@once
def _records() -> NumpyArray:
    records = static_words((1 + _SIZE_CLASSES) * _RECORD_WORDS).reshape(-1, _RECORD_WORDS)
    records[0, _LIMIT] = min(_MOST_IDLE_BYTES, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 16)
    return records


def imports() -> dict[str, int]:
    return {"blocks": _records().ctypes.data}


def idle_bytes() -> int:
    """Return how much freed memory the pool holds."""
    return int(_records()[0, _IDLE_BYTES])


def size_class(nbytes: int) -> int:
    """Return the address of the free list whose blocks hold `nbytes`."""
    last = min(max(nbytes, CACHE_LINE), _LARGEST) - 1
    shift = last.bit_length() - 3
    quarters = (last >> shift) + 1
    record = _records()[shift * 4 + quarters - 4]
    record[_BYTES] = quarters << shift
    return int(record.ctypes.data)


def _capsule_name(k: ObjectRoutine) -> Value:
    return k.table("capsule_name", np.frombuffer(b"tracer.block\0", np.uint8))


def new_capsule(k: ObjectRoutine, block: Value) -> Value:
    """Make an object that gives `block` back when it dies."""
    return k.new("PyCapsule_New", block, _capsule_name(k), free_capsule.address(k))


def is_sole_owner(k: ObjectRoutine, array: Value) -> Value:
    """Tell whether every way to the memory of `array` leads through that object."""
    base = k.pointer(array, BASE)
    sole = k.variable(base.equals(0) & (k.c_int_at(array, FLAGS) & OWNS_DATA).differs(0))
    with k.when(k.call("PyCapsule_IsValid", base, _capsule_name(k), result=INT32).differs(0)):
        sole.set(k.c_int_at(base, REFERENCES).equals(1))
    return sole.get()


@NativeFunction
def free_capsule(k: ObjectRoutine, capsule: Pointer) -> None:
    give_back_block(k, k.new("PyCapsule_GetPointer", capsule, _capsule_name(k)))


@NativeFunction
def take_block(k: ObjectRoutine, free_list: Pointer, message: Pointer) -> Pointer:
    """Return a block of a size class, or raise and return null if memory has run out."""
    pool, nbytes = k.symbol("blocks"), k.word(free_list, _BYTES)
    block = k.pointer(free_list, _FIRST_FREE)
    with k.when(block.differs(0)):
        k.put(free_list, _FIRST_FREE, k.pointer(block, _NEXT_FREE))
        k.put(pool, _IDLE_BYTES, k.word(pool, _IDLE_BYTES) - nbytes)
        k.finish(block)
    with k.loop(2):
        allocation = k.new("PyMem_RawMalloc", nbytes + 2 * CACHE_LINE)
        with k.when(allocation.differs(0)):
            block = _round_down(k, k.offset(allocation, 2 * CACHE_LINE), CACHE_LINE)
            if hasattr(mmap, "MADV_HUGEPAGE"):
                with k.when(nbytes >= _SMALLEST_ON_HUGE_PAGES):
                    page = _round_down(k, block, mmap.PAGESIZE)
                    k.call("madvise", page, nbytes, k.c_int(mmap.MADV_HUGEPAGE), result=INT32)
            k.put(block, _SIZE_CLASS, free_list)
            k.put(block, _ALLOCATION, allocation)
            k.finish(block)
        empty_pool(k)
    k.call("PyErr_SetObject", k.named(MemoryError), message)
    return k.null()


def _round_down(k: ObjectRoutine, address: Value, alignment: int) -> Value:
    return k.bitcast(k.bitcast(address, INT64) & -alignment, POINTER)


@NativeFunction
def give_back_block(k: ObjectRoutine, block: Pointer) -> None:
    pool, free_list = k.symbol("blocks"), k.pointer(block, _SIZE_CLASS)
    nbytes, limit = k.word(free_list, _BYTES), k.word(pool, _LIMIT)
    with k.when(nbytes > limit):
        k.call("PyMem_RawFree", k.pointer(block, _ALLOCATION))
        k.finish()
    with k.when(k.word(pool, _IDLE_BYTES) + nbytes > limit):
        empty_pool(k)  # Only the sizes that are still in use come back.
    k.put(block, _NEXT_FREE, k.pointer(free_list, _FIRST_FREE))
    k.put(free_list, _FIRST_FREE, block)
    k.put(pool, _IDLE_BYTES, k.word(pool, _IDLE_BYTES) + nbytes)


@NativeFunction
def empty_pool(k: ObjectRoutine) -> None:
    pool = k.symbol("blocks")
    with k.loop(_SIZE_CLASSES) as number:
        free_list = k.offset(pool, number + 1, _RECORD_WORDS * WORD)
        with k.forever():
            block = k.pointer(free_list, _FIRST_FREE)
            k.leave_if(block.equals(0))
            k.put(free_list, _FIRST_FREE, k.pointer(block, _NEXT_FREE))
            k.call("PyMem_RawFree", k.pointer(block, _ALLOCATION))
    k.put(pool, _IDLE_BYTES, 0)
