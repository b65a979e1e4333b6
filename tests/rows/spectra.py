"""Rows for the parts of complex numbers, for Fourier and cosine transforms, and for signals."""

import scipy.fft
import scipy.ndimage
import scipy.signal

import tracer.scipy.fft
from tests.operations import REFERENCE, SUMS, TRACER, row

TRACER.scipy_fft, REFERENCE.scipy_fft = tracer.scipy.fft, scipy.fft

TRACER.signal, REFERENCE.signal = tracer.scipy.signal, scipy.signal
TRACER.ndimage, REFERENCE.ndimage = tracer.scipy.ndimage, scipy.ndimage

PLAIN = {"kinds": "f", "special": False, "least": 2, **SUMS}
LINES = (((3, 20),), ((7,),))


def parts(xp, x, y):
    z = x + 1j * y if xp is REFERENCE else xp.lax.complex(x, y)
    return xp.real(z), xp.imag(z), xp.conj(z), xp.angle(z), abs(z), xp.iscomplex(z)


def fourier(xp, x):
    fft, z = xp.fft, x * (x + 1j)
    first = fft.fft(z) if xp is REFERENCE else xp.lax.fft(z, "fft", z.shape[-1:])
    return (
        first,
        fft.fft(z),
        fft.ifft(z, 9, 0, "ortho"),
        fft.irfft(z, 5),
        fft.hfft(z, norm="forward"),
    )


def of_reals(xp, x):
    size = x.shape[-1]
    frequencies = [xp.asarray(f(size, 0.5), x.dtype) for f in (xp.fft.fftfreq, xp.fft.rfftfreq)]
    shifted = xp.fft.fftshift(x), xp.fft.ifftshift(x, -1)
    return xp.fft.rfft(x), xp.fft.ihfft(x, 5), *shifted, *frequencies


def of_planes(xp, x):
    fft, z = xp.fft, x * (x + 1j)
    return (
        [fft.fft2(z), fft.ifft2(z), fft.rfft2(x), fft.irfft2(z)],
        [fft.fftn(z, (4,), (0,)), fft.ifftn(z), fft.rfftn(x, (3, 5), (1, 0)), fft.irfftn(z)],
    )


def cosines(xp, x):
    fft = xp.scipy_fft
    return fft.dct(x), fft.idct(x, n=5), fft.dctn(x, 3, norm="ortho"), fft.idctn(x, norm="ortho")


def convolutions(xp, x, y):
    signal = xp.signal
    return (
        [signal.convolve(x, y), signal.correlate(x, y, "same"), signal.fftconvolve(x, y, "same")],
        [signal.convolve2d(x, y, "same", "symm"), signal.correlate2d(x, y, "same", fillvalue=1)],
    )


def segments(xp, x, y):
    signal, options = xp.signal, {"nperseg": 6, "noverlap": 4}
    spectra = signal.stft(x, **options)[2]
    return (
        [spectra, signal.istft(spectra, input_onesided=len(spectra) < 6, **options)[1]],
        [signal.csd(x, y, **options)[1], signal.welch(x, **options)[1], signal.detrend(y)],
    )


def sampled(xp, x, y):
    return xp.ndimage.map_coordinates(x, [y.real, y.real[::-1] + 2], order=1, mode="mirror")


row("signal.convolve", convolutions, (((5, 6), (2, 3)),), **PLAIN)
row("signal.stft", segments, (((15,), (15,)),), **PLAIN | {"least": None})
row("ndimage.map_coordinates", sampled, (((4, 5), (7,)),), **PLAIN)
row("complex-parts", parts, (((19,), (19,)),), **PLAIN)
row("fft", fourier, LINES, **PLAIN)
row("rfft", of_reals, LINES, **PLAIN)
row("fftn", of_planes, (((3, 4),),), **PLAIN)
row("dct", cosines, LINES[:1], **PLAIN)
