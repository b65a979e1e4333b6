"""Running a graph with NumPy, at little more than the cost of NumPy's own calls."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.devices import default_device
from tracer.core.errors import leading_to
from tracer.core.graph import Graph, Node, NumpyArray, Type, Var, last_uses, live_nodes
from tracer.core.tracing import concrete_value, constant, current_trace, replay
from tracer.primitives import Elementwise, add, div, mul, neg, sub
from tracer.primitives.literals import VIEWS

# A smaller array comes from NumPy's or the allocator's free lists, and is in the cache.
_LARGE_BYTES = 16 << 10
_NEVER_ALIASING = ("dot", "reduce_sum", "reduce_max", "reduce_min")


def run(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """`replay`, but quicker for unplaced host arrays outside a trace."""
    if current_trace() is None and default_device().platform == "cpu":
        values = [x.value for x in inputs if type(x) is Concrete]
        if len(values) == len(inputs) and not graph.backends:
            return graph.derive("schedule", lambda: _Schedule(graph)).run(values)
    return replay(graph, inputs)


class _Step(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]
    results: int | slice
    dying: list[int]
    node: Node


class _Schedule:
    """The calls that evaluate a graph, over a list that has a place for each variable."""

    def __init__(self, graph: Graph) -> None:
        graph = _lightened(graph)
        places = {var: place for place, var in enumerate([*graph.inputs, *graph.producers])}
        self.outputs = [places[var] for var in graph.outputs]
        self.constants: list[Any] = [None] * len(graph.producers)
        self.steps: list[_Step] = []
        dying, private = last_uses(graph), _private_variables(graph)
        for node in graph.nodes:
            first = places[node.outputs[0]] if node.outputs else 0
            if node.primitive is constant:
                self.constants[first - len(graph.inputs)] = node.params["value"]
                continue
            function = _function(node)
            large = [var for var in dying.get(node, ()) if var.type.nbytes >= _LARGE_BYTES]
            if _is_ufunc(node):
                spare = [x for x in large if x in private and x.type == node.output.type]
                if spare:
                    function = _overwriting(function, node.inputs.index(spare[0]))
            is_single = not node.primitive.multiple_results
            results = first if is_single else slice(first, first + len(node.outputs))
            getter = _getter([places[var] for var in node.inputs])
            self.steps.append(_Step(function, getter, results, [places[x] for x in large], node))

    # Branches that `where` discards are computed too, so warnings would be noise.
    @np.errstate(all="ignore")
    def run(self, inputs: list[NumpyArray]) -> list[Array]:
        values: list[Any] = inputs + self.constants
        try:
            for function, operands, results, dying, node in self.steps:  # noqa: B007
                values[results] = function(*operands(values))
                for place in dying:
                    values[place] = None
        except Exception as error:
            leading_to(node.location, error)
            raise
        return [Concrete(values[place]) for place in self.outputs]


def _getter(places: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _function(node: Node) -> Callable[..., Any]:
    """From NumPy arrays to NumPy arrays, and never to its scalars."""
    primitive = node.primitive
    evaluate = primitive.evaluate
    if node.params:
        evaluate = functools.partial(evaluate, **node.params)
    if primitive.evaluates_arrays:
        return lambda *values: list(map(concrete_value, evaluate(*map(Concrete, values))))
    if primitive.multiple_results:
        return lambda *values: list(map(np.asarray, evaluate(*values)))
    return evaluate if node.output.type.shape else lambda *values: np.asarray(evaluate(*values))


def _overwriting(ufunc: Callable[..., Any], position: int) -> Callable[..., Any]:
    """By keyword, since `maximum` and `minimum` warn of a third positional argument."""
    return lambda *values: ufunc(*values, out=values[position])


def _is_ufunc(node: Node) -> bool:
    return isinstance(node.primitive, Elementwise) and type(node.primitive.evaluate) is np.ufunc


def _private_variables(graph: Graph) -> set[Var]:
    """Those with memory of their own, of which nothing makes a view."""

    def is_fresh(node: Node) -> bool:
        return _is_ufunc(node) or node.primitive.name in _NEVER_ALIASING

    private = {node.output for node in graph.nodes if is_fresh(node)}
    return private.difference(*[node.inputs for node in graph.nodes if not is_fresh(node)])


def _lightened(graph: Graph) -> Graph:
    """The graph with less for NumPy to do, and the same values.

    What holds one number throughout, as the seed of a sum does, is worked out now, and is dropped
    as a factor of 1. A ufunc makes its own broadcasts, if another operand gives the shape.
    """
    numbers: dict[Var, NumpyArray] = {}
    sources: dict[Var, Var] = {}
    aliases: dict[Var, Var] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple([aliases.get(var, var) for var in node.inputs])
        if (number := _number(node, [numbers.get(var) for var in inputs])) is not None:
            numbers[node.output], sources[node.output] = number, Var(Type((), number.dtype))
            for var in sources[node.output], node.output:
                value = np.broadcast_to(number, var.type.shape)
                nodes.append(Node(constant, (), (var,), {"value": value}, node.location))
            continue
        if node.primitive is mul and len(rest := [x for x in inputs if numbers.get(x) != 1]) == 1:
            aliases[node.output] = rest[0]
            continue
        if node.primitive.name == "broadcast":
            axes, ndim = node.params["axes"], node.output.type.ndim
            if axes == tuple(range(ndim - len(axes), ndim)):
                sources[node.output] = sources.get(inputs[0], inputs[0])
        elif _is_ufunc(node):
            narrow = tuple([sources.get(var, var) for var in inputs])
            if any(var.type.shape == node.output.type.shape for var in narrow):
                inputs = narrow
        nodes.append(Node(node.primitive, inputs, node.outputs, node.params, node.location))
    outputs = [aliases.get(var, var) for var in graph.outputs]
    return _Loose(graph.inputs, live_nodes(nodes, outputs), outputs)


def _number(node: Node, operands: list[NumpyArray | None]) -> NumpyArray | None:
    """What fills the node's result, given what fills each operand. None is anything."""
    primitive = node.primitive
    if primitive is constant:
        return None if node.output.type.shape else node.params["value"]
    if not operands or any(x is None for x in operands):
        return None
    if primitive.name in VIEWS:
        return operands[0]
    if primitive in (add, sub, mul, div, neg):  # These round alike in every loop, and never raise.
        with np.errstate(all="ignore"):
            return np.asarray(primitive.evaluate(*operands))
    return None


class _Loose(Graph):
    """A graph that is not checked, since its operands need not have one shape."""

    def __post_init__(self) -> None:
        pass
