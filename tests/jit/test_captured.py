"""Writes to the NumPy arrays that a function reads from outside, and draws from its generators."""

import functools
import mmap
import random as python_random
import threading

import numpy as np
import pytest
import scipy.stats

import tracer
import tracer.numpy as tnp
from tests.jit.counting import Counted, python_calls
from tracer import grad, jit, lax, nn, optim, train, vmap
from tracer.jit import captured

SMALL, LARGE = (4, 6), (400, 300)


def with_rule(w):
    f = tracer.custom_jvp(lambda x: (x * w).sum())
    f.defjvp(lambda p, t: (f(p[0]), (t[0] * w).sum()))
    return f


IN_PLACE = {
    "whole": lambda w, x: (x * w).sum(),
    "transposed": lambda w, x: (w.T * x).sum(),
    "columns": lambda w, x: (x * w[:, 1:-1]).sum(),
    "every other": lambda w, x: (x * w[:, 1::2].T[:, None]).sum(),
    "flat": lambda w, x: (x * w.reshape(-1)).sum(),
    "returned": lambda w, x: tnp.asarray(w)[2, 3] * x,
    "loop": lambda w, x: lax.scan(lambda c, row: (c + (row * w[2]).sum(), None), x, w)[0],
    "gradient": lambda w, x: grad(lambda x: (x * x * w).sum())(x),
    "batch": lambda w, x: vmap(lambda row: (row * x).sum())(w).sum(),
    "checkpoint": lambda w, x: grad(tracer.checkpoint(lambda x: (x * w).sum()))(x),
    "rule": lambda w, x: grad(grad(lambda x: with_rule(w)(x) ** 2))(x),
}
COMPUTED = {
    "by NumPy": lambda w, x: (x * (2 * w)).sum(),
    "one element": lambda w, x: x * w[2, 3],
    "reversed": lambda w, x: (x * w[::-1]).sum(),
    "by Python": lambda w, x: x * float(tnp.asarray(w).sum()) + (x * w).sum(),
    "mask": lambda w, x: (x * w)[tnp.asarray(w) > 5].sum(),
}


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("use", IN_PLACE | COMPUTED)
def test_a_write_to_one_element_is_seen(use, shape):
    w, function = np.ones(shape), (IN_PLACE | COMPUTED)[use]
    f = jit(lambda x: function(w, x))
    for w[2, 3] in (1, 7, 9):
        assert f(2.0) == pytest.approx(float(function(w, tnp.asarray(2.0))))


def test_an_array_that_is_read_in_place_and_summarised_by_numpy_is_compared_whole():
    w = np.ones(LARGE)
    f = jit(lambda x: (x * w).max() + w.max())
    for w[2, 3] in (1, 7):
        assert f(1.0) == 2 * w[2, 3]


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_read_in_place(order):
    w = np.ones(LARGE, order=order)
    inner = jit(lambda x: (x * w[:, 1:]).sum())
    for f in (inner, jit(lambda x: inner(x)), grad(inner)):
        before = f(1.0)
        w[2, 3] += 1
        assert python_calls(f, 1.0) == [] and f(1.0) == before + 1
        assert f.lower(1.0).memory().constants < 100
    assert grad(lambda x: inner(x))(1.0) == w[:, 1:].sum()


def test_an_index_that_is_written_out_of_range_raises():
    ids = np.zeros(50_000, int)
    f = jit(lambda x: x[ids].sum())
    assert f(np.ones(3)) == 50_000
    ids[77] = 10**9
    with pytest.raises(IndexError):
        f(np.ones(3))


def test_an_array_that_the_function_makes_and_reuses_is_copied():
    outside = np.zeros(LARGE)

    def f(x):
        total = 0
        for scratch in (np.zeros(LARGE), outside):
            for scratch[0, 0] in (1, 2):
                total = total + (x * scratch).sum()
        return total

    assert jit(f)(1.0) == 6


@pytest.mark.parametrize("shape", [SMALL, LARGE])
def test_descent_on_a_captured_array_compiles_at_most_twice(shape):
    w = np.ones(shape)

    def loss(x):
        return (x * w).mean()

    for step in range(5):
        assert jit(loss)(1.0) == 1 - step
        w -= 1
        if step == 1:
            graph = jit(loss).lower(1.0).graph
    assert jit(loss).lower(1.0).graph is graph


def test_an_array_too_large_to_compare_is_sampled(monkeypatch):
    monkeypatch.setattr(captured, "MOST_COMPARED_BYTES", 0)
    w = np.ones((64, 128))[:, ::2]
    f = jit(lambda x: x * w.sum())
    assert f(1.0) == 4096 and python_calls(f, 1.0) == []
    w[32:] = 0
    assert f(1.0) == 2048


