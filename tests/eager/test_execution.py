import traceback

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import primitives as prim
from tracer.core.dtypes import FLOAT64
from tracer.core.graph import Type
from tracer.core.tracing import Trace, build_graph, replay
from tracer.eager import execution


@pytest.fixture
def graph():
    return build_graph(lambda x: [prim.add(x, x), x], [Type((3,), FLOAT64)])


def test_a_graph_is_compiled_once_and_runs_even_under_a_trace(graph):
    x = np.arange(6.0)[::2]
    program = execution.executable(graph)
    with Trace("test"):
        doubled, same = execution.run_compiled(graph, [x])
    assert doubled.tolist() == [0, 4, 8] and same.tolist() == [0, 2, 4]
    assert not np.shares_memory(same, x)
    assert execution.executable(graph) is program


def test_values_of_other_types_are_refused(graph):
    with pytest.raises(TypeError, match=r"\[f64\[3\]\], got \[f64\[4\]\]"):
        execution.run_compiled(graph, [np.ones(4)])


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that have been compiled."""
    graphs, backend = [], execution.backend()
    compile_graph = backend.compile_graph
    monkeypatch.setattr(
        backend, "compile_graph", lambda *args: graphs.append(args[0]) or compile_graph(*args)
    )
    return graphs


@pytest.fixture
def second_run_compiles(monkeypatch):
    monkeypatch.setattr(execution, "_has_earned_compiling", lambda graph, replays: True)


def with_a_view(x, row):
    y = x + row
    view = y.T
    return tnp.exp(y), view


def with_a_result_in_use(x, row):
    y = tnp.sin(x)
    return y, tnp.cos(y) * y, tracer.lax.stop_gradient(z := -x), z * z


FUNCTIONS = [
    with_a_view,
    with_a_result_in_use,
    lambda x, row: (x * 1.0 + 1.0, -(1.0 * x), tnp.ones_like(x) * 2.0 / 0.0, x * -0.0),
    lambda x, row: (tnp.broadcast_to(row, x.shape) * 2.0, x[:, :1] + x, tnp.tanh(x @ x.T) > 0),
    lambda x, row: (tnp.sort(x * 2.0) + 1.0, x.sum() * 3.0, tracer.jit(tnp.sin)(x + 1.0) + x),
    lambda x, row: (tnp.maximum(x + row, 0.0), tnp.minimum(row, x * x), x - tnp.exp(x)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("size", [3, 64])
def test_either_way_gives_the_values_of_a_replay(function, size, second_run_compiles):
    values = np.random.default_rng(0).normal(size=(size, size))
    inputs = [tnp.asarray(values), tnp.asarray(values[0])]
    graph = tracer.make_ir(function)(*inputs)
    first, second = execution.run(graph, inputs), execution.run(graph, inputs)
    for replayed, native, expected in zip(first, second, replay(graph, inputs), strict=True):
        assert replayed.type == native.type == expected.type
        assert type(replayed.value) is type(native.value) is np.ndarray
        assert replayed.value.tobytes() == expected.value.tobytes()
        np.testing.assert_allclose(native, expected, 1e-12, 1e-14)
    np.testing.assert_array_equal(inputs[0], values)


def test_a_gradient_is_compiled_once_its_replays_have_cost_as_much(compiled):
    gradient = tracer.grad(lambda x: tnp.sum(x * x * x - tnp.exp(-x * x)))
    for size in [3] * 20 + list(range(200_000, 200_003)):
        gradient(np.ones(size))
    assert not compiled
    x = tnp.linspace(0, 1, 200_000)
    first, *_, last = (gradient(x)[::999].tolist() for _ in range(100))
    assert len(compiled) == 1
    np.testing.assert_allclose(last, first, 1e-13)


def test_a_view_is_never_worth_compiling(compiled, monkeypatch):
    monkeypatch.setattr(execution, "COMPILE_SECONDS", 0)
    monkeypatch.setattr(execution, "COMPILE_SECONDS_PER_NODE", 0)
    x = tnp.ones((2, 300, 300))
    for _ in range(3):
        assert np.shares_memory(tracer.vmap(tnp.transpose)(x).value, x.value)
    assert not compiled


def test_a_residual_that_is_an_input_is_not_copied(second_run_compiles, graph):
    x = tnp.arange(3.0)
    for _ in range(2):
        same = execution.run(graph, [x])[1]
        assert same is not x and same.value is x.value


@pytest.mark.parametrize("mode", [tracer.disable_jit, tracer.debug_nans])
def test_nothing_is_compiled_while_debugging(mode, compiled, second_run_compiles):
    with mode():
        assert [tracer.grad(lambda x: x * x * x)(2.0) for _ in range(3)] == [12] * 3
    assert not compiled


def test_either_way_fails_alike(compiled, second_run_compiles):
    def picked(x, rows):
        return x[rows].sum()

    faults = set()
    for _ in range(3):
        with pytest.raises(IndexError) as raised:
            tracer.vmap(tracer.grad(picked), (None, 0))(np.ones(3), np.array([1, 7, 5]))
        faults.add((str(raised.value), traceback.extract_tb(raised.tb)[-1][:3]))
    assert len(compiled) == len(faults) == 1
