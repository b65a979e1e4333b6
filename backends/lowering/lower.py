"""Lowers a graph to steps. Views and inlined operations vanish into the stages that use them."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tracer.core.dtypes import BOOL, UINT8, DType
from tracer.core.graph import Graph, Node, Shape, Var, prune
from tracer.primitives.indexing import COMBINERS, SET_ONLY

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import (
    Access,
    Buffer,
    Expr,
    Role,
    axes_in,
    constant,
    identity_of,
    load,
    walk,
)
from ..loop_ir.stages import Stage, Store, map_stage, own_indices
from ..loop_ir.steps import NativeCaller, Program, Step
from . import views
from .bufferise import (
    REDUCTIONS,
    VIEWS,
    main_part,
    overlapped_products,
    stored_values,
    summed_sizes,
    with_late_scatters,
)
from .control_flow import CONTROL, library_call
from .convolution import lower_overlap_add
from .elements import Alias, Elements, Home, Sources
from .views import Indices


def lower(
    graph: Graph,
    costs: LoopCosts,
    native_caller: NativeCaller | None = None,
    accumulates: bool = False,
) -> Program:
    # Memory is the same whatever its shape, so a result need not be reshaped.
    producers = {var: node for node in graph.nodes for var in node.outputs}
    outputs = []
    for var in graph.outputs:
        while var in producers and producers[var].primitive.name == "reshape":
            var = producers[var].inputs[0]
        outputs.append(var)
    program = Program(
        [Buffer(*var.type, Role.INPUT, number) for number, var in enumerate(graph.inputs)],
        [Buffer(*var.type, Role.RESULT, number) for number, var in enumerate(outputs)],
        native_caller=native_caller,
        accumulates=accumulates,
    )
    program.steps = Lowering(program, ChainMap()).block(
        prune(Graph(graph.inputs, graph.nodes, outputs)),
        [Home(buffer) for buffer in program.inputs],
        [Home(buffer) for buffer in program.results],
    )
    return program


class Lowering:
    """Appends the steps of one block to `steps`."""

    def __init__(self, program: Program, sources: Sources, depth: int = 0) -> None:
        self.program = program
        self.sources = sources
        self.depth = depth
        self.steps: list[Step] = []
        self.destinations: dict[Var, list[Home]] = {}

    def nested(self) -> Lowering:
        return Lowering(self.program, self.sources.new_child(), self.depth + 1)

    def block(
        self, graph: Graph, inputs: Sequence[Home | Alias], outputs: Sequence[Home]
    ) -> list[Step]:
        """The steps that leave a graph's outputs in these homes, which it must not be reading."""
        inner = self.nested()
        inner.sources.update(zip(graph.inputs, inputs, strict=True))
        for var, home in zip(graph.outputs, outputs, strict=True):
            inner.destinations.setdefault(var, []).append(home)
        nodes = with_late_scatters(graph.nodes)
        stored = stored_values(nodes, graph.outputs)
        deferred = overlapped_products(nodes, graph.outputs)
        for node in nodes:
            first = len(inner.steps)
            if node.primitive.multiple_results:
                CONTROL.get(node.primitive.name, library_call)(inner, node)
            elif node.output in deferred:
                inner.sources[node.output] = node
            elif node.output.type.size:
                inner.lower_node(node, node.output in stored)
            else:  # Nothing reads an element of it.
                inner.new_home(node.output)
            inner.credit(first, node)
        for var, homes in inner.destinations.items():
            first = len(inner.steps)
            for home in homes:
                inner.write(var, home)
            inner.credit(first, graph.producers.get(var))
        return inner.steps

    def credit(self, first: int, node: Node | None) -> None:
        """Note that the steps from `first` on come from `node`."""
        for step in self.steps[first:]:
            step.origins = (node,) if node else ()

    def new_home(self, var: Var) -> Home:
        """Memory for `var`: one of its destinations if it has any, which saves a copy."""
        waiting = self.destinations.get(var, [])
        home = next((x for x in waiting if x.locate is tuple), None) or Home(Buffer(*var.type))
        waiting[:] = [x for x in waiting if x is not home]
        self.sources[var] = home
        return home

    def lower_node(self, node: Node, is_stored: bool) -> None:
        name, var = node.primitive.name, node.output
        if name == "constant" and var.type.size > 1:
            constants = self.program.constants
            self.sources[var] = Home(Buffer(*var.type, Role.CONSTANT, len(constants)))
            constants.append(np.require(node.params["value"], requirements=["C", "A"]))
        elif name in REDUCTIONS:
            self.lower_reduction(node)
        elif name == "dot":
            self.lower_dot(node)
        elif (
            name == "concatenate"
            and not main_part(node)
            and (is_stored or var in self.destinations)
        ):
            self.lower_concatenate(node)
        elif name == "scatter":
            self.lower_scatter(node)
        elif name == "overlap_add":
            lower_overlap_add(self, node)
        elif views.merges_dimensions(node):
            self.lower_reshape(node)
        elif is_stored or (var in self.destinations and node.inputs and name not in VIEWS):
            indices, extents = own_indices(var.type.shape)
            value = Elements(self.sources, extents).compute(node, indices, None)
            store = Store(Access(self.new_home(var).buffer, indices), value)
            self.steps.append(Stage(extents, [store]))
        else:
            self.sources[var] = node

    def write(self, var: Var, home: Home) -> None:
        if var.type.size:
            indices, extents = own_indices(var.type.shape)
            value = Elements(self.sources, extents).of(var, indices)
            store = Store(Access(home.buffer, home.locate(indices)), value)
            self.steps.append(Stage(extents, [store]))

    def copy_of(self, var: Var) -> Buffer:
        buffer = Buffer(*var.type)
        self.write(var, Home(buffer))
        return buffer

    def memory_of(self, var: Var) -> Buffer:
        """A buffer that holds `var` and nothing else, which is not to be written."""
        source = self.sources[var]
        if isinstance(source, Alias) and not source.prefix:
            return self.memory_of(source.var)
        if isinstance(source, Home) and source.locate is tuple:
            return source.buffer
        return self.copy_of(var)

    def buffers_under(self, var: Var) -> list[Buffer]:
        """What is read to get `var`."""
        if not var.type.size:
            return []
        indices, extents = own_indices(var.type.shape)
        exprs = walk([Elements(self.sources, extents).of(var, indices)])
        return [expr.attribute.buffer for expr in exprs if expr.op == "load"]

    def reduce(
        self,
        result: Buffer,
        how: str,
        sizes: Shape,
        term: Callable[[Elements, Indices], Expr],
        product: Node | None = None,
    ) -> None:
        """`term` takes the indices of the result, followed by those of the reduced `sizes`."""
        outer, outer_extents = own_indices(result.shape)
        inner, inner_extents = own_indices(sizes, len(outer_extents))
        extents, dtype = outer_extents + inner_extents, result.dtype
        if 0 in sizes:
            extents, value = outer_extents, constant(identity_of(how, dtype), dtype)
        elif inner_extents and dtype == BOOL:
            # Vectors of single bits are slow to shuffle, and can hang LLVM as accumulators.
            counts = Buffer(result.shape, UINT8)
            self.reduce(counts, how, sizes, lambda *place: _convert(term(*place), UINT8))
            self.steps.append(
                map_stage(result, lambda at: _convert(load(Access(counts, at)), BOOL))
            )
            return
        else:
            value = term(Elements(self.sources, extents), outer + inner)
            value = Expr("reduce", [value], dtype, how) if inner_extents else value
        reduced = frozenset(range(len(outer_extents), len(extents)))
        store, tf32 = Store(Access(result, outer), value), bool(product and product.params["tf32"])
        self.steps.append(Stage(extents, [store], reduced, allows_tf32=tf32))

    def lower_reduction(self, node: Node) -> None:
        (operand,), axes = node.inputs, node.params["axes"]
        order = [axis for axis in range(operand.type.ndim) if axis not in axes] + list(axes)

        def term(elements: Elements, indices: Indices) -> Expr:
            return elements.of(operand, _arrange(indices, order, range(len(order))))

        sizes = tuple(operand.type.shape[axis] for axis in axes)
        self.reduce(self.new_home(node.output).buffer, REDUCTIONS[node.primitive.name], sizes, term)

    def lower_dot(self, node: Node) -> None:
        rank = node.output.type.ndim

        def term(elements: Elements, indices: Indices) -> Expr:
            elements.depth = indices[rank:]
            return elements.compute(node, indices[:rank], None)

        self.reduce(self.new_home(node.output).buffer, "add", summed_sizes(node), term, node)

    def lower_concatenate(self, node: Node) -> None:
        buffer = self.new_home(node.output).buffer
        for part, offsets in views.concatenated(node):
            self.write(part, Home(buffer, partial(views.shifted, offsets=offsets)))

    def lower_scatter(self, node: Node) -> None:
        """A copy, which coalescing removes if the operand is dead, and then the updates."""
        operand, updates, active, *starts = node.inputs
        home, combine = self.new_home(node.output), node.params["combine"]
        if combine != SET_ONLY:
            self.write(operand, home)
        if not updates.type.size:
            return
        indices, extents = own_indices(updates.type.shape)
        elements, outer = Elements(self.sources, extents), indices[: active.type.ndim]
        mask = elements.of(active, outer)
        place = elements.windowed(starts, node.params["axes"], indices)
        access = Access(
            home.buffer, place, None if mask.op == "constant" and mask.attribute else mask
        )
        value = elements.of(updates, indices)
        if combine in COMBINERS:
            value = Expr(combine, [load(access), value], value.dtype, {})
        # Along an axis that is itself an index of the array, no two updates can meet.
        ordered = {x.axis for x in outer if x.axis is not None and x not in place}
        if node.params["distinct"]:  # All but one of the windows at one place may be inactive.
            ordered = {axis for axis in ordered if not axes_in(place) >> axis & 1}
        self.steps.append(Stage(extents, [Store(access, value)], ordered=frozenset(ordered)))

    def lower_reshape(self, node: Node) -> None:
        """Keep the value in a buffer whose dimensions both shapes only split."""
        (operand,), var = node.inputs, node.output
        old, new = operand.type.shape, var.type.shape
        groups = views.reshape_groups(old, new)
        shape = tuple(math.prod(old[group.start : group.stop]) for group, _ in groups)

        def locator(sizes: Shape, side: int) -> Callable[[Indices], Indices]:
            return lambda at: tuple(views.merged(at, sizes, group[side]) for group in groups)

        home = self.sources[operand]
        if isinstance(home, Home) and home.buffer.role in (Role.INPUT, Role.CONSTANT):
            buffer = replace(home.buffer, shape=shape, overwrites=home.buffer.storage)
        else:
            buffer = Buffer(shape, var.type.dtype)
            self.write(operand, Home(buffer, locator(old, 0)))
        self.sources[var] = Home(buffer, locator(new, 1))


def _arrange(indices: Indices, labels: Sequence[int], wanted: Sequence[int]) -> Indices:
    return tuple(indices[labels.index(label)] for label in wanted)


def _convert(expr: Expr, dtype: DType) -> Expr:
    return Expr("convert", [expr], dtype, {"dtype": dtype})
