"""The native code that all programs share: the dispatcher, the pools and the calls to the host."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer.core.graph import NumpyArray
from tracer.core.locking import once

from . import dispatch_steps as steps
from . import dispatcher as following
from . import host_calls as host
from . import memory_pool as memory
from . import python_objects as objects
from . import thread_pool as pool
from .native import Library
from .routine import Code, fixed_code, immortal, static_words


@once
def start() -> None:
    """Have it compiled on another thread while the first program is planned."""
    if pool.thread_count() > 1:
        _code().start()


@functools.cache
def address(name: str) -> int:
    return _library().address(name)


def symbols() -> dict[str, int]:
    """What a program may import."""
    names = "tracer_parallel", "tracer_parallel_polling", "tracer_host_call", "tracer_poll"
    return {name: address(name) for name in names}


@once
def _code() -> Code:
    return fixed_code([part.define for part in (following, steps, memory, pool, host)])


@once
def _library() -> Library:
    parts = objects, following, memory, pool, host
    return _code().load({name: at for part in parts for name, at in part.imports().items()})


# The builtin function that tries a list of plans, and calls Python only if none fits.


_METH_VARARGS, _METH_KEYWORDS = 1, 2


class Plan(NamedTuple):
    """How to carry out the calls that have one signature."""

    header: NumpyArray
    referents: Sequence[Any]
    """Everything whose address the steps hold."""


def dispatcher(plans: list[Plan], on_miss: Callable[..., Any]) -> Callable[..., Any]:
    """A function that follows the first plan that fits. It moves that plan to the list's head."""
    function: Callable[..., Any] = _new_builtin(_method(), (plans, on_miss), None)
    return function


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _method() -> int:
    """The address of a `PyMethodDef`."""
    name = immortal(ctypes.create_string_buffer(b"dispatch"))
    method = static_words(4)
    method[:3] = ctypes.addressof(name), address("dispatch"), _METH_VARARGS | _METH_KEYWORDS
    return int(method.ctypes.data)
