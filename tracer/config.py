"""Setting options by their names in JAX, as in `config.update("jax_debug_nans", True)`.

An option that has a context manager holds, like that, for the thread which sets it.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tracer.core import devices, dtypes
from tracer.core.context import context, default_matmul_precision
from tracer.debug.nans import debug_nans, disable_jit

__all__ = ["read", "update"]

_HANDLER = logging.StreamHandler()
_SWITCHES: dict[str, Callable[[Any], AbstractContextManager[Any]]] = {
    "jax_debug_nans": debug_nans,
    "jax_default_matmul_precision": default_matmul_precision,
    "jax_disable_jit": disable_jit,
}
_PLATFORM_OPTIONS = ("jax_platform_name", "jax_platforms")
_FIXED: dict[str, tuple[Any, str]] = {
    "jax_default_prng_impl": ("threefry2x32", "There is one generator"),
    "jax_enable_x64": (
        dtypes.DEFAULT_FLOAT == dtypes.FLOAT64,
        "64-bit types are always there. TRACER_DEFAULT_FLOAT chooses the default float",
    ),
    "jax_numpy_dtype_promotion": ("standard", "Operands are always promoted"),
    "jax_numpy_rank_promotion": ("allow", "Operands always broadcast"),
    "jax_threefry_partitionable": (True, "There is one stream for each key"),
}
"""These have one value, and a reason for it."""


def read(name: str) -> Any:
    """Return the value of an option. It is also this module's attribute of that name."""
    if name in _FIXED:
        return _FIXED[name][0]
    if name in _PLATFORM_OPTIONS:
        return devices.default_device().platform
    if name == "jax_log_compiles":
        return _HANDLER in logging.getLogger("tracer.jit").handlers
    if name in _SWITCHES:
        unset = None if name == "jax_default_matmul_precision" else False
        return context.options.get(name, (unset,))[0]
    known = sorted([*_FIXED, *_PLATFORM_OPTIONS, *_SWITCHES, "jax_log_compiles"])
    raise AttributeError(f"Expected one of the options {known}, got {name!r:.60}.")


def update(name: str, val: Any) -> None:
    """Set an option, or raise if tracer cannot do as the value says."""
    if name in _PLATFORM_OPTIONS:
        first = str(val or "cpu").partition(",")[0]
        devices.choose_default(f"`{name}`", "gpu" if first == "cuda" else first)
    elif name == "jax_log_compiles":
        log = logging.getLogger("tracer.jit")
        log.setLevel(logging.INFO if val else logging.NOTSET)
        (log.addHandler if val else log.removeHandler)(_HANDLER)
    elif name in _SWITCHES:
        with _SWITCHES[name](val):  # A bad value raises here, while the old one still holds.
            pass
        if name in context.options:
            context.options.pop(name)[1].close()
        if val:
            context.options[name] = val, (stack := ExitStack())
            stack.enter_context(_SWITCHES[name](val))
    elif val != read(name):
        raise ValueError(f"`{name}` must be {read(name)!r}, got {val!r:.60}.\n{_FIXED[name][1]}.")


globals()["__getattr__"] = read  # Type checkers would take any name if they saw it.
