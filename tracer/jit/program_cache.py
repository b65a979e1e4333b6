"""The programs that `jit` keeps for a function: tracing, finding and bounding them."""

import builtins
import collections
import gc
import logging
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import Any

from tracer.core.aliasing import stands_for_numpy
from tracer.core.array import Snapshots, owner_of
from tracer.core.cache import BoundedCache
from tracer.core.errors import describe_location, user_location
from tracer.core.tracing import Tracer
from tracer.eager.fingerprint import content_fingerprint
from tracer.jit.captured import with_hidden_inputs
from tracer.jit.guards import Aspect, Guard, mode_guards
from tracer.jit.reachability import reached
from tracer.jit.signature import Signature, Static
from tracer.jit.watching import watched
from tracer.transforms.arguments import Arguments, Function, name_of
from tracer.transforms.draws import generator_states, refuse_draws
from tracer.transforms.staging import Input, Staged, stage

MOST_PROGRAMS = 256
MOST_TRANSFORMS = 32
MOST_SHARED_CACHES = 64
RETRACES_BEFORE_WARNING = 10
_MOST_OBJECTS_SEARCHED = 10_000

_log = logging.getLogger("tracer.jit")


class RetracingWarning(UserWarning):
    """A jitted function is being traced and compiled again and again."""


@dataclass(eq=False)
class Program:
    """One trace of a jitted function, with the conditions under which it is right."""

    signature: Signature
    guards: list[Guard]
    staged: Staged
    numpy_leaves: list[bool] | None
    """Which leaves stood for NumPy's values, if that has any bearing on the graph."""
    is_provisional: bool
    """Whether the function may have changed what it reads, so that the next call must trace it."""
    stubs: dict[Hashable, Any] = field(default_factory=dict)
    """The dispatcher's stub for each mix of arrays and scalars that has come."""

    def __post_init__(self) -> None:
        self.signature_hash = hash(self.signature)

    def broken_guards(self) -> list[Guard]:
        return [guard for guard in self.guards if not guard.holds()]

    def serves(self, leaves: Sequence[Any]) -> bool:
        """Return whether this is right for a call with its signature and these leaves."""
        is_alike = self.numpy_leaves in (None, [*map(stands_for_numpy, leaves)])
        return is_alike and not self.is_provisional and all(x.holds() for x in self.guards)


def _traced(
    arguments: Arguments, signature: Signature, volatile: set[int] | None
) -> tuple[Program, bool]:
    """Trace a function and find its guards. Return also whether those are known to be complete.

    Large arrays and the `volatile` ones are read in place, unless that is None.
    """
    function, snapshots, states = arguments.function, Snapshots(), generator_states()
    inputs = {index: Input(*leaf) for index, leaf in enumerate(signature.leaves)}
    with snapshots.lending(volatile):
        staged, watch = watched(lambda: stage(arguments, inputs, snapshots))
        statics = [(x.aux, name_of(x.aux)) for _, x, _ in signature.arguments() if x.kind is Static]
        roots = [(signature.structure, "an argument"), *statics, (function, name_of(function))]
        outside = reached(watch, roots)
        staged, array_guards = with_hidden_inputs(staged, snapshots, outside.arrays)
    if outside.generators or outside.may_seed_itself or states != generator_states():
        refuse_draws(
            f"`{name_of(function)}`",
            lambda: stage(arguments, inputs, Snapshots()).graph,
            outside.generators,
            outside.may_seed_itself,
        )
    # A function that it called may have been traced in another mode, whose guard gives way here.
    guards = {x.key: x for x in [*outside.guards, *mode_guards()]}
    numpy_leaves = [*map(stands_for_numpy, arguments.leaves)]
    program = Program(
        signature,
        [*guards.values(), *array_guards],
        staged,
        numpy_leaves if staged.has_augmented_assignment else None,
        outside.may_change_state or watch.is_provisional,
    )
    return program, watch.is_complete


