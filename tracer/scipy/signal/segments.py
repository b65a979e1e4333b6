"""Spectra of a signal's overlapping segments: short-time transforms, and Welch's averages."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.dtypes import real_of
from tracer.core.errors import ShapeError
from tracer.core.process import imported
from tracer.numpy.arguments import checked_axis, require_choice, vector
from tracer.numpy.fft import resized
from tracer.numpy.promotion import ArrayLike, as_inexact, cast, promote
from tracer.numpy.stride_tricks import sliding_window_view

__all__ = ["csd", "detrend", "istft", "stft", "welch"]

Trend = str | bool | Callable[[Array], Array] | None

_EXTENSIONS: dict[str | None, dict[str, Any]] = {
    None: {},
    "zeros": {},
    "even": {"mode": "reflect"},
    "constant": {"mode": "edge"},
}


def detrend(
    data: ArrayLike,
    axis: int = -1,
    type: str = "linear",
    bp: int | Sequence[int] = 0,
    overwrite_data: Any = None,
) -> Array:
    """Subtract the mean, or the straight line that fits best between each two breakpoints."""
    require_choice("detrend", "type", type, ("linear", "constant"))
    x = tnp.moveaxis(as_inexact(data), axis, -1)
    ends = (
        sorted({0, x.shape[-1], *np.ravel(bp).tolist()}) if type == "linear" else [0, x.shape[-1]]
    )
    if ends[0] < 0 or ends[-1] > x.shape[-1]:
        raise ValueError(f"detrend needs breakpoints from 0 to {x.shape[-1]}, got {bp}.")
    pieces = [x[..., :0]]
    for start, stop in itertools.pairwise(ends):
        piece, size = x[..., start:stop], stop - start
        piece = piece - tnp.mean(piece, -1, keepdims=True)
        if type == "linear" and size > 1:
            ramp = (tnp.arange(size) - (size - 1) / 2) / (size * (size**2 - 1) / 12) ** 0.5
            piece = piece - tnp.sum(piece * ramp, -1, keepdims=True) * ramp
        pieces.append(piece)
    return tnp.moveaxis(tnp.concatenate(pieces, -1), -1, axis)


class _Segments(NamedTuple):
    """These say how a signal is cut up, and to what `length` each piece is padded."""

    window: Array
    step: int
    length: int

    def spectra(self, x: Array, trend: Trend, one_sided: bool) -> Array:
        """Return the spectrum of each segment of the last axis, with the frequencies last."""
        pieces = sliding_window_view(x, len(self.window), -1)[..., :: self.step, :]
        if trend:
            pieces = trend(pieces) if callable(trend) else detrend(pieces, type=str(trend))
        return (tnp.fft.rfft if one_sided else tnp.fft.fft)(pieces * self.window, self.length)

    def frequencies(self, fs: ArrayLike, one_sided: bool) -> Array:
        make = tnp.fft.rfftfreq if one_sided else tnp.fft.fftfreq
        return make(self.length, 1 / fs, dtype=self.window.dtype)


def _segments(
    name: str, x: Array, window: Any, size: Any, overlap: Any, length: Any, most: int
) -> _Segments:
    """Check the options. As in SciPy, a named window is no longer than the signal, `most`."""
    if isinstance(window, str | tuple):
        size = min(operator.index(256 if size is None else size), most)
        window = imported("scipy.signal").get_window(window, size) if size > 0 else []
    weights = cast(vector(name, window, " as `window`"), real_of(x.dtype), x.weak)
    if not 0 < len(weights) <= most or size not in (None, len(weights)):
        raise ShapeError(
            f"{name} needs a window of `nperseg`, from 1 to {most}, got {weights.type}."
        )
    size = len(weights)
    step = size - (size // 2 if overlap is None else operator.index(overlap))
    if step < 1 or (length is not None and length < size):
        raise ValueError(
            f"{name} needs noverlap < nperseg <= nfft, got {overlap}, {size}, {length}."
        )
    return _Segments(weights, step, size if length is None else operator.index(length))


def stft(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """Return frequencies, times and the segments' spectra. The times get a new last axis."""
    require_choice("stft", "boundary", boundary, _EXTENSIONS)
    axis = checked_axis("stft", axis, tnp.ndim(x))
    y = tnp.moveaxis(as_inexact(x), axis, -1)
    cut = _segments("stft", y, window, nperseg, noverlap, nfft, y.shape[-1])
    size, one_sided = len(cut.window), return_onesided and y.dtype.kind != "c"
    margin = size // 2 if boundary else 0
    y = tnp.pad(y, [(0, 0)] * (y.ndim - 1) + [(margin, margin)], **_EXTENSIONS[boundary])
    if padded:
        y = resized(y, y.ndim - 1, y.shape[-1] + (size - y.shape[-1]) % cut.step % size)
    spectra = cut.spectra(y, detrend, one_sided) * (1 / abs(tnp.sum(cut.window)))
    starts = tnp.arange(spectra.shape[-2], dtype=cut.window.dtype) * cut.step
    times = (starts + (0 if boundary else size / 2)) / fs
    return cut.frequencies(fs, one_sided), times, tnp.moveaxis(spectra, -1, axis)


