"""Discrete Fourier transforms of any length, as in `numpy.fft`. A float32 operand stays single."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tracer import primitives as prim
from tracer.algorithms.fft import transform
from tracer.core import dtypes
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.arguments import Axes, checked_axes, checked_axis, integers, named, refuse_out
from tracer.numpy.creation import DeviceLike, arange, on_device
from tracer.numpy.promotion import ArrayLike, as_float, as_inexact, cast, operand, owned
from tracer.numpy.rearranging import roll
from tracer.primitives.views import replaced

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Lengths = Sequence[int | None] | None

_SCALINGS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
"""A forward transform is divided by this power of its length, and an inverse one by the rest."""


def scaling_power(name: str, norm: str | None, is_inverse: bool) -> float:
    """Return the power of its length by which a transform is divided."""
    if norm not in _SCALINGS:
        raise ValueError(f"{name} needs one of {list(_SCALINGS)} as `norm`, got {norm!r}.")
    return 1 - _SCALINGS[norm] if is_inverse else _SCALINGS[norm]


def resized(x: Array, axis: int, size: int) -> Array:
    """Cut an axis off at `size`, or fill it up with zeros."""
    x = prim.slice_axis(x, axis, 0, min(size, x.shape[axis]))
    return prim.pad(x, (0,) * x.ndim, replaced((0,) * x.ndim, axis, size - x.shape[axis]))


def lengths_and_axes(name: str, x: Array, s: Lengths, axes: Axes) -> list[tuple[Any, int]]:
    """Pair each axis with its length, which is None for the default. An axis may come twice."""
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    places = [checked_axis(name, axis, x.ndim) for axis in integers(axes)]
    if s is not None and len(s) != len(places):
        raise ValueError(f"{name} needs a length in `s` for each of the axes {places}, got {s}.")
    pairs = zip([None] * len(places) if s is None else s, places, strict=True)
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in pairs]


def _transformed(
    name: str, a: ArrayLike, kind: str, steps: list[tuple[Any, int]], power: float
) -> Array:
    """Transform along each `(length, axis)`. A real transform's own axis is the last of them."""
    x = as_float(a) if kind == "rfft" else as_inexact(a)
    if not steps:
        return owned(x)
    plain, total = kind.replace("r", ""), 1
    kinds = [plain] * (len(steps) - 1) + [kind]
    order = list(zip(kinds, steps, strict=True))
    for step, (n, axis) in order if kind == "irfft" else reversed(order):
        default = 2 * (x.shape[axis] - 1) if step == "irfft" else x.shape[axis]
        if (length := default if n is None else operator.index(n)) < 1:
            raise ShapeError(f"{name} needs a length of 1 or more, got {length} for {x.type}.")
        x = resized(x, axis, length // 2 + 1 if step == "irfft" else length)
        x = x if step == "rfft" else cast(x, dtypes.complex_of(x.dtype), x.weak)
        x, total = transform(x, step, axis, length), total * length
    return prim.by_parts(lambda part: part * total**-power, x) if power else x


def _along_one(kind: str, doc: str) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        out: None = None,
    ) -> Array:
        refuse_out(kind, out)
        x, power = operand(a, borrow=True), scaling_power(kind, norm, kind.startswith("i"))
        return _transformed(kind, x, kind, [(n, checked_axis(kind, axis, x.ndim))], power)

    return named(kind, f"Return {doc} along `axis`, for a signal of length `n`.", function)


def _along_several(kind: str, suffix: str, default: Axes) -> Callable[..., Array]:
    name = kind + suffix

    def function(
        a: ArrayLike,
        s: Lengths = None,
        axes: Axes = default,
        norm: str | None = None,
        out: None = None,
    ) -> Array:
        refuse_out(name, out)
        x, power = operand(a, borrow=True), scaling_power(name, norm, kind.startswith("i"))
        return _transformed(name, x, kind, lengths_and_axes(name, x, s, axes), power)

    return named(name, f"Do as `{kind}` does, over several `axes` with the lengths `s`.", function)


fft = _along_one("fft", "the spectrum")
ifft = _along_one("ifft", "the inverse of `fft`")
rfft = _along_one("rfft", "the non-negative frequencies of a real signal's spectrum")
irfft = _along_one("irfft", "the inverse of `rfft`")
_KINDS = "fft", "ifft", "rfft", "irfft"
fft2, ifft2, rfft2, irfft2 = (_along_several(kind, "2", (-2, -1)) for kind in _KINDS)
fftn, ifftn, rfftn, irfftn = (_along_several(kind, "n", None) for kind in _KINDS)


def hfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None
) -> Array:
    """Return the real spectrum of a Hermitian signal of length `n`, given the first half."""
    refuse_out("hfft", out)
    x, power = prim.conj(operand(a, borrow=True)), scaling_power("hfft", norm, False)
    return _transformed("hfft", x, "irfft", [(n, checked_axis("hfft", axis, x.ndim))], power)


def ihfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: None = None
) -> Array:
    """Return the inverse of `hfft`."""
    refuse_out("ihfft", out)
    x, power = operand(a, borrow=True), scaling_power("ihfft", norm, True)
    return prim.conj(
        _transformed("ihfft", x, "rfft", [(n, checked_axis("ihfft", axis, x.ndim))], power)
    )


def _frequencies(cycles: Array, n: int, d: ArrayLike, dtype: Any, device: DeviceLike) -> Array:
    if n < 1:
        raise ShapeError(f"A spectrum needs a length of 1 or more, got {n}.")
    dtype = dtypes.canonical(float if dtype is None else dtype)
    return on_device(cast(cast(cycles, dtype) * (1 / (n * d)), dtype), device)


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """Return the frequency of each element of `fft`, for `n` samples that lie `d` apart."""
    places = arange(operator.index(n))
    return _frequencies(
        prim.select(places < math.ceil(n / 2), places, places - n), n, d, dtype, device
    )


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: Any = None, device: DeviceLike = None) -> Array:
    """Return the frequency of each element of `rfft`, for `n` samples that lie `d` apart."""
    return _frequencies(arange(operator.index(n) // 2 + 1), n, d, dtype, device)


def _shifted(name: str, a: ArrayLike, axes: Axes, direction: int) -> Array:
    x = operand(a)
    places = checked_axes(name, axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in places], places) if places else x


def fftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """Move the zero frequency to the middle of each of `axes`."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, axes: Axes = None) -> Array:
    """Undo `fftshift`."""
    return _shifted("ifftshift", x, axes, -1)
