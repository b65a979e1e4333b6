"""A workload's floor: the least time that its arithmetic or its traffic takes on this machine.

Both are counted from tracer's simplified graph, and the floor is the longer of the two times, at
the rates of `probes.py`. Every doubt is settled downwards, so that no program that uses the same
algorithm is quicker. Calls, latency and barriers count nothing, so a tiny or a serial workload
stays far above its floor.

Operations, of which a multiply-add is two:

- A product has a multiply-add for each term, except those with the zeros of padding. That of an
  array with itself has half, since it may be symmetric.
- An exponential, a logarithm or the like counts 10 for each element, and a square root 4. Any other
  arithmetic counts 1 for each element that it makes, or reduces away, or scatters.
- Views, gathers, casts, signs, and whatever gives integers or booleans are free.
- A factorisation or a solve has its textbook leading term.
- A `scan` is its body times its trips, and a `cond` its cheapest branch. The trips of a `while` are
  not known, so it counts nothing.

Bytes: each input is read once, and each result written once. A slice or a gather reads only what it
takes, and a scatter into a donated array writes only what it touches. Temporaries are free,
and so are the operands of a `cond` or a `while`, which may go unread.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from tracer import make_ir
from tracer.core.graph import Graph, Node, Var
from tracer.passes.pipeline import simplify
from tracer.primitives import Elementwise, Reduction

from .programs import Function, Training, Work

_VIEWS = {"broadcast", "reshape", "transpose", "slice", "pad", "concatenate", "windows"}
# The additions of `overlap_add` are those of the product before it.
_FREE = _VIEWS | {"constant", "iota", "gather", "swap_rows", "overlap_add", "opaque"}
_FREE |= {"convert", "bitcast", "neg", "abs", "stop_gradient", "while"}
_SIMPLE = {"add", "sub", "mul", "div", "integer_pow", "maximum", "minimum", "select", "copysign"}
_SIMPLE |= {"sign", "floor", "ceil", "round", "trunc", "floor_divide", "remainder"}
_SQUARE_ROOT, _TRANSCENDENTAL = 4, 10
# For each element of the last operand, and each row of the system.
_MATRIX_COSTS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 4 / 3, "eigh": 4 / 3, "svd": 4 / 3}
_MATRIX_COSTS |= {"triangular_solve": 1, "solve": 4 / 3}  # An inverse needs no more.


def work_of(ops: Any, program: Function | Training) -> Work:
    """`ops` is tracer's adaptor, which made the program."""
    if isinstance(program, Function):
        return count(make_ir(program.function)(*program.arguments))
    state = program.parameters, program.initial_velocities()
    graph = make_ir(ops.training_step(program))(*state, *program.data)
    return count(graph, donated=sum(map(len, state)))


def count(graph: Graph, donated: int = 0) -> Work:
    """The first inputs, so many of them, are overwritten by the results."""
    graph = simplify(graph)
    given_up = set(graph.inputs[:donated])
    writes = {var: _changed(graph, var, given_up) for var in {*graph.outputs} - {*graph.inputs}}
    reads = _elements_read(graph, writes)
    read = sum(reads[var] * var.type.dtype.itemsize for var in graph.inputs)
    written = sum(elements * var.type.dtype.itemsize for var, elements in writes.items())
    operations = _operations(graph)
    held = max(read, written) if donated else read + written
    return Work(operations["float32"], operations["float64"], read, written, held)


def _operations(graph: Graph) -> Counter:
    """By the name of their dtype."""
    total: Counter = Counter()
    for node in graph.nodes:
        name = node.primitive.name
        if name in _FREE or not node.outputs:
            continue
        if node.subgraphs:
            body = min(map(_operations, node.subgraphs), key=Counter.total)
            total.update({kind: n * node.params.get("length", 1) for kind, n in body.items()})
        elif (dtype := node.outputs[0].type.dtype).kind == "f":
            total[dtype.name] += _cost(graph, node)
    return total


def _cost(graph: Graph, node: Node) -> float:
    name, size = node.primitive.name, node.outputs[0].type.size
    types = [var.type for var in node.inputs]
    if name == "dot":
        (a, b), (a_labels, b_labels, _) = node.inputs, node.params["labels"]
        axes = dict(zip(a_labels + b_labels, a.type.shape + b.type.shape, strict=True))
        terms = math.prod(axes.values()) * _filled(graph, a) * _filled(graph, b)
        return max(2 * terms - size, 0) / (2 if a is b else 1)
    if name == "convolve":
        missing = sum(math.comb(node.params[end] + 1, 2) for end in ("low", "high"))
        rows, width = math.prod(types[0].shape[:-1]), min(x.shape[-1] for x in types)
        return 2 * (size * width - rows * missing) - size
    if name in _MATRIX_COSTS:
        return _MATRIX_COSTS[name] * types[-1].size * min(types[0].shape[-2:])
    if name == "scatter":
        return types[1].size if node.params["combine"] else 0
    if isinstance(node.primitive, Reduction):
        return max(types[0].size - size, 0)
    if isinstance(node.primitive, Elementwise) and name not in _SIMPLE:
        return size * (_SQUARE_ROOT if name == "sqrt" else _TRANSCENDENTAL)
    return size


def _filled(graph: Graph, var: Var) -> float:
    """The share of the elements that are not padding."""
    node = graph.producers.get(var)
    if node is None or node.primitive.name not in _VIEWS - {"concatenate"}:
        return 1
    source = node.inputs[0]
    share = source.type.size / max(var.type.size, 1) if node.primitive.name == "pad" else 1
    return share * _filled(graph, source)


def _changed(graph: Graph, var: Var, given_up: Collection[Var]) -> int:
    """How many elements are written, if `var` may take the place of any of `given_up`."""
    changed = 0
    while var not in given_up:
        node = graph.producers.get(var)
        name = node and node.primitive.name
        if name == "scatter":
            changed, var = changed + node.inputs[1].type.size, node.inputs[0]
        elif name == "scan" and (place := node.outputs.index(var)) < node.params["carries"]:
            body, source = node.params["graph"], node.params["consts"] + place
            in_a_trip = _changed(body, body.outputs[place], [body.inputs[source]])
            changed, var = changed + node.params["length"] * in_a_trip, node.inputs[source]
        else:
            return var.type.size
    return min(changed, var.type.size)


def _elements_read(graph: Graph, wanted: dict[Var, int]) -> Counter:
    """How many elements of each variable are needed, for so many of each result."""
    reads = Counter(wanted)
    for node in reversed(graph.nodes):
        name, needed = node.primitive.name, sum(reads[var] for var in node.outputs)
        amounts = [var.type.size for var in node.inputs]
        if name in _VIEWS or isinstance(node.primitive, Elementwise):
            amounts = [needed] * len(amounts)
        elif name == "gather":
            amounts[0] = needed
        elif name == "scatter":
            amounts[0] = max(needed - amounts[1], 0)
        elif name == "scan":
            body = node.params["graph"]
            writes = {var: _changed(body, var, body.inputs) for var in body.outputs}
            in_a_trip = _elements_read(body, writes)
            amounts = [node.params["length"] * in_a_trip[var] for var in body.inputs]
        elif node.subgraphs:
            continue
        for var, amount in zip(node.inputs, amounts, strict=True):
            reads[var] = min(reads[var] + amount, var.type.size)
    return reads
