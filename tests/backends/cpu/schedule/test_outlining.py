"""Very long blocks, tested by the size of their code."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.backends.programs import assert_compiled_matches_eager, normal
from tracer import lax
from tracer.backends.codegen.host import current_target
from tracer.backends.cpu.codegen.program import ProgramWriter
from tracer.backends.cpu.cost_model import CostModel, using_model
from tracer.backends.cpu.pipeline import plan


@pytest.fixture(autouse=True)
def _short_functions():
    with using_model(CostModel(longest_function=40, outlined_function=20)):
        yield


def unrolled(steps):
    def loss(w, xs):
        state, scale = xs[0], w[0, 0]
        for step in range(1, steps):
            scale = tnp.sin(scale + 0.1 * step)
            state = tnp.tanh(w @ state * scale + xs[step])
        return (state * state).sum()

    return tracer.grad(loss), normal(12, 12), normal(steps, 12)


def functions_of(function, *arguments):
    graph, target = tracer.make_ir(function)(*arguments), current_target()
    return ProgramWriter(plan(graph, (), target), target).module.functions


def test_the_turns_of_an_unrolled_loop_share_their_code_and_are_outlined():
    functions = functions_of(*unrolled(60))
    calls = [
        sum(x.op == "call" for x in f.body) for name, f in functions.items() if "outlined" in name
    ]
    assert sum(calls) > 200 and max(calls) == 4
    assert sum(name.startswith("stage") for name in functions) < 40
    assert_compiled_matches_eager(*unrolled(12))


def test_a_long_body_of_a_loop_keeps_its_counter_checks_and_inner_loops():
    def body(x, row):
        for step in range(6):
            x = lax.fori_loop(0, 2, lambda i, x: x * 0.5 + i, x + tnp.sin(row[step]))
            x = x.at[row[6].astype(int)].add(x[step % 3])
        return x, x.sum()

    def function(x, rows):
        return lax.scan(body, x, rows)

    rows = np.random.default_rng(0).uniform(0, 3, (5, 7))
    assert any(name.startswith("outlined") for name in functions_of(function, np.ones(3), rows))
    assert_compiled_matches_eager(function, np.ones(3), rows)
    with pytest.raises(IndexError, match="out of bounds"):
        tracer.jit(function)(np.ones(3), rows + 3)
