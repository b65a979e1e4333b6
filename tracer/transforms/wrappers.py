"""Support for primitives that give a graph a special derivative, and otherwise just run it."""

from collections.abc import Callable, Sequence
from typing import Any

from tracer.core.array import Array
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Flags, Graph, Type, needed_inputs, restricted
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import build_graph, replay
from tracer.transforms.arguments import Arguments
from tracer.transforms.staging import Input, Staged, stage
from tracer.transforms.vmap import batch_graph, with_lanes


def wrapper(name: str, body: Callable[..., Graph], infer: Rule, **rules: Any) -> Primitive:
    """A primitive that computes the graph `body(**params)`."""

    def evaluate(*operands: Array, **params: Any) -> list[Array]:
        inputs = [x.new_handle(False) for x in operands]
        return [x.new_handle(False) for x in replay(body(**params), inputs)]

    return Primitive(
        name,
        infer,
        evaluate,
        kind=Kind.CALL,
        body=body,
        evaluates_arrays=True,
        multiple_results=True,
        **rules,
    )


def held_graph(graph: Graph, **_: Any) -> Graph:
    return graph


def held_types(*operands: Type, graph: Graph, **_: Any) -> list[Type]:
    if list(operands) != graph.input_types:
        raise InvalidIRError(f"A graph takes {graph.input_types}, got {list(operands)}.")
    return graph.output_types


def held_pruned(used: Flags, graph: Graph, **params: Any) -> tuple[dict[str, Any], Flags]:
    read = needed_inputs(graph, used)
    return {"graph": restricted(graph, read, used), **params}, read


def stage_at(arguments: Arguments, values: Sequence[Array]) -> Staged:
    """`stage`, where Python may branch on an argument if it could branch on that value here."""
    return stage(arguments, {i: Input(x.type, x.weak, x) for i, x in enumerate(values)})


def batch_wholly(graph: Graph, size: int, batched: Flags) -> Graph:
    """`batch_graph` with the axis on every output, so that graphs batched apart still agree."""
    body, present = batch_graph(graph, size, batched)

    def widened(*inputs: Array) -> list[Array]:
        return [with_lanes(*pair, size) for pair in zip(replay(body, inputs), present, strict=True)]

    if all(present):
        return body
    return body.derive(("widened", size), lambda: build_graph(widened, body.input_types))
