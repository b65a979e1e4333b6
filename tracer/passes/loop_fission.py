"""Lifting a scan's small products out of it, as large ones that serve all of its steps."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from tracer import primitives as prim
from tracer.autodiff.partial_eval import compute, depends_on, excerpt
from tracer.autodiff.residuals import cost_per_element
from tracer.control_flow.builders import cond
from tracer.control_flow.loop import Loop, Values
from tracer.core.array import Array
from tracer.core.dtypes import INT64
from tracer.core.graph import Graph, Node, Var
from tracer.core.locations import credited_to
from tracer.core.tracing import apply_node, replay
from tracer.primitives.literals import VIEWS, literal
from tracer.primitives.views import shifted
from tracer.transforms.vmap import batch_graph, with_lanes

# Each pass may stack this many times what the loop reads and writes already.
_GROWTH = 4
# A matrix with fewer elements stays in registers, where a step's product costs no traffic.
_SMALLEST_MATRIX = 64
# Work on fewer numbers than a vector's lanes is better done across the steps, if it is this long.
_LANES = 8
_LONG_CHAIN = 16
# Sums are followed through this many linear operations.
_DEPTH = 4
_REARRANGEMENTS = ("broadcast", "reshape", "transpose")


class _Plan:
    """What a pass has chosen to hold for all steps at once, and the memory that is left."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.producers = loop.graph.producers
        self.variant = depends_on(loop.graph, [*loop.carry, *loop.xs])
        self.stacked = dict.fromkeys([*loop.xs, *loop.ys])
        self.room = _GROWTH * sum(var.type.nbytes for var in self.stacked)

    def source(self, var: Var) -> Var:
        while var not in self.stacked and (node := self.producers.get(var)):
            if node.primitive.name not in _REARRANGEMENTS:
                break
            (var,) = node.inputs
        return var

    def reserve(self, variables: Iterable[Var], most: int) -> bool:
        """Stack these too, if that fits and takes at most `most` bytes a step."""
        sources = dict.fromkeys(self.source(var) for var in variables if var in self.variant)
        extra = sum(var.type.nbytes for var in sources if var not in self.stacked)
        if extra > min(most, self.room):
            return False
        self.room -= extra
        self.stacked |= sources
        return True

    def weights(self, node: Node | None) -> Var | None:
        """The matrix, if `node` is the product of a large one that is invariant with a row."""
        if node is None or node.primitive.name != "dot" or node.output not in self.variant:
            return None
        fixed = [var for var in node.inputs if var not in self.variant]
        return fixed[0] if fixed and fixed[0].type.size >= _SMALLEST_MATRIX else None


def _worth(matrix: Var) -> int:
    """The bytes worth stacking to spare a step its pass over `matrix`."""
    return 2 * matrix.type.nbytes


def _for_all_steps(loop: Loop, stacks: Values, wanted: Sequence[Var]) -> list[Array]:
    """The stacks of `wanted`, which the consts and the variables of `stacks` determine."""
    part = excerpt(loop.graph, [*loop.consts, *stacks], wanted)
    batched = (False,) * len(loop.consts) + (True,) * len(stacks)
    graph, flags = batch_graph(part, loop.length, batched)
    results = replay(graph, [*loop.consts.values(), *stacks.values()])
    return [with_lanes(x, flag, loop.length) for x, flag in zip(results, flags, strict=True)]


