"""What a traced function read from outside itself, so that it is traced again when that changes.

Guards cover the globals and closure cells that a function's code names, the attributes that it
takes of instances, classes and modules (`self.weights`, `Config.rate`), and the same for the user's
functions among those.
"""

import dis
import functools
import gc
import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from tracer.core.tree import static_key

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)
_LIBRARIES = frozenset({"tracer", "numpy", "scipy"})
# A container with more items than this is taken for data, and not searched for functions.
_MOST_ITEMS_SEARCHED = 256
_ABSENT = object()

Chain = tuple[str, ...]
"""A variable's name, and the attributes that are then taken one of another."""


@dataclass(frozen=True, eq=False)
class Guard:
    place: dict[str, Any] | CellType
    name: str
    value: Any
    spelling: str
    """How the user's code refers to it."""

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
        search.visit(root, reader=None)
    while search.pending:
        search.scan(*search.pending.pop())
    return list(search.guards.values())


def _read(place: dict[str, Any] | CellType, name: str) -> Any:
    if isinstance(place, dict):
        return place.get(name, _ABSENT)
    try:
        return place.cell_contents
    except ValueError:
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


def _namespaces(value: Any, reader: str) -> list[dict[str, Any]]:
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
        self.guards: dict[tuple[int, str], Guard] = {}
        self.pending: list[tuple[FunctionType, Any]] = []
        self._visited: dict[tuple[int, int], Any] = {}

    def visit(self, value: Any, reader: str | None, owner: Any = None) -> None:
        """Find the functions that using `value` may call. `owner` is what a method is bound to."""
        if isinstance(value, _SCALARS) or (id(value), id(owner)) in self._visited:
            return
        self._visited[id(value), id(owner)] = value, owner
        inner: Iterable[Any] = ()
        if isinstance(value, MethodType):
            self.visit(value.__func__, reader, value.__self__)
        elif isinstance(value, functools.partial):
            inner = (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, property):
            self.visit(value.fget, reader, owner)
        elif isinstance(value, classmethod):
            self.visit(value.__func__, reader, owner if isinstance(owner, type) else type(owner))
        elif isinstance(value, staticmethod):
            inner = (value.__func__,)
        elif isinstance(value, tuple | list | dict) and len(value) <= _MOST_ITEMS_SEARCHED:
            inner = list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, FunctionType):
            if _is_users(value.__globals__, reader):
                self.pending.append((value, owner))
        elif isinstance(value, type):
            for name in ("__init__", "__call__"):
                self.visit(inspect.getattr_static(value, name, None), reader, value)
        elif callable(value):
            self.visit(inspect.getattr_static(type(value), "__call__"), reader, value)
        for item in inner:
            self.visit(item, reader)
        if callable(value) and "__wrapped__" in (attributes := _own_attributes(value)):
            self.visit(attributes["__wrapped__"], reader, owner)
            self.visit(attributes.get("_rules"), reader)  # of a custom derivative

    def scan(self, function: FunctionType, owner: Any) -> None:
        code, reader = function.__code__, _package(function.__globals__)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        receiver = code.co_varnames[0] if owner is not None and code.co_argcount else None
        for is_global, chain in _chains(code):
            name = chain[0]
            if is_global or name in cells:
                place = function.__globals__ if is_global else cells[name]
                if _read(place, name) is not _ABSENT:
                    self.follow(self.guard(place, chain[:1]), chain, reader)
            elif name == receiver:
                self.follow(owner, chain, reader)
        self.visit(function.__defaults__, reader)
        self.visit(function.__kwdefaults__, reader)

    def guard(self, place: dict[str, Any] | CellType, chain: Chain) -> Any:
        name = chain[-1]
        value = _read(place, name)
        self.guards.setdefault((id(place), name), Guard(place, name, value, ".".join(chain)))
        return value

    def follow(self, value: Any, chain: Chain, reader: str) -> None:
        """Guard the attributes that `chain` takes of `value`, without running any user code."""
        for length, name in enumerate(chain[1:], start=2):
            if isinstance(value, ModuleType) and not _is_users(vars(value), reader):
                return
            places = _namespaces(value, reader)
            depth = next((i for i, place in enumerate(places) if name in place), -1)
            for place in places[: depth + 1]:
                self.guard(place, chain[:length])
            kind = value if isinstance(value, type) else type(value)
            found = places[depth][name] if depth >= 0 else inspect.getattr_static(kind, name, None)
            is_inherited = depth != 0 or isinstance(value, type)
            if depth < 0 or (is_inherited and hasattr(type(found), "__get__")):
                self.visit(found, reader, value)  # A method or property is bound to `value`.
                return
            value = found
        self.visit(value, reader)


@functools.lru_cache(maxsize=1024)
def _chains(code: CodeType) -> tuple[tuple[bool, Chain], ...]:
    """What the code, and code nested in it, loads: whether it starts at a global, and the chain."""
    found: list[tuple[bool, Chain]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and is_open:
            found[-1] = found[-1][0], (*found[-1][1], name)
        elif operation != "EXTENDED_ARG":
            is_global = operation in ("LOAD_GLOBAL", "LOAD_NAME")
            is_open = is_global or operation == "LOAD_DEREF" or "LOAD_FAST" in operation
            if is_open:
                # An instruction that handles two locals leaves the second on top of the stack.
                found.append((is_global, (name[-1] if isinstance(name, tuple) else name,)))
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            found += [
                (is_global, chain)
                for is_global, chain in _chains(nested)
                if is_global or chain[0] in nested.co_freevars
            ]
    return tuple(dict.fromkeys(found))
