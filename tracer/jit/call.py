"""`call`: the primitive behind `jit`, which runs its graph compiled.

Each transform of a call is a call of a derived graph. Those are kept on the graph, so
`grad(jit(f))` and `vmap(jit(f))` compile once, however often they are traced.
"""

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

from tracer.autodiff.jvp import jvp_graph, spread
from tracer.autodiff.partial_eval import partition, separate, unknown_outputs
from tracer.autodiff.transpose import Cotangents, pull_back
from tracer.core.array import Array
from tracer.core.graph import Flags, Graph, Type
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, describing
from tracer.eager.execution import device_for, run_on, with_new_outputs
from tracer.transforms.staging import held_pruned, held_types
from tracer.transforms.vmap import batch_graph


def call(*operands: Array, graph: Graph, name: str, backend: str | None = None) -> list[Array]:
    """Return the outputs of `graph`, which are not weak. `backend` is what `jit` was asked for."""
    params = {"graph": graph, "name": name}
    return apply(_call, operands, params if backend is None else params | {"backend": backend})


def _evaluate(*operands: Array, graph: Graph, name: str, backend: str | None = None) -> list[Array]:
    device = device_for(f"`{name}`", graph, operands, describing(operands), backend)
    return run_on(device, graph, operands)


def _call_derived(graph: Graph, operands: Sequence[Array], **params: Any) -> list[Array]:
    return with_new_outputs(graph, operands, lambda body: call(*operands, graph=body, **params))


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], graph: Graph, name: str, **rest: Any
) -> tuple[list[Array], list[Array | None]]:
    joint, varying = jvp_graph(graph, tuple(t is not None for t in tangents))
    operands = [*primals, *(t for t in tangents if t is not None)]
    outputs = _call_derived(joint, operands, name=f"jvp({name})", **rest)
    return outputs[: len(varying)], spread(outputs[len(varying) :], varying)


def _split(
    operands: Sequence[Array], given: Flags, graph: Graph, **params: Any
) -> tuple[list[Array], Flags]:
    body, unknown = separate(graph, given)
    late = unknown_outputs(graph, given)
    first, second = graph.derive(("split", given), lambda: partition(body, unknown, late))
    known = [x for x, is_unknown in zip(operands, given, strict=True) if not is_unknown]
    early, count = _call_derived(first, known, **params), late.count(False)
    rest = _call_derived(second, [*early[count:], *compress(operands, given)], **params)
    sources = iter(early), iter(rest)
    return [next(sources[flag]) for flag in late], late


def _transpose(
    cotangents: Cotangents, operands: Sequence[Array | Type], graph: Graph, name: str, **rest: Any
) -> Cotangents:
    run = functools.partial(_call_derived, name=f"transpose({name})", **rest)
    return pull_back(graph, operands, cotangents, run)


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], graph: Graph, name: str, **rest: Any
) -> tuple[list[Array], Flags]:
    size = operands[batched.index(True)].shape[0]
    body, out_batched = batch_graph(graph, size, tuple(batched))
    return call(*operands, graph=body, name=f"vmap({name})", **rest), out_batched


_call = Primitive(
    "call",
    held_types,
    _evaluate,
    kind=Kind.CALL,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    prune=held_pruned,
    evaluates_arrays=True,
    multiple_results=True,
)