def before_loop(loop: Loop) -> list[Array] | None:
    """Compute first what needs no carry, if it is a y, a product, or long work on a few numbers."""
    plan = _Plan(loop)
    largest = max((var.type.nbytes for var in plan.stacked), default=0) * _GROWTH
    # For each value that needs no carry, the longest chain of operations from a row to it.
    chains: dict[Var, float] = dict.fromkeys([*loop.consts, *loop.xs], 0)
    chosen, read = [], list(loop.updates)
    for node in loop.graph.nodes:
        if node.primitive.multiple_results or not all(var in chains for var in node.inputs):
            read += node.inputs
        elif (var := node.output) not in plan.variant:
            chains[var] = 0
        elif var.type.nbytes <= largest or node.primitive.name in VIEWS:
            work = min(cost_per_element(node), _LONG_CHAIN)
            chains[var] = max(chains[operand] for operand in node.inputs) + work
            if (matrix := plan.weights(node)) and plan.reserve([var], _worth(matrix)):
                chosen.append(var)
    for var in map(plan.source, read if loop.length >= _LANES else ()):
        is_slow = chains.get(var, 0) >= _LONG_CHAIN and var.type.size < _LANES
        if is_slow and plan.reserve([var], var.type.nbytes):
            chosen.append(var)
    lifted = list(dict.fromkeys([*chosen, *(var for var in loop.ys if var in chains)]))
    if not lifted:
        return None
    stacks = dict(zip(lifted, _for_all_steps(loop, loop.xs, lifted), strict=True))
    rest = [var for var in loop.ys if var not in stacks]
    last, ys = loop.run(loop.carry, loop.xs | stacks, rest)
    return [*last.values(), *((stacks | ys)[var] for var in loop.ys)]


def products_after_loop(loop: Loop) -> list[Array] | None:
    """Compute last the ys that are products with matrices, if the loop has no other use of them."""
    plan, uses = _Plan(loop), _count_uses(loop.graph)
    lifted = [
        var
        for var in loop.ys
        if uses[var] == 1
        and (matrix := plan.weights(plan.producers.get(var)))
        and plan.reserve(plan.producers[var].inputs, _worth(matrix))
    ]
    if not lifted:
        return None
    rest = [var for var in plan.stacked if var not in lifted and var not in loop.xs]
    last, ys = loop.run(loop.carry, loop.xs, rest)
    ys |= loop.xs
    ys |= zip(lifted, _for_all_steps(loop, ys, lifted), strict=True)
    return [*last.values(), *(ys[var] for var in loop.ys)]


def _count_uses(graph: Graph) -> Counter[Var]:
    return Counter([*graph.outputs, *(var for node in graph.nodes for var in node.inputs)])


