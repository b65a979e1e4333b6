import functools

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, assert_same, check_derivatives, eager_and_compiled
from tracer import custom_jvp, custom_vjp, grad, jit, jvp, lax, vmap

X = np.array([0.3, -1.2, 2.0])


def forward_sine(gain=1.0):
    """The sine, with each derivative `gain` times too large. Its body has no derivative."""
    sine = custom_jvp(lambda x: tnp.sin(lax.stop_gradient(x)))
    cosine = custom_jvp(lambda x: tnp.cos(lax.stop_gradient(x)))
    sine.defjvp(lambda xs, ts: (sine(*xs), gain * cosine(*xs) * ts[0]))
    cosine.defjvps(lambda t, result, x: -gain * sine(x) * t)
    return sine


def reverse_sine(gain=1.0):
    sine = custom_vjp(lambda x: tnp.sin(lax.stop_gradient(x)))
    cosine = custom_vjp(lambda x: tnp.cos(lax.stop_gradient(x)))
    sine.defvjp(lambda x: (sine(x), cosine(x)), lambda slope, g: (gain * slope * g,))
    cosine.defvjp(lambda x: (cosine(x), x), lambda x, g: (-gain * sine(x) * g,))
    return sine


either_kind = pytest.mark.parametrize("make_sine", [forward_sine, reverse_sine])

CONTEXTS = {
    "plain": lambda f, x: f(x) * x,
    "jit": lambda f, x: jit(f)(x) * x,
    "vmap": lambda f, x: vmap(lambda a: vmap(lambda b: f(a * b) * f(a))(x))(x),
    "scan": lambda f, x: lax.scan(lambda c, a: (f(c * a), f(c)), x[0], x)[1],
    "cond": lambda f, x: vmap(lambda a: lax.cond(a > 0, f, lambda b: b * f(b), a))(x),
    "while": lambda f, x: lax.while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, f(s[1]) * x), (0, x)
    )[1],
    "checkpoint": lambda f, x: tracer.checkpoint(lambda a: f(f(a)))(x),
}


@either_kind
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_rule_serves_both_modes_to_second_order(make_sine, context):
    function = functools.partial(CONTEXTS[context], make_sine())
    check_derivatives(function, [X], 2)
    expected = grad(lambda x: CONTEXTS[context](tnp.sin, x).sum())(X)
    assert_close(jit(grad(lambda x: function(x).sum()))(X), expected, 1e-14)


@either_kind
@eager_and_compiled
def test_every_order_uses_the_rule_and_what_it_closes_over(make_sine, run):
    def derivatives(gain, x):
        function, found = make_sine(gain), []
        for _ in range(4):
            function = grad(function)
            found.append(function(x))
        return found

    gains = np.array([2.0, 3.0])
    expected = [np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)]
    expected = [gains ** (order + 1) * value for order, value in enumerate(expected)]
    assert_close(run(vmap(derivatives, (0, None)))(gains, 1.0), expected, 1e-14)


@either_kind
def test_a_closure_survives_the_end_of_its_trace(make_sine):
    function = jit(lambda gain, x: make_sine(gain)(x))
    assert_close(grad(grad(grad(function, 1), 1), 1)(2.0, 1.0), -8 * np.cos(1), 1e-14)


@either_kind
def test_differentiating_by_a_capture_raises(make_sine):
    with pytest.raises(TypeError, match="closes over"):
        grad(lambda gain: make_sine(gain)(gain))(2.0)


@eager_and_compiled
def test_custom_jvp_with_trees_integers_keywords_and_fixed_arguments(run):
    @functools.partial(custom_jvp, nondiff_argnums=(0, 2))
    def apply(function, params, gain, count=2):
        return {"y": function(params["x"]) * count, "count": count}

    @apply.defjvp
    def _(function, gain, primals, tangents):
        params, count = primals
        slope = gain * tangents[0]["x"] + tangents[1]
        return apply(function, params, gain, count), {"y": slope, "count": 0}

    def loss(x):
        return apply(tnp.square, {"x": x}, gain=x + 1)["y"]

    x = np.float32(3)
    assert_same(run(tracer.value_and_grad(loss))(x), (np.float32(18), np.float32(4)))
    assert run(grad(grad(loss)))(x) == 0


@eager_and_compiled
def test_custom_vjp_with_none_cotangents_and_any_residuals(run):
    @functools.partial(custom_vjp, nondiff_argnums=(1,))
    def function(params, label, other, count):
        return params["a"] * params["b"], count

    def forward(params, label, other, count):
        y, pull_back = tracer.vjp(lambda a: a * params["b"], params["a"])
        return (y, count), (pull_back, "residual")

    def backward(label, residuals, cotangent):
        assert (label, residuals[1]) == ("label", "residual")
        return {"a": residuals[0](cotangent[0])[0], "b": None}, None, None

    function.defvjp(forward, backward)

    def loss(a, b, c):
        return function({"a": a, "b": b}, "label", [tnp.sqrt(c), c], 1)[0]

    assert_same(run(grad(loss, (0, 1, 2)))(2.0, 3.0, 0.0), (3.0, 0.0, 0.0))
    assert run(grad(loss, 1))(2.0, 3.0, 0.0) == 0


@custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (tnp.clip(g, -1, 1),))


@eager_and_compiled
def test_a_nonlinear_backward_function_applies_to_each_lane(run):
    def loss(x, weights):
        return vmap(lambda shift, weight: clip_gradient(x + shift) * weight)(0 * X, weights).sum()

    assert_close(run(grad(loss))(1.0, X), 0.3, 1e-15)
    with pytest.raises(TypeError, match="`clip_gradient` has no forward-mode derivative"):
        run(lambda x: jvp(clip_gradient, (x,), (x,)))(1.0)


def test_a_zero_tangent_meets_no_infinity_and_masks_pass_through_a_forward_rule():
    power = custom_jvp(lambda x, y: x**y)
    power.defjvps(lambda t, _, x, y: y * x ** (y - 1) * t, lambda t, z, x, y: tnp.log(x) * z * t)
    assert jvp(lambda x: power(x, 2.0), (-3.0,), (1.0,))[1] == -6
    guarded = grad(lambda x: tnp.where(x > 0, power(x, 0.5), 0).sum())
    assert guarded(np.array([-1.0, 4.0])).tolist() == [0, 0.25]


def test_a_rule_may_be_jitted_loop_over_tangents_or_apply_its_own_function_to_them():
    def sums(x):
        return lax.scan(lambda total, a: (total + a, total + a), 0.0, x)[1]

    function = custom_jvp(sums)
    function.defjvp(jit(lambda xs, ts: (function(*xs), 2 * function(*ts))))
    assert grad(lambda x: function(x).sum())(X).tolist() == [6, 4, 2]
    assert grad(lambda x: vmap(function)(x).sum())(np.ones((1, 3))).tolist() == [[6, 4, 2]]


def test_python_may_branch_in_a_function_and_its_rule_under_grad():
    ramp = custom_jvp(lambda x: x if x > 0 else 0 * x)
    ramp.defjvps(lambda t, result, x: (3 * x if x > 0 else x) * t)
    assert [grad(ramp)(2.0), grad(ramp)(-2.0), grad(grad(ramp))(2.0)] == [6, -2, 3]


def test_a_global_that_only_the_rule_reads_is_guarded():
    gain = 2.0
    function = custom_jvp(lambda x: x)
    function.defjvps(lambda t, result, x: gain * t)
    slope = jit(grad(function))
    assert slope(1.0) == 2
    gain = 3.0
    assert slope(1.0) == 3


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (None, AttributeError, "no rule"),
        (lambda xs, ts: ts[0], TypeError, r"pair `\(result, tangent\)`"),
        (lambda xs, ts: (xs[0], ts), TypeError, "tangent with the structure"),
        (lambda xs, ts: (xs[0], ts[0][:2]), tracer.ShapeError, r"must be f64\[3\], got f64\[2\]"),
        (lambda xs, ts: (xs[0].astype("float32"), ts[0]), tracer.DTypeError, "The value that"),
        (lambda xs, ts: (ts[0], xs[0]), TypeError, "depends on the tangents"),
        (lambda xs, ts: (xs[0], ts[0] * ts[0]), TypeError, "`mul` at test_custom.py"),
        (lambda xs, ts: (xs[0], tnp.sin(ts[0])), TypeError, "linear in its tangents"),
    ],
)
def test_a_bad_forward_rule_is_reported_once_it_is_needed(rule, error, message):
    function = custom_jvp(lambda x: x)
    if rule:
        function.defjvp(rule)
    assert_same(jit(function)(X), X)
    with pytest.raises(error, match=message):
        grad(lambda x: function(x).sum())(X)


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda x: x, lambda _, g: (g,), r"pair `\(result, residuals\)`"),
        (lambda x: ([x], None), lambda _, g: (g,), "value with the structure"),
        (lambda x: (x, None), lambda _, g: g, r"return `\(cotangent,\)`"),
        (lambda x: (x, None), lambda _, g: (g, g), "a cotangent or None for each"),
        (lambda x: (x, None), lambda _, g: ([g],), "a cotangent or None for each"),
        (lambda x: (x, None), lambda _, g: (g.sum(),), r"for `x` must be f64\[3\]"),
    ],
)
def test_a_bad_reverse_rule_is_reported(forward, backward, message):
    function = custom_vjp(lambda x: x)
    function.defvjp(forward, backward)
    with pytest.raises(TypeError, match=message):
        grad(lambda x: function(x).sum())(X)


@either_kind
def test_a_result_that_no_lane_changes_needs_no_axis(make_sine):
    sine = make_sine()
    pair = custom_jvp(lambda x, y: (x * y, sine(y)))
    pair.defjvp(lambda xs, ts: jvp(pair.fun, xs, ts))

    def shared(y):
        return vmap(pair, (0, None), (0, None))(X, y)[1]

    assert_close(tracer.value_and_grad(shared)(1.0), (np.sin(1), np.cos(1)), 1e-15)
    with pytest.raises(ValueError, match="depends on a mapped argument"):
        vmap(pair, (0, None), None)(X, 1.0)
