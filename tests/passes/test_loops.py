"""What loops look like once they are differentiated and simplified."""

from functools import partial

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close
from tests.control_flow.flow import all_nodes, names, nodes_named, samples, simplified
from tracer import lax
from tracer.core.primitive import REGISTRY, Kind


def stacked(loop):
    """The shape of each row that a scan stacks."""
    return [var.type.shape[1:] for var in loop.outputs[loop.params["carries"] :]]


def only_loop(function, *args):
    (loop,) = nodes_named(simplified(function, *args), "scan")
    return loop


def test_what_is_dead_or_never_changes_is_not_carried():
    def function(a, b, unused, xs):
        def step(c, x):
            return (c[0] * c[1] + x[0], c[1], c[2] * unused + x[1]), c[2]

        return lax.scan(step, (a, b, a), (xs, xs + 1))[0][:2]

    loop = only_loop(function, 1.0, 2.0, 3.0, np.ones(4))
    assert [var.name for var in loop.inputs] == ["b", "a", "xs"]
    assert (loop.params["consts"], len(loop.outputs)) == (1, 1)


def test_constants_are_made_inside_and_repeats_are_read_once():
    def function(x, xs):
        half = tnp.full(100, 0.5)
        return lax.scan(lambda c, r: (c * half + r[0] * r[1], (c, c)), x, (xs, xs))

    loop = only_loop(function, np.ones(100), np.ones((4, 100)))
    assert [var.name for var in loop.inputs] == ["x", "xs"]
    assert stacked(loop) == [(100,)]


def test_invariants_leave_every_loop_round_them():
    def function(a):
        def outer(_, x):
            return lax.while_loop(lambda y: y < tnp.sqrt(a), lambda y: y + tnp.exp(a), x) / 2

        return lax.fori_loop(0, 3, outer, a)

    assert not {"exp", "sqrt"} & set(names(only_loop(function, 1.0).params["graph"]))


def test_a_loop_or_a_check_that_might_not_run_is_not_hoisted():
    def function(x, n):
        def body(total):
            return total + x[n] + lax.while_loop(lambda y: y != 0, lambda y: y + 1, x[0])

        return lax.while_loop(lambda total: total < 0, body, 0.0)

    assert tracer.jit(function)(np.ones(2), 5) == 0


def test_invariants_and_rows_are_not_stacked():
    def loss(w, xs):
        scale = tracer.jit(lambda c, w: c * tnp.exp(w))
        return lax.scan(lambda c, x: (tnp.tanh(scale(c, w) * x), None), w, xs)[0].sum()

    forward, backward = nodes_named(
        simplified(tracer.grad(loss), np.ones(100), np.ones((5, 100))), "scan"
    )
    assert stacked(forward) == [(100,), (100,)]  # The carry, and its tanh.
    assert "exp" not in names(forward.params["graph"]) + names(backward.params["graph"])


def test_cheap_values_are_computed_again_and_a_slice_is_stacked_without_its_source():
    def loss(x):
        return lax.fori_loop(0, 5, lambda _, c: (c + 1) * (c - 2) * (3 * c), x).sum()

    def corner(x):
        return lax.fori_loop(0, 5, lambda _, c: c + c[0] ** 2, x).sum()

    forward, _ = nodes_named(simplified(tracer.grad(loss), np.ones(100)), "scan")
    assert stacked(forward) == [(100,)]
    forward, _ = nodes_named(simplified(tracer.grad(corner), np.ones(100)), "scan")
    assert [np.prod(shape) for shape in stacked(forward)] == [1]


def test_forward_mode_stacks_nothing():
    function = tracer.jit(lambda x: lax.fori_loop(0, 9, lambda _, c: tnp.sin(c), x))
    assert stacked(only_loop(lambda x: tracer.jvp(function, (x,), (x,)), 1.0)) == []


def network_loss(scan, weights, xs):
    w, u, v, b = weights

    def cell(h, x):
        h = tnp.tanh(x @ w + h @ u + b)
        return h, h @ v

    return (scan(cell, tnp.zeros_like(xs[0]), xs)[1] ** 2).sum()


def unrolled(f, carry, xs):
    ys = []
    for x in xs:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, tnp.stack(ys)


