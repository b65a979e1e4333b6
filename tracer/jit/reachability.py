"""Finding the places outside a traced function that it may have read.

The names in the code that ran are followed from that code's globals and locals, through every
object that has an attribute of such a name, and through the items of containers.

    self.layers[i].w    guards `layers` on `self`, the items of that list, and `w` on each item

An object that was made during the trace is searched too, since it may lead to older ones. It gets
no guards, for it is gone once the search lets go of it.
"""

import array
import collections.abc
import contextlib
import contextvars
import functools
import gc
import operator
import os
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from io import IOBase
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import OPEN_TRACES
from tracer.core.graph import Graph, NumpyArray
from tracer.core.primitive import Primitive
from tracer.core.tracing import Trace, Tracer
from tracer.jit.guards import ABSENT, SCALARS, Aspect, Guard, own_attributes, read
from tracer.jit.names import Item, Use, Uses, names_of
from tracer.jit.watching import Run, Watch, is_library, is_users
from tracer.transforms.draws import GENERATOR_MAKERS, is_generator

_LEAVES = (*SCALARS, Array, CodeType, Graph, IOBase, Primitive, Trace, np.dtype, np.ufunc, range)
_CONTAINERS = (tuple, list, dict, set, frozenset, deque, bytearray, array.array)
_PLAIN = frozenset({*_CONTAINERS, np.ndarray})
"""These types have no attributes of their own, and their methods mean what they are known to."""
_NO_INSTANCES = (type, FunctionType, ModuleType, tree.TreeDef)
_SHARING = (BuiltinMethodType, MappingProxyType, collections.abc.MappingView)
"""These show the container that they hold, where other wrappers keep their own state in one."""
_WRITERS = frozenset({"add", "append", "clear", "extend", "insert", "update"})
"""The methods of containers that read nothing."""
_LAYOUT = frozenset({"__len__", "dtype", "itemsize", "nbytes", "ndim", "shape", "size"})
_VIEWS = frozenset({"T", "dot", "mT", "ravel", "reshape", "squeeze", "swapaxes", "transpose"})
_WHOLE: tuple[Use] = ((),)
_HELD_ONLY_HERE = 2
"""The references to an object from the search's table, and from the argument of `getrefcount`."""


class ReadArray(NamedTuple):
    array: NumpyArray
    spelling: str
    is_computed_with: bool
    """Whether the code calls a method such as `.std()`, whose result is folded into the graph."""


class Reached(NamedTuple):
    """What a traced function may have read from outside."""

    guards: list[Guard]
    arrays: list[ReadArray]
    generators: list[Any]
    may_seed_itself: bool
    """Whether it makes a random generator, which may take its seed from the system."""
    may_change_state: bool
    """Whether it assigns to something that it reads, or may advance an iterator."""


def reached(watch: Watch, roots: Iterable[tuple[Any, str]]) -> Reached:
    """Search from the frames that ran, and from `roots`, each given with its spelling."""
    search = _Search(list(watch.runs.values()))
    search.run(roots)
    watch.runs.clear()
    search.forget_temporaries()
    found = search.result()
    for guard in watch.inherited:
        if guard.name in (Aspect.BYTES, Aspect.SAMPLES):  # This trace may use the array otherwise.
            found.arrays.append(ReadArray(guard.place, guard.spelling, guard.name is Aspect.BYTES))
        else:
            found.guards.append(guard)
    return found


class _Visit(NamedTuple):
    value: Any
    spelling: str
    use: Use = ()
    is_reflected: bool = False
    """Whether any attribute may be read, of this value and of those that it leads to."""
    is_private: bool = False
    """Whether a library holds it, so that it is searched for the user's objects but not guarded."""


