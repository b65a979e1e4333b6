"""The contexts that change how this thread runs transformed functions."""

from contextlib import AbstractContextManager

from tracer.core.modes import setting
from tracer.debug.nans import call_checked


def debug_nans(enable: bool = True) -> AbstractContextManager[None]:
    """Within this, a transformed function that returns a NaN of its own making raises
    `FloatingPointError`, which names the first operation and the line that made it.

    A NaN that is masked off, or that comes in with the arguments, is no fault.
    """
    return setting("supervisor", call_checked if _flag("debug_nans", enable) else None)


def disable_jit(disable: bool = True) -> AbstractContextManager[None]:
    """Within this, Python runs jitted functions, loops and branches, so `print` and `pdb` work."""
    return setting("in_python", _flag("disable_jit", disable))


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, int):
        raise TypeError(
            f"`{name}` takes True or False, got {type(value).__name__}.\n"
            f"Write `with {name}():`, or `@{name}()` above a function."
        )
    return bool(value)
