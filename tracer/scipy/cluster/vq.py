"""Vector quantisation."""

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike, promote

__all__ = ["vq"]


def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """Return the index of the code that is nearest to each observation, and how far it is."""
    x, codes = (z[:, None] if z.ndim == 1 else z for z in promote(obs, code_book, floating=True))
    if x.ndim != 2 or x.shape[1:] != codes.shape[1:]:
        raise ShapeError(f"vq needs rows of one size, got {x.type} and {codes.type}.")
    nearest = tnp.argmin(tnp.sum(tnp.square(x[:, None] - codes), -1), -1)
    return nearest, tnp.linalg.norm(x - codes[nearest], axis=-1)
