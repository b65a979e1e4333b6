"""Routines on lines: sorting by NumPy's vectorised functions, and stream compaction."""

import ctypes
import functools
import math

from tracer.core.dtypes import BOOL, INT32, INT64, DType
from tracer.core.graph import Type

from ...codegen.kernel_ir import Module, Value
from ...loop_ir.steps import Job
from ...runtime.python_objects import numpy_function
from ...runtime.routine import WORD, Routine
from ..runtime import jobs

# Places in NumPy's table of C functions, and in a dtype's `PyArray_ArrFuncs`. Both are in its ABI.
_GET_ARR_FUNCS = 365
_COMPARE, _QUICKSORT = 25, 33
_BLOCK = 16  # bools that compaction tests at once


def sort_job(x: Type, indices: bool) -> Job:
    assert not indices, "Indices are found by sorting values that hold them."
    *lines, length = x.shape
    work = length * math.log2(length) * x.dtype.itemsize / 4
    return Job(*_routine(x.dtype), math.prod(lines), (length,), 0, work)


def _functions_of(dtype: DType) -> tuple[int | None, int]:
    """Return the addresses of a dtype's sort, if NumPy still lists that, and of its comparison."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object)
    functions = prototype(numpy_function(_GET_ARR_FUNCS))(dtype)
    return functions[_QUICKSORT], functions[_COMPARE]


@functools.cache
def _routine(dtype: DType) -> tuple[str, int]:
    name, (quicksort, compare) = f"tracer_sort_{dtype}", _functions_of(dtype)
    k = Routine(Module(), name, jobs.PARAMETERS, exported=True)
    with jobs.each_item(k, 1, 2) as (length, source, result, _):
        k.call("memcpy", result, source, length * dtype.itemsize)
        with k.when(_count_in_order(k, dtype, source, length) < length):
            if quicksort:
                k.call("numpy_sort", result, length, 0, result=INT32)
            else:
                k.call("qsort", result, length, dtype.itemsize, k.symbol("numpy_sort"))
            if dtype.kind == "f":
                _restore_zeros(k, dtype, source, result, length)
    return name, k.compile({"numpy_sort": quicksort or compare})


def _count_in_order(k: Routine, dtype: DType, line: Value, length: Value) -> Value:
    """Return the length of the line's first run, which is all of it if it is sorted already."""
    count = k.variable(1)
    with k.forever():
        k.leave_if(count.get().equals(length))
        a, b = (k.load(k.offset(line, count.get() - i, dtype.itemsize), dtype) for i in (1, 0))
        k.leave_if(~(a <= b))
        count.set(count.get() + 1)
    return count.get()


def _restore_zeros(k: Routine, dtype: DType, source: Value, result: Value, length: Value) -> None:
    """Put -0.0 and 0.0 back in their first order: only they show whether a sort is stable."""

    def at(line: Value, index: Value) -> Value:
        return k.offset(line, index, dtype.itemsize)

    place, end = k.variable(0), k.variable(length - 1)
    with k.forever():
        k.leave_if(place.get().equals(end.get()))
        middle = (place.get() + end.get()) >> 1
        is_negative = k.load(at(result, middle), dtype) < 0
        place.set(k.select(is_negative, middle + 1, place.get()))
        end.set(k.select(is_negative, end.get(), middle))
    with k.when(k.load(at(result, place.get()), dtype).equals(0)), k.loop(length) as index:
        value = k.load(at(source, index), dtype)
        with k.when(value.equals(0)):
            k.store(at(result, place.get()), value)
            place.set(place.get() + 1)


def true_places_job(mask: Type, size: int) -> Job:
    *lines, length = mask.shape
    return Job(*_compaction(), math.prod(lines), (length, size), 0, length + size)


@functools.cache
def _compaction() -> tuple[str, int]:
    """Compile the routine that lists the places where lines of bools are true."""
    k = Routine(Module(), "tracer_true_places", jobs.PARAMETERS, exported=True)
    with jobs.each_item(k, 2, 3) as (length, size, mask, places, count, _):
        found = k.variable(0)

        def visit(place: Value) -> None:
            """Note a place without a branch: a false element's is overwritten by the next."""
            k.put(places, found.get(), place)
            found.set(found.get() + k.convert(k.load(k.offset(mask, place), BOOL), INT64))

        def visit_while_there_is_room(first: Value, number: Value | int) -> None:
            with k.loop(number) as step, k.when(found.get() < size):
                visit(first + step)

        with k.loop(length / _BLOCK) as block:
            first = block * _BLOCK
            with k.when(k.any(k.load(k.offset(mask, first), BOOL, _BLOCK))):
                with k.when(found.get() + _BLOCK <= size):
                    for step in range(_BLOCK):
                        visit(first + step)
                with k.otherwise():
                    k.leave_if(found.get().equals(size))
                    visit_while_there_is_room(first, _BLOCK)
        visit_while_there_is_room(length & -_BLOCK, length & (_BLOCK - 1))
        k.call("memset", k.field(places, found.get()), k.c_int(0), (size - found.get()) * WORD)
        k.put(count, 0, found.get())
    return k.function.name, k.compile({})
