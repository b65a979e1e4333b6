"""Rematerialisation by minimum cut: choose which residuals a loop or a branch saves.

    a = w @ x; b = a + 1; c = 2 * a     the derivative needs b and c: save a, and recompute both

Saving costs memory traffic and recomputing costs arithmetic, so the best choice is a minimum cut.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Hashable
from itertools import pairwise

from tracer import primitives as prim
from tracer.core.graph import Graph, Node, Var
from tracer.core.primitive import Kind

# Costs count arithmetic operations on one element. A store and a load of a scalar take about
# three; a vector goes to the second-level cache and back in about two for each byte of a lane.
_SCALAR_TRAFFIC = 3
_VECTOR_TRAFFIC_PER_BYTE = 2
_LARGEST_IN_REGISTERS = 8
# Besides logic and comparisons, these take one instruction. No other primitive is recomputed.
_CHEAP = {
    prim.add, prim.sub, prim.mul, prim.neg, prim.abs, prim.sign, prim.select, prim.convert,
    prim.maximum, prim.minimum, prim.integer_pow_p, prim.lead_p, prim.concatenate_p, prim.pad_p,
    prim.gather_p, prim.bitcast,
}  # fmt: skip

Capacities = dict[Hashable, dict[Hashable, float]]


def choose_residuals(
    graph: Graph, unknown: set[Var], results: Collection[Var], free: Collection[Var]
) -> list[Var]:
    """Return what to save of a separated graph's known part, for the rest to give `results`.

    The `free` variables can be had at no cost, and are not among those chosen.
    """
    known = [node for node in graph.nodes if unknown.isdisjoint(node.inputs)]
    read = [
        var for node in graph.nodes if not unknown.isdisjoint(node.inputs) for var in node.inputs
    ]
    variables = [*graph.inputs, *(var for node in known for var in node.outputs)]
    variables = [var for var in variables if var not in unknown and var not in free]

    # On the sink's side of the cut, `var` is needed afterwards, and `("make", var)` is computed.
    edges: Capacities = defaultdict(dict)
    for var in variables:
        node = graph.producers.get(var)
        cost = cost_per_element(node) if node else math.inf
        edges["source"]["make", var] = cost if cost == math.inf else cost * var.type.size
        edges["make", var][var] = _cost_to_save(var)
        for operand in node.inputs if node else ():
            edges[operand]["make", var] = math.inf
    for var in [*read, *results]:
        edges[var]["sink"] = math.inf
    after = _sink_side(edges)
    return [var for var in variables if var in after and ("make", var) not in after]


def _cost_to_save(var: Var) -> float:
    if var.type.size <= _LARGEST_IN_REGISTERS:
        return _SCALAR_TRAFFIC * var.type.size + 1
    return _VECTOR_TRAFFIC_PER_BYTE * var.type.nbytes


def cost_per_element(node: Node) -> float:
    """Return 0 for a view, 1 for one instruction, and infinity for anything dearer."""
    primitive = node.primitive
    if primitive.kind in (Kind.GENERATOR, Kind.VIEW) or primitive is prim.stop_gradient:
        return 0
    is_logic = isinstance(primitive, prim.Elementwise) and (
        primitive.compares or "f" not in primitive.kinds
    )
    return 1 if is_logic or primitive in _CHEAP else math.inf


def _sink_side(edges: Capacities) -> set[Hashable]:
    """Return the sink's side of a minimum cut, by Dinic's algorithm, which uses up `edges`."""
    for start, targets in list(edges.items()):
        for end in list(targets):
            edges[end].setdefault(start, 0)
    while "source" in (distances := _distances_to_sink(edges)):
        onward = {
            start: [end for end in edges[start] if distances.get(end) == distance - 1]
            for start, distance in distances.items()
        }
        _saturate(edges, onward)
    return set(distances)


def _distances_to_sink(edges: Capacities) -> dict[Hashable, int]:
    distances: dict[Hashable, int] = {"sink": 0}
    queue = deque(distances)
    while queue:
        end = queue.popleft()
        for start in edges[end]:
            if start not in distances and edges[start][end] > 0:
                distances[start] = distances[end] + 1
                queue.append(start)
    return distances


def _saturate(edges: Capacities, onward: dict[Hashable, list[Hashable]]) -> None:
    """Send flow from the source along `onward` edges, until every such path has a full one."""
    path: list[Hashable] = ["source"]
    while path:
        here = path[-1]
        if here == "sink":
            links = list(pairwise(path))
            flow = min(edges[start][end] for start, end in links)
            for start, end in links:
                edges[start][end] -= flow
                edges[end][start] += flow
            del path[1:]
        elif not onward[here]:
            path.pop()
            if path:
                onward[path[-1]].pop()
        elif edges[here][onward[here][-1]] > 0:
            path.append(onward[here][-1])
        else:
            onward[here].pop()
