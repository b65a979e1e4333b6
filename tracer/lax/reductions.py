"""Reductions, which keep their operand's dtype, and products by dimension numbers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracer import numpy as tnp
from tracer import primitives as prim
from tracer.core import tree
from tracer.core.array import Array
from tracer.core.context import PrecisionLike, allows_tf32
from tracer.core.errors import DTypeError, ShapeError
from tracer.lax.convolution import REDUCTIONS
from tracer.numpy.arguments import checked_axes, named
from tracer.numpy.products import contract
from tracer.numpy.promotion import ArrayLike, converted, promote
from tracer.numpy.promotion import operand as as_array
from tracer.numpy.sorting import lax_sort, top_k
from tracer.primitives.reductions import extremes
from tracer.primitives.views import other_axes
from tracer.transforms.vmap import vmap

__all__ = [
    "DotDimensionNumbers", "approx_max_k", "approx_min_k", "argmax", "argmin", "batch_matmul",
    "dot", "dot_general", "reduce", "reduce_and", "reduce_max", "reduce_min", "reduce_or",
    "reduce_prod", "reduce_sum", "reduce_xor", "sort_key_val",
]  # fmt: skip

_FOLDS = 16

Integers = Sequence[int]
DotDimensionNumbers = tuple[tuple[Integers, Integers], tuple[Integers, Integers]]
"""These are the axes of each operand to sum over, and then the batch axes of each."""


def _reduction(name: str, doc: str, compute: Callable[[Array, Integers], Array]) -> Any:
    def function(operand: ArrayLike, axes: Integers) -> Array:
        x = as_array(operand)
        return compute(x, sorted(checked_axes(name, axes, x.ndim)))

    return named(name, f"Return {doc} over `axes`, in the operand's dtype.", function)


def _of_bits(combine: Any, start: int, of_bools: prim.Reduction | None = None) -> Any:
    def compute(x: Array, axes: Integers) -> Any:
        if of_bools and x.dtype.kind == "b":
            return of_bools(x, axes)
        for axis in axes:  # The order is free, so long slices are combined first, in one pass.
            if size := x.shape[axis] // _FOLDS:
                folded = functools.reduce(
                    combine, [prim.slice_axis(x, axis, n * size, size) for n in range(_FOLDS)]
                )
                rest = prim.slice_axis(x, axis, _FOLDS * size, x.shape[axis] % _FOLDS)
                x = prim.concatenate([folded, rest], axis)
        return reduce(x, np.array(start).astype(x.dtype), combine, axes)

    return compute


reduce_sum = _reduction("reduce_sum", "the sum", prim.reduce_sum)
reduce_prod = _reduction("reduce_prod", "the product", prim.reduce_prod)
reduce_max = _reduction("reduce_max", "the maximum", prim.reduce_max)
reduce_min = _reduction("reduce_min", "the minimum", prim.reduce_min)
reduce_and = _reduction("reduce_and", "`&`", _of_bits(tnp.bitwise_and, -1, prim.reduce_min))
reduce_or = _reduction("reduce_or", "`|`", _of_bits(tnp.bitwise_or, 0, prim.reduce_max))
reduce_xor = _reduction("reduce_xor", "`^`", _of_bits(tnp.bitwise_xor, 0))


def reduce(
    operands: Any, init_values: Any, computation: Callable[[Any, Any], Any], dimensions: Integers
) -> Any:
    """Combine `init_values` and the elements along `dimensions` by an associative `computation`.

    The operands may be a tree of arrays of one shape, and `computation` then takes two such trees
    of scalars. It gets the earlier elements first, and is traced about `log2(count)` times.
    """
    leaves, structure = tree.flatten(operands)
    arrays = [as_array(leaf) for leaf in leaves]
    given = zip(structure.flatten_up_to(init_values), arrays, strict=True)
    starts = [_initial(value, x) for value, x in given]
    if len({x.shape for x in arrays}) != 1 or any(x.ndim for x in starts):
        raise ShapeError(
            f"reduce needs operands of one shape and scalars to start from, got "
            f"{[x.type for x in arrays]} and {[x.type for x in starts]}."
        )
    shape = arrays[0].shape
    axes = sorted(checked_axes("reduce", dimensions, len(shape)))
    for names, reduction in REDUCTIONS:
        if computation in names and structure.kind is None and arrays[0].dtype.kind != "b":
            return names[0](starts[0], reduction(arrays[0], axes))

    def combined(earlier: list[Array], later: list[Array]) -> list[Array]:
        flat = [structure.unflatten(map(tnp.ravel, xs)) for xs in (earlier, later)]
        pairs = zip(structure.flatten_up_to(vmap(computation)(*flat)), earlier, strict=True)
        return [_like(y, x) for y, x in pairs]

    kept = other_axes(axes, len(shape))
    result_shape, count = [shape[axis] for axis in kept], math.prod(shape[axis] for axis in axes)
    rows = [prim.reshape(prim.transpose(x, (*axes, *kept)), (count, *result_shape)) for x in arrays]
    totals = [prim.broadcast_to(x, result_shape) for x in starts]
    while count:  # An odd first row joins the totals, and the other rows are combined in pairs.
        if odd := count % 2:
            totals = combined(totals, [x[0] for x in rows])
        if count := count // 2:
            rows = combined([x[odd::2] for x in rows], [x[odd + 1 :: 2] for x in rows])
    return structure.unflatten(totals)


def _initial(value: ArrayLike, x: Array) -> Array:
    """Convert an initial value, of which an infinity stands for the end of an integer's range."""
    is_end = isinstance(value, float) and math.isinf(value)
    return converted(extremes(x.dtype)[value > 0] if is_end else value, x.dtype)