class ProgramCache:
    """The programs of one jitted function. It needs no lock: a race costs one more trace."""

    def __init__(self, *, is_quiet: bool = False) -> None:
        self.is_quiet = is_quiet
        """Whether it neither logs nor warns of traces."""
        self._programs = BoundedCache[Program](MOST_PROGRAMS)
        self.stubs: list[Any] = []
        """The stubs of all the programs, in the list that the dispatcher searches."""
        self._causes: collections.Counter[str] = collections.Counter()
        self._transformed = BoundedCache[ProgramCache](MOST_TRANSFORMS)
        self._volatile: set[int] = set()
        """The ids of the NumPy arrays that have been seen to change."""

    @property
    def programs(self) -> list[Program]:
        return self._programs.values()

    def for_transform(self, options: Hashable) -> "ProgramCache":
        """Return the cache for a transform of the function. This one reports the traces of both."""
        return self._transformed.get(options, lambda: ProgramCache(is_quiet=True))

    def find(self, signature: Signature, leaves: Sequence[Any]) -> Program | None:
        return next((x for x in self._with_signature(signature) if x.serves(leaves)), None)

    def trace(self, signature: Signature, arguments: Arguments, *, is_for_cpu: bool) -> Program:
        """Trace the function for a call that no program serves, and keep the result if possible.

        What the function itself writes is no cause to trace it again, unless that changes its
        graph. A GPU would have to fetch a hidden input in every call, so it gets constants.
        """
        earlier = self._with_signature(signature)
        broken = [guard for program in earlier for guard in program.broken_guards()]
        arrays = [x.place for x in broken if x.name in (Aspect.BYTES, Aspect.SAMPLES)]
        self._volatile |= {id(owner_of(array)) for array in arrays}
        guards = {guard.key: guard for program in self.programs for guard in program.guards}
        before = {key: guard.renewed() for key, guard in guards.items()}
        standing = [x for x in self.programs if not x.broken_guards()]

        program, is_complete = _traced(arguments, signature, self._volatile if is_for_cpu else None)

        written = {key for key, guard in before.items() if not guard.holds()}
        for each in standing:
            if any(x.key in written for x in each.guards):
                renewed = [x.renewed() if x.key in written else x for x in each.guards]
                self._replace_guards(each, renewed)
        for each in earlier[:1]:  # If the graph is as before, those writes have no bearing on it.
            graphs = each.staged.graph, program.staged.graph
            if len({content_fingerprint(graph, exact=False) for graph in graphs}) == 1:
                program.is_provisional = False
                program.guards = [x for x in program.guards if x.key not in written]
                if len({content_fingerprint(graph, exact=True) for graph in graphs}) == 1:
                    program.staged = program.staged._replace(graph=each.staged.graph)
        program.is_provisional |= not is_complete
        self._report(signature, arguments.function, broken)
        if not any(isinstance(x, Tracer) for x in program.staged.captures):
            # A scalar may get its old value back. Other old values would only hold on to memory.
            for each in self.programs:
                is_replaced = each.is_provisional and each in earlier
                if is_replaced or not all(x.is_by_value for x in each.broken_guards()):
                    self._programs.pop(each)
            self._programs.add(program, program)
            self._list_stubs()
        return program

    def drop_broken_item_guards(self, program: Program) -> None:
        """Drop guards on items that a run changed, or a callback that logs would cause retraces."""
        kept = [guard for guard in program.guards if not guard.is_item or guard.holds()]
        if len(kept) < len(program.guards):
            self._replace_guards(program, kept)

    def _replace_guards(self, program: Program, guards: list[Guard]) -> None:
        program.guards, program.stubs = guards, {}
        self._list_stubs()

    def _list_stubs(self) -> None:
        self.stubs[:] = [stub for x in self.programs for stub in list(x.stubs.values())]

    def _with_signature(self, signature: Signature) -> list[Program]:
        wanted = hash(signature)
        return [x for x in self.programs if x.signature_hash == wanted and x.signature == signature]

    def _report(self, signature: Signature, function: Function, broken: Sequence[Guard]) -> None:
        """Log why none of the programs would do, and warn if that has often been the reason."""
        if self.is_quiet:
            return
        name, reason, cause = name_of(function), "for the first time", None
        earlier = self._with_signature(signature)
        if broken:
            subject = f"`{broken[0].spelling}`, which it reads from outside,"
            reason = f"again, because {subject} has changed"
            cause = f"{subject} keeps changing.\nPass that as an argument."
        elif earlier and earlier[0].is_provisional:
            reason = "again, because it may have changed something that it reads"
            cause = "it changes what it reads.\nPass that state in, and return its new value."
        elif earlier:
            reason = "again, because it uses `+=`, whose meaning differs for NumPy's arrays"
        elif self.programs:
            change = signature.difference(self.programs[0].signature, function)
            reason = "again, because {} has changed from {} to {}".format(*change)
            cause = (
                f"{change[0]} keeps changing.\n"
                "Pad data to a few shapes, and make static only what takes few values."
            )
        location = user_location()
        _log.info("%s: compiling `%s` %s", describe_location(location), name, reason)
        if cause:
            self._causes[cause] += 1
            if self._causes[cause] == RETRACES_BEFORE_WARNING:
                fault = f"`jit` has traced `{name}` again {RETRACES_BEFORE_WARNING} times"
                warnings.warn_explicit(f"{fault}, because {cause}", RetracingWarning, *location[:2])


