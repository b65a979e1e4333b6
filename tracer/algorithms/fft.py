"""The discrete Fourier transform along one axis, and its expansion into passes of butterflies.

Cooley and Tukey's factorisation of a length `r * m` is a transform of length `r`, twiddle factors,
and a transform of length `m`. The axis is split into one axis for each radix, and each pass turns
one of them from places into frequencies. A pass is elementwise arithmetic on slices, whose results
are concatenated, so the back ends make it one loop and choose its vectors, layouts and tiles.
A length with a large prime factor becomes a convolution, by Bluestein's algorithm.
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

_GREATEST_RADIX = 16
"""A greater radix's butterfly spills registers. So many float32 also fill the widest vector."""

_Parts = tuple[Array | None, Array | None]
"""These are the real and the imaginary part of a complex array. None stands for zeros."""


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
    if kind == "irfft":  # The ends of half a spectrum count as real.
        counts = _multiplicities(parts[0], axis, length)
        parts = [parts[0] * counts, prim.select(counts > 1, parts[1] * 2, 0)]
    x = parts[0], None if kind == "rfft" else parts[1]
    wanted, count = length // 2 + 1 if kind == "rfft" else length, 1 if kind == "irfft" else 2
    return _transformed(x, axis, length, 1 if kind.startswith("i") else -1, wanted, count)


