"""Constant folding: compute small constants now. `iota` stays as it is.

exp([0.0, 1.0])    becomes    [1.0, 2.718]
[7, 7, 7]          becomes    broadcast(7)
"""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.graph import NumpyArray
from tracer.core.primitive import Kind, Primitive
from tracer.passes.simplifier import simplifier
from tracer.primitives.matching import Rules, Term

rules = Rules()


@rules.on(prim.constant)
def _as_broadcast(value: NumpyArray) -> Array | None:
    if value.size < 2:
        return None
    bits = value.view(f"u{value.itemsize}")
    if bits.flat[0] != bits.flat[-1] or (bits != bits.flat[0]).any():
        return None
    return prim.full(value.shape, value.flat[0], value.dtype)


@rules.on(Kind.ELEMENTWISE, Kind.VIEW, Kind.MOVEMENT, Kind.REDUCTION, Kind.PRODUCT, Kind.ALGORITHM)
def _folded(primitive: Primitive, /, *operands: Term, **params: Any) -> Array | None:
    """Return the result, if it is empty, or if it and all of its operands are small constants."""
    is_broadcast = primitive is prim.broadcast_p
    if primitive.multiple_results or (is_broadcast and operands[0].ndim == 0):
        return None
    if is_broadcast or primitive is prim.slice_p or any(0 in x.shape for x in operands):
        type = primitive.infer(*[x.type for x in operands], **params)
        if type.size == 0:
            return prim.zeros(type)
    if is_broadcast or not all(map(_is_small_constant, operands)):
        return None
    size = primitive.infer(*[x.type for x in operands], **params).size
    if size > simplifier().costs.largest_folded and operands[0].size:
        return None
    try:
        return Concrete(np.array(primitive.evaluate(*map(_value, operands), **params), order="C"))
    except ValueError:  # NumPy refuses negative powers of integers, which compiled code defines.
        return None


def _is_small_constant(x: Term) -> bool:
    match x:
        case Term(prim.constant | prim.broadcast_p) if x.size <= simplifier().costs.largest_folded:
            return 0 in x.shape or all(map(_is_small_constant, x.operands))
    return 0 in x.shape


def _value(x: Term) -> Any:
    if x.size == 0:
        return np.zeros(x.shape, x.dtype)
    return x.node.primitive.evaluate(*map(_value, x.operands), **x.params)
