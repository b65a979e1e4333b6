"""The options of signals, samplings and resizing, against SciPy or the definitions."""

import itertools

import numpy as np
import pytest
import scipy.cluster.vq
import scipy.interpolate
import scipy.ndimage
import scipy.signal

import tracer
from tests.checks import assert_close, assert_same, check_derivatives, eager_and_compiled
from tracer import image
from tracer.scipy import ndimage, signal
from tracer.scipy.cluster.vq import vq
from tracer.scipy.interpolate import RegularGridInterpolator

MODES = "full", "same", "valid"


def drawn(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@pytest.mark.parametrize(
    "shapes",
    [((7,), (4,)), ((2,), (5,)), ((5, 6), (2, 3)), ((2, 2), (3, 4)), ((3, 4, 5), (3, 2, 1))],
)
def test_convolutions_in_every_mode(shapes):
    x, y = drawn(*shapes[0]), drawn(*shapes[1]) * (1 + 2j)
    names = ["convolve", "correlate", "fftconvolve"] + ["convolve2d", "correlate2d"] * (x.ndim == 2)
    for name, mode, kernel in itertools.product(names, MODES, (y, y.real)):
        # SciPy's `correlate2d` conjugates the wrong operand when it swaps them.
        theirs = name.removesuffix("2d") if mode == "valid" else name
        expected = getattr(scipy.signal, theirs)(x, kernel, mode)
        assert_close(getattr(signal, name)(x, kernel, mode), expected, 1e-14)


def test_fftconvolve_broadcasts_the_other_axes():
    x, y = drawn(3, 9), drawn(1, 4)
    assert_close(
        signal.fftconvolve(x, y, "same", 1), scipy.signal.fftconvolve(x, y, "same", 1), 1e-14
    )


@pytest.mark.parametrize(
    "options",
    [
        {"nperseg": 8},
        {"nperseg": 7, "noverlap": 2, "nfft": 11, "fs": 3.0, "window": ("tukey", 0.3)},
        {"nperseg": 6, "return_onesided": False, "detrend": "linear", "window": np.arange(1.0, 7)},
    ],
)
def test_spectra_of_segments(options):
    x, y, options = drawn(41, 2), drawn(37, 2), options | {"axis": 0}
    for name, arguments, more in (
        ("stft", [x], {}),
        ("stft", [x], {"boundary": "even", "padded": False}),
        ("stft", [x], {"boundary": None}),
        ("welch", [x], {"average": "median", "scaling": "spectrum"}),
        ("csd", [x, y], {}),
    ):
        found, expected = (
            getattr(m, name)(*arguments, **options, **more) for m in (signal, scipy.signal)
        )
        assert_close(found, expected, 1e-13)


@pytest.mark.parametrize("size", [7, 8])
def test_istft_undoes_stft(size):
    x = drawn(2, 40)
    assert_close(signal.istft(signal.stft(x, nperseg=size)[2], nperseg=size)[1][:, :40], x, 1e-14)


def test_detrend_fits_each_piece():
    x = drawn(12, 2)
    assert_close(signal.detrend(x, 0, bp=[4, 5]), scipy.signal.detrend(x, 0, bp=[4, 5]), 1e-14)


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("mode", ["grid-constant", "nearest", "grid-wrap", "mirror", "reflect"])
def test_coordinates_beyond_the_edges(mode, order):
    x, places = drawn(4, 5), 5 * drawn(2, 50)
    expected = scipy.ndimage.map_coordinates(x, places, order=order, mode=mode, cval=2)
    found = ndimage.map_coordinates(x, places, order, mode.removeprefix("grid-"), 2)
    assert_close(found, expected, 1e-14)


@eager_and_compiled
@pytest.mark.parametrize(("method", "fill"), [("linear", None), ("nearest", np.nan)])
def test_interpolation_on_a_grid(run, method, fill):
    grid, values, points = (
        (np.array([-1, 0, 2.0]), np.array([-2, 1.0])),
        drawn(3, 2, 4),
        drawn(9, 2),
    )
    found = run(lambda v, x: RegularGridInterpolator(grid, v, method, False, fill)(x))(
        values, points
    )
    expected = scipy.interpolate.RegularGridInterpolator(grid, values, method, False, fill)(points)
    assert_close(found, expected, 1e-14)


def test_the_nearest_codes():
    x, codes = drawn(20, 3), drawn(4, 3)
    nearest, distances = scipy.cluster.vq.vq(x, codes)
    assert_close(vq(x, codes), (nearest.astype(int), distances), 1e-14)


@eager_and_compiled
def test_resizing_samples_between_centres(run):
    def resized(x):
        return [
            image.resize(x, (1, size), way)
            for size, way in ((8, "linear"), (2, "linear"), (6, "nearest"))
        ]

    larger, smaller, nearest = run(resized)(np.array([[0, 4, 8, 12]]))
    assert_close(larger, np.array([[0, 1, 3, 5, 7, 9, 11, 12.0]]), 1e-15)
    assert_close(smaller, np.array([[20, 64]]) / 7, 1e-15)
    assert_same(nearest, np.array([[0, 4, 4, 8, 12, 12]]))


@pytest.mark.parametrize("method", ["linear", "cubic", "lanczos3", "lanczos5"])
def test_a_whole_shift_moves_the_elements_and_has_derivatives(method):
    def moved(x, scale, shift):
        return image.scale_and_translate(x, (7,), (0,), scale, shift, method)

    x = drawn(7)
    assert_close(moved(x, [1], [2]), np.r_[0, 0, x[:5]], 1e-15)
    check_derivatives(moved, [x, np.array([0.83]), np.array([1.3])], 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: signal.convolve(drawn(2, 3), drawn(3, 2), "valid"), "fit in the other"),
        (lambda: signal.stft(drawn(9), nperseg=4, noverlap=4), "noverlap < nperseg"),
        (lambda: signal.welch(drawn(3), window=np.ones(4)), "from 1 to 3"),
        (lambda: ndimage.map_coordinates(drawn(3), [0.5], 3), "order"),
        (lambda: image.resize(drawn(3), (2, 2), "linear"), "a size for each axis"),
        (lambda: RegularGridInterpolator([[0, 1]], [1, 2], bounds_error=True)([2]), "within"),
        (lambda: RegularGridInterpolator([[1, 0]], [1, 2]), "increase"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises((ValueError, tracer.ShapeError), match=message):
        call()
