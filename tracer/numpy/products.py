"""Products of vectors, matrices and tensors. Each product of two arrays is one `dot` node.

A `precision` of None is that of `default_matmul_precision`, and outside it, full precision.
"""

import functools
import math
import re
import string
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracer import primitives as prim
from tracer.core import dtypes
from tracer.core.array import Array, Concrete
from tracer.core.context import PrecisionLike, allows_tf32
from tracer.core.errors import ShapeError
from tracer.core.graph import Shape
from tracer.core.process import imported
from tracer.numpy.arguments import checked_axes, checked_axis, integers, refuse_out, require_axes
from tracer.numpy.creation import diagonal
from tracer.numpy.elementwise import multiply, subtract
from tracer.numpy.manipulation import (
    common_arrays,
    expand_dims,
    moveaxis,
    squeeze,
    stack,
    unstack,
    with_axes,
)
from tracer.numpy.promotion import ArrayLike, cast, promote
from tracer.numpy.reductions import sum as total
from tracer.primitives.fast_path import at_once, eager_value
from tracer.primitives.type_rules import ANY

__all__ = [
    "cross", "dot", "einsum", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "trace",
    "vdot", "vecdot", "vecmat",
]  # fmt: skip


# The axes of a matrix product. Its batch axes are labelled from 3, counting from the last.
_ROW, _DEPTH, _COLUMN, _FIRST_BATCH = range(4)


def contract(a: Array, b: Array, *labels: Iterable[int], tf32: bool) -> Array:
    """Record a `dot`. For bools, the result is whether any of the products is true."""
    labelled = tuple(map(tuple, labels))
    if a.dtype.kind == "b":
        counts = prim.dot(cast(a, dtypes.INT64), cast(b, dtypes.INT64), labelled)
        return prim.not_equal(counts, 0)
    return prim.dot(a, b, labelled, tf32)


def _require_same_depth(name: str, a: Array, b: Array) -> None:
    if a.shape[-1] == b.shape[-2 if b.ndim > 1 else 0]:
        return
    axis = "first" if b.ndim <= 2 else "second to last"
    message = (
        f"{name} needs the last axis of `a` to match the {axis} of `b`, got {a.type} @ {b.type}."
    )
    if b.ndim > 1 and a.shape[-1] == b.shape[-1]:
        message += f"\nDid you mean `b.{'T' if b.ndim == 2 else 'mT'}`?"
    elif a.ndim > 1 and a.shape[-2] == b.shape[-2 if b.ndim > 1 else 0]:
        message += f"\nDid you mean `a.{'T' if a.ndim == 2 else 'mT'}`?"
    raise ShapeError(message)


@at_once(np.matmul, 2, ANY, promotes=True)
def matmul(a: ArrayLike, b: ArrayLike, /, *, precision: PrecisionLike = None) -> Array:
    """Return `a @ b`: products of matrices in the last two axes, broadcast over the others."""
    return _matmul(*promote(a, b), tf32=allows_tf32(precision))


@at_once(lambda x, y, tf32: np.matmul(x, y), 2, ANY, keeps_weak=True)
def _matmul(x: Array, y: Array, *, tf32: bool) -> Array:
    if x.ndim == 0 or y.ndim == 0:
        raise ShapeError(
            f"matmul needs arrays with at least one axis, got {x.type} @ {y.type}.\n"
            "Use `*` to multiply by a scalar."
        )
    _require_same_depth("matmul", x, y)
    rows, columns = [_ROW] * (x.ndim > 1), [_COLUMN] * (y.ndim > 1)
    if x.ndim <= 2 and y.ndim <= 2:
        return contract(x, y, [*rows, _DEPTH], [_DEPTH, *columns], rows + columns, tf32=tf32)

    left, right = _batch_sizes(x), _batch_sizes(y)
    batch = sorted(left | right, reverse=True)
    for label in left.keys() & right.keys():
        if left[label] != right[label]:
            if 1 not in (left[label], right[label]):
                raise ShapeError(
                    "matmul needs the axes before the last two to be equal or 1, "
                    f"got {x.type} @ {y.type}."
                )
            # An axis that would be broadcast is dropped, which leaves it free on the other side.
            del (left if left[label] == 1 else right)[label]
    x = prim.reshape(x, (*left.values(), *x.shape[-2:]))
    y = prim.reshape(y, (*right.values(), *y.shape[-2:]))
    return contract(
        x, y, [*left, *rows, _DEPTH], [*right, _DEPTH, *columns], batch + rows + columns, tf32=tf32
    )


def _batch_sizes(x: Array) -> dict[int, int]:
    sizes = x.shape[:-2]
    return {_FIRST_BATCH + len(sizes) - 1 - axis: size for axis, size in enumerate(sizes)}


