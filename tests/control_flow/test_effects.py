"""Effects and custom rules inside loops and branches."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close
from tracer import debug, lax


def doubling(seen, x):
    debug.callback(lambda value: seen.append(float(value)), x)
    return x * x


def scanned(step, x):
    return lax.fori_loop(0, 2, lambda _, y: step(y), x)


def repeated(step, x):
    return lax.while_loop(lambda y: y < 10, step, x)


def branched(step, x):
    return lax.cond(x < 10, lambda: step(step(x)), lambda: x)


FLOWS = pytest.mark.parametrize("flow", [scanned, repeated, branched])
TRANSFORMS = {
    "grad": tracer.grad,
    "jvp": lambda f: lambda x: tracer.jvp(f, (x,), (x,)),
    "second": lambda f: tracer.grad(tracer.grad(f)),
    "unused": lambda f: tracer.jit(lambda x: (f(x), x)[1]),
    "asked": lambda f: tracer.grad(lambda x: x if f(x) > 0 else -x),
    "formula": lambda f: tracer.jit(lambda x: tnp.log(1 + tracer.jit(lambda y: tnp.exp(f(y)))(x))),
}


@FLOWS
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_an_effect_happens_once(flow, transform):
    seen = []
    TRANSFORMS[transform](lambda x: flow(lambda y: doubling(seen, y), x))(2.0)
    assert seen == [2, 4]


@pytest.mark.parametrize("flow", [repeated, branched])
def test_only_active_lanes_have_effects(flow):
    seen = []
    tracer.vmap(lambda x: flow(lambda y: doubling(seen, y), x))(np.array([2.0, 50.0, 3.0]))
    assert sorted(seen) == [2, 3, 4, 9]


@FLOWS
def test_custom_rules_hold_in_a_body(flow):
    square = tracer.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (g * x,))
    assert tracer.grad(lambda x: flow(square, x))(2.0) == 8
    assert tracer.grad(lambda x: flow(tracer.checkpoint(square), x))(2.0) == 8


@FLOWS
def test_a_custom_rule_may_run_forward_mode_through_a_body(flow):
    def plain(x):
        return flow(lambda y: y * y, x)

    function = tracer.custom_jvp(plain)
    function.defjvp(lambda primals, tangents: tracer.jvp(plain, primals, tangents))
    assert_close([tracer.grad(function)(2.0), tracer.hessian(function)(2.0)], [32.0, 48.0], 0)


@pytest.mark.parametrize("flow", [repeated, branched])
def test_only_active_lanes_run_a_backward_function(flow):
    seen = []
    square = tracer.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, g: (2 * g * doubling(seen, x) / x,))
    total = tracer.grad(lambda x: tracer.vmap(lambda a: flow(square, a))(x).sum())
    assert total(np.array([2.0, 50.0, 3.0])).tolist() == [32, 1, 108]
    assert sorted(seen) == [2, 3, 4, 9]


def test_only_active_lanes_check_the_indices_of_a_backward_function():
    slopes = tnp.arange(5.0)
    function = tracer.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, x), lambda x, g: (g * slopes[x.astype(int)],))
    total = tracer.grad(lambda x: tracer.vmap(lambda a: branched(function, a))(x).sum())
    assert total(np.array([2.0, 50.0])).tolist() == [4, 1]
    with pytest.raises(IndexError, match="7"):
        total(np.array([7.0, 50.0]))


@pytest.mark.parametrize("flow", [repeated, branched])
def test_a_rule_that_runs_forward_mode_through_a_body_may_be_batched_and_transposed(flow):
    def plain(x):
        return flow(tracer.jit(lambda y: y * y), x)

    function = tracer.custom_jvp(plain)
    function.defjvp(lambda primals, tangents: tracer.jvp(plain, primals, tangents))
    total = tracer.grad(lambda x: tracer.vmap(function)(x).sum())
    assert total(np.array([2.0, 50.0])).tolist() == [32, 1]
