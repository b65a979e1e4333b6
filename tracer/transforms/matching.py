"""`Term`: how a traced value was computed, seen through views, calls and captures."""

from __future__ import annotations

from typing import Any, NamedTuple

from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var
from tracer.core.tracing import Trace, Tracer, apply_node, current_trace
from tracer.primitives import Elementwise
from tracer.primitives.literals import VIEWS
from tracer.transforms.rewriting import inline_calls, silenced

# Looking through a chain of views at each of its links would take quadratic time.
_MAX_VIEWS = 32
PICKS = VIEWS | {"gather"}


class _View(NamedTuple):
    """A node that picks elements of its first operand, and where its other operands belong."""

    node: Node
    trace: Trace
    call: Node | None


class Term(NamedTuple):
    """The value of `views`, applied in order to `var`, which `node` made.

    `var` belongs to `trace`, or else to the body of `call`, a node of that trace. Looking at a
    term records nothing; `array` does.
    """

    var: Var
    node: Node | None
    trace: Trace
    call: Node | None
    views: tuple[_View, ...]

    @property
    def name(self) -> str | None:
        return self.node.primitive.name if self.node else None

    @property
    def params(self) -> dict[str, Any]:
        return self.node.params if self.node else {}

    @property
    def operands(self) -> list[Term]:
        """Views commute with an elementwise operation, so its operands are seen through them."""
        assert self.node is not None
        views = self.views if isinstance(self.node.primitive, Elementwise) else ()
        return [_find(var, self.trace, self.call, views) for var in self.node.inputs]

    def argument_of(self, name: str) -> Term | None:
        """`x`, if this term is `name(x)`."""
        return self.operands[0] if self.name == name else None

    def equals(self, number: float) -> bool:
        """Whether every element is exactly this constant."""
        constant = self.argument_of("convert") or self
        if constant.name != "constant":
            return False
        value = constant.params["value"]
        return bool(value.size and value.flat[0] == number and (value == number).all())

    def matches(self, other: Term) -> bool:
        """Whether the two are known to have the same value."""
        return (self.var, self.call, _spelling(self)) == (other.var, other.call, _spelling(other))

    def array(self) -> Array:
        """The value, in the open trace."""
        if self.call is None:
            return self.viewed(Tracer(self.trace, self.var))
        trace = current_trace()
        assert trace is not None
        exposed, positions = _expose(inline_calls(self.call.params["graph"]))
        inputs = tuple(trace.variable_of(Tracer(self.trace, var)) for var in self.call.inputs)
        params = {**self.call.params, "graph": exposed}
        results = Trace.record(trace, self.call.primitive, inputs, params)
        return self.viewed(Tracer(trace, results[positions[self.var]]))

    def viewed(self, x: Array) -> Array:
        """`x`, which has the shape of `var`, through this term's views."""
        for node, trace, call in self.views:
            starts = [_find(var, trace, call, ()).array() for var in node.inputs[1:]]
            (x,) = apply_node(node, [x, *starts])
        return x


def term_of(x: Array) -> Term:
    assert isinstance(x, Tracer)
    return _find(x.variable, x.owner, None, ())


def _find(var: Var, trace: Trace, call: Node | None, views: tuple[_View, ...]) -> Term:
    while True:
        if call is not None:
            body = inline_calls(call.params["graph"])
            node = body.producers.get(var)
            if node is None:
                var, call = call.inputs[body.inputs.index(var)], None
                continue
        elif isinstance(outer := trace.captures.get(var), Tracer):
            var, trace = outer.variable, outer.owner
            continue
        else:
            node = trace.producers.get(var)

        if node and node.primitive.name == "call":
            var, call = inline_calls(node.params["graph"]).outputs[node.outputs.index(var)], node
        elif node and node.primitive.name in PICKS and len(views) < _MAX_VIEWS:
            var, views = node.inputs[0], (_View(node, trace, call), *views)
        else:
            return Term(var, node, trace, call, views)


def _spelling(term: Term) -> list[tuple[Any, ...]]:
    return [
        (node.primitive, node.params, [(var, call) for var in node.inputs[1:]])
        for node, _, call in term.views
    ]


def _expose(graph: Graph) -> tuple[Graph, dict[Var, int]]:
    """The graph with every variable as a result. A call of it is later pruned to those in use."""

    def build() -> tuple[Graph, dict[Var, int]]:
        # Effects stay with the original call.
        nodes = [silenced(node) for node in graph.nodes if node.outputs]
        variables = list(graph.producers)
        return Graph(graph.inputs, nodes, variables), {var: i for i, var in enumerate(variables)}

    return graph.derive("exposed", build)
