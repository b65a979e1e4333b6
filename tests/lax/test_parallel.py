"""Collectives over a named axis, among other transforms. Their row checks each one's values."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tracer import grad, jit, lax, vmap

X = np.arange(1.0, 10).reshape(3, 3) ** 2


@eager_and_compiled
def test_nested_axes_of_one_size_are_told_apart(run):
    def totals(x):
        return (
            lax.psum(x, "i"),
            lax.psum(x, "j"),
            lax.pmax(x, ("i", "j")),
            lax.axis_index(("j", "i")),
        )

    found = run(vmap(vmap(totals, axis_name="j"), axis_name="i"))(X)
    ones, order = np.ones((3, 3)), np.arange(9, dtype=np.int32).reshape(3, 3).T
    assert_same(found, (X.sum(0) * ones, X.sum(1)[:, None] * ones, 81 * ones, order))


@eager_and_compiled
def test_a_total_is_shared_and_counts_what_is_not_mapped(run):
    def totals(x, y):
        return lax.psum(x > 4, "i"), lax.psum(y, "i"), tnp.zeros(lax.psum(1, "i"))

    found = run(vmap(totals, (0, None), None, "i"))(X[:, 0], X[0])
    assert_same(found, (np.int32(2), 3 * X[0], np.zeros(3)))


def test_a_jitted_function_is_traced_for_each_size_of_the_axis():
    share = vmap(lambda x: inner(x), axis_name="i")
    inner = jit(lambda x: x / lax.axis_size("i"))
    assert [share(np.ones(size))[0] for size in (2, 4, 2)] == [0.5, 0.25, 0.5]


@eager_and_compiled
def test_a_gradient_inside_the_map_is_that_of_all_the_examples_losses(run):
    def loss(x):
        centred = lax.scan(
            lambda y, _: (y - jit(lax.pmean, static_argnums=1)(tnp.sin(y), "i"), None), x, length=2
        )[0]
        return tracer.checkpoint(lambda y: (y * lax.psum(y, "i")).sum())(centred)

    inside = run(vmap(grad(loss), axis_name="i"))(X / 9)
    assert_close(inside, grad(lambda x: vmap(loss, axis_name="i")(x).sum())(X / 9), 1e-14)


def test_a_custom_rule_may_hold_a_collective():
    shared = tracer.custom_vjp(lambda x: x)
    shared.defvjp(lambda x: (x, None), lambda _, g: (lax.pmean(g, "i"),))
    gradient = grad(lambda x: (vmap(shared, axis_name="i")(x) * X[0]).sum())(X[0])
    assert_close(gradient, np.full(3, X[0].mean()), 1e-15)


@eager_and_compiled
def test_examples_that_go_different_ways_cannot_meet(run):
    def total(x, is_summed):
        return lax.cond(is_summed, lambda: lax.psum(x, "i"), lambda: x)

    assert_same(run(vmap(total, (0, None), axis_name="i"))(X[0], True), np.full(3, 14.0))
    with pytest.raises(ValueError, match="go different ways"):
        run(vmap(total, axis_name="i"))(X[0], X[0] > 2)
    other = vmap(lambda x: vmap(total, (None, 0))(x, np.array([True, False])), axis_name="i")
    assert_same(run(other)(X[0]), np.stack([np.full(3, 14.0), X[0]], 1))


def test_misuse_is_explained():
    with pytest.raises(NameError, match=r"named axes \['i'\], got 'j'"):
        vmap(lambda x: lax.psum(x, "j"), axis_name="i")(X)
    with pytest.raises(ValueError, match="distinct"):
        vmap(lambda x: lax.ppermute(x, "i", [(0, 1), (2, 1)]), axis_name="i")(X)
    with pytest.raises(tracer.ShapeError, match="a multiple of 3"):
        vmap(lambda x: lax.psum_scatter(x[:2], "i", tiled=True), axis_name="i")(X)
