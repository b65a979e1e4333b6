"""Choices that random programs seldom reach: the members of a loop, and a matmul's tiles."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracer
import tracer.numpy as tnp
from tests.backends.programs import normal
from tests.checks import assert_close
from tests.fuzz.gpu_plans import any_gpu_plan, use_costs
from tracer import lax, nn
from tracer.backends.cuda.cost_model import CostModel
from tracer.backends.cuda.schedule import chains, matmul_tiles, selection, tile_sizes

pytestmark = pytest.mark.gpu

SEEDS = st.integers(0, 2**32 - 1)


def ragged(x, scale):
    def grow(state):
        return state[0] + 0.5, state[1] * tnp.exp(state[0] / 9) + scale.sum()

    return lax.while_loop(lambda state: state[0] < 2, grow, (x, scale))


def counted(x, scale):
    def advance(carry, step):
        time, y = carry
        return (time + step, y * tnp.cos(time) + x), y.sum()

    return lax.scan(advance, (0.0, scale), tnp.arange(5.0))


def nested(x, scale):
    return lax.fori_loop(0, 3, lambda i, y: ragged(x + i, y / (i + 2))[1], scale)


@settings(max_examples=15)
@given(
    seed=SEEDS,
    loop=st.sampled_from([ragged, counted, nested]),
    lanes=st.sampled_from([2, 3, 17, 300]),
    shape=st.sampled_from([(), (2,), (3, 11)]),
)
def test_any_plan_of_a_batched_loop_gives_the_same_results(seed, loop, lanes, shape):
    arguments = normal(lanes, dtype=np.float64), normal(lanes, *shape, dtype=np.float64)
    expected = tracer.jit(tracer.vmap(loop), backend="cpu")(*arguments)
    with pytest.MonkeyPatch.context() as patch:
        any_gpu_plan(patch, random.Random(seed))
        results = tracer.jit(tracer.vmap(lambda *xs: loop(*xs)), backend="gpu")(*arguments)
    assert_close(results, expected, 1e-12)


def test_a_few_lanes_that_stop_at_different_times():
    arguments = np.array([1.0, -2, 5]), np.ones(3)
    results = tracer.jit(tracer.vmap(ragged), backend="gpu")(*arguments)
    assert_close(results, tracer.vmap(ragged)(*arguments), 1e-12)


SIZES = st.sampled_from([2, 3, 8, 20, 33, 64, 70, 132])
PRODUCTS = [
    lambda a, b: a @ b,
    lambda a, b: (a[:, 1:] @ b[:, :, 1:]).mT + 1,
    lambda a, b: a.sum(0, keepdims=True) @ b[::-1, ::-1],
    lambda a, b: tnp.tensordot(a, b, ([0, 2], [0, 1])),
    lambda a, b: tnp.tensordot(a, b, ([2], [1])),
    lambda a, b: tnp.tensordot(a.mT, a.mT, ([0, 1], [0, 1])) * 2,
    lambda a, b: tnp.pad(a, ((0, 0), (1, 2), (0, 0))) @ b,
]


@pytest.mark.parametrize("kind", ["float32", "float64", "tensorfloat32"])
@settings(max_examples=8)
@given(seed=SEEDS, product=st.sampled_from(PRODUCTS), rows=SIZES, depth=SIZES, columns=SIZES)
def test_any_tiles_give_the_same_product(kind, seed, product, rows, depth, columns):
    """Small whole numbers are exact in TF32 too."""
    dtype = np.float64 if kind == "float64" else np.float32
    shapes = (3, rows, depth), (3, depth, columns)
    arguments = [(3 * normal(*shape, dtype=dtype)).round() for shape in shapes]
    chance = random.Random(seed)

    def free_tiles(*arguments):
        found = list(matmul_tiles.possible_tiles(*arguments))
        return [chance.choice(found)._replace(cost=0)] if found else []

    precision = tracer.default_matmul_precision(kind.replace("64", "32"))
    with pytest.MonkeyPatch.context() as patch, precision:
        patch.setattr(selection, "possible_tiles", free_tiles)
        use_costs(patch, CostModel(fewest_split_terms=16, smallest_matmul=1, longest_chain=1))
        result = tracer.jit(lambda *xs: product(*xs), backend="gpu")(*arguments)
    assert_close(result, product(*map(tnp.asarray, arguments)), 0)


def test_rows_too_long_for_shared_memory_are_kept_apart_on_every_axis():
    def any_plan_with_outer_axes(tilings, users, target):
        plans = tile_sizes.tile_choices(tilings, users, target)
        return [plan._replace(cost=0) for plan in plans if plan.outer]

    x = normal(3, 2, 11_001)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains, "tile_choices", any_plan_with_outer_axes)
        use_costs(patch, CostModel(smallest_split=2**60))
        assert_close(tracer.jit(lambda x: nn.softmax(x), backend="gpu")(x), nn.softmax(x), 1e-9)
