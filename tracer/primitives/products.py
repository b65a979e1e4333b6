"""`dot`: every product of two arrays that sums over shared axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tracer.core.array import Array
from tracer.core.dtypes import FLOAT32
from tracer.core.errors import ShapeError
from tracer.core.graph import NumpyArray, Shape, Type
from tracer.core.primitive import Kind, Primitive, Rule
from tracer.core.tracing import bind
from tracer.primitives.elementwise import sum_tangents
from tracer.primitives.type_rules import NUMBERS, common_dtype
from tracer.primitives.views import Axes, broadcast, shifted, transpose

if TYPE_CHECKING:
    from tracer.primitives.cotangent import Cotangent

Labels = tuple[Axes, Axes, Axes]


def dot(a: Array, b: Array, labels: Sequence[Sequence[int]], tf32: bool = False) -> Array:
    """Return an einsum. `labels` names the axes of `a`, of `b` and of the result, with integers.

    With `tf32`, a back end may round float32 operands to TF32.
    """
    a_labels, b_labels, out_labels = labels
    renumbered = _renumber(tuple(a_labels), tuple(b_labels), tuple(out_labels))
    return bind(dot_p, a, b, labels=renumbered, tf32=tf32 and a.dtype == FLOAT32)


@functools.lru_cache(maxsize=1024)
def _renumber(*labels: Axes) -> tuple[Axes, ...]:
    """Number labels in order of appearance, so that equal products have equal parameters."""
    order = list(dict.fromkeys(label for group in labels for label in group))
    return tuple(tuple(map(order.index, group)) for group in labels)


def align(x: Array, labels: Sequence[int], target: Sequence[int], shape: Sequence[int]) -> Array:
    """Transpose and broadcast `x`, whose axes have `labels`, to the axes that `target` names."""
    axes = [axis for axis, label in enumerate(target) if label in labels]
    return broadcast(transpose(x, [labels.index(target[axis]) for axis in axes]), shape, axes)


@functools.lru_cache(maxsize=1024)
def _dot_type(a: Type, b: Type, labels: Labels, tf32: bool) -> Type:
    a_labels, b_labels, out_labels = labels
    every = a_labels + b_labels + out_labels
    if (
        (len(a_labels), len(b_labels)) != (a.ndim, b.ndim)
        or any(len(set(group)) < len(group) for group in labels)
        or any(every.count(label) < 2 for label in every)
    ):
        raise ShapeError(
            f"dot needs a label for each axis of {a} and {b}, each used by two or three of the "
            f"arrays and once by each, got {labels}."
        )
    sizes = dict(zip(a_labels, a.shape, strict=True))
    for axis, (label, size) in enumerate(zip(b_labels, b.shape, strict=True)):
        if sizes.setdefault(label, size) != size:
            raise ShapeError(
                f"dot needs axis {a_labels.index(label)} of `a` to match axis {axis} of `b`, "
                f"got {a} and {b}.\nIs one of them transposed?"
            )
    return Type(tuple(sizes[label] for label in out_labels), common_dtype("dot", (a, b), NUMBERS))


@functools.lru_cache(maxsize=1024)
def _as_matmul(a_shape: Shape, b_shape: Shape, labels: Labels) -> list[tuple[Axes, Shape]]:
    """Return the permutations and shapes that take the operands to stacks of matrices, and back."""
    a_labels, b_labels, out_labels = labels
    sizes = dict(zip(a_labels + b_labels, a_shape + b_shape, strict=True))
    batch = [label for label in out_labels if label in a_labels and label in b_labels]
    rows = [label for label in out_labels if label not in b_labels]
    columns = [label for label in out_labels if label not in a_labels]
    summed = [label for label in a_labels if label not in out_labels]

    def matrices(source: Axes, first: list[int], second: list[int]) -> tuple[Axes, Shape]:
        groups = [*([label] for label in batch), first, second]
        shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
        return tuple(map(source.index, batch + first + second)), shape

    product = batch + rows + columns
    return [
        matrices(a_labels, rows, summed),
        matrices(b_labels, summed, columns),
        (tuple(map(product.index, out_labels)), tuple(sizes[label] for label in product)),
    ]


def _dot_values(a: NumpyArray, b: NumpyArray, labels: Labels, tf32: bool) -> NumpyArray:
    (a_order, a_shape), (b_order, b_shape), (order, shape) = _as_matmul(a.shape, b.shape, labels)
    a, b = a.transpose(a_order).reshape(a_shape), b.transpose(b_order).reshape(b_shape)
    product: NumpyArray = a * b if a_shape[-1] == 1 else np.matmul(a, b)
    return product.reshape(shape).transpose(order)


def bilinear_jvp(product: Callable[..., Array]) -> Rule:
    """Return the product rule for `product(a, b, **params)`."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (a, b), (ta, tb) = primals, tangents
        result, pairs = product(a, b, **params), ((ta, b), (a, tb))
        shares = [product(x, y, **params) for x, y in pairs if x is not None and y is not None]
        return result, sum_tangents(shares)

    return jvp


def _batch_dot(
    operands: Sequence[Array], batched: Sequence[bool], labels: Labels, tf32: bool
) -> Array:
    groups = [
        (0, *shifted(group)) if has_axis else shifted(group)
        for group, has_axis in zip(labels, (*batched, True), strict=True)
    ]
    return dot(operands[0], operands[1], groups, tf32)


def _transpose_dot(
    cotangent: Cotangent, operands: Sequence[Any], labels: Labels, tf32: bool
) -> list[Cotangent | None]:
    (a, b), (a_labels, b_labels, out_labels) = operands, labels
    if isinstance(a, Type):
        return [cotangent.dot(b, (out_labels, b_labels, a_labels), tf32), None]
    return [None, cotangent.dot(a, (out_labels, a_labels, b_labels), tf32)]


dot_p = Primitive(
    "dot", _dot_type, _dot_values, bilinear_jvp(dot), _batch_dot, _transpose_dot, kind=Kind.PRODUCT
)
