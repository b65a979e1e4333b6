"""Rewrites keep the answer of the code as written, at the ends of the range and at any size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tracer
import tracer.numpy as tnp
from tests.checks import eager_and_compiled
from tracer import grad, jit, lax, nn, optim
from tracer.ops import segment_sum
from tracer.scipy import special

on_each_device = pytest.mark.parametrize(
    "platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
)


def compiled(function, arguments, platform="cpu"):
    return np.asarray(jit(function)(*tracer.device_put(arguments, tracer.devices(platform)[0])))


def eager(function, arguments):
    with np.errstate(all="ignore"):
        return np.asarray(function(*map(tnp.asarray, arguments)))


@pytest.mark.parametrize("size", [8, 200_000])
def test_many_small_updates_of_one_row_move_it(size):
    def step(p, ids):
        return p - 1e-3 * grad(lambda p: (0.05 * p[ids]).mean())(p)

    moved = jit(step)(np.ones(size, "f4"), np.zeros(4096, int)) - 1
    assert_allclose(moved[:2], [-5e-5, 0], 2e-3)


@pytest.mark.parametrize("size", [8, 5000])
def test_a_segment_sum_is_added_to_a_total_once_and_at_add_one_by_one(size):
    total, ones, ids = np.full(size, 2**24, "f4"), np.ones(100, "f4"), np.zeros(100, int)
    assert jit(lambda x, u, i: x + segment_sum(u, i, size))(total, ones, ids)[0] == 2**24 + 100
    assert jit(lambda x, u, i: x.at[i].add(u))(total, ones[:4], ids[:4])[0] == 2**24


def scattered(x, key, updates=1.0, **options):
    return tnp.zeros_like(x).at[key].add(updates, **options)


def windows(x, i):
    return tracer.vmap(lambda start: lax.dynamic_slice(x, (start, 0), (3, 2)))(i)


# Functions of a table that holds 2**24, where a 1 is lost; of ids that repeat; and of a factor.
UPDATES = {
    "scaled": lambda x, i, c: x + c * scattered(x, i),
    "divided": lambda x, i, c: x + scattered(x, i) / (1 / c),
    "one row": lambda x, i, c: x - c * scattered(x, i[0], 2.0),
    "two scatters": lambda x, i, c: x + (scattered(x, i[0]) + c * scattered(x, i[1])),
    "scaled between": lambda x, i, c: x + (c * scattered(x, i)).at[i + 1].add(1.0),
    "rows and elements": lambda x, i, c: x + c * (scattered(x, i) + scattered(x, (i, i % 3))),
    "one place": lambda x, i, c: x + c * scattered(x, (np.zeros(9, int), 0)),
    "cancelling": lambda x, i, c: x + c * scattered(x, i[:2], np.float32([[1e30], [-1e30]])),
    "dropped": lambda x, i, c: x + c * scattered(x, i * 200, mode="drop"),
    "overlapping": lambda x, i, c: x + c * grad(lambda x: windows(x, i).sum() + x[4, 1])(x),
    "in a loop": lambda x, i, c: lax.fori_loop(0, 2, lambda n, x: x + c * scattered(x, i + n), x),
}


@on_each_device
@pytest.mark.parametrize("name", UPDATES)
def test_a_sparse_update_has_the_bits_of_the_dense_one(name, platform):
    for factor in 1, np.inf:
        arguments = np.full((700, 3), 2**24, "f4"), np.array([3, 3, 5, 3, 3, 0]), np.float32(factor)
        expected = eager(UPDATES[name], arguments)
        assert_array_equal(compiled(UPDATES[name], arguments, platform), expected)


def test_segments_cancel_before_they_are_summed():
    total = jit(lambda u, i: segment_sum(u, i, 5000).sum())
    assert total(np.float32([1e20, 1, -1e20]), np.array([0, 1, 0])) == 1


PRODUCTS = {
    "matrix": lambda a, b: (a[:, None] * b) @ b,
    "three factors": lambda a, b: (a[:, None] * b * b).sum(1),
    "squares": lambda a, b: ((a[:, None] * b) ** 2).sum(),
    "whole factor": lambda a, b: (lambda m: (m * a * m).sum(1))(b[:, None] + b),
}
RANGES = [("f4", 1e-25, 1e20), ("f4", 1e25, 1e-25), ("f8", 1e-200, 1e160), ("f8", 1e200, 1e-170)]


@pytest.mark.parametrize("size", [3, 70])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_sum_of_products_stays_in_range_if_its_terms_do(name, size):
    for dtype, a, b in RANGES:
        arguments = np.full(size, a, dtype), np.full(size, b, dtype)
        assert_allclose(compiled(PRODUCTS[name], arguments), eager(PRODUCTS[name], arguments), 1e-5)


@pytest.mark.parametrize(("dtype", "large"), [("f4", 1e37), ("f8", 1e307)])
def test_a_factor_does_not_leave_a_sum_that_would_overflow_without_it(dtype, large):
    small, rows = np.full(70, 1 / large, dtype), np.full((70, 70), large, dtype)
    assert_allclose(jit(lambda x, v: (x * v).sum())(rows, small), 4900, 1e-5)
    assert_allclose(jit(lambda b, a: (a[:, None] * b).sum(1))(rows[0], small), 70, 1e-5)

    def in_a_loop(c, xs, ys):
        def step(total, row):
            return total + c * (row[0][:, None] * row[1]), None

        return lax.scan(step, tnp.zeros((8, 8), dtype), (xs, ys))[0]

    assert_allclose(jit(in_a_loop)(small[0], rows[:, :8], np.ones((70, 8), dtype)), 70, 1e-5)


def test_deviations_that_cancel_another_term_are_not_summed_apart():
    x = np.repeat(np.float32([2**23, -(2**23)]), 2**15)
    assert jit(lambda x, y: (y + (x - x.mean())).sum())(x, 1 - x) == 2**16


@on_each_device
@pytest.mark.parametrize("size", [4, 100])
def test_a_product_stays_in_range_if_its_running_products_do(size, platform):
    alternating = np.tile(np.float32([2.0**100, 2.0**-100]), size)
    assert compiled(tnp.prod, [alternating], platform) == 1
    for first in 2.0**100, 2.0**-100:
        x = np.float32([first, *[1] * size, 1 / first, 1 / first, *[1] * size, first])
        assert_array_equal(compiled(tnp.cumprod, [x], platform), np.cumprod(x))


def test_the_tangent_of_a_running_product_stays_in_range_too():
    x = np.array([2.0**-600, 2.0**600, 2.0**600, 2.0**-600])
    with np.errstate(over="ignore"):
        assert_array_equal(tracer.jvp(tnp.cumprod, (x,), (x,))[1], np.cumprod(x) * [1, 2, 3, 4])


LOG_SUMS = {
    "logsumexp": nn.logsumexp,
    "written out": lambda x: tnp.log(tnp.exp(x).sum()),
    "mean": lambda x: tnp.log(tnp.exp(x).mean()),
    "weighted": lambda x: special.logsumexp(x, b=np.full(2, 3.0)),
    "signed": lambda x: special.logsumexp(x, return_sign=True)[0],
    "running": lambda x: lax.cumlogsumexp(x)[-1],
}


@eager_and_compiled
@pytest.mark.parametrize("name", LOG_SUMS)
def test_a_log_sum_of_nothing_has_the_slopes_of_logaddexp(name, run):
    def results(x):
        unweighted = grad(lambda x: nn.logsumexp(tnp.stack([LOG_SUMS[name](x), 0.0])))
        return tnp.stack([LOG_SUMS[name](x), *grad(LOG_SUMS[name])(x), *unweighted(x)])

    with np.errstate(divide="ignore"):
        assert run(results)(tnp.full(2, -np.inf)).tolist() == [-np.inf, 0.5, 0.5, 0, 0]


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax])
def test_a_softmax_of_nothing_that_is_left_out_has_no_gradient(function):
    gradient = grad(lambda x: tnp.where(x > -np.inf, function(x), 0).sum())
    assert gradient(np.array([[-np.inf, -np.inf], [0, 0]])).tolist() == [[0, 0], [0, 0]]


def branching(y):
    return lax.fori_loop(0, 2, lambda i, t: lax.cond(i > 0, lambda: t + y[i], lambda: t), 0.0)


LOOPS = {
    "closed over": lambda y: lax.scan(lambda t, i: (t + y[i], None), 0.0, np.arange(1, 2))[0],
    "carried": lambda y: lax.fori_loop(2, 4, lambda i, y: y.at[i].set(y[i - 1]), y)[3],
    "while": lambda y: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + y[c[0]]), (1, 0.0)
    )[1],
    "branch": branching,
}


@pytest.mark.parametrize("size", [5, 1000])
@pytest.mark.parametrize("name", LOOPS)
def test_an_element_that_a_loop_never_reads_has_no_gradient(name, size):
    gradient = jit(grad(lambda x: LOOPS[name](tnp.sqrt(x))))(np.arange(size, dtype=float))
    assert_array_equal(gradient, 0.5 * (np.arange(size) == 1))


def first_step(optimiser):
    return lambda g: -optimiser.update(g, optimiser.init(g), tnp.ones_like(g))[0]


def by_hand(g):
    m, v = 0.1 * g, 0.001 * g**2
    return (m / 0.1) / (tnp.sqrt(v / 0.001) + 1e-8)


# Each is `g / 1e-8` near 0.
STEPS = {
    "adam": first_step(optim.adam(1.0)),
    "adamw": first_step(optim.adamw(1.0)),
    "clipped": first_step(optim.chain(optim.clip_by_global_norm(1.0), optim.adam(1.0))),
    "rmsprop": first_step(optim.rmsprop(1.0, eps_in_sqrt=False)),
    "adam by hand": by_hand,
    "adagrad by hand": lambda g: 1 / ((g * g) ** 0.5 / 0.3 + 1e-8) * g,
    "normalised": lambda g: g * (1e-8 + tnp.sqrt((g * g).sum())) ** -1,
}


@eager_and_compiled
@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_its_true_derivative_where_the_gradient_is_zero(name, run):
    def slopes(g):
        forward = tracer.jvp(STEPS[name], (g,), (tnp.ones_like(g),))[1]
        return tnp.stack([forward, grad(lambda g: STEPS[name](g).sum())(g)])

    assert_allclose(run(slopes)(np.zeros(2)), 1e8, 1e-12)


def test_adam_has_its_derivative_where_the_square_of_the_gradient_underflows():
    assert_allclose(grad(STEPS["adam"])(np.float32(1e-25)), 1e8, 1e-5)


def test_a_root_of_zero_that_moves_the_result_still_shows():
    assert grad(lambda x: tnp.sqrt(x) / (tnp.sqrt(x) + 1))(0.0) == np.inf
    assert grad(lambda x: 1 / (tnp.sqrt(x) + 1))(0.0) == -np.inf
