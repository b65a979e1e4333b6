"""What a function's code reads, as far as its bytecode shows."""

import dis
import functools
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple


class Item(NamedTuple):
    """A subscript by a constant."""

    key: Hashable


Chain = tuple[str | Item, ...]
"""The attributes and items that are taken one of another."""


class Load(NamedTuple):
    is_global: bool
    name: str
    """Of the variable; empty for a local of nested code."""
    steps: Chain = ()


@functools.lru_cache(maxsize=1024)
def loads(code: CodeType) -> tuple[Load, ...]:
    """What the code, and code nested in it, loads."""
    found: list[Load] = []
    is_open = False
    for operation, name in _instructions(code):
        if is_open and operation in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_ITEM"):
            found[-1] = found[-1]._replace(steps=(*found[-1].steps, name))
        else:
            is_global = operation in ("LOAD_GLOBAL", "LOAD_NAME")
            is_open = is_global or operation == "LOAD_DEREF" or "LOAD_FAST" in operation
            if is_open:
                # An instruction that handles two locals leaves the second on top of the stack.
                found.append(Load(is_global, name[-1] if isinstance(name, tuple) else name))
    for nested in code.co_consts:
        if isinstance(nested, CodeType):
            found += [
                x if x.is_global or x.name in nested.co_freevars else x._replace(name="")
                for x in loads(nested)
            ]
    return tuple(dict.fromkeys(found))


def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Operations and their arguments, where a subscript by a constant is one `LOAD_ITEM`."""
    found: list[tuple[str, Any]] = []
    for instruction in dis.get_instructions(code):
        operation = instruction.opname
        is_subscript = operation == "BINARY_SUBSCR" or (
            operation == "BINARY_OP" and instruction.argrepr == "[]"
        )
        if is_subscript and found[-1][0] == "LOAD_CONST" and not instruction.is_jump_target:
            found[-1] = "LOAD_ITEM", Item(found[-1][1])
        elif operation != "EXTENDED_ARG":
            found.append((operation, instruction.argval))
    return found
