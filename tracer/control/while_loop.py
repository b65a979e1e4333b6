"""`while`: a loop that runs for as long as a test of its carry holds."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from tracer import primitives as prim
from tracer.control import builders, hoisting, lanes
from tracer.control.backward import Backward
from tracer.control.bisection import walk_back
from tracer.control.builders import filled, settle, widened
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Graph, Type, needed_inputs, restricted
from tracer.core.primitive import Primitive
from tracer.core.tracing import apply, replay
from tracer.transforms.batch import batch_graph
from tracer.transforms.forward import jvp_graph, push_forward
from tracer.transforms.partial import (
    Flags,
    after_known_part,
    compute,
    depends_on,
    known_part,
    separate,
    unknown_outputs,
)
from tracer.transforms.reverse import Cotangents, Take
from tracer.transforms.rewriting import inline_calls


def _infer(*operands: Type, test: Graph, body: Graph, consts: int) -> list[Type]:
    types = list(operands)
    found = [test.input_types, test.output_types, body.input_types, body.output_types]
    if found != [types, [Type((), BOOL)], types, types[consts:]]:
        raise InvalidIRError(f"while got {types} for a test and a body of types {found}.")
    return types[consts:]


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    test: Graph,
    body: Graph,
    consts: int,
) -> tuple[list[Array], list[Array | None]]:
    given = tuple(t is not None for t in tangents)
    varying = settle(given, range(consts, len(given)), lambda flags: jvp_graph(body, flags)[1])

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
    """The loop over those carries of a separated body that are not `unknown`."""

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
) -> tuple[list[Array], Flags]:
    """The known loop, and the whole loop again, since no tape can take residuals between them."""
    body = inline_calls(body)
    flags = settle(given, range(consts, len(given)), partial(unknown_outputs, body))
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
    """Each trip is linear in some carries, given the others, whose values are found again."""

    def linear_outputs(flags: Flags) -> Flags:
        reached = depends_on(body, list(compress(body.inputs, flags)))
        return tuple(var in reached for var in body.outputs)

    carried, types = range(consts, len(operands)), body.output_types
    linear = settle(tuple(isinstance(x, Type) for x in operands), carried, linear_outputs)
    known = _KnownLoop(operands, linear, test, body, consts)

    def inputs(state: list[Array]) -> list[Array | Type]:
        values, pairs = iter(state), zip(types, linear[consts:], strict=True)
        return [*operands[:consts], *(type if flag else next(values) for type, flag in pairs)]

    backward = Backward(body, consts, inputs(known.start), take, cotangents)

    def visit(state: list[Array], later: Cotangents) -> Cotangents:
        return backward.step(inputs(state), later)[0]

    return list(walk_back(known.test, known.advance, known.start, visit, backward.start))


def _batch(
    operands: Sequence[Array], batched: Sequence[bool], test: Graph, body: Graph, consts: int
) -> tuple[list[Array], Flags]:
    size, carried = operands[batched.index(True)].shape[0], range(consts, len(operands))
    flags = settle(tuple(batched), carried, lambda x: batch_graph(body, size, x)[1])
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
            new = advance(
                values if lanes.is_plain(body) else lanes.borrowing(active, values, flags)
            )
            new = [lanes.where_active(active, x, y) for x, y in zip(new, old, strict=True)]
            return prim.bitwise_and(active, holds(new)), new

        start = widened(inputs[consts:], batched[consts:], flags[consts:], size)
        if not diverges:
            return builders.while_loop(holds, lambda x: advance([*inputs[:consts], *x]), start)
        if lanes.must_take_turns([test, body], operands, batched):
            params = {"test": test, "body": body, "consts": consts}
            return lanes.in_turn(lambda x: apply(while_loop, x, params), inputs, batched)
        state = holds(start), start
        return builders.while_loop(lambda x: prim.reduce_max(x[0], (0,)), advance_active, state)[1]

    return builders.as_one_program(program, operands), flags[consts:]


def _read(used: Flags, test: Graph, body: Graph) -> Flags:
    both = zip(needed_inputs(test, (True,)), needed_inputs(body, used), strict=True)
    return tuple(map(any, both))


def _keep(used: Flags, test: Graph, body: Graph, consts: int) -> Flags:
    return settle(used, range(len(used)), lambda flags: _read(flags, test, body)[consts:])


def _prune(used: Flags, test: Graph, body: Graph, consts: int) -> tuple[dict[str, Any], Flags]:
    inputs = (*_read(used, test, body)[:consts], *used)
    graphs = {"test": restricted(test, inputs, (True,)), "body": restricted(body, inputs, used)}
    return {**graphs, "consts": sum(inputs[:consts])}, inputs


while_loop: Primitive = Primitive(
    "while",
    _infer,
    builders.evaluation("while"),
    jvp=_jvp,
    batch=_batch,
    transpose=_transpose,
    split=_split,
    keep=_keep,
    prune=_prune,
    simplify=hoisting.from_while,
    accumulates=True,
    evaluates_arrays=True,
    multiple_results=True,
)
