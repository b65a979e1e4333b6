"""Which values get a buffer, and how the cost model moves that choice."""

import numpy as np
import pytest

import tracer.numpy as jnp
from tests.checks import assert_close, on_each_backend
from tracer import jit, make_ir
from tracer.backends.codegen import maths
from tracer.backends.loop_ir.cost_model import LoopCosts
from tracer.backends.lowering.bufferise import jammed_values, stored_values
from tracer.backends.lowering.lower import lower
from tracer.passes.pipeline import simplify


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


def butterflies(x):
    a, b, c, d = (jnp.exp(row) for row in x)
    return jnp.stack([a + b + c + d, a - b + c - d, a + b - c - d, a - b - c + d])


@on_each_backend
def test_parts_that_share_their_arithmetic_are_written_by_one_loop(backend):
    x = np.linspace(-1, 1, 4 * 37).reshape(4, 37)
    expected = butterflies(jnp.asarray(x))
    (stage,) = lower(simplify(make_ir(butterflies)(x)), LoopCosts()).steps
    assert len(stage.stores) == 4
    assert [expr.op for expr in stage.exprs].count("exp") == 4
    in_place = jit(butterflies, donate_argnums=0, backend=backend)
    assert_close(in_place(jnp.asarray(x)), expected, 1e-15)


def test_a_value_that_is_used_elsewhere_too_is_not_jammed():
    graph = make_ir(lambda x: (butterflies(x), jnp.exp(x[0])))(np.ones((4, 8)))
    jammed = jammed_values(graph.nodes, graph.outputs, LoopCosts(fewest_jammed_values=1))
    assert graph.outputs[0] in jammed
    assert graph.outputs[1] not in jammed
