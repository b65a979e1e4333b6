"""Graph fingerprints: hashable values that are equal only for graphs of one structure.

That is the same input types, and the same primitives and parameters on the same operands. The uses
of a fingerprint differ only in how they compare the arrays, callbacks and rules that a graph holds.

    fingerprint(graph)            by identity, to recognise a graph in each un-jitted call
    content_fingerprint(graph)    by content, to compare two traces of one function
    structure(graph, describe)    as `describe` says, which for the compilation cache is by place
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable
from types import NoneType
from typing import Any

import numpy as np

from tracer.core.graph import Graph, Node
from tracer.core.primitive import Kind
from tracer.core.tracing import constant, constant_key
from tracer.primitives.validation import Fault

PLAIN_PARAMETERS = (NoneType, int, float, str, np.generic, np.dtype, Fault)
"""The types of the parameters that are equal from one trace to the next, and hold no data."""
_HOLDING_OBJECTS = (Kind.CALL, Kind.CONTROL_FLOW, Kind.EXTERNAL)


def structure(graph: Graph, describe: Callable[[Node], Hashable]) -> Hashable:
    """Return the graph as a tuple, with numbers for variables and `describe` for parameters."""
    variables = itertools.chain(graph.inputs, *[node.outputs for node in graph.nodes])
    number = dict(zip(variables, itertools.count())).__getitem__
    parts: list[Any] = []
    for node in graph.nodes:
        parts.append(node.primitive)
        parts += map(number, node.inputs)
        if node.params:
            parts.append(describe(node))
    return tuple(graph.input_types), tuple(parts), tuple(map(number, graph.outputs))


def fingerprint(value: Any) -> Hashable:
    """Return the fingerprint of a graph or other parameter, which is valid while that lives."""
    if isinstance(value, Graph):
        # A frozenset remembers its hash, which a tuple works out each time.
        return value.derive("fingerprint", lambda: frozenset([structure(value, _by_identity)]))
    if isinstance(value, Fault):
        return value, value.location
    if isinstance(value, np.ndarray):
        return constant_key(value)
    return tuple(map(fingerprint, value)) if type(value) is tuple else value


def _by_identity(node: Node) -> Hashable:
    if node.primitive is constant:
        return constant_key(node.params["value"])
    params = tuple(node.params.items())
    return fingerprint(params) if node.primitive.kind in _HOLDING_OBJECTS else params


def content_fingerprint(value: Any, *, exact: bool) -> Hashable:
    """Return a fingerprint that compares arrays by their contents.

    Custom rules and callbacks are new in each trace, so they count only if it is to be `exact`.
    """
    of = functools.partial(content_fingerprint, exact=exact)
    if isinstance(value, Graph):
        return structure(value, lambda node: of(tuple(node.params.items())))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if type(value) is tuple:
        return tuple(map(of, value))
    return fingerprint(value) if exact or isinstance(value, PLAIN_PARAMETERS) else None