class _Search:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.codes = {id(run.code) for run in runs}
        self.found_codes: set[int] = set()
        self.attributes: Uses = defaultdict(set)
        self.cells: Uses = defaultdict(set)
        self.named: set[str] = set()
        self.written: set[str] = set()
        self.reflected_cells: set[str] = set()
        self.pending: list[_Visit] = []
        self.visited: set[tuple[int, Use, bool, bool]] = set()
        # Only `held` refers to the objects. The other tables go by their ids.
        self.held: dict[int, Any] = {}
        self.places: defaultdict[int, dict[Hashable, tuple[str, bool]]] = defaultdict(dict)
        self.arrays: dict[int, tuple[str, bool]] = {}
        self.iterators: set[int] = set()
        self.instances: dict[int, weakref.ref[Any]] = {}
        """The instance that each dict of attributes belongs to."""

    def run(self, roots: Iterable[tuple[Any, str]]) -> None:
        for run in self.runs:
            self.start_from(run)
        self.pending += [_Visit(*root) for root in roots]
        while self.pending:
            self.visit(self.pending.pop())
            if not self.pending:
                self.pending += [_Visit(x, x.__name__) for x in self.missed_closures()]
        self.runs.clear()

    def missed_closures(self) -> list[FunctionType]:
        """Search the whole heap for closures that ran, but to which no name has led.

        One that was defined by code that also ran shares its cells with that code.
        """
        codes = [run.code for run in self.runs]
        known = {id(x) for code in codes for x in code.co_consts} | self.found_codes
        missed = [code for code in codes if code.co_freevars and id(code) not in known]
        self.found_codes.update(map(id, missed))
        return [x for x in gc.get_referrers(*missed) if type(x) is FunctionType] if missed else []

    def start_from(self, run: Run) -> None:
        """Take in the names of a code object that ran, and queue what they are bound to."""
        code, namespace, names = run.code, run.globals, names_of(run.code)
        self.named.update(names.variables, names.attributes)
        if code.co_name not in ("__init__", "__post_init__"):
            self.written |= names.written
        for name, uses in names.attributes.items():
            self.attributes[name] |= uses
        reflects = not all(_is_foreign_module(namespace.get(x or "")) for x in names.reflects_on)
        reflects |= any(type(namespace.get(x)) is operator.attrgetter for x in names.variables)
        # Reflection on an installed package's globals would lead to the whole of that package.
        at = _Visit(None, "", (), reflects and not _is_installed(namespace))
        for name, uses in names.variables.items():
            if name in code.co_freevars:
                self.cells[name] |= uses
                self.reflected_cells.update([name] * reflects)
            elif name not in code.co_cellvars:
                self.follow(namespace, name, name, uses, at)
        if "globals" in names.variables:
            self.pending.append(_Visit(namespace, "globals()"))
        if "getenv" in code.co_names:
            self.pending.append(_Visit(os.environ, "os.environ"))
        for module in _imported(names.modules, namespace):
            self.pending.append(at._replace(value=module, spelling=module.__name__))
        # These are visited last, since a path from a name makes a better spelling.
        values = [*run.objects.values(), *run.arrays.values()]
        self.pending[:0] = [_Visit(x, f"<{type(x).__name__}>", (), reflects) for x in values]

    def guard(self, place: Any, name: Hashable, spelling: str, is_item: bool = False) -> None:
        self.held[id(place)] = place
        self.places[id(place)].setdefault(name, (spelling, is_item))

    def follow(self, place: Any, name: Any, spelling: str, uses: Iterable[Use], at: _Visit) -> None:
        """Guard one name of a place, and queue its value."""
        if not at.is_private:
            self.guard(place, name, spelling, is_item=place is at.value)
        value = read(place, name)
        self.pending += [_Visit(value, spelling, x, at.is_reflected, at.is_private) for x in uses]

    def search(self, values: Iterable[Any], at: _Visit, is_private: bool = False) -> None:
        """Queue values that a wrapper holds, in places that cannot be rebound."""
        is_private |= at.is_private
        self.pending += [_Visit(x, at.spelling, (), at.is_reflected, is_private) for x in values]

    def visit(self, at: _Visit) -> None:
        """Guard and search one value in the way that its type needs, once for each use."""
        value, kind = at.value, type(at.value)
        if value is ABSENT or issubclass(kind, _LEAVES):
            return
        if kind not in _PLAIN:
            at = at._replace(use=())
        if (key := (id(value), at.use, at.is_reflected, at.is_private)) in self.visited:
            return
        self.visited.add(key)
        self.held[id(value)] = value
        if issubclass(kind, np.ndarray):
            self.visit_array(at)
        elif issubclass(kind, _CONTAINERS):
            self.visit_container(at)
        elif kind is FunctionType:
            self.visit_function(at)
        elif kind is tree.TreeDef:
            self.search([value.kind, value.aux, value.children], at, is_private=True)
        elif issubclass(kind, type):
            self.visit_attributes(at._replace(is_private=False, spelling=value.__name__), [], value)
        elif issubclass(kind, ModuleType):
            self.visit_module(at)
        if kind not in _PLAIN and not issubclass(kind, _NO_INSTANCES):
            self.visit_instance(at)

    def visit_array(self, at: _Visit) -> None:
        """Note an array whose elements may be read. `captured.py` decides how to guard it."""
        methods = [step for step in at.use if isinstance(step, str) and step not in _VIEWS]
        if not (methods and methods[0] in _LAYOUT) and not at.is_private:
            spelling, is_computed_with = self.arrays.get(id(at.value), (at.spelling, False))
            self.arrays[id(at.value)] = spelling, is_computed_with or bool(methods)
        if at.value.dtype == object:
            self.search(at.value.flat, at)

    def visit_container(self, at: _Visit) -> None:
        """Guard one item or the length if the code uses no more, and otherwise all the items."""
        container, spelling = at.value, at.spelling
        first, rest = at.use[0] if at.use else None, at.use[1:]
        is_guarded = not at.is_private and not isinstance(container, tuple | frozenset)
        if first in _WRITERS:
            return
        if isinstance(first, Item) and isinstance(container, dict):
            self.follow(container, first.key, f"{spelling}[{first.key!r}]", [rest], at)
        elif isinstance(first, Item) and isinstance(container, list | tuple):
            index: Any = first.key
            if is_guarded and not (isinstance(index, int) and 0 <= index < len(container)):
                self.guard(container, Aspect.LENGTH, f"len({spelling})", is_item=True)
            with contextlib.suppress(IndexError, TypeError):
                spelling = f"{spelling}[{index}]"
                self.pending.append(
                    at._replace(value=container[index], spelling=spelling, use=rest)
                )
                if is_guarded:
                    self.guard(container, index % len(container), spelling, is_item=True)
        elif first == "__len__" and isinstance(container, list | dict):
            if is_guarded:
                self.guard(container, Aspect.LENGTH, f"len({spelling})", is_item=True)
        else:
            for part in (Aspect.ITEMS, Aspect.VALUES)[: 1 + isinstance(container, dict)]:
                if is_guarded:
                    self.guard(container, part, spelling, is_item=True)
                self.visit_items(read(container, part), at)

    def visit_items(self, items: tuple[Any, ...], at: _Visit) -> None:
        kinds = {kind for kind in set(map(type, items)) if not issubclass(kind, _LEAVES)}
        if kinds:  # A long list of numbers is passed over at the speed of C.
            inner = at._replace(spelling=f"{at.spelling}[...]")
            self.search([item for item in items if type(item) in kinds], inner)

    def visit_function(self, at: _Visit) -> None:
        """Guard the code and cells of a function that ran. A library's may hold the user's."""
        function = at.value
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if id(function.__code__) in self.codes:
            self.found_codes.add(id(function.__code__))
            self.guard(function, Aspect.CODE, f"the code of {function.__name__}")
            for name in cells.keys() & self.cells.keys():
                inner = _Visit(None, "", (), name in self.reflected_cells)
                self.follow(cells[name], None, name, self.cells[name], inner)
            self.search(defaults, _Visit(None, f"a default of {function.__name__}"))
        elif not is_users(function.__globals__.get("__name__")):
            self.search([read(cell, None) for cell in cells.values()], at, is_private=True)
        for name in vars(function).keys() & self.attributes.keys():
            self.follow(vars(function), name, f"{at.spelling}.{name}", self.attributes[name], at)
        self.search([vars(function).get("__wrapped__")], at)

    def visit_module(self, at: _Visit) -> None:
        namespace = vars(at.value)
        if is_users(name := namespace.get("__name__")):
            is_reflected = at.is_reflected and not _is_installed(namespace)
            self.visit_attributes(
                _Visit(at.value, at.spelling, (), is_reflected), [namespace], None
            )
        elif not is_library(name):  # This finds the likes of `os.environ`.
            for name in namespace.keys() & self.attributes.keys():
                spelling, uses = f"{at.spelling}.{name}", self.attributes[name]
                self.pending += [_Visit(namespace[name], spelling, use) for use in uses]

    def visit_instance(self, at: _Visit) -> None:
        """Guard an object's attributes, unless it is one of ours, which are all immutable."""
        value, kind = at.value, type(at.value)
        if is_generator(value):
            return
        if hasattr(kind, "__next__") and not at.is_private:
            self.iterators.add(id(value))
        namespace, has_users_class = own_attributes(value), is_users(kind.__module__)
        if issubclass(kind, threading.local | contextvars.ContextVar | weakref.ref):
            self.visit_indirection(at)
        elif str(kind.__module__).startswith("tracer.") and kind is not tree.Partial:
            self.search((namespace or {}).values(), at, is_private=True)
            return
        elif not has_users_class and not issubclass(kind, _CONTAINERS):
            self.visit_wrapper(at, namespace)
        if has_users_class or not at.is_private:
            # Code that is not watched reads these objects' attributes.
            is_opened = kind in tree.NODES or issubclass(kind, collections.abc.Collection)
            is_opened |= is_library(kind.__module__)
            own = [] if namespace is None else [namespace]
            if own and kind.__weakrefoffset__:
                self.instances[id(namespace)] = weakref.ref(value)
            self.visit_attributes(at._replace(is_private=False), own, kind, is_opened)

    def visit_wrapper(self, at: _Visit, namespace: dict[str, Any] | None) -> None:
        """Search a standard object that passes calls on, such as a partial, property or cache."""
        kind = type(at.value)
        if issubclass(kind, _SHARING):
            self.search(gc.get_referents(at.value), at)
        elif kind in weakref.ProxyTypes:
            with contextlib.suppress(ReferenceError):  # A bound method gives the referent away.
                self.search([at.value.__sizeof__.__self__], at)
        elif kind is MethodType:
            self.search([at.value.__func__, at.value.__self__], at._replace(spelling="self"))
        elif issubclass(kind, functools.partial):
            given = [at.value.func, *at.value.args, *at.value.keywords.values()]
            self.search(given, at._replace(is_private=False))
        elif callable(at.value) or hasattr(kind, "__get__"):
            held = [x for x in gc.get_referents(at.value) if x is not namespace]
            namespace = namespace or {}
            # A package's cache grows with every use of that package, and changes no result.
            home = getattr(sys.modules.get(namespace.get("__module__", "")), "__dict__", {})
            is_foreign = is_library(home.get("__name__")) or _is_installed(home)
            self.search([*held, *namespace.values()], at, is_foreign)

    def visit_indirection(self, at: _Visit) -> None:
        """Guard what an object gives that it does not hold: a thread's value, or a weak one."""
        is_local = isinstance(at.value, threading.local)
        for name in self.attributes if is_local else ["get()"]:
            value = read(_reader(at.value, name), Aspect.RESULT)
            if not at.is_private:
                self.guard(at.value, _Indirect(name), f"{at.spelling}.{name}")
            self.search([value], at)

    def visit_attributes(
        self, at: _Visit, own: list[dict[str, Any]], kind: type | None, is_opened: bool = False
    ) -> None:
        """Guard the attributes that may have been read, in each namespace that Python searches.

        The length of each is guarded too, since the code may have found that a name is absent.
        """
        bases = [x for x in getattr(kind, "__mro__", ()) if is_users(x.__module__)]
        namespaces = [*own, *map(_class_attributes, bases)]
        for depth, namespace in enumerate(namespaces):
            is_own = depth < len(own)
            self.guard(namespace, Aspect.LENGTH, f"the set of attributes of {at.spelling}")
            for name, value in list(namespace.items()):
                is_special = not isinstance(name, str) or name.startswith("__")
                is_slot = type(value) is MemberDescriptorType and kind is not at.value
                is_data = is_own or is_slot
                is_method = not is_data and hasattr(type(value), "__get__")
                is_exposed = (at.is_reflected and not is_method) or (is_opened and is_data)
                if (is_exposed and not is_special) or (not is_own and self.has_run(value, name)):
                    uses: Iterable[Use] = _WHOLE
                elif not (uses := self.attributes.get(name, ())):
                    continue
                spelling = f"{at.spelling}.{name}"
                for nearer in namespaces[:depth]:
                    self.guard(nearer, name, spelling)
                place, key = (at.value, value) if is_slot else (namespace, name)
                self.follow(place, key, spelling, uses, at._replace(value=None))

    def has_run(self, member: Any, name: str) -> bool:
        """Return whether a class's member may have been called without being named."""
        if type(member) is FunctionType and is_users(member.__globals__.get("__name__")):
            return id(member.__code__) in self.codes
        return name == "__call__"

    def forget_temporaries(self) -> None:
        """Let go of what nothing else refers to, and then of what only that referred to."""
        count = None
        while count != len(self.held):
            count = len(self.held)
            for key in list(self.held):
                if sys.getrefcount(self.held[key]) <= _HELD_ONLY_HERE:
                    del self.held[key]

    def place_of(self, key: int, name: Any) -> tuple[Any, Any]:
        """Return a guard's place, which holds a function or an instance only weakly."""
        place = self.held[key]
        if name is Aspect.CODE:
            return weakref.ref(place), name
        if isinstance(name, _Indirect):
            return _reader(place, name.attribute), Aspect.RESULT
        instance = self.instances.get(key)
        is_attribute = isinstance(name, str) or name is Aspect.LENGTH
        return instance if is_attribute and instance and instance() is not None else place, name

    def result(self) -> Reached:
        held, guards, may_change_state = self.held, [], False
        for key in filter(held.__contains__, self.places):
            for name, (spelling, is_item) in self.places[key].items():
                may_change_state |= spelling.rpartition(".")[2] in self.written and not is_item
                place, part = self.place_of(key, name)
                guard = Guard(place, part, read(place, part), spelling, (key, name), is_item)
                if not _holds_escaped_value(guard):
                    guards.append(guard)
        return Reached(
            guards,
            [ReadArray(held[key], *found) for key, found in self.arrays.items() if key in held],
            list(filter(is_generator, held.values())),
            not GENERATOR_MAKERS.isdisjoint(self.named),
            may_change_state or not self.iterators.isdisjoint(held),
        )


