"""Recognising a graph that was built before, so that what was derived from it is used again.

Outside `jit` a function is traced on every call, since it may do anything. But its graph is mostly
the last call's with other data, and need not be differentiated, batched or compiled again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.cache import BoundedCache
from tracer.core.graph import Graph
from tracer.core.tracing import constant, current_trace
from tracer.eager.fingerprint import PLAIN_PARAMETERS, fingerprint

MOST_GRAPHS = 256
MOST_BYTES = 64 << 20
"""What the graphs that `recalled` keeps may hold, with what is derived from them."""
BYTES_PER_NODE = 4096

_interned = BoundedCache[Graph](MOST_GRAPHS)
_recalled = BoundedCache[Graph](MOST_GRAPHS, lambda x: MOST_GRAPHS * _bytes_held(x) / MOST_BYTES)
_scalars_seen = BoundedCache[defaultdict[int, set[bytes]]](MOST_GRAPHS)
"""For the graphs from some lines, up to two values that each of their constants has had."""


def interned(graph: Graph, *, same_lines: bool = False) -> Graph:
    """Return the first recent graph that has this one's structure, and fails at the same lines.

    With `same_lines`, all of its nodes come from the same lines. It may be of any size.
    """
    return _interned.get((fingerprint(graph), same_lines and _lines(graph)), lambda: graph)


def recalled(key: Hashable, build: Callable[[], Graph]) -> Graph:
    """Return `build()`, or what that gave recently for an equal key, if it holds little memory."""
    return _recalled.get(key, build)


def _lines(graph: Graph) -> int:
    return hash(tuple([(node.primitive, node.location) for node in graph.nodes]))


def is_under_jit() -> bool:
    trace = current_trace()
    while trace and trace.transform not in ("jit", "make_ir"):
        trace = trace.parent
    return trace is not None


def without_data(graph: Graph, lines: int | None = None) -> tuple[Graph, list[Array]]:
    """Return the graph with its data as further inputs, and those data.

    They are its constant arrays, and the scalars that have had another value in the same code. One
    that never changes is better known to the compiler. Under `jit` they all are.
    """
    history: defaultdict[int, set[bytes]] = defaultdict(set)
    if not is_under_jit():
        history = _scalars_seen.get(lines or _lines(graph), history.copy)
    data = {}
    for position, node in enumerate([x for x in graph.nodes if x.primitive is constant]):
        value, seen = node.params["value"], history[position]
        if len(seen) < 2 and not value.shape:
            seen.add(value.tobytes())
        if value.shape or len(seen) > 1:
            data[node] = Concrete(value)
    if not data:
        return graph, []
    inputs = [*graph.inputs, *[node.output for node in data]]
    nodes = [node for node in graph.nodes if node not in data]
    return Graph(inputs, nodes, graph.outputs), [*data.values()]


def recognised(graph: Graph, purpose: Hashable) -> tuple[Graph, list[Array]]:
    """Return what `without_data` does, but with an earlier graph if there is an equal one.

    Each `purpose` has a graph of its own, so that only so much is ever derived from one.
    """
    lines = _lines(graph)
    general, data = without_data(graph, lines)
    found = recalled((fingerprint(general), lines, purpose), lambda: general)
    # One with a custom rule is never kept, and that rule's masks may depend on its constants.
    return (graph, []) if _bytes_held(found) == math.inf else (found, data)


def _bytes_held(value: Any) -> float:
    """Estimate what a graph keeps alive. A custom rule or a callback may hold any amount."""
    if isinstance(value, Graph):
        params = (x for node in value.nodes for x in node.params.values())
        own = BYTES_PER_NODE * len(value.nodes)
        return value.derive("bytes held", lambda: own + sum(map(_bytes_held, params)))
    if isinstance(value, tuple):
        return sum(map(_bytes_held, value))
    if isinstance(value, np.ndarray):
        return _bytes_viewed(value)
    return 0 if isinstance(value, PLAIN_PARAMETERS) else math.inf


def _bytes_viewed(array: Any) -> int:
    """Return the bytes that an array keeps alive, which for a view are all of its base's."""
    base = getattr(array, "base", None)
    return max(getattr(array, "nbytes", 0), 0 if base is None else _bytes_viewed(base))
