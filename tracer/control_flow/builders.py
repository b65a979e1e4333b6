"""Recording loops and branches whose bodies are our own Python functions.

What a function closes over becomes an operand, once, if it is used. Carries and results are trees,
in which None holds the place of what is absent. The rules of `scan`, `while` and `cond` are written
in terms of one another with these, so the primitives are found by name.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import current_location
from tracer.core.graph import Flags, Graph, Type, Var
from tracer.core.primitive import REGISTRY
from tracer.core.tracing import (
    Trace,
    Tracer,
    apply,
    build_graph,
    capture_key,
    current_trace,
    describing,
    require_untraced,
)
from tracer.eager.execution import device_for, run_on
from tracer.eager.fingerprint import fingerprint
from tracer.eager.interning import interned, recalled
from tracer.transforms.rewriting import flattened
from tracer.transforms.vmap import row_type, stacked_type


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, length: int, reverse: bool
) -> tuple[Any, Any]:
    """Record a scan, and return the last carry and stacked `y` of `carry, y = step(carry, x)`."""
    operands, structure = tree.flatten((carry, xs))
    count = structure.children[0].num_leaves
    types = [x.type for x in operands[:count]] + [row_type(x.type) for x in operands[count:]]
    (graph,), consts, (out_structure,) = _close([step], structure, types)
    if length == 0:
        empty = [prim.zeros(stacked_type(y, 0)) for y in graph.output_types[count:]]
        outputs = [*operands[:count], *empty]
    else:
        params = {"graph": graph, "length": length, "reverse": reverse}
        params |= {"consts": len(consts), "carries": count}
        outputs = apply(REGISTRY["scan"], [*consts, *operands], params)
    carry, ys = out_structure.unflatten(outputs)
    return carry, ys


def while_loop(test: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    operands, structure = tree.flatten((carry,))
    graphs, consts, _ = _close([test, body], structure, [x.type for x in operands])
    params = {"test": graphs[0], "body": graphs[1], "consts": len(consts)}
    return structure.unflatten(apply(REGISTRY["while"], [*consts, *operands], params))[0]


def cond(index: Array, branches: Sequence[Callable[[], Any]]) -> Any:
    """Return the result of the branch at `index`, which is an int64 in range."""
    graphs, operands, structures = _close(branches, tree.structure(()), [])
    outputs = apply(REGISTRY["cond"], [index, *operands], {"branches": tuple(graphs)})
    return structures[0].unflatten(outputs)


def _close(
    functions: Sequence[Callable[..., Any]], structure: tree.TreeDef, types: Sequence[Type]
) -> tuple[list[Graph], list[Array], list[tree.TreeDef]]:
    """Closure-convert the functions to graphs of `(*captures, *arguments)`.

    Return those graphs, the captures that they share, and the structure of each one's result.
    """
    traced, structures = [], []
    captures: dict[Hashable, Array] = {}
    for function in functions:
        with Trace("loop") as trace:
            arguments = structure.unflatten([trace.new_input(type) for type in types])
            outputs, out_structure = tree.flatten(function(*arguments))
            graph = trace.finish(outputs)
        traced.append((graph, {capture_key(outer): var for var, outer in trace.captures.items()}))
        captures |= {capture_key(outer): outer for outer in trace.captures.values()}
        structures.append(out_structure)
    graphs = []
    for graph, inner in traced:
        consts = [inner.get(key) or Var(outer.type) for key, outer in captures.items()]
        graphs.append(Graph([*consts, *graph.inputs[: len(types)]], graph.nodes, graph.outputs))
    return graphs, list(captures.values()), structures


def as_one_program(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], identity: Any = None
) -> list[Array]:
    """Call `function(*operands)` on traced values. Outside a trace it runs compiled.

    There it is traced once for each `identity`, if given: a tuple of all that it depends on.
    """
    if (trace := current_trace()) is not None:
        return list(function(*[Tracer(trace, trace.variable_of(x)) for x in operands]))
    require_untraced(operands)
    types = tuple([x.type for x in operands])
    build = functools.partial(build_graph, function, types)
    if identity is None:
        graph = build()
    else:
        graph = recalled((fingerprint(identity), types, current_location()), build)
    device = device_for("A loop or branch", graph, operands, describing(operands))
    return run_on(device, graph.derive("program", lambda: interned(flattened(graph))), operands)


def evaluation(name: str) -> Callable[..., list[Array]]:
    """Return the rule that evaluates a primitive by compiling a graph of that one node."""

    def evaluate(*operands: Array, **params: Any) -> list[Array]:
        identity = name, *params.items()
        return as_one_program(lambda *xs: apply(REGISTRY[name], xs, params), operands, identity)

    return evaluate


def fixed_point(
    flags: Flags, carries: range, propagate: Callable[[Flags], Sequence[bool]]
) -> Flags:
    """Return the least flags of a body's inputs that hold of a carry if they hold of its update.

    `propagate` gives the flags of the outputs, of which the next carries come first.
    """
    while True:
        raised = {index for index, flag in zip(carries, propagate(flags), strict=False) if flag}
        if all(flags[index] for index in raised):
            return flags
        flags = tuple(flag or index in raised for index, flag in enumerate(flags))
