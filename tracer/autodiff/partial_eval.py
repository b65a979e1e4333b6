"""Partial evaluation: split a graph into what its known inputs determine, and the rest.

    jvp(x, dx):                 known(x):                       unknown(r, dx):
        y = sin(x)                  y = sin(x); r = cos(x)          dy = dx * r
        dy = dx * cos(x)            return y, r                     return dy

With the tangents unknown, the second graph is linear. The values that pass from the first to the
second, such as `r`, are the residuals. `separate` first splits the loops, branches and calls that
mix known and unknown work, by their `split` rules, and `partition` then cuts the graph in two.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress

from tracer.core.array import Array
from tracer.core.graph import Flags, Graph, Node, Var, live_nodes
from tracer.core.primitive import Kind
from tracer.core.tracing import Trace, Tracer, apply_node, replay
from tracer.primitives.literals import is_finite
from tracer.transforms.rewriting import silenced

Flagged = tuple[list[Array], Flags]
"""A `split` rule gives its results and which are unknown, and a `batch` rule which are batched."""


def depends_on(graph: Graph, sources: Sequence[Var]) -> set[Var]:
    """Return `sources`, and all the variables that are computed from them."""
    reached = set(sources)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def excerpt(
    graph: Graph, inputs: Collection[Var], outputs: Sequence[Var], *, effects: bool = False
) -> Graph:
    """Return the slice of `graph` between any of its variables, with its `effects` on request."""
    given, needed, nodes = set(inputs), set(outputs), []
    for node in reversed(graph.nodes):
        is_needed = any(var in needed and var not in given for var in node.outputs)
        if is_needed or (effects and node.has_effects):
            needed.update(node.inputs)
            nodes.append(node)
    return Graph(list(inputs), nodes[::-1], outputs)


def compute(
    graph: Graph, values: Mapping[Var, Array], wanted: Sequence[Var], *, effects: bool = False
) -> list[Array]:
    """Compute the `wanted` variables of `graph`, given the `values` of others."""
    return replay(excerpt(graph, values, wanted, effects=effects), list(values.values()))


def separate(graph: Graph, unknown: Flags) -> tuple[Graph, set[Var]]:
    """Return an equal graph where no node mixes known and unknown work, and its unknown values."""

    def step(node: Node, operands: list[tuple[Array, bool]]) -> list[tuple[Array, bool]]:
        arrays, flags = [x for x, _ in operands], tuple(flag for _, flag in operands)
        if any(flags) and node.primitive.split:
            return list(zip(*node.primitive.split(arrays, flags, **node.params), strict=True))
        return [(result, any(flags)) for result in apply_node(node, arrays)]

    def build() -> tuple[Graph, set[Var]]:
        result = graph
        if any(node.primitive.split for node in graph.nodes):
            with Trace("split") as trace:
                inputs = [trace.new_input(var.type, var.name) for var in graph.inputs]
                outputs = replay(graph, list(zip(inputs, unknown, strict=True)), step)
                result = trace.finish([x for x, _ in outputs])
        return result, depends_on(result, list(compress(result.inputs, unknown)))

    return graph.derive(("separate", unknown), build)


def unknown_outputs(graph: Graph, given: Flags) -> Flags:
    """Return which outputs need the `given` inputs, once the graph is separated."""
    body, unknown = separate(graph, given)
    return tuple(var in unknown for var in body.outputs)


def partition(graph: Graph, unknown: set[Var], late: Flags) -> tuple[Graph, Graph]:
    """Cut a separated graph in two, of which the second gives the `late` outputs.

    They are `(*known inputs) -> (*other outputs, *residuals)` and
    `(*residuals, *unknown inputs) -> late outputs`.
    """
    results = list(compress(graph.outputs, late))
    context = Trace("split")
    context.producers = graph.producers
    needed = {var: None for var in results if var not in unknown}
    nodes = []
    for node in reversed(graph.nodes):
        if not unknown.isdisjoint(node.inputs) or _is_rematerialised(node, needed, context):
            nodes.append(node)
            for var in node.outputs:
                needed.pop(var, None)
            needed.update((var, None) for var in node.inputs if var not in unknown)

    early = [var for var, is_late in zip(graph.outputs, late, strict=True) if not is_late]
    saved = [*early, *needed]
    known = known_part(graph, unknown)
    late_inputs = [*needed, *(var for var in graph.inputs if var in unknown)]
    first = Graph(known.inputs, live_nodes(known.nodes, saved), saved)
    return first, Graph(late_inputs, nodes[::-1], results)


def _is_rematerialised(node: Node, needed: dict[Var, None], trace: Trace) -> bool:
    """Return whether the unknown part computes a known value again, rather than save it.

    Views and constants cost nothing, and transposition learns from them which factors are finite.
    """
    kind = node.primitive.kind
    if kind not in (Kind.GENERATOR, Kind.VIEW, Kind.ELEMENTWISE) or node.output not in needed:
        return False
    return kind is not Kind.ELEMENTWISE or is_finite(Tracer(trace, node.output))


def known_part(graph: Graph, unknown: set[Var]) -> Graph:
    """Return all of a separated graph that needs nothing unknown."""
    inputs, outputs = ([v for v in x if v not in unknown] for x in (graph.inputs, graph.outputs))
    return Graph(inputs, [node for node in graph.nodes if unknown.isdisjoint(node.inputs)], outputs)


def after_known_part(graph: Graph, unknown: set[Var]) -> Graph:
    """Return a separated graph without the effects that its known part has had already."""
    nodes = [
        silenced(node) if unknown.isdisjoint(node.inputs) else node
        for node in graph.nodes
        if node.outputs or not unknown.isdisjoint(node.inputs)
    ]
    return Graph(graph.inputs, nodes, graph.outputs)
