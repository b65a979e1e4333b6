"""Algebraic simplification: identities that hold for every value, signed zeros included.

x + -y    becomes    x - y
x / 8     becomes    x * 0.125
"""

import math
from collections import defaultdict

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.graph import Graph, Node, Var
from tracer.core.tracing import Trace, same
from tracer.passes.simplifier import Expansions
from tracer.primitives.literals import literal
from tracer.primitives.matching import Rules, Term, term, without_views
from tracer.primitives.views import other_axes

rules = Rules()
rules.on(prim.stop_gradient)(lambda x: x)
rules.on(prim.neg)(lambda x: x.operands[0] if x.primitive is prim.neg else None)
rules.on(prim.bitwise_not)(lambda x: x.operands[0] if x.primitive is prim.bitwise_not else None)


@rules.on(prim.add)
def _add(a: Term, b: Term) -> Array | None:
    for x, y in ((a, b), (b, a)):
        match y:
            case Term(prim.neg, [opposite]):
                return prim.sub(x, opposite)
            case Term(number=0) if y.dtype.kind != "f" or math.copysign(1, y.number) < 0:
                return x
    return None


@rules.on(prim.mul)
def _mul(a: Term, b: Term) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if (number := y.number) in (1, -1):
            return x if number == 1 else prim.neg(x)
    return None


@rules.on(prim.div)
def _div(a: Term, b: Term) -> Array | None:
    """Multiply by the reciprocal of a power of two, which is exact."""
    divisor, least = abs(b.number or 0), float(np.finfo(a.dtype).smallest_normal)
    is_exact = math.frexp(divisor)[0] == 0.5 and least <= divisor <= 1 / least
    return prim.mul(a, 1 / b.number) if is_exact else None


@rules.on(prim.abs)
def _abs(x: Term) -> Array | None:
    return prim.abs(*x.operands) if x.primitive is prim.neg and x.dtype.kind != "u" else None


@rules.on(prim.bitwise_and)
def _and(a: Term, b: Term) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if x.dtype == BOOL and y.number is not None:
            return x if y.number else y
    return a if same(a, b) else None


@rules.on(prim.bitwise_or)
def _or(a: Term, b: Term) -> Array | None:
    for x, y in ((a, b), (b, a)):
        if x.dtype == BOOL and (y.number is not None or _holds_if_any(y, x)):
            return x if y.number is False else y
    return a if same(a, b) else None


def _holds_if_any(y: Term, x: Term) -> bool:
    """Return whether `y` is `x.any(axes, keepdims=True)`, as the mask of a mean's gradient is."""
    source, places = without_views(y) if y.primitive is prim.broadcast_p else (y, ())
    match term(source):
        case Term(prim.reduce_max, [reduced], {"axes": axes}):
            return same(reduced, x) and places == other_axes(axes, x.ndim)
    return False


@rules.on(prim.select)
def _select(condition: Term, on_true: Term, on_false: Term) -> Array | None:
    match condition:
        case Term(number=bool(holds)):
            return on_true if holds else on_false
        case Term(prim.bitwise_not, [opposite]):
            return prim.select(opposite, on_false, on_true)
    return None


def logistic_expansions(graph: Graph, trace: Trace) -> Expansions:
    """Return formulas by which the sigmoids and softpluses of `x` and `-x` share `exp(-abs(x))`.

    A logistic loss and its gradient hold four of them. `trace` is the one that made `graph`.
    """
    groups: dict[Var, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.primitive is prim.sigmoid or node.primitive is prim.logaddexp:
            match [x for x in Term(trace, node.output).operands if x.number != 0]:
                case [Term(prim.neg, [x]) | x]:
                    groups[x.variable].append(node)
    shared = [node for group in groups.values() if len(group) > 1 for node in group]
    return {node: _sigmoid if node.primitive is prim.sigmoid else _softplus for node in shared}


def _sigmoid(x: Array) -> Array:
    small = prim.exp(prim.neg(prim.abs(x)))
    return prim.mul(prim.select(prim.less(x, 0), small, 1), prim.div(1, prim.add(1, small)))


def _softplus(a: Array, b: Array) -> Array:
    x = b if literal(a) == 0 else a
    return prim.add(prim.maximum(x, 0), prim.log1p(prim.exp(prim.neg(prim.abs(x)))))
