"""Rewriting operations as they are recorded, and inlining calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var, map_subgraphs
from tracer.core.primitive import Primitive
from tracer.core.tracing import Trace, Tracer, apply_node, build_graph, replay


class RewritingTrace(Trace):
    """A trace that offers each operation to `rewrite` first.

    What a rewrite records is offered in turn, and what it leaves unused is dropped by `finish`,
    so one pass in program order reaches a normal form.
    """

    def rewrite(
        self, primitive: Primitive, operands: list[Array], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        raise NotImplementedError

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        result = self.rewrite(primitive, [Tracer(self, var) for var in inputs], params)
        if result is None:
            return super().record(primitive, inputs, params)
        return tuple(map(self.variable_of, [result] if isinstance(result, Array) else result))


def inline_calls(graph: Graph) -> Graph:
    """The graph with the body of each `call` in its place."""

    def step(node: Node, operands: list[Array]) -> Sequence[Array]:
        if node.primitive.name == "call":
            return replay(node.params["graph"], operands, step)
        return apply_node(node, operands)

    def inline(*inputs: Array) -> list[Array]:
        return replay(graph, inputs, step)

    def build() -> Graph:
        has_calls = any(node.primitive.name == "call" for node in graph.nodes)
        return build_graph(inline, graph.input_types) if has_calls else graph

    return graph.derive("inlined", build)


def flattened(graph: Graph) -> Graph:
    """The graph as it will run, with no calls, at any depth. It is not to be differentiated."""

    def flatten_within(node: Node) -> Node:
        return replace(node, params=map_subgraphs(flattened, node.params))

    def build() -> Graph:
        flat = inline_calls(graph)
        nodes = [flatten_within(x) if x.primitive.simplify else x for x in flat.nodes]
        return Graph(flat.inputs, nodes, flat.outputs)

    return graph.derive("flattened", build)