def _like(result: Array, x: Array) -> Array:
    if result.shape != (x.size,) or (result.dtype != x.dtype and not result.weak):
        raise DTypeError(
            f"reduce needs a computation that gives scalars of its operand's dtype, {x.dtype}, got "
            f"{result.dtype} with the shape {result.shape[1:]}."
        )
    return prim.reshape(converted(result, x.dtype), x.shape)


def argmax(operand: ArrayLike, axis: int, index_dtype: Any) -> Array:
    """Return the index of the first maximum along `axis`."""
    return tnp.astype(tnp.argmax(operand, axis), index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: Any) -> Array:
    """Return the index of the first minimum along `axis`."""
    return tnp.astype(tnp.argmin(operand, axis), index_dtype)


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """Sort the keys, and put the values in the same order."""
    ordered: tuple[Array, Array] = lax_sort((keys, values), dimension, is_stable)
    return ordered


def approx_max_k(
    operand: ArrayLike, k: int, reduction_dimension: int = -1, recall_target: float = 0.95
) -> tuple[Array, Array]:
    """Return what `top_k` does, which is exact and so meets any `recall_target`."""
    return top_k(operand, k, axis=reduction_dimension)


def approx_min_k(
    operand: ArrayLike, k: int, reduction_dimension: int = -1, recall_target: float = 0.95
) -> tuple[Array, Array]:
    """Return exactly the `k` least elements along an axis, and their indices."""
    x = as_array(operand)
    reversing = operator.neg if x.dtype.kind in "fc" else operator.invert
    values, indices = top_k(reversing(x), k, axis=reduction_dimension)
    return reversing(values), indices


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Sum products over some axes. The result has the batch axes, and then each operand's rest."""
    x, y = promote(lhs, rhs)
    if preferred_element_type is not None:
        widest = tnp.result_type(x.dtype, preferred_element_type)
        x, y = converted(x, widest), converted(y, widest)
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_shared = checked_axes("dot_general", (*x_batch, *x_summed), x.ndim)
    y_shared = checked_axes("dot_general", (*y_batch, *y_summed), y.ndim)
    if (len(x_batch), len(x_summed)) != (len(y_batch), len(y_summed)):
        raise ShapeError(
            f"dot_general needs as many axes of each kind from both operands, got "
            f"{dimension_numbers}.\nWrite `((summed of lhs, of rhs), (batch of lhs, of rhs))`."
        )
    shared = dict(zip(y_shared, x_shared, strict=True))
    y_labels = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    y_rest = [label for label in y_labels if label >= x.ndim]
    out = (*x_shared[: len(x_batch)], *other_axes(x_shared, x.ndim), *y_rest)
    result = contract(x, y, range(x.ndim), y_labels, out, tf32=allows_tf32(precision))
    return result if preferred_element_type is None else converted(result, preferred_element_type)


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Multiply vectors or matrices, or any arrays by `dimension_numbers` as `dot_general` does."""
    if dimension_numbers is None and not {tnp.ndim(lhs), tnp.ndim(rhs)} <= {1, 2}:
        raise ShapeError(
            f"dot needs vectors or matrices, got the shapes {tnp.shape(lhs)} and {tnp.shape(rhs)}."
            "\nPass `dimension_numbers`, or use `@`."
        )
    numbers = dimension_numbers or (((-1,), (0,)), ((), ()))
    return dot_general(lhs, rhs, numbers, precision, preferred_element_type)


def batch_matmul(lhs: ArrayLike, rhs: ArrayLike, precision: PrecisionLike = None) -> Array:
    """Multiply stacks of matrices."""
    return tnp.matmul(lhs, rhs, precision=precision)
