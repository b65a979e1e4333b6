"""The kernel IR: functions of structured loops over typed scalar and vector values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tracer.core.dtypes import DType, short_name
from tracer.core.errors import InvalidIRError
from tracer.core.graph import NumpyArray

POINTER: DType = np.dtype(object)
VOID: DType = np.dtype("V1")

SCALING = frozenset({"scale", "exponent", "significand", "inverse_root"})
"""These act on one vector register, and `maths/floats.py` has portable forms of them.

They give x 2^n; floor(log2 |x|); x / 2^exponent, which is 1 for zero and infinity and NaN if
negative; and 14 bits of 1 / sqrt(x).
"""

ARITHMETIC = SCALING.union(
    {"add", "sub", "mul", "div", "rem", "and", "or", "xor", "shl", "shr", "neg", "abs"}
    | {"fma", "sqrt", "floor", "ceil", "round", "trunc", "copysign"}
)
"""These have one type for their operands and result, and mean what the machine's own do.

Integers wrap, `div` and `rem` truncate and must not overflow or meet zero, and shifts stay below
the width.
"""

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})


class Recorder(Protocol):
    def operate(self, op: str, *operands: Any) -> Value: ...


def _operator(op: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.kernel.operate(op, a, b)


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda a, b: a.kernel.operate(op, b, a)


class Value:
    """An instruction stands for the SSA value that it gives: `lanes` elements of `dtype`.

    Operators record further instructions, and take Python numbers as constants.
    """

    __slots__ = ("attribute", "blocks", "depth", "dtype", "kernel", "lanes", "op", "operands")

    def __init__(
        self,
        kernel: Recorder,
        op: str,
        operands: Sequence[Value],
        dtype: DType,
        lanes: int,
        attribute: Any = None,
    ) -> None:
        self.kernel = kernel
        self.op = op
        self.operands = operands
        self.dtype = dtype
        self.lanes = lanes
        self.attribute = attribute
        self.blocks: Sequence[list[Value]] = ()
        self.depth = 0
        """So many blocks enclose the value's definition."""

    __add__ = __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__ = __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __mod__ = _operator("rem")
    __and__ = _operator("and")
    __or__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    equals = _operator("eq")
    differs = _operator("ne")
    """Unlike the other comparisons, this is true if either side is NaN."""

    def __neg__(self) -> Value:
        return self.kernel.operate("neg", self)

    def __abs__(self) -> Value:
        return self.kernel.operate("abs", self)

    def __invert__(self) -> Value:
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("A kernel value is not known yet: use `when` or `select`.")


Operand = Value | int | float

FLOATING = frozenset({"constant", "parameter", "symbol"})
"""These values stand in no block, and are in scope everywhere."""


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Value]
    result: tuple[DType, int] = (VOID, 1)
    exported: bool = False
    body: list[Value] = field(default_factory=list)

    def __repr__(self) -> str:
        names: dict[Value, str] = {}
        parameters = ", ".join(_declare(value, names) for value in self.parameters)
        return "\n".join([f"kernel {self.name}({parameters}):", *_format(self.body, names, "  ")])


@dataclass(eq=False)
class Module:
    """A module is compiled as a whole. A symbol that it lacks is found when it is loaded."""

    functions: dict[str, Function] = field(default_factory=dict)
    tables: dict[str, NumpyArray] = field(default_factory=dict)
    """These hold read-only data."""
    has_fma: bool = True
    """This says whether the target rounds `fma` once."""
    has_scaling: bool = False
    """This says whether the target has the `SCALING` operations."""
    listener: Listener | None = None

    def announce(self, function: Function) -> None:
        """Nothing more will be added to this function, so it may be compiled ahead of the rest."""
        if self.listener:
            self.listener(self, function)

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.functions.values()))


Listener = Callable[[Module, Function], None]


def wrap(number: int, dtype: DType) -> int:
    """Return the value that an integer constant has in its type."""
    if dtype.kind == "b":
        return int(bool(number))
    count = 1 << dtype.itemsize * 8
    least = -count // 2 if dtype.kind == "i" else 0
    return (int(number) - least) % count + least


def base_of(pointer: Value) -> Value:
    """Return the address from which `pointer` is derived, such as a parameter."""
    while pointer.op in ("offset", "splat", "select"):
        pointer = pointer.operands[pointer.op == "select"]
    return pointer


def check(module: Module) -> None:
    """Raise unless every operand is in scope and every operation's types agree."""
    for function in module.functions.values():
        _check_block(function, function.body, set())


def _check_block(function: Function, block: Sequence[Value], outer: set[Value]) -> None:
    visible = set(outer)
    for value in block:
        fault = _type_fault(value)
        if any(x.op not in FLOATING and x not in visible for x in value.operands):
            fault = "uses a value that is out of scope"
        if fault:
            raise InvalidIRError(f"{value.op} {fault}, in\n{function}")
        for inner in value.blocks:
            _check_block(function, inner, visible | {value})
        if not value.blocks:
            visible.add(value)


def _type_fault(value: Value) -> str | None:
    operands = value.operands[1:] if value.op == "select" else value.operands
    types = {(x.dtype, x.lanes) for x in operands}
    if value.op in ARITHMETIC or value.op == "select":
        types.add((value.dtype, value.lanes))
    elif value.op not in COMPARISONS:
        return None
    return "mixes types" if len(types) > 1 else None


def _type_name(value: Value) -> str:
    name = "pointer" if value.dtype == POINTER else short_name(value.dtype)
    return name if value.lanes == 1 else f"{name}x{value.lanes}"


def _declare(value: Value, names: dict[Value, str]) -> str:
    names[value] = f"v{len(names)}"
    return f"{names[value]}: {_type_name(value)}"


def _format(block: Sequence[Value], names: dict[Value, str], indent: str) -> Iterator[str]:
    for value in block:
        arguments = [names.get(x) or str(x.attribute) for x in value.operands]
        if value.attribute is not None:
            arguments.append(str(value.attribute))
        target = "" if value.dtype == VOID else f"{_declare(value, names)} = "
        yield f"{indent}{target}{value.op}({', '.join(arguments)}){':' if value.blocks else ''}"
        for position, inner in enumerate(value.blocks):
            if position:
                yield f"{indent}otherwise:"
            yield from _format(inner, names, indent + "  ")
