"""What the simplifying rules ask about their operands."""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Node, Shape, Var
from tracer.core.primitive import REGISTRY
from tracer.core.tracing import Tracer, apply, build_graph, current_trace, producer
from tracer.passes.cost_model import GraphCosts
from tracer.primitives.views import Axes
from tracer.transforms.rewriting import RewritingTrace


class Simplifier(RewritingTrace):
    def __init__(self, transform: str, costs: GraphCosts) -> None:
        super().__init__(transform)
        self.costs = costs
        self.shared: set[Var] = set()
        """Values with several uses, whose work a rule would repeat by rewriting one of them."""
        self.results: set[Var] = set()
        """Values that the graph gives, and so are made whole whatever else uses them."""
        self.checked: set[Var] = set()
        """The conditions for which an index check has been recorded."""
        self.ranges: dict[Var, tuple[float, float]] = {}
        """The least and greatest values of the integers that have been asked about."""
        self.slicing = 0
        """How many concatenations and products the slice being recorded has passed through."""
        self.contracting = False
        """Whether the sums and products being recorded have been planned already."""


def simplifier() -> Simplifier:
    trace = current_trace()
    assert isinstance(trace, Simplifier)
    return trace


def is_shared(x: Array) -> bool:
    return isinstance(x, Tracer) and x.variable in simplifier().shared


def is_result(x: Array) -> bool:
    return isinstance(x, Tracer) and x.variable in simplifier().results


def made_by(x: Array, name: str) -> tuple[Node, list[Array]] | None:
    """The node that made `x` and its operands, if its primitive is `name`."""
    made = producer(x)
    return made if made and made[0].primitive.name == name else None


def argument_of(x: Array, name: str) -> Array | None:
    """`u`, if `x` is `name(u)`."""
    made = made_by(x, name)
    return made[1][0] if made else None


def branched(
    condition: Array,
    if_true: Callable[..., Array],
    if_false: Callable[..., Array],
    operands: Sequence[Array],
) -> Array:
    """The result of one of two functions of `operands`. Only that one runs."""

    def graph_of(function: Callable[..., Array]) -> Graph:
        return build_graph(lambda *inputs: [function(*inputs)], [x.type for x in operands])

    params = {"branches": (graph_of(if_false), graph_of(if_true))}
    return apply(REGISTRY["cond"], [prim.convert(condition, INT64), *operands], params)[0]


def squeezed(x: Array) -> tuple[Array, Axes]:
    """`x` without its axes of size 1, and the axes that remain."""
    axes = tuple(axis for axis, size in enumerate(x.shape) if size != 1)
    return prim.reshape(x, [x.shape[axis] for axis in axes]), axes


def unbroadcast(x: Array) -> tuple[Array, Axes]:
    """The array of which `x` is a broadcast, and the axes of `x` along which that lies."""
    if made := producer(x):
        node, operands = made
        if node.primitive.name == "broadcast":
            return operands[0], node.params["axes"]
        if node.primitive.name in ("reshape", "constant"):
            return squeezed(x)
    return x, tuple(range(x.ndim))


def axes_after_reshape(axes: Sequence[int], old: Shape, new: Shape) -> Axes | None:
    """Where `axes`, none of size 1, are in the new shape, unless one is split or merged."""
    before, after = (
        list(zip(shape, accumulate(shape, operator.mul), strict=True)) for shape in (old, new)
    )
    if not all(before[axis] in after for axis in axes):
        return None
    return tuple(after.index(before[axis]) for axis in axes)
