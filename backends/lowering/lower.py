"""Lowering: turn a graph of array operations into a program of loop nests, called stages.

    y = exp(transpose(x))       for i, reduce j:
    z = reduce_sum(y, 1)            z[i] = sum(exp(x[j, i]))

`bufferise.py` chooses the values that get a stage, and `elements.py` inlines the others into it.
"""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tracer import primitives as prim
from tracer.core.dtypes import BOOL, UINT8
from tracer.core.graph import Graph, Node, Shape, Var, prune
from tracer.core.primitive import Kind, Primitive
from tracer.primitives.indexing import COMBINERS, SET_ONLY

from ..loop_ir.cost_model import LoopCosts
from ..loop_ir.expressions import Access, Buffer, Expr, Role, axes_in, constant, identity_of, load
from ..loop_ir.stages import Stage, Store, map_stage, own_indices
from ..loop_ir.steps import NativeCaller, Program, Step
from . import views
from .bufferise import (
    is_view,
    jammed_values,
    main_part,
    overlapped_products,
    sink_scatters,
    stored_values,
)
from .control_flow import CONTROL_RULES, library_call
from .convolution import lower_overlap_add
from .elements import Alias, Elements, Home, Sources, converted
from .views import Indices, summed_sizes

STAGED_KINDS = frozenset(
    {Kind.GENERATOR, Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVEMENT, Kind.REDUCTION, Kind.PRODUCT}
)
"""Stages express these kinds of primitive. The others become control steps."""

_REDUCERS: dict[Primitive, str] = {
    prim.reduce_sum: "add",
    prim.reduce_prod: "mul",
    prim.reduce_max: "maximum",
    prim.reduce_min: "minimum",
}


def lower(
    graph: Graph,
    costs: LoopCosts,
    native_caller: NativeCaller | None = None,
    accumulates: bool = False,
) -> Program:
    """Return the program for a simplified graph. `Program` explains the last two arguments."""
    # Memory is the same whatever its shape, so a result need not be reshaped.
    producers, outputs = graph.producers, []
    for var in graph.outputs:
        while var in producers and producers[var].primitive is prim.reshape_p:
            var = producers[var].inputs[0]
        outputs.append(var)
    program = Program(
        [Buffer(*var.type, Role.INPUT, number) for number, var in enumerate(graph.inputs)],
        [Buffer(*var.type, Role.RESULT, number) for number, var in enumerate(outputs)],
        native_caller=native_caller,
        accumulates=accumulates,
    )
    program.steps = Lowering(program, costs, ChainMap()).block(
        prune(Graph(graph.inputs, graph.nodes, outputs)),
        [Home(buffer) for buffer in program.inputs],
        [Home(buffer) for buffer in program.results],
    )
    return program


