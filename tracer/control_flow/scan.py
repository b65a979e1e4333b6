"""The `scan` primitive, a counted loop that takes rows and stacks what it gives, and its rules.

Its operands are the consts that every step shares, the initial carry, and the `xs` to take rows of.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.jvp import JvpResult, Tangents, filled, jvp_graph, push_forward
from tracer.autodiff.partial_eval import (
    Flagged,
    after_known_part,
    depends_on,
    known_part,
    separate,
    unknown_outputs,
)
from tracer.autodiff.residuals import choose_residuals
from tracer.autodiff.transpose import Cotangents, Take
from tracer.control_flow import builders
from tracer.control_flow.builders import fixed_point
from tracer.control_flow.loop import Loop, TransposedBody
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Flags, Graph, Type, needed_inputs, restricted
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import replay
from tracer.primitives.cotangent import Cotangent
from tracer.transforms.rewriting import inline_calls
from tracer.transforms.vmap import batch_graph, row_type, stacked_type, widened


def _infer(
    *operands: Type, graph: Graph, length: int, reverse: bool, consts: int, carries: int
) -> list[Type]:
    inputs, outputs = graph.input_types, graph.output_types
    first_x = consts + carries
    expected = inputs[:first_x] + [stacked_type(x, length) for x in inputs[first_x:]]
    if list(operands) != expected or outputs[:carries] != inputs[consts:first_x]:
        raise InvalidIRError(f"scan got {list(operands)} for a body from {inputs} to {outputs}.")
    return outputs[:carries] + [stacked_type(y, length) for y in outputs[carries:]]


def _jvp(primals: Sequence[Array], tangents: Tangents, **params: Any) -> JvpResult:
    """Run one loop that carries the tangents beside the primals."""
    loop = Loop(primals, **params)
    graph, count = loop.graph, len(loop.carry)
    given = tuple(t is not None for t in tangents)
    varying = fixed_point(given, loop.carried, lambda flags: jvp_graph(graph, flags)[1])
    consts, carry, xs = loop.by_role(primals)
    const_tangents, carry_tangents, x_tangents = loop.by_role(tangents)

    def carried(values: Sequence[Array | None]) -> Any:
        return filled(values, loop.by_role(varying)[1], [x.type for x in carry])

    def step(state: Any, x: Any) -> tuple[Any, Any]:
        inputs, seeds = [*consts, *state[0], *x[0]], [*const_tangents, *state[1], *x[1]]
        values, slopes = push_forward(graph, inputs, seeds)
        return (values[:count], carried(slopes[:count])), (values[count:], slopes[count:])

    last, ys = loop.scan(step, (carry, carried(carry_tangents)), (xs, x_tangents))
    return [*last[0], *ys[0]], [*last[1], *ys[1]]


def _split(operands: Sequence[Array], given: Flags, graph: Graph, **params: Any) -> Flagged:
    """Partially evaluate to a known loop, which stacks residuals, and a loop over the rest."""
    graph = inline_calls(graph)  # Invariants within a call would be stacked.
    carried = Loop(operands, graph, **params).carried
    body, unknown = separate(graph, fixed_point(given, carried, partial(unknown_outputs, graph)))
    first = Loop(operands, after_known_part(body, unknown), **params)
    second = Loop(operands, first.graph, **params)
    first.graph = known_part(body, unknown)
    early_carry = {var: x for var, x in first.carry.items() if var not in unknown}
    late_carry = {var: x for var, x in first.carry.items() if var in unknown}
    early_ys = [var for var in first.ys if var not in unknown]
    late_ys = [var for var in first.ys if var in unknown]
    late_updates = compress(first.updates, [var in unknown for var in first.carry])

    # Invariants are computed in both loops, from which they are later hoisted and merged.
    variant = depends_on(body, [*first.carry, *first.xs])
    invariant = {*first.consts, *body.producers}.difference(variant)
    rows = [var for var in early_ys if var in variant and var not in first.xs]
    free = {*invariant, *first.xs, *rows}
    residuals = choose_residuals(body, unknown, [*late_updates, *late_ys], free)

    known_xs = {var: x for var, x in first.xs.items() if var not in unknown}
    last, stacks = first.run(early_carry, known_xs, [*early_ys, *residuals])
    xs = second.xs | {var: stacks[var] for var in [*rows, *residuals]}
    late_last, late_stacks = second.run(late_carry, xs, late_ys)
    last, stacks = last | late_last, stacks | late_stacks
    results = [last[var] for var in first.carry] + [stacks[var] for var in first.ys]
    return results, tuple(var in unknown for var in [*first.carry, *first.ys])


def _transpose(
    cotangents: Cotangents, operands: Sequence[Array | Type], take: Take, **params: Any
) -> Cotangents:
    """Run the transposed body from last step to first, and accumulate the consts' cotangents."""
    loop = Loop(operands, **params)
    count = len(loop.carry)
    consts, _, xs = loop.by_role(operands)
    _, carry_types, x_types = loop.by_role(loop.graph.input_types)
    known = [x if isinstance(x, Array) else None for x in xs]
    seeds = [x and _with_level_shifted(x.settled(), -1) for x in cotangents[count:]]

    def inputs(rows: Sequence[Array | None]) -> list[Array | Type]:
        pairs = zip(rows, x_types, strict=True)
        return [*consts, *carry_types, *(type if x is None else x for x, type in pairs)]

    def like_row(x: Array) -> Array:
        return prim.zeros(row_type(x.type))

    examples = tree.map(like_row, (known, seeds))
    backward = TransposedBody(
        loop.graph, len(consts), inputs(examples[0]), take, cotangents[:count], examples[1]
    )

    def step(state: Cotangents, rows: Any) -> tuple[Cotangents, Cotangents]:
        return backward.step(inputs(rows[0]), state, rows[1])

    rows = known, seeds
    last, stacks = builders.scan(step, backward.start, rows, loop.length, not loop.reverse)
    return [*last, *(x and _with_level_shifted(x, 1) for x in stacks)]