@pytest.mark.parametrize("row", [(4, 16), (16,)])
def test_only_the_recurrent_product_stays_in_a_loop(row):
    *weights, xs = samples([(16, 16)] * 3 + [(16,), (5, *row)])
    gradient = tracer.grad(lambda *args: network_loss(lax.scan, *args), (0, 1))
    for loop in nodes_named(simplified(gradient, weights, xs), "scan"):
        assert names(loop.params["graph"]).count("dot") == 1
        assert all(var.type.shape != (16, 16) for var in loop.outputs)
    expected = tracer.grad(lambda *args: network_loss(unrolled, *args), (0, 1))(weights, xs)
    assert_close(tracer.jit(gradient)(weights, xs), expected, 1e-12)


def test_an_output_layer_leaves_the_loop_with_its_bias_and_activation():
    def function(scan, u, v, b, xs):
        def cell(h, x):
            h = tnp.tanh(x + h @ u)
            return h, tnp.sin(h @ v + b)

        return scan(cell, xs[0], xs)[1]

    arguments = samples([(16, 16), (16, 24), (24,), (5, 16)])
    body = only_loop(partial(function, lax.scan), *arguments).params["graph"]
    assert (names(body).count("dot"), names(body).count("sin")) == (1, 0)
    expected = function(unrolled, *map(tnp.asarray, arguments))
    assert_close(tracer.jit(partial(function, lax.scan))(*arguments), expected, 1e-12)


def test_the_gradients_of_gates_are_joined():
    def loss(xs):
        return lax.scan(lambda c, x: (tnp.sin(c * x[:4]) + x[4:], None), xs[0, :4], xs)[0].sum()

    _, backward = nodes_named(simplified(tracer.grad(loss), np.ones((3, 8))), "scan")
    found = names(backward.params["graph"])
    assert "concatenate" in found
    assert "pad" not in found


def test_dear_work_on_scalar_rows_is_done_for_all_steps_at_once():
    def function(scan, xs):
        return scan(lambda c, x: (c * (x + 1) + tnp.exp(tnp.sin(x)), c), tnp.zeros(()), xs)

    (xs,) = samples([(20,)])
    body = only_loop(lambda xs: function(lax.scan, xs), xs).params["graph"]
    assert [name for name in names(body) if name != "constant"] == ["add", "mul", "add"]
    assert_close(function(lax.scan, xs), function(unrolled, tnp.asarray(xs)), 1e-14)


def test_a_map_with_large_intermediates_stays_a_loop():
    def function(w, xs):
        return lax.map(lambda x: tnp.tanh(x @ w).sum(), xs)

    graph = simplified(function, np.ones((8, 500)), np.ones((100, 8)))
    assert "dot" in names(nodes_named(graph, "scan")[0].params["graph"])


def from_const(x):
    return lax.fori_loop(1, 9, lambda i, total: total + x[i] * x[i - 1], 0.0)


def from_carry(x):
    return lax.fori_loop(1, 9, lambda i, y: y.at[i].set(y[i - 1] * y[i + 1]), x).sum()


def from_nested(x):
    def row(i, total):
        return lax.fori_loop(0, 3, lambda j, total: total + x[3 * i + j] ** 2, total)

    return lax.fori_loop(0, 3, row, 0.0)


def from_branch(x):
    def step(i, total):
        return lax.cond(total < 2, lambda: total + x[i] ** 2, lambda: total / 2)

    return lax.fori_loop(0, 9, step, 0.0)


def from_while(x):
    return lax.while_loop(lambda c: c[1] < 3, lambda c: (c[0] + 1, c[1] + x[c[0]] ** 2), (0, 0.0))[
        1
    ]


@pytest.mark.parametrize("loss", [from_const, from_carry, from_nested, from_branch, from_while])
@pytest.mark.parametrize("before", [tnp.positive, tnp.sqrt], ids=["plain", "masked"])
def test_the_gradient_of_one_element_a_step_makes_no_pass_over_the_array(loss, before):
    size = 1000
    graph = simplified(tracer.grad(lambda x: loss(before(x))), np.ones(size))
    bodies = [body for node in graph.nodes for body in node.subgraphs]
    inner = [node for body in bodies for node in all_nodes(body) if not node.subgraphs]
    large = [node for node in inner if any(var.type.size >= size for var in node.outputs)]
    assert {node.primitive.name for node in large} == {"scatter"}
    assert all(var.type.size <= size for node in all_nodes(graph) for var in node.outputs)


def test_the_length_of_a_loop_does_not_change_its_graph():
    def primitives(length):
        def loss(x):
            return lax.fori_loop(0, length, lambda i, c: tnp.sin(c) * x + i, x)

        found = names(simplified(tracer.grad(loss), 1.0))
        return [name for name in found if REGISTRY[name].kind is not Kind.VIEW]

    assert primitives(10) == primitives(1_000_000)
