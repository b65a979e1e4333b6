"""Rolls, borders and pads are read in place, and a grid's loop copies nothing."""

import numpy as np
import pytest

import tracer.numpy as jnp
from tests.backends.programs import Compiled, assert_compiled_matches_eager, normal
from tracer import grad, lax, make_ir
from tracer.backends.cpu.schedule.double_buffering import Swap
from tracer.backends.loop_ir.cost_model import LoopCosts
from tracer.backends.loop_ir.steps import Repeat, all_stages, all_steps
from tracer.backends.lowering.lower import lower
from tracer.passes.pipeline import simplify


def five_points(padded):
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]


STENCILS = {
    "roll": lambda u: sum(jnp.roll(u, shift, axis) for shift in (1, -2) for axis in (0, 1)),
    "diagonal roll": lambda u: u + jnp.roll(u, (1, -1), (0, 1)),
    "zeros": lambda u: five_points(jnp.pad(u, [(1, 1), (1, 1), *[(0, 0)] * (u.ndim - 2)])),
    "edge": lambda u: five_points(jnp.pad(u, [(1, 1), (1, 1), *[(0, 0)] * (u.ndim - 2)], "edge")),
    "interior": lambda u: u.at[1:-1, 1:-1].set(five_points(u)),
    "differences": lambda u: sum(jnp.gradient(u, axis=(0, 1))),
}


def stepped(name):
    return lambda u: lax.fori_loop(0, 3, lambda _, u: STENCILS[name](u) / 4, u)


def passes_in_a_turn(function, *arguments):
    loops = [x for x in all_steps(Compiled(function, *arguments).steps) if isinstance(x, Repeat)]
    return [stage for stage in all_stages(loops) if stage.volume > arguments[0].size / 2]


@pytest.mark.parametrize("shape", [(67, 131), (41, 53, 3)])
@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_is_right(name, shape):
    assert_compiled_matches_eager(stepped(name), normal(*shape))


@pytest.mark.parametrize("name", STENCILS)
def test_a_step_of_a_stencil_is_one_pass(name):
    assert len(passes_in_a_turn(stepped(name), normal(67, 131))) == 1


def test_staggered_grids_are_updated_in_place():
    def step(_, grids):
        e, h = grids
        h = h.at[:, :-1].add(e[:, 1:] - e[:, :-1])
        return e.at[1:, 1:].add(h[1:, 1:] - h[1:, :-1]), h

    def run(e):
        return lax.fori_loop(0, 3, step, (e, -e))

    assert_compiled_matches_eager(run, normal(67, 131))
    assert all(x.writes[0] in x.reads for x in passes_in_a_turn(run, normal(67, 131)))


@pytest.mark.parametrize("turns", [2, 3, 4])
def test_grids_that_take_each_others_places(turns):
    def run(u):
        def step(state, _):
            a, b, c = state
            return (b, c, jnp.roll(a, 1) + jnp.roll(c, -1) - b), a.sum()

        def twice(_, u):
            state, sums = lax.scan(step, (u, 2 * u, 3 * u), length=turns)
            return sum(state) + sums.sum() / u.size

        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, twice(*s)), (0, u))[1], u

    assert any(isinstance(x, Swap) for x in all_steps(Compiled(run, normal(5000)).steps))
    assert_compiled_matches_eager(run, normal(5000))


def test_most_of_a_padded_row_is_loaded_without_masks():
    text = Compiled(STENCILS["zeros"], normal(8, 4096)).text
    assert text.count("= load <") >= 4


def test_a_sum_over_a_stencil():
    assert_compiled_matches_eager(lambda u: STENCILS["roll"](u).max(1), normal(67, 531))
    assert_compiled_matches_eager(lambda u: (STENCILS["zeros"](u) ** 2).mean(), normal(67, 531))


def test_the_gradient_of_differences_stores_no_array_between():
    slope = grad(lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2).sum())
    assert len(Compiled(slope, normal(50_000)).stages) == 1
    assert_compiled_matches_eager(slope, normal(50_000))


@pytest.mark.parametrize(
    "key", [np.s_[2:9], np.s_[1::3], np.s_[::-1], np.s_[10:0:-4], np.s_[4:6], np.s_[5:5]]
)
def test_a_slice_across_the_pieces_of_a_concatenation(key):
    assert_compiled_matches_eager(
        lambda a, b: jnp.concatenate([a, b, -a])[key], normal(4, 2), normal(3, 2)
    )


def test_a_padded_short_row_reads_no_number_before_its_own(monkeypatch):
    monkeypatch.setenv("TRACER_CHECK", "1")
    assert_compiled_matches_eager(
        lambda u, rows: jnp.pad(u + rows[:, None], [(1, 1), (0, 0)])[:-2], normal(50, 3), normal(50)
    )


@pytest.mark.parametrize(
    ("step", "turns"),
    [
        (lambda u: jnp.roll(u, (1, 1), (0, 1)), 20),
        (lambda u: jnp.concatenate([u, 2 * u[:1]]), 40),
        (lambda u: jnp.concatenate([u @ normal(40, 10), u @ normal(40, 30)], 1), 30),
    ],
    ids=["rolls", "appends", "products"],
)
def test_concatenations_of_concatenations_do_not_multiply(step, turns):
    def run(u):
        for _ in range(turns):
            u = step(u)
        return u[1:]

    graph = simplify(make_ir(run)(normal(40, 40)))
    assert len(graph.nodes) < 10 * turns
    assert max(len(stage.loads) for stage in all_stages(lower(graph, LoopCosts()).steps)) <= 60


def test_a_slice_of_the_last_of_many_products():
    def function(x, turn):
        for _ in range(200):
            x = x @ turn
        return x[1]

    assert_compiled_matches_eager(function, normal(3, 4), np.eye(4, dtype=np.float32)[[1, 2, 0, 3]])


def test_a_slice_of_a_product_is_a_smaller_product():
    def function(a, b):
        return (a @ b)[::-2, 5:12]

    assert [
        x.volume for x in Compiled(function, normal(40, 30), normal(30, 50)).stages if x.factors
    ] == [20 * 7 * 30]
    assert_compiled_matches_eager(function, normal(40, 30), normal(30, 50))
