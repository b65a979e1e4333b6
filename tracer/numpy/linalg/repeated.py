"""Compiling the eager calls that keep coming, whose time is the Python around a native routine."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from numpy import ndarray

from tracer.core import devices
from tracer.core.array import Concrete
from tracer.core.tracing import OPEN_TRACES, current_trace
from tracer.jit.api import jit
from tracer.primitives.fast_path import Function

CALLS_BEFORE_COMPILING = 400
"""So many have cost about as much as the compile will."""
_MOST_ELEMENTS = 4096
_SIGNATURES_KEPT = 64
_NUMBERS_AND_WORDS = frozenset({int, bool, float, str, type(None)})


@dataclass(slots=True)
class _History:
    calls: int = 0
    compiled: Callable[..., Any] | None = None


def compiled_if_repeated(operands: int = 1) -> Callable[[Function], Function]:
    """Have a function of `operands` arrays, and then of options, compile its commonest calls.

    Nobody may be able to tell when that happens. So use it only where compiled code gives the very
    same bits and nothing warns: for routines, comparisons and moving elements about.
    """

    def decorate(ours: Function) -> Function:
        @functools.lru_cache(_SIGNATURES_KEPT, typed=True)
        def history_of(*signature: Any, **options: Any) -> _History:
            return _History()

        @functools.wraps(ours)
        def function(*args: Any, **options: Any) -> Any:
            if (OPEN_TRACES and current_trace()) or len(args) < operands:
                return ours(*args, **options)
            arrays, rest = args[:operands], args[operands:]
            types: list[Any] = []
            for x in arrays:
                if type(x) is not ndarray and (
                    type(x) is not Concrete or x.weak or (x := x._value) is None
                ):
                    return ours(*args, **options)
                types += x.shape, x.dtype
            for option in (*rest, *options.values()):
                if type(option) not in _NUMBERS_AND_WORDS:
                    return ours(*args, **options)
            history = history_of(*types, *rest, **options)
            if history.compiled:
                return history.compiled(*arrays)
            result = ours(*args, **options)
            history.calls += 1
            if history.calls == CALLS_BEFORE_COMPILING and _is_worth_compiling(arrays):
                history.compiled = _compiled(ours, rest, options)
            return result

        return cast(Function, function)

    return decorate


def _is_worth_compiling(arrays: tuple[Any, ...]) -> bool:
    """Where the GPU is the default, a jitted call would take its operands there."""
    is_on_cpu = devices.default_device().platform == "cpu"
    return is_on_cpu and all(x.size <= _MOST_ELEMENTS for x in arrays)


def _compiled(ours: Callable[..., Any], rest: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return jit(lambda *arrays: ours(*arrays, *rest, **options))