def _transformed(
    x: _Parts, axis: int, length: int, sign: int, wanted: int, count: int = 2
) -> list[Array]:
    """Return `count` parts of `wanted` sums of `x[j] * exp(sign * 2j * pi * j * k / length)`.

    Elements that `x` lacks count as zeros. The first pass skips them, and the last skips the sums
    that are not wanted.
    """
    if (radices := _radices(length)) is None:
        return _by_convolution(x, axis, length, sign, wanted)[:count]
    parts = [part for part in x if part is not None]
    shape, step = parts[0].shape, length // radices[0]
    before, after, rows = shape[:axis], shape[axis + 1 :], -(-shape[axis] // step)
    padding = replaced((0,) * len(shape), axis, rows * step - shape[axis])
    parts = [prim.pad(part, (0,) * len(shape), padding) for part in parts]
    parts = [prim.reshape(part, (*before, rows, *radices[1:], *after)) for part in parts]
    last, size = axis + len(radices) - 1, 1
    for done, radix in enumerate(radices):
        # The first digit goes behind the others once it is done, so the rest move up by one.
        place = axis + max(done - 1, 0)
        given = parts[0].shape[place]
        terms = [_row(parts, place, j) if j < given else _ZERO for j in range(radix)]
        frequencies = np.moveaxis(np.arange(size).reshape(radices[:done] or 1, order="F"), 0, -1)
        for j in range(1, radix) if done else ():
            factors = _roots(j * frequencies, size * radix, sign)
            terms[j] = _times(terms[j], factors, (*range(axis, place), last))
        columns, kept = (-(-wanted // size), count) if size * radix == length else (radix, 2)
        sums, zeros = _butterfly(terms, sign)[:columns], prim.zeros(_row(parts, place, 0)[0].type)
        halves = [y[part] for part in range(kept) for y in sums]
        outputs = [zeros if half is None else half for half in halves]
        split = (*zeros.shape[:place], kept, columns, *zeros.shape[place + 1 :])
        whole = prim.reshape(prim.concatenate(outputs, place), split)
        parts = [whole[(slice(None),) * place + (part,)] for part in range(kept)]
        parts = parts if done else [prim.move_axis(part, axis, last) for part in parts]
        size *= columns
    order = (*range(axis), *reversed(range(axis, last)), *range(last, parts[0].ndim))
    parts = [prim.reshape(prim.transpose(part, order), (*before, size, *after)) for part in parts]
    return [prim.slice_axis(part, axis, 0, wanted) for part in parts]


_ZERO: _Parts = None, None


def _row(parts: Sequence[Array], axis: int, index: int) -> tuple[Array, Array | None]:
    re, *im = (prim.slice_axis(part, axis, index, 1) for part in parts)
    return re, im[0] if im else None


def _butterfly(x: Sequence[_Parts], sign: int) -> list[_Parts]:
    """Return the transform of a few terms, written out as arithmetic with constants."""
    n = len(x)
    roots = _roots(np.arange(n), n, sign).tolist()
    if factor := next((p for p in (4, *range(2, n)) if p < n and n % p == 0), None):
        inner, results = [_butterfly(x[i::factor], sign) for i in range(factor)], list(x)
        for k in range(n // factor):
            twiddled = [_combined((roots[i * k], y[k])) for i, y in enumerate(inner)]
            results[k :: n // factor] = _butterfly(twiddled, sign)
        return results
    if n < 3:
        return [_combined(*zip((1, root), x, strict=False)) for root in roots]
    # Terms `j` and `n - j` have conjugate factors, and so have results `k` and `n - k`.
    half = range(1, n // 2 + 1)
    sums, differences = ([_combined((1, x[j]), (s, x[-j])) for j in half] for s in (1, -1))
    results = [_combined((1, x[0]), *((1, y) for y in sums))] * n
    for k in half:
        factors = [roots[j * k % n] for j in half]
        even = _combined((1, x[0]), *zip([w.real for w in factors], sums, strict=True))
        odd = _combined(*zip([w.imag for w in factors], differences, strict=True))
        results[k], results[-k] = (_combined((1, even), (turn, odd)) for turn in (1j, -1j))
    return results


def _combined(*terms: tuple[complex, _Parts]) -> _Parts:
    """Sum multiples of complex arrays. Zeros cost nothing, and factors of 1 or -1 no product."""

    def total(products: list[tuple[float, Array | None]]) -> Array | None:
        result = None
        for factor, x in sorted(products, key=lambda product: product[0] < 0):
            if factor and x is not None:
                term = x if abs(factor) == 1 else x * abs(factor)
                if result is None:
                    result = term if factor > 0 else -term
                else:
                    result = result + term if factor > 0 else result - term
        return result

    re = total([pair for w, (a, b) in terms for pair in ((w.real, a), (-w.imag, b))])
    return re, total([pair for w, (a, b) in terms for pair in ((w.imag, a), (w.real, b))])


def _roots(powers: NumpyArray, order: int, sign: int) -> NumpyArray:
    """Return powers of a root of unity. Whole quarter turns come off exactly."""
    quarters, rest = np.divmod(4 * (powers % order) + order // 2, order)
    turn = np.exp(sign * 0.5j * math.pi * ((rest - order // 2) / order))
    roots: NumpyArray = turn * np.array([1, sign * 1j, -1, -sign * 1j, 1])[quarters]
    return roots


def _times(x: Sequence[Any], factors: NumpyArray, axes: Sequence[int]) -> tuple[Array, Array]:
    """Multiply by complex constants, which lie along these axes."""
    a, b = x
    c, d = (
        prim.broadcast(Concrete(np.ascontiguousarray(part, a.dtype)), a.shape, axes)
        for part in (factors.real, factors.imag)
    )
    return (a * c, a * d) if b is None else (a * c - b * d, a * d + b * c)


def _by_convolution(x: Any, axis: int, length: int, sign: int, wanted: int) -> list[Array]:
    """Write `j * k` as `(j**2 + k**2 - (k - j)**2) / 2`, which makes the sum a convolution."""
    given = x[0].shape[axis]
    size = smooth_length(given + wanted - 1)
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    kernel = np.zeros(size, complex)
    kernel[:wanted], kernel[size - given + 1 :] = chirp[:wanted], chirp[1:given][::-1]
    spectrum = _transformed(_times(x, chirp[:given], [axis]), axis, size, -1, size)
    products = _times(spectrum, np.fft.fft(kernel.conj()) / size, [axis])
    return list(_times(_transformed(products, axis, size, 1, wanted), chirp[:wanted], [axis]))


def smooth_length(least: int) -> int:
    """Return a length of at least this, which is a power of two times a number up to 16."""
    unit = 1 << max(least.bit_length() - 4, 0)
    return -(-least // unit) * unit


def _radices(length: int) -> tuple[int, ...] | None:
    """Return the fewest factors of a length, or None if one would be too great.

    Later passes have their vectors along the first digit, and the first pass along all the others,
    so neither should be short.
    """

    def ranking(radices: tuple[int, ...]) -> tuple[int, ...]:
        return len(radices), -min(radices[0], length // radices[0]), sum(radices)

    @functools.cache
    def best(size: int) -> tuple[int, ...] | None:
        if size <= _GREATEST_RADIX:
            return (size,)
        factors = [radix for radix in range(_GREATEST_RADIX, 1, -1) if size % radix == 0]
        found = [(radix, *rest) for radix in factors if (rest := best(size // radix))]
        return min(
            found, key=ranking if size == length else lambda x: (len(x), sum(x)), default=None
        )

    return best(length)
