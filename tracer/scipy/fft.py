"""The cosine transforms of types 2 and 3, and the Fourier transforms of `tracer.numpy.fft`.

A cosine transform is one real FFT of the same length, after Makhoul's "A fast cosine transform in
one and two dimensions".
"""

# ruff: noqa: F403

import math
import operator

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.algorithms.fft import transform
from tracer.core.array import Array
from tracer.core.dtypes import complex_of
from tracer.core.errors import ShapeError
from tracer.numpy import fft as fourier
from tracer.numpy.arguments import Axes, require_choice
from tracer.numpy.fft import *
from tracer.numpy.fft import Lengths, lengths_and_axes, resized, scaling_power
from tracer.numpy.promotion import ArrayLike, as_inexact, owned

__all__ = ["dct", "dctn", "idct", "idctn"]
__all__ += fourier.__all__


def _phases(x: Array) -> Array:
    """Return the turns of half a sample, for the non-negative frequencies of the last axis."""
    length = x.shape[-1]
    phases = np.exp(-0.5j * math.pi * np.arange(length // 2 + 1) / length)
    return tnp.asarray(phases.astype(complex_of(x.dtype))).with_weak(x.weak)


def _second(x: Array) -> Array:
    """Return `2 * sum(x[j] * cos(pi * k * (2 * j + 1) / (2 * n)))` along the last axis."""
    length, last = x.shape[-1], x.ndim - 1
    folded = prim.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], last)
    turned = transform(folded, "rfft", last, length) * (2 * _phases(x))
    upper = -prim.imag(turned)[..., 1 : (length + 1) // 2][..., ::-1]
    return prim.concatenate([prim.real(turned), upper], last)


def _third(x: Array) -> Array:
    """Undo `_second`, but for a factor of `2 * n`."""
    length, last = x.shape[-1], x.ndim - 1
    half = length // 2 + 1
    mirrored = prim.concatenate([tnp.zeros_like(x[..., :1]), x[..., ::-1][..., : half - 1]], last)
    spectrum = prim.conj(prim.make_complex(x[..., :half], mirrored) * _phases(x))
    folded, count = transform(spectrum, "irfft", last, length), (length + 1) // 2
    pairs = tnp.stack([folded[..., :count], folded[..., ::-1][..., :count]], -1)
    return prim.reshape(pairs, (*x.shape[:-1], 2 * count))[..., :length]


def _cosine(name: str, a: ArrayLike, type: int, s: Lengths, axes: Axes, norm: str | None) -> Array:
    require_choice(name, "type", type, (2, 3))
    x, is_inverse = as_inexact(a), name.startswith("i")
    if x.dtype.kind == "c":
        return prim.by_parts(lambda part: _cosine(name, part, type, s, axes, norm), x)
    power, steps = scaling_power(name, norm, is_inverse), lengths_and_axes(name, x, s, axes)
    for n, axis in steps:
        if (length := x.shape[axis] if n is None else operator.index(n)) < 1:
            raise ShapeError(f"{name} needs a length of 1 or more, got {length} for {x.type}.")
        lines, is_second = (
            tnp.moveaxis(resized(x, axis, length), axis, -1),
            (type == 2) != is_inverse,
        )
        # The constant term has another norm than the waves.
        first = 1 if norm != "ortho" else math.sqrt(0.5 if is_second else 2)
        weights = tnp.where(tnp.arange(length) == 0, first, 1.0) * (2 * length) ** -power
        lines = _second(lines) * weights if is_second else _third(lines * weights)
        x = tnp.moveaxis(lines, -1, axis)
    return x if steps else owned(x)


def dct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """Return the discrete cosine transform along `axis`, for a signal of length `n`."""
    return _cosine("dct", x, type, [n], axis, norm)


def idct(
    x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """Return the inverse of `dct`."""
    return _cosine("idct", x, type, [n], axis, norm)


def dctn(
    x: ArrayLike, type: int = 2, s: Lengths = None, axes: Axes = None, norm: str | None = None
) -> Array:
    """Do as `dct` does, over several `axes` with the lengths `s`."""
    return _cosine("dctn", x, type, s, axes, norm)


def idctn(
    x: ArrayLike, type: int = 2, s: Lengths = None, axes: Axes = None, norm: str | None = None
) -> Array:
    """Return the inverse of `dctn`."""
    return _cosine("idctn", x, type, s, axes, norm)
