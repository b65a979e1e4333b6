import numpy as np
import pytest
from numpy.testing import assert_allclose

import tracer
from tracer import grad, jit, make_ir, nn, value_and_grad, vmap
from tracer.core.tracing import replay
from tracer.numpy import exp, log, log1p, ones

INF = np.inf


def softmax(z):
    return exp(z) / exp(z).sum(-1, keepdims=True)


# formula, argument, value, gradient
FORMULAS = [
    (lambda x: log(1 + x), 1e-20, 1e-20, 1),
    (lambda x: log(x + 1), 1e-20, 1e-20, 1),
    (lambda x: log(1 - x), 1e-20, -1e-20, -1),
    (lambda x: exp(x) - 1, 1e-20, 1e-20, 1),
    (lambda x: exp(x) - 1, -40.0, -1, np.exp(-40)),
    (lambda x: -1 + exp(x), 1e-20, 1e-20, 1),
    (lambda x: 1 - exp(x), 1e-20, -1e-20, -1),
    (lambda x: 1 / (1 + exp(-x)), -800.0, 0, 0),
    (lambda x: 1 / (exp(-x) + 1), 40.0, 1, 4.248354255e-18),
    (lambda x: (1 + exp(-x)) ** -1, -800.0, 0, 0),
    (lambda x: x / (1 + exp(-x)), -800.0, 0, 0),
    (lambda x: exp(x) / (1 + exp(x)), 800.0, 1, 0),
    (lambda x: exp(2 * x) / (exp(2 * x) + 1), 800.0, 1, 0),
    (lambda x: 1 - nn.sigmoid(x), 40.0, 4.248354255e-18, -4.248354255e-18),
    (lambda x: -nn.sigmoid(x) + 1, 40.0, 4.248354255e-18, -4.248354255e-18),
    (lambda x: log(nn.sigmoid(x)), -800.0, -800, 1),
    (lambda x: log(1 - 1 / (1 + exp(-x))), 800.0, -800, -1),
    (lambda x: log1p(-nn.sigmoid(x)), 800.0, -800, -1),
    (lambda x: log(1 + exp(x)), 1000.0, 1000, 1),
    (lambda x: log(exp(x) + 1), -50.0, np.exp(-50), np.exp(-50)),
    (lambda x: log1p(exp(x)), 1000.0, 1000, 1),
    (lambda x: log(1 - exp(x)), -1e-20, np.log(1e-20), -1e20),
    (lambda x: log(1 - exp(x)), -50.0, -np.exp(-50), -np.exp(-50)),
    (lambda x: log(exp(x[0]) + exp(x[1])), [1000, 1000], 1000 + np.log(2), [0.5, 0.5]),
    (lambda x: log(1 + exp(x[0]) + exp(x[1])), [1000, 0], 1000, [1, 0]),
    (lambda x: log(exp(x).sum()), [1000, -INF], 1000, [1, 0]),
    (lambda x: softmax(x)[0], [1000, 1000], 0.5, [0.25, -0.25]),
    (lambda x: (exp(x) * (1 / exp(x).sum()))[0], [1000, 1000], 0.5, [0.25, -0.25]),
    (lambda x: -log((exp(x) / exp(x).sum())[1]), [1000, 0], 1000, [1, -1]),
    (lambda x: -log(exp(x[1]) / exp(x).sum()), [1000, 0], 1000, [1, -1]),
    (lambda x: -log(nn.softmax(x)[1]), [1000, 0], 1000, [1, -1]),
    (lambda x: -log(softmax(x[None]).T.reshape(2))[1], [1000, 0], 1000, [1, -1]),
    (lambda x: log(ones((3, 2)) + exp(x)[::-1])[2, 1], [1000, 0], 1000, [1, 0]),
]
IDS = [f"{index}-at-{row[1]}" for index, row in enumerate(FORMULAS)]


@pytest.mark.parametrize(("formula", "x", "value", "gradient"), FORMULAS, ids=IDS)
def test_formula_as_written(formula, x, value, gradient):
    x = np.array(x, float)
    batched = tracer.tree.map(lambda y: y[0], vmap(value_and_grad(formula))(x[None]))
    for found in (value_and_grad(formula)(x), batched):
        assert_allclose(found[0], value, rtol=1e-9)
        assert_allclose(found[1], gradient, rtol=1e-9)


