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
    return {name: address(name) for name in ("tracer_parallel", "tracer_host_call", "tracer_poll")}


@once
def _code() -> Code:
    return fixed_code([part.define for part in (following, steps, memory, pool, host)])


@once
def _library() -> Library:
    return _code().load(objects.imports() | following.imports() | memory.imports() | pool.imports())
