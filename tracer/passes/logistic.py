"""Sharing one exponential between the sigmoids and softpluses of `x` and of `-x`.

A logistic loss and its gradient hold four of these, each a function of `exp(-abs(x))`.
"""

from collections import defaultdict
from collections.abc import Callable

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var
from tracer.primitives.literals import literal


def sharing_expansions(graph: Graph) -> dict[Node, Callable[..., Array]]:
    """For the nodes that have something to share, the formula that spells each out."""
    groups: dict[Var, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.primitive is prim.sigmoid or node.primitive is prim.logaddexp:
            variables = [var for var in node.inputs if not _is_zero(graph, var)]
            if len(variables) == 1:
                source = graph.producers.get(variables[0])
                key = source.inputs[0] if source and source.primitive is prim.neg else variables[0]
                groups[key].append(node)
    return {
        node: _sigmoid if node.primitive is prim.sigmoid else _softplus
        for group in groups.values()
        if len(group) > 1
        for node in group
    }


def _is_zero(graph: Graph, var: Var) -> bool:
    node = graph.producers.get(var)
    if node and node.primitive.name == "broadcast":
        node = graph.producers.get(node.inputs[0])
    if node is None or node.primitive is not prim.constant:
        return False
    return bool(node.params["value"].size == 1 and node.params["value"] == 0)


def _decay(x: Array) -> Array:
    return prim.exp(prim.neg(prim.abs(x)))


def _sigmoid(x: Array) -> Array:
    small = _decay(x)
    return prim.mul(prim.select(prim.less(x, 0), small, 1), prim.div(1, prim.add(1, small)))


def _softplus(a: Array, b: Array) -> Array:
    x = b if literal(a) == 0 else a
    return prim.add(prim.maximum(x, 0), prim.log1p(_decay(x)))
