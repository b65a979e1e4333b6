"""Keeping SciPy's BLAS in step with our threads, and with forks.

OpenBLAS is held to one thread, so that its workers do not fight ours: they spin for up to a tenth
of a second after a call. It has one setting for the process, so the first routine to need one
thread saves the setting, and the last puts it back. Meanwhile other threads' calls of SciPy are
merely not shared out.

A fork waits until no thread is inside a call of the library. Otherwise the child could inherit a
locked mutex, and the call could wait for ever for workers, which OpenBLAS ends before a fork.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.core.dtypes import INT32, INT64
from tracer.core.locking import imported, once

from ...codegen.kernel_ir import Module, Value
from ...runtime.routine import Routine, load_for_ever, static_words

_LOCK, _HOLDERS, _SAVED, _CALLS = range(4)
# The word `_CALLS` counts the calls under way, less this for each fork that is under way.
_FORK = 1 << 32
_WAIT_MICROSECONDS = 100
# SciPy's wheels rename OpenBLAS's functions, and other builds do not.
_SPELLINGS = ("scipy_openblas_{}", "scipy_openblas_{}64_", "openblas_{}", "openblas_{}64_")


@contextmanager
def one_thread(k: Routine, imports: dict[str, int]) -> Iterator[None]:
    """The block's calls of OpenBLAS run on the calling thread. Another BLAS is left alone."""
    imports.update(_symbols())
    if "hold_blas" in imports:
        k.call("hold_blas")
    yield
    if "hold_blas" in imports:
        k.call("release_blas")


@contextmanager
def holding_off_forks(k: Routine, imports: dict[str, int]) -> Iterator[None]:
    """No fork happens during the block, which must not need the GIL: a waiting fork holds that."""
    imports.update(_symbols())
    k.call("enter_blas")
    yield
    k.call("leave_blas")


@once
def _symbols() -> dict[str, int]:
    # A search for a symbol in a library covers those that it depends on.
    library = ctypes.CDLL(imported("scipy.linalg.cython_lapack").__file__)
    spelling = next((x for x in _SPELLINGS if hasattr(library, x.format("get_num_threads"))), "")
    names = ("get_num_threads", "set_num_threads") if spelling else ()
    controls = {name: library[spelling.format(name)] for name in names}
    state = static_words(4)

    def release_in_child() -> None:
        """The threads that held the setting are gone."""
        if state[_SAVED] > 1:
            controls["set_num_threads"](int(state[_SAVED]))
        state[:] = 0

    imports = {name: ctypes.c_int64.from_buffer(x).value for name, x in controls.items()}
    module = Module()
    _define_gate(module)
    if controls:
        _define_hold(module)
        _define_release(module)
    loaded = load_for_ever(module, {**imports, "blas_state": state.ctypes.data})
    _at_fork(*map(loaded.address, ("close_blas", "reopen_blas", "reset_blas")))
    os.register_at_fork(after_in_child=release_in_child)
    return {name: loaded.address(name) for name in module.functions}


def _at_fork(before: int, in_parent: int, in_child: int) -> None:
    """Register native functions to run inside `fork`, before the handler that OpenBLAS has.

    Python's own hooks would not do. After one of those has closed the way into the library, the
    fork may still wait for the GIL or another lock, whose holder is waiting to get in.
    """
    process = ctypes.CDLL(None)
    handlers = [ctypes.c_void_p(x) for x in (before, in_parent, in_child)]
    if hasattr(process, "__register_atfork"):  # glibc links `pthread_atfork` only statically.
        error = process["__register_atfork"](*handlers, None)
    else:
        error = process.pthread_atfork(*handlers)
    if error:
        raise OSError(error, os.strerror(error))


def _define_gate(module: Module) -> None:
    def routine(name: str) -> tuple[Routine, Value]:
        k = Routine(module, name, [], exported=True)
        return k, k.field(k.symbol("blas_state"), _CALLS)

    k, calls = routine("enter_blas")
    with k.forever():
        k.leave_if(k.atomic("add", calls, 1) >= 0)
        k.atomic("add", calls, -1)
        k.call("usleep", k.c_int(_WAIT_MICROSECONDS), result=INT32)
    k, calls = routine("close_blas")
    k.atomic("add", calls, -_FORK)
    with k.forever():
        k.leave_if((k.atomic("load", calls) & (_FORK - 1)).equals(0))
        k.call("usleep", k.c_int(_WAIT_MICROSECONDS), result=INT32)
    for name, action, number in (
        ("leave_blas", "add", -1),
        ("reopen_blas", "add", _FORK),
        ("reset_blas", "store", 0),
    ):
        k, calls = routine(name)
        k.atomic(action, calls, number)


@contextmanager
def _locked(k: Routine) -> Iterator[Value]:
    state = k.symbol("blas_state")
    k.call("enter_blas")
    with k.forever():
        k.leave_if(k.atomic("exchange", k.field(state, _LOCK), 1).equals(0))
        k.call("sched_yield", result=INT32)
    yield state
    k.atomic("store", k.field(state, _LOCK), 0)
    k.call("leave_blas")


def _define_hold(module: Module) -> None:
    k = Routine(module, "hold_blas", [], exported=True)
    with _locked(k) as state, k.when(k.atomic("add", k.field(state, _HOLDERS), 1).equals(0)):
        k.put(state, _SAVED, k.convert(k.call("get_num_threads", result=INT32), INT64))
        with k.when(k.word(state, _SAVED) > 1):
            k.call("set_num_threads", k.c_int(1))


def _define_release(module: Module) -> None:
    k = Routine(module, "release_blas", [], exported=True)
    with _locked(k) as state, k.when(k.atomic("add", k.field(state, _HOLDERS), -1).equals(1)):
        # A setting that someone has made since then stays.
        is_untouched = k.call("get_num_threads", result=INT32).equals(1)
        with k.when(is_untouched & (k.word(state, _SAVED) > 1)):
            k.call("set_num_threads", k.convert(k.word(state, _SAVED), INT32))
        k.put(state, _SAVED, 0)
