"""Lowers a graph to stages. Views and inlined operations vanish into the stages that use them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tracer.core.dtypes import BOOL, INT32, UINT32, UINT64
from tracer.core.graph import Graph, Node, NumpyArray, Shape, Var, prune

from . import views
from .expressions import Access, Buffer, Expr, Role, constant, identity_of, load, position
from .inlining import REDUCTIONS, VIEWS, dot_sizes, stored_values
from .stages import Stage, Store, own_indices
from .views import Indices


@dataclass
class Program:
    stages: list[Stage]
    inputs: list[Buffer]
    results: list[Buffer]
    constants: list[NumpyArray]


@dataclass
class _Home:
    """Where a value is kept: a buffer, and the element of it for each index of the value."""

    buffer: Buffer
    locate: Callable[[Indices], Indices] = tuple


def lower(graph: Graph) -> Program:
    return _Lowering(graph).program


class _Lowering:
    def __init__(self, graph: Graph) -> None:
        self.producers = {var: node for node in graph.nodes for var in node.outputs}
        self.homes: dict[Var, _Home] = {}
        self.program = Program([], [], [], [])
        for number, var in enumerate(graph.inputs):
            self.program.inputs.append(Buffer(*var.type, Role.INPUT, number))
            self.homes[var] = _Home(self.program.inputs[-1])
        # A result is computed straight into its buffer, and any second use of it is a copy.
        self.destinations: dict[Var, list[Buffer]] = {}
        graph = prune(Graph(graph.inputs, graph.nodes, [*map(self.before_reshapes, graph.outputs)]))
        for number, var in enumerate(graph.outputs):
            self.program.results.append(Buffer(*var.type, Role.RESULT, number))
            self.destinations.setdefault(var, []).append(self.program.results[-1])
        stored = stored_values(graph)
        for node in graph.nodes:
            if node.output.type.size:
                self.lower_node(node, node.output in stored)
        for var, buffers in self.destinations.items():
            for buffer in buffers:
                self.add_map(var, _Home(buffer))

    def before_reshapes(self, var: Var) -> Var:
        while var in self.producers and self.producers[var].primitive.name == "reshape":
            var = self.producers[var].inputs[0]
        return var

    def new_home(self, var: Var) -> _Home:
        waiting = self.destinations.get(var)
        return _Home(waiting.pop() if waiting else Buffer(*var.type))

    def lower_node(self, node: Node, is_stored: bool) -> None:
        name, var = node.primitive.name, node.output
        if name == "constant" and var.type.size > 1:
            number = len(self.program.constants)
            self.program.constants.append(np.require(node.params["value"], requirements=["C", "A"]))
            self.homes[var] = _Home(Buffer(*var.type, Role.CONSTANT, number))
        elif name in REDUCTIONS:
            self.lower_reduction(node)
        elif name == "dot":
            self.lower_dot(node)
        elif name == "concatenate":
            self.lower_concatenate(node)
        elif views.merges_dimensions(node):
            self.lower_reshape(node)
        elif is_stored or (var in self.destinations and name not in VIEWS):
            self.homes[var] = self.add_map(var, self.new_home(var))

    def add_map(self, var: Var, home: _Home) -> _Home:
        if var.type.size:
            indices, extents = own_indices(var.type.shape)
            value = _Elements(self, extents).of(var, indices)
            access = Access(home.buffer, home.locate(indices))
            self.program.stages.append(Stage(extents, [Store(access, value)]))
        return home

    def add_reduction(
        self, var: Var, how: str, sizes: Shape, term: Callable[["_Elements", Indices], Expr]
    ) -> None:
        """`term` takes the indices of the result, followed by those of the reduced `sizes`."""
        outer, outer_extents = own_indices(var.type.shape)
        inner, inner_extents = own_indices(sizes, len(outer_extents))
        extents, dtype = outer_extents + inner_extents, var.type.dtype
        if 0 in sizes:
            extents, value = outer_extents, constant(identity_of(how, dtype), dtype)
        else:
            value = term(_Elements(self, extents), outer + inner)
            value = Expr("reduce", [value], dtype, how) if inner_extents else value
        self.homes[var] = home = self.new_home(var)
        reduced = frozenset(range(len(outer_extents), len(extents)))
        store = Store(Access(home.buffer, outer), value)
        self.program.stages.append(Stage(extents, [store], reduced))

    def lower_reduction(self, node: Node) -> None:
        (operand,), axes = node.inputs, node.params["axes"]
        order = [axis for axis in range(operand.type.ndim) if axis not in axes] + list(axes)

        def term(elements: _Elements, indices: Indices) -> Expr:
            return elements.of(operand, _arrange(indices, order, range(len(order))))

        sizes = tuple(operand.type.shape[axis] for axis in axes)
        self.add_reduction(node.output, REDUCTIONS[node.primitive.name], sizes, term)

    def lower_dot(self, node: Node) -> None:
        *operand_labels, kept = node.params["labels"]
        summed = {label: size for label, size in dot_sizes(node).items() if label not in kept}

        def term(elements: _Elements, indices: Indices) -> Expr:
            factors = [
                elements.of(var, _arrange(indices, [*kept, *summed], labels))
                for var, labels in zip(node.inputs, operand_labels, strict=True)
            ]
            return Expr("mul", factors, node.output.type.dtype, {})

        self.add_reduction(node.output, "add", tuple(summed.values()), term)

    def lower_concatenate(self, node: Node) -> None:
        axis, start = node.params["axis"], 0
        self.homes[node.output] = home = self.new_home(node.output)
        for part in node.inputs:
            offsets = [start * (dimension == axis) for dimension in range(part.type.ndim)]
            self.add_map(part, _Home(home.buffer, partial(views.shifted, offsets=offsets)))
            start += part.type.shape[axis]

    def lower_reshape(self, node: Node) -> None:
        """Keep the value in a buffer whose dimensions both shapes only split."""
        source, var = self.before_reshapes(node.output), node.output
        old, new = source.type.shape, var.type.shape
        groups = views.reshape_groups(old, new)
        shape = tuple(math.prod(old[group.start : group.stop]) for group, _ in groups)

        def locator(sizes: Shape, side: int) -> Callable[[Indices], Indices]:
            return lambda at: tuple(views.merged(at, sizes, group[side]) for group in groups)

        home = self.homes.get(source)
        if home and home.buffer.role in (Role.INPUT, Role.CONSTANT):
            buffer = replace(home.buffer, shape=shape, overwrites=home.buffer)
        else:
            buffer = Buffer(shape, var.type.dtype)
            self.add_map(source, _Home(buffer, locator(old, 0)))
        self.homes[var] = _Home(buffer, locator(new, 1))


def _arrange(indices: Indices, labels: Sequence[int], wanted: Sequence[int]) -> Indices:
    return tuple(indices[labels.index(label)] for label in wanted)


class _Elements:
    """Builds the expressions of one stage."""

    def __init__(self, lowering: _Lowering, extents: Shape) -> None:
        self.lowering = lowering
        self.extents = extents
        self.known: dict[tuple[Var, Indices, Expr | None], Expr] = {}

    def of(self, var: Var, indices: Indices, mask: Expr | None = None) -> Expr:
        """An element of `var`. Where `mask` is false the indices may be out of range."""
        key = (var, indices, mask)
        if key not in self.known:
            self.known[key] = self.build(var, indices, mask)
        return self.known[key]

    def build(self, var: Var, indices: Indices, mask: Expr | None) -> Expr:
        if home := self.lowering.homes.get(var):
            return load(Access(home.buffer, home.locate(indices), mask))
        node, dtype = self.lowering.producers[var], var.type.dtype
        name = node.primitive.name
        if name == "constant":
            return constant(node.params["value"].item(), dtype)
        if name == "iota":
            if var.type.size < 2**31 and dtype.kind == "f":  # Converting int32 is quickest.
                return Expr("convert", [position(indices[0], INT32)], dtype, {"dtype": dtype})
            return position(indices[0], dtype)
        if name == "pad":
            return self.padded(node, views.operand_indices(node, indices), mask)
        if name in VIEWS:
            return self.of(node.inputs[0], views.operand_indices(node, indices), mask)
        return Expr(name, [self.of(x, indices, mask) for x in node.inputs], dtype, node.params)

    def padded(self, node: Node, indices: Indices, mask: Expr | None) -> Expr:
        (operand,), dtype = node.inputs, node.output.type.dtype
        zero, inside = constant(0, dtype), None
        for index, size, whole in zip(
            indices, operand.type.shape, node.output.type.shape, strict=True
        ):
            low, high = views.bounds(index, self.extents)
            if high < 0 or low >= size or not size:
                return zero
            if size < whole and (low < 0 or high >= size):
                # A negative index wraps to a large one, so one comparison tests both ends.
                unsigned = UINT32 if whole < 2**31 else UINT64
                operands = [position(index, unsigned), constant(size, unsigned)]
                inside = _both(inside, Expr("less", operands, BOOL, {}))
        if inside is None:
            return self.of(operand, indices, mask)
        value = self.of(operand, indices, _both(mask, inside))
        if value.op == "load":  # which gives zero where it is masked
            return value
        return Expr("select", [inside, value, zero], dtype, {})


def _both(a: Expr | None, b: Expr) -> Expr:
    return b if a is None else Expr("bitwise_and", [a, b], BOOL, {})
