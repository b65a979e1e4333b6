"""For our own functions that run compiled even outside `jit`.

Samplers do, since NumPy's `log` and ours differ in the last place, and so do large convolutions.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from tracer.control.jit import jit
from tracer.core import tree
from tracer.core.modes import modes, setting

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_MOST_VARIANTS = 256


def compiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`jit` for a function whose positional arguments are traced and whose keywords are static.

    Each set of shapes gets a `jit` of its own: meeting many shapes is no cause for a warning.
    """

    @functools.lru_cache(_MOST_VARIANTS)
    def variant(*shapes: Any, **static: Any) -> Callable[..., _Result]:
        return jit(functools.partial(function, **static))  # type: ignore[call-arg]

    @functools.wraps(function)
    def call(*arrays: _Parameters.args, **static: _Parameters.kwargs) -> _Result:
        if modes.in_python:
            with setting("in_python", False):
                return call(*arrays, **static)
        shapes = [x.shape for x in tree.leaves(arrays)]
        return variant(*shapes, **static)(*arrays)  # type: ignore[arg-type]

    return call
