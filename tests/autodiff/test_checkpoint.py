import functools

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.checks import assert_close, check_derivatives, eager_and_compiled
from tracer import checkpoint, checkpoint_policies, grad, jit, lax, make_ir, value_and_grad, vmap
from tracer.backends.cpu.backend import compile_graph
from tracer.passes.pipeline import simplify

X = np.array([0.3, -1.2, 2.0])

PROGRAMS = {
    "closure": lambda wrap, x: wrap(lambda a, *, by: tnp.sin(a * x) * by)(x, by=x[0]),
    "nested": lambda wrap, x: wrap(lambda a: wrap(tnp.sin)(tnp.exp(a)) * a)(x),
    "jit": lambda wrap, x: jit(wrap(jit(tnp.sin)))(x) * x,
    "vmap": lambda wrap, x: vmap(wrap(lambda a, b: tnp.sin(a * b)), (0, None))(x, x),
    "body of a loop": lambda wrap, x: lax.scan(wrap(lambda c, a: (tnp.sin(c * a), c)), x, x)[1],
    "around a loop": lambda wrap, x: wrap(lax.fori_loop, static_argnums=(0, 1, 2))(
        0, 3, lambda i, a: tnp.sin(a) * x[i], x
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives_are_unchanged(name):
    program = PROGRAMS[name]
    check_derivatives(lambda x: program(checkpoint, x), [X], 2)
    expected = grad(lambda x: program(lambda f, **_: f, x).sum())(X)
    assert_close(jit(grad(lambda x: program(checkpoint, x).sum()))(X), expected, 1e-14)


@eager_and_compiled
def test_a_branch_not_taken_contributes_nothing(run):
    gradient = grad(lambda x: tnp.where(x > 0, checkpoint(tnp.sqrt)(x), 0).sum())
    assert run(gradient)(np.array([-1.0, 4.0])).tolist() == [0, 0.25]


@pytest.mark.parametrize(("prevent_cse", "count"), [(True, 2), (False, 1)])
def test_the_second_computation_is_merged_only_on_request(prevent_cse, count):
    function = checkpoint(tnp.exp, prevent_cse=prevent_cse)
    graph = simplify(make_ir(grad(lambda x: tnp.sin(function(x))))(1.0))
    assert [node.primitive.name for node in graph.nodes].count("exp") == count


def test_it_cuts_the_memory_planned_for_a_deep_chain():
    def planned_bytes(wrap):
        def block(x, weights):
            for _ in range(6):
                x = tnp.tanh(x @ weights)
                x = x - x.mean(0)  # The batch cannot go through the chain a tile at a time.
            return x

        def loss(x, weights):
            for _ in range(6):
                x = wrap(block)(x, weights)
            return (x * x).sum()

        graph = make_ir(grad(loss))(np.ones((4096, 16)), np.ones((16, 16)))
        return compile_graph(graph).arena_bytes

    assert planned_bytes(checkpoint) < planned_bytes(lambda block: block) / 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_derivatives_are_unchanged_by_a_policy(name):
    saving = functools.partial(checkpoint, policy=checkpoint_policies.everything_saveable)
    check_derivatives(lambda x: PROGRAMS[name](saving, x), [X], 2)


@pytest.mark.parametrize(
    ("policy", "recomputed"),
    [("nothing_saveable", 2), ("dots_with_no_batch_dims_saveable", 1), ("dots_saveable", 0)],
)
def test_a_policy_spares_products_their_second_computation(policy, recomputed):
    def block(w, x):
        y = jit(lambda a: tnp.sin(a @ w))(x)
        return tnp.sin(y @ y.mT).sum()

    def products(function):
        graph = simplify(make_ir(jit(value_and_grad(function)))(np.eye(3), np.ones((2, 4, 3))))
        return sum(node.primitive.name == "dot" for node in graph.nodes)

    saving = checkpoint(block, policy=getattr(checkpoint_policies, policy))
    assert products(saving) == products(block) + recomputed
