"""Holding SciPy's OpenBLAS to one thread, so that its workers do not fight ours.

They spin for up to a tenth of a second after a call. OpenBLAS has one setting for the process, so
the first routine to need one thread saves the setting, and the last puts it back. Meanwhile other
threads' calls of SciPy are merely not shared out.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.core.dtypes import INT32, INT64
from tracer.core.locking import imported, once

from ...kernel import Module, Value
from ..runtime.routine import Routine, load_for_ever, static_words

_LOCK, _HOLDERS, _SAVED = range(3)
# SciPy's wheels rename OpenBLAS's functions, and other builds do not.
_SPELLINGS = ("scipy_openblas_{}", "scipy_openblas_{}64_", "openblas_{}", "openblas_{}64_")


@contextmanager
def one_thread(k: Routine, imports: dict[str, int]) -> Iterator[None]:
    """The block's calls of OpenBLAS run on the calling thread. Another BLAS is left alone."""
    functions = _symbols()
    imports.update(functions)
    if functions:
        k.call("hold_blas")
    yield
    if functions:
        k.call("release_blas")


@once
def _symbols() -> dict[str, int]:
    # A search for a symbol in a library covers those that it depends on.
    library = ctypes.CDLL(imported("scipy.linalg.cython_lapack").__file__)
    spelling = next((x for x in _SPELLINGS if hasattr(library, x.format("get_num_threads"))), None)
    if spelling is None:
        return {}
    controls = {
        name: library[spelling.format(name)] for name in ("get_num_threads", "set_num_threads")
    }
    state = static_words(3)

    def release_in_child() -> None:
        """The threads that held the setting are gone."""
        if state[_SAVED] > 1:
            controls["set_num_threads"](int(state[_SAVED]))
        state[:] = 0

    os.register_at_fork(after_in_child=release_in_child)
    imports = {name: ctypes.c_int64.from_buffer(x).value for name, x in controls.items()}
    module = Module()
    _define_hold(module)
    _define_release(module)
    loaded = load_for_ever(module, {**imports, "blas_state": state.ctypes.data})
    return {name: loaded.address(name) for name in module.functions}


@contextmanager
def _locked(k: Routine) -> Iterator[Value]:
    state = k.symbol("blas_state")
    with k.forever():
        k.leave_if(k.atomic("exchange", k.field(state, _LOCK), 1).equals(0))
        k.call("sched_yield", result=INT32)
    yield state
    k.atomic("store", k.field(state, _LOCK), 0)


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
