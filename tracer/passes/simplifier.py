"""`Simplifier`: the trace into which the passes record, and what their rules may ask of it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from tracer import primitives as prim
from tracer.control_flow import builders
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Node, Var
from tracer.core.tracing import Tracer, apply_node, current_trace, replay
from tracer.passes.cost_model import GraphCosts
from tracer.transforms.rewriting import RewritingTrace

Expansions = Mapping[Node, Callable[..., Array]]


class Simplifier(RewritingTrace):
    def __init__(self, costs: GraphCosts) -> None:
        super().__init__("simplify")
        self.costs = costs
        self.shared: set[Var] = set()
        """These values have several uses, so rewriting one use would repeat their work."""
        self.results: set[Var] = set()
        """The graph gives these values, so they are made whole whatever else uses them."""
        self.checked: set[Var] = set()
        """An index check has been recorded for each of these conditions."""
        self.ranges: dict[Var, tuple[float, float]] = {}
        """Range analysis keeps here the least and greatest values that it has found."""
        self.slicing = 0
        """The slice being recorded has passed through this many concatenations and products."""
        self.contracting = False
        """While it holds, the sums and products being recorded have been ordered already."""

    def run(self, graph: Graph, expansions: Expansions) -> Graph:
        """Replay `graph` through the rules, with the given formulas in place of some nodes."""
        uses = Counter(var for node in graph.nodes for var in node.inputs)
        uses.update(graph.outputs)
        outputs = set(graph.outputs)

        def step(node: Node, operands: list[Array]) -> Sequence[Array]:
            expand = expansions.get(node)
            results = [expand(*operands)] if expand else apply_node(node, operands)
            for var, result in zip(node.outputs, results, strict=True):
                if uses[var] > 1:
                    self.shared.add(self.variable_of(result))
                if var in outputs:
                    self.results.add(self.variable_of(result))
            return results

        with self:
            inputs = [self.new_input(var.type, var.name) for var in graph.inputs]
            return self.finish(replay(graph, inputs, step))


def simplifier() -> Simplifier:
    trace = current_trace()
    assert isinstance(trace, Simplifier)
    return trace


def is_shared(x: Array) -> bool:
    return isinstance(x, Tracer) and x.variable in simplifier().shared


def branched(
    condition: Array, if_true: Callable[[], Array], if_false: Callable[[], Array]
) -> Array:
    """Return the result of one of two functions. Only that one runs."""
    result: Array = builders.cond(prim.convert(condition, INT64), [if_false, if_true])
    return result
