"""What crosses into a body: invariants are computed outside it, and constants are made inside."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from tracer import primitives as prim
from tracer.autodiff.partial_eval import compute, depends_on
from tracer.control_flow import builders
from tracer.control_flow.loop import Loop, Values
from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var
from tracer.core.tracing import Tracer, apply_node, producer, replay
from tracer.passes.simplifier import made_by
from tracer.primitives.literals import VIEWS, widens_index

# A constant of this many elements can stay in registers.
_LARGEST_INNER_CONSTANT = 16


def _is_free(x: Array) -> bool:
    """Whether making `x` costs less than reading it."""
    made = producer(x)
    name = made[0].primitive.name if made else None
    return name in ("broadcast", "iota") or (
        name == "constant" and x.size <= _LARGEST_INNER_CONSTANT
    )


def remade(x: Array) -> Array:
    """`x`, made again in the open trace as far as that is free."""
    if (made := producer(x)) is None or not _is_free(x):
        return x
    return apply_node(made[0], [remade(operand) for operand in made[1]])[0]


def _are_distinct(arrays: Collection[Array]) -> bool:
    return len({x.variable for x in arrays if isinstance(x, Tracer)}) == len(arrays)


def need_tidying(consts: Collection[Array]) -> bool:
    """Whether a body that closed over the `remade` consts would take other operands."""
    return any(map(_is_free, consts)) or not _are_distinct(consts)


def _hoisted(graph: Graph, consts: Values, *, always_runs: bool) -> Values:
    """The work of `graph` that only `consts` feed, done in the open trace."""

    def may_move(node: Node) -> bool:
        # A loop that would not have run may never end, and a call to the host may raise.
        return not node.has_effects and (always_runs or not node.primitive.multiple_results)

    invariant = set(consts)
    work: list[Var] = []
    for node in graph.nodes:
        if invariant.issuperset(node.inputs) and may_move(node):
            invariant.update(node.outputs)
            if node.inputs and node.primitive.name not in VIEWS and not widens_index(node):
                work += node.outputs
    return dict(zip(work, compute(graph, consts, work), strict=True)) if work else {}


def _remade_all(values: Values) -> Values:
    return {var: remade(x) for var, x in values.items()}


def _unchanged(carry: Values, updates: Sequence[Var]) -> Values:
    return {var: x for (var, x), new in zip(carry.items(), updates, strict=True) if new is var}


def checks_before_scan(loop: Loop) -> list[Array] | None:
    """Make once the checks that no step changes, if no other effect comes before them."""
    graph, variant = loop.graph, depends_on(loop.graph, [*loop.carry, *loop.xs])

    def is_invariant_check(node: Node) -> bool:
        return node.primitive.name == "check" and variant.isdisjoint(node.inputs)

    checks = list(takewhile(is_invariant_check, (x for x in graph.nodes if x.has_effects)))
    if not checks or not loop.length:
        return None
    for check in checks:
        apply_node(check, compute(graph, loop.consts, check.inputs))
    loop.graph = Graph(graph.inputs, [x for x in graph.nodes if x not in checks], graph.outputs)
    last, ys = loop.run(loop.carry, loop.xs, loop.ys)
    return [*last.values(), *(ys[var] for var in loop.ys)]


def from_scan(loop: Loop) -> list[Array] | None:
    if loop.length == 1:
        rows = [prim.reshape(x, x.shape[1:]) for x in loop.xs.values()]
        results = replay(loop.graph, [*loop.consts.values(), *loop.carry.values(), *rows])
        count = len(loop.carry)
        return results[:count] + [prim.reshape(y, (1, *y.shape)) for y in results[count:]]

    unchanged = _unchanged(loop.carry, loop.updates)
    repeated = {var: row for var, x in loop.xs.items() if (row := _repeated_row(x)) is not None}
    consts = loop.consts | unchanged | repeated
    consts |= _hoisted(loop.graph, consts, always_runs=loop.length > 0)
    first_reader = {_variable(x): var for var, x in reversed(loop.xs.items())}
    if (
        len(consts) == len(loop.consts)
        and len(first_reader) == len(loop.xs)
        and len(set(loop.ys)) == len(loop.ys)
        and not any(made_by(x, "broadcast") for x in loop.xs.values())
        and not need_tidying(consts.values())
    ):
        return None

    # Rows are read once each, and before any broadcast.
    varying = {var: x for var, x in loop.xs.items() if var not in repeated}
    sources = {var: _before_broadcast(x) for var, x in varying.items()}
    stacks = {_variable(source): source for source, _ in sources.values()}
    carry = {var: x for var, x in loop.carry.items() if var not in unchanged}

    def inputs(rows: Values) -> Values:
        return _remade_all(consts) | {
            var: prim.broadcast(rows[_variable(source)], var.type.shape, axes)
            for var, (source, axes) in sources.items()
        }

    last, ys = loop.run(carry, stacks, loop.ys, inputs)
    return [(last | unchanged)[var] for var in loop.carry] + [ys[var] for var in loop.ys]


def _variable(x: Array) -> Var:
    assert isinstance(x, Tracer)
    return x.variable


def _repeated_row(xs: Array) -> Array | None:
    made = made_by(xs, "broadcast")
    if made is None or 0 in made[0].params["axes"]:
        return None
    return prim.broadcast(made[1][0], xs.shape[1:], [axis - 1 for axis in made[0].params["axes"]])


def _before_broadcast(xs: Array) -> tuple[Array, Sequence[int]]:
    """The array whose rows are broadcast to those of `xs`, and the axes on which they lie."""
    made = made_by(xs, "broadcast")
    if made is None:
        return xs, range(xs.ndim - 1)
    return made[1][0], [axis - 1 for axis in made[0].params["axes"][1:]]


def from_while(
    operands: Sequence[Array], test: Graph, body: Graph, consts: int
) -> list[Array] | None:
    variables = body.inputs[consts:]
    unchanged = _unchanged(dict(zip(variables, operands[consts:], strict=True)), body.outputs)
    changing = [i for i, var in enumerate(body.inputs) if i >= consts and var not in unchanged]

    def invariants(graph: Graph) -> Values:
        values = {var: operands[i] for i, var in enumerate(graph.inputs) if i not in changing}
        return values | _hoisted(graph, values, always_runs=False)

    fixed = {graph: invariants(graph) for graph in (test, body)}
    if all(len(x) == consts for x in fixed.values()) and not need_tidying(operands[:consts]):
        return None

    def run(graph: Graph, state: list[Array], wanted: Sequence[Var]) -> list[Array]:
        carry = {graph.inputs[i]: x for i, x in zip(changing, state, strict=True)}
        return compute(graph, _remade_all(fixed[graph]) | carry, wanted, effects=True)

    last = builders.while_loop(
        lambda state: run(test, state, test.outputs)[0],
        lambda state: run(body, state, [body.outputs[i - consts] for i in changing]),
        [operands[i] for i in changing],
    )
    results = dict(zip(changing, last, strict=True))
    return [results.get(i, operands[i]) for i in range(consts, len(operands))]
