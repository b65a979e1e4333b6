"""Convolutions and pooling with drawn options, against loops, and what is planned for them."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracer
import tracer.numpy as tnp
from tests import references
from tests.backends.programs import Compiled, normal
from tests.checks import assert_close, assert_same, eager, eager_and_compiled, on_each_backend
from tracer import lax

NHWC = ("NHWC", "HWIO", "NHWC")


def conv(x, w, strides=(1, 1), padding="VALID", **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=NHWC, **options)


def with_gradients(function):
    def all_three(*arrays):
        y, backward = tracer.vjp(function, *arrays)
        return y, *backward(tnp.sin(y))

    return all_three


@st.composite
def convolutions(draw):
    """A function, its arguments and its result, in drawn layouts."""
    rank = draw(st.integers(1, 3))

    def numbers(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    sizes, widths = numbers(1, 7 - rank), numbers(1, 3)
    padding = tuple(zip(numbers(-1, 4), numbers(0, 3), strict=True))
    spacings = numbers(1, 3) if draw(st.booleans()) else None
    options = numbers(1, 3), padding, spacings, numbers(1, 2)
    groups, depth, filters = (draw(st.sampled_from(x)) for x in ([1, 2], [1, 3, 9], [1, 8]))
    x = normal(2, *sizes, groups * depth, dtype=float)
    w = normal(*widths, depth, groups * filters, dtype=float)
    y = references.LAX.conv_general_dilated(x, w, *options, None, groups)

    spatial = "DHW"[:rank]
    plain = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    names = ["".join(draw(st.permutations(name))) for name in plain]
    # Options follow the order of the kernel's spatial axes.
    order = [spatial.index(letter) for letter in names[1] if letter in spatial]
    options = [option and [option[axis] for axis in order] for option in options]
    x, w, y = map(np.einsum, map("->".join, zip(plain, names, strict=True)), (x, w, y))
    return lambda x, w: lax.conv_general_dilated(x, w, *options, names, groups), (x, w), y


@settings(max_examples=15)
@given(convolutions())
def test_a_convolution_and_its_gradients_are_the_loops(case):
    function, (x, w), expected = case
    y, by_x, by_w = results = eager(with_gradients(function))(x, w)
    assert_close(y, expected, 1e-12)
    # It is linear in each operand, so any direction gives the same on both sides.
    dx, dw, cotangent = np.cos(7 * x), np.cos(7 * w), np.sin(expected)
    assert np.vdot(by_x, dx) == pytest.approx(np.vdot(function(dx, w), cotangent), abs=1e-9)
    assert np.vdot(by_w, dw) == pytest.approx(np.vdot(function(x, dw), cotangent), abs=1e-9)
    assert_close(tracer.jit(with_gradients(function))(x, w), results, 1e-12)


@on_each_backend
@pytest.mark.parametrize(
    ("size", "width", "channels", "options"),
    [
        (12, 5, 16, {}),
        (9, 3, 8, {"strides": (2, 2), "padding": "SAME"}),
        (6, 4, 8, {"padding": ((2, 2), (2, 2)), "lhs_dilation": (2, 2)}),
        (9, 3, 8, {"strides": (2, 1), "padding": "SAME", "feature_group_count": 8}),
    ],
)
def test_each_form_of_gradient_matches_eager(backend, size, width, channels, options):
    x = normal(2, size, size, channels)
    w = normal(width, width, channels // options.get("feature_group_count", 1), channels) / width
    function = with_gradients(lambda x, w: conv(x, w, **options))
    assert_close(tracer.jit(function, backend=backend)(x, w), eager(function)(x, w), 2e-5)


def test_batch_groups_each_take_their_own_filters():
    x, w = normal(4, 5, 5, 3), normal(2, 2, 3, 6)
    halves = [conv(x[2 * n : 2 * n + 2], w[..., 3 * n : 3 * n + 3]) for n in range(2)]
    assert_close(conv(x, w, batch_group_count=2), np.concatenate(halves, -1), 1e-6)


@pytest.mark.parametrize(("padding", "low"), [("SAME", 0), ("SAME_LOWER", 1)])
def test_an_odd_zero_goes_to_the_named_side(padding, low):
    x, w = np.arange(1, 5)[None, None], np.array([[[1, 10]]])
    expected = np.correlate(np.pad(x[0, 0], (low, 1 - low)), w[0, 0])
    assert_same(lax.conv_general_dilated(x, w, [1], padding), expected[None, None])


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_a_transposed_convolution_is_the_gradient(padding):
    x, w = normal(2, 8, 9, 3), normal(4, 3, 3, 5)
    y, backward = tracer.vjp(lambda x: conv(x, w, (2, 3), padding), x)
    found = lax.conv_transpose(y, w, (2, 3), padding, transpose_kernel=True)
    assert_close(found, backward(y)[0], 1e-6)


def test_a_large_eager_convolution_runs_compiled(monkeypatch):
    x, w = normal(2, 9, 9, 3), normal(3, 3, 3, 4)
    expected = conv(x, w)
    monkeypatch.setattr("tracer.lax.convolution._MOST_EAGER_TAPS", 0)
    monkeypatch.setattr(np, "matmul", None)
    assert_close(conv(x, w), expected, 1e-6)


@eager_and_compiled
def test_what_no_window_reads_has_no_gradient_even_if_it_is_nan(run):
    def loss(x):
        return lax.conv_general_dilated(tnp.sqrt(x)[None, None], [[[2.0]]], [2], "VALID").sum()

    with np.errstate(invalid="ignore"):
        assert_same(run(tracer.grad(loss))(np.array([4, -1, 1, -1.0])), np.array([0.5, 0, 1, 0]))


@eager_and_compiled
def test_tied_maxima_share_the_gradient_and_padding_takes_none(run):
    def loss(x):
        return lax.reduce_window(x, -np.inf, lax.max, (2,), (2,), ((0, 1),)).sum()

    assert_same(run(tracer.grad(loss))(np.array([3, 3, 1, 2, -5.0])), np.array([0.5, 0.5, 0, 1, 1]))


@eager_and_compiled
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_integers_are_pooled_from_an_infinite_start(run, dtype):
    def pools(x):
        starts = (-np.inf, lax.max), (np.inf, lax.min)
        return [lax.reduce_window(x, *start, (3,), (1,), "SAME") for start in starts]

    expected = [np.array(values, dtype) for values in ([5, 9, 9], [1, 1, 1])]
    assert_same(run(pools)(np.array([5, 1, 9], dtype)), expected)


@eager_and_compiled
@pytest.mark.parametrize(("x", "y"), [((0, 4, 4, 2), (0, 2, 2, 3)), ((1, 2, 4, 2), (1, 0, 2, 3))])
def test_an_empty_result_has_zero_gradients(run, x, y):
    results = run(with_gradients(conv))(normal(*x), normal(3, 3, 2, 3))
    assert_same(results, [np.zeros(shape, np.float32) for shape in (y, x, (3, 3, 2, 3))])


@eager_and_compiled
def test_a_stride_past_the_end_leaves_the_first_window(run):
    x, w = normal(1, 4, 4, 2), normal(3, 3, 2, 3)
    found = run(with_gradients(lambda x, w: conv(x, w, (2**63, 2**70))))(x, w)
    assert_close(found, with_gradients(lambda x, w: conv(x[:, :3, :3], w))(x, w), 1e-6)


@pytest.mark.parametrize("options", [{}, {"strides": (2, 2)}, {"feature_group_count": 32}])
def test_no_window_is_stored(options):
    x, w = normal(16, 40, 40, 32), normal(5, 5, 32 // options.get("feature_group_count", 1), 32)
    writer = Compiled(
        with_gradients(lambda x, w: conv(x, w, padding="SAME", **options)), x, w
    ).writer
    assert writer.arena_bytes + writer.scratch_bytes < 4 * x.nbytes


def test_a_small_images_gradient_multiplies_no_zeros():
    x, w = normal(16, 12, 12, 32), normal(5, 5, 32, 32)
    products = [x for x in Compiled(with_gradients(conv), x, w).stages if x.factors]
    assert [stage.volume for stage in products] == [16 * 8 * 8 * w.size] * 3


def test_a_normalised_and_pooled_layer_matches_eager():
    def layer(x, w):
        centred = (y := conv(x, w)) - y.mean((0, 1, 2))
        active = tracer.nn.relu(centred / tnp.sqrt((centred**2).mean((0, 1, 2))))
        return lax.reduce_window(active, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1))

    arrays = normal(24, 14, 14, 2, dtype=float), normal(3, 3, 2, 32, dtype=float)
    assert_close(
        tracer.jit(with_gradients(layer))(*arrays), eager(with_gradients(layer))(*arrays), 1e-11
    )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: conv(x[..., :1], w), tracer.ShapeError, "input's 1 channels"),
        (lambda x, w: conv(x[0], w), tracer.ShapeError, "Add axes of size 1"),
        (lambda x, w: conv(x, w, (1,)), ValueError, "window_strides to be 2 positive"),
        (lambda x, w: conv(x, w, rhs_dilation=(0, 1)), ValueError, "rhs_dilation"),
        (lambda x, w: conv(x, w, padding="full"), ValueError, '"VALID", "SAME"'),
        (lambda x, w: conv(x, w, padding=1), ValueError, "2 pairs"),
        (lambda x, w: conv(x, w, lhs_dilation=(2, 2)), ValueError, "conv_transpose"),
        (lambda x, w: conv(x > 0, w > 0), tracer.DTypeError, "needs numbers"),
        (lambda x, w: lax.conv_transpose(x, w, (1, 1), "SAME", None, "NHWC"), ValueError, "name"),
        (lambda x, w: lax.reduce_window(x, 1, np.multiply, (1,) * 4), ValueError, "lax.add"),
        (lambda x, w: lax.reduce_window(x, 0, lax.add, (2, 2)), ValueError, "to be 4 positive"),
        (lambda x, w: lax.reduce_window(x, w, lax.add, (1,) * 4), tracer.ShapeError, "scalar"),
    ],
)
def test_mistakes_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(normal(1, 4, 4, 2), normal(3, 3, 2, 3))
