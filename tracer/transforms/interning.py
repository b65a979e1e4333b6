"""Recognising a graph that was built before, so that what was derived from it is used again."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tracer.core.graph import Graph
from tracer.core.tracing import constant_key
from tracer.primitives.validation import Fault

MOST_GRAPHS = 256


def interned(graph: Graph, *, same_lines: bool = False) -> Graph:
    """The first of the recent graphs that have this one's structure, and fail at the same lines.

    With `same_lines`, all of its nodes come from the same lines.
    """
    lines = tuple([node.location for node in graph.nodes]) if same_lines else ()
    return _slot((_structure(graph), lines)).setdefault("first", graph)


@functools.lru_cache(MOST_GRAPHS)
def _slot(structure: Hashable) -> dict[str, Graph]:
    """Holds the graph, and so keeps alive the objects whose ids are in its structure."""
    return {}


def _structure(graph: Graph) -> Hashable:
    def build() -> Hashable:
        numbers = {var: index for index, var in enumerate([*graph.inputs, *graph.producers])}
        nodes = tuple(
            (
                node.primitive,
                tuple([numbers[var] for var in node.inputs]),
                *[(name, _parameter_key(value)) for name, value in node.params.items()],
            )
            for node in graph.nodes
        )
        return tuple(graph.input_types), nodes, tuple([numbers[var] for var in graph.outputs])

    return graph.derive("structure", build)


def _parameter_key(value: Any) -> Any:
    if isinstance(value, Graph):
        return _structure(value)
    if isinstance(value, Fault):
        return value, value.location
    if isinstance(value, np.ndarray):
        return constant_key(value)
    return tuple(map(_parameter_key, value)) if type(value) is tuple else value
