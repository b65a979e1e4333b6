"""Matrices of a special structure."""

from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.core.process import imported
from tracer.numpy.arguments import named, require_axes, require_choice
from tracer.numpy.promotion import ArrayLike, as_inexact, promote
from tracer.numpy.stride_tricks import sliding_window_view

__all__ = [
    "block_diag", "circulant", "companion", "convolution_matrix", "dft", "fiedler", "hadamard",
    "hankel", "helmert", "hilbert", "invhilbert", "leslie", "pascal", "toeplitz",
]  # fmt: skip


def block_diag(*arrs: ArrayLike) -> Array:
    """Return the matrices along the diagonal of one, among zeros. A vector is a row."""
    blocks = [tnp.atleast_2d(x) for x in promote(*arrs or [np.zeros((1, 0))], borrow=False)]
    stack = np.broadcast_shapes(*[x.shape[:-2] for x in blocks])
    before, after, zeros, rows = 0, sum(x.shape[-1] for x in blocks), (0,) * (len(stack) + 1), []
    for block in blocks:
        after -= block.shape[-1]
        whole = prim.broadcast_to(block, (*stack, *block.shape[-2:]))
        rows.append(prim.pad(whole, (*zeros, before), (*zeros, after)))
        before += block.shape[-1]
    return prim.concatenate(rows, len(stack))


def _vectors(*values: ArrayLike) -> list[Array]:
    return [tnp.atleast_1d(x) for x in promote(*values, borrow=False)]


def _along_antidiagonals(first: Array, rest: Array, shape: tuple[int, int]) -> Array:
    """Return matrices whose element `[i, j]` is that at `i + j` of the two vectors, end to end."""
    stack = np.broadcast_shapes(first.shape[:-1], rest.shape[:-1])
    if 0 in shape:
        return tnp.zeros_like(first, shape=(*stack, *shape))
    line = tnp.concatenate([tnp.broadcast_to(x, (*stack, x.shape[-1])) for x in (first, rest)], -1)
    return sliding_window_view(line, shape[1], -1)


def hankel(c: ArrayLike, r: ArrayLike = None) -> Array:
    """Return constant antidiagonals, with the first column `c` and the last row `r`, or zeros."""
    column, row = _vectors(c, tnp.zeros_like(c) if r is None else r)
    return _along_antidiagonals(column, row[..., 1:], (column.shape[-1], row.shape[-1]))


def toeplitz(c: ArrayLike, r: ArrayLike = None) -> Array:
    """Return constant diagonals, with the first column `c` and the first row `r`, or `conj(c)`."""
    column, row = _vectors(c, tnp.conj(c) if r is None else r)
    return hankel(column[..., ::-1], row)[..., ::-1, :]


def circulant(c: ArrayLike) -> Array:
    """Return the matrix whose columns are `c`, rolled down by one place after another."""
    (column,) = _vectors(c)
    return toeplitz(column, tnp.roll(column[..., ::-1], 1, -1))


def convolution_matrix(a: ArrayLike, n: int, mode: str = "full") -> Array:
    """Return the matrix whose product with a vector `v` of size `n` is `convolve(a, v, mode)`."""
    require_choice("convolution_matrix", "mode", mode, ("full", "same", "valid"))
    (kernel,) = _vectors(a)
    least = min(kernel.shape[-1], n)
    if least < 1:
        raise ShapeError(f"convolution_matrix needs sizes of 1 or more, got {kernel.type} and {n}.")
    zeros = tnp.zeros_like(kernel, shape=(*kernel.shape[:-1], n))
    whole = toeplitz(tnp.concatenate([kernel, zeros[..., 1:]], -1), zeros)
    first, last = {"full": (0, 0), "same": ((least - 1) // 2, least // 2)}.get(
        mode, (least - 1,) * 2
    )
    return whole[..., first : whole.shape[-2] - last, :]


def leslie(f: ArrayLike, s: ArrayLike) -> Array:
    """Return the matrix with the first row `f`, and with `s` below its diagonal."""
    row, below = _vectors(f, s)
    size = row.shape[-1]
    if below.shape[-1] != size - 1:
        raise ShapeError(f"leslie needs one more in `f` than in `s`, got {row.type}, {below.type}.")
    places = tnp.arange(size)
    lower = tnp.concatenate([below, tnp.zeros_like(below, shape=(*below.shape[:-1], 1))], -1)
    rest = tnp.where(
        places[:, None] == places + 1, lower[..., None, :], tnp.zeros_like(row, shape=())
    )
    return tnp.where(places[:, None] == 0, row[..., None, :], rest)


def companion(a: ArrayLike) -> Array:
    """Return a matrix whose eigenvalues are the roots of the polynomial `a`."""
    x = as_inexact(a)
    require_axes("companion", x, 1)
    if x.shape[-1] < 2:
        raise ShapeError(f"companion needs two coefficients or more, got {x.type}.")
    return leslie(-x[..., 1:] / x[..., :1], tnp.ones_like(x[..., 2:]))


def fiedler(a: ArrayLike) -> Array:
    """Return the distance between each pair of elements."""
    (x,) = _vectors(a)
    column, row = x[..., None], x[..., None, :]
    return abs(tnp.maximum(column, row) - tnp.minimum(column, row))  # Unsigned ones would wrap.


def _constant(name: str, doc: str, dtype: Any = None) -> Any:
    def function(n: int, *args: Any, **options: Any) -> Array:
        return tnp.asarray(getattr(imported("scipy.linalg"), name)(n, *args, **options), dtype)

    return named(name, f"Return {doc} of order `n`, as SciPy makes it.", function)


dft = _constant("dft", "the matrix of the Fourier transform")
hadamard = _constant("hadamard", "Sylvester's Hadamard matrix")
helmert = _constant("helmert", "the Helmert matrix")
hilbert = _constant("hilbert", "the Hilbert matrix")
invhilbert = _constant("invhilbert", "the inverse of the Hilbert matrix")
pascal = _constant("pascal", "the Pascal matrix", float)
