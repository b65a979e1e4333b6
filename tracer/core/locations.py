"""Which of the user's lines a node is credited to, as it is recorded."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tracer.core.errors import CALLERS_LINE, Location, user_location


class _ThreadState(threading.local):
    fixed: Location | None = None
    """While a transform derives nodes from a node, the line that the user wrote for that."""
    site: Location | None = None
    """The user's line that was running when the present function began to be traced."""
    inherited: Location = CALLERS_LINE


crediting = _ThreadState()


def current_location() -> Location:
    if crediting.fixed:
        return crediting.fixed
    location = user_location()
    return crediting.inherited if location == crediting.site else location


@contextmanager
def credited_to(location: Location) -> Iterator[None]:
    outer, crediting.fixed = crediting.fixed, location
    try:
        yield
    finally:
        crediting.fixed = outer


@contextmanager
def own_lines(is_reused: bool) -> Iterator[None]:
    """For tracing a function. If it is one of ours, its nodes are credited to its caller.

    A graph that `is_reused` has many callers, so it is only told which when it is inlined.
    """
    outer = crediting.fixed, crediting.site, crediting.inherited
    crediting.inherited = CALLERS_LINE if is_reused else current_location()
    crediting.fixed, crediting.site = None, user_location()
    try:
        yield
    finally:
        crediting.fixed, crediting.site, crediting.inherited = outer