class Lowering:
    """This lowers the nodes of one block, and appends their stages and control steps to `steps`."""

    def __init__(self, program: Program, costs: LoopCosts, sources: Sources, depth: int = 0):
        self.program, self.costs, self.sources, self.depth = program, costs, sources, depth
        self.steps: list[Step] = []
        self.stored: set[Var] = set()
        self.jammed: set[Var] = set()
        self.destinations: dict[Var, list[Home]] = {}
        """Each output of the block has yet to be written to these homes."""

    def nested(self) -> Lowering:
        return Lowering(self.program, self.costs, self.sources.new_child(), self.depth + 1)

    def elements(self, extents: Shape) -> Elements:
        return Elements(self.sources, self.costs, extents)

    def block(
        self, graph: Graph, inputs: Sequence[Home | Alias], outputs: Sequence[Home]
    ) -> list[Step]:
        """Return the steps that leave a graph's outputs in these homes, which it must not read."""
        inner = self.nested()
        inner.sources.update(zip(graph.inputs, inputs, strict=True))
        for var, home in zip(graph.outputs, outputs, strict=True):
            inner.destinations.setdefault(var, []).append(home)
        nodes = sink_scatters(graph.nodes)
        inner.jammed = jammed_values(nodes, graph.outputs, self.costs)
        inner.stored = stored_values(nodes, graph.outputs, self.costs, inner.jammed)
        deferred = overlapped_products(nodes, graph.outputs)
        for node in nodes:
            first = len(inner.steps)
            if node.primitive.kind not in STAGED_KINDS:
                CONTROL_RULES.get(node.primitive.name, library_call)(inner, node)
            elif node.output in deferred:
                inner.sources[node.output] = node
            elif node.output.type.size:
                _STAGE_RULES.get(node.primitive, Lowering.lower_map)(inner, node)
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
        """Give `var` memory: one of its destinations if it has any, which saves a copy."""
        waiting = self.destinations.get(var, [])
        home = next((x for x in waiting if x.locate is tuple), None) or Home(Buffer(*var.type))
        waiting[:] = [x for x in waiting if x is not home]
        self.sources[var] = home
        return home

    def write(self, var: Var, home: Home, node: Node | None = None) -> None:
        """Add a stage that stores `var` in `home`. Given its `node`, the stage computes it anew."""
        if var.type.size:
            indices, extents = own_indices(var.type.shape)
            elements = self.elements(extents)
            value = elements.compute(node, indices) if node else elements.of(var, indices)
            store = Store(Access(home.buffer, home.locate(indices)), value)
            self.steps.append(Stage(extents, [store]))

    def copy_of(self, var: Var) -> Buffer:
        buffer = Buffer(*var.type)
        self.write(var, Home(buffer))
        return buffer

    def memory_of(self, var: Var) -> Buffer:
        """Return a buffer that holds `var` and nothing else, which must not be written."""
        source = self.sources[var]
        if isinstance(source, Alias) and not source.prefix:
            return self.memory_of(source.var)
        if isinstance(source, Home) and source.locate is tuple:
            return source.buffer
        return self.copy_of(var)

    def reduce(
        self,
        result: Buffer,
        how: str,
        sizes: Shape,
        term: Callable[[Elements, Indices], Expr],
        product: Node | None = None,
    ) -> None:
        """Add a reduction. `term` takes the result's indices, and then those along `sizes`."""
        outer, outer_extents = own_indices(result.shape)
        inner, inner_extents = own_indices(sizes, len(outer_extents))
        extents, dtype = outer_extents + inner_extents, result.dtype
        if 0 in sizes:
            extents, value = outer_extents, constant(identity_of(how, dtype), dtype)
        elif inner_extents and dtype == BOOL:
            # Vectors of single bits are slow to shuffle, and can hang LLVM as accumulators.
            counts = Buffer(result.shape, UINT8)
            self.reduce(counts, how, sizes, lambda *place: converted(term(*place), UINT8))
            self.steps.append(
                map_stage(result, lambda at: converted(load(Access(counts, at)), BOOL))
            )
            return
        else:
            value = term(self.elements(extents), outer + inner)
            value = Expr("reduce", [value], dtype, how) if inner_extents else value
        reduced = frozenset(range(len(outer_extents), len(extents)))
        store, tf32 = Store(Access(result, outer), value), bool(product and product.params["tf32"])
        self.steps.append(Stage(extents, [store], reduced, allows_tf32=tf32))

    def lower_map(self, node: Node) -> None:
        """Store the result if bufferisation or an output calls for that, or else inline it."""
        var = node.output
        if var in self.stored or (var in self.destinations and node.inputs and not is_view(node)):
            self.write(var, self.new_home(var), node)
        else:
            self.sources[var] = node

    def lower_constant(self, node: Node) -> None:
        var, constants = node.output, self.program.constants
        if var.type.size == 1:
            return self.lower_map(node)
        self.sources[var] = Home(Buffer(*var.type, Role.CONSTANT, len(constants)))
        constants.append(np.require(node.params["value"], requirements=["C", "A"]))

    def lower_reduction(self, node: Node) -> None:
        (operand,), axes = node.inputs, node.params["axes"]
        order = [axis for axis in range(operand.type.ndim) if axis not in axes] + list(axes)

        def term(elements: Elements, at: Indices) -> Expr:
            return elements.of(operand, tuple(at[order.index(axis)] for axis in range(len(order))))

        sizes = tuple(operand.type.shape[axis] for axis in axes)
        self.reduce(self.new_home(node.output).buffer, _REDUCERS[node.primitive], sizes, term)

    def lower_dot(self, node: Node) -> None:
        rank = node.output.type.ndim

        def term(elements: Elements, indices: Indices) -> Expr:
            elements.depth = indices[rank:]
            return elements.compute(node, indices[:rank])

        self.reduce(self.new_home(node.output).buffer, "add", summed_sizes(node), term, node)

    def lower_concatenate(self, node: Node) -> None:
        """Write each part of a stored result by a stage of its own, unless one is nearly all."""
        var = node.output
        if var in self.jammed:
            return self.lower_jammed(node)
        if main_part(node, self.costs) or not (var in self.stored or var in self.destinations):
            return self.lower_map(node)
        buffer = self.new_home(var).buffer
        for part, offsets in views.placed_parts(node):
            self.write(part, Home(buffer, partial(views.shifted, offsets=offsets)))

    def lower_jammed(self, node: Node) -> None:
        """Write all parts of a concatenation by one stage, which computes what they share once."""
        indices, extents = own_indices(node.inputs[0].type.shape)
        elements, buffer = self.elements(extents), self.new_home(node.output).buffer
        stores = [
            Store(Access(buffer, views.shifted(indices, offsets)), elements.of(part, indices))
            for part, offsets in views.placed_parts(node)
        ]
        self.steps.append(Stage(extents, stores))

    def lower_scatter(self, node: Node) -> None:
        """Copy the operand and then update it. Coalescing removes the copy of a dead operand."""
        operand, updates, active, *starts = node.inputs
        home, combine = self.new_home(node.output), node.params["combine"]
        if combine != SET_ONLY:
            self.write(operand, home)
        if not updates.type.size:
            return
        indices, extents = own_indices(updates.type.shape)
        elements, outer = self.elements(extents), indices[: active.type.ndim]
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
        """Store a value whose dimensions merge in a buffer that both shapes only split."""
        if is_view(node):
            return self.lower_map(node)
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


_STAGE_RULES: dict[Primitive, Callable[[Lowering, Node], None]] = {
    **dict.fromkeys(_REDUCERS, Lowering.lower_reduction),
    prim.constant: Lowering.lower_constant,
    prim.dot_p: Lowering.lower_dot,
    prim.concatenate_p: Lowering.lower_concatenate,
    prim.scatter_p: Lowering.lower_scatter,
    prim.reshape_p: Lowering.lower_reshape,
    prim.overlap_add_p: lower_overlap_add,
}
"""Any other primitive, and so every elementwise one, is lowered by `lower_map`."""
