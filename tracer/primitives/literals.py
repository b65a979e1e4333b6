"""What can be said of a traced array's values without running anything."""

import math
from typing import Any

from tracer.core.array import Array
from tracer.core.dtypes import DType
from tracer.core.tracing import producer

VIEWS = frozenset({"broadcast", "reshape", "transpose", "slice"})
"""The primitives whose every element is an element of their one operand."""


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
