"""Compiled Fourier transforms: lengths of every make-up, accuracy, and what is refused."""

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tests.checks import assert_close, on_each_backend
from tracer import lax

KINDS = "fft", "ifft", "rfft", "irfft"


def transforms(fft, x, length, axis):
    return [getattr(fft, kind)(x.real if kind == "rfft" else x, length, axis) for kind in KINDS]


def signal(shape, dtype):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)


# These are tiny, smooth, the square of a prime, prime, and with a large prime factor.
@on_each_backend
@pytest.mark.parametrize(
    ("length", "dtype"),
    [(1, "c8"), (2, "c16"), (360, "c8"), (289, "c16"), (263, "c8"), (2062, "c16"), (2**14, "c8")],
)
def test_each_kind_is_exact_to_rounding(length, dtype, backend):
    shape, axis = ((2, length), 1) if length % 2 == 0 else ((length, 3), 0)
    x = signal(shape, dtype)
    found = tracer.jit(lambda x: transforms(tnp.fft, x, length, axis), backend=backend)(x)
    for ours, exact in zip(found, transforms(np.fft, x.astype("c16"), length, axis), strict=True):
        assert ours.real.dtype == x.real.dtype
        assert np.linalg.norm(ours - exact) <= 4 * np.finfo(dtype).eps * np.linalg.norm(exact)


def test_a_compiled_transform_calls_no_python():
    lowered = tracer.jit(tnp.fft.fft).lower(signal(1000, "c8"))
    assert "host_call" not in str(lowered.simplified)


def test_numpys_own_functions_take_traced_arrays():
    x = signal(12, "c16").real
    assert_close(tracer.jit(lambda x: np.fft.irfft(np.fft.rfft(x)))(x), x, 1e-15)


def test_an_empty_batch_gives_an_empty_result():
    assert tracer.jit(tnp.fft.rfft)(np.zeros((0, 8))).shape == (0, 5)


def test_lax_names_the_kind_and_the_lengths():
    x = signal((2, 3, 4), "c16")
    assert_close(lax.fft(x, "ifft", (3, 4)), np.fft.ifft2(x), 1e-15)
    assert_close(lax.fft(x, lax.FftType.IRFFT, (7,)), np.fft.irfft(x, 7), 1e-15)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tnp.fft.fft(np.ones(3), 0), tracer.ShapeError, "length of 1 or more"),
        (lambda: tnp.fft.rfft(np.ones(3) * 1j), tracer.DTypeError, "real operands"),
        (lambda: tnp.fft.fft(np.ones(3), norm="unit"), ValueError, "`norm`"),
        (lambda: tnp.fft.fftn(np.ones((2, 3)), (2,), (0, 1)), ValueError, "for each of the axes"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_every_radix_is_right_in_any_place():
    x, lengths = signal((2, 70), "c16"), [*range(3, 17), 39, 77, 16 * 14 * 2]
    found = tracer.jit(lambda x: [tnp.fft.fft(x, length) for length in lengths])(x)
    assert_close(found, [np.fft.fft(x, length) for length in lengths], 1e-14)


def test_each_pass_is_one_loop():
    listing = str(tracer.jit(tnp.fft.fft).lower(signal(16**4, "c8")).kernels())
    assert listing.count("concatenate") == 4
