"""Lowering of control flow, host calls and library calls to control steps.

    c, ys = scan(f, c0, xs)     c = copy(c0)
                                repeat i: new, ys[i] = f(c, xs[i]); c = copy(new)

Values enter and leave a loop or a branch by plain copies, which copy coalescing then removes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tracer import primitives as prim
from tracer.core.dtypes import BOOL, INT64
from tracer.core.graph import Graph, Node, Type, Var
from tracer.core.primitive import Primitive

from ..loop_ir import steps
from ..loop_ir.expressions import Buffer, Expr, Index, argument, constant, identity_of, walk
from ..loop_ir.stages import copy_stage, own_indices
from ..loop_ir.steps import WORLD, Branch, Callback, Control, HostCall, Repeat, Step, While
from .collectives import lower_collective
from .elements import Alias, Elements, Home
from .views import Indices

if TYPE_CHECKING:
    from .lower import Lowering


def _scan(lowering: Lowering, node: Node) -> None:
    length, consts, count = (node.params[key] for key in ("length", "consts", "carries"))
    counter = f"step{lowering.depth}"
    trip = argument(counter)
    row = Index(((trip, -1),), length - 1) if node.params["reverse"] else Index.of(trip)
    carries, inputs = _enter_loop(lowering, node, node.inputs[consts : consts + count])
    stacks = [lowering.new_home(var).buffer for var in node.outputs[count:]]
    if length:
        inputs += [Alias(var, (row,)) for var in node.inputs[consts + count :]]
        rows = [Home(stack, lambda at: (row, *at)) for stack in stacks]
        body = _loop_body(lowering, node.params["graph"], inputs, carries, rows)
        lowering.steps.append(Repeat(blocks=[body], count=length, counter=counter))


def _while(lowering: Lowering, node: Node) -> None:
    carries, inputs = _enter_loop(lowering, node, node.inputs[node.params["consts"] :])
    goes_on = Buffer((), BOOL)
    test = lowering.block(node.params["test"], inputs, [Home(goes_on)])
    blocks = [test, _loop_body(lowering, node.params["body"], inputs, carries, [])]
    lowering.steps.append(While(blocks=blocks, operands=[goes_on], is_masked=_is_masked(node)))


def _enter_loop(
    lowering: Lowering, node: Node, initial: Sequence[Var]
) -> tuple[list[Buffer], list[Home | Alias]]:
    """Return the carry's buffers, which are the loop's results too, and the body's first inputs."""
    carries = [lowering.copy_of(var) for var in initial]
    lowering.sources.update(zip(node.outputs, map(Home, carries), strict=False))
    return carries, [*map(Alias, node.inputs[: node.params["consts"]]), *map(Home, carries)]


def _loop_body(
    lowering: Lowering,
    graph: Graph,
    inputs: list[Home | Alias],
    carries: list[Buffer],
    rows: list[Home],
) -> list[Step]:
    copies = {Buffer(carry.shape, carry.dtype): carry for carry in carries}
    body = lowering.block(graph, inputs, [*map(Home, copies), *rows])
    return body + [copy_stage(new, carry) for new, carry in copies.items() if carry.nbytes]


def _is_masked(node: Node) -> bool:
    """Return whether a `while` has the form that if-conversion gives to a batched loop."""
    test, body, consts = (node.params[key] for key in ("test", "body", "consts"))

    def made_by(graph: Graph, var: Var, primitive: Primitive) -> Sequence[Var]:
        producer = graph.producers.get(var)
        return producer.inputs if producer and producer.primitive is primitive else ()

    def is_flag(var: Var) -> bool:
        is_spread = made_by(body, var, prim.broadcast_p) == (flags,)
        return var is flags or (is_spread and body.producers[var].params["axes"] == (0,))

    def is_kept(old: Var, new: Var) -> bool:
        choice = made_by(body, new, prim.select)
        return new is old or (bool(choice) and is_flag(choice[0]) and choice[2] is old)

    tested = made_by(test, test.outputs[0], prim.reduce_max)
    if not tested or tested != tuple(test.inputs[consts : consts + 1]):
        return False
    flags, *carries = body.inputs[consts:]
    stays_clear = flags in made_by(body, body.outputs[0], prim.bitwise_and)
    return stays_clear and all(map(is_kept, carries, body.outputs[1:]))


