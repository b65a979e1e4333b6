import numpy as np
import pytest

import tracer
from tracer import custom_jvp, custom_vjp, lax
from tracer.debug import check_grads

X = np.array([0.3, -1.2, 2.0])


def sine_with(slope):
    function = custom_jvp(lambda x: np.sin(x))
    function.defjvp(lambda xs, ts: (function(xs[0]), slope(xs[0]) * ts[0]))
    return function


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_right_rules_pass_and_wrong_ones_fail(dtype):
    check_grads(sine_with(np.cos), [X.astype(dtype)], 2)
    for mode, name in ("fwd", "jvp"), ("rev", "vjp"):
        with pytest.raises(AssertionError, match=rf"`{name}\(f\)` gives"):
            check_grads(sine_with(lambda x: 1.1 * np.cos(x)), [X.astype(dtype)], 1, [mode])


def test_a_rule_that_is_right_only_to_first_order():
    function = sine_with(lambda x: lax.stop_gradient(np.cos(x)))
    check_grads(function, [X], 1)
    with pytest.raises(AssertionError, match=r"`jvp\(jvp\(f\)\)`"):
        check_grads(function, [X], 2)


def test_tolerances_and_nans():
    check_grads(sine_with(lambda x: 1.001 * np.cos(x)), [X], 1, rtol=0.01)
    with pytest.raises(AssertionError, match="gives nan"):
        check_grads(sine_with(lambda x: x * np.nan), [X], 1)


def test_trees_integers_scalars_and_a_narrower_result():
    def function(p, n, scale):
        return {"y": (p["w"] ** n * scale).astype(np.float32), "place": p["w"].argmax()}

    check_grads(function, ({"w": X}, 2, 0.5), 2)


def test_a_backward_rule():
    function = custom_vjp(lambda x, y: x * y)
    function.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, g: (g * saved[0], g * saved[1]))
    with pytest.raises(AssertionError, match="finite differences give"):
        check_grads(function, (X, 2 * X), 1, modes=["rev"])


@pytest.mark.parametrize(
    ("args", "order", "modes", "error"),
    [
        (X, 1, ["rev"], TypeError),
        ([X], 0, ["rev"], ValueError),
        ([X], 1, "rev", ValueError),
        ([X], 1, [], ValueError),
        ([3], 1, ["rev"], tracer.DTypeError),
    ],
)
def test_a_check_of_nothing_is_refused(args, order, modes, error):
    with pytest.raises(error, match="`check_grads` needs"):
        check_grads(np.sin, args, order, modes)


def test_a_step_of_zero_is_refused():
    with pytest.raises(ValueError, match="positive, finite step"):
        tracer.debug.check_grads(np.sin, (1.0,), 1, eps=0)
