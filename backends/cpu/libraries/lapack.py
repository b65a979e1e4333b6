"""Calling SciPy's LAPACK and BLAS by their function pointers, in step with our threads and forks.

OpenBLAS is held to one thread, so that its workers do not fight ours: they spin for up to a tenth
of a second after a call. It has one setting for the process, so the first routine to need one
thread saves the setting, and the last puts it back. Meanwhile other threads' calls of SciPy are
merely not shared out.

A fork waits until no thread is inside a call of the library. Otherwise the child could inherit a
locked mutex, and the call could wait for ever for workers, which OpenBLAS ends before a fork.
"""

import ctypes
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tracer.core.dtypes import INT32, INT64, DType
from tracer.core.process import imported, once

from ...codegen.kernel_ir import Value
from ...runtime.python_objects import capsule_pointer
from ...runtime.routine import NativeFunction, Routine, c_api, fixed_code, static_words

_INTEGERS = {"int": INT32, "int32_t": INT32, "int64_t": INT64, "long long": INT64, "long": INT64}
_LOCK, _HOLDERS, _SAVED, _CALLS = range(4)
# The word `_CALLS` counts the calls under way, less this for each fork that is under way.
_FORK = 1 << 32
_WAIT_MICROSECONDS = 100
# SciPy's wheels rename OpenBLAS's functions, and other builds do not.
_SPELLINGS = ("scipy_openblas_{}", "scipy_openblas_{}64_", "openblas_{}", "openblas_{}64_")


@functools.cache
def _function(name: str) -> tuple[int, str]:
    """Return a function's address, and its signature in C."""
    modules = [imported(f"scipy.linalg.cython_{x}") for x in ("lapack", "blas")]
    capsule = next(x.__pyx_capi__[name] for x in modules if name in x.__pyx_capi__)
    signature = c_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule)
    return capsule_pointer(capsule, signature), signature.decode()


def integer_of(signature: str) -> DType:
    """Return the type of the integer to which a function's first parameter points."""
    match = re.match(r"void \((?:npy_)?([\w ]+?) \*", signature)
    spelling = match[1] if match else ""
    for name, dtype in _INTEGERS.items():
        if spelling in (name, name.removesuffix("_t")):
            return dtype
    raise RuntimeError(
        f"Expected SciPy's LAPACK to take integers of 32 or 64 bits, got `{signature}`.\n"
        "Install a release of SciPy from its wheels."
    )


@functools.cache
def integer() -> DType:
    return integer_of(_function("dgetrf")[1])


def call(k: Routine, imports: dict[str, int], name: str, arguments: Sequence[Value]) -> None:
    """Emit a call, during which no fork happens. It must not need the GIL, which a fork holds."""
    imports.update(_symbols(), **{f"scipy_{name}": _function(name)[0]})
    k.call(enter_blas.name)
    k.call(f"scipy_{name}", *arguments)
    k.call(leave_blas.name)


@contextmanager
def one_thread(k: Routine, imports: dict[str, int]) -> Iterator[None]:
    """Run the block's calls of OpenBLAS on the calling thread. Another BLAS is left alone."""
    imports.update(_symbols())
    if hold_blas.name in imports:
        k.call(hold_blas.name)
    yield
    if hold_blas.name in imports:
        k.call(release_blas.name)


@once
def _symbols() -> dict[str, int]:
    """Load the native functions below, register the fork handlers, and return the addresses."""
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
    handlers = [close_blas, reopen_blas, reset_blas]
    exports = [enter_blas, leave_blas, *handlers, *([hold_blas, release_blas] if controls else [])]
    code = fixed_code(f"blas {spelling}", [x.define for x in exports])
    loaded = code.load({**imports, "blas_state": state.ctypes.data})
    _at_fork(*[loaded.address(x.name) for x in handlers])
    os.register_at_fork(after_in_child=release_in_child)
    return {x.name: loaded.address(x.name) for x in exports}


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


def _calls(k: Routine) -> Value:
    return k.field(k.symbol("blas_state"), _CALLS)


@NativeFunction
def enter_blas(k: Routine) -> None:
    with k.forever():
        k.leave_if(k.atomic("add", _calls(k), 1) >= 0)
        k.atomic("add", _calls(k), -1)
        k.call("usleep", k.c_int(_WAIT_MICROSECONDS), result=INT32)


@NativeFunction
def leave_blas(k: Routine) -> None:
    k.atomic("add", _calls(k), -1)


@NativeFunction
def close_blas(k: Routine) -> None:
    k.atomic("add", _calls(k), -_FORK)
    with k.forever():
        k.leave_if((k.atomic("load", _calls(k)) & (_FORK - 1)).equals(0))
        k.call("usleep", k.c_int(_WAIT_MICROSECONDS), result=INT32)


@NativeFunction
def reopen_blas(k: Routine) -> None:
    k.atomic("add", _calls(k), _FORK)


@NativeFunction
def reset_blas(k: Routine) -> None:
    k.atomic("store", _calls(k), 0)


@contextmanager
def _locked(k: Routine) -> Iterator[Value]:
    state = k.symbol("blas_state")
    enter_blas(k)
    with k.forever():
        k.leave_if(k.atomic("exchange", k.field(state, _LOCK), 1).equals(0))
        k.call("sched_yield", result=INT32)
    yield state
    k.atomic("store", k.field(state, _LOCK), 0)
    leave_blas(k)


@NativeFunction
def hold_blas(k: Routine) -> None:
    with _locked(k) as state, k.when(k.atomic("add", k.field(state, _HOLDERS), 1).equals(0)):
        k.put(state, _SAVED, k.convert(k.call("get_num_threads", result=INT32), INT64))
        with k.when(k.word(state, _SAVED) > 1):
            k.call("set_num_threads", k.c_int(1))


@NativeFunction
def release_blas(k: Routine) -> None:
    with _locked(k) as state, k.when(k.atomic("add", k.field(state, _HOLDERS), -1).equals(1)):
        # A setting that someone has made since then stays.
        is_untouched = k.call("get_num_threads", result=INT32).equals(1)
        with k.when(is_untouched & (k.word(state, _SAVED) > 1)):
            k.call("set_num_threads", k.convert(k.word(state, _SAVED), INT32))
        k.put(state, _SAVED, 0)