def _cond(lowering: Lowering, node: Node) -> None:
    index, inputs = lowering.copy_of(node.inputs[0]), [*map(Alias, node.inputs[1:])]
    outputs = [lowering.new_home(var) for var in node.outputs]
    blocks = [lowering.block(branch, inputs, outputs) for branch in node.params["branches"]]
    lowering.steps.append(Branch(blocks=blocks, operands=[index]))


def _host_call(lowering: Lowering, node: Node) -> None:
    _through_python(lowering, node, node.params["callback"], [WORLD])


def library_call(lowering: Lowering, node: Node) -> None:
    """Call the target's native routine for the node, or else have the host evaluate it."""
    caller = lowering.program.native_caller
    if caller is None:
        return _through_python(
            lowering, node, steps.Evaluation(node.primitive.name, node.params), []
        )
    operands = [lowering.memory_of(var) for var in node.inputs]
    results = [lowering.new_home(var).buffer for var in node.outputs]
    _in_row_major_order(operands + results)
    lowering.steps.append(caller(node, operands, results))


def _through_python(
    lowering: Lowering, node: Node, function: Callable[..., object], effects: list[Buffer]
) -> None:
    operands = [lowering.copy_of(var) for var in node.inputs]
    results = [Buffer(*var.type) for var in node.outputs]
    _call(lowering, function, operands, results, effects)
    lowering.sources.update(zip(node.outputs, map(Home, results), strict=True))


def _check(lowering: Lowering, node: Node) -> None:
    """Reduce the flags of an index check to one, and branch on it to a host call that raises."""
    (bad, value), fault = node.inputs, node.params["fault"]
    any_bad, culprit = Buffer((), BOOL), Buffer((), INT64)

    def value_if_bad(elements: Elements, at: Indices) -> Expr:
        least = constant(identity_of("maximum", INT64), INT64)
        return Expr("select", [elements.of(bad, at), elements.of(value, at), least], INT64, {})

    lowering.reduce(any_bad, "maximum", bad.type.shape, lambda elements, at: elements.of(bad, at))
    # Finding the culprit only after a failure would keep all of the values in memory until then.
    lowering.reduce(culprit, "maximum", bad.type.shape, value_if_bad)
    failure = lowering.nested()
    _call(failure, steps.Complaint(fault), [culprit], [], [WORLD])
    lowering.steps.append(Branch(blocks=[[], failure.steps], operands=[any_bad], is_check=True))


def _opaque(lowering: Lowering, node: Node) -> None:
    """Add a barrier, so that whatever uses one of the values waits until all of them are there."""
    buffers = []
    for var in filter(lambda var: var.type.size, node.inputs):
        indices, extents = own_indices(var.type.shape)
        exprs = walk([lowering.elements(extents).of(var, indices)])
        buffers += [expr.attribute.buffer for expr in exprs if expr.op == "load"]
    lowering.steps.append(Control(operands=buffers, results=buffers))
    lowering.sources.update(zip(node.outputs, map(Alias, node.inputs), strict=True))


def _call(
    lowering: Lowering,
    function: Callable[..., object],
    given: list[Buffer],
    made: list[Buffer],
    effects: list[Buffer],
) -> None:
    _in_row_major_order(given + made)
    callbacks = lowering.program.callbacks
    lowering.steps.append(
        HostCall(operands=given, results=made + effects, number=len(callbacks), arrays=given + made)
    )
    operands, results = ([Type(x.shape, x.dtype) for x in buffers] for buffers in (given, made))
    callbacks.append(Callback(function, operands, results))


def _in_row_major_order(buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        buffer.order = tuple(range(len(buffer.shape)))


CONTROL_RULES: dict[str, Callable[[Lowering, Node], None]] = {
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "host_call": _host_call,
    "host_effect": _host_call,
    "collective": lower_collective,
    "repeated_collective": lower_collective,
    "check": _check,
    "opaque": _opaque,
}
