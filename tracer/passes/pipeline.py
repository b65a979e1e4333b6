"""Making a graph cheaper to run, after all differentiation and before it is compiled.

Elementwise arithmetic keeps its meaning. The terms of a sum may be added in another order, and its
factors may be regrouped where that can neither overflow nor underflow.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tracer.core.array import Array
from tracer.core.graph import Graph, Node, map_subgraphs
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply, apply_node, build_graph, replay
from tracer.passes import (
    algebraic_simplification,
    constant_folding,
    deviations,
    indexing,
    logistic,
    range_analysis,
    reassociation,
    sparse_updates,
    transposed_convolution,
    view_canonicalisation,
)
from tracer.passes.cost_model import GraphCosts
from tracer.passes.simplifier import Simplifier
from tracer.transforms.rewriting import flattened

__all__ = ["simplify"]


# For each operation, the first of these that gives a result wins.
_PHASES = (
    constant_folding.rewrite,
    algebraic_simplification.rewrite,
    range_analysis.rewrite,
    sparse_updates.rewrite,
    indexing.rewrite,
    view_canonicalisation.rewrite,
    transposed_convolution.rewrite,
    deviations.rewrite,
    reassociation.rewrite,
)


class _Trace(Simplifier):
    def rewrite(
        self, primitive: Primitive, operands: list[Array], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        if primitive.name == "check" and indexing.is_needless_check(operands[0]):
            return []
        if primitive.simplify:
            simpler = map_subgraphs(partial(simplify, costs=self.costs), params)
            if simpler != params:
                return apply(primitive, operands, simpler)
            results: Sequence[Array] | None = primitive.simplify(operands, **params)
            return results
        if not (primitive.multiple_results or primitive.has_effects):
            for phase in _PHASES:
                if (result := phase(primitive, operands, params)) is not None:
                    return result
        return None


def simplify(graph: Graph, costs: GraphCosts | None = None) -> Graph:
    """An equivalent graph with no calls, repeats or dead nodes, and with less work in it."""
    costs = costs or GraphCosts()

    def build() -> Graph:
        result = _rewrite(flattened(graph), {}, costs)
        if expansions := logistic.sharing_expansions(result):
            result = _rewrite(result, expansions, costs)
        return result.derive(("simplified", costs), lambda: result)

    return graph.derive(("simplified", costs), build)


def _rewrite(
    graph: Graph, expansions: dict[Node, Callable[..., Array]], costs: GraphCosts
) -> Graph:
    uses = Counter(var for node in graph.nodes for var in node.inputs)
    uses.update(graph.outputs)
    outputs = set(graph.outputs)

    def step(node: Node, operands: list[Array]) -> Sequence[Array]:
        expand = expansions.get(node)
        results = [expand(*operands)] if expand else apply_node(node, operands)
        for var, result in zip(node.outputs, results, strict=True):
            if uses[var] > 1:
                trace.shared.add(trace.variable_of(result))
            if var in outputs:
                trace.results.add(trace.variable_of(result))
        return results

    with _Trace("simplify", costs) as trace:
        inputs = [trace.new_input(var.type, var.name) for var in graph.inputs]
        return trace.finish(replay(graph, inputs, step))


def expanded(graph: Graph, platform: str) -> Graph:
    """The graph with the algorithm that suits `platform` for each operation that has a choice."""

    def step(node: Node, operands: list[Array]) -> Sequence[Array]:
        rule = node.primitive.expand
        if rule and (result := rule(*operands, platform=platform, **node.params)) is not None:
            return result if node.primitive.multiple_results else [result]
        params = map_subgraphs(lambda inner: expanded(inner, platform), node.params)
        return apply(node.primitive, operands, params)

    def expand(*inputs: Array) -> list[Array]:
        return replay(flattened(graph), inputs, step)

    if not _has_choice(flattened(graph)):
        return graph
    return graph.derive(("expanded", platform), lambda: build_graph(expand, graph.input_types))


def _has_choice(graph: Graph) -> bool:
    return any(x.primitive.expand or any(map(_has_choice, x.subgraphs)) for x in graph.nodes)
