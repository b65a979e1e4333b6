"""Computing small constants now. Uniform arrays become broadcasts, and `iota` stays as it is."""

from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import Array, Concrete
from tracer.core.graph import NumpyArray
from tracer.core.primitive import Primitive
from tracer.core.tracing import Tracer, producer
from tracer.passes.simplifier import simplifier

# A larger constant costs about as much to load as to compute again.
_LARGEST = 4096


def rewrite(primitive: Primitive, operands: list[Array], params: dict[str, Any]) -> Array | None:
    if primitive is prim.constant:
        return _as_broadcast(params["value"])
    if not operands or (primitive.name == "broadcast" and operands[0].ndim == 0):
        return None
    if not all(x.size for x in operands) or primitive.name in ("broadcast", "slice"):
        type = primitive.infer(*[x.type for x in operands], **params)
        if type.size == 0:
            return prim.zeros(type)
    if primitive.name == "broadcast":
        return None

    values = []
    for operand in operands:
        if (value := _small_value(operand)) is None:
            return None
        values.append(value)
    if primitive.infer(*[x.type for x in operands], **params).size > _LARGEST and values[0].size:
        return None
    try:
        result = np.array(primitive.evaluate(*values, **params), order="C")
    except ValueError:  # NumPy refuses negative powers of integers, which compiled code defines.
        return None
    return Tracer(simplifier(), simplifier().variable_of(Concrete(result)))


def _small_value(x: Array) -> NumpyArray | None:
    if x.size == 0:
        return np.zeros(x.shape, x.dtype)
    made = producer(x)
    if made is None or x.size > _LARGEST:
        return None
    node, operands = made
    if node.primitive.name not in ("constant", "broadcast"):
        return None
    values = [_small_value(operand) for operand in operands]
    if any(value is None for value in values):
        return None
    value: NumpyArray = node.primitive.evaluate(*values, **node.params)
    return value


def _as_broadcast(value: NumpyArray) -> Array | None:
    if value.size < 2:
        return None
    bits = value.view(f"u{value.itemsize}")
    if bits.flat[0] != bits.flat[-1] or (bits != bits.flat[0]).any():
        return None
    return prim.full(value.shape, value.flat[0], value.dtype)
