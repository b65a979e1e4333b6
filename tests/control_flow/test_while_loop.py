import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, eager_and_compiled
from tests.control_flow.flow import (
    check_every_transform,
    count_compilations,
    names,
    samples,
    simplified,
)
from tracer import lax
from tracer.control_flow import while_loop as bisection


def python_while(test, body, value):
    while test(value):
        value = body(value)
    return value


def growing(loop, x, a):
    return loop(lambda c: c[0] < 3, lambda c: (c[0] + 0.5 + a * a, c[1] * tnp.cos(c[0])), (x, a))


def counted(loop, w, h):
    def body(c):
        return {"i": c["i"] + 1, "h": tnp.tanh(w @ c["h"])}

    return loop(lambda c: c["i"] < 4, body, {"i": 0, "h": h})


def with_product(loop, w, h):
    return loop(lambda c: c[0] < 2, lambda c: (c[0] + 0.7, tnp.sin(w @ c[1])), (h[0], h))


def nested(loop, x, a):
    def body(y):
        return y + 0.3 * loop(lambda z: z < 2, lambda z: z + 0.6 + (a * y) ** 2, y / 4)

    return loop(lambda y: y < 1.5, body, x)


PROGRAMS = {
    growing: [(), ()],
    counted: [(2, 2), (2,)],
    with_product: [(2, 2), (2,)],
    nested: [(), ()],
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda f: f.__name__)


@each_program
@eager_and_compiled
def test_a_while_loop_is_pythons(program, run):
    args = samples(PROGRAMS[program])
    expected = program(python_while, *map(tnp.asarray, args))
    assert_close(run(lambda *xs: program(lax.while_loop, *xs))(*args), expected, 1e-13)


@each_program
def test_every_transform(program):
    order = 1 if program is nested else 2
    check_every_transform(lambda *xs: program(lax.while_loop, *xs), PROGRAMS[program], order)


def chain(x, trips):
    return lax.fori_loop(0, trips, lambda i, y: y + tnp.sin(y * x + i) / 50, x)


@pytest.mark.parametrize("checkpoints", [bisection.CHECKPOINTS, 3])
def test_the_gradient_is_that_of_a_scan_for_any_number_of_trips(checkpoints, monkeypatch):
    monkeypatch.setattr(bisection, "CHECKPOINTS", checkpoints)
    gradient = tracer.jit(tracer.grad(chain))
    forward = tracer.jit(lambda x, trips: tracer.jvp(lambda x: chain(x, trips), (x,), (1.0,))[1])
    for trips in [*range(20), 255, 256, 257]:
        assert_close(gradient(0.3, trips), forward(0.3, trips), 1e-12)
    assert_close(gradient(0.3, 100), tracer.grad(chain)(0.3, 100), 1e-12)


def test_a_third_derivative():
    def power(x):
        return lax.while_loop(lambda y: y < 20, lambda y: y * x, 1.0)

    assert tracer.grad(tracer.grad(tracer.grad(power)))(2.0) == 5 * 4 * 3 * 2**2


def test_a_gradient_checks_each_index_once():
    def total(x, n):
        return lax.fori_loop(0, n, lambda i, y: y * x[i], 1.0)

    assert names(simplified(tracer.grad(total), np.ones(3), 2)).count("check") == 1
    with pytest.raises(IndexError, match="Index 3"):
        tracer.jit(tracer.grad(total))(np.ones(3), 4)


@pytest.mark.parametrize("size", [4, 100])
def test_a_lane_that_has_finished_reads_no_further(size):
    def total(x, start):
        return lax.fori_loop(start, size, lambda i, y: y + x[i], 0.0)

    xs, starts = np.ones((3, size)), np.array([0, size, size - 1])
    assert_same(tracer.vmap(total)(xs, starts), np.array([size, 0.0, 1.0]))
    with pytest.raises(IndexError, match=f"Index {-size - 1}"):
        tracer.vmap(total)(xs, np.array([size, -size - 1, 0]))


def test_a_lane_that_has_finished_enters_no_inner_loop():
    def function(n):
        def body(n):
            return n - 1 + lax.while_loop(lambda k: k != 1, lambda k: k - 1, n) - 1

        return lax.while_loop(lambda n: n > 0, body, n)

    assert_same(tracer.vmap(function)(np.array([3, 0, -2])), np.array([0, 0, -2]))


@pytest.mark.parametrize("scale", [lambda x, w: x * w[0], lambda x, w: x @ w], ids=["mul", "dot"])
def test_a_lane_that_has_finished_gives_no_nan(scale):
    def function(w, x):
        return lax.while_loop(lambda y: y[0] > 0, lambda y: scale(tnp.sqrt(y), w) - 2, x).sum()

    w, xs = np.ones((1, 1)), np.array([[1.0], [-1.0], [9.0]])
    found = tracer.grad(lambda *args: tracer.vmap(function, (None, 0))(*args).sum(), (0, 1))(w, xs)
    assert_close(found, (np.array([[3.5]]), np.array([[0.5], [1], [1 / 12]])), 1e-15)


def test_a_batch_of_no_lanes():
    found = tracer.vmap(lambda x: lax.while_loop(lambda y: y < 1, lambda y: y + 1, x))(np.ones(0))
    assert_same(found, np.ones(0))


def test_a_weak_carry_takes_the_dtype_of_the_body():
    assert_same(lax.while_loop(lambda x: x < 2, lambda x: x + np.float32(1.5), 0), np.float32(3))


def test_the_same_loop_is_compiled_once(monkeypatch):
    compilations = count_compilations(monkeypatch)
    found = [int(lax.while_loop(lambda x: x < 77, lambda x: 3 * x, start)) for start in (1, 2, 80)]
    assert (found, len(compilations)) == ([81, 162, 80], 1)


MISUSES = {
    r"one boolean scalar, got bool\[2\]": (lambda x: x < 1, lambda x: x),
    r"one boolean scalar, got f64\[\]": (lambda x: x[0], lambda x: x),
    r"`carry` goes in as f64\[2\] and comes out as f64\[\]": (lambda x: x[0] < 1, lambda x: x[0]),
    "becomes": (lambda x: x[0] < 1, lambda x: (x, x)),
    "needs a function": (True, lambda x: x),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises(TypeError, match=message):
        lax.while_loop(*MISUSES[message], np.ones(2))
