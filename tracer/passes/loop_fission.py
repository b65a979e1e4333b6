"""Loop fission: split a scan's small products off, as large ones that serve all of its steps.

scan(h, x -> tanh(x @ w + h @ u))    becomes    xw = xs @ w; scan(h, r -> tanh(r + h @ u))
scan(t, (a, b) -> t + outer(a, b))    becomes    t + stacked(a).T @ stacked(b)
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.autodiff.partial_eval import compute, depends_on, excerpt
from tracer.autodiff.residuals import cost_per_element
from tracer.control_flow.loop import Loop, Values
from tracer.control_flow.scan import scan
from tracer.core.array import Array
from tracer.core.context import credited_to
from tracer.core.graph import Node, Var
from tracer.core.primitive import Kind
from tracer.core.tracing import apply_node, replay
from tracer.passes.simplifier import branched, simplifier
from tracer.primitives.literals import literal
from tracer.primitives.matching import Rules
from tracer.primitives.views import shifted
from tracer.transforms.vmap import batch_graph, ensure_batched

# Sums are followed through this many linear operations, which bounds the work done for each.
_DEPTH = 4
_REARRANGEMENTS = (prim.broadcast_p, prim.reshape_p, prim.transpose_p)
_LINEAR = (prim.neg, prim.pad_p, prim.mul, prim.dot_p)

rules = Rules()


class _Stacks:
    """The values that a rule has chosen to hold for all steps at once, and the memory left."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.costs, graph = loop, simplifier().costs, loop.graph
        self.producers = graph.producers
        self.uses = Counter([*graph.outputs, *(var for node in graph.nodes for var in node.inputs)])
        self.variant = depends_on(graph, [*loop.carry, *loop.xs])
        self.stacked = dict.fromkeys([*loop.xs, *loop.ys])
        self.room = self.costs.most_fission_growth * sum(var.type.nbytes for var in self.stacked)

    def source(self, var: Var) -> Var:
        while var not in self.stacked and (node := self.producers.get(var)):
            if node.primitive not in _REARRANGEMENTS:
                break
            (var,) = node.inputs
        return var

    def reserve(self, variables: Iterable[Var], most: float) -> bool:
        """Stack these too, if that fits and takes at most `most` bytes a step."""
        sources = dict.fromkeys(self.source(var) for var in variables if var in self.variant)
        extra = sum(var.type.nbytes for var in sources if var not in self.stacked)
        if extra > min(most, self.room):
            return False
        self.room -= extra
        self.stacked |= sources
        return True

    def reserve_for(self, matrix: Var | None, variables: Iterable[Var]) -> bool:
        """Stack these too, if that spares each step a pass over a large `matrix`, and pays."""
        if matrix is None or matrix.type.size < self.costs.smallest_fission_matrix:
            return False
        return self.reserve(variables, self.costs.fission_stack_per_matrix * matrix.type.nbytes)

    def sole_variant(self, node: Node) -> Var | None:
        """Return the operand that differs from step to step, if there is only one."""
        varying = [var for var in node.inputs if var in self.variant]
        return varying[0] if len(varying) == 1 else None

    def weights(self, node: Node) -> Var | None:
        """Return the matrix, if `node` is the product of an invariant one with a row."""
        row = self.sole_variant(node) if node.primitive is prim.dot_p else None
        return row and node.inputs[node.inputs[0] is row]


def _for_all_steps(loop: Loop, stacks: Values, wanted: Sequence[Var]) -> list[Array]:
    """Return the stacks of `wanted`, which the consts and the variables of `stacks` determine."""
    part = excerpt(loop.graph, [*loop.consts, *stacks], wanted)
    batched = (False,) * len(loop.consts) + (True,) * len(stacks)
    graph, flags = batch_graph(part, loop.length, batched)
    results = replay(graph, [*loop.consts.values(), *stacks.values()])
    return [ensure_batched(x, flag, loop.length) for x, flag in zip(results, flags, strict=True)]


