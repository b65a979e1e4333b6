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
    """For our own code to call."""
    if fixed := crediting.fixed:
        return fixed
    location = user_location(3)
    return crediting.inherited if location == crediting.site else location


@contextmanager
def credited_to(location: Location) -> Iterator[None]:
    outer, crediting.fixed = crediting.fixed, location
    try:
        yield
    finally:
        crediting.fixed = outer


class OwnLines:
    """A context for tracing a function at `site`. If it is one of ours, its nodes are credited to
    its caller.

    A graph that `is_reused` has many callers, so it is only told which when it is inlined.
    """

    def __init__(self, site: Location, is_reused: bool) -> None:
        self.site, self.is_reused = site, is_reused

    def __enter__(self) -> None:
        self.outer = fixed, site, inherited = crediting.fixed, crediting.site, crediting.inherited
        caller = fixed or (inherited if self.site == site else self.site)
        crediting.inherited = CALLERS_LINE if self.is_reused else caller
        crediting.fixed, crediting.site = None, self.site

    def __exit__(self, *error: object) -> None:
        crediting.fixed, crediting.site, crediting.inherited = self.outer
