"""Keys, streams, transforms and errors. The distributions are tested in a file of their own."""

import warnings

import numpy as np
import pytest

import tracer
from tracer import DTypeError, ShapeError, lax, random
from tracer import numpy as tnp
from tracer.eager import execution

WEIGHTS = np.arange(9) / 36

# What JAX draws from key(7), with 64-bit types on.
STREAMS = {
    "fold_in": (lambda k: random.fold_in(k, 77), np.uint32([1900258966, 2911600840])),
    "bits": (lambda k: random.bits(k, (2,)), np.uint64([15571024786774969728, 837714335556982463])),
    "bits-u8": (lambda k: random.bits(k, (3,), np.uint8), np.uint8([11, 0, 170])),
    "uniform": (
        lambda k: random.uniform(k, (3,)),
        [0.8441069450823528, 0.04541258512665647, 0.22498462569285382],
    ),
    "uniform-f32": (
        lambda k: random.uniform(k, (3,), np.float32),
        np.float32([0.6740899, 0.9746169, 0.30284357]),
    ),
    "bernoulli": (lambda k: random.bernoulli(k, 0.4, (6,)), np.bool_([0, 1, 1, 1, 1, 0])),
    "randint": (lambda k: random.randint(k, (4,), -3, 1000), [862, 7, 849, 356]),
    "randint-i32": (
        lambda k: random.randint(k, (4,), -3, 1000, np.int32),
        np.int32([197, 597, 670, 569]),
    ),
    "normal": (
        lambda k: random.normal(k, (3,)),
        [1.0114813355590866, -1.6910609087906374, -0.7554662899926428],
    ),
    "normal-f32": (
        lambda k: random.normal(k, (3,), np.float32),
        np.float32([0.45123515, 1.9534509, -0.51623946]),
    ),
    "truncated_normal": (
        lambda k: random.truncated_normal(k, -1, 2, (3,)),
        [1.034876278399035, -0.8566117260155717, -0.404761387816821],
    ),
    "exponential": (
        lambda k: random.exponential(k, (3,)),
        [1.8585850522259963, 0.04647605816229587, 0.2548724120098844],
    ),
    "gumbel": (
        lambda k: random.gumbel(k, (3,)),
        [1.7750434817033711, -1.12880713678253, -0.3999319680607421],
    ),
    "categorical": (
        lambda k: random.categorical(k, np.arange(4) / 4, shape=(6,)),
        [0, 3, 0, 0, 2, 2],
    ),
    "categorical-distinct": (
        lambda k: random.categorical(k, np.arange(6) / 4, shape=(4,), replace=False),
        [5, 0, 2, 3],
    ),
    "permutation": (lambda k: random.permutation(k, 8), [4, 2, 3, 5, 0, 7, 6, 1]),
    "permutation-long": (lambda k: random.permutation(k, 2000)[:4], [1785, 5, 1002, 442]),
    "choice": (lambda k: random.choice(k, 9, (5,), p=WEIGHTS), [3, 8, 7, 8, 8]),
    "choice-distinct": (lambda k: random.choice(k, 9, (5,), False, WEIGHTS), [8, 5, 7, 6, 2]),
    "gamma": (
        lambda k: random.gamma(k, np.array([0.3, 1, 20])),
        [2.0991715320635806e-06, 0.1612633792217553, 16.75870627431259],
    ),
    "beta": (
        lambda k: random.beta(k, 0.5, 3, (3,)),
        [0.09798611846421561, 0.35227910348832275, 0.12511614009414765],
    ),
    "poisson": (lambda k: random.poisson(k, np.array([0.5, 4, 9, 12, 300])), [2, 1, 9, 8, 279]),
}
KEY = np.uint32([0, 7])


def test_the_first_keys_and_bits():
    key = random.key(0)
    assert random.bits(key, (3,), np.uint32).tolist() == [4070199207, 4202968722, 1427181096]
    assert random.split(key).tolist() == [[1797259609, 2579123966], [928981903, 3453687069]]


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (7, [0, 7]),
        (2**40 + 3, [256, 3]),
        (-1, [2**32 - 1] * 2),
        (2**64 - 1, [2**32 - 1] * 2),
        (np.int32(-1), [0, 2**32 - 1]),
    ],
)
def test_seeds(seed, words):
    for make in (random.key, random.PRNGKey, tracer.jit(random.key)):
        key = random.wrap_key_data(random.key_data(make(seed)))
        assert (key.tolist(), key.dtype) == (words, np.uint32)


@pytest.mark.parametrize("name", STREAMS)
def test_streams_are_those_of_jax(name):
    sample, expected = STREAMS[name]
    result, expected = sample(KEY), np.asarray(expected)
    assert (result.dtype, result.weak) == (expected.dtype, False)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=20 * np.finfo(expected.dtype).eps)
    else:
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.slow
def test_the_same_bits_eager_compiled_batched_and_scanned(name):
    sample, _ = STREAMS[name]
    keys = random.split(KEY, 19)
    expected = np.array([sample(key) for key in keys])
    np.testing.assert_array_equal(tracer.vmap(sample)(keys), expected)
    np.testing.assert_array_equal(tracer.jit(lambda keys: lax.map(sample, keys))(keys), expected)


def test_the_same_bits_when_everything_is_constant():
    def sample():
        keys = random.split(KEY, 12)
        scalars = [random.gumbel(key, (), np.float32) for key in keys]
        return tnp.stack(scalars), random.truncated_normal(KEY, np.linspace(-3, 1, 50), 1.5)

    for result, expected in zip(tracer.jit(sample)(), sample(), strict=True):
        np.testing.assert_array_equal(result, expected)


