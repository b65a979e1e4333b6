import os
import traceback

import numpy as np
import pytest

import tracer
from tests.checks import on_each_backend
from tests.debug.lines import line_of
from tracer import custom_jvp, grad, jit, lax, vmap
from tracer.core.errors import Location, _frame_at

X = np.ones(3)


def frames(error, function, *args):
    """Those below the call, as "file:line"."""
    with pytest.raises(error) as caught:
        function(*args)
    entries = traceback.extract_tb(caught.tb)[1:]
    return [f"{os.path.basename(entry.filename)}:{entry.lineno}" for entry in entries]


def mismatched(x):
    def step(carry, row):
        return x @ np.ones(4), row

    return lax.scan(step, 0.0, x)[0]


def test_an_error_while_tracing_shows_only_the_user_s_frames(monkeypatch):
    arguments = tracer.ShapeError, jit(vmap(grad(mismatched))), np.ones((2, 3))
    expected = [line_of(mismatched, "scan"), line_of(mismatched, "@")]
    assert frames(*arguments) == expected
    monkeypatch.setenv("TRACER_FULL_TRACEBACKS", "1")
    whole = frames(*arguments)
    assert set(expected) < set(whole) and any(x.startswith("staging.py") for x in whole)


def untraceable(x):
    y = tracer.pure_callback(np.sin, x, x)
    return y.sum()


@custom_jvp
def nonlinear(x):
    return x


@nonlinear.defjvp
def nonlinear_rule(xs, ts):
    return xs[0], np.sin(ts[0])


def test_an_error_from_a_later_transform_ends_at_the_line_that_it_is_about():
    assert frames(TypeError, grad(jit(untraceable)), X) == [line_of(untraceable, "callback")]
    assert frames(TypeError, jit(grad(nonlinear)), 1.0) == [line_of(nonlinear_rule, "sin")]


def pick(x, i):
    return x[i] * 2


def pick_again(x, i):
    return x[i] * 2


@on_each_backend
def test_a_compiled_check_ends_at_its_own_line_though_the_code_is_shared(backend):
    for function in pick, pick_again:
        compiled = jit(function, backend=backend)
        for _ in range(2):  # The second call goes through the dispatcher.
            assert frames(IndexError, compiled, X, 5)[-1] == line_of(function, "x[i]")


def test_equal_loops_outside_jit_keep_their_own_lines():
    x = tracer.numpy.ones(3)
    for function in pick, pick_again:
        found = frames(IndexError, lax.map, lambda i, f=function: f(x, i), np.array([0, 5]))
        assert found == [line_of(function, "x[i]")]


def test_the_traceback_prints_the_line():
    with pytest.raises(IndexError) as caught:
        jit(pick)(X, 5)
    text = "".join(traceback.format_exception(caught.value))
    assert "in pick\n    return x[i] * 2\nIndexError" in text
    assert "return x[i] * 2" in str(caught.getrepr())


def test_a_bug_of_ours_keeps_our_frames(monkeypatch):
    monkeypatch.setattr(tracer.primitives.sin, "jvp", None)
    assert frames(AssertionError, grad(lambda x: np.sin(x)), 1.0)[-1].startswith("jvp.py")


def test_a_made_up_frame_has_lines_for_its_own_instructions_alone():
    code = _frame_at(Location("file.py", 7, "function")).f_code
    spans = list(code.co_lines())
    assert {line for *_, line in spans} == {7} and spans[-1][1] == len(code.co_code)
