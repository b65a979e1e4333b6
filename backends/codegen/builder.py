"""The kernel builder, which does value numbering (CSE), hoisting (LICM) and constant folding.

A pure instruction is made once, and placed outside every loop that it does not depend on. So
generators need no care for either, and LLVM needs no passes for them.

    with k.loop(8) as i:                    v = a * b
        k.store(p, a * b * i + a * b)       loop i < 8: store(p, v * i + v)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracer.core.dtypes import BOOL, INT64, DType
from tracer.core.graph import NumpyArray

from .kernel_ir import COMPARISONS, POINTER, VOID, Function, Module, Operand, Value, wrap

_INTEGER_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "div": 1, "shl": 0, "shr": 0, "or": 0}
# Folding index arithmetic settles the bounds tests of unrolled code, which frees its loads.
_FOLDS = {"add": operator.add, "mul": operator.mul, "lt": operator.lt, "and": operator.and_}


@dataclass
class _Scope:
    floor: int
    """An instruction may be hoisted from this scope as far out as this depth."""
    block: list[Value] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Variable:
    """A variable, such as an accumulator, can be assigned again. It lives in a register."""

    def __init__(self, kernel: Kernel, initial: Value) -> None:
        self._kernel = kernel
        self._dtype, self._lanes = initial.dtype, initial.lanes
        self._slot = kernel.effect("variable", (), POINTER, 1, (self._dtype, self._lanes))
        self.set(initial)

    def get(self) -> Value:
        return self._kernel.effect("get", (self._slot,), self._dtype, self._lanes)

    def set(self, value: Operand) -> None:
        self._kernel.effect("set", (self._slot, self._kernel.cast(value, self._dtype, self._lanes)))


class Kernel:
    """This builds one function of `module`. A type is a dtype, or a dtype and its lanes."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[DType | tuple[DType, int]],
        result: DType | tuple[DType, int] = VOID,
        *,
        exported: bool = False,
    ) -> None:
        self.module = module
        self.parameters = [
            Value(self, "parameter", (), *_with_lanes(type), position)
            for position, type in enumerate(parameters)
        ]
        self.function = Function(name, self.parameters, _with_lanes(result), exported)
        module.functions[name] = self.function
        self._scopes = [_Scope(0, self.function.body)]
        self._known: dict[Hashable, Value] = {}

    # Values

    def constant(self, number: Any, dtype: DType = INT64, lanes: int = 1) -> Value:
        """Return `number` in every lane; a tuple gives a number for each. Integers wrap."""
        key = (repr(number), dtype, lanes)  # repr keeps 0.0 and -0.0 apart
        value = self._known.get(key)
        if value is None:
            value = self._known[key] = Value(self, "constant", (), dtype, lanes, number)
        return value

    def cast(self, operand: Operand, dtype: DType = INT64, lanes: int = 1) -> Value:
        """Make a Python number a constant of this type, or widen a value to these lanes."""
        if isinstance(operand, Value):
            return operand if operand.lanes == lanes else self.splat(operand, lanes)
        return self.constant(operand, dtype, lanes)

    def symbol(self, name: str) -> Value:
        """Return the address of a function or of data, in this module or in the process."""
        return self._known.setdefault(name, Value(self, "symbol", (), POINTER, 1, name))

    def table(self, name: str, values: NumpyArray) -> Value:
        self.module.tables[name] = values
        return self.symbol(name)

    def operate(self, op: str, *operands: Operand) -> Value:
        """Apply one of `ARITHMETIC` or `COMPARISONS`. Scalars are widened to meet vectors."""
        values = self._unify(operands)
        first, last = values[0], values[-1]
        if first.dtype.kind in "iub" and op in _FOLDS and _is_number(first) and _is_number(last):
            result = _FOLDS[op](*[wrap(x.attribute, x.dtype) for x in values])
            return self.constant(result, BOOL if op in COMPARISONS else first.dtype, first.lanes)
        if first.dtype.kind in "iu":
            if last.op == "constant" and last.attribute == _INTEGER_IDENTITIES.get(op):
                return first
            if op in ("div", "rem"):  # These can trap, so they stay behind their guards.
                return self.effect(op, values, first.dtype, first.lanes)
        return self.pure(op, values, BOOL if op in COMPARISONS else first.dtype, first.lanes)

    def fma(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Return `a * b + c`, rounded once on a target that can."""
        return self.operate("fma", a, b, c)

    def select(self, condition: Value, on_true: Operand, on_false: Operand) -> Value:
        a, b = self._unify((on_true, on_false), condition.lanes)
        if _is_number(condition):
            return a if condition.attribute else b
        return self.pure("select", (condition, a, b), a.dtype, a.lanes)

    def convert(self, value: Value, dtype: DType) -> Value:
        """Convert as `astype` does. A float that an integer cannot hold gives some integer."""
        if value.dtype == dtype:
            return value
        if dtype == BOOL:
            return value.differs(0)
        return self.pure("convert", (value,), dtype, value.lanes)

    def bitcast(self, value: Value, dtype: DType) -> Value:
        """Return the same bits in another type of that width, which may be `POINTER`."""
        if value.dtype == dtype:
            return value
        return self.pure("bitcast", (value,), dtype, value.lanes)

    def _unify(self, operands: Sequence[Operand], lanes: int = 1) -> tuple[Value, ...]:
        dtype = INT64
        for operand in operands:
            if isinstance(operand, Value):
                dtype = operand.dtype
                if operand.lanes > lanes:
                    lanes = operand.lanes
        return tuple([self.cast(operand, dtype, lanes) for operand in operands])

    # Lanes

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if value.op == "constant":
            return self.constant(value.attribute, value.dtype, lanes)
        return self.pure("splat", (value,), value.dtype, lanes)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        """Pick lanes from those of `a` followed by those of `b`."""
        if len(order) == 1:
            return self.extract(a if order[0] < a.lanes else b, order[0] % a.lanes)
        return self.pure("shuffle", (a, b), a.dtype, len(order), tuple(order))

    def extract(self, value: Value, lane: int) -> Value:
        return value if value.lanes == 1 else self.pure("extract", (value,), value.dtype, 1, lane)

    def insert(self, vector: Value, lane: int, value: Value) -> Value:
        if vector.lanes == 1:
            return value
        return self.pure("insert", (vector, value), vector.dtype, vector.lanes, lane)

    def any(self, condition: Value) -> Value:
        return condition if condition.lanes == 1 else self.pure("any", (condition,), BOOL, 1)

    # Memory

    def offset(self, pointer: Value, count: Operand, itemsize: int = 1) -> Value:
        """Return the address `count` items further on, or a vector of them for a vector."""
        if not isinstance(count, Value):
            if count == 0:
                return pointer
            count = self.constant(count)
        return self.pure(
            "offset", (pointer, count), POINTER, max(pointer.lanes, count.lanes), itemsize
        )

    def load(
        self,
        pointer: Value,
        dtype: DType,
        lanes: int = 1,
        mask: Value | None = None,
        *,
        unchanging: bool = False,
    ) -> Value:
        """Load consecutive elements, or gather one from each of a vector of addresses.

        Lanes outside `mask` touch no memory, and give zero. An `unchanging` load counts as pure.
        """
        operands = (pointer,) if mask is None else (pointer, mask)
        lanes = max(lanes, pointer.lanes)
        if unchanging:
            return self.pure("load", operands, dtype, lanes, "unchanging")
        return self.effect("load", operands, dtype, lanes)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        self.effect("store", (pointer, value) if mask is None else (pointer, value, mask))

    def prefetch(self, pointer: Value) -> None:
        """Start bringing a line into the second-level cache. Any address is harmless."""
        self.effect("prefetch", (pointer,))

    def allocate(self, nbytes: int) -> Value:
        """Reserve stack memory, aligned for any vector, until the function returns."""
        value = Value(self, "allocate", (), POINTER, 1, nbytes)
        self.function.body.append(value)
        return value

    def variable(self, initial: Operand) -> Variable:
        return Variable(self, initial if isinstance(initial, Value) else self.constant(initial))

    def atomic(self, action: str, pointer: Value, *operands: Operand) -> Value:
        """Act on an int64 and give its old value. The action is `load`, `store`, `add`,
        `exchange` or `compare_exchange` (expected, new); all acquire and release."""
        values = (pointer, *map(self.cast, operands))
        return self.effect("atomic", values, VOID if action == "store" else INT64, 1, action)

    # Control

    def call(
        self, callee: str | Value, *arguments: Operand, result: DType | tuple[DType, int] = VOID
    ) -> Value:
        """Call a function by its name or address. Python integers are passed as int64."""
        target = self.symbol(callee) if isinstance(callee, str) else callee
        values = [x if isinstance(x, Value) else self.constant(x) for x in arguments]
        return self.effect("call", (target, *values), *_with_lanes(result))

    @contextmanager
    def loop(self, count: Operand, *, always_runs: bool = False) -> Iterator[Value]:
        """Loop over 0, 1, ... `count - 1`. Nothing is hoisted from a loop that may not run."""
        count = self.cast(count)
        counter = Value(self, "loop", (count,), count.dtype, 1)
        counter.depth = len(self._scopes)
        always_runs |= count.op == "constant" and count.attribute > 0
        with self._block(counter, lets_out=always_runs):
            yield counter

    @contextmanager
    def forever(self) -> Iterator[None]:
        with self._block(Value(self, "forever", (), VOID, 1)):
            yield

    def leave_if(self, condition: Value) -> None:
        """Leave the innermost loop."""
        with self.when(condition):
            self.effect("leave", ())

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Branch on `condition`. A block that runs `rarely` is laid out of the hot path."""
        with self._block(Value(self, "when", (condition,), VOID, 1, "rarely" if rarely else None)):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Open the other branch of the `when` that has just ended."""
        with self._block(self._scopes[-1].block.pop()):
            yield

    def switch(
        self,
        number: Value,
        starts: Sequence[int],
        generate: Callable[[int], None],
        *,
        rarely: bool = False,
    ) -> None:
        """Run `generate(i)` for the last of `starts` that `number` reaches. All but the first may
        run `rarely`."""

        def choose(first: int, end: int) -> None:
            if end - first == 1:
                return generate(first)
            middle = (first + end) // 2
            with self.when(number >= starts[middle], rarely=rarely):
                choose(middle, end)
            with self.otherwise():
                choose(first, middle)

        choose(0, len(starts))

    def finish(self, result: Operand | None = None) -> None:
        """Return from the function. One without a result also returns at its end."""
        self.effect("return", () if result is None else (self.cast(result, *self.function.result),))

    @contextmanager
    def _block(self, owner: Value, lets_out: bool = False) -> Iterator[None]:
        scope = _Scope(self._scopes[-1].floor if lets_out else len(self._scopes))
        self._scopes.append(scope)
        yield
        self._scopes.pop()
        for key in scope.keys:
            del self._known[key]
        owner.blocks = (*owner.blocks, scope.block)
        self._scopes[-1].block.append(owner)

    # Placing instructions

    def pure(
        self, op: str, operands: tuple[Value, ...], dtype: DType, lanes: int, attribute: Any = None
    ) -> Value:
        """Return an equal instruction that is in scope, or add this one as far out as it may go."""
        key = (op, operands, dtype, lanes, attribute)
        value = self._known.get(key)
        if value is None:
            value = self._known[key] = Value(self, op, operands, dtype, lanes, attribute)
            depth = self._scopes[-1].floor
            for operand in operands:
                if operand.depth > depth:
                    depth = operand.depth
            value.depth, scope = depth, self._scopes[depth]
            scope.block.append(value)
            scope.keys.append(key)
        return value

    def effect(
        self,
        op: str,
        operands: Sequence[Value],
        dtype: DType = VOID,
        lanes: int = 1,
        attribute: Any = None,
    ) -> Value:
        """Add an instruction that is neither merged with another nor moved."""
        value = Value(self, op, operands, dtype, lanes, attribute)
        value.depth = len(self._scopes) - 1
        self._scopes[-1].block.append(value)
        return value


def _with_lanes(type: DType | tuple[DType, int]) -> tuple[DType, int]:
    return (type, 1) if isinstance(type, np.dtype) else type


def _is_number(value: Value) -> bool:
    return value.op == "constant" and not isinstance(value.attribute, tuple)
