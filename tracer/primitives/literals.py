"""What can be said of a traced array's values without running anything."""

import cmath
from typing import Any

import numpy as np

from tracer import primitives as prim
from tracer.core.array import LOANS, Array, Concrete
from tracer.core.dtypes import INT32, INT64, is_inexact
from tracer.core.graph import Node, NumpyArray
from tracer.core.primitive import Kind
from tracer.primitives.matching import Term, term


def widens_index(node: Node) -> bool:
    """Return whether this makes an int64 of an int32, which costs less than reading the wider."""
    is_conversion = node.primitive is prim.convert
    return is_conversion and (node.inputs[0].type.dtype, node.params["dtype"]) == (INT32, INT64)


def literal(x: Array) -> Any:
    """Return the Python number that fills a traced array, or None if none is known to."""
    return None if (subject := term(x)) is None else subject.number


def is_finite(x: Array) -> bool:
    """Return whether `x` is sure to hold no infinity and no NaN."""
    subject = term(x)
    while subject is not None and subject.kind is Kind.VIEW:
        (subject,) = subject.operands
    match subject:
        case Term(prim.convert, [source]) if not is_inexact(source.dtype):
            return True
        case Term(prim.select, [_, a, b]):
            numbers = [a.number, b.number]
        case _:
            numbers = [None if subject is None else subject.number]
    return all(number is not None and cmath.isfinite(number) for number in numbers)


def constant_value(x: Array, depth: int = 8) -> NumpyArray | None:
    """Return the values of `x`, if a few operations on constant integers and booleans give them.

    Floats are left out, since compiled code may round them otherwise than NumPy does.
    """
    if is_inexact(x.dtype):
        return None
    if isinstance(x, Concrete):
        return None if id(x.value) in LOANS else x.value
    subject = term(x)
    if subject is None or not depth or not subject.primitive or subject.primitive.multiple_results:
        return None
    values = []
    for operand in subject.operands:
        if (value := constant_value(operand, depth - 1)) is None:
            return None
        values.append(value)
    with np.errstate(all="ignore"):
        return np.asarray(subject.primitive.evaluate(*values, **subject.params))
