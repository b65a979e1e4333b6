"""Convolutions and correlations, by sums over windows or by Fourier transforms.

The "full" result has every overlap, and "valid" only the complete ones. "same" is the middle of the
full result, with the shape of the first operand.
"""

from collections.abc import Sequence
from typing import Any

from tracer import numpy as tnp
from tracer.algorithms.fft import smooth_length
from tracer.core.array import Array
from tracer.core.context import PrecisionLike
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import Axes, checked_axes, named, require_choice
from tracer.numpy.promotion import ArrayLike, promote
from tracer.numpy.stride_tricks import sliding_window_view

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"]

_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _operands(name: str, in1: ArrayLike, in2: ArrayLike, mode: str, axes: Axes = None) -> Any:
    """Return the signal, the kernel and the axes. For "valid", the kernel is the lesser one."""
    require_choice(name, "mode", mode, ("full", "same", "valid"))
    x, y = promote(in1, in2, inexact=True)
    if x.ndim != y.ndim or not x.size or not y.size:
        raise ShapeError(f"{name} needs elements in arrays of one rank, got {x.type} and {y.type}.")
    along = checked_axes(name, axes, x.ndim)
    if mode != "valid":
        return x, y, along
    for signal, kernel in (x, y), (y, x):
        if all(signal.shape[axis] >= kernel.shape[axis] for axis in along):
            return signal, kernel, along
    raise ShapeError(
        f'{name} needs one to fit in the other for "valid", got {x.type} and {y.type}.'
    )


def _cut_off(mode: str, width: int) -> tuple[int, int]:
    """Return how much a mode leaves out at each end of the full result."""
    return {"full": (0, 0), "same": ((width - 1) // 2, width // 2)}.get(mode, (width - 1,) * 2)


def _summed(
    x: Array, y: Array, cuts: Sequence[tuple[int, int]], precision: PrecisionLike, **border: Any
) -> Array:
    widths = [
        (size - 1 - low, size - 1 - high) for size, (low, high) in zip(y.shape, cuts, strict=True)
    ]
    windows = sliding_window_view(tnp.pad(x, widths, **border), y.shape)
    return tnp.tensordot(windows, tnp.flip(y), y.ndim, precision=precision)


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Axes = None) -> Array:
    """Convolve along `axes` by Fourier transforms, and broadcast along the other axes."""
    x, y, along = _operands("fftconvolve", in1, in2, mode, axes)
    sizes = [x.shape[axis] + y.shape[axis] - 1 for axis in along]
    lengths, fft = list(map(smooth_length, sizes)), tnp.fft
    forward, back = (fft.fftn, fft.ifftn) if x.dtype.kind == "c" else (fft.rfftn, fft.irfftn)
    whole = back(forward(x, lengths, along) * forward(y, lengths, along), lengths, along)
    index = [slice(None)] * x.ndim
    for axis, size in zip(along, sizes, strict=True):
        low, high = _cut_off(mode, y.shape[axis])
        index[axis] = slice(low, size - high)
    return whole[tuple(index)]


def convolve(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """Convolve along every axis. As in JAX, the `method` "auto" means "direct", and not "fft"."""
    require_choice("convolve", "method", method, ("auto", "direct", "fft"))
    x, y, _ = _operands("convolve", in1, in2, mode)
    if method == "fft" or not x.ndim:
        return fftconvolve(x, y, mode)
    if x.ndim == 1 and (mode != "same" or len(x) >= len(y)):
        return tnp.convolve(x, y, mode)
    if mode == "full" and x.size < y.size:
        x, y = y, x
    return _summed(x, y, [_cut_off(mode, size) for size in y.shape], precision)


def correlate(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    method: str = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """Convolve with the conjugate of `in2`, reversed."""
    return convolve(in1, tnp.flip(tnp.conj(in2)), mode, method, precision)


def _planar(name: str, correlates: bool) -> Any:
    def function(
        in1: ArrayLike,
        in2: ArrayLike,
        mode: str = "full",
        boundary: str = "fill",
        fillvalue: ArrayLike = 0,
        precision: PrecisionLike = None,
    ) -> Array:
        require_choice(name, "boundary", boundary, _BOUNDARIES)
        x, y, _ = _operands(name, in1, tnp.flip(tnp.conj(in2)) if correlates else in2, mode)
        if x.ndim != 2:
            raise ShapeError(f"{name} needs matrices, got {x.type} and {y.type}.")
        # With an even size, SciPy's `correlate2d` takes the other middle.
        cuts: Any = [_cut_off(mode, size)[:: -1 if correlates else 1] for size in y.shape]
        values = {"constant_values": fillvalue} if boundary == "fill" else {}
        return _summed(x, y, cuts, precision, mode=_BOUNDARIES[boundary], **values)

    doc = f"Do as `{name[:-2]}` does for matrices, of which the first goes on by `boundary`."
    return named(name, doc, function)


convolve2d = _planar("convolve2d", False)
correlate2d = _planar("correlate2d", True)