def _with_level_shifted(cotangent: Cotangent, offset: int) -> Cotangent:
    """Renumber a mask's axes, as a stack's cotangent becomes its rows', or the other way round."""
    level = cotangent.level and frozenset(x + offset for x in cotangent.level if x + offset >= 0)
    return replace(cotangent, level=level)


def _batch(operands: Sequence[Array], batched: Sequence[bool], **params: Any) -> Flagged:
    """Batch the body, and each carry that a batched value reaches after any number of steps."""
    loop = Loop(operands, **params)
    size, count = operands[batched.index(True)].shape[0], len(loop.carry)
    flags = fixed_point(tuple(batched), loop.carried, lambda x: batch_graph(loop.graph, size, x)[1])
    body, out_flags = batch_graph(loop.graph, size, flags)
    _, carry_flags, x_flags = loop.by_role(flags)

    def swapped(values: Sequence[Array], present: Sequence[bool]) -> list[Array]:
        rows = zip(values, present, strict=True)
        return [prim.move_axis(x, 0, 1) if has else x for x, has in rows]

    def program(*inputs: Array) -> list[Array]:
        consts, carry, xs = loop.by_role(inputs)

        def step(state: list[Array], x: list[Array]) -> tuple[Any, Any]:
            results = replay(body, [*consts, *state, *x])
            return widened(results[:count], out_flags[:count], carry_flags, size), results[count:]

        start = widened(carry, loop.by_role(batched)[1], carry_flags, size)
        last, ys = loop.scan(step, start, swapped(xs, x_flags))
        return [*last, *swapped(ys, out_flags[count:])]

    return builders.as_one_program(program, operands), (*carry_flags, *out_flags[count:])


def _keep(used: Flags, graph: Graph, consts: int, carries: int, **_: Any) -> Flags:
    def read(flags: Flags) -> Flags:
        return needed_inputs(graph, flags)[consts:]

    return fixed_point(used, range(carries), read)


def _prune(
    used: Flags, graph: Graph, consts: int, carries: int, **params: Any
) -> tuple[dict[str, Any], Flags]:
    read = needed_inputs(graph, used)
    inputs = (*read[:consts], *used[:carries], *read[consts + carries :])
    params |= {"consts": sum(read[:consts]), "carries": sum(used[:carries])}
    return {"graph": restricted(graph, inputs, used), **params}, inputs


scan = Primitive(
    "scan",
    _infer,
    builders.evaluation("scan"),
    kind=Kind.CONTROL_FLOW,
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    keep=_keep,
    prune=_prune,
    accumulates=True,
    evaluates_arrays=True,
    multiple_results=True,
)
