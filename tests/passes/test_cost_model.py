"""Any positive costs give a correct program."""

import random

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.checks import assert_close
from tests.fuzz.cost_models import random_model
from tracer import grad, lax, make_ir, vmap
from tracer.core.tracing import replay, to_array
from tracer.passes.cost_model import GraphCosts
from tracer.passes.pipeline import simplify

IDS = np.array([3, 3, 0, 5])


def sparse_step(x):
    return x - 0.1 * grad(lambda x: tnp.sin(x[IDS]).sum() + x[1, 2] ** 2 + x[2:4].sum())(x)


def outer_products(x):
    rows = vmap(tnp.outer)(x, tnp.sin(x))
    return (rows**2).sum((1, 2)), (x[:, None, None] * x[:, None] * tnp.cos(x)).sum(-1)


def normalised(x):
    def loss(bias):
        deviations = x + bias - (x + bias).mean(0)
        return tnp.sin(deviations / tnp.sqrt((deviations**2).mean(0))).sum()

    return grad(loss)(x[0])


def stencil(x):
    return x.at[1:-1, 1:-1].add(tnp.roll(x, 1, 0)[2:, 1:-1] + tnp.pad(x, 1, "wrap")[:4, 2:6])


def convolution(x):
    def loss(x):
        kernel = tnp.cos(x).reshape(4, 3, 3)
        return tnp.sin(lax.conv_general_dilated(x[None, :3], kernel, (1,), "VALID")).sum()

    return grad(loss)(x)


def recurrence(x):
    def loss(w):
        def cell(h, row):
            h = tnp.tanh(row @ w.T + h @ w + tnp.exp(row[0]))
            return h, tnp.sin(h @ w)

        return lax.scan(cell, x[0], x)[1].sum()

    return loss(x), grad(loss)(x)


@pytest.mark.parametrize(
    "function", [sparse_step, outer_products, normalised, stencil, convolution, recurrence]
)
def test_random_costs_change_the_graph_and_keep_its_results(function):
    x = to_array(np.random.default_rng(0).normal(size=(6, 6)))
    graph = make_ir(function)(x)
    models = [random_model(GraphCosts(), random.Random(seed)) for seed in range(12)]
    distinct = {repr(found): found for found in (simplify(graph, model) for model in models)}
    assert len(distinct) > 1
    for found in distinct.values():
        assert_close(replay(found, [x]), replay(graph, [x]), 1e-10)