class _Sums(_Plan):
    """The terms of `carry += term` whose sum over the steps is one product or reduction."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.uses = _count_uses(loop.graph)

    def terms(self, carry: Var, update: Var) -> list[tuple[Var, bool]]:
        """What each step adds to `carry`, and whether negated, if nothing else reads the sum."""
        terms, pending = [], [(update, False)]
        while pending:
            var, negated = pending.pop()
            node = self.producers.get(var)
            if node and node.primitive in (prim.add, prim.sub) and self.uses[var] == 1:
                pending.append((node.inputs[1], negated != (node.primitive is prim.sub)))
                pending.append((node.inputs[0], negated))
            else:
                terms.append((var, negated))
        if self.uses[carry] != 1 or (carry, False) not in terms:
            return []
        return [term for term in terms if term[0] is not carry]

    def lifts(self, var: Var, depth: int = _DEPTH) -> bool:
        """Whether `total` can give the sum of `var`. If so, what it needs will be stacked."""
        node = self.producers.get(var)
        if node is None or self.uses[var] > 1 or var not in self.variant or not depth:
            return False
        if (inner := self._linear_in(node)) is not None:
            return self.lifts(inner, depth - 1)
        if node.primitive is prim.reduce_sum:
            return self.reserve(node.inputs, 0)
        is_product = node.primitive.name in ("dot", "mul") and var.type.size >= _SMALLEST_MATRIX
        is_outer = all(self.source(x).type.size < var.type.size for x in node.inputs)
        if is_product and (is_outer or node.primitive is not prim.mul):
            return self.reserve(node.inputs, _worth(var))
        return False

    def _linear_in(self, node: Node) -> Var | None:
        varying = [var for var in node.inputs if var in self.variant]
        is_linear = node.primitive.name in (*VIEWS, "neg", "pad", "mul", "dot")
        return varying[0] if is_linear and len(varying) == 1 else None

    def total(self, var: Var, stacks: Values) -> Array:
        """The sum of `var` over the steps."""
        total = self._total(var, stacks, 1)
        if var.type.dtype.kind != "f" or not self._has_factor(var):
            return total
        # `c * sum(t)` can overflow where `sum(c * t)` does not, but `c * sum(t / steps)` cannot.
        steps = 2 ** self.loop.length.bit_length()
        is_finite = prim.reduce_min(prim.less(prim.abs(total), math.inf), range(total.ndim))
        branches = [lambda: prim.mul(self._total(var, stacks, 1 / steps), steps), lambda: total]
        result: Array = cond(prim.convert(is_finite, INT64), branches)
        return result

    def _has_factor(self, var: Var) -> bool:
        """Whether `var` is an invariant times something, and so is multiplied after the sum."""
        node = self.producers[var]
        inner = self._linear_in(node)
        return inner is not None and (len(node.inputs) > 1 or self._has_factor(inner))

    def _total(self, var: Var, stacks: Values, scale: float) -> Array:
        node = self.producers[var]
        if (inner := self._linear_in(node)) is not None:
            values = self.loop.consts | {inner: self._total(inner, stacks, scale)}
            return apply_node(node, compute(self.loop.graph, values, node.inputs))[0]
        operands = _for_all_steps(self.loop, stacks, node.inputs)
        operands[0] = prim.mul(operands[0], scale)
        with credited_to(node.location):
            if node.primitive is prim.reduce_sum:
                return prim.reduce_sum(operands[0], (0, *shifted(node.params["axes"])))
            if node.primitive is prim.mul:
                return prim.reduce_sum(prim.mul(*operands), (0,))
            a, b, out = map(shifted, node.params["labels"])
            return prim.dot(operands[0], operands[1], ((0, *a), (0, *b), out), node.params["tf32"])


def _added(total: Array, terms: Iterable[tuple[Array, bool]]) -> Array:
    for term, negated in terms:
        total = prim.sub(total, term) if negated else prim.add(total, term)
    return total


def sums_after_loop(loop: Loop) -> list[Array] | None:
    """Stack the factors of what a carry adds up, as a weight's gradient does, and multiply last."""
    sums = _Sums(loop)
    terms = {var: sums.terms(var, new) for var, new in zip(loop.carry, loop.updates, strict=True)}
    lifted = {term for found in terms.values() for term, _ in found if sums.lifts(term)}
    if not lifted:
        return None
    kept = {
        var: [term for term in found if term[0] not in lifted]
        for var, found in terms.items()
        if any(term in lifted for term, _ in found)
    }
    updates = {
        var: new for var, new in zip(loop.carry, loop.updates, strict=True) if var not in kept
    }
    rows = [var for var in sums.stacked if var not in loop.xs]
    wanted = [*updates.values(), *rows, *(term for found in kept.values() for term, _ in found)]

    def step(state: list[Array], x: list[Array]) -> tuple[list[Array], list[Array]]:
        values = loop.consts | dict(zip([*loop.carry, *loop.xs], [*state, *x], strict=True))
        values |= zip(wanted, compute(loop.graph, values, wanted, effects=True), strict=True)
        carry = [
            _added(values[var], [(values[term], negated) for term, negated in kept[var]])
            if var in kept
            else values[updates[var]]
            for var in loop.carry
        ]
        return carry, [values[var] for var in rows]

    last, ys = loop.scan(step, list(loop.carry.values()), list(loop.xs.values()))
    stacks = loop.xs | dict(zip(rows, ys, strict=True))
    totals = []
    for var, total in zip(loop.carry, last, strict=True):
        parts = [(sums.total(t, stacks), negated) for t, negated in terms[var] if t in lifted]
        if parts and literal(total) == 0 and not parts[0][1]:
            total = parts.pop(0)[0]
        totals.append(_added(total, parts))
    return [*totals, *(stacks[var] for var in loop.ys)]
