"""An entry of the table on one framework: tracer or JAX jitted, tracer eager, or NumPy."""

import functools
import time
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import numpy as np

from .. import frameworks
from ..trial import Case, Trial
from . import inputs
from .table import ENTRIES

CHECKED_ELEMENTS = 2**14


def _on_a_copy(write: Callable) -> Callable:
    def function(array: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
        result = array.copy()
        write(result, *arguments, **options)
        return result

    return function


_STAND_INS = {
    "nn.relu": lambda x: np.maximum(x, 0),
    "nn.sigmoid": "scipy.special.expit",
    "nn.softplus": lambda x: np.logaddexp(x, 0),
    "nn.softmax": "scipy.special.softmax",
    "nn.log_softmax": "scipy.special.log_softmax",
    "nn.logsumexp": "scipy.special.logsumexp",
    "place": _on_a_copy(np.place),
    "put": _on_a_copy(np.put),
    "put_along_axis": _on_a_copy(np.put_along_axis),
    "fill_diagonal": _on_a_copy(np.fill_diagonal),
    "lax.select": np.where,
    "lax.sort": np.sort,
    "lax.cumsum": lambda x: np.cumsum(x, 0),
    "lax.cumprod": lambda x: np.cumprod(x, 0),
    "lax.cummax": np.maximum.accumulate,
    "lax.cummin": np.minimum.accumulate,
}
"""What a user of NumPy writes for the functions that it lacks."""


def find(package: str, name: str) -> Callable:
    """The function that the table calls `name`, in "tracer", "jax" or "numpy"."""
    if package == "numpy" and callable(name := _STAND_INS.get(name, name)):
        return name
    path = name if name.startswith(("scipy.", "lax.", "nn.", "ops.")) else f"numpy.{name}"
    path = path.replace(".stats.", ".stats:")  # A distribution can be imported as a module too.
    try:
        return resolve_name(path if package == "numpy" else f"{package}.{path}")
    except (AttributeError, ImportError):
        raise NotImplementedError("it has no such function") from None


class FunctionTrial(Trial):
    """A case's workload is the name of an entry, and its precision is the dtype of floats."""

    def __init__(self, framework: str, device: str = "cpu") -> None:
        super().__init__(framework, device)
        self.package = "tracer" if framework == "eager" else framework
        self.arrays: dict[tuple, Any] = {}

    @functools.cached_property
    def ops(self) -> Any:
        return frameworks.load(self.package, self.device, None)

    def start(self, case: Case) -> tuple[float, list[np.ndarray]]:
        entry = ENTRIES[case.workload]
        arguments = [self._array(name, case.size, case.precision) for name in entry.inputs]
        function = find(self.package, entry.function)
        options = dict(entry.options) if self.framework != "numpy" else {}
        if entry.static and self.framework in ("tracer", "jax"):
            options |= entry.static(arguments[0])
        function = functools.partial(function, **options) if options else function

        start = time.perf_counter()
        if self.framework in ("numpy", "eager"):
            call = functools.partial(entry.call, function, *arguments)
        else:
            jitted = self.ops.api.jit(functools.partial(entry.call, function))
            call = functools.partial(jitted, *arguments)
            if self.framework == "jax":
                call = functools.partial(_awaited, self.ops.api.block_until_ready, call)
        results = [np.asarray(result) for result in _leaves(call())]
        first_call = time.perf_counter() - start
        is_large_numpy = self.framework == "numpy" and case.size == inputs.LARGE
        # A jitted function writes its results out, so NumPy must too.
        if is_large_numpy and any(np.may_share_memory(y, x) for y in results for x in arguments):
            call = functools.partial(_copied, call)

        def timer(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                call()
            return time.perf_counter() - start

        self.timers = {case: timer}
        compared = entry.compared(*results) if entry.compared else results
        return first_call, [_sample(result, case.precision) for result in compared]

    def _array(self, *key: Any) -> Any:
        if key not in self.arrays:
            values = inputs.make(*key)
            self.arrays[key] = values if self.framework == "numpy" else self.ops.array(values)
        return self.arrays[key]


def _leaves(results: Any) -> list[Any]:
    if isinstance(results, tuple | list):
        return [leaf for result in results for leaf in _leaves(result)]
    return [results]


def _copied(call: Callable) -> list[np.ndarray]:
    return [np.array(result, order="C") for result in _leaves(call())]


def _awaited(wait: Callable, call: Callable) -> Any:
    return wait(call())


def _sample(result: Any, dtype: str) -> np.ndarray:
    """In one dtype, since the frameworks differ in the widths of some results."""
    values = np.ravel(result)
    chosen = values[:: values.size // CHECKED_ELEMENTS | 1].astype(dtype)
    return np.nan_to_num(chosen, nan=-1.0, posinf=2.0, neginf=-2.0)
