"""Transposition: run a linear graph backwards, which turns a JVP into a VJP (reverse mode).

    linear(r, dx):              transposed(r, cz):
        dy = dx * r                 cy = broadcast(cz)
        dz = sum(dy)                cx = cy * r

Only linear primitives need a `transpose` rule. The cotangents of a value's uses are added up.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.partial_eval import depends_on
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import context, credited_to
from tracer.core.dtypes import BOOL, is_inexact
from tracer.core.errors import CALLERS_LINE, Location, NonlinearError, describe_location, leading_to
from tracer.core.graph import Flags, Graph, Node, Type, Var
from tracer.core.primitive import Kind
from tracer.core.tracing import Trace, apply_node, producer, replay
from tracer.primitives import cotangent as levels
from tracer.primitives.cotangent import Cotangent, Level
from tracer.primitives.literals import literal
from tracer.primitives.views import Axes

Cotangents = Sequence[Cotangent | None]
"""A cotangent of None is a symbolic zero."""
Take = Callable[[int], Cotangent | None]
"""This hands over an operand's cotangent so far, for a rule to add its own share to in place."""


def passing_on(graph: Graph, count: int) -> Graph:
    """Return the graph with its first inputs as outputs too, so its transpose adds to seeds."""
    outputs = [*graph.outputs, *graph.inputs[:count]]
    return graph.derive(("passing on", count), lambda: Graph(graph.inputs, graph.nodes, outputs))


def transpose_graph(
    graph: Graph, linear: Flags, cotangents: Cotangents, *, keep_masks: bool = True
) -> tuple[Graph, list[Array], tree.TreeDef]:
    """Transpose `graph` in its `linear` inputs, for cotangents of its outputs like these.

    Return a graph; the arrays of `cotangents`, which it takes after the inputs that are not linear;
    and the structure in which its outputs are the `Cotangents` of all inputs. Nothing is pending in
    those, and they have masks only with `keep_masks`.
    """
    leaves, structure = tree.flatten(list(cotangents))

    def build() -> tuple[Graph, tree.TreeDef]:
        with Trace("vjp") as trace, credited_to(CALLERS_LINE):
            pairs = zip(graph.inputs, linear, strict=True)
            known = {var: trace.new_input(var.type) for var, is_linear in pairs if not is_linear}
            seeds = structure.unflatten([trace.new_input(leaf.type) for leaf in leaves])
            results = [
                found and (found.settled() if keep_masks else Cotangent(found.applied()))
                for found in _backward_pass(graph, linear, dict(known), seeds)
            ]
            outputs, out_structure = tree.flatten(results)
            return trace.finish(outputs), out_structure

    transposed, out_structure = graph.derive(("transpose", linear, structure, keep_masks), build)
    return transposed, leaves, out_structure


def pull_back(
    graph: Graph,
    operands: Sequence[Array | Type],
    seeds: Cotangents,
    run: Callable[[Graph, list[Array]], Sequence[Array]] = replay,
    *,
    keep_masks: bool = True,
) -> list[Cotangent | None]:
    """Return the cotangents of the linear `operands`, which are given as their types."""
    linear = tuple(isinstance(x, Type) for x in operands)
    transposed, leaves, structure = transpose_graph(graph, linear, seeds, keep_masks=keep_masks)
    outputs = run(transposed, [*(x for x in operands if isinstance(x, Array)), *leaves])
    return list(structure.unflatten(outputs))


def outline(graph: Graph, operands: Sequence[Array | Type], seeds: Cotangents) -> Cotangents:
    """Return what `pull_back` would, with True in place of each array, and record nothing."""

    def run(transposed: Graph, _: object) -> list[Any]:
        return [True] * len(transposed.outputs)

    return pull_back(graph, operands, seeds, run)


def conformed(found: Cotangent | None, has_mask: bool, level: Level, type: Type) -> Cotangent:
    """Return `found` in the one form that every step of a loop, or every branch, must give."""
    value = found.applied() if found else prim.zeros(type)
    if not has_mask:
        return Cotangent(value)
    mask = found.full_mask() if found else prim.full(type.shape, False, BOOL)
    return Cotangent(value, mask, None, level)


def _is_linear_in(node: Node, linear: set[Var]) -> bool:
    """Return whether a primitive that is linear in some operands is so in these."""
    primitive, flags = node.primitive, [var in linear for var in node.inputs]
    if primitive.holds_graphs or primitive.kind in (Kind.MARKER, Kind.LIBRARY, Kind.EXTERNAL):
        return True  # These may carry integers along, and their own rules judge.
    is_bilinear = primitive is prim.mul or primitive.kind is Kind.PRODUCT
    if (is_bilinear and all(flags)) or (primitive is prim.div and flags[1]):
        return False
    return all(is_inexact(var.type.dtype) for var in compress(node.inputs, flags))


