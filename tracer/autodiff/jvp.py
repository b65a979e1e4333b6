"""Forward-mode differentiation of a graph, and splitting off its linear part."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from tracer import primitives as prim
from tracer.autodiff.partial_eval import partition, separate
from tracer.core.array import Array
from tracer.core.errors import Location
from tracer.core.graph import Flags, Graph, Node, Type, Var
from tracer.core.locations import crediting
from tracer.core.primitive import Primitive
from tracer.core.tracing import Trace, apply_node, producer, replay
from tracer.primitives import div, mul, neg
from tracer.primitives.literals import VIEWS

Item = TypeVar("Item")
Dual = tuple[Array, Array | None]
"""A value and its tangent, which is None if it is zero."""


def _jvp_node(node: Node, operands: list[Dual]) -> Sequence[Dual]:
    primals = [primal for primal, _ in operands]
    tangents = [tangent for _, tangent in operands]
    if all(tangent is None for tangent in tangents):
        return [(result, None) for result in apply_node(node, primals)]
    assert node.primitive.jvp is not None
    file, line, function, derivative_of, is_backward = node.location
    if not (node.primitive.multiple_results and node.subgraphs):
        derivative_of = derivative_of or node.primitive.name
    crediting.fixed = place = Location(file, line, function, derivative_of, is_backward)
    if node.primitive is div or node.primitive is mul:
        tangents = without_idle_roots(node, primals, tangents)
    result, tangent = node.primitive.jvp(primals, tangents, **node.params)
    duals = zip(result, tangent, strict=True) if node.primitive.multiple_results else None
    results = [(result, tangent)] if duals is None else list(duals)
    for value, _ in results:  # The rule has computed these too, which are no derivatives.
        if (made := producer(value)) and made[0].location is place:
            made[0].location = node.location
    return results


class _JvpTrace(Trace):
    """Cancels signs, so that the slopes of `sigmoid(x)` and `sigmoid(-x)` need no new residual."""

    def record(
        self, primitive: Primitive, inputs: tuple[Var, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        if primitive is neg and (node := self.producers.get(inputs[0])) and node.primitive is neg:
            return node.inputs
        return super().record(primitive, inputs, params)


def _trace_jvp(graph: Graph, varying: Flags) -> tuple[Graph, Flags]:
    with _JvpTrace("jvp") as trace:
        primals = [trace.new_input(var.type, var.name) for var in graph.inputs]
        duals = [
            (x, trace.new_input(x.type) if varies else None)
            for x, varies in zip(primals, varying, strict=True)
        ]
        results = replay(graph, duals, _jvp_node)
        tangents = [tangent for _, tangent in results if tangent is not None]
        joint = trace.finish([primal for primal, _ in results] + tangents)
    return joint, tuple(tangent is not None for _, tangent in results)


def jvp_graph(graph: Graph, varying: Flags) -> tuple[Graph, Flags]:
    """A graph of `(*inputs, *tangents) -> (*outputs, *tangents)`, and which outputs vary.

    Only the inputs and outputs that vary have a tangent.
    """
    return graph.derive(("jvp", varying), lambda: _trace_jvp(graph, varying))


def push_forward(
    graph: Graph, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> tuple[list[Array], list[Array | None]]:
    """The outputs of `graph` and their tangents, in the open trace."""
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))
    outputs = replay(joint, [*primals, *(t for t in tangents if t is not None)])
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


class Linearised(NamedTuple):
    forward: Graph
    """`(*inputs) -> (*outputs, *residuals)`"""
    linear: Graph
    """`(*residuals, *tangents) -> (*tangents)`, which is linear in the tangents."""
    varying: Flags
    """Which outputs have a tangent."""


def linearise(graph: Graph, varying: Flags) -> Linearised:
    """`jvp_graph`, split into what needs no tangents and what does."""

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


# Keeping the infinite slope of a root at zero out of `m / (sqrt(v) + eps)`.
#
# Where `m` is 0, the derivative of `m / d` is that of `m`, over `d`, for any `d` that is continuous
# and not 0. The quotient rule gives `0 * inf` instead if `d` holds the root of 0, as it does in a
# step of Adam, RMSprop or Adagrad for a gradient of 0. The same goes for `m * (rate / d)`.


# The root is sought through this many operations, which bounds the work done for each node.
_DEPTH = 8


def without_idle_roots(
    node: Node, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Array | None]:
    """The tangents of a `mul` or `div`, masked where they hold a root of 0 and move nothing."""
    masked, divides = list(tangents), node.primitive is prim.div
    for position in (1,) if divides else (0, 1):
        x, tangent = primals[position], tangents[position]
        steps = ("add", "sqrt") if divides else ("reciprocal", "add", "sqrt")
        if tangent is not None and (at_zero := _root_is_zero(x, steps, _DEPTH)) is not None:
            (result,) = apply_node(node, list(primals))
            is_idle = prim.bitwise_and(prim.equal(result, 0), prim.not_equal(x, 0))
            masked[position] = prim.select(prim.bitwise_and(is_idle, at_zero), 0, tangent)
    return masked


def _root_is_zero(x: Array, steps: Sequence[str], depth: int) -> Array | None:
    """Where the root is 0, if `steps` lead from `x` to one, with views and scalings between."""
    if depth == 0 or (made := producer(x)) is None:
        return None
    node, operands = made
    name, sources = node.primitive.name, operands
    if name in VIEWS:
        found = _root_is_zero(operands[0], steps, depth - 1)
        return None if found is None else apply_node(node, [found])[0]
    if name == steps[0] == "sqrt":
        return prim.equal(x, 0)
    if steps[0] == "reciprocal":
        if name != "div" and node.params.get("exponent") != -1:
            return None
        sources, steps = operands[-1:], steps[1:]
    elif name == steps[0]:
        steps = steps[1:]
    elif name not in ("mul", "div", "convert"):
        return None
    elif name == "div":
        sources = operands[:1]
    roots = (_root_is_zero(y, steps, depth - 1) for y in sources)
    return next((found for found in roots if found is not None), None)


def filled(values: Sequence[Array | None], wanted: Sequence[bool], types: Sequence[Type]) -> Any:
    """The `wanted` values, with zeros for those that are None. The others become None."""
    return [
        (prim.zeros(type) if x is None else x) if is_wanted else None
        for x, is_wanted, type in zip(values, wanted, types, strict=True)
    ]


def with_zeros(values: Sequence[Array | None], types: Sequence[Type]) -> list[Array]:
    return [prim.zeros(type) if x is None else x for x, type in zip(values, types, strict=True)]