def test_parameters_under_vmap():
    rates = np.array([0.2, 3, 40])
    for sample in (random.gamma, random.poisson):
        batched = tracer.vmap(lambda rate, sample=sample: sample(KEY, rate, (5,)))(rates)
        np.testing.assert_array_equal(batched, [sample(KEY, rate, (5,)) for rate in rates])


def test_new_parameters_compile_nothing(monkeypatch):
    def sample(n):
        key = random.fold_in(random.key(n), n)
        return random.uniform(key, (3,), maxval=n / 2), random.randint(key, (3,), 0, n)

    sample(1)
    monkeypatch.delattr(execution.backend(), "compile_graph")
    floats, integers = sample(40)
    assert 0.5 < floats.max() < 20
    assert 0 < integers.max() < 40


def test_many_shapes_draw_no_warning():
    with warnings.catch_warnings(action="error"):
        sizes = [tracer.make_ir(lambda k, n=n: random.bits(k, n))(KEY) for n in range(13)]
    assert len(set(map(str, sizes))) == 13


def test_split_into_a_shape():
    keys = random.split(KEY, (2, 3))
    np.testing.assert_array_equal(keys.reshape(6, 2), random.split(KEY, 6))
    np.testing.assert_array_equal(keys[1, 2], random.fold_in(KEY, 5))


@pytest.mark.parametrize(
    "sample",
    [
        lambda: random.normal(KEY, (0, 3)),
        lambda: random.randint(KEY, (0, 3), 0, 5),
        lambda: random.gamma(KEY, 2, (0, 3)),
        lambda: random.poisson(KEY, 20, (0, 3)),
        lambda: random.choice(KEY, 0, (0, 3)),
        lambda: random.categorical(KEY, np.zeros(4), shape=(0, 3)),
        lambda: random.permutation(KEY, np.zeros((0, 3))),
        lambda: random.permutation(KEY, np.zeros((0, 3)), 1, independent=True),
    ],
)
def test_empty_samples(sample):
    assert sample().shape == (0, 3)


@pytest.mark.parametrize(
    ("sample", "point"),
    [
        (lambda x: random.uniform(KEY, (9,), minval=x, maxval=x * x), 3.0),
        (lambda x: random.truncated_normal(KEY, x, 2 + x, (9,)), 0.0),
        (lambda x: random.truncated_normal(KEY, x, np.inf, (9,)), 9.0),
        (lambda x: random.truncated_normal(KEY, -np.inf, x, (9,)), -1.0),
        (lambda x: random.permutation(KEY, x * np.arange(9.0)), 2.0),
    ],
)
def test_derivatives_by_parameters(sample, point):
    expected = (sample(point + 1e-6) - sample(point - 1e-6)) / 2e-6
    np.testing.assert_allclose(tracer.jvp(sample, (point,), (1.0,))[1], expected, rtol=1e-6)
    assert float(tracer.grad(lambda x: sample(x).sum())(point)) == pytest.approx(expected.sum())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: random.normal(0), DTypeError, r"normal needs a key.*got int.\n.*random.key"),
        (lambda: random.normal(np.zeros(2)), DTypeError, r"got f64\[2\]"),
        (lambda: random.split(np.zeros(3, np.uint32)), ShapeError, r"got u32\[3\]"),
        (lambda: random.uniform(random.split(KEY)), ShapeError, r"(?s)one key.*vmap"),
        (lambda: random.key(1.5), DTypeError, "integer `seed`"),
        (lambda: random.key(np.arange(2)), ShapeError, "scalar `seed`"),
        (lambda: random.key(0, impl="rbg"), NotImplementedError, "threefry2x32"),
        (lambda: random.fold_in(KEY, 2**64), OverflowError, "64 bits"),
        (lambda: random.normal(KEY, (-1,)), ShapeError, "zero or more"),
        (lambda: random.uniform(KEY, 0.5), TypeError, "shape made of integers"),
        (lambda: random.uniform(KEY, None, int), DTypeError, "float dtype"),
        (lambda: random.bits(KEY, (), np.int32), DTypeError, "unsigned"),
        (lambda: random.randint(KEY, (), 0, 1.5), DTypeError, "integer `maxval`"),
        (lambda: random.gamma(KEY, np.ones(3), (3, 2)), ShapeError, r"`a` of shape \(3,\)"),
        (lambda: random.bernoulli(KEY, np.ones(3), ()), ShapeError, r"to the shape \(\)"),
        (lambda: random.beta(KEY, np.ones(3), np.ones(2)), ShapeError, "broadcast together"),
        (lambda: random.categorical(KEY, 1.0), ShapeError, "1 or more axes"),
        (lambda: random.categorical(KEY, np.zeros(0)), ValueError, "at least one item"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), ValueError, "4 distinct items from 3"),
        (lambda: random.choice(KEY, 3, p=np.ones(4)), ShapeError, "each of 3 items"),
        (lambda: random.permutation(KEY, -1), ValueError, "zero or more"),
        (lambda: random.permutation(KEY, 2.5), DTypeError, "or their number"),
        (lambda: tracer.jit(random.permutation)(KEY, 3), tracer.ConcretizationError, "static"),
        (lambda: tracer.jit(random.normal)(KEY, 3), tracer.ConcretizationError, "static"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_fold_in_uses_all_of_a_wide_integer():
    data = np.array([1, 2**32 + 1, 2**62 + 1, 1 - 2**32, -1])
    keys = tracer.vmap(random.fold_in, (None, 0))(KEY, data)
    assert len(np.unique(np.asarray(keys), axis=0)) == len(data)
    np.testing.assert_array_equal(keys[1], random.fold_in(KEY, 2**32 + 1))
    np.testing.assert_array_equal(keys[4], random.fold_in(KEY, np.int8(-1)))
