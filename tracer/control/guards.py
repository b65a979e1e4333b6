"""What a traced function read from outside itself, so that it is traced again when that changes.

Guards cover the globals and closure cells that a function's code names, the attributes that it
takes of instances, classes and modules (`self.weights`, `Config.rate`), the items of lists and
dicts, and the same for the user's functions among those. They do not look inside a NumPy array.
"""

import functools
import gc
import inspect
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from tracer.control.bytecode import Chain, Item, loads
from tracer.core.array import Array
from tracer.core.tree import static_key

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_OPAQUE = (*_SCALARS, type(None), np.ndarray, Array)
_LIBRARIES = frozenset({"tracer", "numpy", "scipy"})
_MUTATORS = frozenset({"append", "clear", "extend", "insert", "update"})
# Each guard costs every call some nanoseconds. Containers past these limits are taken for data.
_MOST_ITEMS_SEARCHED = 256
_MOST_GUARDS = 4096
_ABSENT = object()
LENGTH = object()
"""The name in a guard on the length of a list or dict."""


@dataclass(frozen=True, eq=False)
class Guard:
    place: Any
    """A dict, a list, a cell or an object with slots."""
    name: Any
    """A key, an index, `LENGTH` or the descriptor of a slot."""
    value: Any
    spelling: str
    """How the user's code refers to it."""
    is_item: bool
    """Whether it is of the contents of a list or dict."""

    @property
    def is_by_value(self) -> bool:
        return isinstance(self.value, _SCALARS) or self.value is None

    @property
    def is_absent(self) -> bool:
        """Whether this guards against a new attribute that would hide an inherited one."""
        return self.value is _ABSENT

    def holds(self) -> bool:
        now = _read(self.place, self.name)
        if now is self.value:
            return True
        is_comparable = self.is_by_value and type(now) is type(self.value)
        return is_comparable and static_key(now) == static_key(self.value)


def find_guards(roots: Iterable[Any]) -> list[Guard]:
    """Guards on the present values of what the callables among `roots` read."""
    search = _Search()
    for root in roots:
        search.visit(root, type(root).__name__, reader=None)
    search.finish()
    return list(search.guards.values())


def _read(place: Any, name: Any) -> Any:
    if name is LENGTH:
        return (dict if isinstance(place, dict) else list).__len__(place)
    try:
        if isinstance(name, MemberDescriptorType):
            return name.__get__(place)
        if isinstance(place, dict):
            return dict.get(place, name, _ABSENT)
        return place.cell_contents if isinstance(place, CellType) else list.__getitem__(place, name)
    except (AttributeError, IndexError, ValueError):
        return _ABSENT


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_users(namespace: dict[str, Any], reader: str | None) -> bool:
    """Whether a module is the user's, when code of the package `reader` names something in it.

    An installed package is the user's only if it is where the search began.
    """
    package = _package(namespace)
    if package in _LIBRARIES or package in sys.stdlib_module_names:
        return False
    file = str(namespace.get("__file__"))
    return reader in (None, package) or not ("site-packages" in file or "dist-packages" in file)


