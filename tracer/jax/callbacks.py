"""JAX's callbacks, as calls from our programs to the host."""

import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import callback, debugging
from jax.experimental import io_callback

from tracer.core.array import Array
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import REGISTRY
from tracer.core.tracing import apply

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "debug_callback": debugging.debug_callback_impl,
    "debug_print": debugging.debug_print_impl,
    "io_callback": callback.io_callback_impl,
    "pure_callback": callback.pure_callback_impl,
}
"""For each primitive, this is the Python function that XLA's code would call."""

_numbers = itertools.count()
_waiting: dict[int, tuple[Callable[[], Any], Future[Any]]] = {}


def call(eqn: Any, operands: list[Array], types: list[Type]) -> list[Array]:
    function = functools.partial(FUNCTIONS[eqn.primitive.name], **eqn.params)
    params = {"callback": _Callback(function, tuple(types)), "types": tuple(types)}
    return apply(REGISTRY["host_effect" if eqn.effects else "host_call"], operands, params)


@dataclass(frozen=True, eq=False)
class _Callback:
    function: Callable[..., Any]
    types: tuple[Type, ...]

    def __call__(self, *values: NumpyArray) -> list[NumpyArray]:
        is_main = threading.get_ident() == threading.main_thread().ident
        run = functools.partial(self.function, *values)
        results = [np.asarray(x) for x in (run() if is_main else _through_xla(run)) or ()]
        found = [Type(x.shape, x.dtype) for x in results]
        narrowed = [Type(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in results]
        if list(self.types) not in (found, narrowed):
            raise RuntimeError(f"A callback must give {list(self.types)}, got {found}.")
        return results


def _through_xla(function: Callable[[], Any]) -> Any:
    """Call a function from a callback of XLA's own, within which JAX computes on the same thread.

    Otherwise it would wait for XLA's pool of threads, of which this may be the only one.
    """
    number, outcome = next(_numbers) % 2**31, Future[Any]()
    _waiting[number] = function, outcome
    _call_waiting(np.int32(number))
    return outcome.result()


@jax.jit
def _call_waiting(number: Any) -> None:
    io_callback(_run_waiting, None, number)


def _run_waiting(number: Any) -> None:
    function, outcome = _waiting.pop(int(number))
    try:
        outcome.set_result(function())
    except BaseException as error:
        outcome.set_exception(error)
