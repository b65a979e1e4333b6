"""The least and greatest values that integers can take, which settle many comparisons.

An index that was clipped, or taken modulo a length, then needs no check and no wrapping.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import BOOL
from tracer.core.graph import Node, Var
from tracer.core.primitive import Primitive
from tracer.passes.simplifier import simplifier
from tracer.primitives.literals import VIEWS
from tracer.primitives.reductions import extremes

# Operands are followed this far from a comparison.
_DEPTH = 24
# Each of these is greatest and least at corners of its operands' ranges.
_MONOTONIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
}
_COPYING = frozenset({*VIEWS, "gather", "convert", "bitcast", "reduce_max", "reduce_min"})


class Range(NamedTuple):
    least: float
    greatest: float


_UNKNOWN = Range(-math.inf, math.inf)


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive.name not in ("less", "less_equal") or operands[0].dtype.kind not in "iu":
        return None
    a, b = (_range(simplifier().variable_of(x), _DEPTH) for x in operands)
    compare = operator.lt if primitive.name == "less" else operator.le
    always, ever = compare(a.greatest, b.least), compare(a.least, b.greatest)
    return prim.full(operands[0].shape, always, BOOL) if always == ever else None


def _range(var: Var, depth: int) -> Range:
    trace, dtype = simplifier(), var.type.dtype
    if dtype.kind == "f":
        return _UNKNOWN
    if var not in trace.ranges:
        node, found = trace.producers.get(var), _UNKNOWN
        if node and depth and all(x.type.size for x in (var, *node.inputs)):
            found = _of_result(node, depth - 1)
        least, greatest = map(int, extremes(dtype))
        may_wrap = found.least < least or found.greatest > greatest
        trace.ranges[var] = (least, greatest) if may_wrap else found
    return Range(*trace.ranges[var])


def _of_result(node: Node, depth: int) -> Range:
    def of(variables: Sequence[Var]) -> list[Range]:
        return [_range(var, depth) for var in variables]

    name = node.primitive.name
    if name == "constant":
        return Range(int(node.params["value"].min()), int(node.params["value"].max()))
    if name == "iota":
        return Range(0, node.output.type.size - 1)
    if name in _COPYING:
        return _range(node.inputs[0], depth)
    if name in _MONOTONIC:
        values = list(itertools.starmap(_MONOTONIC[name], itertools.product(*of(node.inputs))))
    elif name in ("select", "concatenate"):
        values = list(itertools.chain(*of(node.inputs[name == "select" :])))
    elif name == "remainder" and (divisor := _range(node.inputs[1], depth)).least > 0:
        values = [0, divisor.greatest - 1]
    elif name == "floor_divide" and _range(node.inputs[1], depth).least > 0:
        values = [a // b for a, b in itertools.product(*of(node.inputs))]
    else:
        return _UNKNOWN
    return Range(min(values), max(values))
