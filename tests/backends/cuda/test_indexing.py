"""Updates that meet, index checks inside kernels, and random numbers."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_same, eager
from tracer import lax, random
from tracer.core import dtypes

pytestmark = pytest.mark.gpu


def on_gpu(function, **options):
    return tracer.jit(function, backend="gpu", **options)


@pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=str)
def test_many_updates_of_few_places(dtype):
    def updated(x, places, values, signs):
        at = x.at[places]
        return at.set(values), at.add(values), at.max(values), at.min(values), at.multiply(signs)

    rng = np.random.default_rng(0)
    x, values = rng.integers(3, size=(7, 3)), rng.integers(3, size=(700, 3))
    signs = rng.choice([-1, 1], values.shape)
    arguments = (
        x.astype(dtype),
        rng.integers(6, size=700),
        values.astype(dtype),
        signs.astype(dtype),
    )
    assert_same(on_gpu(updated)(*arguments), eager(updated)(*arguments))


def test_added_denormals_are_kept():
    tiny = np.full(1000, np.finfo(np.float32).smallest_subnormal)
    add = on_gpu(lambda values, places: tnp.zeros(2, np.float32).at[places].add(values))
    assert_same(add(tiny, np.arange(1000) % 2), 500 * tiny[:2])


@pytest.mark.parametrize("width", [1, 300, 100_000], ids=["thread", "block", "host"])
def test_a_bad_index_in_a_loop_raises_and_loses_nothing(width):
    def doubled(x, rows):
        return lax.scan(lambda x, row: (x.at[row].multiply(2), None), x, rows)[0] + 1

    step, x = on_gpu(doubled, donate_argnums=0), tracer.device_put(np.ones((3, width)), "gpu")
    with pytest.raises(IndexError, match="7"):
        step(x, np.array([0, 7, 9]))
    assert_same(step(x, np.array([0, 0, 2]))[:, -1], np.array([5.0, 2, 3]))


@pytest.mark.parametrize("width", [1, 300, 100_000], ids=["thread", "block", "host"])
def test_a_bad_index_ends_a_loop_that_would_otherwise_never_end(width):
    def search(x):
        return lax.while_loop(lambda i: x[i].max() == 0, lambda i: i + 1, 0)

    with pytest.raises(IndexError, match="3"):
        on_gpu(search)(np.zeros((3, width), np.float32))


def test_no_effect_follows_a_bad_index():
    seen = []

    def report(x, i):
        tracer.debug.callback(seen.append, x[i])

    with pytest.raises(IndexError):
        on_gpu(report)(np.arange(3.0), 3)
    assert seen == []


def test_random_numbers_have_the_bits_of_the_cpu():
    def draw(key):
        return [
            random.split(key, 5),
            random.uniform(key, (1001,), np.float32),
            random.normal(key, (33, 31), np.float32),
            random.normal(key, (1001,)),
            random.randint(key, (1001,), -3, 1000),
            random.permutation(key, 100),
            random.gamma(key, 0.7, (100,)),
            random.categorical(key, tnp.arange(5.0), shape=(100,)),
        ]

    assert_same(on_gpu(draw)(random.key(7)), draw(random.key(7)))
