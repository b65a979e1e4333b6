"""`ravel_pytree`: all the arrays of a pytree as one vector, as optimisers and solvers take them."""

import itertools
from collections.abc import Callable
from typing import Any

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.errors import ShapeError
from tracer.numpy.promotion import ArrayLike, cast, operand

__all__ = ["ravel_pytree"]


def ravel_pytree(pytree: Any) -> tuple[Array, Callable[[ArrayLike], Any]]:
    """Return the leaves joined in one vector, and the function that makes a like tree of another.

    If the leaves have one dtype, that function keeps its vector's. If not, it restores theirs.
    """
    leaves, structure = tree.flatten(pytree)
    arrays = [operand(leaf) for leaf in leaves]
    types = [x.type for x in arrays]
    *starts, total = itertools.accumulate([type.size for type in types], initial=0)
    is_mixed = len({type.dtype for type in types}) > 1

    def unravel(flat: ArrayLike) -> Any:
        vector = operand(flat)
        if vector.shape != (total,):
            raise ShapeError(
                f"The tree was ravelled to a vector of {total} elements, got {vector.type}.\n"
                "For a stack of such vectors, use `vmap`."
            )
        parts = []
        for start, type in zip(starts, types, strict=True):
            part = prim.reshape(prim.slice_axis(vector, 0, start, type.size), type.shape)
            parts.append(cast(part, type.dtype) if is_mixed else part)
        return structure.unflatten(parts)

    vectors = [tnp.ravel(x.with_weak(False)) for x in arrays]
    return tnp.concatenate(vectors) if vectors else tnp.zeros(0), unravel
