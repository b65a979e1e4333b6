"""Scatters on several threads, and the checks of their indices."""

import numpy as np
import pytest

import tracer
import tracer.numpy as jnp
from tests.backends.programs import Compiled, assert_compiled_matches_eager, normal
from tracer import grad, jit, lax
from tracer.backends.loop_ir.steps import Branch, Repeat, all_steps

PLACES = np.random.default_rng(0).integers(-90, 90, 40_001)


def checks_in(steps):
    return sum(isinstance(step, Branch) and step.is_check for step in all_steps(steps))


@pytest.mark.parametrize("row", [(), (3,), (20,)])
@pytest.mark.parametrize("how", ["add", "max", "min"])
def test_a_long_scatter_is_shared_out(how, row):
    def function(x, places, updates):
        return getattr(x.at[places], how)(updates)

    arguments = normal(200, *row), PLACES, normal(len(PLACES), *row)
    chains = Compiled(function, *arguments).chains
    assert any(x.chunks > 1 and any(stage.ordered for stage in x.blocks[-1]) for x in chains)
    assert_compiled_matches_eager(function, *arguments)


def test_an_element_that_no_update_meets_keeps_its_sign():
    x = np.full(200, -0.0, np.float32)
    found = jit(lambda x, places: x.at[places].add(1))(x, PLACES)
    np.testing.assert_array_equal(np.signbit(found), ~np.isin(np.arange(200), PLACES % 200))


def test_the_last_update_wins_a_long_set():
    def function(x, places, updates):
        return x.at[places].set(updates)

    assert_compiled_matches_eager(function, normal(200, 3), PLACES, normal(len(PLACES), 3))


def test_forces_along_edges_need_no_array_of_edges():
    forces = grad(lambda x, i, j: jnp.sqrt(((x[i] - x[j]) ** 2).sum(1) + 1).sum())
    arguments = normal(3000, 3), PLACES, PLACES[::-1].copy()
    assert not any(len(PLACES) in x.shape for x in Compiled(forces, *arguments).writer.offsets)
    assert_compiled_matches_eager(forces, *arguments)


def test_the_gradient_of_picked_scores():
    def loss(scores, labels):
        return jnp.take_along_axis(tracer.nn.log_softmax(scores), labels[:, None], 1).sum()

    assert_compiled_matches_eager(grad(loss), normal(9, 300), PLACES[:9])


def repeated_gather(turns):
    return lambda x, places: lax.fori_loop(0, turns, lambda _, x: x[places] + 1, x)


def test_an_index_that_no_turn_changes_is_checked_once():
    x, bad = normal(9), np.full(9, 9)
    steps = Compiled(repeated_gather(5), x, bad).steps
    assert (checks_in(steps), checks_in([x for x in steps if isinstance(x, Repeat)])) == (1, 0)
    with pytest.raises(IndexError, match="9"):
        jit(repeated_gather(5))(x, bad)
    np.testing.assert_array_equal(jit(repeated_gather(0))(x, bad), x)


@pytest.mark.parametrize(
    ("index", "checks"),
    [
        (lambda i: i % 100, 0),
        (lambda i: jnp.clip(i, 0, 98) + (i > 0), 0),
        (lambda i: (i % 50) * 2 + 1, 0),
        (lambda i: 99 - i % 300 // 3, 0),
        (lambda i: jnp.argmax(i[:100])[None], 0),
        (lambda i: i % 101, 1),
        (lambda i: jnp.clip(i, 0, 99) + (i > 0), 1),
        (lambda i: jnp.minimum(i, 99), 1),
        (lambda i: jnp.maximum(i, 0) * 2, 1),
    ],
)
def test_an_index_that_is_sure_to_be_in_range_is_not_checked(index, checks):
    def function(x, i):
        return x[index(i)]

    i = np.arange(-50, 50) if not checks else np.arange(40)
    assert checks_in(Compiled(function, normal(100), i).steps) == checks
    assert_compiled_matches_eager(function, normal(100), i)


def test_integers_that_may_wrap_have_no_range():
    i = np.array([0, 100, 127], np.int8)
    assert_compiled_matches_eager(lambda i: jnp.maximum(i, 0) + np.int8(100) < 0, i)
    assert_compiled_matches_eager(lambda i: i.astype(np.uint8) * np.uint8(2) < np.uint8(1), i + 1)
