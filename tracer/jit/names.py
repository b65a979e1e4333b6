"""The names that a code object may read, and how much of each value it may use.

Every name in the code counts as a variable and as an attribute, and its value as used whole. The
instructions only ever narrow that, where they are ones that we know. So a new version of Python
can cost a guard too many, but never a guard too few.

    options["rate"] * x.T    reads the item "rate" of the variable `options`, and the attribute `T`
"""

import dis
import functools
from collections import defaultdict
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple


class Item(NamedTuple):
    """A subscript by a constant."""

    key: Hashable


Use = tuple[str | Item, ...]
"""The attributes and items that are taken of a value, one of another, before it is passed on."""
Uses = defaultdict[str, set[Use]]

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_PLAIN_LOADS = (*_VARIABLE_LOADS, "LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_CONST")
_NO_READS = ("LOAD_CLOSURE", "MAKE_CELL", "IMPORT_NAME")
_IMPORTERS = frozenset({"__import__", "import_module"})
_LOOKUPS = ("getattr", "hasattr")
_REFLECTION = frozenset({
    "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "dir", "getmembers",
    "locals", "methodcaller", "vars", *_LOOKUPS,
})  # fmt: skip
"""The names of ways to read attributes that the code does not spell."""


class _Instruction(NamedTuple):
    operation: str
    argument: Any = None
    is_named: bool = False


class Names:
    """What one code object reads and writes by name. The code nested in it has its own."""

    def __init__(self, code: CodeType) -> None:
        self.variables: Uses = defaultdict(set)
        self.attributes: Uses = defaultdict(set)
        self.written: set[str] = set()
        imports = not _IMPORTERS.isdisjoint(code.co_names)
        self.modules = {x for x in code.co_consts if imports and isinstance(x, str)}
        """The names under which it may import a module."""
        self.reflects_on: set[str | None] = set()
        """The variables whose attributes it may read by computed names. None stands for any."""
        instructions = _instructions(code)
        for position, (operation, name, is_named) in enumerate(instructions):
            if operation == "MATCH_CLASS":
                self.reflects_on.add(None)
            elif operation == "IMPORT_NAME":
                self.modules.add(name)
            elif is_named and operation.startswith(("STORE_", "DELETE_")):
                self.written.add(name)
            elif is_named and operation not in _NO_READS:
                self._note_read(instructions, position)
        # A name that the instructions do not show in any known way may be used in every way.
        shown = {x.argument for x in instructions if type(x.argument) is str}
        for name in {*code.co_names} - shown:
            self.variables[name].add(())
            self.attributes[name].add(())

    def _note_read(self, instructions: list[_Instruction], position: int) -> None:
        operation, name, _ = instructions[position]
        use, end = _use(instructions, position)
        if operation == "LOAD_GLOBAL" and name in _LOOKUPS:
            self._note_lookup(instructions, position)
        elif name in _REFLECTION:
            self.reflects_on.add(None)
        # The count in `calls += 1` flows nowhere but back into its variable.
        if use or instructions[end : end + 2] != _INCREMENT:
            if operation not in _ATTRIBUTE_LOADS:
                self.variables[name].add(use)
            if operation not in _VARIABLE_LOADS:
                self.attributes[name].add(use)

    def _note_lookup(self, instructions: list[_Instruction], position: int) -> None:
        """Narrow a call of `getattr` or `hasattr` whose arguments are all names or constants."""
        arguments, end = [], position + 1
        while instructions[end].operation in _PLAIN_LOADS:
            arguments.append(instructions[end])
            _, end = _use(instructions, end)
        if len(arguments) < 2 or instructions[end] != _Instruction("CALL", len(arguments)):
            self.reflects_on.add(None)
        elif arguments[1].operation == "LOAD_CONST" and isinstance(arguments[1].argument, str):
            self.attributes[arguments[1].argument].add(())
        else:
            self.reflects_on.add(arguments[0].argument if arguments[0].is_named else None)


names_of = functools.lru_cache(4096)(Names)

_INCREMENT = [_Instruction("LOAD_CONST", 1), _Instruction("+=")]


def _use(instructions: list[_Instruction], position: int) -> tuple[Use, int]:
    """Return the use of the value that is loaded at `position`, and where that use ends."""
    steps: list[str | Item] = []
    end = position + 1
    while instructions[end].operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_ITEM"):
        steps.append(instructions[end].argument)
        end += 1
    start = position
    while start and instructions[start].operation in ("LOAD_ATTR", "LOAD_ITEM"):
        start -= 1
    if (
        instructions[start - 1] == _Instruction("LOAD_GLOBAL", "len", True)
        and instructions[start].operation in _PLAIN_LOADS
        and instructions[end] == _Instruction("CALL", 1)
    ):
        steps.append("__len__")
    return tuple(steps), end


def _instructions(code: CodeType) -> list[_Instruction]:
    """Return the instructions in one spelling, where a constant subscript is one `LOAD_ITEM`."""
    found: list[_Instruction] = []
    names, is_target = {*code.co_names, *code.co_freevars}, False
    for each in dis.get_instructions(code):
        operation, argument = each.opname, each.argval
        is_target |= each.is_jump_target
        if operation in ("EXTENDED_ARG", "PRECALL"):
            continue
        if is_target:  # Values from another path arrive here, so no pattern may run through.
            found.append(_Instruction("LABEL"))
        is_target = False
        if operation == "BINARY_OP":
            operation, argument = each.argrepr, None
        if operation in ("[]", "BINARY_SUBSCR") and found[-1].operation == "LOAD_CONST":
            key = found.pop().argument
            is_item = type(key) in (int, str)
            found.append(_Instruction("LOAD_ITEM", Item(key)) if is_item else _Instruction("[]"))
        else:
            operation = operation.replace("LOAD_SMALL_INT", "LOAD_CONST")
            is_named = type(argument) is str and argument in names
            is_named &= operation != "LOAD_CONST" and "_FAST" not in operation
            found.append(_Instruction(operation, argument, is_named))
    return found
