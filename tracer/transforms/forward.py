"""Forward-mode differentiation of a graph, and splitting off its linear part."""

from collections.abc import Sequence
from typing import NamedTuple

from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var, live_nodes
from tracer.core.tracing import Trace, Tracer, apply_node, replay
from tracer.primitives.literals import VIEWS, is_finite

Flags = tuple[bool, ...]
Dual = tuple[Array, Array | None]
"""A value and its tangent, which is None if it is zero."""


def _jvp_node(node: Node, operands: list[Dual]) -> Sequence[Dual]:
    primals = [primal for primal, _ in operands]
    tangents = [tangent for _, tangent in operands]
    if all(tangent is None for tangent in tangents):
        return [(result, None) for result in apply_node(node, primals)]
    assert node.primitive.jvp is not None
    result, tangent = node.primitive.jvp(primals, tangents, **node.params)
    if node.primitive.multiple_results:
        return list(zip(result, tangent, strict=True))
    return [(result, tangent)]


def _trace_jvp(graph: Graph, varying: Flags) -> tuple[Trace, Graph, Flags]:
    with Trace("jvp") as trace:
        primals = [trace.new_input(var.type, var.name) for var in graph.inputs]
        duals = [
            (x, trace.new_input(x.type) if varies else None)
            for x, varies in zip(primals, varying, strict=True)
        ]
        results = replay(graph, duals, _jvp_node)
        tangents = [tangent for _, tangent in results if tangent is not None]
        joint = trace.finish([primal for primal, _ in results] + tangents)
    return trace, joint, tuple(tangent is not None for _, tangent in results)


def jvp_graph(graph: Graph, varying: Flags) -> tuple[Graph, Flags]:
    """A graph of `(*inputs, *tangents) -> (*outputs, *tangents)`, and which outputs vary.

    Only the inputs and outputs that vary have a tangent.
    """
    return graph.derive(("jvp", varying), lambda: _trace_jvp(graph, varying)[1:])


class Linearised(NamedTuple):
    forward: Graph
    """`(*inputs) -> (*outputs, *residuals)`"""
    linear: Graph
    """`(*residuals, *tangents) -> (*tangents)`, which is linear in the tangents."""
    varying: Flags
    """Which outputs have a tangent."""


def linearise(graph: Graph, varying: Flags) -> Linearised:
    """`jvp_graph`, split into what needs no tangents and what does."""
    return graph.derive(("linearise", varying), lambda: _split(graph, *_trace_jvp(graph, varying)))


def _split(graph: Graph, trace: Trace, joint: Graph, varying: Flags) -> Linearised:
    inputs, tangents = joint.inputs[: len(graph.inputs)], joint.inputs[len(graph.inputs) :]
    outputs, results = joint.outputs[: len(graph.outputs)], joint.outputs[len(graph.outputs) :]
    linear = depends_on(joint, tangents)

    # Views and constants are made again rather than saved: they cost nothing, and transposition
    # learns from them which factors are finite.
    needed: dict[Var, None] = {}
    nodes = []
    for node in reversed(joint.nodes):
        if not linear.isdisjoint(node.inputs) or _is_remade(node, needed, trace):
            nodes.append(node)
            for var in node.outputs:
                needed.pop(var, None)
            needed.update((var, None) for var in node.inputs if var not in linear)
    residuals = list(needed)

    known = [node for node in joint.nodes if linear.isdisjoint(node.inputs)]
    saved = [*outputs, *residuals]
    forward = Graph(inputs, live_nodes(known, saved), saved)
    return Linearised(forward, Graph([*residuals, *tangents], nodes[::-1], results), varying)


def _is_remade(node: Node, needed: dict[Var, None], trace: Trace) -> bool:
    if node.primitive.multiple_results or node.output not in needed:
        return False
    return not node.inputs or node.primitive.name in VIEWS or is_finite(Tracer(trace, node.output))


def depends_on(graph: Graph, sources: Sequence[Var]) -> set[Var]:
    """`sources`, and all the variables computed from them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def spread(values: Sequence[Array], present: Sequence[bool]) -> list[Array | None]:
    """Undo `itertools.compress`, with None in the gaps."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]