class SharedCaches:
    """The caches of one function, or of one object's methods, for a fresh `jit(f)` to find.

    Guards often lead back to that owner. So if it holds its own jitted function, as after
    `self.loss = jit(self._loss)`, nothing else may hold these, or it would never be freed.
    """

    def __init__(self, owner: Any) -> None:
        self.caches: dict[Hashable, ProgramCache] = {}
        self.is_held_by_owner = False
        key, tables = id(owner), (_recent, _shared)  # The module may be gone when the owner goes.
        try:
            self.owner = weakref.ref(owner, lambda _: [table.pop(key, None) for table in tables])
        except TypeError:  # It has no weak references, so hold it to keep its id unique.
            self.owner = lambda: owner  # type: ignore[assignment]

    def release_if_held_by_owner(self) -> None:
        if not self.is_held_by_owner and _leads_to(self.owner(), self):
            self.is_held_by_owner = True
            _recent.pop(id(self.owner()))


_shared: weakref.WeakValueDictionary[int, SharedCaches] = weakref.WeakValueDictionary()
_recent = BoundedCache[SharedCaches](MOST_SHARED_CACHES)
"""This keeps the caches alive from one `jit(f)` to the next. Both go by the owner's id."""


def cache_for(function: Function, options: Hashable) -> tuple[ProgramCache, SharedCaches]:
    """Return the cache that `function` last had with these options, and what it belongs to."""
    owner, method = function, None
    if isinstance(function, MethodType):  # Each access makes a new bound method.
        owner, method = function.__self__, function.__func__  # type: ignore[assignment]
    shared = _shared.get(id(owner))
    if shared is None or shared.owner() is not owner:
        shared = _shared[id(owner)] = SharedCaches(owner)
    if not shared.is_held_by_owner:
        _recent.get(id(owner), lambda: shared)
    return shared.caches.setdefault((method, options), ProgramCache()), shared


def _leads_to(start: Any, wanted: Any) -> bool:
    """Search the objects nearest to `start`, but not through modules, classes or other caches."""
    seen, queue = {id(start)}, collections.deque([start])
    while queue and len(seen) < _MOST_OBJECTS_SEARCHED:
        value = queue.popleft()
        if type(value) is FunctionType:
            seen |= {id(value.__globals__), id(vars(builtins))}
        found = gc.get_referents(value)
        for each in found if len(found) < _MOST_OBJECTS_SEARCHED // 10 else ():
            if each is wanted:
                return True
            if id(each) not in seen and not issubclass(type(each), _NOT_SEARCHED):
                seen.add(id(each))
                queue.append(each)
    return False


_NOT_SEARCHED = (type, ModuleType, ProgramCache, SharedCaches)
