"""Sorting lines with NumPy's own vectorised functions, which are called without Python."""

import ctypes
import functools
import math

import numpy as np

from tracer.core.dtypes import INT32, DType
from tracer.core.graph import Type

from ...codegen.kernel_ir import Module, Value
from ...loop_ir.steps import Job
from ...runtime.routine import Routine, load_for_ever
from ..runtime import jobs

# Places in NumPy's table of C functions, and in a dtype's `PyArray_ArrFuncs`. Both are in its ABI.
_GET_ARR_FUNCS = 365
_COMPARE, _QUICKSORT = 25, 33
_TABLE = ctypes.POINTER(ctypes.c_void_p)


def sort_job(x: Type, indices: bool) -> Job:
    assert not indices, "Indices are found by sorting values that hold them."
    *lines, length = x.shape
    work = length * math.log2(length) * x.dtype.itemsize / 4
    return Job(*_routine(x.dtype), math.prod(lines), (length,), 0, work)


def _functions_of(dtype: DType) -> tuple[int | None, int]:
    """The addresses of its sort, if NumPy still lists that, and of its comparison."""
    unwrap = ctypes.PYFUNCTYPE(_TABLE, ctypes.py_object, ctypes.c_char_p)
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    api = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    functions = ctypes.PYFUNCTYPE(_TABLE, ctypes.py_object)(api[_GET_ARR_FUNCS])(dtype)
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
    library = load_for_ever(k.module, {"numpy_sort": quicksort or compare}, effort=2)
    return name, library.address(name)


def _count_in_order(k: Routine, dtype: DType, line: Value, length: Value) -> Value:
    """The length of the line's first run, which is the whole line if it is sorted already."""
    count = k.variable(1)
    with k.forever():
        k.leave_if(count.get().equals(length))
        a, b = (k.load(k.offset(line, count.get() - i, dtype.itemsize), dtype) for i in (1, 0))
        k.leave_if(~(a <= b))
        count.set(count.get() + 1)
    return count.get()


def _restore_zeros(k: Routine, dtype: DType, source: Value, result: Value, length: Value) -> None:
    """-0.0 and 0.0 are the only equal values that show whether a sort is stable."""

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
