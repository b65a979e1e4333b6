"""What tells the calls of a jitted function apart, and which arguments are static or donated."""

import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import context
from tracer.core.graph import Type
from tracer.core.tree import TreeDef
from tracer.transforms.arguments import Arguments, Function, name_of

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

_Parameter = inspect.Parameter
_POSITIONAL = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_NAMEABLE = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


@dataclass
class Static:
    """A static argument, as a tree node without leaves: its value is part of the structure."""

    value: Any


tree.register_node(Static, lambda node: ((), node.value), lambda value, _: Static(value))


class Selection(NamedTuple):
    """Some of a function's arguments, whether they come by position or by keyword."""

    positions: frozenset[int] = frozenset()
    names: frozenset[str] = frozenset()

    def has(self, key: int | str, positional_count: int) -> bool:
        if isinstance(key, str):
            return key in self.names
        return key in self.positions or key - positional_count in self.positions


def select(function: Function, option: str, numbers: Numbers, names: Names) -> Selection:
    """Return the arguments that `{option}_argnums` and `{option}_argnames` choose."""
    positions = _collect(numbers, operator.index, f"{option}_argnums", "an int")
    keywords = _collect(names, str.__str__, f"{option}_argnames", "a string")
    parameters = _parameters(function) if positions or keywords else None
    if parameters is None:
        return Selection(frozenset(positions), frozenset(keywords))
    kinds = {parameter.kind for parameter in parameters}
    positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL]
    nameable = [parameter.name for parameter in parameters if parameter.kind in _NAMEABLE]
    count = len(positional)
    if _Parameter.VAR_POSITIONAL not in kinds:
        if any(not -count <= position < count for position in positions):
            raise ValueError(
                f"{option}_argnums must count among the {count} positional arguments of "
                f"`{name_of(function)}`, got {sorted(positions)}.\nThey are numbered from 0."
            )
        positions = {position % count for position in positions}
    if _Parameter.VAR_KEYWORD not in kinds and not keywords.issubset(nameable):
        raise ValueError(
            f"{option}_argnames must be among the arguments of `{name_of(function)}`, "
            f"{nameable}, got {sorted(keywords)}."
        )
    for position, parameter in enumerate(positional):
        if parameter.kind in _NAMEABLE and (position in positions or parameter.name in keywords):
            positions.add(position)
            keywords.add(parameter.name)
    return Selection(frozenset(positions), frozenset(keywords))


def _collect(given: Any, convert: Callable[[Any], Any], option: str, expected: str) -> set[Any]:
    if given is None:
        return set()
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    try:
        return {convert(item) for item in (given if is_several else [given])}
    except TypeError:
        raise TypeError(
            f"{option} must be {expected} or a sequence of them, got {given!r:.60}."
        ) from None


def _parameters(function: Function) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Some builtins do not say.
        return None


def _argument_name(function: Function, key: int | str) -> str:
    return key if isinstance(key, str) else Arguments("jit", function, range(key + 1), {}).names[-1]


def flatten_call(
    function: Function, static: Selection, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], TreeDef]:
    """Flatten `(args, kwargs)`, with the static arguments in the structure."""

    def mark(key: int | str, value: Any) -> Any:
        if not static.has(key, len(args)):
            return value
        if isinstance(value, Array) or not _is_hashable(value):
            raise TypeError(
                f"The static argument `{_argument_name(function, key)}` of `{name_of(function)}` "
                f"must be hashable, got {type(value).__name__}: {value!r:.60}.\n"
                "Use a tuple or a frozen dataclass. An array need not be static."
            )
        return Static(value)

    marked = tuple([mark(position, value) for position, value in enumerate(args)])
    return tree.flatten((marked, {name: mark(name, value) for name, value in kwargs.items()}))


def _is_hashable(value: Any) -> bool:
    if isinstance(value, tuple):  # Python's `hash` overflows the C stack on a very deep one.
        tree.flatten(value, is_leaf=lambda item: not isinstance(item, tuple))
    try:
        hash(value)
    except TypeError:
        return False
    return True


class Signature(NamedTuple):
    """Calls with one signature share a program."""

    structure: TreeDef
    """The structure of `(args, kwargs)`."""
    leaves: tuple[tuple[Type, bool], ...]
    """The type of each leaf, and whether it is weak."""
    named_axes: tuple[tuple[Hashable, int], ...]
    """The name and size of the axes of the `vmap`s around the call, which it may ask about."""

    @classmethod
    def of(cls, structure: TreeDef, leaves: Iterable[Any]) -> "Signature":
        """Return the signature of a call that this thread makes with such arrays."""
        axes = tuple([(axis.name, axis.size) for axis in context.named_axes])
        return cls(structure, tuple([(x.type, x.weak) for x in leaves]), axes)

    def arguments(self) -> Iterator[tuple[int | str, TreeDef, range]]:
        """Yield each argument's position or keyword, its structure, and where its leaves are."""
        args, kwargs = self.structure.children
        keys, start = [*range(len(args.children)), *kwargs.aux], 0
        for key, child in zip(keys, args.children + kwargs.children, strict=True):
            yield key, child, range(start, start + child.num_leaves)
            start += child.num_leaves

    def leaves_of(self, selection: Selection) -> tuple[int, ...]:
        count = len(self.structure.children[0].children)
        chosen = [span for key, _, span in self.arguments() if selection.has(key, count)]
        return tuple([position for span in chosen for position in span])

    def difference(self, other: "Signature", function: Function) -> tuple[str, str, str]:
        """Return words for the first difference from `other`, for its old and its new value."""
        earlier = {key: (child, span) for key, child, span in other.arguments()}
        for key, child, span in self.arguments():
            if key not in earlier:
                break
            old_child, old_span = earlier[key]
            name = _argument_name(function, key)
            if child != old_child:
                if child.kind is Static:
                    values = f"{old_child.aux!r:.60}", f"{child.aux!r:.60}"
                    return f"the value of the static argument `{name}`", *values
                structures = f"{old_child!s:.200}", f"{child!s:.200}"
                return f"the structure of the argument `{name}`", *structures
            for path, new, old in zip(tree.leaf_paths(child), span, old_span, strict=True):
                if self.leaves[new] != other.leaves[old]:
                    types = _show_leaf(*other.leaves[old]), _show_leaf(*self.leaves[new])
                    return f"the shape or dtype of `{name}{path}`", *types
        return "the set of arguments", str([*earlier]), str([key for key, _, _ in self.arguments()])


def _show_leaf(type: Type, weak: bool) -> str:
    return f"weak {type}" if weak else str(type)
