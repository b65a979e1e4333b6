"""The derivatives of gathers and scatters at their awkward points, and what they cost."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import Compiled
from tests.checks import assert_close, assert_same, check_derivatives, eager_and_compiled
from tracer import grad
from tracer import primitives as prim
from tracer.backends.loop_ir.steps import Branch, all_stages
from tracer.core.tracing import to_array
from tracer.passes.pipeline import simplify

TABLE = np.ones((1000, 8))
IDS = np.array([3, 7, 3])


@eager_and_compiled
@pytest.mark.parametrize("size", [3, 100])
def test_only_the_last_write_gets_a_gradient(run, size):
    def total(v, i):
        return tnp.zeros(size).at[i].set(tnp.sqrt(v), mode="drop").sum()

    gradient = run(grad(total))(np.array([-1.0, 4.0, 16.0, 0.0]), np.array([0, 0, 1, size]))
    assert_same(gradient, np.array([0, 0.25, 0.125, 0]))


def test_overlapping_windows_give_each_element_to_its_last_writer():
    def write(x, updates):
        return [prim.scatter(x, updates, None, [to_array(np.array([2, 0, 1]))], [0])]

    x, updates = np.zeros(5), np.arange(1.0, 7.0).reshape(3, 2)
    assert_same(write(to_array(x), to_array(updates)), np.array([3.0, 5, 6, 2, 0]))
    gradient = grad(lambda u: write(to_array(x), u)[0].sum())(updates)
    assert_same(gradient, np.array([[0.0, 1], [1, 0], [1, 1]]))


@eager_and_compiled
@pytest.mark.parametrize(
    "use",
    [
        lambda y, i: y[i],
        lambda y, i: y[tnp.stack([i, i])].mean(),
        lambda y, i: y.at[i - 1].set(0).sum(),
        lambda y, i: y.at[tnp.stack([i, i - 9])].get(mode="fill", fill_value=0).sum(),
        lambda y, i: y.at[tnp.stack([i - 1, i - 1])].set(1.0).sum(),
    ],
)
def test_an_element_that_is_not_read_contributes_nothing(run, use):
    gradient = run(grad(lambda x, i: use(tnp.sqrt(x), i)))(np.array([-1.0, 4.0]), 1)
    assert_same(gradient, np.array([0, 0.25]))


@pytest.mark.parametrize("factors", [[2, 3, 5], [0, 3, 5], [0, 3, 0], [0, 0, 0]])
@pytest.mark.parametrize("first", [0.0, 1.5])
def test_a_product_with_repeats_and_zeros_has_two_derivatives(first, factors):
    def product(x, v):
        return [tnp.asarray(x).at[[0, 0, 0, 1]].multiply(v)]

    args = [np.array([first, 2.0]), np.array([*factors, 0.0])]
    check_derivatives(product, args, order=2)


@eager_and_compiled
def test_tied_extremes_share_the_gradient(run):
    def total(x, v):
        return x.at[[0, 0, 0, 1]].max(v).sum()

    gradients = run(grad(total, (0, 1)))(np.array([2.0, 5.0]), np.array([2.0, 1.0, 2.0, 4.0]))
    assert_close(gradients, [np.array([1 / 3, 1]), np.array([1 / 3, 0, 1 / 3, 0])], 1e-15)


@eager_and_compiled
def test_formulas_are_stabilised_through_a_gather(run):
    def loss(z, labels):
        p = tnp.exp(z) / tnp.exp(z).sum(1, keepdims=True)
        return -tnp.log(p[tnp.arange(1), labels]).sum()

    results = run(tracer.value_and_grad(loss))(np.array([[1000.0, 0.0]]), np.array([1]))
    assert_same(results, (np.float64(1000), np.array([[1.0, -1.0]])))


def large_steps(function, *args):
    """The simplified operations that make an array as long as the table, checking their result."""
    assert_close(tracer.jit(function)(*args), function(*map(tnp.asarray, args)), 1e-14)
    nodes = simplify(tracer.make_ir(function)(*args)).nodes
    large = [node for node in nodes if any(var.type.size >= len(TABLE) for var in node.outputs)]
    return [node.primitive.name for node in large]


def largest_stage(function, *args, donated=()):
    """The most elements that a loop nest visits if no branch is taken. Copies in place are free."""
    steps = Compiled(function, *args, donated=donated).steps
    stages = all_stages([y for x in steps for y in (x.blocks[0] if type(x) is Branch else [x])])
    return max(x.volume for x in stages if not x.copied or x.copied is not x.writes[0].overwrites)


@pytest.mark.parametrize(
    "step",
    [
        lambda p, g, c: p + g,
        lambda p, g, c: p - c * g,
        lambda p, g, c: g * -c + p,
        lambda p, g, c: p - 0.1 * g / c,
    ],
)
def test_a_step_on_an_embedding_touches_only_its_rows(step):
    def train(table, ids, rate):
        def loss(table):
            return (tnp.tanh(table[ids]) * table[ids + 1]).sum() + table[5, 2] ** 2

        return step(table, grad(loss)(table), rate)

    assert_close(tracer.jit(train)(TABLE, IDS, 0.5), train(tnp.asarray(TABLE), IDS, 0.5), 1e-14)
    assert largest_stage(train, TABLE, IDS, 0.5, donated=[0]) < 100


def test_a_gradient_that_is_needed_whole_is_made_once():
    def train(table, ids):
        gradient = grad(lambda table: table[ids].sum())(table)
        return table - gradient, gradient

    assert large_steps(train, TABLE, IDS).count("scatter") == 1


@pytest.mark.parametrize("key", [lambda i: i[0], lambda i: i, lambda i: tnp.arange(200)])
def test_the_gradient_of_a_few_or_distinct_writes_needs_no_table_of_writers(key):
    def gradient(table, ids):
        def loss(v):
            return (table.at[key(ids)].set(v) * table).sum()

        return grad(loss)(table[key(ids)])

    assert "scatter" not in large_steps(gradient, TABLE, IDS)


def simplified_names(function, *args):
    return [node.primitive.name for node in simplify(tracer.make_ir(function)(*args)).nodes]


def test_a_sum_of_scattered_or_padded_elements_skips_the_zeros():
    def function(table, ids):
        rows = table[ids]
        return tracer.ops.segment_sum(rows, ids, 5000).sum(0), tnp.pad(rows, 99).sum()

    assert_close(tracer.jit(function)(TABLE, IDS), function(tnp.asarray(TABLE), IDS), 1e-14)
    assert largest_stage(function, TABLE, IDS) < 100


def test_an_index_is_checked_once():
    assert simplified_names(lambda x, i: x.at[i].set(x[i]), TABLE, 0).count("check") == 1


def test_a_product_of_zeros_has_every_derivative():
    def product(x):
        return tnp.ones(2).at[np.zeros(3, int)].multiply(x)[0] + 2 * x.prod()

    third = tracer.jacfwd(tracer.hessian(product))(np.zeros(3))
    i, j, k = np.indices((3, 3, 3))
    assert_same(third, 3.0 * ((i != j) & (j != k) & (i != k)))


def test_the_gradient_of_a_product_that_underflows_does_not():
    gradient = grad(lambda v: tnp.ones(1).at[np.zeros(2, int)].multiply(v)[0])
    assert gradient(np.array([1e-200, 1e-200])).tolist() == [1e-200, 1e-200]
