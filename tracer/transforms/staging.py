"""Staging: trace a user's function to a stabilised graph. Every public transform starts here.

    arguments = Arguments("jit", function, args, kwargs, traced=[0, 2, "scale"])
    staged = stage(arguments)
    return staged.results(replay(staged.graph, [*arguments.arrays(), *staged.captures]))

A call primitive keeps such a graph as one node, so as to give it rules of its own.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer.core import tree
from tracer.core.aliasing import NumpyTracer, stand_in_for
from tracer.core.array import Array, Concrete, Snapshots
from tracer.core.context import OPEN_TRACES, OwnLines
from tracer.core.dtypes import is_inexact
from tracer.core.errors import CALLERS_LINE, ConcretizationError, InvalidIRError
from tracer.core.graph import Flags, Graph, Node, NumpyArray, Type, Var, needed_inputs, restricted
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import Tracer, apply_node, constant, replay, resumed
from tracer.eager.interning import is_under_jit, recognised
from tracer.primitives import stop_gradient
from tracer.transforms.arguments import Arguments, named_array
from tracer.transforms.rewriting import silenced
from tracer.transforms.stabilise import StabilisingTrace


class Input(NamedTuple):
    """A trace knows this much of an argument. It has a `value` if it is being differentiated."""

    type: Type
    weak: bool
    value: Array | None = None


class Staged(NamedTuple):
    graph: Graph
    """It takes the traced leaves and then the captures, and gives the leaves of the result."""
    captures: list[Any]
    """These are the enclosing traces' values, placed arrays and lent snapshots that it used."""
    out_tree: tree.TreeDef
    out_weak: tuple[bool, ...]
    has_augmented_assignment: bool
    """If the code used `+=`, the graph is right only where the same arguments are NumPy's."""

    def recognised(self, purpose: Hashable) -> "Staged":
        """Outside `jit`, make the data captures, and use an equal graph of an earlier call."""
        if is_under_jit():
            return self
        graph, data = recognised(self.graph, purpose)
        return self._replace(graph=graph, captures=[*self.captures, *data])

    def with_constants(self, is_constant: Callable[[Array], bool]) -> "Staged":
        """Return the same with a constant in the graph for each capture that `is_constant`."""
        graph = self.graph
        captures = dict(zip(graph.inputs[::-1], self.captures[::-1], strict=False))
        nodes = [
            Node(constant, (), (var,), {"value": x.known_value("a constant")}, CALLERS_LINE)
            for var, x in captures.items()
            if is_constant(x)
        ]
        if not nodes:
            return self
        fixed = {node.output for node in nodes}
        inputs = [var for var in graph.inputs if var not in fixed]
        return self._replace(
            graph=Graph(inputs, [*nodes, *graph.nodes], graph.outputs),
            captures=[captures[var] for var in inputs if var in captures],
        )

    def results(self, outputs: Sequence[Array]) -> Any:
        """Return what the function returned, given the graph's outputs."""
        pairs = zip(outputs, self.out_weak, strict=False)
        return self.out_tree.unflatten([x.new_handle(weak) for x, weak in pairs])


def stage(
    arguments: Arguments,
    inputs: Mapping[int, Input] | None = None,
    snapshots: Snapshots | None = None,
) -> Staged:
    """Call the function on stand-ins for the leaves of `arguments`, and record what it does.

    By default each leaf becomes an input of its own type, whose value Python may not ask for.
    Otherwise `inputs` describes the leaves to trace, by index, and the rest are passed as they are.
    NumPy arrays are copied into `snapshots`, which are by default those of the enclosing trace.
    """
    if inputs is None:
        arrays = [arguments.array(index, borrow=True) for index in range(len(arguments.leaves))]
        inputs = {index: Input(x.type, x.weak) for index, x in enumerate(arrays)}
    leaves = list(arguments.leaves)
    trace, names = StagingTrace(arguments.transform), arguments.names
    trace.snapshots = snapshots or trace.snapshots
    with trace, OwnLines(trace.location, is_reused=arguments.transform == "jit"):
        for index, (type, weak, value) in inputs.items():
            stand_in = trace.new_input(type, names[index], weak)
            leaves[index] = stand_in_for(leaves[index], stand_in)
            if value is not None:
                trace.differentiated[stand_in.variable] = value
        outputs, out_tree = result_arrays(arguments, leaves)
        graph = trace.finish(outputs)
    if trace.has_augmented_assignment:
        for index in inputs:
            if isinstance(leaf := leaves[index], NumpyTracer):
                leaf.require_updates_used()
    captures, out_weak = list(trace.captures.values()), tuple([x.weak for x in outputs])
    return Staged(graph, captures, out_tree, out_weak, trace.has_augmented_assignment)


