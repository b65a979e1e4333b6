"""What can be said of a traced array's values without running anything."""

import math
from typing import Any

import numpy as np

from tracer.core.array import Array, Concrete
from tracer.core.dtypes import INT32, INT64, DType
from tracer.core.graph import Node, NumpyArray
from tracer.core.snapshots import LOANS
from tracer.core.tracing import producer

VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice", "windows"})
"""The primitives whose every element is an element of their one operand."""


def widens_index(node: Node) -> bool:
    """Whether this makes an int64 of an int32, which costs less than reading the wider one."""
    is_conversion = node.primitive.name == "convert"
    return is_conversion and (node.inputs[0].type.dtype, node.params["dtype"]) == (INT32, INT64)


def literal(x: Array) -> Any:
    """The Python number that fills a traced array, or None if it is not known to be uniform."""
    dtypes: list[DType] = []
    while made := producer(x):
        node, operands = made
        if node.primitive.name == "constant" and x.size == 1:
            value = node.params["value"]
            for dtype in reversed(dtypes):
                value = value.astype(dtype)
            return value.item() if value.size == 1 else None
        if node.primitive.name == "convert":
            dtypes.append(x.dtype)
        elif node.primitive.name not in VIEWS:
            break
        (x,) = operands
    return None


def is_finite(x: Array) -> bool:
    """Whether `x` is sure to hold no infinity and no NaN."""
    while (made := producer(x)) and made[0].primitive.name in VIEWS:
        (x,) = made[1]
    if made and made[0].primitive.name == "convert" and made[1][0].dtype.kind != "f":
        return True
    choices = made[1][1:] if made and made[0].primitive.name == "select" else [x]
    return all(value is not None and math.isfinite(value) for value in map(literal, choices))


def constant_value(x: Array, depth: int = 8) -> NumpyArray | None:
    """The values of `x`, if a few operations on constant integers and booleans give them.

    Floats are left out, since compiled code may round them otherwise than NumPy does.
    """
    if x.dtype.kind == "f":
        return None
    if isinstance(x, Concrete):
        return None if id(x.value) in LOANS else x.value
    made = producer(x)
    if made is None or made[0].primitive.multiple_results or depth == 0:
        return None
    node, operands = made
    values = []
    for operand in operands:
        if (value := constant_value(operand, depth - 1)) is None:
            return None
        values.append(value)
    with np.errstate(all="ignore"):
        return np.asarray(node.primitive.evaluate(*values, **node.params))
