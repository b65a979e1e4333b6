"""The builtin function that tries a list of plans, and calls Python only if none fits."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer.core.graph import NumpyArray

from .core import address
from .routine import immortal, static_words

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
