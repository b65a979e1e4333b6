"""The `while` primitive, a loop that runs as long as a test of its carry holds, and its rules."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.jvp import JvpResult, Tangents, filled, jvp_graph, push_forward
from tracer.autodiff.partial_eval import (
    Flagged,
    after_known_part,
    compute,
    depends_on,
    known_part,
    separate,
    unknown_outputs,
)
from tracer.autodiff.transpose import Cotangents, Take
from tracer.control_flow import builders, if_conversion
from tracer.control_flow.builders import fixed_point
from tracer.control_flow.loop import TransposedBody
from tracer.core.array import Array
from tracer.core.dtypes import BOOL, INT64
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Flags, Graph, Type, needed_inputs, restricted
from tracer.core.primitive import Kind, Primitive
from tracer.core.tracing import apply, replay
from tracer.transforms.rewriting import inline_calls
from tracer.transforms.vmap import batch_graph, widened


def _infer(*operands: Type, test: Graph, body: Graph, consts: int) -> list[Type]:
    types = list(operands)
    found = [test.input_types, test.output_types, body.input_types, body.output_types]
    if found != [types, [Type((), BOOL)], types, types[consts:]]:
        raise InvalidIRError(f"while got {types} for a test and a body of types {found}.")
    return types[consts:]


def _jvp(
    primals: Sequence[Array], tangents: Tangents, test: Graph, body: Graph, consts: int
) -> JvpResult:
    """Run one loop that carries the tangents beside the primals."""
    given = tuple(t is not None for t in tangents)
    varying = fixed_point(given, range(consts, len(given)), lambda flags: jvp_graph(body, flags)[1])

    def carried(values: Sequence[Array], slopes: Sequence[Array | None]) -> Any:
        return list(values), filled(slopes, varying[consts:], body.output_types)

    def step(state: Any) -> Any:
        inputs, seeds = [*primals[:consts], *state[0]], [*tangents[:consts], *state[1]]
        return carried(*push_forward(body, inputs, seeds))

    values, slopes = builders.while_loop(
        lambda state: replay(test, [*primals[:consts], *state[0]])[0],
        step,
        carried(primals[consts:], tangents[consts:]),
    )
    return values, slopes


class _KnownLoop:
    """This is the loop over those carries of a separated body that are not `unknown`."""

    def __init__(
        self, operands: Sequence[Any], unknown: Flags, test: Graph, body: Graph, consts: int
    ) -> None:
        self._known = [not flag for flag in unknown]
        self._fixed = list(compress(operands[:consts], self._known))
        self._test = test
        self._body = known_part(body, depends_on(body, list(compress(body.inputs, unknown))))
        self._updates = list(compress(body.outputs, self._known[consts:]))
        self.start: list[Array] = list(compress(operands[consts:], self._known[consts:]))

    def test(self, state: list[Array]) -> Array:
        variables = compress(self._test.inputs, self._known)
        values = dict(zip(variables, [*self._fixed, *state], strict=True))
        return compute(self._test, values, self._test.outputs, effects=True)[0]

    def advance(self, state: list[Array]) -> list[Array]:
        values = dict(zip(self._body.inputs, [*self._fixed, *state], strict=True))
        return compute(self._body, values, self._updates, effects=True)


def _split(
    operands: Sequence[Array], given: Flags, test: Graph, body: Graph, consts: int
) -> Flagged:
    """Partially evaluate to the known loop and the whole loop again, since there is no tape."""
    body = inline_calls(body)
    flags = fixed_point(given, range(consts, len(given)), partial(unknown_outputs, body))
    separated, unknown = separate(body, flags)
    known = _KnownLoop(operands, flags, test, separated, consts)
    early = iter(builders.while_loop(known.test, known.advance, known.start))
    graphs = {"test": after_known_part(test, set()), "body": after_known_part(separated, unknown)}
    late = apply(while_loop, operands, {**graphs, "consts": consts})
    results = [x if flag else next(early) for x, flag in zip(late, flags[consts:], strict=True)]
    return results, flags[consts:]


def _transpose(
    cotangents: Cotangents,
    operands: Sequence[Any],
    take: Take,
    test: Graph,
    body: Graph,
    consts: int,
) -> Cotangents:
    """Transpose the trips from last to first, and rematerialise the known carries of each."""

    def linear_outputs(flags: Flags) -> Flags:
        reached = depends_on(body, list(compress(body.inputs, flags)))
        return tuple(var in reached for var in body.outputs)

    carried, types = range(consts, len(operands)), body.output_types
    linear = fixed_point(tuple(isinstance(x, Type) for x in operands), carried, linear_outputs)
    known = _KnownLoop(operands, linear, test, body, consts)

    def inputs(state: list[Array]) -> list[Array | Type]:
        values, pairs = iter(state), zip(types, linear[consts:], strict=True)
        return [*operands[:consts], *(type if flag else next(values) for type, flag in pairs)]

    backward = TransposedBody(body, consts, inputs(known.start), take, cotangents)

    def visit(state: list[Array], later: Cotangents) -> Cotangents:
        return backward.step(inputs(state), later)[0]

    return list(_reverse_sweep(known.test, known.advance, known.start, visit, backward.start))


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], test: Graph, body: Graph, consts: int
) -> Flagged:
    """Batch the body, and if-convert the loop if its examples may stop at different times."""
    size, carried = operands[batched.index(True)].shape[0], range(consts, len(operands))
    flags = fixed_point(tuple(batched), carried, lambda x: batch_graph(body, size, x)[1])
    (diverges,) = batch_graph(test, size, flags)[1]
    if diverges:
        flags = (*flags[:consts], *(True for _ in carried))
    tests, (steps, out_flags) = batch_graph(test, size, flags)[0], batch_graph(body, size, flags)

    def program(*inputs: Array) -> Any:
        def holds(state: list[Array]) -> Any:
            return replay(tests, [*inputs[:consts], *state])[0]

        def advance(values: list[Array]) -> list[Array]:
            return widened(replay(steps, values), out_flags, flags[consts:], size)

        def advance_active(state: Any) -> Any:
            active, old = state
            values = [*inputs[:consts], *old]
            if not if_conversion.is_plain(body):
                values = if_conversion.borrowing(active, values, flags)
            new = list(map(partial(if_conversion.where_active, active), advance(values), old))
            return prim.bitwise_and(active, holds(new)), new

        start = widened(inputs[consts:], batched[consts:], flags[consts:], size)
        if not diverges:
            return builders.while_loop(holds, lambda x: advance([*inputs[:consts], *x]), start)
        if if_conversion.must_serialise([test, body], operands, batched):
            params = {"test": test, "body": body, "consts": consts}
            return if_conversion.serialised(while_loop, inputs, batched, **params)
        state = holds(start), start
        return builders.while_loop(lambda x: prim.reduce_max(x[0], (0,)), advance_active, state)[1]

    results, has_axis = builders.as_one_program(program, operands), list(flags[consts:])
    flat = inline_calls(body)
    for index, (old, new) in enumerate(zip(flat.inputs[consts:], flat.outputs, strict=True)):
        if old is new:  # It is the same whenever its example stops.
            results[index], has_axis[index] = operands[consts + index], batched[consts + index]
    return results, tuple(has_axis)


def _read(used: Flags, test: Graph, body: Graph) -> Flags:
    both = zip(needed_inputs(test, (True,)), needed_inputs(body, used), strict=True)
    return tuple(map(any, both))


def _keep(used: Flags, test: Graph, body: Graph, consts: int) -> Flags:
    return fixed_point(used, range(len(used)), lambda flags: _read(flags, test, body)[consts:])


def _prune(used: Flags, test: Graph, body: Graph, consts: int) -> tuple[dict[str, Any], Flags]:
    inputs = (*_read(used, test, body)[:consts], *used)
    graphs = {"test": restricted(test, inputs, (True,)), "body": restricted(body, inputs, used)}
    return {**graphs, "consts": sum(inputs[:consts])}, inputs


while_loop: Primitive = Primitive(
    "while",
    _infer,
    builders.evaluation("while"),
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


# Enough to halve 2**30 trips. Beyond that the last slot takes the whole way, slowly but rightly.
CHECKPOINTS = 32

State = list[Array]


def _new_stack(x: Array) -> Array:
    room = (CHECKPOINTS - 1, *(0,) * x.ndim)
    return prim.pad(prim.reshape(x, (1, *x.shape)), (0,) * len(room), room)


def _row_at(stack: Array, slot: Array) -> Array:
    return prim.reshape(prim.gather(stack, [slot], (0,), (1,)), stack.shape[1:])


def _write(stack: Array, slot: Array, x: Array) -> Array:
    return prim.scatter(stack, prim.reshape(x, (1, *x.shape)), None, [slot], (0,))


def _reverse_sweep(
    test: Callable[[State], Array],
    advance: Callable[[State], State],
    start: State,
    visit: Callable[[State, Any], Any],
    carry: Any,
) -> Any:
    """Repeat `carry = visit(state, carry)` for each state that a loop advances from, latest first.

    This is binary checkpointing. A stack holds some earlier states. To reach the one that is
    wanted, run from the top of the stack half of the way, push that state, and repeat. So `n`
    visits take about `n * log2(n) / 2` steps.
    """

    def counted(entry: State) -> State:
        """Advance an entry, which is a number of trips followed by the state after them."""
        return [prim.add(entry[0], 1), *advance(entry[1:])]

    def run_until(trips: Array, entry: State) -> Any:
        return builders.while_loop(lambda x: prim.less(x[0], trips), counted, entry)

    def visit_latest(outer: Any) -> Any:
        remaining, top, stacks, carry = outer
        wanted = prim.sub(remaining, 1)

        def push_midpoint(inner: Any) -> Any:
            top, stacks = inner
            entry = [_row_at(stack, top) for stack in stacks]
            middle = prim.shift_right(prim.add(prim.add(entry[0], wanted), 1), 1)
            top = prim.add(top, 1)
            entry = run_until(prim.select(prim.less(top, CHECKPOINTS - 1), middle, wanted), entry)
            return top, [_write(stack, top, x) for stack, x in zip(stacks, entry, strict=True)]

        def falls_short(inner: Any) -> Array:
            top, stacks = inner
            return prim.less(_row_at(stacks[0], top), wanted)

        top, stacks = builders.while_loop(falls_short, push_midpoint, (top, stacks))
        carry = visit([_row_at(stack, top) for stack in stacks[1:]], carry)
        return wanted, prim.maximum(prim.sub(top, 1), 0), stacks, carry

    zero = prim.full((), 0, INT64)
    first = [zero, *start]
    trips = builders.while_loop(lambda entry: test(entry[1:]), counted, first)[0]
    outer = trips, zero, list(map(_new_stack, first)), carry
    return builders.while_loop(lambda x: prim.less(0, x[0]), visit_latest, outer)[3]