def result_arrays(arguments: Arguments, leaves: Sequence[Any]) -> tuple[list[Array], tree.TreeDef]:
    """Call the function on these leaves, and take its result apart."""
    results, structure = tree.flatten(arguments.call(leaves))
    if all([isinstance(result, Array) for result in results]):
        return results, structure
    arrays = [
        named_array(
            result,
            f"`{arguments.transform}` cannot return `result{path}`",
            "Return only arrays and numbers, in containers such as tuples and dicts.",
        )
        for result, path in zip(results, tree.leaf_paths(structure), strict=True)
    ]
    return arrays, structure


class _Known(NamedTuple):
    value: Array
    gradient: str | None
    """This names the argument by which the value is being differentiated, if any."""


class StagingTrace(StabilisingTrace):
    """This traces a user's code, which may ask for any value that its inputs do not hide."""

    captures_stored = True

    def __init__(self, transform: str) -> None:
        super().__init__(transform)
        self.differentiated: dict[Var, Array] = {}
        self._known: dict[Var, _Known] = {}

    def evaluate(self, var: Var, use: str, keeps_gradient: bool) -> NumpyArray:
        value, gradient = self._know(var, use)
        if gradient and not keeps_gradient:
            raise ConcretizationError(
                f"{use.splitlines()[0]} would drop the gradient of a {var.type} that depends on "
                f"{gradient}.\n"
                "Use the functions of `tracer.numpy` on it, or call `lax.stop_gradient` on it "
                "first if it is meant as a constant."
            )
        return value.known_value(use)

    def _know(self, wanted: Var, use: str) -> _Known:
        """Evaluate the nodes behind `wanted` that no earlier question has needed."""
        stack = [wanted]
        while stack:
            var = stack[-1]
            node = self.producers.get(var)
            if var in self._known:
                stack.pop()
            elif node is None:
                self._known[var] = self._know_input(var, use)
            elif missing := [operand for operand in node.inputs if operand not in self._known]:
                stack += missing
            else:
                self._run(node)
        return self._known[wanted]

    def _know_input(self, var: Var, use: str) -> _Known:
        """Return an input's value from the enclosing trace, or raise if it is not known yet."""
        subject = f"the argument `{var.name}` of `{self.transform}`"
        source = self.captures.get(var, self.differentiated.get(var))
        if source is None:
            use, _, advice = use.partition("\n")
            advice = advice or "Compute it from shapes and constants alone"
            if self.transform in ("jit", "make_ir"):
                advice += "; or list the argument in `static_argnums`, to trace for each value"
            raise ConcretizationError(
                f"{use} needs a value that is not known while tracing: it depends on {subject}, "
                f"a {var.type}.\n{advice}."
            )
        if not isinstance(source, Tracer):
            if type(source) is Concrete:
                source.known_value(use)  # A lent snapshot must learn that its values are used.
            known = _Known(source, None)
        elif isinstance(source.owner, StagingTrace) and source.owner in OPEN_TRACES:
            known = source.owner._know(source.variable, use)
        else:  # This raises, since it has escaped or its trace knows no values.
            known = _Known(Concrete(source.known_value(use)), None)
        varies = var in self.differentiated and is_inexact(var.type.dtype)
        return known._replace(gradient=subject) if varies else known

    def _run(self, node: Node) -> None:
        # Its effects come when the graph runs. A loop may need its index checks to end.
        node = silenced(node, keep=["check"])
        operands = [self._known[var] for var in node.inputs]
        with np.errstate(all="ignore"), resumed(None):
            results = apply_node(node, [x.value for x in operands])
        gradient = next((x.gradient for x in operands if x.gradient), None)
        if node.primitive is stop_gradient:
            gradient = None
        for var, value in zip(node.outputs, results, strict=True):
            is_float = is_inexact(var.type.dtype)
            self._known[var] = _Known(value, gradient if is_float else None)


def stage_at(arguments: Arguments, values: Sequence[Array]) -> Staged:
    """Stage a call in which Python may branch on an argument if it could on that value here."""
    return stage(arguments, {i: Input(x.type, x.weak, x) for i, x in enumerate(values)})


def held_pruned(used: Flags, graph: Graph, **params: Any) -> tuple[dict[str, Any], Flags]:
    """Drop the unused outputs and inputs of the graph that a call primitive holds."""
    read = needed_inputs(graph, used)
    return {"graph": restricted(graph, read, used), **params}, read


def held_types(*operands: Type, graph: Graph, **_: Any) -> list[Type]:
    if list(operands) != graph.input_types:
        raise InvalidIRError(f"A graph takes {graph.input_types}, got {list(operands)}.")
    return graph.output_types


def call_primitive(
    name: str, body: Rule = lambda graph, **_: graph, infer: Rule = held_types, **rules: Any
) -> Primitive:
    """Define a primitive that computes `body(**params)`, by default the graph that it holds."""

    def evaluate(*operands: Array, **params: Any) -> list[Array]:
        inputs = [x.new_handle(False) for x in operands]
        return [x.new_handle(False) for x in replay(body(**params), inputs)]

    rules |= {"body": body, "evaluates_arrays": True, "multiple_results": True}
    return Primitive(name, infer, evaluate, kind=Kind.CALL, **rules)
