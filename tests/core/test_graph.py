import numpy as np
import pytest

from tracer import primitives as prim
from tracer.core.dtypes import FLOAT32, FLOAT64
from tracer.core.errors import InvalidIRError
from tracer.core.graph import Graph, Node, Type, Var, check, prune
from tracer.core.primitive import REGISTRY
from tracer.core.tracing import build_graph

VECTOR = Type((3,), FLOAT32)
NOWHERE = ("test", 0)


def sine(x, y):
    return Node(prim.sin, (x,), (y,), {}, NOWHERE)


def test_printer_shows_types_operands_and_parameters():
    graph = build_graph(lambda x: [prim.reduce_sum(prim.mul(x, 2), (0,))], [VECTOR])
    assert str(graph).splitlines() == [
        "graph(%0: f32[3]):",
        "  %1: f32[] = constant(value=2.0)",
        "  %2: f32[3] = broadcast(%1, shape=(3,), axes=())",
        "  %3: f32[3] = mul(%0, %2)",
        "  %4: f32[] = reduce_sum(%3, axes=(0,))",
        "  return %4",
    ]
    check(graph)


def test_printer_and_checker_enter_subgraphs():
    x, y, u, v, stray = (Var(VECTOR, name) for name in "xyuvs")
    body = Graph([u], [sine(stray, v)], [v])
    call = Node(REGISTRY["call"], (x,), (y,), {"graph": body, "name": "f"}, NOWHERE)
    graph = Graph([x], [call], [y])
    assert "      v: f32[3] = sin(<undefined>)" in str(graph).splitlines()
    with pytest.raises(InvalidIRError, match="sin uses an undefined variable"):
        check(graph)


def test_checker_finds_each_kind_of_fault():
    x, y, wide = Var(VECTOR), Var(VECTOR), Var(Type((3,), FLOAT64))
    faults = {
        "defined twice": Graph([x], [sine(x, y), sine(x, y)], [y]),
        "undefined variable": Graph([], [sine(x, y)], [y]),
        "output is undefined": Graph([x], [], [y]),
        r"gives \(f32\[3\],\), not \[f64\[3\]\]": Graph([x], [sine(x, wide)], [wide]),
    }
    for message, graph in faults.items():
        with pytest.raises(InvalidIRError, match=message):
            check(graph)


def test_prune_drops_only_dead_nodes():
    x, y, z = (Var(VECTOR) for _ in range(3))
    live = sine(x, y)
    assert prune(Graph([x], [live, sine(y, z)], [y])).nodes == [live]


def test_equal_operations_share_a_node_but_constants_differ_by_bits():
    def function(x):
        constants = [prim.full((), value, np.float32) for value in (0.0, -0.0, np.nan, np.nan)]
        return [prim.sin(x), prim.sin(x), *constants]

    first, second, zero, negative_zero, nan, other_nan = build_graph(function, [VECTOR]).outputs
    assert first is second
    assert zero is not negative_zero
    assert nan is other_nan
