"""The native code that all programs share: the dispatcher, the pools and the calls to the host."""

import functools

from tracer.core.locking import once

from ..native import Library
from . import following, host, memory, objects, pool, steps
from .routine import Code, fixed_code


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
