"""Lowers the primitives that hold graphs, have effects or call a library.

Values enter and leave a loop or a branch by plain copies. Coalescing removes them afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tracer.core.dtypes import BOOL, INT64
from tracer.core.graph import Graph, Node, Type, Var

from ..loop_ir.expressions import Buffer, Expr, Index, argument, constant, identity_of
from ..loop_ir.stages import copy_stage
from ..loop_ir.steps import (
    WORLD,
    Branch,
    Callback,
    Complaint,
    Control,
    Evaluation,
    HostCall,
    Repeat,
    Step,
    While,
)
from .collectives import lower_collective
from .elements import Alias, Elements, Home
from .views import Indices

if TYPE_CHECKING:
    from .lower import Lowering


def _scan(lowering: Lowering, node: Node) -> None:
    length, consts, count = (node.params[key] for key in ("length", "consts", "carries"))
    counter = f"step{lowering.depth}"
    turn = argument(counter)
    row = Index(((turn, -1),), length - 1) if node.params["reverse"] else Index.of(turn)
    carries = [lowering.copy_of(var) for var in node.inputs[consts : consts + count]]
    following = [_like(buffer) for buffer in carries]
    stacks = [lowering.new_home(var).buffer for var in node.outputs[count:]]
    if length:
        inputs: list[Home | Alias] = [*map(Alias, node.inputs[:consts]), *map(Home, carries)]
        inputs += [Alias(var, (row,)) for var in node.inputs[consts + count :]]
        outputs = [*map(Home, following), *[Home(x, lambda at: (row, *at)) for x in stacks]]
        body = lowering.block(node.params["graph"], inputs, outputs) + _copies(following, carries)
        lowering.steps.append(Repeat(blocks=[body], count=length, counter=counter))
    lowering.sources.update(zip(node.outputs, map(Home, carries), strict=False))


def _while(lowering: Lowering, node: Node) -> None:
    consts = node.params["consts"]
    carries = [lowering.copy_of(var) for var in node.inputs[consts:]]
    following, goes_on = [_like(buffer) for buffer in carries], Buffer((), BOOL)
    inputs: list[Home | Alias] = [*map(Alias, node.inputs[:consts]), *map(Home, carries)]
    test = lowering.block(node.params["test"], inputs, [Home(goes_on)])
    body = lowering.block(node.params["body"], inputs, [*map(Home, following)])
    blocks = [test, body + _copies(following, carries)]
    lowering.steps.append(While(blocks=blocks, operands=[goes_on], is_masked=_is_masked(node)))
    lowering.sources.update(zip(node.outputs, map(Home, carries), strict=True))


def _is_masked(node: Node) -> bool:
    """Whether a `while` has the form that `vmap` gives one whose lanes stop at different times."""
    test, body, consts = (node.params[key] for key in ("test", "body", "consts"))

    def made_by(graph: Graph, var: Var, name: str) -> Sequence[Var]:
        producer = graph.producers.get(var)
        return producer.inputs if producer and producer.primitive.name == name else ()

    def is_flag(var: Var) -> bool:
        is_spread = made_by(body, var, "broadcast") == (flags,)
        return var is flags or (is_spread and body.producers[var].params["axes"] == (0,))

    def is_kept(old: Var, new: Var) -> bool:
        choice = made_by(body, new, "select")
        return new is old or (bool(choice) and is_flag(choice[0]) and choice[2] is old)

    tested = made_by(test, test.outputs[0], "reduce_max")
    if not tested or tested != tuple(test.inputs[consts : consts + 1]):
        return False
    flags, *carries = body.inputs[consts:]
    stays_clear = flags in made_by(body, body.outputs[0], "bitwise_and")
    return stays_clear and all(map(is_kept, carries, body.outputs[1:]))


def _cond(lowering: Lowering, node: Node) -> None:
    index, inputs = lowering.copy_of(node.inputs[0]), [*map(Alias, node.inputs[1:])]
    outputs = [lowering.new_home(var) for var in node.outputs]
    blocks = [lowering.block(branch, inputs, outputs) for branch in node.params["branches"]]
    lowering.steps.append(Branch(blocks=blocks, operands=[index]))


def _host_call(lowering: Lowering, node: Node) -> None:
    _through_python(lowering, node, node.params["callback"], [WORLD])


def library_call(lowering: Lowering, node: Node) -> None:
    """A pure operation that no stage expresses. A target that cannot run it natively has the host
    evaluate it."""
    caller = lowering.program.native_caller
    if caller is None:
        return _through_python(lowering, node, Evaluation(node.primitive.name, node.params), [])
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
    (bad, value), fault = node.inputs, node.params["fault"]
    any_bad, culprit = Buffer((), BOOL), Buffer((), INT64)

    def value_if_bad(elements: Elements, at: Indices) -> Expr:
        least = constant(identity_of("maximum", INT64), INT64)
        return Expr("select", [elements.of(bad, at), elements.of(value, at), least], INT64, {})

    lowering.reduce(any_bad, "maximum", bad.type.shape, lambda elements, at: elements.of(bad, at))
    # Finding the culprit only after a failure would keep all of the values in memory until then.
    lowering.reduce(culprit, "maximum", bad.type.shape, value_if_bad)
    failure = lowering.nested()
    _call(failure, Complaint(fault), [culprit], [], [WORLD])
    lowering.steps.append(Branch(blocks=[[], failure.steps], operands=[any_bad], is_check=True))


def _opaque(lowering: Lowering, node: Node) -> None:
    """Whatever uses one of the values waits until all of them are there."""
    buffers = [buffer for var in node.inputs for buffer in lowering.buffers_under(var)]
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
    callbacks.append(Callback(function, _types(given), _types(made)))


def _in_row_major_order(buffers: Sequence[Buffer]) -> None:
    for buffer in buffers:
        buffer.order = tuple(range(len(buffer.shape)))


def _types(buffers: Sequence[Buffer]) -> list[Type]:
    return [Type(buffer.shape, buffer.dtype) for buffer in buffers]


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.shape, buffer.dtype)


def _copies(sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Step]:
    return [copy_stage(*pair) for pair in zip(sources, targets, strict=True) if pair[0].nbytes]


CONTROL: dict[str, Callable[[Lowering, Node], None]] = {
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
