import logging
import threading

import numpy as np
import pytest

import tracer
from tests.checks import assert_close, assert_same
from tracer import disable_jit, grad, jit, lax, vmap

X = np.array([0.5, 1.5, 2.5], np.float32)


def test_a_compiled_function_runs_in_python_on_this_thread_alone():
    seen = []

    @jit(static_argnames="scale")
    def function(x, scale):
        seen.append(repr(x))
        return x.at[0].multiply(scale), 1.0

    expected = function(X, scale=2)
    with pytest.raises(ZeroDivisionError), disable_jit():
        thread = threading.Thread(target=function, args=[X], kwargs={"scale": 2})
        thread.start()
        thread.join()
        assert_same(function(X, scale=2), expected)
        with disable_jit(False):
            function(X, scale=2)
        raise ZeroDivisionError
    function(X, scale=2)
    assert [text[:6] for text in seen] == ["Traced", "Array("]


def flow(x):
    def step(total, row):
        return lax.switch((row > 1) * 1, [np.sin, np.cos], total + row), {"before": total}

    total, rows = lax.scan(step, 0.0, x, reverse=True)
    total = lax.fori_loop(1, 3, lambda i, value: value * i, total)
    total = lax.while_loop(lambda value: abs(value) < 9, lambda value: value * 2, total)
    return lax.cond(total > 0, np.sum, np.prod, lax.map(np.exp, rows["before"]) + total)


@pytest.mark.parametrize(
    ("function", "x"),
    [(flow, X), (grad(flow), X), (vmap(flow), np.stack([X, -X]))],
    ids=["plain", "grad", "vmap"],
)
def test_loops_and_branches_give_what_they_give_compiled(function, x):
    with disable_jit():
        found = jit(function)(x)
    assert_close(found, jit(function)(x), 1e-5)


def test_bodies_see_values_and_only_one_branch_runs():
    seen = []
    with disable_jit():
        lax.fori_loop(0, 2, lambda i, _: seen.append(int(i)), None)
        lax.while_loop(lambda n: n < 4, lambda n: seen.append(int(n)) or n + 1, 2)
        lax.cond(True, lambda: seen.append(4), lambda: seen.append(None))
        assert lax.scan(lambda c, x: (c, x), 0.0, X[:0])[1].shape == (0,)
    assert seen == [0, 1, 2, 3, 4]


@disable_jit()
def test_a_body_is_held_to_the_same_rules():
    with pytest.raises(tracer.ShapeError, match="`carry` goes in as"):
        lax.scan(lambda c, x: (c + X, x), 0.0, X)
    with pytest.raises(TypeError, match="returns a pair"):
        lax.scan(lambda c, x: c, 0.0, X)
    with pytest.raises(TypeError, match="one boolean scalar"):
        lax.while_loop(lambda x: x, lambda x: x, X)


def test_samplers_and_lower_still_compile():
    key = tracer.random.key(0)
    with disable_jit():
        sample = tracer.random.normal(key, (50,))
        assert "scan" in repr(jit(lambda x: lax.map(np.sin, x)).lower(X).graph)
    assert_same(sample, tracer.random.normal(key, (50,)))


def test_the_log_says_why_a_function_is_compiled(caplog):
    rate = 1

    @jit(static_argnums=1)
    def scale(tree, n):
        return tree["w"] * n * rate

    with caplog.at_level(logging.INFO, "tracer"):
        for tree, n in [({"w": X}, 1), ({"w": X}, 1), ({"w": X[:2]}, 1), ({"w": X[:2]}, 2)]:
            scale.lower(tree, n)
        rate = 2
        scale.lower(tree, n)
    places, messages = zip(*[text.split(": ") for text in caplog.messages], strict=True)
    assert all(place.startswith("test_switches.py:") for place in places)
    assert [text.removeprefix("compiling `scale` ") for text in messages] == [
        "for the first time",
        "again, because the shape or dtype of `tree['w']` has changed from f32[3] to f32[2]",
        "again, because the value of the static argument `n` has changed from 1 to 2",
        "again, because `rate`, which it reads from outside, has changed",
    ]