def _sum_over(name: str, x: Array, y: Array, x_axes: Any, y_axes: Any, tf32: bool) -> Array:
    """Contract these axes in pairs. The result has the other axes of `x`, then those of `y`."""
    left, right = checked_axes(name, x_axes, x.ndim), checked_axes(name, y_axes, y.ndim)
    if [x.shape[axis] for axis in left] != [y.shape[axis] for axis in right]:
        raise ShapeError(
            f"{name} needs axes {left} of `a` to match axes {right} of `b`, "
            f"got {x.type} and {y.type}."
        )
    shared = dict(zip(right, left, strict=True))
    y_labels = [shared.get(axis, x.ndim + axis) for axis in range(y.ndim)]
    free = [label for label in (*range(x.ndim), *y_labels) if label not in left]
    return contract(x, y, range(x.ndim), y_labels, free, tf32=tf32)


def _neither_scales(a: Any, b: Any, *_: Any, **__: Any) -> bool:
    """Return whether both have several elements. BLAS would scale a NaN by zero to zero."""
    return 1 not in (a.size, b.size)


@at_once(np.dot, 2, ANY, when=_neither_scales)
def dot(a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None) -> Array:
    """Sum the products over the last axis of `a` and the second to last (or only) of `b`."""
    tf32 = allows_tf32(precision)
    x, y = promote(a, b)
    if x.ndim == 0 or y.ndim == 0:
        return multiply(x, y)
    _require_same_depth("dot", x, y)
    return _matmul(x, y, tf32=tf32) if y.ndim <= 2 else _sum_over("dot", x, y, -1, -2, tf32)


@at_once(np.inner, 2, ANY, when=_neither_scales)
def inner(a: ArrayLike, b: ArrayLike, /, *, precision: PrecisionLike = None) -> Array:
    """Return the sum of products over the last axis of each."""
    tf32 = allows_tf32(precision)
    x, y = promote(a, b)
    return _sum_over("inner", x, y, -1, -1, tf32) if x.ndim and y.ndim else multiply(x, y)


@at_once(np.vdot, 2, ANY)
def vdot(a: ArrayLike, b: ArrayLike, /, *, precision: PrecisionLike = None) -> Array:
    """Return the dot product of the flattened arrays, of which the first is conjugated."""
    tf32 = allows_tf32(precision)
    x, y = promote(a, b)
    return _sum_over(
        "vdot", prim.reshape(prim.conj(x), (x.size,)), prim.reshape(y, (y.size,)), 0, 0, tf32
    )


@at_once(np.outer, 2, ANY)
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """Return the matrix of products of each element of `a` with each of `b`."""
    refuse_out("outer", out)
    x, y = promote(a, b)
    return multiply(prim.reshape(x, (x.size, 1)), prim.reshape(y, (y.size,)))


@at_once(np.tensordot, 2, when=_neither_scales)
def tensordot(
    a: ArrayLike, b: ArrayLike, axes: Any = 2, *, precision: PrecisionLike = None
) -> Array:
    """Sum the products over `axes`: a pair of lists, or a count of last and first axes."""
    tf32 = allows_tf32(precision)
    x, y = promote(a, b)
    if isinstance(axes, tuple | list):
        x_axes, y_axes = axes
        return _sum_over("tensordot", x, y, x_axes, y_axes, tf32)
    if not 0 <= axes <= min(x.ndim, y.ndim):
        raise ShapeError(f"tensordot cannot sum over {axes} axes of {x.type} and {y.type}.")
    return _sum_over("tensordot", x, y, range(-axes, 0), range(axes), tf32)


@at_once(np.vecdot, 2, ANY)
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    keepdims: bool = False,
    precision: PrecisionLike = None,
) -> Array:
    """Return dot products of the vectors along `axis`, broadcast over the other axes."""
    x, y = (moveaxis(z, checked_axis("vecdot", axis, z.ndim), -1) for z in promote(x1, x2))
    if x.shape[-1] != y.shape[-1]:
        raise ShapeError(f"vecdot needs vectors of one size, got {x.shape[-1]} and {y.shape[-1]}.")
    products = squeeze(matvec(expand_dims(prim.conj(x), -2), y, precision=precision), -1)
    return expand_dims(products, axis) if keepdims else products


# NumPy has these two from 2.2 on. Before that the lookup fails, which leads to ours.
@at_once(lambda x1, x2: np.matvec(x1, x2), 2, ANY)
def matvec(x1: ArrayLike, x2: ArrayLike, /, *, precision: PrecisionLike = None) -> Array:
    """Return each matrix of `x1` times each vector of `x2`, broadcast over the leading axes."""
    x, y = promote(x1, x2)
    require_axes("matvec", x, 2)
    require_axes("matvec", y, 1)
    product = matmul(x, prim.reshape(y, (*y.shape, 1)), precision=precision)
    return prim.reshape(product, product.shape[:-1])


