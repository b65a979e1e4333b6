"""Checks that the tests of loops and branches share."""

import itertools

import numpy as np

import tracer
from tests.checks import assert_close, batch_and_loop, check_derivatives, float_outputs
from tracer.core.graph import check
from tracer.eager import execution
from tracer.passes.pipeline import simplify


def samples(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.uniform(-1, 1, shape)) for shape in shapes]


def check_every_transform(function, shapes, order=2):
    """Derivatives against differences, and batches of it and of its gradient against loops."""
    flat = float_outputs(function)
    check_derivatives(tracer.jit(flat), samples(shapes), order)

    def total(*args):
        return sum((x * x).sum() for x in flat(*args))

    positions = tuple(range(len(shapes)))
    examples = [samples(shapes, seed) for seed in range(4)]
    compiled_function, gradient = tracer.jit(function), tracer.jit(tracer.grad(total, positions))
    singles = [tuple(0 if i == j else None for j in positions) for i in positions]
    for axes in dict.fromkeys([*singles, (0,) * len(shapes)]):
        batch, expected = batch_and_loop(compiled_function, examples, axes)
        assert_close(tracer.vmap(function, axes)(*batch), expected, 1e-12)
        _, slopes = batch_and_loop(gradient, examples, axes)
        assert_close(tracer.vmap(gradient, axes)(*batch), slopes, 1e-10)

        summed = [x.sum(0) if axis is None else x for x, axis in zip(slopes, axes, strict=True)]
        of_batch = tracer.grad(lambda *xs, a=axes: tracer.vmap(total, a)(*xs).sum(), positions)
        assert_close(tracer.jit(of_batch)(*batch), [np.asarray(x) for x in summed], 1e-10)


def simplified(function, *args):
    graph = simplify(tracer.make_ir(function)(*args))
    check(graph)
    return graph


def nodes_named(graph, name):
    return [node for node in graph.nodes if node.primitive.name == name]


def all_nodes(graph):
    nested = (all_nodes(inner) for node in graph.nodes for inner in node.subgraphs)
    return [*graph.nodes, *itertools.chain.from_iterable(nested)]


def names(graph):
    """The primitives of a graph, at any depth."""
    return [node.primitive.name for node in all_nodes(graph)]


def count_compilations(monkeypatch):
    """A list that grows by each graph that is compiled."""
    graphs, backend = [], execution.backend()
    original = backend.compile_graph

    def compile_graph(graph, *options):
        graphs.append(graph)
        return original(graph, *options)

    monkeypatch.setattr(backend, "compile_graph", compile_graph)
    return graphs
