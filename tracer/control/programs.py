"""The programs that `jit` keeps for a function: finding, bounding and sharing them."""

import collections
import logging
import warnings
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from tracer.control.guards import Guard
from tracer.control.signature import Signature, name_of
from tracer.core.errors import describe_location, user_location
from tracer.transforms.arguments import Function
from tracer.transforms.staging import Staged

MOST_PROGRAMS = 256
MOST_SHARED_CACHES = 64
MOST_TRANSFORMS = 32
RETRACES_BEFORE_WARNING = 10

_log = logging.getLogger("tracer.jit")


class RetracingWarning(UserWarning):
    """A jitted function is being traced and compiled again and again."""


@dataclass(eq=False)
class Program:
    signature: Signature
    guards: list[Guard]
    staged: Staged
    plans: dict[Hashable, Any] = field(default_factory=dict)
    """The dispatcher's plan for each mix of arrays and scalars that has come."""

    def __post_init__(self) -> None:
        self.signature_hash = hash(self.signature)

    def broken_guards(self) -> list[Guard]:
        return [guard for guard in self.guards if not guard.holds()]


class ProgramCache:
    """Needs no lock: `programs` is only ever replaced, and a lost update costs one more trace."""

    def __init__(self, *, is_quiet: bool = False) -> None:
        self.is_quiet = is_quiet
        """Whether it neither logs nor warns of traces."""
        self.programs: tuple[Program, ...] = ()
        self.plans: list[Any] = []
        """Those of all the programs, in the list that the dispatcher searches."""
        self._causes: collections.Counter[str] = collections.Counter()
        self._transformed: dict[Hashable, ProgramCache] = {}

    def for_transform(self, options: Hashable) -> "ProgramCache":
        """The cache for a transform of the function. This one reports the traces of both."""
        if options not in self._transformed and len(self._transformed) >= MOST_TRANSFORMS:
            self._transformed.clear()
        return self._transformed.setdefault(options, ProgramCache(is_quiet=True))

    def find(self, signature: Signature) -> Program | None:
        return next((x for x in self._with_signature(signature) if not x.broken_guards()), None)

    def log_trace(self, signature: Signature, function: Function) -> None:
        """Say why none of the programs would do."""
        if self.is_quiet or not _log.isEnabledFor(logging.INFO):
            return
        if guard := self._broken_guard(signature):
            reason = f"again, because `{guard.spelling}`, which it reads from outside, has changed"
        elif self.programs:
            change = signature.difference(self.programs[0].signature, function)
            reason = "again, because {} has changed from {} to {}".format(*change)
        else:
            reason = "for the first time"
        place = describe_location(user_location())
        _log.info("%s: compiling `%s` %s", place, name_of(function), reason)

    def add(self, program: Program, function: Function) -> None:
        if self.programs and not self.is_quiet:
            self._count_retrace(self._cause(program.signature, function), function)
        # A scalar may get its old value back. Other old values would only hold on to memory.
        kept = [x for x in self.programs if all(guard.is_by_value for guard in x.broken_guards())]
        self.programs = (program, *kept[: MOST_PROGRAMS - 1])
        self._list_plans()

    def drop_broken_item_guards(self, program: Program) -> None:
        """After a run, since a callback that logs to a list or dict would cause endless traces."""
        kept = [guard for guard in program.guards if not guard.is_item or guard.holds()]
        if len(kept) < len(program.guards):
            program.guards, program.plans = kept, {}
            self._list_plans()

    def _list_plans(self) -> None:
        self.plans[:] = [plan for x in self.programs for plan in list(x.plans.values())]

    def _with_signature(self, signature: Signature) -> list[Program]:
        wanted = hash(signature)
        return [x for x in self.programs if x.signature_hash == wanted and x.signature == signature]

    def _broken_guard(self, signature: Signature) -> Guard | None:
        earlier = self._with_signature(signature)
        return next((guard for program in earlier for guard in program.broken_guards()), None)

    def _cause(self, signature: Signature, function: Function) -> str:
        if guard := self._broken_guard(signature):
            return (
                f"`{guard.spelling}`, which it reads from outside, keeps being rebound.\n"
                "Pass that as an argument."
            )
        return (
            f"{signature.difference(self.programs[0].signature, function)[0]} keeps changing.\n"
            "Pad data to a few shapes, and make static only what takes few values."
        )

    def _count_retrace(self, cause: str, function: Function) -> None:
        self._causes[cause] += 1
        if self._causes[cause] == RETRACES_BEFORE_WARNING:
            message = (
                f"`jit` has traced `{name_of(function)}` again {RETRACES_BEFORE_WARNING} times, "
                f"because {cause}"
            )
            warnings.warn_explicit(message, RetracingWarning, *user_location()[:2])


# An entry goes when its function does. Guards can keep that alive, so their number is bounded too.
_shared: collections.OrderedDict[Hashable, tuple[ProgramCache, Any]] = collections.OrderedDict()


def cache_for(function: Function, options: Hashable) -> ProgramCache:
    """The cache that `function` had when it was last wrapped with these options, or a new one."""
    owner, method = function, None
    if isinstance(function, MethodType):  # Each access makes a new bound method.
        owner, method = function.__self__, function.__func__  # type: ignore[assignment]
    key = id(owner), method, options
    entry = _shared.pop(key, None)
    if entry is None:
        forget = _shared.pop  # The module's globals may be gone when the function goes.
        try:
            entry = ProgramCache(), weakref.ref(owner, lambda _: forget(key, None))
        except TypeError:  # It has no weak references, so hold it to keep its id unique.
            entry = ProgramCache(), owner
    _shared[key] = entry
    if len(_shared) > MOST_SHARED_CACHES:
        _shared.popitem(last=False)
    return entry[0]