def istft(
    Zxx: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """Return the times and the signal whose `stft` is nearest to `Zxx`."""
    z = tnp.moveaxis(as_inexact(Zxx), (time_axis, freq_axis), (-2, -1))
    implied = 2 * (z.shape[-1] - 1) if input_onesided else z.shape[-1]
    size = implied if nperseg is None else nperseg
    length = nfft or (size if input_onesided and size == implied + 1 else implied)
    cut = _segments("istft", z, window, size, noverlap, length, size)
    pieces = (tnp.fft.irfft if input_onesided else tnp.fft.ifft)(z, length)[..., :size]
    places = tnp.arange(z.shape[-2])[:, None] * cut.step + tnp.arange(size)
    total, margin = size + (z.shape[-2] - 1) * cut.step, size // 2 if boundary else 0

    def overlapped(y: Array) -> Array:
        zeros = tnp.zeros_like(y, shape=(*y.shape[:-2], total))
        sums: Array = zeros.at[..., places].add(y)[..., margin : total - margin]
        return sums

    weights = overlapped(tnp.broadcast_to(cut.window**2, places.shape))
    x = overlapped(pieces * (cut.window * tnp.sum(cut.window)))
    x = x / tnp.where(weights > 1e-10, weights, 1)
    time, frequency = (axis % z.ndim for axis in (time_axis, freq_axis))
    times = tnp.arange(x.shape[-1], dtype=cut.window.dtype) / fs
    return times, tnp.moveaxis(x, -1, time - (frequency < time))


def csd(
    x: ArrayLike,
    y: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Return frequencies, and the average over segments of `conj(X) * Y` for the two spectra."""
    require_choice("csd", "scaling", scaling, ("density", "spectrum"))
    require_choice("csd", "average", average, ("mean", "median"))
    signals = [
        tnp.moveaxis(z, axis, -1) for z in promote(*([x] if y is x else [x, y]), inexact=True)
    ]
    most = max(z.shape[-1] for z in signals)
    cut = _segments("csd", signals[0], window, nperseg, noverlap, nfft, most)
    one_sided = return_onesided and signals[0].dtype.kind != "c"
    spectra = [cut.spectra(resized(z, z.ndim - 1, most), detrend, one_sided) for z in signals]
    products = tnp.conj(spectra[0]) * spectra[-1]
    if average == "mean":
        power = tnp.mean(products, -2)
    else:  # The median of exponentially distributed powers lies below their mean.
        bias = sum((-1) ** n / (n + 1) for n in range((products.shape[-2] - 1) // 2 * 2 + 1))
        power = prim.by_parts(lambda part: tnp.median(part, -2) / bias, products)
    scale = fs * tnp.sum(cut.window**2) if scaling == "density" else tnp.sum(cut.window) ** 2
    places = tnp.arange(power.shape[-1])
    has_mirror = (places > 0) & (2 * places < cut.length) & one_sided
    power = power * (tnp.where(has_mirror, 2, 1) / scale)
    return cut.frequencies(fs, one_sided), tnp.moveaxis(power, -1, axis)


def welch(x: ArrayLike, *args: Any, **options: Any) -> tuple[Array, Array]:
    """Return frequencies, and the power spectrum `csd(x, x, ...)`."""
    frequencies, power = csd(x, x, *args, **options)
    return frequencies, tnp.real(power)
