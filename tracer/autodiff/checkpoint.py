"""Rematerialisation on request (gradient checkpointing): recompute values instead of saving them.

    grad of sin(sin(x))                 saves cos(x) and cos(sin(x)) for the backward pass
    grad of checkpoint(sin(sin(x)))     saves only x, and the backward pass computes both from it

`opaque` is an optimisation barrier, which keeps CSE from merging the two computations again.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

from tracer.autodiff.jvp import JvpResult, Tangents, jvp_graph, spread
from tracer.autodiff.partial_eval import Flagged, after_known_part, separate
from tracer.autodiff.transpose import Cotangents, pull_back
from tracer.core.array import Array
from tracer.core.graph import Flags, Graph, Type, prune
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
from tracer.transforms.staging import call_primitive, held_pruned, stage_at
from tracer.transforms.vmap import batch_graph


def checkpoint(
    fun: Function, *, prevent_cse: bool = True, static_argnums: int | Sequence[int] = ()
) -> Function:
    """Return `fun`, of which reverse mode saves only the arguments, and recomputes the rest.

    Arguments at `static_argnums` are not traced. Without `prevent_cse`, the compiler may merge the
    second computation with the first; it cannot if `fun` is the body of a loop.
    """
    require_callable("checkpoint", fun)

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        static = positions("static_argnums", static_argnums, len(args))
        if current_trace() is None:
            return fun(*args, **kwargs)
        arguments = Arguments("checkpoint", fun, args, kwargs, all_but(static, args, kwargs))
        values = arguments.arrays()
        staged = stage_at(arguments, values)
        return staged.results(_bind([*values, *staged.captures], staged.graph, prevent_cse))

    again = functools.partial(checkpoint, prevent_cse=prevent_cse, static_argnums=static_argnums)
    return Transformed(checkpointed, fun, (again, (fun,)))


def _bind(operands: Sequence[Array], graph: Graph, barrier: bool) -> list[Array]:
    return apply(_checkpoint, operands, {"graph": graph, "barrier": barrier})


def _jvp(primals: Sequence[Array], tangents: Tangents, graph: Graph, barrier: bool) -> JvpResult:
    """Give the tangents a node of their own, which starts again from the primals."""
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))

    def build() -> Graph:
        only_tangents = Graph(joint.inputs, joint.nodes, joint.outputs[len(varying) :])
        return prune(after_known_part(only_tangents, set()))

    results = _bind(primals, graph, barrier)
    operands = [*primals, *(t for t in tangents if t is not None)]
    return results, spread(_bind(operands, joint.derive("tangents", build), barrier), varying)


def _transpose(
    cotangents: Cotangents, operands: Sequence[Array | Type], graph: Graph, barrier: bool
) -> Cotangents:
    def run(transposed: Graph, inputs: list[Array]) -> list[Array]:
        # With the cotangents behind the same barrier, the work waits until they are there.
        return replay(transposed, opaque(inputs) if barrier else inputs)

    body, _ = separate(graph, tuple(isinstance(x, Type) for x in operands))
    return pull_back(body, operands, cotangents, run)


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], graph: Graph, barrier: bool
) -> Flagged:
    body, out_batched = batch_graph(graph, operands[batched.index(True)].shape[0], tuple(batched))
    return _bind(operands, body, barrier), out_batched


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
