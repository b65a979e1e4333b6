"""Rewriting operations as they are recorded, inlining, and matching through views and calls.

y = call(x, graph={b = sin(a)}); z = y * y    inlined is    y = sin(x); z = y * y
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.context import context
from tracer.core.errors import CALLERS_LINE, Location
from tracer.core.graph import Graph, Node, Type, Var, live_nodes, map_subgraphs
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import Trace, Tracer, apply_node, build_graph, current_trace, replay
from tracer.primitives.matching import Term

PICKS = frozenset(
    {
        prim.broadcast_p,
        prim.reshape_p,
        prim.transpose_p,
        prim.slice_p,
        prim.windows_p,
        prim.gather_p,
    }
)
"""These primitives pick elements of their first operand, and a `DeepTerm` sees through them."""
# Looking through a chain of views at each of its links would take quadratic time.
_MOST_VIEWS = 32


class RewritingTrace(Trace):
    """A trace that offers each operation to `rewrite` first.

    What a rewrite records is offered in turn, and what it leaves unused is dropped by `finish`,
    so one pass in program order reaches a normal form.
    """

    def rewrite(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        raise NotImplementedError

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        result = self.rewrite(primitive, inputs, params)
        if result is None:
            return super().record(primitive, inputs, params)
        return tuple(map(self.variable_of, [result] if isinstance(result, Array) else result))


def inline_calls(graph: Graph) -> Graph:
    """Return the graph with the body of each `call` in its place."""
    return graph.derive("inlined", lambda: _inline(graph, _called_graph))


def is_plain_call(primitive: Primitive) -> bool:
    """Return whether this is the `call` of `jit`, which has no derivative but its body's."""
    return primitive.kind is Kind.CALL and not primitive.body


def _called_graph(node: Node) -> Graph | None:
    return node.params["graph"] if is_plain_call(node.primitive) else None


def _any_body(node: Node) -> Graph | None:
    return node.primitive.body(**node.params) if node.primitive.body else _called_graph(node)


def _inline(graph: Graph, body_of: Callable[[Node], Graph | None]) -> Graph:
    def step(caller: Location, node: Node, operands: list[Array]) -> Sequence[Array]:
        context.location = place = node.location.within(caller)
        body = body_of(node)
        return replay(body, operands, partial(step, place)) if body else apply_node(node, operands)

    def inline(*inputs: Array) -> list[Array]:
        return replay(graph, inputs, partial(step, CALLERS_LINE))

    return build_graph(inline, graph.input_types) if any(map(body_of, graph.nodes)) else graph


def flattened(graph: Graph) -> Graph:
    """Inline every kind of call, at any depth. The result is not to be differentiated."""

    def flatten_within(node: Node) -> Node:
        return replace(node, params=map_subgraphs(flattened, node.params))

    def build() -> Graph:
        flat = _inline(graph, _any_body)
        nodes = [flatten_within(x) if x.primitive.holds_graphs else x for x in flat.nodes]
        return Graph(flat.inputs, nodes, flat.outputs)

    return graph.derive("flattened", build)


def silenced(node: Node, keep: Collection[str] = ()) -> Node:
    """Return the node without its effects, but for those named, so that it may run again."""

    def silence(graph: Graph) -> Graph:
        nodes = [silenced(x, keep) for x in graph.nodes if x.outputs or x.primitive.name in keep]
        return Graph(graph.inputs, live_nodes(nodes, graph.outputs), graph.outputs)

    def cached(graph: Graph) -> Graph:
        return graph.derive(("silenced", *keep), lambda: silence(graph))

    if node.primitive.repeated:
        return replace(node, primitive=node.primitive.repeated)
    return replace(node, params=map_subgraphs(cached, node.params)) if node.has_effects else node


class _View(NamedTuple):
    """A node that picks elements of its first operand, and where its other operands belong."""

    node: Node
    trace: Trace
    call: Node | None


class DeepTerm(Term):
    """A term that matches through views and calls: it is `views`, applied in order to `source`.

    `source` belongs to `maker`, or else to the body of `call`, a node of that trace. Matching
    records nothing. Computing with the term records its views in the open trace.
    """

    __slots__ = ("call", "source", "views")

    def __init__(
        self, trace: Trace, var: Var, call: Node | None = None, views: tuple[_View, ...] = ()
    ) -> None:
        shape = (views[-1].node.output if views else var).type.shape
        self.shape, self.dtype = self.type = Type(shape, var.type.dtype)
        while True:
            if call is not None:
                body = inline_calls(call.params["graph"])
                if (node := body.producers.get(var)) is None:
                    var, call = call.inputs[body.inputs.index(var)], None
                    continue
            elif isinstance(outer := trace.captures.get(var), Tracer):
                var, trace = outer.variable, outer.owner
                continue
            else:
                node = trace.producers.get(var)
            if node and (graph := _called_graph(node)):
                var, call = inline_calls(graph).outputs[node.outputs.index(var)], node
            elif node and node.primitive in PICKS and len(views) < _MOST_VIEWS:
                var, views = node.inputs[0], (_View(node, trace, call), *views)
            else:
                break
        self.source, self.call, self.views, self.weak = var, call, views, False
        self._show(node, trace)

    def _operand(self, var: Var) -> DeepTerm:
        """Views commute with an elementwise operation, so its operands are seen through them."""
        views = self.views if self.kind is Kind.ELEMENTWISE else ()
        return DeepTerm(self.maker, var, self.call, views)

    @property
    def number(self) -> Any:
        """Return -1, 0 or 1 if every element is exactly that constant, and otherwise None."""
        x = self.operands[0] if self.primitive is prim.convert else self
        if x.primitive is not prim.constant or not (value := x.params["value"]).size:
            return None
        first = value.item(0)
        return first if first in (-1, 0, 1) and (value == first).all() else None

    @property
    def owner(self) -> Any:  # type: ignore[override]
        return current_trace()

    @property
    def variable(self) -> Any:  # type: ignore[override]
        trace, x = self.owner, Tracer(self.maker, self.source)
        if self.call is not None:
            exposed, positions = _expose(inline_calls(self.call.params["graph"]))
            inputs = tuple(trace.variable_of(Tracer(self.maker, var)) for var in self.call.inputs)
            params = {**self.call.params, "graph": exposed}
            results = Trace.record(trace, self.call.primitive, inputs, params)
            x = Tracer(trace, results[positions[self.source]])
        return trace.variable_of(self.viewed(x))

    def viewed(self, x: Array) -> Array:
        """Return `x`, which has the shape of `source`, through this term's views."""
        for node, trace, call in self.views:
            (x,) = apply_node(node, [x, *(DeepTerm(trace, var, call) for var in node.inputs[1:])])
        return x

    def spelling(self) -> list[tuple[Any, ...]]:
        """Return what two terms have in common if their views pick the same elements."""
        return [
            (node.primitive, node.params, [(var, call) for var in node.inputs[1:]])
            for node, _, call in self.views
        ]

    def matches(self, other: DeepTerm) -> bool:
        """Return whether the two are known to have the same value."""
        is_same_source = self.source is other.source and self.call is other.call
        return is_same_source and self.spelling() == other.spelling()


def _expose(graph: Graph) -> tuple[Graph, dict[Var, int]]:
    """Return the graph with every variable as a result. DCE later keeps only those in use."""

    def build() -> tuple[Graph, dict[Var, int]]:
        # Effects stay with the original call.
        nodes = [silenced(node) for node in graph.nodes if node.outputs]
        variables = list(graph.producers)
        return Graph(graph.inputs, nodes, variables), {var: i for i, var in enumerate(variables)}

    return graph.derive("exposed", build)