@pytest.mark.parametrize(("formula", "x", "value", "gradient"), FORMULAS, ids=IDS)
def test_a_stable_graph_is_left_alone(formula, x, value, gradient):
    x = np.array(x, float)
    once = make_ir(formula)(x)
    twice = make_ir(lambda x: replay(once, [x]))(x)
    assert str(twice) == str(once)


def traced(function, x):
    return vmap(function)(np.array([x]))[0]


def test_infinite_exponents():
    assert traced(lambda x: log(exp(x).sum()), [-INF, -INF]) == -INF
    assert traced(lambda x: log(exp(x).sum()), [INF, 0.0]) == INF
    assert traced(lambda x: log(exp(x[0]) + exp(x[1])), [-INF, -INF]) == -INF


def test_constants_must_match_exactly():
    assert_allclose(traced(lambda x: log(1.000001 + x), 0.0), np.log(1.000001))
    assert_allclose(traced(lambda x: exp(x) - 1.000001, 0.0), 1 - 1.000001)
    assert_allclose(traced(lambda x: log(np.array([1.0, 2.0]) + x), 0.0), np.log([1, 2]))


def test_only_a_numerator_that_is_the_same_exponential_makes_a_sigmoid():
    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    assert_allclose(traced(lambda x: exp(x).T / (1 + exp(x)), x), np.exp(x).T / (1 + np.exp(x)))


@pytest.mark.parametrize(
    "function",
    [nn.softmax, nn.log_softmax, nn.logsumexp, lambda z: softmax(z - z.max(-1, keepdims=True))],
)
def test_what_is_shifted_already_is_not_shifted_again(function):
    graph = make_ir(function)(np.ones((2, 3)))
    assert [node.primitive.name for node in graph.nodes].count("reduce_max") == 1


def sigmoid(x):
    return 1 / (1 + exp(-x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: log(1 - jit(sigmoid)(x)),
        lambda x: jit(lambda p: log(1 - p))(sigmoid(x)),
        lambda x: jit(lambda p: log(1 - p))(jit(jit(sigmoid))(x)),
        lambda x: -log(jit(lambda e: 1 + e)(exp(x))),
        lambda x: log(jit(softmax)(x * np.array([1.0, 0.0]))[1]),
        lambda x: (lambda p: jit(lambda: log(1 - p))())(sigmoid(x)),
        lambda x: vmap(log)(1 - vmap(sigmoid)(x[None]))[0],
    ],
)
def test_formulas_cross_calls_and_captures(function):
    assert_allclose(value_and_grad(function)(np.array(800.0)), (-800, -1))


def test_a_formula_of_a_capture_is_stable_before_it_is_differentiated():
    def outer(a):
        weight = exp(a)
        return grad(lambda b: log(weight + exp(b)))(1000.0)

    assert_allclose(traced(outer, 1000.0), 0.5)


def test_python_branches_see_the_stable_value():
    assert grad(lambda x: x if log(1 + exp(x)) < 2000 else -x)(1000.0) == 1


def test_the_naive_logistic_loss_is_finite():
    x, y = np.array([[900.0], [-900.0], [900.0]]), np.array([1.0, 0.0, 0.0])

    def loss(w, b):
        p = 1 / (1 + exp(-x @ w - b))
        return (-y * log(p) - (1 - y) * log(1 - p)).sum()

    value, (by_w, by_b) = value_and_grad(loss, (0, 1))(np.ones(1), 0.0)
    assert_allclose([value, by_w[0], by_b], [900, 900, 1])


def test_a_call_that_finishes_a_formula_stays_one_call_of_one_graph():
    finish = jit(lambda e: log(1 + e) * 2)
    graphs = [make_ir(lambda x: finish(exp(x)))(1000.0) for _ in range(2)]
    (first,), (second,) = (graph.nodes for graph in graphs)
    assert first.primitive.name == "call"
    assert first.params["graph"] is second.params["graph"]
    assert value_and_grad(lambda x: finish(exp(x)))(1000.0) == (2000, 2)


def test_the_logarithm_of_a_mean_of_exponentials():
    function = tracer.value_and_grad(lambda x: np.log(np.exp(x).mean(1, keepdims=True)).sum())
    value, gradient = function(np.array([[1000.0, 1000], [-800, -800]]))
    assert value == 200 and (gradient == 0.5).all()
