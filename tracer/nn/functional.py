"""Normalisation and attention as functions of arrays, without parameters of their own."""

import functools
import math

from tracer import numpy as tnp
from tracer.core.array import Array
from tracer.core.errors import DTypeError, ShapeError
from tracer.numpy.arguments import Axes, checked_axes
from tracer.numpy.normalisers import logsumexp, softmax
from tracer.numpy.promotion import ArrayLike, as_float, promote

__all__ = ["dot_product_attention", "logmeanexp", "standardize"]


def standardize(
    x: ArrayLike,
    axis: Axes = -1,
    mean: ArrayLike = None,
    variance: ArrayLike = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike = None,
) -> Array:
    """Return `(x - mean) / sqrt(variance + epsilon)`, by default with the moments along `axis`."""
    values = as_float(x)
    options = {"keepdims": True} if where is None else {"keepdims": True, "where": where}
    mean = tnp.mean(values, axis, **options) if mean is None else mean
    variance = tnp.var(values, axis, **options) if variance is None else variance
    return (values - mean) / tnp.sqrt(variance + epsilon)


def logmeanexp(
    x: ArrayLike, axis: Axes = None, where: ArrayLike = None, keepdims: bool = False
) -> Array:
    """Return `log(mean(exp(x)))` over `axis`, of the elements `where` a mask holds."""
    values = as_float(x)
    count: ArrayLike = math.prod(
        values.shape[n] for n in checked_axes("logmeanexp", axis, values.ndim)
    )
    if where is not None:
        count = tnp.count_nonzero(tnp.broadcast_to(where, values.shape), axis, keepdims=keepdims)
    return logsumexp(values, axis, keepdims=keepdims, where=where) - tnp.log(count)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike = None,
    mask: ArrayLike = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike = None,
    key_value_seq_lengths: ArrayLike = None,
    local_window_size: int | tuple[int, int] | None = None,
) -> Array:
    """Return `softmax(scale * query @ key.T + bias) @ value`, for `[batch, time, heads, depth]`.

    The batch axis is optional, and groups of query heads may share a head of keys and values.
    `bias` and `mask` broadcast to `[batch, heads, queries, keys]`. With `is_causal`, query `i` sees
    the keys up to `i`. A window reaches so many keys before and after. A query that sees no key
    gives zeros.
    """
    q, k, v = promote(query, key, value, floating=True)
    fits = (
        q.ndim == k.ndim in (3, 4) and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    )
    if not fits or q.shape[:-3] != k.shape[:-3] or not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ShapeError(
            "dot_product_attention needs `[batch, time, heads, depth]`, with a whole number of "
            f"query heads for each head of keys, got {q.type}, {k.type} and {v.type}."
        )
    (*batch, rows, heads, depth), (columns, groups) = q.shape, k.shape[-3:-1]
    grouped = tnp.reshape(q, (*batch, rows, groups, heads // groups, depth))
    products = tnp.einsum("...tgnd,...sgd->...gnts", grouped, k)
    scores = tnp.reshape(products, (*batch, heads, rows, columns))
    scores = scores * (depth**-0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + tnp.broadcast_to(tnp.asarray(bias, scores.dtype), scores.shape)

    row, column = tnp.arange(rows)[:, None], tnp.arange(columns)
    tests = [] if mask is None else [tnp.broadcast_to(mask, scores.shape)]
    if tests and tests[0].dtype.kind != "b":
        raise DTypeError(f"`mask` must be boolean, got {tests[0].dtype}.\nPass numbers as `bias`.")
    tests += [column <= row] if is_causal else []
    if (window := local_window_size) is not None:
        before, after = (window, window) if isinstance(window, int) else window
        tests.append((row - before <= column) & (column <= row + after))
    for place, lengths in (row, query_seq_lengths), (column, key_value_seq_lengths):
        if lengths is not None:
            tests.append(place < tnp.reshape(lengths, (*batch, 1, 1, 1)))
    allowed = functools.reduce(tnp.logical_and, tests) if tests else None

    weights = tnp.reshape(softmax(scores, -1, allowed), products.shape)
    mixed = tnp.einsum("...gnts,...sgd->...tgnd", weights, v)
    return tnp.reshape(mixed, (*q.shape[:-1], v.shape[-1]))