@at_once(lambda x1, x2: np.vecmat(x1, x2), 2, ANY)
def vecmat(x1: ArrayLike, x2: ArrayLike, /, *, precision: PrecisionLike = None) -> Array:
    """Return each vector of `x1` times each matrix of `x2`, broadcast over the leading axes."""
    x, y = promote(x1, x2)
    require_axes("vecmat", x, 1)
    require_axes("vecmat", y, 2)
    return squeeze(matmul(expand_dims(prim.conj(x), -2), y, precision=precision), -2)


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """Return the Kronecker product: a copy of `b` for each element of `a`, and scaled by it."""
    x, y = promote(a, b)
    pairs = list(zip(with_axes(x, y.ndim).shape, with_axes(y, x.ndim).shape, strict=True))
    x = prim.reshape(x, [size for blocks, _ in pairs for size in (blocks, 1)])
    y = prim.reshape(y, [size for _, within in pairs for size in (1, within)])
    return prim.reshape(multiply(x, y), [blocks * within for blocks, within in pairs])


@at_once(lambda a, b: np.linalg.cross(a, b), 2)
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """Return cross products of vectors of size 3, or the scalar ones of vectors of size 2."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = promote(a, b)
    axisa, axisb = checked_axis("cross", axisa, x.ndim), checked_axis("cross", axisb, y.ndim)
    sizes = x.shape[axisa], y.shape[axisb]
    if sizes not in ((2, 2), (3, 3)):
        raise ShapeError(
            f"cross needs vectors that both have size 3, or both 2, got sizes {sizes}."
        )
    u, v = unstack(x, axis=axisa), unstack(y, axis=axisb)

    def minor(i: int, j: int) -> Array:
        return subtract(multiply(u[i], v[j]), multiply(u[j], v[i]))

    return minor(0, 1) if len(u) == 2 else stack([minor(1, 2), minor(2, 0), minor(0, 1)], axisc)


@at_once(lambda a, offset=0, axis1=0, axis2=1: a.trace(offset, axis1, axis2), kinds=ANY)
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: Any = None,
    out: None = None,
) -> Array:
    """Return the sum of a diagonal."""
    refuse_out("trace", out)
    return total(diagonal(a, offset, axis1, axis2), -1, dtype)


# `einsum` takes diagonals and sums within each operand, and then one `dot` for each pair.
# A letter's label is its code point. The axes under `...` count down from -1, the last first.
Labels = tuple[int, ...]

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# Up to this many terms NumPy's own plain loop is done before products could be arranged.
_FEW_TERMS = 4096


class _Term(NamedTuple):
    array: Array
    labels: Labels


def einsum(
    *operands: Any,
    out: None = None,
    dtype: Any = None,
    optimize: Any = "auto",
    precision: PrecisionLike = None,
) -> Array:
    """Return sums of products in Einstein's notation, as in `einsum("ij,jk->ik", a, b)`.

    Three or more operands are multiplied in the order that opt_einsum finds. `optimize` may name
    one of its strategies, or give the order as `numpy.einsum_path` does.
    """
    refuse_out("einsum", out)
    tf32 = allows_tf32(precision)
    subscripts, *given = operands if operands and type(operands[0]) is str else _spelt(operands)
    arrays = common_arrays("einsum", given, dtype)
    inputs, output, sizes = _parse(subscripts, *[x.shape for x in arrays])
    values: list[Any] = [eager_value(x) for x in arrays]
    if math.prod(sizes.values()) <= _FEW_TERMS and not [x for x in values if x is None]:
        return Concrete(np.asarray(np.einsum(subscripts, *values)), arrays[0].weak)
    terms = [_distinct(x, labels, sizes) for x, labels in zip(arrays, inputs, strict=True)]

    for step in _order(terms, output, sizes, optimize):
        first, *others = [terms.pop(position) for position in sorted(step, reverse=True)][::-1]
        while others:
            second = others.pop(0)
            needed = dict.fromkeys(output)
            needed |= dict.fromkeys(label for term in terms + others for label in term.labels)
            first = _product(first, second, needed, tf32)
        terms.append(first)
    ((x, labels),) = [_summed(term, output) for term in terms]
    return prim.transpose(x, [labels.index(label) for label in output])


def _spelt(operands: Sequence[Any]) -> list[Any]:
    """Return the form `einsum(a, [0, 1], b, [1, 2], [0, 2])`, as subscripts and then the arrays."""

    def letter(item: Any) -> str:
        if item is not ... and not 0 <= integers(item)[0] < len(_LETTERS):
            raise ValueError(f"einsum needs labels from 0 to {len(_LETTERS) - 1}, got {item}.")
        return "..." if item is ... else _LETTERS[item]

    subscripts = ",".join("".join(map(letter, labels)) for labels in operands[1::2])
    if len(operands) % 2:
        subscripts += "->" + "".join(map(letter, operands[-1]))
    return [subscripts, *operands[:-1:2]]


def _letters(term: str) -> tuple[Labels, bool, Labels]:
    """Return one array's labels before `...`, whether it has that, and its labels after it."""
    match = _TERM.fullmatch(term)
    if match is None:
        raise ValueError(f"einsum needs letters and at most one '...' for an array, got {term!r}.")
    return tuple(map(ord, match[1])), bool(match[2]), tuple(map(ord, match[3]))


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, *shapes: Shape) -> tuple[list[Labels], Labels, dict[int, int]]:
    """Return the labels of the operands, those of the result, and the size of each label."""
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(
            f"einsum needs subscripts for each array, got {subscripts!r} for {len(shapes)} arrays."
        )
    inputs = []
    sizes: dict[int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        before, has_ellipsis, after = _letters(term)
        spare = len(shape) - len(before + after)
        if spare < 0 or (spare and not has_ellipsis):
            raise ShapeError(f"einsum needs a letter for each axis, got {term!r} for {shape}.")
        inputs.append((*before, *range(-spare, 0), *after))
        for label, size in zip(inputs[-1], shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[inputs[-1].index(label)] or len({1, known, size}) > 2:
                raise ShapeError(
                    f"einsum needs one size for {chr(label) if label > 0 else '...'!r} in "
                    f"{subscripts!r}, got the shapes {', '.join(map(str, shapes))}."
                )
            sizes[label] = size if known == 1 else known

    batch = tuple(sorted(label for label in sizes if label < 0))
    if not arrow:
        lone = sorted(label for label in sizes if label > 0 and left.count(chr(label)) == 1)
        return inputs, (*batch, *lone), sizes
    before, has_ellipsis, after = _letters(right)
    output = before + batch + after
    if len(sizes.keys() & output) < len(output) or (batch and not has_ellipsis):
        raise ValueError(
            "einsum needs a result whose letters are distinct and belong to some array, with '...' "
            f"if that stands for any axes, got {subscripts!r}."
        )
    return inputs, output, sizes


def _distinct(x: Array, labels: Labels, sizes: dict[int, int]) -> _Term:
    """Return an operand with one axis for each label, and without the axes that it broadcasts."""
    if 1 in x.shape:
        labels = tuple(label for label, n in zip(labels, x.shape, strict=True) if n == sizes[label])
        x = prim.reshape(x, [sizes[label] for label in labels])
    while len(set(labels)) < len(labels):
        repeated = max(labels, key=labels.count)
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        x = diagonal(x, 0, *pair)
        labels = (*[label for axis, label in enumerate(labels) if axis not in pair], repeated)
    return _Term(x, labels)


def _summed(term: _Term, needed: Collection[int]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    if not axes:
        return term
    kept = tuple(label for label in labels if label in needed)
    return _Term(total(x, axes, x.dtype).with_weak(x.weak), kept)


def _product(a: _Term, b: _Term, needed: Collection[int], tf32: bool) -> _Term:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    labels = tuple(label for label in needed if label in a.labels or label in b.labels)
    return _Term(contract(a.array, b.array, a.labels, b.labels, labels, tf32=tf32), labels)


def _order(
    terms: list[_Term], output: Labels, sizes: dict[int, int], optimize: Any
) -> Sequence[Sequence[int]]:
    """Return the positions of the terms that each step takes. Their product goes last."""
    if len(terms) <= 2:
        return [range(len(terms))]
    if isinstance(optimize, list | tuple):
        strategy: Any = tuple(tuple(step) for step in optimize if step != "einsum_path")
    else:
        strategy = optimize if isinstance(optimize, str) else "auto"
    return _search(tuple(term.labels for term in terms), output, tuple(sizes.items()), strategy)


@functools.lru_cache(maxsize=1024)
def _search(
    inputs: tuple[Labels, ...], output: Labels, sizes: tuple[tuple[int, int], ...], strategy: Any
) -> Sequence[Sequence[int]]:
    library, size_of = imported("opt_einsum"), dict(sizes)
    symbols = {label: library.get_symbol(number) for number, label in enumerate(size_of)}
    *terms, result = ("".join(map(symbols.__getitem__, group)) for group in (*inputs, output))
    shapes = [tuple(max(size_of[label], 1) for label in group) for group in inputs]
    subscripts = f"{','.join(terms)}->{result}"
    return list(library.contract_path(subscripts, *shapes, shapes=True, optimize=strategy)[0])