def test_an_array_is_not_taken_for_a_temporary_that_had_its_address():
    memory = mmap.mmap(-1, 8 * 100_000)
    table = functools.cache(lambda: np.frombuffer(memory))

    @jit
    def f(x):
        return (x * np.frombuffer(memory)).sum(), (x * table()).sum(), x * table()[:2]

    for total, place in enumerate([5, 6, 7]):
        assert f(1.0)[1] == total
        table()[place] = 1


def test_equal_temporaries_at_one_address_are_one_constant():
    memory = mmap.mmap(-1, 8 * 100_000)
    graph = jit(lambda x: [x * np.frombuffer(memory) for _ in range(3)]).lower(1.0).graph
    assert len({id(x.params["value"]) for x in graph.nodes if "value" in x.params}) == 1


def test_a_strided_array_and_a_new_layout_are_seen():
    column, flat = np.ones((3, 3))[:, 0], np.arange(4.0)
    f, g = jit(lambda: tnp.asarray(column)), jit(lambda: tnp.asarray(flat))
    f(), g()
    column[1] = 5
    flat.resize((2, 2), refcheck=False)
    assert f().tolist() == [1, 5, 1] and g().shape == (2, 2)


@pytest.mark.gpu
def test_a_write_is_seen_on_the_gpu():
    w = np.ones(40_000)
    for f in jit(lambda x: x * w[1:], backend="gpu"), jit(lambda x: x * w):
        f(1.0)
        for w[77] in (2, 3):
            assert np.asarray(f(tracer.device_put(1.0, "gpu"))).max() == w[77]


def fitted(loss):
    model, x = nn.Dense(1, 1, key=tracer.random.key(0)), np.ones((4, 1))
    return train.fit(model, loss, optim.sgd(0.0), x, x, epochs=1, batch_size=4, progress=False)


def test_a_write_between_two_fits_is_seen():
    w = np.full(3, 2.0)

    def loss(outputs, targets):
        return (0 * outputs + w).mean()

    assert fitted(loss).history["loss"] == [2]
    w -= 1
    assert fitted(loss).history["loss"] == [1]


generator, legacy, own = np.random.default_rng(0), np.random.RandomState(0), python_random.Random(0)
DRAWS = {
    "NumPy's": lambda: np.random.rand(),
    "a cached normal": lambda: np.random.randn(),
    "Python's": lambda: python_random.random(),
    "a rare branch": lambda: 1.0 if python_random.random() < 1e-9 else 0.0,
    "through SciPy": lambda: scipy.stats.norm.rvs(),
    "a Generator": lambda: generator.normal(),
    "a RandomState": lambda: legacy.rand(),
    "a Random": lambda: own.random(),
    "an unseeded one": lambda: np.random.default_rng().normal(),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_a_draw_raises_and_names_the_ways_out(draw):
    draw = DRAWS[draw]
    for call in (
        lambda: jit(lambda x: x + draw())(1.0),
        lambda: fitted(lambda outputs, targets: (outputs + draw()).mean()),
    ):
        with pytest.raises(RuntimeError, match=r"(?s)same numbers.*tracer\.random.*argument"):
            call()


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "Philox", "SFC64"])
@pytest.mark.parametrize("draw", [np.random.randn, python_random.gauss])
def test_a_draw_in_a_loop_raises(draw, bits):
    earlier = np.random.get_bit_generator()
    np.random.set_bit_generator(getattr(np.random, bits)(0))
    try:
        for _ in range(3):  # Every other normal comes from a cache, and leaves the bits alone.
            draw()
            with pytest.raises(RuntimeError, match="body of `fori_loop` draws"):
                lax.fori_loop(0, 3, lambda i, x: x + draw(), 0.0)
            draw()
    finally:
        np.random.set_bit_generator(earlier)


def test_a_function_that_is_traced_in_each_call_may_draw():
    slope = grad(lambda x: lax.cond(x > 0, lambda: x * np.random.rand(), lambda: x))
    assert slope(1.0) != slope(1.0)


def test_numbers_that_are_the_same_in_each_call_are_allowed():
    drawn = []

    def reseeded():
        np.random.seed(0)
        return np.random.rand()

    def once():
        if not drawn:
            drawn.append(np.random.rand())
        return drawn[0]

    for draw in (reseeded, once, lambda: np.random.default_rng(0).normal()):
        assert jit(lambda x, draw=draw: x * draw())(1.0) == draw()


def test_a_callback_may_draw():
    like = tracer.ShapeDtypeStruct((), float)
    counted = Counted(lambda x: tracer.pure_callback(lambda x: np.random.rand(), like, x))
    assert jit(counted)(1.0) != jit(counted)(2.0) and counted.traces == 1


def test_another_thread_may_draw_meanwhile():
    stop = threading.Event()

    def load():
        while not stop.wait(1e-4):
            np.random.rand()

    thread = threading.Thread(target=load)
    thread.start()
    try:
        assert jit(lambda x: x + stop.wait(0.02))(1.0) == 1
    finally:
        stop.set()
        thread.join()
