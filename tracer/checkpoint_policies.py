"""Policies for `checkpoint`, which choose the values that reverse mode saves.

A policy takes a primitive, the types of its operands and its parameters, and returns a bool.
"""

from typing import Any

from tracer.core.graph import Type
from tracer.core.primitive import Kind, Primitive

__all__ = [
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
]


def everything_saveable(primitive: Primitive, *operands: Type, **params: Any) -> bool:
    """Save every value of the function."""
    return True


def nothing_saveable(primitive: Primitive, *operands: Type, **params: Any) -> bool:
    """Save only the arguments, as `checkpoint` does by default."""
    return False


def dots_saveable(primitive: Primitive, *operands: Type, **params: Any) -> bool:
    """Save the results of matrix products and convolutions."""
    return primitive.kind is Kind.PRODUCT


def dots_with_no_batch_dims_saveable(primitive: Primitive, *operands: Type, **params: Any) -> bool:
    """Save products with weights, but not batches of products such as attention's scores."""
    return dots_saveable(primitive) and not set.intersection(*map(set, params["labels"]))


checkpoint_dots = dots_saveable
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable
