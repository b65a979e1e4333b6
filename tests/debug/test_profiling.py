import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same
from tests.debug.lines import line_of
from tracer import grad, jit, lax
from tracer.debug import instrumentation, profile


@pytest.fixture(autouse=True)
def _one_call(monkeypatch):
    monkeypatch.setattr(instrumentation, "_SECONDS", 0)


def loss(w, xs):
    def cell(h, x):
        product = h @ w
        return np.tanh(product + x), None

    return lax.scan(cell, np.zeros(xs.shape[1:]), xs)[0].sum()


def test_kernels_in_loops_and_chains_are_tied_to_their_lines():
    result = profile(grad(loss), np.eye(64), np.ones((10, 256, 64)))
    products = [x for x in result.kernels if "dot" in x.operations]
    line = line_of(loss, "h @ w")
    assert {line, f"{line} (backward)"} <= {place for x in products for place in x.lines}
    assert all({line, f"{line} (backward)"} & set(x.lines) for x in products)
    inner = [x for x in products if "in repeat" in x.name and "in chain" in x.name]
    assert inner and all(x.runs % 10 == 0 for x in inner)
    assert all(x.name in repr(result) for x in result.kernels)


def test_a_short_loop_is_one_kernel_and_an_idle_branch_is_none():
    def function(x, a):
        x = lax.fori_loop(0, 1000, lambda i, x: np.sin(x), x)
        return lax.cond(x > 0, tnp.linalg.cholesky, np.exp, a)

    runs = {
        name: x.runs for x in profile(function, 1.0, np.eye(9)).kernels for name in x.operations
    }
    assert runs["sin"] == runs["cholesky"] == 1
    assert "exp" not in runs


def test_nothing_is_donated():
    x = tnp.ones(5000)
    profile(jit(lambda x: x + 1, donate_argnums=0), x)
    assert_same(x, np.ones(5000, x.dtype))


def test_what_cannot_be_timed_is_refused():
    with pytest.raises(TypeError, match="not only shapes"):
        profile(np.sin, tracer.ShapeDtypeStruct((3,), float))
    with pytest.raises(NotImplementedError, match="on the CPU"):
        profile(jit(np.sin, backend="gpu"), 1.0)
