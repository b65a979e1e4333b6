"""Rewriting operations as they are recorded, and inlining calls."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracer.core.array import Array
from tracer.core.errors import CALLERS_LINE, Location
from tracer.core.graph import Graph, Node, Var, live_nodes, map_subgraphs
from tracer.core.locations import crediting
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
    return graph.derive("inlined", lambda: _inline(graph, _called_graph))


def _called_graph(node: Node) -> Graph | None:
    return node.params["graph"] if node.primitive.name == "call" else None


def _any_body(node: Node) -> Graph | None:
    return node.primitive.body(**node.params) if node.primitive.body else _called_graph(node)


def _inline(graph: Graph, body_of: Callable[[Node], Graph | None]) -> Graph:
    def step(caller: Location, node: Node, operands: list[Array]) -> Sequence[Array]:
        crediting.fixed = place = node.location.within(caller)
        body = body_of(node)
        return replay(body, operands, partial(step, place)) if body else apply_node(node, operands)

    def inline(*inputs: Array) -> list[Array]:
        return replay(graph, inputs, partial(step, CALLERS_LINE))

    return build_graph(inline, graph.input_types) if any(map(body_of, graph.nodes)) else graph


def flattened(graph: Graph) -> Graph:
    """The graph as it will run, with no calls, at any depth. It is not to be differentiated."""

    def flatten_within(node: Node) -> Node:
        return replace(node, params=map_subgraphs(flattened, node.params))

    def build() -> Graph:
        flat = _inline(graph, _any_body)
        nodes = [flatten_within(x) if x.primitive.simplify else x for x in flat.nodes]
        return Graph(flat.inputs, nodes, flat.outputs)

    return graph.derive("flattened", build)


def silenced(node: Node, keep: Collection[str] = ()) -> Node:
    """The node without the effects within it, but for those named, so that it may run again."""

    def silence(graph: Graph) -> Graph:
        nodes = [silenced(x, keep) for x in graph.nodes if x.outputs or x.primitive.name in keep]
        return Graph(graph.inputs, live_nodes(nodes, graph.outputs), graph.outputs)

    def cached(graph: Graph) -> Graph:
        return graph.derive(("silenced", *keep), lambda: silence(graph))

    if node.primitive.repeated:
        return replace(node, primitive=node.primitive.repeated)
    return replace(node, params=map_subgraphs(cached, node.params)) if node.has_effects else node
