"""How a running program calls Python: `tracer_host_call` and `tracer_poll`.

Both give zero, or else leave an exception pending, and the program must then return at once.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracer.core.dtypes import INT32, INT64
from tracer.core.graph import NumpyArray, Type

from ...kernel import POINTER, Module, Value
from ...steps import Callback
from .objects import ObjectRoutine
from .routine import WORD

# A call's state. The thread's state is null while the call holds the GIL.
_THREAD_STATE, _NEXT_POLL = range(2)
_STATE_WORDS = 2
# Taking the GIL from a busy thread costs Python's switch interval of 5 ms: a twentieth of this.
_POLL_NANOSECONDS = 100_000_000


@contextmanager
def call_state(k: ObjectRoutine, releases_gil: Value) -> Iterator[Value]:
    """The state of the program that runs in this block, after which the GIL is held again."""
    state = k.allocate(_STATE_WORDS * WORD)
    k.put(state, _THREAD_STATE, 0)
    k.put(state, _NEXT_POLL, 0)
    with k.when(releases_gil):
        _release_gil(k, state)
    yield state
    _hold_gil(k, state)


def entry(callback: Callback) -> Callable[[int], None]:
    """What `tracer_host_call` calls, with the address of the arrays' addresses."""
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


def define(module: Module) -> None:
    _define_host_call(module)
    _define_poll(module)


def _release_gil(k: ObjectRoutine, state: Value) -> None:
    k.put(state, _THREAD_STATE, k.new("PyEval_SaveThread"))


def _hold_gil(k: ObjectRoutine, state: Value) -> Value:
    """Tells whether the GIL had been released."""
    thread = k.pointer(state, _THREAD_STATE)
    with k.when(thread.differs(0)):
        k.call("PyEval_RestoreThread", thread)
        k.put(state, _THREAD_STATE, 0)
    return thread.differs(0)


def _define_host_call(module: Module) -> None:
    k = ObjectRoutine(module, "tracer_host_call", [POINTER] * 3, INT64, exported=True)
    state, function, arrays = k.parameters
    was_released = _hold_gil(k, state)
    address = k.new("PyLong_FromVoidPtr", arrays)
    k.finish_if(address.equals(0), 1)
    result = k.new("PyObject_CallOneArg", function, address)
    k.release(address)
    k.finish_if(result.equals(0), 1)
    k.release(result)
    with k.when(was_released):
        _release_gil(k, state)
    k.finish(0)


def _define_poll(module: Module) -> None:
    """Run signal handlers now and then. A call that polls is a long one, so it gives up the GIL."""
    k = ObjectRoutine(module, "tracer_poll", [POINTER], INT64, exported=True)
    (state,) = k.parameters
    now, due = k.nanoseconds(), k.word(state, _NEXT_POLL)
    is_released = k.pointer(state, _THREAD_STATE).differs(0)
    k.finish_if(is_released & (now < due), 0)
    with k.when(~is_released | due.differs(0)):
        _hold_gil(k, state)
        k.finish_if(k.call("PyErr_CheckSignals", result=INT32).differs(0), 1)
        _release_gil(k, state)
    k.put(state, _NEXT_POLL, k.nanoseconds() + _POLL_NANOSECONDS)
    k.finish(0)
