"""The discrete Fourier transform along one axis, and its expansion into matrix products.

Cooley and Tukey's factorisation of a length `r * m` is a transform of length `r`, twiddle factors,
and a transform of length `m`. Each short transform here is a product with its matrix. That is more
arithmetic than butterflies need, but it runs near the peak of the multiply-add units on any target,
and takes few passes over memory. Stockham's order of the axes leaves no digits to reverse. A length
with a large prime factor becomes a convolution, by Bluestein's algorithm.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT64, complex_of, real_of
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Type
from tracer.core.primitive import Kind
from tracer.core.process import imported
from tracer.core.tracing import bind
from tracer.primitives.cotangent import Cotangent
from tracer.primitives.type_rules import FLOATS, common_dtype, require_axes
from tracer.primitives.views import linear, replaced

_GREATEST_RADIX = 256
"""A greater prime factor is dearer as a matrix than as a convolution."""
_PASS_COST = 8
"""A pass over the data, with its twiddle factors, costs as much as so many columns of a matrix."""
_LANES = 16
"""The first radix is the length of the vectors in the passes, so it is best a multiple of this."""


def transform(x: Array, kind: str, axis: int, length: int) -> Array:
    """Apply "fft", "ifft", "rfft" or "irfft" to signals of this length, with no scaling."""
    return bind(fft_p, x, kind=kind, axis=axis, length=length).with_weak(x.weak)


def _infer(x: Type, kind: str, axis: int, length: int) -> Type:
    require_axes(kind, (axis,), x.ndim)
    dtype = common_dtype(kind, [x], FLOATS if kind == "rfft" else "c")
    taken, given = (length // 2 + 1 if kind == name else length for name in ("irfft", "rfft"))
    if x.shape[axis] != taken or length < 1:
        raise ShapeError(f"{kind} of length {length} needs {taken} along axis {axis}, got {x}.")
    dtype = real_of(dtype) if kind == "irfft" else complex_of(dtype)
    return Type(replaced(x.shape, axis, given), dtype)


def _evaluate(x: NumpyArray, kind: str, axis: int, length: int) -> Any:
    unscaled = "forward" if kind.startswith("i") else "backward"
    return getattr(imported("scipy.fft"), kind)(x, length, axis, unscaled)


def _transpose(cotangent: Cotangent, x: Type, kind: str, axis: int, length: int) -> Cotangent:
    """The matrix is symmetric. In half a spectrum, most elements stand for their mirrors too."""
    y = cotangent.applied()
    if kind == "rfft":
        y = transform(prim.conj(y) / _multiplicities(y, axis, length), "irfft", axis, length)
    elif kind == "irfft":
        y = prim.conj(transform(y, "rfft", axis, length))
        y = y * _multiplicities(y, axis, length)
    else:
        y = transform(y, kind, axis, length)
    # A line that is masked throughout gives zeros, whatever the other lines hold.
    others = [other for other in range(x.ndim) if other != axis]
    if cotangent.mask is None:
        return Cotangent(y)
    return Cotangent(y, prim.broadcast(prim.reduce_max(cotangent.mask, (axis,)), x.shape, others))


def _has_mirror(size: int, length: int) -> Array:
    places = prim.iota(size, INT64)
    return (places > 0) & (2 * places < length)


def _multiplicities(x: Array, axis: int, length: int) -> Array:
    counts = prim.convert(_has_mirror(x.shape[axis], length), real_of(x.dtype)) + 1
    return prim.broadcast(counts, x.shape, (axis,))


fft_p = linear(
    "fft",
    _infer,
    _evaluate,
    kind=Kind.ALGORITHM,
    batch=lambda x, kind, axis, length: transform(x, kind, axis + 1, length),
    transpose=_transpose,
)


def of_parts(parts: Sequence[Array], kind: str, axis: int, length: int) -> list[Array]:
    """Return the real and any imaginary part of a transform, from those of its operand."""
    shape = parts[0].shape
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    if kind == "irfft":  # The ends of half a spectrum count as real.
        counts = _multiplicities(parts[0], axis, length)
        parts = [parts[0] * counts, prim.select(counts > 1, parts[1] * 2, 0)]
    x = prim.concatenate([prim.reshape(part, (before, 1, shape[axis], after)) for part in parts], 1)
    wanted, count = length // 2 + 1 if kind == "rfft" else length, 1 if kind == "irfft" else 2
    y = _transformed(x, length, 1 if kind.startswith("i") else -1, wanted, count)
    return [prim.reshape(y[:, part], replaced(shape, axis, wanted)) for part in range(count)]


# Below, an array has the axes (before, part, place, after). A real one has one part.


def _transformed(x: Array, length: int, sign: int, wanted: int, parts: int) -> Array:
    """Return the first `wanted` sums of `x[j] * exp(sign * 2j * pi * j * k / length)`.

    Elements that `x` lacks count as zeros. They and the unwanted sums cost the passes nothing.
    """
    if (radices := _radices(length)) is None:
        return _by_convolution(x, length, sign, wanted)[:, :parts]
    before, count, given, after = x.shape
    rest, done = length // radices[0], 1
    rows = -(-given // rest)
    x = prim.pad(x, (0,) * 4, (0, 0, rows * rest - given, 0))
    x = prim.transpose(prim.reshape(x, (before, count * rows, rest, after)), (0, 2, 1, 3))
    # Each pass sums over the third axis of (before, rest, (part, row), (done, after)).
    for radix, later in zip(radices, (*radices[1:], 0), strict=True):
        columns, kept = (radix, 2) if later else (-(-wanted // done), parts)
        roots = _roots(np.outer(range(rows), range(columns)), radix, sign)
        matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]])
        table = _table(matrix[: count * rows, : kept * columns], x)
        x = prim.dot(x, table, ((0, 1, 2, 3), (2, 4), (0, 1, 4, 3)))
        if later:
            x = _twiddled(prim.reshape(x, (before, rest, 2, radix, done * after)), later, sign)
            count, rows, rest = 2, later, rest // later
        done *= columns
    return prim.reshape(x, (before, parts, done, after))[:, :, :wanted]


def _twiddled(x: Array, later: int, sign: int) -> Array:
    """Apply the twiddle factors, and bring together what a pass of the `later` radix sums over."""
    before, rest, _, radix, done = x.shape
    factors = _roots(np.outer(range(rest), range(radix)), rest * radix, sign)
    x, third_first = (
        prim.reshape(x, (before, later, rest // later, 2, radix, done)),
        (0, 3, 1, 2, 4, 5),
    )
    x = _times(prim.transpose(x, third_first), factors.reshape(later, -1, radix))
    shape = before, rest // later, 2 * later, radix * done
    return prim.reshape(prim.transpose(x, third_first), shape)


def _roots(powers: NumpyArray, order: int, sign: int) -> NumpyArray:
    """Return powers of a root of unity. Whole quarter turns come off exactly."""
    quarters, rest = np.divmod(4 * (powers % order) + order // 2, order)
    turn = np.exp(sign * 0.5j * math.pi * ((rest - order // 2) / order))
    roots: NumpyArray = turn * np.array([1, sign * 1j, -1, -sign * 1j, 1])[quarters]
    return roots


def _table(values: NumpyArray, like: Array) -> Array:
    return Concrete(np.ascontiguousarray(values, like.dtype))


def _times(x: Array, factors: NumpyArray) -> Array:
    """Multiply by complex constants, whose axes are those of `x` that follow the parts."""
    axes = range(2, 2 + factors.ndim)
    shape = replaced(x.shape, 1, 2)
    if x.shape[1] == 1:
        return x * prim.broadcast(
            _table(np.array([factors.real, factors.imag]), x), shape, (1, *axes)
        )
    re, im = (prim.broadcast(_table(part, x), shape, axes) for part in (factors.real, factors.imag))
    signs = prim.broadcast(_table(np.array([-1, 1]), x), shape, (1,))
    return x * re + x[:, ::-1] * (im * signs)


def _by_convolution(x: Array, length: int, sign: int, wanted: int) -> Array:
    """Write `j * k` as `(j**2 + k**2 - (k - j)**2) / 2`, which makes the sum a convolution."""
    given = x.shape[2]
    size = smooth_length(given + wanted - 1)
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    kernel = np.zeros(size, complex)
    kernel[:wanted], kernel[size - given + 1 :] = chirp[:wanted], chirp[1:given][::-1]
    spectrum = _transformed(_times(x, chirp[:given]), size, -1, size, 2)
    products = _times(spectrum, np.fft.fft(kernel.conj()) / size)
    return _times(_transformed(products, size, 1, wanted, 2), chirp[:wanted])


def smooth_length(least: int) -> int:
    """Return a length of at least this, which is a power of two times a number up to 16."""
    unit = 1 << max(least.bit_length() - 4, 0)
    return -(-least // unit) * unit


def _radices(length: int) -> tuple[int, ...] | None:
    """Return the cheapest factors of a length, or None if one would be too great."""

    def cost(radices: tuple[int, ...]) -> float:
        return sum(radices) + _PASS_COST * len(radices)

    def in_vectors(radices: tuple[int, ...]) -> float:
        return cost(radices) * math.ceil(radices[0] / _LANES) * _LANES / radices[0]

    @functools.cache
    def cheapest(size: int, price: Any) -> tuple[int, ...] | None:
        if size == 1:
            return ()
        factors = [radix for radix in range(2, _GREATEST_RADIX + 1) if size % radix == 0]
        rests = [(radix, cheapest(size // radix, cost)) for radix in factors]
        return min(((x, *rest) for x, rest in rests if rest is not None), key=price, default=None)

    return cheapest(length, in_vectors) if length > 1 else (1,)
