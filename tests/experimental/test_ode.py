"""`odeint`, against equations whose solutions are known."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, eager_and_compiled
from tracer import grad, jit, vmap
from tracer.experimental.ode import odeint

TIMES = np.array([0.25, 0.25, 0.3, 1, 4])


def spring(y0, times, rate):
    def field(y, t, scale):
        return {"x": y["v"], "v": -(rate**2) * y["x"], "clock": scale * t}

    return odeint(field, y0, times, 2, rtol=1e-11, atol=1e-11)


def exact_spring(y0, times, rate):
    cos, sin = (f(rate * (times - times[0])) for f in (tnp.cos, tnp.sin))
    x, v = y0["x"] * cos + y0["v"] / rate * sin, y0["v"] * cos - y0["x"] * rate * sin
    return {"x": x, "v": v, "clock": y0["clock"] + times**2 - times[0] ** 2}


START = {"x": 1.0, "v": -0.5, "clock": 0.0}


@eager_and_compiled
def test_the_solution_is_interpolated_between_steps(run):
    times = np.linspace(0, 9, 400)
    assert_close(run(spring)(START, times, 1.5), exact_spring(START, times, 1.5), 1e-9)


@pytest.mark.slow
def test_gradients_reach_the_start_the_times_and_what_the_field_closes_over():
    def derivatives(solve):
        def loss(*args):
            return sum(tnp.sin(y).sum() for y in tracer.tree.leaves(solve(*args)))

        def with_curvature(rate):
            return grad(loss, (0, 1, 2))(START, TIMES, rate), grad(grad(loss, 2), 2)(
                START, TIMES, rate
            )

        return jit(with_curvature)(1.5)

    assert_close(derivatives(spring), derivatives(exact_spring), 1e-8)


def test_the_gradient_is_right_where_the_solution_is_at_rest():
    slope = grad(lambda y: odeint(lambda y, t: -y, y, np.array([0, 5.0]))[1])(0.0)
    assert slope == pytest.approx(np.exp(-5), rel=1e-5)


def test_each_example_takes_its_own_steps_in_float32():
    rates = np.float32([0.1, 30])
    found = vmap(lambda k: odeint(lambda y, t: -k * y, np.float32(1), TIMES, rtol=1e-6))(rates)
    assert_close(found, np.exp(-rates[:, None] * (TIMES - 0.25)).astype(np.float32), 1e-5)


def test_what_is_not_reached_is_nan():
    solve = jit(
        lambda y, most: odeint(lambda y, t: y * y, y, np.array([0, 0.5, 2, 3]), mxstep=most),
        static_argnums=1,
    )
    assert_close(solve(1.0, np.inf), np.array([1, 2, np.nan, np.nan]), 1e-6)
    assert np.isnan(solve(np.nan, np.inf)).all()
    assert np.isnan(solve(1.0, 2)).tolist() == [False, True, True, True]


def test_the_field_is_not_asked_beyond_the_last_time_and_hmax_finds_a_pulse():
    def field(y, t):
        return tnp.stack([tnp.where(t > 9.000001, np.nan, 0), tnp.exp(-(((t - 5) / 0.05) ** 2))])

    end = odeint(field, np.zeros(2), np.array([0, 9.0]), hmax=0.05)[1]
    assert_close(end, np.array([0, 0.05 * np.sqrt(np.pi)]), 1e-7)


def test_misuse_is_explained():
    with pytest.raises(ValueError, match="do not decrease"):
        odeint(lambda y, t: y, 1.0, TIMES[::-1])
    with pytest.raises(tracer.ShapeError, match="the shapes of `y0`"):
        odeint(lambda y, t: y[:1], np.ones(2), TIMES)
