"""Recognising a graph that was built before, so that what was derived from it is used again.

Outside `jit` a function is traced on every call, since it may do anything. But its graph is mostly
the last call's with other data, and need not be differentiated, batched or compiled again.
"""

import functools
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import NoneType
from typing import Any

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.graph import Graph
from tracer.core.tracing import constant, constant_key, current_trace
from tracer.primitives.validation import Fault

MOST_GRAPHS = 256
MOST_BYTES = 64 << 20
"""What the graphs that `recalled` keeps may hold, with what is derived from them."""
BYTES_PER_NODE = 4096

_PLAIN = (NoneType, int, float, str, np.generic, np.dtype, Fault)


def interned(graph: Graph, *, same_lines: bool = False) -> Graph:
    """The first of the recent graphs that have this one's structure, and fail at the same lines.

    With `same_lines`, all of its nodes come from the same lines.
    """
    lines = _lines(graph) if same_lines else None
    return _slot((key_of(graph), lines)).setdefault("first", graph)


@functools.lru_cache(MOST_GRAPHS)
def _slot(structure: Hashable) -> dict[str, Graph]:
    """Holds the graph, and so keeps alive the objects whose ids are in its structure."""
    return {}


def key_of(value: Any) -> Hashable:
    """For a graph or any other parameter. It may hold the ids of arrays within that."""
    if isinstance(value, Graph):
        # A frozenset remembers its hash, which a tuple works out each time.
        return value.derive("structure", lambda: frozenset([_structure(value)]))
    if isinstance(value, Fault):
        return value, value.location
    if isinstance(value, np.ndarray):
        return constant_key(value)
    return tuple(map(key_of, value)) if type(value) is tuple else value


def content_key(value: Any, *, exact: bool) -> Hashable:
    """Return a key that compares arrays by their contents, for two traces of one function.

    Custom rules and callbacks are new in each trace, so they count only if it is to be `exact`.
    """
    key = functools.partial(content_key, exact=exact)
    if isinstance(value, Graph):
        return _structure(value, key)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if type(value) is tuple:
        return tuple(map(key, value))
    return key_of(value) if exact or isinstance(value, _PLAIN) else None


def _structure(graph: Graph, key_of: Callable[[Any], Hashable] = key_of) -> Hashable:
    variables = itertools.chain(graph.inputs, *[node.outputs for node in graph.nodes])
    number = dict(zip(variables, itertools.count())).__getitem__
    parts: list[Any] = []
    for node in graph.nodes:
        parts.append(primitive := node.primitive)
        parts += map(number, node.inputs)
        if primitive is constant:
            parts.append((key_of(node.params["value"]),))
        elif node.params:
            params = tuple(node.params.items())
            parts.append(key_of(params) if primitive.multiple_results else params)
    return tuple(graph.input_types), tuple(parts), tuple(map(number, graph.outputs))


def _lines(graph: Graph) -> int:
    return hash(tuple([(node.primitive, node.location) for node in graph.nodes]))


def is_under_jit() -> bool:
    trace = current_trace()
    while trace and trace.transform not in ("jit", "make_ir"):
        trace = trace.parent
    return trace is not None


def without_data(graph: Graph, lines: int | None = None) -> tuple[Graph, list[Array]]:
    """The graph with its data as further inputs, and those data.

    They are its constant arrays, and the scalars that have had another value in the same code. One
    that never changes is better known to the compiler. Under `jit` they all are.
    """
    history = defaultdict(set) if is_under_jit() else _scalars_seen(lines or _lines(graph))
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


@functools.lru_cache(MOST_GRAPHS)
def _scalars_seen(lines: int) -> defaultdict[int, set[bytes]]:
    return defaultdict(set)


def recognised(graph: Graph, purpose: Hashable) -> tuple[Graph, list[Array]]:
    """`without_data`, but an earlier graph that is the same takes the place of this one.

    Each `purpose` has a graph of its own, so that only so much is ever derived from one.
    """
    lines = _lines(graph)
    general, data = without_data(graph, lines)
    found = recalled((_structure(general), lines, purpose), lambda: general)
    # One with a custom rule is never kept, and that rule's masks may depend on its constants.
    return (graph, []) if _bytes_held(found) == math.inf else (found, data)


@dataclass
class _Entry:
    graph: Graph
    nbytes: float
    last_use: int


_entries: dict[Hashable, _Entry] = {}
_clock = itertools.count()


def recalled(key: Hashable, build: Callable[[], Graph]) -> Graph:
    """`build()`, or what that gave recently for an equal key. A race only costs another build."""
    if entry := _entries.get(key):
        entry.last_use = next(_clock)
        return entry.graph
    graph = build()
    if (nbytes := _bytes_held(graph)) <= MOST_BYTES:
        _entries[key] = _Entry(graph, max(nbytes, MOST_BYTES / MOST_GRAPHS), next(_clock))
        _forget_oldest()
    return graph


def _forget_oldest() -> None:
    total = 0.0
    for key, entry in sorted(_entries.copy().items(), key=lambda item: -item[1].last_use):
        if (total := total + entry.nbytes) > MOST_BYTES:
            _entries.pop(key, None)


def _bytes_held(value: Any) -> float:
    """An estimate. A custom rule or a callback may hold anything, and is new in each trace."""
    if isinstance(value, Graph):
        params = (x for node in value.nodes for x in node.params.values())
        own = BYTES_PER_NODE * len(value.nodes)
        return value.derive("bytes held", lambda: own + sum(map(_bytes_held, params)))
    if isinstance(value, tuple):
        return sum(map(_bytes_held, value))
    if isinstance(value, np.ndarray):
        return _bytes_viewed(value)
    return 0 if isinstance(value, _PLAIN) else math.inf


def _bytes_viewed(array: Any) -> int:
    """A view keeps all of its base alive."""
    base = getattr(array, "base", None)
    return max(getattr(array, "nbytes", 0), 0 if base is None else _bytes_viewed(base))
