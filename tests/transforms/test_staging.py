import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tracer.numpy as tnp
from tracer import ConcretizationError, EscapedTracerError, grad, lax, make_ir, vmap
from tracer import primitives as prim


def test_python_if_under_grad():
    def function(x):
        return x**3 if x > 0 else -x

    assert [grad(function)(2.0), grad(function)(-2.0), grad(grad(function))(2.0)] == [12, -1, 12]


def test_a_python_while_evaluates_each_step_once_while_tracing(monkeypatch):
    products = []
    monkeypatch.setattr(prim.mul, "evaluate", lambda a, b: products.append(a) or a * b)

    def function(x):
        while x < 1.01**1500:
            x = x * 1.01
        assert len(products) == 1500
        return x

    assert float(grad(function)(1.005)) == pytest.approx(1.01**1500)


def test_a_shape_may_be_computed_from_constants():
    graph = make_ir(lambda x: tnp.zeros(tnp.arange(4).sum()) + x)(1.0)
    assert graph.output_types[0].shape == (6,)


def test_a_value_without_a_gradient_may_become_a_float():
    assert grad(lambda x: x * float(lax.stop_gradient(x)) * float(x > 0) * int(x))(2.0) == 4


def test_a_float_of_an_outer_derivatives_variable_is_refused():
    def outer(x):
        return vmap(lambda y: y * float(2 * x))(np.ones(2)).sum()

    with pytest.raises(ConcretizationError, match=r"gradient.*argument `x` of `grad`"):
        grad(outer)(1.0)


def test_a_branch_on_an_unknown_value_names_the_argument():
    def function(scale, params):
        return scale if params["w"].sum() > 0 else -scale

    with pytest.raises(ConcretizationError, match=r"(?s)`params\['w'\]`.*where.*static_argnums"):
        make_ir(function)(1.0, {"w": np.ones(2)})


def test_a_branch_under_grad_names_the_outer_argument_that_hides_its_value():
    with pytest.raises(ConcretizationError, match="argument `rows` of `vmap`"):
        vmap(lambda rows: grad(lambda x: x if x > 0 else -x)(rows))(np.ones(2))


def test_inputs_are_named_after_arguments():
    def function(mode, pair, *rest, scale):
        return pair[0]

    graph = make_ir(function, static_argnums=0)("fast", (1.0, 2.0), 3.0, scale=4.0)
    assert [var.name for var in graph.inputs] == ["pair[0]", "pair[1]", "rest[0]", "scale"]


@pytest.mark.parametrize("use", [tnp.sin, bool, lambda y: grad(lambda x: x * y)(1.0), grad(abs)])
def test_an_escaped_tracer_says_where_it_was_made(use):
    kept = []
    grad(lambda x: kept.append(x * 2) or x)(1.0)
    with pytest.raises(EscapedTracerError, match=r"made at test_staging.py:\d+ under `grad`"):
        use(kept[0])


def test_another_thread_is_not_traced():
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            assert repr(pool.submit(tnp.ones, 1).result()).startswith("Array")
            with pytest.raises(EscapedTracerError):
                pool.submit(tnp.sin, x).result()
        return x

    assert grad(function)(1.0) == 1


def test_a_numpy_array_that_changes_during_tracing_is_read_at_each_use():
    def function(x):
        scale = np.ones(1)
        first = x * scale
        scale[0] = 10
        return (first + x * scale).sum()

    assert grad(function)(1.0) == 11


@pytest.mark.parametrize("enabled", [True, False])
def test_the_cycle_collector_rests_while_tracing_and_is_left_as_it_was(enabled):
    def function(x):
        raise ValueError(gc.isenabled())

    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ValueError, match="False"):
            grad(vmap(function))(np.ones(2))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
