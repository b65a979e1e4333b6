"""The optimisation of a graph, after all differentiation and before it is compiled.

1. Inlining puts every call's body in its place: `flattened`, in `transforms/rewriting.py`.
   Complex values then become pairs of real ones: `legalise.py`.
2. One sweep in program order offers each operation to the rules of `_PASSES`, and then offers
   whatever a rule records in its place. The body of a loop or branch is simplified first.
3. CSE (common subexpression elimination) is no pass: `Trace.record`, in `core/tracing.py`, gives
   an operation that repeats an earlier one the earlier one's variable.
4. DCE (dead code elimination) ends every trace: `live_nodes`, in `core/graph.py`. By the `prune`
   rules it also drops the unused operands and results of loops.

Elementwise arithmetic keeps its meaning. The terms of a sum may be added in another order, and its
factors may be regrouped where that can neither overflow nor underflow.
"""

import functools
from collections.abc import Sequence
from typing import Any

from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var, map_subgraphs
from tracer.core.primitive import Primitive, Rule
from tracer.core.tracing import apply, build_graph, replay
from tracer.passes import (
    algebraic_simplification,
    constant_folding,
    licm,
    loop_fission,
    range_analysis,
    reassociation,
    sparse_updates,
    transposed_convolution,
    view_canonicalisation,
)
from tracer.passes.cost_model import GraphCosts
from tracer.passes.legalise import legalised
from tracer.passes.simplifier import Simplifier
from tracer.primitives.matching import Term
from tracer.transforms.rewriting import flattened

# For each operation, the first rule that gives a result wins.
_PASSES = (
    constant_folding,
    algebraic_simplification,
    range_analysis,
    sparse_updates,
    view_canonicalisation,
    transposed_convolution,
    reassociation,
    licm,
    loop_fission,
)


def simplify(graph: Graph, costs: GraphCosts | None = None) -> Graph:
    """Return an equivalent graph with no calls, repeats or dead nodes, and less work in it."""
    costs = costs or GraphCosts()

    def build() -> Graph:
        sweep = _Sweep(costs)
        result = sweep.run(flattened(graph), {})
        if expansions := algebraic_simplification.logistic_expansions(result, sweep):
            result = _Sweep(costs).run(result, expansions)
        return result.derive(("simplified", costs), lambda: result)

    return graph.derive(("simplified", costs), build)


class _Sweep(Simplifier):
    def rewrite(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> Array | Sequence[Array] | None:
        operands = [Term(self, var) for var in inputs]
        if primitive.holds_graphs:
            simpler = map_subgraphs(lambda body: simplify(body, self.costs), params)
            if simpler != params:
                return apply(primitive, operands, simpler)
        for rule in _rules_for(primitive):
            if (result := rule(*operands, **params)) is not None:
                return result
        return None


@functools.cache
def _rules_for(primitive: Primitive) -> list[Rule]:
    if own := primitive.simplify:
        return [lambda *operands, **params: own(operands, **params)]
    return [rule for module in _PASSES for rule in module.rules.of(primitive)]


def expanded(graph: Graph, platform: str) -> Graph:
    """Expand each operation that has a choice of algorithms into the one that suits `platform`."""
    graph = legalised(graph)

    def step(node: Node, operands: list[Array]) -> Sequence[Array]:
        rule = node.primitive.expand
        if rule and (result := rule(*operands, platform=platform, **node.params)) is not None:
            return node.primitive.as_results(result)
        params = map_subgraphs(lambda inner: expanded(inner, platform), node.params)
        return apply(node.primitive, operands, params)

    def expand(*inputs: Array) -> list[Array]:
        return replay(flattened(graph), inputs, step)

    if not _has_choice(flattened(graph)):
        return graph
    return graph.derive(("expanded", platform), lambda: build_graph(expand, graph.input_types))


def _has_choice(graph: Graph) -> bool:
    return any(x.primitive.expand or any(map(_has_choice, x.subgraphs)) for x in graph.nodes)
