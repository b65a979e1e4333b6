"""Each layer and initialiser against NumPy, and what it says of bad sizes and inputs."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, softmax

import tracer
from tests.checks import assert_close, assert_same
from tracer import lax, nn, random, tree
from tracer.core.errors import DTypeError, ShapeError
from tracer.nn import initializers

KEY = random.key(0)
pytestmark = pytest.mark.filterwarnings("error")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def randomised(layer):
    """In float64, and with biases that are not zero."""
    rng = np.random.default_rng(0)
    return tree.map(lambda x: rng.standard_normal(x.shape), layer)


def affine(dense, x):
    return x @ np.asarray(dense.weight) + np.asarray(dense.bias)


def test_dense_and_flatten():
    model, x = randomised(nn.Sequential(nn.Flatten(), nn.Dense(6, 4, key=KEY))), normal(5, 2, 3)
    assert_close(model(x), affine(model[1], x.reshape(5, 6)), 1e-14)
    assert model(x[:0]).shape == (0, 4)


@pytest.mark.parametrize("dtype", ["uint8", "bool", "float64"])
def test_input_takes_the_dtype_of_the_layer(dtype):
    x = np.arange(24).reshape(2, 4, 3).astype(dtype)
    layers = nn.Dense(3, 2, key=KEY), nn.Conv(3, 2, (2,), key=KEY), nn.BatchNorm(3), nn.LayerNorm(3)
    for layer in (*layers, nn.MultiHeadAttention(3, 1, key=KEY)):
        assert layer(x).dtype == np.float32
        assert_same(layer(x), layer(x.astype(np.float32)))


def test_embedding():
    layer, ids = nn.Embedding(5, 3, key=KEY), np.array([[4, 0, 4]])
    assert_same(layer(ids), np.asarray(layer.weight)[ids])
    assert tracer.grad(lambda e: e(ids).sum())(layer).weight[:, 0].tolist() == [1, 0, 0, 0, 2]
    for bad in -1, 5:
        with pytest.raises(IndexError, match=f"ids from 0 to 4, got {bad}"):
            layer([bad])


@pytest.mark.parametrize("rate", [0.5, 0.1, 0.001])
def test_dropout_drops_its_share_independently(rate):
    y = np.asarray(nn.Dropout(rate).train(np.ones((999, 101), np.float32), key=KEY)[0])
    assert_same(np.unique(y), np.float32([0, 1 / (1 - rate)]))
    dropped = (y == 0).ravel()
    assert abs(dropped.mean() - rate) < 4 * np.sqrt(rate / y.size)
    # The bits of one word go to elements far apart, so look at every distance.
    products = np.fft.irfft(abs(np.fft.rfft(dropped - rate)) ** 2, y.size)
    assert abs(products[1:]).max() < 0.1 * products[0]


def test_normalisers():
    x = 1e6 + normal(4, 5, 3)
    norm = randomised(nn.BatchNorm(3, eps=0.1)).replace(variance=np.ones(3))
    scale, bias, mean, _ = map(np.asarray, tree.leaves(norm))
    y, trained = norm.train(x)
    assert_close(y, (x - x.mean((0, 1))) / np.sqrt(x.var((0, 1)) + 0.1) * scale + bias, 1e-9)
    mean, variance = 0.9 * mean + 0.1 * x.mean((0, 1)), 0.9 + 0.1 * x.var((0, 1), ddof=1)
    assert_close((trained.mean, trained.variance), (mean, variance), 1e-9)
    assert_close(trained(x), (x - mean) / np.sqrt(variance + 0.1) * scale + bias, 1e-9)

    centred = x - x.mean(-1, keepdims=True)
    expected = centred / np.sqrt(x.var(-1, keepdims=True) + 0.1) * scale + bias
    assert_close(nn.LayerNorm(3, eps=0.1).replace(scale=scale, bias=bias)(x), expected, 1e-9)


def test_batch_norm_needs_two_values_to_train():
    norm = nn.BatchNorm(3)
    assert norm(normal(1, 3)).shape == (1, 3) and norm.train(normal(1, 2, 3))[0].shape == (1, 2, 3)
    with pytest.raises(ShapeError, match="two values or more"):
        norm.train(normal(1, 3))


def windows(x, spans, fill=0.0):
    """At every second place, after padding by 1."""
    count = len(spans)
    padded = np.pad(x, [(0, 0), *[(1, 1)] * count, (0, 0)], constant_values=fill)
    every = sliding_window_view(padded, spans, range(1, count + 1))
    return every[:, *[slice(None, None, 2)] * count]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_convolution_and_pooling(count):
    x, taps = normal(2, *(6, 5, 4)[:count], 4) - 2, tuple(range(-count, 0))
    options = {"stride": 2, "padding": 1}
    conv = randomised(nn.Conv(4, 6, (2,) * count, key=KEY, dilation=2, groups=2, **options))
    seen = windows(x, (3,) * count)[..., *[slice(None, None, 2)] * count]
    kernels = np.split(np.moveaxis(np.asarray(conv.weight), -2, 0), 2, -1)
    groups = zip(np.split(seen, 2, count + 1), kernels, strict=True)
    expected = np.concatenate([np.tensordot(*group, count + 1) for group in groups], -1)
    assert_close(conv(x), expected + np.asarray(conv.bias), 1e-14)

    size = (3,) * count
    assert_same(nn.MaxPool(size, **options)(x), windows(x, size, -np.inf).max(taps))
    assert_close(nn.AvgPool(size, **options)(x), np.nanmean(windows(x, size, np.nan), taps), 1e-14)


def test_pools_by_default_do_not_overlap():
    x = np.array([250, 254, 1, 3, 9], np.uint8).reshape(1, 5, 1)
    assert_same(nn.MaxPool((2,))(x).ravel(), np.uint8([254, 3]))
    assert nn.AvgPool((2,))(x).ravel().tolist() == [252, 2]
    assert nn.AvgPool((2,), padding="SAME")(x).ravel().tolist() == [252, 2, 9]


def test_a_transposed_convolution():
    layer, x = (
        randomised(nn.ConvTranspose(2, 3, (3,), key=KEY, stride=2, bias=False)),
        normal(1, 4, 2),
    )
    full = np.zeros((1, 9, 3))
    for tap, kernel in enumerate(np.asarray(layer.weight)[::-1]):
        full[:, tap : tap + 7 : 2] += x @ kernel
    assert_close(layer(x), full, 1e-14)
    assert_close(layer.replace(padding=((1, 2),))(x), full[:, 1:-2], 1e-14)
    same = lax.conv_transpose(x, layer.weight, (2,), "SAME")
    assert_close(layer.replace(padding="SAME")(x), same, 1e-14)


@pytest.mark.parametrize("reverse", [False, True])
def test_gru(reverse):
    gru, x, state = (
        randomised(nn.GRU(3, 4, key=KEY, reverse=reverse)),
        normal(2, 5, 3),
        normal(2, 4),
    )
    mask = np.arange(5) < np.array([[5], [3]])
    actual, expected = (
        gru(np.where(mask[..., None], x, np.nan), state, mask=mask),
        np.zeros((2, 5, 4)),
    )
    outer, inner, bias, hidden_bias = map(np.asarray, tree.leaves(gru))
    for step in range(5)[:: -1 if reverse else 1]:
        a, b = np.split(x[:, step] @ outer + bias, 3, -1), np.split(state @ inner, 3, -1)
        candidate = np.tanh(a[2] + expit(a[0] + b[0]) * (b[2] + hidden_bias))
        update = np.where(mask[:, step, None], expit(a[1] + b[1]), 1)
        expected[:, step] = state = (1 - update) * candidate + update * state
    assert_close(actual, expected, 1e-13)


def attention(layer, x, context, allowed):
    parts = affine(layer.query, x), affine(layer.key, context), affine(layer.value, context)
    heads = [
        softmax(np.where(allowed, q @ k.mT / np.sqrt(3), -np.inf), -1) @ v
        for q, k, v in zip(*[np.split(part, 2, -1) for part in parts], strict=True)
    ]
    return affine(layer.output, np.concatenate(heads, -1))


def test_attention():
    layer, x = randomised(nn.MultiHeadAttention(6, 2, key=KEY)), normal(2, 4, 6)
    context, mask = normal(2, 5, 6), np.arange(5) < np.array([[[5]], [[2]]])
    assert_close(layer(x), attention(layer, x, x, True), 1e-13)
    assert_close(layer.replace(causal=True)(x), attention(layer, x, x, np.tri(4)), 1e-13)
    expected = attention(layer, x, context, mask * np.tri(4, 5, 1))
    assert_close(layer(x, context, mask=mask, causal=True), expected, 1e-13)


def test_causal_queries_are_the_last_positions_of_their_context():
    layer, x = randomised(nn.MultiHeadAttention(6, 2, key=KEY, causal=True)), normal(2, 4, 6)
    for count in 1, 3:
        assert_close(layer(x[:, -count:], x), layer(x)[:, -count:], 1e-13)
    with pytest.raises(tracer.ShapeError, match="3 keys for 4 queries"):
        layer(x, x[:, :3])


def test_a_query_with_nothing_to_attend_to_gives_no_nan():
    layer, x = randomised(nn.MultiHeadAttention(6, 2, key=KEY)), normal(2, 4, 6)
    mask = np.tri(4, k=-1, dtype=bool)
    assert_same(layer(x, mask=mask)[0, 0], layer.output.bias)
    grads = tracer.grad(lambda layer: layer(x, mask=mask).sum())(layer)
    assert all(np.isfinite(leaf).all() for leaf in tree.leaves(grads))


FAN_IN, FAN_OUT = 9 * 8, 9 * 50


@pytest.mark.parametrize(
    ("init", "variance", "is_uniform"),
    [
        (initializers.uniform(0.3), 0.03, True),
        (initializers.normal(0.3), 0.09, False),
        (initializers.truncated_normal(0.3, lower=-9, upper=9), 0.09, False),
        (initializers.variance_scaling(3, "fan_out", "normal"), 3 / FAN_OUT, False),
        (initializers.glorot_uniform(), 2 / (FAN_IN + FAN_OUT), True),
        (initializers.glorot_normal(), 2 / (FAN_IN + FAN_OUT), False),
        (initializers.he_uniform(), 2 / FAN_IN, True),
        (initializers.he_normal(), 2 / FAN_IN, False),
        (initializers.lecun_uniform(), 1 / FAN_IN, True),
        (initializers.lecun_normal(), 1 / FAN_IN, False),
    ],
)
def test_initialisers(init, variance, is_uniform):
    weight = np.asarray(nn.Conv(8, 50, (3, 3), key=KEY, init=init).weight) / variance**0.5
    assert abs(weight.mean()) < 0.06 and abs(weight.var() - 1) < 0.08
    assert (abs(weight).max() < 1.7321) == is_uniform


def test_constant_initialisers():
    for value, init in enumerate([initializers.zeros, initializers.ones, initializers.constant(2)]):
        assert_same(init(KEY, (2, 3)), np.full((2, 3), value, np.float32))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Dense(0, 2, key=KEY), "positive integer for `in_features`"),
        (lambda: nn.Dense(2, 2.5, key=KEY), "positive integer for `out_features`"),
        (lambda: nn.Dense(2, 2, key=0), "Dense needs a key"),
        (lambda: nn.Dense(2, 2, key=KEY, dtype=int), "a float dtype"),
        (lambda: nn.Dense(2, 2, key=KEY, init=initializers.he_normal), r"he_normal\(\)"),
        (lambda: nn.Dense(2, 2, key=KEY, init=lambda *_: 0.0), r"shape \(2, 2\) from `init`"),
        (lambda: nn.Conv(1, 2, 3, key=KEY), r"Write `\(3, 3\)`"),
        (lambda: nn.Conv(1, 2, (3,), key=KEY, stride=(1, 1)), "one `stride`"),
        (lambda: nn.Conv(1, 2, (3,), key=KEY, padding="full"), '"VALID", "SAME"'),
        (lambda: nn.Conv(3, 2, (3,), key=KEY, groups=2), "`groups` that divide"),
        (lambda: nn.MaxPool((2,), padding=2), "smaller than its window"),
        (lambda: nn.Dropout(1), "less than 1"),
        (lambda: nn.BatchNorm(2, momentum=2), "`momentum` from 0 to 1"),
        (lambda: nn.LayerNorm(2, eps=-1), "`eps` of 0 or more"),
        (lambda: nn.MultiHeadAttention(6, 4, key=KEY), "`heads` that divide"),
        (lambda: nn.Sequential(nn.Flatten), r"`nn.Flatten\(\)`"),
        (lambda: initializers.he_normal()(KEY, (3,)), "inputs and outputs"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_bad_inputs_are_named():
    dense, conv = nn.Dense(6, 2, key=KEY), nn.Conv(1, 2, (3, 3), key=KEY)
    gru, attend = nn.GRU(3, 4, key=KEY), nn.MultiHeadAttention(3, 1, key=KEY)
    for layer, shape, message in [
        (
            dense,
            (4, 2, 3),
            r"Dense needs an input of shape \[..., 6\], got f64\[4,2,3\].\n.*Flatten",
        ),
        (nn.Sequential(nn.relu, dense), (4, 5), r"`.layers\[1\]` of a Sequential"),
        (conv, (4, 1, 8, 8), "Channels come last"),
        (conv, (4, 8, 8), r"\[batch, height, width, 1\].*\n.*x\[..., None\]"),
        (conv, (8, 8, 1), "a batch of one"),
        (conv, (4, 2, 8, 1), r"at least \(3, 3\)"),
        (nn.MaxPool((2, 2)), (4, 8, 8), r"\[batch, height, width, channels\]"),
        (nn.BatchNorm(3), (3,), r"\[batch, ..., 3\]"),
        (nn.Flatten(), (3,), "two axes or more"),
        (gru, (5, 3), r"\[batch, time, 3\]"),
        (lambda x: gru(x, np.ones(4)), (2, 5, 3), r"state of shape \(2, 4\)"),
        (lambda x: attend(x, x[:1]), (2, 5, 3), "a context for each of 2"),
        (lambda x: attend(x, mask=x[..., 0] > 0), (2, 5, 3), r"mask of shape \(5, 5\) or"),
    ]:
        with pytest.raises(ShapeError, match=message):
            layer(np.ones(shape))
    with pytest.raises(DTypeError, match="mask of booleans"):
        attend(np.ones((2, 5, 3)), mask=np.zeros((5, 5)))


def test_orthogonal_initialisers():
    key = random.key(0)
    kernel = initializers.orthogonal(2.0, 0)(key, (3, 2, 4)).reshape(3, 8)
    assert_close(kernel @ kernel.T, 4 * np.eye(3, dtype=np.float32), 1e-6)
    delta = np.array(initializers.delta_orthogonal()(key, (3, 3, 2, 5), float))
    assert_close(delta[1, 1] @ delta[1, 1].T, np.eye(2), 1e-14)
    assert np.count_nonzero(delta) == 10
    truncated = initializers.variance_scaling(1, "fan_in", "truncated_normal")(key, (400, 100))
    assert (truncated.var() * 400, truncated.max() * 20) == pytest.approx((1, 2 / 0.88), 0.02)
