"""Inlining: build the expression for one element of a value, through whatever is not stored.

y = exp(transpose(x))       y[i, j] is exp(load x[j, i])
y = pad(x, low=1)           y[i] is load x[i - 1] if inside(i - 1)
"""

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracer import primitives as prim
from tracer.core.dtypes import BOOL, INT32, INT64, UINT32, UINT64, DType
from tracer.core.graph import Node, Shape, Var
from tracer.core.primitive import Kind

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import (
    Access,
    Buffer,
    Edge,
    Expr,
    Index,
    bounds,
    constant,
    load,
    position,
)
from . import views
from .views import Indices


@dataclass
class Home:
    """A home is a value's buffer, with the place in it for each index of the value."""

    buffer: Buffer
    locate: Callable[[Indices], Indices] = tuple


class Alias(NamedTuple):
    """An alias is another value indexed by `prefix`, such as a loop's row of its input."""

    var: Var
    prefix: Indices = ()


Sources = ChainMap[Var, Home | Alias | Node]
"""These say how to get each value. A node is inlined wherever it is used."""


class Elements:
    """This builds the expressions of one stage, and shares the equal ones."""

    def __init__(self, sources: Sources, costs: LoopCosts, extents: Shape) -> None:
        self.sources, self.costs, self.extents = sources, costs, extents
        self.depth: Indices = ()
        """These indices pick the term of a product, along each of its summed axes."""
        self.known: dict[tuple[Var, Indices, Expr | None], Expr] = {}

    def of(self, var: Var, indices: Indices, mask: Expr | None = None) -> Expr:
        """Return an element of `var`. Where `mask` is false the indices may be out of range."""
        key = (var, indices, mask)
        if key not in self.known:
            source = self.sources[var]
            if isinstance(source, Home):
                self.known[key] = load(Access(source.buffer, source.locate(indices), mask))
            elif isinstance(source, Alias):
                self.known[key] = self.of(source.var, source.prefix + indices, mask)
            else:
                self.known[key] = self.compute(source, indices, mask)
        return self.known[key]

    def compute(self, node: Node, indices: Indices, mask: Expr | None = None) -> Expr:
        """Return an element of the node's result, computed from its operands."""
        if node.primitive.kind is Kind.VIEW:
            return self.of(node.inputs[0], views.operand_indices(node, indices), mask)
        if node.primitive.kind is Kind.ELEMENTWISE:
            operands = [self.of(var, indices, mask) for var in node.inputs]
            return Expr(node.primitive.name, operands, node.output.type.dtype, node.params)
        return _ELEMENT_RULES[node.primitive](self, node, indices, mask)

    def _constant(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        return constant(node.params["value"].item(), node.output.type.dtype)

    def _iota(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        type = node.output.type
        if type.size < 2**31 and type.dtype.kind == "f":  # Converting int32 is quickest.
            return converted(position(indices[0], INT32), type.dtype)
        return position(indices[0], type.dtype)

    def _pad_or_concatenate(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        shape, dtype = node.output.type
        value = constant(0, dtype)
        for part, offsets in views.placed_parts(node):
            place = views.shifted(indices, [-offset for offset in offsets])
            value = self.within(part, shape, place, mask, value, joins_rows=True)
        return value

    def _dot(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        *operand_labels, kept = node.params["labels"]
        summed = [label for label in views.dot_sizes(node) if label not in kept]
        along = dict(zip([*kept, *summed], indices + self.depth, strict=True))
        factors = [
            self.or_zero(var, tuple(along[label] for label in labels))
            for var, labels in zip(node.inputs, operand_labels, strict=True)
        ]
        return Expr("mul", factors, node.output.type.dtype, {})

    def _gather(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        operand, *starts = node.inputs
        return self.of(operand, self.windowed(starts, node.params["axes"], indices, mask), mask)

    def windowed(
        self, starts: Sequence[Var], axes: Sequence[int], indices: Indices, mask: Expr | None = None
    ) -> Indices:
        """Return the place in the array of an element that is gathered or scattered."""
        rank = starts[0].type.ndim
        place = list(indices[rank:])
        for axis, start in zip(axes, starts, strict=True):
            moved = _as_index(self.of(start, indices[:rank], mask))
            place[axis] = Index.sum([(place[axis], 1), (moved, 1)])
        return tuple(place)

    def or_zero(self, var: Var, indices: Indices) -> Expr:
        """Return an element of `var`, or zero where the indices leave it."""
        spans = [bounds(index, self.extents) for index in indices]
        sizes = zip(spans, var.type.shape, strict=True)
        frame = tuple(int(max(high + 1, size) - min(low, 0)) for (low, high), size in sizes)
        return self.within(var, frame, indices, None, constant(0, var.type.dtype))

    def within(
        self,
        var: Var,
        frame: Shape,
        indices: Indices,
        mask: Expr | None,
        outside: Expr,
        *,
        joins_rows: bool = False,
    ) -> Expr:
        """Return an element of `var`, which lies in a larger `frame`, or else `outside`."""
        inside = None
        shape = var.type.shape
        limits = list(zip(indices, shape, frame, strict=True))
        if joins_rows and len(shape) > 1 and shape[-1] == frame[-1] < self.costs.short_row_length:
            # With one test along both of the last axes, vectors can run on from row to row.
            along = views.merged(indices, shape, range(len(shape) - 2, len(shape)))
            limits[-2:] = [(along, shape[-2] * shape[-1], frame[-2] * shape[-1])]
        for index, size, whole in limits:
            low, high = bounds(index, self.extents)
            if high < 0 or low >= size or not size:
                return outside
            if size < whole and (low < 0 or high >= size):
                # A negative index wraps to a large one, so one comparison tests both ends.
                unsigned = UINT32 if whole < 2**31 else UINT64
                test = Expr("inside", [position(index, unsigned)], BOOL, Edge(size, low, high))
                inside = _both(inside, test)
        if inside is None:
            return self.of(var, indices, mask)
        mask = _both(mask, inside)
        value = self.of(var, indices, mask)
        is_zero_outside = value.op == "load" and value.attribute.mask is mask
        if is_zero_outside and outside.op == "constant" and repr(outside.attribute) == "0":
            return value
        return Expr("select", [inside, value, outside], var.type.dtype, {})


_ELEMENT_RULES = {
    prim.constant: Elements._constant,
    prim.iota_p: Elements._iota,
    prim.pad_p: Elements._pad_or_concatenate,
    prim.concatenate_p: Elements._pad_or_concatenate,
    prim.dot_p: Elements._dot,
    prim.gather_p: Elements._gather,
}


def converted(expr: Expr, dtype: DType) -> Expr:
    return Expr("convert", [expr], dtype, {"dtype": dtype})


def _both(a: Expr | None, b: Expr) -> Expr:
    return b if a is None else Expr("bitwise_and", [a, b], BOOL, {})


def _as_index(expr: Expr) -> Index:
    """Return an int64 expression as an index, whose affine part then needs no gather."""
    assert expr.dtype == INT64
    if expr.op == "constant":
        return Index((), expr.attribute)
    if expr.op == "position":
        index: Index = expr.attribute
        return index
    if expr.op == "add" and any(x.op in ("constant", "position") for x in expr.operands):
        return Index.sum([(_as_index(x), 1) for x in expr.operands])
    return Index.of(expr)