class _Indirect(NamedTuple):
    """The name in a guard whose value only a call can give."""

    attribute: str


def _reader(owner: Any, attribute: str) -> Any:
    if isinstance(owner, contextvars.ContextVar):
        return owner.get
    if isinstance(owner, weakref.ref):
        return owner
    return functools.partial(getattr, owner, attribute, ABSENT)


def _holds_escaped_value(guard: Guard) -> bool:
    """Return whether the place holds a value of a finished trace, which the function put there."""
    values = guard.value if guard.name in (Aspect.ITEMS, Aspect.VALUES) else [guard.value]
    if not any(issubclass(kind, Tracer) for kind in set(map(type, values))):
        return False
    return any(isinstance(x, Tracer) and x.owner not in OPEN_TRACES for x in values)


def _class_attributes(kind: type) -> dict[str, Any]:
    """Return the dict itself, which the dispatcher watches. A class shows only a proxy of it."""
    (attributes,) = gc.get_referents(vars(kind))
    return attributes if type(attributes) is dict else {}


def _is_installed(namespace: dict[str, Any]) -> bool:
    return "-packages" in str(namespace.get("__file__"))


def _is_foreign_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and not is_users(value.__name__)


def _imported(names: set[str], namespace: dict[str, Any]) -> list[ModuleType]:
    """Return the loaded modules that these names can mean, in absolute or relative imports."""
    parts = str(namespace.get("__package__") or "").split(".")
    packages = [".".join(parts[:length]) for length in range(len(parts) + 1)]
    full = {f"{package}.{name}".strip(".") for package in packages for name in names}
    full |= {name.partition(".")[0] for name in names}
    return [x for x in map(sys.modules.get, full) if isinstance(x, ModuleType)]
