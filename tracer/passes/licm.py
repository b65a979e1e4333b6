"""LICM (loop-invariant code motion): compute outside a loop what no step changes.

    scan(c -> c * exp(w))    becomes    e = exp(w); scan(c -> c * e)

What costs less to make than to read moves the other way, and is rematerialised inside the body.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.partial_eval import compute, depends_on
from tracer.control_flow import builders
from tracer.control_flow.cond import cond
from tracer.control_flow.loop import Loop, Values
from tracer.control_flow.scan import scan
from tracer.control_flow.while_loop import while_loop
from tracer.core.array import Array
from tracer.core.graph import Graph, Node, Var
from tracer.core.primitive import Kind
from tracer.core.tracing import apply_node, capture_key, replay
from tracer.passes.simplifier import Simplifier, simplifier
from tracer.primitives.literals import widens_index
from tracer.primitives.matching import Rules, Term, term

rules = Rules()


def _is_free(x: Array) -> bool:
    """Return whether making `x` costs less than reading it."""
    match term(x):
        case Term(prim.constant, maker=Simplifier(costs=costs)):
            return x.size <= costs.largest_rematerialised
        case Term(prim.broadcast_p | prim.iota_p):
            return True
    return False


def _remade(x: Array) -> Array:
    """Make `x` again in the open trace, as far as that is free."""
    if (made := term(x)) is None or not _is_free(made):
        return x
    return apply_node(made.node, list(map(_remade, made.operands)))[0]


def _remade_all(values: Values) -> Values:
    return {var: _remade(x) for var, x in values.items()}


def _need_tidying(consts: Collection[Array]) -> bool:
    """Return whether a body that closed over the `_remade` consts would take other operands."""
    return any(map(_is_free, consts)) or len(set(map(capture_key, consts))) < len(consts)


def _hoisted(graph: Graph, consts: Values, *, always_runs: bool) -> Values:
    """Do in the open trace the work of `graph` that only `consts` feed."""
    invariant = set(consts)
    work: list[Var] = []
    for node in graph.nodes:
        # A loop that would not have run may never end, and a call to the host may raise.
        may_move = not node.has_effects and (always_runs or not node.primitive.is_opaque)
        if may_move and invariant.issuperset(node.inputs):
            invariant.update(node.outputs)
            if node.inputs and node.primitive.kind is not Kind.VIEW and not widens_index(node):
                work += node.outputs
    return dict(zip(work, compute(graph, consts, work), strict=True)) if work else {}


def _unchanged(carry: Values, updates: Sequence[Var]) -> Values:
    return {var: x for (var, x), new in zip(carry.items(), updates, strict=True) if new is var}


@rules.on(scan)
def _from_scan(*operands: Term, **params: Any) -> list[Array] | None:
    """Hoist the invariants, and read and write each stack of rows only once."""
    loop, trace = Loop(operands, **params), simplifier()
    unchanged = _unchanged(loop.carry, loop.updates)
    consts = loop.consts | unchanged
    consts |= _hoisted(loop.graph, consts, always_runs=loop.length > 0)
    stacks = {trace.variable_of(x): x for x in loop.xs.values()}
    counts = len(consts), len(stacks), len(set(loop.ys))
    is_tidy = counts == (len(loop.consts), len(loop.xs), len(loop.ys))
    if is_tidy and not _need_tidying(consts.values()):
        return None

    def inputs(rows: Values) -> Values:
        own = {var: rows[trace.variable_of(x)] for var, x in loop.xs.items()}
        return _remade_all(consts) | own

    carry = {var: x for var, x in loop.carry.items() if var not in unchanged}
    last, ys = loop.run(carry, stacks, loop.ys, inputs)
    return [(last | unchanged)[var] for var in loop.carry] + [ys[var] for var in loop.ys]


@rules.on(scan)
def _checks_from_scan(*operands: Term, **params: Any) -> list[Array] | None:
    """Make once the checks that no step changes, if no other effect comes before them."""
    loop = Loop(operands, **params)
    graph, variant = loop.graph, depends_on(loop.graph, [*loop.carry, *loop.xs])

    def is_invariant_check(node: Node) -> bool:
        return node.primitive is prim.check_p and variant.isdisjoint(node.inputs)

    checks = list(takewhile(is_invariant_check, (x for x in graph.nodes if x.has_effects)))
    if not checks or not loop.length:
        return None
    for check in checks:
        apply_node(check, compute(graph, loop.consts, check.inputs))
    loop.graph = Graph(graph.inputs, [x for x in graph.nodes if x not in checks], graph.outputs)
    last, ys = loop.run(loop.carry, loop.xs, loop.ys)
    return [*last.values(), *(ys[var] for var in loop.ys)]


@rules.on(while_loop)
def _from_while(*operands: Array, test: Graph, body: Graph, consts: int) -> list[Array] | None:
    """Hoist the invariants of the test and of the body that are safe to compute in vain."""
    variables = body.inputs[consts:]
    unchanged = _unchanged(dict(zip(variables, operands[consts:], strict=True)), body.outputs)
    changing = [i for i, var in enumerate(body.inputs) if i >= consts and var not in unchanged]

    def invariants(graph: Graph) -> Values:
        values = {var: operands[i] for i, var in enumerate(graph.inputs) if i not in changing}
        return values | _hoisted(graph, values, always_runs=False)

    fixed = {graph: invariants(graph) for graph in (test, body)}
    if all(len(x) == consts for x in fixed.values()) and not _need_tidying(operands[:consts]):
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


@rules.on(cond)
def _from_cond(index: Term, *inputs: Term, branches: Sequence[Graph]) -> list[Array] | None:
    """Inline a branch that is sure to be taken, and bypass what every branch only passes on."""
    if index.number is not None or len(branches) == 1:
        return replay(branches[index.number or 0], inputs)
    positions = [{var: i for i, var in enumerate(graph.inputs)} for graph in branches]
    sources = [[p.get(var) for var in x.outputs] for p, x in zip(positions, branches, strict=True)]
    passed = [row[0] if len(set(row)) == 1 else None for row in zip(*sources, strict=True)]
    if all(i is None for i in passed) and not _need_tidying(inputs):
        return None

    def branch(graph: Graph) -> list[Array | None]:
        results = replay(graph, list(map(_remade, inputs)))
        return [x if i is None else None for x, i in zip(results, passed, strict=True)]

    results = builders.cond(index, [partial(branch, x) for x in branches])
    return [x if i is None else inputs[i] for x, i in zip(results, passed, strict=True)]
