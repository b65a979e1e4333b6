"""What is masked out contributes nothing, through products, loops and backward functions."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, eager_and_compiled
from tracer import grad, jit, lax, nn, vmap
from tracer.numpy import sqrt, where
from tracer.passes.pipeline import simplify

VALID = np.array([True, False, True, True])
CLEAN = np.arange(12.0).reshape(4, 3) / 10 - 0.4
WEIGHTS = np.array([[0.5, -1, 2], [1.5, 0.25, -0.5], [-2, 1, 0.75]])
LABELS = np.array([0, 2, 1, 1])

dense = tracer.custom_vjp(lambda x, w: x @ w)
dense.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def rows(y, valid=VALID):
    return where(valid[:, None], y, 0).sum()


def network(w, x):
    return tnp.tanh(nn.relu(x @ w + w[0]) @ w) @ w


LOSSES = {
    "rows": lambda w, x: rows(x @ w),
    "columns": lambda w, x: where(~VALID, 0, w @ x.T).sum(),
    "vector": lambda w, x: where(VALID, x @ w[0], 0).sum(),
    "reshaped": lambda w, x: where(VALID.reshape(2, 2, 1), x.reshape(2, 2, 3) @ w, 0).sum(),
    "sliced": lambda w, x: ((x @ w)[2:] ** 2).sum(),
    "gathered": lambda w, x: ((x @ w)[np.array([0, 3, 3])] ** 2).sum(),
    "overwritten": lambda w, x: (tnp.asarray(x @ w).at[np.array([1])].set(0) ** 2).sum(),
    "network": lambda w, x: where(VALID, (network(w, x) ** 2).mean(1), 0).sum(),
    "labels": lambda w, x: where(VALID, nn.log_softmax(x @ w)[np.arange(4), LABELS], 0).sum(),
    "jitted model": lambda w, x: rows(jit(network)(w, x)),
    "jitted loss": lambda w, x: jit(rows)(x @ w, VALID),
    "checkpoint": lambda w, x: rows(tracer.checkpoint(network)(w, x)),
    "vmap": lambda w, x: rows(vmap(network, (None, 0))(w, x)),
    "map": lambda w, x: rows(lax.map(lambda row: tnp.sin(row @ w), x)),
    "carry": lambda w, x: rows(lax.fori_loop(0, 2, lambda _, y: tnp.sin(y @ w), x)),
    "cond": lambda w, x: rows(lax.cond(w[0, 0] > 0, lambda: x @ w, lambda: x * w[0])),
    "custom_vjp": lambda w, x: rows(dense(x, w)),
    "second order": lambda w, x: (grad(lambda w: rows(tnp.sin(x @ w)))(w) ** 2).sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_masked_row_of_missing_data_leaves_the_weights_gradient_alone(name):
    missing = np.where(VALID[:, None], CLEAN, np.nan)
    loss = LOSSES[name]
    steps = 1e-6 * np.eye(9).reshape(9, 3, 3)
    slopes = [float(loss(WEIGHTS + h, CLEAN) - loss(WEIGHTS - h, CLEAN)) / 2e-6 for h in steps]
    assert_close(jit(grad(loss))(WEIGHTS, missing), np.reshape(slopes, (3, 3)), 1e-7)


@eager_and_compiled
def test_a_nan_in_a_row_that_counts_still_shows(run):
    x = np.where(VALID[:, None], [1, np.nan, 1], 1.0)
    assert np.isnan(run(grad(LOSSES["rows"]))(WEIGHTS, x)).all(1).tolist() == [False, True, False]


def test_a_relu_costs_no_pass_over_the_data_and_no_copy_of_the_weights_for_each_example():
    def selected(function):
        graph = simplify(
            tracer.make_ir(function)(np.ones((5, 6)), np.ones((6, 7)), np.ones((9, 5)))
        )
        return {node.output.type.shape for node in graph.nodes if node.primitive.name == "select"}

    gradient = grad(lambda v, w, x: nn.relu(nn.relu(x @ v) @ w).sum(), (0, 1))
    assert selected(gradient) == {(9, 6), (9, 7)}
    assert all(len(shape) == 2 for shape in selected(vmap(gradient, (None, None, 0))))


def custom(function, backward):
    result = tracer.custom_vjp(function)
    result.defvjp(lambda x: (function(x), x), lambda x, g: (backward(x, g),))
    return result


clipped = custom(lambda x: x, lambda x, g: tnp.clip(g, -1, 1))
ROOTS = {
    "custom_vjp": custom(sqrt, lambda x, g: g / (2 * sqrt(x))),
    "jitted bwd": custom(sqrt, jit(lambda x, g: g * x**-0.5 - where(x < 9, g / sqrt(x), 0) / 2)),
    "clipped": lambda x: clipped(sqrt(x)),
    "map": lambda x: lax.map(sqrt, x),
    "before a loop": lambda x: lax.fori_loop(0, 2, lambda _, y: y * 1.0, sqrt(x)),
    "closed over": lambda x: (lambda y: lax.fori_loop(0, 2, lambda _, z: z + y / 2, 0 * y))(
        sqrt(x)
    ),
    "while": lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (1, sqrt(s[1])), (0, x))[1],
}


@pytest.mark.parametrize("name", ROOTS)
def test_masks_pass_through_backward_functions_and_loops(name):
    gradient = grad(lambda x: where(x > 0, ROOTS[name](x), 0).sum())
    assert gradient(np.array([-1.0, 4.0])).tolist() == [0, 0.25]


def test_a_last_carry_that_nothing_uses_may_be_nan():
    gradient = grad(lambda x: lax.scan(lambda c, _: (sqrt(c) - 3, 2 * c), x, length=2)[1].sum())
    assert gradient(4.0) == 2.5


def test_what_a_backward_function_adds_of_its_own_is_not_masked():
    pushed = custom(lambda x: x, lambda x, g: g + x)
    assert grad(lambda x: pushed(x)[0])(np.array([3.0, 4.0])).tolist() == [4, 4]


@eager_and_compiled
@pytest.mark.parametrize("function", [tnp.convolve, lambda a, v: tnp.correlate(a, v[::-1], "full")])
def test_a_nan_that_meets_only_unused_sums_of_a_convolution(run, function):
    signal, kernel = np.array([1, 2, 3, np.nan]), np.array([4, 5, np.nan])
    gradients = run(grad(lambda a, v: function(a, v)[:2].sum(), (0, 1)))(signal, kernel)
    assert [x.tolist() for x in gradients] == [[9, 4, 0, 0], [3, 1, 0]]


COLUMNS = {
    "plain": sqrt,
    "jitted": jit(lambda x: jit(sqrt)(x * 1.0)),
    "moved": lambda x: sqrt(tnp.concatenate([x[:1], tnp.pad(x, 1)[np.array([2])]])),
    "summed": lambda x: sqrt(tnp.stack([x, x]).sum(0) / 2),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_an_infinite_slope_stays_in_its_own_column_of_a_jacobian(name):
    for jacobian in tracer.jacfwd, tracer.jacrev:
        assert jacobian(COLUMNS[name])(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.25]]


def test_an_infinite_curvature_stays_on_the_diagonal_of_a_hessian():
    hessian = jit(tracer.hessian(lambda x: (x**1.5).sum()))
    assert hessian(np.array([0.0, 4.0])).tolist() == [[np.inf, 0], [0, 0.375]]