def _own_attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, type):
        # The dispatcher watches the dict itself, of which a class shows only a read-only proxy.
        (attributes,) = gc.get_referents(vars(value))
        return attributes if type(attributes) is dict else {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return attributes if type(attributes) is dict else {}


def _namespaces(value: Any, reader: str | None) -> list[dict[str, Any]]:
    """Where the user may have put an attribute of `value`, in the order that Python searches."""
    is_class = isinstance(value, type)
    classes = [
        _own_attributes(kind)
        for kind in (value if is_class else type(value)).__mro__
        if _is_users(_own_attributes(sys.modules.get(kind.__module__)), reader)
    ]
    return classes if is_class else [_own_attributes(value), *classes]


class _Search:
    def __init__(self) -> None:
        self.guards: dict[tuple[int, Hashable], Guard] = {}
        self._pending: list[tuple[FunctionType, Any]] = []
        self._visited: dict[tuple[int, int], Any] = {}
        # A parameter or other local may be any object that the code passes around whole. So what
        # is taken of a local is guarded in each of those that has it. Both go by attribute name.
        self._passed: defaultdict[Hashable, list[tuple[Any, str]]] = defaultdict(list)
        self._taken: defaultdict[Hashable, dict[Chain, str]] = defaultdict(dict)
        self._matches: list[tuple[Any, str, Chain, str]] = []

    def finish(self) -> None:
        while self._pending or self._matches:
            if self._pending:
                self.scan(*self._pending.pop())
            elif len(self.guards) < _MOST_GUARDS:
                self.follow(*self._matches.pop())
            else:
                self._matches.clear()

    def note_passed(self, value: Any, spelling: str, reader: str | None) -> None:
        for name in {name for place in _namespaces(value, reader) for name in place}:
            self._passed[name].append((value, spelling))
            self._matches += [(value, spelling, *taken) for taken in self._taken[name].items()]

    def note_taken(self, steps: Chain, reader: str) -> None:
        if steps not in self._taken[steps[0]]:
            self._taken[steps[0]][steps] = reader
            self._matches += [(*passed, steps, reader) for passed in self._passed[steps[0]]]

    def visit(self, value: Any, spelling: str, reader: str | None, owner: Any = None) -> None:
        """Find what using `value` may call or read. `owner` is what a method is bound to."""
        if isinstance(value, _OPAQUE) or (id(value), id(owner)) in self._visited:
            return
        self._visited[id(value), id(owner)] = value, owner
        inner: Iterable[Any] = ()
        if isinstance(value, MethodType):
            self.visit(value.__func__, spelling, reader, value.__self__)
        elif isinstance(value, functools.partial):
            inner = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            self.visit(value.fget, spelling, reader, owner)
        elif isinstance(value, classmethod):
            kind = owner if isinstance(owner, type) else type(owner)
            self.visit(value.__func__, spelling, reader, kind)
        elif isinstance(value, staticmethod):
            inner = (value.__func__,)
        elif isinstance(value, tuple | list | dict):
            self.visit_items(value, spelling, reader)
        elif isinstance(value, FunctionType):
            if _is_users(value.__globals__, reader):
                self._pending.append((value, owner))
        else:
            self.visit_object(value, spelling, reader)
        for item in inner:
            self.visit(item, spelling, reader)
        if callable(value) and "__wrapped__" in (attributes := _own_attributes(value)):
            self.visit(attributes["__wrapped__"], spelling, reader, owner)
            self.visit(attributes.get("_rules"), spelling, reader)  # of a custom derivative

    def visit_object(self, value: Any, spelling: str, reader: str | None) -> None:
        if callable(value):
            kind = value if isinstance(value, type) else type(value)
            for name in ("__init__", "__call__") if kind is value else ("__call__",):
                self.visit(inspect.getattr_static(kind, name, None), spelling, reader, value)
        if len(self.guards) < _MOST_GUARDS:
            self.note_passed(value, spelling, reader)

    def visit_items(self, container: Any, spelling: str, reader: str | None) -> None:
        is_guarded = not isinstance(container, tuple) and len(self.guards) < _MOST_GUARDS
        if is_guarded:
            self.guard(container, LENGTH, f"len({spelling})", is_item=True)
        if len(container) <= _MOST_ITEMS_SEARCHED:
            items = dict.items(container) if isinstance(container, dict) else enumerate(container)
            for key, item in list(items):
                if is_guarded:
                    self.guard(container, key, f"{spelling}[{key!r}]", is_item=True)
                self.visit(item, f"{spelling}[{key!r}]", reader)

    def scan(self, function: FunctionType, owner: Any) -> None:
        code, reader = function.__code__, _package(function.__globals__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        receiver = code.co_varnames[0] if owner is not None and code.co_argcount else None
        for is_global, name, steps in loads(code):
            if is_global or name in cells:
                place = function.__globals__ if is_global else cells[name]
                if _read(place, name) is not _ABSENT:
                    self.follow(self.guard(place, name, name), name, steps, reader)
            elif name == receiver:
                self.follow(owner, name, steps, reader)
            elif steps:
                self.note_taken(steps, reader)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.visit(default, "a default argument", reader)

    def guard(self, place: Any, name: Hashable, spelling: str, *, is_item: bool = False) -> Any:
        value = _read(place, name)
        self.guards.setdefault((id(place), name), Guard(place, name, value, spelling, is_item))
        return value

    def follow(self, value: Any, spelling: str, steps: Chain, reader: str) -> None:
        """Guard what `steps` take of `value`, without running any user code."""
        for step in steps:
            if isinstance(step, Item):
                if type(value) is not dict:
                    break
                spelling += f"[{step.key!r}]"
                value = self.guard(value, step.key, spelling, is_item=True)
                continue
            if isinstance(value, ModuleType) and not _is_users(vars(value), reader):
                return
            places = _namespaces(value, reader)
            depth = next((i for i, place in enumerate(places) if step in place), -1)
            if depth < 0 and isinstance(value, tuple | list | dict) and step not in _MUTATORS:
                break
            spelling += f".{step}"
            for place in places[: depth + 1]:
                self.guard(place, step, spelling)
            kind = value if isinstance(value, type) else type(value)
            found = places[depth][step] if depth >= 0 else inspect.getattr_static(kind, step, None)
            is_inherited = depth != 0 or isinstance(value, type)
            if depth > 0 and kind is not value and isinstance(found, MemberDescriptorType):
                found = self.guard(value, found, spelling)
            elif depth < 0 or (is_inherited and hasattr(type(found), "__get__")):
                self.visit(found, spelling, reader, value)  # A method is bound to `value`.
                return
            value = found
        self.visit(value, spelling, reader)
