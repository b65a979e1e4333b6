"""What one element of a result is, as an expression in the loop axes.

Axes are numbers. Every index is affine in them and in integer expressions (a gather's indices),
so views of arrays cost nothing but different coefficients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from tracer.core.dtypes import BOOL, INT64, DType
from tracer.core.graph import Shape, Type

AFTER_REDUCTION = -1
"""The `axes` of an expression that uses a reduction's total."""


class Role(Enum):
    INPUT = "input"
    RESULT = "result"
    CONSTANT = "constant"
    TEMPORARY = "temporary"


@dataclass(eq=False)
class Buffer:
    """An array in memory. Only a temporary's layout is ours to choose."""

    shape: Shape
    dtype: DType
    role: Role = Role.TEMPORARY
    position: int = 0
    """Which input, result or constant this is."""
    order: tuple[int, ...] | None = None
    """The dimensions from outermost to innermost, once that is decided."""
    overwrites: Buffer | None = None
    """A buffer whose memory this one may be given, so that they are one for ordering."""
    is_packed: bool = False
    """Whether it is a copy of an operand, in a layout that suits the stages that read it."""

    def __post_init__(self) -> None:
        if self.role is not Role.TEMPORARY:
            self.order = tuple(range(len(self.shape)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def storage(self) -> Buffer:
        return self.overwrites or self

    def strides(self) -> list[int]:
        """Return the step in memory along each dimension, in elements."""
        return _strides(self.shape, self.order)

    def __repr__(self) -> str:
        number = f"{id(self):x}"[-5:] if self.role is Role.TEMPORARY else self.position
        return f"{self.role.value}{number}:{Type(self.shape, self.dtype)}"


class Index(NamedTuple):
    """`offset + sum(coefficient * term)`, where a term is an axis or an int64 expression."""

    terms: tuple[tuple[int | Expr, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(term: int | Expr) -> Index:
        return Index(((term, 1),))

    @staticmethod
    def sum(parts: Iterable[tuple[Index, int]], offset: int = 0) -> Index:
        """Return the sum of `index * scale`, with its axes first and in order."""
        terms: dict[int | Expr, int] = {}
        for index, scale in parts:
            offset += index.offset * scale
            for term, coefficient in index.terms:
                terms[term] = terms.get(term, 0) + coefficient * scale
        kept = [term for term in terms.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda x: x[0] if isinstance(x[0], int) else math.inf)
        return Index(tuple(kept), offset)

    @property
    def axis(self) -> int | None:
        """The axis that this index equals, if it is nothing more."""
        if len(self.terms) == 1 and not self.offset:
            term, coefficient = self.terms[0]
            if coefficient == 1 and isinstance(term, int):
                return term
        return None

    def coefficient(self, axis: int) -> int:
        for term, coefficient in self.terms:
            if term == axis:
                return coefficient
        return 0


def axes_in(indices: Iterable[Index]) -> int:
    axes = 0
    for index in indices:
        for term, _ in index.terms:
            axes |= 1 << term if isinstance(term, int) else term.axes
    return axes


def expressions_in(indices: Iterable[Index]) -> list[Expr]:
    return [term for index in indices for term, _ in index.terms if isinstance(term, Expr)]


class Access(NamedTuple):
    """An element of a buffer. Where `mask` is false no memory is touched."""

    buffer: Buffer
    indices: tuple[Index, ...]
    mask: Expr | None = None

    @property
    def operands(self) -> list[Expr]:
        return expressions_in(self.indices) + ([self.mask] if self.mask else [])

    @property
    def axes(self) -> int:
        return axes_in(self.indices) | (self.mask.axes if self.mask else 0)

    def is_same_element(self, other: Access) -> bool:
        """Tell whether both accesses would be one element, if their buffers were one."""
        return self.buffer.shape == other.buffer.shape and self[1:] == other[1:]

    def flat(self) -> Index:
        """Return the position in memory, in elements."""
        return _flat(self.indices, self.buffer.shape, self.buffer.order)


def _strides(shape: Shape, order: tuple[int, ...] | None) -> list[int]:
    strides, stride = [0] * len(shape), 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension] = stride
        stride *= shape[dimension]
    return strides


@functools.lru_cache(512)  # The passes ask for the same few again and again.
def _flat(indices: tuple[Index, ...], shape: Shape, order: tuple[int, ...] | None) -> Index:
    return Index.sum(zip(indices, _strides(shape, order), strict=True))


class Edge(NamedTuple):
    """An index is wanted from 0 up to `size`, and takes values from `least` to `greatest`."""

    size: int
    least: float
    greatest: float


class Expr:
    """`op` names an elementwise primitive, whose parameters are the attribute, or else is

    - `constant`, of a number;
    - `load`, of an `Access`;
    - `position`, the value of an `Index`;
    - `inside`, whether its operand, an unsigned `position`, is within an `Edge`;
    - `reduce`, of its operand over the stage's reduced axes, by the primitive that it names;
    - `argument`, an int64 that whoever runs the stage supplies, by name.
    """

    __slots__ = ("attribute", "axes", "dtype", "op", "operands")

    def __init__(self, op: str, operands: Sequence[Expr], dtype: DType, attribute: Any) -> None:
        self.op = op
        self.operands = operands
        self.dtype = dtype
        self.attribute = attribute
        self.axes: int = 0
        """A bit for each axis on which the value depends."""
        for operand in operands:
            self.axes |= operand.axes
        if op == "reduce":
            self.axes = AFTER_REDUCTION
        elif op in ("load", "position"):
            self.axes |= axes_in(attribute.indices if op == "load" else [attribute])

    def key(self) -> Hashable:
        """Return a key for CSE, equal for expressions that do the same to the same operands."""
        attribute = self.attribute if self.op in ("load", "position") else repr(self.attribute)
        return self.op, self.dtype, attribute, *self.operands


def constant(number: Any, dtype: DType) -> Expr:
    return Expr("constant", (), dtype, number)


def load(access: Access) -> Expr:
    return Expr("load", access.operands, access.buffer.dtype, access)


def position(index: Index, dtype: DType) -> Expr:
    return Expr("position", expressions_in([index]), dtype, index)


def identity_of(reduction: str, dtype: DType) -> Any:
    """Return the number with which a reduction starts."""
    if reduction in ("add", "mul"):
        return int(reduction == "mul")
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if reduction == "maximum" else np.iinfo(dtype).max
    if dtype.kind == "b":
        return reduction == "minimum"
    return -math.inf if reduction == "maximum" else math.inf


def unless_first(turn: Expr, total: Expr, reduction: str) -> Expr:
    """Return a partial total, or on turn 0 the number with which its reduction starts."""
    is_first = Expr("equal", [turn, constant(0, INT64)], BOOL, {})
    start = constant(identity_of(reduction, total.dtype), total.dtype)
    return Expr("select", [is_first, start, total], total.dtype, {})


def factors_of(reduction: Expr) -> Sequence[Expr]:
    """Return a reduction's term, or its two factors if a sum can take them in one multiply-add."""
    (term,) = reduction.operands
    if reduction.attribute == "add" and term.dtype.kind == "f":
        if term.op == "mul":
            return term.operands
        if term.op == "integer_pow" and term.attribute["exponent"] == 2:
            return [term.operands[0]] * 2
    return [term]


def argument(name: str) -> Expr:
    return Expr("argument", (), INT64, name)


def walk(roots: Iterable[Expr], without: Iterable[Expr] = ()) -> Iterator[Expr]:
    """Yield each expression once, after its operands."""
    seen = set(without)
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for expr in pending[-1]:
            if expr not in seen:
                seen.add(expr)
                path.append(expr)
                pending.append(iter(expr.operands))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()


def bounds(index: Index, extents: Sequence[int]) -> tuple[float, float]:
    """Return the least and greatest value of an index."""
    low = high = index.offset
    for term, coefficient in index.terms:
        if not isinstance(term, int):
            return -math.inf, math.inf
        reach = coefficient * (extents[term] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def reach(index: Index, lengths: Sequence[int]) -> tuple[int, int]:
    """Return how far an index falls and rises along the axes, from the corner of a block."""
    low, high = bounds(Index(tuple(x for x in index.terms if isinstance(x[0], int))), lengths)
    return int(low), int(high)
