"""Optimisers against their formulas in NumPy, and what their states promise."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import jit, lax, nn, optim, random, tree, vmap

GRADIENTS = np.random.default_rng(0).normal(size=(6, 5))


def stepper(optimiser):
    def step(params, state, gradients):
        updates, state = optimiser.update(gradients, state, params)
        return optim.apply_updates(params, updates), state

    return step


def descend(optimiser, params, gradients):
    state = optimiser.init(params)
    for gradient in gradients:
        params, state = stepper(optimiser)(params, state, gradient)
    return params


def scanned(optimiser, params, gradients):
    def body(carry, gradient):
        return stepper(optimiser)(*carry, gradient), None

    return lax.scan(body, (params, optimiser.init(params)), gradients)[0][0]


def history(g, decay):
    """The gradients so far, each weighted by its age."""
    return decay ** np.arange(len(g))[::-1] @ g


def adam_direction(g):
    mean, square = history(g, 0.9) * 0.1, history(g * g, 0.999) * 0.001
    return mean / (1 - 0.9 ** len(g)) / (np.sqrt(square / (1 - 0.999 ** len(g))) + 0.01)


# Each optimiser, and its step from the parameters and all the gradients so far.
FORMULAS = {
    "sgd": (optim.sgd(0.1), lambda p, g: 0.1 * g[-1]),
    "decay": (optim.sgd(0.1, decay=0.5), lambda p, g: 0.1 / (0.5 + 0.5 * len(g)) * g[-1]),
    "schedule": (optim.sgd(lambda count: 0.1 * count), lambda p, g: 0.1 * (len(g) - 1) * g[-1]),
    "momentum": (optim.sgd(0.1, 0.9), lambda p, g: 0.1 * history(g, 0.9)),
    "nesterov": (optim.sgd(0.1, 0.9, True), lambda p, g: 0.1 * (g[-1] + 0.9 * history(g, 0.9))),
    "rmsprop": (
        optim.rmsprop(0.1, eps=0.01),
        lambda p, g: 0.1 * g[-1] / np.sqrt(0.1 * history(g * g, 0.9) + 0.01),
    ),
    "rmsprop with eps outside": (
        optim.rmsprop(0.1, eps=0.01, eps_in_sqrt=False),
        lambda p, g: 0.1 * g[-1] / (np.sqrt(0.1 * history(g * g, 0.9)) + 0.01),
    ),
    "adam": (optim.adam(0.1, eps=0.01), lambda p, g: 0.1 * adam_direction(g)),
    "adamw": (
        optim.adamw(0.1, eps=0.01, weight_decay=0.5),
        lambda p, g: 0.1 * (adam_direction(g) + 0.5 * p),
    ),
    "clip": (optim.chain(optim.clip(0.5), optim.sgd(1)), lambda p, g: g[-1].clip(-0.5, 0.5)),
    "norm": (
        optim.chain(optim.clip_by_global_norm(2), optim.sgd(1)),
        lambda p, g: g[-1] * min(1, 2 / np.linalg.norm(g[-1])),
    ),
}


@pytest.mark.parametrize(
    ("run", "dtype", "tolerance"), [(descend, np.float64, 1e-13), (scanned, np.float32, 1e-6)]
)
@pytest.mark.parametrize("name", FORMULAS)
def test_steps_follow_the_formula(name, run, dtype, tolerance):
    optimiser, formula = FORMULAS[name]
    expected = np.ones(5)
    for count in range(len(GRADIENTS)):
        expected = expected - formula(expected, GRADIENTS[: count + 1])
    result = run(optimiser, np.ones(5, dtype), GRADIENTS.astype(dtype))
    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance)


def everything():
    schedule = optim.warmup_cosine_decay_schedule(0.1, 0.2, 2, 9)
    return optim.chain(optim.clip_by_global_norm(1), optim.trace(0.5), optim.adamw(schedule))


@pytest.mark.parametrize("device", [None, pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_step_is_traced_once_whatever_happens_to_the_rate(device):
    optimiser, traces = everything(), []

    def step(params, state):
        traces.append(None)
        return stepper(optimiser)(params, state, params)

    def kinds(value):
        return [(x.type, x.weak, x.device) for x in tree.leaves(value)]

    params = tracer.device_put({"w": np.ones(3, np.float32), "b": 0.5, "c": np.ones(2)}, device)
    state = optimiser.init(params)
    first, expected = kinds((params, state)), step(*step(params, state))[0]
    compiled = jit(step, donate_argnums=(0, 1))
    for _ in range(2):
        params, state = compiled(params, state)
    np.testing.assert_allclose(params["w"], expected["w"], rtol=1e-6)

    state = optim.scale_rate(state, np.float32(0.5))
    assert float(optim.get_rate(state)) == 0.1
    params, state = compiled(params, state)
    assert kinds((params, state)) == first
    assert len(traces) == 3  # Two were the eager steps.


def test_a_scaled_rate_stays_scaled_over_a_schedule():
    optimiser = optim.sgd(optim.linear_schedule(4, 0, 4))
    state, moves = optim.scale_rate(optimiser.init(0.0), 0.5), []
    for _ in range(3):
        rate = optim.get_rate(state)
        update, state = optimiser.update(1.0, state)
        moves.append((float(rate), float(update)))
    assert moves == [(2, -2), (1.5, -1.5), (1, -1)]


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("first", "second", "rate"),
    [
        (optim.sgd(0.1), optim.sgd(0.001), 0.001),
        (optim.sgd(0.0), optim.sgd(0.1), 0.1),
        (optim.sgd(0.1), optim.sgd(0.0), 0.0),
        (optim.sgd(0.1), optim.sgd(0.1, decay=1), 0.05),
        (optim.sgd(0.1), optim.sgd(lambda count: 3.0 * count), 3),
        (optim.sgd(lambda count: 3.0), optim.sgd(0.1), 0.1),
        (optim.adam(0.1, eps=0), optim.adam(0.001, eps=0), 0.001),
    ],
)
def test_the_optimiser_that_is_called_sets_the_rate(first, second, rate, wrap):
    _, state = first.update(1.0, optim.scale_rate(first.init(0.0), 0.5))
    assert float(wrap(second.update)(1.0, state)[0]) == pytest.approx(-0.5 * rate, 1e-12)


def test_hyperparameters_may_be_traced():
    def final(rate, decay):
        schedule = optim.warmup_cosine_decay_schedule(0, rate, 2, 6)
        parts = optim.sgd(rate, decay, decay=decay), optim.adamw(schedule, decay, weight_decay=rate)
        return descend(optim.chain(*parts), np.ones(5, np.float32), np.float32(GRADIENTS[:3]))

    rates, decays = np.array([0.1, 0.2]), np.array([0.5, 0])
    results = vmap(final)(rates, decays)
    assert results.dtype == np.float32
    np.testing.assert_allclose(results, list(map(final, rates, decays)), rtol=1e-6)

    slope = tracer.grad(lambda rate: descend(optim.sgd(rate), 1.0, [2.0, 3.0]))(0.1)
    assert slope == -5


def test_a_state_of_numpy_arrays_widens_nothing():
    optimiser, params = everything(), np.ones(3, np.float32)
    state = tracer.device_get(optimiser.init(params))
    assert optimiser.update(params, state, params)[0].dtype == np.float32


def test_untrained_arrays_are_left_alone():
    params = {"w": np.ones(2), "mean": nn.State(np.full(2, 7.0)), "n": nn.State(np.int32(3))}
    optimiser = everything()
    state = optimiser.init(params)
    assert [x.shape for x in tree.leaves(state) if x.shape] == [(2,)] * 3
    assert float(optim.global_norm(params)) == pytest.approx(2**0.5)

    updates, _ = optimiser.update(params, state, params)
    assert updates["mean"].value.tolist() == [0, 0]
    for given in updates, params:
        new = optim.apply_updates(params, given)
        assert (new["mean"].value.tolist(), new["n"].value) == ([7, 7], 3)
        assert new["w"][0] != 1


def matrices(model):
    return tree.map(lambda p: p.ndim > 1, model)


@pytest.mark.parametrize("mask", [lambda _: matrices, matrices], ids=["function", "tree"])
def test_a_mask_chooses_what_decays(mask):
    model = tree.map(tnp.ones_like, nn.Dense(2, 2, key=random.key(0)))
    optimiser = optim.adamw(0.5, weight_decay=1, mask=mask(model))
    new = descend(optimiser, model, [tree.map(tnp.zeros_like, model)])
    assert (new.weight[0, 0], new.bias[0]) == (0.5, 1)


def test_a_mask_may_be_a_prefix():
    params = {"a": [1.0, 2.0], "b": [3.0]}
    decay = optim.add_decayed_weights(1, {"a": True, "b": False})
    assert decay.update(params, (), params)[0] == {"a": [2, 4], "b": [3]}


def test_adams_first_step_is_the_rate_in_float32():
    update = descend(optim.adam(1, b2=0.99999), np.float32(0), [np.float32(3)])
    assert float(update) == pytest.approx(-1, rel=3e-7)


def test_adam_divides_each_element_once_and_takes_no_power_of_it():
    optimiser, params = optim.adam(0.1), np.ones(7, np.float32)
    graph = tracer.make_ir(optimiser.update)(params, optimiser.init(params))
    lines = [line for line in repr(graph).splitlines() if "f32[7]" in line]
    assert [sum(name in line for line in lines) for name in ("div", "sqrt", "pow")] == [1, 1, 0]


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["eager", "jit"])
def test_clipping_by_norm_holds_over_the_range_of_float32(wrap):
    @wrap
    def clipped(size, limit):
        return optim.clip_by_global_norm(limit).update([3 * size, -4 * size], ())[0]

    for size, limit, expected in [
        (0, 5, 0),
        (1e-30, 5, 1e-30),
        (1e-30, 5e-33, 1e-33),
        (1e20, 5, 1),
        (8e37, 5e-9, 1e-9),
        (8e37, np.inf, 8e37),
        (np.nan, 5, np.nan),
    ]:
        result = clipped(np.float32(size), limit)
        np.testing.assert_allclose(result, [3 * expected, -4 * expected], rtol=1e-6)

    norm = optim.global_norm([np.float32([3e30]), np.float32(4e30)])
    assert (norm.dtype, float(norm)) == (np.float32, pytest.approx(5e30))
    assert optim.global_norm({}) == 0


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (optim.constant_schedule(2), [2, 2, 2, 2, 2]),
        (optim.linear_schedule(1, 3, 2, 1), [1, 1, 2, 3, 3]),
        (optim.exponential_decay(8, 2, 0.25, end_value=1.5), [8, 4, 2, 1.5, 1.5]),
        (optim.exponential_decay(1, 1, 2, end_value=5), [1, 2, 4, 5, 5]),
        (optim.exponential_decay(8, 2, 0.25, 1, staircase=True), [8, 8, 8, 2, 2]),
        (optim.cosine_decay_schedule(8, 3, alpha=0.5), [8, 7, 5, 4, 4]),
        (optim.cosine_decay_schedule(8, 2, exponent=2), [8, 2, 0, 0, 0]),
        (optim.warmup_cosine_decay_schedule(0, 4, 2, 4, 1), [0, 2, 4, 2.5, 1]),
        (optim.warmup_cosine_decay_schedule(0, 4, 0, 2), [4, 2, 0, 0, 0]),
        (optim.piecewise_constant_schedule(8, {3: 0.25, 1: 0.5}), [8, 4, 4, 1, 1]),
        (optim.join_schedules([lambda n: 9, lambda n: 1 << n, abs], [1, 3]), [9, 1, 2, 0, 1]),
    ],
)
def test_schedules(schedule, values):
    np.testing.assert_allclose(schedule(np.arange(5)), values, atol=1e-15)
    assert (schedule(1) * np.float32(1)).dtype == np.float32


def one_step(optimiser, gradients, state=None, params=None):
    return optimiser.update(gradients, state or optimiser.init({"w": np.ones(3)}), params)


ONES = {"w": np.ones(3)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.sgd(-1), ValueError, "`learning_rate` must be finite and at least 0"),
        (lambda: optim.adam(np.nan), ValueError, "`learning_rate` must be finite"),
        (lambda: optim.sgd("0.1"), TypeError, "`learning_rate` must be one number"),
        (lambda: optim.sgd(np.ones(2)), TypeError, "use `vmap`"),
        (lambda: optim.sgd(0.1, 1), ValueError, "`momentum` must be at least 0 and below 1"),
        (lambda: optim.sgd(0.1, True), TypeError, "`momentum` must be one number"),
        (lambda: optim.sgd(0.1, nesterov=True), ValueError, "needs a momentum"),
        (lambda: optim.adam(0.1, b2=1), ValueError, "`b2`"),
        (lambda: optim.clip_by_global_norm(0), ValueError, "`max_norm` must be above 0"),
        (lambda: optim.linear_schedule(1, 0, 0), ValueError, "`transition_steps`"),
        (lambda: optim.warmup_cosine_decay_schedule(0, 1, 5, 5), ValueError, "- warmup_steps"),
        (lambda: optim.join_schedules([abs, abs], []), ValueError, "a boundary between"),
        (lambda: optim.join_schedules([abs] * 3, [2, 1]), ValueError, "rising order"),
        (lambda: optim.join_schedules([0.1, abs], [1]), TypeError, "constant_schedule"),
        (lambda: optim.sgd(lambda _: np.ones(2)).init(ONES), tracer.ShapeError, "one number"),
        (lambda: optim.chain(optim.adam), TypeError, "Call each"),
        (lambda: optim.adam(1).init({"n": 3}), TypeError, r"floats, got i64\[\] at \['n'\]"),
        (lambda: optim.apply_updates(ONES, {"w": 1.0}), tracer.ShapeError, r"at \['w'\]"),
        (lambda: one_step(optim.adam(1), {"v": 1.0}), ValueError, "trees differ"),
        (lambda: one_step(optim.adam(1), ONES, ONES), TypeError, "`init` made"),
        (lambda: one_step(optim.adam(1), ONES, optim.sgd(1).init(ONES)), TypeError, "`init` made"),
        (lambda: one_step(optim.adamw(1), ONES), TypeError, "needs the parameters"),
        (lambda: one_step(optim.adamw(1, mask=0.5), ONES, params=ONES), TypeError, "one bool"),
        (lambda: optim.get_rate(ONES), ValueError, "with a learning rate"),
        (lambda: optim.get_rate([optim.sgd(1).init(ONES)] * 2), ValueError, "got one with 2"),
        (lambda: optim.scale_rate(optim.sgd(1).init(ONES), -1), ValueError, "`factor`"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
