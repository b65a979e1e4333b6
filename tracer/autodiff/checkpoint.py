"""Rematerialisation on request (gradient checkpointing): recompute values instead of saving them.

    grad of sin(sin(x))                 saves cos(x) and cos(sin(x)) for the backward pass
    grad of checkpoint(sin(sin(x)))     saves only x, and the backward pass computes both from it

`opaque` is an optimisation barrier, which keeps CSE from merging the two computations again.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from tracer.autodiff.jvp import JvpResult, Tangents, jvp_graph, spread
from tracer.autodiff.partial_eval import Flagged, after_known_part, separate
from tracer.autodiff.transpose import Cotangents, pull_back
from tracer.core.array import Array
from tracer.core.graph import Flags, Graph, Node, Type, prune
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, current_trace, replay
from tracer.transforms.arguments import (
    Arguments,
    Function,
    Transformed,
    all_but,
    positions,
    require_callable,
)
from tracer.transforms.rewriting import inline_calls
from tracer.transforms.staging import call_primitive, held_pruned, stage_at
from tracer.transforms.vmap import batch_graph

Policy = Callable[..., bool] | None


def checkpoint(
    fun: Function,
    *,
    prevent_cse: bool = True,
    policy: Policy = None,
    static_argnums: int | Sequence[int] = (),
) -> Function:
    """Return `fun`, of which reverse mode saves only the arguments, and recomputes the rest.

    It also saves what a `policy` from `checkpoint_policies` chooses, outside loops and branches.
    Arguments at `static_argnums` are not traced. Without `prevent_cse`, the compiler may merge the
    second computation with the first; it cannot if `fun` is the body of a loop.
    """
    if policy is not None:
        require_callable("policy", policy)
    require_callable("checkpoint", fun)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        static = positions("static_argnums", static_argnums, len(args))
        if current_trace() is None:
            return fun(*args, **kwargs)
        arguments = Arguments("checkpoint", fun, args, kwargs, all_but(static, args, kwargs))
        values = arguments.arrays()
        staged = stage_at(arguments, values)
        operands = [*values, *staged.captures]
        return staged.results(_bind(operands, staged.graph, barrier=prevent_cse, policy=policy))

    again = functools.partial(
        checkpoint, prevent_cse=prevent_cse, policy=policy, static_argnums=static_argnums
    )
    return Transformed(checkpointed, fun, (again, (fun,)))


def _bind(operands: Sequence[Array], graph: Graph, **options: Any) -> list[Array]:
    return apply(_checkpoint, operands, {"graph": graph, **options})


def _exposing(graph: Graph, policy: Callable[..., bool]) -> Graph:
    """Return the graph with the values that `policy` saves as further outputs."""

    def is_saved(node: Node) -> bool:
        primitive, types = node.primitive, [var.type for var in node.inputs]
        is_free = primitive.kind in (Kind.GENERATOR, Kind.VIEW)
        return not (is_free or primitive.is_opaque or primitive.multiple_results) and policy(
            primitive, *types, **node.params
        )

    flat = inline_calls(graph)
    saved = [node.output for node in flat.nodes if is_saved(node)]
    return Graph(flat.inputs, flat.nodes, [*flat.outputs, *saved])


def _jvp(primals: Sequence[Array], tangents: Tangents, graph: Graph, **options: Any) -> JvpResult:
    """Give the tangents a node of their own, which starts from the primals and the saved values."""
    count, whole = len(graph.outputs), graph
    if policy := options["policy"]:
        whole = graph.derive(("exposing", policy), lambda: _exposing(graph, policy))
    joint, varying = jvp_graph(whole, tuple(t is not None for t in tangents))
    results = _bind(primals, whole, **options)
    saved = dict(zip(joint.outputs[count:], results[count:], strict=False))
    saved = {var: x for var, x in saved.items() if var in joint.producers}

    def build() -> Graph:
        wanted = joint.outputs[len(varying) :][: sum(varying[:count])]
        nodes = [node for node in joint.nodes if saved.keys().isdisjoint(node.outputs)]
        return prune(after_known_part(Graph([*joint.inputs, *saved], nodes, wanted), set()))

    operands = [*primals, *(t for t in tangents if t is not None), *saved.values()]
    slopes = _bind(operands, joint.derive("tangents", build), **options | {"policy": None})
    return results[:count], spread(slopes, varying[:count])


def _transpose(
    cotangents: Cotangents,
    operands: Sequence[Array | Type],
    graph: Graph,
    barrier: bool,
    policy: Policy,
) -> Cotangents:
    def run(transposed: Graph, inputs: list[Array]) -> list[Array]:
        # With the cotangents behind the same barrier, the work waits until they are there.
        return replay(transposed, opaque(inputs) if barrier else inputs)

    body, _ = separate(graph, tuple(isinstance(x, Type) for x in operands))
    return pull_back(body, operands, cotangents, run)


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], graph: Graph, **options: Any
) -> Flagged:
    body, out_batched = batch_graph(graph, operands[batched.index(True)].shape[0], tuple(batched))
    return _bind(operands, body, **options), out_batched


_checkpoint = call_primitive(
    "checkpoint", jvp=_jvp, batch=_batch, transpose=_transpose, prune=held_pruned
)


def opaque(values: Sequence[Array]) -> list[Array]:
    """Return the same values once all are there, in a way that no pass can see through."""
    return apply(opaque_p, values, {})


def _split_opaque(operands: Sequence[Array], unknown: Flags) -> Flagged:
    known = iter(opaque(list(compress(operands, [not flag for flag in unknown]))))
    return [x if flag else next(known) for x, flag in zip(operands, unknown, strict=True)], unknown


opaque_p = Primitive(
    "opaque",
    lambda *types: types,
    lambda *values: values,
    kind=Kind.MARKER,
    jvp=lambda primals, tangents: (opaque(primals), tangents),
    batch=lambda operands, batched: (opaque(operands), batched),
    split=_split_opaque,
    prune=lambda used: ({}, used),
    multiple_results=True,
)