@rules.on(scan)
def _before_loop(*operands: Array, **params: Any) -> list[Array] | None:
    """Compute first what needs no carry, if it is a y, a product, or long work on a few numbers."""
    plan = _Stacks(loop := Loop(operands, **params))
    width, long = plan.costs.fission_vector_width, plan.costs.smallest_fission_chain
    largest = max((x.type.nbytes for x in plan.stacked), default=0) * plan.costs.most_fission_growth
    # For each value that needs no carry, the longest chain of operations from a row to it.
    chains: dict[Var, float] = dict.fromkeys([*loop.consts, *loop.xs], 0)
    chosen, read = [], list(loop.updates)
    for node in loop.graph.nodes:
        is_plain = len(node.outputs) == 1 and not node.primitive.is_opaque
        if not is_plain or not all(var in chains for var in node.inputs):
            read += node.inputs
        elif (var := node.output) not in plan.variant:
            chains[var] = 0
        elif var.type.nbytes <= largest or node.primitive.kind is Kind.VIEW:
            chains[var] = max(chains[x] for x in node.inputs) + min(cost_per_element(node), long)
            if plan.reserve_for(plan.weights(node), [var]):
                chosen.append(var)
    for var in map(plan.source, read if loop.length >= width else ()):
        is_slow = chains.get(var, 0) >= long and var.type.size < width
        if is_slow and plan.reserve([var], var.type.nbytes):
            chosen.append(var)
    lifted = list(dict.fromkeys([*chosen, *(var for var in loop.ys if var in chains)]))
    if not lifted:
        return None
    stacks = dict(zip(lifted, _for_all_steps(loop, loop.xs, lifted), strict=True))
    rest = [var for var in loop.ys if var not in stacks]
    last, ys = loop.run(loop.carry, loop.xs | stacks, rest)
    return [*last.values(), *((stacks | ys)[var] for var in loop.ys)]


class _Sums(_Stacks):
    """The terms of `carry += term` whose sum over the steps is one product or reduction."""

    def terms(self, carry: Var, update: Var) -> list[tuple[Var, bool]]:
        """Return what each step adds to `carry`, and whether negated, if nothing else reads it."""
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
        """Return whether `total` can give the sum of `var`, and if so stack what it needs."""
        node = self.producers.get(var)
        if node is None or self.uses[var] > 1 or var not in self.variant or not depth:
            return False
        if (inner := self._linear_in(node)) is not None:
            return self.lifts(inner, depth - 1)
        if node.primitive is prim.reduce_sum:
            return self.reserve(node.inputs, 0)
        is_outer = all(self.source(x).type.size < var.type.size for x in node.inputs)
        is_product = node.primitive is prim.dot_p or (node.primitive is prim.mul and is_outer)
        return is_product and self.reserve_for(var, node.inputs)

    def _linear_in(self, node: Node) -> Var | None:
        is_linear = node.primitive.kind is Kind.VIEW or node.primitive in _LINEAR
        return self.sole_variant(node) if is_linear else None

    def total(self, var: Var, stacks: Values) -> Array:
        """Return the sum of `var` over the steps."""
        total = self._total(var, stacks, 1)
        if var.type.dtype.kind != "f" or not self._has_factor(var):
            return total
        # `c * sum(t)` can overflow where `sum(c * t)` does not, but `c * sum(t / steps)` cannot.
        steps = 2 ** self.loop.length.bit_length()
        is_finite = prim.reduce_min(prim.less(prim.abs(total), math.inf), range(total.ndim))
        return branched(
            is_finite, lambda: total, lambda: prim.mul(self._total(var, stacks, 1 / steps), steps)
        )

    def _has_factor(self, var: Var) -> bool:
        """Return whether `var` has an invariant factor, which is applied after the sum."""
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


@rules.on(scan)
def _sums_after_loop(*operands: Array, **params: Any) -> list[Array] | None:
    """Stack the factors of what a carry adds up, as a weight's gradient does, and multiply last."""
    sums = _Sums(loop := Loop(operands, **params))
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


@rules.on(scan)
def _layers_after_loop(*operands: Array, **params: Any) -> list[Array] | None:
    """Compute last the ys that are dense layers, as `tanh(h @ v + b)`, which only they use."""
    plan = _Stacks(loop := Loop(operands, **params))

    def is_layer(var: Var | None) -> bool:
        while var and plan.uses[var] == 1 and (node := plan.producers.get(var)):
            if node.primitive.kind is not Kind.ELEMENTWISE:
                return plan.reserve_for(plan.weights(node), node.inputs)
            var = plan.sole_variant(node)
        return False

    if not (lifted := list(filter(is_layer, loop.ys))):
        return None
    rest = [var for var in plan.stacked if var not in lifted and var not in loop.xs]
    last, ys = loop.run(loop.carry, loop.xs, rest)
    ys |= loop.xs
    ys |= zip(lifted, _for_all_steps(loop, ys, lifted), strict=True)
    return [*last.values(), *(ys[var] for var in loop.ys)]