def _backward_pass(
    graph: Graph, linear_inputs: Flags, known: dict[Var, Array], seeds: Cotangents
) -> Cotangents:
    """Evaluate the nodes that are not linear, and then transpose the others from last to first."""
    linear = depends_on(graph, list(compress(graph.inputs, linear_inputs)))
    linear_nodes = []
    for node in graph.nodes:
        if linear.isdisjoint(node.inputs):
            context.location = node.location
            results = apply_node(node, [known[var] for var in node.inputs])
            known.update(zip(node.outputs, results, strict=True))
        else:
            linear_nodes.append(node)

    totals: defaultdict[Var, _Accumulator] = defaultdict(_Accumulator)

    def accumulate(variables: Sequence[Var], cotangents: Cotangents) -> None:
        for var, cotangent in zip(variables, cotangents, strict=True):
            if cotangent is not None and var in linear:
                totals[var].add(cotangent)

    def take(variables: Sequence[Var], index: int) -> Cotangent | None:
        total = totals[variables[index]]
        so_far, total.whole = total.whole, None
        return so_far

    def finished(var: Var) -> Cotangent | None:
        return totals.pop(var).result() if var in totals else None

    def transpose(node: Node, arriving: Cotangents) -> None:
        primitive = node.primitive
        if primitive.transpose is None or not _is_linear_in(node, linear):
            raise NonlinearError(
                "Reverse mode needs a rule that is linear in its tangents, but the "
                f"`{primitive}` at {describe_location(node.location)} is not.\n"
                "Make the tangent a sum of tangents, each times a function of the primals."
            )
        operands = [var.type if var in linear else known[var] for var in node.inputs]
        cotangent = arriving if primitive.multiple_results else arriving[0]
        extra = [functools.partial(take, node.inputs)] if primitive.accumulates else []
        accumulate(node.inputs, primitive.transpose(cotangent, operands, *extra, **node.params))

    accumulate(graph.outputs, seeds)
    for node in reversed(linear_nodes):
        context.location = Location(*node.location[:4], is_backward=True)
        try:
            if any(arriving := [finished(var) for var in node.outputs]):
                transpose(node, arriving)
        except Exception as error:
            leading_to(node.location, error)
            raise
    return [finished(var) for var in graph.inputs]


Margins = tuple[Axes, Axes]
"""These count the zeros before a block, and after it, on each axis."""


class _Accumulator:
    """This sums one variable's cotangents, and keeps those of slices as unpadded blocks.

    Where the slices cut the variable up, as a cell's gates do, the blocks are joined, not added.
    """

    def __init__(self) -> None:
        self.whole: Cotangent | None = None
        self._blocks: dict[Margins, Cotangent] = {}

    def add(self, cotangent: Cotangent) -> None:
        if found := _as_block(cotangent):
            margins, block = found
            earlier = self._blocks.get(margins)
            self._blocks[margins] = earlier.plus(block) if earlier else block
        else:
            self.whole = self.whole.plus(cotangent) if self.whole else cotangent

    def result(self) -> Cotangent | None:
        blocks = dict(sorted(self._blocks.items()))
        if (axis := _axis_of_cuts(blocks)) is not None:
            parts = [_concatenated(list(blocks.values()), axis)]
        else:
            parts = [
                block.placed(functools.partial(prim.pad, low=low, high=high))
                for (low, high), block in blocks.items()
            ]
        parts = [self.whole, *parts] if self.whole else parts
        return functools.reduce(Cotangent.plus, parts) if parts else None


def _unpadded(x: Array | None) -> tuple[Margins, Array] | None:
    made = None if x is None else producer(x)
    if made is None or made[0].primitive is not prim.pad_p:
        return None
    return (made[0].params["low"], made[0].params["high"]), made[1][0]


def _as_block(cotangent: Cotangent) -> tuple[Margins, Cotangent] | None:
    value, mask = _unpadded(cotangent.value), _unpadded(cotangent.mask)
    if not value or not mask or value[0] != mask[0] or cotangent.pending is not None:
        return None
    block = Cotangent(value[1])
    return value[0], block if literal(mask[1]) else replace(cotangent, value=value[1], mask=mask[1])


def _axis_of_cuts(blocks: dict[Margins, Cotangent]) -> int | None:
    """Return the one axis, if any, along which the blocks fill the array with no gap or overlap."""
    axes = {axis for margins in blocks for side in margins for axis, n in enumerate(side) if n}
    if len(axes) != 1:
        return None
    (axis,) = axes
    spans = [(low[axis], x.value.shape[axis], high[axis]) for (low, high), x in blocks.items()]
    touch = all(start + size == after[0] for (start, size, _), after in pairwise(spans))
    return axis if touch and spans[0][0] == spans[-1][2] == 0 else None


def _concatenated(blocks: list[Cotangent], axis: int) -> Cotangent:
    value = prim.concatenate([block.applied() for block in blocks], axis)
    if all(block.mask is None for block in blocks):
        return Cotangent(value)
    mask = prim.concatenate([block.full_mask() for block in blocks], axis)
    return Cotangent(value, mask, None, levels.common([block.level for block in blocks]))
