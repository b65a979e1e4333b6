import gc
import traceback
import weakref

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.jit.counting import Counted, python_calls
from tracer import lax
from tracer.eager import interning
from tracer.eager.execution import backend
from tracer.eager.interning import interned


def test_graphs_are_one_only_if_nothing_tells_them_apart():
    def loop(constant, reverse=False):
        return lambda x: lax.scan(lambda c, y: (c * constant + y, c), x[0], x, reverse=reverse)

    functions = [loop(0.0), loop(-0.0), loop(0.0, reverse=True), lambda x: x[0], lambda x: x[1]]
    functions += [lambda x: (x, -x), lambda x: (-x, x)]

    def graphs():
        arguments = np.ones(2), np.ones(3), np.ones(2, np.float32)
        return [interned(tracer.make_ir(f)(x)) for f in functions for x in arguments]

    first = graphs()
    assert graphs() == first
    assert len(set(first)) == len(first)


def test_a_loop_is_not_compiled_for_each_value_of_a_scalar_that_it_closes_over(monkeypatch):
    compiled, compile_graph = [], backend().compile_graph
    monkeypatch.setattr(
        backend(), "compile_graph", lambda *args: compiled.append(args) or compile_graph(*args)
    )

    def advance(time, step):
        return lax.fori_loop(0, 3, lambda i, x: x + time * (i + step), 0.0)

    times = [0.25 + step for step in range(5, 12)] + [-0.0, 5.25]
    assert [advance(t, n) for n, t in enumerate(times, 5)] == [
        t * (3 * n + 3) for n, t in enumerate(times, 5)
    ]
    assert len(compiled) == 2


def test_a_repeated_derivative_traces_its_function_but_is_derived_once():
    counted = Counted(lambda x, data, scale: (scale * tnp.sin(x) * data).sum())
    gradient, x = tracer.grad(counted), np.arange(3.0)
    for scale in (2.0, 3.0, -0.0, np.inf, 2.0):
        data = np.arange(1.0, 4.0) + counted.traces
        np.testing.assert_allclose(gradient(x, data, scale), scale * np.cos(x) * data)
    assert counted.traces == 5
    assert "_jvp_node" not in python_calls(gradient, x, x + 7, 0.25)


def test_a_repeated_derivative_follows_the_branch_that_python_takes():
    gradient = tracer.grad(lambda x: x * x if x > 0 else x * 3.0 if x < -1 else x + 3.0)
    assert [gradient(x) for x in (2.0, -2.0, -0.5, 4.0, -3.0)] == [4, 3, 1, 8, 3]


def test_a_custom_rule_keeps_its_masks_when_its_constants_change():
    clipped = tracer.custom_vjp(lambda x, low, high: x)
    clipped.defvjp(lambda x, *ends: (x, ends), lambda ends, g: (tnp.clip(g, *ends), None, None))
    gradient = tracer.grad(lambda x, limit: clipped(tnp.sqrt(x), -limit, limit)[1])
    for limit in (1.0, 2.0, 1.0):
        assert gradient(np.array([-1.0, 4.0]), limit).tolist() == [0, 0.25]


def test_equal_graphs_fail_at_their_own_lines():
    def first(x, i):
        return x[i]

    def second(x, i):
        return x[i]

    for function in (first, second, first):
        with pytest.raises(IndexError) as raised:
            tracer.vmap(function, (None, 0))(tnp.ones(3), np.array([1, 5]))
        assert traceback.extract_tb(raised.tb)[-1].name == function.__name__


def test_a_repeated_loop_traces_its_body_and_nothing_else():
    def run(length=3, reverse=False):
        return lax.scan(lambda c, _: (c + 1, c), 0, length=length, reverse=reverse)[1].tolist()

    assert [run(), run(4), run(3, True), run()] == [[0, 1, 2], [0, 1, 2, 3], [2, 1, 0], [0, 1, 2]]
    assert "build_graph" not in python_calls(run)


@pytest.mark.parametrize("wrap", [lambda f: f, tracer.checkpoint, tracer.custom_jvp, tracer.jit])
def test_a_recognised_graph_holds_no_large_data(wrap, monkeypatch):
    monkeypatch.setattr(interning, "MOST_BYTES", 100_000)
    data = tnp.asarray(np.arange(20_000.0))
    watcher, function = weakref.ref(data.value), wrap(lambda x, data=data: (x * data).sum())
    tracer.vmap(function)(np.ones(2))
    del data, function
    gc.collect()
    gc.collect()  # The first lets go of what `jit` kept for the function.
    assert watcher() is None


@pytest.mark.parametrize(("wrap", "shape"), [(lambda f: f, ()), (tracer.checkpoint, (1,))])
def test_a_recognised_graph_holds_no_large_data_through_a_small_view(wrap, shape, monkeypatch):
    monkeypatch.setattr(interning, "MOST_BYTES", 100_000)
    data = tnp.asarray(np.arange(20_000.0))
    watcher, view = weakref.ref(data.value), data[3:4].reshape(shape)
    assert tracer.grad(wrap(lambda x, view=view: (x * view).sum()))(1.0) == 3
    del data, view
    gc.collect()
    assert watcher() is None


def test_recognised_graphs_are_bounded_whatever_the_sizes_of_batches(monkeypatch):
    monkeypatch.setattr(interning._recalled, "capacity", 4)
    for size in range(1, 12):
        tracer.vmap(tnp.sin)(np.ones(size))
    graphs = interning._recalled.values()
    assert len(graphs) == 4
    assert all(sum(key[0] == "batch" for key in graph._derived) == 1 for graph in graphs)
