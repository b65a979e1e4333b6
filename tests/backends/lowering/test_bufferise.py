"""Which values get a buffer, and how the cost model moves that choice."""

import numpy as np
import pytest

import tracer.numpy as jnp
from tracer import make_ir
from tracer.backends.codegen import maths
from tracer.backends.loop_ir.cost_model import LoopCosts
from tracer.backends.lowering.bufferise import stored_values


def stored(function, **costs):
    graph = make_ir(lambda x: function(jnp.exp(jnp.asarray(x))))(np.ones((8, 8), np.float32))
    found = stored_values(graph.nodes, graph.outputs, LoopCosts(**costs))
    return [graph.producers[var].primitive.name for var in found]


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda y: y * y, []), (lambda y: y @ y, ["exp"]), (lambda y: (y.sum(), y.max()), ["exp"])],
)
def test_a_dear_value_is_stored_only_if_it_is_read_again(function, expected):
    assert stored(function) == expected


def test_a_value_within_the_recompute_cost_is_computed_twice():
    cost = 1 + maths.cost("exp", np.dtype(np.float32))
    assert stored(lambda y: (y.sum(), y.max()), recompute_cost=cost) == []
    assert stored(lambda y: (y.sum(), y.max()), recompute_cost=cost - 1) == ["exp"]
