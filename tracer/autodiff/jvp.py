"""JVP (Jacobian-vector product): forward-mode differentiation of a graph, and linearisation.

    f(x):                   jvp(x, dx):
        y = sin(x)              y = sin(x); dy = dx * cos(x)
        return y                return y, dy

Each primitive has its own `jvp` rule. A tangent of None is a symbolic zero, which costs no work.
Linearisation is a JVP followed by partial evaluation, with the tangents unknown.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

from tracer import primitives as prim
from tracer.autodiff.partial_eval import partition, separate
from tracer.core.array import Array
from tracer.core.context import context
from tracer.core.errors import Location
from tracer.core.graph import Flags, Graph, Node, Type, Var
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import Trace, apply_node, producer, replay
from tracer.primitives import add, div, mul, neg, sqrt

Item = TypeVar("Item")
Tangents = Sequence[Array | None]
JvpResult = tuple[list[Array], list[Array | None]]
Dual = tuple[Array, Array | None]
"""A dual is a primal value and its tangent, which is None if it is zero."""


def _jvp_node(node: Node, operands: list[Dual]) -> Sequence[Dual]:
    """Apply the node's JVP rule, and credit what it records to the node's line as a derivative."""
    primals = [primal for primal, _ in operands]
    tangents = [tangent for _, tangent in operands]
    if all(tangent is None for tangent in tangents):
        return [(result, None) for result in apply_node(node, primals)]
    assert node.primitive.jvp is not None
    file, line, function, derivative_of, is_backward = node.location
    if not (node.primitive.holds_graphs and node.subgraphs):
        derivative_of = derivative_of or node.primitive.name
    context.location = place = Location(file, line, function, derivative_of, is_backward)
    if node.primitive is div or node.primitive is mul:
        tangents = _without_idle_roots(node, primals, tangents)
    both = node.primitive.jvp(primals, tangents, **node.params)
    results = list(zip(*map(node.primitive.as_results, both), strict=True))
    for value, _ in results:  # The rule has computed these too, which are no derivatives.
        if (made := producer(value)) and made[0].location is place:
            made[0].location = node.location
    return results


class _JvpTrace(Trace):
    """This cancels signs, so that the slopes of `sigmoid(x)` and `sigmoid(-x)` share residuals."""

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        if primitive is neg and (node := self.producers.get(inputs[0])) and node.primitive is neg:
            return node.inputs
        return super().record(primitive, inputs, params)


def jvp_graph(graph: Graph, varying: Flags) -> tuple[Graph, Flags]:
    """Return a graph of `(*inputs, *tangents) -> (*outputs, *tangents)`, and which outputs vary.

    Only the inputs and outputs that vary have a tangent.
    """

    def build() -> tuple[Graph, Flags]:
        with _JvpTrace("jvp") as trace:
            primals = [trace.new_input(var.type, var.name) for var in graph.inputs]
            seeds = spread([trace.new_input(x.type) for x in compress(primals, varying)], varying)
            results = replay(graph, list(zip(primals, seeds, strict=True)), _jvp_node)
            tangents = [tangent for _, tangent in results if tangent is not None]
            joint = trace.finish([primal for primal, _ in results] + tangents)
        return joint, tuple(tangent is not None for _, tangent in results)

    return graph.derive(("jvp", varying), build)


def push_forward(graph: Graph, primals: Sequence[Array], tangents: Tangents) -> JvpResult:
    """Return the outputs of `graph` and their tangents, in the open trace."""
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))
    outputs = replay(joint, [*primals, *(t for t in tangents if t is not None)])
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


class Linearised(NamedTuple):
    forward: Graph
    """This maps `(*inputs)` to `(*outputs, *residuals)`."""
    linear: Graph
    """This maps `(*residuals, *tangents)` to the outputs' tangents, linearly in the tangents."""
    varying: Flags
    """These say which outputs have a tangent."""


def linearise(graph: Graph, varying: Flags) -> Linearised:
    """Return the JVP of `graph`, split into what needs no tangents and what does."""

    def build() -> Linearised:
        joint, out_varying = jvp_graph(graph, varying)
        tangents = (False,) * len(varying) + (True,) * sum(varying)
        late = (False,) * len(out_varying) + (True,) * sum(out_varying)
        return Linearised(*partition(*separate(joint, tangents), late), out_varying)

    return graph.derive(("linearise", varying), build)


def spread(values: Sequence[Item], present: Sequence[bool]) -> list[Item | None]:
    """Undo `itertools.compress`, with None in the gaps."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def with_zeros(values: Sequence[Array | None], types: Sequence[Type]) -> list[Array]:
    """Instantiate every symbolic zero."""
    return [prim.zeros(type) if x is None else x for x, type in zip(values, types, strict=True)]


def filled(values: Sequence[Array | None], wanted: Sequence[bool], types: Sequence[Type]) -> Any:
    """Instantiate the symbolic zeros among the `wanted` values, and make the others None."""
    return spread(with_zeros([*compress(values, wanted)], [*compress(types, wanted)]), wanted)


# Keeping the infinite slope of a root at zero out of `m / (sqrt(v) + eps)`.
#
# Where `m` is 0, the derivative of `m / d` is that of `m`, over `d`, for any `d` that is continuous
# and not 0. The quotient rule gives `0 * inf` instead if `d` holds the root of 0, as it does in a
# step of Adam, RMSprop or Adagrad for a gradient of 0. The same goes for `m * (rate / d)`.

# The root is sought through this many operations, which bounds the work done for each node.
_DEPTH = 8


def _without_idle_roots(
    node: Node, primals: Sequence[Array], tangents: Tangents
) -> list[Array | None]:
    """Mask the tangents of a `mul` or `div` where they hold a root of 0 and move nothing."""
    masked, divides = list(tangents), node.primitive is div
    for position in (1,) if divides else (0, 1):
        x, tangent = primals[position], tangents[position]
        steps = (add, sqrt) if divides else (div, add, sqrt)
        if tangent is not None and (at_zero := _root_is_zero(x, steps, _DEPTH)) is not None:
            (result,) = apply_node(node, list(primals))
            is_idle = prim.bitwise_and(prim.equal(result, 0), prim.not_equal(x, 0))
            masked[position] = prim.select(prim.bitwise_and(is_idle, at_zero), 0, tangent)
    return masked


def _root_is_zero(x: Array, path: Sequence[Primitive], depth: int) -> Array | None:
    """Return where a root is 0, if `path` leads from `x` to one, with views and scalings between.

    In a path, `div` stands for taking a reciprocal.
    """
    if depth == 0 or (made := producer(x)) is None:
        return None
    node, operands = made
    primitive = node.primitive
    if primitive.kind is Kind.VIEW:
        found = _root_is_zero(operands[0], path, depth - 1)
        return None if found is None else apply_node(node, [found])[0]
    if primitive is path[0] is sqrt:
        return prim.equal(x, 0)
    if primitive is path[0] or (path[0] is div and node.params.get("exponent") == -1):
        operands, path = operands[-1:] if path[0] is div else operands, path[1:]
    elif path[0] is div or primitive not in (mul, div, prim.convert):
        return None
    elif primitive is div:
        operands = operands[:1]
    roots = (_root_is_zero(y, path, depth - 1) for y in operands)
    return next((found for found in roots if found is not None), None)
