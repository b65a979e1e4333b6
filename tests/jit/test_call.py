"""Transforms keep a jitted function as a call, whose derived graphs are made once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracer.numpy as tnp
from tracer import grad, jit, jvp, make_ir, vjp, vmap
from tracer.core.graph import check

X = np.array([0.5, 1.5])
TRANSFORMS = {
    "grad": grad,
    "vmap": lambda f: lambda x: vmap(f)(tnp.stack([x, 2 * x])),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x,))[1],
    "second order": lambda f: grad(lambda x: grad(f)(x)[0]),
    "vmap of grad": lambda f: lambda x: vmap(grad(f))(tnp.stack([x, 2 * x])),
}


def function(x):
    return (tnp.sin(x) * x[::-1]).sum()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_call_gives_the_same_values(name):
    assert_allclose(TRANSFORMS[name](jit(function))(X), TRANSFORMS[name](function)(X))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_the_work_stays_in_calls_of_the_same_graphs(name):
    transformed = TRANSFORMS[name](jit(function))
    first, second = (make_ir(transformed)(X) for _ in range(2))
    check(first)
    assert not {"sin", "cos"} & {node.primitive.name for node in first.nodes}
    bodies = [[node.subgraphs for node in graph.nodes] for graph in (first, second)]
    assert any(bodies[0]) and bodies[0] == bodies[1]


def test_a_gradient_does_not_compute_masks_that_nothing_reads():
    graph = make_ir(grad(jit(lambda x: tnp.where(x > 1, x * x, 0).sum())))(X)
    assert graph.nodes[-1].subgraphs[0].output_types == graph.input_types


def test_a_call_that_returns_its_argument_or_one_value_twice():
    repeat = jit(lambda x, y: (x, x * y, x * y, 1.0))
    assert grad(lambda x: sum(repeat(x, 3.0)))(2.0) == 7


def test_residuals_do_not_alias_a_numpy_argument():
    x = X.copy()
    _, pullback = vjp(jit(lambda x: x * x), x)
    x[:] = 0
    assert_allclose(pullback(np.ones(2))[0], 2 * X)
