"""Functions that take another algorithm when their input is long."""

import numpy as np
import pytest

import tracer.numpy as tnp
from tests.checks import assert_same, on_each_backend
from tracer import jit, vmap

RNG = np.random.default_rng(0)


def padded(values, size, filler):
    return np.append(values, np.full(size, filler, values.dtype))[:size]


@pytest.mark.parametrize("size", [1, 17, 100, 300])
def test_true_places_of_every_density(size):
    masks = RNG.random((40, 203)) < np.linspace(-0.05, 1.05, 40)[:, None] ** 3
    places = vmap(lambda mask: tnp.flatnonzero(mask, size=size, fill_value=-1))
    expected = np.stack([padded(np.flatnonzero(mask), size, -1) for mask in masks])
    assert_same(jit(places)(masks), expected)
    assert_same(places(masks), expected)


def sets(x, y):
    return (
        tnp.isin(x, y),
        tnp.unique(x, size=30),
        tnp.intersect1d(x, y, size=30, fill_value=7),
        tnp.setdiff1d(x, y, size=30, fill_value=7),
    )


def assert_sets_match(function, x, y):
    distinct = padded(np.unique(x), 30, x.min())
    others = [padded(f(x, y), 30, 7) for f in (np.intersect1d, np.setdiff1d)]
    assert_same(function(x, y), (np.isin(x, y), distinct, *others))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_sets_of_integers_that_are_close_or_far_apart(dtype):
    info, function = np.iinfo(dtype), jit(sets)
    low, high = (np.arange(20, dtype=dtype) + dtype(x) for x in (info.min, info.max - 19))
    both = np.concatenate([low, high])
    for first, second in (low, low[::2]), (high, both[::3]), (both, high), (low, high):
        assert_sets_match(function, RNG.choice(first, 2**14), RNG.choice(second, 40))


@on_each_backend
def test_flags_on_each_back_end(backend, monkeypatch):
    monkeypatch.setattr(tnp.sets, "_FEWEST", 0)
    x, y = RNG.integers(-20, 20, (2, 40), np.int32)
    assert_sets_match(jit(lambda x, y: sets(x, y), backend=backend), x, y)


@pytest.mark.parametrize("length", [2**16, 2**16 + 1500])
def test_the_first_extreme_of_a_long_vector(length):
    function = jit(lambda x: (x.argmax(), (-x).argmin(keepdims=True)))
    for first in 0, 1023, 1024, length - 1025, length - 1024, length - 2:
        for peak in 2, np.nan:
            x = RNG.random(length)
            x[[first, -1]] = peak
            assert_same(function(x), (np.int64(first), np.array([first])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_normal_power_of_ten_has_a_whole_logarithm(dtype):
    most = int(-np.log10(np.finfo(dtype).tiny))
    exponents = np.arange(-most, most + 1)
    powers = np.array([f"1e{n}" for n in exponents], dtype)
    assert_same(jit(tnp.log10)(powers), exponents.astype(dtype))


@pytest.mark.parametrize("mode", ["full", "same"])
def test_a_convolution_that_overhangs_far(mode):
    a, b = RNG.integers(-9, 9, 700), RNG.integers(-9, 9, 600)
    assert_same(jit(lambda a, b: tnp.convolve(a, b, mode))(a, b), np.convolve(a, b, mode))


def test_a_large_covariance():
    x = RNG.standard_normal((257, 256))
    np.testing.assert_allclose(jit(tnp.cov)(x), np.cov(x), atol=1e-13)


def test_least_squares_with_many_unknowns():
    a, b, function = (
        RNG.standard_normal((200, 128)),
        RNG.standard_normal(200),
        jit(tnp.linalg.lstsq),
    )
    for last in a[:, -1].copy(), a[:, 0]:
        a[:, -1] = last
        x, _, rank, values = np.linalg.lstsq(a, b)
        expected = x, [np.sum((a @ x - b) ** 2)], rank, values
        for found, wanted in zip(function(a, b), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-11)
