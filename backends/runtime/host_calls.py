"""How a running program calls Python: `tracer_host_call` and `tracer_poll`.

Both give zero, or else leave an exception pending, and the program must then return at once.

A thread that works for a call without the GIL keeps that call's state in thread-specific storage.
So any code can poll, on any thread, without being passed the state.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray, Type

from ..codegen.kernel_ir import POINTER, Value
from ..loop_ir.steps import Callback
from .python_objects import ObjectRoutine
from .routine import WORD, NativeFunction, Pointer, Routine, Word, c_api, nanoseconds, static_words

# A call's state. The thread's state is null while the call holds the GIL. The call is interrupted
# once a signal handler has raised, and it is committed once it may have overwritten an argument.
# A foreign call comes from outside Python. Its callbacks are C functions, which may give a message.
_THREAD_STATE, _NEXT_POLL, IS_INTERRUPTED, IS_COMMITTED, IS_FOREIGN, MESSAGE = range(6)
_STATE_WORDS = 6
# Taking the GIL from a busy thread costs Python's switch interval of 5 ms: a twentieth of this.
_POLL_NANOSECONDS = 100_000_000


def imports() -> dict[str, int]:
    key = c_api("PyThread_tss_alloc", ctypes.c_void_p)()
    if not key or ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(key)):
        raise MemoryError("The system has no thread-specific storage left for tracer.")
    main_thread = static_words(1).view(np.uint64)
    main_thread.fill(threading.main_thread().ident)
    os.register_at_fork(after_in_child=lambda: main_thread.fill(threading.get_ident()))
    return {"current_call": key, "main_thread": main_thread.ctypes.data}


def current_call(k: Routine) -> Value:
    """Load the state of the call that this thread works for, which is null if it holds the GIL."""
    return k.call("PyThread_tss_get", k.symbol("current_call"), result=POINTER)


def set_current_call(k: Routine, state: Value) -> None:
    k.call("PyThread_tss_set", k.symbol("current_call"), state, result=INT32)


def new_state(k: Routine) -> Value:
    state = k.allocate(_STATE_WORDS * WORD)
    for field in range(_STATE_WORDS):
        k.put(state, field, 0)
    return state


@contextmanager
def call_state(k: ObjectRoutine, releases_gil: Value) -> Iterator[Value]:
    """Yield the state for a program that runs in this block. Afterwards the GIL is held again."""
    state = new_state(k)
    with k.when(releases_gil):
        _release_gil(k, state)
    yield state
    _hold_gil(k, state)


def entry(callback: Callback) -> Callable[[int], None]:
    """Return what `tracer_host_call` calls, with the address of the arrays' addresses."""
    function, first_result = callback.function, len(callback.operands)
    table = ctypes.c_int64 * (first_result + len(callback.results))
    operands = [*enumerate(map(_viewer, callback.operands))]
    results = [*enumerate(map(_viewer, callback.results), first_result)]

    def call(arrays: int) -> None:
        # No view gets a name, since a traceback would keep it beyond the life of its memory.
        addresses = table.from_address(arrays)
        values = function(*[view(addresses[i]).copy() for i, view in operands])
        if results:
            for (i, view), value in zip(results, values, strict=True):
                view(addresses[i])[...] = value

    return call


def _viewer(type: Type) -> Callable[[int], NumpyArray]:
    shape, dtype = type
    memory: Callable[[int], Any] = (ctypes.c_char * type.nbytes).from_address
    return lambda address: np.ndarray(shape, dtype, memory(address))


def _release_gil(k: ObjectRoutine, state: Value) -> None:
    k.put(state, _THREAD_STATE, k.new("PyEval_SaveThread"))
    set_current_call(k, state)


def _hold_gil(k: ObjectRoutine, state: Value) -> Value:
    """Take the GIL, and return whether it had been released."""
    thread = k.pointer(state, _THREAD_STATE)
    with k.when(thread.differs(0)):
        set_current_call(k, k.null())
        k.call("PyEval_RestoreThread", thread)
        k.put(state, _THREAD_STATE, 0)
    return thread.differs(0)


@NativeFunction
def tracer_host_call(k: ObjectRoutine, state: Pointer, function: Pointer, arrays: Pointer) -> Word:
    with k.when(k.word(state, IS_FOREIGN).differs(0)):
        k.put(state, MESSAGE, k.call(function, arrays, result=POINTER))
        k.finish(k.word(state, MESSAGE))
    was_released = _hold_gil(k, state)
    address = k.new("PyLong_FromVoidPtr", arrays)
    k.finish_if(address.equals(0), 1)
    result = k.new("PyObject_CallOneArg", function, address)
    k.release(address)
    k.finish_if(result.equals(0), 1)
    k.release(result)
    with k.when(was_released):
        _release_gil(k, state)
    return k.constant(0)


@NativeFunction
def tracer_poll(k: ObjectRoutine) -> Word:
    """Tell whether the call is interrupted. Now and then the main thread runs signal handlers."""
    state = current_call(k)
    k.finish_if(state.equals(0), 0)
    flag = k.field(state, IS_INTERRUPTED)
    k.finish_if(k.atomic("load", flag).differs(0), 1)
    thread = k.call("PyThread_get_thread_ident", result=INT64)
    k.finish_if(thread.differs(k.word(k.symbol("main_thread"))), 0)
    due = k.word(state, _NEXT_POLL)
    k.finish_if(nanoseconds(k) < due, 0)
    with k.when(due.differs(0)):
        _hold_gil(k, state)
        k.atomic("store", flag, k.convert(k.call("PyErr_CheckSignals", result=INT32) < 0, INT64))
        _release_gil(k, state)
    k.put(state, _NEXT_POLL, nanoseconds(k) + _POLL_NANOSECONDS)
    return k.word(flag)
