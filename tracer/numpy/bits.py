"""Packing truth values into the bits of bytes."""

import operator

from tracer.core.array import Array
from tracer.core.dtypes import UINT8
from tracer.core.errors import DTypeError
from tracer.numpy import reductions
from tracer.numpy.arguments import require_choice
from tracer.numpy.creation import arange
from tracer.numpy.fft import resized
from tracer.numpy.manipulation import moveaxis, ravel, reshape, with_axes
from tracer.numpy.promotion import ArrayLike, cast

__all__ = ["packbits", "unpackbits"]


def _rows_and_shifts(name: str, a: ArrayLike, axis: int | None, order: str) -> tuple[Array, Array]:
    require_choice(name, "bitorder", order, ("big", "little"))
    rows = ravel(a) if axis is None else moveaxis(with_axes(a, 1), axis, -1)
    return rows, arange(8, dtype=UINT8)[:: -1 if order == "big" else 1]


def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Pack each eight elements along `axis` into a byte, which has a bit set for each but 0."""
    rows, shifts = _rows_and_shifts("packbits", a, axis, bitorder)
    if rows.dtype.kind not in "biu":
        raise DTypeError(f"packbits needs integers or booleans, got {rows.type}.")
    count = -(-rows.shape[-1] // 8)
    bits = reshape(
        resized(cast(rows != 0, UINT8), rows.ndim - 1, 8 * count), (*rows.shape[:-1], count, 8)
    )
    return moveaxis(reductions.sum(bits << shifts, -1, UINT8), -1, axis or 0)


def unpackbits(
    a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    """Undo `packbits`. `count` is how many bits to give, or if negative how many to leave off."""
    rows, shifts = _rows_and_shifts("unpackbits", a, axis, bitorder)
    if rows.dtype != UINT8:
        raise DTypeError(f"unpackbits needs uint8, got {rows.type}.")
    size = 8 * rows.shape[-1]
    wanted = size if count is None else operator.index(count)
    if wanted < -size:
        raise ValueError(f"unpackbits cannot leave off {-wanted} of {size} bits.")
    bits = reshape((rows[..., None] >> shifts) & 1, (*rows.shape[:-1], size))
    return moveaxis(resized(bits, rows.ndim - 1, wanted + size * (wanted < 0)), -1, axis or 0)
